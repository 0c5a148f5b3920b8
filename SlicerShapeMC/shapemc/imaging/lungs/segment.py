"""Right and left lung from a chest CT."""

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Ints
from shapemc.imaging.lungs.chest import WALL, Chest
from shapemc.imaging.lungs.flood import flooded
from shapemc.imaging.lungs.grid import WorkingGrid, bounds, corner
from shapemc.imaging.lungs.hounsfield import check_volume, hounsfield
from shapemc.imaging.lungs.outline import lung_share
from shapemc.imaging.lungs.seeds import LEFT, RIGHT, seeds_of
from shapemc.imaging.morphology import grown

__all__ = ["LEFT", "RIGHT", "segment"]


def segment(ct: sitk.Image) -> sitk.Image:
    """Label the lungs of a chest CT: uint8 on the same grid, RIGHT (1) and LEFT (2).

    The CT may have any orientation, spacing and scalar type, in HU or offset by 1000 or 1024.
    Anything else raises InputError.

    >>> labels = segment(sitk.ReadImage("ct.nii.gz"))
    >>> right_lung = labels == RIGHT
    """
    check_volume(ct)
    grid = WorkingGrid.of(ct)
    chest = Chest.of(hounsfield(ct, grid), grid.spacing)
    # Fronts race through open air and stall in walls, so they meet on the wall between two regions.
    delays = np.clip(chest.relief / 12, 1, 40).astype(np.uint8)
    regions = flooded(seeds_of(chest), chest.air, delays)

    labels = np.zeros(ct.GetSize()[::-1], np.uint8)
    # The lungs never touch: the right stops short of the wall between them, and the left of the right.
    left = regions == LEFT
    barred = left | (grown(left) & (chest.relief > WALL))
    right = _paint_lung(labels, RIGHT, regions == RIGHT, barred, chest, grid)
    _paint_lung(labels, LEFT, left, grown(right), chest, grid)
    image = sitk.GetImageFromArray(labels)
    image.CopyInformation(ct)
    return image


def _paint_lung(labels: Ints, side: int, air: Bools, barred: Bools, chest: Chest, grid: WorkingGrid) -> Bools:
    """Write one lung, if there is any, into the scan's `labels`, and return its mask in the chest's box."""
    lung = np.zeros_like(air)
    if air.any():
        box = bounds(air, 2)
        share = lung_share(chest.hu[box], air[box], barred[box], chest.spacing)
        grid.paint(labels, side, share, chest.corner + corner(box))
        lung[box] = share > 0.5
    return lung
