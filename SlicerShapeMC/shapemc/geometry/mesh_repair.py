"""Where a surface passes through itself."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh

# Making a user's mesh fit to register to.


def repair_mesh(mesh: Mesh) -> tuple[Mesh, int]:
    """The mesh welded, without repeated or collapsed faces, facing outward, and with a lid on each hole.

    Also returns how many of its points are the surface's own: the centres of the lids follow them.
    """
    mesh = orient_faces(_welded(mesh))[0]
    closed = _lidded(mesh)
    piece = closed.pieces[closed.faces[:, 0]]
    volumes = np.bincount(piece, dot_products(closed.face_centres - closed.points.mean(axis=0), closed.face_vectors))
    faces = np.where((volumes[piece] < 0)[:, None], closed.faces[:, ::-1], closed.faces)
    return Mesh(closed.points, faces), len(mesh.points)


def orient_faces(mesh: Mesh) -> tuple[Mesh, float]:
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
    return Mesh(points, faces).submesh((faces != faces[:, [1, 2, 0]]).all(axis=1))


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


# Where a surface passes through itself.


def self_intersecting_faces(mesh: Mesh) -> Bools:
    """(t,) true for each face that cuts another face of the same mesh."""
    first, second = _close_pairs(mesh)
    for _ in range(2):  # each must reach both sides of the other's plane, which few neighbours do
        a, b, c = _heights(mesh, first, second).T
        astride = (a * b < 0) | (b * c < 0) | (c * a < 0)
        first, second = second[astride], first[astride]
    cutter, cut = np.r_[first, second], np.r_[second, first]
    hits = _pierces(mesh, cutter, cut)
    return np.bincount(np.r_[cutter[hits], cut[hits]], minlength=len(mesh.faces)) > 0


def remove_self_intersections(mesh: Mesh) -> Mesh:
    """The mesh with any crossings smoothed away; sheets that pass through each other are also pushed apart."""
    for _ in range(50):
        tangled = np.unique(mesh.faces[self_intersecting_faces(mesh)])
        if not len(tangled):
            break
        neighbours, points = mesh.adjacency[tangled], mesh.points.copy()
        points[tangled] += (neighbours @ points / neighbours.sum(axis=1)[:, None] - points[tangled]) / 2
        points[tangled] += 0.05 * mesh.spacing * mesh.point_normals[tangled]
        mesh = mesh.with_points(points)
    return mesh


def _close_pairs(mesh: Mesh) -> tuple[Ints, Ints]:
    """Pairs of faces whose bounding spheres meet."""
    centres = mesh.face_centres
    radii = lengths(mesh.corners - centres[:, None]).max(axis=1)
    usual, tree = np.quantile(radii, 0.9), kd_tree(centres)
    pairs = tree.query_pairs(2 * usual, output_type="ndarray")
    large = np.flatnonzero(radii > usual)  # these few look further for themselves
    near = tree.query_ball_point(centres[large], 2 * radii[large], return_sorted=False)
    first = np.concatenate([pairs[:, 0], np.repeat(large, [len(faces) for faces in near])])
    second = np.concatenate([pairs[:, 1], *near]).astype(np.intp)
    meet = lengths(centres.take(first, axis=0) - centres.take(second, axis=0)) < radii[first] + radii[second]
    return first[meet], second[meet]


def _heights(mesh: Mesh, cutter: Ints, cut: Ints) -> Floats:
    """(pairs, 3) how far each corner of the `cutter` face lies above the plane of the `cut` face, times its area."""
    heights = np.einsum("pcd,pd->pc", mesh.corners.take(cutter, axis=0), mesh.face_vectors.take(cut, axis=0))
    heights -= dot_products(mesh.face_vectors, mesh.face_centres)[cut, None]
    return heights * (np.abs(heights) > 1e-8 * mesh.spacing**3)  # a shared corner lies in the plane, and only touches


def _pierces(mesh: Mesh, cutter: Ints, cut: Ints) -> Ints:
    """The pairs in which an edge of the `cutter` face passes through the inside of the `cut` face."""
    heights = _heights(mesh, cutter, cut)
    pair, corner = np.nonzero(heights * heights[:, [1, 2, 0]] < 0)
    following = (corner + 1) % 3
    start, end = mesh.corners[cutter[pair], corner], mesh.corners[cutter[pair], following]
    share = heights[pair, corner] / (heights[pair, corner] - heights[pair, following])
    places = start + share[:, None] * (end - start)
    return pair[_within(places, mesh.corners[cut[pair]], mesh.face_vectors[cut[pair]])]


def _within(points: Floats, corners: Floats, normals: Floats) -> Bools:
    """Whether each point, which lies in its triangle's plane, is inside that triangle."""
    spokes = corners - points[:, None]
    return dot_products(np.cross(spokes, spokes[:, [1, 2, 0]]), normals[:, None]).min(axis=1) > 0
