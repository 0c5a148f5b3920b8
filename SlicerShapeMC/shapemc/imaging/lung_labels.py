"""Finding the lungs and their lobes in a segmentation that someone else made.

- `anatomical_names` recognizes the label values of known segmentation tools, and checks them against the anatomy.
- `lung_from_name` and `lobe_from_name` recognize the name of a segment or a file.
- `split_lungs` separates the two lungs when they have the same label.
- `painted_lungs` finds the two lungs by their places if they are painted on only a few slices.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.imaging.lung_segmentation import LEFT, RIGHT, grow_regions
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import Components, dilate_one_voxel, erode
from shapemc.imaging.painted_slices import find_painted_slices

RIGHT_LUNG = "right-lung"
LEFT_LUNG = "left-lung"

LOBES_OF_LUNG = {
    RIGHT_LUNG: ("right upper lobe", "right middle lobe", "right lower lobe"),
    LEFT_LUNG: ("left upper lobe", "left lower lobe"),
}
LOBES = (*LOBES_OF_LUNG[RIGHT_LUNG], *LOBES_OF_LUNG[LEFT_LUNG])

Convention = Mapping[int, str]  # for each label value, the name of its lung or lobe

LUNGMASK_LOBES: Convention = dict(zip((3, 4, 5, 1, 2), LOBES, strict=True))
TOTAL_SEGMENTATOR_2: Convention = dict(zip((12, 13, 14, 10, 11), LOBES, strict=True))
TOTAL_SEGMENTATOR_1: Convention = dict(zip((15, 16, 17, 13, 14), LOBES, strict=True))

# The Chest Imaging Platform (CIP) stores the region in the low byte of a label, and the type of the tissue there,
# such as airway or vessel, in the high byte. A region is a lung, a lobe, or a third of a lung's height.
CIP_LOBES: Convention = dict(zip((4, 5, 6, 7, 8), LOBES, strict=True))
CIP_THIRDS: Convention = dict.fromkeys((9, 10, 11), LEFT_LUNG) | dict.fromkeys((12, 13, 14), RIGHT_LUNG)
CIP_REGIONS: Convention = {2: RIGHT_LUNG, 3: LEFT_LUNG, **CIP_LOBES, **CIP_THIRDS}
CIP_REGION_MASK = 0xFF

# The words in the name of a lung or a lobe.
SIDE_WORDS = dict.fromkeys(("right", "rt", "r"), RIGHT_LUNG) | dict.fromkeys(("left", "lt", "l"), LEFT_LUNG)
ABBREVIATIONS = {
    **dict(zip(("rul", "rml", "rll", "lul", "lll"), LOBES, strict=True)),
    **{f"{side}lung": f"{side} lung" for side in SIDE_WORDS},
    **{f"lung{side}": f"{side} lung" for side in SIDE_WORDS},
}
LOBE_WORDS = {"upper": "upper", "superior": "upper", "middle": "middle", "lower": "lower", "inferior": "lower"}
ALLOWED_WORDS = {"lung", "lobe", "of", *LOBE_WORDS, *SIDE_WORDS}

# All the settings below were set by trial during development.

# Checking that two sets of labels are the lungs
LABEL_SAMPLING_MM = 4
MAX_STRAY_SHARE = 0.005  # of all labelled voxels; a rarer label is a slip of the brush, or a small lesion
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

# Lungs that are painted on a few slices.
MIN_PAINTED_LUNGS_EXTENT_MM = 200.0  # from right to left; one lung is narrower
MIN_SHARE_ON_OWN_SIDE = 0.8  # of a painted piece; a lung may reach a little past the middle of the chest


class LabelSample:
    """The labelled voxels of a label map, sampled every few millimetres.

    Args:
        voxels: The [k, j, i] labels.
        grid: Their grid.
    """

    def __init__(self, voxels: NDArray[Any], grid: Grid) -> None:
        steps = np.maximum(1, LABEL_SAMPLING_MM // grid.spacing).astype(int)
        sample = np.ascontiguousarray(_subsample(voxels, steps))
        is_labelled = sample != 0
        self._labels = sample[is_labelled].astype(int)
        self._x = _x_of_samples(grid, steps, sample.shape)[is_labelled]
        self.litres_per_sample = steps.prod() * grid.voxel_volume / 1e6

        values, counts = np.unique(self._labels, return_counts=True)
        self.present: set[int] = set(values.tolist())
        self.without_strays: set[int] = set(values[counts > MAX_STRAY_SHARE * counts.sum()].tolist())

    def x_of(self, labels: Collection[int]) -> Floats:
        """Return the (n,) LPS x in mm of the samples that have one of these labels. It grows to the patient's left."""
        return self._x[np.isin(self._labels, list(labels))]


