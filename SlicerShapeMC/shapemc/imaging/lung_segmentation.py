"""Segmentation of the right and the left lung in a chest CT, by thresholds, morphology and seeded region growing.

The method uses anatomical rules and no trained weights. Its steps are:

1. Bring the CT to Hounsfield units on a working grid of about 2 mm (see `ct`).
2. Find the air inside the body, and the walls that divide it: the junction between the lungs, the wall of the trachea
   and the diaphragm. A wall is recognized by being denser than the air around it.
3. Erode the air without its walls, so that it falls apart into cores. Classify them as lung, airway or bowel gas, and
   assign each lung core to its side of the spine. These are the seeds.
4. Grow all seeds through the air at the same time. Growth is slow in walls, so the regions meet there.
5. Close the air of each lung to include its vessels, and place its surface within the voxels by partial volume.
6. Interpolate each lung back to the CT's own grid (see `ct`).

A scan is refused if its lungs do not lie side by side or its spine lies at the front (step 3). It is also refused if it
is upside down or has lost its voxel size (see `ct`). If a round field of view cuts a lung, the result records the
outline of that field (see `field_of_view`).

All arrays are on the working grid, whose axes point (superior, posterior, left). docs/methods/segmentation.md gives the
limits of the method, and docs/benchmarks.md gives its measured accuracy.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import TINY, Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.imaging.ct import (
    MAX_AERATED_HU,
    WorkingGrid,
    check_head_is_up,
    check_lung_size,
    check_volume,
    hounsfield_units,
    size_remark,
)
from shapemc.imaging.field_of_view import record_field_of_view
from shapemc.imaging.morphology import (
    Components,
    blur,
    bounding_box,
    box_start,
    close,
    dilate,
    dilate_one_voxel,
    erode,
    fill_cavities,
    largest_component,
    local_mean,
)

# The labels of the result, and two more that only seeds and regions have.
RIGHT = 1
LEFT = 2
AIRWAY = 3
GAS = 4
LUNG_NAMES = {RIGHT: "right lung", LEFT: "left lung"}

# All the settings below were set by trial during development, on the phantoms and on the scans of
# benchmarks/segmentation.py. A radius of erosion is raised to one voxel in scans that are coarser than that radius.

# Step 2: the padding outside the field of view. These radii are in voxels, and apply within each axial slice.
MAX_PADDING_HU = -990
PADDING_EROSION_VOXELS = 1  # removes voxels that equal their neighbours by chance
PADDING_DILATION_VOXELS = 2.3  # restores the border of the padding after that erosion
PADDING_TO_TISSUE_VOXELS = 1.5  # a voxel beside the padding and this near to tissue is a mixture of the two
IN_SLICE_SPACING = np.array([np.inf, 1, 1])  # makes `dilate` and `erode` count voxels and stay within a slice

# Step 2: the body and its air
BODY_EROSION_MM = 3.0  # removes the thin shells of the couch, blankets and tubes
MIN_ENCLOSING_SIDES = 3  # of the four sides in an axial slice; the field of view may have cut off the fourth
MAX_SMALL_VIEW_MM = 260  # a narrower field of view, as in a cardiac CT, may have cut off two sides
MATTRESS_RISE_MM = 40  # a mattress also has body on two sides, up to this far in front of the patient's back
CAVITY_EROSION_MM = 6.0  # the air that survives this erosion defines the box of the chest
CHEST_MARGIN_MM = (60, 30, 30)  # along the three axes; the thin recesses of the lungs reach this far beyond that air

# Step 2: walls
AIR_MEAN_WIDTH_MM = 20  # the cube in which the mean density of the nearby air is measured
MIN_AIR_FRACTION = 1e-3  # of that cube; avoids a division by zero
NOISE_BLUR_MM = 0.8
WALL_CONTRAST_HU = 100.0  # a voxel this much denser than the nearby air is a wall or a vessel

# Step 3: lung cores
CORE_EROSION_MM = 3.0  # closes the gaps in thin walls, and cuts the small bronchi
PURE_AIR_HU = -955.0  # tissue and blood keep the mean of a lung above this, except in severe emphysema
MIN_ENCLOSED_FRACTION = 0.15  # of a core that is denser than pure air
MIN_ENCLOSED_FRACTION_IF_DARK = 0.6  # of a core that is accepted whatever its density
MAX_GAS_POCKET_ML = 800.0  # a larger core is a lung even if it is as dark as pure air
MIN_MAIN_CORE_ML = 100.0  # the core is about half of its lung
MIN_CORE_VOLUME_RATIO = 0.05  # to the main core, which is the largest lung core
CORE_LEVEL_MM = 30  # a lung core reaches up to at least this far below the centre of the main core,
MIN_FRACTION_ABOVE_LEVEL = 0.1  # with this fraction of its voxels
MAX_DENSITY_DEFICIT_HU = 80  # a lung core is at most this much darker than the main core,
CLEARLY_TISSUE_HU = -930  # or else denser than this
MIN_OTHER_LUNG_VOLUME_RATIO = 0.5  # to the main core, for a core of any density beside it
MAX_OTHER_LUNG_OFFSET_MM = 40  # between the heights of the centres of those two cores

# Step 3: a core that is open to the room, as through a tracheostomy. Each of its two parts has MIN_MAIN_CORE_ML.
MIN_LUNG_ABOVE_ROOM_HU = 25  # the part inside the body is this much denser than the pure air outside it

# Step 3: the midline
SPINE_SEARCH_MARGIN_MM = 50  # to the right and the left of the lungs
MIN_BONE_HU = 100  # the bone score of a voxel rises from 0 at this value
FULL_BONE_HU = 300  # to 1 at this value
SPINE_BLUR_MM = 15  # about the radius of a vertebral body, so that thin ribs score little
MIN_BODY_HU = -200  # for finding the middle of the body
OFF_CENTRE_PENALTY = 0.05  # is subtracted from the bone score at the following distance from the middle of the body,
OFF_CENTRE_DISTANCE_MM = 100  # and grows with the square of the distance
MIN_SPINE_SCORE = 0.18  # the spines of 16 real scans score 0.19 to 0.38, and their other bones 0.06 to 0.16
MAX_SINGLE_LUNG_WIDTH_MM = 200

# Step 3: the lungs must lie side by side. See `_gap_ratio`, which is 3.5 to 8.5 from right to left in 12 real chests.
# It is at most 1.9 in their single lungs, and 1.4 from head to feet.
MIN_GAP_RATIO = 2.5
GAP_QUANTILES = np.linspace(0, 1, 21)
OUTER_GAPS = 3  # at each end; they are wide because the lungs taper there
GAP_SAMPLES = 4000
ROLLS = np.radians([0, 30, -30, 60, -60, 90])  # of the patient about the long axis; the best of these is found
MAX_ROLL = np.radians(45)
SPINE_SLABS = 5  # the height of the lungs is divided into these, to find the spine of a patient who is rolled

# Step 3: the spine must lie at the back. In the 14 scans of the benchmark, the area of bone there is 2.1 or more times
# that at the front, where contrast agent in the heart looks like bone.
SPINE_HALF_WIDTH_MM = 20  # on either side of the midline
SPINE_DEPTH_FRACTIONS = (0.05, 0.35)  # of the lungs' extent from front to back, measured from the nearer end
SPINE_HU = 150
SPINE_AREA_QUANTILE = 0.2  # over the slices; the spine runs through nearly all of them, and the heart does not
MIN_SPINE_AREA_MM2 = 100
MIN_SPINE_AREA_RATIO = 1.5  # of the front to the back, from which a scan is refused
MIN_HEIGHT_BEYOND_HEART_MM = 160  # lungs of this height have enough slices without the heart and the large vessels

# Step 3: airways
MIN_AIRWAY_AREA_MM2 = 25  # of an axial cross-section
MAX_AIRWAY_AREA_MM2 = 800
MAX_AIRWAY_LATERAL_MM = 55  # from the midline
MAX_AIRWAY_DEPTH_FRACTION = 0.25  # of the lungs' extent from front to back, measured from the middle of that extent
AIRWAY_HU = -880  # a cross-section must be darker than this, or darker than the lungs
MIN_AIRWAY_LENGTH_MM = 20  # the apex of a lung also has small cross-sections, but only for about 10 mm
AIRWAY_CLEARANCE_MM = 10.0  # no lung seed lies nearer than this to an airway

# Step 3: bowel gas
GAS_DEFICIT_HU = 25  # gas is this much darker than the lungs, or else darker than PURE_AIR_HU
MAX_GAS_HU = -900
MAX_GAS_FRACTION_ABOVE_LUNG = 0.5  # a core with lung below more of its voxels is a bulla

# Step 3: right and left. The distances are from the midline.
SIDE_DISTANCE_MM = 30  # a core contains both lungs if, beyond this distance,
MIN_FRACTION_ON_EACH_SIDE = 0.12  # it has this fraction of its voxels on each side
MIN_CORE_LATERAL_MM = 25  # a core whose centre is nearer to the midline is no seed
SEPARATION_EROSION_MM = 2.5  # in each round of separating a core that contains both lungs
MAX_SEPARATION_ROUNDS = 4
UNSEPARATED_LATERAL_MM = 40  # of a core that stays in one piece, only the parts beyond this distance are seeds

# Step 4: region growing
HU_PER_DELAY = 12  # a front waits one time step in a voxel for each of these HU of contrast
MAX_DELAY = 40  # time steps

# Step 5: the solid lung
LUNG_BOX_MARGIN_VOXELS = 2
CLOSING_RADIUS_MM = 8.0  # bridges the vessels, and small nodules on the pleura
PIT_WIDTH_MM = 36  # a voxel is filled if, in a cube of this width around it,
MIN_PIT_LUNG_FRACTION = 0.7  # more than this fraction is lung
LUNG_TO_WALL_HU = 900.0  # the difference in density between lung and chest wall
SURFACE_BLUR_MM = 1.3

ORIENTATION_REMEDY = "Correct the image's orientation, or convert the DICOM series again."
SPINE_AT_FRONT = (
    "The spine lies at the front of the image, so its orientation is wrong. The patient may have lain prone under a "
    f"header that says supine. {ORIENTATION_REMEDY}"
)


def segment(ct: sitk.Image) -> sitk.Image:
    """Return the lungs of a chest CT as a uint8 label map on its grid, with the labels RIGHT (1) and LEFT (2).

    The CT may have any orientation, spacing and scalar type. Its values are HU, or HU plus 1000 or 1024. Any other
    image, and a CT without lungs, raises `InputError`.
    """
    check_volume(ct)
    grid = WorkingGrid.from_scan(ct)
    try:
        chest = _find_chest(hounsfield_units(ct, grid), grid.spacing)
        seeds = _find_seeds(chest)
    except _NoLungs as error:
        remedy = size_remark(ct) or "Give a CT that shows the chest, or a segmentation of the lungs."
        raise InputError(f"No lungs were found: {error}. {remedy}") from None

    delays = np.clip(chest.contrast / HU_PER_DELAY, 1, MAX_DELAY).astype(np.uint8)
    regions = grow_regions(seeds, chest.air, delays)

    # The lungs must not touch. The right lung keeps out of the left region and of the wall around it, and the left
    # lung then keeps one voxel away from the finished right lung.
    labels = np.zeros(ct.GetSize()[::-1], np.uint8)
    right_air = regions == RIGHT
    left_air = regions == LEFT
    left_wall = dilate_one_voxel(left_air) & (chest.contrast > WALL_CONTRAST_HU)
    right_lung = _write_lung(labels, RIGHT, right_air, chest, grid, forbidden=left_air | left_wall)
    left_lung = _write_lung(labels, LEFT, left_air, chest, grid, forbidden=dilate_one_voxel(right_lung))
    check_lung_size(ct, grid.reorient(labels), grid.spacing / grid.block_shape)
    check_head_is_up(grid.reorient(labels), grid.spacing / grid.block_shape)

    image = sitk.GetImageFromArray(labels)
    image.CopyInformation(ct)
    record_field_of_view(image, grid, chest.in_view, right_lung | left_lung, chest.start)
    return image


class _NoLungs(Exception):
    """The scan shows no lungs. The message gives the cause."""


# Step 2: the air inside the body, and its walls


@dataclass(frozen=True, eq=False)
class _Chest:
    """The box of the working grid that contains the body's large air spaces. The 3D arrays have that shape.

    Attributes:
        hu: The CT in HU.
        air: The aerated voxels in the field of view, including any air around the patient.
        enclosed: The voxels that the body surrounds.
        contrast: The HU of each voxel above the mean of the air near it.
        open_air: The air without walls and vessels.
        in_view: The (rows, columns) pixels of the whole working grid that are no padding in most slices of the box.
        spacing: The (3,) voxel size in mm.
        start: The (3,) index of the box's first voxel on the working grid.
    """

    hu: Floats
    air: Bools
    enclosed: Bools
    contrast: Floats
    open_air: Bools
    in_view: Bools
    spacing: Floats
    start: Ints


def _find_chest(hu: Floats, spacing: Floats) -> _Chest:
    """Return the part of the working grid that contains the air inside the body."""
    in_view = ~_padding(hu)
    is_aerated = hu < MAX_AERATED_HU
    air = is_aerated & in_view
    body = _erode_at_least_one_voxel(~is_aerated & in_view, BODY_EROSION_MM, spacing)
    side_counts = _count_enclosing_sides(body)
    enclosed = side_counts >= MIN_ENCLOSING_SIDES
    if np.count_nonzero(in_view.any(axis=(0, 1))) * spacing[2] < MAX_SMALL_VIEW_MM:
        _, body_rows, _ = bounding_box(body)
        is_lung_like = air & (_mean_of_nearby_air(hu, air, spacing) > PURE_AIR_HU)
        is_lung_like[:, max(body_rows.stop - int(MATTRESS_RISE_MM / spacing[1]), 0) :] = False
        enclosed |= is_lung_like & (side_counts == MIN_ENCLOSING_SIDES - 1)

    cavities = erode(air & enclosed, CAVITY_EROSION_MM, spacing)
    if not cavities.any():
        raise _NoLungs("the scan shows no body with air inside it")
    box = bounding_box(cavities, margin=np.ceil(CHEST_MARGIN_MM / spacing).astype(int))

    hu = hu[box].copy()
    air = air[box].copy()
    contrast = _contrast_to_nearby_air(hu, air, spacing)
    return _Chest(
        hu=hu,
        air=air,
        enclosed=enclosed[box].copy(),
        contrast=contrast,
        open_air=air & (contrast < WALL_CONTRAST_HU),
        in_view=2 * in_view[box[0]].sum(axis=0, dtype=np.int16) > len(hu),
        spacing=spacing,
        start=box_start(box),
    )


def _padding(hu: Floats) -> Bools:
    """Return the voxels outside the field of view. They look like air but have no noise, which a lung always has."""
    has_padding_value = hu < MAX_PADDING_HU
    # Resampling tools pad with 0 by default, which shows in the corners of the image.
    corner_values = hu[np.ix_([0, -1], [0, -1], [0, -1])]
    if (corner_values == 0).any():
        has_padding_value |= hu == 0

    is_constant = has_padding_value.copy()
    is_constant[:, 1:, :] &= hu[:, 1:, :] == hu[:, :-1, :]
    is_constant[:, :, 1:] &= hu[:, :, 1:] == hu[:, :, :-1]
    constant_regions = erode(is_constant, PADDING_EROSION_VOXELS, IN_SLICE_SPACING)
    padding = has_padding_value & dilate(constant_regions, PADDING_DILATION_VOXELS, IN_SLICE_SPACING)

    # A voxel that is partly padding and partly chest wall has the density of lung, so it is counted as padding.
    beside_padding = dilate(padding, 1, IN_SLICE_SPACING)
    beside_tissue = dilate(hu > MAX_AERATED_HU, PADDING_TO_TISSUE_VOXELS, IN_SLICE_SPACING)
    return padding | (beside_padding & beside_tissue)


def _erode_at_least_one_voxel(mask: Bools, radius: float, spacing: Floats) -> Bools:
    """Return the mask eroded by `radius` mm, or by the size of a voxel in the axial plane if that is larger."""
    return erode(mask, max(radius, spacing[1:].max()), spacing)


def _count_enclosing_sides(body: Bools) -> Ints:
    """Return on how many of its four sides each voxel has body: anterior, posterior, right and left."""
    side_counts = np.zeros(body.shape, np.uint8)
    for axis in (1, 2):
        # Find the first and the last body voxel of each line along this axis. A maximum over weighted voxels is
        # faster than `argmax`, and gives an empty range for a line without body.
        length = body.shape[axis]
        lines = np.ascontiguousarray(np.moveaxis(body, axis, 0))
        descending = np.arange(length, 0, -1, dtype=np.int16)[:, None, None]
        first = length - (lines * descending).max(axis=0)
        after_last = (lines * descending[::-1]).max(axis=0)

        indices = np.arange(length, dtype=np.int16)
        indices = indices[:, None] if axis == 1 else indices
        side_counts += indices >= np.expand_dims(first, axis)
        side_counts += indices < np.expand_dims(after_last, axis)
    return side_counts


def _contrast_to_nearby_air(hu: Floats, air: Bools, spacing: Floats) -> Floats:
    """Return the HU of each voxel above the mean of the air around it.

    A wall that is thinner than a voxel raises the HU by less than the densities of lungs differ between patients. No
    fixed threshold on the HU finds such a wall, but a threshold on this contrast does.
    """
    return blur(hu, NOISE_BLUR_MM, spacing) - _mean_of_nearby_air(hu, air, spacing)


def _mean_of_nearby_air(hu: Floats, air: Bools, spacing: Floats) -> Floats:
    air_means = local_mean(hu * air, AIR_MEAN_WIDTH_MM, spacing)
    air_means /= np.maximum(local_mean(air, AIR_MEAN_WIDTH_MM, spacing), MIN_AIR_FRACTION)
    return air_means


# Step 3: seeds


class _Coordinates(NamedTuple):
    """The position of each voxel of the chest in mm, as arrays that broadcast to its shape."""

    superior: Floats
    posterior: Floats
    left: Floats  # from the midline, so it is negative on the patient's right


def _find_seeds(chest: _Chest) -> Ints:
    """Return an array with RIGHT, LEFT, AIRWAY and GAS deep inside each of these, and 0 elsewhere."""
    cores, core_hu, enclosed_fractions = _find_cores(chest)
    is_lung = _is_lung_core(chest, cores, core_hu, enclosed_fractions)
    lung_cores = cores.mask(is_lung)
    lung_hu = float(np.average(core_hu[is_lung], weights=cores.voxel_counts[is_lung]))

    roll = _find_roll(chest, lung_cores)
    coordinates = _coordinates(chest, lung_cores)
    _check_spine_is_at_back(chest, coordinates, lung_cores)
    airways = _find_airways(chest, coordinates, lung_cores, lung_hu)

    # Bowel gas is darker than the lungs. So is a bulla, but a bulla has lung below it.
    is_dark = core_hu < np.clip(lung_hu - GAS_DEFICIT_HU, PURE_AIR_HU, MAX_GAS_HU)
    has_lung_below = lung_cores.copy()
    for lower_slice, upper_slice in pairwise(has_lung_below):  # `np.logical_or.accumulate` is much slower
        upper_slice |= lower_slice
    is_above_lung = cores.means(has_lung_below) > MAX_GAS_FRACTION_ABOVE_LUNG
    gas = cores.mask(~is_lung & is_dark & ~is_above_lung)

    near_airways = dilate(airways, AIRWAY_CLEARANCE_MM, chest.spacing)
    left = coordinates.left
    if roll:
        _, spine_y, spine_x = _spine_position(chest, lung_cores)
        left = np.cos(roll) * (left - left.min() - spine_x) + np.sin(roll) * (coordinates.posterior - spine_y)
    seeds = _assign_sides(lung_cores & ~near_airways, left, chest.spacing)
    seeds[gas] = GAS
    seeds[airways] = AIRWAY
    return seeds


def _find_cores(chest: _Chest) -> tuple[Components, Floats, Floats]:
    """Return the cores, the mean HU of each, and the fraction of each that the body encloses.

    A tracheostomy, a tube or a wound can join a lung to the air of the room. Such a core is cut where the body ends.
    """
    core_voxels = _erode_at_least_one_voxel(chest.open_air, CORE_EROSION_MM, chest.spacing)
    cores = Components(core_voxels, chest.spacing)
    core_hu = cores.means(chest.hu)
    inside = cores.means(chest.enclosed)
    has_two_parts = np.minimum(inside, 1 - inside) * cores.volumes_ml > MIN_MAIN_CORE_ML
    if not has_two_parts.any():
        return cores, core_hu, inside

    inside_hu = cores.means(chest.hu * chest.enclosed) / np.maximum(inside, TINY)
    outside_hu = (core_hu - inside * inside_hu) / np.maximum(1 - inside, TINY)
    is_open = has_two_parts & (outside_hu < PURE_AIR_HU) & (inside_hu > outside_hu + MIN_LUNG_ABOVE_ROOM_HU)
    if not is_open.any():
        return cores, core_hu, inside

    just_outside = dilate_one_voxel(chest.enclosed) & ~chest.enclosed
    cores = Components(core_voxels & ~(cores.mask(is_open) & just_outside), chest.spacing)
    return cores, cores.means(chest.hu), cores.means(chest.enclosed)


def _is_lung_core(chest: _Chest, cores: Components, core_hu: Floats, enclosed_fractions: Floats) -> Bools:
    """Return, for each core, whether it belongs to a lung. The two arrays are those of `_find_cores`."""
    # A candidate lies inside the body, and either contains tissue or is too large to be bowel gas.
    is_well_enclosed = enclosed_fractions > MIN_ENCLOSED_FRACTION_IF_DARK
    is_too_large_for_gas = is_well_enclosed & (cores.volumes_ml > MAX_GAS_POCKET_ML)
    contains_tissue = (enclosed_fractions > MIN_ENCLOSED_FRACTION) & (core_hu > PURE_AIR_HU)
    candidate_volumes = np.where(is_too_large_for_gas | contains_tissue, cores.volumes_ml, 0)
    if candidate_volumes.max(initial=0) < MIN_MAIN_CORE_ML:
        raise _NoLungs("there is too little air inside the body, or it is gas without lung tissue")

    # The largest candidate is a lung. Another candidate is lung too if it is not tiny, not far below that main core,
    # and not much darker.
    main = candidate_volumes.argmax()
    main_volume = candidate_volumes[main]
    heights = np.arange(len(chest.hu))[:, None, None] * chest.spacing[0]
    centre_heights = cores.means(heights)
    is_large_enough = candidate_volumes > MIN_CORE_VOLUME_RATIO * main_volume
    is_high_enough = cores.means(heights > centre_heights[main] - CORE_LEVEL_MM) > MIN_FRACTION_ABOVE_LEVEL
    min_hu = min(core_hu[main] - MAX_DENSITY_DEFICIT_HU, CLEARLY_TISSUE_HU)
    is_dense_enough = is_too_large_for_gas | (core_hu > min_hu)
    resembles_main_core = is_large_enough & is_high_enough & is_dense_enough

    # A core of similar size at the same height is the other lung, however dark it is.
    has_similar_size = cores.volumes_ml > MIN_OTHER_LUNG_VOLUME_RATIO * main_volume
    has_same_height = abs(centre_heights - centre_heights[main]) < MAX_OTHER_LUNG_OFFSET_MM
    is_other_lung = is_well_enclosed & has_similar_size & has_same_height
    return resembles_main_core | is_other_lung


def _coordinates(chest: _Chest, lung_cores: Bools) -> _Coordinates:
    """Return the positions of the chest's voxels, with the midline at the spine beside the lungs."""
    margin = np.ceil((0, 0, SPINE_SEARCH_MARGIN_MM) / chest.spacing).astype(int)
    lung_slices, _, near_columns = bounding_box(lung_cores, margin)
    spine_column, spine_score = _find_spine(chest.hu[lung_slices, :, near_columns], chest.spacing)
    midline = near_columns.start + spine_column

    # A scan that was cropped to one lung may leave the spine out. The midline is then on the side that cuts the lung.
    cut_columns = _cut_columns(lung_cores)
    if spine_score < MIN_SPINE_SCORE and len(cut_columns) == 1:
        lung_width = np.count_nonzero(lung_cores.any(axis=(0, 1))) * chest.spacing[2]
        if lung_width < MAX_SINGLE_LUNG_WIDTH_MM:
            midline = cut_columns[0]
    slices, rows, columns = np.ix_(*map(np.arange, chest.hu.shape))
    return _Coordinates(
        superior=slices * chest.spacing[0],
        posterior=rows * chest.spacing[1],
        left=(columns - midline) * chest.spacing[2],
    )


