"""Writing one shape as a mesh, as points or as a label map, whichever the file's name asks for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask
from shapemc.io.files import FilePath, checked_ending
from shapemc.io.images import WRITTEN_IMAGES, WRITTEN_LABELS, write_image
from shapemc.io.itk import check_size
from shapemc.io.meshes import MESH_FORMATS, write_mesh
from shapemc.io.points import WRITTEN_POINTS, pad_to_3d, write_points
from shapemc.io.segmentations import with_segments
from shapemc.models.domain import Domain

SHAPE_FORMATS = (*MESH_FORMATS, *WRITTEN_IMAGES, *WRITTEN_POINTS)
RESULT_FORMATS = (*MESH_FORMATS, *WRITTEN_LABELS, *WRITTEN_POINTS)  # A patient's result may also be DICOM contours.

# The grid of a label map for which no image gives one. These values were set by trial during development.
DEFAULT_SPACING = 1.0  # mm
MIN_VOXELS_ACROSS = 100  # A small shape gets a finer spacing, so that it has this many voxels along its longest axis.
MARGIN_VOXELS = 3


def save_shape(
    path: FilePath,
    mesh: Mesh,
    point_data: Mapping[str, NDArray[Any]] | None = None,
    labels: sitk.Image | None = None,
) -> None:
    """Write one result as a mesh, as points or as a label map. The ending of `path` chooses the format.

    Args:
        path: The file to write. Its ending is one of `RESULT_FORMATS`.
        mesh: The result's points, (n, 2 or 3) in LPS mm, and its faces if it has any.
        point_data: Arrays with one value for each point, by name. Only `.vtp` and `.vtk` files hold them.
        labels: The result as a label map, or None if the result lies on no image grid.
    """
    ending = checked_ending(path, RESULT_FORMATS)
    if ending in WRITTEN_LABELS:
        if labels is None:
            raise InputError(f"{path}: A label map needs the grid of an image, and this result has none. Write a mesh.")
        write_image(labels, path)
    elif ending in WRITTEN_POINTS:
        write_points(mesh.points, path)
    elif ending == ".stl" and not len(mesh.faces):
        raise InputError(f"{path}: The result has points but no surface. Write {', '.join(WRITTEN_POINTS)} or .vtp.")
    else:
        write_mesh(mesh.with_points(pad_to_3d(mesh.points)), path, point_data)


def write_shape(
    shape: Floats,
    domain: Domain,
    path: FilePath,
    spacing: float | None = None,
    point_data: Mapping[str, NDArray[Any]] | None = None,
) -> None:
    """Write a (points, 2 or 3) shape of a model, in LPS mm.

    A label map gets a new grid with this spacing in mm. Only `.vtp` and `.vtk` files hold the `point_data`.
    """
    ending = checked_ending(path, SHAPE_FORMATS)
    if domain.faces is None and ending in (*WRITTEN_IMAGES, ".stl"):
        raise InputError(f"{path}: The model has points but no surface. Write {', '.join(WRITTEN_POINTS)} or .vtp.")
    if ending in WRITTEN_POINTS:
        write_points(shape, path)
    elif ending in WRITTEN_IMAGES:
        write_image(shape_to_labels(shape, domain, _grid_around(shape, spacing)), path)
    else:
        write_mesh(shape_to_mesh(shape, domain), path, {**structure_numbers(domain), **(point_data or {})})


def shape_to_mesh(shape: Floats, domain: Domain) -> Mesh:
    """Return a (points, 2 or 3) shape as a 3D mesh, with the domain's faces if it has any."""
    faces = np.empty((0, 3), int) if domain.faces is None else domain.faces
    return Mesh(pad_to_3d(shape), faces)


def structure_numbers(domain: Domain) -> dict[str, Any]:
    """Return point data that numbers the structures from 1. It is empty unless there are several structures."""
    point_counts = [structure.stop - structure.start for structure in domain.structures]
    if len(point_counts) < 2:
        return {}
    numbers = np.arange(1, len(point_counts) + 1, dtype=np.uint8)
    return {"structure": np.repeat(numbers, point_counts)}


def shape_to_labels(shape: Floats, domain: Domain, grid: Grid) -> sitk.Image:
    """Return a (points, 3) shape as a label map on the grid. Its structures are the named labels 1, 2 and so on."""
    return named_labels(shape_to_voxels(shape, domain, grid), domain, grid)


def shape_to_voxels(shape: Floats, domain: Domain, grid: Grid) -> Ints:
    """Return a (points, 3) shape as [k, j, i] labels on the grid, with its structures numbered from 1."""
    labels = np.zeros(grid.shape, np.uint8)
    for label, mesh in enumerate(domain.meshes(shape), 1):
        # Only the box around the structure is filled, which is a small part of a whole scan.
        indices = grid.indices(mesh.points)
        start = np.floor(indices.min(axis=0)).clip(0, grid.size).astype(int)
        stop = (np.ceil(indices.max(axis=0)) + 1).clip(0, grid.size).astype(int)
        if (stop > start).all():
            box = grid.subgrid(start.astype(float), tuple((stop - start).tolist()))
            labels[tuple(map(slice, start[::-1], stop[::-1]))][Mask.from_mesh(mesh, box).inside] = label
    return labels


def named_labels(labels: Ints, domain: Domain, grid: Grid) -> sitk.Image:
    """Return the image of [k, j, i] labels, in which the labels 1, 2 and so on are named after the structures."""
    names = [structure.name for structure in domain.structures] or ["structure"]
    return with_segments(image_from_array(grid, labels), dict(enumerate(names, 1)))


def _grid_around(shape: Floats, spacing: float | None) -> Grid:
    """Return a grid that contains the shape with a margin. `spacing` is in mm, or None for the default."""
    if spacing is None:
        longest_extent = np.ptp(shape, axis=0).max()
        spacing = min(DEFAULT_SPACING, longest_extent / MIN_VOXELS_ACROSS)
    if not spacing > 0:
        raise InputError(f"spacing must be above 0 mm, not {spacing}.")
    grid = Grid.around(shape, spacing, MARGIN_VOXELS * spacing)
    check_size(*grid.size)
    return grid
