"""Synthetic chest CTs with known lungs, for the demo and for tests.

1. `anatomy` draws one reference chest. Each organ is an implicit shape: an array that holds roughly the signed
   distance to the organ's surface in mm, and is negative inside. The minimum of two shapes is their union, the maximum
   is their intersection, and adding a number shrinks a shape by that many mm.
2. `chest_phantom` deforms the reference chest by a smooth random map, which stands for the differences between people,
   and by a breathing motion. It then adds the couch and noise.

Coordinates are LPS mm, with the origin in the middle of the chest. Arrays are indexed [z, y, x].

The numbers in this module are not measurements. They were set by trial during development, so that the result looks
like the CT of an adult. In the formula of an organ, a number subtracted from a coordinate is the organ's position, and
a divisor is its half-size along that axis, both in mm.
"""

from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from shapemc.arrays import Bools, Floats, dot_products, lengths
from shapemc.errors import InputError
from shapemc.imaging.lung_segmentation import LEFT, RIGHT
from shapemc.imaging.morphology import box_start

AIR_HU = -1000.0
LUNG_HU = -870.0
FAT_HU = -100.0
MEDIASTINUM_HU = -50.0
MUSCLE_HU = 45.0
LIVER_HU = 70.0
BLOOD_HU = 110.0
MARROW_HU = 220.0
BONE_HU = 600.0
COUCH_FOAM_HU = -930
COUCH_SHELL_HU = 150
NOISE_HU = 15.0  # standard deviation

# The grid of the reference chest, and its coordinates as arrays that broadcast to [z, y, x].
REFERENCE_SPACING_MM = 2.0
REFERENCE_ORIGIN = np.array([-184.0, -126.0, -180.0])
_REFERENCE_AXES = [np.arange(start, -start + 1, REFERENCE_SPACING_MM, dtype=np.float32) for start in REFERENCE_ORIGIN]
X = _REFERENCE_AXES[0][None, None, :]
Y = _REFERENCE_AXES[1][None, :, None]
Z = _REFERENCE_AXES[2][:, None, None]
BACK_Y = 118.0  # where the skin rests on the couch

# The tree of vessels in each lung
VESSEL_GENERATIONS = 9
ROOT_VESSEL_RADIUS_MM = 6.0
VESSEL_RADIUS_RATIO = 0.82  # from one generation to the next
VESSEL_LENGTH_FRACTION = 0.55  # of the distance from a vessel's start to the centre of the region that it supplies
VESSEL_SAMPLING_VOXELS = 3

# The phantom's grid
FIELD_OF_VIEW_MM = np.array([390.0, 300.0, 340.0])  # centred on the origin
MIN_SPACING_MM = 0.5
MAX_SPACING_MM = 10
KNOTS_PER_AXIS = 31  # the deformation is smooth, so it is computed at these knots and interpolated between them
SURFACE_BAND_VOXELS = 2.5  # on either side of the lungs' surface, in which every voxel is tested

# Breathing, from exhale to inhale
DIAPHRAGM_DESCENT_MM = 28
LATERAL_EXPANSION = 0.02
ANTERIOR_EXPANSION = 0.035
EXHALE_DENSITY_GAIN = 0.45  # the lung is this fraction denser at exhale

# The differences between people. The vectors are standard deviations along (x, y, z).
MAX_STANDARD_DEVIATIONS = 2  # random numbers are clipped here, so that everyone fits into the field of view
ROTATION_DEGREES = (0.8, 2, 2)
TRANSLATION_MM = (3, 0, 3)
LOG_SIZE = 0.035
LOG_PROPORTIONS = (0.025, 0.04, 0.035)
TAPER = 0.03  # the relative change in width at the height of the apices
APEX_Z = 130
LUNG_DENSITY_RANGE = (0.8, 1.2)  # relative to the reference
VESSEL_DENSITY_DAMPING = 0.18  # makes the change in density fall to zero for voxels as dense as water


