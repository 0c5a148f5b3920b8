"""The fields from which the covariance is made, worked out for a few points at a time."""

from typing import NamedTuple

import numpy as np

from shapemc.arrays import Floats, Ints, lengths
from shapemc.models.local.layout import Layout, gaussians, radius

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
