"""Estimation of a kernel density on the leading coefficients of a model.

The method is that of Lewis, Mostafavi, Sosinsky, Martone and West, "Shape priors by kernel density modeling of PCA
residual structure", which is "the paper" below. docs/methods/density.md lists the differences.

1. Enlarge the training set, by default with random interpolations between pairs of cases. Each gives a kernel.
2. Choose the kernel width by leave-one-out cross-validation. Leaving out a case removes every kernel made from it.
3. `learn` keeps the density only if it predicts the left-out cases clearly better than a Gaussian does.
"""

from dataclasses import replace
from itertools import islice
from os import PathLike
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import logsumexp

from shapemc.arrays import Floats, Ints, Seed, dot_products
from shapemc.errors import InputError
from shapemc.models.density import Density
from shapemc.models.model import Model
from shapemc.models.virtual_samples import DEFAULT_PART_COUNT, DONORS, partitions, virtual_samples

# These settings were set by trial during development.
DENSITY_MODES = 4  # The density covers this many leading modes.
KERNEL_COUNT = 512
KERNELS_PER_PARTITION = 8  # This many virtual samples share one partition and one set of donor cases.
CANDIDATE_WIDTHS = np.geomspace(0.1, 1, 11)  # in standard deviations
MAX_VALIDATION_CASES = 48
MIN_CASES_PER_MODE = 3  # With fewer, the left-out case has shaped the modes, and cross-validation is too optimistic.
MIN_GAIN = 2  # A default density must beat the Gaussian by this many standard errors.
WARP_WAVES = 16  # A random warp is a sum of this many plane waves.
WARP_FREQUENCY = 2  # The standard deviation of their frequencies, in radians for each radius of the shape.

# The paper's kernel is a quarter of the range wide. That is read as two standard deviations, so one is an eighth.
PAPER_WIDTHS_PER_RANGE = 8
MIN_WIDTH = 1e-3  # in standard deviations. It prevents a division by zero.


class Interpolations(NamedTuple):
    """New samples that were made from the training cases.

    Attributes:
        values: (n, ...) the samples.
        sources: (n, s) the numbers of the s cases that each was made from.
    """

    values: Floats
    sources: Ints


def with_density(
    model: Model | str | PathLike[str],
    *,
    samples: Literal["pairs", "virtual", "cases"] = "pairs",
    width: Literal["validated", "paper"] = "validated",
    modes: int = DENSITY_MODES,
    seed: Seed = 0,
) -> Model:
    """Return the model with a kernel density as the prior of its leading coefficients.

    `fit`, `correct`, `edit`, `ascend` and `implausibility` use the density. It helps if the shapes form clusters.

    Args:
        model: a model, the path of its file, or the folder of its build.
        samples: where the kernels are. "pairs" puts them on shapes between two training cases, "virtual" on shapes
            that are assembled from parts of three cases, and "cases" on the training cases themselves.
        width: "validated" chooses the kernel width by cross-validation. "paper" takes a quarter of each mode's range.
        modes: the number of leading modes that the density covers. The others stay standard normal.
        seed: for the random choice of cases and parts.

    Example:
        >>> model = shapemc.with_density("out", width="paper")
        >>> model.density
        Density(512 kernels on 4 modes)
        >>> model.save("with_density.shapemc")
    """
    if not isinstance(model, Model):
        from shapemc.io.models import load

        model = load(model)
    if model.scores is None or len(model.scores) <= DONORS:
        raise InputError(f"A density needs the scores of more than {DONORS} training cases. Learn from more cases.")
    if samples not in ("pairs", "virtual", "cases") or width not in ("validated", "paper") or modes < 1:
        raise InputError(
            "samples must be 'pairs', 'virtual' or 'cases', width 'validated' or 'paper', and modes at least 1; "
            f"got {samples!r}, {width!r} and {modes!r}."
        )

    rng = np.random.default_rng(seed)
    scores = model.scores[np.argsort(model.scores[:, 0])]  # Sorting makes the order of the cases irrelevant.
    if samples == "pairs":
        centres, sources = _interpolate_pairs(scores, KERNEL_COUNT, rng)
    elif samples == "virtual":
        centres, sources = _virtual_sample_coefficients(model, scores, rng)
    else:
        centres = scores
        sources = np.arange(len(scores))[:, None]
    centres = np.array(centres[:, :modes], float)

    if width == "paper":
        density = Density(centres, np.maximum(np.ptp(centres, axis=0) / PAPER_WIDTHS_PER_RANGE, MIN_WIDTH))
    else:
        density, _ = _cross_validate_width(scores[:, :modes], centres, sources)
    return replace(model, density=density)


