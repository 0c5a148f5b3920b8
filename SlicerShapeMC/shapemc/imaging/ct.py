"""The first and the last step of lung segmentation: from a CT to a coarse array in HU, and back to the CT's grid.

1. `check_volume` refuses an image that is not one 3D volume of a plausible size.
2. `WorkingGrid` reorders the axes to (superior, posterior, left), and groups the voxels into blocks of about 2 mm.
3. `hounsfield_units` averages each block, and removes the offset of 1000 or 1024 with which some files store HU. It
   refuses an image whose values are not those of a CT.
4. `WorkingGrid.paint` interpolates a result from the blocks back to the voxels.
5. `check_lung_size` refuses an image that was saved without its voxel size, and `check_head_is_up` one that is upside
   down.

The steps between 3 and 4 are in `lung_segmentation`.
"""

from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.imaging.morphology import bounding_box

# Unless a comment gives another origin, the settings below were set by trial during development.

WORKING_VOXEL_MM = 2.0  # finer scans are averaged to about this size

MIN_VOXELS_PER_AXIS = 4
MIN_EXTENT_MM = 10
MAX_EXTENT_MM = 2500

MIN_HU = -1024.0  # the usual lowest value of a CT; lower values are padding outside the field of view
MAX_HU = 3000  # higher values are metal
MAX_AERATED_HU = -400.0  # about halfway from lung to chest wall, so a voxel below it is mostly lung or air

# Recognizing the offset that was added to the HU
SAMPLES_PER_AXIS = 40  # at most; the offset is found from this sample of the voxels
WATER_ABOVE_AIR_HU = 1000  # by the definition of the Hounsfield scale
SOFT_TISSUE_RANGE_HU = 200  # on either side of water
MAX_BONE_TO_SOFT_TISSUE = 0.08  # without an offset, the ratio of the voxels near 1000 to the voxels near 0
MAX_STORED_AIR = 60  # with an offset, air is stored as about 0 (offset 1000) or about 24 (offset 1024)
STORED_AIR_BOUNDARY = 15  # separates those two

# Recognizing a CT: most of the matter in it has about the density of water.
WATER_LIKE_RANGE_HU = 250  # on either side of water
MIN_WATER_LIKE_FRACTION = 0.55
MIN_MATTER_HU_WITH_OFFSET = -750  # stricter, because an image without negative values may be an MR
MAX_LABEL_MAP_VALUES = 128  # an image with fewer distinct values is called a label map in the error message

# Recognizing an MR whose muscle happens to be near 1000. Under the skin lies fat, which is bright in an MR. In the 14
# CTs of benchmarks/segmentation.py, at most 1% of the voxels there are above this value.
MAX_UNDER_SKIN_HU = 150
MAX_BRIGHT_UNDER_SKIN = 0.25  # the fraction above that value from which an image is refused
MAX_ROOM_AIR_HU = -950
UNDER_SKIN_DEPTH_MM = 4
UNDER_SKIN_SLICES = 16  # about this many are examined

# The extent of an adult's two lungs along (superior, posterior, left). In the same 14 CTs, it is 189 to 315, 168 to 234
# and 238 to 306 mm.
MIN_LUNG_EXTENT_MM = (140, 120, 190)
MAX_LUNG_EXTENT_MM = (400, 270, 350)

# Scanners reconstruct slices of these numbers of pixels. The pixels are 0.5 to 0.98 mm wide in a chest CT.
SCANNER_MATRIX_SIZES = (512, 768, 1024)

# See `_dome_slope`. The mean of both lungs was 0.7 to 1.3 in 18 real CTs and 10 masks at exhale. It was above −0.3 in
# any range of their slices. An image that is upside down has the opposite sign.
MIN_DOME_SLOPE = -0.4
MIN_DOME_HEIGHT_MM = 100  # a shorter part of a lung is not judged
DOME_SAMPLING_MM = 4

