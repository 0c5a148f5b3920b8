import numpy as np
import pytest
from vtkmodules.vtkCommonDataModel import vtkTriangle

from beans import bean, distances_to, polydata, torus
from shapemc import Mesh
from shapemc.geometry.closest_points import closest_barycentric_weights, signed_distances
from shapemc.geometry.mesh import join_meshes
from shapemc.geometry.mesh_repair import remove_self_intersections, repair_mesh, self_intersecting_faces
from shapemc.geometry.remesh import remesh


def test_area_and_volume_agree_with_vtk():
    mesh = bean(0)
    assert mesh.area == pytest.approx(polydata(mesh).area)
    assert mesh.volume == pytest.approx(polydata(mesh).volume)
    assert mesh.reversed().volume == pytest.approx(-mesh.volume)


def test_topology_counts_handles_over_all_pieces():
    assert bean(0).is_sphere
    both = join_meshes([bean(0), torus()])
    assert (both.handles, both.is_closed, both.is_sphere) == (1, True, False)


def test_distances_agree_with_vtk():
    mesh = bean(1)
    points = mesh.points[::5] + np.random.default_rng(0).normal(0, 1.5, mesh.points[::5].shape)
    assert signed_distances(mesh, points) == pytest.approx(distances_to(mesh, points), abs=0.02)


def test_no_place_in_a_triangle_is_closer_than_the_closest():
    random = np.random.default_rng(0)
    corners, points = random.normal(size=(200, 3, 3)), random.normal(size=(200, 3))
    corners[0, 1] = corners[0, 2] = corners[0, 0]
    found = np.linalg.norm(
        np.einsum("nc,ncd->nd", closest_barycentric_weights(points, corners), corners) - points, axis=1
    )
    tried = np.einsum("sc,ncd->nsd", random.dirichlet([0.2] * 3, 5000), corners)
    best = np.linalg.norm(tried - points[:, None], axis=2).min(axis=1)
    assert (found <= best + 1e-9).all()
    assert (found >= best - 0.05).all()


def test_crossing_faces_are_those_that_vtk_finds():
    one, other = bean(0, 1), bean(1, 2)
    mesh = join_meshes([one, other.with_points(other.points + np.array([20.0, 3, 1]))])
    expected = np.zeros(len(mesh.faces), bool)
    for i in range(len(one.faces)):
        for j in range(len(one.faces), len(mesh.faces)):
            if vtkTriangle.TrianglesIntersect(*mesh.corners[i], *mesh.corners[j]):
                expected[[i, j]] = True
    assert expected.any()
    assert np.array_equal(self_intersecting_faces(mesh), expected)
    assert not self_intersecting_faces(bean(0)).any()


def test_a_spike_through_the_surface_is_untangled():
    mesh = bean(0, 3)
    points = mesh.points.copy()
    points[7] = 2.3 * points.mean(axis=0) - 1.3 * points[7] + [1, 2, 0]
    assert self_intersecting_faces(mesh.with_points(points)).any()
    assert not self_intersecting_faces(remove_self_intersections(mesh.with_points(points))).any()


@pytest.mark.parametrize(("surface", "count"), [(bean(0), 200), (bean(0, 2), 1500), (torus(), 500)])
def test_remeshing_is_exact_even_and_keeps_the_topology(surface, count):
    mesh = remesh(surface, count)
    assert (len(mesh.points), mesh.handles, mesh.is_closed) == (count, surface.handles, True)
    assert mesh.face_areas.std() < 0.25 * mesh.face_areas.mean()
    assert np.abs(distances_to(surface, mesh.points)).max() < 1e-3
    assert mesh.volume > 0.95 * surface.volume
    assert not self_intersecting_faces(mesh).any()


def test_a_shuffled_soup_of_triangles_is_repaired():
    mesh, random = bean(0, 3), np.random.default_rng(0)
    faces = random.permuted(mesh.faces, axis=1)[random.permutation(len(mesh.faces))]
    faces = np.r_[faces, faces[:5], [[3, 3, 9]]]
    soup = Mesh(mesh.points[faces].reshape(-1, 3), np.arange(faces.size).reshape(-1, 3))
    fixed, own = repair_mesh(soup)
    assert (fixed.is_sphere, own) == (True, len(mesh.points))
    assert fixed.volume == pytest.approx(mesh.volume)


def test_each_hole_gets_a_lid():
    mesh = bean(0, 3)
    height = mesh.face_centres[:, 2]
    fixed, own = repair_mesh(mesh.submesh((height > height.min() + 6) & (height < height.max() - 4)))
    assert (fixed.is_sphere, len(fixed.points) - own) == (True, 2)
    assert 0.9 * mesh.volume < fixed.volume < mesh.volume


def test_a_very_fine_mesh_has_its_exact_count():
    mesh = remesh(bean(0), 10_001)
    assert (len(mesh.points), mesh.is_sphere) == (10_001, True)
    assert np.abs(distances_to(bean(0), mesh.points)).mean() < 0.02
