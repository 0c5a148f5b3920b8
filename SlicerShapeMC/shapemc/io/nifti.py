"""NIfTI files and nibabel's images.

ITK reads most NIfTI files, and this module corrects what it gets wrong:

- It does not notice a file that is damaged or cut short.
- Given `a.nii.gz`, it takes the voxels of an `a.nii` in the same folder.
- It reads shifted voxels if `vox_offset` is below 352, which by the standard means 352.
- It ignores a sheared sform, which is how a scan with a tilted gantry is stored.

nibabel reads the files that ITK cannot: NIfTI-2, files with sheared axes and no qform, and scaled vector fields.

A NIfTI header holds two maps from voxel indices to RAS coordinates. The qform is a rotation with a spacing, and the
sform is any affine map. Each has a code that says what its coordinates mean, and code 0 means that it is not set.
"""

import gzip
import math
import struct
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.files import file_ending
from shapemc.io.itk import (
    DAMAGED_MESSAGE,
    NIFTI_HEADER_BYTES,
    check_compressed_stream,
    check_size,
    itk_reading,
    open_image,
    temporary_copy,
)

NIFTI_FORMATS = (".nii", ".nii.gz")

# These codes are those of the NIfTI standard.
SPATIAL_UNIT_BITS = 0b111  # The bits of xyzt_units that give the unit of length.
MM_PER_UNIT = {1: 1e3, 3: 1e-3}  # Metres and micrometres. Any other code is taken as mm.
SCANNER_FORM_CODE = 1  # The form gives the scanner's own coordinates.
RAS_VECTOR_INTENT = 1006  # ITK takes the vectors of a field with this intent code as RAS,
LPS_VECTOR_INTENT = 1007  # and those of a field with this one as LPS.
NIFTI2_MAGIC = b"n+2\0"  # It follows the first four bytes of the file.
VOXEL_OFFSET_START = 108  # The position of the field vox_offset in a NIfTI-1 header, in bytes.
NIFTI1_BYTE_ORDERS = {struct.pack("<i", 348): "<", struct.pack(">i", 348): ">"}  # by the header's first four bytes

# Axes that differ by less than this share of a voxel are equal. The header's numbers have single precision.
AXIS_TOLERANCE = 1e-4


def read_nifti(path: Path) -> sitk.Image:
    """Return the image in a `.nii` or `.nii.gz` file, in LPS mm and without metadata."""
    ending = file_ending(path)
    has_uncompressed_namesake = ending == ".nii.gz" and path.with_suffix("").exists()
    has_upper_case_ending = not path.name.endswith(ending)
    if has_uncompressed_namesake or has_upper_case_ending:
        with temporary_copy(path) as copy:
            return read_nifti(copy)

    header = _read_first_bytes(path, NIFTI_HEADER_BYTES)
    byte_order = NIFTI1_BYTE_ORDERS.get(header[:4])
    if byte_order and len(header) == NIFTI_HEADER_BYTES:
        (voxel_offset,) = struct.unpack_from(f"{byte_order}f", header, VOXEL_OFFSET_START)
        if voxel_offset < NIFTI_HEADER_BYTES:
            return _read_with_standard_offset(path, byte_order)

    try:
        reader = open_image(path, "NiftiImageIO")
    except InputError as error:
        has_sheared_axes = "orthonormal" in str(error)
        if has_sheared_axes or header[4:8] == NIFTI2_MAGIC:
            return _read_with_nibabel(path)
        raise
    if reader.GetNumberOfComponents() > 1 and _scaling(reader) != (1, 0):
        return _read_with_nibabel(path)  # ITK would scale only the first third of the values.

    with itk_reading(path, "an image"):
        image = reader.Execute()
    _check_voxels(path, reader, sitk.GetArrayViewFromImage(image))
    if image.GetSize()[3:] == (1,):
        image = image[:, :, :, 0]
    if image.GetDimension() == 3 and _header_number(reader, "sform_code"):
        _apply_sform(image, reader)
    if image.GetDimension() == 4 and _header_number(reader, "sform_code"):
        volumes = [image[:, :, :, index] for index in range(image.GetSize()[3])]
        for volume in volumes:
            _apply_sform(volume, reader)
        image = sitk.JoinSeries(volumes)

    # The header's fields would become outdated, and would reach the files that are written from this image.
    for key in image.GetMetaDataKeys():
        image.EraseMetaData(key)
    return image


def from_nibabel(image: Any) -> sitk.Image:
    """Return a nibabel image in LPS mm: a volume, or a vector field of the standard's shape (i, j, k, 1, 3)."""
    check_size(*image.shape)
    header = image.header if hasattr(image.header, "get_intent") else {}  # Only NIfTI has the two fields below.
    intent_code = int(header.get("intent_code", 0))
    units_code = int(header.get("xyzt_units", 0))

    is_field = image.shape[3:] == (1, 3) and intent_code in (RAS_VECTOR_INTENT, LPS_VECTOR_INTENT)
    is_volume = len(image.shape) >= 3 and math.prod(image.shape[3:]) <= 1
    if not (is_volume or is_field) or image.affine is None:
        raise InputError(f"The nibabel image has shape {image.shape}. Give one 3D volume with an affine.")

    size = image.shape[:3]
    voxels = np.asanyarray(image.dataobj).reshape((*size, 3) if is_field else size)
    voxels = voxels.swapaxes(0, 2)  # nibabel indexes [i, j, k], and SimpleITK indexes [k, j, i].
    if is_field and intent_code == RAS_VECTOR_INTENT:
        voxels = RAS_TO_LPS(voxels)
    voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
    return image_from_array(Grid(size, _index_to_lps(image.affine, units_code)), voxels)


