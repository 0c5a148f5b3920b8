"""Missing landmarks that were written as 0, 0, 0.

`io.points` recognizes most placeholders from their own file. One point at the origin needs the other cases: it is a
real landmark if the cases were moved so that this landmark lies there, and a placeholder if theirs lies elsewhere.
"""

from dataclasses import replace

import numpy as np

from shapemc.arrays import lengths
from shapemc.cases.cached_case import CachedCase

# The other cases' landmark lies elsewhere if it is this far from the origin, as a share of their size. This was set by
# trial during development.
MIN_DISTANCE_FROM_ORIGIN = 0.2


def without_origin_placeholders(cases: list[CachedCase]) -> list[CachedCase]:
    """Return the cases, with each placeholder at the origin marked as not observed. Meshes have no placeholders."""
    landmark_sets = [case for case in cases if not case.has_surfaces and case.summary.faces is None]
    results = []
    for case in cases:
        points = case.summary.points.copy()
        at_origin = np.flatnonzero(~points.any(axis=1) & (case in landmark_sets))
        for index in at_origin:
            others = [other.summary for other in landmark_sets if other.summary.points.shape == points.shape]
            distances = np.array([lengths(other.points[index]) / other.size for other in others if other.size > 0])
            distances = distances[distances > 0]  # This leaves out NaN, and the cases with the same placeholder.
            if len(distances) and np.median(distances) > MIN_DISTANCE_FROM_ORIGIN:
                points[index] = np.nan
        if len(at_origin):
            observed = np.isfinite(points[:, 0]) & np.asarray(case.summary.observed)
            results.append(replace(case, summary=replace(case.summary, points=points, observed=observed)))
        else:
            results.append(case)
    return results
