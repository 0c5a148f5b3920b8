"""Editing a shape by control points, and measuring and raising its plausibility under a model.

`implausibility`, `ascend` and editing with an infinite reach follow Lewis, Mostafavi, Sosinsky, Martone and West,
"Shape priors by kernel density modeling of PCA residual structure" (see docs/methods/density.md).
An edit is one of two kinds:

- A *local* edit, the default, adds one smooth displacement around each control point. That displacement is the model's
  regression of all points on the control point, multiplied by a Wendland window that is zero beyond the reach.
- A *global* edit, with an infinite reach, changes the model's coefficients. It takes the smallest change that meets the
  control points, and then raises the probability in the directions that do not move them.

Both kinds add their displacements to the given shape, so the detail that the model cannot express is kept.
Lengths in *radii* are multiples of the root mean square distance of the shape's points from their centroid.
Constants with no other stated origin were set by trial during development.
"""

from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple
from warnings import warn

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from shapemc.arrays import TINY, Floats, Ints, dot_products, lengths
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread

POSE_ITERATIONS = 5  # alternations between projecting a shape on the model and fitting its pose

# Ascent on the probability. Each step goes this fraction of the way to the maximum of the density's lower bound.
# Short steps keep the ascent near the closest local maximum.
ASCENT_STEP = 0.25
ASCENT_TOLERANCE = 1e-4  # standard deviations; the ascent ends when no coefficient would change by more
MIN_RESIDUAL_VARIANCE = 1e-6  # relative to the variance of the last mode; prevents a division by zero

# Local edits.
REACH_PER_DRAG = 5.0  # a window this many times as wide as the drag has under half the slope that would fold space
MIN_REACH = 0.7  # radii
UNIT_DRAG = 0.05  # radii; a local displacement of this height counts as one standard deviation
ISOTROPIC_VARIANCE = 1.0  # relative to the model's mean variance; how strongly neighbours simply follow the drag

# Control points that contradict each other.
MAX_CHANGE = 60.0  # standard deviations; control points that need a larger change are met only approximately
DAMPINGS = np.geomspace(1e-14, 1e4, 145)  # are tried in turn, relative to the largest squared singular value
MIN_SQUARED_SINGULAR_VALUE = 1e-100  # prevents a division by zero if no mode moves the control points
RANK_TOLERANCE = 1e-9  # constraints with a smaller relative singular value repeat the others
TARGET_TOLERANCE = 1e-3  # radii; a control point this close to its target has met it

# An edit has left the model if it does one of these three things.
MAX_POINT_DISTANCE = 4.0  # standard deviations from the mean; a 3D Gaussian has 99.9% of its mass within this distance
MIN_DISTANCE_GAIN = 1.0  # standard deviations; a point that was unusual before the edit must have moved this far out
MAX_VOLUME_CHANGE = 0.25  # of the volume before the edit
MAX_FOLDED_SHARE = 0.005  # of the area
POINT_VARIANCE_FLOOR = 0.25  # relative to the model's mean variance; with few cases, some directions have none


def implausibility(model: Model | str | PathLike[str], shape: ArrayLike | Mesh, *, residual: bool = True) -> Floats:
    """Return for each point of a shape how steeply the shape's log-probability changes when that point moves.

    Args:
        model: a shape model, its file, or the folder of its build.
        shape: (points, dims) in mm, or a `Mesh`, with the model's points in their order. It may have any pose.
        residual: whether to include the part of the shape that the modes cannot express. Without it the result is
            Eq. 1 of Lewis et al., which misses most of the error of a single displaced point.

    Returns:
        (points,) the length of the gradient, in 1/mm. The highest values mark the least plausible points.

    Example:
        >>> shape = shapemc.load("out").instance([1.0])
        >>> shape[40] += 15
        >>> int(shapemc.implausibility("out", shape).argmax())
        40
    """
    model = _as_model(model)
    points, pose, coefficients = _locate(model, shape)
    gradient = (model.basis @ (model.prior.gradient(coefficients) / model.deviations)).reshape(points.shape)
    if residual:
        residuals = pose.inverse()(points) - model.instance(coefficients)
        min_variance = MIN_RESIDUAL_VARIANCE * float(model.variances[-1])
        gradient -= residuals / max(model.noise, float(np.mean(residuals**2)), min_variance)
    return lengths(gradient)


