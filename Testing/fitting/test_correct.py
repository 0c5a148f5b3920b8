"""`correct` on phantoms with known faults."""

from functools import partial

import numpy as np
import pytest
import pyvista as pv
from scipy.spatial.transform import Rotation

import shapemc
from beans import distances_to
from dents import VOXEL_ML, ball, chest_wall_tumour, count_differences, right_lung_centre, right_lung_surface, voxels
from populations import distance
from shapemc import Cancelled, InputError
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.segmentations import segments_of, with_segments


def test_a_healthy_lung_is_returned_unchanged(model, healthy):
    result = shapemc.correct(model, healthy)
    assert count_differences(result.labels, healthy) == 0
    assert result.faults == []
    assert result.suspicion.max() < 1


def test_a_dent_and_a_leak_are_repaired_and_the_other_lung_is_unchanged(corrected, faulty, healthy):
    before = voxels(faulty)
    after = voxels(corrected.labels)
    assert count_differences(corrected.labels, healthy) < 0.2 * count_differences(faulty, healthy)
    assert ((after == 2) == (voxels(healthy) == 2)).all()
    assert sorted(fault.kind for fault in corrected.faults) == ["dent", "leak"]
    assert corrected.added_ml == pytest.approx(VOXEL_ML * np.sum(after > before))
    assert corrected.removed_ml == pytest.approx(VOXEL_ML * np.sum(after < before))
    assert corrected.volume == pytest.approx(VOXEL_ML * np.sum(after == 1) / 1e3)


def test_suspicion_is_high_on_the_faults_and_low_elsewhere(corrected, true_surface):
    errors = np.abs(distances_to(true_surface, corrected.original.points[::5]))
    suspicion = corrected.original_suspicion[::5]
    assert suspicion[errors > 4].min() >= 1
    assert np.mean(suspicion[errors < 0.1] >= 1) < 0.05


def test_a_correction_prints_one_line_and_saves_itself(corrected, tmp_path):
    assert repr(corrected).startswith(f"Correction(2 faults, added {corrected.added_ml:.1f} mL")
    assert len(repr(corrected)) < 100
    corrected.save(tmp_path / "labels.nrrd")
    corrected.save(tmp_path / "surface.vtp")
    assert count_differences(shapemc.read_image(tmp_path / "labels.nrrd"), corrected.labels) == 0
    assert pv.read(tmp_path / "surface.vtp")["uncertainty"] == pytest.approx(corrected.uncertainty)
    with pytest.raises(InputError, match="vtp"):
        corrected.save_suspicion(tmp_path / "suspicion.stl")


def test_a_tumour_with_a_narrow_opening_is_filled(model, healthy):
    labels = voxels(healthy)
    k, j, _ = right_lung_centre(labels)
    wall = np.argmax(labels[k + 8, j] == 1)
    labels[ball(labels, (k + 8, j, wall + 9), 6.5)] = 0
    labels[k + 7 : k + 10, j - 1 : j + 2, : wall + 9] = 0  # a channel of 3 × 3 voxels to the outside
    with_tumour = image_from_array(grid_of(healthy), labels)
    result = shapemc.correct(model, with_tumour)
    assert count_differences(result.labels, healthy) < 0.1 * count_differences(with_tumour, healthy)


def test_lobes_layers_and_segment_names_are_preserved(model, faulty, corrected):
    # Layer 0 holds an unrelated segment. Layer 1 holds the lungs, with the right lung divided into lobes.
    lungs = voxels(faulty)
    lungs[:60][lungs[:60] == 1] = 3
    lungs[57:60][lungs[57:60] == 3] = 4
    region = 9 * ball(lungs, (60, 50, 40), 30).astype(np.uint8)
    names = {9: "region", 1: "right upper lobe", 2: "left lung", 3: "right lower lobe", 4: "right middle lobe"}
    segmentation = with_segments(image_from_array(grid_of(faulty), np.stack([region, lungs], axis=-1)), names)
    for segment in (1, 2, 3, 4):
        segmentation.SetMetaData(f"Segment{segment}_Layer", "1")

    result = shapemc.correct(model, segmentation, structure="right-lung").labels

    new_region, new_lungs = np.moveaxis(voxels(result), -1, 0)
    assert segments_of(result) == segments_of(segmentation)
    assert (new_region == region).all()
    assert (np.isin(new_lungs, [1, 3, 4]) == (voxels(corrected.labels) == 1)).all()
    top_of_lower_lobe = np.argwhere(new_lungs == 3)[:, 0].max()
    top_of_filled_dent = np.argwhere(new_lungs > lungs)[:, 0].max()
    assert top_of_lower_lobe < 70 < top_of_filled_dent
    assert (voxels(segmentation)[..., 1] == lungs).all(), "The input was changed."


