"""What a chest CT says about where a lung can be, whatever the shape model says.

Dense disease has the density of muscle, so the CT cannot show it directly. But the CT shows what is *not* lung, and it
shows the ribs, which a healthy lung always reaches. `TissueMap` gives each voxel of about 2 mm one of five classes:

| class          | what it is                                          | what follows                                |
|----------------|-----------------------------------------------------|---------------------------------------------|
| `AERATED_LUNG` | the lungs that `lung_segmentation` finds            | it is not removed from a lung               |
| `SOFT_TISSUE`  | muscle, heart and liver, but also tumour and fluid  | nothing: the shape model decides            |
| `FAT`, `BONE`  | by their density; contrast agent counts as bone     | it is not added, and the lung ends at it    |
| `OTHER_AIR`    | airways, bowel gas, the room, or a tumour's cavity  | only a pocket within the lung can be added  |

`fault_repair` makes two exceptions. Fat, bone or air is added if the repaired lung encloses it completely. And aerated
lung is removed from a structure if another structure of the model receives it, as one lobe does from another.

A structure counts as a whole lung if its volume is over `MIN_WHOLE_LUNG_VOLUME` of the aerated lung on its side. Its
name is not used. So a lobe counts as a whole lung if little else is aerated, and a lung that lacks much aerated tissue
counts as a lobe. Only a whole lung is expected to reach the ribs. The classes apply to both.

`LungEvidence.wall_distances` follows rays outward from the side of a lung that faces the ribs. `fault_detection` uses
it to find tissue between a segmentation and the ribs, and to bring the corrected surface to the ribs. `fault_repair`
uses the classes to decide on single voxels.

Lengths are in mm. Unless a comment gives another origin, the constants were set by trial, on the development scans of
benchmarks/tumours.py.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from scipy.spatial import ConvexHull

from shapemc.arrays import Bools, Floats, Ints
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.ct import WorkingGrid, hounsfield_units
from shapemc.imaging.images import grid_of
from shapemc.imaging.lung_segmentation import LEFT, RIGHT
from shapemc.imaging.masks import Mask
from shapemc.imaging.morphology import Components, blur, bounding_box, box_start, dilate, dilate_one_voxel, erode

SOFT_TISSUE, AERATED_LUNG, FAT, BONE, OTHER_AIR, BEYOND_SCAN = range(6)

# The classes.
MARGIN_AROUND_LUNGS = (120, 80, 80)  # of the map along (superior, posterior, left); disease can hide this much lung
NOISE_BLUR = 1.2  # the standard deviation of the smoothing of the CT
MAX_FAT_HU = -40  # fat has about −100 HU, and fluid and muscle have 0 to 50 HU
MIN_BONE_HU = 150
MAX_SPECK_ML = 0.1  # a smaller piece of fat or bone is noise, or a vessel or a calcification within the disease
MAX_PARTLY_AIR_HU = -300  # a voxel beside one below this may look like fat because it holds some air
ADJACENT_VOXELS = 1.8  # this radius holds the 26 voxels that share a face, an edge or a corner with a voxel
MAX_AIRWAY_HU = -700  # the air in patchy consolidation is mostly denser than this
AIRWAY_WALL = 3.0
MIN_TISSUE_RADIUS = 4.0  # of the ball that must fit into tissue for it to be added
MIN_CAVITY_FRACTION = 0.7  # of a pocket of air that must lie inside the corrected surface for it to belong to the lung

# Recognizing a structure as a lung.
PROBE_DEPTH = 5.0  # the CT is read this far inside the structure's surface
MIN_FRACTION_IN_LUNG = 0.4  # of those places
MIN_WHOLE_LUNG_VOLUME = 0.8  # of the lung that was found in the CT; a smaller structure is taken for a lobe

# The rays to the chest wall.
MAX_MEDIAL_COSINE = 0.3  # a normal that points more towards the midline faces the mediastinum
MAX_DOWNWARD_COSINE = 0.4  # a normal that points more towards the feet faces the diaphragm
SPINE_DEPTH_FRACTION = 0.25  # of the lung's extent from back to front
RAY_START = -6.0  # inside the surface, so that a surface that lies beyond a rib is noticed
RAY_END = 50.0
RAY_STEP = 1.0
WALL_PATCH_RADIUS = 14.0  # ribs are about 25 mm apart, so a patch of this radius nearly always covers one
MAX_PATCH_RAYS = 24
MAX_RIB_DEPTH_IN_HULL = 5.0  # bone that lies deeper inside the hull of the lungs may be contrast agent in the heart
HULL_STRIDE = 4  # voxels


@dataclass(frozen=True, eq=False)
class TissueMap:
    """The tissues in and around the lungs of a chest CT.

    Attributes:
        grid: a grid of about 2 mm in LPS, which covers the lungs and their surroundings.
        classes: [k, j, i] the class of each voxel.
        lungs: [k, j, i] the label RIGHT or LEFT in the aerated lungs, and 0 elsewhere.
    """

    grid: Grid
    classes: Ints
    lungs: Ints

    @classmethod
    def from_ct(cls, ct: sitk.Image, lung_labels: sitk.Image) -> "TissueMap":
        """Return the map of a CT. `lung_labels` is the result of `lung_segmentation.segment` for it."""
        working = WorkingGrid.from_scan(ct)
        hu = hounsfield_units(ct, working)
        block_centres = tuple(
            slice(size // 2, size * count, size) for size, count in zip(working.block_shape, hu.shape, strict=True)
        )
        lungs = working.reorient(sitk.GetArrayViewFromImage(lung_labels))[block_centres]
        box = bounding_box(lungs, (MARGIN_AROUND_LUNGS / working.spacing).astype(int))
        lungs = lungs[box].copy()
        grid = _grid_of_blocks(ct, working).subgrid(box_start(box)[::-1].astype(float), lungs.shape[::-1])
        return cls(grid, _classify(hu[box], lungs > 0, working.spacing), lungs)

    def transformed(self, transform: Affine) -> "TissueMap":
        """Return the map after a reflection or a rigid motion."""
        return TissueMap(Grid(self.grid.size, self.grid.to_world.then(transform)), self.classes, self.lungs)

    def classes_at(self, points: Floats) -> Ints:
        """Return the class of the voxel at each of the (..., 3) points."""
        return self.values_at(self.classes, points, BEYOND_SCAN)

    def values_at(self, values: Ints | Bools, points: Floats, default: int) -> Ints:
        """Return the [k, j, i] values at the (..., 3) points, and `default` for a point outside the grid."""
        return _nearest_values(values, self.grid, points, default)

    @cached_property
    def air_pockets(self) -> Components:
        """The connected pieces of `OTHER_AIR`."""
        return Components(self.classes == OTHER_AIR, self.grid.spacing[::-1])

    def is_between_lungs(self, points: Floats) -> Bools:
        """Return which of the (n, 3) points lie well inside the convex hull of both lungs, as the heart does."""
        planes = self._hull_planes
        return (points @ planes[:, :3].T + planes[:, 3]).max(axis=1) < -MAX_RIB_DEPTH_IN_HULL

    @cached_property
    def _hull_planes(self) -> Floats:
        """(faces, 4) the outward normal and the offset of each face of the lungs' convex hull."""
        voxels = HULL_STRIDE * np.argwhere(self.lungs[::HULL_STRIDE, ::HULL_STRIDE, ::HULL_STRIDE])
        return ConvexHull(self.grid.to_world(voxels[:, ::-1].astype(float)), qhull_options="QJ").equations

    def evidence_for(self, mesh: Mesh, ct: sitk.Image | None = None) -> "LungEvidence | None":
        """Return the evidence about the structure that has this surface, or None if it is no lung or part of one."""
        labels = self.values_at(self.lungs, mesh.points - PROBE_DEPTH * mesh.point_normals, 0)
        label = max((RIGHT, LEFT), key=lambda side: np.count_nonzero(labels == side))
        if np.mean(labels == label) < MIN_FRACTION_IN_LUNG:
            return None
        lung_volume = np.count_nonzero(self.lungs == label) * self.grid.voxel_volume
        is_whole_lung = bool(mesh.volume > MIN_WHOLE_LUNG_VOLUME * lung_volume)
        return LungEvidence(self, "right" if label == RIGHT else "left", is_whole_lung, ct)


