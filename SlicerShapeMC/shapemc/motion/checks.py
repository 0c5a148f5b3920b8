"""Checks for the input faults that give a wrong motion although every file can be read.

Examples are swapped phases, scans of two patients, landmarks in the wrong coordinate system, and a displacement field
in voxels. Each check raises an `InputError` that names the likely cause.
"""

from itertools import permutations, product

import numpy as np
from scipy import ndimage
from scipy.optimize import nnls

from shapemc.arrays import TINY, Bools, Floats, dot_products, lengths
from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import join_meshes
from shapemc.imaging.morphology import erode
from shapemc.motion.pair_registration import surface_gap
from shapemc.motion.phases import MM3_PER_LITRE, LandmarkPairs, Phase, depths_in_grid, voxels_in_lungs
from shapemc.motion.quiet_breathing import LEFT, POSTERIOR, SUPERIOR, ChestBox, driven_motion, volume_gradient

EXCHANGE_PHASES = "Exchange them."
REVERSE_FIELD = "Say that the field runs the other way (in a table, exchange field and inverse_field)."

MAX_SURFACE_GAP = 3.5  # mm after registration, which is over twice the gap that deep breaths leave

# The other thresholds were set by trial during development.
MIN_BOX_OVERLAP = 0.4  # of the two phases' bounding boxes along each axis, as a fraction of the smaller box
MAX_VOLUME_RATIO = 1.01  # exhale over inhale; volumes that are closer than this do not tell the phases apart
LANDMARK_TOLERANCE = 15.0  # mm that a landmark may lie outside the lungs
MAX_OUTSIDE_LANDMARKS = 0.25  # the fraction of the landmarks that may lie farther outside

# The vessels of two CTs. After the registration, their rank correlation was 0.85 and 0.94 in two real pairs, and
# 0.63 in a phantom with voxels of 6 mm. It was at most 0.24 in four pairs of different patients.
MIN_TEXTURE_CORRELATION = 0.35
TEXTURE_VOXEL_SIZE = 5.0  # mm
TEXTURE_SCALE = 8.0  # mm, the standard deviation of the local mean
TEXTURE_MARGIN = 10.0  # mm below the surface of the lungs that are left out, because the surfaces always coincide
MIN_TEXTURE_VOXELS = 1000
MIN_TEXTURE = 0.008  # the standard deviation of the air fraction, below which a scan shows only noise

# Thresholds for a field that the user supplies.
FIELD_GRID_TOLERANCE = 10  # mm that the lungs may reach past the grid of the field
MIN_FIELD_COVERAGE = 0.9  # the fraction of the lungs' surface that the grid must cover
FIELD_CHECK_SAMPLES = 1000  # on each lung
MISREADING_GAP_RATIO = 0.7  # another reading of the vectors is clearly better if it leaves this fraction of the gap
MISREADING_GAP_MARGIN = 0.1  # mm by which it must be better still, so that two tiny gaps are not compared
MAX_REMAINING_GAP_RATIO = 0.8  # a field must reduce the gap between the surfaces to this fraction,
ACCEPTABLE_FIELD_GAP = 3.0  # or to this number of mm
MIN_AXES_RATIO = 0.7  # see `_better_axes`; the COPD pairs and DIR-Lab's quiet breaths have 0.76 or more
MIN_ONE_LUNG_AXES_RATIO = 0.5  # one lung of those breaths has 0.56 or more
MIN_HORIZONTAL_AXES_RATIO = 0.85  # for the horizontal components alone; those breaths and POPI have 0.89 or more
MISFIT_FLOOR = 0.02  # of the size of the motion, so that two tiny misfits are not compared
MOTION_QUANTILE = 0.95  # this quantile of the surface's displacements stands for the size of the motion
MIN_MOTION = 3  # mm, the smallest plausible size of the motion
MAX_MOTION = 120  # mm, the largest


def check_before_registration(inhale: Phase, exhale: Phase | None, landmarks: LandmarkPairs | None) -> None:
    """Refuse phases that do not overlap or are swapped, and landmarks that lie outside the lungs."""
    if exhale is not None:
        check_phases_overlap(inhale, exhale)
        if not inhale.is_cut_off and not exhale.is_cut_off:
            check_phase_order(exhale.litres / inhale.litres)
    if landmarks is not None:
        at_inhale, at_exhale = landmarks
        check_landmarks_in_lungs(at_inhale, inhale, "inhale")
        if exhale is not None:
            check_landmarks_in_lungs(at_exhale, exhale, "exhale")


