"""Slicer's `.seg.nrrd`: a label map, perhaps in layers, whose header names its segments."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS, Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of

_COLOURS = ("0.09 0.77 0.28", "0.77 0.1 0.39", "0.95 0.84 0.57", "0.44 0.72 0.82")


@dataclass(frozen=True)
class Segment:
    name: str
    label: int
    layer: int


def segments_of(image: sitk.Image) -> list[Segment]:
    """The segments that the header lists; none for a plain label map."""
    segments: list[Segment] = []
    while image.HasMetaDataKey(f"Segment{len(segments)}_Name"):
        name, label, layer = (_tag(image, f"Segment{len(segments)}_{key}") for key in ("Name", "LabelValue", "Layer"))
        # Before Slicer 4.11 each segment had a layer of its own, marked with ones.
        label, layer = label.strip() or "1", layer.strip() or str(len(segments))
        if not (label.isdecimal() and layer.isdecimal() and int(layer) < image.GetNumberOfComponentsPerPixel()):
            raise InputError(f"The header's entry for the segment {name!r} is damaged. Save it again from Slicer.")
        segments.append(Segment(name, int(label), int(layer)))
    return segments


def scan_grid_of(image: sitk.Image) -> Grid:
    """The grid of the scan that was segmented, which Slicer records as it may crop the file to the segments."""
    own = grid_of(image)
    found = re.search(
        r"Reference image geometry\|((?:[-+.\deE]+;){22})", _tag(image, "Segmentation_ConversionParameters")
    )
    if found is None:
        return own
    numbers = np.array(found[1].split(";")[:-1], float)
    matrix, (low, high) = numbers[:16].reshape(4, 4), numbers[16:].reshape(3, 2).T
    to_world = Affine(matrix[:3, :3], matrix[:3, 3]).then(RAS_TO_LPS)
    if not np.allclose(
        np.sort(np.abs(np.linalg.solve(own.to_world.matrix, to_world.matrix)), axis=0)[:2], 0, atol=1e-3
    ):
        return own  # turned since
    scan = Grid((1, 1, 1), to_world).subgrid(low, tuple((high - low + 1).astype(int).tolist()))
    return scan if scan.border_distances(own.corners()).min() >= 0 else own


def with_segments(labels: sitk.Image, names: Mapping[int, str]) -> sitk.Image:
    """A copy of the label map whose header names its labels, so that Slicer opens it as a segmentation."""
    named = sitk.Image(labels)
    extent = " ".join(f"0 {size - 1}" for size in labels.GetSize())
    for number, (label, name) in enumerate(names.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        tags = {
            "ID": f"Segment_{label}",
            "Name": name,
            "LabelValue": label,
            "Layer": 0,
            "Extent": extent,
            "Color": colour,
        }
        for key, value in tags.items():
            named.SetMetaData(f"Segment{number}_{key}", str(value))
    named.SetMetaData("Segmentation_MasterRepresentation", "Binary labelmap")
    named.SetMetaData("Segmentation_ContainedRepresentationNames", "Binary labelmap|")
    named.SetMetaData("Segmentation_ReferenceImageExtentOffset", "0 0 0")
    return named


def _tag(image: sitk.Image, key: str) -> str:
    return image.GetMetaData(key) if image.HasMetaDataKey(key) else ""
