"""Point sets in tables, in `.particles`, `.asf` and `.tps` files, and in the landmark files of Slicer and Scalismo.

A table's coordinates are found by the names of its columns. A table without such names must have just two or three
columns of numbers. A table that could be read in two ways is refused.
"""

import re
from collections import Counter
from contextlib import suppress
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Bools, Floats
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space, in_lps
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, atomic_write, checked_ending, file_ending, read_text, wrong_type_error
from shapemc.io.markups import read_fcsv, read_fcsv_labels, read_markups, read_markups_labels, write_markups
from shapemc.io.tables import SAMPLE_LINES, Row, parse_number, read_rows, write_table
from shapemc.io.tps import read_tps

POINT_FORMATS = (".mrk.json", ".json", ".fcsv", ".csv", ".tsv", ".txt", ".particles", ".asf", ".tps")
WRITTEN_POINTS = (".mrk.json", ".csv", ".particles")
MAX_POINTS = 1_000_000  # The limit that docs/reference/formats.md states.

# The names of the coordinate columns, one letter each, and the coordinate system that they state.
SPACE_OF_AXES: dict[str, Space | None] = {"xyz": None, "lps": "LPS", "ras": "RAS", "xy": None}
# A column's name may end in a unit, as "x (cm)" and "x_mm" do. Case folding turns the micro sign into a Greek mu.
MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1e3, "um": 1e-3, "μm": 1e-3}
UNIT_IN_NAME = re.compile(r"[\s_]*(?:mm|[\s_(\[](?:mm|cm|m|um|μm))[)\]]?$")
MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null")
NAME_COLUMNS = ("label", "name", "landmark")
HEADER_SEARCH_ROWS = 20  # A header is looked for in this many rows, since titles and notes may come before it.

# The spellings of the two breathing phases in the names of columns.
PHASE_SPELLINGS = {"inhale": "in(?:hale|halation|sp|spiration)?", "exhale": "ex(?:hale|halation|p|piration)?"}

# The values that programs and people write for every coordinate of a landmark that they could not place.
PLACEHOLDER_VALUES = (0, -1, -9, *(sign * (10**digits - 1) for digits in range(2, 8) for sign in (-1, 1)))
MIN_POINTS_BESIDE_PLACEHOLDER = 3  # Fewer points do not tell what is usual in the file.

ASF_VALUES_PER_POINT = 7  # The path's number and type, x, y, the point's number, and its two neighbours.


def read_points(source: Any, space: Space | None = None) -> Floats:
    """Read landmarks or any other set of points.

    Args:
        source: The path of a .mrk.json, .fcsv, .json, .csv, .tsv, .txt, .particles, .asf or .tps file,
            (n, 2 or 3) numbers in mm, or a `Mesh`.
        space: The coordinate system, "LPS" or "RAS", of a source that does not state its own. The default is LPS.

    Returns:
        The (n, 2 or 3) points in LPS mm. A point that was not observed is NaN. So is a placeholder in a file, such as
        -1, -1, -1 or 9999, 9999, 9999.

    Example:
        >>> shapemc.read_points([[10, 20, 30]], space="RAS").tolist()
        [[-10.0, -20.0, 30.0]]
    """
    if not isinstance(source, str | PathLike):
        return _checked_points(_as_array(source), None if isinstance(source, Mesh) else space)

    with error_context(source):
        points, stated_space = _read_file(source)
        _check_shape(points)
        points[_is_placeholder(points)] = np.nan
        return _checked_points(points, stated_space or space)


def read_point_names(source: Any) -> list[str]:
    """Return the name of each point in a source that `read_points` can read, or none if it does not name them."""
    if not isinstance(source, str | PathLike):
        return []
    if file_ending(source) in (".mrk.json", ".json"):
        return read_markups_labels(source)
    if file_ending(source) == ".fcsv":
        return read_fcsv_labels(source)
    if file_ending(source) == ".tps":
        return []
    rows = read_rows(source)
    for header_index, header in enumerate(rows[:HEADER_SEARCH_ROWS]):
        for column, name in enumerate(_column_names(header)):
            if name in NAME_COLUMNS:
                data_rows = [row for row in rows[header_index + 1 :] if row.cells != header.cells]
                return [row.cells[column] if column < len(row.cells) else "" for row in data_rows]
    return []


