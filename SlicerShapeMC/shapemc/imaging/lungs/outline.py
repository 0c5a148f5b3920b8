"""From a lung's air to its smooth, solid outline."""

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.imaging.lungs.hounsfield import AERATED
from shapemc.imaging.lungs.morphology import blurred, closed, dilated, largest, opened

CLOSING = 8.0  # mm; bridges the vessels at the hilum and small nodules on the pleura
_CONTRAST = 900.0  # HU from lung to chest wall


def lung_share(hu: Floats, regions: Ints, side: int, spacing: Floats) -> Floats:
    """How much of each voxel is the lung that `regions` labels `side`; its surface is at a half."""
    air = regions == side
    solid = closed(air, CLOSING, spacing) & (air | (regions > 2) | (regions == 0))
    solid = _filled(largest(solid))
    partial = np.clip(0.5 + (AERATED - hu) / _CONTRAST, 0, 1)
    rim = dilated(solid, 1.0, np.ones(3)) & (regions == 0)
    share = np.where(solid, np.where(air, partial, np.float32(1)), partial * rim)
    share[~dilated(~solid, 1.0, np.ones(3))] = 1
    return blurred(share, 1.2, spacing)


def _filled(mask: Bools) -> Bools:
    """The mask without cavities."""
    outside = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return outside[1:-1, 1:-1, 1:-1] != outside[0, 0, 0]
