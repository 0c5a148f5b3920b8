"""The mean of a few fields, less the detail that it owes to single cases."""

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.factor import principal_axes
from shapemc.models.local.covariance import CHUNK, gaussians
from shapemc.models.local.layout import Layout

SPECTRUM = np.array([1, 1, 0.2, 0.02, 0.002], np.float32)  # only orders the waves from smooth to rough
KEPT_WAVES = 8


def smoothed_mean(samples: Floats, layout: Layout) -> tuple[Floats, float]:
    """The (points, dims) mean of whole samples, and the share of a new case's squared distance that smoothing saves.

    In each octave of waves the mean shrinks by the share of its energy that chance explains (James and Stein). Detail
    that all cases have in common is therefore kept.
    """
    count, sites = len(samples), layout.sites.astype(np.float32)
    anchors = sites[layout.anchors]
    strengths, waves = principal_axes(np.tensordot(SPECTRUM, gaussians(anchors, anchors), 1).astype(float))
    amounts = waves.T @ samples[:, layout.anchors]
    centre = amounts.mean(axis=0)
    offsets, energy = amounts - centre, (centre**2).sum(axis=1) + 1e-100
    # A deeper or shallower copy of the mean does not roughen it.
    detail = offsets - np.tensordot(offsets, centre, 2)[:, None, None] * centre / energy.sum()
    chance = (detail**2).sum(axis=(0, 2)) / (count * (count - 1))
    octaves = np.frexp(np.arange(len(energy)) // KEPT_WAVES)[1]
    shrink = np.where(
        octaves > 0, np.minimum(np.bincount(octaves, chance) / np.bincount(octaves, energy), 1)[octaves], 0
    )

    pull = waves @ (centre * (shrink / (strengths + 1e-6 * strengths[0]))[:, None])
    mean = samples.mean(axis=0)
    for start in range(0, len(mean), CHUNK):
        mean[start : start + CHUNK] -= (
            np.tensordot(SPECTRUM, gaussians(sites[start : start + CHUNK], anchors), 1) @ pull
        )
    saved = np.sum(2 * shrink * chance - shrink**2 * energy)  # Stein's unbiased estimate
    return mean, float(saved / (np.sum(offsets**2) * (count + 1) / (count * (count - 1)) or np.inf))
