"""A real CT under known, lifelike breathing: simulated pairs on which a registration's error can be measured."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from shapemc.arrays import Floats
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of, image_from_array

NOISE = 20.0  # HU, added to each phase on its own


@dataclass(frozen=True, eq=False)
class Pair:
    """Two simulated phases, and the true places in each of (n, 3) points all over the lungs."""

    inhale: sitk.Image
    exhale: sitk.Image
    at_inhale: Floats
    at_exhale: Floats


def breathed_out(ct: sitk.Image, depth: float, seed: int) -> Pair:
    """The CT as the inhale phase, and an exhale phase in which the diaphragm has risen by about `depth` mm.

    The lungs and what lies below them slide along the ribs, which only sink inward. Random waves 40 to 120 mm long
    make the motion uneven. The lungs keep their mass, so they grow denser where they shrink.
    """
    rng, scan = np.random.default_rng(seed), grid_of(ct)
    hu = sitk.GetArrayFromImage(ct).clip(-1024).astype(np.float32)
    lungs = sitk.GetArrayFromImage(shapemc.segment_lungs(ct)) > 0
    inside = scan.to_world(np.argwhere(lungs)[:, ::-1].astype(float))
    low, high = np.quantile(inside, [0.002, 0.998], axis=0)
    grid = Grid.around(scan.corners(), 5, 0)
    places = grid.points()
    x, y, z = np.moveaxis((places - low) / (high - low), -1, 0)

    # Both fields lead from exhale back to inhale, which is the direction that resampling needs.
    wall = depth * np.stack([0.2 * (x - 0.5), -0.2 * (1 - y).clip(0, 1.3), 0 * z], axis=-1)
    organs = wall.copy()
    organs[..., 2] -= (
        depth * (1 - z.clip(0.15, 1)) ** 1.4 / 0.8 * (0.7 + 0.4 * y.clip(0, 1)) * (1.1 - 0.2 * x.clip(0, 1))
    )
    for length in rng.uniform(40, 120, 12):
        direction, push = rng.standard_normal((2, 3))
        wave = np.sin(2 * np.pi * (places @ direction / np.linalg.norm(direction) / length + rng.random()))
        organs += 2.2e-4 * depth * length * wave[..., None] * push
    back = DisplacementField(organs, grid)

    def through(image: Floats, vectors: Floats, order: int = sitk.sitkBSpline) -> Floats:
        move = sitk.DisplacementFieldTransform(image_from_array(grid, vectors))
        return sitk.GetArrayFromImage(
            sitk.Resample(image_from_array(scan, image), move, order, useNearestNeighborExtrapolator=True)
        )

    # The cavity is the lungs, what lies between them, and all below that.
    between = np.logical_or.accumulate(lungs, axis=2) & np.logical_or.accumulate(lungs[..., ::-1], axis=2)[..., ::-1]
    downward = slice(None, None, -1 if scan.to_world.matrix[2, 2] > 0 else 1)
    cavity = ndimage.binary_dilation(np.logical_or.accumulate(between[downward], axis=0)[downward])
    growth = sitk.GetArrayFromImage(
        sitk.Resample(image_from_array(grid, back.jacobian()), image_from_array(scan, hu), defaultPixelValue=1)
    )
    moved, lung = through(hu, organs), through(lungs.astype(np.float32), organs, sitk.sitkLinear)
    tissue = ((moved + 1000) / 1000).clip(0, 1)
    moved += lung * 1000 * (tissue * growth / (1 - tissue + tissue * growth) - tissue)
    share = through(cavity.astype(np.float32), organs, sitk.sitkLinear)
    exhale = share * moved + (1 - share) * through(np.where(cavity, 0, hu), wall, sitk.sitkLinear)

    at_inhale = inside[rng.choice(len(inside), 3000, replace=False)]
    at_exhale = back.inverse_points(at_inhale)
    seen = scan.border_distances(at_exhale).min(axis=(1, 2)) > 0
    noisy = (
        image_from_array(scan, (v + NOISE * rng.standard_normal(v.shape)).round().astype(np.int16))
        for v in (hu, exhale)
    )
    return Pair(next(noisy), next(noisy), at_inhale[seen], at_exhale[seen])
