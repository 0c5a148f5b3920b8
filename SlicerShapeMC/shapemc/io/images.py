"""Volumes in NRRD, NIfTI, MetaImage and DICOM files, and in SimpleITK or nibabel objects."""

import math
import re
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk

from shapemc.errors import InputError, error_context
from shapemc.imaging.images import remove_shear
from shapemc.io.dicom_source import series_of, with_source
from shapemc.io.files import (
    FilePath,
    atomic_write,
    checked_ending,
    existing_path,
    file_ending,
    is_dicom,
    wrong_type_error,
)
from shapemc.io.itk import (
    METAIMAGE_FORMATS,
    NRRD_FORMATS,
    Header,
    check_compressed_stream,
    itk_reading,
    open_image,
    stated_gzip_length,
    write_whole_image,
)
from shapemc.io.nifti import NIFTI_FORMATS, from_nibabel, read_nifti

if TYPE_CHECKING:
    from shapemc.io.dicom import Series

IMAGE_FORMATS = (*NRRD_FORMATS, *NIFTI_FORMATS, *METAIMAGE_FORMATS)
WRITTEN_IMAGES = (".nrrd", ".seg.nrrd", ".nii", ".nii.gz", ".mha")
CONTOUR_FORMATS = (".dcm", ".seg.dcm")  # an RTSTRUCT and a SEG
WRITTEN_LABELS = (*WRITTEN_IMAGES, *CONTOUR_FORMATS)

# The levels of zlib, set by trial during development. For labels, 2 is as quick as 1 and halves the file.
SCALAR_COMPRESSION_LEVEL = 2
VECTOR_COMPRESSION_LEVEL = 1

# The units of length that programs write into NRRD headers. Any other unit is taken as mm.
MM_PER_UNIT = {"m": 1e3, "meter": 1e3, "cm": 10.0, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "micrometer": 1e-3}

# A smaller image is read so quickly that other threads lose little by waiting for it.
MIN_VALUES_FOR_PARALLEL_READING = 2**20


def read_image(source: Any) -> sitk.Image:
    """Read a CT, a label map or a vector field.

    Args:
        source: The path of a NRRD, NIfTI or MetaImage file, of a DICOM folder or of one file of a DICOM series,
            or a SimpleITK or nibabel image. It may also be the path of a DICOM RTSTRUCT or SEG.

    Returns:
        A 3D SimpleITK image in LPS mm. Its axes are perpendicular: a sheared image is resampled. DICOM contours give
        a segmentation like that of a `.seg.nrrd` file, with a layer for each set of structures that do not overlap.

    Example:
        >>> ct = shapemc.read_image("ct.nii.gz")
        >>> ct.GetDimension()
        3
    """
    if isinstance(source, str | PathLike):
        with error_context(source):
            return _as_volume(_read_path(existing_path(source)))
    if isinstance(source, sitk.Image):
        return _as_volume(source)
    if _is_nibabel_image(source):
        return _as_volume(from_nibabel(source))
    if _is_vtk_image(source):
        raise InputError("A vtkImageData does not say where it lies. In Slicer, pass the volume node to ShapeMCLogic.")
    raise wrong_type_error(source, "an image", "Give a path, or a SimpleITK or nibabel image.")


def write_image(image: sitk.Image, path: FilePath, *, ct: Any = None) -> None:
    """Write an image, compressed if its format allows. A failure leaves an earlier file of that name whole.

    Args:
        image: A SimpleITK image in LPS mm.
        path: The file to write. It ends in .nrrd, .seg.nrrd, .nii, .nii.gz or .mha. Missing folders are created.
            A label map may also be written as a DICOM RTSTRUCT (.dcm) or SEG (.seg.dcm), with the patient's tags.
        ct: For those two, the DICOM series that the labels lie on: its folder, one of its files, or the image that
            `read_image` returned. It is not needed for labels that ShapeMC made from that series or its contours.

    Example:
        >>> lungs = shapemc.read_image("lungs.seg.nrrd")
        >>> shapemc.write_image(lungs, "lungs.nii.gz")
    """
    if checked_ending(path, WRITTEN_LABELS) in CONTOUR_FORMATS:
        from shapemc.io.dicom_contours import write_contours  # Importing pydicom is slow.

        write_contours(image, path, series_for_contours(path, image if ct is None else ct))
        return
    is_vector_image = image.GetNumberOfComponentsPerPixel() > 1
    level = VECTOR_COMPRESSION_LEVEL if is_vector_image else SCALAR_COMPRESSION_LEVEL
    with atomic_write(path) as draft:
        write_whole_image(image, draft, path, level)


