"""Classical principal component analysis (PCA), and the decomposition that ends every learning method.

A covariance of m values has m² entries, so it is never formed. Each method gives a factor F of size (m, r), with
r much smaller than m, for which the covariance is F @ Fᵀ. The modes then follow from the small Gram matrix Fᵀ @ F.
"""

import numpy as np
from numpy.typing import DTypeLike

from shapemc.arrays import Floats
from shapemc.geometry.affine import observed_mean
from shapemc.models.domain import Domain
from shapemc.models.model import Model, with_positive_signs

# Eigenvalues below these fractions of the largest one count as rounding errors. Set by trial during development.
EIGENVALUE_TOLERANCE_FLOAT32 = 1e-6
EIGENVALUE_TOLERANCE_FLOAT64 = 1e-10

# Numbers of rows, both set by trial during development.
ROWS_PER_SUM = 65_536  # A longer sum of float32 products loses too much accuracy.
ROWS_PER_BLOCK = 512  # A factor is transformed in blocks, so that a large one is never copied.


def learn_pca(samples: Floats, domain: Domain, rank: int | None) -> Model:
    """Return the leading modes of the covariance of aligned (N, points, dims) samples. By default all N − 1."""
    mean, factor = sample_factor(samples)
    return model_from_factor(mean, factor, domain, rank)


def sample_factor(samples: Floats) -> tuple[Floats, Floats]:
    """Return the (points, dims) mean of (N, points, dims) samples and a (points * dims, N) factor of their covariance.

    A value that is NaN is replaced by the mean. Each value keeps the variance of the cases in which it was observed.
    """
    mean = observed_mean(samples)
    offsets = (samples - mean).reshape(len(samples), -1)
    observed_counts = (~np.isnan(offsets)).sum(axis=0)
    factor = np.nan_to_num(offsets) / np.sqrt(np.maximum(observed_counts - 1, 1))
    return mean, factor.T


def total_variance(samples: Floats) -> float:
    """Return the sample variance of (N, points, dims) samples, summed over all values. NaN is ignored."""
    mean = samples.mean(axis=0)
    if np.isnan(mean).any():
        _, factor = sample_factor(samples)
        return float(np.sum(factor**2))
    offsets = (sample - mean for sample in samples)  # One case at a time needs little memory.
    return float(sum(np.vdot(offset, offset) for offset in offsets) / (len(samples) - 1))


def model_from_factor(
    mean: Floats, factor: Floats, domain: Domain, rank: int | None, noise: float = 0.0, *, reuse: bool = False
) -> Model:
    """Return the model whose covariance is factor @ factorᵀ. Its basis has the precision of the factor.

    Args:
        mean: (points, dims) the model's mean.
        factor: (points * dims, r). Its columns need not be orthogonal.
        domain: the model's domain.
        rank: the largest number of modes to keep, or None for all. The variance of the others is added to the noise.
        noise: the variance of each value that the factor leaves out.
        reuse: whether the basis may overwrite the factor, which halves the memory.
    """
    blocks = np.array_split(factor, len(factor) // ROWS_PER_SUM + 1)
    gram = np.sum([block.T @ block for block in blocks], axis=0, dtype=float)
    variances, axes = principal_axes(gram, rank, factor.dtype)
    dropped_variance = max(float(np.trace(gram) - variances.sum()), 0.0)

    # If v is an eigenvector of FᵀF with the eigenvalue λ, then F v / √λ is a unit eigenvector of F Fᵀ.
    to_basis = (with_positive_signs(axes) / np.sqrt(variances)).astype(factor.dtype)
    basis_size = len(factor) * len(variances)
    # The basis has no more columns than the factor. In shared memory, a block therefore never overwrites unread rows.
    memory = factor.ravel()[:basis_size] if reuse else np.empty(basis_size, factor.dtype)
    basis = memory.reshape(len(factor), len(variances))
    for start in range(0, len(factor), ROWS_PER_BLOCK):
        rows = slice(start, start + ROWS_PER_BLOCK)
        basis[rows] = factor[rows] @ to_basis
    return Model(mean, basis, variances, noise=noise + dropped_variance / mean.size, domain=domain)


def principal_axes(gram: Floats, rank: int | None = None, precision: DTypeLike | None = None) -> tuple[Floats, Floats]:
    """Return the (k,) leading eigenvalues of an (r, r) Gram matrix, largest first, and their (r, k) eigenvectors.

    At most `rank` are returned, and none that is a rounding error. `precision` is the type in which the matrix was
    computed, if that differs from its own.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_float32 = np.float32 in (gram.dtype, precision)
    tolerance = EIGENVALUE_TOLERANCE_FLOAT32 if is_float32 else EIGENVALUE_TOLERANCE_FLOAT64
    count = int((eigenvalues > tolerance * eigenvalues[-1]).sum())
    if rank is not None:
        count = min(count, rank)
    return eigenvalues[::-1][:count], np.ascontiguousarray(eigenvectors[:, ::-1][:, :count])
