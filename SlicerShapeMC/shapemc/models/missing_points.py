"""Continuing incomplete samples, so that a model has no step where one of them ends."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from shapemc.arrays import Bools, Floats
from shapemc.geometry.affine import observed_mean
from shapemc.models.domain import Domain

NEAREST = 8
ROUNDS = 20


def continued(samples: Floats, domain: Domain) -> Floats:
    """(N, points, dims) samples whose NaN points carry on smoothly from the sample's seen offsets from the mean.

    The mean and modes of just the samples that saw each point jump wherever a sample ends; those of these do not.
    """
    gaps = np.isnan(samples[..., 0])
    if not gaps.any():
        return samples
    mean = observed_mean(samples)
    sites = domain.sites(mean)
    extensions = {case: _extension(sites, gap) for case, gap in enumerate(gaps) if gap.any()}
    filled = np.where(gaps[..., None], mean, samples)
    for _ in range(ROUNDS):
        for case, extension in extensions.items():
            filled[case, gaps[case]] = mean[gaps[case]] + extension @ (filled[case] - mean)
        mean = filled.mean(axis=0)
    return filled


def _extension(sites: Floats, gap: Bools) -> sparse.csr_array:
    """(gap points, points) weights that average the seen points by inverse distance to the fourth power.

    Far points are thinned out, and each counts for those that it replaces.
    """
    seen = np.random.default_rng(0).permutation(np.flatnonzero(~gap))
    near = 1e-6 * np.ptp(sites, axis=0).max() or 1.0
    columns, weights = [], []
    for stride in NEAREST ** np.arange(1 + int(np.log(len(seen)) / np.log(NEAREST))):
        few = seen[::stride]
        distances, nearest = KDTree(sites[few]).query(sites[gap], range(1, min(NEAREST, len(few)) + 1))
        columns.append(few[nearest])
        weights.append(stride / (distances**2 + distances[:, -1:] ** 2 * (stride > 1) + near**2) ** 2)
    shares = np.hstack(weights)
    shares /= shares.sum(axis=1, keepdims=True)
    starts = np.arange(0, shares.size + 1, shares.shape[1])
    return sparse.csr_array((shares.ravel(), np.hstack(columns).ravel(), starts), shape=(len(shares), len(sites)))