class _Bump(NamedTuple):
    """A random displacement of the tissue around one point, which falls off like a Gaussian."""

    centre: ArrayLike
    sigma_mm: float
    displacement_mm: tuple[float, float, float]  # standard deviations along (x, y, z)


ANATOMICAL_BUMPS = [
    _Bump(centre=(-60, 0, -80), sigma_mm=65, displacement_mm=(2, 2, 10)),  # right dome of the diaphragm
    _Bump(centre=(60, 0, -90), sigma_mm=65, displacement_mm=(2, 2, 10)),  # left dome of the diaphragm
    _Bump(centre=(65, -55, -35), sigma_mm=45, displacement_mm=(7, 4, 3)),  # apex of the heart
    _Bump(centre=(-35, -30, -25), sigma_mm=35, displacement_mm=(5, 2, 2)),  # right atrium
    _Bump(centre=(0, -85, 10), sigma_mm=55, displacement_mm=(4, 6, 2)),  # sternum
    _Bump(centre=(0, 60, 20), sigma_mm=70, displacement_mm=(4, 3, 0)),  # spine
    _Bump(centre=(-45, 10, 125), sigma_mm=45, displacement_mm=(3, 4, 5)),  # apex of the right lung
    _Bump(centre=(45, 10, 125), sigma_mm=45, displacement_mm=(3, 4, 5)),  # apex of the left lung
]
RANDOM_BUMP_COUNT = 24
RANDOM_BUMP_RANGE_MM = (130, 80, 130)  # the centres lie within this distance of the origin along (x, y, z)
RANDOM_BUMP_SIGMA_MM = 35
RANDOM_BUMP_DISPLACEMENT_MM = (2.5, 2.5, 2.5)


class _Tube(NamedTuple):
    """A cylinder with rounded ends."""

    start: ArrayLike
    end: ArrayLike
    radius: float


CARINA = (0, 12, 42)
RIGHT_BRONCHUS_END = (-30, 16, 14)
LEFT_BRONCHUS_END = (38, 18, 12)
AIRWAY_WALL_MM = 1.5
AIRWAYS = [
    _Tube(start=(0, -8, 185), end=CARINA, radius=9),  # trachea
    _Tube(start=CARINA, end=RIGHT_BRONCHUS_END, radius=6.5),  # right main bronchus
    _Tube(start=CARINA, end=LEFT_BRONCHUS_END, radius=6),  # left main bronchus
    _Tube(start=RIGHT_BRONCHUS_END, end=(-48, 30, -22), radius=3),  # to the right lower lobe
    _Tube(start=(-20, 15, 24), end=(-52, 12, 42), radius=3),  # to the right upper lobe
    _Tube(start=LEFT_BRONCHUS_END, end=(58, 34, -22), radius=3),  # to the left lower lobe
    _Tube(start=LEFT_BRONCHUS_END, end=(60, 4, 30), radius=3),  # to the left upper lobe
]
BOWEL_GAS = [
    _Tube(start=(58, 0, -92), end=(74, 12, -98), radius=17),  # stomach
    _Tube(start=(30, -55, -150), end=(90, -30, -145), radius=11),  # colon
]


@dataclass(frozen=True, eq=False, repr=False)
class Phantom:
    """A synthetic CT and its true lungs, on the same LPS grid.

    Attributes:
        ct: The CT in HU.
        labels: The label map, with 1 for the right lung and 2 for the left lung.
    """

    ct: sitk.Image
    labels: sitk.Image

    def __repr__(self) -> str:
        size = " × ".join(str(count) for count in self.ct.GetSize())
        return f"Phantom({size} voxels of {self.ct.GetSpacing()[0]:g} mm)"


