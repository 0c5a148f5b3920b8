"""Which structures the user wants, and which voxels of an image belong to them.

A `Selection` holds the user's choice. `find_masks` applies it to one of three kinds of image:

- a segmentation, whose header names its segments. A structure is found by its name or by its labels.
- a label map. A structure is found by its labels. The lungs and their lobes are also recognized in the common
  labelling conventions.
- a CT. The lungs are segmented first, and the result is then treated as a segmentation.

It refuses what would silently give another structure: a lung that lacks one of its lobes, lungs whose names are
swapped, and a mask of the background.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.imaging.ct import check_voxel_size_is_kept
from shapemc.imaging.images import as_labels, grid_of
from shapemc.imaging.label_runs import LabelRuns, labels_in_use
from shapemc.imaging.lung_labels import (
    LEFT_LUNG,
    LOBES,
    LOBES_OF_LUNG,
    MAX_STRAY_SHARE,
    RIGHT_LUNG,
    LabelSample,
    anatomical_names,
    are_two_lungs,
    lobe_from_name,
    lung_from_name,
    painted_lungs,
    split_lungs,
)
from shapemc.imaging.lung_segmentation import LUNG_NAMES, segment
from shapemc.imaging.masks import Mask
from shapemc.io.segmentations import Segment, segments_of, with_segments

UNNAMED = "structure"  # the name of a structure that neither the user nor the file has named
MAX_LISTED_VALUES = 20  # labels or segment names that one message lists

# The spellings of the lungs, in the form that `normalized_name` returns.
LUNG_SPELLINGS = {"right lung": RIGHT_LUNG, "left lung": LEFT_LUNG}
STRUCTURE_GROUPS = {"lungs": (RIGHT_LUNG, LEFT_LUNG), "lobes": LOBES}

# A mask is the background if it holds this many of the image's eight corners. An organ that the scan cuts off at one
# face holds four at most.
MIN_BACKGROUND_CORNERS = 5

StructureNames = str | Sequence[str] | None
Labels = int | Sequence[int] | Sequence[Sequence[int]] | None


@dataclass(frozen=True)
class Selection:
    """The structures to read. An empty selection means a file's only structure, or else the right lung.

    Attributes:
        names: one name for each structure.
        labels: for each structure, the label values that make it up. It is empty if the user gave no labels.
        allow_missing_lobes: whether a lung may be made of only some of its lobes.
    """

    names: tuple[str, ...] = ()
    labels: tuple[tuple[int, ...], ...] = ()
    allow_missing_lobes: bool = False

    @classmethod
    def parse(cls, structure: StructureNames = None, labels: Labels = None) -> "Selection":
        """Return the selection that the keywords `structure` and `labels` of the public functions describe."""
        names = _parse_names(structure)
        label_groups = _parse_label_groups(labels)
        if not names:
            names = tuple("label " + "+".join(map(str, group)) for group in label_groups)
        if label_groups and len(names) != len(label_groups):
            raise InputError(
                f"There are {len(names)} structures but {len(label_groups)} lists of labels. Give one for each."
            )
        if len(set(names)) < len(names):
            raise InputError(f"A structure is named twice in {list(names)}. Name each once.")
        return cls(names, label_groups)

    @property
    def is_lungs(self) -> bool:
        """Whether the selection has no labels and names nothing but lungs, which can be found without labels."""
        return not self.labels and set(self.names) <= {RIGHT_LUNG, LEFT_LUNG}

    @property
    def is_lungs_or_lobes(self) -> bool:
        """Whether the selection has no labels and names nothing but lungs and lobes."""
        return not self.labels and set(self.names) <= {RIGHT_LUNG, LEFT_LUNG, *LOBES}


def _parse_names(structure: StructureNames) -> tuple[str, ...]:
    """Return the structures' names, with "lungs" and "lobes" replaced by their members."""
    user_names = [structure] if isinstance(structure, str | Integral) else list(structure or ())
    names: list[str] = []
    for name in user_names:
        if not isinstance(name, str):
            raise InputError(f"`structure` takes names, not {structure!r}. Give numbers as `labels`.")
        if name in STRUCTURE_GROUPS:
            names += STRUCTURE_GROUPS[name]
        else:
            names.append(lobe_from_name(name) or LUNG_SPELLINGS.get(normalized_name(name), name))
    return tuple(names)


