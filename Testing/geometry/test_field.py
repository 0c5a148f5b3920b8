import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid, Lattice
from shapemc.geometry.interpolation import extrapolate, linear_weights
from shapemc.imaging.images import image_from_array


@pytest.fixture
def grid():
    axes = Rotation.from_rotvec([0.2, -0.3, 0.5]).as_matrix() * [1, -1, 1]
    return Grid.around(np.array([[-60.0, -40, -50], [60, 40, 50]]), 8, 40, axes)


@pytest.fixture
def points():
    return np.random.default_rng(0).uniform(-35, 35, (200, 3))


def waves(points, height=6):
    return points + height * np.sin(points[:, [2, 0, 1]] / 25)


def test_a_field_moves_points_as_itk_does(grid, points):
    field = DisplacementField.from_map(waves, grid)
    itk = sitk.DisplacementFieldTransform(image_from_array(grid, field.vectors.astype(float)))
    expected = np.array([itk.TransformPoint(point) for point in points.tolist()])
    assert field(points) == pytest.approx(expected, abs=1e-6)
    assert points + linear_weights(grid, points) @ field.vectors.reshape(-1, 3) == pytest.approx(expected, abs=1e-4)


def test_the_inverse_brings_points_back(grid, points):
    field = DisplacementField.from_map(waves, grid)
    assert field.inverse_points(field(points)) == pytest.approx(points, abs=0.05)
    assert field.inverse()(field(points)) == pytest.approx(points, abs=0.2)


def test_the_jacobian_of_a_linear_map_is_its_determinant(grid):
    matrix = np.array([[0.9, 0.2, 0], [-0.1, 1.1, 0.3], [0.2, 0, 0.7]])
    field = DisplacementField.from_map(lambda points: points @ matrix.T, grid)
    for found in (field.jacobian(), field.least_jacobians()):
        assert np.allclose(found, np.linalg.det(matrix), atol=1e-4)


def test_a_fold_within_one_cell_is_found_and_removed_and_the_rest_is_kept(grid):
    field = DisplacementField.from_map(waves, grid)
    field.vectors[5, 6, 7] += 1.5 * grid.to_world.matrix[:, 0]
    assert field.jacobian().min() > 0 > field.least_jacobians().min()
    mended = field.without_folds()
    assert mended.least_jacobians().min() > 0
    assert np.array_equal(mended.vectors[15:], field.vectors[15:])


def test_even_a_wild_field_unfolds(grid, points):
    mended = DisplacementField.from_map(lambda points: waves(points, 60), grid).without_folds()
    slopes = mended((points[:, None] + 0.01 * np.eye(3)).reshape(-1, 3)).reshape(-1, 3, 3) - mended(points)[:, None]
    assert np.linalg.det(slopes).min() > 0


def test_a_covering_field_reaches_the_points_and_moves_them_the_same(grid, points):
    field, far = DisplacementField.from_map(waves, grid), 8 * points
    wide = field.covering(far)
    assert wide.grid.border_distances(far).min() > 0
    assert wide(far) == pytest.approx(field(far), abs=1e-6)


def test_continued_values_keep_their_slope_at_the_rim_and_level_off():
    places = np.indices((41, 41, 41)) - 20.0
    inside = (places**2).sum(axis=0) < 64
    whole = extrapolate(places[0][inside][None], np.flatnonzero(inside), inside.shape)[0]
    rim = ndimage.binary_dilation(inside) & ~inside
    assert np.array_equal(whole[inside], places[0][inside])
    assert np.abs(whole - places[0])[rim].max() < 0.6
    assert np.abs(whole).max() < 11


def test_a_lattice_is_recognized_with_gaps_and_scattered_points_are_not(points):
    indices = np.argwhere(np.random.default_rng(0).random((9, 7)) < 0.6)
    lattice = Lattice.from_positions((indices * [1.7, 0.3] - 5).astype(np.float32))
    assert np.array_equal(lattice.indices, indices)
    assert Lattice.from_positions(points) is None
    assert Lattice.from_positions(points.round(1)) is None