def chest_phantom(seed: int, spacing: float = 2.5, *, inhale: float = 1.0) -> Phantom:
    """Return a synthetic chest CT with its true lungs.

    Args:
        seed: Chooses the synthetic person. The same seed gives the same person at any spacing and breath.
        spacing: The size of a voxel in mm, from 0.5 to 10.
        inhale: The depth of the breath, from 0 (exhale) to 1 (inhale).

    Example:
        >>> chest_phantom(seed=0, spacing=5)
        Phantom(78 × 60 × 68 voxels of 5 mm)
    """
    if not (MIN_SPACING_MM <= spacing <= MAX_SPACING_MM and 0 <= inhale <= 1):
        raise InputError(
            f"A phantom needs a spacing of {MIN_SPACING_MM} to {MAX_SPACING_MM} mm and an inhale of 0 to 1, "
            f"not {spacing} and {inhale}."
        )
    rng = np.random.default_rng(seed)
    x, y, z = (np.arange(-extent / 2, extent / 2, spacing) for extent in FIELD_OF_VIEW_MM)

    # Find the place in the reference chest from which each voxel takes its value.
    knots = _knot_positions()
    knots_in_reference = _person_to_reference(positions_at_inhale(knots, 1 - inhale), rng)
    knot_indices = (knots_in_reference - REFERENCE_ORIGIN) / REFERENCE_SPACING_MM
    indices = _interpolate_knots(np.moveaxis(knot_indices, -1, 0)[::-1], x, y, z)

    reference_hu, lung_distances = anatomy()
    hu = _sample(reference_hu, indices)
    is_lung = _lung_mask(lung_distances, indices, spacing)
    midline_index = -REFERENCE_ORIGIN[0] / REFERENCE_SPACING_MM
    sides = np.where(indices[2] < midline_index, np.uint8(RIGHT), np.uint8(LEFT))
    labels = np.where(is_lung, sides, np.uint8(0))

    # The density of the lung differs between people, and is higher at exhale, when it holds less air.
    density = rng.uniform(*LUNG_DENSITY_RANGE) * (1 + EXHALE_DENSITY_GAIN - EXHALE_DENSITY_GAIN * inhale)
    lung_hu = hu[is_lung]
    hu_above_air = np.minimum(lung_hu - AIR_HU, -VESSEL_DENSITY_DAMPING * np.minimum(lung_hu, 0))
    hu[is_lung] += (density - 1) * hu_above_air

    np.maximum(hu, _couch(x, y), out=hu)
    hu += NOISE_HU * rng.standard_normal(hu.shape, np.float32)
    ct = _synthetic_image(hu.round().astype(np.int16), spacing, seed)
    return Phantom(ct, _synthetic_image(labels, spacing, seed))


def _knot_positions() -> Floats:
    """Return the [z, y, x, 3] positions of the knots, which span the field of view."""
    fractions = np.linspace(-0.5, 0.5, KNOTS_PER_AXIS)
    z, y, x = np.meshgrid(fractions, fractions, fractions, indexing="ij")
    return np.stack([x, y, z], axis=-1) * FIELD_OF_VIEW_MM


def positions_at_inhale(points: Floats, exhaled: float) -> Floats:
    """Return where the tissue at the (..., 3) points lies at full inhale, when `exhaled` (0 to 1) of a breath is out.

    The diaphragm descends, and the chest widens while the back stays on the couch.
    """
    x, y, z = np.moveaxis(points, -1, 0)
    nearness_to_diaphragm = np.exp(-(((z + 90) / 130) ** 2) - (x / 150) ** 4 - ((y - 10) / 115) ** 4)
    shift_x = LATERAL_EXPANSION * x
    shift_y = ANTERIOR_EXPANSION * (y - BACK_Y)
    shift_z = -DIAPHRAGM_DESCENT_MM * nearness_to_diaphragm
    return points + exhaled * np.stack([shift_x, shift_y, shift_z], axis=-1)


