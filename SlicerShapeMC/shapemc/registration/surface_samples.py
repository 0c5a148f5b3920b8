"""The moving side of a registration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from shapemc.arrays import Bools, Floats, Ints, unit_vectors
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import barycentric_points, kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.imaging.surfaces import StructureSurface

# A case's surfaces as evenly spread, oriented samples.


SAMPLES = 24_000  # of each structure
_R2 = np.array([0.7548776662466927, 0.5698402909980532])  # steps of the plastic-number sequence in the unit square


@dataclass(frozen=True, eq=False)
class SurfaceSamples:
    """Each sample stands for the same share of its structure's area, and every n-th of them is again even.

    Attributes:
        points: (n, 3) in LPS mm.
        normals: (n, 3) outward.
        structures: (n,) the number of the structure that each sample lies on.
        on_border: (n,) true on the scan's border, which is not anatomy.
        scan: the scan's grid, if that cuts a structure.
    """

    points: Floats
    normals: Floats
    structures: Ints
    on_border: Bools
    scan: Grid | None

    @classmethod
    def from_surfaces(cls, outlines: Sequence[StructureSurface], count: int = SAMPLES) -> "SurfaceSamples":
        points, normals, cut = map(np.concatenate, zip(*(_samples(o, count) for o in outlines), strict=True))
        scan = next((outline.scan for outline in outlines if outline.scan is not None), None)
        structures = np.repeat(np.arange(len(outlines), dtype=np.int16), count)
        return cls(points.astype(np.float32), normals.astype(np.float32), structures, cut, scan)

    @property
    def size(self) -> float:
        """The root mean square distance from the centre, in mm."""
        return float(np.sqrt(self.points.var(axis=0).sum()))

    def subsampled(self, count: int) -> "SurfaceSamples":
        """About `count` samples of each structure."""
        rows = slice(None, None, max(1, len(self.points) // (count * (int(self.structures[-1]) + 1))))
        points, normals = self.points[rows].astype(float), self.normals[rows].astype(float)
        return SurfaceSamples(points, normals, self.structures[rows].copy(), self.on_border[rows].copy(), self.scan)

    def rotated(self, turn: Affine) -> "SurfaceSamples":
        """The samples under a rotation or reflection."""
        scan = None if self.scan is None else Grid(self.scan.size, self.scan.to_world.then(turn))
        points, normals = turn(self.points).astype(np.float32), (self.normals @ turn.matrix.T).astype(np.float32)
        return SurfaceSamples(points, normals, self.structures, self.on_border, scan)

    def features(self, reach: float) -> Floats:
        return matching_features(self.points, self.normals, self.structures, reach)

    def inside_scan(self, points: Floats) -> Bools:
        """Which (n, 3) points lie inside the scan."""
        return (
            np.ones(len(points), bool)
            if self.scan is None
            else self.scan.border_distances(points).min(axis=(1, 2)) >= 0
        )


def matching_features(points: Floats, normals: Floats, structures: Ints, reach: float) -> Floats:
    """(n, 6) places in which to look for partners.

    Opposite normals count as 2 × `reach` mm, which keeps the two sides of a thin edge apart.
    Different structures are far apart, so that they never pair.
    """
    places = np.concatenate([points, reach * normals], axis=1, dtype=float)
    places[:, 3] += 1e4 * reach * structures
    return places


def _samples(outline: StructureSurface, count: int) -> tuple[Floats, Floats, Bools]:
    mesh, numbers = outline.mesh, np.arange(count) + 0.5
    faces = mesh.faces[np.searchsorted(np.cumsum(mesh.face_areas), numbers * mesh.area / count)]
    low, high = np.sort(numbers[:, None] * _R2 % 1, axis=1).T
    weights = np.c_[low, high - low, 1 - high]
    points, normals = (
        barycentric_points(weights, values.take(faces, axis=0)) for values in (mesh.points, mesh.point_normals)
    )
    order = kd_tree(points).indices  # neighbours in this order are neighbours in space
    return points[order], unit_vectors(normals)[order], outline.on_border[faces[order]].sum(axis=1) > 0


# The moving side of a registration.


@dataclass(frozen=True, eq=False)
class Template:
    """One mesh for each structure, all moved by one deformation."""

    meshes: tuple[Mesh, ...]

    @cached_property
    def mesh(self) -> Mesh:
        """All structures, in order."""
        return join_meshes(self.meshes)

    @cached_property
    def structures(self) -> Ints:
        """(points,) the number of each point's structure."""
        return np.repeat(np.arange(len(self.meshes)), [len(mesh.points) for mesh in self.meshes])

    @cached_property
    def samples(self) -> SurfaceSamples:
        """Enough samples to find a pose with."""
        return SurfaceSamples.from_surfaces(
            [StructureSurface(mesh, np.zeros(len(mesh.points), bool)) for mesh in self.meshes], 4000
        ).subsampled(400)

    @cached_property
    def membrane(self) -> sparse.csr_array:
        """The graph Laplacian L, for which dᵀ L d is how much the moves d stretch the surface."""
        return sparse.csr_array(sparse.csgraph.laplacian(self.mesh.adjacency / 2), dtype=np.float32)

    @cached_property
    def is_clean(self) -> bool:
        return not self.crossing_points(self.mesh.points).any()

    def with_points(self, points: Floats) -> "Template":
        """The same meshes on other (points, 3)."""
        return Template(tuple(mesh.with_points(points[self.structures == i]) for i, mesh in enumerate(self.meshes)))

    def crossing_points(self, points: Floats) -> Bools:
        """(points,) where a structure, moved to `points`, would cut itself."""
        crossing = np.concatenate([self_intersecting_faces(mesh) for mesh in self.with_points(points).meshes])
        return np.bincount(self.mesh.faces[crossing].ravel(), minlength=len(points)) > 0