def _read_with_standard_offset(path: Path, byte_order: str) -> sitk.Image:
    """Read a copy of the file whose header states that the voxels follow it directly."""
    content = bytearray(_read_first_bytes(path, -1))
    struct.pack_into(f"{byte_order}f", content, VOXEL_OFFSET_START, NIFTI_HEADER_BYTES)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder) / "copy.nii"
        copy.write_bytes(content)
        return read_nifti(copy)


def _read_first_bytes(path: Path, count: int) -> bytes:
    """Return the first bytes of the file's uncompressed content, or all of them if `count` is -1."""
    open_file: Any = gzip.open if file_ending(path) == ".nii.gz" else open
    try:
        with open_file(path, "rb") as file:
            return file.read(count)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(DAMAGED_MESSAGE) from error


def _header_number(reader: sitk.ImageFileReader, name: str) -> float:
    return float(reader.GetMetaData(name))


def _scaling(reader: sitk.ImageFileReader) -> tuple[float, float]:
    """Return the slope and the intercept that scale the stored values. A slope of 0 means that there is no scaling."""
    slope = _header_number(reader, "scl_slope")
    if slope == 0:
        return 1, 0
    return slope, _header_number(reader, "scl_inter")


def _check_voxels(path: Path, reader: sitk.ImageFileReader, voxels: NDArray[Any]) -> None:
    """Refuse a file whose checksum is wrong, or which holds fewer voxels than ITK has returned."""
    header_length = int(_header_number(reader, "vox_offset"))
    bytes_per_value = int(_header_number(reader, "bitpix")) // 8
    stated_length = header_length + voxels.size * bytes_per_value
    if file_ending(path) != ".nii.gz":
        if path.stat().st_size < stated_length:
            raise InputError(DAMAGED_MESSAGE)
        return

    stored_values: Iterable[Any] = [voxels]
    if bytes_per_value in (1, 2) and bytes_per_value < voxels.itemsize:
        # The file holds integers, which ITK has scaled to floats. The checksum is that of the integers.
        slope, intercept = _scaling(reader)
        unscaled_planes = (np.rint((plane - intercept) / slope).astype(np.int32) for plane in voxels)
        stored_values = (plane.astype(f"i{bytes_per_value}") for plane in unscaled_planes)
    content = chain([_read_first_bytes(path, header_length)], stored_values)
    check_compressed_stream(path, start=0, content=content, min_length=stated_length)


def _apply_sform(image: sitk.Image, reader: sitk.ImageFileReader) -> None:
    """Place the image by its sform, if that is the scan's own geometry and not a map to some template.

    ITK takes the spacing from another field of the header, and it uses the qform in place of a sheared sform.
    """
    rows = [reader.GetMetaData(f"srow_{axis}").split() for axis in "xyz"]
    sform = _index_to_lps(np.array(rows, float), int(_header_number(reader, "xyzt_units")))
    spacing = Grid(image.GetSize(), sform).spacing
    directions = sform.matrix / spacing
    itk_placement = grid_of(image).to_world

    is_sheared = not np.allclose(directions.T @ directions, np.eye(3), atol=AXIS_TOLERANCE)
    is_own_geometry = (
        _header_number(reader, "sform_code") == SCANNER_FORM_CODE
        or _header_number(reader, "qform_code") == 0
        or (is_sheared and np.allclose(sform.offset, itk_placement.offset))
    )
    agrees_with_itk = np.allclose(sform.matrix, itk_placement.matrix, atol=AXIS_TOLERANCE * spacing.max())
    if is_own_geometry and not agrees_with_itk:
        image.SetOrigin(sform.offset.tolist())
        image.SetSpacing(spacing.tolist())
        image.SetDirection(directions.ravel().tolist())


def _index_to_lps(index_to_ras: Floats, units_code: int) -> Affine:
    """Return the map from voxel indices to LPS mm, given a (3 or 4, 4) matrix to RAS in the header's unit."""
    matrix = index_to_ras * MM_PER_UNIT.get(units_code & SPATIAL_UNIT_BITS, 1)
    if not np.isfinite(matrix).all() or np.linalg.det(matrix[:3, :3]) == 0:
        raise InputError("The header does not say where the voxels lie. Export the image again.")
    return Affine(matrix[:3, :3], matrix[:3, 3]).then(RAS_TO_LPS)


def _read_with_nibabel(path: Path) -> sitk.Image:
    try:
        import nibabel
        from nibabel.filebasedimages import ImageFileError
        from nibabel.spatialimages import HeaderDataError
    except ImportError as error:
        raise InputError("Reading this kind of NIfTI file needs nibabel. Install it: pip install nibabel") from error
    try:
        image = nibabel.load(path, mmap=False)
        check_size(*image.shape)
        if file_ending(path) == ".nii.gz":
            check_compressed_stream(path, start=0)
        return from_nibabel(image)
    except InputError:
        raise
    except (OSError, ValueError, ImageFileError, HeaderDataError) as error:
        raise InputError(DAMAGED_MESSAGE) from error
