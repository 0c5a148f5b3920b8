"""Finding and repairing the defects of triangle meshes.

`repair_mesh` makes a closed, outward-facing surface from a user's mesh:

1. Merge points that coincide, and remove repeated and degenerate faces.
2. Orient all connected faces consistently.
3. Close each hole with a fan of triangles, which is called its lid.
4. Reverse the connected components that face inward.

`self_intersecting_faces` finds where a surface passes through itself, and `remove_self_intersections` smooths those
places away.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh

# All the settings below were set by trial during development.
MAX_SMOOTHING_ROUNDS = 50  # of `remove_self_intersections`
OUTWARD_STEP = 0.05  # point spacings by which an intersecting face moves along its normals in each round
LARGE_FACE_QUANTILE = 0.9  # larger faces search for their neighbours one by one; this affects only the speed
COPLANAR_TOLERANCE = 1e-8  # cubed point spacings; a corner whose height times area is smaller lies in the plane

NEXT_CORNER = [1, 2, 0]


def repair_mesh(mesh: Mesh) -> tuple[Mesh, int]:
    """Return a closed, outward-facing version of the mesh, and the number of its points that are original.

    The original points come first. They are followed by one new point for each hole, at the centre of its lid.
    """
    mesh, _ = orient_faces(_merge_duplicates(mesh))
    closed = _close_holes(mesh)
    faces_inward = component_volumes(closed) < 0
    must_reverse = faces_inward[closed.pieces[closed.faces[:, 0]]]
    return _reverse_faces(closed, must_reverse), len(mesh.points)


def _merge_duplicates(mesh: Mesh) -> Mesh:
    """Return the mesh with coinciding points merged, and without repeated or degenerate faces.

    Points and faces come out sorted, so that their order in the file has no effect on later results.
    """
    points, new_indices = np.unique(mesh.points, axis=0, return_inverse=True)
    faces = new_indices.ravel()[mesh.faces]
    _, first_occurrences = np.unique(np.sort(faces, axis=1), axis=0, return_index=True)
    faces = faces[first_occurrences]
    # Begin each face at its lowest index, which keeps its orientation.
    corner_order = (faces.argmin(axis=1)[:, None] + np.arange(3)) % 3
    faces = np.take_along_axis(faces, corner_order, axis=1)
    has_three_corners = (faces != faces[:, NEXT_CORNER]).all(axis=1)
    return Mesh(points, faces).submesh(has_three_corners)


def orient_faces(mesh: Mesh) -> tuple[Mesh, float]:
    """Return the mesh with consistently oriented faces, and its number of sheets.

    A sheet is a set of faces that are connected through edges with exactly two faces. Its first face keeps its
    orientation. A sheet that cannot be oriented, such as a Möbius strip, counts as one half.
    """
    # Find the pairs of half-edges that make up one edge. Their faces agree if they run in opposite directions.
    starts, ends = mesh.half_edges.T
    keys = mesh.edge_keys(mesh.half_edges)
    by_key = np.argsort(keys, kind="stable")
    _, first_positions, counts = np.unique(keys[by_key], return_index=True, return_counts=True)
    pair_positions = first_positions[counts == 2]
    half_edge = by_key[pair_positions]
    twin = by_key[pair_positions + 1]
    agree = starts[half_edge] == ends[twin]

    # Build a graph with two nodes for each face f: node f is the face as it is, and node f + t is the face reversed.
    # Link the nodes of neighbouring faces that agree. Each component is then one consistent orientation of a sheet.
    face_count = len(mesh.faces)
    face = half_edge // 3
    neighbour = twin // 3
    agrees_with_face = np.where(agree, neighbour, neighbour + face_count)
    agrees_with_reversed_face = np.where(agree, neighbour + face_count, neighbour)
    rows = np.r_[face, face + face_count]
    columns = np.r_[agrees_with_face, agrees_with_reversed_face]
    graph = sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(2 * face_count, 2 * face_count))
    component_count, components = connected_components(graph, directed=False)

    # Of the two orientations of each sheet, choose the component with the lower number.
    must_reverse = components[:face_count] > components[face_count:]
    return _reverse_faces(mesh, must_reverse), component_count / 2


def _reverse_faces(mesh: Mesh, selected: Bools) -> Mesh:
    """Return the mesh with the orientation of the faces marked in `selected` (t,) reversed."""
    return Mesh(mesh.points, np.where(selected[:, None], mesh.faces[:, ::-1], mesh.faces))


def _close_holes(mesh: Mesh) -> Mesh:
    """Return the mesh with each hole closed by a fan of triangles around a new point at its centre."""
    _, edge_numbers, face_counts = np.unique(mesh.edge_keys(mesh.half_edges), return_inverse=True, return_counts=True)
    is_boundary = face_counts[edge_numbers] == 1
    if not is_boundary.any():
        return mesh
    starts, ends = mesh.half_edges[is_boundary].T
    point_count = len(mesh.points)
    boundary_graph = sparse.coo_array((np.ones(len(starts)), (starts, ends)), shape=(point_count, point_count))
    _, loops = connected_components(boundary_graph)
    _, hole_of_edge = np.unique(loops[starts], return_inverse=True)
    coordinate_sums = [np.bincount(hole_of_edge, coordinates) for coordinates in mesh.points[starts].T]
    centres = np.stack(coordinate_sums, axis=1) / np.bincount(hole_of_edge)[:, None]
    lid_faces = np.c_[ends, starts, hole_of_edge + point_count]
    return Mesh(np.r_[mesh.points, centres], np.r_[mesh.faces, lid_faces])


def component_volumes(mesh: Mesh) -> Floats:
    """Return the volume in mm³ of each connected component of a closed mesh. It is negative if that faces inward."""
    component_of_face = mesh.pieces[mesh.faces[:, 0]]
    offsets = mesh.face_centres - mesh.points.mean(axis=0)
    return np.bincount(component_of_face, dot_products(offsets, mesh.face_vectors)) / 3


def remove_self_intersections(mesh: Mesh) -> Mesh:
    """Return the mesh with its self-intersections smoothed away, as far as `MAX_SMOOTHING_ROUNDS` allows.

    In each round, the points of the intersecting faces move halfway to the mean of their neighbours. They also move a
    little outward, which separates the two sides of a thin part that have passed through each other.

    A face that is folded back onto its neighbours is treated alike, as the least deformation would make it cut them.
    """
    for _ in range(MAX_SMOOTHING_ROUNDS):
        moving = np.unique(mesh.faces[self_intersecting_faces(mesh) | _folded_faces(mesh)])
        if not len(moving):
            break
        neighbours = mesh.adjacency[moving]
        neighbour_means = neighbours @ mesh.points / neighbours.sum(axis=1)[:, None]
        points = mesh.points.copy()
        points[moving] += (neighbour_means - points[moving]) / 2
        points[moving] += OUTWARD_STEP * mesh.spacing * mesh.point_normals[moving]
        mesh = mesh.with_points(points)
    return mesh


def _folded_faces(mesh: Mesh) -> Bools:
    """Return a (t,) mask of the faces whose normals point against those of their corners."""
    return dot_products(mesh.face_vectors, mesh.point_normals.take(mesh.faces.T, axis=0).sum(axis=0)) < 0


def self_intersecting_faces(mesh: Mesh) -> Bools:
    """Return a (t,) mask of the faces that intersect another face. Faces that only touch do not count."""
    first, second = _nearby_face_pairs(mesh)

    # Two faces can intersect only if each has corners on both sides of the other's plane. Few pairs pass this test.
    straddles = _straddles_plane(mesh, first, second)
    first = first[straddles]
    second = second[straddles]
    straddles = _straddles_plane(mesh, second, first)
    first = first[straddles]
    second = second[straddles]

    # They do intersect if an edge of either face passes through the other face.
    faces = np.r_[first, second]
    other_faces = np.r_[second, first]
    pairs = _pairs_with_piercing_edge(mesh, faces, other_faces)
    intersects = np.zeros(len(mesh.faces), bool)
    intersects[faces[pairs]] = True
    intersects[other_faces[pairs]] = True
    return intersects


def _nearby_face_pairs(mesh: Mesh) -> tuple[Ints, Ints]:
    """Return the first and the second faces of all pairs of faces whose bounding spheres overlap."""
    centres = mesh.face_centres
    radii = lengths(mesh.corners - centres[:, None]).max(axis=1)
    tree = kd_tree(centres)

    # One search with a common radius finds the pairs of ordinary faces. The few large faces then search further.
    common_radius = np.quantile(radii, LARGE_FACE_QUANTILE)
    pairs = tree.query_pairs(2 * common_radius, output_type="ndarray")
    large_faces = np.flatnonzero(radii > common_radius)
    neighbour_lists = tree.query_ball_point(centres[large_faces], 2 * radii[large_faces], return_sorted=False)
    neighbour_counts = [len(neighbours) for neighbours in neighbour_lists]
    first = np.concatenate([pairs[:, 0], np.repeat(large_faces, neighbour_counts)])
    second = np.concatenate([pairs[:, 1], *neighbour_lists]).astype(np.intp)

    distances = lengths(centres.take(first, axis=0) - centres.take(second, axis=0))
    overlap = distances < radii[first] + radii[second]
    return first[overlap], second[overlap]


def _straddles_plane(mesh: Mesh, faces: Ints, other_faces: Ints) -> Bools:
    """Return, for each pair, whether the face has corners on both sides of the plane of the other face."""
    a, b, c = _corner_heights(mesh, faces, other_faces).T
    return (a * b < 0) | (b * c < 0) | (c * a < 0)


def _corner_heights(mesh: Mesh, faces: Ints, other_faces: Ints) -> Floats:
    """Return the (pairs, 3) heights of each face's corners above the plane of the other face, times that one's area."""
    heights = np.einsum("pcd,pd->pc", mesh.corners.take(faces, axis=0), mesh.face_vectors.take(other_faces, axis=0))
    plane_offsets = dot_products(mesh.face_vectors, mesh.face_centres)
    heights -= plane_offsets[other_faces, None]
    # A corner that both faces share must get a height of exactly zero, in spite of rounding errors.
    return np.where(np.abs(heights) > COPLANAR_TOLERANCE * mesh.spacing**3, heights, 0)


def _pairs_with_piercing_edge(mesh: Mesh, faces: Ints, other_faces: Ints) -> Ints:
    """Return the indices of the pairs in which an edge of the face passes through the interior of the other face."""
    heights = _corner_heights(mesh, faces, other_faces)
    pairs, corner = np.nonzero(heights * heights[:, NEXT_CORNER] < 0)  # the edges that cross the other face's plane
    next_corner = (corner + 1) % 3
    starts = mesh.corners[faces[pairs], corner]
    ends = mesh.corners[faces[pairs], next_corner]
    fractions = heights[pairs, corner] / (heights[pairs, corner] - heights[pairs, next_corner])
    crossings = starts + fractions[:, None] * (ends - starts)

    # A point in a triangle's plane is inside it if it forms a positively oriented triangle with each of the edges.
    to_corners = mesh.corners[other_faces[pairs]] - crossings[:, None]
    normals = mesh.face_vectors[other_faces[pairs]]
    orientations = dot_products(np.cross(to_corners, to_corners[:, NEXT_CORNER]), normals[:, None])
    return pairs[orientations.min(axis=1) > 0]
