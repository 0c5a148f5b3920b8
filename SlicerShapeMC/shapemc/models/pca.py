"""Classical principal component analysis."""

import numpy as np

from shapemc.arrays import Floats
from shapemc.geometry.alignment import observed_mean
from shapemc.models.domain import Domain
from shapemc.models.factor import model_from_factor
from shapemc.models.model import Model


def learn_pca(samples: Floats, domain: Domain, rank: int | None) -> Model:
    """The leading modes of the (N, points, dims) samples' covariance; by default all N − 1."""
    mean, factor = sample_factor(samples)
    return model_from_factor(mean, factor, domain, rank)


def sample_factor(samples: Floats) -> tuple[Floats, Floats]:
    """The mean (points, dims) and a (points * dims, N) factor of the sample covariance.

    An unobserved value sits at the mean, and each value keeps the variance of the cases that saw it.
    """
    mean = observed_mean(samples)
    offsets = (samples - mean).reshape(len(samples), -1)
    counts = (~np.isnan(offsets)).sum(axis=0)
    return mean, (np.nan_to_num(offsets) / np.sqrt(np.maximum(counts - 1, 1))).T
