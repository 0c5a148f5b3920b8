"""`fit` on painted slices, curves and clicks, and the refusal of a sparse mask by everything else."""

import json

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from beans import distances_to
from dents import VOXEL_ML, voxels
from dicom_files import write_ct
from manual import guide_text, run_examples
from shapemc import InputError
from shapemc.fitting.solver import Z_90
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.painted_slices import find_painted_slices
from shapemc.io.segmentations import with_segments

CROSSING = [(0, 0.5), (1, 0.6), (2, 0.4)]
AXIAL = [(0, share) for share in (0.1, 0.3, 0.5, 0.7, 0.9)]
TO_RAS = np.array([-1, -1, 1])


def painted(labels, plan, label=1, thickness=1):
    """Return the label on the slices of a plan, each of which is (axis of the array, share of the extent)."""
    inside = voxels(labels) == label
    kept = np.zeros(inside.shape, np.uint8)
    for axis, share in plan:
        layers = np.moveaxis(inside, axis, 0)
        filled = np.flatnonzero(layers.any(axis=(1, 2)))
        first = filled[round(share * (len(filled) - 1))]
        np.moveaxis(kept, axis, 0)[first : first + thickness] = layers[first : first + thickness]
    return image_from_array(grid_of(labels), kept)


def painted_obliquely(labels):
    inside = voxels(labels) == 1
    positions = grid_of(labels).points()
    offsets = positions - positions[inside].mean(axis=0)
    in_planes = np.zeros(inside.shape, bool)
    for normal in np.array([[1, 0.4, 0.2], [-0.3, 1, 0.3], [0.2, -0.4, 1]]):
        in_planes |= np.abs(offsets @ normal) < labels.GetSpacing()[0] / 2
    return image_from_array(grid_of(labels), (inside & in_planes).astype(np.uint8))


def spread_clicks(surface, count):
    clicks = surface.points[:1]
    while len(clicks) < count:
        distances = np.linalg.norm(surface.points[::5, None] - clicks, axis=2).min(axis=1)
        clicks = np.vstack([clicks, surface.points[::5][distances.argmax()]])
    return clicks


def mean_error(surface, result):
    return np.abs(distances_to(surface, result.detailed.points)).mean()


@pytest.fixture(scope="module")
def litres(healthy):
    return VOXEL_ML * np.count_nonzero(voxels(healthy) == 1) / 1e3


@pytest.fixture(scope="module")
def axial_fit(model, healthy):
    return shapemc.fit(model, painted(healthy, AXIAL))


def test_painted_slices_are_counted_and_a_solid_mask_has_none(healthy):
    grid = grid_of(healthy)
    half_finished = voxels(painted(healthy, AXIAL[:3]))
    half_finished[60:] = voxels(healthy)[60:] == 1

    def count(label_voxels):
        return len(find_painted_slices(Mask.from_labels(label_voxels, grid, [1]), grid))

    assert count(voxels(healthy)) == 0
    assert count(voxels(painted(healthy, CROSSING))) == 3
    assert count(voxels(painted(healthy, AXIAL, thickness=3))) == 5
    assert count(voxels(painted(healthy, [(1, 0.5)]))) == 1
    assert count(voxels(painted_obliquely(healthy))) == 3
    assert count(half_finished) > 3


@pytest.mark.parametrize("plan", [CROSSING, AXIAL, "oblique"])
def test_a_few_slices_give_the_whole_lung(model, healthy, true_surface, litres, plan):
    drawing = painted_obliquely(healthy) if plan == "oblique" else painted(healthy, plan)
    result = shapemc.fit(model, drawing)
    assert mean_error(true_surface, result) < 1.5
    assert result.volume == pytest.approx(litres, rel=0.04)
    assert result.uncertainty[~result.observed].mean() > result.uncertainty[result.observed].mean()
    assert result.mesh.points == pytest.approx(result.pose(model.instance(result.coefficients)))
    assert voxels(result.labels)[voxels(drawing) > 0].all()
    assert not result.notes