def _person_to_reference(points: Floats, rng: np.random.Generator) -> Floats:
    """Return where the (..., 3) points of a randomly drawn person lie in the reference chest."""

    def normal(count: int) -> Floats:
        return rng.standard_normal(count).clip(-MAX_STANDARD_DEVIATIONS, MAX_STANDARD_DEVIATIONS)

    rotation = Rotation.from_rotvec(normal(3) * ROTATION_DEGREES, degrees=True).as_matrix()
    scales = np.exp(LOG_SIZE * normal(1) + normal(3) * LOG_PROPORTIONS)
    translation = normal(3) * TRANSLATION_MM
    pivot = np.array([0, BACK_Y, 0])  # everyone's back rests on the couch
    points = (points - pivot - translation) @ rotation / scales + pivot
    points[..., 0] *= 1 + TAPER * normal(1) * points[..., 2] / APEX_Z

    random_centres = rng.uniform(-1, 1, (RANDOM_BUMP_COUNT, 3)) * RANDOM_BUMP_RANGE_MM
    random_bumps = [_Bump(centre, RANDOM_BUMP_SIGMA_MM, RANDOM_BUMP_DISPLACEMENT_MM) for centre in random_centres]
    moved = points.copy()
    for bump in [*ANATOMICAL_BUMPS, *random_bumps]:
        offsets = (points - np.asarray(bump.centre)) / bump.sigma_mm
        weights = np.exp(-dot_products(offsets, offsets) / 2)
        moved += weights[..., None] * (normal(3) * bump.displacement_mm)
    return moved


def _interpolate_knots(values: Floats, x: Floats, y: Floats, z: Floats) -> Floats:
    """Return [3, z, y, x] values at the knots, interpolated linearly to the voxels with these coordinates in mm."""
    matrices = []
    for coordinates, extent in zip((x, y, z), FIELD_OF_VIEW_MM, strict=True):
        knot_indices = (coordinates[:, None] / extent + 0.5) * (KNOTS_PER_AXIS - 1)
        weights = np.maximum(1 - abs(knot_indices - np.arange(KNOTS_PER_AXIS)), 0)
        matrices.append(weights.astype(np.float32))
    matrix_x, matrix_y, matrix_z = matrices
    along_z_and_y = np.einsum("cijk,zi,yj->czyk", values.astype(np.float32), matrix_z, matrix_y, optimize=True)
    return along_z_and_y @ matrix_x.T


def _sample(reference: Floats, indices: Floats) -> Floats:
    """Return an array of the reference chest, interpolated linearly at the [3, ...] indices (z, y, x)."""
    return ndimage.map_coordinates(reference, indices, order=1, mode="nearest")


def _lung_mask(lung_distances: Floats, indices: Floats, spacing: float) -> Bools:
    """Return which of the voxels with the [3, z, y, x] reference indices lie in a lung."""
    # Interpolation takes most of the time. It is therefore done at every second voxel first, and at all voxels only
    # near the surface.
    depth, height, width = indices.shape[1:]
    coarse = _sample(lung_distances, indices[:, ::2, ::2, ::2])
    approximate = coarse.repeat(2, axis=2).repeat(2, axis=1).repeat(2, axis=0)[:depth, :height, :width]
    is_lung = approximate < 0
    is_near_surface = abs(approximate) < SURFACE_BAND_VOXELS * spacing
    is_lung[is_near_surface] = _sample(lung_distances, indices[:, is_near_surface]) < 0
    return is_lung


def _couch(x: Floats, y: Floats) -> Floats:
    """Return the [y, x] HU of the couch, which is a curved shell with a core of foam."""
    middle_y = BACK_Y + 16 - x**2 / 1500
    beyond_edge = np.maximum(abs(x) - 175, 0)
    distances_from_middle = abs(y[:, None] - middle_y) + beyond_edge
    layer_distances = [6, 8, 10, 12]
    layer_hu = [COUCH_FOAM_HU, COUCH_SHELL_HU, COUCH_SHELL_HU, AIR_HU]
    return np.interp(distances_from_middle, layer_distances, layer_hu).astype(np.float32)


