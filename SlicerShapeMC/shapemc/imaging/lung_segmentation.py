"""Right and left lung from a chest CT."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.errors import InputError
from shapemc.imaging.ct import AERATED, WorkingGrid, bounds, check_volume, corner, hounsfield
from shapemc.imaging.morphology import Pieces, blurred, closed, dilate_one_voxel, dilated, eroded, largest, local_mean

# Where the patient is: the body's hollows, its midline, and the edge of the field of view.


_IN_PLANE = np.array([np.inf, 1, 1])  # as a spacing: measure in voxels, and keep within a slice


def padding(hu: Floats) -> Bools:
    """What lies outside the field of view: air without any noise, which no lung is.

    Resampling tools pad with 0 unless told otherwise, which shows in the corners.
    """
    blank = hu < -990
    if (hu[np.ix_([0, -1], [0, -1], [0, -1])] == 0).any():
        blank |= hu == 0
    flat = blank.copy()
    flat[:, 1:] &= hu[:, 1:] == hu[:, :-1]
    flat[..., 1:] &= hu[..., 1:] == hu[..., :-1]
    outside = blank & dilated(eroded(flat, 1, _IN_PLANE), 2.3, _IN_PLANE)
    # A voxel that is part padding and part chest wall would pass for lung.
    return outside | (dilated(outside, 1, _IN_PLANE) & dilated(hu > AERATED, 1.5, _IN_PLANE))


def walled_in(body: Bools) -> Bools:
    """Where the body lies on at least three of the four axial sides; the field of view may have cut one off."""
    sides = np.zeros(body.shape, np.uint8)
    for axis in (1, 2):
        at = np.expand_dims(np.arange(body.shape[axis], dtype=np.int16), (0, 3 - axis))
        lines = np.ascontiguousarray(np.moveaxis(body, axis, 0))
        order = np.arange(len(lines), 0, -1, dtype=np.int16)[:, None, None]
        sides += at >= np.expand_dims(len(lines) - (lines * order).max(axis=0), axis)
        sides += at < np.expand_dims((lines * order[::-1]).max(axis=0), axis)
    return sides >= 3


def spine_column(hu: Floats, spacing: Floats) -> int:
    """The column of the midline: where thick bone runs through all the slices, or failing that the body's middle."""
    bone = np.clip(hu - 100, 0, 200).mean(axis=0) / 200
    bone = ndimage.gaussian_filter(bone, 15 / spacing[1:], mode="constant").max(axis=0)
    columns = np.arange(len(bone))
    middle = np.average(columns, weights=(hu > -200).sum(axis=(0, 1)) + 1e-9)
    return int(np.argmax(bone - 0.05 * ((columns - middle) * spacing[2] / 100) ** 2))


# The air in and around the chest, with the walls that divide it.


WALL = 100.0  # HU above the surrounding air at which a voxel counts as a wall or a vessel


def no_lungs(cause: str) -> InputError:
    return InputError(f"no lungs were found: {cause}. Give a CT that shows the chest, or a segmentation of the lungs.")


@dataclass(frozen=True, eq=False)
class Chest:
    """The box of the working grid that holds the body's hollows. Arrays run (superior, posterior, left)."""

    hu: Floats
    air: Bools  # aerated, and in the field of view
    inside: Bools  # walled in by the body
    spacing: Floats
    corner: Ints  # of the box on the working grid

    @classmethod
    def of(cls, hu: Floats, spacing: Floats) -> "Chest":
        aerated, in_view = hu < AERATED, ~padding(hu)
        # Erosion takes away the thin shells of the couch, blankets and tubes.
        inside = walled_in(eroded(~aerated & in_view, max(3.0, spacing[1:].max()), spacing))
        air = aerated & in_view
        hollows = eroded(air & inside, 6.0, spacing)
        if not hollows.any():
            raise no_lungs("the scan shows no body with air inside it")
        box = bounds(hollows, np.ceil((60, 30, 30) / spacing).astype(int))  # thin recesses reach that much farther
        return cls(hu[box].copy(), air[box].copy(), inside[box].copy(), spacing, corner(box))

    @cached_property
    def relief(self) -> Floats:
        """HU above the mean of the air nearby.

        A wall thinner than a voxel shows only as a faint ridge, fainter than lungs differ in density.
        """
        means = local_mean(self.hu * self.air, 20, self.spacing)
        means /= np.maximum(local_mean(self.air, 20, self.spacing), 1e-3)
        return blurred(self.hu, 0.8, self.spacing) - means

    @cached_property
    def clear(self) -> Bools:
        """Air without walls and vessels."""
        return self.air & (self.relief < WALL)

    def positions(self, lungs: Bools) -> tuple[Floats, Floats, Floats]:
        """Broadcastable mm toward the head, toward the back, and to the left of the spine beside `lungs`."""
        levels, _, columns = bounds(lungs, np.ceil((0, 0, 50) / self.spacing).astype(int))
        midline = columns.start + spine_column(self.hu[levels, :, columns], self.spacing)
        up, back, left = np.ix_(*map(np.arange, self.hu.shape))
        return up * self.spacing[0], back * self.spacing[1], (left - midline) * self.spacing[2]


