"""Beans: small synthetic organs without any symmetry, whose true surfaces are known.

A bean is an ellipsoid with two bumps and one dent. Its seed varies the axes, the bumps' heights and the centre. Its
surface is given by a radius for each direction from the centre. All lengths are in LPS mm.
"""

import numpy as np
import pyvista as pv
import SimpleITK as sitk

from shapemc import Mesh

SEMI_AXES = np.array([18.0, 26.0, 38.0])
MEAN_CENTRE = np.array([40.0, -25.0, 100.0])
BUMP_DIRECTIONS = np.array([[0.8, 0.0, 0.6], [0.0, -0.9, -0.44], [-0.5, 0.7, 0.5]])
BUMP_HEIGHTS = np.array([0.5, 0.35, -0.3])  # as shares of the radius
BUMP_CONCENTRATION = 6  # a bump falls off as exp(concentration * (cosine of the angle - 1))

IMAGE_WIDTH = 116  # mm, along each axis
IMAGE_CENTRE = np.array([40.3, -25.2, 100.1])


def bean_radius(directions, seed):
    """Return the distance from the centre to the surface along each of the (..., 3) unit directions."""
    random = np.random.default_rng(seed)
    heights = BUMP_HEIGHTS * random.uniform(0.8, 1.2, 3)
    semi_axes = SEMI_AXES * random.uniform(0.9, 1.1, 3)
    bumps = np.exp(BUMP_CONCENTRATION * (directions @ BUMP_DIRECTIONS.T - 1)) @ heights
    return (1 + bumps) / np.linalg.norm(directions / semi_axes, axis=-1)


def bean_centre(seed):
    return MEAN_CENTRE + np.random.default_rng(seed + 1000).uniform(-5, 5, 3)


def bean(seed, subdivisions=4):
    """Return a bean's mesh. All beans with the same subdivisions are in correspondence."""
    sphere = pv.Icosphere(nsub=subdivisions)
    directions = np.array(sphere.points, float)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    points = directions * bean_radius(directions, seed)[:, None] + bean_centre(seed)
    return Mesh(points, np.array(sphere.regular_faces))


def height_over_bean(points, seed):
    """Return how far each of the (..., 3) points lies outside the true surface, along the ray from the centre."""
    offsets = points - bean_centre(seed)
    distances = np.linalg.norm(offsets, axis=-1)
    return distances - bean_radius(offsets / distances[..., None], seed)


def bean_image(seed, spacing=(1.5, 1.5, 2.0), direction=None, label=1):
    """Return a bean's label map. `direction` is the (3, 3) matrix of the image's axes."""
    direction = np.eye(3) if direction is None else direction
    size = np.round(IMAGE_WIDTH / np.array(spacing)).astype(int)
    origin = IMAGE_CENTRE - direction @ ((size - 1) / 2 * spacing)
    indices = np.moveaxis(np.indices(size[::-1])[::-1], 0, -1)  # (i, j, k) of each voxel of the (k, j, i) array
    voxel_centres = indices * spacing @ direction.T + origin
    inside = height_over_bean(voxel_centres, seed) < 0
    image = sitk.GetImageFromArray(inside.astype(np.uint8) * label)
    image.SetSpacing(spacing)
    image.SetOrigin(origin.tolist())
    image.SetDirection(direction.ravel().tolist())
    return image


def write_beans(folder, count=3, ending=".nrrd"):
    """Write the label maps of the beans with the seeds 0, 1, 2 and so on, and return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"bean_{seed}{ending}" for seed in range(count)]
    for seed, path in enumerate(paths):
        sitk.WriteImage(bean_image(seed), path, useCompression=True)
    return paths


def polydata(mesh):
    return pv.PolyData.from_regular_faces(mesh.points, mesh.faces)


def distances_to(mesh, points):
    """Return the points' signed distances to the mesh as VTK computes them, independently of ShapeMC."""
    cloud = pv.PolyData(np.asarray(points, float))
    return np.array(cloud.compute_implicit_distance(polydata(mesh))["implicit_distance"])


def torus(major=30.0, minor=10.0):
    """Return a closed surface with one handle, whose faces point outward."""
    surface = pv.ParametricTorus(major, minor, u_res=60, v_res=30).triangulate().clean(tolerance=1e-6)
    mesh = Mesh(np.array(surface.points, float), np.array(surface.regular_faces))
    return mesh if mesh.volume > 0 else mesh.reversed()