def anatomical_names(sample: LabelSample, used_labels: Collection[int]) -> Convention | None:
    """Return the name of the lung or lobe that each label stands for, given a label map's sample and all its labels.

    The result is None unless exactly one interpretation of the labels gives two lungs that lie side by side. It may
    name labels that the map does not use.
    """
    for missing_lobes in (0, 1):
        plausible = []
        for convention in _candidate_conventions(sample, used_labels, missing_lobes):
            right_x = sample.x_of([label for label, name in convention.items() if lung_from_name(name) == RIGHT_LUNG])
            left_x = sample.x_of([label for label, name in convention.items() if lung_from_name(name) == LEFT_LUNG])
            if are_two_lungs(right_x, left_x, sample.litres_per_sample):
                plausible.append(convention)
        if plausible:
            return plausible[0] if len(plausible) == 1 else None
    return None


def _subsample(voxels: NDArray[Any], steps: Ints) -> NDArray[Any]:
    """Return a view of the [k, j, i] voxels, with the (3,) `steps` along (i, j, k)."""
    step_i, step_j, step_k = steps
    return voxels[::step_k, ::step_j, ::step_i]


def _x_of_samples(grid: Grid, steps: Ints, shape: tuple[int, ...]) -> Floats:
    """Return the [k, j, i] LPS x in mm of the voxels that `_subsample` keeps. It grows to the patient's left."""
    k, j, i = np.ix_(*map(np.arange, shape))
    x_per_i, x_per_j, x_per_k = grid.to_world.matrix[0] * steps
    return grid.to_world.offset[0] + i * x_per_i + j * x_per_j + k * x_per_k


def _candidate_conventions(sample: LabelSample, used_labels: Collection[int], missing_lobes: int) -> list[Convention]:
    """Return the interpretations that the labels in use allow, if so many lobes have no label."""

    def is_used(convention: Convention) -> bool:
        return len(convention.keys() - sample.present) == missing_lobes

    def is_used_alone(convention: Convention) -> bool:
        return is_used(convention) and sample.without_strays <= convention.keys()

    has_only_cip_regions = all((label & CIP_REGION_MASK) <= max(CIP_REGIONS) for label in sample.without_strays)
    has_cip_types = max(sample.present, default=0) > CIP_REGION_MASK
    has_cip_thirds = sample.without_strays == CIP_THIRDS.keys()
    if (has_only_cip_regions and has_cip_types) or has_cip_thirds or is_used_alone(CIP_LOBES):
        candidates = [_cip_convention(used_labels)]
    else:
        candidates = [convention for convention in (TOTAL_SEGMENTATOR_2, TOTAL_SEGMENTATOR_1) if is_used(convention)]

    # Small labels are used by every tool, so they count as lungmask's only if all five are there.
    if not missing_lobes and is_used_alone(LUNGMASK_LOBES):
        candidates.append(LUNGMASK_LOBES)
    if len(sample.without_strays) == 2 and not candidates:
        first, second = sample.without_strays
        candidates += [{first: RIGHT_LUNG, second: LEFT_LUNG}, {first: LEFT_LUNG, second: RIGHT_LUNG}]
    return candidates


def _cip_convention(used_labels: Collection[int]) -> Convention:
    """Return the names of the labels of a map of the Chest Imaging Platform."""
    # Airways and vessels are so thin that a sample can miss them, so the labels are those of all voxels.
    labels = [*CIP_REGIONS, *used_labels]
    regions = {label: label & CIP_REGION_MASK for label in labels}
    return {label: CIP_REGIONS[region] for label, region in regions.items() if region in CIP_REGIONS}


def are_two_lungs(right_x: Floats, left_x: Floats, litres_per_sample: float) -> bool:
    """Return whether two sets of sampled voxels, given by their LPS x in mm, have the sizes and places of the lungs."""
    for x in (right_x, left_x):
        if not MIN_LUNG_LITRES < len(x) * litres_per_sample < MAX_LUNG_LITRES:
            return False
    if left_x.mean() - right_x.mean() <= MIN_CENTRE_DISTANCE_MM:
        return False
    return bool(np.quantile(right_x, 1 - OVERLAP_QUANTILE) < np.quantile(left_x, OVERLAP_QUANTILE))


