"""Morphology with balls measured in millimetres. The array's border neither erodes nor dilates."""

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints

_RIM = 100  # the squared radius, in units that let squared distances add within a byte


def dilated(mask: Bools, radius: float, spacing: Floats) -> Bools:
    """Everything within `radius` of the mask.

    Squared distance is a sum over the axes, so it is minimized one axis at a time, and only out
    to the radius, which is far less work than a distance transform.
    """
    squares = (~mask).view(np.uint8) * np.uint8(_RIM + 1)
    for axis, step in enumerate(spacing):
        source = squares.copy()
        nearest = squares.swapaxes(0, axis)
        for shift in range(1, int(radius / step) + 1):
            moved = (source + np.uint8(_RIM * (shift * step / radius) ** 2)).swapaxes(0, axis)
            np.minimum(nearest[shift:], moved[:-shift], out=nearest[shift:])
            np.minimum(nearest[:-shift], moved[shift:], out=nearest[:-shift])
    return squares <= _RIM


def eroded(mask: Bools, radius: float, spacing: Floats) -> Bools:
    return ~dilated(~mask, radius, spacing)


def dilate_one_voxel(mask: Bools) -> Bools:
    """The mask and the voxels that share a face with it."""
    return dilated(mask, 1.0, np.ones(3))


def closed(mask: Bools, radius: float, spacing: Floats) -> Bools:
    """The mask with gaps narrower than the ball filled, but not the gap to the array's border."""
    margins = (radius / spacing).astype(int) + 1
    padded = np.pad(mask, np.c_[margins, margins])
    inner = tuple(slice(margin, -margin) for margin in margins)
    return eroded(dilated(padded, radius, spacing), radius, spacing)[inner]


def largest(mask: Bools) -> Bools:
    """The mask's largest connected piece."""
    pieces, count = ndimage.label(mask)
    return pieces == np.bincount(pieces[mask]).argmax() if count > 1 else mask


def blurred(values: Floats, sigma: float, spacing: Floats) -> Floats:
    """A three-tap blur along each axis, with deviation `sigma` mm, or 0.7 voxels if that is less."""
    for axis, step in enumerate(spacing):
        source = values.swapaxes(0, axis)
        flow = np.float32(min((sigma / step) ** 2 / 2, 0.25)) * (source[1:] - source[:-1])
        values = values.copy()
        values.swapaxes(0, axis)[:-1] += flow
        values.swapaxes(0, axis)[1:] -= flow
    return values


def local_mean(values: Floats | Bools, width: float, spacing: Floats) -> Floats:
    """The mean over a cube of about `width` mm around each voxel, with zeros beyond the border."""
    return ndimage.uniform_filter(values, (width / spacing).astype(int) | 1, output=np.float32, mode="constant")


class Pieces:
    """The connected pieces of a mask, and averages over each. Axial pieces keep within their slice."""

    def __init__(self, mask: Bools, spacing: Floats, *, axial: bool = False) -> None:
        neighbours = ndimage.generate_binary_structure(3, 1)
        neighbours[[0, 2]] &= not axial
        labels, self.count = ndimage.label(mask, neighbours)
        self.shape = mask.shape
        self.voxels = np.flatnonzero(mask)
        self.owners = labels.take(self.voxels) - 1
        self.sizes = np.bincount(self.owners, minlength=self.count)
        self.millilitres = self.sizes * spacing.prod() / 1000

    def means(self, values: Floats | Ints | Bools) -> Floats:
        """(count,) means of `values`, an array that broadcasts to the mask's shape."""
        inside = np.broadcast_to(values, self.shape).ravel().take(self.voxels)
        return np.bincount(self.owners, inside, self.count) / self.sizes

    def mask(self, chosen: Bools) -> Bools:
        """The pieces marked in `chosen` (count,)."""
        mask = np.zeros(self.shape, bool)
        mask.ravel()[self.voxels] = chosen[self.owners]
        return mask
