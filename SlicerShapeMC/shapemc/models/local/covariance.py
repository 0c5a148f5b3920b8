"""The covariance of the local model between any two sets of points, as a weighted sum of terms.

Each term has the form k(x, y) · Σ g(x) g(y)ᵀ. The g are vector fields, and the strength of each varies from place to
place as a Gaussian process with the correlation k. Every term has a kernel k at each of five length scales.

If the fields g are the training cases less their mean, the term is the localized sample covariance of Wilms, Ehrhardt
and Forkert (MICCAI 2020). It is also the covariance of infinitely many virtual samples, where k is the probability that
x and y come from the same case. The other fields form a smooth prior, as in the Gaussian process models of Lüthi and
colleagues. `covariance_terms` lists all of them, and docs/methods/local.md explains them.

1. `Layout` normalizes the geometry of the points, picks subsets of them, and finds their plane of symmetry.
2. `FeatureSource` computes the fields g at any chosen points, as `Features`.
3. `covariance_terms` gives the terms between two sets of `Features`, and `Covariance` adds them with their weights.

Lengths are in root mean square radii of the points, so that the unit of the data does not matter.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, dot_products, lengths
from shapemc.models.domain import Domain

# All settings in this module were set by trial during development, on the data sets that docs/benchmarks.md names.

# Lengths, in root mean square radii.
LENGTH_SCALES = np.array([np.inf, 1.2, 0.6, 0.3, 0.15], np.float32)  # of the Gaussian kernels. The first is constant.
BLUR_WIDTH = np.array([0.3], np.float32)
FOLD_WIDTH = 0.1  # It rounds the crease that folding makes at the plane of symmetry.
REFLECTION_WIDTH = 0.6  # A sudden change of sign at that plane would tear a surface that crosses it.
MEAN_DIFFERENCE_LENGTH = 0.75  # Two points of a field count as this far apart if their means differ by the mean's size.

# Numbers of points.
PROBE_POINTS = 2048
ANCHOR_VALUES = 768  # the number of anchors times the values at each
ANCHOR_VALUES_PER_MODE = 2  # A high rank gets more anchors.
SYMMETRY_TEST_POINTS = 256
POINTS_PER_CHUNK = 64  # The correlations of this many points with the anchors fit in the processor's cache.
SLOPE_ANCHOR_STRIDE = 4  # Every fourth anchor is enough to estimate the typical gradient of the mean.

MIN_AXIS_VARIANCE = 0.01  # As a fraction of the largest. The points count as flat along an axis with less.
MAX_CENTRED_MEAN = 1e-3  # The cases count as centred if their mean varies by less than this fraction of their offsets.
MIN_EXPONENT = -20  # Products of smaller correlations can be subnormal numbers, with which processors are very slow.
TIE_BREAK = 0.001  # Farthest point sampling prefers early points by up to this fraction.


@dataclass(frozen=True, eq=False)
class Layout:
    """The geometry of the points, without their position and their unit.

    Attributes:
        sites: (points, d) the locations of the points, centred and with a root mean square radius of 1.
        is_shape: whether the values are the coordinates of the points. Otherwise they are a field.
        mirror_normal: (d,) the normal of the plane through the centre about which the points are most symmetric.
        probes: the numbers of random points, enough to estimate any average over all points.
        anchors: the numbers of evenly spaced points, from which the modes are interpolated. Any leading part of
            them is evenly spaced too.
    """

    sites: Floats
    is_shape: bool
    mirror_normal: Floats
    probes: Ints
    anchors: Ints

    @classmethod
    def from_mean(cls, mean: Floats, domain: Domain, rng: np.random.Generator, rank: int = 0) -> "Layout":
        """Return the layout of a (points, dims) mean, with enough anchors for `rank` modes."""
        points, dims = mean.shape
        is_shape = domain.holds_coordinates(dims)
        sites = domain.sites(mean)
        sites = sites - sites.mean(axis=0)
        sites /= _rms_length(sites)

        anchor_count = max(anchors_for_values(ANCHOR_VALUES, dims), ANCHOR_VALUES_PER_MODE * rank // dims + 1)
        probe_count = min(points, max(PROBE_POINTS, anchor_count))
        probes = np.sort(rng.choice(points, probe_count, replace=False))
        anchors = probes[farthest_point_sample(sites[probes], anchor_count)]
        mirror_normal = _symmetry_normal(sites[probes], mean[probes] / _rms_length(mean[probes]), is_shape)
        return cls(sites, is_shape=is_shape, mirror_normal=mirror_normal, probes=probes, anchors=anchors)


def anchors_for_values(values: int, dims: int) -> int:
    """Return the number of anchors that hold `values` values. Scalars get no more anchors than 2D vectors do."""
    return values // max(dims, 2)


def farthest_point_sample(sites: Floats, count: int) -> Ints:
    """Return the numbers of at most `count` of the (n, d) sites, each the farthest from those before it."""
    if count >= len(sites):
        return np.arange(len(sites))
    # On a grid many distances are equal. The slight preference keeps rounding errors from deciding between them.
    preference = np.linspace(1, 1 - TIE_BREAK, len(sites))
    squared_norms = dot_products(sites, sites)
    squared_distances = np.full(len(sites), np.inf)  # from each site to the nearest chosen one
    chosen = [0]
    while len(chosen) < count:
        last = chosen[-1]
        to_last = squared_norms + squared_norms[last] - sites @ (2 * sites[last])
        np.minimum(squared_distances, to_last, out=squared_distances)
        squared_distances[last] = -1
        chosen.append(int((squared_distances * preference).argmax()))
    return np.array(chosen)


def _symmetry_normal(sites: Floats, mean: Floats, is_shape: bool) -> Floats:
    """Return the (d,) principal axis along which a reflection changes the centred (n, d) sites the least.

    If the (n, dims) mean is a displacement field, its vectors are reflected and compared too.
    """
    variances, axes = np.linalg.eigh(sites.T @ sites)
    # A flat shape is its own mirror image in its own plane, which says nothing about its symmetry.
    candidates = axes.T[variances >= MIN_AXIS_VARIANCE * variances[-1]]
    is_displacement = mean.shape == sites.shape and not is_shape
    vectors = np.stack([sites, mean] if is_displacement else [sites], axis=1)
    tree = KDTree(vectors.reshape(len(sites), -1))
    subset = vectors[:: len(sites) // SYMMETRY_TEST_POINTS + 1]

    asymmetries = []
    for axis in candidates:
        reflected = subset - 2 * (subset @ axis)[..., None] * axis
        distances, _ = tree.query(reflected.reshape(len(subset), -1))
        asymmetries.append(distances.mean())
    return candidates[np.argmin(asymmetries)]


def _rms_length(vectors: Floats) -> float:
    """Return the root mean square length of (n, ...) vectors. It is used as a divisor, so it is 1 if all are zero."""
    return float(np.linalg.norm(vectors)) / len(vectors) ** 0.5 or 1.0


def gaussian_kernels(a: Floats, b: Floats, length_scales: Floats = LENGTH_SCALES) -> Floats:
    """Return the (scales, n, m) correlations exp(−distance² / (2 scale²)) between (n, d) and (m, d) locations."""
    squared_distances = dot_products(a, a)[:, None] + dot_products(b, b) - 2 * (a @ b.T)
    exponents = squared_distances * (-0.5 / length_scales**2)[:, None, None]
    np.maximum(exponents, MIN_EXPONENT, out=exponents)
    return np.exp(exponents, out=exponents)


# The fields g


class Features(NamedTuple):
    """Everything that the covariance depends on at n points. The arrays are float32, with values of about unit size.

    Attributes:
        sites: (n, d) as in the layout.
        folded_sites: (n, d) the sites, with one side of the plane of symmetry reflected onto the other.
        locations: (n, ...) the coordinates in which the kernels measure distance. For a shape they are the sites.
            For a field they also hold its blurred mean, so that kernels are shorter where the mean changes quickly.
        folded_locations: (n, ...) the same for the folded sites, with only the length of the blurred mean.
        mean: (n, dims, 1) the mean of a field, or the mean shape relative to its centre.
        mean_gradient: (n, dims, d) the gradient of a field's blurred mean. For a shape it is empty.
        offsets: (n, dims, cases) the training cases less their mean. For the prior alone it is empty.
        blurred_offsets: (n, dims, cases) those offsets, blurred.
        mirrored_axes: (n, dims, dims) the coordinate axes, reflected on one side of the plane of symmetry.
    """

    sites: Floats
    folded_sites: Floats
    locations: Floats
    folded_locations: Floats
    mean: Floats
    mean_gradient: Floats
    offsets: Floats
    blurred_offsets: Floats
    mirrored_axes: Floats

    def select(self, rows: slice) -> "Features":
        """Return the features of some of the points."""
        return Features(*(array[rows] for array in self))


class FeatureSource:
    """Computes the `Features` of chosen points. Those of all points at once would need too much memory.

    Args:
        samples: (N, points, dims) without NaN.
        cases: the numbers of the samples to use.
        layout: the layout of the points.
        learned: whether to use the offsets of the cases. If not, only their mean is used.
        mean: (points, dims) a mean to use instead of that of the cases.
    """

    def __init__(self, samples: Floats, cases: Ints, layout: Layout, learned: bool, mean: Floats | None = None) -> None:
        self._samples = samples
        self._cases = cases
        self._layout = layout
        self._mean = mean
        self._anchor_sites = layout.sites[layout.anchors].astype(np.float32)
        anchor_mean, anchor_offsets = self._mean_and_offsets(layout.anchors)
        self._case_factors = _robust_case_factors(anchor_offsets) if learned else np.zeros(0)

        # If the user has subtracted the mean of all cases, then the mean of all but one is a multiple of that one case.
        # It would reveal the left-out case to the tuning, so an infinite divisor removes the mean from the features.
        mean_of_all_cases = samples[:, layout.anchors].mean(axis=0)
        is_centred = mean_of_all_cases.std(axis=0).max() < MAX_CENTRED_MEAN * anchor_offsets.std()
        self._mean_size = np.inf if is_centred else _rms_length(anchor_mean)

        # Everything that is blurred goes into one array, so that `_blur` needs only one matrix product.
        scaled_mean = (anchor_mean / self._mean_size).astype(np.float32)[..., None]
        sites = np.broadcast_to(self._anchor_sites[:, None], (*anchor_mean.shape, self._anchor_sites.shape[1]))
        if layout.is_shape:
            sites = sites[..., :0]  # A shape has no gradient term.
        columns = [self._weighted_offsets(anchor_offsets), scaled_mean, sites, scaled_mean * sites]
        self._anchor_values = np.concatenate(columns, axis=2)
        _, _, mean_gradient = self._blur(self._anchor_sites[::SLOPE_ANCHOR_STRIDE])
        self._gradient_size = _rms_length(mean_gradient)

    def at(self, points: Ints | slice) -> Features:
        """Return the features of the given points."""
        mean, offsets = self._mean_and_offsets(points)
        count, dims = mean.shape
        sites = self._layout.sites[points].astype(np.float32)
        blurred_offsets, blurred_mean, mean_gradient = self._blur(sites)

        # Folding replaces the signed distance from the plane of symmetry by its smoothed absolute value.
        normal = self._layout.mirror_normal
        plane_distances = sites @ normal
        folded_sites = sites + np.outer(np.hypot(plane_distances, FOLD_WIDTH) - plane_distances, normal)
        mirrored_axes = np.broadcast_to(np.eye(dims), (count, dims, dims))
        if dims == len(normal) > 1:
            # This is the identity far on one side of the plane, and the reflection I − 2 n nᵀ far on the other.
            sides = np.tanh(plane_distances / REFLECTION_WIDTH)
            mirrored_axes = mirrored_axes + np.multiply.outer(sides - 1, np.outer(normal, normal))

        if self._layout.is_shape:
            scaled_mean = sites
            mean_coordinates = blurred_mean[:, :0]
        else:
            scaled_mean = mean / self._mean_size
            mean_coordinates = MEAN_DIFFERENCE_LENGTH * blurred_mean
        features = Features(
            sites=sites,
            folded_sites=folded_sites,
            locations=np.c_[sites, mean_coordinates],
            folded_locations=np.c_[folded_sites, lengths(mean_coordinates)],
            mean=scaled_mean[..., None],
            mean_gradient=mean_gradient / self._gradient_size,
            offsets=self._weighted_offsets(offsets),
            blurred_offsets=blurred_offsets,
            mirrored_axes=mirrored_axes / dims**0.5,
        )
        return Features(*(np.asarray(array, np.float32) for array in features))

    def _mean_and_offsets(self, points: Ints | slice) -> tuple[Floats, Floats]:
        """Return the (n, dims) mean and the (cases, n, dims) offsets from it at n points."""
        values = self._samples[:, points][self._cases]
        mean = values.mean(axis=0) if self._mean is None else self._mean[points]
        return mean, values - mean

    def _weighted_offsets(self, offsets: Floats) -> Floats:
        """Return (cases, n, dims) offsets as (n, dims, cases), each times its factor. The prior alone has no cases."""
        used_offsets = offsets[: len(self._case_factors)]
        return (used_offsets.transpose(1, 2, 0) * self._case_factors).astype(np.float32, order="C")

    def _blur(self, sites: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the blurred (n, dims, cases) offsets, (n, dims) mean and (n, dims, d) mean gradient at (n, d) sites.

        Blurring is an average over the anchors with Gaussian weights. The gradient of such an average is proportional
        to the weighted covariance between the values and the sites.
        """
        weights = gaussian_kernels(sites, self._anchor_sites, BLUR_WIDTH)[0]
        weights /= weights.sum(axis=1, keepdims=True)
        averages = np.tensordot(weights, self._anchor_values, 1)
        cases = len(self._case_factors)
        offsets, mean, site_moments = np.split(averages, [cases, cases + 1], axis=2)
        average_sites, mean_times_sites = np.split(site_moments, 2, axis=2)
        return offsets, mean[..., 0], mean_times_sites - mean * average_sites