def _cut_columns(lung_cores: Bools) -> list[int]:
    """Return those of the first and the last column at which the scan cuts the lungs."""
    return [column for column in (0, lung_cores.shape[2] - 1) if lung_cores[:, :, column].any()]


def _spine_position(chest: _Chest, lung_cores: Bools) -> Floats:
    """Return the (3,) position of the spine in mm from the chest's first voxel. Its height is 0.

    The spine is bone at every height, whereas contrast agent in the heart is not.
    """
    is_bone = chest.hu[bounding_box(lung_cores)[0]] > SPINE_HU
    slabs = np.array_split(is_bone, min(SPINE_SLABS, len(is_bone)))
    scores = [ndimage.gaussian_filter(slab.mean(axis=0), SPINE_BLUR_MM / chest.spacing[1:]) for slab in slabs]
    row, column = np.unravel_index(np.min(scores, axis=0).argmax(), is_bone.shape[1:])
    return np.array([0, row, column]) * chest.spacing


def _find_spine(hu: Floats, spacing: Floats) -> tuple[int, float]:
    """Return the column in which thick bone runs through all slices, and its bone score from 0 to 1.

    Without bone, it is the middle of the body.
    """
    bone_range = FULL_BONE_HU - MIN_BONE_HU
    bone_scores = np.clip(hu - MIN_BONE_HU, 0, bone_range).mean(axis=0) / bone_range
    bone_scores = ndimage.gaussian_filter(bone_scores, SPINE_BLUR_MM / spacing[1:], mode="constant")
    column_scores = bone_scores.max(axis=0)

    columns = np.arange(len(column_scores))
    body_voxel_counts = (hu > MIN_BODY_HU).sum(axis=(0, 1))
    middle = np.average(columns, weights=body_voxel_counts + 1e-9)  # the weights must not all be zero
    penalties = OFF_CENTRE_PENALTY * ((columns - middle) * spacing[2] / OFF_CENTRE_DISTANCE_MM) ** 2
    column = int(np.argmax(column_scores - penalties))
    return column, float(column_scores[column])


