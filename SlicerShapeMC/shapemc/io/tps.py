"""Landmarks in the `.tps` format of geometric morphometrics, with one specimen in a file.

A specimen begins with `LM=n` for 2D landmarks or `LM3=n` for 3D ones, and a line follows for each landmark. Lines of
the form `KEY=value` come after them. `SCALE=` gives the length of one unit, and each `POINTS=n` begins a curve.
"""

import re

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.io.files import FilePath, read_text
from shapemc.io.tables import parse_number

DIMENSIONS_OF_KEY = {"LM": 2, "LM3": 3}
MISSING_COORDINATE = -1  # The digitizing programs write this for each coordinate of a landmark that was skipped.


def read_tps(path: FilePath) -> Floats:
    """Return the (n, 2 or 3) landmarks, followed by the points of any curves, multiplied by the file's scale."""
    fields: list[tuple[str, str]] = []
    rows = []
    for line in read_text(path).splitlines():
        field = re.fullmatch(r"\s*(\w+)\s*=(.*)", line)
        if field:
            fields.append((field[1].upper(), field[2].strip()))
        elif line.strip():
            rows.append([parse_number(cell) for cell in line.split()])

    specimen_keys = [key for key, _ in fields if key in DIMENSIONS_OF_KEY]
    if len(specimen_keys) > 1:
        raise InputError(f"The TPS file holds {len(specimen_keys)} specimens. Save each in a file of its own.")
    scale = parse_number(dict(fields).get("SCALE", "1"))
    try:
        count = sum(int(value) for key, value in fields if key in (*DIMENSIONS_OF_KEY, "POINTS"))
        points = np.array(rows, float)  # A word such as NA becomes NaN.
        if points.shape != (count, DIMENSIONS_OF_KEY[specimen_keys[0]]) or scale is None or scale <= 0:
            raise ValueError("The landmarks or the scale do not fit the format.")
    except (ValueError, IndexError) as error:
        raise InputError("This is not a whole TPS file: LM= or LM3=, then a line for each landmark.") from error
    points[(points == MISSING_COORDINATE).all(axis=1)] = np.nan
    return scale * points
