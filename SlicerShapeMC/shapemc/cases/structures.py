"""Finding the selected structures in an image."""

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
from shapemc.io.segmentations import Segment, scan_grid_of, segments_of, with_segments

# Which structures the user wants.


UNNAMED = "structure"
_LUNGS = {"right lung": RIGHT_LUNG, "left lung": LEFT_LUNG}
StructureNames = str | Sequence[str] | None
Labels = int | Sequence[int] | Sequence[Sequence[int]] | None


@dataclass(frozen=True)
class Selection:
    """The structures' names and, where the user gave them, their labels. With neither, each input decides."""

    names: tuple[str, ...] = ()
    labels: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def parse(cls, structure: StructureNames = None, labels: Labels = None) -> "Selection":
        """From "lungs", a name or several, and from one list of labels or one list for each structure."""
        given = [structure] if isinstance(structure, str | Integral) else list(structure or ())
        if not all(isinstance(name, str) for name in given):
            raise InputError(f"`structure` takes names, not {structure!r}. Give numbers as `labels`.")
        spelt = [_LUNGS.get(plain(name), name) for name in given]
        names = tuple(part for name in spelt for part in ((RIGHT_LUNG, LEFT_LUNG) if name == "lungs" else (name,)))
        groups = _label_groups(labels)
        names = names or tuple("label " + "+".join(map(str, group)) for group in groups)
        if groups and len(names) != len(groups):
            raise InputError(f"There are {len(names)} structures but {len(groups)} lists of labels. Give one for each.")
        if len(set(names)) < len(names):
            raise InputError(f"A structure is named twice in {list(names)}. Name each once.")
        return cls(names, groups)

    @property
    def is_lungs(self) -> bool:
        """Whether it names nothing but lungs, which can be found without labels."""
        return not self.labels and set(self.names) <= {RIGHT_LUNG, LEFT_LUNG}


def _label_groups(labels: Any) -> tuple[tuple[int, ...], ...]:
    if labels is None:
        return ()
    listed = list(labels) if np.iterable(labels) else [labels]
    groups = [list(g) if np.iterable(g) else [g] for g in listed] if any(map(np.iterable, listed)) else [listed]
    if not all(group and all(isinstance(label, Integral) and int(label) > 0 for label in group) for group in groups):
        raise InputError(f"labels must be positive whole numbers, such as [4, 5, 6] or [[1], [2]], not {labels!r}.")
    return tuple(tuple(sorted(set(map(int, group)))) for group in groups)


def plain(name: str) -> str:
    """A name without its letter case and punctuation."""
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


# Finding the selected structures in an image.


@dataclass(frozen=True, eq=False)
class Found:
    """The selected structures of one image, the scan that they lie in, and the lungs' labels if it was a CT."""

    masks: dict[str, Mask]
    scan: Grid
    segmentation: sitk.Image | None = None


def find_structures(image: sitk.Image, selection: Selection) -> Found:
    """The selection in a segmentation, a label map, or a CT, which is segmented for it."""
    grid, segments, voxels = grid_of(image), segments_of(image), sitk.GetArrayViewFromImage(image)
    if segments:
        found = Found(_from_segments(voxels.reshape(*grid.shape, -1), grid, segments, selection), scan_grid_of(image))
    elif voxels.ndim != 3:
        raise InputError("The image holds colours or vectors. Give a CT or a label map.")
    elif (labels := as_labels(voxels)) is not None:
        found = Found(_from_labels(labels, grid, selection), grid)
    elif not selection.is_lungs:
        raise InputError("This is a scan, in which only the lungs can be found. Give its label map, or select a lung.")
    else:
        lungs = with_segments(segment(image), LUNG_NAMES)
        return Found(find_structures(lungs, selection).masks, grid, lungs)
    for name, mask in found.masks.items():
        if not mask.inside.size:
            used = _listed(labels_in_use(voxels))
            raise InputError(f"No voxel belongs to {name}; the labels in use are {used}. Choose among those.")
    return found


def _from_labels(voxels: NDArray[Any], grid: Grid, selection: Selection) -> dict[str, Mask]:
    if selection.labels:
        return {n: Mask.from_labels(voxels, grid, g) for n, g in zip(selection.names, selection.labels, strict=True)}
    names = selection.names or (RIGHT_LUNG,)
    if selection.is_lungs and (lungs := lung_labels(voxels, grid)):
        return {name: Mask.from_labels(voxels, grid, lungs[name]) for name in names}
    used = labels_in_use(voxels)
    if not used:
        raise InputError("The label map is empty. Segment the structure, or leave the case out.")
    if len(used) == 1:
        whole = Mask.from_labels(voxels, grid, used)
        if selection.names and selection.is_lungs and (halves := split_lungs(whole)):
            return {name: halves[name] for name in names}
        if len(names) == 1:
            return {selection.names[0] if selection.names else UNNAMED: whole}
        if selection.is_lungs:
            raise InputError("The mask holds one structure, and both lungs are wanted. Give a mask of both.")
    example = ",".join(map(str, used[:3]))
    wanted = " and ".join(selection.names) or "the structure"
    raise InputError(
        f"It is not certain which of the labels {_listed(used)} mark {wanted}. Give `labels`, such as {example}."
    )


def _from_segments(layers: NDArray[Any], grid: Grid, segments: list[Segment], selection: Selection) -> dict[str, Mask]:
    def merged(chosen: list[Segment]) -> Mask:
        used = sorted({segment.layer for segment in chosen})
        if len(used) == 1:
            return Mask.from_labels(layers[..., used[0]], grid, [segment.label for segment in chosen])
        return Mask.from_labels(np.any([layers[..., s.layer] == s.label for s in chosen], axis=0), grid, [1])

    def matching(name: str) -> list[Segment]:
        exact = [segment for segment in segments if segment.name == name]
        alike = exact or [segment for segment in segments if plain(segment.name) == plain(name)]
        return alike or [segment for segment in segments if lung_from_name(segment.name) == name]

    known = _listed([repr(segment.name) for segment in segments])
    if not selection.names and len(segments) == 1:
        return {lung_from_name(segments[0].name) or UNNAMED: merged(segments)}
    if selection.labels:
        chosen = [[s for s in segments if s.label in group] for group in selection.labels]
        if any(len({s.label for s in group}) < len(group) for group in chosen):
            raise InputError(f"Overlapping segments share a label. Choose by name instead, among {known}.")
    else:
        chosen = [matching(name) for name in selection.names or (RIGHT_LUNG,)]
    if not any(chosen) and selection.names and selection.is_lungs:
        both = [s for s in segments if plain(s.name) in ("lung", "lungs") or len(segments) == 1]
        if both and (whole := merged(both)).inside.size and (halves := split_lungs(whole)):
            return {name: halves[name] for name in selection.names}
    if not all(chosen):
        wanted = f"for {selection.names[chosen.index([])]}" if selection.names else "that is plainly the one to model"
        raise InputError(f"There is no segment {wanted}. Give one of {known} as the `structure`.")
    return {name: merged(group) for name, group in zip(selection.names or (RIGHT_LUNG,), chosen, strict=True)}


def _listed(values: Sequence[object], most: int = 20) -> str:
    return ", ".join(map(str, values[:most])) + (", …" if len(values) > most else "") or "none"
