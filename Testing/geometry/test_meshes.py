"""Meshes: their measures, closest points, self-intersections, repair and remeshing."""

from itertools import product

import numpy as np
import pytest
from vtkmodules.vtkCommonDataModel import vtkTriangle

from beans import bean, distances_to, polydata, torus
from shapemc import Mesh, read_mesh, read_points
from shapemc.geometry.closest_points import closest_barycentric_weights, signed_distances
from shapemc.geometry.mesh import join_meshes
from shapemc.geometry.mesh_repair import remove_self_intersections, repair_mesh, self_intersecting_faces
from shapemc.geometry.remesh import MAX_RELAXED_POINTS, remesh, subdivide_to


def test_area_and_volume_agree_with_vtk():
    mesh = bean(0)
    assert mesh.area == pytest.approx(polydata(mesh).area)
    assert mesh.volume == pytest.approx(polydata(mesh).volume)
    assert mesh.reversed().volume == pytest.approx(-mesh.volume)


def test_handles_are_counted_over_all_components():
    assert bean(0).is_sphere
    sphere_and_torus = join_meshes([bean(0), torus()])
    assert sphere_and_torus.handles == 1
    assert sphere_and_torus.is_closed
    assert not sphere_and_torus.is_sphere


def test_a_mesh_saves_itself_as_a_mesh_or_as_points(tmp_path):
    mesh = bean(0, 1)
    mesh.save(tmp_path / "bean.vtp")
    mesh.save(tmp_path / "bean.csv")
    saved = read_mesh(tmp_path / "bean.vtp")
    assert np.array_equal(saved.faces, mesh.faces)
    assert saved.points == pytest.approx(mesh.points)
    assert read_points(tmp_path / "bean.csv") == pytest.approx(mesh.points)


def test_signed_distances_agree_with_vtk():
    mesh = bean(1)
    on_surface = mesh.points[::5]
    points = on_surface + np.random.default_rng(0).normal(0, 1.5, on_surface.shape)
    assert signed_distances(mesh, points) == pytest.approx(distances_to(mesh, points), abs=0.02)


def test_the_closest_point_in_a_triangle_agrees_with_dense_sampling():
    rng = np.random.default_rng(0)
    corners = rng.normal(size=(200, 3, 3))
    corners[0] = corners[0, 0]  # a triangle that is a single point
    points = rng.normal(size=(200, 3))

    closest = np.einsum("nc,ncd->nd", closest_barycentric_weights(points, corners), corners)
    distances = np.linalg.norm(closest - points, axis=1)

    samples = np.einsum("sc,ncd->nsd", rng.dirichlet([0.2] * 3, 5000), corners)
    sampled_distances = np.linalg.norm(samples - points[:, None], axis=2).min(axis=1)
    assert (distances <= sampled_distances + 1e-9).all()
    assert (distances >= sampled_distances - 0.05).all()


def test_self_intersecting_faces_agree_with_vtk():
    first = bean(0, 1)
    second = bean(1, 2)
    mesh = join_meshes([first, second.with_points(second.points + np.array([20.0, 3, 1]))])
    first_faces = range(len(first.faces))
    second_faces = range(len(first.faces), len(mesh.faces))
    expected = np.zeros(len(mesh.faces), bool)
    for face, other_face in product(first_faces, second_faces):
        if vtkTriangle.TrianglesIntersect(*mesh.corners[face], *mesh.corners[other_face]):
            expected[[face, other_face]] = True
    assert expected.any()
    assert np.array_equal(self_intersecting_faces(mesh), expected)
    assert not self_intersecting_faces(bean(0)).any()


def test_a_spike_through_the_opposite_side_is_removed():
    mesh = bean(0, 3)
    points = mesh.points.copy()
    centre = points.mean(axis=0)
    points[7] = centre - 1.3 * (points[7] - centre) + [1, 2, 0]
    spiked = mesh.with_points(points)
    assert self_intersecting_faces(spiked).any()
    assert not self_intersecting_faces(remove_self_intersections(spiked)).any()


def test_a_face_that_is_folded_back_without_an_intersection_is_unfolded():
    mesh = bean(0)
    a, b, c = mesh.faces[0]
    tip = len(mesh.points)
    beyond_edge = mesh.corners[0].T @ [0.6, 0.6, -0.2] + 0.2 * mesh.spacing * mesh.point_normals[a]
    folded = Mesh(np.r_[mesh.points, [beyond_edge]], np.r_[[[a, b, tip], [b, c, tip], [c, a, tip]], mesh.faces[1:]])
    assert not self_intersecting_faces(folded).any()
    assert folded.face_vectors[0] @ mesh.face_vectors[0] < 0
    assert (remove_self_intersections(folded).face_vectors[:3] @ mesh.face_vectors[0] > 0).all()


def test_disconnected_shuffled_repeated_and_degenerate_triangles_are_repaired():
    mesh = bean(0, 3)
    rng = np.random.default_rng(0)
    faces = rng.permuted(mesh.faces, axis=1)
    faces = faces[rng.permutation(len(faces))]
    faces = np.r_[faces, faces[:5], [[3, 3, 9]]]
    separate_triangles = Mesh(mesh.points[faces].reshape(-1, 3), np.arange(faces.size).reshape(-1, 3))
    repaired, original_point_count = repair_mesh(separate_triangles)
    assert repaired.is_sphere
    assert original_point_count == len(mesh.points)
    assert repaired.volume == pytest.approx(mesh.volume)


def test_each_hole_is_closed_with_one_new_point():
    mesh = bean(0, 3)
    heights = mesh.face_centres[:, 2]
    without_top_and_bottom = mesh.submesh((heights > heights.min() + 6) & (heights < heights.max() - 4))
    repaired, original_point_count = repair_mesh(without_top_and_bottom)
    assert repaired.is_sphere
    assert len(repaired.points) == original_point_count + 2
    assert 0.9 * mesh.volume < repaired.volume < mesh.volume


@pytest.mark.parametrize(("surface", "count"), [(bean(0), 200), (bean(0, 2), 1500), (torus(), 500)])
def test_remeshing_gives_the_exact_count_even_faces_and_the_same_topology(surface, count):
    mesh = remesh(surface, count)
    assert len(mesh.points) == count
    assert mesh.is_closed
    assert mesh.handles == surface.handles
    assert mesh.face_areas.std() < 0.25 * mesh.face_areas.mean()
    assert np.abs(distances_to(surface, mesh.points)).max() < 1e-3
    assert mesh.volume > 0.95 * surface.volume
    assert not self_intersecting_faces(mesh).any()


def test_remeshing_by_subdivision_also_gives_the_exact_count():
    count = MAX_RELAXED_POINTS + 1
    mesh = remesh(bean(0), count)
    assert len(mesh.points) == count
    assert mesh.is_sphere
    assert np.abs(distances_to(bean(0), mesh.points)).mean() < 0.02


@pytest.mark.parametrize(("surface", "count"), [(bean(0), 3170), (bean(0), 3185), (torus(), 3207)])
def test_subdivision_reaches_any_count_and_keeps_the_surface(surface, count):
    coarse = remesh(surface, 200)
    fine = subdivide_to(coarse, count)
    assert len(fine.points) == count
    assert fine.is_closed
    assert fine.handles == surface.handles
    assert fine.area == pytest.approx(coarse.area, rel=1e-9)
    assert fine.volume == pytest.approx(coarse.volume, rel=1e-9)
