"""Leopardi's equal-area cells on the sphere, and partitions of meshes and point sets."""

import numpy as np
import pytest
import pyvista as pv
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.mesh import join_meshes
from shapemc.geometry.partition import equal_area_cells, partition, randomly_rotated_cells, zone_sizes
from shapemc.geometry.polydata import from_polydata
from shapemc.geometry.sphere_map import sphere_map

NORTH_POLE = [0.0, 0.0, 1.0]
SOUTH_POLE = [0.0, 0.0, -1.0]


def to_mesh(surface):
    return from_polydata(surface.triangulate().clean(tolerance=1e-6))


@pytest.fixture(scope="module")
def directions():
    return unit_vectors(np.random.default_rng(0).standard_normal((200_000, 3)))


@pytest.fixture(scope="module")
def ball():
    return to_mesh(pv.Icosphere(nsub=3))


@pytest.fixture(scope="module")
def torus():
    return to_mesh(pv.ParametricTorus(u_res=50, v_res=30))


def test_zone_sizes_agree_with_leopardis_code():
    eqsp = pytest.importorskip("eqsp")
    for count in range(1, 400):
        _, sizes = eqsp.eq_caps(2, count)
        expected = np.ravel(sizes).tolist()
        # An odd cell at the equator may go to either hemisphere.
        assert zone_sizes(count).tolist() in (expected, expected[::-1])


@pytest.mark.parametrize("count", [2, 3, 10, 34])
def test_zone_borders_agree_with_leopardis_code(directions, count):
    eqsp = pytest.importorskip("eqsp")
    border_angles, sizes = eqsp.eq_caps(2, count)
    expected_zones = np.searchsorted(border_angles, np.arccos(directions[:, 2]))
    zone_of_cell = np.repeat(np.arange(len(sizes)), np.asarray(sizes, dtype=int))
    assert np.array_equal(zone_of_cell[equal_area_cells(directions, count)], expected_zones)


@pytest.mark.parametrize("count", [1, 2, 3, 10, 33])
def test_cells_have_equal_areas(directions, count):
    fractions = np.bincount(randomly_rotated_cells(directions, count, seed=1)) / len(directions)
    assert fractions == pytest.approx(np.full(count, 1 / count), rel=0.05)


def test_the_poles_lie_in_the_first_and_the_last_cell():
    assert equal_area_cells(np.array([NORTH_POLE, SOUTH_POLE]), 10).tolist() == [0, 9]


def test_a_random_rotation_puts_a_point_in_each_cell_equally_often():
    cells = [randomly_rotated_cells(np.array([NORTH_POLE]), 10, seed)[0] for seed in range(1000)]
    assert np.bincount(cells) == pytest.approx(np.full(10, 100), abs=35)


def test_a_genus_0_mesh_is_partitioned_by_leopardis_cells(ball):
    expected = randomly_rotated_cells(sphere_map(ball), 10, seed=3)
    assert np.array_equal(partition(ball, 10, seed=3), expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_surface_with_a_handle_gets_connected_parts_of_equal_area(torus, seed):
    parts = partition(torus, 10, seed=seed)
    assert np.bincount(parts, torus.point_areas) == pytest.approx(np.full(10, torus.area / 10), rel=0.02)
    for part in range(10):
        members = np.flatnonzero(parts == part)
        _, components = connected_components(torus.adjacency[members][:, members])
        assert np.bincount(components).max() >= 0.98 * len(members)


def test_a_mesh_with_two_components_of_different_size_gets_parts_of_equal_area(ball):
    two_balls = join_meshes([ball, ball.with_points(2 * ball.points + [5, 0, 0])])
    parts = partition(two_balls, 10)
    assert np.bincount(parts, two_balls.point_areas) == pytest.approx(np.full(10, two_balls.area / 10), rel=0.03)


def test_a_closed_contour_is_cut_into_equal_arcs():
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    parts = partition(np.c_[np.cos(angles), 2 * np.sin(angles)], 10)
    assert np.bincount(parts).tolist() == [20] * 10
    border_count = np.count_nonzero(parts != np.roll(parts, 1))
    assert border_count == 10


@pytest.mark.parametrize("shape", [(400,), (30, 40), (10, 10, 12)])
def test_a_grid_is_cut_into_compact_equal_parts(shape):
    points = np.indices(shape).reshape(len(shape), -1).T
    parts = partition(points, 10)
    assert np.bincount(parts).tolist() == [len(points) // 10] * 10
    variances_within_parts = [points[parts == part].var(axis=0).sum() for part in range(10)]
    assert np.mean(variances_within_parts) < 0.4 * points.var(axis=0).sum()


def test_the_seed_determines_the_partition(torus):
    assert np.array_equal(partition(torus, seed=1), partition(torus, seed=1))
    assert not np.array_equal(partition(torus, seed=1), partition(torus, seed=2))


@pytest.mark.parametrize("shape", [to_mesh(pv.Icosahedron()), np.zeros((12, 2)), np.eye(12)])
def test_no_part_is_empty(shape):
    for count in range(1, 13):
        assert np.unique(partition(shape, count)).tolist() == list(range(count))


@pytest.mark.parametrize(("points", "count"), [(np.eye(3), 4), (np.eye(3), 0), (np.eye(3), 1.5), ([[np.nan, 0]], 1)])
def test_impossible_counts_and_missing_points_are_refused(points, count):
    with pytest.raises(InputError):
        partition(points, count)
