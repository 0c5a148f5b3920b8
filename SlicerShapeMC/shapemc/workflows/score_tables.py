"""Scores and variances as table rows."""

from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.io.files import FilePath
from shapemc.io.tables import read_table
from shapemc.models.model import Model
from shapemc.workflows.names import safe, stem

Rows = list[dict[str, Any]]


def score_rows(names: Sequence[str], scores: Floats) -> Rows:
    """A row for each case, with its (k,) coefficients in standard deviations."""
    columns = [f"mode_{mode}" for mode in range(1, scores.shape[1] + 1)]
    rows = zip(names, scores.round(6).tolist(), strict=True)
    return [{"case": name, **dict(zip(columns, row, strict=True))} for name, row in rows]


def variance_rows(model: Model) -> Rows:
    """A row for each mode. Shares are of all the variance, with the noise."""
    shares = model.shares
    columns = zip(model.variances.tolist(), shares.tolist(), np.cumsum(shares).tolist(), strict=True)
    return [
        {"mode": mode, "variance_mm2": variance, "share": share, "cumulative_share": cumulative}
        for mode, (variance, share, cumulative) in enumerate(columns, 1)
    ]


def joined_to(rows: Sequence[Mapping[str, Any]], path: FilePath) -> Rows:
    """The rows, with the columns of the user's table after `case`. A case that the table lacks gets empty cells."""
    table = read_table(path, "case")
    columns = [column for column in (table[0] if table else ()) if column != "case"]
    if clashes := [column for column in columns if column in rows[0]]:
        raise InputError(f"{path}: The scores have a column named {clashes[0]!r} too. Rename yours.")
    joined, names = [], {row["case"] for row in rows}
    loose = [(_loosely(own["case"]), own) for own in table if own["case"] not in names]
    for row in rows:
        exact = [own for own in table if own["case"] == row["case"]]
        found = exact or [own for name, own in loose if name == _loosely(row["case"])]
        if len(found) > 1:
            raise InputError(f"{path}: {len(found)} rows match the case {row['case']}. Keep one.")
        joined.append(
            {"case": row["case"], **{column: found[0][column] if found else None for column in columns}, **row}
        )
    if not any(own["case"] in names for own in table) and not {name for name, _ in loose} & set(map(_loosely, names)):
        raise InputError(
            f"{path}: No row names a case of this build, such as {rows[0]['case']}. Check its case column."
        )
    return joined


def _loosely(name: str) -> str:
    """Users write file names, and spreadsheets drop leading zeros."""
    bare = safe(stem(PureWindowsPath(name))).casefold()
    return bare.lstrip("0") if bare.isdecimal() else bare
