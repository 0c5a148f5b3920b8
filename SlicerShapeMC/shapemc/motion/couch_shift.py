"""The shift of the whole patient between the two scans of a breath, which is no part of the breathing.

It arises when the couch moves, when the patient lies down again, or when each scan is cropped by itself. It is the
translation of something that breathing leaves in place:

- With two CTs, that is the spine (`shift_of_spine`).
- Otherwise it is the apex and the back of the lungs (`shift_of_lungs`). The lungs slide along the chest wall there, so
  only the motion across their surface counts.
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, optimize

from shapemc.arrays import TINY, Bools, Floats
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of
from shapemc.motion.quiet_breathing import LEFT, POSTERIOR, SUPERIOR

# The settings below were set by trial during development.
APEX_HEIGHT = 25.0  # mm below the top of the lungs
APEX_NORMAL = 0.5  # the superior component of a normal at the apex is above this value
BACK_HEIGHT = 0.6  # the fraction of the lungs' height, from the top, that gives the back; lower parts slide too far
BACK_NORMAL = 0.7  # the posterior component of a normal at the back is above this value
MIN_SINGULAR_VALUE = 0.05  # relative to the largest; a direction that the normals show less than this gets no shift

SPINE_VOXEL_SIZE = 3.0  # mm, at which the CTs are compared
SPINE_HALF_WIDTH = 25.0  # mm to each side of the midline
SPINE_FRONT = 60.0  # mm in front of the most posterior point of the lungs
SPINE_BACK = 20.0  # mm behind it
SPINE_SEARCH_MARGIN = 20.0  # mm around the first estimate of the shift
SOFT_TISSUE_QUANTILE = 0.7  # of the values around the spine; lower ones are raised to it, which leaves only bone
MIN_SPINE_CORRELATION = 0.8  # between the two CTs; below it the spine was not found


def shift_of_lungs(points: Floats, normals: Floats, displacements: Floats) -> Floats:
    """Return the (..., 3) translations in mm that best explain how the apex and the back move across themselves.

    `points` and `normals` are (n, 3), evenly spread over the lungs' surfaces. `displacements` are the (..., n, 3)
    motions of those points. The result is a linear function of them.
    """
    below_top = points[:, SUPERIOR].max() - points[:, SUPERIOR]
    at_apex = (below_top < APEX_HEIGHT) & (normals[:, SUPERIOR] > APEX_NORMAL)
    at_back = (below_top < BACK_HEIGHT * below_top.max()) & (normals[:, POSTERIOR] > BACK_NORMAL)
    weights = np.sqrt(_shares(at_apex) + _shares(at_back))  # the two regions count equally
    weighted_normals = weights[:, None] * normals
    distances = np.einsum("...ni,ni->...n", displacements, weighted_normals)
    return distances @ np.linalg.pinv(weighted_normals, MIN_SINGULAR_VALUE).T


def _shares(selected: Bools) -> Floats:
    """Return weights that are equal for the selected points and sum to 1, or zeros if none is selected."""
    return selected / max(int(selected.sum()), 1)


def shift_of_spine(inhale_ct: sitk.Image, exhale_ct: sitk.Image, lung_points: Floats, first: Floats) -> Floats | None:
    """Return the (3,) translation in mm of the spine from inhale to exhale, or None if the CTs do not show it.

    `lung_points` are (n, 3) points on the lungs at inhale. `first` is an estimate of the translation. It must be right
    to within half a vertebra, because the vertebrae look alike.
    """
    low = lung_points.min(axis=0)
    high = lung_points.max(axis=0)
    corners = np.array([low, high])
    corners[:, LEFT] += [-2 * SPINE_HALF_WIDTH, 2 * SPINE_HALF_WIDTH]  # the spine lies beside a single lung
    corners[:, POSTERIOR] = high[POSTERIOR] + np.array([-SPINE_FRONT, SPINE_BACK])
    slab = Grid.around(corners, SPINE_VOXEL_SIZE, margin=0)

    # The midline is the sagittal plane that has the most bone near it.
    bone_of_planes = np.nansum(_bone(inhale_ct, slab), axis=(0, 1))
    nearby_bone = ndimage.gaussian_filter1d(bone_of_planes, SPINE_HALF_WIDTH / 2 / SPINE_VOXEL_SIZE)
    midline = slab.to_world.offset[LEFT] + SPINE_VOXEL_SIZE * nearby_bone.argmax()
    corners[:, LEFT] = midline + np.array([-SPINE_HALF_WIDTH, SPINE_HALF_WIDTH])

    fixed_grid = Grid.around(corners, SPINE_VOXEL_SIZE, SPINE_SEARCH_MARGIN)
    moving_grid = Grid.around(corners + first, SPINE_VOXEL_SIZE, SPINE_SEARCH_MARGIN)
    moving = _bone(exhale_ct, moving_grid)
    # The points lie between the voxels at random. Otherwise interpolation would favour shifts by whole voxels.
    points = Grid.around(corners, SPINE_VOXEL_SIZE, margin=0).points().reshape(-1, 3)[::3]
    points += SPINE_VOXEL_SIZE * np.random.default_rng(0).uniform(-0.5, 0.5, points.shape)
    fixed_values = _interpolate(_bone(inhale_ct, fixed_grid), fixed_grid, points)

    def negative_correlation(shift: Floats) -> float:
        pairs = np.stack([fixed_values, _interpolate(moving, moving_grid, points + shift)])
        pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
        if 4 * pairs.shape[1] < len(points):  # The scans share too little of the spine.
            return 0.0
        covariance = np.cov(pairs)
        return float(-covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] + TINY))

    simplex = first + SPINE_VOXEL_SIZE * np.vstack([np.zeros(3), np.eye(3)])
    options = {"initial_simplex": simplex, "xatol": 0.05}
    result = optimize.minimize(negative_correlation, first, method="Nelder-Mead", options=options)
    return result.x if -result.fun > MIN_SPINE_CORRELATION else None


def _bone(ct: sitk.Image, grid: Grid) -> Floats:
    """Return, as an array [k, j, i] on `grid`, how far the CT exceeds soft tissue. It is NaN outside the scan."""
    values = _interpolate(sitk.GetArrayViewFromImage(ct), grid_of(ct), grid.points().reshape(-1, 3))
    in_scan = np.isfinite(values)
    soft_tissue = np.quantile(values[in_scan], SOFT_TISSUE_QUANTILE) if in_scan.any() else 0
    bone = np.fmax(values - soft_tissue, 0).reshape(grid.shape)
    return np.where(in_scan.reshape(grid.shape), ndimage.gaussian_filter(bone, 1), np.nan)


def _interpolate(values: Floats, grid: Grid, points: Floats) -> Floats:
    """Return the (n,) values of an array [k, j, i] at (n, 3) points, with NaN for the points outside its grid."""
    return ndimage.map_coordinates(values, grid.indices(points).T[::-1], float, order=1, cval=np.nan)