def write_points(points: ArrayLike | Mesh, path: FilePath) -> None:
    """Write points without loss of precision. A failure leaves an earlier file of that name whole.

    Args:
        points: The (n, 2 or 3) points in LPS mm, or a `Mesh`, whose points are written.
        path: The file to write. It ends in .mrk.json, .csv or .particles. The columns of a CSV file are l, p and s,
            as in Slicer, or x and y for 2D points. In the other formats, 2D points get z = 0.

    Example:
        >>> shapemc.write_points([[10, 20, 30], [40, 50, 60]], "landmarks.mrk.json")
        >>> shapemc.read_points("landmarks.mrk.json").shape
        (2, 3)
    """
    ending = checked_ending(path, WRITTEN_POINTS)
    coordinates = _as_array(points)
    _check_shape(coordinates)
    if ending == ".csv":
        axes = "lps" if coordinates.shape[1] == 3 else "xy"
        write_table(path, [dict(zip(axes, point, strict=True)) for point in coordinates.tolist()])
    elif ending == ".mrk.json":
        write_markups(pad_to_3d(coordinates), path)
    else:
        with atomic_write(path) as draft:
            np.savetxt(draft, pad_to_3d(coordinates), fmt="%.17g")


def read_point_pairs(source: Any, space: Space | None = None) -> tuple[Floats, Floats]:
    """Return the (n, 3) landmarks at inhale and at exhale, in LPS mm. Pairs that lack a point are left out.

    `source` is a table with the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p and exhale_s. The columns may
    also end in _r, _a and _s, or in _x, _y and _z for points in `space`. Instead of a table, `source` may be the inhale
    points and the exhale points, each in a form that `read_points` takes.
    """
    if isinstance(source, str | PathLike):
        with error_context(source):
            return read_point_pairs(_read_pair_table(source, space))
    if not isinstance(source, tuple | list | np.ndarray) or len(source) != 2:
        raise InputError("Landmarks are a table of pairs, or (inhale points, exhale points).")

    inhale = read_points(source[0], space)
    exhale = read_points(source[1], space)
    if inhale.shape != exhale.shape or inhale.shape[1] != 3:
        raise InputError(f"The landmarks are {inhale.shape} at inhale, {exhale.shape} at exhale. Give (n, 3) of each.")
    is_complete = ~np.isnan(inhale + exhale).any(axis=1)
    if not is_complete.any():
        raise InputError("No landmark has a place in both phases. Give at least one whole pair.")
    return inhale[is_complete], exhale[is_complete]


def pad_to_3d(points: Floats) -> Floats:
    """Return (n, 2 or 3) points as (n, 3) points. 2D points get z = 0."""
    return np.pad(points, ((0, 0), (0, 3 - points.shape[1])))


def _as_array(source: Any) -> Floats:
    """Return a copy of a mesh's points, or of any other numbers, as an array."""
    try:
        return np.array(source.points if isinstance(source, Mesh) else source, float)
    except (TypeError, ValueError) as error:
        raise wrong_type_error(source, "an image, a mesh or points", "Give a path, or (n, 2 or 3) numbers.") from error


def _check_shape(points: Floats) -> None:
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise InputError(f"Found values of shape {points.shape}. Give 1 to {MAX_POINTS:,} points of 2 or 3 numbers.")


def _checked_points(points: Floats, space: str | None) -> Floats:
    """Return the points in LPS. A point that lacks one coordinate becomes NaN as a whole, in place."""
    _check_shape(points)
    if not 0 < len(points) <= MAX_POINTS:
        raise InputError(f"Found {len(points):,} points. Give 1 to {MAX_POINTS:,} points of 2 or 3 numbers.")
    if np.isinf(points).any():
        raise InputError("A coordinate is infinite. Leave a point that was not observed empty, or NaN.")
    points[np.isnan(points).any(axis=1)] = np.nan
    if space and points.shape[1] == 3:
        return in_lps(points, space)
    return points


