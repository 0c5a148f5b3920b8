"""Reading one moment of a breath."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.cases.reader import ReadSettings, read_surfaces
from shapemc.cases.structures import Labels, Selection, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.imaging.images import as_labels, grid_of
from shapemc.imaging.surfaces import StructureSurface
from shapemc.io.images import is_image, read_image
from shapemc.motion.pair_registration import Phase


def lung_reading(structure: StructureNames, labels: Labels, space: Space | None) -> ReadSettings:
    """Both lungs, unless the user has chosen otherwise."""
    chosen = Selection.parse(structure, labels)
    return ReadSettings(chosen if chosen.names else Selection.parse("lungs"), space)


def read_phase(scan: Any, mask: Any, reading: ReadSettings) -> Phase:
    """From a CT, a mask or a mesh, and perhaps a separate mask of its lungs."""
    with error_context(scan):
        image = read_image(scan) if scan is not None and is_image(scan) else None
    with error_context(scan if mask is None else mask):
        lungs = read_surfaces(next(x for x in (mask, image, scan) if x is not None), reading).outlines
    return phase_of(lungs, image)


def phase_of(lungs: Sequence[StructureSurface], image: sitk.Image | None) -> Phase:
    """With the image, if that is a CT."""
    if image is None:
        return Phase(lungs)
    voxels = sitk.GetArrayViewFromImage(image)
    phase = Phase(lungs, image if voxels.ndim == 3 and as_labels(voxels) is None else None, grid_of(image))
    if (
        phase.ct is not None
        and np.mean(grid_of(image).border_distances(phase.samples.points).min(axis=(1, 2)) > -5) < 0.9
    ):
        raise InputError("The mask does not overlap its scan. Give the mask that was made from it.")
    return phase
