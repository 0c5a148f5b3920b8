"""The motion of one training case, as a displacement field from inhale to exhale.

The steps of `measure_case` are:

1. If the case is a 4D CT, choose its inhale and exhale phases.
2. Read the lungs of both phases through the cache of the build, and check them against each other. A case that
   has only landmarks gets lungs that are estimated from them.
3. If the user supplied a field, check it and resample it. Otherwise register the phases and the landmarks.
4. Measure how well the field fits the surfaces and the landmarks.
5. Find the shift of the whole patient between the two scans.
"""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from shapemc.arrays import Floats, lengths
from shapemc.cases.cache import ResultCache, cache_key
from shapemc.cases.cached_case import read_cached_case
from shapemc.cases.contours import without_contours
from shapemc.cases.reader import ReadSettings
from shapemc.cases.sources import CaseSource
from shapemc.errors import InputError, error_context
from shapemc.geometry.deformation import PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import extrapolate
from shapemc.io.points import read_point_pairs
from shapemc.io.transforms import read_transform
from shapemc.motion import checks
from shapemc.motion.cases import MotionCase
from shapemc.motion.couch_shift import shift_of_lungs, shift_of_spine
from shapemc.motion.landmark_lungs import estimate_lungs
from shapemc.motion.pair_registration import register_pair, surface_gap
from shapemc.motion.phase_scans import find_phases
from shapemc.motion.phases import LandmarkPairs, Phase, voxels_in_lungs

# The grid on which a supplied field is resampled. These were set by trial during development.
SUPPLIED_FIELD_SPACING = 4.0  # mm, which is half the default spacing of a model
FORWARD_FIELD_MARGIN = 10  # mm around the lungs
INVERSE_FIELD_MARGIN = 40  # mm; it is larger because the field must reach both phases to be inverted


@dataclass(frozen=True, eq=False)
class CaseMotion:
    """The field of one case, and figures that describe it. A figure that could not be measured is NaN.

    Attributes:
        field: moves the points of the case from the inhale scan to the exhale scan.
        shift: (3,) the part of that motion which is a shift of the whole patient, in LPS mm.
        shift_source: what the shift was measured on, "spine" or "lungs".
        source: what the field came from: "field", "CTs", "masks", "landmarks", or for example "CTs and landmarks".
        inhale_lungs: the input that holds the lungs at inhale, which is a mask, the scan, or an estimated mesh.
        phase_note: for a 4D CT, a sentence that says which phases were chosen. Otherwise it is empty.
        inhale_litres: the volume of the lungs at inhale.
        tidal_litres: the volume that the lungs lose under the field.
        mean_motion: the mean displacement of the lungs' surfaces without the shift, in mm.
        surface_gap: the mean distance that the field leaves between the surfaces of the two phases, in mm.
        landmark_error: the mean distance that it leaves between corresponding landmarks, in mm.
        registration_variance: an estimate of the squared error of one coordinate of the field, in mm².
    """

    field: DisplacementField
    shift: Floats
    shift_source: str
    source: str
    inhale_lungs: Any
    phase_note: str
    inhale_litres: float
    tidal_litres: float
    mean_motion: float
    surface_gap: float
    landmark_error: float
    registration_variance: float

    @property
    def depth(self) -> float:
        """The fraction of the lungs' volume at inhale that leaves them."""
        return self.tidal_litres / self.inhale_litres

    @property
    def breathing(self) -> DisplacementField:
        """The field without the shift."""
        return DisplacementField(self.field.vectors - self.shift.astype(np.float32), self.field.grid)


def measure_case(settings: ReadSettings, cache: ResultCache, case: MotionCase) -> CaseMotion | InputError:
    """Return the motion of a case. A fault is returned and not raised, so that a build can list every faulty case."""
    try:
        with error_context(case.case):
            return _measure_case(case, settings, cache)
    except InputError as error:
        return InputError(str(error))  # The traceback of the original error would keep the case's images in memory.


