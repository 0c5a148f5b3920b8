"""Replacing faults, and nothing else, in a mask or a mesh."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.geometry.closest import closest_points
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.faults import Findings
from shapemc.imaging.fitting.lenses import MARGIN, Lens
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import grown
from shapemc.imaging.outline import Outline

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
        now, wanted = inside[box := box_of(part, grid)], Mask.of_mesh(patch, part).inside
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
    mesh = Outline.of_mask(Mask.of_labels(mask.inside, mask.grid, [1]), None).mesh
    points, kept = mesh.points.copy(), ~findings.covers(mesh.points)
    points[kept] = closest_points(given, points[kept])[0]
    return mesh.at(points), changes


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
    return grid.part(start, tuple((stop - start).astype(int).tolist()))


def box_of(part: Grid, grid: Grid) -> tuple[slice, ...]:
    """Where a part of a grid lies in that grid's [k, j, i] arrays."""
    start: Floats = np.round(grid.indices(part.to_world.offset))[::-1]
    return tuple(slice(int(first), int(first) + size) for first, size in zip(start, part.shape, strict=True))


def _as_voxels(given: Mesh, findings: Findings, voxel: float) -> tuple[Mask, list[Change]]:
    spacing = voxel * findings.scene.unit
    grid = Grid.around(np.r_[given.points, findings.patch.points], spacing, 2 * spacing)
    mask = Mask.of_mesh(given, grid)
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
    opening = grown(np.pad(empty & ~wanted, 1, constant_values=True))[1:-1, 1:-1, 1:-1]
    walls, mouths = (np.bincount(pockets[beside], minlength=count + 1) for beside in (grown(added), opening))
    shut = mouths < _MOUTH * walls
    shut[0] = False
    return np.argwhere(added | shut[pockets])
