"""Segmenting the lungs of a chest CT. This module does not import VTK, so that its command starts quickly."""

from typing import Any

import SimpleITK as sitk

from shapemc.errors import error_context
from shapemc.imaging.lung_segmentation import LUNG_NAMES, segment
from shapemc.io.dicom_source import with_source
from shapemc.io.images import read_image
from shapemc.io.segmentations import with_segments


def segment_lungs(ct: Any) -> sitk.Image:
    """Find the two lungs in a chest CT.

    Args:
        ct: the path of an image file or a DICOM folder, or a SimpleITK or nibabel image.

    Returns:
        A label image on the grid of the CT, with 1 for the right lung and 2 for the left. Its header names the two
        segments, so Slicer opens it as a segmentation if it is saved as `.seg.nrrd`. If the CT is a DICOM series,
        `write_image` also saves it as an RTSTRUCT (`.dcm`) or a SEG (`.seg.dcm`) of that series.

    Example:
        >>> lungs = shapemc.segment_lungs("ct.nii.gz")
        >>> shapemc.write_image(lungs, "my_lungs.seg.nrrd")
    """
    with error_context(ct):
        image = read_image(ct)
        return with_source(with_segments(segment(image), LUNG_NAMES), image)
