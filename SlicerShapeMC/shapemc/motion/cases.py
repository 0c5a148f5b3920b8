"""Each training case's own field, from whatever the user has of it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from shapemc.arrays import lengths
from shapemc.cases.cache import ResultCache, cache_key
from shapemc.cases.reader import ReadSettings
from shapemc.cases.sources import CaseSource, find_cases
from shapemc.cases.validation import CachedCase, open_case
from shapemc.errors import InputError, error_context
from shapemc.geometry.deformation import PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import extrapolate
from shapemc.imaging.masks import Mask
from shapemc.io.images import is_image, read_image
from shapemc.io.points import read_point_pairs
from shapemc.io.tables import read_table
from shapemc.io.transforms import read_transform
from shapemc.motion import checks
from shapemc.motion.pair_registration import Phase, field_between, surface_gap
from shapemc.motion.phases import phase_of

# The cases of a motion model, from a table or from memory.


@dataclass(frozen=True, eq=False)
class MotionCase:
    """One patient: a row of the case table. Each input is a path or the matching object.

    The motion comes from the first of these that is given: a field; landmarks, with the two phases if both are
    there; the two phases alone.

    Attributes:
        case: the name.
        inhale: a CT or a lung mask.
        exhale: a CT or a lung mask.
        mask: the lungs at inhale, in place of finding them in the CT.
        exhale_mask: the same at exhale.
        field: a displacement field or ITK transform whose `TransformPoint` takes inhale to exhale, as registration
            with inhale as the fixed image gives.
        inverse_field: one that takes exhale to inhale.
        landmarks: a table of pairs, or (inhale points, exhale points); or only the former, beside `exhale_landmarks`.
        exhale_landmarks: the exhale points, where they have a file of their own.

    Example:
        >>> MotionCase("p01", inhale="p01/in.nii.gz", exhale="p01/ex.nii.gz")
    """

    case: str
    inhale: Any = None
    exhale: Any = None
    mask: Any = None
    exhale_mask: Any = None
    field: Any = None
    inverse_field: Any = None
    landmarks: Any = None
    exhale_landmarks: Any = None
    phases: Any = None

    def __post_init__(self) -> None:
        if self.phases is not None:
            return
        if self.inhale is None and self.mask is None:
            raise InputError(f"{self.case}: There is no inhale scan or mask. Give one, or remove the case.")
        if all(x is None for x in (self.exhale, self.exhale_mask, self.field, self.inverse_field, self.landmarks)):
            raise InputError(
                f"{self.case}: Nothing shows its motion. Give an exhale scan, a field or landmarks, or remove it."
            )
        if self.field is not None and self.inverse_field is not None:
            raise InputError(f"{self.case}: There is both a field and an inverse field. Give one.")

    @property
    def paths(self) -> list[Path]:
        return [Path(value) for name in _INPUTS if isinstance(value := getattr(self, name), str | PathLike)]

    def unnamed(self, message: str) -> str:
        """A message about this case without its name, and with the columns' names for its paths."""
        message = message.removeprefix(f"{self.case}: ")
        for name in _INPUTS:
            if isinstance(value := getattr(self, name), str | PathLike):
                message = message.replace(str(Path(value)), name).replace(str(value), name)
        return message


_INPUTS = [field.name for field in fields(MotionCase)][1:]
MotionCases = str | PathLike[str] | Iterable[MotionCase | Mapping[str, Any]]


def read_cases(given: MotionCases) -> tuple[list[MotionCase], list[str]]:
    """The cases, and notes on what was passed over. Paths in a table are relative to it."""
    if not isinstance(given, str | PathLike):
        cases = [row if isinstance(row, MotionCase) else MotionCase(**row) for row in given]
        if repeated := [name for name, count in Counter(case.case for case in cases).items() if count > 1]:
            raise InputError(f"Two cases are named {repeated[0]!r}. Rename one.")
        return cases, []
    table = Path(given).expanduser()
    with error_context(table):
        if table.is_dir():
            raise InputError("This is a folder. List its cases in a CSV with the columns case, inhale and exhale.")
        rows = [{"_".join(name.split()): cell for name, cell in row.items()} for row in read_table(table, "case")]
        if not all(row["case"] for row in rows):
            raise InputError("A row has no name in the column 'case'. Name it, or remove the row.")
        cases, _ = read_cases(
            MotionCase(row["case"], **{name: _path(table, row[name]) for name in _INPUTS if row.get(name)})
            for row in rows
        )
    others = ", ".join(sorted({name for row in rows for name in row} - {"", "case", *_INPUTS}))
    return cases, [f"Passed over the columns {others}; the known ones are {', '.join(_INPUTS)}."] if others else []


def _path(table: Path, cell: str) -> Path:
    return table.parent / Path(cell.replace("\\", "/")).expanduser()


# Each training case's own field, from whatever the user has of it.


_SPACING = 4.0  # mm at which a user's field is kept, well below any model's


