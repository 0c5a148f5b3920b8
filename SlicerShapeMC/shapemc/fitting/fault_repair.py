"""Replacing faults in a label image, whose other labels and segments stay as they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.fitting.fault_detection import MARGIN, Findings, Lens
from shapemc.geometry.closest_points import closest_points, kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import dilate_one_voxel
from shapemc.imaging.surfaces import StructureSurface

# Replacing faults, and nothing else, in a mask or a mesh.


_VOXEL = 0.15  # units, for a mesh
_MOUTH = 0.5  # of the wall that a pocket shares with the filling: with less open to the outside, it is filled too


@dataclass(frozen=True, eq=False)
class Change:
    """The (n, 3) [k, j, i] voxels of a grid that one fault adds to its structure or, if it is a leak, removes."""

    lens: Lens
    score: float
    voxels: Ints
    grid: Grid

    @property
    def volume(self) -> float:
        """In mm³."""
        return len(self.voxels) * self.grid.voxel_volume


def changes_to(inside: Bools, grid: Grid, findings: Findings) -> list[Change]:
    """Replace one structure's faults in its voxels, and say what each changed."""
    patch, margin, changes = findings.patch, MARGIN * findings.scene.unit, []
    for fault in findings.faults:
        lens = fault.lens
        part = part_around(Grid.around(lens.zone.box(margin), 1.0, 0).corners(), grid)
        now, wanted = inside[box := box_of(part, grid)], Mask.from_mesh(patch, part).inside
        found: Ints = np.argwhere(now & ~wanted if lens.is_leak else wanted & ~now)
        found = found[lens.zone.distances(part.to_world(found[:, ::-1].astype(float)), margin) < margin]
        found = _main_piece(found, part.shape)
        if not lens.is_leak:
            found = _with_enclosed(found, now, wanted)
        now[tuple(found.T)] = not lens.is_leak
        changes.append(Change(lens, fault.score, found + [side.start for side in box], grid))
    return changes


def repaired_mesh(given: Mesh, findings: Findings) -> tuple[Mesh, list[Change]]:
    """A closed mesh with its faults replaced, and their changes. Elsewhere its points lie on the old surface."""
    if not findings.faults:
        return given, []
    mask, changes = _as_voxels(given, findings, _VOXEL)
    mesh = StructureSurface.from_mask(Mask.from_labels(mask.inside, mask.grid, [1]), None).mesh
    points, kept = mesh.points.copy(), ~findings.covers(mesh.points)
    points[kept] = closest_points(given, points[kept])[0]
    return mesh.with_points(points), changes


def dent_volume(given: Mesh, findings: Findings) -> float:
    """The mm³ that filling a closed mesh's dents would add."""
    dents = findings.without_leaks()
    return sum(change.volume for change in _as_voxels(given, dents, 2 * _VOXEL)[1]) if dents.faults else 0.0


def voxels_on(mask: Mask, grid: Grid) -> Bools:
    """The voxels of a grid that lie in a mask on a part of it."""
    inside = np.zeros(grid.shape, bool)
    inside[box_of(mask.grid, grid)] = mask.inside
    return inside


def part_around(points: Floats, grid: Grid) -> Grid:
    """The part of a grid that holds (n, 3) points, as far as it reaches; at least one voxel."""
    places, size = grid.indices(points), np.array(grid.size)
    start = np.clip(np.floor(places.min(axis=0)) - 1, 0, size - 1)
    stop = np.clip(np.ceil(places.max(axis=0)) + 2, start + 1, size)
    return grid.subgrid(start, tuple((stop - start).astype(int).tolist()))


def box_of(part: Grid, grid: Grid) -> tuple[slice, ...]:
    """Where a part of a grid lies in that grid's [k, j, i] arrays."""
    start: Floats = np.round(grid.indices(part.to_world.offset))[::-1]
    return tuple(slice(int(first), int(first) + size) for first, size in zip(start, part.shape, strict=True))


def _as_voxels(given: Mesh, findings: Findings, voxel: float) -> tuple[Mask, list[Change]]:
    spacing = voxel * findings.scene.unit
    grid = Grid.around(np.r_[given.points, findings.patch.points], spacing, 2 * spacing)
    mask = Mask.from_mesh(given, grid)
    return mask, changes_to(mask.inside, grid, findings)


def _main_piece(voxels: Ints, shape: tuple[int, ...]) -> Ints:
    """The voxels without the crumbs that two nearly equal surfaces leave between them."""
    chosen = np.zeros(shape, bool)
    chosen[tuple(voxels.T)] = True
    pieces = ndimage.label(chosen)[0][tuple(voxels.T)]
    sizes = np.bincount(pieces, minlength=1)
    return voxels[sizes[pieces] >= 0.05 * sizes.max()]


def _with_enclosed(voxels: Ints, inside: Bools, wanted: Bools) -> Ints:
    """The voxels that fill a dent, and the pockets that they would shut in or leave as a narrow-mouthed cave."""
    added = np.zeros_like(inside)
    added[tuple(voxels.T)] = True
    empty = ~(inside | added)
    pockets, count = ndimage.label(empty & wanted)
    opening = dilate_one_voxel(np.pad(empty & ~wanted, 1, constant_values=True))[1:-1, 1:-1, 1:-1]
    walls, mouths = (np.bincount(pockets[beside], minlength=count + 1) for beside in (dilate_one_voxel(added), opening))
    shut = mouths < _MOUTH * walls
    shut[0] = False
    return np.argwhere(added | shut[pockets])


# Replacing faults in a label image, whose other labels and segments stay as they are.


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
    image[box[::-1]] = image_from_array(part, voxels)
    extent = " ".join(f"0 {size - 1}" for size in grid.size)  # Slicer crops each segment to the extent that it states
    for key, value in tags.items():
        image.SetMetaData(key, extent if key.endswith("_Extent") else value)
    return {number: Mask.from_labels(insides[number], part, [1]) for number in brushes}, made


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
        skin = 2 * np.argwhere(coarse & dilate_one_voxel(~np.pad(coarse, 1))[1:-1, 1:-1, 1:-1]) + [
            side.start for side in box
        ]
        self._tree, self._labels = kd_tree(skin * grid.spacing[::-1]), self._main[tuple(skin.T)]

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