def _read_file(path: FilePath) -> tuple[Floats, str | None]:
    """Return the points as the file holds them, and the coordinate system that it states."""
    ending = checked_ending(path, POINT_FORMATS)
    if ending in (".mrk.json", ".json"):
        return read_markups(path)
    if ending == ".fcsv":
        return read_fcsv(path)
    if ending == ".asf":
        return _read_asf(path), None
    if ending == ".tps":
        return read_tps(path), None
    return _read_point_table(path)


def _is_placeholder(points: Floats) -> Bools:
    """Return which of the (n, dims) points stand for landmarks that are missing.

    All coordinates of such a point have the same one of `PLACEHOLDER_VALUES`. A real landmark may lie there too, so
    one further sign is needed: the point is repeated, or it is far from the others, or only it has whole numbers. The
    last sign does not count at the origin, because shapes are often moved so that one landmark lies there.
    """
    is_candidate = np.isin(points[:, 0], PLACEHOLDER_VALUES) & (points == points[:, :1]).all(axis=1)
    others = points[~is_candidate & np.isfinite(points).all(axis=1)]
    is_placeholder = np.zeros(len(points), bool)
    if len(others) < MIN_POINTS_BESIDE_PLACEHOLDER:
        return is_placeholder
    for value in np.unique(points[is_candidate, 0]):
        has_value = is_candidate & (points[:, 0] == value)
        # A closed outline may repeat its first point as its last.
        is_repeated = np.count_nonzero(has_value) > (2 if value == 0 and has_value[[0, -1]].all() else 1)
        is_far = np.linalg.norm(others - value, axis=1).min() > np.linalg.norm(np.ptp(others, axis=0))
        is_only_whole_point = value != 0 and (others % 1).any(axis=1).all()
        if is_repeated or is_far or is_only_whole_point:
            is_placeholder |= has_value
    return is_placeholder


def _read_asf(path: FilePath) -> Floats:
    """Return the (n, 2) points of an `.asf` file, as shares of its photograph's width and height."""
    lines = [line.split() for line in read_text(path).splitlines() if line.strip() and not line.startswith("#")]
    try:
        count = int(lines[0][0])
        coordinates = [values[2:4] for values in lines[1 : count + 1] if len(values) >= ASF_VALUES_PER_POINT]
        return np.array(coordinates, float).reshape(count, 2)
    except (ValueError, IndexError) as error:
        raise InputError("This is not an AAM shape file: a count, then a line of 7 values for each point.") from error


def _read_point_table(path: FilePath) -> tuple[Floats, Space | None]:
    """Return the (n, 2 or 3) points of a table, and the coordinate system that the names of its columns state."""
    rows = read_rows(path)
    # A "#" begins a comment, except in the first row, where it may name a column of numbers.
    rows = rows[:1] + [row for row in rows[1:] if row.cells[0].partition(" ")[0] != "#"]

    for header_index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        names = _column_names(row)
        for axes, space in SPACE_OF_AXES.items():
            if not all(names.count(axis) == 1 for axis in axes):
                continue
            points = _coordinates_in_mm(rows, header_index, [names.index(axis) for axis in axes])
            if "defined" in names:
                # Slicer writes coordinates even for a point that was skipped.
                is_defined = _numbers_below_header(rows, header_index, [names.index("defined")])
                points[is_defined[:, 0] == 0] = np.nan
            return points, space
    return _read_unnamed_columns(rows), None


def _read_pair_table(path: FilePath, space: Space | None) -> list[Floats]:
    """Return the (n, 3) points at inhale and those at exhale, in LPS mm."""
    rows = read_rows(path)
    for header_index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        # Give each name its standard form, so that "Insp_L" becomes "inhale l".
        names = _column_names(row)
        for phase, spelling in PHASE_SPELLINGS.items():
            names = [re.sub(rf"^{spelling}[\W_]*(\w)$", rf"{phase} \1", name) for name in names]

        for axes, stated_space in SPACE_OF_AXES.items():
            required_names = [f"inhale {axis}" for axis in axes] + [f"exhale {axis}" for axis in axes]
            if len(axes) != 3 or not all(names.count(name) == 1 for name in required_names):
                continue
            table = _coordinates_in_mm(rows, header_index, [names.index(name) for name in required_names])
            if not len(table):
                raise InputError("There is no row below the header. Give at least one pair.")
            return [read_points(points, stated_space or space) for points in np.hsplit(table, 2)]
    raise InputError("Name the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s in a header.")


