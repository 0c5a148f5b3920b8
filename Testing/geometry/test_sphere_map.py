import numpy as np
import pytest
import pyvista as pv
from scipy.ndimage import gaussian_filter

from shapemc.arrays import dot_products, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.partition import randomly_rotated_cells
from shapemc.geometry.sphere_map import SphereEnergy, sphere_map


def mesh_of(surface):
    surface = surface.triangulate().clean(tolerance=1e-6)
    return Mesh(np.array(surface.points, dtype=float), surface.regular_faces)


def staircase(mask):
    return mesh_of(pv.wrap(np.pad(mask, 1).astype(float)).contour([0.5]).extract_largest())


def ellipsoid(*radii):
    ball = mesh_of(pv.Icosphere(nsub=4))
    return ball.with_points(ball.points * radii)


def star():
    mask = np.zeros((41, 41, 41), dtype=bool)
    mask[18:23, 18:23] = mask[:, 18:23, 18:23] = mask[18:23, :, 18:23] = True
    return staircase(mask)


def lump():
    noise = gaussian_filter(np.random.default_rng(0).standard_normal((30, 30, 30)), 3)
    return staircase(np.linalg.norm(np.indices(noise.shape) - 14.5, axis=0) + 40 * noise < 10)


def with_slivers():
    mesh = ellipsoid(1, 2, 3)
    start, end = mesh.edges[::40].T
    mesh.points[start] = mesh.points[end]
    return mesh


def assert_covers_the_sphere_once(points, faces):
    a, b, c = points[faces].transpose(1, 0, 2)
    volumes = np.linalg.det(points[faces])
    assert np.allclose(np.linalg.norm(points, axis=1), 1)
    assert volumes.min() > 0
    assert 2 * np.arctan2(
        volumes, 1 + dot_products(a, b) + dot_products(b, c) + dot_products(c, a)
    ).sum() == pytest.approx(4 * np.pi)


def worst_cell(mesh, points):
    areas = [np.bincount(randomly_rotated_cells(points, 10, seed), mesh.point_areas) for seed in range(100)]
    return np.abs(10 * np.array(areas) / mesh.area - 1).max()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ellipsoid(1, 1, 20),
        lambda: ellipsoid(1, 1, 0.02),
        lambda: mesh_of(pv.Sphere(theta_resolution=120)),
        lump,
        with_slivers,
    ],
    ids=["needle", "disc", "uneven", "lump", "slivers"],
)
def test_equal_cells_on_the_sphere_are_equal_on_the_surface(make):
    mesh = make()
    points = sphere_map(mesh)
    assert_covers_the_sphere_once(points, mesh.faces)
    assert worst_cell(mesh, points) < 0.07


@pytest.mark.parametrize(
    "make",
    [
        star,
        lambda: staircase(np.ones((1, 1, 200))),
        lambda: mesh_of(pv.Cone(resolution=100)),
        lambda: mesh_of(pv.Tetrahedron()),
        lambda: mesh_of(pv.Octahedron()),
        lambda: mesh_of(pv.Cube()),
    ],
    ids=["star", "thread", "cone", "tetrahedron", "octahedron", "cube"],
)
def test_no_face_flips_even_where_area_cannot_be_kept(make):
    mesh = make()
    assert_covers_the_sphere_once(sphere_map(mesh), mesh.faces)


def test_real_lungs_get_equal_cells(data):
    lungs = np.load(data / "benchmarks" / "lungs.npz")
    lung = Mesh(lungs["samples"][0], lungs["faces"])
    points = sphere_map(lung)
    assert_covers_the_sphere_once(points, lung.faces)
    assert worst_cell(lung, points) < 0.07


def test_faces_may_point_inward_or_both_ways():
    mesh = mesh_of(pv.Icosphere(nsub=2))
    inward = mesh.faces[:, ::-1]
    assert_covers_the_sphere_once(sphere_map(Mesh(mesh.points, inward)), inward)
    mixed = np.where(np.arange(len(inward))[:, None] % 3 == 1, inward, mesh.faces)
    assert_covers_the_sphere_once(sphere_map(Mesh(mesh.points, mixed)), mesh.faces)


def test_other_surfaces_are_refused():
    ball = mesh_of(pv.Icosphere(nsub=1))
    pair = join_meshes([ball, ball])
    # Two balls that share two far points have a sphere's Euler number.
    glued = np.arange(len(pair.points))
    shared = np.array([0, ball.points.dot(ball.points[0]).argmin()])
    glued[len(ball.points) + shared] = shared
    pinched = Mesh(pair.points, glued[pair.faces]).submesh(np.ones(len(pair.faces), dtype=bool))
    assert pinched.is_sphere
    for mesh in (mesh_of(pv.ParametricTorus()), Mesh(ball.points, ball.faces[1:]), pair, pinched):
        with pytest.raises(InputError, match="closed surface in one piece"):
            sphere_map(mesh)
    with pytest.raises(InputError, match="finite"):
        sphere_map(ball.with_points(ball.points * np.nan))


def test_the_gradient_matches_finite_differences():
    mesh = mesh_of(pv.Icosphere(nsub=2))
    rng = np.random.default_rng(0)
    energy = SphereEnergy(mesh, rng.uniform(1, 3, len(mesh.faces)))
    points, push = unit_vectors(mesh.points * [1, 1, 2.5]), 1e-6 * rng.standard_normal(mesh.points.shape)
    change = energy(unit_vectors(points + push).T)[0] - energy(unit_vectors(points - push).T)[0]
    assert change == pytest.approx(2 * np.vdot(energy(points.T)[1], push.T), rel=1e-6)
