"""The space that a segment sweeps in a breath."""

from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage
from scipy.special import chdtri

from shapemc.arrays import Bools, Floats, Ints, dots, lengths
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.masks import Mask
from shapemc.imaging.motion.modes import Modes

SWEPT, MARGIN = 1, 2


def envelope(segment: Mask, modes: Modes, confidence: float) -> tuple[Ints, Grid]:
    """Labels on an extension of the segment's grid: SWEPT where the mean motion takes it, and MARGIN around that."""
    voxels = np.argwhere(segment.inside)[:, ::-1].astype(float)
    points = segment.grid.to_world(voxels[:: len(voxels) // 500 + 1])
    travel = lengths(modes.field(np.zeros(0))(points) - points).max()
    fractions = np.linspace(0, 1, int(np.ceil(travel / max(segment.grid.spacing.min(), 1.5))) + 2)
    # One ellipsoid for the whole segment: its points' mean one, enlarged until it holds each of them.
    mean = (covariances := modes.covariances(points)).mean(axis=0) + 1e-9 * np.eye(3)
    spread = mean * np.linalg.eigvals(np.linalg.solve(mean, covariances)).real.max() * chdtri(3, 1 - confidence)
    return _swept(
        segment, [modes.field(np.zeros(0), share) for share in fractions], np.multiply.outer(fractions**2, spread)
    )


def _swept(segment: Mask, fields: Sequence[DisplacementField], spreads: Floats) -> tuple[Ints, Grid]:
    """Each field's margin is the ellipsoid xᵀ S⁻¹ x ≤ 1 of its S in `spreads` (fields, 3, 3), in mm²."""
    own, to_voxels = segment.grid, np.linalg.inv(segment.grid.to_world.matrix)
    rim = own.to_world(np.argwhere(segment.inside & ~ndimage.binary_erosion(segment.inside))[:, ::-1].astype(float))
    boxes = [_box(own.indices(field(rim))) for field in fields]
    kernels = [_ellipsoid(to_voxels @ spread @ to_voxels.T) for spread in spreads]
    reach = np.max([kernel.shape[::-1] for kernel in kernels], axis=0) // 2 + 1
    low, high = np.min(boxes, axis=(0, 1)) - reach, np.max(boxes, axis=(0, 1)) + reach
    grid = own.part(low.astype(float), tuple((high - low).tolist()))
    swept, widened = np.zeros((2, *grid.shape), bool)
    for field, (start, stop), kernel in zip(fields, boxes, kernels, strict=True):
        box = own.part(start.astype(float), tuple((stop - start).tolist()))
        sources = own.indices(field.undo(box.points().reshape(-1, 3))).T[::-1]
        # A generous level leaves no gap between one field's place and the next's.
        moved = (
            ndimage.map_coordinates(segment.inside, sources, np.float32, 1, "grid-constant").reshape(box.shape) > 0.4
        )
        _paint(swept, moved, start - low)
        _paint(widened, _dilated(moved, kernel), start - low - np.array(kernel.shape[::-1]) // 2)
    return np.where(swept, SWEPT, MARGIN * widened).astype(np.uint8), grid


def _box(indices: Floats) -> Ints:
    """(2, 3) the start and stop of the voxels around (n, 3) indices."""
    return np.floor([indices.min(axis=0) - 1, indices.max(axis=0) + 3]).astype(int)


def _ellipsoid(spread: Floats) -> Bools:
    """[k, j, i] about its central voxel, for a (3, 3) spread in voxels²."""
    reach = np.sqrt(np.diag(spread)).astype(int)
    offsets = np.moveaxis(np.indices(tuple(2 * reach[::-1] + 1))[::-1], 0, -1) - reach.astype(float)
    return dots(offsets, offsets @ np.linalg.inv(spread + 1e-9 * np.eye(3))) <= 1


def _dilated(inside: Bools, kernel: Bools) -> Bools:
    """On a box that is larger by the kernel. scipy.signal would do this too, but takes longer to import than to run."""
    shape = np.add(inside.shape, kernel.shape) - 1
    padded = [fft.next_fast_len(size, real=True) for size in shape]
    first, second = (fft.rfftn(part.astype(np.float32), padded) for part in (inside, kernel))
    return fft.irfftn(first * second, padded)[tuple(map(slice, shape))] > 0.5


def _paint(canvas: Bools, patch: Bools, corner: Ints) -> None:
    canvas[tuple(map(slice, corner[::-1], corner[::-1] + patch.shape))] |= patch
