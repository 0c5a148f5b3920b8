"""Replacing faults in a label image, whose other labels and segments stay as they are."""

from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.arrays import Bools
from shapemc.geometry.closest import tree_of
from shapemc.geometry.grid import Grid
from shapemc.imaging.fitting.faults import Findings
from shapemc.imaging.fitting.repair import Change, box_of, eroded, part_around, repaired_mask
from shapemc.imaging.fitting.suspects import Suspect
from shapemc.imaging.images import grid_of, image_on
from shapemc.imaging.masks import Mask


def repair_image(
    image: sitk.Image, mask: Mask, findings: Findings, structure: int
) -> tuple[Mask, list[tuple[Suspect, float]]]:
    """Replace one structure's faults in the labels themselves. Returns its new mask, and the mm³ that each changed."""
    if not any(fault.lens.structure == structure for fault in findings.faults):
        return mask, []
    grid = grid_of(image)
    part = part_around(np.r_[mask.grid.corners(), findings.patch_of(structure).points], grid)
    repaired, changes = repaired_mask(mask, part, findings, structure)
    box = box_of(part, grid)
    voxels = sitk.GetArrayViewFromImage(image)[box].copy()
    counts = _relabel(voxels.reshape(*part.shape, -1), mask, part, changes)
    tags = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    image[box[::-1]] = image_on(part, voxels)
    extent = " ".join(f"0 {size - 1}" for size in grid.size)  # Slicer crops each segment to the extent that it states
    for key, value in tags.items():
        image.SetMetaData(key, extent if key.endswith("_Extent") else value)
    return repaired, [(c.fault, count * grid.voxel_volume) for c, count in zip(changes, counts, strict=True)]


def _relabel(layers: NDArray[Any], mask: Mask, grid: Grid, changes: list[Change]) -> list[int]:
    """Make the changes in [k, j, i, layer] labels, and count the voxels that each changes.

    A new voxel takes its nearest label, and never another label's place.
    """
    box = box_of(mask.grid, grid)
    own = [_own_labels(layer, mask.inside) for layer in np.moveaxis(layers[box], 3, 0)] if layers.shape[3] > 1 else []
    main = int(np.argmax([count for _, count in own] or [0]))
    shell = mask.inside & ~eroded(mask.inside)
    skin = np.argwhere(shell & (layers[box][..., main] > 0))[::5] + [side.start for side in box]
    tree, labels = tree_of(skin * grid.spacing[::-1]), layers[..., main][tuple(skin.T)]
    counts = []
    for change in changes:
        where = tuple(change.voxels.T)
        if change.fault.lens.is_leak:
            layers[..., main][where] = 0
            for layer, (values, _) in enumerate(own):
                layers[..., layer][where] *= ~np.isin(layers[..., layer][where], values)
            counts.append(len(change.voxels))
        else:
            free = change.voxels[layers[..., main][where] == 0]
            _, first, cell = np.unique(np.ravel_multi_index((free // 3).T, grid.shape), True, True)  # one search a cell
            layers[..., main][tuple(free.T)] = labels[tree.query(free[first] * grid.spacing[::-1], eps=1)[1]][cell]
            counts.append(len(free))
    return counts


def _own_labels(layer: NDArray[Any], inside: Bools) -> tuple[list[Any], float]:
    """The labels of a layer that lie wholly in the mask, and how well the layer's labels there match the mask."""
    values, counts = np.unique(layer[inside][::7], return_counts=True)
    beyond = np.where(inside, 0, layer)
    own = [value for value in values[values > 0] if not (beyond == value).any()]
    return own, float(counts[values > 0].sum() / 2 + counts[np.isin(values, own)].sum())