def _find_roll(chest: _Chest, lung_cores: Bools) -> float:
    """Return the angle in radians from the image's left towards its back, along which the lungs lie side by side.

    It is 0 unless the scan shows two whole lungs. A scan is refused if its header cannot give their right and left.
    """
    if _cut_columns(lung_cores):
        return 0.0
    rng = np.random.default_rng(0)
    voxels = np.column_stack(np.unravel_index(rng.choice(np.flatnonzero(lung_cores), GAP_SAMPLES), lung_cores.shape))
    points = (voxels + rng.uniform(-0.5, 0.5, voxels.shape)) * chest.spacing  # so that thick slices leave no gaps
    gap_ratios = [_gap_ratio(points @ (0, np.sin(roll), np.cos(roll))) for roll in ROLLS]
    if _gap_ratio(points[:, 0]) > max(MIN_GAP_RATIO, *gap_ratios):
        raise InputError(
            "One lung lies above the other in the image, so its orientation is wrong. Its axes may have been saved in "
            f"another order. {ORIENTATION_REMEDY}"
        )
    roll = float(ROLLS[np.argmax(gap_ratios)])
    if roll == 0 or max(gap_ratios) < MIN_GAP_RATIO:
        return 0.0

    # The dome of the diaphragm or a tumour can divide a single lung too, but the spine does not lie between its parts.
    from_spine = points - _spine_position(chest, lung_cores)
    right_share = np.mean(from_spine @ (0, np.sin(roll), np.cos(roll)) < 0)
    if not GAP_QUANTILES[OUTER_GAPS] < right_share < GAP_QUANTILES[-1 - OUTER_GAPS]:
        return 0.0
    if abs(roll) > MAX_ROLL:
        raise InputError(
            "One lung lies in front of the other in the image, so its orientation is wrong. The patient may have lain "
            f"on one side under a header that says supine. {ORIENTATION_REMEDY}"
        )
    if np.median(from_spine @ (0, np.cos(roll), -np.sin(roll))) > 0:
        raise InputError(SPINE_AT_FRONT)
    return roll


