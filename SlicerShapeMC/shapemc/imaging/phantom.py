"""Synthetic chest CTs with known lungs, for the demo and for tests."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shapemc.arrays import Floats, dots
from shapemc.errors import InputError
from shapemc.imaging.lungs.seeds import LEFT, RIGHT
from shapemc.imaging.phantom_anatomy import BACK, CORNER, STEP, anatomy

_FIELD_OF_VIEW = np.array([390.0, 300.0, 340.0])  # mm, about the origin
_KNOTS = 31  # along each axis; the warp is smooth, so it is computed only there
_NOISE = 15.0  # HU

# Where people differ most: centre, reach and the deviation of the displacement, in mm.
_VARIATIONS = [
    ((-60, 0, -80), 65, (2, 2, 10)),  # right dome
    ((60, 0, -90), 65, (2, 2, 10)),  # left dome
    ((65, -55, -35), 45, (7, 4, 3)),  # the heart's tip
    ((-35, -30, -25), 35, (5, 2, 2)),  # right atrium
    ((0, -85, 10), 55, (4, 6, 2)),  # sternum
    ((0, 60, 20), 70, (4, 3, 0)),  # spine
    ((-45, 10, 125), 45, (3, 4, 5)),  # right apex
    ((45, 10, 125), 45, (3, 4, 5)),  # left apex
]


@dataclass(frozen=True, eq=False)
class Phantom:
    """A synthetic `ct` in HU and its true `labels` (1 right lung, 2 left), on one LPS grid."""

    ct: sitk.Image
    labels: sitk.Image


def chest_phantom(seed: int, spacing: float = 2.5, *, inhale: float = 1.0) -> Phantom:
    """A lifelike chest CT of the made-up person `seed`, with voxels of `spacing` mm.

    `inhale` runs from 0 (breathed out) to 1. The same seed is the same person at any breath and spacing.

    >>> phantom = chest_phantom(seed=0)
    >>> sitk.WriteImage(phantom.ct, "synthetic.nrrd")
    """
    if not (0.5 <= spacing <= 10 and 0 <= inhale <= 1):
        raise InputError(f"a phantom needs a spacing of 0.5 to 10 mm and inhale 0 to 1, not {spacing} and {inhale}.")
    random = np.random.default_rng(seed)
    knots = np.moveaxis(np.mgrid[(slice(-0.5, 0.5, _KNOTS * 1j),) * 3][::-1], 0, -1) * _FIELD_OF_VIEW
    sources = (_in_anatomy(_breathed_in(knots, 1 - inhale), random) - CORNER) / STEP
    axes = [np.arange(-extent / 2, extent / 2, spacing) for extent in _FIELD_OF_VIEW]
    at = _interpolated(np.moveaxis(sources, -1, 0)[::-1], axes)

    tissues, distances = anatomy()
    hu = ndimage.map_coordinates(tissues, at, order=1, mode="nearest")
    # Interpolation is the whole cost, so the lungs' surface is looked for only where every other voxel comes near it.
    rough = ndimage.map_coordinates(distances, at[:, ::2, ::2, ::2], order=1, mode="nearest")
    rough = rough.repeat(2, 2).repeat(2, 1).repeat(2, 0)[tuple(map(slice, hu.shape))]
    lung, near = rough < 0, abs(rough) < 2.5 * spacing
    lung[near] = ndimage.map_coordinates(distances, at[:, near], order=1, mode="nearest") < 0
    labels = lung * np.where(at[2] < -CORNER[0] / STEP, np.uint8(RIGHT), np.uint8(LEFT))

    # The same tissue in less air is denser.
    density = random.uniform(0.8, 1.2) * (1.45 - 0.45 * inhale)
    hu[lung] += (density - 1) * np.minimum(hu[lung] + 1000, -0.18 * np.minimum(hu[lung], 0))
    np.maximum(hu, _couch(*axes[:2]), out=hu)
    hu += _NOISE * random.standard_normal(hu.shape, np.float32)
    return Phantom(_image(hu.round().astype(np.int16), spacing, seed), _image(labels, spacing, seed))


def _breathed_in(points: Floats, exhaled: float) -> Floats:
    """Where the tissue at `points` (..., 3) lies at full inhale: the diaphragm lower and the chest wider."""
    x, y, z = np.moveaxis(points, -1, 0)
    descent = 28 * np.exp(-(((z + 90) / 130) ** 2) - (x / 150) ** 4 - ((y - 10) / 115) ** 4)
    return points + exhaled * np.stack([0.02 * x, 0.035 * (y - BACK), -descent], axis=-1)


def _in_anatomy(points: Floats, random: np.random.Generator) -> Floats:
    """Where a random person's `points` (..., 3) lie in the common anatomy."""

    def normal(*shape: int) -> Floats:
        return random.standard_normal(shape).clip(-2, 2)  # no giants, who would not fit the scanner

    pivot = np.array([0, BACK, 0])  # everyone's back rests on the couch
    pose = Rotation.from_rotvec(normal(3) * (0.8, 2, 2), degrees=True).as_matrix()
    size = np.exp(0.035 * normal(1) + normal(3) * (0.025, 0.04, 0.035))
    points = (points - pivot - normal(3) * (3, 0, 3)) @ pose / size + pivot
    points[..., 0] *= 1 + 0.03 * normal(1) * points[..., 2] / 130  # a tapering or a barrel chest
    anywhere = [(centre, 35, (2.5, 2.5, 2.5)) for centre in random.uniform(-1, 1, (24, 3)) * (130, 80, 130)]
    moved = points.copy()
    for centre, reach, deviation in [*_VARIATIONS, *anywhere]:
        offsets = (points - centre) / reach
        moved += np.exp(-dots(offsets, offsets) / 2)[..., None] * (normal(3) * deviation)
    return moved


def _interpolated(values: Floats, axes: list[Floats]) -> Floats:
    """(3, z, y, x) values at the knots, linearly interpolated to the voxels at `axes` (x, y, z)."""
    x, y, z = (
        np.maximum(1 - abs((axis[:, None] / extent + 0.5) * (_KNOTS - 1) - np.arange(_KNOTS)), 0).astype(np.float32)
        for axis, extent in zip(axes, _FIELD_OF_VIEW, strict=True)
    )
    return np.einsum("cijk,zi,yj->czyk", values.astype(np.float32), z, y, optimize=True) @ x.T


def _couch(x: Floats, y: Floats) -> Floats:
    """(y, x) HU of a curved shell with a core of foam."""
    depth = abs(y[:, None] - (BACK + 16 - x**2 / 1500)) + np.maximum(abs(x) - 175, 0)
    return np.interp(depth, [6, 8, 10, 12], [-930, 150, 150, -1000]).astype(np.float32)


def _image(voxels: np.ndarray, spacing: float, seed: int) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((float(spacing),) * 3)
    image.SetOrigin(-_FIELD_OF_VIEW / 2)
    for key in ("ShapeMC_synthetic", "ITK_FileNotes"):  # NIfTI keeps only the second
        image.SetMetaData(key, f"synthetic chest phantom, seed {seed}; not a patient")
    return image
