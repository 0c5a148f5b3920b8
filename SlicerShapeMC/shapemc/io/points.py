"""Landmarks that were found at both ends of a breath."""

import re
from collections import Counter
from contextlib import suppress
from os import PathLike
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space, in_lps
from shapemc.io.files import FilePath, atomic_write, checked_ending, read_text, wrong_kind
from shapemc.io.markups import read_fcsv, read_markups, write_markups
from shapemc.io.tables import Row, number, read_rows, write_table

# Point sets: markups, CSV and text tables, ShapeWorks `.particles` and AAM `.asf` files.


MAX_POINTS = 1_000_000
POINT_FORMATS = (".mrk.json", ".json", ".fcsv", ".csv", ".tsv", ".txt", ".particles", ".asf")
WRITTEN_POINTS = (".mrk.json", ".csv", ".particles")
AXES: dict[str, Space | None] = {"xyz": None, "lps": "LPS", "ras": "RAS", "xy": None}
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null")


def read_points(source: Any, space: Space | None = None) -> Floats:
    """(n, 2 or 3) points in LPS from a file or an array; NaN marks one that was not observed.

    `space` is for sources that do not state their own, which are otherwise LPS.
    """
    if not isinstance(source, str | PathLike):
        try:
            points = np.array(source, float)
        except (TypeError, ValueError) as error:
            raise wrong_kind(source, "an image, a mesh or points", "Give a path, or (n, 2 or 3) numbers.") from error
        return _checked(points, space)
    with error_context(source):
        kind = checked_ending(source, POINT_FORMATS)
        if kind in (".mrk.json", ".json", ".fcsv"):
            return _checked(read_fcsv(source) if kind == ".fcsv" else read_markups(source), None)
        points, stated = (_read_asf(source), None) if kind == ".asf" else _read_table_points(read_rows(source))
        return _checked(points, stated or space)


def write_points(points: Floats, path: FilePath) -> None:
    """Write (n, 2 or 3) LPS points. CSV columns are l, p, s, as in Slicer, or x, y in 2D."""
    kind = checked_ending(path, WRITTEN_POINTS)
    if kind == ".csv":
        write_table(path, [dict(zip("lps" if len(p) == 3 else "xy", p, strict=True)) for p in points.tolist()])
    elif kind == ".mrk.json":
        write_markups(pad_to_3d(points), path)
    else:
        with atomic_write(path) as draft:
            np.savetxt(draft, pad_to_3d(points), fmt="%.17g")


def pad_to_3d(points: Floats) -> Floats:
    """(n, 3) points; those of a plane get z = 0."""
    return np.pad(points, ((0, 0), (0, 3 - points.shape[1])))


def column_names(header: Row) -> list[str]:
    """In lower case, and without a unit of mm."""
    return [re.sub(r"[\s_]*[(\[]?mm[)\]]?$", "", cell.casefold()) for cell in header.cells]


def numbers_below(rows: list[Row], header: int, columns: list[int]) -> Floats:
    """The coordinates in these columns, below the row number `header`."""
    names = rows[header].cells
    below = [row for row in rows[header + 1 :] if row.cells != names]
    if wide := next((row for row in below if any(row.cells[len(names) :])), None):
        raise InputError(f"Line {wide.line} has more cells than the header. Use a decimal point.")
    return _numbers(below, columns)


def _checked(points: Floats, space: str | None) -> Floats:
    if points.ndim != 2 or points.shape[1] not in (2, 3) or not 0 < len(points) <= MAX_POINTS:
        raise InputError(f"Found values of shape {points.shape}. Give 1 to {MAX_POINTS:,} points of 2 or 3 numbers.")
    if np.isinf(points).any():
        raise InputError("A coordinate is infinite. Leave a point that was not observed empty, or NaN.")
    points[np.isnan(points).any(axis=1)] = np.nan
    return in_lps(points, space) if space and points.shape[1] == 3 else points


def _read_table_points(rows: list[Row]) -> tuple[Floats, str | None]:
    """Columns named x y (z), l p s or r a s; without such a header, the two or three columns of numbers."""
    rows = [row for row in rows if row is rows[0] or row.cells[0].partition(" ")[0] != "#"]
    for start, row in enumerate(rows[:20]):
        names = column_names(row)
        for axes, space in AXES.items():
            if all(names.count(axis) == 1 for axis in axes):
                points = numbers_below(rows, start, [names.index(axis) for axis in axes])
                if "defined" in names:  # Slicer gives a place even to a point that was skipped
                    points[numbers_below(rows, start, [names.index("defined")])[:, 0] == 0] = np.nan
                return points, space
    return _unnamed(rows), None


