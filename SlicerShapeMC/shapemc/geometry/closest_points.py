"""Closest points on a triangle mesh, and signed distances to it.

A k-d tree finds the few faces whose centres are nearest to a point. The exact closest point is then computed in each
of these faces, and the nearest of them is kept.
"""

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import TINY, Floats, Ints, dot_products, lengths
from shapemc.geometry.mesh import Mesh

CANDIDATE_FACES = 6  # faces examined for each point; six faces meet at a typical point of a mesh


def closest_points(mesh: Mesh, points: Floats, candidates: int = CANDIDATE_FACES) -> tuple[Floats, Ints]:
    """Return the (n, 3) points on the mesh that are closest to the (n, 3) `points`, and the (n,) faces that hold them.

    For each point, only the `candidates` faces with the nearest centres are examined.
    """
    candidates = min(candidates, len(mesh.faces))
    _, candidate_faces = kd_tree(mesh.face_centres).query(points, range(1, candidates + 1))
    corners = mesh.corners.take(candidate_faces, axis=0)
    weights = closest_barycentric_weights(points[:, None], corners)
    candidate_points = barycentric_points(weights, corners)
    nearest = lengths(candidate_points - points[:, None]).argmin(axis=1)
    rows = np.arange(len(points))
    return candidate_points[rows, nearest], candidate_faces[rows, nearest]


def signed_distances(mesh: Mesh, points: Floats) -> Floats:
    """Return the (n,) distances in mm from the (n, 3) points to the mesh. They are negative inside the mesh."""
    surface_points, faces = closest_points(mesh, points)
    # The sign comes from the interpolated point normals, because a face's own normal can mislead at its edges.
    weights = closest_barycentric_weights(surface_points, mesh.corners[faces])
    normals = barycentric_points(weights, mesh.point_normals[mesh.faces[faces]])
    offsets = points - surface_points
    return np.copysign(lengths(offsets), dot_products(offsets, normals))


def kd_tree(points: Floats) -> KDTree:
    """Return a k-d tree of the (n, d) points, with the settings that make it quick to build."""
    return KDTree(points, leafsize=16, balanced_tree=False, compact_nodes=False)


def closest_barycentric_weights(points: Floats, corners: Floats) -> Floats:
    """Return the (..., 3) barycentric weights of the point in each triangle that is closest to a given point.

    Args:
        points: (..., 3) points, one for each triangle.
        corners: (..., 3 corners, 3 coordinates) triangles. They may be degenerate.
    """
    # With the first corner as the origin, the triangle is u a + v b for u ≥ 0, v ≥ 0 and u + v ≤ 1.
    origin = corners[..., 0, :]
    a = corners[..., 1, :] - origin
    b = corners[..., 2, :] - origin
    p = points - origin
    aa = dot_products(a, a) + TINY
    ab = dot_products(a, b)
    bb = dot_products(b, b) + TINY
    pa = dot_products(p, a)
    pb = dot_products(p, b)

    # Project p onto the triangle's plane. If the projection is inside the triangle, no edge can be closer.
    determinant = np.maximum(aa * bb - ab**2, TINY)
    u = (bb * pa - ab * pb) / determinant
    v = (aa * pb - ab * pa) / determinant
    is_inside = (u >= 0) & (v >= 0) & (u + v <= 1) & (determinant > TINY)
    best_distance = np.where(is_inside, -np.inf, np.inf)

    # Otherwise the closest point lies on one of the three edges.
    along_a = np.clip(pa / aa, 0, 1)
    along_b = np.clip(pb / bb, 0, 1)
    from_a_to_b = np.clip((pb - pa + aa - ab) / np.maximum(aa - 2 * ab + bb, TINY), 0, 1)
    for edge_u, edge_v in ((along_a, 0.0), (0.0, along_b), (1 - from_a_to_b, from_a_to_b)):
        # This is the squared distance |u a + v b − p|² without the term p·p, which is the same for all edges.
        distance = edge_u * (edge_u * aa + 2 * edge_v * ab - 2 * pa) + edge_v * (edge_v * bb - 2 * pb)
        is_closer = distance < best_distance
        u = np.where(is_closer, edge_u, u)
        v = np.where(is_closer, edge_v, v)
        best_distance = np.minimum(distance, best_distance)
    return np.stack([1 - u - v, u, v], axis=-1)


def barycentric_points(weights: Floats, corners: Floats) -> Floats:
    """Return the (..., d) points that have the (..., 3) barycentric `weights` in the (..., 3, d) triangles."""
    return np.einsum("...c,...cd->...d", weights, corners)
