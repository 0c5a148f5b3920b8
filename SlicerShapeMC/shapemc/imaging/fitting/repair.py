"""Replacing faults, and nothing else, in a label image or a mesh."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.geometry.closest import closest_points, tree_of
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.faults import Findings
from shapemc.imaging.fitting.suspects import MARGIN, Suspect
from shapemc.imaging.masks import Mask
from shapemc.imaging.outline import Outline

_VOXEL = 0.15  # units, for a mesh


@dataclass(frozen=True, eq=False)
class Change:
    """The (n, 3) [k, j, i] voxels that one fault adds to its structure or, if it is a leak, removes."""

    fault: Suspect
    voxels: Ints


def repaired_mask(mask: Mask, grid: Grid, findings: Findings, structure: int) -> tuple[Mask, list[Change]]:
    """One structure's mask, which lies on a part of `grid`, after each of its faults' changes on that grid."""
    faults = [fault for fault in findings.faults if fault.structure == structure]
    if not faults:
        return mask, []
    patch, margin = findings.patch_of(structure), MARGIN * findings.scene.unit
    inside, changes = np.zeros(grid.shape, bool), []
    inside[box_of(mask.grid, grid)] = mask.inside
    for fault in faults:
        corners = grid.indices(Grid.around(fault.zone.box(margin), 1.0, 0).corners())
        start, stop = (np.clip(end, 0, grid.size).astype(int) for end in (corners.min(axis=0), corners.max(axis=0) + 2))
        if (stop <= start).any():
            continue
        part = grid.part(start.astype(float), tuple((stop - start).tolist()))
        now, wanted = inside[box_of(part, grid)], Mask.of_mesh(patch, part).inside
        found: Ints = np.argwhere(now & ~wanted if fault.is_leak else wanted & ~now)
        found = found[fault.zone.distances(part.to_world(found[:, ::-1].astype(float)), margin) < margin]
        found = _main_piece(found, part.shape)
        now[tuple(found.T)] = not fault.is_leak
        changes.append(Change(fault, found + start[::-1]))
    return Mask.of_labels(inside, grid, [1]), changes


def repaired_mesh(given: Mesh, findings: Findings, structure: int) -> tuple[Mesh, list[tuple[Suspect, float]]]:
    """A closed mesh with its faults replaced, and each one's mm³. Elsewhere its points lie on the old surface."""
    if not any(fault.structure == structure for fault in findings.faults):
        return given, []
    mask, changes = _as_voxels(given, findings, structure, _VOXEL)
    mesh = Outline.of_mask(mask, None).mesh
    points, kept = mesh.points.copy(), ~findings.covers(mesh.points, structure)
    points[kept] = closest_points(given, points[kept])[0]
    return mesh.at(points), [(change.fault, len(change.voxels) * mask.grid.voxel_volume) for change in changes]


def dent_volume(meshes: list[Mesh], findings: Findings) -> float:
    """The mm³ that filling the dents of each structure's closed mesh would add."""
    total = 0.0
    for structure in {fault.structure for fault in findings.faults if not fault.is_leak}:
        mask, changes = _as_voxels(meshes[structure], findings, structure, 2 * _VOXEL)
        total += mask.grid.voxel_volume * sum(len(change.voxels) for change in changes if not change.fault.is_leak)
    return total


def relabel(layers: NDArray[Any], mask: Mask, grid: Grid, changes: list[Change]) -> list[int]:
    """Make the changes in [k, j, i, layer] labels, and count the voxels that each adds; a leak's count is negative.

    A new voxel takes its nearest label, and never another label's place.
    """
    if not changes:
        return []
    box = box_of(mask.grid, grid)
    own = [_own_labels(layers[..., layer], box, mask.inside) for layer in range(layers.shape[3])]
    main = int(np.argmax([count for _, count in own]))
    skin = np.argwhere(mask.inside & ~_eroded(mask.inside) & (layers[box][..., main] > 0)) + [s.start for s in box]
    tree, labels = tree_of(skin * grid.spacing[::-1]), layers[..., main][tuple(skin.T)]
    counts = []
    for change in changes:
        where = tuple(change.voxels.T)
        if change.fault.is_leak:
            for layer, (values, _) in enumerate(own):
                found = layers[..., layer][where]
                layers[..., layer][where] = 0 if layer == main else np.where(np.isin(found, values), 0, found)
            counts.append(-len(change.voxels))
        else:
            free = change.voxels[layers[..., main][where] == 0]
            layers[..., main][tuple(free.T)] = labels[tree.query(free * grid.spacing[::-1], eps=1)[1]]
            counts.append(len(free))
    return counts


def box_of(part: Grid, grid: Grid) -> tuple[slice, ...]:
    """Where a part of a grid lies in that grid's [k, j, i] arrays."""
    start: Floats = np.round(grid.indices(part.to_world.offset))[::-1]
    return tuple(slice(int(first), int(first) + size) for first, size in zip(start, part.shape, strict=True))


def _as_voxels(given: Mesh, findings: Findings, structure: int, voxel: float) -> tuple[Mask, list[Change]]:
    spacing = voxel * findings.scene.unit
    grid = Grid.around(np.r_[given.points, findings.patch_of(structure).points], spacing, 2 * spacing)
    return repaired_mask(Mask.of_mesh(given, grid), grid, findings, structure)


def _main_piece(voxels: Ints, shape: tuple[int, ...]) -> Ints:
    """The voxels without the crumbs that two nearly equal surfaces leave between them."""
    chosen = np.zeros(shape, bool)
    chosen[tuple(voxels.T)] = True
    pieces = ndimage.label(chosen)[0][tuple(voxels.T)]
    sizes = np.bincount(pieces, minlength=1)
    return voxels[sizes[pieces] >= 0.05 * sizes.max()]


def _own_labels(layer: NDArray[Any], box: tuple[slice, ...], inside: Bools) -> tuple[list[Any], float]:
    """The labels of a layer that lie wholly in the mask, and how well the layer's labels there match the mask."""
    values, counts = np.unique(layer[box][inside][::7], return_counts=True)
    beyond = np.where(inside, 0, layer[box])
    own = [value for value in values[values > 0] if not (beyond == value).any()]
    return own, float(counts[values > 0].sum() / 2 + counts[np.isin(values, own)].sum())


def _eroded(inside: Bools) -> Bools:
    result = np.zeros_like(inside)
    result[1:-1, 1:-1, 1:-1] = inside[2:, 1:-1, 1:-1] & inside[:-2, 1:-1, 1:-1] & inside[1:-1, 2:, 1:-1]
    result[1:-1, 1:-1, 1:-1] &= inside[1:-1, :-2, 1:-1] & inside[1:-1, 1:-1, 2:] & inside[1:-1, 1:-1, :-2]
    return result