REMEDY = "Give a chest CT in Hounsfield units, or a segmentation of the lungs."


def check_volume(ct: sitk.Image) -> None:
    """Raise `InputError` unless the image is one 3D volume of scalars, with a size that is possible for a chest."""
    if ct.GetDimension() != 3 or min(ct.GetSize()) < MIN_VOXELS_PER_AXIS:
        size = " × ".join(str(count) for count in ct.GetSize())
        raise InputError(f"The image has {size} voxels, which is not one 3D volume. Give a whole chest CT.")
    extent = np.multiply(ct.GetSize(), ct.GetSpacing())
    if extent.min() < MIN_EXTENT_MM or extent.max() > MAX_EXTENT_MM:
        size = " × ".join(f"{length:.3g}" for length in extent)
        raise InputError(
            f"The image measures {size} mm, which is not the size of a chest. Check that its spacing is in millimetres."
        )
    if ct.GetNumberOfComponentsPerPixel() != 1:
        raise InputError(f"The image holds colours or vectors, so it is not a CT. {REMEDY}")
    check_voxel_size_is_kept(ct)


def check_voxel_size_is_kept(image: sitk.Image) -> None:
    """Raise `InputError` if a scan or a mask has the slices of a scanner, and the header of a bare array.

    This finds a lost voxel size even if the true one is so near 1 mm that the anatomy has a plausible size.
    """
    sizes = image.GetSize()
    for size in SCANNER_MATRIX_SIZES:
        if sizes.count(size) >= 2 and _has_default_geometry(image):
            raise InputError(
                f"The image has a scanner's slices of {size} × {size} pixels, but its voxel size is 1 mm and its "
                "origin is 0. So it seems to have lost its spacing, as when it is saved from an array. Save it again "
                "with the spacing and the origin of the original scan."
            )


