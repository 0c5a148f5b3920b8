"""Displacement fields, and other values on grids."""

from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shapemc.geometry.deformation import jacobians
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid, Lattice
from shapemc.geometry.interpolation import extrapolate, linear_weights
from shapemc.imaging.images import image_from_array


def sine_warp(points, amplitude=6):
    return points + amplitude * np.sin(points[:, [2, 0, 1]] / 25)


@pytest.fixture
def grid():
    """An oblique, left-handed grid."""
    axes = Rotation.from_rotvec([0.2, -0.3, 0.5]).as_matrix() * [1, -1, 1]
    corners = np.array([[-60.0, -40, -50], [60, 40, 50]])
    return Grid.around(corners, spacing=8, margin=40, axes=axes)


@pytest.fixture
def field(grid):
    return DisplacementField.from_map(sine_warp, grid)


@pytest.fixture
def points():
    return np.random.default_rng(0).uniform(-35, 35, (200, 3))


def test_a_field_and_the_linear_weights_move_points_as_itk_does(field, grid, points):
    transform = sitk.DisplacementFieldTransform(image_from_array(grid, field.vectors.astype(float)))
    expected = np.array([transform.TransformPoint(point) for point in points.tolist()])
    assert field(points) == pytest.approx(expected, abs=1e-6)
    displacements = linear_weights(grid, points) @ field.vectors.reshape(-1, 3)
    assert points + displacements == pytest.approx(expected, abs=1e-4)


def test_the_inverse_returns_every_point(field, points):
    assert field.inverse_points(field(points)) == pytest.approx(points, abs=0.05)
    assert field.inverse()(field(points)) == pytest.approx(points, abs=0.2)


def test_the_jacobian_of_a_linear_map_is_its_determinant(grid):
    matrix = np.array([[0.9, 0.2, 0], [-0.1, 1.1, 0.3], [0.2, 0, 0.7]])
    field = DisplacementField.from_map(lambda points: points @ matrix.T, grid)
    assert np.allclose(field.jacobian(), np.linalg.det(matrix), atol=1e-4)
    assert np.allclose(field.min_cell_jacobians(), np.linalg.det(matrix), atol=1e-4)


def test_a_fold_within_one_cell_is_found_and_removed_without_changing_distant_nodes(field, grid):
    one_node_along_i = grid.to_world.matrix[:, 0]
    field.vectors[5, 6, 7] += 1.5 * one_node_along_i
    assert field.jacobian().min() > 0
    assert field.min_cell_jacobians().min() < 0
    unfolded = field.without_folds()
    assert unfolded.min_cell_jacobians().min() > 0
    assert np.array_equal(unfolded.vectors[15:], field.vectors[15:])


def test_a_field_with_many_large_folds_is_unfolded(grid, points):
    unfolded = DisplacementField.from_map(partial(sine_warp, amplitude=60), grid).without_folds()
    assert np.linalg.det(jacobians(unfolded, points, delta=0.01)).min() > 0


def test_an_extended_field_contains_distant_points_and_moves_them_the_same(field, points):
    distant_points = 8 * points
    extended = field.covering(distant_points)
    assert extended.grid.border_distances(distant_points).min() > 0
    assert extended(distant_points) == pytest.approx(field(distant_points), abs=1e-6)


def test_extrapolated_values_keep_their_slope_at_the_border_and_then_level_off():
    coordinates = np.indices((41, 41, 41)) - 20.0
    ramp = coordinates[0]
    ball = (coordinates**2).sum(axis=0) < 8**2
    extrapolated = extrapolate(ramp[ball][None], np.flatnonzero(ball), ball.shape)[0]
    just_outside = ndimage.binary_dilation(ball) & ~ball
    assert np.array_equal(extrapolated[ball], ramp[ball])
    assert np.abs(extrapolated - ramp)[just_outside].max() < 0.6
    assert np.abs(extrapolated).max() < 11


def test_a_lattice_with_gaps_is_recognized():
    indices = np.argwhere(np.random.default_rng(0).random((9, 7)) < 0.6)
    positions = (indices * [1.7, 0.3] - 5).astype(np.float32)
    assert np.array_equal(Lattice.from_positions(positions).indices, indices)


def test_scattered_points_are_not_a_lattice_even_when_rounded(points):
    assert Lattice.from_positions(points) is None
    assert Lattice.from_positions(points.round(1)) is None
