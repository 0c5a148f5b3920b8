"""Which voxels change in each region that `fault_detection` found, and how they are written to a label map or a mesh.

`_voxels_to_change` selects a voxel of a region if all of these hold:

1. The segmentation and the corrected surface disagree about it, in the region's direction. For a dent, the voxel is
   outside the segmentation and inside the corrected surface. For a leak it is the reverse.
2. It lies in the region's volume, or within the margin around that (`REGION_MARGIN`).
3. The CT, if there is one, allows it (see `ct_evidence`). A dent takes no fat, no bone, and no air that belongs to an
   airway or the bowel, nor the thin strands of tissue between these. A leak takes no aerated lung, unless that goes
   to another structure of the model by rule 7.
4. Its connected piece of such voxels touches the segmentation, and has over 5% of the size of the largest piece.

For a dent, the empty pockets that the new voxels would enclose are selected too, even if rule 3 forbids them.
Then the CT may overrule the verdict:

5. If rule 3 forbade any voxel, the voxels that are left after rule 4 are counted, with the pockets. If they are fewer
   than half of those that passed rule 2, a fault becomes a suggestion, and a suggestion is dropped.
   The part of a dent that looks like a pleural effusion or a vessel becomes a suggestion of its own (see
   `fluid_and_vessels`). So one region can give up to three changes.

The voxels of all regions are selected in advance, so that each can be reviewed. `Repair.apply` then writes those of the
chosen regions, which by default are the faults:

6. Leaks are erased first.
7. If a leak mostly borders on another structure of the model, that structure gets its voxels.
8. Dents are filled with the nearest label of their structure. A voxel that has another label keeps it.
   Faults are filled before suggestions, so a voxel that both would fill belongs to the fault.

No other voxel changes. A mesh is converted to fine voxels, repaired by rules 1 to 5, and converted back.
The constants were set by trial, on the development cases of benchmarks/correction.py and benchmarks/tumours.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints
from shapemc.fitting.ct_evidence import LungEvidence
from shapemc.fitting.fault_detection import Detection, Region
from shapemc.fitting.fluid_and_vessels import find_fluid_and_vessels
from shapemc.geometry.closest_points import closest_points, kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import copy_image, grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import dilate_one_voxel
from shapemc.imaging.surfaces import StructureSurface

MIN_PIECE_FRACTION = 0.05  # of the largest piece; smaller pieces are slivers between two nearly equal surfaces
MAX_POCKET_OPENING = 0.5  # a pocket is filled if its opening is below this fraction of its contact with the filling
MIN_ALLOWED_FRACTION = 0.5  # of a region's voxels (rule 5)
MIN_LUNG_FRACTION = 0.25  # of a dent, that must be left beside its fluid and vessels for it to be split
MIN_NEIGHBOUR_CONTACT = 0.5  # the fraction of a leak's outer boundary that another structure must touch to receive it

# The size of the voxels to which a mesh is converted, in landmark spacings.
MESH_VOXEL_SIZE = 0.15

# These save time when labels are looked up.
BOUNDARY_STRIDE = 2  # a structure's boundary is searched at every second voxel along each axis
LABEL_BLOCK_SIZE = 3  # new voxels in the same block of 3 × 3 × 3 voxels get the same label
LAYER_STRIDE = 7  # every seventh voxel of a structure is read to find its labels in a layer

FACE_NEIGHBOURS = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


@dataclass(frozen=True, eq=False)
class VoxelChange:
    """The voxels that the repair of one region adds to a structure or, if the region is a leak, removes from it.

    Attributes:
        structure: the number of the structure.
        region: the region.
        voxels: (n, 3) indices [k, j, i] into the grid.
        grid: the grid on which the repair is made.
        is_fault: whether the change is made without asking. This is the region's verdict after rule 5.
        receiver: the number of the structure that gets the voxels of a leak, if any does.
        resembles: `EFFUSION` or `VESSEL` if the CT suggests that the voxels are that, and otherwise "".
    """

    structure: int
    region: Region
    voxels: Ints
    grid: Grid
    is_fault: bool
    receiver: int | None = None
    resembles: str = ""

    @property
    def is_leak(self) -> bool:
        return self.region.extent.is_leak

    @property
    def volume(self) -> float:
        """The volume of the voxels in mm³."""
        return len(self.voxels) * self.grid.voxel_volume

    @property
    def points(self) -> Floats:
        """The (n, 3) centres of the voxels in LPS mm."""
        return self.grid.to_world(self.voxels[:, ::-1].astype(float))


class RepairedCase(NamedTuple):
    """A case after the chosen changes.

    Attributes:
        meshes: the surface of each structure.
        labels: the label map, if the case has one.
        detections: for each structure. Their faults are exactly the regions that were changed.
        volume: of all structures, in mm³.
        added: the mm³ that were added to structures.
        removed: the mm³ that were removed from structures.
    """

    meshes: list[Mesh]
    labels: sitk.Image | None
    detections: list[Detection]
    volume: float
    added: float
    removed: float


@dataclass(frozen=True, eq=False)
class Repair:
    """A case, and all the changes that can be made to it. The case itself is never changed.

    Attributes:
        meshes: the surface of each structure.
        labels: the label map, or None for a case that is a mesh.
        masks: the voxels of each structure. In a case that is a mesh, a structure without regions has none.
        detections: the result of the search in each structure.
        changes: those in which any voxel would change, the largest first.
    """

    meshes: Sequence[Mesh]
    labels: sitk.Image | None
    masks: dict[int, Mask]
    detections: Sequence[Detection]
    changes: list[VoxelChange]

    @classmethod
    def of_image(
        cls,
        labels: sitk.Image,
        masks: Sequence[Mask],
        meshes: Sequence[Mesh],
        detections: Sequence[Detection],
        evidence: Sequence[LungEvidence | None],
    ) -> "Repair":
        """Plan the repair of a label map. Each sequence has one item for each structure of the model."""
        changes = []
        if any(detection.regions for detection in detections):
            # All work is done in the part of the image that holds the structures and their corrected surfaces.
            extremes = [region.corrected_surface.points for detection in detections for region in detection.regions]
            extremes += [mask.grid.corners() for mask in masks]
            grid = _subgrid_around(np.vstack(extremes), grid_of(labels))
            structures = {number: _mask_on_grid(mask, grid) for number, mask in enumerate(masks)}
            for number, (detection, lung) in enumerate(zip(detections, evidence, strict=True)):
                changes += _plan_changes(number, structures, grid, detection, lung)
            # A trial on a copy finds the voxels of dents that have another label, and so cannot change.
            changes = _write_changes(_labels_on_grid(labels, grid), masks, changes)
        return cls(meshes, labels, dict(enumerate(masks)), detections, _largest_first(changes))

    @classmethod
    def of_meshes(
        cls,
        meshes: Sequence[Mesh],
        detections: Sequence[Detection],
        evidence: Sequence[LungEvidence | None],
        voxel_size: float = MESH_VOXEL_SIZE,
    ) -> "Repair":
        """Plan the repair of one closed mesh for each structure. `voxel_size` is in landmark spacings."""
        masks = {}
        changes = []
        for number, (mesh, detection, lung) in enumerate(zip(meshes, detections, evidence, strict=True)):
            if detection.regions:
                spacing = voxel_size * detection.spacing
                surfaces = [mesh, *(region.corrected_surface for region in detection.regions)]
                extremes = np.concatenate([surface.points for surface in surfaces])
                grid = Grid.around(extremes, spacing, 2 * spacing)
                masks[number] = Mask.from_mesh(mesh, grid)
                changes += _plan_changes(number, {number: masks[number].inside}, grid, detection, lung)
        return cls(meshes, None, masks, detections, _largest_first(changes))

    @property
    def faults(self) -> list[VoxelChange]:
        """The changes that are made without asking."""
        return [change for change in self.changes if change.is_fault]

    def detections_with(self, chosen: Sequence[VoxelChange]) -> list[Detection]:
        """Return the detections in which exactly the regions of the chosen changes are faults."""
        return [detection.with_faults([change.region for change in chosen]) for detection in self.detections]

    def mask_after(self, structure: int, changes: Sequence[VoxelChange]) -> Mask:
        """Return the voxels of a structure after the changes. At least one of them must concern that structure."""
        own_changes = [change for change in changes if structure in (change.structure, change.receiver)]
        grid = own_changes[0].grid
        inside = _mask_on_grid(self.masks[structure], grid)
        for change in own_changes:
            inside[tuple(change.voxels.T)] = not change.is_leak or change.receiver == structure
        return Mask.from_labels(inside, grid, [1])

    def apply(self, chosen: Sequence[VoxelChange]) -> RepairedCase:
        """Return the case with the chosen changes.

        In a label map, other labels, other layers and the segments' names stay as they are. A mesh that changes gets
        new points. Outside the changed regions, those lie on the old surface.
        """
        labels = self.labels
        if labels is not None and chosen:
            grid = chosen[0].grid
            part = _labels_on_grid(labels, grid)
            chosen = _write_changes(part, list(self.masks.values()), chosen)
            labels = copy_image(labels)
            _paste(labels, _array_slices(grid, grid_of(labels)), image_from_array(grid, part))

        detections = self.detections_with(chosen)
        meshes = list(self.meshes)
        masks = dict(self.masks)
        for structure in _changed_structures(chosen):
            masks[structure] = self.mask_after(structure, chosen)
            meshes[structure] = StructureSurface.from_mask(masks[structure], None).mesh
            if labels is None:
                points = meshes[structure].points.copy()
                is_unchanged = ~detections[structure].contains(points)
                points[is_unchanged], _ = closest_points(self.meshes[structure], points[is_unchanged])
                meshes[structure] = meshes[structure].with_points(points)
        return RepairedCase(
            meshes=meshes,
            labels=labels,
            detections=detections,
            volume=sum(shape.volume for shape in (meshes if labels is None else masks.values())),
            added=sum(change.volume for change in chosen if not change.is_leak or change.receiver is not None),
            removed=sum(change.volume for change in chosen if change.is_leak),
        )


def _largest_first(changes: list[VoxelChange]) -> list[VoxelChange]:
    return sorted((change for change in changes if len(change.voxels)), key=lambda change: -change.volume)


def _changed_structures(changes: Sequence[VoxelChange]) -> set[int]:
    receivers = {change.receiver for change in changes if change.receiver is not None}
    return receivers | {change.structure for change in changes}


# Rules 1 to 5: which voxels change.


def _plan_changes(
    structure: int, structures: dict[int, Bools], grid: Grid, detection: Detection, lung: LungEvidence | None
) -> list[VoxelChange]:
    """Return the changes for the regions of one structure. `structures` holds [k, j, i] masks on the grid."""
    changes = []
    inside = structures[structure].copy()  # Each change is made in this copy, so that no two share a voxel.
    for region in sorted(detection.regions, key=lambda region: region.verdict, reverse=True):
        change = _voxels_to_change(structure, inside, structures, grid, region, detection, lung)
        changes += [change] if lung is None or change.is_leak else _split_off_fluid_and_vessels(change, inside, lung)
        inside[tuple(change.voxels.T)] = not change.is_leak
    return changes


def _split_off_fluid_and_vessels(dent: VoxelChange, inside: Bools, lung: LungEvidence) -> list[VoxelChange]:
    """Return the dent without the parts that are probably not lung, and a suggestion for each kind of such parts.

    `inside` holds the present [k, j, i] voxels of the structure.
    """
    parts = find_fluid_and_vessels(dent.points, dent.region.corrected_surface, lung)
    if not parts:
        return [dent]
    is_doubted = np.any(list(parts.values()), axis=0)
    kept = np.zeros_like(inside)
    if np.mean(~is_doubted) > MIN_LUNG_FRACTION:
        kept[tuple(_without_stray_pieces(dent.voxels[~is_doubted], inside).T)] = True
    is_kept = kept[tuple(dent.voxels.T)]

    # The other voxels are the rim of the effusion or the vessel, so they go with the larger of those.
    largest = max(parts, key=lambda tissue: np.count_nonzero(parts[tissue]))
    parts[largest] |= ~is_doubted & ~is_kept
    changes = [replace(dent, voxels=dent.voxels[is_kept])]
    for tissue, is_tissue in parts.items():
        changes.append(replace(dent, voxels=dent.voxels[is_tissue], is_fault=False, resembles=tissue))
    return [change for change in changes if len(change.voxels)]


def _voxels_to_change(
    structure: int,
    inside: Bools,
    structures: dict[int, Bools],
    grid: Grid,
    region: Region,
    detection: Detection,
    lung: LungEvidence | None,
) -> VoxelChange:
    """Apply rules 1 to 5 to one region of the structure whose present [k, j, i] voxels are `inside`."""
    extent = region.extent
    local_grid = _subgrid_around(Grid.around(extent.volume.bounding_box(detection.margin), 1.0, 0).corners(), grid)
    box = _array_slices(local_grid, grid)
    box_start = np.array([axis.start for axis in box])
    segmented = inside[box]
    corrected = Mask.from_mesh(region.corrected_surface, local_grid).inside

    # Rule 1.
    voxels: Ints = np.argwhere(segmented & ~corrected if extent.is_leak else corrected & ~segmented)
    positions = local_grid.to_world(voxels[:, ::-1].astype(float))

    # Rule 2.
    in_region = extent.volume.contains(positions, detection.margin)
    voxels = voxels[in_region]
    positions = positions[in_region]
    proposed_count = len(voxels)

    # Rule 3.
    receiver = _surrounding_structure(voxels + box_start, structure, structures) if extent.is_leak else None
    if lung is None or receiver is not None:
        is_forbidden = np.zeros(len(voxels), bool)
    elif extent.is_leak:
        is_forbidden = lung.must_keep(positions)
    else:
        is_forbidden = lung.must_not_add(positions, region.corrected_surface)
    voxels = voxels[~is_forbidden]

    # Rule 4.
    voxels = _without_stray_pieces(voxels, segmented)
    if not extent.is_leak:
        # With a CT, a pocket that has an opening is the fat or the airway that rule 3 has just left out.
        voxels = _with_enclosed_pockets(voxels, segmented, corrected, MAX_POCKET_OPENING if lung is None else 0)

    # Rule 5.
    is_contradicted = is_forbidden.any() and len(voxels) < MIN_ALLOWED_FRACTION * proposed_count
    if is_contradicted and not region.verdict.is_fault:
        voxels = voxels[:0]
    is_fault = region.verdict.is_fault and not is_contradicted
    return VoxelChange(structure, region, voxels + box_start, grid, is_fault, receiver)


def _without_stray_pieces(voxels: Ints, segmented: Bools) -> Ints:
    """Return those of the (n, 3) voxels whose connected piece touches the segmentation and is not very small."""
    selected = np.zeros_like(segmented)
    selected[tuple(voxels.T)] = True
    piece_labels, count = ndimage.label(selected)
    pieces = piece_labels[tuple(voxels.T)]
    touches = np.bincount(piece_labels[dilate_one_voxel(segmented)], minlength=count + 1) > 0
    sizes = np.bincount(pieces, minlength=count + 1) * touches
    return voxels[sizes[pieces] > MIN_PIECE_FRACTION * sizes.max()]


def _with_enclosed_pockets(voxels: Ints, segmented: Bools, corrected: Bools, max_opening: float) -> Ints:
    """Return the (n, 3) voxels that fill a dent, together with the pockets that they would enclose.

    A pocket is a connected set of voxels that lie inside the corrected surface and would still be empty. It counts
    as enclosed if its opening is at most `max_opening` times its contact with the filling.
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
    is_enclosed = (contact_sizes > 0) & (opening_sizes <= max_opening * contact_sizes)
    is_enclosed[0] = False  # The label 0 is the background, and not a pocket.
    return np.argwhere(filling | is_enclosed[pockets])


