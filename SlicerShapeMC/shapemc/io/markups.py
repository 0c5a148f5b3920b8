"""Slicer's markups: `.mrk.json`, and the older `.fcsv`."""

import csv
import json
import re

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import in_lps
from shapemc.io.files import FilePath, atomic_write, read_text

_SCHEMA = "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
_IS_PLACED = {"defined": True, "undefined": False, "preview": False, "missing": False}
_MILLIMETRES = {"mm": 1.0, "um": 1e-3, "cm": 10.0, "m": 1e3}


def read_markups(path: FilePath) -> Floats:
    """(n, 3) control points in LPS mm; NaN where a point was skipped or not yet placed."""
    text = read_text(path)
    try:
        markups = json.loads(text)["markups"]
        if len(markups) != 1:
            raise InputError(f"The file holds {len(markups)} markups. Save one point list to a file.")
        points = [
            point["position"] if _IS_PLACED[point.get("positionStatus", "defined")] else [np.nan] * 3
            for point in markups[0]["controlPoints"]
        ]
        units = markups[0].get("coordinateUnits", "mm")
        scale = _MILLIMETRES[units if isinstance(units, str) else units[0]]
        return scale * in_lps(
            np.array(points, float).reshape(len(points), 3), markups[0].get("coordinateSystem", "LPS")
        )
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"This is not a Slicer markups file ({error!r}). Save it again from Slicer.") from error


def read_fcsv(path: FilePath) -> Floats:
    """(n, 3) control points in LPS mm. Space 0 is RAS, and so is a file of Slicer 3, which names no version."""
    text = read_text(path)
    stated = re.search(r"#\s*CoordinateSystem\s*=\s*(\w+)", text)
    unstated = "LPS" if "# Markups fiducial file version" in text else "RAS"
    space = {"0": "RAS", "1": "LPS"}.get(stated[1], stated[1]) if stated else unstated
    points = []
    for line, content in enumerate(text.splitlines(), 1):
        if content.strip(" ,") and not content.lstrip('"').startswith("#"):
            try:
                cells = next(csv.reader([content]))
                x, y, z = map(float, cells[1:4])
            except (ValueError, csv.Error) as error:
                raise InputError(
                    f"Line {line} has no x, y and z in columns 2 to 4. Save it again from Slicer."
                ) from error
            placed = cells[14:15] in ([], [""], ["2"])  # the position's status, since Slicer 5
            points.append([x, y, z] if placed else [np.nan] * 3)
    return in_lps(np.array(points).reshape(-1, 3), space)


def write_markups(points: Floats, path: FilePath) -> None:
    """Write (n, 3) LPS points as a point list."""
    controls = [{"id": str(i), "label": str(i), "position": point} for i, point in enumerate(points.tolist(), 1)]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": controls}
    with atomic_write(path) as draft:
        content = {"@schema": f"{_SCHEMA}markups-schema-v1.0.3.json#", "markups": [markup]}
        draft.write_text(json.dumps(content), encoding="utf-8")
