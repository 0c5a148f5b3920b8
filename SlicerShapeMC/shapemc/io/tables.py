"""CSV tables, read as spreadsheets save them and written so that text stays text."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, read_text

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_PREAMBLE = re.compile(r"\s*$|sep=|\"?#[ #\r\n]")
_SUMMARIES = ("total", "sum", "average")  # rows that spreadsheets add at the foot
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


def read_rows(path: FilePath) -> list[Row]:
    """The rows that are not blank, below any `#` comments, split at whichever of ; tab , or spaces the file uses."""
    lines = read_text(path).splitlines(keepends=True)
    preamble = len(list(takewhile(_PREAMBLE.match, lines)))
    lines[:preamble] = ["\n"] * preamble
    filled = [re.sub(r'"[^"]*"', "", line).strip(" \r\n") for line in lines[preamble : preamble + 200] if line.strip()]
    delimiter = next((mark for mark in ";\t," if 2 * sum(mark in line for line in filled) > len(filled)), None)
    if delimiter is None:
        rows = [Row(number, line.split()) for number, line in enumerate(lines, 1)]
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [Row(reader.line_num, [unguarded(cell.strip()) for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{path}: Line {reader.line_num} is not CSV ({error}). Save the table again.") from error
    rows = [row for row in rows if any(row.cells)]
    while rows and rows[-1].cells[0].casefold().rstrip(":") in _SUMMARIES:
        rows.pop()
    return rows


def read_table(path: FilePath, key: str) -> list[dict[str, str]]:
    """The rows below the header, which is the first row with a column named `key`. Column names come in lower case."""
    rows = read_rows(path)
    start = next((i for i, row in enumerate(rows) if key in map(str.casefold, row.cells)), None)
    if start is None:
        raise InputError(f"{path}: There is no column named {key!r}. Add a header row.")
    header = [cell.casefold() for cell in rows[start].cells]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path}: Two columns are named {repeated[0]!r}. Rename one.")
    table = []
    for row in rows[start + 1 :]:
        if any(row.cells[len(header) :]):
            raise InputError(f"{path}: Line {row.line} has more cells than the header. Quote cells that hold a comma.")
        cells = row.cells + [""] * len(header)
        if [cell.casefold() for cell in row.cells] != header:
            table.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
    return table


def number(cell: str) -> float | None:
    """The cell's value, with a decimal point or comma; None if it is not a number."""
    text = cell.replace(",", ".").replace("−", "-")
    return float(text) if _NUMBER.fullmatch(text) else None


def write_table(path: FilePath, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write rows that share their keys. NaN and None are empty cells."""
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
        lines: list[Iterable[Any]] = [rows[0].keys(), *(row.values() for row in rows)]
        csv.writer(file).writerows(map(_cell, line) for line in lines)


def unguarded(cell: str) -> str:
    """The text that `write_table` was given for this cell."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA) else cell


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run what looks like a formula
        return f"'{value}" if value.startswith(_FORMULA) and number(value) is None else value
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    return "" if value is None or math.isnan(value) else value
