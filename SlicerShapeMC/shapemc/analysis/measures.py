"""The measures of a model's quality: generalization, specificity, compactness and completion.

docs/methods/evaluation.md defines them. An error is the mean distance between corresponding points, in the unit of
the data. A case may hold NaN, and is then scored on its observed points.
"""

import numpy as np

from shapemc.arrays import Floats, Ints, Seed, lengths
from shapemc.geometry.affine import fit_pose
from shapemc.models.model import Model

# These numbers are part of the definitions in docs/methods/evaluation.md.
KNOWN_POINTS = 20  # Completion predicts a case from this many points.
RANDOM_INSTANCES = 100  # Specificity averages over this many instances.
MAX_COMPARED_POINTS = 1000  # Specificity compares larger shapes on a random subset of their points.


def align_to_model(model: Model, cases: Floats) -> Floats:
    """Return (N, points, dims) cases in the model's frame. Each is aligned to the mean, independently of the others."""
    return np.stack([fit_pose(case, model.mean, model.align)(case) for case in cases])


def generalization(model: Model, cases: Floats, limits: Floats | float = np.inf) -> Floats:
    """Return the (..., N) error of the instance that is nearest to each case.

    Args:
        model: the model to score.
        cases: (N, points, dims) in the model's frame.
        limits: (...) the coefficients are clipped to ± each of these, in standard deviations.
    """
    coefficients = model.coefficients(cases)
    errors = []
    for limit in np.ravel(limits):
        reconstructions = model.instance(coefficients.clip(-limit, limit))
        errors.append(_mean_distance(reconstructions - cases))
    return np.reshape(errors, (*np.shape(limits), len(cases)))


def specificity(model: Model, cases: Floats, scales: Floats | float = 1.0, seed: Seed = 0) -> Floats:
    """Return the (...) mean error between random instances and the real case that is nearest to each.

    The nearest case is the one with the smallest mean squared distance, which matrix products give for all pairs.

    Args:
        model: the model to score.
        cases: (N, points, dims) in the model's frame.
        scales: (...) the model's standard deviations are multiplied by each of these.
        seed: for the instances and the compared points.
    """
    rng = np.random.default_rng(seed)
    points = rng.permutation(len(model.mean))[:MAX_COMPARED_POINTS]
    instance_offsets = rng.standard_normal((RANDOM_INSTANCES, model.rank)) @ model.modes_at(points).T
    case_offsets = (cases[:, points] - model.mean[points]).reshape(len(cases), -1)
    case_offsets = case_offsets[~np.isnan(case_offsets).all(axis=1)]

    # For an instance a and a case b, |s a − b|² = s² |a|² − 2 s a·b + |b|², summed over the case's observed values.
    is_observed = ~np.isnan(case_offsets)
    zero_filled = np.nan_to_num(case_offsets)
    instance_squares = instance_offsets**2 @ is_observed.T
    products = instance_offsets @ zero_filled.T
    case_squares = (zero_filled**2).sum(axis=1)

    errors = []
    for scale in np.ravel(scales):
        mean_squares = (scale**2 * instance_squares - 2 * scale * products + case_squares) / is_observed.sum(axis=1)
        residuals = scale * instance_offsets - case_offsets[mean_squares.argmin(axis=1)]
        errors.append(_mean_distance(residuals.reshape(RANDOM_INSTANCES, len(points), -1)).mean())
    return np.reshape(errors, np.shape(scales))


def compactness(model: Model, fraction: float = 0.95) -> int:
    """Return the number of leading modes that explain the given fraction of the variance of all modes."""
    return int(np.searchsorted(np.cumsum(model.variances), fraction * model.variances.sum())) + 1


def known_points(case: Floats, seed: Seed) -> Ints:
    """Return the numbers of `KNOWN_POINTS` random observed points of a (points, dims) case, or of half if fewer."""
    observed = np.flatnonzero(~np.isnan(case[:, 0]))
    count = min(KNOWN_POINTS, len(observed) // 2)
    return np.random.default_rng(seed).permutation(observed)[:count]


def completion(model: Model, case: Floats, known: Ints) -> float:
    """Return the error of `Model.complete` on the other points of a (points, dims) case, given the points `known`.

    The case may have any pose. The result is NaN if the known points are too few.
    """
    if len(known) < model.min_known_points:
        return np.nan
    residuals = model.complete(known, case[known]) - case
    error = _mean_distance(np.delete(residuals, known, axis=0))
    if model.align == "similarity":
        # The error is measured at the model's size. Like the prediction, the scale comes from the known points alone.
        error *= np.sqrt(model.mean[known].var(axis=0).sum() / case[known].var(axis=0).sum())
    return float(error)


def _mean_distance(residuals: Floats) -> Floats:
    """Return the (...) mean length of (..., points, dims) residuals, ignoring those that are NaN."""
    return np.nanmean(lengths(residuals), axis=-1)
