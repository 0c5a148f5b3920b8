"""The covariance between any two sets of points, as a weighted sum of terms.

A term is k(x, y) · Σ g(x) g(y)ᵀ: some vector fields g, whose strength varies from place to place as a Gaussian
process with correlation k. With the training offsets as the fields, this is the covariance of endless virtual samples,
and k is the chance that x and y come from one case. The other fields make the prior.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, dot_products, lengths
from shapemc.models.domain import Domain

# Where the points lie: their spread, a few that stand for all, and their plane of symmetry.


PROBES = 2048
ANCHOR_VALUES = 768
SCALES = np.array([np.inf, 1.2, 0.6, 0.3, 0.15], np.float32)  # in root mean square radii
CHUNK = 64  # points whose correlations with the anchors fit in the cache


@dataclass(frozen=True, eq=False)
class Layout:
    """The points' geometry, free of pose and units.

    Attributes:
        sites: (points, d) centred, at a root mean square radius of 1.
        is_shape: whether the values are the points' own coordinates.
        mirror: (d,) the normal of the plane through the centre about which the points are most nearly symmetric.
        probes: random points, enough to estimate any average over all of them.
        anchors: evenly spread points, between which the modes are interpolated.
    """

    sites: Floats
    is_shape: bool
    mirror: Floats
    probes: Ints
    anchors: Ints

    @classmethod
    def of(cls, mean: Floats, domain: Domain, rng: np.random.Generator, rank: int = 0) -> "Layout":
        points, dims = mean.shape
        sites = domain.sites(mean)
        sites = sites - sites.mean(axis=0)
        sites /= radius(sites)
        count = max(ANCHOR_VALUES // max(dims, 2), 2 * rank // dims + 1)
        probes = np.sort(rng.choice(points, min(points, max(PROBES, count)), replace=False))
        anchors = probes[spread_out(sites[probes], count)]
        mirror = _mirror(sites[probes], mean[probes] / radius(mean[probes]), domain.holds_coordinates(dims))
        return cls(sites, domain.holds_coordinates(dims), mirror, probes, anchors)


def radius(rows: Floats) -> float:
    """The rows' root mean square length, to divide them by: 1 if they are all zero."""
    return float(np.linalg.norm(rows)) / len(rows) ** 0.5 or 1.0


def gaussians(a: Floats, b: Floats, scales: Floats = SCALES) -> Floats:
    """(scales, n, m) correlations between (n, d) and (m, d) sites."""
    squares = dot_products(a, a)[:, None] + dot_products(b, b) - 2 * (a @ b.T)
    exponents = squares * (-0.5 / scales**2)[:, None, None]
    return np.exp(np.maximum(exponents, -20, out=exponents), out=exponents)  # the floor avoids slow subnormal numbers


def spread_out(sites: Floats, count: int) -> Ints:
    """At most `count` of the (n, d) sites, each the farthest from those before it."""
    if count >= len(sites):
        return np.arange(len(sites))
    # A slight preference for early points keeps rounding from deciding between equals, as on a grid.
    preference = np.linspace(1, 0.999, len(sites))
    squares, gaps, chosen = dot_products(sites, sites), np.full(len(sites), np.inf), [0]
    while len(chosen) < count:
        last = chosen[-1]
        np.minimum(gaps, squares + squares[last] - sites @ (2 * sites[last]), out=gaps)
        gaps[last] = -1
        chosen.append(int((gaps * preference).argmax()))
    return np.array(chosen)


