"""Fitting a model to points without a surface, and correcting such points, in 2D or 3D.

- If it is known which of the model's points they are, Gauss-Newton steps fit the pose and the coefficients directly.
- Otherwise, a model with a surface is fitted through them as through any drawing (see `drawing_fit`).
- For a model without a surface, iterative closest point (ICP) fits are run from several starting poses, and the most
  probable one is kept.
- To correct a shape that has all the model's points, the outliers of a robust fit are found. They are replaced by the
  points of a fit to the others, bent with a thin plate to join their neighbours.

The noise of the points is estimated from the residuals at each step. Lengths are in *radii*: multiples of the root mean
square distance of the shape's points from their centroid. The constants were set by trial during development.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Bools, Floats, Ints, lengths
from shapemc.errors import InputError
from shapemc.fitting.fault_detection import FAULT_SCORE, detect_faults, suspicion_on_meshes
from shapemc.fitting.solver import FitState, FittedShape, point_uncertainty, volume_interval
from shapemc.fitting.thin_plate import solve_thin_plate
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh, neighbour_graph
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.model import Model
from shapemc.progress import Progress
from shapemc.registration.matching import geman_mcclure_weights
from shapemc.registration.surface_samples import rms_radius

# The noise of the points.
MIN_NOISE = 0.01  # radii; no point is placed more accurately
MAX_INDEPENDENT_POINTS = 150  # with more points, neighbours share their errors, so the total weight stops growing

# Points in correspondence.
CORRESPONDING_ITERATIONS = 12
MAX_CORRESPONDING_POINTS = 2000  # more are thinned out
ROBUST_OUTLIER_DISTANCE = 3  # in median residuals

# Points without correspondence. A short, strongly regularized ICP tries every start, and a long one finishes the best.
START_ANGLES = 16  # the number of starting rotations in 2D
START_SHIFT = 0.4  # radii; in 3D the mean is also tried shifted along each axis, as the points may cover only one side
SHORT_ICP_POINTS = 100
SHORT_ICP_ITERATIONS = 8
SHORTLIST_LENGTH = 4
LONG_ICP_POINTS = 1000
LONG_ICP_ITERATIONS = 24
INITIAL_MATCHING_NOISE = 0.1  # radii; is added to the noise, because the first matches are mostly wrong
MATCHING_NOISE_DECAY = 0.7  # its factor for each iteration of the long ICP

# A fit beyond these limits is refused.
MAX_MEDIAN_RESIDUAL = 0.15  # radii
MAX_COEFFICIENT = 10  # standard deviations

# Correction.
OUTLIER_RESIDUAL = 5.0  # in median residuals; this residual has the score 1
NEIGHBOUR_SCORE = 0.5  # the neighbours of an outlier are replaced with it if they have at least this score
NEIGHBOUR_RINGS = 3  # how many edges away from an outlier those neighbours may be
TRUSTED_POINT_WEIGHT = 10.0  # in the thin plate, against its bending
MAX_REPLACED_FRACTION = 0.4  # of the points; a shape that needs more is refused
MAX_MEDIAN_COORDINATE_ERROR = 0.1  # radii; a shape that the robust fit misses by more is refused


def fit_points(model: Model, points: Floats, indices: ArrayLike | None = None) -> FittedShape | None:
    """Fit the model to (n, dims) points in mm. Points that are NaN were not placed, and are ignored.

    `indices` (n,) says which of the model's points they are. Without it, they are taken to be in the model's order if
    they are as many as the model's and fit well in that order. If they are not, and the model has a surface in 3D,
    the result is None: the points are a drawing.
    """
    is_placed = np.asarray(~np.isnan(points).any(axis=1))
    placed = points[is_placed]
    state = _fit_if_corresponding(model, points, is_placed, indices)
    if state is None:
        if model.domain.faces is not None and points.shape[1] == 3:
            return None
        state = fit_unordered_points(model, placed)

    distances, nearest = kd_tree(state.points).query(placed)
    if np.median(distances) > MAX_MEDIAN_RESIDUAL * state.radius or np.abs(state.coefficients).max() > MAX_COEFFICIENT:
        raise InputError("These points lie far outside the model. Check the organ, the side, the space and the units.")
    observed = np.zeros(len(model.mean), bool)
    observed[nearest] = True
    litres = model.domain.litres(state.points)
    return FittedShape(
        state=state,
        detailed=state.mesh,
        observed=observed,
        uncertainty=point_uncertainty(state),
        volume=litres,
        volume_interval=volume_interval(state, litres, unobserved_litres=0.0),
    )


def _fit_if_corresponding(model: Model, points: Floats, is_placed: Bools, indices: ArrayLike | None) -> FitState | None:
    """Return the fit to points in correspondence, or None if it is not known which points they are."""
    placed = points[is_placed]
    if indices is not None:
        if np.size(indices) != len(points):
            raise InputError(
                f"There are {len(points)} landmarks, but {np.size(indices)} numbers in `indices`. Give one each."
            )
        checked_indices, _ = model.checked_points(indices, np.nan_to_num(points))
        return fit_corresponding_points(model, checked_indices[is_placed], placed)
    if len(points) != len(model.mean):
        return None
    state = fit_corresponding_points(model, np.flatnonzero(is_placed), placed)
    median_residual = np.median(lengths(state.points[is_placed] - placed))
    radius = rms_radius(placed)
    is_in_another_order = radius > 0 and median_residual > MAX_MEDIAN_RESIDUAL * radius
    return None if is_in_another_order else state


def fit_corresponding_points(model: Model, indices: Ints, targets: Floats, *, robust: bool = False) -> FitState:
    """Return the fit in which the model's points `indices` lie at the (n, dims) targets, in any pose.

    If `robust` is set, targets with large residuals are treated as outliers.
    """
    mean_points = model.mean[indices]
    dims = mean_points.shape[1]
    if len(indices) > dims:
        state = FitState.from_mean(model, mean_points, targets)
    else:
        # So few points do not determine a rotation.
        shift = Affine(np.eye(dims), (targets - mean_points).mean(axis=0))
        state = FitState(model, shift, np.zeros(model.rank))

    stride = len(indices) // MAX_CORRESPONDING_POINTS + 1
    indices = indices[::stride]
    targets = targets[::stride]
    for _ in range(CORRESPONDING_ITERATIONS):
        residuals = lengths(targets - state.points[indices])
        weights: Floats = np.ones(len(residuals))
        if robust:
            weights = geman_mcclure_weights(residuals, ROBUST_OUTLIER_DISTANCE * _noise(state, residuals))
        state = state.step_towards(indices, targets, weights * _precision(state, residuals))
    return state


def _noise(state: FitState, residuals: Floats) -> float:
    """Return a robust estimate in mm of the error of a point, from the (n,) residuals."""
    return max(float(np.median(residuals)), MIN_NOISE * state.radius)


def _precision(state: FitState, residuals: Floats) -> float:
    """Return the precision in 1/mm² to give each of the points that have these (n,) residuals."""
    return min(1, MAX_INDEPENDENT_POINTS / len(residuals)) / _noise(state, residuals) ** 2


class _IcpResult(NamedTuple):
    """A fit, and −2 times its log-probability up to a constant."""

    state: FitState
    cost: float


def fit_unordered_points(model: Model, points: Floats) -> FitState:
    """Return the fit whose outline passes through the (n, dims) points. In 3D they need the model's orientation."""
    points = points[:: len(points) // LONG_ICP_POINTS + 1]
    subset = points[:: len(points) // SHORT_ICP_POINTS + 1]
    trials = [
        _icp(start, subset, SHORT_ICP_ITERATIONS, min_matching_noise=INITIAL_MATCHING_NOISE)
        for start in _starting_states(model, points)
    ]
    shortlist = sorted(trials, key=lambda trial: trial.cost)[:SHORTLIST_LENGTH]
    results = [_icp(trial.state, points, LONG_ICP_ITERATIONS, min_matching_noise=0.0) for trial in shortlist]
    return min(results, key=lambda result: result.cost).state


def _starting_states(model: Model, points: Floats) -> list[FitState]:
    """Return the mean shape centred on the points: at several angles in 2D, and with several shifts in 3D."""
    dims = points.shape[1]
    model_radius = rms_radius(model.mean)
    scale = 1.0
    if model.align == "similarity" and rms_radius(points) > 0:
        scale = rms_radius(points) / model_radius

    def start(rotation: Floats, shift: Floats) -> FitState:
        matrix = scale * rotation
        pose = Affine(matrix, points.mean(axis=0) + shift - matrix @ model.mean.mean(axis=0))
        return FitState(model, pose, np.zeros(model.rank), keeps_orientation=dims == 3)

    if dims == 2:
        angles = np.linspace(0, 2 * np.pi, START_ANGLES, endpoint=False)
        return [start(_rotation_2d(angle), np.zeros(2)) for angle in angles]
    directions = np.concatenate([np.zeros((1, dims)), np.eye(dims), -np.eye(dims)])
    return [start(np.eye(dims), direction * START_SHIFT * model_radius * scale) for direction in directions]


def _rotation_2d(angle: float) -> Floats:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _icp(state: FitState, points: Floats, iterations: int, min_matching_noise: float) -> _IcpResult:
    """Improve the fit by matching each of the (n, dims) points with the nearest point of the instance.

    The points have no normals, so this search cannot use the features of `registration.matching`.
    """
    for iteration in range(iterations):
        residuals, nearest = kd_tree(state.points).query(points)
        decayed_noise = INITIAL_MATCHING_NOISE * MATCHING_NOISE_DECAY**iteration
        matching_noise = max(min_matching_noise, decayed_noise) * state.radius
        precisions = np.full(len(points), _precision(state, np.hypot(residuals, matching_noise)))
        state = state.step_towards(nearest, points, precisions)

    # For Gaussian noise of unknown variance, −2 log-likelihood is the number of points times the log of that variance.
    variance = np.mean(residuals**2) + (MIN_NOISE * state.radius) ** 2
    data_cost = min(len(points), MAX_INDEPENDENT_POINTS) * np.log(variance)
    return _IcpResult(state, float(data_cost + state.prior_cost))


class CorrectedPoints(NamedTuple):
    """A shape in correspondence after its correction.

    Attributes:
        mesh: the corrected points, with the model's faces if it has any.
        replaced: (points,) true for the points that were moved.
        suspicion: (points,) a score from 0, which is at least 1 for the replaced points.
        uncertainty: (points,) the standard deviation in mm of the replaced points, and 0 for the others.
        coefficients: (k,) of the fit to the points that were not replaced.
    """

    mesh: Mesh
    replaced: Bools
    suspicion: Floats
    uncertainty: Floats
    coefficients: Floats


def correct_points(model: Model, shape: Floats, progress: Progress) -> CorrectedPoints:
    """Replace the faulty points of a (points, dims) shape in the model's order, and keep the others exactly."""
    if shape.shape != model.mean.shape or np.isnan(shape).any():
        raise InputError(
            f"Correcting points needs all {len(model.mean)}, in the model's order. With fewer, fit the model."
        )
    robust_state = fit_corresponding_points(model, np.arange(len(shape)), shape, robust=True)
    if robust_state.mesh.is_closed:
        # Points that slide along a surface do no harm, so the surface is judged instead of the single points.
        suspicion = _surface_suspicion(model, shape, progress)
        is_faulty = suspicion >= FAULT_SCORE
    else:
        suspicion, is_faulty = _find_outliers(robust_state, shape)

    median_error = np.median(np.abs(shape - robust_state.points))
    if is_faulty.mean() > MAX_REPLACED_FRACTION or median_error > MAX_MEDIAN_COORDINATE_ERROR * robust_state.radius:
        raise InputError("This shape is far outside the model. Check the organ, the side and the points' order.")

    state = fit_corresponding_points(model, np.flatnonzero(~is_faulty), shape[~is_faulty])
    return CorrectedPoints(
        mesh=state.mesh.with_points(_replace_points(state, shape, is_faulty)),
        replaced=is_faulty,
        suspicion=np.where(is_faulty, np.maximum(suspicion, FAULT_SCORE), suspicion),
        uncertainty=np.where(is_faulty, point_uncertainty(state), 0.0),
        coefficients=state.coefficients,
    )


def _surface_suspicion(model: Model, shape: Floats, progress: Progress) -> Floats:
    """Return the (points,) suspicion that fault detection gives to the closed surfaces of the shape."""
    meshes = model.domain.meshes(shape)
    detections, _ = detect_faults(model, [StructureSurface.from_mesh(mesh) for mesh in meshes], progress)
    return suspicion_on_meshes(detections, meshes)


def _find_outliers(state: FitState, shape: Floats) -> tuple[Floats, Bools]:
    """Return the (points,) scores of the shape's residuals from a robust fit, and which points are to be replaced."""
    residuals = lengths(shape - state.points)
    scores = residuals / (OUTLIER_RESIDUAL * _noise(state, residuals))
    adjacency = neighbour_graph(state.model.mean, state.model.domain.faces)
    is_outlier = scores >= FAULT_SCORE
    for _ in range(NEIGHBOUR_RINGS):
        next_to_outlier = adjacency @ is_outlier > 0
        is_outlier |= next_to_outlier & (scores >= NEIGHBOUR_SCORE)
    return scores, is_outlier


def _replace_points(state: FitState, shape: Floats, is_faulty: Bools) -> Floats:
    """Return the shape with its faulty points taken from the fit, plus the other points' interpolated residuals."""
    adjacency = (neighbour_graph(state.model.mean, state.model.domain.faces) > 0).astype(float)
    trusted_residuals = np.where(is_faulty[:, None], 0.0, shape - state.points)
    weights = np.where(is_faulty, 0.0, TRUSTED_POINT_WEIGHT)
    detail = solve_thin_plate(adjacency, weights, weights[:, None] * trusted_residuals, start=trusted_residuals)
    return np.where(is_faulty[:, None], state.points + detail, shape)