def _gap_ratio(positions: Floats) -> float:
    """Return the widest gap between the central quantiles of (n,) positions, over the median gap.

    It is near 1 for the points of one solid, and large for two solids with a space between them.
    """
    gaps = np.diff(np.quantile(positions, GAP_QUANTILES))
    return float(gaps[OUTER_GAPS:-OUTER_GAPS].max() / np.median(gaps))


def _check_spine_is_at_back(chest: _Chest, coordinates: _Coordinates, lung_cores: Bools) -> None:
    """Refuse a scan whose header has front and back exchanged. Its right and left cannot be trusted either."""
    slices, rows, _ = bounding_box(lung_cores)
    is_central = abs(coordinates.left.ravel()) <= SPINE_HALF_WIDTH_MM
    is_bone = chest.hu[slices, rows][:, :, is_central] > SPINE_HU
    nearest, farthest = (round(fraction * is_bone.shape[1]) for fraction in SPINE_DEPTH_FRACTIONS)
    front_area, back_area = (
        np.quantile(side[:, nearest:farthest].sum(axis=(1, 2)), SPINE_AREA_QUANTILE) * chest.spacing[1:].prod()
        for side in (is_bone, is_bone[:, ::-1])
    )
    if front_area < max(MIN_SPINE_AREA_MM2, MIN_SPINE_AREA_RATIO * back_area):
        return

    # A short scan may show the heart in all its slices. It is refused only if it has no spine at the back at all.
    if len(is_bone) * chest.spacing[0] < MIN_HEIGHT_BEYOND_HEART_MM and back_area >= MIN_SPINE_AREA_MM2:
        return

    # The small field of view of a cardiac CT may leave the spine out, and show a heart full of contrast agent.
    back_rows, back_columns = np.nonzero(lung_cores[:, rows.stop - farthest : rows.stop].any(axis=0))
    back_pixels = (back_rows + chest.start[1] + rows.stop - farthest + 1, back_columns + chest.start[2] + 1)
    well_in_view = erode(np.pad(chest.in_view, 1), 2 * max(CORE_EROSION_MM, *chest.spacing[1:]), chest.spacing[1:])
    if well_in_view[back_pixels].all():
        raise InputError(SPINE_AT_FRONT)


