"""Closest-point pairs between a moving mesh and a target, as a linear least-squares problem."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from shapemc.arrays import Bools, Floats, Ints, dot_products, unit_vectors
from shapemc.geometry.closest_points import barycentric_points, closest_barycentric_weights, kd_tree
from shapemc.geometry.mesh import Mesh
from shapemc.registration.surface_samples import SurfaceSamples, matching_features

_SLACK = 0.5  # a partner may be this share further off than the nearest, which halves the search
_BACK_WEIGHT = 1.5  # pairs from the target pull the mesh into rims and clefts, so they count for more


@dataclass(frozen=True, eq=False)
class Pairs:
    """Each pair asks a place on the mesh to move by `gaps` along `directions`.

    Attributes:
        corners: (n, 3) the mesh points that each place lies between.
        shares: (n, 3) its barycentric weights.
        directions: (n, 3) unit vectors, outward.
        gaps: (n,) mm.
        weights: (n,) zero for pairs that are no match.
    """

    corners: Ints
    shares: Floats
    directions: Floats
    gaps: Floats
    weights: Floats

    def system(self, point_count: int, tolerance: float) -> tuple[sparse.csr_array, Floats]:
        """A and b for min |A d − b|² over the flat (points · 3) moves d. Gaps past `tolerance` mm count linearly."""
        roots = np.sqrt(self.weights / np.hypot(1, self.gaps / tolerance))
        values = np.einsum("nc,nd->ncd", self.shares * roots[:, None], self.directions).astype(np.float32)
        columns = (3 * self.corners[:, :, None] + np.arange(3)).astype(np.int32)
        entries = values.ravel(), columns.ravel(), np.arange(0, values.size + 1, 9, dtype=np.int32)
        return sparse.csr_array(entries, shape=(len(roots), 3 * point_count)), (roots * self.gaps).astype(np.float32)


class Matcher:
    """Pairs each mesh point with one of `many` target samples, and each of `few` samples with the mesh."""

    def __init__(self, few: SurfaceSamples, many: SurfaceSamples, structures: Ints, reach: float) -> None:
        self._few, self._many, self._structures, self._reach = few, many, structures, reach
        self._tree = kd_tree(many.features(reach))

    def pairs(self, mesh: Mesh) -> Pairs:
        both: Any = zip(self._from_mesh(mesh), self._from_target(mesh), strict=True)
        return Pairs(*(np.concatenate(halves) for halves in both))

    def nearest(self, mesh: Mesh) -> Ints:
        """The sample of `many` that each mesh point pairs with."""
        return self._tree.query(
            matching_features(mesh.points, mesh.point_normals, self._structures, self._reach), eps=_SLACK
        )[1]

    def _from_mesh(self, mesh: Mesh) -> tuple[Ints, Floats, Floats, Floats, Floats]:
        target, nearest, count = self._many, self.nearest(mesh), len(mesh.points)
        normals = target.normals[nearest]
        gaps = dot_products(target.points[nearest] - mesh.points, normals)
        valid = _match(normals, mesh.point_normals, gaps, target.on_border[nearest]) & target.inside_scan(mesh.points)
        corners = np.repeat(np.arange(count)[:, None], 3, axis=1)
        return corners, np.full((count, 3), 1 / 3), normals, gaps, valid.astype(float)

    def _from_target(self, mesh: Mesh) -> tuple[Ints, Floats, Floats, Floats, Floats]:
        target, normals = self._few, unit_vectors(mesh.face_vectors)
        tree = kd_tree(matching_features(mesh.face_centres, normals, self._structures[mesh.faces[:, 0]], self._reach))
        faces = tree.query(target.features(self._reach), eps=_SLACK)[1]
        corners, normals = mesh.corners.take(faces, axis=0), normals.take(faces, axis=0)
        shares = closest_barycentric_weights(target.points, corners)
        directions = unit_vectors(normals + target.normals)
        gaps = dot_products(target.points - barycentric_points(shares, corners), directions)
        weights = _match(target.normals, normals, gaps, target.on_border) * _BACK_WEIGHT * len(mesh.points) / len(faces)
        return mesh.faces.take(faces, axis=0), shares, directions, gaps, weights


def _match(target_normals: Floats, mesh_normals: Floats, gaps: Floats, cut: Bools) -> Bools:
    """Partners must face the same way. The scan's border says only that the structure reaches at least that far."""
    return (dot_products(target_normals, mesh_normals) > 0) & (~cut | (gaps > 0))
