"""From a lung's air to its smooth, solid outline."""

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats
from shapemc.imaging.lungs.hounsfield import AERATED
from shapemc.imaging.morphology import blurred, closed, grown, largest, local_mean

_CLOSING = 8.0  # mm; bridges the vessels, and small nodules on the pleura
_CONTRAST = 900.0  # HU from lung to chest wall


def lung_share(hu: Floats, air: Bools, barred: Bools, spacing: Floats) -> Floats:
    """How much of each voxel belongs to the lung whose aerated part is `air`; its surface is at a half.

    The lung is one piece without cavities, and keeps out of `barred`.
    """
    solid = closed(air, _CLOSING, spacing)
    # Pits and tunnels too wide for the ball (large vessels, tumours) have lung on most sides.
    # The hollows of the heart and the diaphragm have it on one, so they stay.
    solid = closed(solid | (local_mean(solid, 36, spacing) > 0.7), _CLOSING, spacing)

    # At the pleura, a voxel's HU say how much of it is lung, which places the surface within the voxel.
    partial = np.clip(0.5 + (AERATED - hu) / _CONTRAST, 0, 1)
    rim = grown(solid) & (hu >= AERATED)
    share: Floats = partial * (solid | rim)
    share[solid & ~(air & grown(~solid))] = 1
    share = blurred(share * ~barred, 1.3, spacing)

    share[barred] = 0
    lung = share > 0.5
    whole = _without_cavities(largest(lung))
    np.copyto(share, whole, where=whole != lung)
    return share


def _without_cavities(mask: Bools) -> Bools:
    outside = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return outside[1:-1, 1:-1, 1:-1] != outside[0, 0, 0]