@dataclass(frozen=True, eq=False)
class Measured:
    """A case's field from inhale to exhale, what it came from, and how it fits. Lengths are means, in mm."""

    field: DisplacementField
    source: str
    litres: float
    tidal_volume: float
    motion: float
    surface_gap: float
    landmark_error: float
    detail: float  # the variance of a coordinate that the field misses, in mm²
    case: MotionCase


def lungs_source(name: str, scan: Any, mask: Any) -> CaseSource:
    data = scan if mask is None else mask
    return CaseSource(name, Path(data) if isinstance(data, str | PathLike) else data)


def choose_phases(reading: ReadSettings, store: ResultCache, case: MotionCase) -> MotionCase:
    """Return the case with the phases that have the largest and the smallest lungs as inhale and exhale."""
    scans = [source.data for source in find_cases(case.phases)[0]]
    litres = [_phase(f"Phase {n}", scan, None, reading, store, False).litres for n, scan in enumerate(scans, 1)]
    return replace(case, phases=None, inhale=scans[np.argmax(litres)], exhale=scans[np.argmin(litres)])


def measure(reading: ReadSettings, store: ResultCache, case: MotionCase) -> Measured | InputError:
    """The case's motion, or what is wrong with it. Registrations are kept in the store."""
    try:
        with error_context(case.case):
            return _measure(case if case.phases is None else choose_phases(reading, store, case), reading, store)
    except InputError as error:
        return InputError(str(error))  # without the frames that hold its images


def _measure(case: MotionCase, reading: ReadSettings, store: ResultCache) -> Measured:
    given = case.landmarks if case.exhale_landmarks is None else (case.landmarks, case.exhale_landmarks)
    pairs = None if given is None else read_point_pairs(given, reading.space)
    supplied = case.field is not None or case.inverse_field is not None
    start, end = _phase(case.case, case.inhale, case.mask, reading, store, not supplied), None
    if case.exhale is not None or case.exhale_mask is not None:
        end = _phase(case.case, case.exhale, case.exhale_mask, reading, store, not supplied)
    checks.check_pair(start, end, pairs)

    if supplied:
        field, source = _supplied(case, start, end), "field"
    else:
        images = (start.air, end.air) if end and start.air and end.air else None
        key = cache_key(start.samples, end and end.samples, images, pairs)
        field = store.get_or_compute("motion", key, lambda: field_between(start, end, pairs), DisplacementField)
        source = " and ".join(["CTs" if images else "masks"] * bool(end) + ["landmarks"] * bool(pairs))
    ratio, surface = checks.volume_ratio(field, start), start.samples
    checks.check_order(ratio, checks.REVERSE if supplied else "Exchange them.")
    moved = field(surface.points)
    gap = surface_gap(surface, end.samples, moved) if end else np.nan
    if not supplied:
        checks.check_gap(gap)
    misses = lengths(field(pairs[0]) - pairs[1]) if pairs else np.full(1, np.nan)
    detail = np.mean(misses**2) / 3 if pairs else np.nan_to_num(gap**2, posinf=0)
    motion, tidal_volume = lengths(moved - surface.points).mean(), start.litres * (1 - ratio)
    return Measured(field, source, start.litres, tidal_volume, motion, gap, misses.mean(), float(detail), case)


def _phase(name: str, scan: Any, mask: Any, reading: ReadSettings, store: ResultCache, with_ct: bool) -> Phase:
    opened = open_case(reading, store, lungs_source(name, scan, mask))
    if isinstance(opened, InputError):
        raise opened
    lungs: CachedCase = opened[0]
    return phase_of(lungs.outlines(), read_image(scan) if with_ct and scan is not None and is_image(scan) else None)


def _supplied(case: MotionCase, inhale: Phase, exhale: Phase | None) -> DisplacementField:
    forward = case.field is not None
    move = read_transform(case.field if forward else case.inverse_field)
    start, end = (inhale, exhale) if forward or exhale is None else (exhale, inhale)
    if isinstance(move, DisplacementField):
        checks.check_cover(move.grid, start)
    grid = Grid.around(np.vstack([inhale.samples.points, start.samples.points]), _SPACING, 10 if forward else 40)
    field = _from_inside(move, start, grid) if forward or end else DisplacementField.from_map(move, grid)
    if end is None:
        checks.check_lone_field(field, start)
    else:
        checks.check_field(field, move.grid if isinstance(move, DisplacementField) else None, start, end)
    return field if forward else field.without_folds().inverse()


def _from_inside(move: PointMap, phase: Phase, grid: Grid) -> DisplacementField:
    """The motion just inside the lungs, continued outward: many fields jump at the chest wall, or are zero past it."""
    inside = np.any([Mask.from_mesh(lung.mesh, grid).inside for lung in phase.lungs], axis=0)
    core = ndimage.binary_erosion(inside)
    nodes = np.flatnonzero(core if 2 * core.sum() > inside.sum() else inside)
    points = grid.points().reshape(-1, 3)[nodes]
    return DisplacementField(np.moveaxis(extrapolate((move(points) - points).T, nodes, grid.shape), 0, -1), grid)