def lung_from_name(name: str) -> str | None:
    """Return `RIGHT_LUNG` or `LEFT_LUNG` if this is the name of that lung or of one of its lobes, and otherwise None.

    Examples of such names are "Lung_R", "LeftLung", "RUL" and "upper lobe of right lung". "Right lung tumour" is not.
    """
    words = _words(name)
    sides = {SIDE_WORDS[word] for word in words if word in SIDE_WORDS}
    is_lobe = "lobe" in words and not words.isdisjoint(LOBE_WORDS)
    if len(sides) == 1 and ("lung" in words or is_lobe) and words <= ALLOWED_WORDS:
        return sides.pop()
    return None


def lobe_from_name(name: str) -> str | None:
    """Return the one of `LOBES` that this name stands for, such as "lung_upper_lobe_right" or "RUL", or else None."""
    lung = lung_from_name(name)
    levels = {LOBE_WORDS[word] for word in _words(name) if word in LOBE_WORDS}
    if lung is None or len(levels) != 1:
        return None
    level = levels.pop()
    return next((lobe for lobe in LOBES_OF_LUNG[lung] if level in lobe), None)


def _words(name: str) -> set[str]:
    """Return the words of a name in lower case, with any abbreviation written out."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)  # splits "LeftLung" into two words
    words = re.findall(r"[a-z]+", name.casefold())
    return {part for word in words for part in ABBREVIATIONS.get(word, word).split()}


def painted_lungs(masks: Sequence[Mask], scan: Grid) -> dict[str, Mask] | None:
    """Return `RIGHT_LUNG` and `LEFT_LUNG` if the masks of one or two labels are both lungs on a few slices, or None.

    The slices have too little volume for `are_two_lungs`, and are too thin for the erosion of `split_lungs`.
    """
    corners = np.concatenate([mask.grid.corners() for mask in masks])
    if len(masks) > 2 or np.ptp(corners[:, 0]) < MIN_PAINTED_LUNGS_EXTENT_MM:
        return None
    if not all(find_painted_slices(mask, scan) for mask in masks):
        return None
    positions = [mask.grid.to_world(np.argwhere(mask.inside)[:, ::-1].astype(float))[:, 0] for mask in masks]
    all_x = np.concatenate(positions)
    if np.ptp(all_x) < MIN_PAINTED_LUNGS_EXTENT_MM:
        return None
    middle_x = (all_x.min() + all_x.max()) / 2

    if len(masks) == 2:
        shares_on_right = np.array([np.mean(x < middle_x) for x in positions])
        right, left = (masks[index] for index in np.argsort(-shares_on_right))
    else:
        inside, grid = masks[0].inside, masks[0].grid
        is_on_right = np.zeros_like(inside)
        is_on_right[inside] = all_x < middle_x
        pieces = Components(inside, grid.spacing[::-1])
        shares_on_right = pieces.means(is_on_right)
        in_right_lung = pieces.mask(shares_on_right > 0.5)
        right, left = (Mask.from_labels(voxels, grid, [1]) for voxels in (in_right_lung, inside & ~in_right_lung))
    is_right = shares_on_right > MIN_SHARE_ON_OWN_SIDE
    is_left = shares_on_right < 1 - MIN_SHARE_ON_OWN_SIDE
    if is_right.any() and is_left.any() and (is_right | is_left).all():
        return {RIGHT_LUNG: right, LEFT_LUNG: left}
    return None


def split_lungs(mask: Mask) -> dict[str, Mask] | None:
    """Return `RIGHT_LUNG` and `LEFT_LUNG` of a mask that contains both lungs, or None if it contains only one.

    The lungs may touch. A coarse copy of the mask is eroded until it falls into two large cores, and these are grown
    back until they fill the mask.
    """
    own_axes = mask.grid.to_world.matrix
    mask = mask.reoriented()  # so that the coarse copy has the same voxels for every order of the file's axes
    steps = np.maximum(1, np.round(SPLIT_SAMPLING_MM / mask.grid.spacing)).astype(int)
    coarse = _subsample(mask.inside, steps)
    sampled_indices = np.argwhere(coarse[::2, ::2, ::2])[:, ::-1] * 2 * steps
    if not len(sampled_indices):  # The mask is a few painted slices, which lie between the samples.
        return None
    width, depth, _ = mask.grid.to_world(sampled_indices).std(axis=0)
    if width < MAX_SINGLE_LUNG_WIDTH_TO_DEPTH * depth:
        return None

    x = _x_of_samples(mask.grid, steps, coarse.shape)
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
        RIGHT_LUNG: Mask.from_labels(mask.inside & is_right, mask.grid, [1]).reoriented(own_axes),
        LEFT_LUNG: Mask.from_labels(mask.inside & ~is_right, mask.grid, [1]).reoriented(own_axes),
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
