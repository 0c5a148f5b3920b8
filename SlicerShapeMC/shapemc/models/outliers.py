"""How each case of a cohort differs from the others, and where cases differ most."""

import numpy as np

from shapemc.arrays import Floats, lengths
from shapemc.geometry.affine import procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.models.cohort import Cohort
from shapemc.models.model import Model

_CASES = (8, 20)  # the least and most shapes that show how normals vary


def unusualness(cohort: Cohort) -> Floats:
    """(N,) each case's distance from the mean shape, without pose and size, over the cohort's median distance."""
    aligned = procrustes(cohort.samples, "similarity")
    counts = np.isfinite(aligned).sum(axis=0).clip(1)
    distances = np.sqrt(np.nanmean(lengths(aligned - np.nansum(aligned, axis=0) / counts) ** 2, axis=1))
    return distances / max(np.median(distances), 1e-12)


def normal_variability(model: Model) -> Floats:
    """(points,) how much the normal differs between the training cases, relative to the usual point's."""
    scores = np.zeros((0, model.rank)) if model.scores is None else model.scores
    scores = scores[np.argsort(scores[:, 0])][:: len(scores) // _CASES[1] + 1]
    shapes = [*model.instance(scores), *model.sample(_CASES[0])[len(scores) :]]
    normals = [Mesh(shape, np.asarray(model.domain.faces)).point_normals for shape in shapes]
    variety = np.sqrt(np.var(normals, axis=0).sum(axis=1))
    return np.maximum(variety / np.median(variety), 0.5)
