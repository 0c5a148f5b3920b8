"""Slicer's `.seg.nrrd`: a label map, perhaps in several layers, whose header names its segments.

The header has the fields `Segment0_Name`, `Segment0_LabelValue` and so on for each segment. Segments that overlap lie
in different layers, which are the components of a vector image.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.field_of_view import with_field_of_view
from shapemc.imaging.images import grid_of
from shapemc.io.dicom_source import with_source

# The colours of the segments that are written, as red, green and blue from 0 to 1. They repeat after the last one.
SEGMENT_COLOURS = ("0.09 0.77 0.28", "0.77 0.1 0.39", "0.95 0.84 0.57", "0.44 0.72 0.82")

# Slicer records the scan's grid as 22 numbers: a 4 × 4 matrix to RAS, then the first and last index along each axis.
REFERENCE_GEOMETRY = re.compile(r"Reference image geometry\|((?:[-+.\deE]+;){22})")
PARALLEL_AXES_TOLERANCE = 1e-3  # voxels per voxel. It allows for the rounding of the header's numbers.


@dataclass(frozen=True)
class Segment:
    """A named segment, which consists of the voxels that have the value `label` in the layer `layer`."""

    name: str
    label: int
    layer: int


def segments_of(image: sitk.Image) -> list[Segment]:
    """Return the segments that the header lists. A plain label map has none."""
    segments: list[Segment] = []
    while image.HasMetaDataKey(f"Segment{len(segments)}_Name"):
        index = len(segments)
        name = _header_field(image, f"Segment{index}_Name")
        # Before Slicer 4.11, these two fields did not exist: each segment had its own layer and the value 1.
        label = _header_field(image, f"Segment{index}_LabelValue").strip() or "1"
        layer = _header_field(image, f"Segment{index}_Layer").strip() or str(index)
        if not (label.isdecimal() and layer.isdecimal() and int(layer) < image.GetNumberOfComponentsPerPixel()):
            raise InputError(f"The header's entry for the segment {name!r} is damaged. Save it again from Slicer.")
        segments.append(Segment(name, int(label), int(layer)))
    return segments


def scan_grid_of(image: sitk.Image) -> Grid:
    """Return the grid of the scan that was segmented, or the image's own grid if that is not known.

    Slicer may crop a segmentation to its segments, and then only the header tells where the scan ended.
    The grid is bounded by the scan's field of view, if the header records that it cuts the lungs.
    """
    return with_field_of_view(_reference_grid(image), image)


def _reference_grid(image: sitk.Image) -> Grid:
    image_grid = grid_of(image)
    reference = REFERENCE_GEOMETRY.search(_header_field(image, "Segmentation_ConversionParameters"))
    if reference is None:
        return image_grid
    numbers = np.array(reference[1].split(";")[:-1], float)
    index_to_ras = numbers[:16].reshape(4, 4)
    first_index, last_index = numbers[16:].reshape(3, 2).T
    index_to_lps = Affine(index_to_ras[:3, :3], index_to_ras[:3, 3]).then(RAS_TO_LPS)

    # If the two grids are parallel, each axis of the scan has only one component along the axes of the image.
    # Otherwise the segmentation was rotated after it was drawn, and the recorded grid does not apply.
    scan_axes = np.linalg.solve(image_grid.to_world.matrix, index_to_lps.matrix)
    minor_components = np.sort(np.abs(scan_axes), axis=0)[:2]
    if not np.allclose(minor_components, 0, atol=PARALLEL_AXES_TOLERANCE):
        return image_grid

    size = (last_index - first_index + 1).astype(int)
    scan_grid = Grid((1, 1, 1), index_to_lps).subgrid(first_index, tuple(size.tolist()))
    contains_image = scan_grid.border_distances(image_grid.corners()).min() >= 0
    return scan_grid if contains_image else image_grid


def with_segments(labels: sitk.Image, names: Mapping[int, str], layers: Mapping[int, int] | None = None) -> sitk.Image:
    """Return a copy of a label map whose header names its labels, so that Slicer opens it as a segmentation.

    `layers` gives the layer of each label if the image has several.
    """
    segmentation = with_source(sitk.Image(labels), labels)
    for key in labels.GetMetaDataKeys():  # SimpleITK empties the header of a copy when the copy is first changed.
        segmentation.SetMetaData(key, labels.GetMetaData(key))
    extent = " ".join(f"0 {size - 1}" for size in labels.GetSize())
    for index, (label, name) in enumerate(names.items()):
        fields = {
            "ID": f"Segment_{label}",
            "Name": name,
            "LabelValue": label,
            "Layer": layers[label] if layers else 0,
            "Extent": extent,
            "Color": SEGMENT_COLOURS[index % len(SEGMENT_COLOURS)],
        }
        for key, value in fields.items():
            segmentation.SetMetaData(f"Segment{index}_{key}", str(value))
    segmentation.SetMetaData("Segmentation_MasterRepresentation", "Binary labelmap")
    segmentation.SetMetaData("Segmentation_ContainedRepresentationNames", "Binary labelmap|")
    segmentation.SetMetaData("Segmentation_ReferenceImageExtentOffset", "0 0 0")
    return segmentation


def _header_field(image: sitk.Image, key: str) -> str:
    """Return the value of a field of the header, or an empty string if there is no such field."""
    return image.GetMetaData(key) if image.HasMetaDataKey(key) else ""
