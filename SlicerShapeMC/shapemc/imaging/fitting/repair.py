"""Replacing faults, and nothing else, in a mask or a mesh."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.geometry.closest import closest_points
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.faults import Findings
from shapemc.imaging.fitting.lenses import MARGIN
from shapemc.imaging.fitting.suspects import Suspect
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
    faults = [fault for fault in findings.faults if fault.lens.structure == structure]
    if not faults:
        return mask, []
    patch, margin = findings.patch_of(structure), MARGIN * findings.scene.unit
    inside, changes = np.zeros(grid.shape, bool), []
    inside[box_of(mask.grid, grid)] = mask.inside
    for fault in faults:
        part = part_around(Grid.around(fault.lens.zone.box(margin), 1.0, 0).corners(), grid)
        now, wanted = inside[box_of(part, grid)], Mask.of_mesh(patch, part).inside
        found: Ints = np.argwhere(now & ~wanted if fault.lens.is_leak else wanted & ~now)
        found = found[fault.lens.zone.distances(part.to_world(found[:, ::-1].astype(float)), margin) < margin]
        found = _main_piece(found, part.shape)
        if not fault.lens.is_leak:
            found = _with_enclosed(found, now)
        now[tuple(found.T)] = not fault.lens.is_leak
        changes.append(Change(fault, found + [side.start for side in box_of(part, grid)]))
    return Mask.of_labels(inside, grid, [1]), changes


def repaired_mesh(given: Mesh, findings: Findings, structure: int) -> tuple[Mesh, list[tuple[Suspect, float]]]:
    """A closed mesh with its faults replaced, and each one's mm³. Elsewhere its points lie on the old surface."""
    if not any(fault.lens.structure == structure for fault in findings.faults):
        return given, []
    mask, changes = _as_voxels(given, findings, structure, _VOXEL)
    mesh = Outline.of_mask(mask, None).mesh
    points, kept = mesh.points.copy(), ~findings.covers(mesh.points, structure)
    points[kept] = closest_points(given, points[kept])[0]
    return mesh.at(points), [(change.fault, len(change.voxels) * mask.grid.voxel_volume) for change in changes]


def dent_volume(meshes: list[Mesh], findings: Findings) -> float:
    """The mm³ that filling the dents of each structure's closed mesh would add."""
    total = 0.0
    for structure in {fault.lens.structure for fault in findings.faults if not fault.lens.is_leak}:
        mask, changes = _as_voxels(meshes[structure], findings, structure, 2 * _VOXEL)
        total += mask.grid.voxel_volume * sum(len(change.voxels) for change in changes if not change.fault.lens.is_leak)
    return total


def part_around(points: Floats, grid: Grid) -> Grid:
    """The part of a grid that holds (n, 3) points, as far as it reaches; at least one voxel."""
    places, size = grid.indices(points), np.array(grid.size)
    start = np.clip(np.floor(places.min(axis=0)) - 1, 0, size - 1)
    stop = np.clip(np.ceil(places.max(axis=0)) + 2, start + 1, size)
    return grid.part(start, tuple((stop - start).astype(int).tolist()))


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


def _with_enclosed(voxels: Ints, inside: Bools) -> Ints:
    """The voxels that fill a dent, and the pockets that they would shut in."""
    added = np.zeros_like(inside)
    added[tuple(voxels.T)] = True
    pockets, count = ndimage.label(np.pad(~(inside | added), 1, constant_values=True))
    shut = np.zeros(count + 1, bool)
    shut[pockets[1:-1, 1:-1, 1:-1][~eroded(~added)]] = True
    shut[[0, pockets[0, 0, 0]]] = False
    return np.argwhere(added | shut[pockets[1:-1, 1:-1, 1:-1]])


def eroded(inside: Bools) -> Bools:
    """The voxels whose six neighbours are inside; many times quicker than SciPy's erosion."""
    result = np.zeros_like(inside)
    result[1:-1, 1:-1, 1:-1] = inside[2:, 1:-1, 1:-1] & inside[:-2, 1:-1, 1:-1] & inside[1:-1, 2:, 1:-1]
    result[1:-1, 1:-1, 1:-1] &= inside[1:-1, :-2, 1:-1] & inside[1:-1, 1:-1, 2:] & inside[1:-1, 1:-1, :-2]
    return result
