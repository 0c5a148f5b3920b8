"""Synthetic chest CTs with known lungs, for the demo and for tests."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shapemc.arrays import Bools, Floats, dot_products, lengths
from shapemc.errors import InputError
from shapemc.imaging.lung_segmentation import LEFT, RIGHT

# The one synthetic chest that every phantom is a warp of.
#
# Organs are implicit shapes: roughly the distance to their surface in mm, negative inside. The
# origin is in the middle of the chest, and the frame is LPS.


STEP = 2.0  # mm between samples
CORNER = np.array([-184.0, -126.0, -180.0])
BACK = 118.0  # y of the skin on the couch
LUNG = -870.0
_AIR, _FAT, _MUSCLE, _LIVER, _BLOOD, _MARROW, _BONE = -1000.0, -100.0, 45.0, 70.0, 110.0, 220.0, 600.0

_AXES = [np.arange(start, -start + 1, STEP, dtype=np.float32) for start in CORNER]
_X, _Y, _Z = _AXES[0][None, None], _AXES[1][None, :, None], _AXES[2][:, None, None]


@cache
def anatomy() -> tuple[Floats, Floats]:
    """HU, and the distance to the lungs' surface, as (z, y, x) arrays from CORNER on. The lungs part at x = 0."""
    cage = _cage()
    spine = np.hypot(_X, np.minimum(_Y - 58, 0)) - 21
    heart = _heart()
    domes = np.where(_X < 0, -50, -64).astype(np.float32) - (abs(_X) - 55) ** 2 / 125 - (_Y + 25) ** 2 / 160
    abdomen = 0.7 * (_Z - domes)
    widening = np.maximum(_Z - 70, 0) ** 2 / 260  # toward the neck
    mediastinum = (np.hypot((_X - 3) / (23 + widening), (_Y - 5) / 58) - 1) * 23
    fat_pad = np.sqrt((_X - 32) ** 2 + (_Y + 70) ** 2 + (_Z + 88) ** 2) - 42  # between the heart and the diaphragm
    # The aorta is a bent tube: up from the heart, over the left bronchus, and down beside the spine.
    aorta = np.hypot(np.hypot(_Y - 2, np.maximum(_Z - 40, 0)) - 37, _X - 13 - np.minimum(_Y, 30) / 3) - 12
    aorta = np.maximum(aorta, np.minimum(-_Y, -20 - _Z))
    hila = np.sqrt((abs(_X) - 22) ** 2 + (_Y - 10) ** 2 + (0.7 * (_Z - 12)) ** 2) - 19
    centre = _blend(
        _blend(mediastinum, spine, 10), np.minimum(np.minimum(heart, aorta) - 2, np.minimum(hila, fat_pad)), 14
    )
    lungs = -_blend(_blend(-cage, abdomen, 7), np.minimum(centre, abs(_X) - 1.2), 9)

    skin = _skin()
    hu = np.full(cage.shape, _AIR, np.float32)
    _paint(hu, skin, _FAT)
    _paint(hu, np.maximum(skin + 13, np.minimum(cage - 20, 20 - _Y)), _MUSCLE)
    _paint(hu, cage, _FAT / 2)
    _paint(hu, np.maximum(abdomen, cage) + 2, _LIVER)
    _paint(hu, np.minimum(heart, aorta), _BLOOD)
    _paint_bones(hu, cage)
    parenchyma = np.full_like(hu, LUNG) + _Y / 4  # gravity compresses the back of the lung
    for side in (-1, 1):
        _paint_vessels(parenchyma, (lungs < -4) & (side * _X > 0), np.array([side * 30.0, 8, 12]))
    _paint(hu, lungs, parenchyma)
    _paint_airways(hu)
    _paint_tube(hu, (58, 0, -92), (74, 12, -98), 17, _AIR)  # the stomach's bubble
    _paint_tube(hu, (30, -55, -150), (90, -30, -145), 11, _AIR)  # the colon
    hu.flags.writeable = lungs.flags.writeable = False
    return hu, lungs


def _cage() -> Floats:
    """The inside of the ribs: a tall dome on each side, the two overlapping at the midline."""
    across, deep, high = abs(_X) - 47, _Y - 17, _Z + 80
    across = abs(across) / np.where(across > 0, 91, 100).astype(np.float32)
    deep = abs(deep) / np.where(deep > 0, 75, 112).astype(np.float32)
    high = abs(high) / np.where(high > 0, 212, 300).astype(np.float32)
    return 78 * (np.sqrt(across**2.3 + deep**2.3 + high**2.4) - 1)