def _robust_case_factors(offsets: Floats) -> Floats:
    """Return (N,) factors for (N, n, dims) offsets, which give their sum of squares a mean of 1 at a point.

    As under a Student's t distribution, a case far from the mean gets a lower weight, so that it cannot dominate.
    """
    mean_squares = np.einsum("inj,inj->i", offsets, offsets) / offsets.shape[1]
    weights = 1 / (mean_squares + (mean_squares.mean() or 1.0))
    return np.sqrt(weights / (weights @ mean_squares or 1.0))


# The covariance


class Term(NamedTuple):
    """One term of the covariance between n points and m points: `products` times a weighted sum of `kernels`.

    Attributes:
        products: (dims, n, dims, m) the sum Σ g(x) g(y)ᵀ, or an array that broadcasts to that shape.
        kernels: (count, n, m) the correlations k(x, y). Each has a weight of its own.
    """

    products: Floats
    kernels: Floats


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance function, with the weights that the tuning chose.

    Attributes:
        weights: for each term, the (count,) weights of its kernels.
        nugget: the variance of each value that is independent of all other values, which is white noise.
    """

    weights: list[Floats]
    nugget: float

    def matrix(self, a: Features, b: Features) -> Floats:
        """Return the (dims * n, dims * m) covariances between n and m points, without the nugget.

        The rows hold the first coordinate of all points, then the second of all points, and so on. So do the columns.
        """
        return weighted_sum(covariance_terms(a, b), self.weights)

    def multiply(self, a: Features, b: Features, columns: Floats) -> Floats:
        """Return `matrix(a, b)` @ (dims * m, r) columns, as an (n, dims, r) array, without forming the whole matrix."""
        points, dims, _ = a.mean.shape
        columns = np.asarray(columns, np.float32)
        result = np.empty((points, dims, columns.shape[1]), np.float32)
        for start in range(0, points, POINTS_PER_CHUNK):
            rows = slice(start, start + POINTS_PER_CHUNK)
            block = self.matrix(a.select(rows), b) @ columns
            result[rows] = block.reshape(dims, -1, columns.shape[1]).swapaxes(0, 1)
        return result


def covariance_terms(a: Features, b: Features) -> Iterator[Term]:
    """Yield the terms between n points and m points. Each kernel of each term has a variance of about 1 at a point.

    They are yielded one at a time, so that each is still in the processor's cache when it is added.
    """
    kernels = gaussian_kernels(a.locations, b.locations)
    symmetric_kernels = gaussian_kernels(a.folded_locations, b.folded_locations)

    # The local size of a shape, or the local depth of a breath.
    yield Term(_field_products(a.mean, b.mean), kernels)
    if a.mean_gradient.size:
        # Where the pattern of a field lies.
        yield Term(_field_products(a.mean_gradient, b.mean_gradient), kernels)
    if a.offsets.size:
        # Which training case a region resembles: in detail, and roughly but alike on both sides.
        yield Term(_field_products(a.offsets, b.offsets), kernels)
        yield Term(_field_products(a.blurred_offsets, b.blurred_offsets), symmetric_kernels)

    # Local translations and affine maps that both sides share.
    symmetric_affine_kernels = _with_linear_kernels(symmetric_kernels, (a.folded_sites, b.folded_sites))
    yield Term(_field_products(a.mirrored_axes, b.mirrored_axes), symmetric_affine_kernels)

    # Local translations, local affine maps, and the patterns of the training cases in every direction.
    dims = a.mean.shape[1]
    identity = np.eye(dims, dtype=np.float32)[:, None, :, None] / dims
    yield Term(identity, _with_linear_kernels(kernels, (a.sites, b.sites), (a.offsets, b.offsets)))


def weighted_sum(terms: Iterable[Term], weights: list[Floats]) -> Floats:
    """Return the (..., dims * n, dims * m) weighted sum of terms, whose arrays may have leading axes (...)."""
    total: Any = 0
    for term, kernel_weights in zip(terms, weights, strict=True):
        *leading, _, n, m = term.kernels.shape
        kernel = kernel_weights @ term.kernels.reshape(*leading, -1, n * m)
        total += term.products * kernel.reshape(*leading, 1, n, 1, m)
    return total.reshape(*leading, -1, total.shape[-2] * m)


def _field_products(a: Floats, b: Floats) -> Floats:
    """Return Σ g(x) g(y)ᵀ as (dims, n, dims, m), for fields g that are given as (n, dims, r) and (m, dims, r)."""
    rows = a.swapaxes(0, 1).reshape(-1, a.shape[2])
    columns = b.swapaxes(0, 1).reshape(-1, b.shape[2])
    return np.dot(rows, columns.T).reshape(a.shape[1], len(a), b.shape[1], len(b))


def _with_linear_kernels(kernels: Floats, *fields: tuple[Floats, Floats]) -> Floats:
    """Return the (count, n, m) kernels, followed by their products with the linear kernel of each field.

    A field is a pair of (n, ...) and (m, ...) arrays, and is skipped if it is empty. Its linear kernel lets each of
    its components act along any axis. With the sites as the field, for example, that gives all affine maps.
    """
    factors = [np.ones_like(kernels[0])]
    for a, b in fields:
        if a.size:
            factors.append(a.reshape(len(a), -1) @ b.reshape(len(b), -1).T)
    return (np.stack(factors)[:, None] * kernels).reshape(-1, *kernels.shape[1:])
