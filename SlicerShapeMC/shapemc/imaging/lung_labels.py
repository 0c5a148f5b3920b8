"""Finding the right and the left lung in a segmentation that someone else made.

- `lung_labels` recognizes the label values of known segmentation tools, and checks them against the anatomy.
- `lung_from_name` recognizes the name of a segment or a file.
- `split_lungs` separates the two lungs when they have the same label.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import labels_in_use
from shapemc.imaging.lung_segmentation import LEFT, RIGHT, grow_regions
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import Components, dilate_one_voxel, erode

RIGHT_LUNG = "right-lung"
LEFT_LUNG = "left-lung"


class _Assignment(NamedTuple):
    """The label values that make up each lung."""

    right: tuple[int, ...]
    left: tuple[int, ...]


# The labels of tools that segment only the lungs, and of tools that segment other organs too.
LUNG_ONLY_CONVENTIONS = (
    _Assignment(right=(1,), left=(2,)),  # ShapeMC and lungmask
    _Assignment(right=(3, 4, 5), left=(1, 2)),  # lungmask's lobes
)
MULTI_ORGAN_CONVENTIONS = (
    _Assignment(right=(12, 13, 14), left=(10, 11)),  # TotalSegmentator 2
    _Assignment(right=(15, 16, 17), left=(13, 14)),  # TotalSegmentator 1
)

# The Chest Imaging Platform (CIP) stores the region in the low byte of a label, and the type of the tissue there,
# such as airway or vessel, in the high byte.
CIP_REGIONS = _Assignment(right=(2, 4, 5, 6, 12, 13, 14), left=(3, 7, 8, 9, 10, 11))
CIP_LOBES = {4, 5, 6, 7, 8}
CIP_MAX_LUNG_REGION = 14
CIP_REGION_MASK = 0xFF

# The words in the name of a lung or a lobe.
SIDE_WORDS = {"right": RIGHT_LUNG, "r": RIGHT_LUNG, "left": LEFT_LUNG, "l": LEFT_LUNG}
LOBE_WORDS = {"upper", "middle", "lower", "superior", "inferior"}
ALLOWED_WORDS = {"lung", "lobe", "of", *LOBE_WORDS, *SIDE_WORDS}

# All the settings below were set by trial during development.

# Checking that two sets of labels are the lungs
LABEL_SAMPLING_MM = 4
MIN_LUNG_LITRES = 0.15  # a child's lung, or one that the scan cuts off
MAX_LUNG_LITRES = 7.0  # a large lung with emphysema
MIN_CENTRE_DISTANCE_MM = 40.0  # from right to left, between the centres of the two lungs
OVERLAP_QUANTILE = 0.1  # from right to left, the lungs may overlap by this fraction of each

# Splitting one label. Width and depth are standard deviations, from right to left and from front to back.
SPLIT_SAMPLING_MM = 2.7
MAX_SINGLE_LUNG_WIDTH_TO_DEPTH = 1.1
MAX_SINGLE_LUNG_WIDTH_MM = 55.0
SPLIT_EROSIONS_MM = (0, 4, 8, 12, 18, 24)  # tried in turn, until neither the junction nor the airways join the lungs
MIN_SMALLER_LUNG_RATIO = 0.15  # of the volume of the larger lung, after the erosion


def lung_labels(voxels: NDArray[Any], grid: Grid) -> dict[str, tuple[int, ...]] | None:
    """Return the labels of `RIGHT_LUNG` and of `LEFT_LUNG` in the [k, j, i] voxels of a label map.

    The result is None unless exactly one interpretation of the labels gives two lungs that lie side by side.
    """
    steps = np.maximum(1, LABEL_SAMPLING_MM // grid.spacing).astype(int)
    sample = _subsample(voxels, steps)
    k, j, i = np.nonzero(sample)
    labels = sample[k, j, i].astype(int)
    x = grid.to_world(np.stack([i, j, k], axis=1) * steps)[:, 0]
    litres_per_sample = steps.prod() * grid.voxel_volume / 1e6

    plausible = []
    for assignment in _candidate_assignments(set(np.unique(labels).tolist()), voxels):
        right_x = x[np.isin(labels, assignment.right)]
        left_x = x[np.isin(labels, assignment.left)]
        if _are_two_lungs(right_x, left_x, litres_per_sample):
            plausible.append(assignment)
    if len(plausible) != 1:
        return None
    return {RIGHT_LUNG: plausible[0].right, LEFT_LUNG: plausible[0].left}


def _subsample(voxels: NDArray[Any], steps: Ints) -> NDArray[Any]:
    """Return a view of the [k, j, i] voxels, with the (3,) `steps` along (i, j, k)."""
    step_i, step_j, step_k = steps
    return voxels[::step_k, ::step_j, ::step_i]


def _candidate_assignments(present: set[int], voxels: NDArray[Any]) -> set[_Assignment]:
    """Return the interpretations that are possible for a label map in which a sample found the labels `present`."""
    candidates = set()
    for convention in LUNG_ONLY_CONVENTIONS:
        if present == {*convention.right, *convention.left}:
            candidates.add(convention)
    for convention in MULTI_ORGAN_CONVENTIONS:
        if present >= {*convention.right, *convention.left}:
            candidates.add(convention)
    if len(present) == 2:
        first, second = present
        candidates.add(_Assignment(right=(first,), left=(second,)))
        candidates.add(_Assignment(right=(second,), left=(first,)))

    has_only_cip_regions = all((label & CIP_REGION_MASK) <= CIP_MAX_LUNG_REGION for label in present)
    has_cip_types = max(present, default=0) > CIP_REGION_MASK
    if has_only_cip_regions and (has_cip_types or present == CIP_LOBES):
        candidates.add(_cip_assignment(voxels))
    return candidates


def _cip_assignment(voxels: NDArray[Any]) -> _Assignment:
    """Return the labels of each lung in a label map of the Chest Imaging Platform."""
    # Airways and vessels are so thin that a sample can miss them, so all voxels are searched for labels with a type.
    labels = sorted([*CIP_REGIONS.right, *CIP_REGIONS.left, *labels_in_use(voxels, above=CIP_REGION_MASK)])
    right = tuple(label for label in labels if (label & CIP_REGION_MASK) in CIP_REGIONS.right)
    left = tuple(label for label in labels if (label & CIP_REGION_MASK) in CIP_REGIONS.left)
    return _Assignment(right, left)


def _are_two_lungs(right_x: Floats, left_x: Floats, litres_per_sample: float) -> bool:
    """Return whether two sets of sampled voxels, given by their LPS x in mm, have the sizes and places of the lungs."""
    for x in (right_x, left_x):
        if not MIN_LUNG_LITRES < len(x) * litres_per_sample < MAX_LUNG_LITRES:
            return False
    if left_x.mean() - right_x.mean() <= MIN_CENTRE_DISTANCE_MM:
        return False
    return bool(np.quantile(right_x, 1 - OVERLAP_QUANTILE) < np.quantile(left_x, OVERLAP_QUANTILE))


def lung_from_name(name: str) -> str | None:
    """Return `RIGHT_LUNG` or `LEFT_LUNG` if this is the name of that lung or of one of its lobes, and otherwise None.

    Examples of such names are "Lung_R", "LeftLung" and "upper lobe of right lung". "Right lung tumour" is not one.
    """
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)  # splits "LeftLung" into two words
    words = set(re.findall(r"[a-z]+", name.casefold()))
    sides = {SIDE_WORDS[word] for word in words if word in SIDE_WORDS}
    is_lobe = "lobe" in words and not words.isdisjoint(LOBE_WORDS)
    if len(sides) == 1 and ("lung" in words or is_lobe) and words <= ALLOWED_WORDS:
        return sides.pop()
    return None


def split_lungs(mask: Mask) -> dict[str, Mask] | None:
    """Return `RIGHT_LUNG` and `LEFT_LUNG` of a mask that contains both lungs, or None if it contains only one.

    The lungs may touch. A coarse copy of the mask is eroded until it falls into two large cores, and these are grown
    back until they fill the mask.
    """
    steps = np.maximum(1, np.round(SPLIT_SAMPLING_MM / mask.grid.spacing)).astype(int)
    coarse = _subsample(mask.inside, steps)
    sampled_indices = np.argwhere(coarse[::2, ::2, ::2])[:, ::-1] * 2 * steps
    width, depth, _ = mask.grid.to_world(sampled_indices).std(axis=0)
    if width < MAX_SINGLE_LUNG_WIDTH_TO_DEPTH * depth:
        return None

    # The LPS x of each coarse voxel, apart from a constant. It increases toward the patient's left.
    k, j, i = np.ix_(*map(np.arange, coarse.shape))
    x_per_i, x_per_j, x_per_k = mask.grid.to_world.matrix[0] * steps
    x = i * x_per_i + j * x_per_j + k * x_per_k

    cores = _find_two_cores(coarse, x, spacing=(mask.grid.spacing * steps)[::-1])
    if cores is None:
        if width < MAX_SINGLE_LUNG_WIDTH_MM:
            return None
        raise InputError("The mask is as wide as both lungs, but they cannot be told apart. Label them separately.")
    seeds, midline_x = cores

    # The regions also grow a little beyond the coarse mask, where the fine mask may have voxels. Islands that they do
    # not reach are assigned by their side of the midline.
    allowed = dilate_one_voxel(dilate_one_voxel(coarse))
    regions = grow_regions(seeds, allowed, delays=np.ones(coarse.shape, np.uint8))
    coarse_is_right = np.where(regions > 0, regions == RIGHT, x < midline_x)

    is_right = _upsample(coarse_is_right, steps, mask.grid.shape)
    return {
        RIGHT_LUNG: Mask.from_labels(mask.inside & is_right, mask.grid, [1]),
        LEFT_LUNG: Mask.from_labels(mask.inside & ~is_right, mask.grid, [1]),
    }


def _find_two_cores(mask: Bools, x: Floats, spacing: Floats) -> tuple[Ints, float] | None:
    """Return seeds with RIGHT and LEFT in the cores of the two lungs, and the x halfway between their centres.

    The result is None if no erosion splits the mask into two large components that lie side by side.
    """
    padded = np.pad(mask, 1)  # so that the mask is also eroded where it touches the array's border
    for radius in SPLIT_EROSIONS_MM:
        components = Components(erode(padded, radius, spacing)[1:-1, 1:-1, 1:-1], spacing)
        if components.count < 2:
            continue
        smaller, larger = np.argsort(components.voxel_counts)[-2:]
        centres = components.means(x)
        are_both_large = components.voxel_counts[smaller] > MIN_SMALLER_LUNG_RATIO * components.voxel_counts[larger]
        if are_both_large and abs(centres[smaller] - centres[larger]) > MIN_CENTRE_DISTANCE_MM:
            right, left = (smaller, larger) if centres[smaller] < centres[larger] else (larger, smaller)
            seeds = np.zeros(mask.shape, np.uint8)
            seeds[components.mask(np.arange(components.count) == right)] = RIGHT
            seeds[components.mask(np.arange(components.count) == left)] = LEFT
            return seeds, (centres[right] + centres[left]) / 2
    return None


def _upsample(coarse: Bools, steps: Ints, shape: tuple[int, ...]) -> Bools:
    """Return an array of `shape` in which each voxel has the value of the nearest voxel that `_subsample` kept."""
    nearest_indices = []
    for size, step, coarse_size in zip(shape, steps[::-1], coarse.shape, strict=True):
        nearest = (np.arange(size) + step // 2) // step
        nearest_indices.append(np.minimum(nearest, coarse_size - 1))
    return coarse[np.ix_(*nearest_indices)]
