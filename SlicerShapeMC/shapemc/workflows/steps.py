"""Single steps on meshes and points, for scripts. Each takes a path or the matching object."""

from typing import Any

import numpy as np

from shapemc.arrays import Floats, Ints, Seed
from shapemc.errors import InputError, error_context
from shapemc.geometry import partition as partitioning
from shapemc.geometry.affine import Space
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.sphere_map import sphere_map
from shapemc.io.meshes import is_mesh, read_mesh
from shapemc.io.points import read_points
from shapemc.io.transforms import read_transform


def parameterize(mesh: Any, *, space: Space | None = None) -> Floats:
    """Map a closed surface without handles (genus 0) onto the unit sphere, nearly preserving relative areas.

    Args:
        mesh: a mesh or its file.
        space: "LPS" or "RAS", for a file that does not state its own.

    Returns:
        The (points, 3) position of each of the mesh's points on the sphere.

    Example:
        >>> on_sphere = shapemc.parameterize("out/atlas.vtp")
        >>> np.allclose(np.linalg.norm(on_sphere, axis=1), 1)
        True
    """
    with error_context(mesh):
        return sphere_map(read_mesh(mesh, space))


def partition(shape: Any, count: int = 10, *, seed: Seed = 0, space: Space | None = None) -> Ints:
    """Divide a surface or a point set into parts of equal size, which are placed at random.

    Args:
        shape: a mesh, (n, dims) points, or the file of either.
        count: the number of parts.
        seed: the same seed gives the same parts.
        space: "LPS" or "RAS", for a file that does not state its own.

    Returns:
        The (points,) number of the part to which each point belongs.

    Example:
        >>> parts = shapemc.partition("out/atlas.vtp", 10, seed=0)
        >>> len(np.unique(parts))
        10
    """
    with error_context(shape):
        mesh_or_points = _read_mesh_or_points(shape, space)
        if isinstance(mesh_or_points, Mesh) and not len(mesh_or_points.faces):
            mesh_or_points = mesh_or_points.points
        return partitioning.partition(mesh_or_points, count, seed=seed)


def propagate(points: Any, field: Any, *, space: Space | None = None) -> Floats:
    """Move points by a deformation, as ITK's `TransformPoint` does.

    Args:
        points: (n, 3) points in LPS mm, a mesh, or the file of either.
        field: one of a cohort's deformations, an ITK transform or a displacement field, or the file of either. A
            build's saved transform moves points from the atlas to its case.
        space: "LPS" or "RAS", for a file of points that does not state its own.

    Returns:
        The (n, 3) moved points, in LPS mm. A point that was not placed stays NaN.

    Example:
        >>> _ = shapemc.build("scans", "out", points=300, save_transforms=True)
        >>> moved = shapemc.propagate("out/atlas.vtp", "out/transforms/synthetic_chest_01.h5")
        >>> np.allclose(moved, shapemc.read_mesh("out/shapes/synthetic_chest_01.vtp").points)
        True
    """
    mesh_or_points = _read_mesh_or_points(points, space)
    original = mesh_or_points.points if isinstance(mesh_or_points, Mesh) else mesh_or_points
    if original.shape[1] != 3:
        raise InputError("A deformation moves points in space. Give (n, 3) points.")
    is_placed = ~np.isnan(original[:, 0])
    moved = original.copy()
    moved[is_placed] = read_transform(field)(original[is_placed])
    return moved


def _read_mesh_or_points(source: Any, space: Space | None) -> Mesh | Floats:
    return read_mesh(source, space) if is_mesh(source) else read_points(source, space)
