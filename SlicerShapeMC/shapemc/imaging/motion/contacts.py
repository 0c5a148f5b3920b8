"""What surfaces and landmarks demand of a field."""

import numpy as np

from shapemc.arrays import Floats, dots, lengths, unit
from shapemc.geometry.closest import tree_of
from shapemc.geometry.grid import Grid
from shapemc.geometry.sampling import linear_weights
from shapemc.imaging.motion.solver import Pull, normal_turns
from shapemc.imaging.registration.target import Target, features

_SURFACE_WEIGHT = 500  # of the whole surface, in landmarks
_LANDMARK_TOLERANCE = 3.0  # mm past which a pair counts linearly, as it may be a mismatch


class Surfaces:
    """One surface should land on the other. Only gaps across it count, so it is free to slide.

    Gaps past `tolerance` mm count linearly.
    """

    def __init__(self, start: Target, end: Target, grid: Grid, tolerance: float) -> None:
        self._start, self._end, self._grid, self._tolerance = start, end, grid, tolerance
        self._weight = _SURFACE_WEIGHT / (len(start.points) + len(end.points))
        self._at, self._reach = linear_weights(grid, start.points), 3 * tolerance
        self._tree = tree_of(end.features(self._reach))

    def pull(self, vectors: Floats) -> Pull:
        start, end = self._start, self._end
        moved = start.points + self._at @ vectors
        turns = (self._at @ normal_turns(vectors, self._grid).reshape(-1, 9)).reshape(-1, 3, 3)
        normals = unit(np.einsum("nij,nj->ni", turns, start.normals))
        places = features(moved, normals, start.structures, self._reach)
        ahead, behind = self._tree.query(places, eps=0.5)[1], tree_of(places).query(self._tree.data, eps=0.5)[1]
        ours, theirs = np.r_[np.arange(len(moved)), behind], np.r_[ahead, np.arange(len(behind))]
        directions = unit(normals[ours] + end.normals[theirs])
        gaps = dots(end.points[theirs] - moved[ours], directions)
        valid = (dots(normals[ours], end.normals[theirs]) > 0) & ~start.cut[ours] & ~end.cut[theirs]
        valid &= end.sees(moved)[ours]
        return Pull.along(self._at[ours], directions, gaps, self._weight * valid / np.hypot(1, gaps / self._tolerance))


class Landmarks:
    """The (n, 3) points `start` should land on `end`."""

    def __init__(self, start: Floats, end: Floats, grid: Grid) -> None:
        self._at, self._moves = linear_weights(grid, start), (end - start).astype(np.float32)

    def pull(self, vectors: Floats) -> Pull:
        gaps, back = self._moves - self._at @ vectors, self._at.T
        weights = 1 / np.hypot(1, lengths(gaps) / _LANDMARK_TOLERANCE)[:, None]
        return Pull(back @ (weights * gaps), lambda step: back @ (weights * (self._at @ step)))


def surface_gap(start: Target, end: Target, moved: Floats) -> float:
    """The mean distance in mm across the surface `end`, from the samples of `start` at their `moved` places."""
    nearest = tree_of(end.features(3.0)).query(features(moved, start.normals, start.structures, 3.0))[1]
    valid = ~start.cut & ~end.cut[nearest] & end.sees(moved)
    gaps = np.abs(dots(end.points[nearest] - moved, end.normals[nearest]))
    return float(gaps[valid].mean()) if valid.any() else np.inf
