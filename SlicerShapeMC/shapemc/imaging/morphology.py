"""Binary morphology, local filters and connected components on 3D arrays, with sizes in millimetres.

Every `spacing` here is the (3,) voxel size in mm, in the order of the array's axes. The border of the array neither
erodes nor dilates a mask.

`scipy.ndimage` has all these operations, but its general routines visit one voxel at a time. Most filters here combine
shifted views of whole arrays instead, and the components are found from runs of voxels, which is faster.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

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
        if voxel_size > radius:
            continue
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
    dilated = mask.copy()
    for axis in range(mask.ndim):
        source = mask.swapaxes(0, axis)
        result = dilated.swapaxes(0, axis)
        result[1:] |= source[:-1]
        result[:-1] |= source[1:]
    return dilated


def blur(values: Floats, sigma: float, spacing: Floats) -> Floats:
    """Return the values smoothed by a kernel of three voxels along each axis.

    Its standard deviation is `sigma` mm, or 0.7 voxels if that is less. Unlike a sampled Gaussian, it has exactly this
    standard deviation even when that is much smaller than a voxel.
    """
    blurred = values.copy()
    for axis, voxel_size in enumerate(spacing):
        weight = min((sigma / voxel_size) ** 2 / 2, MAX_BLUR_WEIGHT)
        lines = blurred.swapaxes(0, axis)
        # Each pair of neighbours exchanges this part of its difference.
        exchange = lines[1:] - lines[:-1]
        exchange *= float(weight)
        lines[:-1] += exchange
        lines[1:] -= exchange
    return blurred


def local_mean(values: Floats | Bools, width: float, spacing: Floats) -> Floats:
    """Return the mean in a cube of about `width` mm around each voxel. Voxels outside the array count as zero."""
    odd_sizes = (width / spacing).astype(int) // 2 * 2 + 1
    return ndimage.uniform_filter(values, odd_sizes, output=np.float32, mode="constant")


def bounding_box(voxels: NDArray[np.generic], margin: Ints | int = 0) -> Box:
    """Return the slices that contain all positive voxels, with `margin` more voxels on each side where there is room.

    The slices are empty if no voxel is positive.
    """
    projection = voxels.max(axis=0, initial=0)
    rows = _occupied_range(projection.max(axis=1, initial=0))
    columns = _occupied_range(projection.max(axis=0, initial=0))
    slices = _occupied_range(voxels[:, rows].max(axis=(1, 2), initial=0))
    if slices.stop == 0:
        return (slices,) * 3
    sides = zip((slices, rows, columns), np.broadcast_to(margin, 3), strict=True)
    return tuple(slice(max(side.start - extra, 0), side.stop + extra) for side, extra in sides)


def _occupied_range(profile: NDArray[np.generic]) -> slice:
    """Return the slice from the first to the last nonzero value of a 1D array."""
    occupied = np.flatnonzero(profile)
    return slice(occupied[0], occupied[-1] + 1) if len(occupied) else slice(0, 0)


def box_start(box: Box) -> Ints:
    """Return the (3,) array index of the first voxel of a box."""
    return np.array([side.start for side in box])


def largest_component(mask: Bools) -> Bools:
    """Return the largest face-connected component of the mask."""
    components = Components(mask, np.ones(3))
    if components.count <= 1:
        return mask
    return components.mask(np.arange(components.count) == components.voxel_counts.argmax())


def fill_cavities(mask: Bools) -> Bools:
    """Return the mask together with the background that it encloses."""
    background = Components(~np.pad(mask, 1), np.ones(3))
    outside = background.mask(np.arange(background.count) == 0)  # The first component holds the first voxel.
    return ~outside[1:-1, 1:-1, 1:-1]


class Components:
    """The face-connected components of a mask. With `axial`, each slice along the first axis is labelled separately.

    A *run* is an unbroken sequence of the mask's voxels along the last axis. There are far fewer runs than voxels, so
    the components are found in the graph of runs that touch. They are numbered in the order of their first voxels.

    Attributes:
        count: The number of components.
        voxel_counts: The (count,) number of voxels in each.
        volumes_ml: The (count,) volume of each in mL.
    """

    def __init__(self, mask: Bools, spacing: Floats, *, axial: bool = False) -> None:
        self._shape = mask.shape
        self._run_bounds = _run_bounds(mask)
        starts, stops = self._run_bounds.T

        # Where two neighbouring rows overlap, each run of the overlap joins one run of each row.
        _, row_count, row_length = mask.shape
        strides = {1: row_length} if axial else {1: row_length, 0: row_count * row_length}
        touching_voxels = []
        for axis, stride in strides.items():
            overlap = mask.copy()
            lines = overlap.swapaxes(0, axis)
            lines[:-1] &= mask.swapaxes(0, axis)[1:]
            lines[-1:] = False
            overlap_starts = _run_bounds(overlap)[:, 0]
            touching_voxels.append([overlap_starts, overlap_starts + stride])
        touching_runs = np.searchsorted(starts, np.hstack(touching_voxels), side="right") - 1
        graph = sparse.coo_array((np.ones(touching_runs.shape[1]), touching_runs), shape=(len(starts), len(starts)))

        self.count, self._component_of_run = connected_components(graph, directed=False)
        self.voxel_counts = np.bincount(self._component_of_run, stops - starts, self.count).astype(int)
        self.volumes_ml = self.voxel_counts * spacing.prod() / 1000

    def means(self, values: Floats | Ints | Bools) -> Floats:
        """Return the (count,) mean of `values` in each component. `values` must broadcast to the mask's shape.

        The mean of a mask is the fraction of the component that lies in it.
        """
        flat_values = np.broadcast_to(values.astype(np.float32, copy=False), self._shape).ravel()
        bounds = self._run_bounds[self._run_bounds < len(flat_values)]
        run_sums = np.add.reduceat(flat_values, bounds)[::2]  # The other sums are those of the gaps between the runs.
        return np.bincount(self._component_of_run, run_sums, self.count) / self.voxel_counts

    def mask(self, selected: Bools) -> Bools:
        """Return the mask of the components that are marked in `selected` (count,)."""
        starts, stops = self._run_bounds[selected[self._component_of_run]].T
        return mask_of_runs(starts, stops, self._shape)


def mask_of_runs(starts: Ints, stops: Ints, shape: tuple[int, ...]) -> Bools:
    """Return the mask that is true from each of the (n,) increasing flat indices `starts` to just before its stop."""
    # The flattened mask is a sequence of gaps and runs, which begins and ends with a gap.
    lengths = np.diff(np.column_stack([starts, stops]).ravel(), prepend=0, append=np.prod(shape))
    is_run = np.arange(len(lengths)) % 2 == 1
    return is_run.repeat(lengths).reshape(shape)


def _run_bounds(mask: Bools) -> Ints:
    """Return the (runs, 2) flat indices of the first voxel of each run, and of the voxel after its last."""
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    row_numbers = changes // (mask.shape[-1] + 1)  # Each row of the differences is one longer than that of the mask.
    return (changes - row_numbers).reshape(-1, 2)