def _mirror(sites: Floats, values: Floats, is_shape: bool) -> Floats:
    """The principal axis whose reversal changes the sites, and the vectors that sit on them, the least."""
    variances, axes = np.linalg.eigh(sites.T @ sites)
    axes = axes.T[variances >= 0.01 * variances[-1]]  # a flat shape is its own mirror image, which says nothing
    fields = np.stack([sites, values] if values.shape == sites.shape and not is_shape else [sites], axis=1)
    tree, few = KDTree(fields.reshape(len(sites), -1)), fields[:: len(sites) // 256 + 1]
    images = (few - 2 * (few @ axis)[..., None] * axis for axis in axes)
    return axes[np.argmin([tree.query(image.reshape(len(few), -1))[0].mean() for image in images])]


# The fields from which the covariance is made, worked out for a few points at a time.


FOLD_WIDTH = 0.1  # rounds the crease at the plane of symmetry
REVERSAL_WIDTH = 0.6  # a sudden reversal would tear a surface that crosses the plane
BLUR = np.array([0.3], np.float32)  # like the widths, in root mean square radii
LIKENESS = 0.75  # points whose means differ by the mean's own size count as this much further apart


class Features(NamedTuple):
    """What the covariance needs to know of each of n points, in single precision and at about unit size.

    Attributes:
        sites: (n, d) as in the layout.
        folded: (n, d) the site, with one side of the plane of symmetry laid onto the other.
        place, folded_place: those two and a field's blurred mean, between which distances are measured.
        trend: (n, dims, 1) the mean; for a shape, from its centre.
        slopes: (n, dims, d) the gradient of a field's mean; a shape has none.
        offsets: (n, dims, cases) the training cases less their mean.
        blurred: (n, dims, cases) the offsets without their detail.
        mirrored: (n, dims, dims) the axes, with the one across the plane of symmetry reversed on one side.
    """

    sites: Floats
    folded: Floats
    place: Floats
    folded_place: Floats
    trend: Floats
    slopes: Floats
    offsets: Floats
    blurred: Floats
    mirrored: Floats


class Fields:
    """Indexing with points gives their `Features`, from the `cases` of (N, points, dims) whole samples.

    Without a (points, dims) `mean`, that of the cases serves. Unless `learned`, nothing else of them is used.
    """

    def __init__(self, samples: Floats, cases: Ints, layout: Layout, learned: bool, mean: Floats | None = None) -> None:
        self._samples, self._cases, self._layout, self._mean = samples, cases, layout, mean
        mean, offsets = self._centred(layout.anchors)
        # Where users have centred their cases, the mean of some is the negative of the rest, and so gives them away.
        everyone = samples[:, layout.anchors].mean(axis=0)
        is_centred = everyone.std(axis=0).max() < 1e-3 * offsets.std()
        self._size = np.inf if is_centred else radius(mean)
        self._shares = _tempered(offsets) if learned else np.zeros(0)
        self._anchors = layout.sites[layout.anchors].astype(np.float32)
        trend = (mean / self._size).astype(np.float32)[..., None]
        places = np.broadcast_to(self._anchors[:, None], (*mean.shape, self._anchors.shape[1]))
        places = places[..., :0] if layout.is_shape else places
        self._table = np.concatenate([self._weighted(offsets), trend, places, trend * places], axis=2)
        self._slope = radius(self._blurred(self._anchors[::4])[2])

    def __getitem__(self, points: Ints | slice) -> Features:
        mean, offsets = self._centred(points)
        sites, normal = self._layout.sites[points].astype(np.float32), self._layout.mirror
        count, dims = mean.shape
        across = sites @ normal
        folded = sites + np.outer(np.hypot(across, FOLD_WIDTH) - across, normal)
        mirrored = np.broadcast_to(np.eye(dims), (count, dims, dims))
        if dims == len(normal) > 1:
            mirrored = mirrored + np.multiply.outer(np.tanh(across / REVERSAL_WIDTH) - 1, np.outer(normal, normal))
        trend = sites if self._layout.is_shape else mean / self._size
        blurred, level, slopes = self._blurred(sites)
        likeness = level[:, :0] if self._layout.is_shape else LIKENESS * level
        places = np.c_[sites, likeness], np.c_[folded, lengths(likeness)]
        made = sites, folded, *places, trend[..., None], slopes / self._slope, self._weighted(offsets), blurred
        return Features(*(np.asarray(field, np.float32) for field in (*made, mirrored / dims**0.5)))

    def _centred(self, points: Ints | slice) -> tuple[Floats, Floats]:
        values = self._samples[:, points][self._cases]
        mean = values.mean(axis=0) if self._mean is None else self._mean[points]
        return mean, values - mean

    def _weighted(self, offsets: Floats) -> Floats:
        return (offsets[: len(self._shares)].transpose(1, 2, 0) * self._shares).astype(np.float32, order="C")

    def _blurred(self, sites: Floats) -> tuple[Floats, Floats, Floats]:
        """The averages over nearby anchors of the offsets and of the trend, and the latter's gradient."""
        weights = gaussians(sites, self._anchors, BLUR)[0]
        weights /= weights.sum(axis=1, keepdims=True)
        offsets, trend, rest = np.split(np.tensordot(weights, self._table, 1), len(self._shares) + np.arange(2), axis=2)
        places, products = np.split(rest, 2, axis=2)
        return offsets, trend[..., 0], products - trend * places  # the weighted covariance of trend and place


def _tempered(offsets: Floats) -> Floats:
    """(N,) factors for (N, n, dims) offsets. As under Student's t they draw far cases in, so that none rules."""
    squares = np.einsum("inj,inj->i", offsets, offsets) / offsets.shape[1]
    shares = 1 / (squares + (squares.mean() or 1.0))
    return np.sqrt(shares / (shares @ squares or 1.0))


# The covariance between any two sets of points, as a weighted sum of terms.
#
# A term is k(x, y) · Σ g(x) g(y)ᵀ: some vector fields g, whose strength varies from place to place as a Gaussian
# process with correlation k. With the training offsets as the fields, this is the covariance of endless virtual samples,
# and k is the chance that x and y come from one case. The other fields make the prior.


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
