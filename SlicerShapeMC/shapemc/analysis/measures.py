"""How good a model is. Errors are mean distances between corresponding points, over the points that a case saw."""

import numpy as np

from shapemc.arrays import Floats, Ints, Seed, lengths
from shapemc.geometry.affine import fit_pose
from shapemc.models.model import Model
from shapemc.models.pose import pose_fields

KNOWN_POINTS = 20
INSTANCES = 100
MOST_COMPARED = 1000  # points; specificity samples larger shapes
_NOISE_LEVELS = np.geomspace(1e-3, 10, 17)  # times the model's variance for each value


def posed(model: Model, cases: Floats) -> Floats:
    """(N, points, dims) cases in the model's frame. Each is moved onto the mean by itself."""
    return np.stack([fit_pose(case, model.mean, model.align)(case) for case in cases])


def generalization(model: Model, cases: Floats, limits: Floats | float = np.inf) -> Floats:
    """(..., N) the error of the instance nearest to each posed case, with coefficients within (...) ± `limits`."""
    coefficients = model.coefficients(cases)
    errors = [_error(model.instance(coefficients.clip(-limit, limit)) - cases) for limit in np.ravel(limits)]
    return np.reshape(errors, (*np.shape(limits), len(cases)))


def specificity(model: Model, cases: Floats, scales: Floats | float = 1.0, seed: Seed = 0) -> Floats:
    """(...) the error from random instances to their nearest posed case, with the deviations times (...) `scales`.

    The nearest case is the one of least mean square distance, which is a matrix product.
    """
    rng = np.random.default_rng(seed)
    points = rng.permutation(len(model.mean))[:MOST_COMPARED]
    instances = rng.standard_normal((INSTANCES, model.rank)) @ _modes_at(model, points).T
    real = (cases[:, points] - model.mean[points]).reshape(len(cases), -1)
    real = real[~np.isnan(real).all(axis=1)]
    seen, filled = ~np.isnan(real), np.nan_to_num(real)
    own, mixed, theirs = instances**2 @ seen.T, instances @ filled.T, (filled**2).sum(axis=1)
    errors = []
    for scale in np.ravel(scales):
        nearest = ((scale**2 * own - 2 * scale * mixed + theirs) / seen.sum(axis=1)).argmin(axis=1)
        errors.append(_error((scale * instances - real[nearest]).reshape(INSTANCES, len(points), -1)).mean())
    return np.reshape(errors, np.shape(scales))


def compactness(model: Model, share: float = 0.95) -> int:
    """How many modes hold this share of the variance of all the modes."""
    return int(np.searchsorted(np.cumsum(model.variances), share * model.variances.sum())) + 1


def known_points(case: Floats, seed: Seed) -> Ints:
    """A few of the points that a (points, dims) case saw, and at most half of them."""
    seen = np.flatnonzero(~np.isnan(case[:, 0]))
    return np.random.default_rng(seed).permutation(seen)[: min(KNOWN_POINTS, len(seen) // 2)]


def completion(model: Model, case: Floats, known: Ints) -> float:
    """The error on the other points of a case in any pose, predicted from the points `known`; NaN if too few."""
    if len(known) < (1 if model.align == "none" else case.shape[1]):
        return np.nan
    case = fit_pose(case[known], model.mean[known], model.align)(case)
    return float(_error(np.delete(_predicted(model, known, case[known]) - case, known, axis=0)))


def _predicted(model: Model, known: Ints, targets: Floats) -> Floats:
    """The most probable shape, at the noise level under which the targets are likeliest.

    That rule treats alike the methods that state their noise and those, like PCA, that claim to have none.
    A pose fitted to few points is a little off, so small changes of pose are free too.
    """
    variance = model.variances.sum() / model.mean.size
    poses = _pose_fields(model) * np.sqrt(1e3 * variance)
    modes = np.hstack([_modes_at(model, known), poses[known].reshape(targets.size, -1)])
    strengths, axes = np.linalg.eigh(modes @ modes.T)
    offsets = (targets - model.mean[known]).ravel() @ axes
    totals = strengths + variance * _NOISE_LEVELS[:, None]
    likeliest = (offsets**2 / totals + np.log(totals)).sum(axis=1).argmin()
    weights = axes @ (offsets / totals[likeliest]) @ modes
    return model.instance(weights[: model.rank]) + poses @ weights[model.rank :]


def _pose_fields(model: Model) -> Floats:
    """(points, dims, p) the small shifts, turns and growth that the model's alignment removes, of about unit size."""
    if model.align == "none":
        return np.zeros((*model.mean.shape, 0))
    shifts, turns, growth = pose_fields(model.mean)
    return np.stack(shifts + turns + growth * (model.align == "similarity"), axis=2)


def _modes_at(model: Model, points: Ints) -> Floats:
    """(n * dims, k) how one standard deviation of each mode moves these points."""
    return model.basis.reshape(*model.mean.shape, -1)[points].reshape(-1, model.rank) * model.deviations.astype(float)


def _error(residuals: Floats) -> Floats:
    return np.nanmean(lengths(residuals), axis=-1)