# Finding the cores of the lungs, and of the other air that touches them.


RIGHT, LEFT, AIRWAY, GAS = 1, 2, 3, 4
LUNG_NAMES = {RIGHT: "right lung", LEFT: "left lung"}

_PURE_AIR = -955.0  # HU; tissue and blood keep the mean of a lung above this, short of severe emphysema
_LARGEST_GAS = 800.0  # mL; a lung that dark is overinflated, and larger than a pocket of bowel gas
_SMALLEST_LUNG = 100.0  # mL of core, which is about half of a lung


def seeds_of(chest: Chest) -> Ints:
    """RIGHT, LEFT, AIRWAY and GAS deep inside each, and 0 elsewhere."""
    # Peeling one layer off the clear air closes the gaps in thin walls, and cuts the small bronchi.
    cores = Pieces(eroded(chest.clear, max(3.0, chest.spacing[1:].max()), chest.spacing), chest.spacing)
    densities = cores.means(chest.hu)
    is_lung = _lung_cores(chest, cores, densities)
    lungs = cores.mask(is_lung)
    lung_density = float(np.average(densities[is_lung], weights=cores.sizes[is_lung]))

    positions = chest.positions(lungs)
    airways = _airways(chest, positions, lungs, lung_density)
    # A bulla is as dark as gas, but has lung beneath it.
    rests_on_lung = cores.means(np.logical_or.accumulate(lungs, axis=0)) > 0.5
    gas = cores.mask(~is_lung & ~rests_on_lung & (densities < np.clip(lung_density - 25, _PURE_AIR, -900)))

    seeds = _sides(chest, positions[2], lungs & ~dilated(airways, 10.0, chest.spacing))
    seeds[gas] = GAS
    seeds[airways] = AIRWAY
    return seeds


def _lung_cores(chest: Chest, cores: Pieces, densities: Floats) -> Bools:
    """Which cores are lung: large, walled in by the body, not pure air, level with the largest and like it."""
    inside = cores.means(chest.inside)
    overinflated = (cores.millilitres > _LARGEST_GAS) & (inside > 0.6)
    volumes = cores.millilitres * (overinflated | ((inside > 0.15) & (densities > _PURE_AIR)))
    if volumes.max(initial=0) < _SMALLEST_LUNG:
        raise no_lungs("the air inside the body is too little, or is gas without lung tissue")
    heights = np.arange(len(chest.hu))[:, None, None] * chest.spacing[0]
    main = volumes.argmax()
    centres = cores.means(heights)
    level = cores.means(heights > centres[main] - 30) > 0.1
    alike = overinflated | (densities > min(densities[main] - 80, -930))
    # However dark, a hollow of like size right beside a lung is the other lung.
    beside = (cores.millilitres > 0.5 * volumes[main]) & (inside > 0.6) & (abs(centres - centres[main]) < 40)
    return beside | ((volumes > 0.05 * volumes[main]) & level & alike)


def _airways(chest: Chest, positions: tuple[Floats, ...], lungs: Bools, lung_density: float) -> Bools:
    """The trachea and main bronchi: dark, central stacks of small axial cross-sections."""
    up, back, left = positions
    depths = back[:, bounds(lungs)[1]]
    sections = Pieces(chest.clear, chest.spacing, axial=True)
    areas = sections.sizes * chest.spacing[1:].prod()
    central = (abs(sections.means(left)) < 55) & (abs(sections.means(back) - depths.mean()) < 0.25 * np.ptp(depths))
    dark = sections.means(chest.hu) < max(lung_density, -880)
    stacks = Pieces(sections.mask(central & dark & (areas > 25) & (areas < 800)), chest.spacing)
    # A lung's apex has small sections too, but only for a centimetre or so.
    lengths = np.sqrt(12 * np.maximum(stacks.means(up**2) - stacks.means(up) ** 2, 0))
    return stacks.mask(lengths > 20)


def _sides(chest: Chest, left: Floats, lungs: Bools) -> Ints:
    """RIGHT or LEFT for each piece of lung core. A piece that spans both sides is worn down until it parts."""
    seeds = np.zeros(lungs.shape, np.uint8)
    for _ in range(4):
        pieces = Pieces(lungs, chest.spacing)
        spans = np.minimum(pieces.means(left > 30), pieces.means(left < -30)) > 0.12
        centres = np.where(spans, 0, pieces.means(left))
        seeds[pieces.mask(centres < -25)] = RIGHT
        seeds[pieces.mask(centres > 25)] = LEFT
        if not spans.any():
            return seeds
        joined = pieces.mask(spans)
        lungs = eroded(joined, max(2.5, chest.spacing[1:].max()), chest.spacing)
    seeds[joined & (left < -40)] = RIGHT
    seeds[joined & (left > 40)] = LEFT
    return seeds


