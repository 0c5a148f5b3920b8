import numpy as np
import pytest
import pyvista as pv
from scipy.sparse.csgraph import connected_components

from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.partition import partition, randomly_rotated_cells
from shapemc.geometry.sphere_map import sphere_map


def mesh_of(surface):
    surface = surface.triangulate().clean(tolerance=1e-6)
    return Mesh(np.array(surface.points, dtype=float), surface.regular_faces)


@pytest.fixture(scope="module")
def ball():
    return mesh_of(pv.Icosphere(nsub=3))


@pytest.fixture(scope="module")
def torus():
    return mesh_of(pv.ParametricTorus(u_res=50, v_res=30))


def test_a_genus_0_mesh_gets_leopardis_cells(ball):
    assert np.array_equal(partition(ball, 10, seed=3), randomly_rotated_cells(sphere_map(ball), 10, 3))


@pytest.mark.parametrize("seed", range(3))
def test_a_surface_with_a_handle_gets_connected_parts_of_equal_area(torus, seed):
    parts = partition(torus, 10, seed=seed)
    assert np.bincount(parts, torus.point_areas) == pytest.approx(np.full(10, torus.area / 10), rel=0.02)
    for part in range(10):
        members = np.flatnonzero(parts == part)
        pieces = connected_components(torus.adjacency[members][:, members])[1]
        assert np.bincount(pieces).max() >= 0.98 * len(members)


def test_pieces_get_parts_by_their_area(ball):
    pair = join_meshes([ball, ball.with_points(2 * ball.points + [5, 0, 0])])
    parts = partition(pair, 10)
    assert np.bincount(parts, pair.point_areas) == pytest.approx(np.full(10, pair.area / 10), rel=0.03)


def test_a_contour_is_cut_into_arcs():
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    parts = partition(np.c_[np.cos(angles), 2 * np.sin(angles)], 10)
    assert np.bincount(parts).tolist() == [20] * 10
    assert np.count_nonzero(parts != np.roll(parts, 1)) == 10


@pytest.mark.parametrize("shape", [(400,), (30, 40), (10, 10, 12)])
def test_a_grid_is_cut_into_compact_equal_parts(shape):
    points = np.indices(shape).reshape(len(shape), -1).T
    parts = partition(points, 10)
    assert np.bincount(parts).tolist() == [len(points) // 10] * 10
    assert np.mean([points[parts == part].var(axis=0).sum() for part in range(10)]) < 0.4 * points.var(axis=0).sum()


def test_the_seed_places_the_parts(torus):
    assert np.array_equal(partition(torus, seed=1), partition(torus, seed=1))
    assert not np.array_equal(partition(torus, seed=1), partition(torus, seed=2))


@pytest.mark.parametrize("shape", [mesh_of(pv.Icosahedron()), np.zeros((12, 2)), np.eye(12)])
def test_no_part_is_empty(shape):
    for count in range(1, 13):
        assert np.unique(partition(shape, count)).tolist() == list(range(count))


@pytest.mark.parametrize(("points", "count"), [(np.eye(3), 4), (np.eye(3), 0), (np.eye(3), 1.5), ([[np.nan, 0]], 1)])
def test_impossible_requests_are_refused(points, count):
    with pytest.raises(InputError):
        partition(points, count)
