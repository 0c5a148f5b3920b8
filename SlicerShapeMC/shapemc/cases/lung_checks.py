"""Checking that what a model will call a lung is a whole lung of that side.

Comparing the cases with each other cannot find a mistake that they all share. And a lung without one lobe differs from
the others no more than a lung with a large tumour does. So lungs are also compared with what is known of any lung:

1. A few cases are compared with the synthetic lung of the phantom. A structure that is named as a lung must resemble
   it. A structure without a name is taken for a lung if most of those cases resemble it closely.
2. Each lung is searched for the bare fissure that a missing lobe leaves. The oblique fissure runs downward and forward.
   Without the lobe below it, a wide face looks down and back. Without a lobe above it, a hollow face looks up and
   forward, and reaches the side of the chest. A whole lung has neither, because it follows the ribs there.

`check_lungs` does this for a cohort, and `partial_lungs` for a new case of a model.

The limits were set on the real lungs and lobes that `benchmarks/cohort_checks.py` lists.
"""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
from scipy.spatial import ConvexHull

from shapemc.arrays import Bools
from shapemc.cases.cached_case import DENSE_SAMPLES, SUMMARY_SAMPLES, CachedCase
from shapemc.cases.outliers import REMEDY, SurfaceComparer, cause_of_difference
from shapemc.cases.sources import CaseSource
from shapemc.cases.structures import UNNAMED
from shapemc.fitting.initial_alignment import MAX_BORDER_FRACTION
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.imaging.lung_labels import LEFT_LUNG, MAX_SINGLE_LUNG_WIDTH_TO_DEPTH, MIN_LUNG_LITRES, RIGHT_LUNG
from shapemc.imaging.masks import Mask
from shapemc.imaging.phantom import REFERENCE_ORIGIN, REFERENCE_SPACING_MM, X, reference_lungs
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.domain import CUBIC_MM_PER_LITRE
from shapemc.models.model import Model
from shapemc.registration.affine import find_orientation, is_mirrored, rotation_angle
from shapemc.registration.comparison import SurfaceDifference, compare_surfaces
from shapemc.registration.surface_samples import POSE_SAMPLES, SurfaceSamples

OTHER_LUNG = {RIGHT_LUNG: LEFT_LUNG, LEFT_LUNG: RIGHT_LUNG}

# Gaps to the phantom's lung, in radii, after a similarity transform and after an affine one. Real lungs have 0.09 and
# 0.07 on average. Lungs of the other side, and lower lobes, have at least 0.146 and 0.096.
MAX_GAPS_OF_A_LUNG = (0.15, 0.105)
MAX_GAPS_OF_A_CLEAR_LUNG = (0.125, 0.095)
MAX_GAPS_OF_ANY_LUNG = (0.225, 0.12)

MAX_SIZE_RATIO = 4.5  # of the phantom's length to a lung's; a newborn's lung of 50 mL has 3.8
MIN_TILT = np.radians(15)  # a clear lung that is tilted by more is turned upright before its faces are measured
MIN_HALF_TURN = np.radians(135)  # both lungs together can resemble one lung that is turned by a right angle

# A face is the part of the surface whose normals are near one direction. The directions are for a right lung in LPS.
DOWN_AND_BACK = np.array([0, 0.7, -0.7])
UP_AND_FORWARD = np.array([-0.2, -0.6, 0.77])
MIN_COSINE_DOWN_AND_BACK = 0.8
MIN_COSINE_UP_AND_FORWARD = 0.6
MIN_HOLLOW_DEPTH = 0.06  # radii below the convex hull
MAX_MEDIAL_POSITION = 0.6  # of the lung's width, from its lateral side; the hilum and the heart lie beyond
FACE_NEIGHBOURS = 8  # a sample is inside a face if nearly all of this many neighbours belong to it too
MIN_NEIGHBOUR_SHARE = 0.8

# Shares of the surface. The largest in whole lungs are 0.052 and 0.016, both with large tumours or a raised diaphragm.
MAX_AREA_DOWN_AND_BACK = 0.075
MAX_AREA_UP_AND_FORWARD = 0.021

