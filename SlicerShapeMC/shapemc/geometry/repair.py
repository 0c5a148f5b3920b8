"""Making a user's mesh fit to register to."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import dots
from shapemc.geometry.mesh import Mesh


def repaired(mesh: Mesh) -> tuple[Mesh, int]:
    """The mesh welded, without repeated or collapsed faces, facing outward, and with a lid on each hole.

    Also returns how many of its points are the surface's own: the centres of the lids follow them.
    """
    mesh = wound_alike(_welded(mesh))[0]
    closed = _lidded(mesh)
    piece = closed.pieces[closed.faces[:, 0]]
    volumes = np.bincount(piece, dots(closed.face_centres - closed.points.mean(axis=0), closed.face_vectors))
    faces = np.where((volumes[piece] < 0)[:, None], closed.faces[:, ::-1], closed.faces)
    return Mesh(closed.points, faces), len(mesh.points)


def wound_alike(mesh: Mesh) -> tuple[Mesh, float]:
    """The faces turned to agree with the first of their sheet, and the number of sheets. A one-sided one is a half."""
    start, end = mesh.half_edges.T
    keys = mesh.edge_keys(mesh.half_edges)
    order = np.argsort(keys, kind="stable")
    _, first, counts = np.unique(keys[order], return_index=True, return_counts=True)
    one, other = order[first[counts == 2]], order[first[counts == 2] + 1]
    clash, count = start[one] != end[other], len(mesh.faces)
    # Each face has a node for each way round. Nodes that can go together are joined, and one of each pair is chosen.
    links = np.r_[one // 3, one // 3 + count], np.r_[other // 3 + count * clash, other // 3 + count * ~clash]
    sides, side = connected_components(sparse.coo_array((np.ones(2 * len(one)), links), shape=(2 * count,) * 2), False)
    faces = np.where((side[:count] > side[count:])[:, None], mesh.faces[:, ::-1], mesh.faces)
    return Mesh(mesh.points, faces), sides / 2


def _welded(mesh: Mesh) -> Mesh:
    """Points and faces come out sorted, so their order in the file makes no difference."""
    points, numbers = np.unique(mesh.points, axis=0, return_inverse=True)
    faces = numbers.ravel()[mesh.faces]
    faces = faces[np.unique(np.sort(faces, axis=1), axis=0, return_index=True)[1]]
    faces = np.take_along_axis(faces, (faces.argmin(axis=1)[:, None] + np.arange(3)) % 3, axis=1)
    return Mesh(points, faces).only((faces != faces[:, [1, 2, 0]]).all(axis=1))


def _lidded(mesh: Mesh) -> Mesh:
    """Each hole closed by a fan around its centre."""
    _, edge, counts = np.unique(mesh.edge_keys(mesh.half_edges), return_inverse=True, return_counts=True)
    start, end = mesh.half_edges[counts[edge] == 1].T
    if not len(start):
        return mesh
    rims = connected_components(sparse.coo_array((np.ones(len(start)), (start, end)), shape=(len(mesh.points),) * 2))[1]
    hole = np.unique(rims[start], return_inverse=True)[1]
    centres = np.stack([np.bincount(hole, axis) for axis in mesh.points[start].T], axis=1) / np.bincount(hole)[:, None]
    return Mesh(np.r_[mesh.points, centres], np.r_[mesh.faces, np.c_[end, start, hole + len(mesh.points)]])
