"""Polar incremental matrix completion (Kennedy, Taylor and Balzano, 2014), a batch of columns at a time."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shapemc.arrays import Floats, Ints, Seed

CHUNK = 8192  # rows of the basis that are worked on at once: they stay in the cache, and it is never copied whole
THREADED = 32  # chunks from which threads pay
MOST_THREADS = 4


@dataclass(frozen=True, eq=False)
class Batch:
    """Sparse columns that share their rows: `values` (b, r) at the sorted `rows` (r,)."""

    rows: Ints
    values: Floats


class Completion:
    """The rank-k fit M = U Rᵀ to a stream of sparse columns.

    The next U depends on R only through its polar factor S̃ = (RᵀR)^½, and every update leaves that diagonal.
    So R is not stored, and memory does not grow with the stream.

    Attributes:
        basis: U, (m, k). Its columns are orthonormal, but zero for modes that the stream has not yet shown.
        variances: (k,) the mean square of each mode's weight, S̃² over the number of columns.
        noise: the variance of an observed value about its fit. If it starts at zero it stays zero, and the
            weights are plain least squares.
    """

    def __init__(self, start: Floats, rank: int, noise: float = 0.0) -> None:
        """Begin with the leading modes of the covariance start @ start.T, for an (m, any) factor, in its precision."""
        variances, axes = _leading(start.T @ start, rank)
        self.basis, self.variances, self.noise = start @ axes.astype(start.dtype), variances, noise

    def weights(self, batch: Batch) -> Floats:
        """(k, b) the weights w that fit each column (Eq. 5); `basis @ weights` completes them."""
        seen = self.basis.take(batch.rows, axis=0)
        return self._fit(seen.T @ seen, batch.values @ seen)[0]

    def update(self, batch: Batch, memory: float) -> None:
        """Eq. 9 for all columns of the batch, with γ such that the past weighs as much as `memory` columns."""
        rank, count, precision = len(self.variances), len(batch.values), self.basis.dtype
        ends = np.searchsorted(batch.rows, np.arange(0, len(self.basis) + CHUNK, CHUNK))
        chunks = [Batch(batch.rows[start:stop], batch.values[:, start:stop]) for start, stop in pairwise(ends)]

        def look(chunk: Batch) -> tuple[Floats, Floats, Floats]:
            seen = self.basis.take(chunk.rows, axis=0)
            return seen, seen.T @ seen, chunk.values @ seen

        def compare(chunk: Batch, seen: Floats) -> tuple[Floats, Floats, Floats]:
            residual = chunk.values - weights.T @ seen.T
            return residual, residual @ seen, residual @ residual.T

        def revise(first: int, chunk: Batch, residual: Floats) -> None:
            block = self.basis[first : first + CHUNK]
            block[:] = block @ turn
            self.basis[chunk.rows] = self.basis.take(chunk.rows, axis=0) + residual.T @ shares

        seen, grams, projections = zip(*_each(look, chunks), strict=True)
        weights, used = self._fit(np.sum(grams, axis=0), np.sum(projections, axis=0))
        residuals, overlaps, powers = zip(*_each(compare, chunks, seen), strict=True)
        # The columns [γ U S̃, x̃] are U @ inside + [0, r]. Their Gram matrix gives the SVD without normalizing r.
        inside = np.hstack([np.diag(np.sqrt(memory * self.variances)), weights])
        products = inside.T @ inside
        overlap = inside.T @ np.sum(overlaps, axis=0).T  # zero for plain least squares
        squares = np.sum(powers, axis=0)
        products[:, rank:] += overlap
        products[rank:] += overlap.T
        products[rank:, rank:] += squares
        strengths, axes = _leading(products, rank)

        turn, shares = (inside @ axes).astype(precision), axes[rank:].astype(precision)
        _each(revise, range(0, len(self.basis), CHUNK), chunks, residuals)
        self.variances = strengths / (memory + count)
        if self.noise:
            freedom = max(batch.values.size - count * used, 1)
            self.noise += (float(np.trace(squares)) / freedom - self.noise) * count / (memory + count)

    def _fit(self, gram: Floats, projections: Floats) -> tuple[Floats, float]:
        """The most probable (k, b) weights, and the degrees of freedom that each column's take from its residual."""
        ridge = 1e-12 + np.divide(self.noise, self.variances, out=np.zeros(len(gram)), where=self.variances > 0)
        inverse = np.linalg.inv(gram + np.diag(ridge))
        return (inverse @ projections.T).astype(gram.dtype), float(np.vdot(inverse, gram))


def complete(matrix: Floats, rank: int, *, passes: int = 10, seed: Seed = 0) -> Floats:
    """The (m, n) matrix of `rank` that fits the entries of `matrix` that are not NaN (Eq. 3).

    Example:
        >>> whole = complete(np.where(seen, low_rank, np.nan), rank=20)
    """
    rng = np.random.default_rng(seed)
    columns = [
        Batch(rows := np.flatnonzero(~np.isnan(column)), column[None, rows]) for column in matrix.T.astype(float)
    ]
    # Until the noise has fallen it damps the weights; undamped, weak modes get stuck as spikes on single rows.
    solver = Completion(np.zeros((len(matrix), 1)), rank, noise=float(np.nanmean(matrix**2)))
    for _ in range(passes):
        for index in rng.permutation(len(columns)):
            solver.update(columns[index], memory=rank / 2)  # short, as exact data leave no noise to average out
    return solver.basis @ np.hstack([solver.weights(column) for column in columns])


def _each(work: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """Like `map`, on threads if there is much to do."""
    if len(arguments[0]) < THREADED:
        return list(map(work, *arguments))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        return list(threads.map(work, *arguments))


def _leading(gram: Floats, rank: int) -> tuple[Floats, Floats]:
    """For the Gram matrix of A: A's (rank,) squared singular values, and the matrix that takes A to their vectors."""
    values, vectors = np.linalg.eigh(gram.astype(float))  # SciPy's would set its BLAS threads against NumPy's
    kept = np.flatnonzero(values > 1e-10 * values[-1])[::-1][:rank]
    strengths, axes = np.zeros(rank), np.zeros((len(gram), rank))
    strengths[: len(kept)], axes[:, : len(kept)] = values[kept], vectors[:, kept] / np.sqrt(values[kept])
    return strengths, axes