def _measure_case(case: MotionCase, settings: ReadSettings, cache: ResultCache) -> CaseMotion:
    phase_note = ""
    if case.phases is not None:
        case, phase_note = _choose_phases(case, settings, cache)
    landmarks = _read_landmarks(case, settings)
    has_field = case.field is not None or case.inverse_field is not None
    # The voxels serve the registration, and with two CTs the shift of the spine.
    needs_voxels = not has_field or (case.inhale is not None and case.exhale is not None)
    if case.inhale is None and case.mask is None:
        assert landmarks is not None
        case = replace(case, mask=estimate_lungs(landmarks[0], settings.selection.names))

    def read_lungs(scan: Any, mask: Any) -> Phase:
        scan = without_contours(scan, settings.selection)
        source = lungs_source(case.case, scan if mask is None else mask)
        return Phase.from_case(read_cached_case(source, settings, cache, scan=scan if needs_voxels else None))

    inhale = read_lungs(case.inhale, case.mask)
    exhale = None
    if case.exhale is not None or case.exhale_mask is not None:
        exhale = read_lungs(case.exhale, case.exhale_mask)
    checks.check_before_registration(inhale, exhale, landmarks)

    if has_field:
        field = _read_supplied_field(case, inhale, exhale)
        source = "field"
    else:
        field, source = _register_with_cache(inhale, exhale, landmarks, cache)

    volume_ratio = checks.volume_ratio(field, inhale)
    checks.check_phase_order(volume_ratio, checks.REVERSE_FIELD if has_field else checks.EXCHANGE_PHASES)
    moved_points = field(inhale.samples.points)
    gap = np.nan if exhale is None else surface_gap(inhale.samples, exhale.samples, moved_points)
    if not has_field:
        checks.check_surface_gap(gap)
    if not has_field and exhale is not None:
        checks.check_vessels_match(field, inhale, exhale)

    # Landmarks show the error in all three directions. The surfaces show it only along their normals.
    landmark_error = np.nan
    registration_variance = gap**2 if np.isfinite(gap) else 0.0
    if landmarks is not None:
        at_inhale, at_exhale = landmarks
        errors = lengths(field(at_inhale) - at_exhale)
        landmark_error = float(errors.mean())
        registration_variance = float(np.mean(errors**2) / 3)

    displacements = moved_points - inhale.samples.points
    shift, shift_source = _measure_shift(inhale, exhale, displacements)
    return CaseMotion(
        field=field,
        shift=shift,
        shift_source=shift_source,
        source=source,
        inhale_lungs=case.inhale if case.mask is None else case.mask,
        phase_note=phase_note,
        inhale_litres=inhale.litres,
        tidal_litres=inhale.litres * (1 - volume_ratio),
        mean_motion=float(lengths(displacements - shift).mean()),
        surface_gap=gap,
        landmark_error=landmark_error,
        registration_variance=registration_variance,
    )


def _measure_shift(inhale: Phase, exhale: Phase | None, displacements: Floats) -> tuple[Floats, str]:
    """Return the (3,) shift of the patient and what it was measured on. `displacements` are at the inhale samples."""
    samples = inhale.samples
    is_anatomy = ~samples.on_border
    shift = shift_of_lungs(samples.points[is_anatomy], samples.normals[is_anatomy], displacements[is_anatomy])
    if inhale.ct is not None and exhale is not None and exhale.ct is not None:
        spine_shift = shift_of_spine(inhale.ct, exhale.ct, samples.points, shift)
        if spine_shift is not None:
            return spine_shift, "spine"
    return shift, "lungs"


def _choose_phases(case: MotionCase, settings: ReadSettings, cache: ResultCache) -> tuple[MotionCase, str]:
    """Return the case of the phases of a 4D CT that have the largest and the smallest lungs, and a note on them.

    The lungs of every phase stay in the cache, so the two chosen phases are not segmented a second time.
    """
    scans = find_phases(case.phases)
    litres = []
    for number, name in enumerate(scans.names, start=1):
        lungs = read_cached_case(lungs_source(f"Phase {number}", scans.read(name)), settings, cache)
        litres.append(Phase.from_case(lungs).litres)
    inhale = int(np.argmax(litres))
    exhale = int(np.argmin(litres))
    note = f"Of {len(litres)} phases, number {inhale + 1} is inhale and number {exhale + 1} is exhale."
    return MotionCase(case.case, inhale=scans.read(scans.names[inhale]), exhale=scans.read(scans.names[exhale])), note


