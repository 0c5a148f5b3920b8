"""Small synthetic organs with no symmetry, whose true surfaces are known."""

import numpy as np
import pyvista as pv
import SimpleITK as sitk

from shapemc import Mesh

SEMI_AXES = np.array([18.0, 26.0, 38.0])
BUMPS = np.array([[0.8, 0.0, 0.6], [0.0, -0.9, -0.44], [-0.5, 0.7, 0.5]])


def bean_radius(directions, seed):
    random = np.random.default_rng(seed)
    heights = np.array([0.5, 0.35, -0.3]) * random.uniform(0.8, 1.2, 3)
    bumps = np.exp(6 * (directions @ BUMPS.T - 1)) @ heights
    return (1 + bumps) / np.linalg.norm(directions / (SEMI_AXES * random.uniform(0.9, 1.1, 3)), axis=-1)


def bean_centre(seed):
    return np.array([40.0, -25.0, 100.0]) + np.random.default_rng(seed + 1000).uniform(-5, 5, 3)


def bean(seed, subdivisions=4):
    sphere = pv.Icosphere(nsub=subdivisions)
    directions = np.array(sphere.points, float)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return Mesh(directions * bean_radius(directions, seed)[:, None] + bean_centre(seed), np.array(sphere.regular_faces))


def height_over_bean(points, seed):
    """How far each point lies outside the true surface, along the ray from the centre."""
    offsets = points - bean_centre(seed)
    distances = np.linalg.norm(offsets, axis=-1)
    return distances - bean_radius(offsets / distances[..., None], seed)


def bean_image(seed, spacing=(1.5, 1.5, 2.0), direction=None, label=1):
    direction = np.eye(3) if direction is None else direction
    size = np.round(116 / np.array(spacing)).astype(int)
    origin = np.array([40.3, -25.2, 100.1]) - direction @ ((size - 1) / 2 * spacing)
    places = np.moveaxis(np.indices(size[::-1])[::-1], 0, -1) * spacing @ direction.T + origin
    image = sitk.GetImageFromArray((height_over_bean(places, seed) < 0).astype(np.uint8) * label)
    image.SetSpacing(spacing)
    image.SetOrigin(origin.tolist())
    image.SetDirection(direction.ravel().tolist())
    return image


def write_beans(folder, count=3, ending=".nrrd"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"bean_{seed}{ending}" for seed in range(count)]
    for seed, path in enumerate(paths):
        sitk.WriteImage(bean_image(seed), path, useCompression=True)
    return paths


def polydata(mesh):
    return pv.PolyData.from_regular_faces(mesh.points, mesh.faces)


def distances_to(mesh, points):
    """VTK's signed distances, as an oracle."""
    return np.array(
        pv.PolyData(np.asarray(points, float)).compute_implicit_distance(polydata(mesh))["implicit_distance"]
    )


def torus(major=30.0, minor=10.0):
    surface = pv.ParametricTorus(major, minor, u_res=60, v_res=30).triangulate().clean(tolerance=1e-6)
    mesh = Mesh(np.array(surface.points, float), np.array(surface.regular_faces))
    return mesh if mesh.volume > 0 else mesh.reversed()
