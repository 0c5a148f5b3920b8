"""Invertible deformations of space: an affine map followed by a sequence of small cubic B-spline steps.

A cubic B-spline deformation is one-to-one if its control points move by less than a certain fraction of their spacing
(Choi and Lee, "Injectivity conditions of 2D and 3D uniform cubic B-spline functions", 2000). Each step obeys that
limit, so the composition of any number of steps is one-to-one too, however large the total deformation is.

The control points of a step are the nodes of a `Grid`. They are numbered with the index i running fastest.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import block_weights

# The largest shift of a control point along an axis of its grid, in grid spacings (Choi and Lee, 2000).
MAX_CONTROL_SHIFT = 0.4

# The uniform cubic B-spline basis. The rows multiply 1, t, t² and t³, and the columns are the four control points.
CUBIC_BSPLINE_BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6

# The settings below were set by trial during development.
CONTROL_GRID_MARGIN = 5  # grid spacings around the points, in which the displacement can fall to zero
POINTS_PER_CHUNK = 20_000  # points moved at a time, so that their weights fit in the processor's cache
INVERSION_TOLERANCE = 1e-7  # grid spacings
MAX_INVERSION_ITERATIONS = 50
FINITE_DIFFERENCE_MM = 1e-3


class PointMap(Protocol):
    """Any function that takes (n, 3) points in LPS mm and returns the moved points."""

    def __call__(self, points: Floats, /) -> Floats: ...


@dataclass(frozen=True, eq=False)
class BSplineStep:
    """One cubic B-spline deformation. Call it on (n, 3) points in LPS mm to move them.

    Attributes:
        lattice: The grid of control points.
        nodes: The (m,) flat indices of the control points that move. All others stay in place.
        shifts: The (m, 3) displacements of those control points in LPS mm.
    """

    lattice: Grid
    nodes: Ints
    shifts: Floats

    @classmethod
    def with_clipped_shifts(cls, lattice: Grid, nodes: Ints, shifts: Floats) -> "BSplineStep":
        """Return the step with its shifts clipped to `MAX_CONTROL_SHIFT`, so that it cannot fold."""
        index_to_mm = lattice.to_world.matrix
        shifts_in_spacings = shifts @ np.linalg.inv(index_to_mm).T
        clipped = np.clip(shifts_in_spacings, -MAX_CONTROL_SHIFT, MAX_CONTROL_SHIFT)
        return cls(lattice, nodes.astype(np.int32), (clipped @ index_to_mm.T).astype(np.float32))

    def all_shifts(self) -> Floats:
        """Return the (control points, 3) displacements of all control points, including those that are zero."""
        shifts = np.zeros((np.prod(self.lattice.size), 3))
        shifts[self.nodes] = self.shifts
        return shifts

    def __call__(self, points: Floats) -> Floats:
        shifts = self.all_shifts()
        chunks = np.array_split(points, len(points) // POINTS_PER_CHUNK + 1)
        return np.concatenate([chunk + spline_weights(self.lattice, chunk) @ shifts for chunk in chunks])

    def inverse_points(self, targets: Floats) -> Floats:
        """Return the (n, 3) points that this step moves onto `targets`, by Newton's method with a limited step size."""
        spacing = self.lattice.spacing[0]
        points = targets.copy()
        unconverged = np.arange(len(targets))
        for _ in range(MAX_INVERSION_ITERATIONS):
            residuals = targets[unconverged] - self(points[unconverged])
            is_too_far = lengths(residuals) > INVERSION_TOLERANCE * spacing
            unconverged = unconverged[is_too_far]
            residuals = residuals[is_too_far]
            if not len(unconverged):
                break
            updates = np.linalg.solve(jacobians(self, points[unconverged]), residuals[..., None])[..., 0]
            damping = np.maximum(1, lengths(updates) / (MAX_CONTROL_SHIFT * spacing))
            points[unconverged] += updates / damping[:, None]
        return points


@dataclass(frozen=True, eq=False, repr=False)
class AtlasToCase:
    """The deformation from the atlas to one case. Call it on (n, 3) points of the atlas, in LPS mm, to move them.

    Attributes:
        affine: The map that is applied first.
        steps: The B-spline steps that are applied after it, in order.
    """

    affine: Affine
    steps: tuple[BSplineStep, ...] = ()

    def __repr__(self) -> str:
        return f"AtlasToCase(an affine map and {len(self.steps)} B-spline steps)"

    def __call__(self, points: Floats) -> Floats:
        points = self.affine(points)
        for step in self.steps:
            points = step(points)
        return points

    def to_atlas(self, points: Floats) -> Floats:
        """Return (n, 3) points of the case moved to the atlas. This is the inverse of the deformation."""
        for step in reversed(self.steps):
            points = step.inverse_points(points)
        return self.affine.inverse()(points)

    def then(self, pose: Affine) -> "AtlasToCase":
        """Return this deformation followed by `pose`, which is a rigid motion or a reflection."""
        # The pose can be applied before the steps, if their control grids and shifts are moved with it.
        moved_steps = []
        for step in self.steps:
            moved_lattice = Grid(step.lattice.size, step.lattice.to_world.then(pose))
            moved_steps.append(BSplineStep(moved_lattice, step.nodes, step.shifts @ pose.matrix.T))
        return AtlasToCase(self.affine.then(pose), tuple(moved_steps))


def control_grid_around(points: Floats, spacing: float) -> Grid:
    """Return a grid of control points, `spacing` mm apart, that covers the (n, 3) points with a margin.

    The grid follows the principal axes of the points, so that rotating the points rotates the grid with them.
    """
    _, principal_axes = np.linalg.eigh(np.cov(points.T))
    principal_axes[:, 0] *= np.sign(np.linalg.det(principal_axes))  # makes the axes right-handed
    return Grid.around(points, spacing, margin=CONTROL_GRID_MARGIN * spacing, axes=principal_axes)


def spline_weights(lattice: Grid, points: Floats, dtype: type = np.float64) -> sparse.csr_array:
    """Return the sparse (n, control points) matrix of B-spline weights at the (n, 3) points.

    A point depends on the 4 × 4 × 4 control points around it. If some of these lie outside the grid, all the weights
    of that point are zero, and so it does not move.
    """
    indices = lattice.indices(points)
    cells = np.clip(np.floor(indices), 1, np.array(lattice.size) - 3)
    t = (indices - cells).T  # (3, n) positions within the cells
    is_in_cell = (t >= 0) & (t <= 1)
    powers = np.stack([np.ones_like(t), t, t * t, t * t * t], axis=-1)
    along_i, along_j, along_k = (powers @ CUBIC_BSPLINE_BASIS * is_in_cell[..., None]).astype(dtype)
    in_plane = np.einsum("na,nb->nab", along_j, along_i).reshape(-1, 4 * 4)
    weights = np.einsum("na,nb->nab", along_k, in_plane).reshape(-1, 4 * 4 * 4)
    return block_weights(lattice, cells - 1, weights)


def jacobians(point_map: PointMap, points: Floats, delta: float = FINITE_DIFFERENCE_MM) -> Floats:
    """Return the (n, 3, 3) Jacobian matrices of a map at the (n, 3) points, by forward differences of `delta` mm."""
    offsets = delta * np.eye(4, 3)  # a step along x, y and z, and then no step
    moved = point_map((points[:, None] + offsets).reshape(-1, 3)).reshape(-1, 4, 3)
    differences = moved[:, :3] - moved[:, 3:]
    return differences.transpose(0, 2, 1) / delta