def _parse_label_groups(labels: Any) -> tuple[tuple[int, ...], ...]:
    """Return the sorted labels of each structure. A flat list is one structure, and a list of lists is several."""
    if labels is None:
        return ()
    entries = _as_list(labels)
    is_nested = any(np.iterable(entry) for entry in entries)
    groups = [_as_list(entry) for entry in entries] if is_nested else [entries]
    for group in groups:
        if not group or not all(isinstance(label, Integral) and int(label) > 0 for label in group):
            raise InputError(f"labels must be positive whole numbers, such as [4, 5, 6] or [[1], [2]], not {labels!r}.")
    return tuple(tuple(sorted(set(map(int, group)))) for group in groups)


def _as_list(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) else [value]


def normalized_name(name: str) -> str:
    """Return the name in lower case, with single spaces in place of its punctuation."""
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def find_masks(image: sitk.Image, selection: Selection) -> tuple[dict[str, Mask], sitk.Image]:
    """Return the mask of each selected structure by its name, and the label image that the masks were taken from.

    The label image is `image` itself, unless that is a CT. Then it is the segmentation of the CT's lungs.
    """
    check_voxel_size_is_kept(image)
    grid = grid_of(image)
    voxels = sitk.GetArrayViewFromImage(image)
    segments = segments_of(image)
    if segments:
        layers = voxels.reshape(*grid.shape, -1)
        masks = _masks_of_segmentation(layers, grid, segments, selection)
    else:
        if voxels.ndim != 3:
            raise InputError("The image holds colours or vectors. Give a CT or a label map.")
        label_voxels = as_labels(voxels)
        if label_voxels is None:
            return find_masks(_segment_ct(image, selection), selection)
        masks = _masks_of_label_map(label_voxels, grid, selection)

    for name, mask in masks.items():
        if not mask.inside.size:
            used_labels = _comma_separated(labels_in_use(voxels))
            raise InputError(f"No voxel belongs to {name}; the labels in use are {used_labels}. Choose among those.")
        if _is_background(mask, grid):
            raise InputError(
                "The mask fills the corners of the image, so it marks the background and not the structure. "
                "Invert it, so that the background is 0."
            )
    return masks, image


def _is_background(mask: Mask, image_grid: Grid) -> bool:
    if mask.grid.size != image_grid.size:
        return False
    corners = mask.inside[np.ix_([0, -1], [0, -1], [0, -1])]
    return bool(np.count_nonzero(corners) >= MIN_BACKGROUND_CORNERS)


def _segment_ct(ct: sitk.Image, selection: Selection) -> sitk.Image:
    if not selection.is_lungs:
        raise InputError(
            "This is a scan, in which only whole lungs can be found. Give the file of its label map or contours, "
            "or choose right-lung, left-lung or lungs as the `structure`."
        )
    lungs = segment(ct)
    found = {lung_from_name(LUNG_NAMES[label]) for label in labels_in_use(sitk.GetArrayViewFromImage(lungs))}
    for name in selection.names or (RIGHT_LUNG,):
        if name not in found:
            raise InputError(
                f"No {name.replace('-', ' ')} was found in the CT. If the scan shows only the other lung, choose that "
                "one as the `structure`. Otherwise give a segmentation of the lungs."
            )
    return with_segments(lungs, LUNG_NAMES)


