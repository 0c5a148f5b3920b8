"""From training samples to the modes of their tuned covariance."""

from dataclasses import replace

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.geometry.alignment import Align, procrustes
from shapemc.models.domain import Domain
from shapemc.models.factor import model_from_factor
from shapemc.models.local.features import Fields
from shapemc.models.local.layout import Layout
from shapemc.models.local.mean import steadied_mean
from shapemc.models.local.modes import MOST_MODES, factor_of
from shapemc.models.local.tuning import tune
from shapemc.models.local.unseen import filled
from shapemc.models.model import Model
from shapemc.models.pose import remove, removed_poses
from shapemc.progress import Progress, silent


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
        mean, saved = steadied_mean(samples, layout)
        variance *= 1 - saved
    fields = Fields(samples, np.arange(len(samples)), layout, learned, mean)
    factor, rest = factor_of(kernel, fields, layout, most + poses.shape[2], progress)
    remove(poses, factor)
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
