"""Finding the parts of a dent that are probably not lung: a pleural effusion, and vessels with contrast agent.

Both lie where the model expects lung, and a single voxel of either has the density of dense disease, within the noise.
But their mean density over about a centimetre differs, and each has its own place:

- An effusion has the density of water, and lies against the back of the chest wall.
- A vessel with contrast agent is denser than a tumour, and lies at the mediastinum.

The steps are:

1. The *core* of the dent is its soft tissue, without the voxels that may hold some air, fat or bone.
2. The density is averaged within the core, and is divided into connected pieces by thresholds.
3. A piece is an effusion or a vessel if it also has the size and the place of one.
4. Every voxel of the dent takes the result of the nearest voxel of the core.

A dense effusion, such as blood or pus, is not recognized, and nor is a vessel without contrast agent.

Lengths are in mm. The constants were set on the two CTs with tumours in benchmarks/tumours.py. Both have an effusion.
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import TINY, Bools, Floats
from shapemc.fitting.ct_evidence import LungEvidence
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.ct import hounsfield_offset
from shapemc.imaging.images import grid_of, resample_nearest
from shapemc.imaging.morphology import Components, close, erode

EFFUSION = "pleural effusion"
VESSEL = "blood vessel"

VOXEL_SIZE = 2.0  # of the grid on which the density is averaged, unless the CT's voxels are larger
CLOSING_RADIUS = 4.0  # fills the gaps that a label map with larger voxels leaves on that grid
CORE_HU = (-100, 200)  # the range of soft tissue with its noise
CORE_EROSION = 1.1  # voxels; this radius removes those that share a face with other tissue
DENSITY_BLUR = 4.0  # the standard deviation of the average

# The two effusions have 0 to 10 HU. The tumours, the scars and the collapsed lung beside them have 15 to 90 HU.
MAX_FLUID_HU = 20
MAX_MEAN_FLUID_HU = 13  # of a whole piece
MIN_EFFUSION_ML = 12.0  # of its core; a scar has a piece of over 5 mL with this density
MIN_BACKWARD_COSINE = 0.5  # a normal that points at least this much towards the back faces the back wall
CONTACT_DISTANCE = 10.0  # the surface touches a piece whose core is this near
MIN_CONTACT_AREA = 1000.0  # mm²

MIN_VESSEL_HU = 95
MIN_VESSEL_ML = 0.2  # of its core
MAX_VESSEL_DEPTH = 20.0  # from the mediastinal surface, for most of its core; enhancing collapsed lung reaches deeper


def find_fluid_and_vessels(points: Floats, surface: Mesh, lung: LungEvidence) -> dict[str, Bools]:
    """Return which of the voxels of a dent seem to be `EFFUSION`, and which `VESSEL`. It is empty if none do.

    Args:
        points: (n, 3) the centres of the voxels in LPS mm.
        surface: the corrected surface of the lung.
        lung: the evidence about that lung. Nothing is found unless it has its `ct`.
    """
    if lung.ct is None or not len(points):
        return {}
    grid, core, densities = _core_and_densities(points, lung.ct)
    if not core.any():
        return {}
    spacing = grid.spacing[::-1]
    core_points = grid.to_world(np.argwhere(core)[:, ::-1].astype(float))

    in_effusion = np.zeros(len(core_points), bool)
    faces_back = surface.point_normals[:, 1] > MIN_BACKWARD_COSINE
    for piece in _pieces(core & (densities < MAX_FLUID_HU), spacing, MIN_EFFUSION_ML):
        distances, _ = kd_tree(core_points[piece[core]]).query(surface.points, distance_upper_bound=CONTACT_DISTANCE)
        contact_area = surface.point_areas[faces_back & np.isfinite(distances)].sum()
        if densities[piece].mean() < MAX_MEAN_FLUID_HU and contact_area > MIN_CONTACT_AREA:
            in_effusion |= piece[core]

    in_vessel = np.zeros(len(core_points), bool)
    mediastinum = kd_tree(surface.points[lung.faces_mediastinum(surface)])
    for piece in _pieces(core & (densities > MIN_VESSEL_HU), spacing, MIN_VESSEL_ML):
        depths, _ = mediastinum.query(core_points[piece[core]])
        if np.median(depths) < MAX_VESSEL_DEPTH:
            in_vessel |= piece[core]

    if not (in_effusion | in_vessel).any():
        return {}
    # An approximate search is enough: the result is at most twice as far away as the nearest voxel of the core.
    _, nearest = kd_tree(core_points).query(points, eps=1)
    return {EFFUSION: in_effusion[nearest], VESSEL: in_vessel[nearest]}


def _core_and_densities(points: Floats, ct: sitk.Image) -> tuple[Grid, Bools, Floats]:
    """Return a grid around the (n, 3) voxel centres of a dent, its [k, j, i] core, and the local mean HU."""
    scan = grid_of(ct)
    steps = np.maximum(np.round(VOXEL_SIZE / scan.spacing), 1)
    indices = scan.indices(points)
    start = np.floor(indices.min(axis=0)) - 2 * steps
    size = (indices.max(axis=0) - start) // steps + 3
    grid = scan.subgrid(start, tuple(size.astype(int).tolist()), steps)
    hu = sitk.GetArrayFromImage(resample_nearest(ct, grid, 0)).astype(np.float32) - hounsfield_offset(ct)

    in_dent = np.zeros(grid.shape, bool)
    in_dent[tuple(np.round(grid.indices(points)).astype(int).T[::-1])] = True
    in_dent = close(in_dent, CLOSING_RADIUS, grid.spacing[::-1])
    core = in_dent & erode((hu > CORE_HU[0]) & (hu < CORE_HU[1]), CORE_EROSION, np.ones(3))
    sigma = DENSITY_BLUR / grid.spacing[::-1]
    weights = ndimage.gaussian_filter(core.astype(np.float32), sigma)
    return grid, core, ndimage.gaussian_filter(np.where(core, hu, 0), sigma) / np.maximum(weights, TINY)


def _pieces(voxels: Bools, spacing: Floats, min_ml: float) -> list[Bools]:
    """Return the [k, j, i] mask of each connected piece of the voxels that is larger than `min_ml`."""
    pieces = Components(voxels, spacing)
    return [pieces.mask(np.arange(pieces.count) == number) for number in np.flatnonzero(pieces.volumes_ml > min_ml)]
