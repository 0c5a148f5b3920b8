"""The terms' weights, by the likelihood of each training case under the covariance of the others."""

from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, dot_products
from shapemc.models.local.covariance import Fields, Kernel, Layout, Term, mixed, terms

TRIALS = 12
TRIAL_VALUES = (150, 300)  # more are better, so between these a trial looks at a fortieth of the values
START = np.array([1, 2, 1, 0.5, 0.2])  # each term's weights at the five scales
STEPS = 6  # stopping early keeps some weight on every term, which few cases cannot rule out
FURTHEST = 2.0  # times the median case's distance
LEAST_NUGGET = 1e-4  # keeps single precision solvable
_PRICES = np.r_[0, np.geomspace(1e-2, 1e6, 100)]


class Trials(NamedTuple):
    """t cases, each left out and looked at in v values at random points.

    Attributes:
        terms: from the other cases, with t as a first axis.
        residuals: (t, v) from the other cases' mean, with a mean squared length of 1 at a point.
        poses: (t, v, p) the directions that alignment has removed.
    """

    terms: list[Term]
    residuals: Floats
    poses: Floats


def tune(
    samples: Floats, observed: Bools, layout: Layout, poses: Floats, rng: np.random.Generator, learned: bool
) -> Kernel:
    """The most likely kernel, up to a factor, for (N, points, dims) whole samples of which `observed` were seen.

    It may hold no more variance than the cases do. Otherwise the broad terms, of which the likelihood says least,
    take too much, and scaling the model to the cases' variance then leaves the fine ones too little.
    """
    parts, residuals, free = _trials(samples, observed, layout, poses, rng, learned)
    identity = np.eye(residuals.shape[1], dtype=np.float32)
    ignored = 10 * free @ free.swapaxes(1, 2)  # a wide variance takes the poses out of the likelihood
    kept = identity - free @ np.linalg.pinv(free)
    costs = _traces(parts, kept) / (np.einsum("ti,tij,tj->", residuals, kept, residuals) + 1e-2)
    ends = np.cumsum([part.kernels.shape[1] for part in parts])
    weights = np.resize(START, ends[-1])
    weights = np.append(weights / weights.sum(), 0.02 / samples.shape[2])
    for _ in range(STEPS):
        *shares, nugget = np.split(weights.astype(np.float32), ends)
        precision = np.linalg.inv(mixed(parts, shares) + nugget * identity + ignored)
        pull = (precision @ residuals[..., None])[..., 0]
        pull *= _say(np.maximum(dot_products(pull, residuals), 1e-20))[:, None]
        # With C the covariance and r the residual, the likelihood is level in the weight of a term K where
        # rᵀC⁻¹KC⁻¹r = tr(C⁻¹K) + λ tr(K). Each step multiplies the weight by their ratio, at the least price λ that
        # keeps to the variance. A term that the trials say nothing about keeps its weight.
        seen, expected = (_traces(parts, side) + 1e-2 for side in (pull[:, :, None] * pull[:, None], precision))
        offers = weights * seen / (expected + _PRICES[:, None] * costs)
        weights = weights * seen / (expected + np.interp(-1, -offers @ costs, _PRICES) * costs)
        weights[-1] = max(weights[-1], LEAST_NUGGET * weights[:-1].sum())
    *shares, nugget = np.split(weights.astype(np.float32), ends)
    return Kernel(shares, nugget.item())


def _say(squares: Floats) -> Floats:
    """(t,) factors by which each case counts as its distance, not the square, and an odd one as `FURTHEST` at most."""
    distances = np.sqrt(np.minimum(squares, FURTHEST**2 * np.median(squares)))
    return np.sqrt(distances * (distances @ distances / distances.sum()) / squares)


def _traces(parts: list[Term], matrices: Floats) -> Floats:
    """Σ tr(AK) over the trials' (t, v, v) symmetric matrices A, for each kernel K of each term, and for the nugget."""
    count, _, points, _ = parts[0].kernels.shape
    blocks = matrices.reshape(count, -1, points, matrices.shape[1] // points, points)
    traces = [np.einsum("tnm,tknm->k", np.einsum("tinjm,tinjm->tnm", blocks, p), kernels) for p, kernels in parts]
    return np.maximum(np.hstack([*traces, np.einsum("tii->", matrices)]), 0, dtype=float)


def _trials(
    samples: Floats, observed: Bools, layout: Layout, poses: Floats, rng: np.random.Generator, learned: bool
) -> Trials:
    counts, dims = observed.sum(axis=1), samples.shape[2]
    size = min(np.clip(samples[0].size // 40, *TRIAL_VALUES) // dims + 1, counts.max())
    cases = rng.permutation(np.flatnonzero(counts >= size))
    parts, residuals, free = [], [], []
    for case in np.resize(cases, TRIALS if len(cases) > TRIALS else len(cases) * round(TRIALS / len(cases))):
        points = rng.choice(np.flatnonzero(observed[case]), size, replace=False)
        values = samples[:, points]
        gaps = np.abs(values - values[case]).max(axis=(1, 2))
        others = np.flatnonzero(gaps >= 1e-3 * gaps.mean())  # a copy of the case would give it away
        features = Fields(samples, others, layout, learned)[points]
        parts.append(list(terms(features, features)))
        residuals.append((values[case] - values[others].mean(axis=0)).T.ravel())
        free.append(np.concatenate(poses[points].swapaxes(0, 1)) * np.sqrt(len(poses)))
    return Trials(
        [Term(*map(np.stack, zip(*same, strict=True))) for same in zip(*parts, strict=True)],
        (np.array(residuals) / (np.sqrt(dims * np.mean(np.square(residuals))) or 1.0)).astype(np.float32),
        np.array(free, np.float32),
    )