def ascend(model: Model | str | PathLike[str], shape: ArrayLike | Mesh, *, steps: int = 100) -> Floats:
    """Project a shape on the model, and then move it step by step to the nearest maximum of the probability.

    Nothing holds the result near the given shape, so it loses the patient's features. Use `correct` for real cases.

    Args:
        model: a shape model, its file, or the folder of its build.
        shape: (points, dims) in mm, or a `Mesh`, with the model's points in their order. It may have any pose.
        steps: the largest number of steps.

    Returns:
        (at most steps + 1, points, dims) the projection and the shape after each step, in the pose of the given shape.

    Example:
        >>> unusual = shapemc.load("out").instance([4.0, -3.0])
        >>> plausible = shapemc.ascend("out", unusual)[-1]
    """
    model = _as_model(model)
    _, pose, coefficients = _locate(model, shape)
    path = [coefficients]
    for _ in range(steps):
        maximum, _ = model.prior.gaussian_lower_bound(path[-1])
        direction = maximum - path[-1]
        if np.abs(direction).max() < ASCENT_TOLERANCE:
            break
        path.append(path[-1] + ASCENT_STEP * direction)
    return pose(model.instance(path))


def edit(
    model: Model | str | PathLike[str],
    shape: ArrayLike | Mesh,
    indices: ArrayLike,
    targets: ArrayLike,
    *,
    reach: float | None = None,
    paper: bool = False,
) -> Floats:
    """Move some points of a shape to their targets, and let the other points follow plausibly.

    If the targets cannot all be met, the result is the best compromise and a warning is issued. So is one if the
    edited shape is far from what the model has learned.
    For many edits of the same shape, `Editor` is faster.

    Args:
        model: a shape model, its file, or the folder of its build.
        shape: (points, dims) in mm, or a `Mesh`, with the model's points in their order. It may have any pose.
        indices: (n,) the numbers of the control points.
        targets: (n, dims) where they go, in mm.
        reach: the distance in mm at which a move has faded out. See `Editor`.
        paper: whether to edit exactly as Lewis et al. do. See `Editor`.

    Returns:
        (points, dims) the edited shape.

    Example:
        >>> shape = shapemc.load("out").mean
        >>> edited = shapemc.edit("out", shape, [120], [shape[120] + (0, 0, 10)])
        >>> np.allclose(edited[120] - shape[120], (0, 0, 10), atol=1e-3)
        True
    """
    result = Editor(model, shape, reach=reach, paper=paper).move(indices, targets)
    if result.note:
        warn(result.note, stacklevel=2)
    return result.points


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """The result of `Editor.move`.

    Attributes:
        points: (points, dims) the edited shape in mm, in the frame of the shape that was given.
        coefficients: (k,) its coefficients in standard deviations.
        misses: (n,) the distance in mm from each control point to its target.
        note: sentences for the user if a control point missed its target, or if the edit left the model.
            Otherwise it is empty.
    """

    points: Floats
    coefficients: Floats
    misses: Floats
    note: str

    def __repr__(self) -> str:
        return f"Edit({len(self.misses)} control points, missed by up to {self.misses.max(initial=0):.2f} mm)"


