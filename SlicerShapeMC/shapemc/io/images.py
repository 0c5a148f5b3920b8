"""Volumes: NRRD, NIfTI, MetaImage and DICOM files, and SimpleITK or nibabel objects."""

import gzip
import math
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.errors import InputError, blaming
from shapemc.geometry.alignment import Affine
from shapemc.geometry.grid import Grid
from shapemc.geometry.spaces import RAS_TO_LPS
from shapemc.imaging.images import image_on, squared
from shapemc.io.files import FilePath, checked_ending, ending, existing, is_dicom, replacing
from shapemc.io.itk import itk_reading, itk_writing

MAX_VOXELS = 2**31  # 1024 × 1024 × 2048
IMAGE_FORMATS = {
    **dict.fromkeys((".nrrd", ".nhdr", ".seg.nrrd", ".seg.nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".nii", ".nii.gz"), "NiftiImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
}
WRITTEN_IMAGES = (".nrrd", ".seg.nrrd", ".nii", ".nii.gz", ".mha")
_CUT_SHORT = "The file is cut short. Copy or export it again."


def is_image(source: Any) -> bool:
    """Whether `read_image` is the reader for this path or object."""
    if isinstance(source, str | PathLike):
        return ending(source) in IMAGE_FORMATS or existing(source).is_dir() or is_dicom(Path(source))
    return isinstance(source, sitk.Image) or hasattr(source, "dataobj") or hasattr(source, "GetDimensions")


def read_image(source: Any) -> sitk.Image:
    """A 3D image in LPS mm, from a file, a DICOM folder, or a SimpleITK or nibabel image."""
    if isinstance(source, str | PathLike):
        with blaming(source):
            return _volume(_read_path(existing(source)))
    if isinstance(source, sitk.Image):
        return _volume(source)
    if hasattr(source, "dataobj"):
        return _volume(_from_nibabel(source))
    if hasattr(source, "GetDimensions"):
        raise InputError("A vtkImageData does not say where it lies. In Slicer, pass the volume node to ShapeMCLogic.")
    raise InputError(f"A {type(source).__name__} is not an image. Give a path, or a SimpleITK or nibabel image.")


def write_image(image: sitk.Image, path: FilePath) -> None:
    checked_ending(path, WRITTEN_IMAGES)
    with replacing(path) as draft, itk_writing(path):
        sitk.WriteImage(image, str(draft), useCompression=True, compressionLevel=1)


def check_size(*sizes: int) -> None:
    if math.prod(sizes) > MAX_VOXELS:
        raise InputError(f"{math.prod(sizes):,} voxels are over the limit of {MAX_VOXELS:,}. Crop or resample it.")


def _read_path(path: Path) -> sitk.Image:
    if path.is_dir() or is_dicom(path):
        from shapemc.io.dicom import read_dicom  # pydicom is slow to import

        return read_dicom(path)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(IMAGE_FORMATS[checked_ending(path, IMAGE_FORMATS)])
    reader.SetFileName(str(path))
    with itk_reading(path, "an image"):
        try:
            reader.ReadImageInformation()
        except RuntimeError as error:
            if "orthonormal" not in str(error):
                raise
            return _read_sheared(path)
        check_size(*reader.GetSize(), reader.GetNumberOfComponents())
        if reader.GetImageIO() == "NiftiImageIO":
            _check_nifti(path, reader)
        return reader.Execute()


def _read_sheared(path: Path) -> sitk.Image:
    """ITK refuses a NIfTI file whose axes are not perpendicular."""
    try:
        import nibabel

        return _from_nibabel(nibabel.load(path))
    except ImportError as error:
        raise InputError(
            "Its axes are sheared, which takes nibabel to read. Install it: pip install nibabel"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(_CUT_SHORT) from error


def _check_nifti(path: Path, header: sitk.ImageFileReader) -> None:
    """SimpleITK reads a NIfTI file that was cut short without complaint."""
    values = math.prod(header.GetSize()) * header.GetNumberOfComponents()
    needed = int(float(header.GetMetaData("vox_offset"))) + values * int(header.GetMetaData("bitpix")) // 8
    length = path.stat().st_size
    if ending(path) == ".nii.gz":
        with path.open("rb") as file:
            file.seek(-4, 2)
            if int.from_bytes(file.read(), "little") == needed % 2**32:  # gzip ends with the length of its content
                return
        try:
            with gzip.open(path) as stream:
                length = stream.seek(needed)
        except (OSError, EOFError, zlib.error):
            length = 0
    if length < needed:
        raise InputError(_CUT_SHORT)


def _from_nibabel(image: Any) -> sitk.Image:
    check_size(*image.shape)
    voxels = np.asanyarray(image.dataobj)
    if voxels.ndim < 3 or math.prod(voxels.shape[3:]) > 1 or image.affine is None:
        raise InputError(f"The nibabel image has shape {voxels.shape}. Give one 3D volume with an affine.")
    voxels = voxels.reshape(voxels.shape[:3]).T
    to_world = Affine(image.affine[:3, :3], image.affine[:3, 3]).then(RAS_TO_LPS)
    return image_on(Grid(image.shape[:3], to_world), voxels.astype(voxels.dtype.newbyteorder("=")))


def _volume(image: sitk.Image) -> sitk.Image:
    if image.GetDimension() == 4 and image.GetSize()[3] == 1:
        image = image[:, :, :, 0]
    if image.GetDimension() != 3:
        raise InputError(f"The image has size {image.GetSize()}. Give one 3D volume.")
    return squared(image)
