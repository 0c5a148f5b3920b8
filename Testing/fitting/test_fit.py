"""`fit` on phantoms and contours, and the editing of its result."""

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import shapemc
from beans import distances_to
from dents import VOXEL_ML, voxels
from populations import distance
from shapemc import InputError
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.workflows.edit import edit_case


@pytest.mark.parametrize("verb", [shapemc.fit, shapemc.correct])
def test_the_wrong_side_organ_or_units_are_refused(model, healthy, true_surface, verb):
    left_lung = healthy == 2
    block = pv.Cube(x_length=60, y_length=200, z_length=200).triangulate().subdivide(3)
    ellipsoid = pv.Sphere().scale(np.ptp(true_surface.points, axis=0))
    in_centimetres = true_surface.with_points(true_surface.points / 10)
    mistakes = [
        (left_lung, "other side"),
        (block, "far outside"),
        (ellipsoid, "another organ"),
        (in_centimetres, "wide"),
    ]
    for source, cause in mistakes:
        with pytest.raises(InputError, match=cause):
            verb(model, source, space="LPS")


@pytest.mark.parametrize("lowest_third", ["cropped", "erased"])
def test_the_part_that_was_cut_off_is_predicted(model, healthy, true_surface, lowest_third):
    lung = voxels(healthy) == 1
    litres = VOXEL_ML * lung.sum() / 1e3
    lung_slices = np.flatnonzero(lung.any(axis=(1, 2)))
    first_slice = int(lung_slices[len(lung_slices) // 3])
    erased = sitk.Image(healthy)
    erased[:, :, :first_slice] = 0

    result = shapemc.fit(model, erased if lowest_third == "erased" else erased[:, :, first_slice:])

    assert VOXEL_ML * lung[first_slice:].sum() / 1e3 < 0.9 * litres
    assert result.volume_interval[0] < litres < result.volume_interval[1] < 1.1 * litres
    assert np.abs(distances_to(true_surface, result.mesh.points[~result.observed])).mean() < 4
    assert result.uncertainty[~result.observed].mean() > 1.5 * result.uncertainty[result.observed].mean()
    assert VOXEL_ML * voxels(result.labels).sum() / 1e3 == pytest.approx(litres, rel=0.04)
    assert result.mesh.points == pytest.approx(result.pose(model.instance(result.coefficients)))


def test_a_ct_a_partial_surface_and_landmarks_are_fitted(model, phantoms, true_surface):
    heights = true_surface.face_centres[:, 2]
    upper_part = true_surface.submesh(heights > np.quantile(heights, 0.3))
    landmarks = np.random.default_rng(0).permutation(true_surface.points)[:30]
    for source, max_error in ((phantoms[5].ct, 1.2), (upper_part, 2), (landmarks, 3)):
        errors = np.abs(distances_to(true_surface, shapemc.fit(model, source).mesh.points))
        assert errors.mean() < max_error


def test_numbered_landmarks_are_fitted_in_any_pose(model):
    shape = Rotation.from_rotvec([0, 2.5, 1]).apply(model.instance([1, -1, 1])) + 300
    indices = np.arange(0, 2000, 100)
    assert distance(shapemc.fit(model, shape[indices], indices=indices).mesh.points, shape) < 1.5


def test_a_fit_prints_one_line_and_saves_itself(model, healthy, tmp_path):
    result = shapemc.fit(model, healthy)
    assert repr(result).startswith(f"Fit(2000 points, 100% observed, volume {result.volume:.4g} L")
    assert len(repr(result)) < 100
    for name in ("labels.nrrd", "surface.vtp", "points.csv"):
        result.save(tmp_path / name)
    assert (voxels(shapemc.read_image(tmp_path / "labels.nrrd")) == voxels(result.labels)).all()
    assert pv.read(tmp_path / "surface.vtp")["uncertainty"] == pytest.approx(result.uncertainty)
    assert shapemc.read_points(tmp_path / "points.csv") == pytest.approx(result.mesh.points, abs=1e-3)


def test_contours_are_fitted_in_any_order_and_corrected_point_by_point():
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, 80, endpoint=False)
    harmonics = np.cos(np.arange(2, 5)[:, None] * angles + [[0], [1], [3]])
    radii = 50 + rng.normal([12, 8, 4], 1.5, (13, 3)) @ harmonics
    contours = radii[..., None] * np.column_stack([np.cos(angles), np.sin(angles)])
    model = shapemc.learn(list(contours[:-1]))
    quarter_rotation = np.array([[0, 1], [-1, 0]])
    true_contour = contours[-1] @ quarter_rotation + 40
    assert distance(shapemc.fit(model, rng.permutation(true_contour)).mesh.points, true_contour) < 1.5

    is_displaced = np.isin(np.arange(80), range(20, 26))
    displaced = true_contour.copy()
    displaced[is_displaced] += 20
    result = shapemc.correct(model, displaced)
    assert np.abs(result.mesh.points - true_contour).max() < 1.5
    assert (result.mesh.points[~is_displaced] == true_contour[~is_displaced]).all()
    assert repr(result) == "Correction(replaced 6 of 80 points)"


def test_the_editing_functions_take_a_model_path_and_a_mesh(model, tmp_path):
    path = tmp_path / "lung.shapemc"
    model.save(path)
    points = model.instance([1.0, 0.5])
    mesh = shapemc.Mesh(points, model.domain.faces)
    target = [points[7] + 5]
    expected = shapemc.edit(model, points, [7], target)
    assert shapemc.edit(path, mesh, [7], target) == pytest.approx(expected)
    assert shapemc.Editor(str(path), mesh).move([7], target).points == pytest.approx(expected)
    assert shapemc.ascend(path, mesh) == pytest.approx(shapemc.ascend(model, points))
    assert shapemc.implausibility(path, mesh) == pytest.approx(shapemc.implausibility(model, points))


def test_edit_case_selects_its_control_points_by_position_or_by_number(model):
    mesh = shapemc.Mesh(model.mean, model.domain.faces)
    start = mesh.points[7]
    by_position = edit_case(model, mesh, [start + 5], starts=[start])
    by_number = edit_case(model, mesh, [start + 5], indices=[7])
    assert by_position.mesh.points[7] == pytest.approx(start + 5)
    assert (by_position.mesh.points == by_number.mesh.points).all()
    assert by_number.labels is None
    with pytest.raises(InputError, match="only one of them"):
        edit_case(model, mesh, [start + 5], starts=[start], indices=[7])
    with pytest.raises(InputError, match="each of 2 control points"):
        edit_case(model, mesh, [start + 5], indices=[7, 8])


def test_a_flat_end_is_not_completed_if_the_model_has_learned_it(model, phantoms, healthy):
    def without_base(labels):
        lung = voxels(labels) == 1
        lung[: int(np.quantile(np.nonzero(lung)[0], 0.4))] = False
        return image_from_array(grid_of(labels), lung.astype(np.uint8))

    training = [without_base(phantom.labels) for phantom in phantoms[:3]]
    flat_model = shapemc.learn(shapemc.correspond(training, points=500, allow_unusual=True))
    case = without_base(healthy)
    litres = VOXEL_ML * voxels(case).sum() / 1000
    assert shapemc.fit(flat_model, case).volume == pytest.approx(litres, rel=0.005)
    assert shapemc.fit(model, case).volume > 1.3 * litres
