"""Learning the local model: from training samples to the modes of their tuned covariance (docs/methods/local.md).

1. If cases are incomplete, predict their missing points by Gaussian process regression, and align them again.
2. Choose the weights of the covariance (`covariance.py`) by leave-one-out likelihood (`tuning.py`).
3. For a field, shrink the parts of the mean that chance explains (James and Stein).
4. Compute a low-rank factor of the covariance by the Nyström method, in time and memory linear in the points.
5. Remove the pose from the factor, and decompose it into modes.
6. Scale the variances and the noise so that they add up to the expected variance of a new case.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr

from shapemc.arrays import Bools, Floats
from shapemc.geometry.affine import Align, observed_mean, procrustes
from shapemc.models.domain import Domain
from shapemc.models.local.covariance import (
    POINTS_PER_CHUNK,
    PROBE_POINTS,
    Covariance,
    FeatureSource,
    Layout,
    anchors_for_values,
    farthest_point_sample,
    gaussian_kernels,
)
from shapemc.models.local.tuning import tune_covariance
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor, principal_axes
from shapemc.models.pose import remove_poses, removed_poses
from shapemc.parallel import threaded_map
from shapemc.progress import Progress, no_progress

# All settings in this module were set by trial during development, on the data sets that docs/benchmarks.md names.
MAX_MODES = 200  # unless the user asks for more

# Predicting missing points.
PREDICTION_PASSES = 2  # over all incomplete cases
PREDICTION_GROUPS = 8  # The cases of one group are predicted together, from the cases outside it.
KNOWN_VALUES = 500  # A prediction uses about this many observed values of its case.

# Shrinking the mean of a field.
WAVE_KERNEL_WEIGHTS = np.array([1, 1, 0.2, 0.02, 0.002], np.float32)  # They only order the waves, smooth to rough.
UNSHRUNK_WAVES = 8  # The smoothest waves stay as they are. The bands after them hold 8, 16, 32, ... waves.
WAVE_RIDGE = 1e-6  # As a fraction of the largest eigenvalue. It keeps the interpolation of rough waves stable.
NORM_FLOOR = 0.25  # As a fraction of the mean norm of the fields.
TINY_ENERGY = 1e-100  # It prevents a division by zero, and is negligible in any unit.

# The Nyström method.
OVERSAMPLED_MODES = 30  # Extra modes make the leading ones more accurate.
LARGE_POINTS_PER_PROBE = 2  # A domain with more points than this for each probe counts as large.
LARGE_ANCHOR_VALUES_PER_MODE = 4  # A large domain uses only this many anchor values for each mode,
LARGE_MIN_ANCHOR_VALUES = 400  # but at least this many in all.
MAX_FLOAT64_VALUES = 100_000  # With more values in a case, the basis is float32.
POINTS_PER_TASK = 1024
RESIDUAL_POINTS = 128  # The variance that the factor misses is estimated at about this many points.


def learn_local(
    samples: Floats,
    domain: Domain,
    rank: int | None,
    *,
    align: Align = "none",
    seed: int = 0,
    learned: bool = True,
    progress: Progress = no_progress,
) -> Model:
    """Return the local model of aligned samples.

    Args:
        samples: (N, points, dims), with NaN for points that were not observed.
        domain: the domain of the samples.
        rank: the largest number of modes. By default the modes above the white noise, and at most `MAX_MODES`.
        align: the pose that was removed from the samples.
        seed: for the random subsets of points and cases.
        learned: whether the covariance uses the offsets of the cases. Without them it is the method "prior".
        progress: called during the slow steps.
    """
    rng = np.random.default_rng(seed)
    observed = ~np.isnan(samples[..., 0])
    if not observed.all():
        samples = _predict_missing_points(samples, domain, rng, learned, progress)
        samples = procrustes(samples, align)  # A pose that was fitted to part of a case is not that of the whole.

    max_rank = rank or MAX_MODES
    mean = samples.mean(axis=0)
    layout = Layout.from_mean(mean, domain, rng, max_rank)
    poses = removed_poses(samples, domain)
    covariance = tune_covariance(samples, observed, layout, poses, rng, learned)

    new_case_variance = _new_case_variance(samples, observed, mean)
    if learned and not layout.is_shape:  # The fine detail of a mean shape is anatomy, so it is not shrunk.
        mean, error_reduction = _shrunk_mean(samples, layout)
        new_case_variance *= 1 - error_reduction

    source = FeatureSource(samples, np.arange(len(samples)), layout, learned, mean)
    factor, noise = nystrom_factor(covariance, source, layout, max_rank + poses.shape[2], progress)
    remove_poses(poses, factor)
    model = model_from_factor(mean, factor, domain, max_rank, noise, reuse=True)
    if rank is None:
        modes_above_noise = int((model.variances > covariance.nugget).sum())
        model = model.truncate(max(modes_above_noise, 1))

    scale = new_case_variance / (model.variances.sum() + model.noise * mean.size)
    model = replace(model, variances=scale * model.variances, noise=float(scale * model.noise))
    return replace(model, scores=model.coefficients(samples))


def _new_case_variance(samples: Floats, observed: Bools, mean: Floats) -> float:
    """Return the expected squared distance of a new case from the mean, estimated from the observed points.

    It is (N + 1) / N times the unbiased sample variance, because the mean of N cases has an error of its own.
    """
    squared_distances = np.zeros(len(mean))
    for sample, is_observed in zip(samples, observed, strict=True):  # One case at a time needs little memory.
        squared_distances += np.where(is_observed, ((sample - mean) ** 2).sum(axis=1), 0)
    biased_variance = float(np.sum(squared_distances / observed.sum(axis=0)))
    return biased_variance * (len(samples) + 1) / (len(samples) - 1)


# Step 1: predicting missing points


def _predict_missing_points(
    samples: Floats, domain: Domain, rng: np.random.Generator, learned: bool, progress: Progress
) -> Floats:
    """Return (N, points, dims) samples in which each NaN point is predicted from its case and from the other cases."""
    observed = ~np.isnan(samples[..., 0])
    mean = observed_mean(samples)
    filled = np.where(observed[..., None], samples, mean)
    layout = Layout.from_mean(mean, domain, rng)
    no_poses = np.zeros((*mean.shape, 0))
    covariance = tune_covariance(filled, observed, layout, no_poses, rng, learned)
    observed_counts = observed.sum(axis=1)
    incomplete_cases = np.flatnonzero(observed_counts < len(mean))

    # The mean has a step wherever a scan ends. So the first prediction deforms the mean of the most complete cases.
    mean = filled[observed_counts == observed_counts.max()].mean(axis=0)
    process = _GaussianProcess(mean, covariance, FeatureSource(mean[None], np.arange(1), layout, learned), layout)
    for case in incomplete_cases:
        process.fill_in(filled[case], observed[case], rng)

    groups = np.array_split(incomplete_cases, min(PREDICTION_GROUPS, len(incomplete_cases)))
    schedule = groups * PREDICTION_PASSES
    for done, group in enumerate(schedule):
        progress("Completing cut-off cases", done, len(schedule))
        other_cases = np.delete(np.arange(len(filled)), group)  # A case's own prediction would only confirm itself.
        mean = filled[other_cases].mean(axis=0)
        process = _GaussianProcess(mean, covariance, FeatureSource(filled, other_cases, layout, learned), layout)
        for case in group:
            process.fill_in(filled[case], observed[case], rng)
    progress("Completing cut-off cases", len(schedule), len(schedule))
    return filled


@dataclass(frozen=True, eq=False)
class _GaussianProcess:
    """A (points, dims) mean with the full covariance function, before that is reduced to modes."""

    mean: Floats
    covariance: Covariance
    source: FeatureSource
    layout: Layout

    def fill_in(self, sample: Floats, observed: Bools, rng: np.random.Generator) -> None:
        """Overwrite the points of a (points, dims) sample that are not `observed` with their conditional mean."""
        candidates = rng.permutation(np.flatnonzero(observed))[:PROBE_POINTS]
        known_count = KNOWN_VALUES // sample.shape[1] + 1
        known = candidates[farthest_point_sample(self.layout.sites[candidates], known_count)]
        known_features = self.source.at(known)

        # The conditional mean at x is mean(x) + K(x, known) @ (K(known, known) + nugget · I)⁻¹ @ residuals.
        known_covariance = self.covariance.matrix(known_features, known_features).astype(float)
        known_covariance[np.diag_indices_from(known_covariance)] += self.covariance.nugget
        residuals = (sample[known] - self.mean[known]).T.reshape(-1, 1)
        weights = np.linalg.solve(known_covariance, residuals)

        missing = np.flatnonzero(~observed)
        for points in np.array_split(missing, len(missing) // PROBE_POINTS + 1):
            offsets = self.covariance.multiply(self.source.at(points), known_features, weights)
            sample[points] = self.mean[points] + offsets[..., 0]


# Step 3: shrinking the mean of a field


def _shrunk_mean(samples: Floats, layout: Layout) -> tuple[Floats, float]:
    """Return a (points, dims) estimate of the mean of fields, and the fraction by which it is nearer to a new case.

    The (N, points, dims) fields are expanded in waves, the eigenvectors of a smooth kernel at the anchors. Each band
    of waves in the mean shrinks by the fraction of its energy that sampling error explains, as in the James-Stein
    estimator. What all cases share is therefore kept, and with many cases the result is the plain mean.
    """
    count = len(samples)
    sites = layout.sites.astype(np.float32)
    anchor_sites = sites[layout.anchors]
    eigenvalues, waves = principal_axes(_wave_kernel(anchor_sites, anchor_sites).astype(float))
    amplitudes = waves.T @ samples[:, layout.anchors]  # (N, waves, dims)
    new_case_variance = amplitudes.var(axis=0, ddof=1).sum() * (count + 1) / count
    case_weights = _equalizing_weights(amplitudes.reshape(count, -1))
    amplitudes *= case_weights[:, None, None]

    mean_amplitudes = amplitudes.mean(axis=0)
    energies = (mean_amplitudes**2).sum(axis=1) + TINY_ENERGY
    sampling_variances = (_orthogonal_to_mean(amplitudes) ** 2).sum(axis=(0, 2)) / (count * (count - 1))
    _, bands = np.frexp(np.arange(len(energies)) // UNSHRUNK_WAVES)  # The binary exponent numbers the octaves.
    band_shrinkage = np.minimum(np.bincount(bands, sampling_variances) / np.bincount(bands, energies), 1)
    band_shrinkage[0] = 0
    shrinkage = band_shrinkage[bands]

    # The part to subtract is known at the anchors, and the kernel interpolates it to all points.
    regularized_eigenvalues = eigenvalues + WAVE_RIDGE * eigenvalues[0]
    interpolation_weights = waves @ (mean_amplitudes * (shrinkage / regularized_eigenvalues)[:, None])
    mean = np.tensordot(case_weights / count, samples, 1)
    for start in range(0, len(mean), POINTS_PER_CHUNK):
        rows = slice(start, start + POINTS_PER_CHUNK)
        mean[rows] -= _wave_kernel(sites[rows], anchor_sites) @ interpolation_weights

    # This is Stein's unbiased estimate of how much the shrinkage lowers the squared error.
    error_reduction = np.sum(2 * shrinkage * sampling_variances - shrinkage**2 * energies)
    return mean, float(error_reduction / (new_case_variance or np.inf))


def _wave_kernel(a: Floats, b: Floats) -> Floats:
    """Return the (n, m) smooth kernel between (n, d) and (m, d) sites."""
    return np.tensordot(WAVE_KERNEL_WEIGHTS, gaussian_kernels(a, b), 1)


def _equalizing_weights(fields: Floats) -> Floats:
    """Return (N,) weights with which weak and strong (N, values) fields contribute alike to their mean.

    Otherwise one deep breath would decide the pattern of the mean. The weights move away from 1 only as far as
    sampling error explains the difference that they make.
    """
    # Weight each field by its inverse norm. The floor keeps a nearly motionless case, which is mostly noise,
    # from getting a huge weight.
    norms = np.linalg.norm(fields, axis=1)
    inverse_norms = 1 / (np.hypot(norms, NORM_FLOOR * norms.mean()) + TINY_ENERGY)

    # Scale the weights so that the weighted sum is as near as possible to the plain sum, and keeps its strength.
    weighted_sum = inverse_norms @ fields
    full_weights = inverse_norms * (fields.sum(axis=0) @ weighted_sum) / (weighted_sum @ weighted_sum + TINY_ENERGY)
    weight_changes = full_weights - 1

    change_by_chance = np.sum((weight_changes[:, None] * _orthogonal_to_mean(fields)) ** 2)
    actual_change = np.sum((weight_changes @ fields) ** 2)
    return 1 + weight_changes * min(change_by_chance / (actual_change + TINY_ENERGY), 1)


def _orthogonal_to_mean(fields: Floats) -> Floats:
    """Return (N, ...) fields less their projections on their mean. A scaled copy of the mean then becomes zero."""
    mean = fields.mean(axis=0)
    products = np.tensordot(fields, mean, mean.ndim)
    return fields - np.multiply.outer(products, mean) / (np.sum(mean**2) + TINY_ENERGY)


# Step 4: the Nyström method


def nystrom_factor(
    covariance: Covariance, source: FeatureSource, layout: Layout, rank: int, progress: Progress
) -> tuple[Floats, float]:
    """Return a (points * dims, about `rank` or more) factor of the covariance, and the variance of a value it misses.

    The Nyström method approximates K by K(·, anchors) K(anchors, anchors)⁻¹ K(anchors, ·). If W Wᵀ is that inverse,
    then K(·, anchors) W is a factor.
    """
    points = len(layout.sites)
    anchors = source.at(layout.anchors)
    dims = anchors.mean.shape[1]
    is_large = points > LARGE_POINTS_PER_PROBE * len(layout.probes)
    if is_large:  # The time for each point grows with the number of anchors, so use only as many as the rank needs.
        anchor_values = max(LARGE_ANCHOR_VALUES_PER_MODE * rank, LARGE_MIN_ANCHOR_VALUES)
        anchors = source.at(layout.anchors[: anchors_for_values(anchor_values, dims)])
    whitening = _whitening_matrix(covariance.matrix(anchors, anchors), dims, max(rank, MAX_MODES) + OVERSAMPLED_MODES)
    if is_large:  # Find the leading modes at the probes first, so that the other modes never take memory.
        probe_factor = np.concatenate(covariance.multiply(source.at(layout.probes), anchors, whitening), dtype=float)
        _, leading_axes = principal_axes(probe_factor.T @ probe_factor, rank)
        whitening = whitening @ leading_axes

    precision = np.float32 if points * dims > MAX_FLOAT64_VALUES else float
    factor: Floats = np.empty((points, dims, whitening.shape[1]), precision)

    def compute_rows(start: int) -> int:
        rows = slice(start, start + POINTS_PER_TASK)
        factor[rows] = covariance.multiply(source.at(rows), anchors, whitening)
        return min(start + POINTS_PER_TASK, points)

    for done in threaded_map(compute_rows, range(0, points, POINTS_PER_TASK)):
        progress("Computing the modes", done, points)

    subset = layout.probes[:: len(layout.probes) // RESIDUAL_POINTS + 1]
    exact_variance = np.trace(covariance.matrix(source.at(subset), source.at(subset)))
    missed_variance = (exact_variance - np.sum(factor[subset] ** 2)) / (len(subset) * dims)
    return factor.reshape(points * dims, -1), covariance.nugget + max(float(missed_variance), 0.0)


def _whitening_matrix(anchor_covariance: Floats, dims: int, rank: int) -> Floats:
    """Return about `rank` columns W that span the leading modes of the anchors' covariance C, with Wᵀ C W = I.

    The columns of C that belong to the first anchors are one step of subspace iteration. One step is enough,
    because those anchors are evenly spaced.
    """
    size = len(anchor_covariance)
    first_columns = anchor_covariance.reshape(size, dims, -1)[..., : rank // dims + 1].reshape(size, -1)
    subspace, _ = qr(first_columns, mode="economic")
    eigenvalues, eigenvectors = principal_axes(subspace.T @ anchor_covariance @ subspace)
    return subspace @ (eigenvectors / np.sqrt(eigenvalues))
