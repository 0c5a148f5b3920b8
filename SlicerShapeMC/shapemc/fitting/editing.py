"""Editing by control points, which the rest of a shape follows: near them, or as a whole."""

from dataclasses import dataclass
from warnings import warn

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from shapemc.arrays import Floats, Ints, lengths
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread

# How plausible a shape in correspondence is, point by point, and the way up to a more plausible one.


STRIDE = 0.25  # of the way to the top of the density's lower bound: short, so that the ascent keeps to its own hill
SETTLED = 1e-4  # standard deviations


def located(model: Model, shape: ArrayLike | Mesh) -> tuple[Floats, Affine, Floats]:
    """A shape's (points, dims), the pose that carries the model to it, and its (k,) coefficients."""
    points = np.asarray(shape.points if isinstance(shape, Mesh) else shape, float)
    if points.shape != model.mean.shape or not np.isfinite(points).all():
        raise InputError(
            f"The shape must be {model.mean.shape} finite numbers in the model's order of points, but is an array of "
            f"{points.shape}. Bring it into correspondence with `fit` first."
        )
    # An instance in the model's own frame stays there, although its best pose on the mean is not quite the identity.
    own = Affine.identity(points.shape[1])
    pose = fit_pose(model.mean, points, model.align)
    for _ in range(5):
        pose = fit_pose(model.project(pose.inverse()(points)), points, model.align)
    pose = min(own, pose, key=lambda p: np.sum((p(model.project(p.inverse()(points))) - points) ** 2))
    return points, pose, model.coefficients(pose.inverse()(points))


def implausibility(model: Model, shape: ArrayLike | Mesh, *, residual: bool = True) -> Floats:
    """(points,) how steeply the shape's log-probability changes as each point moves, per mm.

    The shape is in correspondence, in any pose. Without `residual` this is the paper's Eq. 1, which is blind to
    whatever the modes cannot express.

    Example:
        >>> worst = shapemc.implausibility(model, shape).argsort()[-8:]
    """
    points, pose, coefficients = located(model, shape)
    gradient = (model.basis @ (model.prior.gradient(coefficients) / model.deviations)).reshape(points.shape)
    if residual:
        left = pose.inverse()(points) - model.instance(coefficients)
        gradient -= left / max(model.noise, float(np.mean(left**2)), 1e-6 * float(model.variances[-1]))
    return lengths(gradient)


def ascend(model: Model, shape: ArrayLike | Mesh, *, steps: int = 100) -> Floats:
    """(≤ steps + 1, points, dims) the shape's projection, and then each step uphill in probability.

    No data holds the shape back, so the top has forgotten the patient: `correct` is the tool for real cases.

    Example:
        >>> plausible = shapemc.ascend(model, shape)[-1]
    """
    _, pose, coefficients = located(model, shape)
    path = [coefficients]
    for _ in range(steps):
        move = model.prior.bound(path[-1])[0] - path[-1]
        if np.abs(move).max() < SETTLED:
            break
        path.append(path[-1] + STRIDE * move)
    return pose(model.instance(path))


# Editing by control points, which the rest of a shape follows: near them, or as a whole.


