"""The terms' weights, by the likelihood of each training case under the covariance of the others."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, dots
from shapemc.models.local.covariance import Features, Kernel, Term, mixed, terms
from shapemc.models.local.layout import Layout

TRIALS = 12
TRIAL_VALUES = 150
STEPS = 8  # stopping early keeps some weight on every term, which few cases cannot rule out
LEAST_NUGGET = 1e-4  # keeps single precision solvable


class Trials(NamedTuple):
    """t cases, each left out and looked at in v values at random points.

    Attributes:
        terms: from the other cases, with t as a first axis.
        residuals: (t, v) from the other cases' mean.
        poses: (t, v, p) the directions that alignment has removed.
    """

    terms: list[Term]
    residuals: Floats
    poses: Floats


def tune(
    samples: Floats, observed: Bools, layout: Layout, poses: Floats, rng: np.random.Generator, learned: bool
) -> Kernel:
    """The most likely kernel, up to a factor, for (N, points, dims) whole samples of which `observed` were seen."""
    parts, residuals, free = _trials(samples, observed, layout, poses, rng, learned)
    (count, size), dims = residuals.shape, samples.shape[2]
    weights: list[Floats] = [np.full(part.kernels.shape[1], 1 / 30, np.float32) for part in parts]
    nugget, identity = 0.02 / dims, np.eye(size, dtype=np.float32)
    ignored = 10 * free @ free.swapaxes(1, 2)  # a wide variance takes the poses out of the likelihood
    for _ in range(STEPS):
        precision = np.linalg.inv(mixed(parts, weights) + nugget * identity + ignored)
        # With C the covariance and r the residual, the likelihood is level in the weight of a term K where
        # rᵀC⁻¹KC⁻¹r = tr(C⁻¹K). Each step multiplies the weight by their ratio. Each case has a scale of its own.
        pull = (precision @ residuals[..., None])[..., 0]
        pull *= np.sqrt(max(size - free.shape[2], 1) / np.maximum(dots(pull, residuals), 1e-20))[:, None]
        sides = np.stack([pull[:, :, None] * pull[:, None], precision])
        blocks = sides.reshape(2, count, dims, size // dims, dims, -1)
        for shares, (pattern, kernels) in zip(weights, parts, strict=True):
            shares *= _ratio(np.einsum("stnm,tknm->sk", np.einsum("stinjm,tinjm->stnm", blocks, pattern), kernels))
        total = float(sum(shares.sum() for shares in weights))
        weights = [shares / total for shares in weights]
        nugget = max(nugget * float(_ratio(np.einsum("stii->s", sides))) / total, LEAST_NUGGET)
    return Kernel(weights, nugget)


def _ratio(sides: Floats) -> Floats:
    """A term that the trials say nothing about keeps its weight."""
    seen, expected = np.maximum(sides, 0) + 1e-2
    return seen / expected


def _trials(
    samples: Floats, observed: Bools, layout: Layout, poses: Floats, rng: np.random.Generator, learned: bool
) -> Trials:
    counts = observed.sum(axis=1)
    size = min(TRIAL_VALUES // samples.shape[2] + 1, counts.max())
    cases = rng.permutation(np.flatnonzero(counts >= size))
    parts, residuals, free = [], [], []
    for case in np.resize(cases, TRIALS if len(cases) > TRIALS else len(cases) * round(TRIALS / len(cases))):
        points = rng.choice(np.flatnonzero(observed[case]), size, replace=False)
        values = samples[:, points]
        gaps = np.abs(values - values[case]).max(axis=(1, 2))
        others = values[gaps >= 1e-3 * gaps.mean()] if gaps.any() else values  # a copy of the case would give it away
        mean = others.mean(axis=0)
        features = Features.of(others, mean, replace(layout, sites=layout.sites[points]), learned)
        parts.append(terms(features, features))
        residuals.append((values[case] - mean).T.ravel())
        free.append(np.concatenate(poses[points].swapaxes(0, 1)) * np.sqrt(len(poses)))
    return Trials(
        [Term(*map(np.stack, zip(*same, strict=True))) for same in zip(*parts, strict=True)],
        (np.array(residuals) / (np.std(residuals) or 1.0)).astype(np.float32),
        np.array(free, np.float32),
    )
