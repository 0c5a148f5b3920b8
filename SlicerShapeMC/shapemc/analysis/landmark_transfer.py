"""Carrying landmarks from one shape to others that are in correspondence with it.

The corresponding points define a thin-plate spline from the source shape to each case (Bookstein 1989). Each landmark
has its own spline, through the points near it and a sample of the others. So a landmark on the surface stays on it,
one inside the organ moves with the surface around it, and the time does not grow with the number of points.
"""

import math

import numpy as np
from scipy.interpolate import RBFInterpolator

from shapemc.arrays import Floats
from shapemc.geometry.closest_points import kd_tree

# The near points cover four rings of a mesh around a landmark. The others fix the spline far from the surface.
NEAR_POINTS = 60
SPREAD_POINTS = 200


def interpolation_weights(source: Floats, landmarks: Floats) -> Floats:
    """Return (n, points) weights that carry (n, dims) landmarks from the (points, dims) source to any other shape."""
    point_count = len(source)
    spread = np.arange(0, point_count, math.ceil(point_count / SPREAD_POINTS))
    nearest = kd_tree(source).query(landmarks, [*range(1, min(NEAR_POINTS, point_count) + 1)])[1]

    # In 3D the thin-plate kernel is the distance itself, which SciPy calls "linear".
    kernel = "linear" if source.shape[1] == 3 else "thin_plate_spline"
    weights = np.zeros((len(landmarks), point_count))
    for index, landmark in enumerate(landmarks):
        knots = np.union1d(nearest[index], spread)
        knots = knots[np.unique(source[knots], axis=0, return_index=True)[1]]  # two knots in one place are singular
        spline = RBFInterpolator(source[knots], np.eye(len(knots)), kernel=kernel, degree=1)
        weights[index, knots] = spline(landmark[None])[0]
    return weights
