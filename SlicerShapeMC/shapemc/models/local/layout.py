"""Where the points lie: their spread, a few that stand for all, and their plane of symmetry."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, dots
from shapemc.models.domain import Domain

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
    squares = dots(a, a)[:, None] + dots(b, b) - 2 * (a @ b.T)
    exponents = squares * (-0.5 / scales**2)[:, None, None]
    return np.exp(np.maximum(exponents, -20, out=exponents), out=exponents)  # the floor avoids slow subnormal numbers


def spread_out(sites: Floats, count: int) -> Ints:
    """At most `count` of the (n, d) sites, each the farthest from those before it."""
    if count >= len(sites):
        return np.arange(len(sites))
    # A slight preference for early points keeps rounding from deciding between equals, as on a grid.
    preference = np.linspace(1, 0.999, len(sites))
    squares, gaps, chosen = dots(sites, sites), np.full(len(sites), np.inf), [0]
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
