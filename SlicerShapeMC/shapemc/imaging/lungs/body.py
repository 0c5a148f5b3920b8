"""The air inside the patient, as against the room's and the couch's."""

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.imaging.lungs.morphology import largest, opened


def body_of(tissue: Bools, spacing: Floats) -> Bools:
    """The patient's tissue, without the thin shells of the couch, blankets and tubes."""
    return largest(opened(tissue, max(4.0, spacing[1:].max()), spacing))


def axial_hull(mask: Bools) -> Bools:
    """Each axial slice's convex hull, as a polygon of 32 sides.

    Unlike filled holes, it still holds a lung that the field of view has cut open.
    """
    _, height, width = mask.shape
    used = mask.any(axis=2)
    slopes = np.tan(np.linspace(-np.pi / 2, np.pi / 2, 17)[1:-1])
    shear = np.arange(height)[:, None] * slopes

    def first_column(rows: Bools) -> Floats:
        starts = np.where(used, rows.argmax(axis=2), np.inf)
        supports = (starts[..., None] + shear).min(axis=1, keepdims=True)
        return (supports - shear).max(axis=2, keepdims=True) - 0.01

    columns = np.arange(width)
    return (
        _between(used[..., None], 1)
        & (columns >= first_column(mask))
        & (columns[::-1] >= first_column(mask[..., ::-1]))
    )


def enclosed(body: Bools) -> Bools:
    """Where the body lies ahead, behind, to the left and to the right."""
    return _between(body, 1) & _between(body, 2)


def _between(mask: Bools, axis: int) -> Bools:
    """From the first to the last of the mask's voxels along an axis."""
    size = mask.shape[axis]
    first = np.where(mask.any(axis, keepdims=True), mask.argmax(axis, keepdims=True), size).astype(np.int16)
    last = (size - 1 - np.flip(mask, axis).argmax(axis, keepdims=True)).astype(np.int16)
    at = np.indices(mask.shape, np.int16, sparse=True)[axis]
    return (first <= at) & (at <= last)
