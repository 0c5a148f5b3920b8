"""Classical principal component analysis."""

import numpy as np
from numpy.typing import DTypeLike

from shapemc.arrays import Floats
from shapemc.geometry.affine import observed_mean
from shapemc.models.domain import Domain
from shapemc.models.model import Model

# From a factor of a covariance to a model, without forming the covariance.


ROWS = 512  # of a factor at a time, so that a large one is never copied


def principal_axes(gram: Floats, rank: int | None = None, precision: DTypeLike | None = None) -> tuple[Floats, Floats]:
    """The eigenvalues (k,) of a Gram matrix that stand clear of rounding, largest first, and their vectors (r, k)."""
    values, vectors = np.linalg.eigh(gram)
    count = int((values > (1e-6 if np.float32 in (gram.dtype, precision) else 1e-10) * values[-1]).sum())
    return values[::-1][:count][:rank], np.ascontiguousarray(vectors[:, ::-1][:, :count][:, :rank])


def model_from_factor(
    mean: Floats, factor: Floats, domain: Domain, rank: int | None, noise: float = 0.0, *, reuse: bool = False
) -> Model:
    """The model with covariance factor @ factor.T, for a (points * dims, r) factor.

    The variance of the modes beyond `rank` is added to `noise`. With `reuse` the basis overwrites the factor.
    """
    blocks = np.array_split(factor, len(factor) // 65_536 + 1)  # short sums keep a single-precision factor accurate
    gram = np.sum([block.T @ block for block in blocks], axis=0, dtype=float)
    variances, axes = principal_axes(gram, rank, factor.dtype)
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), range(len(variances))])  # a column that is a mode keeps its sign
    dropped = max(float(np.trace(gram) - variances.sum()), 0.0)
    turn, shape = (axes / np.sqrt(variances)).astype(factor.dtype), (len(factor), len(variances))
    basis = factor.ravel()[: np.prod(shape)].reshape(shape) if reuse else np.empty(shape, factor.dtype)
    for start in range(0, len(factor), ROWS):  # the basis is no wider, so it never reaches rows that are still to come
        basis[start : start + ROWS] = factor[start : start + ROWS] @ turn
    return Model(mean, basis, variances, noise + dropped / mean.size, domain)


# Classical principal component analysis.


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
