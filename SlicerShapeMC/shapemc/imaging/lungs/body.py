"""Where the patient is: the body's hollows, its midline, and the edge of the field of view."""

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats
from shapemc.imaging.lungs.hounsfield import AERATED
from shapemc.imaging.morphology import dilated, eroded

_IN_PLANE = np.array([np.inf, 1, 1])  # as a spacing: measure in voxels, and keep within a slice


def padding(hu: Floats) -> Bools:
    """What lies outside the field of view: air without any noise, which no lung is.

    Resampling tools pad with 0 unless told otherwise, which shows in the corners.
    """
    blank = hu < -990
    if (hu[np.ix_([0, -1], [0, -1], [0, -1])] == 0).any():
        blank |= hu == 0
    flat = blank.copy()
    flat[:, 1:] &= hu[:, 1:] == hu[:, :-1]
    flat[..., 1:] &= hu[..., 1:] == hu[..., :-1]
    outside = blank & dilated(eroded(flat, 1, _IN_PLANE), 2.3, _IN_PLANE)
    # A voxel that is part padding and part chest wall would pass for lung.
    return outside | (dilated(outside, 1, _IN_PLANE) & dilated(hu > AERATED, 1.5, _IN_PLANE))


def walled_in(body: Bools) -> Bools:
    """Where the body lies on at least three of the four axial sides; the field of view may have cut one off."""
    sides = np.zeros(body.shape, np.uint8)
    for axis in (1, 2):
        at = np.expand_dims(np.arange(body.shape[axis], dtype=np.int16), (0, 3 - axis))
        lines = np.ascontiguousarray(np.moveaxis(body, axis, 0))
        order = np.arange(len(lines), 0, -1, dtype=np.int16)[:, None, None]
        sides += at >= np.expand_dims(len(lines) - (lines * order).max(axis=0), axis)
        sides += at < np.expand_dims((lines * order[::-1]).max(axis=0), axis)
    return sides >= 3


def spine_column(hu: Floats, spacing: Floats) -> int:
    """The column of the midline: where thick bone runs through all the slices, or failing that the body's middle."""
    bone = np.clip(hu - 100, 0, 200).mean(axis=0) / 200
    bone = ndimage.gaussian_filter(bone, 15 / spacing[1:], mode="constant").max(axis=0)
    columns = np.arange(len(bone))
    middle = np.average(columns, weights=(hu > -200).sum(axis=(0, 1)) + 1e-9)
    return int(np.argmax(bone - 0.05 * ((columns - middle) * spacing[2] / 100) ** 2))
