"""The phases of a breath: the lungs' surfaces at one moment, and the CT prepared for registration.

Registration compares two CTs through two images, which are cropped to a box around the lungs:

- The air fraction is 1 for air, and 0 for fat and everything denser. It shows the vessels and the edge of the lungs.
  The chest wall is invisible in it, so the lungs can slide along the ribs.
- The tissue image shows fat, muscle and bone, and gives the motion of the body around the lungs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import Bools, Floats
from shapemc.cases.reader import Case, ReadSettings
from shapemc.cases.structures import Labels, Selection, StructureNames
from shapemc.geometry.affine import Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, gaussian_matrix
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface
from shapemc.registration.surface_samples import SurfaceSamples

LandmarkPairs = tuple[Floats, Floats]
"""(n, 3) points in one phase, and the (n, 3) corresponding points in another phase, in LPS mm."""

MM3_PER_LITRE = 1e6
AIR_HU = -1000  # by the definition of the Hounsfield scale
STORED_HU_OFFSET = 1024  # the usual offset of CTs that are stored without negative values

# The settings below were set by trial, on the simulated breaths of benchmarks/motion_registration.py.
SURFACE_SAMPLES = 6000  # on each lung
SOFT_TISSUE_HU = -150.0  # fat, muscle and bone all count as this value, so that the ribs do not hold the lungs back
MAX_AIR_FRACTION = 1.2  # noise takes voxels above 1, and padding values far above it
TISSUE_WINDOW = (-300.0, 500.0)  # HU, the values that are 0 and 1 in the tissue image
MAX_LUNG_MEDIAN_HU = -100  # lungs with a higher median are taken to be stored with the offset
LUNG_SAMPLE_DEPTH = 8.0  # mm below the surface of the lungs, where that median is measured
AIR_MARGIN = 12.0  # mm around the lungs
TISSUE_MARGIN = 35.0  # mm around the lungs
AIR_VOXEL_SIZE = 1.5  # mm, the smallest voxels at which the lungs are registered
TISSUE_VOXEL_SIZE = 3.0  # mm, the same for the body around the lungs
MAX_OVERSAMPLING = 1.2  # a CT whose voxels are smaller than those by more than this factor is downsampled when read
READING_BLUR = 0.4  # the standard deviation of the Gaussian for that downsampling, in new voxels
LEVEL_BLUR = 0.6  # the same for the downsampling to a resolution level
DISTANCE_MAP_SPACING = 5.0  # mm


@dataclass(frozen=True, eq=False)
class Phase:
    """One moment of a breath.

    Attributes:
        lungs: the surface of each lung, in LPS mm.
        ct: the CT, or None if the phase was given as a mask or a mesh.
        scan: the grid of the CT or the mask, or None if the phase was given as a mesh.
    """

    lungs: Sequence[StructureSurface]
    ct: sitk.Image | None = None
    scan: Grid | None = None

    @classmethod
    def from_case(cls, case: Case) -> "Phase":
        """Return the phase of a case that `read_case` has read. A case without surfaces is refused."""
        return cls(case.require_surfaces(), ct=case.ct, scan=case.grid)

    @cached_property
    def samples(self) -> SurfaceSamples:
        """Evenly spread points and normals on the lungs."""
        return SurfaceSamples.from_surfaces(self.lungs, SURFACE_SAMPLES)

    @cached_property
    def air(self) -> "CroppedImage | None":
        """The air fraction around the lungs, or None if there is no CT."""
        if self.ct is None:
            return None
        image = _cropped_hounsfield(self.ct, self.samples, AIR_MARGIN, AIR_VOXEL_SIZE)
        fraction = (SOFT_TISSUE_HU - image.values) / (SOFT_TISSUE_HU - AIR_HU)
        return replace(image, values=fraction.clip(0, MAX_AIR_FRACTION))

    @cached_property
    def tissue(self) -> "CroppedImage | None":
        """The tissue image around the lungs, or None if there is no CT."""
        if self.ct is None:
            return None
        image = _cropped_hounsfield(self.ct, self.samples, TISSUE_MARGIN, TISSUE_VOXEL_SIZE)
        low, high = TISSUE_WINDOW
        return replace(image, values=((image.values - low) / (high - low)).clip(0, 1))

    @cached_property
    def lung_masks(self) -> list[Mask]:
        """Each lung on one coarse grid, whose axes are those of the CT if there is one."""
        axes = None if self.ct is None else np.reshape(self.ct.GetDirection(), (3, 3))
        grid = Grid.around(self.samples.points, DISTANCE_MAP_SPACING, TISSUE_MARGIN, axes)
        return [Mask.from_mesh(lung.mesh, grid) for lung in self.lungs]

    @cached_property
    def _distance_map(self) -> Floats:
        """The distance in mm from each voxel [k, j, i] of `lung_masks` to the nearest voxel of the lungs."""
        outside = ~np.any([mask.inside for mask in self.lung_masks], axis=0)
        return ndimage.distance_transform_edt(outside, DISTANCE_MAP_SPACING).astype(np.float32)

    def distances_to_lungs(self, grid: Grid) -> Floats:
        """Return the approximate distance in mm from each voxel [k, j, i] to the lungs, which is 0 inside them.

        The grid must have the axes of the CT.
        """
        map_grid = self.lung_masks[0].grid
        first_index = map_grid.indices(grid.to_world.offset)
        matrices = []
        for axis in (2, 1, 0):
            indices = first_index[axis] + np.arange(grid.size[axis]) * grid.spacing[axis] / DISTANCE_MAP_SPACING
            matrices.append(gaussian_matrix(indices, map_grid.size[axis], LEVEL_BLUR))
        return apply_along_axes(self._distance_map, matrices)

    @property
    def is_cut_off(self) -> bool:
        """Whether the lungs reach past the border of the scan."""
        return bool(self.samples.on_border.any())

    @property
    def corners(self) -> Floats:
        """(n, 3) points in LPS mm whose bounding box holds everything that was scanned."""
        return self.samples.points if self.scan is None else self.scan.corners()

    @property
    def litres(self) -> float:
        """The volume of the lungs."""
        return sum(lung.mesh.volume for lung in self.lungs) / MM3_PER_LITRE


def lung_read_settings(structure: StructureNames, labels: Labels, space: Space | None) -> ReadSettings:
    """Return the settings for reading a phase. They select both lungs unless the user has chosen otherwise."""
    selection = Selection.parse(structure, labels)
    if not selection.names:
        selection = Selection.parse("lungs")
    return ReadSettings(selection, space)


def depths_in_grid(grid: Grid, points: Floats) -> Floats:
    """Return the (n,) distances in mm from (n, 3) points to the nearest face of the grid, negative outside it."""
    return grid.border_distances(points).min(axis=(1, 2))


def voxels_in_lungs(lungs: Sequence[StructureSurface], grid: Grid) -> Bools:
    """Return, as an array [k, j, i], which voxels of the grid lie inside any of the lungs."""
    return np.any([Mask.from_mesh(lung.mesh, grid).inside for lung in lungs], axis=0)


@dataclass(frozen=True, eq=False)
class CroppedImage:
    """Values that were derived from a CT, in a box around the lungs.

    Attributes:
        values: [k, j, i] in single precision.
        grid: the grid of the values.
        scan: the grid of the original CT.
    """

    values: Floats
    grid: Grid
    scan: Grid

    def downsample(self, voxel_size: float, blur: float = LEVEL_BLUR) -> "CroppedImage":
        """Return the image on voxels of `voxel_size` mm. An axis with larger voxels keeps them.

        The values are blurred by a Gaussian whose standard deviation is `blur` times `voxel_size`.
        """
        steps = np.maximum(voxel_size / self.grid.spacing, 1)
        widths = blur * voxel_size / self.grid.spacing
        matrices = []
        for axis in (2, 1, 0):
            count = self.grid.size[axis]
            indices = np.arange(0, count - 0.999, steps[axis])  # up to and including the last voxel, count - 1
            matrices.append(gaussian_matrix(indices, count, widths[axis]))
        values = apply_along_axes(self.values, matrices)
        return CroppedImage(values, self.grid.subgrid(np.zeros(3), values.shape[::-1], steps), self.scan)


def _cropped_hounsfield(ct: sitk.Image, lungs: SurfaceSamples, margin: float, voxel_size: float) -> CroppedImage:
    """Return the Hounsfield units within `margin` mm of the lungs' box, on voxels not much below `voxel_size` mm."""
    scan = grid_of(ct)
    voxels = sitk.GetArrayViewFromImage(ct)
    indices = scan.indices(lungs.points)
    margins = margin / scan.spacing + 1
    start = (indices.min(axis=0) - margins).clip(0).astype(int)
    stop = np.minimum(indices.max(axis=0) + margins + 1, scan.size).astype(int)
    box = tuple(map(slice, start[::-1], stop[::-1]))
    hounsfield = voxels[box].astype(np.float32)
    if voxels.dtype.kind == "f":
        np.nan_to_num(hounsfield, copy=False)
    grid = scan.subgrid(start.astype(float), hounsfield.shape[::-1])

    inner_indices = grid.indices(lungs.points - LUNG_SAMPLE_DEPTH * lungs.normals).T[::-1]
    if np.median(ndimage.map_coordinates(hounsfield, inner_indices, order=0, mode="nearest")) > MAX_LUNG_MEDIAN_HU:
        hounsfield -= STORED_HU_OFFSET

    image = CroppedImage(hounsfield, grid, scan)
    if (grid.spacing * MAX_OVERSAMPLING < voxel_size).any():
        return image.downsample(voxel_size, READING_BLUR)
    return image
