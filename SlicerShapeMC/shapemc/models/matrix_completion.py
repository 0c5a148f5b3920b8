"""Polar incremental matrix completion (PIMC; Kennedy, Taylor and Balzano, 2014), for batches of columns.

The solver fits a matrix M = U Rᵀ of rank k to a stream of sparse columns, where U has orthonormal columns.
Equation numbers are those of Ehrhardt, Wilms and Handels (ECCV 2016). For each batch of columns x:

1. Find the weights w for which U w fits the observed values best (Eq. 5).
2. Complete each column: x̃ is x where it was observed, and U w elsewhere. The residual is r = x̃ − U w.
3. Replace U by the k leading left singular vectors of [γ U S̃, x̃] (Eqs. 8 and 9), where S̃ = (RᵀR)^½ is the polar
   factor of R, and γ down-weights the past.

Every update leaves S̃ diagonal, and the next U depends on R only through it. So R is not stored, and the memory does
not grow with the stream. Step 3 multiplies all of U by a small matrix, but adds something only to the observed rows.
U is therefore stored as a product B T, and most updates change only the (k, k) matrix T and the observed rows of B.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shapemc.arrays import Floats, Ints, Seed
from shapemc.parallel import threaded_map

# These settings were set by trial during development.
ROWS_PER_CHUNK = 8192  # A chunk of the basis fits in the processor's cache, and the whole basis is never copied.
MIN_THREADED_CHUNKS = 32  # Fewer chunks run faster without threads.
MIN_SINGULAR_VALUE = 0.1  # Below this, T is multiplied into B, because its inverse would magnify rounding errors.
MIN_RIDGE = 1e-12  # It keeps the weights defined for modes that are zero on the observed rows.

# Eigenvalues below these fractions of the largest one count as rounding errors.
EIGENVALUE_TOLERANCE_FLOAT32 = 1e-7
EIGENVALUE_TOLERANCE_FLOAT64 = 1e-10


@dataclass(frozen=True, eq=False)
class Batch:
    """b sparse columns that are observed in the same n rows.

    Attributes:
        rows: (n,) the sorted numbers of the observed rows.
        values: (b, n) the observed values of each column.
    """

    rows: Ints
    values: Floats


class InnerProducts(NamedTuple):
    """The products of the basis U and the columns x of a batch, summed over the observed rows.

    Attributes:
        basis_basis: (k, k) UᵀU.
        column_basis: (b, k) xᵀU.
        column_column: (b, b) xᵀx.
    """

    basis_basis: Floats
    column_basis: Floats
    column_column: Floats


def complete(matrix: Floats, rank: int, *, passes: int = 10, seed: Seed = 0) -> Floats:
    """Return the (m, n) matrix of the given rank that fits those entries of `matrix` that are not NaN (Eq. 3).

    The solver visits every column `passes` times, in a random order.
    """
    rng = np.random.default_rng(seed)
    columns = []
    for column in matrix.T.astype(float):
        rows = np.flatnonzero(~np.isnan(column))
        columns.append(Batch(rows, column[None, rows]))

    # The noise starts high, and regularizes the weights until it has fallen.
    # Without that, weak modes get stuck as spikes on single rows.
    solver = Completion(np.zeros((len(matrix), 1)), rank, noise=float(np.nanmean(matrix**2)))
    for _ in range(passes):
        for index in rng.permutation(len(columns)):
            solver.update(columns[index], memory=rank / 2)  # Exact data have no noise to average, so memory is short.
    return solver.basis @ np.hstack([solver.weights(column) for column in columns])


class Completion:
    """The fit of rank k to the sparse columns, of length m, that have been given to `update` so far.

    Attributes:
        variances: (k,) the mean square of each mode's weight, which is S̃² divided by the number of columns.
        noise: the variance of an observed value about its fit. If it starts at zero it stays zero, and the
            weights are then the plain least-squares solution.
    """

    def __init__(self, start: Floats, rank: int, noise: float = 0.0) -> None:
        """Begin with the leading modes of the covariance start @ startᵀ. The basis has the precision of `start`."""
        self.variances, to_modes = _leading_singular_vectors(start.T @ start, rank, start.dtype)
        self.noise = noise
        self._stored_basis = start @ to_modes.astype(start.dtype)  # B, (m, k)
        self._transform: Floats = np.eye(rank)  # T, (k, k)

    @property
    def basis(self) -> Floats:
        """U, (m, k). Its columns are orthonormal, except that they are zero for modes that have not yet appeared."""
        transform = self._transform.astype(self._stored_basis.dtype)
        for start in range(0, len(self._stored_basis), ROWS_PER_CHUNK):
            self._stored_basis[start : start + ROWS_PER_CHUNK] @= transform
        self._transform = np.eye(len(transform))
        return self._stored_basis

    def weights(self, batch: Batch) -> Floats:
        """Return the (k, b) weights that fit the columns of a batch (Eq. 5). `basis @ weights` completes them."""
        weights, _ = self._solve_weights(self._inner_products(self._split(batch)))
        return weights

    def update(self, batch: Batch, memory: float) -> None:
        """Apply Eq. 9 to all columns of a batch at once, with γ such that the past weighs as `memory` columns."""
        rank = len(self.variances)
        column_count = len(batch.values)
        chunks = self._split(batch)
        products = self._inner_products(chunks)
        weights, fitted_degrees_of_freedom = self._solve_weights(products)

        # The matrix [γ U S̃, x̃] equals U @ coordinates + [0, r]. Its SVD follows from its Gram matrix,
        # which needs only the inner products, so the residuals r are not formed here.
        coordinates = np.hstack([np.diag(np.sqrt(memory * self.variances)), weights])
        residual_basis = products.column_basis - weights.T @ products.basis_basis  # rᵀU, zero for least squares
        residual_residual = products.column_column - weights.T @ products.column_basis.T - residual_basis @ weights
        cross_terms = residual_basis @ coordinates
        gram = coordinates.T @ coordinates
        gram[:, rank:] += cross_terms.T
        gram[rank:] += cross_terms
        gram[rank:, rank:] += residual_residual
        squared_singular_values, to_modes = _leading_singular_vectors(gram, rank, self._stored_basis.dtype)

        self._update_basis(chunks, weights, basis_mixing=coordinates @ to_modes, residual_mixing=to_modes[rank:])
        self.variances = squared_singular_values / (memory + column_count)
        if self.noise:
            degrees_of_freedom = max(batch.values.size - column_count * fitted_degrees_of_freedom, 1)
            batch_noise = abs(float(np.trace(residual_residual))) / degrees_of_freedom
            self.noise += (batch_noise - self.noise) * column_count / (memory + column_count)

    def _split(self, batch: Batch) -> list[Batch]:
        """Return the part of the batch that lies in each chunk of the basis."""
        chunk_starts = np.arange(0, len(self._stored_basis) + ROWS_PER_CHUNK, ROWS_PER_CHUNK)
        boundaries = np.searchsorted(batch.rows, chunk_starts)
        return [Batch(batch.rows[start:stop], batch.values[:, start:stop]) for start, stop in pairwise(boundaries)]

    def _inner_products(self, chunks: list[Batch]) -> InnerProducts:
        """Return the inner products of a batch. They are computed with B, summed in float64, and transformed to U."""

        def chunk_products(chunk: Batch) -> InnerProducts:
            observed = self._stored_basis.take(chunk.rows, axis=0)
            return InnerProducts(observed.T @ observed, chunk.values @ observed, chunk.values @ chunk.values.T)

        per_chunk = list(threaded_map(chunk_products, chunks, min_calls=MIN_THREADED_CHUNKS))
        basis_basis = np.sum([products.basis_basis for products in per_chunk], axis=0, dtype=float)
        column_basis = np.sum([products.column_basis for products in per_chunk], axis=0, dtype=float)
        column_column = np.sum([products.column_column for products in per_chunk], axis=0, dtype=float)
        transform = self._transform
        return InnerProducts(transform.T @ basis_basis @ transform, column_basis @ transform, column_column)

    def _solve_weights(self, products: InnerProducts) -> tuple[Floats, float]:
        """Return the (k, b) weights by ridge regression, and the effective degrees of freedom of one column's fit.

        The ridge is the noise divided by each mode's variance, which gives the most probable weights.
        """
        gram = products.basis_basis
        noise_ratios = np.divide(self.noise, self.variances, out=np.zeros(len(gram)), where=self.variances > 0)
        inverse = np.linalg.inv(gram + np.diag(MIN_RIDGE + noise_ratios))
        return inverse @ products.column_basis.T, float(np.vdot(inverse, gram))

    def _update_basis(
        self, chunks: list[Batch], weights: Floats, basis_mixing: Floats, residual_mixing: Floats
    ) -> None:
        """Replace U by U @ basis_mixing + r @ residual_mixing, for (k, k) and (b, k) matrices and (k, b) weights."""
        stored = self._stored_basis
        stored_weights = (self._transform @ weights).astype(stored.dtype)  # U w = B @ stored_weights
        transform = self._transform @ basis_mixing
        can_defer = np.linalg.svd(transform, compute_uv=False)[-1] > MIN_SINGULAR_VALUE
        self._transform = transform if can_defer else np.eye(len(transform))
        # What is added to B will later be multiplied by T, so it is multiplied by the inverse of T first.
        residual_mixing = (residual_mixing @ np.linalg.inv(self._transform)).astype(stored.dtype)
        transform = transform.astype(stored.dtype)

        def update_chunk(start: int, chunk: Batch) -> None:
            observed = stored.take(chunk.rows, axis=0)
            residuals = chunk.values - stored_weights.T @ observed.T
            change = residuals.T @ residual_mixing
            if not can_defer:
                stored[start : start + ROWS_PER_CHUNK] @= transform
                observed = stored.take(chunk.rows, axis=0)
            change += observed
            stored[chunk.rows] = change

        list(threaded_map(update_chunk, range(0, len(stored), ROWS_PER_CHUNK), chunks, min_calls=MIN_THREADED_CHUNKS))


def _leading_singular_vectors(gram: Floats, rank: int, precision: DTypeLike) -> tuple[Floats, Floats]:
    """Return the (rank,) squared singular values of a matrix A, and the (r, rank) V that makes A @ V their vectors.

    `gram` is the (r, r) matrix AᵀA, and `precision` is the type of A. If A has a lower rank, the rest is zero.
    """
    # SciPy's eigensolver would start a second pool of BLAS threads, which competes with that of NumPy.
    eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(float))
    tolerance = EIGENVALUE_TOLERANCE_FLOAT32 if precision == np.float32 else EIGENVALUE_TOLERANCE_FLOAT64
    leading = np.flatnonzero(eigenvalues > tolerance * eigenvalues[-1])[::-1][:rank]
    squared_singular_values = np.zeros(rank)
    squared_singular_values[: len(leading)] = eigenvalues[leading]
    to_vectors = np.zeros((len(gram), rank))
    to_vectors[:, : len(leading)] = eigenvectors[:, leading] / np.sqrt(eigenvalues[leading])
    return squared_singular_values, to_vectors
