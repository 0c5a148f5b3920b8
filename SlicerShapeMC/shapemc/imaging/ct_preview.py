"""The part of a CT around a structure, as grey levels, from which pictures of slices are drawn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.arrays import Floats
from shapemc.geometry.grid import Grid
from shapemc.imaging.ct import hounsfield_offset
from shapemc.imaging.images import grid_of

# Both were set by trial during development.
WINDOW_HU = (-1100.0, 400.0)  # black and white. This shows lung markings, and tells soft tissue from fat and bone.
MARGIN_MM = 40.0  # around the structure. This shows the chest wall, and a tumour that a segmentation left out.


@dataclass(frozen=True, eq=False)
class CtPreview:
    """A box of a CT, with one byte for each voxel. It holds none of the CT's tags.

    Attributes:
        levels: [k, j, i] grey levels from 0 to 255.
        grid: the grid of that array.
    """

    levels: NDArray[Any]
    grid: Grid

    @classmethod
    def around(cls, ct: sitk.Image, points: Floats, spacing: float = 0.0) -> "CtPreview":
        """Return the box of the CT that holds (n, 3) LPS points and a margin around them.

        Args:
            ct: a 3D CT, in HU or with the offset of 1000 or 1024 that some files have.
            points: the points to show, such as the corners of a mask's grid.
            spacing: a finer CT is thinned to voxels of about this size in mm. By default every voxel is kept.
        """
        grid = grid_of(ct)
        indices = grid.indices(points)
        margin = MARGIN_MM / grid.spacing
        last_voxel = np.array(grid.size) - 1
        first = np.clip(indices.min(axis=0) - margin, 0, last_voxel).astype(int)
        last = np.clip(indices.max(axis=0) + margin, 0, last_voxel).astype(int)
        steps = np.maximum(np.round(spacing / grid.spacing), 1).astype(int)
        box = tuple(map(slice, first[::-1], last[::-1] + 1, steps[::-1]))

        black, white = np.add(WINDOW_HU, hounsfield_offset(ct)).tolist()
        voxels = sitk.GetArrayViewFromImage(ct)[box]
        levels = np.empty(voxels.shape, np.uint8)
        for index, values in enumerate(voxels):  # one slice at a time, which needs no large temporary array
            scaled = (values.astype(np.float32) - black) * (255 / (white - black))
            levels[index] = np.fmin(np.fmax(scaled, 0), 255)  # unlike `np.clip`, this also replaces NaN
        return cls(levels, grid.subgrid(first.astype(float), levels.shape[::-1], steps.astype(float)))