def test_the_label_map_equals_the_painted_slices(healthy, axial_fit, litres):
    drawing = voxels(painted(healthy, AXIAL))
    is_painted = drawing.any(axis=(1, 2))
    assert (voxels(axial_fit.labels)[is_painted] == drawing[is_painted]).all()
    assert axial_fit.volume_interval[0] < litres < axial_fit.volume_interval[1] < 1.1 * litres


def test_the_advised_slice_and_a_refit_reduce_the_uncertainty(model, healthy, true_surface, axial_fit):
    advice = axial_fit.next_slice
    drawing = voxels(painted(healthy, AXIAL))
    layer = np.moveaxis(voxels(healthy) == 1, 2 - advice.axis, 0)[advice.index]
    np.moveaxis(drawing, 2 - advice.axis, 0)[advice.index] = layer
    refit = shapemc.fit(model, image_from_array(grid_of(healthy), drawing), start=axial_fit)
    assert advice.plane != "axial"
    assert refit.uncertainty.mean() < 0.9 * axial_fit.uncertainty.mean()
    assert mean_error(true_surface, refit) < mean_error(true_surface, axial_fit)
    with pytest.raises(InputError, match="another model"):
        shapemc.fit(model.truncate(5), painted(healthy, AXIAL), start=axial_fit)


def test_a_sparse_mask_is_neither_learned_nor_corrected(model, phantoms, healthy):
    for drawing in (painted(healthy, AXIAL, thickness=2), painted_obliquely(healthy)):
        with pytest.raises(InputError, match="separate slices"):
            shapemc.correct(model, drawing)
    with pytest.raises(InputError, match="separate slices"):
        shapemc.correspond([phantoms[0].labels, phantoms[1].labels, painted(healthy, CROSSING)], labels=[1])


def test_the_other_side_and_wrong_units_are_refused(model, healthy, true_surface):
    with pytest.raises(InputError, match="other side"):
        shapemc.fit(model, painted(healthy, AXIAL, label=2), labels=[1])
    with pytest.raises(InputError, match="units"):
        shapemc.fit(model, spread_clicks(true_surface, 20) / 10)


@pytest.mark.parametrize("plan", [AXIAL, CROSSING])
@pytest.mark.parametrize(("right", "left"), [(1, 2), (2, 1), (1, 1)])
def test_the_right_lung_is_found_among_painted_slices_of_both(model, healthy, litres, plan, right, left):
    both = painted(healthy, plan, 1) * right + painted(healthy, plan, 2) * left
    assert shapemc.fit(model, both, structure="right-lung").volume == pytest.approx(litres, rel=0.06)


def test_one_lung_is_not_stretched_over_the_painted_slices_of_both(model, healthy):
    with pytest.raises(InputError, match="holds more than the model's structure"):
        shapemc.fit(model, painted(healthy > 0, AXIAL), labels=1)


def test_ras_points_that_state_no_space_are_refused(model, true_surface, litres):
    in_ras = spread_clicks(true_surface, 40) * TO_RAS
    with pytest.raises(InputError, match="RAS"):
        shapemc.fit(model, in_ras)
    assert mean_error(true_surface, shapemc.fit(model, in_ras, space="RAS")) < 3
    turned = shapemc.fit(model, in_ras, space="LPS")
    assert "half turn" in turned.notes[0]
    assert turned.volume == pytest.approx(litres, rel=0.1)


def test_the_surface_passes_through_clicks_and_leaves_out_a_stray_one(model, healthy, true_surface, litres):
    clicks = spread_clicks(true_surface, 12)
    result = shapemc.fit(model, clicks, reference=healthy)
    assert np.abs(distances_to(result.detailed, clicks)).max() < 1
    # One case says little about a 90% interval, so the error is compared with three standard deviations.
    deviation = (result.volume_interval[1] - result.volume) / Z_90
    assert abs(result.volume - litres) < min(3 * deviation, 0.2 * litres)
    assert 0.04 * litres < deviation < 0.1 * litres  # The style of clicking alone changes the volume by about 7%.
    assert result.labels.GetSize() == healthy.GetSize()
    assert VOXEL_ML * voxels(result.labels).sum() / 1e3 == pytest.approx(result.volume, rel=0.02)

    stray = true_surface.points.mean(axis=0) + np.array([200, 0, 0])
    result = shapemc.fit(model, np.vstack([spread_clicks(true_surface, 25), stray]), space="LPS")
    assert "left out" in result.notes[0]
    assert result.volume == pytest.approx(litres, rel=0.1)


