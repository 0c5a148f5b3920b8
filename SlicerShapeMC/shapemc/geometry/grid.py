"""Recognizing points that are pixels or voxels of an image."""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.affine import Affine

# A regular grid of voxels in space.


@dataclass(frozen=True, eq=False)
class Grid:
    """`size` voxels along (i, j, k), and the map from those indices to LPS mm. Arrays on it are indexed [k, j, i]."""

    size: tuple[int, ...]
    to_world: Affine

    @classmethod
    def around(cls, points: Floats, spacing: float, margin: float, axes: Floats | None = None) -> "Grid":
        """A grid centred on (n, 3) points that reaches `margin` past them, along the orthonormal columns of `axes`."""
        axes = np.eye(3) if axes is None else axes
        along = (points @ axes).T.copy()
        low, high = along.min(axis=1), along.max(axis=1)
        size = np.ceil((high - low + 2 * margin) / spacing).astype(int) + 1
        origin = (low + high - (size - 1) * spacing) / 2
        return cls(tuple(size.tolist()), Affine(axes * spacing, axes @ origin))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[::-1]

    @property
    def spacing(self) -> Floats:
        return lengths(self.to_world.matrix.T)

    @property
    def voxel_volume(self) -> float:
        return abs(float(np.linalg.det(self.to_world.matrix)))

    def indices(self, points: Floats) -> Floats:
        """The continuous (i, j, k) of (..., 3) points."""
        return self.to_world.inverse()(points)

    def points(self) -> Floats:
        """(k, j, i, 3) the voxels' centres."""
        return self.to_world(np.moveaxis(np.indices(self.shape, dtype=float)[::-1], 0, -1))

    def corners(self) -> Floats:
        """(8, 3) the centres of the corner voxels."""
        return self.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(self.size) - 1.0))

    def border_distances(self, points: Floats) -> Floats:
        """(n, 2, 3) how many mm each point lies inside the grid's low and high face on each axis."""
        indices = self.indices(points)
        return np.stack([indices + 0.5, np.array(self.size) - 0.5 - indices], axis=1) * self.spacing

    def subgrid(self, start: Floats, size: tuple[int, ...], step: Floats | float = 1.0) -> "Grid":
        """The grid that begins at index `start` of this one and takes `step` of its voxels at a time."""
        return Grid(size, Affine(self.to_world.matrix * step, self.to_world(start)))


# Recognizing points that are pixels or voxels of an image.


_LEAST_FILLED = 0.02  # of the box; scattered points with rounded coordinates fill far less


@dataclass(frozen=True, eq=False)
class Lattice:
    """Points at origin + spacing · indices, for (points, d) whole `indices` from 0. They need not fill their box."""

    origin: Floats
    spacing: Floats
    indices: Ints

    @classmethod
    def from_positions(cls, positions: Floats) -> "Lattice | None":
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
