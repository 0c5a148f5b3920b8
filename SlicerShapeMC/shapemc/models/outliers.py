"""Measures of normal variation, against which an unusual case or an unusual part of a surface is judged."""

import numpy as np

from shapemc.arrays import Floats, lengths
from shapemc.geometry.affine import procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.models.cohort import Cohort
from shapemc.models.model import Model

# The settings of `normal_variability`, all set by trial during development.
MIN_SHAPES = 8  # Random instances make up the number if the model has fewer training cases.
MAX_SHAPES = 20
MIN_RELATIVE_VARIABILITY = 0.5  # As a fraction of the median over all points.


def unusualness(cohort: Cohort) -> Floats:
    """Return the (N,) Procrustes distance of each case from the mean shape, divided by the median of those distances.

    The distance is the root mean square over a case's observed points, after pose and size are removed.
    """
    aligned = procrustes(cohort.samples, "similarity")
    observed_counts = np.isfinite(aligned).sum(axis=0).clip(1)
    mean = np.nansum(aligned, axis=0) / observed_counts
    distances = np.sqrt(np.nanmean(lengths(aligned - mean) ** 2, axis=1))
    return distances / max(np.median(distances), 1e-12)


def normal_variability(model: Model) -> Floats:
    """Return the (points,) standard deviation of the surface normal over the training cases, divided by its median."""
    scores = np.zeros((0, model.rank)) if model.scores is None else model.scores
    # Sorting makes the order of the cases irrelevant, and spreads the chosen ones along the first mode.
    scores = scores[np.argsort(scores[:, 0])]
    scores = scores[:: len(scores) // MAX_SHAPES + 1]
    random_instances = model.sample(MIN_SHAPES)[len(scores) :]

    faces = np.asarray(model.domain.faces)
    normals = [Mesh(shape, faces).point_normals for shape in (*model.instance(scores), *random_instances)]
    deviations = np.sqrt(np.var(normals, axis=0).sum(axis=1))
    return np.maximum(deviations / np.median(deviations), MIN_RELATIVE_VARIABILITY)
