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
    """(points, 3) the place of each point of a genus-0 mesh on the unit sphere, nearly keeping areas.

    Example:
        >>> on_sphere = shapemc.parameterize("out/atlas.vtp")
    """
    with error_context(mesh):
        return sphere_map(read_mesh(mesh, space))


def partition(shape: Any, count: int = 10, *, seed: Seed = 0, space: Space | None = None) -> Ints:
    """(points,) a part number for each point of a mesh or point set: `count` equal parts, placed at random.

    Example:
        >>> parts = shapemc.partition("out/atlas.vtp", 10, seed=0)
    """
    with error_context(shape):
        given = _mesh_or_points(shape, space)
        return partitioning.partition(
            given.points if isinstance(given, Mesh) and not len(given.faces) else given, count, seed=seed
        )


def propagate(points: Any, field: Any, *, space: Space | None = None) -> Floats:
    """(n, 3) the points of an array, point file or mesh, moved by a deformation, in LPS mm.

    `field` is one of a cohort's deformations, an ITK transform or a displacement field, and moves the points as
    ITK's `TransformPoint` does. A saved transform of a build takes the atlas to its case.

    Example:
        >>> shapemc.propagate("out/atlas.vtp", "out/transforms/case_001.h5")
    """
    given = _mesh_or_points(points, space)
    places = given.points if isinstance(given, Mesh) else given
    if places.shape[1] != 3:
        raise InputError("A deformation moves points in space. Give (n, 3) points.")
    moved, seen = places.copy(), ~np.isnan(places[:, 0])
    moved[seen] = read_transform(field)(places[seen])
    return moved


def _mesh_or_points(source: Any, space: Space | None) -> Mesh | Floats:
    return read_mesh(source, space) if is_mesh(source) else read_points(source, space)
