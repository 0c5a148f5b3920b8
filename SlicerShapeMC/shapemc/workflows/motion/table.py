"""The cases of a motion model, from a table or from memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

from shapemc.errors import InputError, blaming
from shapemc.io.tables import read_table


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

    def __post_init__(self) -> None:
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
    with blaming(table):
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
