"""Invertible deformations of space: an affine map followed by small B-spline steps."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import block_weights

# A cubic B-spline is one-to-one if no node moves further along any lattice axis than this share of the
# spacing (Choi and Lee, "Injectivity conditions of 2D and 3D uniform cubic B-spline functions", 2000).
SAFE_SHIFT = 0.4
_CUBIC = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6  # rows: 1, t, t², t³
_CHUNK = 20_000  # points at a time, which keeps their weights in the cache


class PointMap(Protocol):
    """Anything that moves (n, 3) points in LPS mm."""

    def __call__(self, points: Floats, /) -> Floats: ...


def control_grid_around(points: Floats, spacing: float) -> Grid:
    """A lattice along the points' principal axes, so that it turns with them, with room for a step to fade out."""
    axes = np.linalg.eigh(np.cov(points.T))[1]
    axes[:, 0] *= np.sign(np.linalg.det(axes))
    return Grid.around(points, spacing, 5 * spacing, axes)


def spline_weights(lattice: Grid, points: Floats, dtype: type = np.float64) -> sparse.csr_array:
    """(n, nodes) the pull of each lattice node on each point. Points near or past the lattice's rim get none."""
    size, indices = np.array(lattice.size), lattice.indices(points)
    cells = np.clip(np.floor(indices), 1, size - 3)
    t = (indices - cells).T
    powers = np.stack([np.ones_like(t), t, t * t, t * t * t], axis=-1)
    x, y, z = (powers @ _CUBIC * ((t >= 0) & (t <= 1))[..., None]).astype(dtype)
    weights = np.einsum("na,nb->nab", z, np.einsum("na,nb->nab", y, x).reshape(-1, 16))
    return block_weights(lattice, cells - 1, weights.reshape(-1, 64))


@dataclass(frozen=True, eq=False)
class BSplineStep:
    """A cubic B-spline whose lattice `nodes` (flat indices) move by `shifts` (nodes, 3) mm; the others stay."""

    lattice: Grid
    nodes: Ints
    shifts: Floats

    @classmethod
    def safe(cls, lattice: Grid, nodes: Ints, shifts: Floats) -> "BSplineStep":
        """The step with its shifts limited so that it cannot fold."""
        along = np.clip(shifts @ np.linalg.inv(lattice.to_world.matrix).T, -SAFE_SHIFT, SAFE_SHIFT)
        return cls(lattice, nodes.astype(np.int32), (along @ lattice.to_world.matrix.T).astype(np.float32))

    def all_shifts(self) -> Floats:
        """(lattice nodes, 3), with i running fastest."""
        shifts = np.zeros((np.prod(self.lattice.size), 3))
        shifts[self.nodes] = self.shifts
        return shifts

    def __call__(self, points: Floats) -> Floats:
        shifts = self.all_shifts()
        chunks = np.array_split(points, len(points) // _CHUNK + 1)
        return np.concatenate([chunk + spline_weights(self.lattice, chunk) @ shifts for chunk in chunks])

    def inverse_points(self, targets: Floats) -> Floats:
        """The points that this step moves onto `targets`, by Newton's method with a bounded stride."""
        points, open_rows, spacing = targets.copy(), np.arange(len(targets)), self.lattice.spacing[0]
        for _ in range(50):
            misses = targets[open_rows] - self(points[open_rows])
            unsolved = lengths(misses) > 1e-7 * spacing
            open_rows, misses = open_rows[unsolved], misses[unsolved]
            if not len(open_rows):
                break
            moves = np.linalg.solve(jacobians(self, points[open_rows]), misses[..., None])[..., 0]
            points[open_rows] += moves / np.maximum(1, lengths(moves) / (SAFE_SHIFT * spacing))[:, None]
        return points


@dataclass(frozen=True, eq=False)
class AtlasToCase:
    """Moves (n, 3) points from the atlas to a case when called. It never folds, as none of its steps does."""

    affine: Affine
    steps: tuple[BSplineStep, ...] = ()

    def __call__(self, points: Floats) -> Floats:
        points = self.affine(points)
        for step in self.steps:
            points = step(points)
        return points

    def then(self, pose: Affine) -> "AtlasToCase":
        """This deformation followed by a rotation or reflection."""
        lattices = (Grid(step.lattice.size, step.lattice.to_world.then(pose)) for step in self.steps)
        steps = (BSplineStep(at, s.nodes, s.shifts @ pose.matrix.T) for at, s in zip(lattices, self.steps, strict=True))
        return AtlasToCase(self.affine.then(pose), tuple(steps))

    def to_atlas(self, points: Floats) -> Floats:
        """The inverse: (n, 3) points of the case, moved to the atlas."""
        for step in reversed(self.steps):
            points = step.inverse_points(points)
        return self.affine.inverse()(points)


def jacobians(move: PointMap, points: Floats, delta: float = 1e-3) -> Floats:
    """(n, 3, 3) the derivative of a map at each point, by differences of `delta` mm."""
    moved = move((points[:, None] + delta * np.eye(4, 3)).reshape(-1, 3)).reshape(-1, 4, 3)
    return (moved[:, :3] - moved[:, 3:]).transpose(0, 2, 1) / delta
