"""Reading the one case that a model is put to work on."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.geometry.spaces import Space
from shapemc.imaging.images import copy_of
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG
from shapemc.imaging.masks import Mask
from shapemc.imaging.outline import Outline
from shapemc.io.images import is_image
from shapemc.models.model import Model
from shapemc.workflows.reading import Reading, Surfaces, read_case, read_case_image
from shapemc.workflows.selection import UNNAMED, Labels, Selection, StructureNames
from shapemc.workflows.structures import Found, find_structures

_FLAT_END = 0.3  # of the widest slice: anatomy tapers to less than this in its last one
_LEAST_SLICES = 20


@dataclass(frozen=True, eq=False)
class Patient:
    """A case's surfaces, in the order of the model's structures. One from an image has masks, and labels of its own."""

    outlines: tuple[Outline, ...]
    labels: sitk.Image | None = None
    masks: tuple[Mask, ...] = ()


def read_patient(
    model: Model, source: Any, structure: StructureNames, labels: Labels, space: Space | None
) -> Patient | Floats:
    """The case's surfaces or, if it has none, its (n, dims) points. By default it is read as the model's cases were."""
    selections = [Selection.of(structure, labels)] if structure or labels is not None else _selections(model)
    source = Path(source) if isinstance(source, str | PathLike) else source
    if not is_image(source):
        read = read_case(source, Reading(selections[0], space, in_correspondence=model.domain.faces is None))
        return _checked(model, Patient(read.outlines)) if isinstance(read, Surfaces) else _points(model, read.points)
    image = read_case_image(source)
    found = _find(image, selections)
    for name, own in zip(found.masks, model.domain.structures, strict=False):
        if {name, own.name} == {RIGHT_LUNG, LEFT_LUNG}:
            raise InputError(f"This is the {name}, but the model describes the {own.name}. Use a model of that side.")
    masks = tuple(found.masks.values())
    outlines = tuple(Outline.of_mask(mask, _seen_part(mask, found.scan)) for mask in masks)
    image = image if isinstance(source, Path) else copy_of(image)
    return _checked(model, Patient(outlines, image if found.segmentation is None else found.segmentation, masks))


def _selections(model: Model) -> list[Selection]:
    """The ways to find the model's structures, best first."""
    structures = model.domain.structures
    names = tuple(s.name for s in structures if s.name != UNNAMED)
    labelled = [Selection(names, tuple(s.labels for s in structures))] if names and structures[0].labels else []
    return [*labelled, Selection(names), *([Selection()] if len(names) == 1 else [])]


def _find(image: sitk.Image, selections: list[Selection]) -> Found:
    errors = []
    for selection in selections:
        try:
            return find_structures(image, selection)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _seen_part(mask: Mask, scan: Grid) -> Grid:
    """The scan, ended where the mask stops abruptly: a segmentation that was cropped or left unfinished."""
    corners = np.round(scan.indices(mask.grid.corners()))
    start, stop = np.zeros(3), np.array(scan.size, float)
    if not np.allclose(mask.grid.to_world.matrix, scan.to_world.matrix, atol=1e-4):
        return scan
    if (corners.min(axis=0) <= start).all() and (corners.max(axis=0) + 1 >= stop).all():  # cropped to the structure
        start, stop = start - 3, stop + 3
    for axis, layers in enumerate(np.moveaxis(mask.inside, 2 - axis, 0) for axis in range(3)):
        if len(layers) >= _LEAST_SLICES:
            widest = max(map(np.count_nonzero, layers[:: len(layers) // 10]))
            for end, inner, bounds, place in (
                (0, 1, start, corners.min(axis=0)),
                (-1, -2, stop, corners.max(axis=0) + 1),
            ):
                if np.count_nonzero(layers[end]) > max(_FLAT_END * widest, 0.85 * np.count_nonzero(layers[inner])):
                    bounds[axis] = place[axis]
    return scan.part(start, tuple((stop - start).astype(int).tolist()))


def _checked(model: Model, patient: Patient) -> Patient:
    count = len(model.domain.meshes(model.mean))
    if not count or model.mean.shape[1] != 3:
        raise InputError("The model has points but no surface, so it takes points only. Give a point file.")
    if len(patient.outlines) != count:
        raise InputError(f"The model has {count} structures, but {len(patient.outlines)} were chosen. Choose as many.")
    return patient


def _points(model: Model, points: Floats) -> Floats:
    dims = model.mean.shape[1]
    if points.shape[1] < dims or np.nan_to_num(points[:, dims:]).any():
        raise InputError(f"The model is in {dims}D, but these points are in {points.shape[1]}D. Give {dims}D points.")
    if np.isnan(points[:, 0]).all():
        raise InputError("None of the points was placed. Place at least one.")
    return points[:, :dims]
