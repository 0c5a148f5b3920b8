"""Choosing the weights of the local model's covariance by leave-one-out maximum likelihood.

1. Make about twelve folds. Each leaves out one case, and takes its residual from the mean of the other cases at a few
   random points. The covariance terms at those points come from the other cases only.
2. Maximize the likelihood of the residuals with a few multiplicative updates of the weights.

With the covariance C = Σ w K and a residual r, the likelihood is stationary in the weight w of a kernel K where

    rᵀ C⁻¹ K C⁻¹ r = tr(C⁻¹ K) + λ tr(K),

summed over the folds. Each update multiplies w by the ratio of the two sides.

λ is the Lagrange multiplier of a constraint: the covariance may hold no more variance than the residuals do. The
likelihood says little about the kernels of large length scale, and without the constraint they take too much weight.
Scaling the model to the variance of the cases would then leave too little for the fine detail.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from shapemc.arrays import Bools, Floats, Ints, dot_products
from shapemc.models.local.covariance import Covariance, FeatureSource, Layout, Term, covariance_terms, weighted_sum

# All settings in this module were set by trial during development, on the data sets that docs/benchmarks.md names.
FOLD_COUNT = 12
# A fold uses one in this many of a case's values, within the two limits. More are more accurate, but slower.
VALUES_PER_FOLD_VALUE = 40
MIN_FOLD_VALUES = 150
MAX_FOLD_VALUES = 300
MIN_CASE_DIFFERENCE = 1e-3  # As a fraction of the mean difference. A case that differs by less counts as a copy.

UPDATES = 6  # Stopping early leaves some weight on every kernel, because few cases cannot rule any out.
INITIAL_WEIGHTS = np.array([1, 2, 1, 0.5, 0.2])  # The relative weights of each term's five length scales.
INITIAL_NUGGET = 0.02  # as a fraction of the variance
MIN_NUGGET = 1e-4  # As a fraction of the sum of the other weights. It keeps the covariance invertible in float32.
POSE_VARIANCE = 10  # Relative to that of the residuals. It is so wide that the likelihood ignores the removed poses.
MAX_RELATIVE_DISTANCE = 2.0  # A fold counts as if its Mahalanobis distance were at most this many times the median.
TRACE_OFFSET = 1e-2  # It is added to both sides of the ratio, so that a kernel without any evidence keeps its weight.
LAGRANGE_MULTIPLIERS = np.r_[0, np.geomspace(1e-2, 1e6, 100)]  # λ is interpolated between these.


class Folds(NamedTuple):
    """t folds. In each, one case is left out and observed in v values at random points.

    Attributes:
        terms: the covariance terms from the other cases. Their arrays have the t folds as a first axis.
        residuals: (t, v) the case less the mean of the others, scaled to a mean squared length of 1 at a point.
        poses: (t, v, p) the directions that alignment has removed.
    """

    terms: list[Term]
    residuals: Floats
    poses: Floats


def tune_covariance(
    samples: Floats, observed: Bools, layout: Layout, poses: Floats, rng: np.random.Generator, learned: bool
) -> Covariance:
    """Return the most likely covariance of the samples, up to a constant factor.

    Args:
        samples: (N, points, dims) without NaN.
        observed: (N, points), false where a sample was predicted. Only observed points enter the likelihood.
        layout: the layout of the points.
        poses: (points, dims, p) the orthonormal poses in which the samples do not vary.
        rng: for the cases and points of the folds.
        learned: whether the covariance includes the terms made from the offsets of the cases.
    """
    folds = _make_folds(samples, observed, layout, poses, rng, learned)
    identity = np.eye(folds.residuals.shape[1], dtype=np.float32)
    pose_covariance = POSE_VARIANCE * folds.poses @ folds.poses.swapaxes(1, 2)

    # The constraint is weights @ variance_fractions ≤ 1. Both variances in the fraction exclude the poses.
    without_poses = identity - folds.poses @ np.linalg.pinv(folds.poses)
    residual_variance = np.einsum("ti,tij,tj->", folds.residuals, without_poses, folds.residuals)
    variance_fractions = _traces(folds.terms, without_poses) / (residual_variance + TRACE_OFFSET)

    # One vector holds the weights of all kernels of all terms, and then the nugget.
    term_ends = np.cumsum([term.kernels.shape[1] for term in folds.terms])
    weights = np.resize(INITIAL_WEIGHTS, term_ends[-1])
    weights = np.append(weights / weights.sum(), INITIAL_NUGGET / samples.shape[2])
    for _ in range(UPDATES):
        *term_weights, nugget = np.split(weights.astype(np.float32), term_ends)
        precisions = _inverses(weighted_sum(folds.terms, term_weights) + nugget * identity + pose_covariance)
        weights = _update_weights(weights, folds, precisions, variance_fractions)
    *term_weights, nugget = np.split(weights.astype(np.float32), term_ends)
    return Covariance(term_weights, nugget.item())


def _inverses(covariances: Floats) -> Floats:
    """Return the inverses of (t, v, v) covariances. The Cholesky factorization takes half the time of a general one."""
    inverses = np.empty_like(covariances)
    for covariance, inverse in zip(covariances, inverses, strict=True):
        factor, failure = lapack.dpotrf(covariance.T)
        if failure:  # Rounding has made an eigenvalue negative.
            inverse[:] = np.linalg.inv(covariance)
        else:
            upper_triangle, _ = lapack.dpotri(factor, overwrite_c=True)
            np.add(upper_triangle, upper_triangle.T, out=inverse)
            np.fill_diagonal(inverse, upper_triangle.diagonal())
    return inverses


def _make_folds(
    samples: Floats, observed: Bools, layout: Layout, poses: Floats, rng: np.random.Generator, learned: bool
) -> Folds:
    """Return about `FOLD_COUNT` folds. The arguments are those of `tune_covariance`."""
    dims = samples.shape[2]
    observed_counts = observed.sum(axis=1)
    value_count = np.clip(samples[0].size // VALUES_PER_FOLD_VALUE, MIN_FOLD_VALUES, MAX_FOLD_VALUES)
    point_count = min(value_count // dims + 1, observed_counts.max())
    cases = rng.permutation(np.flatnonzero(observed_counts >= point_count))
    # If there are few cases, each is left out equally often, at different points.
    fold_count = FOLD_COUNT if len(cases) > FOLD_COUNT else len(cases) * round(FOLD_COUNT / len(cases))

    fold_terms = []
    fold_residuals = []
    fold_poses = []
    for case in np.resize(cases, fold_count):
        points = rng.choice(np.flatnonzero(observed[case]), point_count, replace=False)
        values = samples[:, points]
        other_cases = _cases_that_differ(values, case)
        features = FeatureSource(samples, other_cases, layout, learned).at(points)
        fold_terms.append(list(covariance_terms(features, features)))
        # Residuals and poses are ordered like the rows of the covariance: by coordinate, and then by point.
        fold_residuals.append((values[case] - values[other_cases].mean(axis=0)).T.ravel())
        fold_poses.append(np.concatenate(poses[points].swapaxes(0, 1)) * np.sqrt(len(poses)))

    terms = []
    for same_term in zip(*fold_terms, strict=True):
        products = np.stack([term.products for term in same_term])
        kernels = np.stack([term.kernels for term in same_term])
        terms.append(Term(products, kernels))
    residuals = np.array(fold_residuals)
    residuals /= np.sqrt(dims * np.mean(np.square(residuals))) or 1.0
    return Folds(terms, residuals.astype(np.float32), np.array(fold_poses, np.float32))


def _cases_that_differ(values: Floats, case: int) -> Ints:
    """Return the numbers of the (N, n, dims) cases that are not `case` or a copy, which would predict it perfectly."""
    differences = np.abs(values - values[case]).max(axis=(1, 2))
    return np.flatnonzero(differences >= MIN_CASE_DIFFERENCE * differences.mean())


def _update_weights(weights: Floats, folds: Folds, precisions: Floats, variance_fractions: Floats) -> Floats:
    """Return the weights after one multiplicative update, given the (t, v, v) inverse covariances C⁻¹ of the folds."""
    solved = (precisions @ folds.residuals[..., None])[..., 0]  # C⁻¹ r
    squared_distances = np.maximum(dot_products(solved, folds.residuals), 1e-20)
    solved *= _robust_fold_factors(squared_distances)[:, None]
    observed_traces = _traces(folds.terms, solved[:, :, None] * solved[:, None]) + TRACE_OFFSET  # rᵀ C⁻¹ K C⁻¹ r
    expected_traces = _traces(folds.terms, precisions) + TRACE_OFFSET  # tr(C⁻¹ K)

    # The total variance falls as λ grows. Find the smallest λ at which it is at most 1.
    # np.interp needs rising values, so the variances are negated.
    candidates = weights * observed_traces / (expected_traces + LAGRANGE_MULTIPLIERS[:, None] * variance_fractions)
    multiplier = np.interp(-1, -candidates @ variance_fractions, LAGRANGE_MULTIPLIERS)
    weights = weights * observed_traces / (expected_traces + multiplier * variance_fractions)
    weights[-1] = max(weights[-1], MIN_NUGGET * weights[:-1].sum())
    return weights


def _robust_fold_factors(squared_distances: Floats) -> Floats:
    """Return (t,) factors for the residuals of folds with these (t,) squared Mahalanobis distances.

    With them, a fold counts in proportion to its distance and not to the square, and the distance is capped.
    So one unusual case cannot set the weights. The sum of the capped squares stays the same.
    """
    distances = np.sqrt(np.minimum(squared_distances, MAX_RELATIVE_DISTANCE**2 * np.median(squared_distances)))
    new_squared_distances = distances * (distances @ distances / distances.sum())
    return np.sqrt(new_squared_distances / squared_distances)


def _traces(terms: list[Term], matrices: Floats) -> Floats:
    """Return Σ tr(A K) over the folds' symmetric (t, v, v) matrices A, for each kernel K and then for the nugget."""
    fold_count, _, points, _ = terms[0].kernels.shape
    dims = matrices.shape[1] // points
    blocks = matrices.reshape(fold_count, dims, points, dims, points)
    traces = []
    for term in terms:
        # Summing over the coordinates first leaves one (points, points) matrix, which serves all kernels of the term.
        summed_over_coordinates = np.einsum("tinjm,tinjm->tnm", blocks, term.products)
        traces.append(np.einsum("tnm,tknm->k", summed_over_coordinates, term.kernels))
    traces.append(np.einsum("tii->", matrices))
    return np.maximum(np.hstack(traces), 0, dtype=float)  # Rounding can make a trace slightly negative.
