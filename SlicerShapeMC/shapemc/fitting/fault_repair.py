"""Repair of the faults that `fault_detection` found, in a label map or in a mesh.

For each fault, `_voxels_to_change` selects a voxel if all of these hold:

1. The segmentation and the corrected surface disagree about it, in the fault's direction. For a dent, the voxel is
   outside the segmentation and inside the corrected surface. For a leak it is the reverse.
2. It lies in the fault's volume, or within the margin around that (`REGION_MARGIN`).
3. It belongs to a connected piece of such voxels that has at least 5% of the size of the largest piece.

For a dent, the empty pockets that the new voxels would enclose, or nearly enclose, are selected too.

`repair_image` then writes the selected voxels to the label map:

4. Leaks are erased first.
5. If an erased leak mostly borders on another structure of the model, that structure gets its voxels.
6. Dents are filled with the nearest label of their structure. A voxel that has another label keeps it.

No other voxel changes. A mesh with faults is converted to fine voxels, repaired by rules 1 to 3, and converted back.
The constants were set by trial, on the development cases of benchmarks/correction.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.fitting.fault_detection import CandidateRegion, DetectedFaults
from shapemc.geometry.closest_points import closest_points, kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import dilate_one_voxel
from shapemc.imaging.surfaces import StructureSurface

MIN_PIECE_FRACTION = 0.05  # of the largest piece; smaller pieces are slivers between two nearly equal surfaces
MAX_POCKET_OPENING = 0.5  # a pocket is filled if its opening is below this fraction of its contact with the filling
MIN_NEIGHBOUR_CONTACT = 0.5  # the fraction of a leak's outer boundary that another structure must touch to receive it

# The size of the voxels to which a mesh is converted, in landmark spacings.
MESH_VOXEL_SIZE = 0.15
ESTIMATE_VOXEL_SIZE = 0.3  # if only the volume of the dents is needed

# These save time when labels are looked up.
BOUNDARY_STRIDE = 2  # a structure's boundary is searched at every second voxel along each axis
LABEL_BLOCK_SIZE = 3  # new voxels in the same block of 3 × 3 × 3 voxels get the same label
LAYER_STRIDE = 7  # every seventh voxel of a structure is read to find its labels in a layer

FACE_NEIGHBOURS = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


@dataclass(frozen=True, eq=False)
class VoxelChange:
    """The voxels that the repair of one fault adds to a structure or, if the fault is a leak, removes from it.

    Attributes:
        fault: the fault.
        voxels: (n, 3) indices [k, j, i] into the grid.
        grid: the grid on which the repair was made.
    """

    fault: CandidateRegion
    voxels: Ints
    grid: Grid

    @property
    def volume(self) -> float:
        """The volume of the voxels in mm³."""
        return len(self.voxels) * self.grid.voxel_volume


class RepairedCase(NamedTuple):
    """A case after the repair.

    Attributes:
        meshes: the surface of each structure.
        changes: what was changed for each fault.
        volume: the volume of all structures in mm³.
    """

    meshes: list[Mesh]
    changes: list[VoxelChange]
    volume: float


def repair_image(
    image: sitk.Image, masks: Sequence[Mask], meshes: Sequence[Mesh], detections: Sequence[DetectedFaults]
) -> RepairedCase:
    """Repair the faults in a label map, in place. Other labels, other layers and the segments' names stay as they are.

    `masks`, `meshes` and `detections` hold the voxels, the surface and the faults of each structure of the model.
    """
    if not any(detection.faults for detection in detections):
        return RepairedCase(list(meshes), [], sum(mask.volume for mask in masks))

    # All work is done in the part of the image that holds the structures and their corrected surfaces.
    extremes = [detection.corrected_surface.points for detection in detections]
    extremes += [mask.grid.corners() for mask in masks]
    grid = _subgrid_around(np.vstack(extremes), grid_of(image))
    box = _array_slices(grid, grid_of(image))
    structure_voxels = [_mask_on_grid(mask, grid) for mask in masks]
    planned = _plan_changes(structure_voxels, grid, detections)

    labels = sitk.GetArrayViewFromImage(image)[box].copy()
    changed_structures = {structure for structure, _ in planned}
    writers = {structure: _LabelWriter(labels, masks[structure], grid) for structure in changed_structures}
    changes = []
    for structure, change in planned:
        writer = writers[structure]
        written = writer.erase(change.voxels) if change.fault.is_leak else writer.fill(change.voxels)
        structure_voxels[structure][tuple(written.T)] = not change.fault.is_leak
        changes.append(replace(change, voxels=written))
    _paste(image, box, image_from_array(grid, labels))

    new_masks = list(masks)
    new_meshes = list(meshes)
    for structure in changed_structures:
        new_masks[structure] = Mask.from_labels(structure_voxels[structure], grid, [1])
        new_meshes[structure] = StructureSurface.from_mask(new_masks[structure], None).mesh
    return RepairedCase(new_meshes, changes, sum(mask.volume for mask in new_masks))


def repair_meshes(meshes: Sequence[Mesh], detections: Sequence[DetectedFaults]) -> RepairedCase:
    """Repair the faults in the closed mesh of each structure.

    A mesh without faults is returned as it is. Any other gets new points. Outside the faults, those lie on the old
    surface.
    """
    new_meshes = []
    changes = []
    for mesh, detection in zip(meshes, detections, strict=True):
        if not detection.faults:
            new_meshes.append(mesh)
            continue
        mask, mesh_changes = _voxelize_and_repair(mesh, detection, MESH_VOXEL_SIZE)
        repaired = StructureSurface.from_mask(Mask.from_labels(mask.inside, mask.grid, [1]), None).mesh
        points = repaired.points.copy()
        is_healthy = ~detection.contains(points)
        points[is_healthy], _ = closest_points(mesh, points[is_healthy])
        new_meshes.append(repaired.with_points(points))
        changes += mesh_changes
    return RepairedCase(new_meshes, changes, sum(mesh.volume for mesh in new_meshes))


def dent_volume(mesh: Mesh, detection: DetectedFaults) -> float:
    """Return the volume in mm³ that filling the dents of a closed mesh would add."""
    dents = detection.without_leaks()
    if not dents.faults:
        return 0.0
    _, changes = _voxelize_and_repair(mesh, dents, ESTIMATE_VOXEL_SIZE)
    return sum(change.volume for change in changes)


def _voxelize_and_repair(mesh: Mesh, detection: DetectedFaults, voxel_size: float) -> tuple[Mask, list[VoxelChange]]:
    """Return the repaired mask of a closed mesh, and the changes. `voxel_size` is in landmark spacings."""
    spacing = voxel_size * detection.problem.spacing
    grid = Grid.around(np.concatenate([mesh.points, detection.corrected_surface.points]), spacing, 2 * spacing)
    mask = Mask.from_mesh(mesh, grid)
    return mask, _repair_mask(mask.inside, grid, detection)


# Rules 1 to 3: which voxels change.


def _repair_mask(inside: Bools, grid: Grid, detection: DetectedFaults) -> list[VoxelChange]:
    """Repair one structure's [k, j, i] voxels `inside` in place, fault by fault, and return the changes."""
    changes = []
    for fault in detection.faults:
        bounds = Grid.around(fault.volume.bounding_box(detection.margin), 1.0, 0).corners()
        local_grid = _subgrid_around(bounds, grid)
        box = _array_slices(local_grid, grid)
        local_voxels = _voxels_to_change(inside[box], local_grid, fault, detection)
        voxels = local_voxels + [axis.start for axis in box]
        inside[tuple(voxels.T)] = not fault.is_leak
        changes.append(VoxelChange(fault, voxels, grid))
    return changes