def _find_airways(chest: _Chest, coordinates: _Coordinates, lung_cores: Bools, lung_hu: float) -> Bools:
    """Return the trachea and the main bronchi: long stacks of small, dark, central axial cross-sections."""
    sections = Components(chest.open_air, chest.spacing, axial=True)
    areas = sections.voxel_counts * chest.spacing[1:].prod()
    is_small = (areas > MIN_AIRWAY_AREA_MM2) & (areas < MAX_AIRWAY_AREA_MM2)
    is_dark = sections.means(chest.hu) < max(lung_hu, AIRWAY_HU)
    is_near_midline = abs(sections.means(coordinates.left)) < MAX_AIRWAY_LATERAL_MM

    _, lung_rows, _ = bounding_box(lung_cores)
    lung_depths = coordinates.posterior[:, lung_rows]
    depth_offsets = abs(sections.means(coordinates.posterior) - lung_depths.mean())
    is_at_middle_depth = depth_offsets < MAX_AIRWAY_DEPTH_FRACTION * np.ptp(lung_depths)

    stacks = Components(sections.mask(is_small & is_dark & is_near_midline & is_at_middle_depth), chest.spacing)
    # The heights of the voxels in a uniform tube of length L have the variance L² / 12.
    height_variances = stacks.means(coordinates.superior**2) - stacks.means(coordinates.superior) ** 2
    stack_lengths = np.sqrt(12 * np.maximum(height_variances, 0))
    return stacks.mask(stack_lengths > MIN_AIRWAY_LENGTH_MM)


