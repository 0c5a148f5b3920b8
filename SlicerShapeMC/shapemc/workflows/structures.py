"""Finding the selected structures in an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of
from shapemc.imaging.label_maps import as_labels, labels_in
from shapemc.imaging.lung_labels import RIGHT_LUNG, lung_labels, lung_named, split_lungs
from shapemc.imaging.masks import Mask
from shapemc.io.segmentations import Segment, scan_of, segments_of
from shapemc.workflows.segmenting import segment_lungs
from shapemc.workflows.selection import UNNAMED, Selection, plain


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
        found = Found(_from_segments(voxels.reshape(*grid.shape, -1), grid, segments, selection), scan_of(image))
    elif voxels.ndim != 3:
        raise InputError("The image holds colours or vectors. Give a CT or a label map.")
    elif (labels := as_labels(voxels)) is not None:
        found = Found(_from_labels(labels, grid, selection), grid)
    elif not selection.is_lungs:
        raise InputError("This is a scan, in which only the lungs can be found. Give its label map, or select a lung.")
    else:
        lungs = segment_lungs(image)
        return Found(find_structures(lungs, selection).masks, grid, lungs)
    for name, mask in found.masks.items():
        if not mask.inside.size:
            used = _listed(labels_in(voxels))
            raise InputError(f"No voxel belongs to {name}; the labels in use are {used}. Choose among those.")
    return found


def _from_labels(voxels: NDArray[Any], grid: Grid, selection: Selection) -> dict[str, Mask]:
    if selection.labels:
        return {n: Mask.of_labels(voxels, grid, g) for n, g in zip(selection.names, selection.labels, strict=True)}
    names = selection.names or (RIGHT_LUNG,)
    if selection.is_lungs and (lungs := lung_labels(voxels, grid)):
        return {name: Mask.of_labels(voxels, grid, lungs[name]) for name in names}
    used = labels_in(voxels)
    if not used:
        raise InputError("The label map is empty. Segment the structure, or leave the case out.")
    if len(used) == 1:
        whole = Mask.of_labels(voxels, grid, used)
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
            return Mask.of_labels(layers[..., used[0]], grid, [segment.label for segment in chosen])
        return Mask.of_labels(np.any([layers[..., s.layer] == s.label for s in chosen], axis=0), grid, [1])

    def matching(name: str) -> list[Segment]:
        exact = [segment for segment in segments if segment.name == name]
        alike = exact or [segment for segment in segments if plain(segment.name) == plain(name)]
        return alike or [segment for segment in segments if lung_named(segment.name) == name]

    known = _listed([repr(segment.name) for segment in segments])
    if not selection.names and len(segments) == 1:
        return {lung_named(segments[0].name) or UNNAMED: merged(segments)}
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
