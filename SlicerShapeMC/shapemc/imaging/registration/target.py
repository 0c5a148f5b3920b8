"""A case's surfaces as evenly spread, oriented samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, unit
from shapemc.geometry.alignment import Affine
from shapemc.geometry.closest import blend, tree_of
from shapemc.geometry.grid import Grid
from shapemc.imaging.outline import Outline

SAMPLES = 24_000  # of each structure
_R2 = np.array([0.7548776662466927, 0.5698402909980532])  # steps of the plastic-number sequence in the unit square


@dataclass(frozen=True, eq=False)
class Target:
    """Each sample stands for the same share of its structure's area, and every n-th of them is again even.

    Attributes:
        points: (n, 3) in LPS mm.
        normals: (n, 3) outward.
        structures: (n,) the number of the structure that each sample lies on.
        cut: (n,) true on the scan's border, which is not anatomy.
        scan: the scan's grid, if that cuts a structure.
    """

    points: Floats
    normals: Floats
    structures: Ints
    cut: Bools
    scan: Grid | None

    @classmethod
    def of(cls, outlines: Sequence[Outline], count: int = SAMPLES) -> "Target":
        points, normals, cut = map(np.concatenate, zip(*(_samples(o, count) for o in outlines), strict=True))
        scan = next((outline.scan for outline in outlines if outline.scan is not None), None)
        structures = np.repeat(np.arange(len(outlines), dtype=np.int16), count)
        return cls(points.astype(np.float32), normals.astype(np.float32), structures, cut, scan)

    @property
    def size(self) -> float:
        """The root mean square distance from the centre, in mm."""
        return float(np.sqrt(self.points.var(axis=0).sum()))

    def thinned(self, count: int) -> "Target":
        """About `count` samples of each structure."""
        rows = slice(None, None, max(1, len(self.points) // (count * (int(self.structures[-1]) + 1))))
        points, normals = self.points[rows].astype(float), self.normals[rows].astype(float)
        return Target(points, normals, self.structures[rows].copy(), self.cut[rows].copy(), self.scan)

    def turned(self, turn: Affine) -> "Target":
        """The samples under a rotation or reflection."""
        scan = None if self.scan is None else Grid(self.scan.size, self.scan.to_world.then(turn))
        points, normals = turn(self.points).astype(np.float32), (self.normals @ turn.matrix.T).astype(np.float32)
        return Target(points, normals, self.structures, self.cut, scan)

    def features(self, reach: float) -> Floats:
        return features(self.points, self.normals, self.structures, reach)

    def sees(self, points: Floats) -> Bools:
        """Which (n, 3) points lie inside the scan."""
        return np.ones(len(points), bool) if self.scan is None else self.scan.depths(points).min(axis=(1, 2)) >= 0


def features(points: Floats, normals: Floats, structures: Ints, reach: float) -> Floats:
    """(n, 6) places in which to look for partners.

    Opposite normals count as 2 × `reach` mm, which keeps the two sides of a thin edge apart.
    Different structures are far apart, so that they never pair.
    """
    places = np.concatenate([points, reach * normals], axis=1, dtype=float)
    places[:, 3] += 1e4 * reach * structures
    return places


def _samples(outline: Outline, count: int) -> tuple[Floats, Floats, Bools]:
    mesh, numbers = outline.mesh, np.arange(count) + 0.5
    faces = mesh.faces[np.searchsorted(np.cumsum(mesh.face_areas), numbers * mesh.area / count)]
    low, high = np.sort(numbers[:, None] * _R2 % 1, axis=1).T
    weights = np.c_[low, high - low, 1 - high]
    points, normals = (blend(weights, values.take(faces, axis=0)) for values in (mesh.points, mesh.point_normals))
    order = tree_of(points).indices  # neighbours in this order are neighbours in space
    return points[order], unit(normals)[order], outline.cut[faces[order]].sum(axis=1) > 0
