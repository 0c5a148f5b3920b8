"""Simulated breathing of a real CT, which gives pairs of scans whose true motion is known.

The steps are:

1. Make two smooth fields from exhale to inhale: one for the chest wall, which only sinks inward, and one for the
   organs, which also rise with the diaphragm. The organs therefore slide along the ribs.
2. Warp the chest cavity by the field of the organs, and the rest of the body by the field of the wall.
3. Make the lungs denser where they shrink, so that they keep their mass.
4. Add independent noise to both phases.

The shapes of the fields were set by trial, to look like a real breath.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from shapemc.arrays import Bools, Floats
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of, image_from_array

NOISE = 20.0  # HU, the standard deviation of the noise
FIELD_SPACING = 5  # mm
LANDMARK_COUNT = 3000
WALL_MOTION = 0.2  # the change of the chest's width and depth, as a fraction of the rise of the diaphragm

# Random plane waves make the motion of the organs uneven.
WAVE_COUNT = 12
MIN_WAVELENGTH = 40  # mm
MAX_WAVELENGTH = 120  # mm
WAVE_AMPLITUDE = 2.2e-4  # mm for each mm of wavelength and each mm that the diaphragm rises


@dataclass(frozen=True, eq=False)
class ScanPair:
    """The CTs of two phases, and (n, 3) corresponding points all over their lungs, in LPS mm."""

    inhale: sitk.Image
    exhale: sitk.Image
    at_inhale: Floats
    at_exhale: Floats


def simulate_exhale(ct: sitk.Image, diaphragm_rise: float, seed: int) -> ScanPair:
    """Return the CT as the inhale phase, with an exhale phase in which the diaphragm has risen by about so many mm."""
    rng = np.random.default_rng(seed)
    scan = grid_of(ct)
    inhale = sitk.GetArrayFromImage(ct).clip(-1024).astype(np.float32)
    lungs = sitk.GetArrayFromImage(shapemc.segment_lungs(ct)) > 0
    lung_points = scan.to_world(np.argwhere(lungs)[:, ::-1].astype(float))

    wall_field, organ_field = _breathing_fields(scan, lung_points, diaphragm_rise, rng)
    exhale = _warp_chest(inhale, lungs, scan, wall_field, organ_field)

    at_inhale = lung_points[rng.choice(len(lung_points), LANDMARK_COUNT, replace=False)]
    at_exhale = organ_field.inverse_points(at_inhale)
    in_scan = scan.border_distances(at_exhale).min(axis=(1, 2)) > 0
    return ScanPair(
        inhale=_noisy_image(inhale, scan, rng),
        exhale=_noisy_image(exhale, scan, rng),
        at_inhale=at_inhale[in_scan],
        at_exhale=at_exhale[in_scan],
    )


def _breathing_fields(
    scan: Grid, lung_points: Floats, diaphragm_rise: float, rng: np.random.Generator
) -> tuple[DisplacementField, DisplacementField]:
    """Return the fields of the chest wall and of the organs. They run from exhale to inhale, as resampling needs."""
    grid = Grid.around(scan.corners(), FIELD_SPACING, margin=0)
    nodes = grid.points()
    # These coordinates run from 0 to 1 across the lungs.
    low, high = np.quantile(lung_points, [0.002, 0.998], axis=0)
    left, posterior, superior = np.moveaxis((nodes - low) / (high - low), -1, 0)

    # The ribs move sideways from the midline, and forward from the spine.
    sideways = WALL_MOTION * (left - 0.5)
    forward = WALL_MOTION * (1 - posterior).clip(0, 1.3)
    wall = diaphragm_rise * np.stack([sideways, -forward, np.zeros_like(superior)], axis=-1)

    # The vertical motion fades towards the apex. It is larger at the back and on the right.
    vertical = diaphragm_rise * (1 - superior.clip(0.15, 1)) ** 1.4 / 0.8
    back_factor = 0.7 + 0.4 * posterior.clip(0, 1)
    side_factor = 1.1 - 0.2 * left.clip(0, 1)
    organs = wall.copy()
    organs[..., 2] -= vertical * back_factor * side_factor

    for wavelength in rng.uniform(MIN_WAVELENGTH, MAX_WAVELENGTH, WAVE_COUNT):
        direction, displacement = rng.standard_normal((2, 3))
        cycles = nodes @ direction / np.linalg.norm(direction) / wavelength + rng.random()
        wave = np.sin(2 * np.pi * cycles)
        organs += WAVE_AMPLITUDE * diaphragm_rise * wavelength * wave[..., None] * displacement
    return DisplacementField(wall, grid), DisplacementField(organs, grid)


def _warp_chest(
    inhale: Floats, lungs: Bools, scan: Grid, wall_field: DisplacementField, organ_field: DisplacementField
) -> Floats:
    """Return the exhale CT [k, j, i] in HU, from the inhale CT and its lung mask."""

    def warp(voxels: Floats, field: DisplacementField, interpolator: int = sitk.sitkLinear) -> Floats:
        transform = sitk.DisplacementFieldTransform(image_from_array(field.grid, field.vectors))
        image = image_from_array(scan, voxels)
        return sitk.GetArrayFromImage(
            sitk.Resample(image, transform, interpolator, useNearestNeighborExtrapolator=True)
        )

    organs = warp(inhale, organ_field, sitk.sitkBSpline)
    lung_weight = warp(lungs.astype(np.float32), organ_field)

    # The Jacobian is the volume at inhale over that at exhale. The ratio of tissue to air grows by this factor.
    jacobian_image = image_from_array(organ_field.grid, organ_field.jacobian())
    jacobian = sitk.GetArrayFromImage(
        sitk.Resample(jacobian_image, image_from_array(scan, inhale), defaultPixelValue=1)
    )
    tissue_fraction = ((organs + 1000) / 1000).clip(0, 1)
    compressed_fraction = tissue_fraction * jacobian / (1 - tissue_fraction + tissue_fraction * jacobian)
    organs += lung_weight * 1000 * (compressed_fraction - tissue_fraction)

    cavity = _chest_cavity(lungs, scan)
    cavity_weight = warp(cavity.astype(np.float32), organ_field)
    wall = warp(np.where(cavity, 0, inhale), wall_field)
    return cavity_weight * organs + (1 - cavity_weight) * wall


def _chest_cavity(lungs: Bools, scan: Grid) -> Bools:
    """Return the mask [k, j, i] of the lungs, all that lies between them, and all that lies below that."""
    after_first_lung_voxel = np.logical_or.accumulate(lungs, axis=2)
    before_last_lung_voxel = np.logical_or.accumulate(lungs[..., ::-1], axis=2)[..., ::-1]
    between = after_first_lung_voxel & before_last_lung_voxel
    slices_run_upward = scan.to_world.matrix[2, 2] > 0
    downward = slice(None, None, -1 if slices_run_upward else 1)
    cavity = np.logical_or.accumulate(between[downward], axis=0)[downward]
    return ndimage.binary_dilation(cavity)


def _noisy_image(hounsfield: Floats, scan: Grid, rng: np.random.Generator) -> sitk.Image:
    noisy = hounsfield + NOISE * rng.standard_normal(hounsfield.shape)
    return image_from_array(scan, noisy.round().astype(np.int16))