def _voxels_to_change(segmented: Bools, grid: Grid, fault: CandidateRegion, detection: DetectedFaults) -> Ints:
    """Return the (n, 3) indices [k, j, i] of the voxels to add for a dent, or to remove for a leak."""
    corrected = Mask.from_mesh(detection.corrected_surface, grid).inside
    disagreement = segmented & ~corrected if fault.is_leak else corrected & ~segmented
    voxels: Ints = np.argwhere(disagreement)
    positions = grid.to_world(voxels[:, ::-1].astype(float))
    voxels = voxels[fault.volume.contains(positions, detection.margin)]
    voxels = _without_small_pieces(voxels, grid.shape)
    if fault.is_leak:
        return voxels
    return _with_enclosed_pockets(voxels, segmented, corrected)


def _without_small_pieces(voxels: Ints, shape: tuple[int, ...]) -> Ints:
    """Return those of the (n, 3) voxels whose connected piece has at least `MIN_PIECE_FRACTION` of the largest size."""
    selected = np.zeros(shape, bool)
    selected[tuple(voxels.T)] = True
    piece_labels, _ = ndimage.label(selected)
    pieces = piece_labels[tuple(voxels.T)]
    sizes = np.bincount(pieces, minlength=1)
    return voxels[sizes[pieces] >= MIN_PIECE_FRACTION * sizes.max()]


