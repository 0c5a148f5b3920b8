"""Recognizing points that are pixels or voxels of an image."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, Ints
from shapemc.geometry.alignment import Affine
from shapemc.geometry.grid import Grid

_LEAST_FILLED = 0.02  # of the box; scattered points with rounded coordinates fill far less


@dataclass(frozen=True, eq=False)
class Lattice:
    """Points at origin + spacing · indices, for (points, d) whole `indices` from 0. They need not fill their box."""

    origin: Floats
    spacing: Floats
    indices: Ints

    @classmethod
    def of(cls, positions: Floats) -> "Lattice | None":
        """The lattice along the axes on which all the (points, d) positions lie, if there is one."""
        origin, extent = positions.min(axis=0), np.ptp(positions, axis=0)
        spacing = np.ones(len(origin))
        for axis in np.flatnonzero(extent):
            gaps = np.diff(np.unique(positions[:, axis]))
            spacing[axis] = extent[axis] / round(extent[axis] / gaps[gaps > 1e-3 * gaps.max()].min())
        steps = (positions - origin) / spacing
        if np.abs(steps - steps.round()).max() > 0.01 or len(steps) < _LEAST_FILLED * np.prod(extent / spacing + 1):
            return None
        return cls(origin, spacing, steps.round().astype(np.intp))

    @property
    def size(self) -> Ints:
        return self.indices.max(axis=0) + 1

    def boxed(self, margin: int) -> tuple[Grid, Ints]:
        """For a 3D lattice, a grid that reaches `margin` nodes further, and each point's flat node in it."""
        size = tuple((self.size + 2 * margin).tolist())
        grid = Grid(size, Affine(np.diag(self.spacing), self.origin - margin * self.spacing))
        return grid, np.ravel_multi_index(tuple((self.indices + margin).T[::-1]), grid.shape)
