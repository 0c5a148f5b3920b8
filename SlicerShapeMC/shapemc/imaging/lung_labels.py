"""Which labels of a label map are the right and the left lung."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.imaging.lung_segmentation import flooded
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import Pieces, dilate_one_voxel, eroded

RIGHT_LUNG, LEFT_LUNG = "right-lung", "left-lung"
_LITRES = (0.15, 7.0)  # what one lung can hold, from a child's or a cut-off one to a large one in emphysema
_APART = 40.0  # mm between the two lungs' centres, at least
_WIDE = 1.1  # one lung spreads less than this from side to side, over its spread from front to back; two spread more
_BOTH_WIDTH = 55.0  # mm of standard deviation from side to side, which no single lung reaches

# (right, left) in each convention, and whether it may hold other labels too.
_CONVENTIONS: tuple[tuple[tuple[int, ...], tuple[int, ...], bool], ...] = (
    ((1,), (2,), False),  # ShapeMC, lungmask
    ((3, 4, 5), (1, 2), False),  # lungmask's lobes
    ((12, 13, 14), (10, 11), True),  # TotalSegmentator 2
    ((15, 16, 17), (13, 14), True),  # TotalSegmentator 1
)
# The Chest Imaging Platform keeps the region in the low byte, and what lies there (airway, vessel) in the high one.
_CIP_RIGHT, _CIP_LEFT = (2, 4, 5, 6, 12, 13, 14), (3, 7, 8, 9, 10, 11)


def lung_labels(voxels: NDArray[Any], grid: Grid) -> dict[str, tuple[int, ...]] | None:
    """The labels of each lung, if exactly one reading of them gives two lungs that lie side by side."""
    steps = np.maximum(1, 4 // grid.spacing).astype(int)
    sample = voxels[:: steps[2], :: steps[1], :: steps[0]]
    places = np.nonzero(sample)
    values, across = sample[places].astype(int), grid.to_world(np.stack(places[::-1], axis=1) * steps)[:, 0]
    present = set(np.unique(values).tolist())

    def lie_as_lungs(right: tuple[int, ...], left: tuple[int, ...]) -> bool:
        sides = [across[np.isin(values, labels)] for labels in (right, left)]
        sized = all(_LITRES[0] < len(side) * steps.prod() * grid.voxel_volume / 1e6 < _LITRES[1] for side in sides)
        apart = sized and sides[1].mean() - sides[0].mean() > _APART
        return bool(apart and np.quantile(sides[0], 0.9) < np.quantile(sides[1], 0.1))

    readings = [(a, b) for a, b, more in _CONVENTIONS if present == {*a, *b} or (more and present >= {*a, *b})]
    if len(present) == 2:
        readings += [((a,), (b,)) for a in present for b in present - {a}]
    if all(value & 255 <= 14 for value in present) and (max(present, default=0) > 255 or present == {4, 5, 6, 7, 8}):
        types = _all_types(voxels)
        right, left = (tuple(v for v in types if v & 255 in side) for side in (_CIP_RIGHT, _CIP_LEFT))
        readings.append((right, left))
    fitting = {reading for reading in readings if lie_as_lungs(*reading)}
    return dict(zip((RIGHT_LUNG, LEFT_LUNG), fitting.pop(), strict=True)) if len(fitting) == 1 else None


def lung_from_name(name: str) -> str | None:
    """The lung that a segment or file of this name is, or is a lobe of."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
    sides = {"right": RIGHT_LUNG, "r": RIGHT_LUNG, "left": LEFT_LUNG, "l": LEFT_LUNG}
    levels = {"upper", "middle", "lower", "superior", "inferior"}
    named = {sides[word] for word in words & sides.keys()}
    is_lung = "lung" in words or ("lobe" in words and words & levels)
    return named.pop() if len(named) == 1 and is_lung and words <= {"lung", "lobe", "of", *levels, *sides} else None


def split_lungs(mask: Mask) -> dict[str, Mask] | None:
    """The two lungs of a mask that holds both under one label, even if they touch; None if it holds just one."""
    steps = np.maximum(1, np.round(2.7 / mask.grid.spacing)).astype(int)
    coarse, spacing = mask.inside[:: steps[2], :: steps[1], :: steps[0]], (mask.grid.spacing * steps)[::-1]
    width, depth_of_chest, _ = mask.grid.to_world(np.argwhere(coarse[::2, ::2, ::2])[:, ::-1] * 2 * steps).std(axis=0)
    if width < _WIDE * depth_of_chest:
        return None
    k, j, i = np.ix_(*map(np.arange, coarse.shape))
    along_i, along_j, along_k = mask.grid.to_world.matrix[0] * steps
    lefts = i * along_i + j * along_j + k * along_k  # mm
    for peel in (0, 4, 8, 12, 18, 24):  # mm taken off until the junction and the airways let go
        pieces = Pieces(eroded(np.pad(coarse, 1), peel, spacing)[1:-1, 1:-1, 1:-1], spacing)
        cores, across = np.argsort(pieces.sizes)[-2:], pieces.means(lefts)
        if len(cores) == 2 and pieces.sizes[cores[0]] > 0.15 * pieces.sizes.max() and np.ptp(across[cores]) > _APART:
            break
    else:
        if width < _BOTH_WIDTH:
            return None
        raise InputError("The mask is as wide as both lungs, but they cannot be told apart. Label them separately.")
    right, left = (pieces.mask(np.arange(pieces.count) == core) for core in cores[np.argsort(across[cores])])
    sides = flooded(
        right + 2 * left.view(np.uint8), dilate_one_voxel(dilate_one_voxel(coarse)), np.ones(coarse.shape, np.uint8)
    )
    is_right = np.where(sides, sides == 1, lefts < across[cores].mean())  # islands go by their side
    rows = (
        np.minimum((np.arange(n) + s // 2) // s, c - 1)
        for n, s, c in zip(mask.grid.shape, steps[::-1], coarse.shape, strict=True)
    )
    is_right = is_right[np.ix_(*rows)]
    halves = {RIGHT_LUNG: mask.inside & is_right, LEFT_LUNG: mask.inside & ~is_right}
    return {name: Mask.from_labels(half, mask.grid, [1]) for name, half in halves.items()}


def _all_types(voxels: NDArray[Any]) -> list[int]:
    """Every label in use. Types such as airway are too thin for a sample to be sure of them."""
    marked = {int(value) for layer in voxels if layer.max() > 255 for value in np.unique(layer[layer > 255])}
    return sorted({*_CIP_RIGHT, *_CIP_LEFT, *marked})
