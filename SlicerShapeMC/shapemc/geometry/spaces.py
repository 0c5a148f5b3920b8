"""LPS, in which the library works, and RAS, in which Slicer's memory and some files do."""

from typing import Literal

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.alignment import Affine

Space = Literal["LPS", "RAS"]
RAS_TO_LPS = Affine(np.diag([-1.0, -1.0, 1.0]), np.zeros(3))  # a half turn, and so its own inverse
MIRROR = Affine(np.diag([-1.0, 1.0, 1.0]), np.zeros(3))  # swaps the patient's left and right


def in_lps(points: Floats, space: str) -> Floats:
    """(..., 3) points of the named space, in LPS."""
    if space.upper() not in ("LPS", "RAS"):
        raise InputError(f"The coordinate system {space!r} is not supported. Use LPS or RAS.")
    return RAS_TO_LPS(points) if space.upper() == "RAS" else points