# Labels that race outward from their seeds.


def flooded(seeds: Ints, free: Bools, delays: Ints) -> Ints:
    """Give each `free` voxel the label of the seed that reaches it first, or 0 if none does.

    A front waits `delays` ticks (at least 1) in each voxel. This is Dijkstra's algorithm with one
    bucket a tick (Dial's), so a whole front moves in a few array operations.
    """
    labels, free, delays = np.pad(seeds, 1), np.pad(free & (seeds == 0), 1), np.pad(delays, 1)
    steps = np.outer(np.array(labels.strides) // labels.itemsize, [-1, 1]).ravel()
    owner, is_free = labels.ravel(), free.ravel()
    at_edge = np.logical_or.reduce([np.roll(is_free, step) for step in steps])
    buckets: defaultdict[int, list[Ints]] = defaultdict(list, {0: [np.flatnonzero(at_edge & (owner > 0))]})
    while buckets:
        now = min(buckets)
        front, reached = np.concatenate(buckets.pop(now)), []
        for step in steps:
            voxels = front[is_free.take(front + step)] + step
            is_free[voxels] = False
            owner[voxels] = owner.take(voxels - step)
            reached.append(voxels)
        voxels = np.concatenate(reached)
        waits = delays.take(voxels)
        for wait in np.flatnonzero(np.bincount(waits)).tolist():
            buckets[now + wait].append(voxels[waits == wait])
    return labels[1:-1, 1:-1, 1:-1]


# From a lung's air to its smooth, solid outline.


_CLOSING = 8.0  # mm; bridges the vessels, and small nodules on the pleura
_CONTRAST = 900.0  # HU from lung to chest wall


def lung_share(hu: Floats, air: Bools, barred: Bools, spacing: Floats) -> Floats:
    """How much of each voxel belongs to the lung whose aerated part is `air`; its surface is at a half.

    The lung is one piece without cavities, and keeps out of `barred`.
    """
    solid = closed(air, _CLOSING, spacing)
    # Pits and tunnels too wide for the ball (large vessels, tumours) have lung on most sides.
    # The hollows of the heart and the diaphragm have it on one, so they stay.
    solid = closed(solid | (local_mean(solid, 36, spacing) > 0.7), _CLOSING, spacing)

    # At the pleura, a voxel's HU say how much of it is lung, which places the surface within the voxel.
    partial = np.clip(0.5 + (AERATED - hu) / _CONTRAST, 0, 1)
    rim = dilate_one_voxel(solid) & (hu >= AERATED)
    share: Floats = partial * (solid | rim)
    share[solid & ~(air & dilate_one_voxel(~solid))] = 1
    share = blurred(share * ~barred, 1.3, spacing)

    share[barred] = 0
    lung = share > 0.5
    whole = _without_cavities(largest(lung))
    np.copyto(share, whole, where=whole != lung)
    return share


def _without_cavities(mask: Bools) -> Bools:
    outside = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return outside[1:-1, 1:-1, 1:-1] != outside[0, 0, 0]


# Right and left lung from a chest CT.


__all__ = ["LEFT", "RIGHT", "segment"]


def segment(ct: sitk.Image) -> sitk.Image:
    """Label the lungs of a chest CT: uint8 on the same grid, RIGHT (1) and LEFT (2).

    The CT may have any orientation, spacing and scalar type, in HU or offset by 1000 or 1024.
    Anything else raises InputError.

    >>> labels = segment(sitk.ReadImage("ct.nii.gz"))
    >>> right_lung = labels == RIGHT
    """
    check_volume(ct)
    grid = WorkingGrid.of(ct)
    chest = Chest.of(hounsfield(ct, grid), grid.spacing)
    # Fronts race through open air and stall in walls, so they meet on the wall between two regions.
    delays = np.clip(chest.relief / 12, 1, 40).astype(np.uint8)
    regions = flooded(seeds_of(chest), chest.air, delays)

    labels = np.zeros(ct.GetSize()[::-1], np.uint8)
    # The lungs never touch: the right stops short of the wall between them, and the left of the right.
    left = regions == LEFT
    barred = left | (dilate_one_voxel(left) & (chest.relief > WALL))
    right = _paint_lung(labels, RIGHT, regions == RIGHT, barred, chest, grid)
    _paint_lung(labels, LEFT, left, dilate_one_voxel(right), chest, grid)
    image = sitk.GetImageFromArray(labels)
    image.CopyInformation(ct)
    return image


def _paint_lung(labels: Ints, side: int, air: Bools, barred: Bools, chest: Chest, grid: WorkingGrid) -> Bools:
    """Write one lung, if there is any, into the scan's `labels`, and return its mask in the chest's box."""
    lung = np.zeros_like(air)
    if air.any():
        box = bounds(air, 2)
        share = lung_share(chest.hu[box], air[box], barred[box], chest.spacing)
        grid.paint(labels, side, share, chest.corner + corner(box))
        lung[box] = share > 0.5
    return lung
