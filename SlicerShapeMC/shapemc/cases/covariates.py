"""Reading the variables of a study, such as group, age and sex, from the user's own table."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from os import PathLike
from typing import Any

import numpy as np

from shapemc.analysis.design import Variable
from shapemc.cases.score_tables import match_rows_to_cases
from shapemc.errors import InputError
from shapemc.io.tables import parse_number, read_table

CovariateTable = Any
"""A CSV file; a list of rows that are mappings; or a mapping from column names to values, such as a DataFrame."""

# The ways in which spreadsheets and statistics programs write a missing value, in lower case.
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "?", "-", ".", "missing", "unknown"}

# Numbers that are customary codes for a missing value. One counts as a code if it lies far from all other values.
MISSING_CODES = {-1, -9, -99, -999, -9999, 99, 999, 9999}

# A column of a few repeated whole numbers, such as a stage from 1 to 4, holds the codes of groups.
MAX_CODED_GROUPS = 5

MAX_NAMES_LISTED = 8

# A group with one of these names is the reference, unless the user orders the groups.
REFERENCE_NAMES = {"control", "controls", "ctrl", "healthy", "normal", "baseline", "before", "pre", "no", "false"}


@dataclass(frozen=True)
class Covariates:
    """The cells of a table as text: for each case of a study, its row by the columns' names in lower case."""

    rows: dict[str, dict[str, str]]

    def cells(self, column: str) -> dict[str, str]:
        """Return each case's cell in this column. A missing value raises an InputError that names its case."""
        known_columns = [name for name in next(iter(self.rows.values())) if name != "case"]
        if column.casefold() not in known_columns:
            raise InputError(f"There is no column named {column!r}. The columns are {', '.join(known_columns)}.")
        cells = {case: row.get(column.casefold(), "") for case, row in self.rows.items()}
        missing = [case for case, cell in cells.items() if cell.casefold() in MISSING_VALUES]
        if missing:
            raise _missing_value_error(column, missing)
        return cells

    def only_groups(self, column: str, groups: Sequence[str]) -> "Covariates":
        """Return the rows of the cases that belong to one of these groups."""
        keys = {case: _group_key(cell) for case, cell in self.cells(column).items()}
        for group in groups:
            if _group_key(group) not in keys.values():
                in_use = ", ".join(sorted(set(self.cells(column).values())))
                raise InputError(f"No case has the {column} {group!r}. The groups are {in_use}.")
        wanted = set(map(_group_key, groups))
        return Covariates({case: row for case, row in self.rows.items() if keys[case] in wanted})

    def variable(self, column: str, *, is_continuous: bool = False, group_order: Sequence[str] = ()) -> Variable:
        """Return a column as groups or as a continuous variable. Its values decide, unless the caller does."""
        cells = self.cells(column)
        numbers = {case: parse_number(cell) for case, cell in cells.items()}
        text_cases = [case for case, value in numbers.items() if value is None]
        values = np.array([value for value in numbers.values() if value is not None])
        is_mostly_numbers = len(values) > len(text_cases) and len(set(values)) > MAX_CODED_GROUPS
        if text_cases and (is_continuous or is_mostly_numbers):
            case = text_cases[0]
            raise InputError(f"The {column} of {case} is {cells[case]!r}, which is not a number. Correct it.")
        if len(set(map(_group_key, cells.values()))) < 2:
            raise InputError(f"All cases have the same {column}, so it explains nothing. Choose another column.")
        if not text_cases:
            _check_thousands_separators(column, cells)
            _check_missing_codes(column, list(cells), values)
        if is_continuous or not (text_cases or group_order or _are_group_codes(values)):
            return Variable(column, values)
        return _groups(column, cells, group_order, single_case_remedy="Check its spelling")

    def patients(self, column: str) -> Variable:
        """Return the column that says which cases belong to one patient."""
        return _groups(column, self.cells(column), (), single_case_remedy="Add its partner, check its spelling")


def read_covariates(
    table: CovariateTable, names: Sequence[str], excluded: Collection[str]
) -> tuple[Covariates, list[str]]:
    """Return the rows of the cases `names` that are not `excluded`, and notes on the rows that belong to no case.

    A table in memory needs no `case` column. Without one, its rows are in the order of `names`.
    """
    if isinstance(table, str | PathLike):
        rows = read_table(table, "case", known_keys=names)
        found_rows = match_rows_to_cases(names, rows, table)
    else:
        rows = _rows_in_memory(table, names)
        found_rows = match_rows_to_cases(names, rows, "The table")
    matches = {name: row for name, row in zip(names, found_rows, strict=True) if row is not None}
    matched_rows = set(map(id, matches.values()))
    other_names = [row["case"] for row in rows if id(row) not in matched_rows and row["case"]]
    absent = [name for name in names if name not in matches and name not in excluded]
    if absent:
        similar = get_close_matches(absent[0], other_names, 1, cutoff=0)
        hint = f" The row {similar[0]!r} matches no case, and may be misspelt." if similar else ""
        raise InputError(
            f"There is no row for {_listed(absent)}.{hint} Correct the table, or leave the case out with `exclude`."
        )
    notes = [f"The table's rows {_listed(other_names)} match no case, and were not used."] if other_names else []
    return Covariates({name: dict(matches[name]) for name in names if name not in excluded}), notes