# The apex is the top 15% of the height. In whole lungs it lies at 0.47 to 0.73 of the depth, from the front.
APEX_HEIGHT = 0.85
MAX_APEX_POSITION = 0.78


def check_lungs(
    comparer: SurfaceComparer, names: Sequence[str], faulty: Collection[CaseSource]
) -> dict[CaseSource, str]:
    """Return the cause for each case that is not the whole lung that the model would take it for.

    Args:
        comparer: the oriented cases.
        names: of the cohort's structures.
        faulty: the cases that have another fault. They are not used as evidence.
    """
    if all(case.summary.is_from_ct for case in comparer.cases):  # the segmentation has its own checks
        return {}
    faulty_cases = [case for case in comparer.cases if case.source in faulty]
    examples = [comparer.typical, *comparer.references(comparer.typical, *faulty_cases)]
    rejections: dict[CaseSource, str] = {}
    for structure, name in enumerate(names):
        lung: str | None = None
        orientation = Affine.identity()
        if name in OTHER_LUNG:
            lung = name
            example_samples = [case.oriented_samples.of_structure(structure) for case in examples]
            orientation, cause = _orientation_of_named_lung(lung, examples, example_samples)
            if cause:
                return {case.source: cause for case in comparer.cases if case.source not in faulty}
        elif _may_be_a_lung(names, comparer.typical.summary.volume):
            lung = _recognize_lung([case.samples for case in examples])
        if lung is None:
            continue

        for case in comparer.cases:
            stored = case.samples.of_structure(structure).rotated(orientation.inverse())
            if case.summary.is_from_ct or (case.source in faulty and not is_as_wide_as_both_lungs(stored)):
                continue
            oriented = case.oriented_samples.of_structure(structure).rotated(orientation.inverse())
            # A part of a lung often fits a whole one best when it is tilted, so only a wrong frame is corrected here.
            is_in_other_frame = case.is_mirrored or rotation_angle(case.orientation) > MIN_HALF_TURN
            upright = oriented if is_in_other_frame else stored
            is_like_typical = _is_within(comparer.difference(comparer.typical, case), MAX_GAPS_OF_A_CLEAR_LUNG)
            if case.is_typical or not is_like_typical or _missing_lobe(lung, upright):
                cause = _fault_of_lung(lung, oriented, upright)
                if cause:
                    rejections[case.source] = f"{cause} {REMEDY}"
    return rejections


def partial_lungs(model: Model, surfaces: Sequence[StructureSurface]) -> dict[int, str]:
    """Return the number of each structure that is a whole lung in the model but not in the case, with a message.

    A model fits a lobe about as well as it fits a diseased lung, so the fit itself cannot tell them apart.
    A surface that is cut off is not judged.
    """
    names = [structure.name for structure in model.domain.structures] or [UNNAMED]
    messages = {}
    for number, mean_mesh in enumerate(model.domain.meshes(model.mean)):
        is_named = names[number] in OTHER_LUNG
        if not (is_named or _may_be_a_lung(names, mean_mesh.volume)):
            continue
        stored = _summary_samples(surfaces[number])
        if stored.on_border.mean() > MAX_BORDER_FRACTION:
            continue
        mean = _summary_samples(StructureSurface(mean_mesh, np.zeros(len(mean_mesh.points), bool)))
        has_all_lobes = not any(_missing_lobe(lung, stored) for lung in ([names[number]] if is_named else OTHER_LUNG))
        if has_all_lobes and _is_within(compare_surfaces(mean, stored), MAX_GAPS_OF_A_CLEAR_LUNG):
            continue  # Most cases end here, which saves the time of making the phantom.

        lung = _recognize_lung([mean])
        if lung is None:
            continue
        orientation = find_orientation(mean, stored)
        oriented = stored if is_mirrored(orientation) else stored.rotated(orientation.inverse())
        cause = _fault_of_lung(lung, oriented, oriented if rotation_angle(orientation) > MIN_HALF_TURN else stored)
        if cause:
            messages[number] = (
                f"The model describes a whole {lung.replace('-', ' ')}, and this case does not look like one. {cause} "
                "Choose the labels of all its lobes. If this is all of the patient's lung, use `allow_unusual`."
            )
    return messages


