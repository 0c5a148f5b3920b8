"""A model's scores and variances as table rows, and the joining of scores to a user's table of patients."""

from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any
from warnings import warn

from shapemc.arrays import Floats
from shapemc.cases.sources import case_stem, safe_name
from shapemc.errors import InputError
from shapemc.io.files import FilePath
from shapemc.io.tables import read_table
from shapemc.models.model import Model

SCORE_DECIMALS = 6
MAX_LISTED_NAMES = 20  # in one message

Rows = list[dict[str, Any]]


def score_rows(names: Sequence[str], scores: Floats) -> Rows:
    """Return a row for each case, from (cases, modes) coefficients in standard deviations."""
    columns = [f"mode_{mode}" for mode in range(1, scores.shape[1] + 1)]
    rows = []
    for name, coefficients in zip(names, scores.round(SCORE_DECIMALS).tolist(), strict=True):
        rows.append({"case": name, **dict(zip(columns, coefficients, strict=True))})
    return rows


def variance_rows(model: Model) -> Rows:
    """Return a row for each mode. The column `variance_of` says whether the three before it describe the cohort."""
    variances = model.variances if model.cohort_variances is None else model.cohort_variances
    columns = {
        "mode": range(1, model.rank + 1),
        "variance_mm2": variances.tolist(),
        "share": model.shares.tolist(),
        "cumulative_share": model.shares.cumsum().tolist(),
        "variance_of": [model.shares_of] * model.rank,
        "model_variance_mm2": model.variances.tolist(),
        "model_share": model.model_shares.tolist(),
    }
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def join_user_table(rows: Sequence[Mapping[str, Any]], path: FilePath) -> Rows:
    """Return the rows with the columns of the user's table inserted after `case`.

    A case that the user's table lacks gets empty cells, and a warning names it.
    """
    names = [row["case"] for row in rows]
    user_rows = read_table(path, "case", known_keys=names)
    user_columns = [column for column in user_rows[0] if column != "case"] if user_rows else []
    for column in user_columns:
        if column in rows[0]:
            raise InputError(f"{path}: The scores have a column named {column!r} too. Rename yours.")

    matches = match_rows_to_cases(names, user_rows, path)
    cases_without_row = [name for name, user_row in zip(names, matches, strict=True) if user_row is None]
    if cases_without_row:
        message = f"{path}: No row names {_listed(cases_without_row)}, so the joined cells are empty there."
        rows_without_case = [row["case"] for row in user_rows if row["case"] and row not in matches]
        if rows_without_case:
            message += f" Check the spelling of the rows that name no case: {_listed(rows_without_case)}."
        warn(message, stacklevel=2)

    joined = []
    for row, user_row in zip(rows, matches, strict=True):
        user_cells = {column: user_row[column] if user_row else None for column in user_columns}
        joined.append({"case": row["case"], **user_cells, **row})
    return joined


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(names[:MAX_LISTED_NAMES])
    return listed if len(names) <= MAX_LISTED_NAMES else f"{listed} and {len(names) - MAX_LISTED_NAMES} more"


def match_rows_to_cases(
    names: Sequence[str], user_rows: Sequence[Mapping[str, str]], path: FilePath
) -> list[Mapping[str, str] | None]:
    """Return for each case the user's row that names it, or None. `path` names the table in messages.

    An exact name is preferred. Otherwise a file name, another letter case, or a number without its zeros will do.
    """
    name_set = set(names)
    inexact_rows = [(_simplified_name(row["case"]), row) for row in user_rows if row["case"] not in name_set]
    matches: list[Mapping[str, str] | None] = []
    for name in names:
        candidates = [row for row in user_rows if row["case"] == name]
        if not candidates:
            simplified = _simplified_name(name)
            candidates = [row for row_name, row in inexact_rows if row_name == simplified]
        if len(candidates) > 1:
            raise InputError(f"{path}: {len(candidates)} rows match the case {name}. Keep one.")
        matches.append(candidates[0] if candidates else None)
    if not any(matches):
        raise InputError(f"{path}: No row names a case of this build, such as {names[0]}. Check its case column.")
    return matches


def _simplified_name(name: str) -> str:
    """Return the name without its folder, ending and letter case, and a number without its leading zeros."""
    stem = safe_name(case_stem(PureWindowsPath(name))).casefold()  # a Windows path splits at both / and backslash
    return stem.lstrip("0") if stem.isdecimal() else stem
