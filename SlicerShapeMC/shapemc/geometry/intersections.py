"""Where a surface passes through itself."""

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dots, lengths
from shapemc.geometry.closest import tree_of
from shapemc.geometry.mesh import Mesh


def crossing_faces(mesh: Mesh) -> Bools:
    """(t,) true for each face that cuts another face of the same mesh."""
    first, second = _close_pairs(mesh)
    for _ in range(2):  # each must reach both sides of the other's plane, which few neighbours do
        a, b, c = _heights(mesh, first, second).T
        astride = (a * b < 0) | (b * c < 0) | (c * a < 0)
        first, second = second[astride], first[astride]
    cutter, cut = np.r_[first, second], np.r_[second, first]
    hits = _pierces(mesh, cutter, cut)
    return np.bincount(np.r_[cutter[hits], cut[hits]], minlength=len(mesh.faces)) > 0


def untangled(mesh: Mesh) -> Mesh:
    """The mesh with any crossings smoothed away; sheets that pass through each other are also pushed apart."""
    for _ in range(50):
        tangled = np.unique(mesh.faces[crossing_faces(mesh)])
        if not len(tangled):
            break
        neighbours, points = mesh.adjacency[tangled], mesh.points.copy()
        points[tangled] += (neighbours @ points / neighbours.sum(axis=1)[:, None] - points[tangled]) / 2
        points[tangled] += 0.05 * mesh.spacing * mesh.point_normals[tangled]
        mesh = mesh.at(points)
    return mesh


def _close_pairs(mesh: Mesh) -> tuple[Ints, Ints]:
    """Pairs of faces whose bounding spheres meet."""
    centres = mesh.face_centres
    radii = lengths(mesh.corners - centres[:, None]).max(axis=1)
    usual, tree = np.quantile(radii, 0.9), tree_of(centres)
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
    heights -= dots(mesh.face_vectors, mesh.face_centres)[cut, None]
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
    return dots(np.cross(spokes, spokes[:, [1, 2, 0]]), normals[:, None]).min(axis=1) > 0
