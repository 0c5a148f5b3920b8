"""From training samples to the modes of their tuned covariance."""

from dataclasses import replace

import numpy as np
from scipy.linalg import qr

from shapemc.arrays import Bools, Floats
from shapemc.geometry.affine import Align, observed_mean, procrustes
from shapemc.models.domain import Domain
from shapemc.models.local.covariance import CHUNK, PROBES, Fields, Kernel, Layout, gaussians, spread_out
from shapemc.models.local.tuning import tune
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor, principal_axes
from shapemc.models.pose import remove_poses, removed_poses
from shapemc.parallel import threaded
from shapemc.progress import Progress, no_progress

# The mean of a few fields, less what it owes to single cases.
#
# Each part that is taken from the plain mean shrinks by the share of its energy that chance explains (James and Stein).
# What all cases have in common is therefore kept, and with many cases the plain mean returns.


SPECTRUM = np.array([1, 1, 0.2, 0.02, 0.002], np.float32)  # only orders the waves from smooth to rough
KEPT_WAVES = 8
_TINY = 1e-100


def steadied_mean(samples: Floats, layout: Layout) -> tuple[Floats, float]:
    """The (points, dims) mean of whole samples, and the share of a new case's squared distance that this saves."""
    count, sites = len(samples), layout.sites.astype(np.float32)
    anchors = sites[layout.anchors]
    strengths, waves = principal_axes(np.tensordot(SPECTRUM, gaussians(anchors, anchors), 1).astype(float))
    amounts = waves.T @ samples[:, layout.anchors]
    variance = amounts.var(axis=0, ddof=1).sum() * (count + 1) / count
    weights = _levelling(amounts.reshape(count, -1))
    amounts *= weights[:, None, None]

    centre = amounts.mean(axis=0)
    energy = (centre**2).sum(axis=1) + _TINY
    chance = (_detail(amounts) ** 2).sum(axis=(0, 2)) / (count * (count - 1))
    octaves = np.frexp(np.arange(len(energy)) // KEPT_WAVES)[1]
    shrink = np.minimum(np.bincount(octaves, chance) / np.bincount(octaves, energy), 1)[octaves] * (octaves > 0)

    pull = waves @ (centre * (shrink / (strengths + 1e-6 * strengths[0]))[:, None])
    mean = np.tensordot(weights / count, samples, 1)
    for start in range(0, len(mean), CHUNK):
        rows = slice(start, start + CHUNK)
        mean[rows] -= np.tensordot(SPECTRUM, gaussians(sites[rows], anchors), 1) @ pull
    saved = np.sum(2 * shrink * chance - shrink**2 * energy)  # Stein's unbiased estimate
    return mean, float(saved / (variance or np.inf))


def _levelling(fields: Floats) -> Floats:
    """(N,) factors that give weak and strong (N, values) fields a like say in their mean, and keep its strength."""
    sizes = np.linalg.norm(fields, axis=1)
    even = 1 / (np.hypot(sizes, sizes.mean() / 4) + _TINY)  # a case that hardly moves has little to say
    level = even @ fields
    change = even * (fields.sum(axis=0) @ level) / (level @ level + _TINY) - 1
    chance = np.sum((change[:, None] * _detail(fields)) ** 2)
    return 1 + change * min(chance / (np.sum((change @ fields) ** 2) + _TINY), 1)


def _detail(fields: Floats) -> Floats:
    """(N, ...) fields less their part along the mean: a deeper or shallower copy of the mean does not disturb it."""
    mean = fields.mean(axis=0)
    return fields - np.multiply.outer(np.tensordot(fields, mean, mean.ndim), mean) / (np.sum(mean**2) + _TINY)


# A low-rank factor of the covariance by Nyström's method, in time and memory linear in the points.


MAX_MODES = 200  # unless more are asked for
SPARE_MODES = 30
ANCHORS_ENOUGH = (4, 400)  # anchor values for each mode, and in all
SINGLE_PRECISION_VALUES = 100_000
STRIDE = 1024


def factor_of(kernel: Kernel, fields: Fields, layout: Layout, rank: int, progress: Progress) -> tuple[Floats, float]:
    """A (points * dims, ≥ rank) factor of the covariance, and the variance of a value that it leaves out."""
    anchors, points = fields[layout.anchors], len(layout.sites)
    dims, large = anchors.trend.shape[1], points > 2 * len(layout.probes)
    if large:  # each point costs as much as there are anchors
        anchors = fields[layout.anchors[: max(ANCHORS_ENOUGH[0] * rank, ANCHORS_ENOUGH[1]) // max(dims, 2)]]
    columns = _whitening(kernel(anchors, anchors), dims, max(rank, MAX_MODES) + SPARE_MODES)
    if large:  # find the leading modes first, and spare the memory of the others
        probed = np.concatenate(kernel.apply(fields[layout.probes], anchors, columns), dtype=float)
        columns = columns @ principal_axes(probed.T @ probed, rank)[1]
    precision = np.float32 if points * dims > SINGLE_PRECISION_VALUES else float
    factor: Floats = np.empty((points, dims, columns.shape[1]), precision)

    def fill(start: int) -> int:
        factor[start : start + STRIDE] = kernel.apply(fields[start : start + STRIDE], anchors, columns)
        return min(start + STRIDE, points)

    for done in threaded(fill, range(0, points, STRIDE)):
        progress("Computing the modes", done, points)
    few = layout.probes[:: len(layout.probes) // 128 + 1]
    missed = (np.trace(kernel(fields[few], fields[few])) - np.sum(factor[few] ** 2)) / (len(few) * dims)
    return factor.reshape(points * dims, -1), kernel.nugget + max(float(missed), 0.0)


def _whitening(covariance: Floats, dims: int, rank: int) -> Floats:
    """About `rank` columns W with WᵀCW = 1 that span the leading modes of the anchors' covariance C.

    The first anchors are evenly spread themselves, so subspace iteration from theirs needs a single step.
    """
    span = covariance.reshape(len(covariance), dims, -1)[..., : rank // dims + 1].reshape(len(covariance), -1)
    span = qr(span, mode="economic")[0]
    values, vectors = principal_axes(span.T @ covariance @ span)
    return span @ (vectors / np.sqrt(values))


# Predicting the points that a case's scan did not reach.


ROUNDS = 2
GROUPS = 8
KNOWN_VALUES = 500


def filled(samples: Floats, domain: Domain, rng: np.random.Generator, learned: bool, progress: Progress) -> Floats:
    """The (N, points, dims) samples with each NaN point predicted from the rest and from the other cases."""
    observed, mean = ~np.isnan(samples[..., 0]), observed_mean(samples)
    whole, layout = np.where(observed[..., None], samples, mean), Layout.of(mean, domain, rng)
    kernel = tune(whole, observed, layout, np.zeros((*mean.shape, 0)), rng, learned)
    counts = observed.sum(axis=1)
    cut = np.flatnonzero(counts < len(mean))
    # The mean has a step wherever a scan ends, so the first guess deforms the most complete cases instead.
    mean = whole[counts == counts.max()].mean(axis=0)
    fields = Fields(mean[None], np.arange(1), layout, learned)
    for case in cut:
        _predict(whole[case], observed[case], mean, fields, layout, kernel, rng)
    groups = np.array_split(cut, min(GROUPS, len(cut))) * ROUNDS
    for done, group in enumerate(groups):
        progress("Completing cut-off cases", done, len(groups))
        others = np.delete(np.arange(len(whole)), group)  # a case's own guess would only confirm itself
        mean, fields = whole[others].mean(axis=0), Fields(whole, others, layout, learned)
        for case in group:
            _predict(whole[case], observed[case], mean, fields, layout, kernel, rng)
    progress("Completing cut-off cases", len(groups), len(groups))
    return whole


def _predict(
    sample: Floats, seen: Bools, mean: Floats, fields: Fields, layout: Layout, kernel: Kernel, rng: np.random.Generator
) -> None:
    """Overwrite the unseen points of a (points, dims) sample with their conditional mean."""
    known = rng.permutation(np.flatnonzero(seen))[:PROBES]
    known = known[spread_out(layout.sites[known], KNOWN_VALUES // sample.shape[1] + 1)]
    given, unseen = fields[known], np.flatnonzero(~seen)
    covariance = kernel(given, given).astype(float)
    covariance[np.diag_indices_from(covariance)] += kernel.nugget
    pull = np.linalg.solve(covariance, (sample[known] - mean[known]).T.reshape(-1, 1))
    for points in np.array_split(unseen, len(unseen) // PROBES + 1):
        sample[points] = mean[points] + kernel.apply(fields[points], given, pull)[..., 0]


# From training samples to the modes of their tuned covariance.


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
    """Learn from aligned (N, points, dims) samples, which may hold NaN. Unless `learned`, give the prior alone.

    By default the model keeps the modes that stand above its noise, and at most `MOST_MODES`.
    """
    rng = np.random.default_rng(seed)
    observed = ~np.isnan(samples[..., 0])
    if not observed.all():  # a pose that was fitted to part of a case is not the pose of the whole
        samples = procrustes(filled(samples, domain, rng, learned, progress), align)
    mean, most = samples.mean(axis=0), rank or MAX_MODES
    layout, poses = Layout.of(mean, domain, rng, most), removed_poses(samples, domain)
    kernel = tune(samples, observed, layout, poses, rng, learned)
    variance = _new_case_variance(samples, observed, mean)
    if learned and not layout.is_shape:  # a shape's fine detail comes from its anatomy, not from chance
        mean, saved = steadied_mean(samples, layout)
        variance *= 1 - saved
    fields = Fields(samples, np.arange(len(samples)), layout, learned, mean)
    factor, rest = factor_of(kernel, fields, layout, most + poses.shape[2], progress)
    remove_poses(poses, factor)
    model = model_from_factor(mean, factor, domain, most, rest, reuse=True)
    if rank is None:
        model = model.truncate(max(int((model.variances > kernel.nugget).sum()), 1))
    scale = variance / (model.variances.sum() + model.noise * mean.size)
    model = replace(model, variances=scale * model.variances, noise=float(scale * model.noise))
    return replace(model, scores=model.coefficients(samples))


def _new_case_variance(samples: Floats, observed: Bools, mean: Floats) -> float:
    """The expected squared distance of a new case from this mean, which itself errs by 1/N of the variance."""
    squares = sum(seen * ((sample - mean) ** 2).sum(axis=1) for sample, seen in zip(samples, observed, strict=True))
    return float(np.sum(squares / observed.sum(axis=0))) * (len(samples) + 1) / (len(samples) - 1)