def _synthetic_image(voxels: NDArray[Any], spacing: float, seed: int) -> sitk.Image:
    """Return the voxels as an image whose metadata says that it is not a patient."""
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((float(spacing),) * 3)
    image.SetOrigin(-FIELD_OF_VIEW_MM / 2)
    for key in ("ShapeMC_synthetic", "ITK_FileNotes"):  # NIfTI keeps only the second
        image.SetMetaData(key, f"synthetic chest phantom, seed {seed}; not a patient")
    return image


# The reference chest


@cache
def anatomy() -> tuple[Floats, Floats]:
    """Return the reference chest as two read-only [z, y, x] arrays: its HU, and the implicit shape of its lungs.

    The plane x = 0 separates the two lungs.
    """
    cavity = _thoracic_cavity(X, Y, Z)
    abdomen = _abdomen(X, Y, Z)
    heart_and_aorta = _union(_heart(X, Y, Z), _aorta(X, Y, Z))
    lungs = _lungs(X, Y, Z, cavity, abdomen, heart_and_aorta)
    body = _body()
    muscle = _intersection(body + 13, _union(cavity - 20, 20 - Y))  # around the ribs and in the back, under the fat

    # Each organ is painted over the earlier ones.
    hu = np.full(cavity.shape, AIR_HU, np.float32)
    _paint(hu, body, FAT_HU)
    _paint(hu, muscle, MUSCLE_HU)
    _paint(hu, cavity, MEDIASTINUM_HU)
    _paint(hu, _intersection(abdomen, cavity) + 2, LIVER_HU)
    _paint(hu, heart_and_aorta, BLOOD_HU)
    _paint_bones(hu, cavity)
    _paint(hu, lungs, _lung_tissue(lungs))
    for airway in AIRWAYS:
        _paint_tube(hu, airway._replace(radius=airway.radius + AIRWAY_WALL_MM), MUSCLE_HU)
    for tube in [*AIRWAYS, *BOWEL_GAS]:
        _paint_tube(hu, tube, AIR_HU)

    hu.flags.writeable = False
    lungs.flags.writeable = False
    return hu, lungs


def reference_lungs(step: int) -> Floats:
    """Return the [z, y, x] implicit shape of the reference chest's lungs alone, at every `step`-th voxel."""
    axes = (X[:, :, ::step], Y[:, ::step], Z[::step])
    return _lungs(*axes, _thoracic_cavity(*axes), _abdomen(*axes), _union(_heart(*axes), _aorta(*axes)))


def _thoracic_cavity(x: Floats, y: Floats, z: Floats) -> Floats:
    """Return the space inside the ribs: a tall superellipsoid on each side, the two overlapping at the midline."""
    lateral = _relative_distance(abs(x) - 47, below=100, above=91)
    posterior = _relative_distance(y - 17, below=112, above=75)
    superior = _relative_distance(z + 80, below=300, above=212)
    relative_radius = np.sqrt(lateral**2.3 + posterior**2.3 + superior**2.4)
    return 78 * (relative_radius - 1)


def _relative_distance(offsets: Floats, below: float, above: float) -> Floats:
    """Return the size of the offsets in half-sizes of a shape, which differ on the negative and the positive side."""
    half_sizes: Floats = np.where(offsets > 0, above, below).astype(np.float32)
    return np.abs(offsets) / half_sizes


def _abdomen(x: Floats, y: Floats, z: Floats) -> Floats:
    """Return the space below the two domes of the diaphragm. The right dome is the higher one."""
    top_z = np.where(x < 0, -50, -64).astype(np.float32)
    diaphragm_z = top_z - (abs(x) - 55) ** 2 / 125 - (y + 25) ** 2 / 160
    return 0.7 * (z - diaphragm_z)  # the domes slope, so the distance to them is less than the height above them


