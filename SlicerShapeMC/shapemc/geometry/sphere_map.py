"""A one-to-one map of a genus-0 mesh onto the unit sphere that nearly preserves area.

The mesh is collapsed to a tetrahedron, whose map is known. Its points then return level by level, each to a
place where it flips no face, and the energy is lowered by steps that flip none. So no face is ever flipped.
"""

import numpy as np

from shapemc.arrays import Floats, Ints, lengths, unit
from shapemc.errors import InputError
from shapemc.geometry.collapse import Level, collapses
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.repair import wound_alike
from shapemc.geometry.sphere_energy import SphereEnergy, volumes

STEPS = 30  # of descent at each level
NOT_A_SPHERE = (
    "Only a closed surface in one piece, without handles, can be mapped onto a sphere. "
    "Close this mesh's holes and keep one piece; `partition` takes any mesh as it is."
)


def sphere_map(mesh: Mesh) -> Floats:
    """(n, 3) unit vectors on which the faces cover the sphere once, each with about its share of the area.

    The faces run anticlockwise on the sphere, whichever way they ran on the mesh. If they are wound both ways,
    that holds for those wound like the first.

    Example:
        >>> globe = lung.at(sphere_map(lung))
    """
    if not mesh.is_sphere or len(mesh.points) < 4:
        raise InputError(NOT_A_SPHERE)
    if not 0 < mesh.area < np.inf:
        raise InputError(f"The mesh's area is {mesh.area}. Its points must be finite and not all in one line.")
    mesh, sheets = wound_alike(Mesh(mesh.points.astype(float), mesh.faces.astype(np.intp)))
    if sheets != 1:  # sheets that touch in points can pass for a sphere by their Euler number
        raise InputError(NOT_A_SPHERE)
    nearby = (mesh.point_areas / np.bincount(mesh.faces.ravel()) * 3)[mesh.faces].mean(axis=1)
    levels = [Level(mesh, 0.9 * mesh.face_areas + 0.1 * nearby + 1e-4 * nearby.mean())]  # slivers need some room
    merges = []
    while len(levels[-1].mesh.points) > 4:
        merges.append(collapses(levels[-1].mesh))
        levels.append(levels[-1].collapsed(merges[-1]))
    points = unit(np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]))
    points *= np.sign(np.linalg.det(points[levels.pop().mesh.faces[0]]))
    for level, into in zip(reversed(levels), reversed(merges), strict=True):
        start = _restored(points, level.mesh, into)
        points = SphereEnergy(level.mesh, level.areas).descend(np.ascontiguousarray(start.T), STEPS).T
    return np.ascontiguousarray(points)


def _restored(coarse: Floats, mesh: Mesh, into: Ints) -> Floats:
    """The (n, 3) map of `mesh`, from the map `coarse` of the points that its collapses `into` had left."""
    kept = into == np.arange(len(into))
    points = coarse[(np.cumsum(kept) - 1)[into]]
    rings = np.concatenate([np.roll(mesh.faces, -i, axis=1)[~kept[mesh.faces[:, i]]] for i in range(3)])
    rings = rings[np.argsort(rings[:, 0])]  # the faces around each removed point, which is their first corner
    removed, firsts = np.unique(rings[:, 0], return_index=True)
    # A point that lies on its partner flattens just the two faces that they share. A short enough move along
    # the sum of those faces' inward normals opens both, and flips no other.
    shared = (rings[:, 1:] == into[rings[:, :1]]).any(axis=1, keepdims=True)
    inward = unit(np.add.reduceat(shared * unit(np.cross(points[rings[:, 1]], points[rings[:, 2]])), firsts))
    partners, centres = points[removed], unit(np.add.reduceat(points[rings[:, 1]], firsts))
    move = inward * np.maximum.reduceat(lengths(points[rings[:, 1]] - points[rings[:, 0]]), firsts)[:, None]
    best, room = centres.copy(), np.full(len(removed), -np.inf)
    for halvings in range(60):
        points[removed] = unit(partners + move / 2**halvings) if halvings else centres
        smallest = np.minimum.reduceat(volumes(points.T, rings.T), firsts)
        better = smallest > room
        best[better], room[better] = points[removed[better]], smallest[better]
        if halvings >= 3 and (room > 0).all():
            points[removed] = best
            return points
    raise InputError("The mesh is too thin to be mapped onto a sphere. Remesh it with more even triangles.")
