"""The faults that make a case's motion wrong without making its files unreadable."""

import numpy as np

from shapemc.arrays import Floats, dot_products, lengths
from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.motion.pair_registration import Phase, surface_gap

_STRAY = 15.0  # mm outside the lungs, past which a landmark is not theirs
_STRANGERS = 3.5  # mm: over twice the gap that deep breaths leave
REVERSE = "Say that the field runs the other way (in a table, exchange field and inverse_field)."
_ALIKE = 1.01  # volumes closer than this ratio do not tell the phases apart


def check_pair(inhale: Phase, exhale: Phase | None, landmarks: tuple[Floats, Floats] | None) -> None:
    """All that shows before a registration."""
    if exhale is not None:
        check_overlap(inhale, exhale)
        if not (inhale.samples.on_border.any() or exhale.samples.on_border.any()):
            check_order(exhale.litres / inhale.litres)
    for points, phase, name in zip(landmarks or (), (inhale, exhale), ("inhale", "exhale"), strict=False):
        if phase is not None:
            check_landmarks(points, phase, name)


def check_overlap(inhale: Phase, exhale: Phase) -> None:
    ours, theirs = inhale.samples.points, exhale.samples.points
    shared = np.minimum(ours.max(axis=0), theirs.max(axis=0)) - np.maximum(ours.min(axis=0), theirs.min(axis=0))
    if (shared < 0.4 * np.minimum(np.ptp(ours, axis=0), np.ptp(theirs, axis=0))).any():
        raise InputError(
            f"The phases do not overlap: their lungs lie {np.linalg.norm(ours.mean(axis=0) - theirs.mean(axis=0)):.0f} "
            "mm apart. Give scans of one session with their own origins, or align them on the spine first."
        )


def check_cover(grid: Grid, phase: Phase) -> None:
    covered = np.mean(grid.border_distances(phase.samples.points).min(axis=(1, 2)) > -10)
    if covered < 0.9:
        raise InputError(
            f"The field's grid does not overlap {1 - covered:.0%} of the lungs. "
            "Give this case's field, with the origin and spacing of its scan."
        )


def check_landmarks(points: Floats, phase: Phase, name: str) -> None:
    surface = phase.samples
    distances, nearest = kd_tree(surface.points).query(points)
    stray = (distances > _STRAY) & (dot_products(points - surface.points[nearest], surface.normals[nearest]) > 0)
    if stray.mean() > 0.25:
        raise InputError(
            f"{stray.sum()} of {len(points)} landmarks lie outside the lungs at {name}. "
            "Give them in mm rather than voxels, and check LPS against RAS and inhale against exhale."
        )


def volume_ratio(field: DisplacementField, start: Phase) -> float:
    """The lungs' volume after the field has moved them, over their volume before."""
    return sum(lung.mesh.with_points(field(lung.mesh.points)).volume for lung in start.lungs) / 1e6 / start.litres


def check_order(ratio: float, remedy: str = "Exchange them.") -> None:
    """For the lungs' volume at exhale over that at inhale."""
    if ratio > _ALIKE:
        raise InputError(f"The phases look swapped: the lungs are {ratio - 1:.0%} larger at exhale. {remedy}")


def check_gap(gap: float) -> None:
    """For the mean mm that a registration leaves between the surfaces."""
    if gap > _STRANGERS:
        raise InputError(
            f"The lungs' surfaces stay {gap:.1f} mm apart, which no breath explains. "
            "Check both phases' lungs, and that they and any landmarks are one patient's."
        )


def check_field(field: DisplacementField, voxels: Grid | None, start: Phase, end: Phase) -> None:
    """Refuse a field that does not lay one phase's lungs on the other's, with the misreading that explains it."""
    ours, theirs, grid = start.samples.subsampled(1000), end.samples, voxels or start.scan or field.grid
    moves = field(ours.points) - ours.points
    readings = {
        "looks to be in voxels. Give its vectors in mm": (moves @ grid.to_world.matrix.T, moves * grid.spacing),
        "looks to hold RAS vectors. Give them in LPS, or as NIfTI with intent code 1006": (RAS_TO_LPS(moves),),
        f"looks reversed. {REVERSE[:-1]}": (-moves,),
    }
    gap, still = (surface_gap(ours, theirs, ours.points + step) for step in (moves, 0 * moves))
    gaps = {fault: min(surface_gap(ours, theirs, ours.points + m) for m in tried) for fault, tried in readings.items()}
    fault = min(gaps, key=gaps.__getitem__)
    if gaps[fault] < 0.7 * gap - 0.1:
        raise InputError(f"The field {fault}. As it is, it leaves the lungs' surfaces {gap:.1f} mm apart.")
    if gap > max(0.8 * still, 3.0):
        raise InputError(f"The field leaves the lungs' surfaces {gap:.1f} mm apart. Check that it is this case's.")


def check_lone_field(field: DisplacementField, phase: Phase) -> None:
    """With no second phase to compare with, only a motion that no breath has gives voxels away."""
    points = phase.samples.points
    largest = np.quantile(lengths(field(points) - points), 0.95)
    if not 3 < largest < 120:
        raise InputError(
            f"The field moves the lungs by up to {largest:.1f} mm, so it looks to be in voxels or another unit. "
            "Give its vectors in mm; if they are, add the other phase's scan or mask to confirm it."
        )
