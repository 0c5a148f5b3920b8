"""Splitting the differences between cases into spatial scales.

Organs differ mostly in broad ways, and those hide a local difference from a test at each point. A band-pass filter
removes the broad part: it smooths the values at one width, and subtracts them smoothed at twice that width.

The smoothing is local linear regression with Gaussian weights (Cleveland 1979). Unlike a weighted mean, it keeps a
linear function exactly, even at an edge. So a stretch of the whole organ leaves almost nothing in the filtered values.
A scale is named by the smaller of its two widths, which are the standard deviations of the Gaussians.
"""

import math

import numpy as np

from shapemc.arrays import Floats, Ints
from shapemc.geometry.closest_points import kd_tree

# The widths of the Gaussians, as shares of a structure's root mean square radius: 18, 36, 73 and 146 mm for a lung.
# They were chosen by the power to find bumps that were planted in real lungs (benchmarks/group_tests.py).
WIDTHS = (0.2, 0.4, 0.8, 1.6)

# A neighbour's weight is multiplied by exp(-NORMAL_CONCENTRATION * (1 - cos(angle between the normals))).
# This keeps apart the two sides of a thin edge, which are close in space. It was chosen with the widths.
NORMAL_CONCENTRATION = 1.0

# A structure with more points is summarized by this many before smoothing, so that the time is linear in the points.
# Their spacing on a lung is 7 mm, which is under half of the smallest width.
MAX_SOURCES = 2000

# The ridge penalty on the slopes, relative to the squared width. It keeps the regression solvable on a flat surface.
SLOPE_PENALTY = 0.01

# A weight below exp(MIN_EXPONENT) does not matter. Smaller ones would become subnormal numbers, which are slow.
MIN_EXPONENT = -50

CHUNK_POINTS = 1024  # The weights of this many points are held at once.


def band_pass(offsets: Floats, sites: Floats, normals: Floats | None, radius: float) -> tuple[Floats, Floats]:
    """Return one structure's offsets at each scale.

    Args:
        offsets: (N, points, dims) each case's difference from the mean, in mm.
        sites: (points, d) where the offsets lie, in mm.
        normals: (points, 3) unit normals, if the sites lie on a surface.
        radius: the structure's root mean square radius, in mm.

    Returns:
        The (scales, N, points, dims) band-passed offsets, and the (scales,) widths in mm.
    """
    case_count, point_count, dims = offsets.shape
    sites = ((sites - sites.mean(axis=0)) / radius).astype(np.float32)
    normals = np.zeros((point_count, 3), np.float32) if normals is None else normals.astype(np.float32)
    values = offsets.swapaxes(0, 1).reshape(point_count, -1).astype(np.float32)
    sources, sums, counts = _summarize(values, sites, normals)

    squared_lengths = (sites**2).sum(axis=1)
    smoothed = np.empty((len(WIDTHS), *values.shape), np.float32)
    for start in range(0, point_count, CHUNK_POINTS):
        rows = slice(start, start + CHUNK_POINTS)
        squared_distances = squared_lengths[rows, None] + squared_lengths[sources] - 2 * sites[rows] @ sites[sources].T
        normal_term = NORMAL_CONCENTRATION * (normals[rows] @ normals[sources].T - 1)
        for index, width in enumerate(WIDTHS):
            exponents = normal_term - squared_distances / (2 * width**2)
            weights = np.exp(exponents.clip(MIN_EXPONENT, None))
            smoothed[index, rows] = _regression_weights(weights, sites[rows], sites[sources], counts, width) @ sums

    bands = smoothed[:-1] - smoothed[1:]
    return bands.reshape(len(bands), point_count, case_count, dims).swapaxes(1, 2), radius * np.array(WIDTHS[:-1])


def _summarize(values: Floats, sites: Floats, normals: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the indices of at most `MAX_SOURCES` points, and the sum and the number of the values nearest to each."""
    sources = np.arange(0, len(sites), math.ceil(len(sites) / MAX_SOURCES))
    if len(sources) == len(sites):
        return sources, values, np.ones(len(sites), np.float32)
    places = np.hstack([sites, WIDTHS[0] * normals])
    nearest_source = kd_tree(places[sources]).query(places)[1]
    sums = np.zeros((len(sources), values.shape[1]), np.float32)
    np.add.at(sums, nearest_source, values)
    return sources, sums, np.bincount(nearest_source, minlength=len(sources)).astype(np.float32)


def _regression_weights(weights: Floats, sites: Floats, source_sites: Floats, counts: Floats, width: float) -> Floats:
    """Return the (n, sources) factors that give the value at each of n sites of its own weighted linear fit.

    With the regressors x = (1, position), the value at a site is xᵀ (Σ w xₛ xₛᵀ)⁻¹ Σ w xₛ yₛ over the sources s.
    """
    regressors = np.insert(sites, 0, 1, axis=1)
    source_regressors = np.insert(source_sites, 0, 1, axis=1)
    size = regressors.shape[1]
    products = np.einsum("s,si,sj->sij", counts, source_regressors, source_regressors).reshape(len(counts), -1)
    moments = (weights @ products).reshape(len(sites), size, size)
    slopes = np.arange(1, size)
    moments[:, slopes, slopes] += SLOPE_PENALTY * width**2 * moments[:, :1, 0]
    solutions = np.linalg.solve(moments, regressors[:, :, None])[:, :, 0]
    return weights * (solutions @ source_regressors.T)
