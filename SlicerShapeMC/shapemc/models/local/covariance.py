"""The covariance between any two sets of points, as a weighted sum of terms.

A term is k(x, y) · Σ g(x) g(y)ᵀ: some vector fields g, whose strength varies from place to place as a Gaussian
process with correlation k. With the training offsets as the fields, this is the covariance of endless virtual samples,
and k is the chance that x and y come from one case. The other fields make the prior.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.local.features import Features
from shapemc.models.local.layout import CHUNK, gaussians


class Term(NamedTuple):
    """`pattern` (dims, n, dims, m), or an array that broadcasts to it, times any mix of `kernels` (count, n, m)."""

    pattern: Floats
    kernels: Floats


def terms(a: Features, b: Features) -> Iterator[Term]:
    """The terms between n points and m points, one at a time to spare the cache. Each has a variance of about 1."""
    dims = a.trend.shape[1]
    near, across = gaussians(a.place, b.place), gaussians(a.folded_place, b.folded_place)
    yield Term(_pattern(a.trend, b.trend), near)
    if a.slopes.size:
        yield Term(_pattern(a.slopes, b.slopes), near)
    if a.offsets.size:
        yield Term(_pattern(a.offsets, b.offsets), near)
        yield Term(_pattern(a.blurred, b.blurred), across)
    yield Term(_pattern(a.mirrored, b.mirrored), _spread(across, (a.folded, b.folded)))
    identity = np.eye(dims, dtype=np.float32)[:, None, :, None] / dims
    yield Term(identity, _spread(near, (a.sites, b.sites), (a.offsets, b.offsets)))


@dataclass(frozen=True, eq=False)
class Kernel:
    """The weight of each kernel of each term, and the variance of each value that is independent of all others."""

    weights: list[Floats]
    nugget: float

    def __call__(self, a: Features, b: Features) -> Floats:
        """(dims * n, dims * m) covariances, without the nugget. Rows run through the points for each axis in turn."""
        return mixed(terms(a, b), self.weights)

    def apply(self, a: Features, b: Features, columns: Floats) -> Floats:
        """self(a, b) @ columns as (n, dims, columns), a few points at a time so that the work stays in the cache."""
        points, dims, _ = a.trend.shape
        result, columns = np.empty((points, dims, columns.shape[1]), np.float32), np.asarray(columns, np.float32)
        for start in range(0, points, CHUNK):
            rows = slice(start, start + CHUNK)
            block = self(Features(*(field[rows] for field in a)), b)
            result[rows] = (block @ columns).reshape(dims, -1, columns.shape[1]).swapaxes(0, 1)
        return result


def mixed(parts: Iterable[Term], weights: list[Floats]) -> Floats:
    """The (..., dims * n, dims * m) weighted sum of terms."""
    total: Any = 0
    for (pattern, kernels), shares in zip(parts, weights, strict=True):
        *batch, _, n, m = kernels.shape
        total += pattern * (shares @ kernels.reshape(*batch, -1, n * m)).reshape(*batch, 1, n, 1, m)
    return total.reshape(*batch, -1, total.shape[-2] * m)


def _spread(kernels: Floats, *fields: tuple[Floats, Floats]) -> Floats:
    """The kernels, and then those that let each component of the (n, ...) and (m, ...) fields act along any axis."""
    products = [a.reshape(len(a), -1) @ b.reshape(len(b), -1).T for a, b in fields if a.size]
    return (np.stack([np.ones_like(kernels[0]), *products])[:, None] * kernels).reshape(-1, *kernels.shape[1:])


def _pattern(a: Floats, b: Floats) -> Floats:
    rows, columns = (side.swapaxes(0, 1).reshape(-1, side.shape[2]) for side in (a, b))
    return np.dot(rows, columns.T).reshape(a.shape[1], len(a), b.shape[1], len(b))
