"""Editing by control points: the nearest shape that meets them, then uphill without letting them go."""

from dataclasses import dataclass
from warnings import warn

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, lengths
from shapemc.blas import one_blas_thread
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.models.plausibility import SETTLED, STRIDE, located

_FURTHEST = 60.0  # standard deviations: points that ask for more contradict each other
_MET = 1e-3  # of the shape's radius
_SLACKS = np.geomspace(1e-14, 1e4, 145)  # variances of the control points, relative to the strongest constraint


@dataclass(frozen=True, eq=False)
class Edit:
    """An edited shape.

    Attributes:
        points: (points, dims) in the frame of the shape that was edited.
        coefficients: (k,) in standard deviations.
        misses: (n,) mm from each control point to its target.
        note: empty if they were all met, and otherwise a sentence for the user.
    """

    points: Floats
    coefficients: Floats
    misses: Floats
    note: str


class Editor:
    """A shape in correspondence, in any pose, prepared for dragging. Each edit starts afresh from that shape.

    The patient's own detail rides along, and the ascent stops once the shape is as probable as it was. With `paper`,
    the start is the nearest in mm rather than in standard deviations, and the ascent goes on to the top.

    Example:
        >>> editor = shapemc.Editor(model, shapemc.fit(model, "case.nrrd").mesh)
        >>> index = editor.nearest(clicked)
        >>> editor.move([index], [dragged_to]).points
    """

    def __init__(self, model: Model, shape: ArrayLike | Mesh, *, paper: bool = False, steps: int = 60) -> None:
        self.model, self._paper, self._steps = model, paper, steps
        self.points, self._pose, self._start = located(model, shape)
        self._modes = model.basis.reshape(*model.mean.shape, -1)
        self._tolerance = _MET * np.sqrt(self.points.var(axis=0).sum())

    def nearest(self, position: ArrayLike, points: Floats | None = None) -> int:
        """The number of the point nearest to a position, on the unedited shape or on an edit's `points`."""
        return int(lengths((self.points if points is None else points) - np.asarray(position)).argmin())

    @one_blas_thread()
    def move(self, indices: ArrayLike, targets: ArrayLike) -> Edit:
        """The shape with its points `indices` (n,) at `targets` (n, dims). A pin is a point whose target stays."""
        model = self.model
        if not np.size(indices) and not np.size(targets):
            return Edit(self.points.copy(), self._start.copy(), np.zeros(0), "")
        known, goals = model.checked_points(indices, targets)
        rows = (self._pose.matrix @ self._modes[known] * model.deviations).reshape(goals.size, -1)
        metric = 1 / model.deviations if self._paper else np.ones(model.rank)
        change = self._climb(rows, _nearest(rows, (goals - self.points[known]).ravel(), metric))
        points = self.points + (model.instance(change) - model.mean) @ self._pose.matrix.T
        misses, note = lengths(points[known] - goals), ""
        if misses.max() > self._tolerance:
            cause = f"are too many for {model.rank} modes" if goals.size > model.rank else "contradict each other"
            note = (
                f"The control points {cause}, so this is the best soft fit. It misses by up to {misses.max():.3g} mm."
            )
        return Edit(points, self._start + change, misses, note)

    def _climb(self, rows: Floats, change: Floats) -> Floats:
        """Ascent within the null space of the constraints' `rows`."""
        prior = self.model.prior
        if self.model.density is None and not self._paper:
            return change
        count, spread = len(prior.widths), prior.bound(self._start)[1]
        _, strengths, directions = np.linalg.svd(rows * spread, full_matrices=False)
        held, goal = directions[strengths > 1e-9 * strengths[0]], prior.log(self._start[:count])
        for _ in range(self._steps):
            here = self._start + change
            move, stride = (prior.bound(here)[0] - here) / spread, STRIDE
            if not self._paper:  # the other modes keep the patient's values, and the last step ends at the goal
                move[count:] = -change[count:]
            move -= held.T @ (held @ move)
            if not self._paper:
                stride = min(STRIDE, float(goal - prior.log(here[:count])) / max(float(move @ move), 1e-30))
            if stride * np.abs(move).max() < SETTLED:
                break
            change = change + stride * spread * move
        return change


def edit(
    model: Model, shape: ArrayLike | Mesh, indices: ArrayLike, targets: ArrayLike, *, paper: bool = False
) -> Floats:
    """The (points, dims) shape with its points `indices` moved to `targets`, and the rest following plausibly.

    Points that cannot all be met give the best soft fit and a warning. For many edits of one shape, use `Editor`.

    Example:
        >>> edited = shapemc.edit(model, shape, [120], [shape[120] + (0, 0, 10)])
    """
    result = Editor(model, shape, paper=paper).move(indices, targets)
    if result.note:
        warn(result.note, stacklevel=2)
    return result.points


def _nearest(rows: Floats, gaps: Floats, metric: Floats) -> Floats:
    """The least change c, in units of `metric`, with rows @ c = gaps; failing that, the best within `_FURTHEST`."""
    left, strengths, directions = np.linalg.svd(rows * metric, full_matrices=False)
    slacks = _SLACKS[:, None] * max(strengths[0] ** 2, 1e-100)
    changes = (strengths / (strengths**2 + slacks) * (gaps @ left)) @ directions * metric
    within = lengths(changes) <= _FURTHEST
    return changes[within.argmax() if within.any() else -1]
