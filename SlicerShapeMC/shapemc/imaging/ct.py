"""Checking that an image is a CT, and bringing it to Hounsfield units."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError

# The coarse grid that the segmentation works on, and the way back to the scan's own.


Box = tuple[slice, ...]

VOXEL = 2.0  # mm; finer scans are averaged to about this


@dataclass(frozen=True, eq=False)
class WorkingGrid:
    """A scan's voxels in blocks, with array axes as near as can be to (superior, posterior, left)."""

    order: Ints  # the scan's array axis behind each working axis
    flips: Box
    factors: Ints  # voxels to a block
    spacing: Floats  # of the blocks, mm

    @classmethod
    def of(cls, scan: sitk.Image) -> "WorkingGrid":
        cosines = np.reshape(scan.GetDirection(), (3, 3))[::-1, ::-1]
        order = np.array(max(permutations(range(3)), key=lambda order: np.abs(cosines[:, order]).trace()))
        flips = tuple(slice(None, None, 1 if cosine > 0 else -1) for cosine in cosines[:, order].diagonal())
        spacing = np.array(scan.GetSpacing())[::-1][order]
        factors = np.maximum(np.round(VOXEL / spacing), 1).astype(int)
        return cls(order, flips, factors, spacing * factors)

    def upright(self, voxels: np.ndarray) -> np.ndarray:
        """A view of an array on the scan's grid, with the working axes."""
        return voxels.transpose(self.order)[self.flips]

    def averaged(self, voxels: np.ndarray) -> Floats:
        """The mean of each whole block, taken a slab at a time so that the scan is never copied."""
        (depth, height, width), view = self.factors, self.upright(voxels)
        slabs, rows, columns = view.shape // self.factors
        means = np.empty((slabs, rows, columns), np.float32)
        for index, mean in enumerate(means):
            slab = view[index * depth : (index + 1) * depth, : rows * height, : columns * width]
            lines = slab.reshape(depth, rows, height, -1).sum(axis=(0, 2), dtype=np.float32)
            mean[:] = sum(lines[:, start::width] for start in range(width))
        means /= self.factors.prod()
        return means

    def paint(self, labels: Ints, label: int, share: Floats, corner: Ints) -> None:
        """Write `label` on the scan's grid where `share`, given on blocks from `corner` on, exceeds a half."""
        view = self.upright(labels)
        starts, ends = corner * self.factors, (corner + share.shape) * self.factors
        ends = np.where(ends + self.factors > view.shape, view.shape, ends)  # voxels beyond the last whole block
        view = view[tuple(map(slice, starts, ends))]
        levels, rows, columns = map(_neighbours, view.shape, self.factors, share.shape)
        for plane, low, weight in zip(view, *levels, strict=True):
            values = (1 - weight) * share[low] + weight * share[min(low + 1, len(share) - 1)]
            inside = _stretched(_stretched(values.T, *columns).T.copy(), *rows) > 0.5
            np.copyto(plane, np.uint8(label), where=inside)


def bounds(mask: Bools, margin: Ints | int = 0) -> Box:
    """The box around a mask that is not empty, `margin` voxels wider where there is room."""
    plane = np.asarray(mask.any(axis=0))
    used = map(np.flatnonzero, (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)))
    margins = np.broadcast_to(margin, 3)
    return tuple(slice(max(at[0] - extra, 0), at[-1] + 1 + extra) for at, extra in zip(used, margins, strict=True))


def corner(box: Box) -> Ints:
    return np.array([side.start for side in box])


def _neighbours(voxels: int, factor: int, blocks: int) -> tuple[Ints, Floats]:
    """For each voxel along an axis, the last block centre before it, and how far it is toward the next."""
    at = np.clip((np.arange(voxels) + 0.5) / factor - 0.5, 0, blocks - 1)
    low = at.astype(int)
    return low, (at - low).astype(np.float32)


def _stretched(rows: Floats, low: Ints, weights: Floats) -> Floats:
    """Linear interpolation between rows."""
    slopes = np.diff(rows, axis=0, append=rows[-1:])
    return rows[low] + weights[:, None] * slopes[low]


# Checking that an image is a CT, and bringing it to Hounsfield units.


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