def _column_names(header: Row) -> list[str]:
    """Return the names of the columns in lower case, without a unit such as " (mm)" or "_mm"."""
    return [UNIT_IN_NAME.sub("", cell.casefold()) for cell in header.cells]


def _coordinates_in_mm(rows: list[Row], header_index: int, columns: list[int]) -> Floats:
    """Return the (rows, columns) lengths below the header. A column's name may give another unit than mm."""
    units = [UNIT_IN_NAME.search(rows[header_index].cells[column].casefold()) for column in columns]
    unit_names = [re.sub(r"[\W_]", "", unit[0]) if unit else "mm" for unit in units]
    return _numbers_below_header(rows, header_index, columns) * [MM_PER_UNIT[name] for name in unit_names]


def _numbers_below_header(rows: list[Row], header_index: int, columns: list[int]) -> Floats:
    """Return the (rows, columns) numbers below the header. Repetitions of the header are skipped."""
    header = rows[header_index].cells
    data_rows = [row for row in rows[header_index + 1 :] if row.cells != header]
    for row in data_rows:
        if any(row.cells[len(header) :]):
            raise InputError(f"Line {row.line} has more cells than the header. Use a decimal point.")
    return _parse_coordinates(data_rows, columns)


def _read_unnamed_columns(rows: list[Row]) -> Floats:
    """Return the (n, 2 or 3) points of a table whose header does not name the coordinates, or which has none."""
    numeric_columns_by_row = [_numeric_columns(row) for row in rows[:SAMPLE_LINES]]
    columns: tuple[int, ...] = ()
    if rows:
        columns, _ = Counter(numeric_columns_by_row).most_common(1)[0]
    if len(columns) not in (2, 3):
        raise InputError(f"There are {len(columns)} columns of numbers. Name the coordinates x, y and z in a header.")
    for row in rows:
        if len(row.cells) > len(columns) and len(_numeric_columns(row)) > len(columns):
            raise InputError(f"Line {row.line} has more numbers than the others. Give each point a line of its own.")

    # A row with at most one number, above the first point, is a title or a count.
    first_point_row = next(index for index, numeric in enumerate(numeric_columns_by_row) if len(numeric) > 1)
    points = _parse_coordinates(rows[first_point_row:], list(columns))
    # With three points or fewer, a first column that rises in steps of 1 may well be a coincidence.
    if len(points) > 3 and (np.diff(points[:, 0]) == 1).all():
        raise InputError("The first column counts the rows. Name the coordinates x, y and z in a header.")
    return points


def _numeric_columns(row: Row) -> tuple[int, ...]:
    """Return the indices of the cells that hold a number or a word for a missing one."""
    columns = []
    for index, cell in enumerate(row.cells):
        if parse_number(cell) is not None or (cell and cell.casefold() in MISSING_VALUES):
            columns.append(index)
    return tuple(columns)


def _parse_coordinates(rows: list[Row], columns: list[int]) -> Floats:
    """Return the (rows, columns) numbers in these columns, with NaN for missing values."""
    # Most tables hold only plain numbers, which NumPy converts much faster than the loop below.
    with suppress(ValueError, IndexError):
        cells = [row.cells[column] for row in rows for column in columns]
        return np.array(cells, float).reshape(-1, len(columns))

    # If any number has a decimal point, a comma in another one separates thousands or is a mistake.
    uses_decimal_point = False
    for row in rows:
        if len(row.cells) <= max(columns):
            raise InputError(f"Line {row.line} has too few cells for a point. Complete or remove it.")
        uses_decimal_point = uses_decimal_point or any("." in row.cells[column] for column in columns)

    points = np.full((len(rows), len(columns)), np.nan)
    for point, row in zip(points, rows, strict=True):
        for axis, column in enumerate(columns):
            cell = row.cells[column]
            value = parse_number(cell)
            if value is not None and not (uses_decimal_point and "," in cell):
                point[axis] = value
            elif cell.casefold() not in MISSING_VALUES:
                message = f"Line {row.line} has {cell[:40]!r} for a coordinate. Write a plain number, as 1234.5."
                raise InputError(message)
    return points