def _unnamed(rows: list[Row]) -> Floats:
    def numeric(row: Row) -> tuple[int, ...]:
        return tuple(i for i, c in enumerate(row.cells) if number(c) is not None or (c and c.casefold() in _MISSING))

    top = [numeric(row) for row in rows[:200]]
    columns = Counter(top).most_common(1)[0][0] if rows else ()
    if len(columns) not in (2, 3):
        raise InputError(f"There are {len(columns)} columns of numbers. Name the coordinates x, y and z in a header.")
    start = next(i for i, found in enumerate(top) if len(found) > 1)  # below any title
    if wide := next((row for row in rows if len(row.cells) > len(columns) < len(numeric(row))), None):
        raise InputError(f"Line {wide.line} has more numbers than the others. Give each point a line of its own.")
    points = _numbers(rows[start:], list(columns))
    if len(points) > 3 and (np.diff(points[:, 0]) == 1).all():
        raise InputError("The first column counts the rows. Name the coordinates x, y and z in a header.")
    return points


def _numbers(rows: list[Row], columns: list[int]) -> Floats:
    with suppress(ValueError, IndexError):  # all are plain numbers
        return np.array([row.cells[column] for row in rows for column in columns], float).reshape(-1, len(columns))
    points = np.full((len(rows), len(columns)), np.nan)
    uses_point = any("." in cell for row in rows for i, cell in enumerate(row.cells) if i in columns)
    for point, row in zip(points, rows, strict=True):
        if len(row.cells) <= max(columns):
            raise InputError(f"Line {row.line} has too few cells for a point. Complete or remove it.")
        for axis, cell in enumerate(row.cells[column] for column in columns):
            if (value := number(cell)) is not None and not (uses_point and "," in cell):
                point[axis] = value
            elif cell.casefold() not in _MISSING:
                raise InputError(
                    f"Line {row.line} has {cell[:40]!r} for a coordinate. Write a plain number, as 1234.5."
                )
    return points


def _read_asf(path: FilePath) -> Floats:
    """x and y as shares of the host image's width and height."""
    lines = [line.split() for line in read_text(path).splitlines() if line.strip() and not line.startswith("#")]
    try:
        count = int(lines[0][0])
        return np.array([line[2:4] for line in lines[1 : count + 1] if len(line) >= 7], float).reshape(count, 2)
    except (ValueError, IndexError) as error:
        raise InputError("This is not an AAM shape file: a count, then a line of 7 values for each point.") from error


# Landmarks that were found at both ends of a breath.


_PHASES = {"inhale": "in(hale|halation|sp|spiration)?", "exhale": "ex(hale|halation|p|piration)?"}


def read_point_pairs(source: Any, space: Space | None = None) -> tuple[Floats, Floats]:
    """The (n, 3) points at inhale and at exhale, in LPS mm. Pairs that lack a point are left out.

    `source` is a table with the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s (or _r _a _s, or
    _x _y _z in `space`), or else the inhale and the exhale points, each as `read_points` takes them.
    """
    if isinstance(source, str | PathLike):
        with error_context(source):
            return read_point_pairs(_read_table(source, space))
    if not isinstance(source, tuple | list | np.ndarray) or len(source) != 2:
        raise InputError("Landmarks are a table of pairs, or (inhale points, exhale points).")
    inhale, exhale = (read_points(points, space) for points in source)
    if inhale.shape != exhale.shape or inhale.shape[1] != 3:
        raise InputError(f"The landmarks are {inhale.shape} at inhale, {exhale.shape} at exhale. Give (n, 3) of each.")
    seen = ~np.isnan(inhale + exhale).any(axis=1)
    if not seen.any():
        raise InputError("No landmark has a place in both phases. Give at least one whole pair.")
    return inhale[seen], exhale[seen]


def _read_table(path: str | PathLike[str], space: Space | None) -> list[Floats]:
    rows = read_rows(path)
    for start, row in enumerate(rows[:20]):
        names = column_names(row)
        for phase, spelling in _PHASES.items():
            names = [re.sub(rf"^{spelling}[\W_]*(\w)$", rf"{phase} \2", name) for name in names]
        for axes, stated in AXES.items():
            wanted = [f"{phase} {axis}" for phase in _PHASES for axis in axes]
            if len(axes) == 3 and all(names.count(name) == 1 for name in wanted):
                table = numbers_below(rows, start, [names.index(name) for name in wanted])
                if not len(table):
                    raise InputError("There is no row below the header. Give at least one pair.")
                return [read_points(points, stated or space) for points in np.hsplit(table, 2)]
    raise InputError("Name the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s in a header.")
