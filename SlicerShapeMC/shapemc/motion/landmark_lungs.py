"""An estimate of the lungs of a case that has only landmarks, as the cases of DIR-Lab do.

The lungs of the chest phantom are scaled along the three axes, leaned forward or back, and shifted, until they are the
smallest lungs that hold the landmarks. This is the maximum-likelihood fit if the landmarks are spread evenly through
the lungs. The estimate only places the landmarks in the atlas. It is no segmentation.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import ndimage, optimize

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.imaging import phantom
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface

# These were set by trial on the COPD pairs, whose keypoints come with masks.
REFERENCE_STEP = 2  # every second voxel of the phantom is used, which gives voxels of 4 mm
EDGE_WIDTH = 3.0  # mm over which the density of landmarks falls at the surface of the lungs
EDGE_DEPTH = 2.0  # mm inside the surface at which it has fallen to a half
MIN_LANDMARKS = 30
MIN_SCALE = 0.45  # of the phantom's lungs along any axis; landmarks that need smaller lungs cover only a part of them
MAX_SCALE = 1.8
REVERSAL_MARGIN = 0.2  # the log-likelihood of a landmark by which reversed axes must fit better

REVERSED_AXES = {
    (1, 1, -1): "The landmarks look upside down, as if their third coordinate grew towards the feet. Negate it.",
    (-1, -1, 1): "The landmarks look turned from back to front. Check LPS against RAS.",
}


def estimate_lungs(landmarks: Floats, names: Sequence[str]) -> Mesh:
    """Return a mesh, with one piece for each lung, that fits (n, 3) landmarks in LPS mm.

    `names` are the structures of the model. The landmarks are taken to fill both lungs unless one lung is named alone.
    """
    if len(landmarks) < MIN_LANDMARKS:
        raise InputError(
            f"{len(landmarks)} landmarks are too few to show where the lungs are. "
            f"Give at least {MIN_LANDMARKS}, or add the inhale scan or its mask."
        )
    sides = tuple(names) if tuple(names) in ((RIGHT_LUNG,), (LEFT_LUNG,)) else (RIGHT_LUNG, LEFT_LUNG)
    mask, mesh = _reference_lungs(sides)
    placement, cost = fit_lungs(mask, landmarks)
    for signs, fault in REVERSED_AXES.items():
        if fit_lungs(mask, landmarks * signs)[1] < cost - REVERSAL_MARGIN:
            raise InputError(fault)
    scales = np.diag(placement.matrix)
    if scales.min() < MIN_SCALE or scales.max() > MAX_SCALE:
        extent = " × ".join(f"{length:.0f}" for length in np.ptp(landmarks, axis=0))
        raise InputError(
            f"The landmarks span {extent} mm, which is not the size of {' and '.join(sides)}. "
            "Give landmarks from all over the lungs in mm, or add the inhale scan or its mask."
        )
    return mesh.with_points(placement(mesh.points))


def fit_lungs(lungs: Mask, landmarks: Floats) -> tuple[Affine, float]:
    """Return the map that lays the lungs around (n, 3) landmarks in LPS mm, and its mean negative log-likelihood."""
    sampling = lungs.grid.spacing[::-1]
    distances_outside = ndimage.distance_transform_edt(~lungs.inside, sampling)
    signed_distances = distances_outside - ndimage.distance_transform_edt(lungs.inside, sampling)
    lung_points = lungs.grid.points()[lungs.inside]
    centre = lung_points.mean(axis=0)
    size = lung_points.std(axis=0)

    def placement(parameters: Floats) -> Affine:
        """Return the map for three logarithms of scales, three shifts in units of `size`, and the lean."""
        log_scales, relative_shift, lean = np.split(parameters, [3, 6])
        matrix = np.diag(np.exp(log_scales))
        matrix[1, 2] = lean[0]
        return Affine(matrix, landmarks.mean(axis=0) - matrix @ (centre + size * relative_shift))

    def negative_log_likelihood(parameters: Floats) -> float:
        indices = lungs.grid.indices(placement(parameters).inverse()(landmarks)).T[::-1]
        distances = ndimage.map_coordinates(signed_distances, indices, order=1, mode="nearest")
        # The density is a logistic function of the distance to the surface, divided by the volume of the lungs.
        log_volume = parameters[:3].sum()
        return float(np.logaddexp(0, (distances + EDGE_DEPTH) / EDGE_WIDTH).mean() + log_volume)

    # The search starts where the lungs and the landmarks have the same centre and the same standard deviations.
    start = np.zeros(7)
    start[:3] = np.log(np.maximum(landmarks.std(axis=0), 1) / size)
    result = optimize.minimize(negative_log_likelihood, start, method="L-BFGS-B")
    return placement(result.x), float(result.fun)


@cache
def _reference_lungs(sides: tuple[str, ...]) -> tuple[Mask, Mesh]:
    """Return the named lungs of the phantom's reference chest, as one mask and as one mesh."""
    _, implicit_shape = phantom.anatomy()
    inside = implicit_shape[::REFERENCE_STEP, ::REFERENCE_STEP, ::REFERENCE_STEP] < 0
    axes = REFERENCE_STEP * phantom.REFERENCE_SPACING_MM * np.eye(3)
    grid = Grid(inside.shape[::-1], Affine(axes, phantom.REFERENCE_ORIGIN))
    x = grid.points()[..., 0]
    lungs = [inside & (x < 0 if side == RIGHT_LUNG else x > 0) for side in sides]
    meshes = [StructureSurface.from_mask(Mask(lung, grid), grid).mesh for lung in lungs]
    return Mask(np.any(lungs, axis=0), grid), join_meshes(meshes)