def _rows_in_memory(table: Any, names: Sequence[str]) -> list[dict[str, str]]:
    if hasattr(table, "keys"):
        columns = {name: list(table[name]) for name in table.keys()}  # noqa: SIM118 (a DataFrame is not a dict)
        if len(set(map(len, columns.values()))) != 1:
            raise InputError("The table's columns differ in length. Give one value for each case in each column.")
        table = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not isinstance(table, Sequence) or not table or not all(isinstance(row, Mapping) for row in table):
        raise InputError('Give the variables as a CSV file, or as a mapping such as {"group": labels}.')
    rows = [{str(name).casefold(): _as_text(value) for name, value in row.items()} for row in table]
    if "case" in rows[0]:
        return rows
    if len(rows) != len(names):
        raise InputError(f"The table has {len(rows)} rows for {len(names)} cases. Give it a column named case.")
    return [{"case": name, **row} for name, row in zip(names, rows, strict=True)]


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).strip()


def _group_key(cell: str) -> str:
    """Return a text that is equal for two spellings of one group, such as "Stage  II" and "stage ii", or 1 and 1.0."""
    text = unicodedata.normalize("NFKC", cell)
    value = parse_number(text)
    return " ".join(text.casefold().split()) if value is None else repr(value)


def _are_group_codes(values: Any) -> bool:
    counts = Counter(values.tolist())
    if len(counts) == 2:
        return True
    return len(counts) <= MAX_CODED_GROUPS and min(counts.values()) > 1 and bool((values % 1 == 0).all())


def _groups(column: str, cells: Mapping[str, str], order: Sequence[str], *, single_case_remedy: str) -> Variable:
    keys = [_group_key(cell) for cell in cells.values()]
    counts = Counter(keys)
    for (case, cell), key in zip(cells.items(), keys, strict=True):
        if counts[key] == 1:
            raise InputError(
                f"Only {case} has the {column} {cell!r}, and one case is too few. "
                f"{single_case_remedy}, or leave the case out with `exclude`."
            )
    spellings = dict(reversed(list(zip(keys, cells.values(), strict=True))))  # each group's first spelling
    ordered_keys = [_group_key(group) for group in order] or sorted(counts, key=_default_order)
    indices = np.array([ordered_keys.index(key) for key in keys], float)
    return Variable(column, indices, tuple(spellings[key] for key in ordered_keys))


def _default_order(key: str) -> tuple[bool, str]:
    """Put a control group first, and the others in alphabetical order with 2 before 10."""
    return key not in REFERENCE_NAMES, re.sub(r"\d+", lambda digits: digits[0].zfill(12), key)


def _check_thousands_separators(column: str, cells: Mapping[str, str]) -> None:
    """Refuse a number such as 1,234, unless another number of the column shows that its comma is a decimal comma."""
    with_comma = {case: cell for case, cell in cells.items() if "," in cell}
    if with_comma and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma.values()):
        case, cell = next(iter(with_comma.items()))
        raise InputError(
            f"The {column} of {case} is {cell!r}, whose comma may separate thousands or decimals. "
            "Write the column with a decimal point, and without a separator of thousands."
        )


def _check_missing_codes(column: str, cases: Sequence[str], values: Any) -> None:
    """Refuse a value such as -999 or 999 that lies further from the other values than they do from each other."""
    for code in MISSING_CODES & set(values.tolist()):
        others = values[values != code]
        spread = np.ptp(others)
        is_only_negative = code < 0 and others.min() > 0
        if spread and (is_only_negative or np.abs(others - code).min() > 2 * spread):
            coded_cases = [case for case, value in zip(cases, values, strict=True) if value == code]
            raise _missing_value_error(column, coded_cases, f" It is {code:g}, which is a code for a missing value.")


def _missing_value_error(column: str, cases: Sequence[str], detail: str = "") -> InputError:
    return InputError(
        f"The {column} of {_listed(cases)} is missing.{detail} Fill it in, or leave the case out with `exclude`."
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMES_LISTED} more" if len(names) > MAX_NAMES_LISTED else ""
    return ", ".join(names[:MAX_NAMES_LISTED]) + more
