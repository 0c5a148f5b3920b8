"""The mean of a few fields, less what it owes to single cases.

Each part that is taken from the plain mean shrinks by the share of its energy that chance explains (James and Stein).
What all cases have in common is therefore kept, and with many cases the plain mean returns.
"""

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.factor import principal_axes
from shapemc.models.local.layout import CHUNK, Layout, gaussians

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