def _summary_samples(surface: StructureSurface) -> SurfaceSamples:
    """Return as many samples as a cohort's cases have, because the limits were set with that number."""
    return SurfaceSamples.from_surfaces([surface], DENSE_SAMPLES).subsampled(SUMMARY_SAMPLES)


def _may_be_a_lung(names: Sequence[str], volume: float) -> bool:
    """Return whether there is one structure, which has no name of its own and whose mm³ are enough for a lung."""
    has_no_name = len(names) == 1 and (names[0] == UNNAMED or names[0].startswith("label "))
    return has_no_name and volume / CUBIC_MM_PER_LITRE > MIN_LUNG_LITRES


def is_of_other_side(names: Sequence[str], case: CachedCase) -> bool:
    """Return whether the only structure is named as one lung, and the case is a mirror image of that lung."""
    if len(names) != 1 or names[0] not in OTHER_LUNG:
        return False
    return is_mirrored(find_orientation(_phantom_lungs()[names[0]], case.samples.subsampled(POSE_SAMPLES)))


def is_as_wide_as_both_lungs(samples: SurfaceSamples) -> bool:
    """Return whether a surface in the patient's frame is wider from right to left than one lung can be."""
    width, depth, _ = samples.points.std(axis=0)
    return bool(width > MAX_SINGLE_LUNG_WIDTH_TO_DEPTH * depth)


# Step 1: is the structure a lung?


@cache
def _phantom_lungs() -> dict[str, SurfaceSamples]:
    step = 2  # voxels of the phantom
    inside = reference_lungs(step) < 0
    grid = Grid(inside.shape[::-1], Affine(step * REFERENCE_SPACING_MM * np.eye(3), REFERENCE_ORIGIN))
    is_right = X[..., ::step] < 0
    lungs = {}
    for lung, side in ((RIGHT_LUNG, is_right), (LEFT_LUNG, ~is_right)):
        surface = StructureSurface.from_mask(Mask.from_labels(inside & side, grid, [1]), scan=None)
        lungs[lung] = SurfaceSamples.from_surfaces([surface], 10 * POSE_SAMPLES).subsampled(POSE_SAMPLES)
    return lungs


def _is_within(difference: SurfaceDifference, max_gaps: tuple[float, float]) -> bool:
    return difference.similarity_gap < max_gaps[0] and difference.affine_gap < max_gaps[1]


def _orientation_of_named_lung(
    lung: str, cases: Sequence[CachedCase], samples: Sequence[SurfaceSamples]
) -> tuple[Affine, str | None]:
    """Return the rotation from the patient's frame to the cases, and a cause if none of them is this lung."""
    phantom = _phantom_lungs()[lung]
    described = lung.replace("-", " ")
    differences = []
    for case_samples in samples:
        differences.append(compare_surfaces(phantom, case_samples))
        if _is_within(differences[-1], MAX_GAPS_OF_A_LUNG):
            return Affine.identity(), _fault_of_size(cases, differences)

    # The cases may all be stored in another frame, or be of the other side.
    for case_samples in samples:
        orientation = find_orientation(phantom, case_samples.subsampled(POSE_SAMPLES))
        difference = compare_surfaces(phantom, case_samples.rotated(orientation.inverse()))
        if _is_within(difference, MAX_GAPS_OF_A_LUNG):
            if not is_mirrored(orientation):
                return orientation, _fault_of_size(cases, [difference])
            return orientation, (
                f"It is taken for the {described}, but has the shape of the lung on the other side. Choose "
                f"{OTHER_LUNG[lung]} as the `structure`, or correct the files' names, labels or orientation."
            )
    return Affine.identity(), _fault_of_size(cases, differences) or (
        f"It is taken for the {described}, but does not look like a whole lung. If it is another organ or a lobe, "
        "give it another name as the `structure`, with its `labels`. If it is a lung, use `allow_unusual`."
    )