def _masks_of_label_map(voxels: NDArray[Any], grid: Grid, selection: Selection) -> dict[str, Mask]:
    """Return the selected masks of a (k, j, i) array of labels that have no names."""
    runs = LabelRuns(voxels)
    if selection.labels:
        groups = zip(selection.names, selection.labels, strict=True)
        return {name: Mask.from_runs(runs, grid, group) for name, group in groups}

    names = selection.names or (RIGHT_LUNG,)
    voxel_counts = runs.voxel_counts()
    used_labels = list(voxel_counts)
    sample = LabelSample(voxels, grid)
    convention = anatomical_names(sample, used_labels) if selection.is_lungs_or_lobes else None
    if convention:
        segments = [Segment(name, label, 0) for label, name in convention.items()]
        groups_of_parts = [_parts_of(segments, name) for name in names]
        if not all(groups_of_parts):
            raise InputError("The label map has whole lungs, and no lobes. Give a map of the lobes, or select a lung.")
        if not selection.allow_missing_lobes:
            _check_lobes(names, groups_of_parts, {0: sample})
        labels_of_name = zip(names, ([part.label for part in parts] for parts in groups_of_parts), strict=True)
        return {name: Mask.from_runs(runs, grid, labels) for name, labels in labels_of_name}

    if not used_labels:
        raise InputError("The label map is empty. Segment the structure, or leave the case out.")
    max_stray_count = MAX_STRAY_SHARE * sum(voxel_counts.values())
    main_labels = [label for label, count in voxel_counts.items() if count > max_stray_count]
    main_masks = [Mask.from_runs(runs, grid, [label]) for label in main_labels] if len(main_labels) <= 2 else []
    lungs = painted_lungs(main_masks, grid) if main_masks and selection.names and selection.is_lungs else None
    if lungs:
        return {name: lungs[name] for name in names}
    if len(main_masks) == 1:
        (only_mask,) = main_masks
        if _is_background(only_mask, grid):
            return {UNNAMED: only_mask}  # `find_masks` refuses it for that cause
        lungs = split_lungs(only_mask) if selection.names and selection.is_lungs else None
        if lungs:
            return {name: lungs[name] for name in names}
        if len(names) == 1:
            return {selection.names[0] if selection.names else UNNAMED: only_mask}
        if selection.is_lungs:
            raise InputError("The mask holds one structure, and both lungs are wanted. Give a mask of both.")

    wanted = " and ".join(selection.names) or "the structure"
    raise InputError(
        f"It is not certain which of the labels {_comma_separated(used_labels)} mark {wanted}. "
        "Look them up in a viewer or in the manual of the tool that made them, and give them as `labels`."
    )


def _masks_of_segmentation(
    layers: NDArray[Any], grid: Grid, segments: list[Segment], selection: Selection
) -> dict[str, Mask]:
    """Return the selected masks of a (k, j, i, layers) array of named segments."""
    if not selection.names and len(segments) == 1:
        name = lobe_from_name(segments[0].name) or lung_from_name(segments[0].name) or UNNAMED
        (mask,) = _unions_of_segments(layers, grid, [segments])
        return {name: mask}

    names = selection.names or (RIGHT_LUNG,)
    if selection.labels:
        groups = [_segments_with_labels(segments, labels) for labels in selection.labels]
    else:
        groups = [segments_with_name(segments, name) for name in names]

    if not any(groups) and selection.names and selection.is_lungs:
        lungs = _split_segment_of_both_lungs(layers, grid, segments)
        if lungs:
            return {name: lungs[name] for name in names}
    if not all(groups):
        wanted = f"for {names[groups.index([])]}" if selection.names else "that is plainly the one to model"
        raise InputError(f"There is no segment {wanted}. Give one of {_quoted_names(segments)} as the `structure`.")
    if not selection.labels and any(map(lung_from_name, names)):
        lung_segments = [candidate for candidate in segments if lung_from_name(candidate.name)]
        samples = {layer: LabelSample(layers[..., layer], grid) for layer in {part.layer for part in lung_segments}}
        _check_sides(lung_segments, samples)
        if not selection.allow_missing_lobes:
            _check_lobes(names, groups, samples)
    return dict(zip(names, _unions_of_segments(layers, grid, groups), strict=True))


def _check_sides(segments: list[Segment], sample_of_layer: dict[int, LabelSample]) -> None:
    """Refuse segments of both lungs whose names and positions contradict each other."""
    x_of_lung = {}
    for lung in (RIGHT_LUNG, LEFT_LUNG):
        parts = _parts_of(segments, lung)
        if not parts:
            return
        x_of_lung[lung] = np.concatenate([sample_of_layer[part.layer].x_of([part.label]) for part in parts])
    litres_per_sample = sample_of_layer[segments[0].layer].litres_per_sample
    if are_two_lungs(x_of_lung[LEFT_LUNG], x_of_lung[RIGHT_LUNG], litres_per_sample):
        raise InputError(
            "The lung that is named right lies on the patient's left. Either the names are swapped, or the image's "
            "orientation is wrong. Check both in a viewer, and correct the file."
        )