def _with_enclosed_pockets(voxels: Ints, segmented: Bools, corrected: Bools) -> Ints:
    """Return the (n, 3) voxels that fill a dent, together with the pockets that they would enclose or nearly enclose.

    A pocket is a connected set of voxels that lie inside the corrected surface and would still be empty.
    """
    filling = np.zeros_like(segmented)
    filling[tuple(voxels.T)] = True
    empty = ~(segmented | filling)
    pockets, count = ndimage.label(empty & corrected)

    # Everything beyond the array counts as the outside too.
    outside = np.pad(empty & ~corrected, 1, constant_values=True)
    next_to_outside = dilate_one_voxel(outside)[1:-1, 1:-1, 1:-1]
    opening_sizes = np.bincount(pockets[next_to_outside], minlength=count + 1)
    contact_sizes = np.bincount(pockets[dilate_one_voxel(filling)], minlength=count + 1)
    is_enclosed = opening_sizes < MAX_POCKET_OPENING * contact_sizes
    is_enclosed[0] = False  # The label 0 is the background, and not a pocket.
    return np.argwhere(filling | is_enclosed[pockets])


# Rules 4 to 6: how the changes are written to a label map.


def _plan_changes(
    structure_voxels: list[Bools], grid: Grid, detections: Sequence[DetectedFaults]
) -> list[tuple[int, VoxelChange]]:
    """Return all changes in the order in which to write them, each with the number of its structure.

    Leaks come first, because a leak may occupy the voxels that a neighbouring structure lacks.
    """
    leaks = []
    transfers = []
    dents = []
    for structure, detection in enumerate(detections):
        for change in _repair_mask(structure_voxels[structure].copy(), grid, detection):
            if not change.fault.is_leak:
                dents.append((structure, change))
                continue
            leaks.append((structure, change))
            # A leak of one lobe into the next is also a dent of that lobe. Erasing it alone would leave a hole.
            for neighbour in _surrounding_structures(change.voxels, structure, structure_voxels):
                transfers.append((neighbour, replace(change, fault=replace(change.fault, is_leak=False))))
    return leaks + transfers + dents


def _surrounding_structures(leak: Ints, own_structure: int, structure_voxels: list[Bools]) -> list[int]:
    """Return the numbers of the structures that touch most of the outer boundary of a leak's (n, 3) voxels."""
    last_index = np.array(structure_voxels[own_structure].shape) - 1
    neighbours = (leak[:, None] + FACE_NEIGHBOURS).reshape(-1, 3).clip(0, last_index)
    boundary = neighbours[~structure_voxels[own_structure][tuple(neighbours.T)]]
    contacts = [np.count_nonzero(inside[tuple(boundary.T)]) for inside in structure_voxels]
    return [structure for structure, contact in enumerate(contacts) if contact > MIN_NEIGHBOUR_CONTACT * len(boundary)]