def series_for_contours(output: FilePath, source: Any) -> "Series":
    """Return the DICOM series to which an RTSTRUCT or a SEG of this source refers, or refuse the source."""
    from shapemc.io.dicom_search import series_of_path  # Importing pydicom is slow.

    with error_context(source):
        series = series_of_path(existing_path(source)) if isinstance(source, str | PathLike) else series_of(source)
    if series is None:
        raise InputError(
            f"{output}: DICOM contours must refer to the patient's CT series, and the input comes with none. "
            "Give the CT's DICOM folder, or contours that lie in or beside it. Otherwise write a .seg.nrrd file."
        )
    return series


def is_image(source: Any) -> bool:
    """Return whether `read_image` is the reader for this path or object."""
    if not isinstance(source, str | PathLike):
        return isinstance(source, sitk.Image) or _is_nibabel_image(source) or _is_vtk_image(source)
    if file_ending(source) in IMAGE_FORMATS:
        return True
    path = existing_path(source)
    return path.is_dir() or is_dicom(path)


def _is_nibabel_image(source: Any) -> bool:
    return hasattr(source, "dataobj")  # This needs no import of nibabel, which Slicer lacks.


def _is_vtk_image(source: Any) -> bool:
    return hasattr(source, "GetDimensions")  # This needs no import of VTK, which is slow.


def _read_path(path: Path) -> sitk.Image:
    if path.is_dir() or is_dicom(path):
        from shapemc.io.dicom import read_dicom, read_header  # Importing pydicom is slow.

        if path.is_file() and read_header(path).holds_contours:
            from shapemc.io.dicom_contours import ContourFile

            return ContourFile.open(path).read()
        return read_dicom(path)
    if checked_ending(path, IMAGE_FORMATS) in NIFTI_FORMATS:
        return read_nifti(path)
    return read_nrrd_or_metaimage(path)


def read_nrrd_or_metaimage(path: Path) -> sitk.Image:
    """Return the image as the file holds it, with any number of dimensions."""
    reader = open_image(path, "MetaImageIO" if file_ending(path) in METAIMAGE_FORMATS else "NrrdImageIO")
    header = Header.read(path)

    # The NRRD library needs its lock only if reading fails, and a stream that was cut short states no fitting length.
    # Other large files are read without the lock, so that threads can decompress them at the same time.
    value_count = math.prod(reader.GetSize())
    stated_bytes = stated_gzip_length(header.data) if header.is_compressed else 0
    is_large = value_count > MIN_VALUES_FOR_PARALLEL_READING
    has_fitting_length = stated_bytes >= value_count > 0 and stated_bytes % value_count == 0
    with itk_reading(path, "an image", lock=not (is_large and has_fitting_length)):
        image = reader.Execute()

    if header.is_compressed:
        check_compressed_stream(header.data, header.start, [sitk.GetArrayViewFromImage(image)])
    _convert_to_millimetres(image, header.fields.get("spaceunits", ""))
    return image


def _convert_to_millimetres(image: sitk.Image, space_units: str) -> None:
    """Scale an image's spacing and origin by its NRRD field `space units`, which SimpleITK ignores."""
    factors = {MM_PER_UNIT.get(unit.lower().removesuffix("s"), 1.0) for unit in re.findall(r'"(.*?)"', space_units)[:3]}
    if len(factors) > 1:
        raise InputError(f"The axes have different units: {space_units}. Save the image in millimetres.")
    for factor in factors:
        axis_factors = [factor if axis < 3 else 1.0 for axis in range(image.GetDimension())]
        image.SetSpacing(np.multiply(image.GetSpacing(), axis_factors).tolist())
        image.SetOrigin(np.multiply(image.GetOrigin(), axis_factors).tolist())


def _as_volume(image: sitk.Image) -> sitk.Image:
    """Return the image as one 3D volume with perpendicular axes, and refuse an image that is not one."""
    has_one_time_point = image.GetSize()[3:] == (1,)
    volume = image[:, :, :, 0] if has_one_time_point else image
    pixel_type = image.GetPixelIDTypeAsString()
    if volume.GetDimension() != 3 or "complex" in pixel_type:
        raise InputError(
            f"The image has size {image.GetSize()} and type {pixel_type}. Give one 3D volume of real numbers."
        )

    volume = remove_shear(volume)
    if volume is not image:
        # A segmentation keeps the names of its segments.
        for key in image.GetMetaDataKeys():
            if key.startswith("Segment"):
                volume.SetMetaData(key, image.GetMetaData(key))
        with_source(volume, image)
    return volume