def _skin() -> Floats:
    """A rounded trunk that slopes in to the neck."""
    neck = np.clip((_Z - 135) / 55, 0, 1) ** 2
    front = -118 + 70 * np.clip((_Z + 10) / 190, 0, 1) ** 2
    back = BACK - 35 * np.clip((_Z - 70) / 110, 0, 1) ** 2
    across, deep = _X / (166 - 105 * neck), (2 * _Y - front - back) / (back - front)
    return 90 * (np.sqrt(abs(across) ** 2.8 + abs(deep) ** 2.8) - 1)


def _heart() -> Floats:
    """An ellipsoid whose tip points left, forward and down."""
    x, y, z = _X - 24, _Y + 36, _Z + 42
    along, across = 0.8 * x - 0.6 * y, 0.6 * x + 0.8 * y
    return 52 * (np.sqrt((along / 76) ** 2 + (across / 52) ** 2 + ((z + 0.3 * along) / 64) ** 2) - 1)


def _paint_bones(hu: Floats, cage: Floats) -> None:
    def repeated(height: Floats, period: float) -> Floats:
        return abs(height % period - period / 2)

    ribs = np.maximum(abs(cage - 6.5) - 3.5, repeated(_Z - 0.45 * _Y, 27) - 6)
    _paint(hu, np.maximum(ribs, np.maximum(np.where(_Y < 0, 40, 12) - abs(_X), -150 - _Z)), _BONE)
    sternum = np.maximum(abs(cage - 8) - 5, np.maximum(np.maximum(abs(_X) - 14, _Y + 20), abs(_Z - 15) - 75))
    _paint(hu, sternum, _MARROW)
    canal = np.hypot(_X, _Y - 83) - 7
    arch = np.maximum(np.minimum(canal - 5, np.hypot(_X * 2.5, _Y - 98) - 10), -canal)
    vertebra = np.minimum(np.hypot(_X, _Y - 58) - 17, arch)
    _paint(hu, np.maximum(vertebra, repeated(_Z, 25) - 10), np.where(vertebra < -2.5, _MARROW, _BONE))


def _paint_airways(hu: Floats) -> None:
    carina, right, left = (0, 12, 42), (-30, 16, 14), (38, 18, 12)
    tubes = [((0, -8, 185), carina, 9), (carina, right, 6.5), (carina, left, 6)]
    tubes += [(right, (-48, 30, -22), 3), ((-20, 15, 24), (-52, 12, 42), 3)]
    tubes += [(left, (58, 34, -22), 3), (left, (60, 4, 30), 3)]
    for wall, value in ((1.5, _MUSCLE), (0, _AIR)):
        for start, end, radius in tubes:
            _paint_tube(hu, start, end, radius + wall, value)


def _paint_vessels(hu: Floats, lung: Bools, hilum: Floats) -> None:
    """A space-filling tree: each branch heads for the middle of its territory, which is then halved."""
    spots = np.argwhere(lung[::3, ::3, ::3])[:, ::-1] * 3 * STEP + CORNER
    branches = [(hilum, spots)]
    for radius in 6.0 * 0.82 ** np.arange(9):
        forks = []
        for start, territory in branches:
            middle = territory.mean(axis=0)
            end = start + 0.55 * (middle - start)
            _paint_tube(hu, start, end, radius, _BLOOD)
            spread = territory - middle
            half = spread @ np.linalg.eigh(spread.T @ spread)[1][:, -1] > 0
            forks += [(end, territory[half]), (end, territory[~half])]
        branches = forks


def _paint_tube(hu: Floats, start: ArrayLike, end: ArrayLike, radius: float, value: float) -> None:
    ends = (np.array([start, end])[:, ::-1] - CORNER[::-1]) / STEP
    reach = radius / STEP + 1
    box = tuple(map(slice, (ends.min(axis=0) - reach).astype(int), (ends.max(axis=0) + reach + 1).astype(int)))
    offsets = np.moveaxis(np.indices(hu[box].shape), 0, -1) + ([side.start for side in box] - ends[0])
    axis = ends[1] - ends[0]
    along = np.clip(offsets @ axis / dot_products(axis, axis), 0, 1)
    _paint(hu[box], STEP * lengths(offsets - along[..., None] * axis) - radius, value)


def _paint(hu: Floats, distance: Floats, value: Floats | float) -> None:
    """Fill a shape, with partial volume at its surface."""
    hu += np.clip(0.5 - distance / STEP, 0, 1) * (value - hu)


def _blend(a: Floats, b: Floats, width: float) -> Floats:
    """The union of two shapes, with the crease between them rounded over `width` mm."""
    return np.minimum(a, b) - np.maximum(width - abs(a - b), 0) ** 2 / (4 * width)


# Synthetic chest CTs with known lungs, for the demo and for tests.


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
        moved += np.exp(-dot_products(offsets, offsets) / 2)[..., None] * (normal(3) * deviation)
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
