"""Whether a CT agrees that a segment is the lung that the model describes.

A few painted slices say little about the organ: a model of the right lung also fits two slices of a left lung, or of
a liver. But the CT shows on which side of the body they lie, and whether they hold air.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc import Grid, InputError
from shapemc.interop import Floats, grid_of, lung_from_name

SAMPLE_SPACING = 5.0  # mm between the voxels of a scan that are kept; far finer than a lung
MAX_AIR_VALUE = -500  # HU, midway between air and water

# The centre of a lung lies about 70 mm beside the middle of the body. The two limits leave room for a shifted
# mediastinum, and for a scan that was cropped to one lung, whose middle is not that of the body.
MAX_OFFSET_TO_OTHER_SIDE = 25.0  # mm
MIN_BODY_WIDTH = 230.0  # mm
MIN_AIR_SHARE = 0.25  # of a segment's voxels; set by trial. A healthy lung has over 0.9, and a solid organ has none.


@dataclass(frozen=True, eq=False)
class ScanSample:
    """A coarse copy of a scan.

    Attributes:
        grid: The grid of the copy, in LPS world mm.
        is_air: The [k, j, i] voxels that hold air. A scan that is not a CT usually has none.
        middle_x: The LPS x of the middle of the body in mm, or None if the scan does not show it.
    """

    grid: Grid
    is_air: NDArray[np.bool_]
    middle_x: float | None

    @classmethod
    def of_image(cls, scan: sitk.Image) -> "ScanSample":
        grid = grid_of(scan)
        steps = np.maximum(SAMPLE_SPACING // grid.spacing, 1).astype(int)
        voxels: NDArray[Any] = sitk.GetArrayViewFromImage(scan)[:: steps[2], :: steps[1], :: steps[0]]
        is_air = voxels < MAX_AIR_VALUE if voxels.ndim == 3 else np.zeros(voxels.shape[:3], bool)  # or it has colours
        coarse_grid = grid.subgrid(np.zeros(3), is_air.shape[::-1], steps)
        return cls(coarse_grid, is_air, _middle_of_body(coarse_grid, is_air))

    def check_lung(self, structure: str, points: Floats) -> list[str]:
        """Return warnings for a structure, given (n, 3) LPS points in its segment. Only lungs on a CT are checked.

        Raises:
            InputError: If the points lie on the other side of the body.
        """
        lung = lung_from_name(structure)
        if lung is None or not self.is_air.any():
            return []
        voxels = self.grid.indices(points).round().astype(int)
        voxels = voxels[((voxels >= 0) & (voxels < self.grid.size)).all(axis=1)]
        if len(voxels) < len(points) / 2:
            raise InputError("The segment lies outside the source volume. Choose the scan on which it was drawn.")

        name = structure.replace("-", " ")
        side = self._side_of(points)
        if side and side != lung.removesuffix("-lung"):
            raise InputError(
                f"The segment lies on the patient's {side}, but the model describes the {name}. "
                "Choose a model of that side. If the side is wrong, correct the orientation of the scan."
            )
        if self.is_air[tuple(voxels.T[::-1])].mean() < MIN_AIR_SHARE:
            return [f"The CT shows almost no air in the segment. Check that it is the {name}."]
        return []

    def _side_of(self, points: Floats) -> str:
        """Return "left" or "right" if the points lie clearly on that side of the body, and otherwise ""."""
        if self.middle_x is None:
            return ""
        offset = points[:, 0].mean() - self.middle_x
        if abs(offset) < MAX_OFFSET_TO_OTHER_SIDE:
            return ""
        return "left" if offset > 0 else "right"  # In LPS, x grows towards the left.


def _middle_of_body(grid: Grid, is_air: NDArray[np.bool_]) -> float | None:
    """Return the median LPS x of the tissue, or None if the scan is too narrow to hold the whole body."""
    tissue = grid.to_world(np.argwhere(~is_air)[:, ::-1].astype(float))
    if not len(tissue):
        return None
    right_end, middle, left_end = np.percentile(tissue[:, 0], [1, 50, 99])
    return float(middle) if left_end - right_end >= MIN_BODY_WIDTH else None