@dataclass(frozen=True, eq=False)
class WorkingGrid:
    """A scan's voxels grouped into blocks, with array axes as near as possible to (superior, posterior, left).

    An oblique scan is not resampled. Its axes are only reordered and reversed.

    Attributes:
        axis_order: The (3,) axis of the scan's array that each working axis comes from.
        flips: For each working axis, the slice that keeps or reverses its direction.
        block_shape: The (3,) number of the scan's voxels in one block, along the working axes.
        spacing: The (3,) size of a block in mm.
    """

    axis_order: Ints
    flips: tuple[slice, ...]
    block_shape: Ints
    spacing: Floats

    @classmethod
    def from_scan(cls, scan: sitk.Image) -> "WorkingGrid":
        """Return the working grid of a 3D image."""
        # The rows are the directions superior, posterior and left. The columns are the array axes k, j and i.
        cosines = np.reshape(scan.GetDirection(), (3, 3))[::-1, ::-1]
        best_order = max(permutations(range(3)), key=lambda order: np.abs(cosines[:, order]).trace())
        axis_order = np.array(best_order)
        flips = tuple(slice(None, None, 1 if cosine > 0 else -1) for cosine in cosines[:, axis_order].diagonal())
        voxel_size = np.array(scan.GetSpacing())[::-1][axis_order]
        block_shape = np.maximum(np.round(WORKING_VOXEL_MM / voxel_size), 1).astype(int)
        return cls(axis_order, flips, block_shape, spacing=voxel_size * block_shape)

    def reorient(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """Return a view, with the working axes, of a [k, j, i] array on the scan's grid."""
        return voxels.transpose(self.axis_order)[self.flips]

    def scan_indices(self, blocks: Floats, scan_shape: tuple[int, ...]) -> Floats:
        """Return the scan's continuous indices (i, j, k) at (n, 3) indices of blocks. Its array has `scan_shape`."""
        positions = (blocks + 0.5) * self.block_shape - 0.5
        indices = np.empty_like(positions)
        for axis, scan_axis in enumerate(self.axis_order):
            is_reversed = self.flips[axis].step < 0
            indices[:, scan_axis] = (
                scan_shape[scan_axis] - 1 - positions[:, axis] if is_reversed else positions[:, axis]
            )
        return indices[:, ::-1]

    def block_means(self, voxels: NDArray[Any]) -> Floats:
        """Return the mean in each block of a [k, j, i] array on the scan's grid. Incomplete blocks are left out."""
        reoriented = self.reorient(voxels)
        depth, height, width = self.block_shape
        slab_count, row_count, column_count = reoriented.shape // self.block_shape
        means = np.empty((slab_count, row_count, column_count), np.float32)
        for index in range(slab_count):  # one slab at a time, so that the whole scan is never copied
            slab = reoriented[index * depth : (index + 1) * depth, : row_count * height, : column_count * width]
            row_sums = slab.reshape(depth, row_count, height, -1).sum(axis=(0, 2), dtype=np.float32)
            means[index] = sum(row_sums[:, offset::width] for offset in range(width))
        means /= self.block_shape.prod()
        return means

    def paint(self, labels: Ints, label: int, fractions: Floats, first_block: Ints) -> None:
        """Write `label` into the scan's voxels at which the linearly interpolated `fractions` exceed one half.

        Args:
            labels: The [k, j, i] array on the scan's grid that is written to.
            label: The value to write.
            fractions: Values from 0 to 1 on a box of blocks.
            first_block: The (3,) index of the first block of that box on the working grid.
        """
        reoriented = self.reorient(labels)
        starts = first_block * self.block_shape
        ends = (first_block + fractions.shape) * self.block_shape
        # A box that ends at the last complete block also covers the voxels of the incomplete block after it.
        ends = np.where(ends + self.block_shape > reoriented.shape, reoriented.shape, ends)
        target = reoriented[tuple(map(slice, starts, ends))]

        slabs, rows, columns = map(_interpolation_weights, target.shape, self.block_shape, fractions.shape)
        for target_slice, slab, weight in zip(target, *slabs, strict=True):
            next_slab = min(slab + 1, len(fractions) - 1)
            values = (1 - weight) * fractions[slab] + weight * fractions[next_slab]
            values = _interpolate_rows(values.T, *columns).T.copy()
            values = _interpolate_rows(values, *rows)
            np.copyto(target_slice, np.uint8(label), where=values > 0.5)


def _interpolation_weights(voxel_count: int, block_size: int, block_count: int) -> tuple[Ints, Floats]:
    """Return, for each voxel along an axis, the last block whose centre is before it, and the next block's weight."""
    positions = np.clip((np.arange(voxel_count) + 0.5) / block_size - 0.5, 0, block_count - 1)
    blocks = positions.astype(int)
    return blocks, (positions - blocks).astype(np.float32)


def _interpolate_rows(values: Floats, rows: Ints, weights: Floats) -> Floats:
    """Return rows that are interpolated linearly between the given `rows` of a 2D array and the rows after them."""
    differences = np.diff(values, axis=0, append=values[-1:])
    return values[rows] + weights[:, None] * differences[rows]


def hounsfield_units(ct: sitk.Image, grid: WorkingGrid) -> Floats:
    """Return the CT on the working grid in HU, from `MIN_HU` to `MAX_HU`. NaN becomes `MIN_HU`."""
    voxels = sitk.GetArrayViewFromImage(ct)
    sample = _finite_sample(grid.reorient(voxels))
    if len(sample) == 0 or sample.min() == sample.max():
        raise InputError(f"The image is empty: all its voxels have the same value. {REMEDY}")
    offset = _stored_offset(sample)
    _check_ct_values(sample, offset)

    hu = grid.block_means(voxels) - offset
    np.fmax(hu, MIN_HU, out=hu)  # unlike `np.clip`, this also replaces NaN
    np.fmin(hu, MAX_HU, out=hu)
    if offset:  # An MR has no negative values, so only an image with an offset can be one.
        _check_tissue_under_skin(hu, grid.spacing)
    return hu


def _check_tissue_under_skin(hu: Floats, spacing: Floats) -> None:
    """Raise `InputError` if much of the tissue just under the skin at the front would be as dense as bone."""
    slices = hu[:: len(hu) // UNDER_SKIN_SLICES + 1]
    depth = min(max(round(UNDER_SKIN_DEPTH_MM / spacing[1]), 1), slices.shape[1] - 1)
    windows = np.lib.stride_tricks.sliding_window_view(slices, depth + 1, axis=1)
    is_solid = windows.min(axis=-1) > MAX_AERATED_HU  # A blanket or a tube is thinner than this.
    slice_indices, columns = np.nonzero(is_solid.any(axis=1))
    skin_rows = is_solid.argmax(axis=1)[slice_indices, columns]
    under_skin = slices[slice_indices, skin_rows + depth, columns]
    # Where the field of view has cut off the chest wall, lung lies before the first tissue, and not pure air.
    before_skin = slices[slice_indices, skin_rows // 2, columns]
    is_bright = under_skin[before_skin < MAX_ROOM_AIR_HU] > MAX_UNDER_SKIN_HU
    if np.count_nonzero(is_bright) > MAX_BRIGHT_UNDER_SKIN * len(under_skin):
        raise InputError(
            f"The fat under the skin is brighter than muscle, so the image is not a CT. It may be an MR. {REMEDY}"
        )


def hounsfield_offset(ct: sitk.Image) -> float:
    """Return the number that was added to the HU to give the CT's values."""
    voxels = WorkingGrid.from_scan(ct).reorient(sitk.GetArrayViewFromImage(ct))
    return _stored_offset(_finite_sample(voxels))


def _finite_sample(voxels: NDArray[Any]) -> Floats:
    """Return the (n,) finite values at evenly spaced voxels."""
    sample = voxels[tuple(slice(None, None, size // SAMPLES_PER_AXIS + 1) for size in voxels.shape)]
    return sample[np.isfinite(sample)].astype(float)


def _stored_offset(values: Floats) -> float:
    """Return the number that was added to the HU to give these stored values: 0, 1000 or 1024."""
    # Without an offset, only dense bone is near 1000, and a body has far less of that than of soft tissue.
    fraction_near_1000 = np.mean(abs(values - WATER_ABOVE_AIR_HU) < SOFT_TISSUE_RANGE_HU)
    fraction_near_zero = np.mean(abs(values) < SOFT_TISSUE_RANGE_HU)
    if fraction_near_1000 <= MAX_BONE_TO_SOFT_TISSUE * fraction_near_zero:
        return 0.0
    air = values[(values > 0) & (values < MAX_STORED_AIR)]
    if np.sum(air > STORED_AIR_BOUNDARY) > len(air) / 2:
        return 1024.0
    return 1000.0


def _check_ct_values(values: Floats, offset: float) -> None:
    """Raise `InputError` unless the stored values, less the offset, show air and matter that is mostly like water."""
    hu = values - offset
    has_air = hu.min() <= MAX_AERATED_HU
    is_matter = hu > (MIN_MATTER_HU_WITH_OFFSET if offset else MAX_AERATED_HU)
    is_water_like = abs(hu) < WATER_LIKE_RANGE_HU
    if has_air and is_water_like.sum() > MIN_WATER_LIKE_FRACTION * is_matter.sum():
        return
    kind = "a label map" if len(np.unique(values)) < MAX_LABEL_MAP_VALUES else "an MR or a rescaled image"
    raise InputError(
        f"The image's values ({values.min():g} to {values.max():g}) do not show air and soft tissue 1000 units apart, "
        f"as those of a CT do. It may be {kind}. {REMEDY}"
    )


def size_remark(ct: sitk.Image) -> str:
    """Return sentences that blame the voxel size if it seems to be wrong, and otherwise an empty string."""
    extent = np.multiply(ct.GetSize(), ct.GetSpacing())
    if not _has_default_geometry(ct) and extent.max() >= MIN_LUNG_EXTENT_MM[2]:
        return ""
    spacing = " × ".join(f"{length:.3g}" for length in ct.GetSpacing())
    size = " × ".join(f"{length:.0f}" for length in extent)
    return (
        f"With its voxel size of {spacing} mm, the image measures {size} mm. If it has lost its spacing, as when it is "
        "saved from an array, save it again with the spacing of the original scan."
    )


def check_lung_size(ct: sitk.Image, labels: Ints, spacing: Floats) -> None:
    """Raise `InputError` if the header holds no geometry, and the lungs do not have the size of an adult's.

    `labels` are the CT's labels 1 and 2 with the working axes, and `spacing` is their (3,) voxel size in mm.
    """
    if not _has_default_geometry(ct):
        return
    box = bounding_box(labels)
    extent = np.array([side.stop - side.start for side in box]) * spacing
    is_whole = np.array([side.start > 0 and side.stop < size for side, size in zip(box, labels.shape, strict=True)])
    is_whole[2] &= (labels == 1).any() and (labels == 2).any()
    if (extent > MAX_LUNG_EXTENT_MM).any() or (is_whole & (extent < MIN_LUNG_EXTENT_MM)).any():
        height, depth, width = extent
        raise InputError(
            f"The lungs would be {width:.0f} mm wide, {depth:.0f} mm deep and {height:.0f} mm high. {size_remark(ct)}"
        )


def check_head_is_up(labels: Ints, spacing: Floats) -> None:
    """Raise `InputError` if the lungs are upside down. Their right and left cannot be trusted then.

    `labels` are the CT's labels 1 and 2 with the working axes, and `spacing` is their (3,) voxel size in mm.
    """
    steps = np.maximum(np.round(DOME_SAMPLING_MM / spacing), 1).astype(int)
    sample = labels[:: steps[0], :: steps[1], :: steps[2]]
    sample_spacing = steps * spacing
    lungs = [sample == label for label in (1, 2)]
    tall_lungs = [lung for lung in lungs if lung.any(axis=(1, 2)).sum() * sample_spacing[0] > MIN_DOME_HEIGHT_MM]
    slopes = [_dome_slope(lung, sample_spacing) for lung in tall_lungs]
    weights = [np.count_nonzero(lung) ** 2 for lung in tall_lungs]  # A sliver of a lung hardly counts.
    if slopes and np.average(slopes, weights=weights) < MIN_DOME_SLOPE:
        raise InputError(
            "The lungs are hollow at the top and rounded at the base, so the image seems to be upside down. Its header "
            "may exchange head and feet. Correct the image's orientation, or give a segmentation of the lungs."
        )


def _dome_slope(lung: Bools, spacing: Floats) -> float:
    """Return how steeply the middle of a lung's vertical columns rises from its outline inward, in mm per mm.

    The apex and the diaphragm are both domes. So the slope is positive even if the scan shows only one of them.
    """
    counts = lung.sum(axis=0)
    rows, columns = np.nonzero(counts)
    middle_heights = spacing[0] * np.arange(len(lung)) @ lung[:, rows, columns] / counts[rows, columns]
    distances_from_outline = ndimage.distance_transform_edt(np.pad(counts, 1), spacing[1:])[rows + 1, columns + 1]
    # The other terms take up the tilt of the lung, which reaches lower at the back and at the side.
    design = np.column_stack([distances_from_outline, rows, columns, np.ones(len(rows))])
    return float(np.linalg.lstsq(design, middle_heights, rcond=None)[0][0])


def _has_default_geometry(ct: sitk.Image) -> bool:
    """Return whether the image has the voxel size and the origin that libraries give to a bare array."""
    return ct.GetSpacing() == (1, 1, 1) and ct.GetOrigin() == (0, 0, 0)
