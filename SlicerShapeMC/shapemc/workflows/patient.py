"""Reading the one case that a model is put to work on."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.spaces import Space
from shapemc.imaging.fitting.border import seen_part
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG
from shapemc.imaging.masks import Mask
from shapemc.imaging.outline import Outline
from shapemc.io.images import is_image
from shapemc.io.meshes import is_mesh
from shapemc.io.shapes import mesh_of
from shapemc.models.model import Model
from shapemc.workflows.reading import PointSet, Reading, Surfaces, read_case, read_case_image
from shapemc.workflows.selection import UNNAMED, Labels, Selection, StructureNames
from shapemc.workflows.structures import Found, find_structures


@dataclass(frozen=True, eq=False)
class Patient:
    """A case's surfaces, in the order of the model's structures. One from an image has masks and labels too."""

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
        if len(model.domain.structures) > 1 and is_mesh(source) and (given := in_order(model, source, space)):
            return Patient(tuple(map(Outline.of_mesh, model.domain.meshes(given.points))))
        read = read_case(source, Reading(selections[0], space, in_correspondence=model.domain.faces is None))
        return _checked(model, Patient(read.outlines)) if isinstance(read, Surfaces) else _points(model, read.points)
    image = read_case_image(source)
    found, names = _find(image, selections), [structure.name for structure in model.domain.structures]
    if set(found.masks) != set(names):
        for name, own in zip(found.masks, names, strict=False):
            if {name, own} == {RIGHT_LUNG, LEFT_LUNG} and len(found.masks) == len(names):
                raise InputError(f"This is the {name}, but the model describes the {own}. Use a model of that side.")
        names = list(found.masks)
    masks = tuple(found.masks[name] for name in names)
    outlines = tuple(Outline.of_mask(mask, seen_part(mask, found.scan)) for mask in masks)
    return _checked(model, Patient(outlines, image if found.segmentation is None else found.segmentation, masks))


def in_order(model: Model, source: Any, space: Space | None) -> Mesh | None:
    """A mesh or a set of points as it is, if it has the model's own points and triangles."""
    given, faces = read_case(source, Reading(Selection(), space, in_correspondence=True)), model.domain.faces
    if not isinstance(given, PointSet) or given.points.shape != model.mean.shape or np.isnan(given.points).any():
        return None
    is_alike = given.faces is None or faces is None or np.array_equal(given.faces, faces)
    return mesh_of(given.points, model.domain).at(given.points) if is_alike else None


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


def _checked(model: Model, patient: Patient) -> Patient:
    count = len(model.domain.meshes(model.mean))
    if not count or model.mean.shape[1] != 3:
        raise InputError("The model has points but no surface, so it takes points only. Give a point file.")
    if len(patient.outlines) != count:
        names = " and ".join(structure.name for structure in model.domain.structures) or "one structure"
        raise InputError(f"The model describes {names}, but the choice has {len(patient.outlines)}. Choose the same.")
    return patient


def _points(model: Model, points: Floats) -> Floats:
    dims = model.mean.shape[1]
    if points.shape[1] < dims or np.nan_to_num(points[:, dims:]).any():
        raise InputError(f"The model is in {dims}D, but these points are in {points.shape[1]}D. Give {dims}D points.")
    if np.isnan(points[:, 0]).all():
        raise InputError("None of the points was placed. Place at least one.")
    return points[:, :dims]
