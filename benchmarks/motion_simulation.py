"""Simulated breathing of a real CT, which gives pairs of scans whose true motion is known.

The steps are:

1. Take the motion of the organs from a real breath: interpolate the dense landmark pairs of one DIR-Lab 4D CT
   (Castillo et al. 2009; Fu et al. 2019), stretched to the lungs of the CT. The chest wall has only the horizontal
   part of that motion, so the organs slide along the ribs. A scanner takes one slab of slices after another, and
   the patient does not breathe equally deeply each time. So the motion is scaled by a random factor in each slab.
2. Warp the chest cavity by the field of the organs, and the rest of the body by the field of the wall.
3. Make the lungs denser where they shrink, so that they keep their mass.
4. Scan both phases: blur them, sample them on the voxels of the scanner, and add independent noise.

The warping is done on finer voxels than the scanning. So a vessel falls differently on the voxels of each phase, as it
does in real scans. A simulation that warps the scanned voxels themselves makes every registration look too accurate.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.interpolate import RBFInterpolator

import shapemc
from common import DATA
from shapemc.arrays import Bools, Floats
from shapemc.geometry.affine import Affine
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, gaussian_blur, gaussian_matrix
from shapemc.imaging.images import grid_of, image_from_array

# The interpolation misses a landmark that is left out by 0.5 to 0.8 mm on average. Random motion with this standard
# deviation along each axis has a mean length of 0.64 mm.
ROUGHNESS = 0.4  # mm

# These were set by trial, so that the scans look like real ones.
MAX_FINE_VOXEL_SIZE = 1.7  # mm, of the voxels on which the CT is warped
SCAN_MARGIN = 30  # mm around the lungs
FIELD_SPACING = 6  # mm
LANDMARK_SMOOTHING = 3  # of the interpolation; it leaves the cross-validated error at the landmarks nearly unchanged
LANDMARK_INSET = 8  # mm from the outermost DIR-Lab landmarks to the surface of the lungs
WALL_SMOOTHING = 4  # nodes, the standard deviation of the Gaussian that smooths the motion of the chest wall
SPINE_DEPTH = 0.4  # the part of the lungs' depth, from the back, in which the spine lies between them
SURROUNDINGS = (5, 25)  # mm from the lungs, between which the tissue around them is scored
ROUGHNESS_WIDTH = 1  # nodes, the standard deviation of the Gaussian that smooths that random motion
SLAB_THICKNESS = 16  # mm
SLAB_STEPS = 3  # nodes along z, for each `FIELD_SPACING`, on which the slabs are represented
NOISE_BLUR = 0.6  # voxels; the noise of neighbouring voxels is correlated
LANDMARK_COUNT = 3000


@dataclass(frozen=True)
class Scanner:
    """How a phase is scanned.

    Attributes:
        spacing: the size of a voxel along x, y and z, in mm.
        blur: the standard deviation of the point spread function, in voxels. Below about 0.3 the scan is aliased.
        noise: the standard deviation of the noise, in HU.
        irregularity: the standard deviation of the depth of the breath between slabs, as a fraction of that depth.
    """

    spacing: tuple[float, float, float]
    blur: float
    noise: float
    irregularity: float


@dataclass(frozen=True, eq=False)
class ScanPair:
    """The CTs of two phases, and (n, 3) corresponding points in LPS mm.

    `landmarks` are the points at inhale and at exhale that score a registration. A simulation has them all over the
    lungs, and has `surroundings`, which are such points in the tissue around the lungs.
    """

    inhale: sitk.Image
    exhale: sitk.Image
    landmarks: tuple[Floats, Floats]
    surroundings: tuple[Floats, Floats] | None = None
    mask: sitk.Image | None = None
    exhale_mask: sitk.Image | None = None


def simulate_breath(ct: sitk.Image, dirlab_case: int, scanner: Scanner, depth: float = 1.0) -> ScanPair:
    """Return a CT as the inhale phase, and an exhale phase after `depth` times the breath of a DIR-Lab case."""
    rng = np.random.default_rng(dirlab_case)
    labels = shapemc.segment_lungs(ct)
    lung_voxels = np.argwhere(sitk.GetArrayViewFromImage(labels))[::20, ::-1]
    lung_points = grid_of(ct).to_world(lung_voxels.astype(float))

    steps = np.ceil(np.divide(scanner.spacing, MAX_FINE_VOXEL_SIZE)).astype(int)
    fine = _grid_around(lung_points, scanner.spacing / steps, grid_of(ct))
    ct = sitk.Clamp(ct, sitk.sitkFloat32, lowerBound=-1024)
    lungs = sitk.Cast(labels > 0, sitk.sitkFloat32)
    in_lungs = _resample(lungs, fine) > 0.5
    cavity = _chest_cavity(in_lungs)
    inhale = _resample(ct, fine)

    organ_field = _organ_field(dirlab_case, depth, lung_points)
    wall_field = _wall_field(organ_field)
    organ_field = _with_slabs(_with_roughness(organ_field, rng), scanner.irregularity, rng)
    organs = _compress_lungs(_resample(ct, fine, organ_field), _resample(lungs, fine, organ_field), fine, organ_field)
    wall = _resample(image_from_array(fine, np.where(cavity, 0, inhale)), fine, wall_field)
    cavity_weight = _resample(image_from_array(fine, cavity.astype(np.float32)), fine, organ_field)
    exhale = cavity_weight * organs + (1 - cavity_weight) * wall

    def point_pairs(region: Bools) -> tuple[Floats, Floats]:
        voxels = rng.choice(np.argwhere(region), LANDMARK_COUNT, replace=False)
        at_inhale = fine.to_world(voxels[:, ::-1].astype(float))
        in_cavity = cavity[tuple(voxels.T)][:, None]
        at_exhale = np.where(in_cavity, organ_field.inverse_points(at_inhale), wall_field.inverse_points(at_inhale))
        in_scan = fine.border_distances(at_exhale).min(axis=(1, 2)) > 0
        return at_inhale[in_scan], at_exhale[in_scan]

    nearest, farthest = (_dilate(in_lungs, fine, distance) for distance in SURROUNDINGS)
    return ScanPair(
        inhale=_scan(inhale, fine, steps, scanner, rng),
        exhale=_scan(exhale, fine, steps, scanner, rng),
        landmarks=point_pairs(in_lungs),
        surroundings=point_pairs(farthest & ~nearest & (inhale > -200)),
    )


def _grid_around(lung_points: Floats, spacing: Floats, scan: Grid) -> Grid:
    """Return a grid along the LPS axes that holds the lungs with a margin, as far as the scan reaches."""
    low = np.maximum(lung_points.min(axis=0) - SCAN_MARGIN, scan.corners().min(axis=0)) + spacing / 3
    high = np.minimum(lung_points.max(axis=0) + SCAN_MARGIN, scan.corners().max(axis=0))
    size = ((high - low) / spacing).astype(int) + 1
    return Grid(tuple(size.tolist()), Affine(np.diag(spacing), low))


def _organ_field(dirlab_case: int, depth: float, lung_points: Floats) -> DisplacementField:
    """Return the motion of the organs. It runs from exhale to inhale, as resampling needs."""
    path = DATA / "dirlab_4dct_landmarks" / "dense" / f"case{dirlab_case:02}.csv"
    table = np.loadtxt(path, delimiter=",", skiprows=1) * [1, 1, -1, 1, 1, -1]  # DIR-Lab's z grows towards the feet
    at_exhale = table[:, :3]
    displacements = depth * (table[:, 3:] - at_exhale)

    low = lung_points.min(axis=0) + LANDMARK_INSET
    high = lung_points.max(axis=0) - LANDMARK_INSET
    positions = low + (high - low) * (at_exhale - at_exhale.min(axis=0)) / np.ptp(at_exhale, axis=0)
    spline = RBFInterpolator(positions, displacements, kernel="linear", degree=0, smoothing=LANDMARK_SMOOTHING)
    grid = Grid.around(lung_points, FIELD_SPACING, SCAN_MARGIN + FIELD_SPACING)
    return DisplacementField.from_map(lambda points: points + spline(points), grid).without_folds()


def _wall_field(organ_field: DisplacementField) -> DisplacementField:
    """Return the motion of the chest wall, which is the smoothed horizontal part of that of the organs."""
    components = gaussian_blur(np.moveaxis(organ_field.vectors, -1, 0), WALL_SMOOTHING)
    return DisplacementField(np.moveaxis(components, 0, -1) * [1, 1, 0], organ_field.grid)


def _with_roughness(field: DisplacementField, rng: np.random.Generator) -> DisplacementField:
    """Return the field with random motion at the scales that the landmarks are too far apart to show."""
    components = gaussian_blur(rng.standard_normal((3, *field.grid.shape)), ROUGHNESS_WIDTH)
    components *= ROUGHNESS / components.std()
    return DisplacementField(field.vectors + np.moveaxis(components, 0, -1), field.grid)


def _with_slabs(field: DisplacementField, irregularity: float, rng: np.random.Generator) -> DisplacementField:
    """Return the field with its vectors scaled by a random factor in each slab of slices."""
    size_i, size_j, size_k = field.grid.size
    grid = field.grid.subgrid(np.zeros(3), (size_i, size_j, SLAB_STEPS * size_k), np.array([1, 1, 1 / SLAB_STEPS]))
    slabs = (np.arange(grid.size[2]) * grid.spacing[2] // SLAB_THICKNESS).astype(int)
    factors = ndimage.gaussian_filter1d(rng.normal(1, irregularity, slabs[-1] + 1)[slabs], 1)
    vectors = DisplacementField.from_map(field, grid).vectors * factors[:, None, None, None]
    return DisplacementField(vectors, grid).without_folds()


def _resample(image: sitk.Image, grid: Grid, field: DisplacementField | None = None) -> Floats:
    """Return the values [k, j, i] that an image has at the voxels of a grid, after a field has moved these voxels."""
    transform = sitk.Transform()
    if field is not None:
        transform = sitk.DisplacementFieldTransform(image_from_array(field.grid, field.vectors.astype(float)))
    reference = image_from_array(grid, np.zeros(grid.shape, np.uint8))
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, transform, useNearestNeighborExtrapolator=True))


def _compress_lungs(hounsfield: Floats, lung_weight: Floats, grid: Grid, organ_field: DisplacementField) -> Floats:
    """Return a warped CT [k, j, i] in which the lungs have lost the air of the breath."""
    # The Jacobian is the volume at inhale over that at exhale. The ratio of tissue to air grows by this factor.
    jacobian = _resample(image_from_array(organ_field.grid, organ_field.jacobian()), grid)
    tissue_fraction = ((hounsfield + 1000) / 1000).clip(0, 1)
    compressed_fraction = tissue_fraction * jacobian / (1 - tissue_fraction + tissue_fraction * jacobian)
    return hounsfield + lung_weight * 1000 * (compressed_fraction - tissue_fraction)


def _chest_cavity(lungs: Bools) -> Bools:
    """Return the mask [k, j, i] of the lungs, what lies between them in front of the spine, and all below that."""
    after_first_lung_voxel = np.logical_or.accumulate(lungs, axis=2)
    before_last_lung_voxel = np.logical_or.accumulate(lungs[..., ::-1], axis=2)[..., ::-1]
    between = after_first_lung_voxel & before_last_lung_voxel
    front, back = np.flatnonzero(lungs.any(axis=(0, 2)))[[0, -1]]
    between[:, round(back - SPINE_DEPTH * (back - front)) :] = False
    cavity = np.logical_or.accumulate((lungs | between)[::-1], axis=0)[::-1]
    return ndimage.binary_dilation(cavity)


def _dilate(inside: Bools, grid: Grid, distance: float) -> Bools:
    """Return a mask [k, j, i] that has grown by `distance` mm along each axis."""
    return ndimage.maximum_filter(inside, 2 * np.round(distance / grid.spacing[::-1]).astype(int) + 1)


def _scan(hounsfield: Floats, fine: Grid, steps: Floats, scanner: Scanner, rng: np.random.Generator) -> sitk.Image:
    """Return the scan of a phase [k, j, i]. Along i, j and k, a voxel of the scan is `steps` fine voxels long."""
    matrices = []
    for count, step in zip(fine.shape, steps[::-1], strict=True):
        matrices.append(gaussian_matrix(np.arange(0.0, count, step), count, scanner.blur * step))
    scanned = apply_along_axes(hounsfield.astype(np.float32), matrices)
    noise = gaussian_blur(rng.standard_normal(scanned.shape, np.float32), NOISE_BLUR)
    scanned += scanner.noise * noise / noise.std()
    return image_from_array(fine.subgrid(np.zeros(3), scanned.shape[::-1], steps), scanned.round().astype(np.int16))