def check_phases_overlap(inhale: Phase, exhale: Phase) -> None:
    """Refuse two phases whose lungs' bounding boxes hardly overlap."""
    inhale_points = inhale.samples.points
    exhale_points = exhale.samples.points
    overlap_start = np.maximum(inhale_points.min(axis=0), exhale_points.min(axis=0))
    overlap_stop = np.minimum(inhale_points.max(axis=0), exhale_points.max(axis=0))
    smaller_extent = np.minimum(np.ptp(inhale_points, axis=0), np.ptp(exhale_points, axis=0))
    if (overlap_stop - overlap_start < MIN_BOX_OVERLAP * smaller_extent).any():
        distance = np.linalg.norm(inhale_points.mean(axis=0) - exhale_points.mean(axis=0))
        raise InputError(
            f"The phases do not overlap: their lungs lie {distance:.0f} mm apart. "
            "Give scans of one session with their own origins, or align them on the spine first."
        )


def check_phase_order(ratio: float, remedy: str = EXCHANGE_PHASES) -> None:
    """Refuse lungs that grow from inhale to exhale. `ratio` is their volume at exhale over that at inhale."""
    if ratio > MAX_VOLUME_RATIO:
        raise InputError(f"The phases look swapped: the lungs are {ratio - 1:.0%} larger at exhale. {remedy}")


def volume_ratio(field: DisplacementField, phase: Phase) -> float:
    """Return the volume of the lungs after the field has moved them, over their volume before."""
    moved_lungs = [lung.mesh.with_points(field(lung.mesh.points)) for lung in phase.lungs]
    moved_litres = sum(mesh.volume for mesh in moved_lungs) / MM3_PER_LITRE
    return moved_litres / phase.litres


def check_landmarks_in_lungs(points: Floats, phase: Phase, phase_name: str) -> None:
    """Refuse (n, 3) landmarks in LPS mm if many of them lie far outside the lungs."""
    surface = phase.samples
    distances, closest = kd_tree(surface.points).query(points)
    outside = dot_products(points - surface.points[closest], surface.normals[closest]) > 0
    far_outside = outside & (distances > LANDMARK_TOLERANCE)
    if far_outside.mean() > MAX_OUTSIDE_LANDMARKS:
        raise InputError(
            f"{far_outside.sum()} of {len(points)} landmarks lie outside the lungs at {phase_name}. "
            "Give them in mm rather than voxels, and check LPS against RAS and inhale against exhale."
        )


def check_surface_gap(gap: float) -> None:
    """Refuse a registration that leaves a large mean distance, `gap` mm, between the surfaces."""
    if gap > MAX_SURFACE_GAP:
        raise InputError(
            f"The lungs' surfaces stay {gap:.1f} mm apart, which no breath explains. "
            "Check both phases' lungs, and that they and any landmarks are one patient's."
        )


def check_vessels_match(field: DisplacementField, fixed: Phase, moving: Phase) -> None:
    """Refuse two CTs whose vessels do not coincide after the registration. Phases without a CT are not judged.

    The surfaces of any two lungs can be registered, but each patient has a pattern of vessels of their own.
    """
    if fixed.air is None or moving.air is None:
        return
    fixed_air = fixed.air.downsample(TEXTURE_VOXEL_SIZE)
    moving_air = moving.air.downsample(TEXTURE_VOXEL_SIZE)
    grid = fixed_air.grid
    inside = erode(voxels_in_lungs(fixed.lungs, grid), TEXTURE_MARGIN, grid.spacing[::-1])
    moved_points = field(grid.points()[inside])
    is_scanned = depths_in_grid(moving_air.grid, moved_points) > 0
    inside[inside] = is_scanned
    if np.count_nonzero(inside) < MIN_TEXTURE_VOXELS:
        return
    warped = np.zeros_like(fixed_air.values)
    indices = moving_air.grid.indices(moved_points[is_scanned])
    warped[inside] = ndimage.map_coordinates(moving_air.values, indices.T[::-1], order=1, mode="nearest")

    # The local mean is removed, because all lungs are denser at the back and near the hilum.
    sigma = TEXTURE_SCALE / grid.spacing[::-1]
    weights = ndimage.gaussian_filter(inside.astype(np.float32), sigma)[inside]
    textures = [
        values[inside] - ndimage.gaussian_filter(values * inside, sigma)[inside] / weights
        for values in (fixed_air.values, warped)
    ]
    if min(texture.std() for texture in textures) < MIN_TEXTURE:
        return
    ranks = [np.argsort(np.argsort(texture)) for texture in textures]
    correlation = np.asarray(np.corrcoef(ranks))[0, 1]
    if correlation < MIN_TEXTURE_CORRELATION:
        raise InputError(
            f"The vessels of the two scans do not coincide after the registration (correlation {correlation:.2f}). "
            "Check that both scans are one patient's. If they are, give the lungs' masks in place of the CTs."
        )


