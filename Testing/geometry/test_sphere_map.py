"""The map of a genus-0 mesh onto the unit sphere."""

import numpy as np
import pytest
import pyvista as pv
from scipy.ndimage import gaussian_filter

from shapemc.arrays import dot_products, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.partition import randomly_rotated_cells
from shapemc.geometry.polydata import from_polydata
from shapemc.geometry.sphere_map import SphereEnergy, sphere_map

MAX_CELL_AREA_ERROR = 0.07


def to_mesh(surface):
    return from_polydata(surface.triangulate().clean(tolerance=1e-6))


def voxel_surface(mask):
    """Return the unsmoothed surface of the largest component of a mask."""
    image = pv.wrap(np.pad(mask, 1).astype(float))
    return to_mesh(image.contour([0.5]).extract_largest())


def ellipsoid(*radii):
    ball = to_mesh(pv.Icosphere(nsub=4))
    return ball.with_points(ball.points * radii)


def six_armed_star():
    mask = np.zeros((41, 41, 41), dtype=bool)
    mask[18:23, 18:23, :] = True
    mask[18:23, :, 18:23] = True
    mask[:, 18:23, 18:23] = True
    return voxel_surface(mask)


def irregular_ball():
    noise = gaussian_filter(np.random.default_rng(0).standard_normal((30, 30, 30)), 3)
    distances_from_centre = np.linalg.norm(np.indices(noise.shape) - 14.5, axis=0)
    return voxel_surface(distances_from_centre + 40 * noise < 10)


def ellipsoid_with_degenerate_faces():
    mesh = ellipsoid(1, 2, 3)
    starts, ends = mesh.edges[::40].T
    points = mesh.points.copy()
    points[starts] = points[ends]
    return mesh.with_points(points)


def assert_covers_the_sphere_once(points, faces):
    assert np.allclose(np.linalg.norm(points, axis=1), 1)
    determinants = np.linalg.det(points[faces])
    assert determinants.min() > 0
    a, b, c = points[faces].transpose(1, 0, 2)
    solid_angles = 2 * np.arctan2(determinants, 1 + dot_products(a, b) + dot_products(b, c) + dot_products(c, a))
    assert solid_angles.sum() == pytest.approx(4 * np.pi)


def largest_cell_area_error(mesh, points):
    """Return the largest relative error of the area on the mesh of ten equal cells, over 100 rotations."""
    areas = [np.bincount(randomly_rotated_cells(points, 10, seed), mesh.point_areas) for seed in range(100)]
    return np.abs(10 * np.array(areas) / mesh.area - 1).max()


@pytest.mark.parametrize(
    "make_mesh",
    [
        pytest.param(lambda: ellipsoid(1, 1, 20), id="needle"),
        pytest.param(lambda: ellipsoid(1, 1, 0.02), id="disc"),
        pytest.param(lambda: to_mesh(pv.Sphere(theta_resolution=120)), id="uneven faces"),
        irregular_ball,
        ellipsoid_with_degenerate_faces,
    ],
)
def test_equal_cells_on_the_sphere_have_equal_areas_on_the_mesh(make_mesh):
    mesh = make_mesh()
    points = sphere_map(mesh)
    assert_covers_the_sphere_once(points, mesh.faces)
    assert largest_cell_area_error(mesh, points) < MAX_CELL_AREA_ERROR


@pytest.mark.parametrize(
    "make_mesh",
    [
        six_armed_star,
        pytest.param(lambda: voxel_surface(np.ones((1, 1, 200))), id="thread"),
        pytest.param(lambda: to_mesh(pv.Cone(resolution=100)), id="cone"),
        pytest.param(lambda: to_mesh(pv.Tetrahedron()), id="tetrahedron"),
        pytest.param(lambda: to_mesh(pv.Octahedron()), id="octahedron"),
        pytest.param(lambda: to_mesh(pv.Cube()), id="cube"),
    ],
)
def test_no_face_flips_even_where_area_cannot_be_preserved(make_mesh):
    mesh = make_mesh()
    assert_covers_the_sphere_once(sphere_map(mesh), mesh.faces)


def test_equal_cells_have_equal_areas_on_a_real_lung(data):
    lungs = np.load(data / "benchmarks" / "lungs.npz")
    lung = Mesh(lungs["samples"][0], lungs["faces"])
    points = sphere_map(lung)
    assert_covers_the_sphere_once(points, lung.faces)
    assert largest_cell_area_error(lung, points) < MAX_CELL_AREA_ERROR


def test_faces_may_point_inward():
    inward = to_mesh(pv.Icosphere(nsub=2)).reversed()
    assert_covers_the_sphere_once(sphere_map(inward), inward.faces)


def test_faces_may_have_mixed_orientations():
    mesh = to_mesh(pv.Icosphere(nsub=2))
    mixed_faces = mesh.faces.copy()
    mixed_faces[1::3] = mesh.faces[1::3, ::-1]
    assert_covers_the_sphere_once(sphere_map(Mesh(mesh.points, mixed_faces)), mesh.faces)


def test_surfaces_that_are_not_topological_spheres_are_refused():
    ball = to_mesh(pv.Icosphere(nsub=1))
    ball_with_hole = Mesh(ball.points, ball.faces[1:])
    two_balls = join_meshes([ball, ball])

    # Two balls that share two opposite points have the Euler characteristic of one sphere.
    opposite_points = np.array([0, (ball.points @ ball.points[0]).argmin()])
    merged_indices = np.arange(len(two_balls.points))
    merged_indices[len(ball.points) + opposite_points] = opposite_points
    all_faces = np.ones(len(two_balls.faces), dtype=bool)
    touching_balls = Mesh(two_balls.points, merged_indices[two_balls.faces]).submesh(all_faces)
    assert touching_balls.is_sphere

    for mesh in (to_mesh(pv.ParametricTorus()), ball_with_hole, two_balls, touching_balls):
        with pytest.raises(InputError, match="closed surface in one piece"):
            sphere_map(mesh)


def test_points_that_are_not_finite_are_refused():
    ball = to_mesh(pv.Icosphere(nsub=1))
    with pytest.raises(InputError, match="finite"):
        sphere_map(ball.with_points(ball.points * np.nan))


def test_the_gradient_of_the_energy_agrees_with_finite_differences():
    mesh = to_mesh(pv.Icosphere(nsub=2))
    rng = np.random.default_rng(0)
    energy = SphereEnergy(mesh, target_areas=rng.uniform(1, 3, len(mesh.faces)))
    points = unit_vectors(mesh.points * [1, 1, 2.5])
    step = 1e-6 * rng.standard_normal(mesh.points.shape)
    _, gradient, _ = energy(points.T)
    energy_after, _, _ = energy(unit_vectors(points + step).T)
    energy_before, _, _ = energy(unit_vectors(points - step).T)
    assert energy_after - energy_before == pytest.approx(2 * np.vdot(gradient, step.T), rel=1e-6)