def two_lobes(phantom):
    """Return the phantom's right lung with the label 1 above its centroid and the label 2 below."""
    lobes = (voxels(phantom.labels) == 1).astype(np.uint8)
    k, _, _ = right_lung_centre(lobes)
    lobes[:k] *= 2
    return image_from_array(grid_of(phantom.labels), lobes)


def test_a_leak_into_the_next_lobe_is_given_to_that_lobe(phantoms):
    training = [two_lobes(phantom) for phantom in phantoms[:3]]
    model = shapemc.learn(shapemc.correspond(training, labels=[[1], [2]], points=1500))
    true_lobes = two_lobes(phantoms[5])
    labels = voxels(true_lobes)
    labels[ball(labels, right_lung_centre(labels > 0), 8) & (labels == 1)] = 2
    with_leak = image_from_array(grid_of(true_lobes), labels)

    result = shapemc.correct(model, with_leak)

    assert ((voxels(result.labels) > 0) == (labels > 0)).all()
    assert count_differences(result.labels, true_lobes) < 0.2 * count_differences(with_leak, true_lobes)
    touching_lobes_in_one_mesh = shapemc.fit(model, true_lobes).mesh
    assert shapemc.fit(model, touching_lobes_in_one_mesh).volume == pytest.approx(result.volume, rel=0.05)


def test_a_rotated_mesh_is_corrected_in_its_own_frame(model, faulty, true_surface):
    rotation = Rotation.from_rotvec([2.0, 0.5, 0])
    mesh = right_lung_surface(faulty)
    result = shapemc.correct(model, mesh.with_points(rotation.apply(mesh.points)))
    errors = np.abs(distances_to(true_surface, rotation.inv().apply(result.mesh.points[::20])))
    assert errors.max() < 5
    assert np.median(errors) < 0.01


def test_a_model_with_four_modes_can_correct(cohort, faulty, healthy):
    result = shapemc.correct(shapemc.learn(cohort, method="pca"), faulty)
    assert count_differences(result.labels, healthy) < 0.25 * count_differences(faulty, healthy)
    assert len(result.coefficients) == 4


def test_correction_can_be_cancelled(model, faulty):
    def cancel(stage, done, total):
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        shapemc.correct(model, faulty, progress=cancel)


def test_a_surface_in_correspondence_moves_only_in_its_dent(model, healthy):
    mesh = shapemc.fit(model, healthy).detailed
    lateral_point = mesh.points[mesh.points[:, 0].argmin()]
    distances = np.linalg.norm(mesh.points - lateral_point, axis=1)
    depths = 0.8 * np.sqrt((25**2 - distances**2).clip(0))
    dented = mesh.points - mesh.point_normals * depths[:, None]
    result = shapemc.correct(model, dented).mesh.points
    assert distance(result[distances < 25], mesh.points[distances < 25]) < 2
    assert (result[distances > 45] == dented[distances > 45]).all()


def test_a_build_marks_a_tumour_in_a_ct_as_not_observed(phantoms, tmp_path):
    grid = grid_of(phantoms[0].ct)
    tumour = chest_wall_tumour(voxels(phantoms[0].labels))
    hounsfield_units = voxels(phantoms[0].ct)
    hounsfield_units[tumour] = 30
    scans = [image_from_array(grid, hounsfield_units), phantoms[1].ct, phantoms[2].ct]

    build = shapemc.build(scans, tmp_path, structure="right-lung")

    missing_ml = {row.case: row.missing_tissue_ml for row in build.quality}
    expected_ml = [VOXEL_ML * tumour.sum(), 0, 0]
    assert [missing_ml[name] for name in build.cohort.names] == pytest.approx(expected_ml, rel=0.3)
    unobserved = build.cohort.shapes[0][~build.cohort.observed[0]]
    assert len(unobserved) > 10
    assert np.linalg.norm(unobserved - grid.points()[tumour].mean(axis=0), axis=1).max() < 45
    assert build.cohort.observed[1:].all()


def test_a_lung_without_a_lobe_is_refused_unless_it_is_allowed_or_repaired(model, healthy):
    _, y, z = np.moveaxis(grid_of(healthy).points(), -1, 0)
    lung = voxels(healthy) == 1
    upper_lobes = lung & (z > y - 70)
    image = image_from_array(grid_of(healthy), upper_lobes.astype(np.uint8))
    for verb in (shapemc.fit, partial(shapemc.correct, sensitivity=0.001)):
        with pytest.raises(InputError, match=r"without its lower lobe.*`allow_unusual`"):
            verb(model, image)
        litres = verb(model, image, allow_unusual=True).volume
        assert litres == pytest.approx(VOXEL_ML * upper_lobes.sum() / 1000, rel=0.01)
    assert shapemc.correct(model, image).volume == pytest.approx(VOXEL_ML * lung.sum() / 1000, rel=0.05)
