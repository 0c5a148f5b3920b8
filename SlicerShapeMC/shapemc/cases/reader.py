"""Reading the one case that a model is put to work on."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Floats, Ints
from shapemc.cases.sources import case_stem, lobe_files
from shapemc.cases.structures import UNNAMED, Found, Labels, Selection, StructureNames, find_structures
from shapemc.errors import InputError
from shapemc.geometry.affine import Space
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG, lung_from_name
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface, segmented_region
from shapemc.io.files import visible_files, visible_folders
from shapemc.io.images import is_image, read_image
from shapemc.io.meshes import is_mesh, read_mesh_with_data
from shapemc.io.points import read_points
from shapemc.io.segmentations import with_segments
from shapemc.io.shapes import shape_to_mesh
from shapemc.models.model import Model

# Reading one case: from its file to its structures' surfaces, or to its points.


@dataclass(frozen=True)
class ReadSettings:
    """How to read every case. `space` is that of meshes and points that state none."""

    selection: Selection
    space: Space | None = None
    in_correspondence: bool = False


@dataclass(frozen=True, eq=False)
class Surfaces:
    """A case's structures, by name, and the lungs' label map if it was made from a CT."""

    names: tuple[str, ...]
    outlines: tuple[StructureSurface, ...]
    segmentation: sitk.Image | None = None


@dataclass(frozen=True, eq=False)
class PointSet:
    """(n, dims) points that are already in correspondence with the other cases', and any (t, 3) faces."""

    points: Floats
    faces: Ints | None = None
    guessed: Bools | None = None  # (n,) placed, but not observed

    @property
    def observed(self) -> Bools:
        placed = np.isfinite(self.points[:, 0])
        return placed if self.guessed is None else placed & ~self.guessed


def read_case(data: Any, reading: ReadSettings) -> Surfaces | PointSet:
    """The selected structures of an image or a mesh; the points of anything that has no surface."""
    if is_mesh(data):
        mesh, arrays = read_mesh_with_data(data, reading.space)
        if len(mesh.faces) and not reading.in_correspondence:
            return _from_mesh(mesh, reading.selection)
        flat = not len(mesh.faces) and not mesh.points[:, 2].any()
        guessed = arrays["observed"] == 0 if "observed" in arrays and arrays["observed"].ndim == 1 else None
        return PointSet(mesh.points[:, :2] if flat else mesh.points, mesh.faces if len(mesh.faces) else None, guessed)
    if isinstance(data, np.ndarray) and data.ndim == 3:
        raise InputError("An array of voxels has no spacing or orientation. Give a SimpleITK or nibabel image.")
    if not is_image(data):
        return PointSet(read_points(data, reading.space))
    found = find_structures(read_case_image(data), reading.selection)
    outlines = tuple(StructureSurface.from_mask(mask, found.scan) for mask in found.masks.values())
    return Surfaces(tuple(found.masks), outlines, found.segmentation)


def read_case_image(data: Any) -> sitk.Image:
    """An image, or the lungs of a folder that holds a file for each lobe."""
    if isinstance(data, Path) and data.is_dir():
        if lobes := lobe_files(data):
            return _from_lobe_files(lobes)
        if not visible_files(data) + visible_folders(data):
            raise InputError("The folder is empty. Give one that holds the cases.")
    return read_image(data)


def read_surfaces(data: Any, reading: ReadSettings) -> Surfaces:
    found = read_case(data, reading)
    if isinstance(found, PointSet):
        raise InputError("These are points with no surface. Give a CT, a label map or a mesh.")
    return found


def _from_mesh(mesh: Mesh, selection: Selection) -> Surfaces:
    outline, names = StructureSurface.from_mesh(mesh), selection.names or (UNNAMED,)
    pieces = outline.mesh.pieces
    if set(names) <= {RIGHT_LUNG, LEFT_LUNG} and pieces.max() == 1:
        right = np.argmin([outline.mesh.points[pieces == piece, 0].mean() for piece in (0, 1)])
        sides = [(pieces == right) == (name == RIGHT_LUNG) for name in names]
        halves = (
            StructureSurface(outline.mesh.submesh(side[outline.mesh.faces[:, 0]]), outline.on_border[side])
            for side in sides
        )
        return Surfaces(names, tuple(halves))
    if len(names) > 1:
        raise InputError(f"A mesh has no labels to tell {' from '.join(names)}. Give label maps or segmentations.")
    return Surfaces(names, (outline,))


def _from_lobe_files(paths: list[Path]) -> sitk.Image:
    images = map(read_image, paths)
    labels = sitk.Image(first := next(images)) * 0
    sides = {RIGHT_LUNG: 1, LEFT_LUNG: 2}
    for path, image in zip(paths, [first, *images], strict=True):
        if not image.IsSameImageGeometryAs(first):
            raise InputError(f"{path.name} is not on the grid of {paths[0].name}. Give the lobes of one scan.")
        labels[image > 0.5] = sides[str(lung_from_name(case_stem(path)))]
    return with_segments(labels, {label: name for name, label in sides.items()})


# Reading the one case that a model is put to work on.


@dataclass(frozen=True, eq=False)
class Patient:
    """A case's surfaces, in the order of the model's structures. One from an image has masks and labels too."""

    outlines: tuple[StructureSurface, ...]
    labels: sitk.Image | None = None
    masks: tuple[Mask, ...] = ()


def read_patient(
    model: Model, source: Any, structure: StructureNames, labels: Labels, space: Space | None
) -> Patient | Floats:
    """The case's surfaces or, if it has none, its (n, dims) points. By default it is read as the model's cases were."""
    selections = [Selection.parse(structure, labels)] if structure or labels is not None else _selections(model)
    source = Path(source) if isinstance(source, str | PathLike) else source
    if not is_image(source):
        if len(model.domain.structures) > 1 and is_mesh(source) and (given := in_order(model, source, space)):
            return Patient(tuple(map(StructureSurface.from_mesh, model.domain.meshes(given.points))))
        read = read_case(source, ReadSettings(selections[0], space, in_correspondence=model.domain.faces is None))
        return _checked(model, Patient(read.outlines)) if isinstance(read, Surfaces) else _points(model, read.points)
    image = read_case_image(source)
    found, names = _find(image, selections), [structure.name for structure in model.domain.structures]
    if set(found.masks) != set(names):
        for name, own in zip(found.masks, names, strict=False):
            if {name, own} == {RIGHT_LUNG, LEFT_LUNG} and len(found.masks) == len(names):
                raise InputError(f"This is the {name}, but the model describes the {own}. Use a model of that side.")
        names = list(found.masks)
    masks = tuple(found.masks[name] for name in names)
    outlines = tuple(StructureSurface.from_mask(mask, segmented_region(mask, found.scan)) for mask in masks)
    return _checked(model, Patient(outlines, image if found.segmentation is None else found.segmentation, masks))


def in_order(model: Model, source: Any, space: Space | None) -> Mesh | None:
    """A mesh or a set of points as it is, if it has the model's own points and triangles."""
    given, faces = read_case(source, ReadSettings(Selection(), space, in_correspondence=True)), model.domain.faces
    if not isinstance(given, PointSet) or given.points.shape != model.mean.shape or np.isnan(given.points).any():
        return None
    is_alike = given.faces is None or faces is None or np.array_equal(given.faces, faces)
    return shape_to_mesh(given.points, model.domain).with_points(given.points) if is_alike else None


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
