"""The patch-based model, which is learned by polar incremental matrix completion (PIMC).

The method is Algorithm 1 of Ehrhardt, Wilms and Handels, "Patch-based low-rank matrix completion for learning of shape
and motion models from few training samples" (ECCV 2016). docs/methods/pimc.md lists where this code differs, and why.

1. Extrapolate incomplete cases smoothly into their gaps, and subtract the mean.
2. Assemble a stream of sparse virtual samples from parts of the cases (`virtual_samples.py`).
3. Fit a matrix of low rank to the stream, starting from the PCA modes of the cases (`matrix_completion.py`).
4. Remove the pose from the modes, and scale their variances to those of real cases.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from shapemc.arrays import Bools, Floats
from shapemc.geometry.affine import observed_mean
from shapemc.models.domain import Domain
from shapemc.models.matrix_completion import Batch, Completion
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor, principal_axes, sample_factor
from shapemc.models.pose import remove_poses, removed_poses
from shapemc.models.virtual_samples import (
    BATCH_SIZE,
    DEFAULT_PART_COUNT,
    DEFAULT_SPARSITY,
    PatchSampler,
    partitions,
    virtual_samples,
)
from shapemc.progress import Progress, no_progress

EXPLAINED_VARIANCE = 0.95  # τ in the paper's Eq. 2

# The remaining settings were set by trial during development.
EXTRA_MODES = 30  # δ, the modes beyond those of Eq. 2. The paper has 10 or 20.
MAX_MODES_PER_OBSERVED_VALUE = 2 / 3  # The extra modes stay well below the values that a virtual sample observes.

# The stream is long enough for each value to be observed this many times, in all and for each mode.
MIN_OBSERVATIONS = 2000
MIN_OBSERVATIONS_PER_MODE = 10
MIN_COUNTED_SPARSITY = 0.02  # Sparser samples do not make the stream longer.
MAX_COUNTED_SPARSITY = 0.3  # Denser samples do not make it shorter, because they need as many partitions.

# Past virtual samples weigh as this fraction of their number, so those that an early, poor basis completed fade out.
MEMORY_FRACTION = 0.2
INITIAL_NOISE_FRACTION = 0.1  # of the mean variance of a value
MIN_FLOAT32_VALUES = 1_000_000  # Cases with this many values use single precision, which halves time and memory.

EXTRAPOLATION_NEIGHBOURS = 8
EXTRAPOLATION_ITERATIONS = 20
MIN_RELATIVE_DISTANCE = 1e-6  # As a fraction of the shape's extent. It keeps the weights of coincident points finite.


def learn_pimc(
    samples: Floats,
    domain: Domain,
    rank: int | None,
    *,
    seed: int = 0,
    part_count: int = DEFAULT_PART_COUNT,
    sparsity: float = DEFAULT_SPARSITY,
    sample_count: int | None = None,
    progress: Progress = no_progress,
) -> Model:
    """Return the patch-based model of aligned samples.

    Args:
        samples: (N, points, dims), with NaN for points that were not observed.
        domain: the domain of the samples.
        rank: the largest number of modes. By default those that explain 95% of the variance, and up to 30 more.
        seed: for the partitions and the virtual samples.
        part_count: the number of parts into which a shape is cut, unless the domain has parts or is an image.
        sparsity: the fraction of each virtual sample that is observed.
        sample_count: the number of virtual samples. By default each value is observed about 2,000 times.
        progress: called after each batch.
    """
    rng = np.random.default_rng(seed)
    mean, offsets = _mean_and_offsets(samples, domain)
    factor = offsets.reshape(len(samples), -1).T / (len(samples) - 1) ** 0.5
    new_case_variance = _new_case_variance(samples, factor)
    if rank is None:
        rank = _default_rank(factor, sparsity)
    rank = min(rank, _max_rank(samples, domain, part_count))
    if sample_count is None:
        sample_count = _default_sample_count(rank, sparsity)

    settings: dict[str, float] = {"sample_count": sample_count}
    patches = PatchSampler.for_domain(domain, sparsity)
    if patches is None:
        batches = virtual_samples(offsets, partitions(domain, mean, part_count, rng), sparsity, rng)
    else:
        batches = patches.virtual_samples(offsets, rng)
        settings["coverage"] = patches.coverage

    # Assembling parts translates and rotates the whole shape a little, which aligned cases never do.
    # The solver gets extra modes for those poses, and they are removed afterwards.
    poses = removed_poses(samples, domain)
    solver = complete_stream(batches, factor, rank + poses.shape[2], sample_count, progress)
    modes = solver.basis
    modes *= np.sqrt(solver.variances)  # In place, as the basis may be large and the solver has finished.
    remove_poses(poses, modes)
    model = model_from_factor(mean, modes, domain, rank, solver.noise, reuse=True)

    # The seams between parts take some of the variance of the virtual samples, which leaves too little for the modes.
    # So the modes are scaled to the fraction that they explain of the real cases.
    explained_fraction = _sum_of_squares(model.basis.T @ factor) / _sum_of_squares(factor)
    variances = model.variances * (explained_fraction * new_case_variance / model.variances.sum())
    return replace(model, variances=variances, settings=settings)


def complete_stream(
    batches: Iterator[Batch], factor: Floats, rank: int, sample_count: int, progress: Progress
) -> Completion:
    """Return the solver after `sample_count` virtual samples. It starts from an (m, N) factor of the covariance."""
    solver = Completion(factor, rank, noise=INITIAL_NOISE_FRACTION * _sum_of_squares(factor) / len(factor))
    for done in range(0, sample_count, BATCH_SIZE):
        progress("Completing virtual samples", done, sample_count)
        solver.update(next(batches), memory=BATCH_SIZE / 2 + MEMORY_FRACTION * done)  # The start weighs half a batch.
    progress("Completing virtual samples", sample_count, sample_count)
    return solver


def _mean_and_offsets(samples: Floats, domain: Domain) -> tuple[Floats, Floats]:
    """Return the (points, dims) mean and the (N, points, dims) offsets from it, with all gaps filled."""
    filled = extrapolate_missing_points(samples, domain)
    mean = filled.mean(axis=0)
    precision = np.float32 if mean.size >= MIN_FLOAT32_VALUES else float
    return mean, (filled - mean).astype(precision, order="C", copy=False)


def _new_case_variance(samples: Floats, factor: Floats) -> float:
    """Return the expected squared distance of a new case from the mean, given the filled samples' covariance factor."""
    variance = _sum_of_squares(factor)
    if np.isnan(samples[..., 0]).any():
        # Extrapolated regions vary less than real ones, so the observed values usually give the better estimate.
        _, observed_factor = sample_factor(samples)
        variance = max(variance, _sum_of_squares(observed_factor))
    # The mean of N cases itself has an error, whose variance is 1/N of that of a case.
    return variance * (1 + 1 / len(samples))


