"""Splitting the differences between cases into spatial scales.

Organs differ mostly in broad ways, and those hide a local difference from a test at each point. A difference of
Gaussians removes the broad part: it smooths the values at one width, and subtracts them smoothed at twice that width.
A scale is named by the smaller of its two widths, which are standard deviations.
"""

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.closest_points import kd_tree

# The widths of the Gaussians, as shares of a structure's root mean square radius: 15, 30, 60 and 120 mm for a lung.
# They were chosen by the power to find bumps that were planted in real lungs (benchmarks/group_tests.py).
WIDTHS = (1 / 6, 1 / 3, 2 / 3, 4 / 3)

# A neighbour's weight is multiplied by exp(-NORMAL_CONCENTRATION * (1 - cos(angle between the normals))).
# This keeps apart the two sides of a thin edge, which are close in space. It was chosen with the widths.
NORMAL_CONCENTRATION = 2.0

# A structure with more points is summarized by this many before smoothing, so that the time is linear in the points.
# Their spacing on a lung is 7 mm, which is half of the smallest width.
MAX_SOURCES = 2000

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
    widths = radius * np.array(WIDTHS)
    sites = sites - sites.mean(axis=0)
    normals = np.zeros((point_count, 3)) if normals is None else normals

    # The last column sums the weights, by which the smoothed values are divided.
    values = np.column_stack([offsets.swapaxes(0, 1).reshape(point_count, -1), np.ones(point_count)])
    sources = np.arange(0, point_count, -(-point_count // MAX_SOURCES))
    if len(sources) < point_count:
        places = np.hstack([sites, widths[0] * normals])
        nearest_source = kd_tree(places[sources]).query(places)[1]
        sums = np.zeros((len(sources), values.shape[1]))
        np.add.at(sums, nearest_source, values)
        values = sums
    values = values.astype(np.float32)
    sites = sites.astype(np.float32)
    normals = normals.astype(np.float32)
    squared_lengths = (sites**2).sum(axis=1)

    smoothed = np.empty((len(widths), point_count, case_count * dims), np.float32)
    for start in range(0, point_count, CHUNK_POINTS):
        rows = slice(start, start + CHUNK_POINTS)
        squared_distances = squared_lengths[rows, None] + squared_lengths[sources] - 2 * sites[rows] @ sites[sources].T
        normal_term = NORMAL_CONCENTRATION * (normals[rows] @ normals[sources].T - 1)
        for index, width in enumerate(widths.tolist()):
            exponents = normal_term - squared_distances / (2 * width**2)
            # Weights below exp(-50) do not matter, and would be subnormal numbers, which are slow.
            weighted_sums = np.exp(exponents.clip(-50, None)) @ values
            smoothed[index, rows] = weighted_sums[:, :-1] / weighted_sums[:, -1:]

    bands = smoothed[:-1] - smoothed[1:]
    return bands.reshape(len(bands), point_count, case_count, dims).swapaxes(1, 2), widths[:-1]
