"""The patch-based model of Ehrhardt, Wilms and Handels (ECCV 2016): virtual samples, completed by PIMC."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.completion import Batch, Completion
from shapemc.models.continuation import continued
from shapemc.models.domain import Domain
from shapemc.models.factor import model_from_factor, principal_axes
from shapemc.models.model import Model
from shapemc.models.patches import Patches
from shapemc.models.pca import sample_factor
from shapemc.models.pose import remove, removed_poses
from shapemc.models.virtual_samples import BATCH_SIZE, partitions, virtual_samples
from shapemc.progress import Progress, silent

EXTRA_MODES = 30  # δ
SINGLE_PRECISION = 1_000_000  # values in a sample from which halving time and memory is worth the rounding
MEMORY = 0.2  # the past weighs as this share of its virtual samples, so those completed by a poor basis fade


def learn_pimc(
    samples: Floats,
    domain: Domain,
    rank: int | None,
    *,
    seed: int = 0,
    part_count: int = 10,
    sparsity: float = 0.3,
    sample_count: int | None = None,
    progress: Progress = silent,
) -> Model:
    """Learn from aligned (N, points, dims) samples, in which NaN marks what was not observed.

    Args:
        rank: the most modes to keep; by default those that hold 95% of the samples' variance, and 30 more.
        part_count: how many parts to cut the shape into, unless the domain has parts of its own, or is an image.
        sparsity: the share of each virtual sample that is observed.
        sample_count: how many virtual samples to stream; by default enough to see each value at least 2,000 times.

    Example:
        >>> model = learn_pimc(lungs, Domain(faces=faces), rank=41)
    """
    rng = np.random.default_rng(seed)
    mean, offsets = _centred(samples, domain)
    factor = offsets.reshape(len(samples), -1).T / (len(samples) - 1) ** 0.5
    # A new case lies further from the samples' mean than they do: its variance is (1 + 1/N) times theirs.
    # Continued parts vary less than real ones, so the variance is that of what was seen, unless too little was.
    seen = _squares(sample_factor(samples)[1]) if np.isnan(samples[..., 0]).any() else 0.0
    total = max(_squares(factor), seen) * (1 + 1 / len(samples))
    if rank is None:
        rank = _default_rank(factor, sparsity)
    if domain.parts is not None or part_count == 1:  # fixed parts can only be recombined in so many ways
        rank = min(rank, (len(samples) - 1) * (1 if domain.parts is None else len(np.unique(domain.parts))))
    rank = min(rank, mean.size)
    if sample_count is None:
        sample_count = round(max(2000, 10 * rank) / min(max(sparsity, 0.02), 0.3))  # denser ones still need partitions
    if patches := Patches.of(domain, sparsity):
        batches, settings = patches.virtual_samples(offsets, rng), {"coverage": patches.coverage}
    else:
        batches, settings = virtual_samples(offsets, partitions(domain, mean, part_count, rng), sparsity, rng), {}
    poses = removed_poses(samples, domain)  # fused parts shift and turn the whole, which aligned cases never do
    solver = stream(batches, factor, rank + poses.shape[2], sample_count, progress)

    modes = solver.basis
    modes *= np.sqrt(solver.variances)
    remove(poses, modes)
    model = model_from_factor(mean, modes, domain, rank, solver.noise, reuse=True)
    # Seams take a part of the virtual samples' variance. The modes get the share that they hold of the real ones'.
    held = _squares(model.basis.T @ factor) / _squares(factor)
    variances = model.variances * (held * total / model.variances.sum())
    return replace(model, variances=variances, settings={"sample_count": sample_count, **settings})


def stream(batches: Iterator[Batch], factor: Floats, rank: int, sample_count: int, progress: Progress) -> Completion:
    """Complete `sample_count` virtual samples from any source, starting from the (m, N) sample covariance factor."""
    solver = Completion(factor, rank, noise=0.1 * _squares(factor) / len(factor))
    for done in range(0, sample_count, BATCH_SIZE):
        progress("Completing virtual samples", done, sample_count)
        solver.update(next(batches), memory=BATCH_SIZE / 2 + MEMORY * done)
    progress("Completing virtual samples", sample_count, sample_count)
    return solver


def _centred(samples: Floats, domain: Domain) -> tuple[Floats, Floats]:
    """The (points, dims) mean, and the (N, points, dims) offsets from it, without gaps."""
    whole = continued(samples, domain)
    mean = whole.mean(axis=0)
    return mean, (whole - mean).astype(np.float32 if mean.size >= SINGLE_PRECISION else float, order="C", copy=False)


def _squares(factor: Floats) -> float:
    return float(np.einsum("ij,ij->", factor, factor, dtype=float))


def _default_rank(factor: Floats, sparsity: float) -> int:
    """Eq. 2 with τ = 0.95, and extra modes while they stay well below the values that a virtual sample shows."""
    variances = principal_axes(factor.T @ factor)[0]
    classical = int(np.searchsorted(np.cumsum(variances), 0.95 * variances.sum())) + 1
    return max(classical, min(classical + EXTRA_MODES, int(2 / 3 * sparsity * len(factor))))