def _assign_sides(lung_cores: Bools, left: Floats, spacing: Floats) -> Ints:
    """Return an array with RIGHT or LEFT in each lung core. `left` is the distance to the left of the midline in mm.

    A core that contains both lungs is eroded until it falls apart.
    """
    seeds = np.zeros(lung_cores.shape, np.uint8)
    for _ in range(MAX_SEPARATION_ROUNDS):
        cores = Components(lung_cores, spacing)
        left_fractions = cores.means(left > SIDE_DISTANCE_MM)
        right_fractions = cores.means(left < -SIDE_DISTANCE_MM)
        has_both_lungs = np.minimum(left_fractions, right_fractions) > MIN_FRACTION_ON_EACH_SIDE
        centres = cores.means(left)
        seeds[cores.mask(~has_both_lungs & (centres < -MIN_CORE_LATERAL_MM))] = RIGHT
        seeds[cores.mask(~has_both_lungs & (centres > MIN_CORE_LATERAL_MM))] = LEFT
        if not has_both_lungs.any():
            return seeds
        unseparated = cores.mask(has_both_lungs)
        lung_cores = _erode_at_least_one_voxel(unseparated, SEPARATION_EROSION_MM, spacing)

    seeds[unseparated & (left < -UNSEPARATED_LATERAL_MM)] = RIGHT
    seeds[unseparated & (left > UNSEPARATED_LATERAL_MM)] = LEFT
    return seeds


