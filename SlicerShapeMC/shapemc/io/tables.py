"""CSV tables. They are read in the forms that spreadsheets save, and written so that text stays text."""

import csv
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, read_text

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# The lines that may come before a table: empty ones, Excel's "sep=;", and comments.
PREAMBLE_LINE = re.compile(r"\s*$|sep=|\"?#[ #\r\n]")
# The first cells of the rows that a spreadsheet adds below a table.
SUMMARY_LABELS = ("total", "sum", "average")
# A spreadsheet takes a cell that begins with one of these characters for a formula, and runs it.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

DELIMITERS = (";", "\t", ",")  # The comma is last, because it is also a decimal mark.
SAMPLE_LINES = 200  # The form of a table is recognised from this many lines at its top.


@dataclass(frozen=True)
class Row:
    """The cells of one row, and the number of its line in the file, counted from 1."""

    line: int
    cells: list[str]


def read_table(path: FilePath, key: str, known_keys: Collection[str] = ()) -> list[dict[str, str]]:
    """Return the rows of a table, each as a mapping from the column's name, in lower case, to the cell's text.

    The header is the first row that has a column named `key`. Rows above it, such as a title, are ignored.

    A last row that begins with "Total", "Sum" or "Average" may be a spreadsheet's summary, or a case of that name.
    It is left out only if its key is not among `known_keys`, and its cells are unlike those of a case.
    """
    rows = _read_all_rows(path)
    header_index = next((index for index, row in enumerate(rows) if key in _lower_case_cells(row)), None)
    if header_index is None:
        raise InputError(f"{path}: There is no column named {key!r}. Add a header row, or rename a column.")
    names = _lower_case_cells(rows[header_index])
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f"{path}: Two columns are named {name!r}. Rename one.")

    table = []
    for row in rows[header_index + 1 :]:
        if any(row.cells[len(names) :]):
            raise InputError(f"{path}: Line {row.line} has more cells than the header. Quote cells that hold a comma.")
        if _lower_case_cells(row) == names:
            continue  # The header is repeated where two tables were joined.
        padded_cells = row.cells + [""] * len(names)
        table.append({name: cell for name, cell in zip(names, padded_cells, strict=False) if name})

    while table and _begins_like_summary(rows[-1]) and table[-1][key] not in known_keys:
        if _is_like_the_others(table, key):
            break
        table.pop()
        rows.pop()
    return table


def _begins_like_summary(row: Row) -> bool:
    return row.cells[0].casefold().rstrip(":") in SUMMARY_LABELS


def _is_like_the_others(table: list[dict[str, str]], key: str) -> bool:
    """Return whether the last row has a key, and has text if the others do. A summary holds only numbers."""

    def has_text(row: dict[str, str]) -> bool:
        return any(cell and parse_number(cell) is None for name, cell in row.items() if name != key)

    others = [row for row in table[:-1] if row[key].casefold().rstrip(":") not in SUMMARY_LABELS]
    return bool(table[-1][key]) and (has_text(table[-1]) or not all(map(has_text, others)))


def write_table(path: FilePath, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write rows that all have the same keys, which become the header. NaN and None become empty cells."""
    # Excel recognises UTF-8 only by its byte order mark.
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, rows[0].keys()))
        for row in rows:
            writer.writerow(map(_format_cell, row.values()))


def read_rows(path: FilePath) -> list[Row]:
    """Return the rows of a table, without empty rows, the comments above it and the summary rows below it."""
    rows = _read_all_rows(path)
    while rows and _begins_like_summary(rows[-1]):
        rows.pop()
    return rows


def _read_all_rows(path: FilePath) -> list[Row]:
    """Return the rows that are not empty, from the first one that is no comment.

    The cells are separated by semicolons, tabs, commas or spaces, whichever the file uses.
    """
    lines = read_text(path).splitlines(keepends=True)
    preamble_length = len(list(takewhile(PREAMBLE_LINE.match, lines)))
    delimiter = _find_delimiter(lines[preamble_length : preamble_length + SAMPLE_LINES])
    lines[:preamble_length] = ["\n"] * preamble_length  # Empty lines keep the numbers of the others.

    if delimiter is None:
        rows = [Row(number, line.split()) for number, line in enumerate(lines, 1)]
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = []
        try:
            for cells in reader:
                rows.append(Row(reader.line_num, [_unescape_formula(cell.strip()) for cell in cells]))
        except csv.Error as error:
            raise InputError(f"{path}: Line {reader.line_num} is not CSV ({error}). Save the table again.") from error

    return [row for row in rows if any(row.cells)]


def parse_number(cell: str) -> float | None:
    """Return the value of a cell with a decimal point or a decimal comma, or None if it is not a number."""
    text = cell.replace(",", ".").replace("−", "-")
    return float(text) if NUMBER.fullmatch(text) else None


def _find_delimiter(lines: list[str]) -> str | None:
    """Return the delimiter that more than half of the lines have outside quotes, or None if there is none."""
    unquoted_lines = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()]
    for delimiter in DELIMITERS:
        count = sum(delimiter in line for line in unquoted_lines)
        if count > len(unquoted_lines) / 2:
            return delimiter
    return None


def _lower_case_cells(row: Row) -> list[str]:
    return [cell.casefold() for cell in row.cells]


def _format_cell(value: Any) -> Any:
    """Return what to write for a value. Text that looks like a formula gets a leading apostrophe."""
    if isinstance(value, str):
        looks_like_formula = value.startswith(FORMULA_STARTS) and parse_number(value) is None
        return f"'{value}" if looks_like_formula else value
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or math.isnan(value):
        return ""
    return value


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `_format_cell` puts before text that looks like a formula."""
    if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS):
        return cell[1:]
    return cell
