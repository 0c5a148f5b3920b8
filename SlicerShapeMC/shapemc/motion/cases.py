"""The cases of a motion model: the inputs of one patient, and the table that lists all patients."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

from shapemc.cases.sources import find_cases
from shapemc.errors import InputError, error_context
from shapemc.io.tables import read_table


@dataclass(frozen=True, eq=False, repr=False)
class MotionCase:
    """The inputs of one patient, which are one row of the case table. Each input is a path or the matching object.

    A case needs its lungs at inhale, and something that shows their motion. If it has a field, that field is used as
    it is. Otherwise the field is registered from the landmarks and the two phases, or from whichever of these it has.
    A case may also have landmarks alone, if they lie all over the lungs. Its lungs are then estimated from them.

    Args:
        case: the name of the case.
        inhale: a CT or a lung mask at inhale.
        exhale: a CT or a lung mask at exhale.
        mask: a mask of the lungs at inhale. By default they are segmented in the CT.
        exhale_mask: the same at exhale.
        field: a displacement field in mm, or an ITK transform, whose `TransformPoint` takes inhale to exhale. A
            registration with inhale as the fixed image gives this direction.
        inverse_field: a field or a transform that takes exhale to inhale.
        landmarks: a table of pairs of points in mm, or a tuple of the (n, 3) inhale points and the (n, 3) exhale
            points. If `exhale_landmarks` is given, these are the inhale points alone.
        exhale_landmarks: the exhale points, if they have a file of their own.
        phases: all the phases of a 4D CT, in place of the other inputs. They are a DICOM folder, a 4D image or its
            file, a folder or a pattern such as "p01/*.nrrd" with a file for each phase, or a list of CTs or lung masks.
            The phase with the largest lungs is taken as inhale, and the phase with the smallest lungs as exhale.

    Example:
        >>> shapemc.motion.MotionCase("p1", inhale="breaths/p1_inhale.nrrd", exhale="breaths/p1_exhale.nrrd")
        MotionCase('p1', with inhale, exhale)
        >>> shapemc.motion.MotionCase("p2", phases="breaths/p2_*.nrrd")
        MotionCase('p2', with phases)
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
        columns = self._inputs().keys()
        if "phases" in columns:
            other_columns = [column for column in columns if column != "phases"]
            if other_columns:
                raise InputError(
                    f"{self.case}: There are both phases and {', '.join(other_columns)}. "
                    "Give the phases alone, or name the inhale and exhale scans in their place."
                )
            return
        has_only_landmarks = "landmarks" in columns and columns <= {"landmarks", "exhale_landmarks"}
        if not columns & {"inhale", "mask"} and not has_only_landmarks:
            raise InputError(f"{self.case}: There is no inhale scan or mask. Give one, or remove the case.")
        if not columns & {"exhale", "exhale_mask", "field", "inverse_field", "landmarks"}:
            raise InputError(
                f"{self.case}: Nothing shows its motion. Give an exhale scan, a field or landmarks, or remove it."
            )
        if {"field", "inverse_field"} <= columns:
            raise InputError(f"{self.case}: There is both a field and an inverse field. Give one.")

    def __repr__(self) -> str:
        return f"MotionCase({self.case!r}, with {', '.join(self._inputs())})"

    def input_paths(self) -> list[tuple[str, Path]]:
        """Return the column and the path of each input that is a file or a folder, every phase included."""
        inputs = list(self._inputs().items())
        if isinstance(self.phases, str | PathLike):
            inputs += [("phases", source.data) for source in find_cases(self.phases)[0]]
        elif isinstance(self.phases, list | tuple):
            inputs += [("phases", scan) for scan in self.phases]
        return [(column, Path(value)) for column, value in inputs if isinstance(value, str | PathLike)]

    def _inputs(self) -> dict[str, Any]:
        """Return the inputs that were given, by the names of their columns."""
        values = {column: getattr(self, column) for column in INPUT_COLUMNS}
        return {column: value for column, value in values.items() if value is not None}


INPUT_COLUMNS = [field.name for field in fields(MotionCase) if field.name != "case"]

MotionCases = str | PathLike[str] | Iterable[MotionCase | Mapping[str, Any]]
"""The path of a case table, or the cases as `MotionCase` objects or as dictionaries of their arguments."""


def read_motion_cases(cases: MotionCases) -> tuple[list[MotionCase], list[str]]:
    """Return the cases, which have distinct names, and notes for the user on any columns that were ignored."""
    if isinstance(cases, str | PathLike):
        table = Path(cases).expanduser()
        with error_context(table):
            return _read_case_table(table)
    motion_cases = [case if isinstance(case, MotionCase) else MotionCase(**case) for case in cases]
    _check_distinct_names(motion_cases)
    return motion_cases, []


def _read_case_table(table: Path) -> tuple[list[MotionCase], list[str]]:
    """Return the cases of a CSV table, and notes on its unknown columns. Its paths are relative to its folder."""
    if table.is_dir():
        raise InputError("This is a folder. List its cases in a CSV with the columns case, inhale and exhale.")
    cases = []
    unknown_columns: set[str] = set()
    for row in read_table(table, "case"):
        cells = {"_".join(heading.split()): cell for heading, cell in row.items()}  # "exhale mask" is accepted too
        if not cells["case"]:
            raise InputError("A row has no name in the column 'case'. Name it, or remove the row.")
        paths = {column: _path_in_cell(cells[column], table) for column in INPUT_COLUMNS if cells.get(column)}
        cases.append(MotionCase(cells["case"], **paths))
        unknown_columns |= cells.keys() - {"", "case", *INPUT_COLUMNS}
    _check_distinct_names(cases)

    if not unknown_columns:
        return cases, []
    unknown = ", ".join(sorted(unknown_columns))
    return cases, [f"Passed over the columns {unknown}; the known ones are {', '.join(INPUT_COLUMNS)}."]


def _path_in_cell(cell: str, table: Path) -> Path:
    """Return the path that a cell names. A table that was written on Windows works on every system."""
    return table.parent / Path(cell.replace("\\", "/")).expanduser()


def _check_distinct_names(cases: list[MotionCase]) -> None:
    for name, count in Counter(case.case for case in cases).items():
        if count > 1:
            raise InputError(f"Two cases are named {name!r}. Rename one.")