@dataclass(frozen=True, eq=False)
class LungEvidence:
    """The CT of one structure that is a lung or a lobe.

    Attributes:
        tissues: the classes of the CT's voxels.
        side: "right" or "left".
        is_whole_lung: false for a lobe, which need not reach the ribs.
        ct: the scan itself, if its densities are to be used by `fluid_and_vessels`. A build leaves it out, because a
            lung that an effusion compresses does not have its own shape there.
    """

    tissues: TissueMap
    side: str
    is_whole_lung: bool
    ct: sitk.Image | None = None

    def must_keep(self, points: Floats) -> Bools:
        """Return which of the (n, 3) points lie in aerated lung."""
        return self.tissues.classes_at(points) == AERATED_LUNG

    def must_not_add(self, points: Floats, corrected_surface: Mesh) -> Bools:
        """Return which of the (n, 3) points lie in fat, bone or air outside the corrected lung, or in a strand between.

        The airways are one connected pocket of air, most of which lies outside the lung. A tumour's cavity lies inside.
        """
        if not len(points):
            return np.zeros(0, bool)
        tissues = self.tissues
        pockets = tissues.air_pockets
        in_lung = Mask.from_mesh(corrected_surface, tissues.grid).inside
        foreign_air = pockets.mask(pockets.means(in_lung) < MIN_CAVITY_FRACTION)

        # Only the voxels within reach of the points matter.
        spacing = tissues.grid.spacing[::-1]
        reach = (AIRWAY_WALL + 2 * MIN_TISSUE_RADIUS + spacing.min()) / spacing + 2
        indices = tissues.grid.indices(points)[:, ::-1]
        start = np.clip(indices.min(axis=0) - reach, 0, np.array(tissues.grid.shape) - 1).astype(int)
        stop = np.maximum(indices.max(axis=0) + reach, start + 1).astype(int)
        box = tuple(map(slice, start, stop))
        classes = tissues.classes[box]
        forbidden = dilate(foreign_air[box], AIRWAY_WALL, spacing) | (classes == FAT) | (classes == BONE)

        # A morphological opening also forbids the thin strands of tissue that run between those voxels.
        # The dilation is one voxel wider than the erosion, which keeps the tissue right beside the ribs.
        cores = erode(~forbidden, MIN_TISSUE_RADIUS, spacing)
        allowed = dilate(cores, MIN_TISSUE_RADIUS + spacing.min(), spacing) & ~forbidden
        allowed |= classes == AERATED_LUNG
        box_grid = tissues.grid.subgrid(start[::-1].astype(float), classes.shape[::-1])
        return _nearest_values(allowed, box_grid, points, 1) == 0

    def faces_mediastinum(self, mesh: Mesh) -> Bools:
        """Return which points of a lung's smooth surface face the midline, and lie in front of the spine."""
        grid = self.tissues.grid
        towards_left = grid.to_world.matrix[:, 0] / grid.spacing[0]  # This holds in a reflected map too.
        medial = towards_left if self.side == "right" else -towards_left
        return (mesh.point_normals @ medial > MAX_MEDIAL_COSINE) & ~_is_beside_spine(mesh)

    def wall_distances(self, mesh: Mesh, wanted: Bools | None = None) -> Floats:
        """Return how far each point of a lung's smooth surface lies inside the chest wall, along its normal, in mm.

        A ray from each point ends at the first bone or fat. A ray between two ribs can run far into the muscles, so
        each point takes the shortest ray of the patch around it. The distance is NaN where the surface faces the
        mediastinum or the diaphragm, and where no ray of the patch ends at a rib. To save time, it is also NaN at
        the points that a (points,) mask `wanted` leaves out.
        """
        distances = np.full(len(mesh.points), np.nan)
        normals = mesh.point_normals
        faces_ribs = ~self.faces_mediastinum(mesh) & (normals[:, 2] > -MAX_DOWNWARD_COSINE)
        measured = faces_ribs if wanted is None else faces_ribs & wanted
        if not self.is_whole_lung or not measured.any():
            return distances

        # The search gives the index len(candidates) for a missing neighbour, which selects the appended value below.
        candidates = np.flatnonzero(faces_ribs)
        tree = kd_tree(mesh.points[candidates])
        _, patches = tree.query(mesh.points[measured], MAX_PATCH_RAYS, distance_upper_bound=WALL_PATCH_RADIUS)
        has_ray = np.bincount(patches.ravel(), minlength=len(candidates) + 1)[:-1] > 0
        ray_lengths = np.full(len(candidates), np.inf)
        ends_at_rib = np.zeros(len(candidates), bool)
        ray_lengths[has_ray], ends_at_rib[has_ray] = self._cast_rays(mesh, candidates[has_ray])

        shortest = np.append(ray_lengths, np.inf)[patches].min(axis=1)
        covers_rib = np.append(ends_at_rib, False)[patches].any(axis=1)
        distances[measured] = np.where(covers_rib, shortest, np.nan)
        return distances

    def _cast_rays(self, mesh: Mesh, indices: Ints) -> tuple[Floats, Bools]:
        """Return the length in mm of the ray from each of these (n,) points, and whether it ends at a rib."""
        origins = mesh.points[indices]
        normals = mesh.point_normals[indices]
        steps = np.arange(RAY_START, RAY_END, RAY_STEP)
        profiles = self.tissues.classes_at(origins[:, None] + steps[:, None] * normals[:, None])
        is_wall = (profiles == BONE) | (profiles == FAT) | (profiles == BEYOND_SCAN)
        first_wall = is_wall.argmax(axis=1)
        ray_lengths = np.where(is_wall.any(axis=1), steps[first_wall], np.inf)
        ends = origins + steps[first_wall, None] * normals
        may_be_heart = self.tissues.is_between_lungs(ends) & ~_is_beside_spine(mesh)[indices]
        return ray_lengths, (self.tissues.classes_at(ends) == BONE) & ~may_be_heart