def _surrounding_structure(leak: Ints, own_structure: int, structures: dict[int, Bools]) -> int | None:
    """Return the number of the structure that touches most of the outer boundary of a leak's (n, 3) voxels, if any."""
    if len(structures) == 1:
        return None
    last_index = np.array(structures[own_structure].shape) - 1
    neighbours = (leak[:, None] + FACE_NEIGHBOURS).reshape(-1, 3).clip(0, last_index)
    boundary = neighbours[~structures[own_structure][tuple(neighbours.T)]]
    for structure, inside in structures.items():
        if np.count_nonzero(inside[tuple(boundary.T)]) > MIN_NEIGHBOUR_CONTACT * len(boundary):
            return structure
    return None


# Rules 6 to 8: how the changes are written to a label map.


def _write_changes(labels: NDArray[Any], masks: Sequence[Mask], changes: Sequence[VoxelChange]) -> list[VoxelChange]:
    """Write the changes into the array of labels on their grid, and return them with the voxels that did change."""
    writers = {number: _LabelWriter(labels, masks[number], changes[0].grid) for number in _changed_structures(changes)}
    # Leaks come first, because a leak may occupy the voxels that a neighbouring structure lacks.
    leaks = [change for change in changes if change.is_leak]
    for leak in leaks:
        writers[leak.structure].erase(leak.voxels)
        if leak.receiver is not None:
            writers[leak.receiver].fill(leak.voxels)
    dents = sorted((change for change in changes if not change.is_leak), key=lambda dent: not dent.is_fault)
    return leaks + [replace(dent, voxels=writers[dent.structure].fill(dent.voxels)) for dent in dents]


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

    def erase(self, voxels: Ints) -> None:
        """Remove the (n, 3) voxels from the structure in every layer."""
        index = tuple(voxels.T)
        self._main_layer[index] = 0
        for layer, own_labels in self._own_labels:
            layer[index] = np.where(np.isin(layer[index], own_labels), 0, layer[index])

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


def _labels_on_grid(image: sitk.Image, subgrid: Grid) -> NDArray[Any]:
    """Return a copy of the [k, j, i] or [k, j, i, layer] labels on a part of the image's grid."""
    return sitk.GetArrayViewFromImage(image)[_array_slices(subgrid, grid_of(image))].copy()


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
