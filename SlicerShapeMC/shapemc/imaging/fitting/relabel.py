"""Replacing faults in a label image, whose other labels and segments stay as they are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.arrays import Bools, Ints
from shapemc.geometry.closest import tree_of
from shapemc.geometry.grid import Grid
from shapemc.imaging.fitting.faults import Findings
from shapemc.imaging.fitting.repair import Change, box_of, changes_to, part_around, voxels_on
from shapemc.imaging.images import grid_of, image_on
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import grown

_STEPS = np.r_[np.eye(3, dtype=int), -np.eye(3, dtype=int)]


def repair_image(
    image: sitk.Image, masks: Sequence[Mask], findings: Sequence[Findings]
) -> tuple[dict[int, Mask], list[Change]]:
    """Replace the faults in the labels themselves. Returns the changed structures' new masks, and what was changed."""
    grid = grid_of(image)
    part = part_around(np.vstack([f.patch.points for f in findings] + [mask.grid.corners() for mask in masks]), grid)
    box, insides = box_of(part, grid), [voxels_on(mask, part) for mask in masks]
    own = [(n, change) for n, found in enumerate(findings) for change in changes_to(insides[n].copy(), part, found)]
    leaks = [(n, change) for n, change in own if change.lens.is_leak]  # first, as they may lie in a neighbour's place
    wanted = [*leaks, *_handed_over(leaks, insides), *((n, change) for n, change in own if not change.lens.is_leak)]

    voxels, made = sitk.GetArrayViewFromImage(image)[box].copy(), []
    brushes = {number: _Brush(voxels.reshape(*part.shape, -1), masks[number], part) for number in dict(wanted)}
    for number, change in wanted:
        changed = (brushes[number].erase if change.lens.is_leak else brushes[number].paint)(change.voxels)
        insides[number][tuple(changed.T)] = not change.lens.is_leak
        made.append(replace(change, voxels=changed))

    tags = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    image[box[::-1]] = image_on(part, voxels)
    extent = " ".join(f"0 {size - 1}" for size in grid.size)  # Slicer crops each segment to the extent that it states
    for key, value in tags.items():
        image.SetMetaData(key, extent if key.endswith("_Extent") else value)
    return {number: Mask.of_labels(insides[number], part, [1]) for number in brushes}, made


def _handed_over(leaks: list[tuple[int, Change]], insides: list[Bools]) -> Iterator[tuple[int, Change]]:
    """A leak into another structure, as of one lobe into the next, is that one's dent. Erased, it would be a hole."""
    for source, leak in leaks:
        beside = tuple((leak.voxels[:, None] + _STEPS).reshape(-1, 3).clip(0, np.array(insides[0].shape) - 1).T)
        outside = ~insides[source][beside]
        for number, inside in enumerate(insides):
            if np.count_nonzero(inside[beside] & outside) > 0.5 * np.count_nonzero(outside):
                yield number, replace(leak, lens=replace(leak.lens, is_leak=False))


class _Brush:
    """Changes one structure in [k, j, i, layer] labels. Each verb returns the (n, 3) voxels that it changed."""

    def __init__(self, layers: NDArray[Any], mask: Mask, grid: Grid) -> None:
        box, self._layers, self._grid = box_of(mask.grid, grid), np.moveaxis(layers, 3, 0), grid
        own = [_own_labels(layer[box], mask.inside) for layer in self._layers] if len(self._layers) > 1 else [([], 0.0)]
        self._own, self._main = [values for values, _ in own], self._layers[np.argmax([match for _, match in own])]
        coarse = mask.inside[::2, ::2, ::2] & (self._main[box][::2, ::2, ::2] > 0)
        skin = 2 * np.argwhere(coarse & grown(~np.pad(coarse, 1))[1:-1, 1:-1, 1:-1]) + [side.start for side in box]
        self._tree, self._labels = tree_of(skin * grid.spacing[::-1]), self._main[tuple(skin.T)]

    def erase(self, voxels: Ints) -> Ints:
        where = tuple(voxels.T)
        self._main[where] = 0
        for layer, values in zip(self._layers, self._own, strict=True):
            layer[where] *= ~np.isin(layer[where], values)
        return voxels

    def paint(self, voxels: Ints) -> Ints:
        """A new voxel takes its nearest label, and never another label's place."""
        free = voxels[self._main[tuple(voxels.T)] == 0]
        cells = np.ravel_multi_index((free // 3).T, self._grid.shape)  # one search for each
        _, first, cell = np.unique(cells, return_index=True, return_inverse=True)
        self._main[tuple(free.T)] = self._labels[self._tree.query(free[first] * self._grid.spacing[::-1], eps=1)[1]][
            cell
        ]
        return free


def _own_labels(layer: NDArray[Any], inside: Bools) -> tuple[list[Any], float]:
    """The labels of a layer that lie wholly in the mask, and how well the layer's labels there match the mask."""
    values, counts = np.unique(layer[inside][::7], return_counts=True)
    beyond = np.where(inside, 0, layer)
    own = [value for value in values[values > 0] if not (beyond == value).any()]
    return own, float(counts[values > 0].sum() / 2 + counts[np.isin(values, own)].sum())
