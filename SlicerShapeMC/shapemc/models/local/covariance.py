"""The covariance between any two sets of points, as a weighted sum of terms.

A term is k(x, y) · Σ g(x) g(y)ᵀ: some vector fields g, whose strength varies from place to place as a Gaussian
process with correlation k. With the training offsets as the fields, this is the covariance of endless virtual samples,
and k is the chance that x and y come from one case. The other fields make the prior.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from shapemc.arrays import Floats, Ints, dots
from shapemc.models.local.layout import Layout, normalized

SCALES = np.array([np.inf, 1.2, 0.6, 0.3, 0.15], dtype=np.float32)  # in root mean square radii
FOLD_WIDTH = 0.1  # rounds the crease at the plane of symmetry
REVERSAL_WIDTH = 0.6  # a sudden reversal would tear a surface that crosses the plane
CHUNK = 64


@dataclass(frozen=True, eq=False)
class Features:
    """What the covariance needs to know of each of n points, in single precision and free of units.

    Attributes:
        sites: (n, d) as in the layout.
        folded: (n, d) the site, with one side of the plane of symmetry laid onto the other.
        offsets: (n, dims, cases) the training cases less their mean.
        trend: (n, dims, 1) the mean; for a shape, from its centre.
        mirrored: (n, dims, dims) the axes, with the one across the plane of symmetry reversed on one side.
    """

    sites: Floats
    folded: Floats
    offsets: Floats
    trend: Floats
    mirrored: Floats

    @classmethod
    def of(cls, samples: Floats, mean: Floats, layout: Layout, learned: bool) -> "Features":
        """From (N, n, dims) whole samples. Unless `learned`, only their (n, dims) mean is used."""
        sites, normal = layout.sites, layout.mirror
        points, dims = mean.shape
        offsets = _tempered(samples, mean) if learned else np.zeros((points, dims, 1), np.float32)
        across = sites @ normal
        folded = sites + np.outer(np.hypot(across, FOLD_WIDTH) - across, normal)
        mirrored = np.broadcast_to(np.eye(dims, dtype=np.float32), (points, dims, dims))
        if dims == len(normal) > 1:
            reversal = np.tanh(across / REVERSAL_WIDTH) - 1
            mirrored = mirrored + np.multiply.outer(reversal, np.outer(normal, normal), dtype=np.float32)
        trend = (sites if layout.is_shape else normalized(mean))[..., None]
        return cls(sites.astype(np.float32), folded.astype(np.float32), offsets, trend.astype(np.float32), mirrored)

    def __getitem__(self, points: Ints | slice) -> "Features":
        return Features(*(getattr(self, field.name)[points] for field in fields(self)))


class Term(NamedTuple):
    """`pattern` (dims, n, dims, m), or an array that broadcasts to it, times any mix of `kernels` (count, n, m)."""

    pattern: Floats
    kernels: Floats


def terms(a: Features, b: Features) -> list[Term]:
    """The terms between n points and m points. Each has a variance of about 1 at a point."""
    dims = a.trend.shape[1]
    identity = np.eye(dims, dtype=np.float32)[:, None, :, None] / dims
    near = gaussians(a.sites, b.sites)
    # Scalar fields, each along every axis: 1 for a shift, the trend for an affine map, and the offsets' components.
    affine, alike = _products(a.trend, b.trend), _products(a.offsets, b.offsets)
    return [
        Term(identity, np.concatenate([near, near * affine, near * alike])),
        Term(_pattern(a.offsets, b.offsets), near),
        Term(_pattern(a.trend, b.trend), near),
        Term(_pattern(a.mirrored, b.mirrored / dims), gaussians(a.folded, b.folded)),
    ]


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
        result, columns = np.empty((points, dims, columns.shape[1]), np.float32), columns.astype(np.float32)
        for start in range(0, points, CHUNK):
            rows = slice(start, start + CHUNK)
            result[rows] = (self(a[rows], b) @ columns).reshape(dims, -1, columns.shape[1]).swapaxes(0, 1)
        return result


def mixed(parts: list[Term], weights: list[Floats]) -> Floats:
    """The (..., dims * n, dims * m) weighted sum of terms."""
    total: Any = 0
    for (pattern, kernels), shares in zip(parts, weights, strict=True):
        *batch, _, n, m = kernels.shape
        total += pattern * (shares @ kernels.reshape(*batch, -1, n * m)).reshape(*batch, 1, n, 1, m)
    return total.reshape(*batch, -1, total.shape[-2] * m)


def gaussians(a: Floats, b: Floats) -> Floats:
    """(scales, n, m) correlations between (n, d) and (m, d) sites."""
    squares = dots(a, a)[:, None] + dots(b, b) - 2 * (a @ b.T)
    exponents = squares * (-0.5 / SCALES**2)[:, None, None]
    return np.exp(np.maximum(exponents, -20, out=exponents), out=exponents)  # the floor avoids slow subnormal numbers


def _tempered(samples: Floats, mean: Floats) -> Floats:
    """(n, dims, N) offsets, with far cases drawn in as under Student's t so that one of them cannot rule the rest."""
    offsets = np.stack([(sample - mean).astype(np.float32) for sample in samples])
    squares = np.einsum("inj,inj->i", offsets, offsets, dtype=float)
    if squares.any():
        offsets /= np.sqrt(squares + squares.mean()).astype(np.float32)[:, None, None]
    return normalized(np.ascontiguousarray(offsets.transpose(1, 2, 0)))


def _products(a: Floats, b: Floats) -> Floats:
    return a.reshape(len(a), -1) @ b.reshape(len(b), -1).T


def _pattern(a: Floats, b: Floats) -> Floats:
    rows, columns = (side.swapaxes(0, 1).reshape(-1, side.shape[2]) for side in (a, b))
    return np.dot(rows, columns.T).reshape(a.shape[1], len(a), b.shape[1], len(b))
