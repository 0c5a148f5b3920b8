"""Conversions for programs that embed the library, such as the Slicer module.

The library works in LPS millimetres, on NumPy arrays and SimpleITK images.
A viewer such as 3D Slicer works in RAS millimetres, on VTK objects. A script that only reads and writes files does not
need this module.

Coordinates:
    `lps_to_ras`, `ras_to_lps`, `ijk_to_ras_matrix`, `grid_from_ijk_to_ras`
Meshes:
    `to_ras_polydata`, `from_ras_polydata`, `shape_to_mesh`, `join_meshes`, `pad_to_3d`
Images:
    `grid_of`, `image_from_array`, `fill_mesh`, `read_as_segmentation`, `lung_from_name`, `lobe_from_name`,
    `with_segments`, `contour`
Transforms:
    `case_transforms`, `write_transform`
Files:
    `file_ending`, `is_image`, `can_read_case`, `atomic_write`, `write_uncompressed_image`, `read_table`,
    `write_table`
The shapes of a build:
    `read_stored_shape`, `points_as_learned`
DICOM:
    `scan_under`, `dicom_files_under`, `export_contours`
Breathing:
    `find_phases`, `DEEPEST_QUIET_DEPTH` (the tidal volume over the volume at inhale)
Constants:
    `MESH_FORMATS` (file endings), `MODEL_NAME` (the model's file in a build's folder), `POINT_LIMITS` (of `points`)
Errors, progress and types:
    `error_context`, `no_progress`, `Progress`, `FilePath`, `Floats`, `Ints`, `AtlasToCase`

Example:
    >>> from shapemc import interop
    >>> model = shapemc.load("out")
    >>> mean = interop.shape_to_mesh(model.mean, model.domain)
    >>> polydata = interop.to_ras_polydata(mean, with_normals=True)
    >>> np.allclose(interop.from_ras_polydata(polydata).points, mean.points)
    True
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray
from vtkmodules.util.numpy_support import numpy_to_vtk

from shapemc.arrays import Floats, Ints
from shapemc.cases.build_folder import points_as_learned, read_stored_shape
from shapemc.cases.contours import read_all_contours, scan_under
from shapemc.cases.correspondence import POINT_LIMITS, CaseRegistration
from shapemc.cases.sources import cases_in
from shapemc.errors import error_context
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.geometry.deformation import AtlasToCase
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.polydata import to_polydata
from shapemc.imaging.images import as_labels, grid_of, image_from_array
from shapemc.imaging.label_runs import labels_in_use
from shapemc.imaging.lung_labels import LabelSample, anatomical_names, lobe_from_name, lung_from_name
from shapemc.imaging.masks import Mask, contour
from shapemc.io.dicom_source import series_of
from shapemc.io.files import FilePath, atomic_write, existing_path, expand_home, file_ending
from shapemc.io.images import is_image, read_image
from shapemc.io.itk import write_whole_image
from shapemc.io.meshes import MESH_FORMATS, is_mesh, read_mesh
from shapemc.io.models import MODEL_NAME
from shapemc.io.points import POINT_FORMATS, pad_to_3d
from shapemc.io.segmentations import segments_of, with_segments
from shapemc.io.shapes import shape_to_mesh
from shapemc.io.tables import read_table, write_table
from shapemc.io.transforms import write_transform
from shapemc.models.cohort import Cohort
from shapemc.motion.depth import DEEPEST_QUIET_DEPTH
from shapemc.motion.phase_scans import find_phases
from shapemc.progress import Progress, no_progress
from shapemc.workflows.segment import segment_lungs

__all__ = [
    "DEEPEST_QUIET_DEPTH",
    "MESH_FORMATS",
    "MODEL_NAME",
    "POINT_LIMITS",
    "AtlasToCase",
    "FilePath",
    "Floats",
    "Ints",
    "Progress",
    "atomic_write",
    "can_read_case",
    "case_transforms",
    "contour",
    "dicom_files_under",
    "error_context",
    "export_contours",
    "file_ending",
    "fill_mesh",
    "find_phases",
    "from_ras_polydata",
    "grid_from_ijk_to_ras",
    "grid_of",
    "ijk_to_ras_matrix",
    "image_from_array",
    "is_image",
    "join_meshes",
    "lobe_from_name",
    "lps_to_ras",
    "lung_from_name",
    "no_progress",
    "pad_to_3d",
    "points_as_learned",
    "ras_to_lps",
    "read_as_segmentation",
    "read_stored_shape",
    "read_table",
    "scan_under",
    "shape_to_mesh",
    "to_ras_polydata",
    "with_segments",
    "write_table",
    "write_transform",
    "write_uncompressed_image",
]

# LPS and RAS differ in the signs of the first two axes.
_AXIS_SIGNS = np.diag(RAS_TO_LPS.matrix)


# Coordinates


def lps_to_ras(points: ArrayLike) -> Floats:
    """Return (..., 3) LPS points or vectors in RAS, as a new float64 array."""
    return np.multiply(points, _AXIS_SIGNS)


def ras_to_lps(points: ArrayLike) -> Floats:
    """Return (..., 3) RAS points or vectors in LPS, as a new float64 array."""
    return lps_to_ras(points)  # The conversion is its own inverse.


def ijk_to_ras_matrix(grid: Grid) -> Floats:
    """Return the (4, 4) homogeneous matrix that maps the voxel indices (i, j, k) of a grid to RAS mm."""
    to_ras = grid.to_world.then(RAS_TO_LPS)
    matrix = np.eye(4)
    matrix[:3, :3] = to_ras.matrix
    matrix[:3, 3] = to_ras.offset
    return matrix


def grid_from_ijk_to_ras(matrix: Floats, size: tuple[int, ...]) -> Grid:
    """Return the grid of `size` voxels along (i, j, k) whose indices the (4, 4) `matrix` maps to RAS mm."""
    to_ras = Affine(matrix[:3, :3], matrix[:3, 3])
    return Grid(size, to_ras.then(RAS_TO_LPS))


# Meshes


def to_ras_polydata(mesh: Mesh, *, with_normals: bool = False) -> Any:
    """Return a copy of the mesh as a `vtkPolyData` in RAS mm.

    Args:
        mesh: A mesh in LPS mm. If it has no faces, each point gets a vertex cell, so that VTK draws it.
        with_normals: Whether to add float32 point normals, which VTK needs for smooth shading.
    """
    polydata = to_polydata(mesh.with_points(lps_to_ras(mesh.points)))
    if with_normals and len(mesh.faces):
        normals = numpy_to_vtk(lps_to_ras(mesh.point_normals).astype(np.float32), deep=True)
        normals.SetName("Normals")
        polydata.GetPointData().SetNormals(normals)
    return polydata


def from_ras_polydata(polydata: Any) -> Mesh:
    """Return a `vtkPolyData`, or another VTK point set, as a mesh in LPS mm.

    The points are always taken to be RAS. A viewer converts the points when it loads a file, but may leave the file's
    `SPACE` tag on the object, so that tag is ignored.
    """
    untagged = polydata.NewInstance()
    untagged.CopyStructure(polydata)
    return read_mesh(untagged, "RAS")


# Images


def fill_mesh(mesh: Mesh, grid: Grid) -> NDArray[np.bool_]:
    """Return the [k, j, i] array that is true at the voxels of the grid that lie inside a closed mesh."""
    return Mask.from_mesh(mesh, grid).inside


def read_as_segmentation(path: FilePath, structure: str = "") -> sitk.Image:
    """Return an image file as a label image whose header names its segments, as a `.seg.nrrd` file does.

    A segmentation is returned as it is. For a CT, the lungs are segmented.
    A label map keeps its values. They are named after recognised lungs or lobes, and else "label 1" and so on.
    A CT's folder gives its DICOM contours if they have the lungs, or the ROI that `structure` names.
    """
    with error_context(path):
        contours = read_all_contours(path, structure)
    if contours is not None:
        return contours
    image = read_image(path)
    if segments_of(image):
        return image

    labels = as_labels(sitk.GetArrayViewFromImage(image))
    if labels is None:
        return segment_lungs(path)

    grid = grid_of(image)
    used_labels = labels_in_use(labels)
    convention = anatomical_names(LabelSample(labels, grid), used_labels) or {}
    names = {value: convention.get(value, f"label {value}") for value in used_labels}
    return with_segments(image_from_array(grid, labels), names)


# Transforms


def case_transforms(cohort: Cohort) -> dict[str, AtlasToCase]:
    """Return, by case name, the registrations that map the atlas to the cases, as `write_transform` takes them.

    The cohort of a build reads its registrations from the build's folder. The returned ones do not need that folder.
    A cohort that was not made by registration has none.
    """
    transforms = {}
    for name, deformation in zip(cohort.names, cohort.deformations, strict=False):
        if isinstance(deformation, CaseRegistration):
            transforms[name] = deformation.deformation()
        elif isinstance(deformation, AtlasToCase):
            transforms[name] = deformation
    return transforms


# Files


def can_read_case(path: FilePath) -> bool:
    """Return whether the path is an image, a mesh or a point file, or a folder that holds any.

    The data are not loaded, so a damaged file may pass.

    Raises:
        InputError: If the path does not exist, or the file is empty.
    """
    path = existing_path(path)
    if path.is_dir():
        return bool(cases_in(path))
    return is_image(path) or is_mesh(path) or file_ending(path) in POINT_FORMATS


def write_uncompressed_image(image: sitk.Image, path: FilePath) -> None:
    """Write an image to a temporary file. This is faster than `shapemc.write_image`, which compresses it."""
    write_whole_image(image, expand_home(path), path, compression_level=None)


# DICOM


def dicom_files_under(image: sitk.Image) -> list[Path]:
    """Return the files of the DICOM series from which an image was read, or on which it was drawn, if there is one."""
    series = series_of(image)
    return [] if series is None else list(dict.fromkeys(file.path for file, _ in series.members))


def export_contours(labels: Any, path: FilePath, scan: Any, series: FilePath | Sequence[FilePath]) -> list[str]:
    """Write a segmentation as an RTSTRUCT (.dcm) or a SEG (.seg.dcm), after checking that the series is its scan.

    Args:
        labels: The label image, or its file.
        path: The file to write.
        scan: The image on which the labels lie, or its file. It may be cropped, and have its axes in any order.
        series: The DICOM files of that scan, or their folder. The folder may hold other series too.

    Returns:
        Sentences for the user, such as that a part of the labels lies beyond the slices and was left out.

    Raises:
        InputError: If the series does not show the same image as the scan.
    """
    from shapemc.io.dicom_export import write_contours_on_scan  # Importing pydicom is slow.

    return write_contours_on_scan(labels, path, scan, series)
