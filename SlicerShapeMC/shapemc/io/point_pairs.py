"""Landmarks that were found at both ends of a breath."""

import re
from os import PathLike
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError, blaming
from shapemc.geometry.spaces import Space
from shapemc.io.points import AXES, column_names, numbers_below, read_points
from shapemc.io.tables import read_rows

_PHASES = {"inhale": "in(hale|halation|sp|spiration)?", "exhale": "ex(hale|halation|p|piration)?"}


def read_point_pairs(source: Any, space: Space | None = None) -> tuple[Floats, Floats]:
    """The (n, 3) points at inhale and at exhale, in LPS mm. Pairs that lack a point are left out.

    `source` is a table with the columns inhale_l, inhale_p, inhale_s, exhale_l, exhale_p, exhale_s (or _r _a _s, or
    _x _y _z in `space`), or else the inhale and the exhale points, each as `read_points` takes them.
    """
    if isinstance(source, str | PathLike):
        with blaming(source):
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
