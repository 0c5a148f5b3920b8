"""Checking that an image is a CT, and bringing it to Hounsfield units."""

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.imaging.lungs.grid import WorkingGrid

AIR = -1024.0
AERATED = -400.0  # halfway from lung to chest wall, so a voxel below it is mostly lung or air

_REMEDY = "Give a chest CT in Hounsfield units, or a segmentation of the lungs."


def check_volume(ct: sitk.Image) -> None:
    """Refuse what is not one volume of plain numbers."""
    if ct.GetDimension() != 3 or min(ct.GetSize()) < 4:
        size = " × ".join(map(str, ct.GetSize()))
        raise InputError(f"the image has {size} voxels, which is not one 3D volume. Give a whole chest CT.")
    extent = np.multiply(ct.GetSize(), ct.GetSpacing())
    if extent.min() < 10 or extent.max() > 2500:
        size = " × ".join(f"{side:.3g}" for side in extent)
        raise InputError(f"the image measures {size} mm, which is no chest. Check that its spacing is in millimetres.")
    if ct.GetNumberOfComponentsPerPixel() != 1:
        raise InputError(f"the image holds colours or vectors, so it is not a CT. {_REMEDY}")


def hounsfield(ct: sitk.Image, grid: WorkingGrid) -> Floats:
    """The scan on the working grid in HU, with padding outside the field of view turned to air."""
    voxels = sitk.GetArrayViewFromImage(ct)
    upright = grid.upright(voxels)
    sample = upright[tuple(slice(None, None, size // 40 + 1) for size in upright.shape)]
    offset = _offset(sample[np.isfinite(sample)].astype(float))
    hu = grid.averaged(voxels) - offset
    return np.fmin(np.fmax(hu, AIR, out=hu), 3000, out=hu)  # fmax also replaces NaN


def _offset(values: Floats) -> float:
    """What was added to the HU. In any CT of a body, most matter is within 200 HU of water."""
    if len(values) == 0 or values.min() == values.max():
        raise InputError(f"the image is empty: all its voxels are alike. {_REMEDY}")
    offset = 0.0
    # Only dense bone reaches 1000 HU, and there is far less of it than of soft tissue.
    if np.mean(abs(values - 1000) < 200) > 0.08 * np.mean(abs(values) < 200):
        air = values[(values > 0) & (values < 60)]
        offset = 1024.0 if np.sum(air > 15) > len(air) / 2 else 1000.0
    hu = values - offset
    matter = hu > (-750 if offset else AERATED)  # without negative values it may be an MR, whose tissues fill the range
    if hu.min() > AERATED or np.sum(abs(hu) < 250) <= 0.55 * matter.sum():
        kind = "a label map" if len(np.unique(values)) < 128 else "an MR or a rescaled image"
        raise InputError(
            f"its values ({values.min():g} to {values.max():g}) do not show air and soft tissue 1000 units apart, "
            f"as a CT's do; it may be {kind}. {_REMEDY}"
        )
    return offset