def _fault_of_size(cases: Sequence[CachedCase], differences: Sequence[SurfaceDifference]) -> str | None:
    """Return a cause if the cases share a wrong unit or a lost spacing. `differences` are from the phantom's lung."""
    if all(case.summary.has_unit_voxels for case in cases):
        cause = cause_of_difference(differences, True, np.inf, np.inf)
        if cause:
            return f"{cause} {REMEDY}"
    if all(difference.size_ratio < 1 / MAX_SIZE_RATIO for difference in differences):
        return f"It is too small for a human lung. Check that it is a lung, in millimetres. {REMEDY}"
    return None


def _recognize_lung(samples: Sequence[SurfaceSamples]) -> str | None:
    """Return the lung that at least half of these surfaces clearly are, or None."""
    for lung, phantom in _phantom_lungs().items():
        clear_count = 0
        for case_samples in samples:
            is_clear = _is_within(compare_surfaces(phantom, case_samples), MAX_GAPS_OF_A_CLEAR_LUNG)
            clear_count += is_clear and not _missing_lobe(lung, case_samples)
            if clear_count >= len(samples) / 2:
                return lung
    return None


# Step 2: is each lung whole?


def _fault_of_lung(lung: str, oriented: SurfaceSamples, upright: SurfaceSamples) -> str | None:
    """Return a sentence on why a surface is not this whole lung, or None.

    Args:
        lung: `RIGHT_LUNG` or `LEFT_LUNG`.
        oriented: the surface, rotated to fit the other cases.
        upright: the surface as the patient lay.
    """
    difference = compare_surfaces(_phantom_lungs()[lung], oriented)
    if _is_within(difference, MAX_GAPS_OF_A_CLEAR_LUNG):
        is_tilted = rotation_angle(difference.rotation) > MIN_TILT
        return _missing_lobe(lung, oriented.rotated(difference.rotation.inverse()) if is_tilted else oriented)
    if is_as_wide_as_both_lungs(upright):
        return "Its shape is unlike that of one lung. It is so wide that it may be both lungs, or another organ."
    if _is_within(difference, MAX_GAPS_OF_ANY_LUNG):
        return _missing_lobe(lung, upright)
    return _missing_lobe(lung, upright) or "Its shape is unlike that of a whole lung. It may be another organ."


def _missing_lobe(lung: str, samples: SurfaceSamples) -> str | None:
    """Return a sentence on the lobe that an upright lung seems to lack, or None."""
    to_right_lung = np.array([1 if lung == RIGHT_LUNG else -1, 1, 1])
    points = samples.points * to_right_lung
    normals = samples.normals * to_right_lung
    medial, posterior, superior = ((points - points.min(axis=0)) / np.ptp(points, axis=0)).T  # each from 0 to 1
    _, neighbours = kd_tree(points).query(points, FACE_NEIGHBOURS)

    def interior(face: Bools) -> Bools:
        face = face & ~samples.on_border
        return face & (face[neighbours].mean(axis=1) > MIN_NEIGHBOUR_SHARE)

    if interior(normals @ DOWN_AND_BACK > MIN_COSINE_DOWN_AND_BACK).mean() > MAX_AREA_DOWN_AND_BACK:
        return "Its shape is that of a lung without its lower lobe."

    planes = ConvexHull(points).equations
    is_hollow = (points @ planes[:, :3].T + planes[:, 3]).max(axis=1) < -MIN_HOLLOW_DEPTH * samples.size
    fissure = interior(is_hollow & (normals @ UP_AND_FORWARD > MIN_COSINE_UP_AND_FORWARD))
    is_apex = superior > APEX_HEIGHT
    if not samples.on_border[is_apex].any() and posterior[is_apex].mean() > MAX_APEX_POSITION:
        return "Its shape is that of a lung without its upper lobe."
    if (fissure & (medial < MAX_MEDIAL_POSITION)).mean() > MAX_AREA_UP_AND_FORWARD:
        lobes = "upper or middle" if lung == RIGHT_LUNG else "upper"
        return f"Its shape is that of a lung without its {lobes} lobe."
    return None
