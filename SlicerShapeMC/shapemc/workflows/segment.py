"""The lungs of a CT. This loads no VTK, so the command starts sooner."""

from typing import Any

import SimpleITK as sitk

from shapemc.errors import error_context
from shapemc.imaging.lung_segmentation import LUNG_NAMES, segment
from shapemc.io.images import read_image
from shapemc.io.segmentations import with_segments


def segment_lungs(ct: Any) -> sitk.Image:
    """The lungs of a chest CT as a label image on its grid: 1 right, 2 left.

    Example:
        >>> SimpleITK.WriteImage(shapemc.segment_lungs("ct.nii.gz"), "lungs.seg.nrrd")
    """
    with error_context(ct):
        return with_segments(segment(read_image(ct)), LUNG_NAMES)
