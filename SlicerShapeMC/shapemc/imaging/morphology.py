"""Binary morphology, local filters and connected components on 3D arrays, with sizes in millimetres.

Every `spacing` here is the (3,) voxel size in mm, in the order of the array's axes. The border of the array neither
erodes nor dilates a mask.

SciPy does the work, with two exceptions that lung segmentation needs for its speed: `dilate` and `Components.means`.
Their docstrings give the measurements, which are CPU times of the whole `shapemc segment` command on two chest CTs.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints

Box = tuple[slice, ...]

# `dilate` scales squared distances so that the squared radius has this value. The sum of two then fits in a byte.
SCALED_SQUARED_RADIUS = 100

MAX_BLUR_WEIGHT = 0.25  # of each neighbour in `blur`; this is the binomial kernel (1, 2, 1) / 4, with σ = 0.7 voxels


def dilate(mask: Bools, radius: float, spacing: Floats) -> Bools:
    """Return the voxels that lie within `radius` mm of the mask. An axis with infinite spacing is not dilated.

    This is a distance transform that stops at the radius. A squared distance is a sum over the axes, so it can be
    minimized along one axis at a time. With the libraries' routines, `shapemc segment` takes 1.9 to 2.2 times as long
    (SciPy's `binary_dilation`), 2.0 to 2.5 times (SimpleITK's `BinaryDilate`) or 3 to 8 times (SciPy's
    `distance_transform_edt`).
    """
    out_of_range = np.uint8(SCALED_SQUARED_RADIUS + 1)
    squared_distances = (~mask).view(np.uint8) * out_of_range
    for axis, voxel_size in enumerate(spacing):
        previous = squared_distances.copy()
        result = squared_distances.swapaxes(0, axis)  # a view, so writing to it updates `squared_distances`
        for shift in range(1, int(radius / voxel_size) + 1):
            squared_shift = np.uint8(SCALED_SQUARED_RADIUS * (shift * voxel_size / radius) ** 2)
            candidates = (previous + squared_shift).swapaxes(0, axis)
            np.minimum(result[shift:], candidates[:-shift], out=result[shift:])
            np.minimum(result[:-shift], candidates[shift:], out=result[:-shift])
    return squared_distances <= SCALED_SQUARED_RADIUS


def erode(mask: Bools, radius: float, spacing: Floats) -> Bools:
    """Return the voxels of the mask that lie more than `radius` mm from its background."""
    return ~dilate(~mask, radius, spacing)


def close(mask: Bools, radius: float, spacing: Floats) -> Bools:
    """Return the closing of the mask with a ball of `radius` mm. The gap to the array's border is not filled."""
    margins = (radius / spacing).astype(int) + 1
    padded = np.pad(mask, np.c_[margins, margins])
    closing = erode(dilate(padded, radius, spacing), radius, spacing)
    without_padding = tuple(slice(margin, -margin) for margin in margins)
    return closing[without_padding]


def dilate_one_voxel(mask: Bools) -> Bools:
    """Return the mask together with the voxels that share a face with it."""
    return ndimage.binary_dilation(mask)


def blur(values: Floats, sigma: float, spacing: Floats) -> Floats:
    """Return the values smoothed by a kernel of three voxels along each axis.

    Its standard deviation is `sigma` mm, or 0.7 voxels if that is less. Unlike a sampled Gaussian, it has exactly this
    standard deviation even when that is much smaller than a voxel.
    """
    for axis, voxel_size in enumerate(spacing):
        weight = min((sigma / voxel_size) ** 2 / 2, MAX_BLUR_WEIGHT)
        values = ndimage.correlate1d(values, [weight, 1 - 2 * weight, weight], axis, mode="nearest")
    return values


def local_mean(values: Floats | Bools, width: float, spacing: Floats) -> Floats:
    """Return the mean in a cube of about `width` mm around each voxel. Voxels outside the array count as zero."""
    odd_sizes = (width / spacing).astype(int) // 2 * 2 + 1
    return ndimage.uniform_filter(values, odd_sizes, output=np.float32, mode="constant")


def bounding_box(voxels: NDArray[np.generic], margin: Ints | int = 0) -> Box:
    """Return the slices that contain all positive voxels, with `margin` more voxels on each side where there is room.

    The slices are empty if no voxel is positive.
    """
    projection = voxels.max(axis=0, initial=0)
    profiles = [
        voxels.max(axis=(1, 2), initial=0),
        projection.max(axis=1, initial=0),
        projection.max(axis=0, initial=0),
    ]
    box = []
    for profile, extra in zip(profiles, np.broadcast_to(margin, 3), strict=True):
        occupied = np.flatnonzero(profile)
        if len(occupied):
            box.append(slice(max(occupied[0] - extra, 0), occupied[-1] + 1 + extra))
        else:
            box.append(slice(0, 0))
    return tuple(box)


def box_start(box: Box) -> Ints:
    """Return the (3,) array index of the first voxel of a box."""
    return np.array([side.start for side in box])


def largest_component(mask: Bools) -> Bools:
    """Return the largest face-connected component of the mask."""
    labels, count = ndimage.label(mask)
    if count <= 1:
        return mask
    return labels == np.bincount(labels[mask]).argmax()


class Components:
    """The face-connected components of a mask. With `axial`, each slice along the first axis is labelled separately.

    Attributes:
        count: The number of components.
        voxel_counts: The (count,) number of voxels in each.
        volumes_ml: The (count,) volume of each in mL.
    """

    def __init__(self, mask: Bools, spacing: Floats, *, axial: bool = False) -> None:
        connectivity = ndimage.generate_binary_structure(3, 1)
        if axial:
            connectivity[[0, 2]] = False
        labels, self.count = ndimage.label(mask, connectivity)
        self._shape = mask.shape
        self._flat_indices = np.flatnonzero(mask)
        self._component_of_voxel = labels.take(self._flat_indices) - 1
        self.voxel_counts = np.bincount(self._component_of_voxel, minlength=self.count)
        self.volumes_ml = self.voxel_counts * spacing.prod() / 1000

    def means(self, values: Floats | Ints | Bools) -> Floats:
        """Return the (count,) mean of `values` in each component. `values` must broadcast to the mask's shape.

        The mean of a mask is the fraction of the component that lies in it. Only the voxels of the components are
        read. With `ndimage.mean`, which reads the whole label image, `shapemc segment` takes 18 to 23% longer.
        """
        values_in_mask = np.broadcast_to(values, self._shape).ravel().take(self._flat_indices)
        return np.bincount(self._component_of_voxel, values_in_mask, self.count) / self.voxel_counts

    def mask(self, selected: Bools) -> Bools:
        """Return the mask of the components that are marked in `selected` (count,)."""
        mask = np.zeros(self._shape, bool)
        mask.ravel()[self._flat_indices] = selected[self._component_of_voxel]
        return mask