def _default_rank(factor: Floats, sparsity: float) -> int:
    """Return the rank of Eq. 2 for an (m, N) covariance factor, plus as many extra modes as the sparsity allows."""
    variances, _ = principal_axes(factor.T @ factor)
    pca_rank = int(np.searchsorted(np.cumsum(variances), EXPLAINED_VARIANCE * variances.sum())) + 1
    identifiable_rank = int(MAX_MODES_PER_OBSERVED_VALUE * sparsity * len(factor))
    return max(pca_rank, min(pca_rank + EXTRA_MODES, identifiable_rank))


def _max_rank(samples: Floats, domain: Domain, part_count: int) -> int:
    """Return the largest rank that virtual samples can have. A part that stays in place has only N − 1 modes."""
    values = samples[0].size
    if domain.parts is not None:
        return min(values, (len(samples) - 1) * len(np.unique(domain.parts)))
    if part_count == 1:
        return min(values, len(samples) - 1)
    return values


def _default_sample_count(rank: int, sparsity: float) -> int:
    observations = max(MIN_OBSERVATIONS, MIN_OBSERVATIONS_PER_MODE * rank)
    return round(observations / min(max(sparsity, MIN_COUNTED_SPARSITY), MAX_COUNTED_SPARSITY))


def _sum_of_squares(matrix: Floats) -> float:
    """Return the squared Frobenius norm, summed in double precision and without a copy of the matrix."""
    return float(np.einsum("ij,ij->", matrix, matrix, dtype=float))


# Incomplete cases


def extrapolate_missing_points(samples: Floats, domain: Domain) -> Floats:
    """Return (N, points, dims) samples in which each gap continues the case's offset from the mean smoothly.

    If each point used only the cases that observed it, the mean and the modes would have a step wherever a scan ends.
    The mean depends on the extrapolated points too, so the two are updated in turn.
    """
    is_missing = np.isnan(samples[..., 0])
    if not is_missing.any():
        return samples
    mean = observed_mean(samples)
    sites = domain.sites(mean)
    incomplete_cases = np.flatnonzero(is_missing.any(axis=1))
    case_weights = [_extrapolation_weights(sites, is_missing[case]) for case in incomplete_cases]

    filled = np.where(is_missing[..., None], mean, samples)
    for _ in range(EXTRAPOLATION_ITERATIONS):
        for case, weights in zip(incomplete_cases, case_weights, strict=True):
            gap = is_missing[case]
            filled[case, gap] = mean[gap] + weights @ (filled[case] - mean)
        mean = filled.mean(axis=0)
    return filled


def _extrapolation_weights(sites: Floats, is_missing: Bools) -> sparse.csr_array:
    """Return (missing points, points) weights for inverse distance weighting of the observed (points, d) sites.

    A weight falls with the fourth power of the distance. To keep the matrix sparse, each missing point uses its
    nearest observed points, then its nearest in a random eighth of them, then in an eighth of those, and so on.
    """
    observed = np.random.default_rng(0).permutation(np.flatnonzero(~is_missing))
    min_distance = MIN_RELATIVE_DISTANCE * np.ptp(sites, axis=0).max() or 1.0
    level_count = 1 + int(np.log(len(observed)) / np.log(EXTRAPOLATION_NEIGHBOURS))
    level_columns = []
    level_weights = []
    for stride in EXTRAPOLATION_NEIGHBOURS ** np.arange(level_count):
        subset = observed[::stride]
        neighbour_count = min(EXTRAPOLATION_NEIGHBOURS, len(subset))
        distances, nearest = KDTree(sites[subset]).query(sites[is_missing], range(1, neighbour_count + 1))
        squared_distances = distances**2
        if stride > 1:
            # A point of a subset stands for `stride` points around it, so it must not dominate by being very near.
            squared_distances += distances[:, -1:] ** 2
        level_columns.append(subset[nearest])
        level_weights.append(stride / (squared_distances + min_distance**2) ** 2)

    weights = np.hstack(level_weights)
    weights /= weights.sum(axis=1, keepdims=True)
    columns = np.hstack(level_columns)
    row_starts = np.arange(0, weights.size + 1, weights.shape[1])
    return sparse.csr_array((weights.ravel(), columns.ravel(), row_starts), shape=(len(weights), len(sites)))
