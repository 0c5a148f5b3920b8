"""The run-length encoding of a label map.

The label map of a CT has up to a hundred million voxels, so each pass over them is slow. But it has only some hundred
thousand runs of equal labels. One pass finds the runs, and the labels in use and the masks all follow from those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.arrays import Bools, Ints
from shapemc.imaging.morphology import mask_of_runs

VOXELS_PER_SLAB = 2**19  # A slab of this size stays in the processor's cache. It was set by trial.


class LabelRuns:
    """The runs of equal positive labels along the rows of a label map.

    Args:
        voxels: The [k, j, i] labels.
    """

    def __init__(self, voxels: NDArray[Any]) -> None:
        self._shape = voxels.shape
        _, row_count, row_length = voxels.shape
        slices_per_slab = VOXELS_PER_SLAB // max(row_count * row_length, 1) + 1
        labels = [np.empty(0, voxels.dtype)]
        starts = [np.empty(0, int)]
        for first_slice in range(0, len(voxels), slices_per_slab):
            slab = voxels[first_slice : first_slice + slices_per_slab].ravel()
            is_start = np.empty(len(slab), bool)
            np.not_equal(slab[1:], slab[:-1], out=is_start[1:])
            is_start[::row_length] = True
            slab_starts = np.flatnonzero(is_start)
            labels.append(slab[slab_starts])
            starts.append(slab_starts + first_slice * row_count * row_length)

        all_labels = np.concatenate(labels)
        all_starts = np.concatenate(starts)
        is_labelled = all_labels > 0
        self._labels = all_labels[is_labelled]
        self._starts = all_starts[is_labelled]  # indices into the flattened voxels
        self._lengths = np.diff(all_starts, append=voxels.size)[is_labelled]

    def voxel_counts(self) -> dict[int, int]:
        """Return the number of voxels of each label in use, in increasing order of the labels."""
        labels = np.unique(self._labels)
        counts = np.bincount(np.searchsorted(labels, self._labels), self._lengths)
        return {int(label): int(count) for label, count in zip(labels, counts, strict=True)}

    def cropped_mask(self, labels: Sequence[int]) -> tuple[Bools, Ints]:
        """Return the [k, j, i] mask of these labels in its bounding box, and the (3,) index of that box's first voxel.

        If no voxel has any of the labels, the mask has no voxels.
        """
        is_selected = np.isin(self._labels, labels)
        if not is_selected.any():
            return np.zeros((0, 0, 0), bool), np.zeros(3, int)
        lengths = self._lengths[is_selected]
        k, j, i = np.unravel_index(self._starts[is_selected], self._shape)
        first = np.array([k.min(), j.min(), i.min()])
        shape = tuple(np.array([k.max() + 1, j.max() + 1, (i + lengths).max()]) - first)
        starts = np.ravel_multi_index((k - first[0], j - first[1], i - first[2]), shape)
        return mask_of_runs(starts, starts + lengths, shape), first


def labels_in_use(voxels: NDArray[Any]) -> list[int]:
    """Return the positive labels that occur in [k, j, i] or [k, j, i, layer] voxels, in increasing order."""
    return list(LabelRuns(voxels.reshape(*voxels.shape[:2], -1)).voxel_counts())