class Editor:
    """A shape that is prepared for interactive editing. Every call of `move` starts again from that shape.

    Around each control point, the shape moves as the training cases move with that point.

    Args:
        model: a shape model, its file, or the folder of its build.
        shape: (points, dims) in mm, or a `Mesh`, with the model's points in their order. It may have any pose.
        reach: the distance in mm at which a move has faded out. The default is five times the length of the move, and
            at least 0.7 times the shape's radius. With `np.inf` the whole shape follows by the model's modes, and is
            then made as probable again as it was before.
        paper: whether to edit exactly as Lewis et al. do. The whole shape follows, the change is minimized in mm
            instead of in standard deviations, and the probability is then raised to its maximum.
        steps: the largest number of steps by which the probability is raised.

    Attributes:
        model: the shape model.
        points: (points, dims) the shape before any edit.
        radius: the root mean square distance of those points from their centroid, in mm.

    Example:
        >>> editor = shapemc.Editor("out", shapemc.fit("out", "lungs.seg.nrrd").detailed)
        >>> apex = editor.nearest((0, 0, 1000))
        >>> editor.move([apex], [editor.points[apex] + (0, 0, 10)])
        Edit(1 control points, missed by up to 0.00 mm)
    """

    def __init__(
        self,
        model: Model | str | PathLike[str],
        shape: ArrayLike | Mesh,
        *,
        reach: float | None = None,
        paper: bool = False,
        steps: int = 60,
    ) -> None:
        if reach is not None and paper:
            raise InputError("The paper's editing has no reach. Give `reach` or `paper`, but not both.")
        if reach is not None and not reach > 0:
            raise InputError(f"The reach must be above 0, not {reach}.")
        self.model = _as_model(model)
        self.points, self._pose, self._coefficients = _locate(self.model, shape)
        self.radius = float(np.sqrt(self.points.var(axis=0).sum()))
        self._reach = np.inf if paper else reach
        self._paper = paper
        self._max_steps = steps
        self._modes_by_point = self.model.basis.reshape(*self.model.mean.shape, -1)
        faces = self.model.domain.faces
        self._mesh = Mesh(self.points, faces) if faces is not None and self.points.shape[1] == 3 else None

    def __repr__(self) -> str:
        reach = "automatic reach" if self._reach is None else f"reach {self._reach:g} mm"
        return f"Editor({len(self.points)} points, {reach})"

    def nearest(self, position: ArrayLike, points: Floats | None = None) -> int:
        """Return the number of the point nearest to a position, on the unedited shape or among an edit's `points`."""
        if points is None:
            points = self.points
        return int(lengths(points - np.asarray(position)).argmin())

    @one_blas_thread()
    def move(self, indices: ArrayLike, targets: ArrayLike) -> Edit:
        """Return the shape with its points `indices` (n,) moved to the (n, dims) `targets` in mm.

        To hold a point in place, give its present position as its target.
        """
        model = self.model
        if not np.size(indices) and not np.size(targets):
            return Edit(self.points.copy(), self._coefficients.copy(), misses=np.zeros(0), note="")
        control_points, target_points = model.checked_points(indices, targets)

        # The drags and the displacements are in the model's frame.
        drags = np.linalg.solve(self._pose.matrix, (target_points - self.points[control_points]).T).T
        is_global = self._reach == np.inf
        if is_global:
            displacements = self._global_displacements(control_points, drags)
        else:
            displacements = self._local_displacements(control_points, drags)
        points = self.points + displacements @ self._pose.matrix.T
        coefficients = self._coefficients + model.coefficients(model.mean + displacements)

        misses = lengths(points[control_points] - target_points)
        note = ""
        if misses.max() > TARGET_TOLERANCE * self.radius:
            are_too_many = is_global and target_points.size > model.rank
            cause = f"are too many for {model.rank} modes" if are_too_many else "contradict each other"
            note = (
                f"The control points {cause}, so this is the best soft fit. It misses by up to {misses.max():.3g} mm."
            )
        cause = self._why_implausible(points, control_points)
        if cause:
            note = f"{note} The edit leaves the model: {cause}. Check that no control point is misplaced.".strip()
        return Edit(points, coefficients, misses, note)

    def _why_implausible(self, points: Floats, control_points: Ints) -> str:
        """Return why the edited (points, dims) are far from what the model has learned, or "" if they are not."""
        distances = self._distances_from_mean(points, control_points)
        gains = distances - self._distances_from_mean(self.points, control_points)
        distances[gains < MIN_DISTANCE_GAIN] = 0
        causes = []
        if distances.max() > MAX_POINT_DISTANCE:
            causes.append(
                f"control point {distances.argmax() + 1} is {distances.max():.1f} standard deviations "
                "from where the training cases have it"
            )
        if self._mesh is not None:
            edited = self._mesh.with_points(points)
            if self._mesh.is_closed and abs(edited.volume / self._mesh.volume - 1) > MAX_VOLUME_CHANGE:
                causes.append(f"the volume changes by {edited.volume / self._mesh.volume - 1:+.0%}")
            if _folded_share(self._mesh, edited) > MAX_FOLDED_SHARE:
                causes.append("the surface folds over")
        return ", and ".join(causes)

    def _distances_from_mean(self, points: Floats, indices: Ints) -> Floats:
        """Return the (n,) Mahalanobis distances of some points of a shape from their mean, each taken alone."""
        model = self.model
        modes = self._modes_by_point[indices]
        floor = model.noise + POINT_VARIANCE_FLOOR * model.variances.sum() / model.mean.size
        covariances = (modes * model.variances) @ modes.swapaxes(1, 2) + floor * np.eye(points.shape[1])
        offsets = self._pose.inverse()(points[indices]) - model.mean[indices]
        return np.sqrt(dot_products(offsets, np.linalg.solve(covariances, offsets[..., None])[..., 0]))

    def _local_displacements(self, control_points: Ints, drags: Floats) -> Floats:
        """Return the (points, dims) displacements of a local edit that moves n control points by their (n, dims) drags.

        Control point i displaces point p by window(p, i) · covariance(p, i) @ weights(i). The weights of all control
        points are solved for together, so that each reaches its target in spite of its neighbours.
        """
        model = self.model
        dims = drags.shape[1]
        pose_scale = lengths(self._pose.matrix[0])
        windows = self._windows(control_points, pose_scale * lengths(drags))

        # With few training cases, a point's covariance is nearly singular. A drag in a direction of low variance would
        # then move its neighbours far sideways. An isotropic covariance between all points prevents that.
        isotropic = ISOTROPIC_VARIANCE * model.variances.sum() / model.mean.size
        modes = self._modes_by_point[control_points]  # (n, dims, k)
        covariances = np.tensordot(modes, modes * model.variances, (2, 2)).swapaxes(1, 2)  # (n, n, dims, dims)
        covariances = covariances + isotropic * np.eye(dims)

        # The unknown of each control point is the displacement that it causes at itself, in multiples of `UNIT_DRAG`.
        own_covariances = np.einsum("iiab->iab", covariances)
        unknowns_to_weights = np.linalg.inv(own_covariances) * UNIT_DRAG * self.radius / pose_scale
        blocks = windows[control_points, :, None, None] * covariances @ unknowns_to_weights
        system = blocks.swapaxes(1, 2).reshape(drags.size, -1)
        unknowns = _minimum_norm_solution(system, drags.ravel(), np.ones(drags.size)).reshape(drags.shape)
        weights = np.einsum("iab,ib->ia", unknowns_to_weights, unknowns)

        # The covariance of all points is too large to form, so it is applied through the modes.
        amplitudes = (np.einsum("iak,ia->ki", modes, weights) * model.variances[:, None]).astype(modes.dtype)
        unwindowed = (model.basis @ amplitudes).reshape(*model.mean.shape, -1) + isotropic * weights.T
        return np.einsum("pai,pi->pa", unwindowed, windows)

    def _windows(self, control_points: Ints, drag_lengths: Floats) -> Floats:
        """Return the (points, n) Wendland windows, which fall from 1 at each control point to 0 at its reach."""
        distances = cdist(self.points, self.points[control_points])
        reaches: Floats | float
        if self._reach is None:
            own_reaches = np.maximum(REACH_PER_DRAG * drag_lengths, MIN_REACH * self.radius)
            # A point that is held in place next to a long drag needs nearly the reach of that drag to counteract it.
            reaches = (own_reaches - distances[control_points] / 2).max(axis=1)
        else:
            reaches = self._reach
        relative_distances = (distances / reaches).clip(0, 1)
        return (1 - relative_distances) ** 4 * (1 + 4 * relative_distances)

    def _global_displacements(self, control_points: Ints, drags: Floats) -> Floats:
        """Return the (points, dims) displacements of a global edit that moves n control points by their drags."""
        model = self.model
        constraints = (self._modes_by_point[control_points] * model.deviations).reshape(drags.size, -1)
        scales = 1 / model.deviations if self._paper else np.ones(model.rank)
        change = _minimum_norm_solution(constraints, drags.ravel(), scales)
        # Under a Gaussian prior, the smallest change in standard deviations is already the most probable change.
        if model.density is not None or self._paper:
            change = self._ascend_in_null_space(constraints, change)
        return model.instance(change) - model.mean

    def _ascend_in_null_space(self, constraints: Floats, change: Floats) -> Floats:
        """Return the (k,) change of the coefficients after an ascent that keeps `constraints @ change` constant."""
        prior = self.model.prior
        density_modes = len(prior.widths)
        original_log_probability = prior.log(self._coefficients[:density_modes])

        # The ascent works in coordinates that are divided by the widths of the density's kernels.
        _, widths = prior.gaussian_lower_bound(self._coefficients)
        _, singular_values, directions = np.linalg.svd(constraints * widths, full_matrices=False)
        constrained = directions[singular_values > RANK_TOLERANCE * singular_values[0]]

        for _ in range(self._max_steps):
            coefficients = self._coefficients + change
            maximum, _ = prior.gaussian_lower_bound(coefficients)
            direction = (maximum - coefficients) / widths
            if not self._paper:
                # The modes outside the density return to the patient's own values, and not to the mean.
                direction[density_modes:] = -change[density_modes:]
            direction -= constrained.T @ (constrained @ direction)

            step = ASCENT_STEP
            if not self._paper:
                # The last step is shortened, so that the shape ends as probable as it was before the edit.
                deficit = float(original_log_probability - prior.log(coefficients[:density_modes]))
                step = min(ASCENT_STEP, deficit / max(float(direction @ direction), TINY))
            if step * np.abs(direction).max() < ASCENT_TOLERANCE:
                break
            change = change + step * widths * direction
        return change


