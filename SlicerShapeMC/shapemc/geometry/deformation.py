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
CUBIC_BSPLINE_SLOPES = np.diag([1, 2, 3], k=1) @ CUBIC_BSPLINE_BASIS  # the same for its derivative by t

# The settings below were set by trial during development.
CONTROL_GRID_MARGIN = 5  # grid spacings around the points, in which the displacement can fall to zero
POINTS_PER_CHUNK = 2500  # points moved at a time, so that their control points fit in the processor's cache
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
        return np.concatenate([chunk + _interpolate(self.lattice, shifts, chunk) for chunk in chunks])

    def with_jacobians(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the (n, 3) points moved, and the (n, 3, 3) Jacobian matrices of the step at them."""
        cells, powers = _cells_and_powers(self.lattice, points)
        # For each axis, these are the (n, 2, 4) values and derivatives of the four basis functions.
        along_i, along_j, along_k = np.stack([powers @ CUBIC_BSPLINE_BASIS, powers @ CUBIC_BSPLINE_SLOPES], axis=2)
        planes = along_k @ _blocks(self.lattice, self.all_shifts(), cells).reshape(-1, 4, 4 * 4 * 3)
        rows = along_j[:, None] @ planes.reshape(-1, 2, 4, 4 * 3)
        values = along_i[:, None, None] @ rows.reshape(-1, 2, 2, 4, 3)  # indexed by the order of derivative in k, j, i
        per_index = np.stack([values[:, 0, 0, 1], values[:, 0, 1, 0], values[:, 1, 0, 0]], axis=2)
        per_mm = per_index @ np.linalg.inv(self.lattice.to_world.matrix)
        return points + values[:, 0, 0, 0], np.eye(3) + per_mm

    def influences(self, points: Floats) -> Floats:
        """Return for each of the m moving control points the sum of its B-spline weights at the (n, 3) points."""
        cells, powers = _cells_and_powers(self.lattice, points)
        along_i, along_j, along_k = powers @ CUBIC_BSPLINE_BASIS
        weights = np.einsum("nk,nj,ni->nkji", along_k, along_j, along_i).reshape(-1, 4 * 4 * 4)
        return block_weights(self.lattice, cells - 1, weights).sum(axis=0)[self.nodes]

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
            updates = np.linalg.solve(self.with_jacobians(points[unconverged])[1], residuals[..., None])[..., 0]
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


def approximate_spline_weights(lattice: Grid, points: Floats) -> sparse.csr_array:
    """Return a sparse (n, control points) matrix that nearly gives the displacements of (n, 3) points inside the grid.

    A point depends on 4 × 4 × 4 control points, but along each axis the farthest has a weight of at most 1/48. The
    matrix leaves those out, and so a solver multiplies by it in less than half of the time. The three weights that
    remain along each axis have the sum, the mean and the variance (1/3) of the four. So the result is exact if the
    shifts are a quadratic function of the position.
    """
    indices = lattice.indices(points)
    nearest = np.rint(indices)
    t = (indices - nearest).T.astype(np.float32, order="C")
    second_moment = t * t + 1 / 3
    along_i, along_j, along_k = np.stack([(second_moment - t) / 2, 1 - second_moment, (second_moment + t) / 2], axis=1)
    weights = along_k[:, None, None] * (along_j[:, None] * along_i)
    return block_weights(lattice, nearest - 1, weights.reshape(3 * 3 * 3, -1).T)


def repeat_on_diagonal(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Return the block-diagonal matrix of `count` copies, which multiplies that many vectors that are laid end to end.

    SciPy needs half as long for this product as for that of one copy with a matrix of three columns.
    """
    row_count, column_count = matrix.shape
    copies = np.arange(count, dtype=np.int32)[:, None]
    columns = matrix.indices.astype(np.int32, copy=False) + column_count * copies
    row_starts = np.append(matrix.indptr[:-1] + matrix.nnz * copies, count * matrix.nnz).astype(np.int32)
    entries = (np.tile(matrix.data, count), columns.ravel(), row_starts)
    return sparse.csr_array(entries, shape=(count * row_count, count * column_count))


def _cells_and_powers(lattice: Grid, points: Floats) -> tuple[Ints, Floats]:
    """Return the (n, 3) cells of the points, and the (3 axes, n, 4) powers 1, t, t² and t³ of their positions in them.

    A point depends on the 4 × 4 × 4 control points around it. If some of these lie outside the grid, its powers along
    an axis are zero, and so it does not move.
    """
    indices = lattice.indices(points).T.copy()
    cells = np.floor(indices).clip(1, np.array(lattice.size)[:, None] - 3)
    t = indices - cells
    is_in_cell = (t >= 0) & (t <= 1)
    t *= is_in_cell
    squares = t * t
    return cells.T.astype(np.intp), np.stack([is_in_cell, t, squares, squares * t], axis=-1)


def _blocks(lattice: Grid, shifts: Floats, cells: Ints) -> Floats:
    """Return the (n, 4 · 4, 4 · 3) shifts around the (n, 3) cells. A row holds four control points along i."""
    size_i, size_j, _ = lattice.size
    row_offsets = (np.arange(4)[:, None] * size_j + np.arange(4)).ravel() * size_i
    first_nodes = (cells - 1) @ np.array([1, size_i, size_i * size_j], np.intp)
    # The four control points of a row are adjacent in memory. Viewed as one item, they are copied twice as fast.
    rows = np.ndarray(len(shifts) - 3, (np.void, 4 * shifts[0].nbytes), shifts, strides=shifts.strides[0])
    return rows[first_nodes[:, None] + row_offsets].view(shifts.dtype).reshape(-1, 4 * 4, 4 * 3)


def _interpolate(lattice: Grid, shifts: Floats, points: Floats) -> Floats:
    """Return the (n, 3) displacements of the (n, 3) points, for the (control points, 3) shifts."""
    cells, powers = _cells_and_powers(lattice, points)
    along_i, along_j, along_k = powers @ CUBIC_BSPLINE_BASIS
    row_weights = np.einsum("nk,nj->nkj", along_k, along_j).reshape(-1, 1, 4 * 4)
    rows = (row_weights @ _blocks(lattice, shifts, cells)).reshape(-1, 4, 3)
    return (along_i[:, None] @ rows)[:, 0]


def jacobians(point_map: PointMap, points: Floats, delta: float = FINITE_DIFFERENCE_MM) -> Floats:
    """Return the (n, 3, 3) Jacobian matrices of a map at the (n, 3) points, by forward differences of `delta` mm.

    Those of an `AtlasToCase` are computed exactly, by the chain rule.
    """
    if isinstance(point_map, AtlasToCase):
        matrices = np.tile(point_map.affine.matrix, (len(points), 1, 1))
        points = point_map.affine(points)
        for step in point_map.steps:
            points, step_matrices = step.with_jacobians(points)
            matrices = step_matrices @ matrices
        return matrices
    offsets = delta * np.eye(4, 3)  # a step along x, y and z, and then no step
    moved = point_map((points[:, None] + offsets).reshape(-1, 3)).reshape(-1, 4, 3)
    differences = moved[:, :3] - moved[:, 3:]
    return differences.transpose(0, 2, 1) / delta
