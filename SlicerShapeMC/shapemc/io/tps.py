"""Landmarks in the `.tps` format of geometric morphometrics.

A specimen begins with `LM=n` for 2D landmarks or `LM3=n` for 3D ones, and a line follows for each landmark. Lines of
the form `KEY=value` come after them. `SCALE=` gives the length of one unit, and each `POINTS=n` begins a curve.
"""

import re
from pathlib import PureWindowsPath

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError, error_context
from shapemc.io.files import FilePath, read_text
from shapemc.io.tables import parse_number

DIMENSIONS_OF_KEY = {"LM": 2, "LM3": 3}
MISSING_COORDINATE = -1  # The digitizing programs write this for each coordinate of a landmark that was skipped.


def read_tps(path: FilePath) -> Floats:
    """Return the (n, 2 or 3) landmarks of a file with one specimen."""
    specimens = list(read_specimens(path).values())
    if len(specimens) != 1:
        raise InputError(
            f"The TPS file holds {len(specimens)} specimens. Save each in a file of its own, or give this file as the "
            "only input of a build."
        )
    return specimens[0]


def read_specimens(path: FilePath) -> dict[str, Floats]:
    """Return each specimen's (n, 2 or 3) points, by its ID or else its image. A repeated name gets its number."""
    specimens: dict[str, Floats] = {}
    with error_context(path):
        _, *blocks = re.split(r"(?im)^(?=[ \t]*LM3?[ \t]*=)", read_text(path))
        for number, block in enumerate(blocks, 1):
            points, fields = _parse_specimen(block)
            name = fields.get("ID") or PureWindowsPath(fields.get("IMAGE", "")).stem or f"specimen_{number}"
            specimens[f"{name}_{number}" if name in specimens else name] = points
    return specimens


def _parse_specimen(text: str) -> tuple[Floats, dict[str, str]]:
    """Return the landmarks followed by the points of any curves, multiplied by the scale, and the fields."""
    fields: list[tuple[str, str]] = []
    rows = []
    for line in text.splitlines():
        field = re.fullmatch(r"\s*(\w+)\s*=(.*)", line)
        if field:
            fields.append((field[1].upper(), field[2].strip()))
        elif line.strip():
            rows.append([parse_number(cell) for cell in line.split()])

    scale = parse_number(dict(fields).get("SCALE", "1"))
    try:
        count = sum(int(value) for key, value in fields if key in (*DIMENSIONS_OF_KEY, "POINTS"))
        points = np.array(rows, float)  # A word such as NA becomes NaN.
        if points.shape != (count, DIMENSIONS_OF_KEY[fields[0][0]]) or scale is None or scale <= 0:
            raise ValueError("The landmarks or the scale do not fit the format.")
    except (ValueError, LookupError) as error:
        raise InputError("This is not a whole TPS file: LM= or LM3=, then a line for each landmark.") from error
    points[(points == MISSING_COORDINATE).all(axis=1)] = np.nan
    return scale * points, dict(fields)