def _heart(x: Floats, y: Floats, z: Floats) -> Floats:
    """Return an ellipsoid whose apex points to the left, forward and down."""
    long_axis = 0.8 * (x - 24) - 0.6 * (y + 36)
    short_axis = 0.6 * (x - 24) + 0.8 * (y + 36)
    vertical_axis = z + 42 + 0.3 * long_axis
    return 52 * (np.sqrt((long_axis / 76) ** 2 + (short_axis / 52) ** 2 + (vertical_axis / 64) ** 2) - 1)


def _aorta(x: Floats, y: Floats, z: Floats) -> Floats:
    """Return a bent tube that rises from the heart, arches over the left bronchus, and descends beside the spine."""
    sagittal_offset = np.hypot(y - 2, np.maximum(z - 40, 0)) - 37  # from a half circle with two vertical legs
    lateral_offset = x - 13 - np.minimum(y, 30) / 3
    tube = np.hypot(sagittal_offset, lateral_offset) - 12
    posterior_or_above_heart = _union(-y, -20 - z)  # ends the anterior leg in the heart
    return _intersection(tube, posterior_or_above_heart)


def _lungs(x: Floats, y: Floats, z: Floats, cavity: Floats, abdomen: Floats, heart_and_aorta: Floats) -> Floats:
    """Return the lungs: the thoracic cavity without the abdomen and without the organs between the lungs."""
    widening_toward_neck = np.maximum(z - 70, 0) ** 2 / 260
    mediastinum = (np.hypot((x - 3) / (23 + widening_toward_neck), (y - 5) / 58) - 1) * 23
    spine = np.hypot(x, np.minimum(y - 58, 0)) - 21
    hila = np.sqrt((abs(x) - 22) ** 2 + (y - 10) ** 2 + (0.7 * (z - 12)) ** 2) - 19
    fat_pad = np.sqrt((x - 32) ** 2 + (y + 70) ** 2 + (z + 88) ** 2) - 42  # between the heart and the diaphragm
    junction = abs(x) - 1.2  # the thin wall where the lungs meet

    central_column = _smooth_union(mediastinum, spine, width=10)
    central_organs = _smooth_union(central_column, _union(heart_and_aorta - 2, hila, fat_pad), width=14)
    chest_wall_and_abdomen = _smooth_union(-cavity, abdomen, width=7)
    return -_smooth_union(chest_wall_and_abdomen, _union(central_organs, junction), width=9)


def _body() -> Floats:
    """Return a rounded trunk that narrows toward the neck."""
    half_width = 166 - 105 * np.clip((Z - 135) / 55, 0, 1) ** 2
    front_y = -118 + 70 * np.clip((Z + 10) / 190, 0, 1) ** 2
    back_y = BACK_Y - 35 * np.clip((Z - 70) / 110, 0, 1) ** 2
    lateral = X / half_width
    posterior = (2 * Y - front_y - back_y) / (back_y - front_y)
    return 90 * (np.sqrt(abs(lateral) ** 2.8 + abs(posterior) ** 2.8) - 1)


def _paint_bones(hu: Floats, cavity: Floats) -> None:
    """Paint the ribs, the sternum and the vertebrae."""
    rib_shell = abs(cavity - 6.5) - 3.5
    sloping_bands = _bands(Z - 0.45 * Y, period=27, thickness=12)
    away_from_midline = np.where(Y < 0, 40, 12) - abs(X)
    above_lowest_rib = -150 - Z
    _paint(hu, _intersection(rib_shell, sloping_bands, away_from_midline, above_lowest_rib), BONE_HU)

    sternum_shell = abs(cavity - 8) - 5
    anterior_strip = _intersection(abs(X) - 14, Y + 20, abs(Z - 15) - 75)
    _paint(hu, _intersection(sternum_shell, anterior_strip), MARROW_HU)

    spinal_canal = np.hypot(X, Y - 83) - 7
    spinous_process = np.hypot(X * 2.5, Y - 98) - 10
    vertebral_arch = _intersection(_union(spinal_canal - 5, spinous_process), -spinal_canal)
    vertebral_body = np.hypot(X, Y - 58) - 17
    column = _union(vertebral_body, vertebral_arch)
    vertebrae = _intersection(column, _bands(Z, period=25, thickness=20))
    is_under_cortex = column < -2.5
    _paint(hu, vertebrae, np.where(is_under_cortex, MARROW_HU, BONE_HU))


