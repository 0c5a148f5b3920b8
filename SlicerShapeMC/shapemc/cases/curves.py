"""Curves that were drawn on a structure, as points along them.

Slicer saves only the control points of a curve, and draws a spline through them. A Catmull-Rom spline with centripetal
parameters restores the points between. Several curves may lie in one file, or come as a list of files or arrays.
"""

from os import PathLike
from typing import Any

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from shapemc.arrays import Floats, lengths
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space, in_lps
from shapemc.io.files import file_ending
from shapemc.io.markups import read_all_markups
from shapemc.io.meshes import is_mesh
from shapemc.io.points import read_points

POINTS_PER_SEGMENT = 10  # between two control points, as in Slicer


def read_curves(source: Any, space: Space | None) -> Floats | None:
    """Return the (n, 3) points in LPS mm of curves or of several point sets, or None for any other source."""
    if _is_list_of_sources(source):
        parts = []
        for item in source:
            curve_points = read_curves(item, space)
            parts.append(read_points(item, space) if curve_points is None else curve_points)
    elif isinstance(source, str | PathLike) and file_ending(source) in (".mrk.json", ".json"):
        with error_context(source):
            markups = read_all_markups(source)
            if len(markups) < 2 and not any(markup.kind.endswith("Curve") for markup in markups):
                return None
            parts = [_points_of_markup(kind, in_lps(points, stated or "LPS")) for kind, points, stated in markups]
    else:
        return None
    if any(part.shape[1] != 3 for part in parts):
        raise InputError("The model is in 3D, but some of these points are in 2D. Give 3D points.")
    points = np.concatenate(parts)
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise InputError("None of the points was placed. Place at least one.")
    return points


def states_its_space(source: Any) -> bool:
    """Return whether the points of a source are known to be in LPS or in RAS, and are not only assumed to be in LPS."""
    if _is_list_of_sources(source):
        return all(states_its_space(item) for item in source)
    if not isinstance(source, str | PathLike):
        return is_mesh(source)
    if is_mesh(source) or read_curves(source, None) is not None:
        return True
    return np.array_equal(read_points(source, "LPS"), read_points(source, "RAS"), equal_nan=True)


def _is_list_of_sources(source: Any) -> bool:
    """Return whether the source is a list of files or of point sets, and not a list of single points."""
    if not isinstance(source, list | tuple) or not source:
        return False
    return isinstance(source[0], str | PathLike) or np.ndim(source[0]) == 2


def _points_of_markup(kind: str, control_points: Floats) -> Floats:
    """Return the points along a "Curve" or a "ClosedCurve", and the placed (n, 3) control points of any other kind."""
    points = control_points[np.isfinite(control_points).all(axis=1)]
    if not kind.endswith("Curve") or len(points) < 2:
        return points
    is_closed = kind == "ClosedCurve"
    if is_closed:
        points = np.concatenate([points, points[:1]])
    points = points[np.r_[True, lengths(np.diff(points, axis=0)) > 0]]
    if len(points) < 3:
        return points

    knots = np.r_[0, np.cumsum(np.sqrt(lengths(np.diff(points, axis=0))))]
    tangents = np.gradient(points, knots, axis=0)
    if is_closed:
        tangents[[0, -1]] = tangents[[0, -1]].mean(axis=0)
    positions = np.linspace(0, len(points) - 1, POINTS_PER_SEGMENT * (len(points) - 1) + 1)
    return CubicHermiteSpline(knots, points, tangents)(np.interp(positions, np.arange(len(points)), knots))
