"""From training samples to the modes of their tuned covariance, in time and memory linear in the points."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.geometry.alignment import Align, procrustes
from shapemc.models.domain import Domain
from shapemc.models.factor import model_from_factor, principal_axes
from shapemc.models.local.covariance import Features, Kernel
from shapemc.models.local.layout import Layout
from shapemc.models.local.mean import smoothed_mean
from shapemc.models.local.tuning import tune
from shapemc.models.local.unseen import filled
from shapemc.models.model import Model
from shapemc.models.pose import remove, removed_poses
from shapemc.progress import Progress, silent

MOST_MODES = 200  # unless more are asked for
SPARE_MODES = 30
SINGLE_PRECISION_VALUES = 100_000
STRIDE = 1024
MOST_THREADS = 4


def learn_local(
    samples: Floats,
    domain: Domain,
    rank: int | None,
    *,
    align: Align = "none",
    seed: int = 0,
    learned: bool = True,
    progress: Progress = silent,
) -> Model:
    """Learn from aligned (N, points, dims) samples, which may hold NaN. Unless `learned`, give the prior alone.

    By default the model keeps the modes that stand above its noise, and at most `MOST_MODES`.
    """
    rng = np.random.default_rng(seed)
    observed = ~np.isnan(samples[..., 0])
    if not observed.all():  # a pose that was fitted to part of a case is not the pose of the whole
        samples = procrustes(filled(samples, domain, rng, learned, progress), align)
    mean, most = samples.mean(axis=0), rank or MOST_MODES
    layout, poses = Layout.of(mean, domain, rng, most), removed_poses(samples, domain)
    kernel = tune(samples, observed, layout, poses, rng, learned)
    variance = _new_case_variance(samples, observed, mean)
    if learned and not layout.is_shape:  # a shape's fine detail comes from its anatomy, not from chance
        mean, saved = smoothed_mean(samples, layout)
        variance *= 1 - saved
    factor, rest = _factor(kernel, Features.of(samples, mean, layout, learned), layout, most + poses.shape[2], progress)
    remove(poses, factor)
    model = model_from_factor(mean, factor, domain, most, rest)
    if rank is None:
        model = model.truncate(max(int((model.variances > kernel.nugget).sum()), 1))
    scale = variance / (model.variances.sum() + model.noise * mean.size)
    model = replace(model, variances=scale * model.variances, noise=float(scale * model.noise))
    return replace(model, scores=model.coefficients(samples))


def _factor(kernel: Kernel, features: Features, layout: Layout, rank: int, progress: Progress) -> tuple[Floats, float]:
    """Nyström's (points * dims, ≥ rank) factor of the covariance, and the variance of a value that it leaves out."""
    points, dims, _ = features.trend.shape
    anchors = features[layout.anchors]
    values, vectors = principal_axes(kernel(anchors, anchors), max(rank, MOST_MODES) + SPARE_MODES)
    columns = vectors / np.sqrt(values)
    if points > 2 * len(layout.probes):  # find the leading modes first, and spare the memory of the others
        probed = np.concatenate(kernel.apply(features[layout.probes], anchors, columns), dtype=float)
        columns = columns @ principal_axes(probed.T @ probed, rank)[1]
    precision = np.float32 if points * dims > SINGLE_PRECISION_VALUES else float
    factor: Floats = np.empty((points, dims, columns.shape[1]), precision)

    def fill(start: int) -> int:
        factor[start : start + STRIDE] = kernel.apply(features[start : start + STRIDE], anchors, columns)
        return min(start + STRIDE, points)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        for done in threads.map(fill, range(0, points, STRIDE)):
            progress("Computing the modes", done, points)
    few = layout.probes[:: len(layout.probes) // 128 + 1]
    missed = (np.trace(kernel(features[few], features[few])) - np.sum(factor[few] ** 2)) / (len(few) * dims)
    return factor.reshape(points * dims, -1), kernel.nugget + max(float(missed), 0.0)


def _new_case_variance(samples: Floats, observed: Bools, mean: Floats) -> float:
    """The expected squared distance of a new case from this mean, which itself errs by 1/N of the variance."""
    squares = sum(seen * ((sample - mean) ** 2).sum(axis=1) for sample, seen in zip(samples, observed, strict=True))
    return float(np.sum(squares / observed.sum(axis=0))) * (len(samples) + 1) / (len(samples) - 1)