def _nearest_values(values: Ints | Bools, grid: Grid, points: Floats, default: int) -> Ints:
    """Return the [k, j, i] values of the voxels that hold the (..., 3) points, and `default` outside the grid."""
    to_indices = grid.to_world.inverse()
    coordinates = to_indices.matrix @ points.reshape(-1, 3).T + (to_indices.offset[:, None] + 0.5)
    indices = np.floor(coordinates[::-1]).astype(int)
    is_in_grid = ((indices >= 0) & (indices < np.array(grid.shape)[:, None])).all(axis=0)
    nearest = values.ravel()[np.ravel_multi_index(tuple(indices), grid.shape, mode="clip")]
    return np.where(is_in_grid, nearest, default).reshape(points.shape[:-1])


def _is_beside_spine(mesh: Mesh) -> Bools:
    """Return which points lie at the back of a lung. There the spine is its wall on the medial side."""
    depths = mesh.points[:, 1]
    return depths > depths.max() - SPINE_DEPTH_FRACTION * np.ptp(depths)


def _classify(hu: Floats, lungs: Bools, spacing: Floats) -> Ints:
    """Return the class of each voxel, given its density and the mask of the aerated lungs."""
    smooth = blur(hu, NOISE_BLUR, spacing)
    is_beside_air = dilate(hu < MAX_PARTLY_AIR_HU, ADJACENT_VOXELS, np.ones(3))
    classes = np.full(hu.shape, SOFT_TISSUE, np.uint8)
    for tissue, voxels in ((FAT, (smooth < MAX_FAT_HU) & ~is_beside_air), (BONE, smooth > MIN_BONE_HU)):
        pieces = Components(voxels, spacing)
        classes[pieces.mask(pieces.volumes_ml > MAX_SPECK_ML)] = tissue
    # A voxel between fat and air is a mixture of the two.
    classes[dilate_one_voxel(classes == FAT) & (hu < MAX_FAT_HU)] = FAT
    air = (hu < MAX_AIRWAY_HU) & ~dilate(lungs, AIRWAY_WALL, spacing)
    classes[dilate(air, AIRWAY_WALL, spacing) & (hu < MAX_FAT_HU)] = OTHER_AIR
    classes[lungs] = AERATED_LUNG
    return classes


def _grid_of_blocks(ct: sitk.Image, working: WorkingGrid) -> Grid:
    """Return the grid of an array that has one value for each block of the working grid."""
    scan = grid_of(ct)
    # The map from a block's indices (i, j, k) to the scan's indices (i, j, k). Arrays have these in reverse order.
    matrix = np.zeros((3, 3))
    offset = np.zeros(3)
    size = []
    for working_axis, (array_axis, flip) in enumerate(zip(working.axis_order, working.flips, strict=True)):
        block = working.block_shape[working_axis]
        count = scan.shape[array_axis]
        first_centre = (block - 1) / 2
        matrix[2 - array_axis, 2 - working_axis] = flip.step * block
        offset[2 - array_axis] = first_centre if flip.step > 0 else count - 1 - first_centre
        size.append(int(count // block))
    return Grid(tuple(size[::-1]), Affine(matrix, offset).then(scan.to_world))
