"""A copy of the voxels of some segments. It is quick to make, to compare and to send to a worker."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc import Grid
from shapemc.interop import Floats, Ints, ijk_to_ras_matrix, image_from_array

SAMPLED_VOXELS = 2000  # about this many give the mean position of a lung to within 2 mm


@dataclass(frozen=True, eq=False)
class CroppedMask:
    """The voxels of one segment, within their bounding box.

    Attributes:
        start: The (3,) index [k, j, i] of the box's first voxel on the whole grid.
        inside: The [k, j, i] voxels of the box. It has none if the segment is empty.
    """

    start: Ints
    inside: NDArray[np.bool_]

    @classmethod
    def empty(cls) -> "CroppedMask":
        return cls(np.zeros(3, int), np.zeros((0, 0, 0), bool))

    @classmethod
    def of_label(cls, voxels: NDArray[Any], label: int, start: Ints) -> "CroppedMask":
        """Return the [k, j, i] voxels that have this label. `start` is the index of the first one on the whole grid."""
        inside = voxels == label
        rows = inside.any(axis=2)
        if not rows.any():
            return cls.empty()
        is_used = (rows.any(axis=1), rows.any(axis=0), inside.any(axis=0).any(axis=0))
        first = np.array([along_axis.argmax() for along_axis in is_used])
        stop = np.array([len(along_axis) - along_axis[::-1].argmax() for along_axis in is_used])
        return cls(start + first, inside[tuple(map(slice, first, stop))].copy())

    @property
    def box(self) -> tuple[slice, ...]:
        """The place of `inside` in an array of the whole grid."""
        return tuple(map(slice, self.start, self.start + self.inside.shape))

    def equals(self, other: "CroppedMask") -> bool:
        return np.array_equal(self.start, other.start) and np.array_equal(self.inside, other.inside)


@dataclass(frozen=True, eq=False)
class SegmentVoxels:
    """The segments of a model's structures, as they were at one moment.

    Attributes:
        grid: The whole grid on which the editor paints, in LPS world mm.
        masks: The voxels of each segment, in the order of the model's structures.
    """

    grid: Grid
    masks: tuple[CroppedMask, ...]

    def equals(self, other: "SegmentVoxels | None") -> bool:
        """Return whether both have the same voxels at the same place."""
        if other is None or self.grid.size != other.grid.size:
            return False
        if not np.array_equal(ijk_to_ras_matrix(self.grid), ijk_to_ras_matrix(other.grid)):
            return False
        return all(mask.equals(other_mask) for mask, other_mask in zip(self.masks, other.masks, strict=True))

    def labels(self) -> NDArray[np.uint8]:
        """Return the [k, j, i] labels of the whole grid, in which the segments are numbered from 1."""
        labels = np.zeros(self.grid.shape, np.uint8)
        for label, mask in enumerate(self.masks, start=1):
            labels[mask.box][mask.inside] = label
        return labels

    def image(self) -> sitk.Image:
        """Return `labels` as an image."""
        return image_from_array(self.grid, self.labels())

    def sample_points(self, index: int) -> Floats:
        """Return (n, 3) centres in LPS mm of some voxels, which are spread evenly over one of the segments."""
        mask = self.masks[index]
        positions = np.flatnonzero(mask.inside)
        step = max(len(positions) // SAMPLED_VOXELS, 1)
        voxels = np.column_stack(np.unravel_index(positions[::step], mask.inside.shape)) + mask.start
        return self.grid.to_world(voxels[:, ::-1].astype(float))