def supported_density(scores: Floats, seed: Seed) -> Density | None:
    """Return the default density of (N, k) training scores, or None if it is not clearly better than a Gaussian."""
    leading = scores[:, :DENSITY_MODES].astype(float)
    if len(leading) < MIN_CASES_PER_MODE * DENSITY_MODES:
        return None
    centres, sources = _interpolate_pairs(leading, KERNEL_COUNT, np.random.default_rng(seed))
    density, log_likelihoods = _cross_validate_width(leading, centres, sources)

    # The Gaussian gets the variances of the scores. With unit variances, the density could win by its scale alone.
    variances = np.maximum(leading.var(axis=0), 1e-12)
    left_out = leading[_validation_cases(len(leading))]
    gaussian_log_likelihoods = -(left_out**2 / variances + np.log(variances)).sum(axis=1) / 2
    gains = log_likelihoods - gaussian_log_likelihoods
    standard_error = gains.std() / np.sqrt(len(gains))
    return density if gains.mean() > MIN_GAIN * standard_error else None


def augment_shapes(shapes: Floats, count: int, *, warp: float = 0.01, seed: Seed = 0) -> Floats:
    """Return (count, points, dims) new shapes, as in section 3.1 of the paper.

    Each is a random interpolation between two of the aligned (N, points, dims) shapes, with a smooth random warp.
    `warp` is the standard deviation of that warp along each axis, as a fraction of the mean shape's radius.
    """
    rng = np.random.default_rng(seed)
    mean = shapes.mean(axis=0)
    dims = mean.shape[1]
    radius = np.sqrt(mean.var(axis=0).sum())
    frequencies = rng.normal(0, WARP_FREQUENCY / radius, (dims, WARP_WAVES))
    phases = rng.uniform(0, 2 * np.pi, WARP_WAVES)
    waves = np.cos(mean @ frequencies + phases)
    # A cosine has a mean square of 1/2, so these amplitudes give the sum a standard deviation of warp · radius.
    amplitudes = rng.normal(0, warp * radius * np.sqrt(2 / WARP_WAVES), (count, WARP_WAVES, dims))
    return _interpolate_pairs(shapes, count, rng).values + waves @ amplitudes


def _interpolate_pairs(cases: Floats, count: int, rng: np.random.Generator) -> Interpolations:
    """Return `count` random linear interpolations between two different (N, ...) cases, using all cases evenly."""
    first = np.arange(count) * len(cases) // count
    second = (first + rng.integers(1, len(cases), count)) % len(cases)
    fractions = np.expand_dims(rng.random(count), tuple(range(1, cases.ndim)))
    values = (1 - fractions) * cases[first] + fractions * cases[second]
    return Interpolations(values, np.column_stack([first, second]))


def _virtual_sample_coefficients(model: Model, scores: Floats, rng: np.random.Generator) -> Interpolations:
    """Return the (n, k) coefficients of virtual samples, which are assembled from the cases with (N, k) scores."""
    cases = len(scores)
    random_partitions = partitions(model.domain, model.mean, DEFAULT_PART_COUNT, rng)
    coefficients = []
    sources = []
    for first_donor in np.resize(rng.permutation(cases), KERNEL_COUNT // KERNELS_PER_PARTITION):
        steps_to_others = 1 + rng.choice(cases - 1, DONORS - 1, replace=False)
        donors = (first_donor + np.r_[0, steps_to_others]) % cases
        offsets = model.instance(scores[donors]) - model.mean
        batch = next(virtual_samples(offsets, islice(random_partitions, 1), sparsity=1.0, rng=rng))
        coefficients.append(batch.values[:KERNELS_PER_PARTITION] @ model.basis[batch.rows] / model.deviations)
        sources.append(np.tile(donors, (KERNELS_PER_PARTITION, 1)))
    return Interpolations(np.concatenate(coefficients), np.concatenate(sources))


def _cross_validate_width(scores: Floats, centres: Floats, sources: Ints) -> tuple[Density, Floats]:
    """Return the density whose width predicts left-out cases best, and the log likelihood of each of those cases.

    The log likelihoods omit the constant term in 2π.

    Args:
        scores: (N, d) the leading coefficients of the training cases.
        centres: (n, d) the centres of the kernels.
        sources: (n, s) the cases that each centre was made from.
    """
    modes = scores.shape[1]
    left_out = _validation_cases(len(scores))
    is_independent = (sources != left_out[:, None, None]).all(axis=2)  # (left-out cases, kernels)
    offsets = scores[left_out, None] - centres
    squared_distances = np.where(is_independent, dot_products(offsets, offsets), np.inf)

    exponents = squared_distances / (-2 * CANDIDATE_WIDTHS**2)[:, None, None]
    log_likelihoods = logsumexp(exponents, axis=2) - np.log(is_independent.sum(axis=1))  # (widths, left-out cases)
    log_likelihoods -= modes * np.log(CANDIDATE_WIDTHS)[:, None]
    best = log_likelihoods.mean(axis=1).argmax()
    return Density(centres, np.full(modes, CANDIDATE_WIDTHS[best])), log_likelihoods[best]


def _validation_cases(count: int) -> Ints:
    """Return the numbers of the cases to leave out: at most `MAX_VALIDATION_CASES`, evenly spaced among `count`."""
    return np.arange(0, count, count // MAX_VALIDATION_CASES + 1)
