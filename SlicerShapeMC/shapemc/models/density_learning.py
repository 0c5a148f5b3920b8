"""Learning a density: its centres from an enlarged training set, and its width by cross-validation."""

from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np
from scipy.special import logsumexp

from shapemc.arrays import Floats, Ints, Seed, dot_products
from shapemc.errors import InputError
from shapemc.models.density import Density
from shapemc.models.model import Model
from shapemc.models.pimc import DONORS, partitions, virtual_samples

DENSITY_MODES = 4
CENTRES = 512
_WIDTHS = np.geomspace(0.1, 1, 11)  # in standard deviations
_MOST_LEFT_OUT = 48
_CASES_A_MODE = 3  # with fewer, the modes were shaped by the very case that is left out


def with_density(
    model: Model,
    *,
    samples: Literal["pairs", "virtual", "cases"] = "pairs",
    width: Literal["validated", "paper"] = "validated",
    modes: int = DENSITY_MODES,
    seed: Seed = 0,
) -> Model:
    """The model with a kernel density on its leading `modes`.

    The kernels sit on shapes between `"pairs"` of training cases, on completed `"virtual"` samples, or on the
    `"cases"` themselves. Their width is cross-`"validated"`, or as in the `"paper"` a quarter of each mode's range.

    Example:
        >>> shapemc.with_density(model, width="paper").save("hands.shapemc")
    """
    if model.scores is None or len(model.scores) <= DONORS:
        raise InputError(f"A density needs the scores of more than {DONORS} training cases. Learn from more cases.")
    if samples not in ("pairs", "virtual", "cases") or width not in ("validated", "paper") or modes < 1:
        raise InputError(
            "samples must be 'pairs', 'virtual' or 'cases', width 'validated' or 'paper', and modes at least 1; "
            f"got {samples!r}, {width!r} and {modes!r}."
        )
    scores, rng = model.scores[np.argsort(model.scores[:, 0])], np.random.default_rng(seed)
    centres, sources = scores, np.asarray(np.c_[: len(scores)])
    if samples != "cases":
        centres, sources = _between(scores, CENTRES, rng) if samples == "pairs" else _virtual(model, scores, rng)
    centres = np.array(centres[:, :modes], float)
    if width == "paper":  # its width is read as the kernel's full width, two standard deviations
        return replace(model, density=Density(centres, np.maximum(np.ptp(centres, axis=0) / 8, 1e-3)))
    return replace(model, density=_validated(scores[:, :modes], centres, sources)[0])


def supported_density(scores: Floats, seed: Seed) -> Density | None:
    """The default density of (N, k) scores, if it predicts left-out cases clearly better than a Gaussian does."""
    leading = scores[:, :DENSITY_MODES].astype(float)
    if len(leading) < _CASES_A_MODE * DENSITY_MODES:
        return None
    density, logs = _validated(leading, *_between(leading, CENTRES, np.random.default_rng(seed)))
    # The rival has the scores' own variances, or the density would win by rescaling alone.
    variances = np.maximum(leading.var(axis=0), 1e-12)
    gains = logs + (leading[_left_out(len(leading))] ** 2 / variances + np.log(variances)).sum(axis=1) / 2
    return density if gains.mean() > 2 * gains.std() / np.sqrt(len(gains)) else None


def augment_shapes(shapes: Floats, count: int, *, warp: float = 0.01, seed: Seed = 0) -> Floats:
    """`count` shapes between random pairs of aligned (N, points, dims) ones, each warped smoothly by `warp` radii.

    Example:
        >>> model = shapemc.learn(enlarged(aligned_hands, 1000), method="pca")
    """
    rng, mean = np.random.default_rng(seed), shapes.mean(axis=0)
    radius, dims, waves = np.sqrt(mean.var(axis=0).sum()), mean.shape[1], 16
    fields = np.cos(mean @ rng.normal(0, 2 / radius, (dims, waves)) + rng.uniform(0, 2 * np.pi, waves))
    strengths = rng.normal(0, warp * radius * np.sqrt(2 / waves), (count, waves, dims))
    return _between(shapes, count, rng)[0] + fields @ strengths


def _between(cases: Floats, count: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
    """Random blends of two cases each, and the (count, 2) cases that they came from."""
    first = np.arange(count) * len(cases) // count
    second = (first + rng.integers(1, len(cases), count)) % len(cases)
    shares = rng.random(count).reshape(-1, *[1] * (cases.ndim - 1))
    return (1 - shares) * cases[first] + shares * cases[second], np.c_[first, second]


def _virtual(model: Model, scores: Floats, rng: np.random.Generator) -> tuple[Floats, Ints]:
    """The coefficients of virtual samples, and the (count, DONORS) cases that they came from."""
    parts, centres, sources = partitions(model.domain, model.mean, 10, rng), [], []
    for first in np.resize(rng.permutation(len(scores)), CENTRES // 8):
        donors = (first + np.r_[0, 1 + rng.choice(len(scores) - 1, DONORS - 1, replace=False)]) % len(scores)
        offsets = model.instance(scores[donors]) - model.mean
        batch = next(virtual_samples(offsets, islice(parts, 1), 1.0, rng))
        centres.append(batch.values[:8] @ model.basis[batch.rows] / model.deviations)
        sources.append(np.tile(donors, (8, 1)))
    return np.concatenate(centres), np.concatenate(sources)


def _validated(scores: Floats, centres: Floats, sources: Ints) -> tuple[Density, Floats]:
    """The density under which cases are likeliest without all that was made from them, and their log P, less 2π's."""
    cases = _left_out(len(scores))
    strangers = (sources != cases[:, None, None]).all(axis=2)
    offsets = scores[cases, None] - centres
    squares = np.where(strangers, dot_products(offsets, offsets), np.inf)
    logs = logsumexp(squares / (-2 * _WIDTHS**2)[:, None, None], axis=2) - np.log(strangers.sum(axis=1))
    logs -= scores.shape[1] * np.log(_WIDTHS)[:, None]
    best = logs.mean(axis=1).argmax()
    return Density(centres, np.full(scores.shape[1], _WIDTHS[best])), logs[best]


def _left_out(count: int) -> Ints:
    return np.arange(0, count, count // _MOST_LEFT_OUT + 1)
