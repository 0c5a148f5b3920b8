"""Closest points on a triangle mesh."""

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, dot_products, lengths
from shapemc.geometry.mesh import Mesh


def kd_tree(points: Floats) -> KDTree:
    """A search tree that is quick to build."""
    return KDTree(points, leafsize=16, balanced_tree=False, compact_nodes=False)


def closest_barycentric_weights(points: Floats, corners: Floats) -> Floats:
    """The (..., 3) barycentric weights of the nearest place to each point in its own (..., 3, 3) triangle."""
    first = corners[..., 0, :]
    a, b, p = corners[..., 1, :] - first, corners[..., 2, :] - first, points - first
    aa, ab, bb, pa, pb = (
        dot_products(a, a) + 1e-30,
        dot_products(a, b),
        dot_products(b, b) + 1e-30,
        dot_products(p, a),
        dot_products(p, b),
    )
    area = np.maximum(aa * bb - ab**2, 1e-30)
    u, v = (bb * pa - ab * pb) / area, (aa * pb - ab * pa) / area
    best = np.where((u >= 0) & (v >= 0) & (u + v <= 1) & (area > 1e-30), -np.inf, np.inf)
    far = np.clip((pb - pa + aa - ab) / np.maximum(aa - 2 * ab + bb, 1e-30), 0, 1)
    for s, t in ((np.clip(pa / aa, 0, 1), 0.0), (0.0, np.clip(pb / bb, 0, 1)), (1 - far, far)):
        distance = s * (s * aa + 2 * t * ab - 2 * pa) + t * (t * bb - 2 * pb)  # squared, less the constant p·p
        closer = distance < best
        u, v, best = np.where(closer, s, u), np.where(closer, t, v), np.minimum(distance, best)
    return np.stack([1 - u - v, u, v], axis=-1)


def barycentric_points(weights: Floats, corners: Floats) -> Floats:
    """The places that (..., 3) barycentric weights mark in (..., 3, d) triangles."""
    return np.einsum("...c,...cd->...d", weights, corners)


def closest_points(mesh: Mesh, points: Floats, candidates: int = 6) -> tuple[Floats, Ints]:
    """For (n, 3) points, the nearest places on the mesh and their faces, among the faces with the nearest centres."""
    faces = kd_tree(mesh.face_centres).query(points, range(1, min(candidates, len(mesh.faces)) + 1))[1]
    corners = mesh.corners.take(faces, axis=0)
    places = barycentric_points(closest_barycentric_weights(points[:, None], corners), corners)
    best = np.arange(len(points)), lengths(places - points[:, None]).argmin(axis=1)
    return places[best], faces[best]


def signed_distances(mesh: Mesh, points: Floats) -> Floats:
    """(n,) mm from each point to the mesh; negative inside."""
    places, faces = closest_points(mesh, points)
    normals = barycentric_points(
        closest_barycentric_weights(places, mesh.corners[faces]), mesh.point_normals[mesh.faces[faces]]
    )
    return np.copysign(lengths(points - places), dot_products(points - places, normals))