# Step 4: seeded region growing


def grow_regions(seeds: Ints, allowed: Bools, delays: Ints) -> Ints:
    """Return the seeds grown through the `allowed` voxels. Each voxel gets the label that reaches it first, or 0.

    This is Dijkstra's algorithm with a bucket for each time step (Dial's algorithm), so that a whole front advances in
    a few array operations.

    Args:
        seeds: A 3D array with a positive label at each seed, and 0 elsewhere.
        allowed: The voxels into which the labels may grow, from one face neighbour to the next.
        delays: For each voxel, the number of time steps, at least 1, for which a front waits in it.
    """
    # The voxels are addressed by flat indices. A border of one voxel gives each of them six valid neighbours.
    padded_labels = np.pad(seeds, 1)
    labels = padded_labels.ravel()
    is_unlabelled = np.pad(allowed & (seeds == 0), 1).ravel()
    delays = np.pad(delays, 1).ravel()
    strides = np.array(padded_labels.strides) // padded_labels.itemsize
    neighbour_offsets = np.outer(strides, [-1, 1]).ravel()

    has_unlabelled_neighbour = dilate_one_voxel(is_unlabelled.reshape(padded_labels.shape)).ravel()
    fronts_by_time: defaultdict[int, list[Ints]] = defaultdict(list)
    fronts_by_time[0].append(np.flatnonzero(has_unlabelled_neighbour & (labels > 0)))

    while fronts_by_time:
        time = min(fronts_by_time)
        front = np.concatenate(fronts_by_time.pop(time))
        reached_by_offset = []
        for offset in neighbour_offsets:
            neighbours = front[is_unlabelled.take(front + offset)] + offset
            is_unlabelled[neighbours] = False
            labels[neighbours] = labels.take(neighbours - offset)
            reached_by_offset.append(neighbours)
        reached = np.concatenate(reached_by_offset)
        reached_delays = delays.take(reached)
        for delay in np.flatnonzero(np.bincount(reached_delays)).tolist():
            fronts_by_time[time + delay].append(reached[reached_delays == delay])
    return padded_labels[1:-1, 1:-1, 1:-1]


