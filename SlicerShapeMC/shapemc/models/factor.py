"""From a factor of a covariance to a model, without forming the covariance."""

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.domain import Domain
from shapemc.models.model import Model


def principal_axes(gram: Floats, rank: int | None = None) -> tuple[Floats, Floats]:
    """The eigenvalues (k,) of a Gram matrix that stand clear of rounding, largest first, and their vectors (r, k)."""
    values, vectors = np.linalg.eigh(gram)
    count = int((values > 1e-10 * values[-1]).sum())
    return values[::-1][:count][:rank], np.ascontiguousarray(vectors[:, ::-1][:, :count][:, :rank])


def model_from_factor(mean: Floats, factor: Floats, domain: Domain, rank: int | None, noise: float = 0.0) -> Model:
    """The model with covariance factor @ factor.T, for a (points * dims, r) factor.

    The variance of the modes beyond `rank` is added to `noise`.
    """
    gram = factor.T @ factor
    variances, axes = principal_axes(gram, rank)
    dropped = max(float(np.trace(gram) - variances.sum()), 0.0)
    return Model(mean, factor @ (axes / np.sqrt(variances)), variances, noise + dropped / mean.size, domain)
