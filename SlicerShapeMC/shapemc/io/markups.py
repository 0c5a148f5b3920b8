"""Named landmarks: Slicer's markups in `.mrk.json` and the older `.fcsv` files, and Scalismo's `.json` files."""

import csv
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, read_text

SCHEMA_URL = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
# Whether a control point with each "positionStatus" has been placed.
IS_PLACED = {"defined": True, "undefined": False, "preview": False, "missing": False}
UNOBSERVED_POINT = (np.nan, np.nan, np.nan)

FCSV_SPACE_CODES = {"0": "RAS", "1": "LPS"}
FCSV_LABEL_COLUMN = 11
FCSV_STATUS_COLUMN = 14  # Since Slicer 5, this column (counted from 0) holds the status of the position.
FCSV_PLACED_STATUSES = ("", "2")


class Markup(NamedTuple):
    """One markup: its type, such as "Fiducial" or "ClosedCurve", its (n, 3) control points in mm, and their space."""

    kind: str
    points: Floats
    space: str | None


def read_markups(path: FilePath) -> tuple[Floats, str | None]:
    """Return the (n, 2 or 3) points of a JSON file in mm, and the coordinate system if the format states one.

    A point that was skipped or not yet placed is NaN.
    """
    markups = read_all_markups(path)
    if len(markups) != 1:
        raise InputError(f"The file holds {len(markups)} markups. Save one point list to a file.")
    return markups[0].points, markups[0].space


def read_all_markups(path: FilePath) -> list[Markup]:
    """Return every point list and curve of a JSON file."""
    text = read_text(path)
    try:
        content = json.loads(text)
        if isinstance(content, list):  # Scalismo writes a list of landmarks, each with an "id" and "coordinates".
            return [Markup("Fiducial", np.array([landmark["coordinates"] for landmark in content], float), None)]

        markups = []
        for markup in content["markups"]:
            positions = []
            for control_point in markup["controlPoints"]:
                is_placed = IS_PLACED[control_point.get("positionStatus", "defined")]
                positions.append(control_point["position"] if is_placed else UNOBSERVED_POINT)
            # "coordinateUnits" is not read. Slicer writes the unit of its display there, and positions always in mm.
            points = np.array(positions, float).reshape(len(positions), 3)
            markups.append(Markup(str(markup.get("type")), points, str(markup.get("coordinateSystem", "LPS"))))
        return markups
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"This is not a Slicer markups file, nor a Scalismo landmark file ({error!r}). Save it again."
        ) from error


def read_markups_labels(path: FilePath) -> list[str]:
    """Return the label of each control point in a file that `read_markups` can read."""
    content = json.loads(read_text(path))
    if isinstance(content, list):
        return [str(landmark.get("id", "")) for landmark in content]
    control_points = content["markups"][0]["controlPoints"]
    return [str(control_point.get("label", "")) for control_point in control_points]


def write_markups(points: Floats, path: FilePath, labels: Sequence[str] = ()) -> None:
    """Write (n, 3) points in LPS mm as a point list, labelled 1 to n by default. A NaN point is written as skipped."""
    control_points = []
    for number, point in enumerate(points, 1):
        control_point: dict[str, object] = {"id": str(number), "label": labels[number - 1] if labels else str(number)}
        if np.isnan(point).any():
            control_point["positionStatus"] = "missing"
        else:
            control_point["position"] = point.tolist()
        control_points.append(control_point)
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": control_points}
    content = {"@schema": SCHEMA_URL, "markups": [markup]}
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(content), encoding="utf-8")


def read_fcsv(path: FilePath) -> tuple[Floats, str]:
    """Return the (n, 3) control points in mm, and their coordinate system. A point that is not placed is NaN."""
    text = read_text(path)
    positions = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if not _holds_point(line):
            continue
        try:
            cells = next(csv.reader([line]))
            x, y, z = map(float, cells[1:4])
        except (ValueError, csv.Error) as error:
            message = f"Line {line_number} has no x, y and z in columns 2 to 4. Save it again from Slicer."
            raise InputError(message) from error
        status = cells[FCSV_STATUS_COLUMN] if len(cells) > FCSV_STATUS_COLUMN else ""
        positions.append((x, y, z) if status in FCSV_PLACED_STATUSES else UNOBSERVED_POINT)
    return np.array(positions).reshape(-1, 3), _fcsv_space(text)


def read_fcsv_labels(path: FilePath) -> list[str]:
    """Return the label of each control point in a file that `read_fcsv` can read."""
    rows = csv.reader(filter(_holds_point, read_text(path).splitlines()))
    return [cells[FCSV_LABEL_COLUMN] if len(cells) > FCSV_LABEL_COLUMN else "" for cells in rows]


def _holds_point(line: str) -> bool:
    # A spreadsheet that saved the file may have added commas to empty lines, and quotes to comments.
    return bool(line.strip(" ,")) and not line.lstrip('"').startswith("#")


def _fcsv_space(text: str) -> str:
    """Return the coordinate system of a `.fcsv` file. One from Slicer 3 states no version, and is RAS."""
    statement = re.search(r"#\s*CoordinateSystem\s*=\s*(\w+)", text)
    if statement:
        return FCSV_SPACE_CODES.get(statement[1], statement[1])
    return "LPS" if "# Markups fiducial file version" in text else "RAS"