def _lung_tissue(lungs: Floats) -> Floats:
    """Return the HU that the lungs are filled with: parenchyma and a tree of vessels on each side."""
    hu = np.full_like(lungs, LUNG_HU) + Y / 4  # gravity makes the back of the lung denser
    interior = lungs < -4
    for side in (-1, 1):
        hilum = np.array([side * 30.0, 8, 12])
        _paint_vessels(hu, interior & (side * X > 0), hilum)
    return hu


def _paint_vessels(hu: Floats, lung: Bools, hilum: Floats) -> None:
    """Paint a tree of vessels that fills the lung.

    Each vessel heads for the centre of the region that it supplies. That region is then halved across its longest
    axis, and each half gets a branch.
    """
    step = VESSEL_SAMPLING_VOXELS
    lung_points = np.argwhere(lung[::step, ::step, ::step])[:, ::-1] * step * REFERENCE_SPACING_MM + REFERENCE_ORIGIN
    vessels = [(hilum, lung_points)]
    for radius in ROOT_VESSEL_RADIUS_MM * VESSEL_RADIUS_RATIO ** np.arange(VESSEL_GENERATIONS):
        branches = []
        for start, region in vessels:
            centre = region.mean(axis=0)
            end = start + VESSEL_LENGTH_FRACTION * (centre - start)
            _paint_tube(hu, _Tube(start, end, radius), BLOOD_HU)
            offsets = region - centre
            _, principal_axes = np.linalg.eigh(offsets.T @ offsets)
            in_first_half = offsets @ principal_axes[:, -1] > 0
            branches.append((end, region[in_first_half]))
            branches.append((end, region[~in_first_half]))
        vessels = branches


def _paint_tube(hu: Floats, tube: _Tube, value: float) -> None:
    """Paint a tube. Its implicit shape is computed only in the box around it."""
    ends = (np.array([tube.start, tube.end])[:, ::-1] - REFERENCE_ORIGIN[::-1]) / REFERENCE_SPACING_MM  # array indices
    margin = tube.radius / REFERENCE_SPACING_MM + 1
    low = (ends.min(axis=0) - margin).astype(int)
    high = (ends.max(axis=0) + margin + 1).astype(int)
    box = tuple(map(slice, low, high))

    from_start = np.moveaxis(np.indices(hu[box].shape), 0, -1) + (box_start(box) - ends[0])
    axis = ends[1] - ends[0]
    fractions_along_axis = np.clip(from_start @ axis / dot_products(axis, axis), 0, 1)
    distances_to_axis = REFERENCE_SPACING_MM * lengths(from_start - fractions_along_axis[..., None] * axis)
    _paint(hu[box], distances_to_axis - tube.radius, value)


def _paint(hu: Floats, shape: Floats, value: Floats | float) -> None:
    """Fill an implicit shape with the HU `value`, in place, with partial volume at its surface."""
    inside_fractions = np.clip(0.5 - shape / REFERENCE_SPACING_MM, 0, 1)
    hu += inside_fractions * (value - hu)


def _bands(heights: Floats, period: float, thickness: float) -> Floats:
    """Return parallel slabs of `thickness` mm that repeat every `period` mm."""
    return abs(heights % period - period / 2) - thickness / 2


def _union(*shapes: Floats) -> Floats:
    return reduce(np.minimum, shapes)


def _intersection(*shapes: Floats) -> Floats:
    return reduce(np.maximum, shapes)


def _smooth_union(a: Floats, b: Floats, width: float) -> Floats:
    """Return the union of two shapes, with the crease between them rounded over `width` mm."""
    return np.minimum(a, b) - np.maximum(width - abs(a - b), 0) ** 2 / (4 * width)