def check_field_covers_lungs(field_grid: Grid, phase: Phase) -> None:
    """Refuse a supplied field whose grid leaves out a part of the lungs."""
    coverage = np.mean(depths_in_grid(field_grid, phase.samples.points) > -FIELD_GRID_TOLERANCE)
    if coverage < MIN_FIELD_COVERAGE:
        raise InputError(
            f"The field's grid does not overlap {1 - coverage:.0%} of the lungs. "
            "Give this case's field, with the origin and spacing of its scan."
        )


def check_field_aligns_phases(
    field: DisplacementField, file_grid: Grid | None, fixed: Phase, moving: Phase, sign: int
) -> None:
    """Refuse a supplied field that does not move the lungs of `fixed` onto those of `moving`.

    The vectors are also tried as voxels, as RAS, reversed, and on the axes on which they look most like a breath. If
    one of these readings fits clearly better, the message names it. `file_grid` is the field's stored grid, if any.
    `sign` is 1 for a field from inhale, and -1 for a field from exhale.
    """
    samples = fixed.samples.subsampled(FIELD_CHECK_SAMPLES)
    displacements = field(samples.points) - samples.points

    def gap_after(vectors: Floats) -> float:
        return surface_gap(samples, moving.samples, samples.points + vectors)

    # Vectors in voxels may run along the axes of the image or along the LPS axes.
    voxel_grid = file_grid or fixed.scan or field.grid
    gap_as_voxels = min(
        gap_after(displacements @ voxel_grid.to_world.matrix.T),
        gap_after(displacements * voxel_grid.spacing),
    )
    gap_as_ras = gap_after(RAS_TO_LPS(displacements))
    gap_reversed = gap_after(-displacements)
    misreadings = {
        "The field looks to be in voxels. Give its vectors in mm.": gap_as_voxels,
        "The field looks to hold RAS vectors. Give them in LPS, or as NIfTI with intent code 1006.": gap_as_ras,
        f"The field looks reversed. {REVERSE_FIELD}": gap_reversed,
    }
    for axes, _ in _better_axes(field, fixed, sign):
        misreadings.setdefault(_axes_fault(axes), gap_after(displacements @ axes.T))

    gap = gap_after(displacements)
    likeliest_fault = min(misreadings, key=lambda fault: misreadings[fault])
    if misreadings[likeliest_fault] < MISREADING_GAP_RATIO * gap - MISREADING_GAP_MARGIN:
        raise InputError(f"{likeliest_fault} As it is, it leaves the lungs' surfaces {gap:.1f} mm apart.")
    gap_without_motion = gap_after(np.zeros_like(displacements))
    if gap > max(MAX_REMAINING_GAP_RATIO * gap_without_motion, ACCEPTABLE_FIELD_GAP):
        raise InputError(f"The field leaves the lungs' surfaces {gap:.1f} mm apart. Check that it is this case's.")


def check_field_axes(field: DisplacementField, phase: Phase, sign: int) -> None:
    """Refuse a supplied field that looks clearly more like a breath if its components are reordered or negated.

    Without a second phase, this is the only sign of wrong axes. `sign` is 1 for a field from inhale, and -1 otherwise.
    """
    min_for_any_axes = MIN_ONE_LUNG_AXES_RATIO if len(phase.lungs) == 1 else MIN_AXES_RATIO
    min_ratios = (min_for_any_axes, min_for_any_axes, MIN_HORIZONTAL_AXES_RATIO)
    for (axes, ratio), min_ratio in zip(_better_axes(field, phase, sign), min_ratios, strict=True):
        if np.array_equal(axes, -np.eye(3)):
            return  # A reversed field makes the lungs grow, which `check_phase_order` reports.
        if ratio < min_ratio:
            raise InputError(f"{_axes_fault(axes)} If it is right, add the other phase's scan or mask to confirm it.")


