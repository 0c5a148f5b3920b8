"""Reading one case: from its file to its structures' surfaces, or to its points."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.spaces import Space
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG, lung_named
from shapemc.imaging.outline import Outline
from shapemc.io.files import visible_files, visible_folders
from shapemc.io.images import is_image, read_image
from shapemc.io.meshes import is_mesh, read_mesh_with_data
from shapemc.io.points import read_points
from shapemc.io.segmentations import with_segments
from shapemc.workflows.folders import lobe_files
from shapemc.workflows.names import stem
from shapemc.workflows.selection import UNNAMED, Selection
from shapemc.workflows.structures import find_structures


@dataclass(frozen=True)
class Reading:
    """How to read every case. `space` is that of meshes and points that state none."""

    selection: Selection
    space: Space | None = None
    in_correspondence: bool = False


@dataclass(frozen=True, eq=False)
class Surfaces:
    """A case's structures, by name, and the lungs' label map if it was made from a CT."""

    names: tuple[str, ...]
    outlines: tuple[Outline, ...]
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


def read_case(data: Any, reading: Reading) -> Surfaces | PointSet:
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
    outlines = tuple(Outline.of_mask(mask, found.scan) for mask in found.masks.values())
    return Surfaces(tuple(found.masks), outlines, found.segmentation)


def read_case_image(data: Any) -> sitk.Image:
    """An image, or the lungs of a folder that holds a file for each lobe."""
    if isinstance(data, Path) and data.is_dir():
        if lobes := lobe_files(data):
            return _from_lobe_files(lobes)
        if not visible_files(data) + visible_folders(data):
            raise InputError("The folder is empty. Give one that holds the cases.")
    return read_image(data)


def read_surfaces(data: Any, reading: Reading) -> Surfaces:
    found = read_case(data, reading)
    if isinstance(found, PointSet):
        raise InputError("These are points with no surface. Give a CT, a label map or a mesh.")
    return found


def _from_mesh(mesh: Mesh, selection: Selection) -> Surfaces:
    outline, names = Outline.of_mesh(mesh), selection.names or (UNNAMED,)
    pieces = outline.mesh.pieces
    if set(names) <= {RIGHT_LUNG, LEFT_LUNG} and pieces.max() == 1:
        right = np.argmin([outline.mesh.points[pieces == piece, 0].mean() for piece in (0, 1)])
        sides = [(pieces == right) == (name == RIGHT_LUNG) for name in names]
        halves = (Outline(outline.mesh.only(side[outline.mesh.faces[:, 0]]), outline.cut[side]) for side in sides)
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
        labels[image > 0.5] = sides[str(lung_named(stem(path)))]
    return with_segments(labels, {label: name for name, label in sides.items()})