_FURTHEST = 60.0  # standard deviations: points that ask for more contradict each other
_MET = 1e-3  # of the shape's radius
_STEP = 0.05  # of the radius: the height of a bump that counts as one standard deviation
_LEAST_REACH = 0.7  # of the radius
_DRAGS = 5.0  # a window of this many times its height has under half the slope that would fold space
_PLAIN = 1.0  # of the mean variance: how much the neighbours just follow the drag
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

    The patient's own detail rides along. Around each control point the shape moves as the model says that it moves
    with that point, fading to nothing at `reach` mm: by default five times the drag, and at least 0.7 radii.

    With an infinite `reach` the whole shape follows by its modes, and climbs until it is as probable as it was. With
    `paper` it does so too, but starts from the nearest in mm rather than in standard deviations, and climbs to the top.

    Example:
        >>> editor = shapemc.Editor(model, shapemc.fit(model, "case.nrrd").detailed)
        >>> index = editor.nearest(clicked)
        >>> editor.move([index], [dragged_to]).points
    """

    def __init__(
        self, model: Model, shape: ArrayLike | Mesh, *, reach: float | None = None, paper: bool = False, steps: int = 60
    ) -> None:
        if reach is not None and (paper or not reach > 0):
            raise InputError(
                "The paper's editing has no reach." if paper else f"The reach must be above 0, not {reach}."
            )
        self.model, self._reach, self._paper, self._steps = model, np.inf if paper else reach, paper, steps
        self.points, self._pose, self._start = located(model, shape)
        self._modes = model.basis.reshape(*model.mean.shape, -1)
        self.radius = float(np.sqrt(self.points.var(axis=0).sum()))

    def nearest(self, position: ArrayLike, points: Floats | None = None) -> int:
        """The number of the point nearest to a position, on the unedited shape or on an edit's `points`."""
        return int(lengths((self.points if points is None else points) - np.asarray(position)).argmin())

    @one_blas_thread()
    def move(self, indices: ArrayLike, targets: ArrayLike) -> Edit:
        """The shape with its points `indices` (n,) at `targets` (n, dims). A pin is a point whose target stays."""
        model, is_whole = self.model, self._reach == np.inf
        if not np.size(indices) and not np.size(targets):
            return Edit(self.points.copy(), self._start.copy(), np.zeros(0), "")
        known, goals = model.checked_points(indices, targets)
        drags = np.linalg.solve(self._pose.matrix, (goals - self.points[known]).T).T  # in the model's frame
        moves = self._whole(known, drags) if is_whole else self._local(known, drags)
        points = self.points + moves @ self._pose.matrix.T
        misses, note = lengths(points[known] - goals), ""
        if misses.max() > _MET * self.radius:
            too_many = is_whole and goals.size > model.rank
            cause = f"are too many for {model.rank} modes" if too_many else "contradict each other"
            note = (
                f"The control points {cause}, so this is the best soft fit. It misses by up to {misses.max():.3g} mm."
            )
        return Edit(points, self._start + model.coefficients(model.mean + moves), misses, note)

    def _local(self, known: Ints, drags: Floats) -> Floats:
        """(points, dims) a sum of bumps: each control point's regression on the others, under a Wendland window."""
        model, scale = self.model, lengths(self._pose.matrix[0])
        spans = cdist(self.points, self.points[known])
        own = np.maximum(_DRAGS * scale * lengths(drags), _LEAST_REACH * self.radius)
        reaches = self._reach or (own - spans[known] / 2).max(axis=1)  # a pin holds as widely as a near drag pulls
        shares = (spans / reaches).clip(0, 1)
        windows = (1 - shares) ** 4 * (1 + 4 * shares)
        # Few cases make a point's covariance flat, and a drag across it would throw its neighbours sideways.
        rows, plain = self._modes[known], _PLAIN * model.variances.sum() / model.mean.size
        covariances = np.tensordot(rows, rows * model.variances, (2, 2)).swapaxes(1, 2) + plain * np.eye(rows.shape[1])
        gains = np.linalg.inv(np.einsum("iiab->iab", covariances)) * _STEP * self.radius / scale
        system = (windows[known, :, None, None] * covariances @ gains).swapaxes(1, 2).reshape(drags.size, -1)
        pulls = np.einsum(
            "iab,ib->ia", gains, _nearest(system, drags.ravel(), np.ones(drags.size)).reshape(drags.shape)
        )
        coefficients = (np.einsum("iak,ia->ki", rows, pulls) * model.variances[:, None]).astype(rows.dtype)
        bumps = (model.basis @ coefficients).reshape(*model.mean.shape, -1) + plain * pulls.T
        return np.einsum("pai,pi->pa", bumps, windows)

    def _whole(self, known: Ints, drags: Floats) -> Floats:
        """(points, dims) the nearest shape that meets the points, and then uphill without letting them go."""
        model = self.model
        rows = (self._modes[known] * model.deviations).reshape(drags.size, -1)
        metric = 1 / model.deviations if self._paper else np.ones(model.rank)
        return model.instance(self._climb(rows, _nearest(rows, drags.ravel(), metric))) - model.mean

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
    model: Model,
    shape: ArrayLike | Mesh,
    indices: ArrayLike,
    targets: ArrayLike,
    *,
    reach: float | None = None,
    paper: bool = False,
) -> Floats:
    """The (points, dims) shape with its points `indices` moved to `targets`, and the rest following plausibly.

    Points that cannot all be met give the best soft fit and a warning. `Editor` explains the keywords,
    and is quicker for many edits of one shape.

    Example:
        >>> edited = shapemc.edit(model, shape, [120], [shape[120] + (0, 0, 10)])
    """
    result = Editor(model, shape, reach=reach, paper=paper).move(indices, targets)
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
