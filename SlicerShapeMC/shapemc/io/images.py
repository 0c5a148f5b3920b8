"""Volumes: NRRD, NIfTI, MetaImage and DICOM files, and SimpleITK or nibabel objects."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from shapemc.errors import InputError, error_context
from shapemc.imaging.images import remove_shear
from shapemc.io.files import FilePath, atomic_write, checked_ending, existing_path, file_ending, is_dicom, wrong_kind
from shapemc.io.itk import Header, check_stream, itk_header, itk_reading, itk_writing, trailer
from shapemc.io.nifti import from_nibabel, read_nifti

IMAGE_FORMATS = (".nrrd", ".nhdr", ".seg.nrrd", ".seg.nhdr", ".nii", ".nii.gz", ".mha", ".mhd")
WRITTEN_IMAGES = (".nrrd", ".seg.nrrd", ".nii", ".nii.gz", ".mha")


def is_image(source: Any) -> bool:
    """Whether `read_image` is the reader for this path or object."""
    if isinstance(source, str | PathLike):
        return file_ending(source) in IMAGE_FORMATS or existing_path(source).is_dir() or is_dicom(existing_path(source))
    return isinstance(source, sitk.Image) or hasattr(source, "dataobj") or hasattr(source, "GetDimensions")


def read_image(source: Any) -> sitk.Image:
    """A 3D image in LPS mm, from a file, a DICOM folder, or a SimpleITK or nibabel image."""
    if isinstance(source, str | PathLike):
        with error_context(source):
            return _volume(_read_path(existing_path(source)))
    if isinstance(source, sitk.Image):
        return _volume(source)
    if hasattr(source, "dataobj"):
        return _volume(from_nibabel(source))
    if hasattr(source, "GetDimensions"):
        raise InputError("A vtkImageData does not say where it lies. In Slicer, pass the volume node to ShapeMCLogic.")
    raise wrong_kind(source, "an image", "Give a path, or a SimpleITK or nibabel image.")


def write_image(image: sitk.Image, path: FilePath) -> None:
    checked_ending(path, WRITTEN_IMAGES)
    level = 1 if image.GetNumberOfComponentsPerPixel() > 1 else 2  # for labels 2 is as quick, and halves the file
    with atomic_write(path) as draft, itk_writing(path):
        sitk.WriteImage(image, str(draft), useCompression=True, compressionLevel=level)


def _read_path(path: Path) -> sitk.Image:
    if path.is_dir() or is_dicom(path):
        from shapemc.io.dicom import read_dicom  # pydicom is slow to import

        return read_dicom(path)
    kind = checked_ending(path, IMAGE_FORMATS)
    if kind in (".nii", ".nii.gz"):
        return read_nifti(path)
    reader, header = itk_header(path, "MetaImageIO" if kind in (".mha", ".mhd") else "NrrdImageIO"), Header.of(path)
    # Only a failure needs the lock. A large file whose gzip stream states a fitting length inflates without it.
    count = math.prod(reader.GetSize())
    stated = int.from_bytes(trailer(header.data)[4:], "little") if header.is_compressed else 0
    with itk_reading(path, "an image", alone=not (stated >= count > 2**20 and stated % count == 0)):
        image = reader.Execute()
    if header.is_compressed:
        check_stream(header.data, header.start, [sitk.GetArrayViewFromImage(image)])
    return image


def _volume(image: sitk.Image) -> sitk.Image:
    volume = image[:, :, :, 0] if image.GetSize()[3:] == (1,) else image
    if volume.GetDimension() != 3 or "complex" in image.GetPixelIDTypeAsString():
        kind = image.GetPixelIDTypeAsString()
        raise InputError(f"The image has size {image.GetSize()} and type {kind}. Give one 3D volume of real numbers.")
    volume = remove_shear(volume)
    if volume is not image:  # a segmentation keeps its names
        for key in image.GetMetaDataKeys():
            if key.startswith("Segment"):
                volume.SetMetaData(key, image.GetMetaData(key))
    return volume
