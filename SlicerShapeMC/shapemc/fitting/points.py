"""Fitting a model to bare points, in 2D or 3D: landmarks, contours, and shapes in correspondence."""

from itertools import product

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.fitting.solver import FitState
from shapemc.fitting.thin_plate import plate
from shapemc.geometry.affine import Affine, fit_pose
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import neighbour_graph
from shapemc.models.model import Model

_ACCURACY = 0.01  # of the shape's radius: no point is placed better
_INDEPENDENT = 150  # points; the errors of more are shared between neighbours
_ROUNDS = 12
_SLIDE = 0.1  # radii
_OUTLYING = 5.0  # median misses
_FRINGE = 0.5  # of that: the neighbours of an outlier go with it


def fit_known(model: Model, indices: Ints, targets: Floats, *, robust: bool = False) -> FitState:
    """The estimate given that the points `indices` lie at (n, dims) targets. If `robust`, some of them may be wrong."""
    source = model.mean[indices]
    pose = Affine(np.eye(source.shape[1]), (targets - source).mean(axis=0))
    if len(indices) > source.shape[1]:
        pose = fit_pose(source, targets, "similarity" if model.align == "similarity" else "rigid")
    estimate = FitState(model, pose, np.zeros(model.rank))
    few = slice(None, None, len(indices) // 2000 + 1)
    indices, targets = indices[few], targets[few]
    for _ in range(_ROUNDS):
        misses = lengths(targets - estimate.points[indices])
        weights = (1 + (misses / (3 * _usual(estimate, misses))) ** 2) ** -2 if robust else np.ones(len(misses))
        estimate = estimate.drawn_to(indices, targets, weights * _precision(estimate, misses))
    return estimate


def fit_unknown(model: Model, points: Floats) -> FitState:
    """The estimate whose outline passes through (n, dims) points. In 3D they must lie the same way up as the model."""
    points = points[:: len(points) // 1000 + 1]
    tried = [_settled(start, points[:: len(points) // 100 + 1], 8, 0.1) for start in _starts(model, points)]
    best = sorted(tried, key=lambda result: result[0])[:4]
    return min((_settled(start, points, 2 * _ROUNDS, 0.0) for _, start in best), key=lambda result: result[0])[1]


def outlying(estimate: FitState, shape: Floats) -> tuple[Floats, Bools]:
    """For a shape in correspondence, each point's miss over the limit, and the points to replace."""
    misses = lengths(shape - estimate.points)
    scores = misses / (_OUTLYING * _usual(estimate, misses))
    links, wrong = neighbour_graph(estimate.model.mean, estimate.model.domain.faces), scores >= 1
    for _ in range(3):
        wrong = (wrong | (links @ wrong > 0)) & (scores >= _FRINGE)
    return scores, wrong


def mended(estimate: FitState, shape: Floats, wrong: Bools) -> Floats:
    """The shape with its `wrong` points taken from the estimate, and bent to meet the others."""
    links = (neighbour_graph(estimate.model.mean, estimate.model.domain.faces) > 0).astype(float)
    weights = 10.0 * ~wrong
    detail = plate(links, weights, weights[:, None] * (offsets := shape - estimate.points), offsets * ~wrong[:, None])
    return np.where(wrong[:, None], estimate.points + detail, shape)


def _usual(estimate: FitState, misses: Floats) -> float:
    return max(float(np.median(misses)), _ACCURACY * estimate.radius)


def _precision(estimate: FitState, misses: Floats) -> float:
    return min(1, _INDEPENDENT / len(misses)) / _usual(estimate, misses) ** 2


def _starts(model: Model, points: Floats) -> list[FitState]:
    """The mean around the points: in the plane at every angle, in space shifted each way, as they may be one-sided."""
    centre, radius = model.mean.mean(axis=0), np.sqrt(model.mean.var(axis=0).sum())
    dims, spread = points.shape[1], np.sqrt(points.var(axis=0).sum())
    scale = spread / radius if model.align == "similarity" and spread > 0 else 1.0
    turns, shifts = [np.eye(dims)], np.r_[np.zeros((1, dims)), np.eye(dims), -np.eye(dims)] * 0.4 * radius * scale
    if dims == 2:
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        turns, shifts = [np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in angles], shifts[:1]
    poses = (Affine(scale * t, points.mean(axis=0) + s - scale * t @ centre) for t, s in product(turns, shifts))
    return [FitState(model, pose, np.zeros(model.rank), upright=dims == 3) for pose in poses]


def _settled(estimate: FitState, points: Floats, rounds: int, stiffness: float) -> tuple[float, FitState]:
    """Iterated closest points, and twice the negative log-probability that they reach."""
    is_surface = estimate.model.domain.faces is not None and points.shape[1] == 3
    for done in range(rounds):
        misses, nearest = kd_tree(estimate.points).query(points)
        if is_surface:
            normals = estimate.mesh.point_normals[nearest]
            gaps = dot_products(points - estimate.points[nearest], normals)
            misses = np.abs(gaps)
        slack = max(stiffness, 0.1 * 0.7**done) * estimate.radius
        precisions = np.full(len(points), _precision(estimate, np.hypot(misses, slack)))
        if is_surface:
            # A few tangent planes would let the shape slide away, so each point also holds on weakly.
            axes, offsets = np.tile(np.eye(3), (len(points), 1)), (points - estimate.points[nearest]).ravel()
            hold = np.full(len(axes), (_SLIDE * estimate.radius) ** -2 / len(points))
            rows = np.r_[nearest, nearest.repeat(3)], np.r_[normals, axes], np.r_[gaps, offsets]
            estimate = estimate.improved(*rows, np.r_[precisions, hold])
        else:
            estimate = estimate.drawn_to(nearest, points, precisions)
    cost = min(len(points), _INDEPENDENT) * np.log(np.mean(misses**2) + (_ACCURACY * estimate.radius) ** 2)
    return float(cost + estimate.surprise), estimate
