"""Polar incremental matrix completion (Kennedy, Taylor and Balzano, 2014), a batch of columns at a time."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from shapemc.arrays import Floats, Ints, Seed
from shapemc.parallel import threaded

CHUNK = 8192  # rows of the basis that are worked on at once: they stay in the cache, and it is never copied whole
THREADED = 32  # chunks from which threads pay
LEAST_TURN = 0.1  # a pending turn that shrinks any direction more is carried out, before it can magnify rounding


@dataclass(frozen=True, eq=False)
class Batch:
    """Sparse columns that share their rows: `values` (b, r) at the sorted `rows` (r,)."""

    rows: Ints
    values: Floats


class Completion:
    """The rank-k fit M = U Rᵀ to a stream of sparse columns.

    The next U depends on R only through its polar factor S̃ = (RᵀR)^½, and every update leaves that diagonal.
    So R is not stored, and memory does not grow with the stream. U is kept as B T with a small T, so that most
    updates touch only the rows that they observe.

    Attributes:
        variances: (k,) the mean square of each mode's weight, S̃² over the number of columns.
        noise: the variance of an observed value about its fit. If it starts at zero it stays zero, and the
            weights are plain least squares.
    """

    def __init__(self, start: Floats, rank: int, noise: float = 0.0) -> None:
        """Begin with the leading modes of the covariance start @ start.T, for an (m, any) factor, in its precision."""
        self.variances, axes = _leading(start.T @ start, rank, start.dtype)
        self._rows, self.noise = start @ axes.astype(start.dtype), noise
        self._turn: Floats = np.eye(rank)

    @property
    def basis(self) -> Floats:
        """U, (m, k). Its columns are orthonormal, but zero for modes that the stream has not yet shown."""
        for first in range(0, len(self._rows), CHUNK):
            self._rows[first : first + CHUNK] @= self._turn.astype(self._rows.dtype)
        self._turn = np.eye(len(self._turn))
        return self._rows

    def weights(self, batch: Batch) -> Floats:
        """(k, b) the weights w that fit each column (Eq. 5); `basis @ weights` completes them."""
        return self._fit(*self._moments(self._chunks(batch))[:2])[0]

    def update(self, batch: Batch, memory: float) -> None:
        """Eq. 9 for all columns of the batch, with γ such that the past weighs as much as `memory` columns."""
        rank, count, chunks = len(self.variances), len(batch.values), self._chunks(batch)
        gram, projections, powers = self._moments(chunks)
        weights, used = self._fit(gram, projections)
        # The columns [γ U S̃, x̃] are U @ inside + [0, r]. Their Gram matrix gives the SVD without forming r.
        inside = np.hstack([np.diag(np.sqrt(memory * self.variances)), weights])
        along = projections - weights.T @ gram  # rᵀU, which is zero for plain least squares
        squares = powers - weights.T @ projections.T - along @ weights  # rᵀr
        products, overlap = inside.T @ inside, along @ inside
        products[:, rank:] += overlap.T
        products[rank:] += overlap
        products[rank:, rank:] += squares
        strengths, axes = _leading(products, rank, self._rows.dtype)

        self._revise(chunks, weights, inside @ axes, axes[rank:])
        self.variances = strengths / (memory + count)
        if self.noise:
            freedom = max(batch.values.size - count * used, 1)
            self.noise += (abs(float(np.trace(squares))) / freedom - self.noise) * count / (memory + count)

    def _chunks(self, batch: Batch) -> list[Batch]:
        ends = np.searchsorted(batch.rows, np.arange(0, len(self._rows) + CHUNK, CHUNK))
        return [Batch(batch.rows[start:stop], batch.values[:, start:stop]) for start, stop in pairwise(ends)]

    def _moments(self, chunks: list[Batch]) -> tuple[Floats, Floats, Floats]:
        """UᵀU (k, k), xᵀU (b, k) and xᵀx (b, b) over the observed rows."""

        def look(chunk: Batch) -> tuple[Floats, Floats, Floats]:
            seen = self._rows.take(chunk.rows, axis=0)
            return seen.T @ seen, chunk.values @ seen, chunk.values @ chunk.values.T

        each = zip(*threaded(look, chunks, least=THREADED), strict=True)
        gram, projections, powers = (np.sum(moments, axis=0, dtype=float) for moments in each)
        return self._turn.T @ gram @ self._turn, projections @ self._turn, powers

    def _revise(self, chunks: list[Batch], weights: Floats, turn: Floats, shares: Floats) -> None:
        """U becomes U @ turn + r @ shares, where r is what the weights leave of the observed values."""
        rows, fit, turn = self._rows, self._turn @ weights, self._turn @ turn
        pending = np.linalg.svd(turn, compute_uv=False)[-1] > LEAST_TURN
        self._turn = turn if pending else np.eye(len(turn))
        shares = shares @ np.linalg.inv(self._turn)
        fit, turn, shares = fit.astype(rows.dtype), turn.astype(rows.dtype), shares.astype(rows.dtype)

        def revise(first: int, chunk: Batch) -> None:
            seen = rows.take(chunk.rows, axis=0)
            change = (chunk.values - fit.T @ seen.T).T @ shares
            if not pending:
                rows[first : first + CHUNK] @= turn
                seen = rows.take(chunk.rows, axis=0)
            rows[chunk.rows] = np.add(change, seen, out=change)

        list(threaded(revise, range(0, len(rows), CHUNK), chunks, least=THREADED))

    def _fit(self, gram: Floats, projections: Floats) -> tuple[Floats, float]:
        """The most probable (k, b) weights, and the degrees of freedom that each column's take from its residual."""
        ridge = 1e-12 + np.divide(self.noise, self.variances, out=np.zeros(len(gram)), where=self.variances > 0)
        inverse = np.linalg.inv(gram + np.diag(ridge))
        return inverse @ projections.T, float(np.vdot(inverse, gram))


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


def _leading(gram: Floats, rank: int, precision: DTypeLike) -> tuple[Floats, Floats]:
    """For the Gram matrix of A: A's (rank,) squared singular values, and the matrix that takes A to their vectors."""
    values, vectors = np.linalg.eigh(gram.astype(float))  # SciPy's would set its BLAS threads against NumPy's
    kept = np.flatnonzero(values > (1e-7 if precision == np.float32 else 1e-10) * values[-1])[::-1][:rank]
    strengths, axes = np.zeros(rank), np.zeros((len(gram), rank))
    strengths[: len(kept)], axes[:, : len(kept)] = values[kept], vectors[:, kept] / np.sqrt(values[kept])
    return strengths, axes
