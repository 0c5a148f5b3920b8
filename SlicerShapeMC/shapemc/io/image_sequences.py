"""The volumes of one 4D image: a NIfTI, NRRD or MetaImage file, a sequence of Slicer, or such an image in memory.

Time is either the image's fourth axis, or the components of its voxels. ITK reads Slicer's `.seq.nrrd` files in the
second way, whether their list axis comes first or last.
"""

import re
from os import PathLike
from typing import Any
from urllib.parse import unquote

import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.io.files import existing_path, file_ending
from shapemc.io.images import read_nrrd_or_metaimage
from shapemc.io.itk import Header
from shapemc.io.nifti import NIFTI_FORMATS, from_nibabel, read_nifti

INDEX_VALUES_KEY = re.compile(r"axis \d index values")  # the header field in which Slicer labels the frames


def read_volumes(source: Any) -> tuple[list[sitk.Image], list[str]]:
    """Return the volumes of an image or its file, and their labels if it is a sequence of Slicer that has any."""
    if hasattr(source, "dataobj"):  # a nibabel image
        if len(source.shape) != 4:
            return [from_nibabel(source)], []
        return [from_nibabel(source.slicer[..., index]) for index in range(source.shape[3])], []
    if not isinstance(source, str | PathLike):
        return _split(source, is_list=False), []

    path = existing_path(source)
    if file_ending(path) in NIFTI_FORMATS:
        return _split(read_nifti(path), is_list=False), []
    image = read_nrrd_or_metaimage(path)
    if any(key.startswith("Segment") for key in image.GetMetaDataKeys()):
        return [image], []  # The list axis of a segmentation holds its layers.
    volumes = _split(image, is_list="list" in Header.read(path).fields.get("kinds", ""))
    keys = filter(INDEX_VALUES_KEY.fullmatch, image.GetMetaDataKeys())
    labels = [unquote(label) for key in keys for label in image.GetMetaData(key).split()]
    return volumes, labels if len(labels) == len(volumes) else []


def _split(image: sitk.Image, is_list: bool) -> list[sitk.Image]:
    """Return the volumes of an image. `is_list` says that the components of its voxels are known not to be a vector."""
    if image.GetDimension() == 4:
        return [image[:, :, :, index] for index in range(image.GetSize()[3])]
    count = image.GetNumberOfComponentsPerPixel()
    if count == 3 and not is_list:
        raise InputError("This image holds vectors, as a displacement field does. Give the phases of a 4D CT.")
    if count == 1:
        return [image]
    return [sitk.VectorIndexSelectionCast(image, index) for index in range(count)]
