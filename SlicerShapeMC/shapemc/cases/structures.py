"""Which structures the user wants, and which voxels of an image belong to them.

A `Selection` holds the user's choice. `find_masks` applies it to one of three kinds of image:

- a segmentation, whose header names its segments. A structure is found by its name or by its labels.
- a label map. A structure is found by its labels. The lungs are also recognized in the common labelling conventions.
- a CT. The lungs are segmented first, and the result is then treated as a segmentation.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import as_labels, grid_of, labels_in_use
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG, lung_from_name, lung_labels, split_lungs
from shapemc.imaging.lung_segmentation import LUNG_NAMES, segment
from shapemc.imaging.masks import Mask
from shapemc.io.segmentations import Segment, segments_of, with_segments

UNNAMED = "structure"  # the name of a structure that neither the user nor the file has named
MAX_LISTED_VALUES = 20  # labels or segment names that one message lists

# The spellings of the lungs, in the form that `normalized_name` returns.
LUNG_SPELLINGS = {"right lung": RIGHT_LUNG, "left lung": LEFT_LUNG}

StructureNames = str | Sequence[str] | None
Labels = int | Sequence[int] | Sequence[Sequence[int]] | None


@dataclass(frozen=True)
class Selection:
    """The structures to read. An empty selection means a file's only structure, or else the right lung.

    Attributes:
        names: one name for each structure.
        labels: for each structure, the label values that make it up. It is empty if the user gave no labels.
    """

    names: tuple[str, ...] = ()
    labels: tuple[tuple[int, ...], ...] = ()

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


def _parse_names(structure: StructureNames) -> tuple[str, ...]:
    """Return the structures' names, with "lungs" replaced by the right and the left lung."""
    user_names = [structure] if isinstance(structure, str | Integral) else list(structure or ())
    names: list[str] = []
    for name in user_names:
        if not isinstance(name, str):
            raise InputError(f"`structure` takes names, not {structure!r}. Give numbers as `labels`.")
        if name == "lungs":
            names += [RIGHT_LUNG, LEFT_LUNG]
        else:
            names.append(LUNG_SPELLINGS.get(normalized_name(name), name))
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
    return masks, image


def _segment_ct(ct: sitk.Image, selection: Selection) -> sitk.Image:
    if not selection.is_lungs:
        raise InputError("This is a scan, in which only the lungs can be found. Give its label map, or select a lung.")
    return with_segments(segment(ct), LUNG_NAMES)


def _masks_of_label_map(voxels: NDArray[Any], grid: Grid, selection: Selection) -> dict[str, Mask]:
    """Return the selected masks of a (k, j, i) array of labels that have no names."""
    if selection.labels:
        groups = zip(selection.names, selection.labels, strict=True)
        return {name: Mask.from_labels(voxels, grid, group) for name, group in groups}

    names = selection.names or (RIGHT_LUNG,)
    labels_of_lung = lung_labels(voxels, grid) if selection.is_lungs else None
    if labels_of_lung:
        return {name: Mask.from_labels(voxels, grid, labels_of_lung[name]) for name in names}

    used_labels = labels_in_use(voxels)
    if not used_labels:
        raise InputError("The label map is empty. Segment the structure, or leave the case out.")
    if len(used_labels) == 1:
        only_mask = Mask.from_labels(voxels, grid, used_labels)
        lungs = split_lungs(only_mask) if selection.names and selection.is_lungs else None
        if lungs:
            return {name: lungs[name] for name in names}
        if len(names) == 1:
            return {selection.names[0] if selection.names else UNNAMED: only_mask}
        if selection.is_lungs:
            raise InputError("The mask holds one structure, and both lungs are wanted. Give a mask of both.")

    example = ",".join(map(str, used_labels[:3]))
    wanted = " and ".join(selection.names) or "the structure"
    raise InputError(
        f"It is not certain which of the labels {_comma_separated(used_labels)} mark {wanted}. "
        f"Give `labels`, such as {example}."
    )


def _masks_of_segmentation(
    layers: NDArray[Any], grid: Grid, segments: list[Segment], selection: Selection
) -> dict[str, Mask]:
    """Return the selected masks of a (k, j, i, layers) array of named segments."""
    if not selection.names and len(segments) == 1:
        name = lung_from_name(segments[0].name) or UNNAMED
        return {name: _union_of_segments(layers, grid, segments)}

    names = selection.names or (RIGHT_LUNG,)
    if selection.labels:
        groups = [_segments_with_labels(segments, labels) for labels in selection.labels]
    else:
        groups = [_segments_with_name(segments, name) for name in names]

    if not any(groups) and selection.names and selection.is_lungs:
        lungs = _split_segment_of_both_lungs(layers, grid, segments)
        if lungs:
            return {name: lungs[name] for name in names}
    if not all(groups):
        wanted = f"for {names[groups.index([])]}" if selection.names else "that is plainly the one to model"
        raise InputError(f"There is no segment {wanted}. Give one of {_quoted_names(segments)} as the `structure`.")
    return {name: _union_of_segments(layers, grid, group) for name, group in zip(names, groups, strict=True)}


def _segments_with_labels(segments: list[Segment], labels: tuple[int, ...]) -> list[Segment]:
    matches = [candidate for candidate in segments if candidate.label in labels]
    if len({match.label for match in matches}) < len(matches):
        raise InputError(
            f"Overlapping segments share a label. Choose by name instead, among {_quoted_names(segments)}."
        )
    return matches


def _segments_with_name(segments: list[Segment], name: str) -> list[Segment]:
    """Return the segments with exactly this name, or else with another spelling of it, or else this lung's lobes."""
    exact = [candidate for candidate in segments if candidate.name == name]
    respelled = [candidate for candidate in segments if normalized_name(candidate.name) == normalized_name(name)]
    lobes = [candidate for candidate in segments if lung_from_name(candidate.name) == name]
    return exact or respelled or lobes


def _split_segment_of_both_lungs(layers: NDArray[Any], grid: Grid, segments: list[Segment]) -> dict[str, Mask] | None:
    """Return the two lungs if the only segment, or the one named "lungs", holds both of them."""
    if len(segments) > 1:
        segments = [candidate for candidate in segments if normalized_name(candidate.name) in ("lung", "lungs")]
    if not segments:
        return None
    both_lungs = _union_of_segments(layers, grid, segments)
    return split_lungs(both_lungs) if both_lungs.inside.size else None


def _union_of_segments(layers: NDArray[Any], grid: Grid, segments: list[Segment]) -> Mask:
    if len({member.layer for member in segments}) == 1:
        labels = [member.label for member in segments]
        return Mask.from_labels(layers[..., segments[0].layer], grid, labels)
    inside = np.any([layers[..., member.layer] == member.label for member in segments], axis=0)
    return Mask.from_labels(inside, grid, [1])


def _quoted_names(segments: list[Segment]) -> str:
    return _comma_separated([repr(member.name) for member in segments])


def _comma_separated(values: Sequence[object]) -> str:
    if not values:
        return "none"
    text = ", ".join(map(str, values[:MAX_LISTED_VALUES]))
    return f"{text}, …" if len(values) > MAX_LISTED_VALUES else text