def _check_lobes(names: Sequence[str], groups: list[list[Segment]], sample_of_layer: dict[int, LabelSample]) -> None:
    """Refuse a lung that is made of lobes, one of which is absent or empty. `groups` has the segments of each name."""
    for name, group in zip(names, groups, strict=True):
        if name not in LOBES_OF_LUNG:
            continue
        found = {lobe_from_name(part.name) for part in group if part.label in sample_of_layer[part.layer].present}
        missing = [lobe for lobe in LOBES_OF_LUNG[name] if lobe not in found]
        has_whole_lung = None in found
        if found and missing and not has_whole_lung:
            raise InputError(
                f"It has no {' and no '.join(missing)}, so this is not a whole lung. Add what is missing. If the "
                "patient or the scan lacks it, use `allow_unusual`, or choose the lobes by `labels`."
            )


def _segments_with_labels(segments: list[Segment], labels: tuple[int, ...]) -> list[Segment]:
    matches = [candidate for candidate in segments if candidate.label in labels]
    if len({match.label for match in matches}) < len(matches):
        raise InputError(
            f"Overlapping segments share a label. Choose by name instead, among {_quoted_names(segments)}."
        )
    return matches


def segments_with_name(segments: list[Segment], name: str) -> list[Segment]:
    """Return the segments with exactly this name, or else with another spelling of it, or else this lung's parts.

    The segments of one layer do not overlap. So a lung also takes the lobes that were drawn over it in its layer.
    """
    exact = [candidate for candidate in segments if candidate.name == name]
    respelled = [candidate for candidate in segments if normalized_name(candidate.name) == normalized_name(name)]
    parts = _parts_of(segments, name)
    matches = exact or respelled or parts
    layers = {match.layer for match in matches}
    return matches + [
        part for part in parts if lobe_from_name(part.name) and part.layer in layers and part not in matches
    ]


def _parts_of(segments: list[Segment], name: str) -> list[Segment]:
    """Return the segments that, by their names, belong to this lung or lobe."""
    return [part for part in segments if name in (lung_from_name(part.name), lobe_from_name(part.name))]


def _split_segment_of_both_lungs(layers: NDArray[Any], grid: Grid, segments: list[Segment]) -> dict[str, Mask] | None:
    """Return the two lungs if the only segment, or the one named "lungs", holds both of them."""
    if len(segments) > 1:
        segments = [candidate for candidate in segments if normalized_name(candidate.name) in ("lung", "lungs")]
    if not segments:
        return None
    (both_lungs,) = _unions_of_segments(layers, grid, [segments])
    if not both_lungs.inside.size:
        return None
    return painted_lungs([both_lungs], grid) or split_lungs(both_lungs)


def _unions_of_segments(layers: NDArray[Any], grid: Grid, groups: list[list[Segment]]) -> list[Mask]:
    """Return the mask of each group of segments."""

    @cache
    def runs_of(layer: int) -> LabelRuns:
        return LabelRuns(layers[..., layer])

    masks = []
    for segments in groups:
        if len({member.layer for member in segments}) == 1:
            masks.append(Mask.from_runs(runs_of(segments[0].layer), grid, [member.label for member in segments]))
        else:
            inside = np.any([layers[..., member.layer] == member.label for member in segments], axis=0)
            masks.append(Mask.from_labels(inside, grid, [1]))
    return masks


def _quoted_names(segments: list[Segment]) -> str:
    return _comma_separated([repr(member.name) for member in segments])


def _comma_separated(values: Sequence[object]) -> str:
    if not values:
        return "none"
    text = ", ".join(map(str, values[:MAX_LISTED_VALUES]))
    return f"{text}, …" if len(values) > MAX_LISTED_VALUES else text