def _folded_share(before: Mesh, after: Mesh) -> float:
    """Return the share of a mesh's area whose faces a deformation has turned by more than a right angle."""
    is_turned = dot_products(before.face_vectors, after.face_vectors) < 0
    return float(before.face_areas[is_turned].sum() / before.area)


def _as_model(model: Model | str | PathLike[str]) -> Model:
    if isinstance(model, Model):
        return model
    from shapemc.io.models import load_shape_model

    return load_shape_model(model)


class _LocatedShape(NamedTuple):
    """A shape's (points, dims), the pose from the model's frame to the shape, and its (k,) coefficients."""

    points: Floats
    pose: Affine
    coefficients: Floats


def _locate(model: Model, shape: ArrayLike | Mesh) -> _LocatedShape:
    """Check that a shape has the model's points, and find its pose and its coefficients."""
    points = np.asarray(shape.points if isinstance(shape, Mesh) else shape, float)
    if points.shape != model.mean.shape or not np.isfinite(points).all():
        raise InputError(
            f"The shape must be {model.mean.shape} finite numbers in the model's order of points, but is an array of "
            f"{points.shape}. Bring it into correspondence with `fit` first."
        )

    def projection(pose: Affine) -> Floats:
        return model.project(pose.inverse()(points))

    def squared_error(pose: Affine) -> float:
        return float(np.sum((pose(projection(pose)) - points) ** 2))

    fitted_pose = fit_pose(model.mean, points, model.align)
    for _ in range(POSE_ITERATIONS):
        fitted_pose = fit_pose(projection(fitted_pose), points, model.align)
    # For an instance in the model's own frame, the identity is exact, whereas the iteration only approaches it.
    pose = min(Affine.identity(points.shape[1]), fitted_pose, key=squared_error)
    return _LocatedShape(points, pose, model.coefficients(pose.inverse()(points)))


def _minimum_norm_solution(system: Floats, values: Floats, scales: Floats) -> Floats:
    """Return the x with `system @ x = values` for which |x / scales| is smallest.

    If |x| would exceed `MAX_CHANGE`, return the damped least-squares solution with the least damping that stays below.
    """
    left_vectors, singular_values, right_vectors = np.linalg.svd(system * scales, full_matrices=False)
    dampings = DAMPINGS[:, None] * max(singular_values[0] ** 2, MIN_SQUARED_SINGULAR_VALUE)
    components = singular_values / (singular_values**2 + dampings) * (values @ left_vectors)
    solutions = components @ right_vectors * scales
    acceptable = np.flatnonzero(lengths(solutions) <= MAX_CHANGE)
    return solutions[acceptable[0]] if len(acceptable) else solutions[-1]
