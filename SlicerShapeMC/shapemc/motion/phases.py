"""The phases of a breath: the lungs' surfaces at one moment, and the CT prepared for registration.

A CT is compared with another one as an image of the air fraction (`AirImage`):

1. Crop the CT to a box around the lungs, and downsample it if its voxels are very small.
2. Map Hounsfield units to the air fraction: 1 for air, and 0 for soft tissue and everything denser.
3. Set the voxels that are not near the lungs to 0. The chest wall is then invisible, so the lungs can slide along it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import Bools, Floats
from shapemc.cases.reader import Case, ReadSettings
from shapemc.cases.structures import Labels, Selection, StructureNames
from shapemc.errors import InputError
from shapemc.geometry.affine import Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, gaussian_matrix
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface
from shapemc.io.images import is_image
from shapemc.registration.surface_samples import SurfaceSamples

LandmarkPairs = tuple[Floats, Floats]
"""(n, 3) points in one phase, and the (n, 3) corresponding points in another phase, in LPS mm."""

MM3_PER_LITRE = 1e6
AIR_HU = -1000  # by the definition of the Hounsfield scale
STORED_HU_OFFSET = 1024  # the usual offset of CTs that are stored without negative values

# The settings below were set by trial during development.
SURFACE_SAMPLES = 6000  # on each lung
SOFT_TISSUE_HU = -300.0  # fat, muscle and bone all count as this value, so that the ribs do not hold the lungs back
MAX_LUNG_MEDIAN_HU = -100  # lungs with a higher median are taken to be stored with the offset
MAX_AIR_FRACTION = 1.2  # noise takes voxels above 1, and padding values far above it
LUNG_MARGIN = 3.0  # mm around the lungs, and at least one voxel, in which their edge stays visible
CROP_MARGIN = 4 * LUNG_MARGIN  # mm around the lungs, which leaves room for blurring
FINEST_VOXEL_SIZE = 1.5  # mm, the voxel size of the finest resolution level of the registration
MIN_VOXEL_SIZE = FINEST_VOXEL_SIZE / 1.2  # mm; a CT with smaller voxels is downsampled when it is read
READING_BLUR = 0.4  # the standard deviation of the Gaussian for that downsampling, in new voxels
LEVEL_BLUR = 0.6  # the same for the downsampling to a resolution level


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
    def air(self) -> "AirImage | None":
        """The air fraction around the lungs, or None if there is no CT."""
        return None if self.ct is None else AirImage.from_ct(self.ct, self.lungs)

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


def list_phases(phases: Any) -> list[Any]:
    """Return the scan of each phase, from a sequence of scans or a 4D SimpleITK image."""
    if isinstance(phases, sitk.Image) and phases.GetDimension() == 4:
        phases = [phases[:, :, :, index] for index in range(phases.GetSize()[3])]
    if isinstance(phases, str | PathLike) or is_image(phases) or len(phases) < 2:
        raise InputError("Give at least two scans: inhale and exhale, or each phase of a 4D CT by itself.")
    return list(phases)


def depths_in_grid(grid: Grid, points: Floats) -> Floats:
    """Return the (n,) distances in mm from (n, 3) points to the nearest face of the grid, negative outside it."""
    return grid.border_distances(points).min(axis=(1, 2))


def voxels_in_lungs(lungs: Sequence[StructureSurface], grid: Grid) -> Bools:
    """Return, as an array [k, j, i], which voxels of the grid lie inside any of the lungs."""
    return np.any([Mask.from_mesh(lung.mesh, grid).inside for lung in lungs], axis=0)


@dataclass(frozen=True, eq=False)
class AirImage:
    """The air fraction in a box around the lungs.

    Attributes:
        fraction: [k, j, i] the air fraction of each voxel, which is 0 away from the lungs.
        near_lungs: [k, j, i] true in the lungs and within `LUNG_MARGIN` of them.
        grid: the grid of these two arrays.
        scan: the grid of the original CT.
    """

    fraction: Floats
    near_lungs: Bools
    grid: Grid
    scan: Grid

    @classmethod
    def from_ct(cls, ct: sitk.Image, lungs: Sequence[StructureSurface]) -> "AirImage":
        """Return the air fraction of a CT around the given lungs."""
        hounsfield, grid = _crop_to_lungs(ct, lungs)
        if (grid.spacing < MIN_VOXEL_SIZE).any():
            hounsfield, grid = _downsample(hounsfield, grid, FINEST_VOXEL_SIZE, READING_BLUR)
        inside = voxels_in_lungs(lungs, grid)
        lung_median = np.median(hounsfield[inside][::50])  # a subset of the voxels is enough
        if lung_median > MAX_LUNG_MEDIAN_HU:
            hounsfield -= STORED_HU_OFFSET

        margin_in_voxels = np.maximum(np.round(LUNG_MARGIN / grid.spacing[::-1]), 1).astype(int)
        near_lungs = ndimage.maximum_filter(inside, 2 * margin_in_voxels + 1)
        fraction = (SOFT_TISSUE_HU - hounsfield) / (SOFT_TISSUE_HU - AIR_HU)
        fraction = fraction.clip(0, MAX_AIR_FRACTION) * near_lungs
        return cls(fraction, near_lungs, grid, scan=grid_of(ct))

    def downsample(self, voxel_size: float) -> "AirImage":
        """Return the image, blurred, on voxels of `voxel_size` mm. An axis with larger voxels keeps them."""
        fraction, grid = _downsample(self.fraction, self.grid, voxel_size, LEVEL_BLUR)
        nearest = [np.round(indices).astype(int) for indices in _downsampled_indices(self.grid, voxel_size)]
        return AirImage(fraction, self.near_lungs[np.ix_(*nearest)], grid, self.scan)


def _crop_to_lungs(ct: sitk.Image, lungs: Sequence[StructureSurface]) -> tuple[Floats, Grid]:
    """Return a single-precision copy [k, j, i] of the CT's voxels in a box around the lungs, and its grid."""
    scan = grid_of(ct)
    indices = scan.indices(np.vstack([lung.mesh.points for lung in lungs]))
    margin = CROP_MARGIN / scan.spacing + 1
    start = (indices.min(axis=0) - margin).clip(0).astype(int)
    stop = np.minimum(indices.max(axis=0) + margin + 1, scan.size).astype(int)
    box = tuple(map(slice, start[::-1], stop[::-1]))
    voxels = np.nan_to_num(sitk.GetArrayViewFromImage(ct)[box].astype(np.float32))
    return voxels, scan.subgrid(start.astype(float), voxels.shape[::-1])


def _downsample(values: Floats, grid: Grid, voxel_size: float, blur: float) -> tuple[Floats, Grid]:
    """Return values [k, j, i] on voxels of at least `voxel_size` mm, and their grid.

    The values are blurred by a Gaussian whose standard deviation is `blur` times `voxel_size`.
    """
    widths = blur * voxel_size / grid.spacing[::-1]
    matrices = []
    for indices, count, width in zip(_downsampled_indices(grid, voxel_size), grid.shape, widths, strict=True):
        matrices.append(gaussian_matrix(indices, count, width))
    values = apply_along_axes(values, matrices)
    steps = np.maximum(voxel_size / grid.spacing, 1)
    return values, grid.subgrid(np.zeros(3), values.shape[::-1], steps)


def _downsampled_indices(grid: Grid, voxel_size: float) -> list[Floats]:
    """Return the continuous indices along k, j and i of voxels that are at least `voxel_size` mm apart."""
    indices = []
    for count, spacing in zip(grid.shape, grid.spacing[::-1], strict=True):
        step = max(voxel_size / spacing, 1)
        indices.append(np.arange(0, count - 0.999, step))  # up to and including the last voxel, count - 1
    return indices
