"""Telling label maps from scans."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_LABELS = 300


def as_labels(voxels: NDArray[Any]) -> NDArray[Any] | None:
    """The [k, j, i] voxels as whole-numbered labels; None if they are a scan's intensities.

    A mask that was saved as probabilities, or blurred by interpolation, is cut at half its height.
    """
    sample = np.nan_to_num(voxels[:: len(voxels) // 24 + 1, ::2, ::2])
    if sample.min() < -200:  # air
        return None
    if voxels.dtype.kind == "f":
        voxels = np.nan_to_num(voxels)
    top = float(voxels.max()) if voxels.dtype.kind == "f" or voxels.dtype.itemsize == 1 else float(sample.max())
    values = np.unique(sample[sample != 0])
    whole = (np.abs(values - np.round(values)) < 1e-3).all()
    flat = np.count_nonzero(np.diff(sample)) <= 0.5 * np.count_nonzero(sample) or len(values) < 20
    full = 1.0 if top < 1.5 else 255.0
    mostly_full = top < 1.3 * full and np.sum(sample > 0.85 * full) > 0.4 * np.sum(sample > 0.15 * full)
    if (not whole and (top < 1.5 or mostly_full)) or (len(values) > 20 and mostly_full):
        return (voxels > min(top, full) / 2).view(np.uint8)
    if whole and flat and len(values) <= _MOST_LABELS:
        return np.round(voxels).astype(np.int32) if voxels.dtype.kind == "f" else voxels
    return None


def labels_in(voxels: NDArray[Any]) -> list[int]:
    """The positive values in use."""
    return sorted({int(value) for layer in voxels for value in np.unique(layer[layer > 0])})
