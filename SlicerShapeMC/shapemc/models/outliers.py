"""How each case of a cohort differs from the others."""

import numpy as np

from shapemc.arrays import Floats, dots, lengths
from shapemc.geometry.alignment import procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.models.cohort import Cohort

_DEEP = 0.1  # of the structure's size: a dent is at least this deep
_RARE = 4.0  # and this many times deeper than the others vary there


def unusualness(cohort: Cohort) -> Floats:
    """(N,) each case's distance from the mean shape, without pose and size, over the cohort's median distance."""
    aligned = procrustes(cohort.samples, "similarity")
    counts = np.isfinite(aligned).sum(axis=0).clip(1)
    distances = np.sqrt(np.nanmean(lengths(aligned - np.nansum(aligned, axis=0) / counts) ** 2, axis=1))
    return distances / max(np.median(distances), 1e-12)


def missing_volumes(cohort: Cohort) -> Floats:
    """(N,) the mm³ of each case's dents: places that lie far inside where their surroundings put them."""
    faces = cohort.domain.faces
    if faces is None or len(cohort) < 3:
        return np.full(len(cohort), np.nan)
    aligned = procrustes(cohort.shapes, "similarity")
    usual = Mesh(np.median(aligned, axis=0), faces)
    offsets = (aligned - usual.points).transpose(1, 0, 2)
    smooth, walk = offsets.reshape(len(offsets), -1), usual.adjacency / usual.adjacency.sum(axis=1).clip(1)[:, None]
    for _ in range(60):
        smooth = walk @ smooth
    depths = dots(smooth.reshape(offsets.shape) - offsets, usual.point_normals[:, None]).T
    spread = 1.48 * np.median(np.abs(depths), axis=0)
    size = np.sqrt(usual.points.var(axis=0).sum())
    return (depths * (cohort.observed & (depths > np.maximum(_DEEP * size, _RARE * spread)))) @ usual.point_areas