def test_an_edit_that_leaves_the_model_says_so(model):
    editor = shapemc.Editor(model, model.mean)
    side = model.mean[:, 0].argmin()
    assert not editor.move([side], [model.mean[side] - (8, 0, 0)]).note
    far = editor.move([side], [model.mean[side] - (80, 0, 0)])
    assert "leaves the model" in far.note
    assert "standard deviations" in far.note
    assert "volume changes by +" in far.note


def write_axial_curve(surface, share, path):
    """Write a closed curve of 16 control points around the surface, at a share of its height."""
    height = np.quantile(surface.points[:, 2], share)
    ring = surface.points[np.abs(surface.points[:, 2] - height) < 1.5]
    offsets = ring - ring.mean(axis=0)
    ring = ring[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))]
    controls = [{"position": point} for point in (ring[:: len(ring) // 16] * TO_RAS).tolist()]
    markup = {"type": "ClosedCurve", "coordinateSystem": "RAS", "controlPoints": controls}
    path.write_text(json.dumps({"markups": [markup]}))


def test_the_examples_of_the_guide_run(model, phantoms, healthy, true_surface, litres, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("out/model.shapemc")
    sitk.WriteImage(phantoms[5].ct, "ct.nrrd")
    sitk.WriteImage(healthy[:, :, 45:], "short_scan.nrrd")
    sitk.WriteImage(painted(healthy, CROSSING), "painted.nrrd")
    sitk.WriteImage(painted(healthy, [*CROSSING, (0, 0.2)]), "painted_more.nrrd")
    for name, share in (("upper", 0.8), ("lower", 0.45)):
        write_axial_curve(true_surface, share, tmp_path / f"{name}.mrk.json")
    apex = true_surface.points[[true_surface.points[:, 2].argmax()]]
    shapemc.write_points(apex, "picked.mrk.json")
    shapemc.write_points(apex + 8, "moved.mrk.json")

    variables = run_examples(guide_text("slices.md"))
    assert "Paint the" in capsys.readouterr().out
    assert VOXEL_ML * voxels(sitk.ReadImage("lung.nrrd")).sum() / 1e3 == pytest.approx(litres, rel=0.04)
    assert VOXEL_ML * voxels(sitk.ReadImage("from_curves.nrrd")).sum() / 1e3 == pytest.approx(litres, rel=0.15)
    assert np.linalg.norm(shapemc.read_mesh("edited.vtp").points - (apex + 8), axis=1).min() < 0.01
    top_before = variables["shape"].points[:, 2].max()
    assert variables["edit"].points[:, 2].max() == pytest.approx(top_before + 10, abs=0.5)


def test_a_structure_set_on_a_few_slices_is_completed(model, phantoms, healthy, litres, tmp_path):
    ct_folder = write_ct(phantoms[5].ct, tmp_path / "ct")
    drawing = with_segments(painted(healthy, AXIAL), {1: "Lung R"})
    shapemc.write_image(drawing, tmp_path / "drawn.dcm", ct=ct_folder)
    result = shapemc.fit(model, tmp_path / "drawn.dcm", reference=ct_folder)
    result.save(tmp_path / "lung.dcm")
    completed = shapemc.read_image(tmp_path / "lung.dcm")
    voxel_ml = np.prod(completed.GetSpacing()) / 1e3
    assert voxel_ml * np.count_nonzero(voxels(completed)) / 1e3 == pytest.approx(litres, rel=0.05)