def _better_axes(field: DisplacementField, phase: Phase, sign: int) -> list[tuple[Floats, float]]:
    """Return three (3, 3) signed permutations of the components under which a field looks most like breathing out.

    Each comes with a ratio, which is 1 if the field is best as it is, and smaller the more the permutation gains.
    A shift of the patient changes neither.

    1. The first removes the most volume from the lungs. A breath shrinks them along all three axes, so wrong axes
       remove less. Its ratio is that of the volumes.
    2. The second is fitted best by a sum, with positive weights, of five motions: shrinking along each axis, the fall
       of the front ribs, and the push of the diaphragm. Its ratio is that of the misfits.
    3. The third is like the first, but leaves the superior component as it is. The horizontal components remove less
       volume than that one, but real lungs shrink along both of them.
    """
    # The first of these matrices is the identity.
    all_signs = list(product((1.0, -1.0), repeat=3))
    matrices = np.array([np.diag(signs)[list(order)] for order in permutations(range(3)) for signs in all_signs])
    if len(phase.lungs) == 1:
        matrices = matrices[~_is_quarter_turn(matrices)]

    lungs = join_meshes([lung.mesh for lung in phase.lungs])
    fluxes = volume_gradient(lungs).T @ (field(lungs.points) - lungs.points)
    volumes_lost = -sign * np.tensordot(matrices, fluxes) + TINY

    points = phase.samples.subsampled(FIELD_CHECK_SAMPLES).points
    motions = np.zeros((5, *points.shape))
    for axis in (LEFT, POSTERIOR, SUPERIOR):
        motions[axis, :, axis] = -points[:, axis]
    motions[3, :, SUPERIOR] = points[:, POSTERIOR]
    motions[4] = driven_motion(ChestBox.around(lungs), points)
    design = (motions - motions.mean(axis=1, keepdims=True)).reshape(len(motions), -1).T
    displacements = sign * (field(points) - points)
    displacements -= displacements.mean(axis=0)
    misfits = np.array([nnls(design, (displacements @ matrix.T).ravel())[1] for matrix in matrices])
    misfits += MISFIT_FLOOR * np.linalg.norm(displacements) + TINY
    is_horizontal = (matrices[:, SUPERIOR, SUPERIOR] == 1) & ~_is_quarter_turn(matrices)
    horizontal = np.where(is_horizontal, volumes_lost, -np.inf).argmax()
    return [
        (matrices[volumes_lost.argmax()], volumes_lost[0] / volumes_lost.max()),
        (matrices[misfits.argmin()], misfits.min() / misfits[0]),
        (matrices[horizontal], volumes_lost[0] / volumes_lost[horizontal]),
    ]


def _is_quarter_turn(matrices: Floats) -> Bools:
    """Return which of the (n, 3, 3) signed permutations turn the vectors by 90° about the long axis of the body.

    A real lung twists about that axis as it breathes, and this turn makes its twist look like shrinking. In both lungs
    together, the two twists largely cancel.
    """
    return (matrices[:, SUPERIOR, SUPERIOR] == 1) & (matrices[:, LEFT, POSTERIOR] * matrices[:, POSTERIOR, LEFT] < 0)


def _axes_fault(axes: Floats) -> str:
    """Return the message for a field whose vectors are right after they are multiplied by a signed permutation."""
    if np.array_equal(axes, -np.eye(3)):
        return f"The field looks reversed. {REVERSE_FIELD}"
    # Row i of the transpose says which true component the field holds in its place i.
    held = ", ".join(("-" if row.sum() < 0 else "") + "LPS"[np.abs(row).argmax()] for row in axes.T)
    return (
        f"The field's components look swapped or negated: its axes seem to be ({held}). "
        "Give its vectors in the order L, P, S, which is towards the left, the back and the head."
    )


def check_field_magnitude(field: DisplacementField, phase: Phase) -> None:
    """Refuse a supplied field that moves the lungs far less or far more than any breath does.

    Without a second phase, this is the only sign that the vectors are not in mm.
    """
    points = phase.samples.points
    motion = np.quantile(lengths(field(points) - points), MOTION_QUANTILE)
    if not MIN_MOTION < motion < MAX_MOTION:
        raise InputError(
            f"The field moves the lungs by up to {motion:.1f} mm, so it looks to be in voxels or another unit. "
            "Give its vectors in mm; if they are, add the other phase's scan or mask to confirm it."
        )
