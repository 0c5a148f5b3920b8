"""Predicting the points that a case's scan did not reach."""

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.geometry.alignment import observed_mean
from shapemc.models.domain import Domain
from shapemc.models.local.covariance import Kernel
from shapemc.models.local.features import Fields
from shapemc.models.local.layout import PROBES, Layout, spread_out
from shapemc.models.local.tuning import tune
from shapemc.progress import Progress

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