def lungs_source(name: str, data: Any) -> CaseSource:
    """Return the named source of the lungs of one phase. `data` is a path or an object."""
    return CaseSource(name, Path(data) if isinstance(data, str | PathLike) else data)


def _read_landmarks(case: MotionCase, settings: ReadSettings) -> LandmarkPairs | None:
    """Return the (n, 3) inhale points and the (n, 3) exhale points in LPS mm, or None if the case has none."""
    if case.exhale_landmarks is not None:
        return read_point_pairs((case.landmarks, case.exhale_landmarks), settings.space)
    if case.landmarks is not None:
        return read_point_pairs(case.landmarks, settings.space)
    return None


def _register_with_cache(
    inhale: Phase, exhale: Phase | None, landmarks: LandmarkPairs | None, cache: ResultCache
) -> tuple[DisplacementField, str]:
    """Return the registered field from inhale to exhale, and the words that say what it was registered from."""
    inputs: list[Any] = [inhale.samples, landmarks]
    sources = []
    if exhale is not None:
        inputs.append(exhale.samples)
        if inhale.air is not None and exhale.air is not None:
            inputs += [inhale.air, exhale.air]
            sources.append("CTs")
        else:
            sources.append("masks")
    if landmarks is not None:
        sources.append("landmarks")

    def register() -> DisplacementField:
        return register_pair(inhale, exhale, landmarks)

    field = cache.get_or_compute("motion", cache_key(*inputs), register, DisplacementField)
    return field, " and ".join(sources)


def _read_supplied_field(case: MotionCase, inhale: Phase, exhale: Phase | None) -> DisplacementField:
    """Return the user's field or inverse field, checked and resampled, in the direction from inhale to exhale."""
    is_forward = case.field is not None
    transform = read_transform(case.field if is_forward else case.inverse_field)
    file_grid = transform.grid if isinstance(transform, DisplacementField) else None

    # The transform is defined on the fixed phase. If that is exhale and was not given, inhale stands in for it.
    if is_forward or exhale is None:
        fixed = inhale
        moving = exhale
    else:
        fixed = exhale
        moving = inhale
    if file_grid is not None:
        checks.check_field_covers_lungs(file_grid, fixed)

    margin = FORWARD_FIELD_MARGIN if is_forward else INVERSE_FIELD_MARGIN
    grid = Grid.around(np.vstack([inhale.samples.points, fixed.samples.points]), SUPPLIED_FIELD_SPACING, margin)
    if is_forward or exhale is not None:
        field = _extrapolate_from_lungs(transform, fixed, grid)
    else:  # The lungs at exhale are unknown, so the transform is used everywhere.
        field = DisplacementField.from_map(transform, grid)

    sign = 1 if is_forward else -1
    if moving is None:
        checks.check_field_magnitude(field, fixed)
        checks.check_field_axes(field, fixed, sign)
    else:
        checks.check_field_aligns_phases(field, file_grid, fixed, moving, sign)
    return field if is_forward else field.without_folds().inverse()


def _extrapolate_from_lungs(transform: PointMap, phase: Phase, grid: Grid) -> DisplacementField:
    """Return the transform as a field on `grid`, sampled only inside the lungs and extrapolated outside them.

    Many fields jump at the chest wall, or are zero beyond it. The outermost nodes of the lungs are therefore left out
    too, unless that would remove half of the nodes.
    """
    inside = voxels_in_lungs(phase.lungs, grid)
    eroded = ndimage.binary_erosion(inside)
    nodes = np.flatnonzero(eroded if 2 * eroded.sum() > inside.sum() else inside)
    points = grid.points().reshape(-1, 3)[nodes]
    components = extrapolate((transform(points) - points).T, nodes, grid.shape)
    return DisplacementField(np.moveaxis(components, 0, -1), grid)