class _LabelWriter:
    """Changes the voxels of one structure in a label array, in place.

    A structure can consist of several labels, as a lung consists of lobes. The array is indexed [k, j, i], or
    [k, j, i, layer] for a Slicer segmentation with overlapping segments. New voxels go to the *main layer*, which is
    the one that matches the structure best.
    """

    def __init__(self, labels: NDArray[Any], mask: Mask, grid: Grid) -> None:
        self._grid = grid
        layers = np.moveaxis(labels.reshape(*grid.shape, -1), 3, 0)
        box = _array_slices(mask.grid, grid)

        # These are the layers, each with the labels that belong to this structure alone.
        self._own_labels = []
        self._main_layer = layers[0]
        if len(layers) > 1:
            agreements = []
            for layer in layers:
                own_labels, agreement = _labels_within_mask(layer[box], mask.inside)
                self._own_labels.append((layer, own_labels))
                agreements.append(agreement)
            self._main_layer = layers[np.argmax(agreements)]

        # The label nearest to a new voxel is always on the structure's boundary, so only that is searched.
        coarse = (slice(None, None, BOUNDARY_STRIDE),) * 3
        labelled = mask.inside[coarse] & (self._main_layer[box][coarse] > 0)
        next_to_outside = dilate_one_voxel(~np.pad(labelled, 1))[1:-1, 1:-1, 1:-1]
        boundary = BOUNDARY_STRIDE * np.argwhere(labelled & next_to_outside) + [axis.start for axis in box]
        self._boundary_tree = kd_tree(boundary * grid.spacing[::-1])
        self._boundary_labels = self._main_layer[tuple(boundary.T)]

    def erase(self, voxels: Ints) -> Ints:
        """Remove the (n, 3) voxels from the structure in every layer, and return them."""
        index = tuple(voxels.T)
        self._main_layer[index] = 0
        for layer, own_labels in self._own_labels:
            layer[index] = np.where(np.isin(layer[index], own_labels), 0, layer[index])
        return voxels

    def fill(self, voxels: Ints) -> Ints:
        """Give the structure's nearest label to those of the (n, 3) voxels that have no label, and return those."""
        empty = voxels[self._main_layer[tuple(voxels.T)] == 0]
        blocks = np.ravel_multi_index((empty // LABEL_BLOCK_SIZE).T, self._grid.shape)
        _, first_of_block, block_of_voxel = np.unique(blocks, return_index=True, return_inverse=True)
        # An approximate search is enough: the result is at most twice as far away as the nearest boundary voxel.
        _, nearest = self._boundary_tree.query(empty[first_of_block] * self._grid.spacing[::-1], eps=1)
        self._main_layer[tuple(empty.T)] = self._boundary_labels[nearest][block_of_voxel]
        return empty


def _labels_within_mask(layer: NDArray[Any], inside: Bools) -> tuple[list[Any], float]:
    """Return the labels of a layer that occur only inside the mask, and how well the layer agrees with the mask.

    The agreement counts the mask's labelled voxels: 1.5 for each with one of those labels, and 0.5 for any other.
    """
    labels, counts = np.unique(layer[inside][::LAYER_STRIDE], return_counts=True)
    labels_outside = np.where(inside, 0, layer)
    own_labels = [label for label in labels[labels > 0] if not (labels_outside == label).any()]
    agreement = counts[labels > 0].sum() / 2 + counts[np.isin(labels, own_labels)].sum()
    return own_labels, float(agreement)


def _paste(image: sitk.Image, box: tuple[slice, ...], part: sitk.Image) -> None:
    """Overwrite the [k, j, i] box of the image with `part`, and keep the image's metadata."""
    metadata = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    image[box[::-1]] = part
    # Slicer crops each segment to the extent that the file states, and a filled dent may lie outside the old extent.
    whole_extent = " ".join(f"0 {size - 1}" for size in image.GetSize())
    for key, value in metadata.items():
        image.SetMetaData(key, whole_extent if key.endswith("_Extent") else value)


def _subgrid_around(points: Floats, grid: Grid) -> Grid:
    """Return the part of the grid that holds the (n, 3) points and one more voxel on each side. It is never empty."""
    indices = grid.indices(points)
    size = np.array(grid.size)
    start = np.clip(np.floor(indices.min(axis=0)) - 1, 0, size - 1)
    stop = np.clip(np.ceil(indices.max(axis=0)) + 2, start + 1, size)
    return grid.subgrid(start, tuple((stop - start).astype(int).tolist()))


def _array_slices(subgrid: Grid, grid: Grid) -> tuple[slice, ...]:
    """Return the slices that select a subgrid's voxels from a [k, j, i] array on the whole grid."""
    starts: Floats = np.round(grid.indices(subgrid.to_world.offset))[::-1]
    return tuple(slice(int(start), int(start) + size) for start, size in zip(starts, subgrid.shape, strict=True))


def _mask_on_grid(mask: Mask, grid: Grid) -> Bools:
    """Return the [k, j, i] voxels of the mask on a larger grid, of which the mask's grid is a part."""
    inside = np.zeros(grid.shape, bool)
    inside[_array_slices(mask.grid, grid)] = mask.inside
    return inside
