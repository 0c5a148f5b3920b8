"""Where a surface passes through itself."""

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dots, lengths
from shapemc.geometry.closest import tree_of
from shapemc.geometry.mesh import Mesh


def crossing_faces(mesh: Mesh) -> Bools:
    """(t,) true for each face that cuts another face of the same mesh."""
    first, second = _close_pairs(mesh)
    crossing = np.zeros(len(mesh.faces), bool)
    for cutter, cut in ((first, second), (second, first)):
        hits = _pierces(mesh, cutter, cut)
        crossing[cutter[hits]] = crossing[cut[hits]] = True
    return crossing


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


def _pierces(mesh: Mesh, cutter: Ints, cut: Ints) -> Ints:
    """The pairs in which an edge of the `cutter` face passes through the inside of the `cut` face."""
    normals = mesh.face_vectors.take(cut, axis=0)
    levels = dots(mesh.face_vectors, mesh.face_centres)[cut]
    heights = np.einsum("pcd,pd->pc", mesh.corners.take(cutter, axis=0), normals) - levels[:, None]
    # A shared corner lies in the plane, and touching is no crossing.
    heights[np.abs(heights) <= 1e-8 * mesh.spacing**3] = 0
    pair, corner = np.nonzero(heights * heights[:, [1, 2, 0]] < 0)
    following = (corner + 1) % 3
    start, end = mesh.corners[cutter[pair], corner], mesh.corners[cutter[pair], following]
    share = heights[pair, corner] / (heights[pair, corner] - heights[pair, following])
    return pair[_within(start + share[:, None] * (end - start), mesh.corners[cut[pair]], normals[pair])]


def _within(points: Floats, corners: Floats, normals: Floats) -> Bools:
    """Whether each point, which lies in its triangle's plane, is inside that triangle."""
    spokes = corners - points[:, None]
    return dots(np.cross(spokes, spokes[:, [1, 2, 0]]), normals[:, None]).min(axis=1) > 0