# Steps 5 and 6: from the air of a lung to its solid mask


def _write_lung(labels: Ints, label: int, air: Bools, chest: _Chest, grid: WorkingGrid, forbidden: Bools) -> Bools:
    """Write the lung whose aerated part is `air` into `labels`, and return its mask in the chest's box.

    `labels` is on the CT's own grid. The lung keeps out of the `forbidden` voxels. If `air` is empty, so is the lung.
    """
    lung = np.zeros_like(air)
    if air.any():
        box = bounding_box(air, LUNG_BOX_MARGIN_VOXELS)
        fractions = _lung_fractions(chest.hu[box], air[box], forbidden[box], chest.spacing)
        grid.paint(labels, label, fractions, first_block=chest.start + box_start(box))
        lung[box] = fractions > 0.5
    return lung


def _lung_fractions(hu: Floats, air: Bools, forbidden: Bools, spacing: Floats) -> Floats:
    """Return the fraction of each voxel that belongs to the lung. Its surface lies where the fraction is one half.

    The lung is one connected component without cavities.
    """
    solid = close(air, CLOSING_RADIUS_MM, spacing)
    # Large vessels and tumours leave pits and tunnels that are too wide for the closing, but have lung on most sides.
    # The concavities at the heart and the diaphragm have lung on one side only, and so they are not filled.
    is_mostly_surrounded = local_mean(solid, PIT_WIDTH_MM, spacing) > MIN_PIT_LUNG_FRACTION
    solid = close(solid | is_mostly_surrounded, CLOSING_RADIUS_MM, spacing)

    # At the pleura, the HU of a voxel tell what fraction of it is lung. All other voxels of the solid are wholly lung.
    partial_volumes = np.clip(0.5 + (MAX_AERATED_HU - hu) / LUNG_TO_WALL_HU, 0, 1)
    tissue_just_outside = dilate_one_voxel(solid) & (hu >= MAX_AERATED_HU)
    air_just_inside = air & dilate_one_voxel(~solid)
    fractions: Floats = partial_volumes * (solid | tissue_just_outside)
    fractions[solid & ~air_just_inside] = 1

    fractions[forbidden] = 0
    fractions = blur(fractions, SURFACE_BLUR_MM, spacing)
    fractions[forbidden] = 0

    lung = fractions > 0.5
    cleaned = fill_cavities(largest_component(lung))
    fractions[lung & ~cleaned] = 0
    fractions[cleaned & ~lung] = 1
    return fractions
