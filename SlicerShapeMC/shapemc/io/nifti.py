"""NIfTI files and nibabel's images, where ITK's reading is not enough."""

import gzip
import math
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.files import file_ending
from shapemc.io.itk import DAMAGED, check_size, check_stream, itk_header, itk_reading, set_apart

_MILLIMETRES = {1: 1e3, 3: 1e-3}  # by the low three bits of xyzt_units
_SCANNER = 1  # the code of a form that gives the scanner's own coordinates
_RAS_VECTORS, _LPS_VECTORS = 1006, 1007  # intent codes, as ITK reads them


def read_nifti(path: Path) -> sitk.Image:
    has_twin = file_ending(path) == ".nii.gz" and path.with_suffix("").exists()  # ITK would take that .nii's voxels
    if has_twin or not path.name.endswith(file_ending(path)):
        with set_apart(path) as copy:
            return read_nifti(copy)
    try:
        reader = itk_header(path, "NiftiImageIO")
    except InputError as error:
        if "orthonormal" not in str(error) and _head(path, 8)[4:] != b"n+2\0":
            raise
        return _read_by_nibabel(path)  # its axes are sheared, or it is NIfTI-2

    def field(name: str) -> float:
        return float(reader.GetMetaData(name))

    slope, intercept = (field("scl_slope"), field("scl_inter")) if field("scl_slope") else (1, 0)
    if reader.GetNumberOfComponents() > 1 and (slope, intercept) != (1, 0):
        return _read_by_nibabel(path)  # ITK scales only the first third of the values
    with itk_reading(path, "an image"):
        image = reader.Execute()
    voxels, start, width = sitk.GetArrayViewFromImage(image), int(field("vox_offset")), int(field("bitpix")) // 8
    length = start + voxels.size * width
    if file_ending(path) == ".nii.gz":
        stored: Iterable[Any] = [voxels]
        if width < voxels.itemsize and width in (1, 2):  # whole numbers, which ITK has scaled
            stored = (np.rint((layer - intercept) / slope).astype(np.int32).astype(f"i{width}") for layer in voxels)
        check_stream(path, 0, chain([_head(path, start)], stored), length)
    elif path.stat().st_size < length:
        raise InputError(DAMAGED)
    image = image[:, :, :, 0] if image.GetSize()[3:] == (1,) else image
    if image.GetDimension() == 3 and field("sform_code"):
        sform = np.array([reader.GetMetaData(f"srow_{axis}").split() for axis in "xyz"], float)
        _follow(image, _to_world(sform, int(field("xyzt_units"))), field("sform_code"), field("qform_code"))
    for key in image.GetMetaDataKeys():  # they would go stale, and reach the files that are written from it
        image.EraseMetaData(key)
    return image


def from_nibabel(image: Any) -> sitk.Image:
    """A volume, or a field of vectors in the standard's (i, j, k, 1, 3) form, which become LPS."""
    check_size(*image.shape)
    header = image.header if hasattr(image.header, "get_intent") else {}  # other formats have neither field
    intent, units = int(header.get("intent_code", 0)), int(header.get("xyzt_units", 0))
    is_field = image.shape[3:] == (1, 3) and intent in (_RAS_VECTORS, _LPS_VECTORS)
    if len(image.shape) < 3 or (math.prod(image.shape[3:]) > 1 and not is_field) or image.affine is None:
        raise InputError(f"The nibabel image has shape {image.shape}. Give one 3D volume with an affine.")
    voxels = np.asanyarray(image.dataobj).reshape(image.shape[:3] + (3,) * is_field).swapaxes(0, 2)
    voxels = RAS_TO_LPS(voxels) if is_field and intent == _RAS_VECTORS else voxels
    grid = Grid(image.shape[:3], _to_world(image.affine, units))
    return image_from_array(grid, voxels.astype(voxels.dtype.newbyteorder("="), copy=False))


def _to_world(affine: Floats, units: int) -> Affine:
    affine = affine * _MILLIMETRES.get(units & 7, 1)
    if not np.isfinite(affine).all() or not np.linalg.det(affine[:3, :3]):
        raise InputError("The header does not say where the voxels lie. Export the image again.")
    return Affine(affine[:3, :3], affine[:3, 3]).then(RAS_TO_LPS)


def _follow(image: sitk.Image, sform: Affine, sform_code: float, qform_code: float) -> None:
    """Place the image by its sform, where that is the scan's own geometry and not a map to some template.

    ITK takes the spacing from another field, and passes over a sheared sform, as of a tilted gantry, for the qform.
    """
    placed, grid = grid_of(image).to_world, Grid(image.GetSize(), sform)
    axes = sform.matrix / grid.spacing
    is_sheared_qform = not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4) and np.allclose(sform.offset, placed.offset)
    if (sform_code == _SCANNER or not qform_code or is_sheared_qform) and not np.allclose(
        sform.matrix, placed.matrix, atol=1e-4 * grid.spacing.max()
    ):
        image.SetOrigin(sform.offset.tolist())
        image.SetSpacing(grid.spacing.tolist())
        image.SetDirection(axes.ravel().tolist())


def _head(path: Path, length: int) -> bytes:
    try:
        with (gzip.open if file_ending(path) == ".nii.gz" else open)(path, "rb") as file:
            return file.read(length)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(DAMAGED) from error


def _read_by_nibabel(path: Path) -> sitk.Image:
    try:
        import nibabel
        from nibabel.filebasedimages import ImageFileError
        from nibabel.spatialimages import HeaderDataError
    except ImportError as error:
        raise InputError("This kind of NIfTI file takes nibabel to read. Install it: pip install nibabel") from error
    try:
        loaded = nibabel.load(path, mmap=False)
        check_size(*loaded.shape)
        if file_ending(path) == ".nii.gz":
            check_stream(path, 0, ())
        return from_nibabel(loaded)
    except InputError:
        raise
    except (OSError, ValueError, ImageFileError, HeaderDataError) as error:
        raise InputError(DAMAGED) from error
