"""Turning what a user gives into checked training samples and their domain."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Ints, lengths
from shapemc.errors import InputError
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain


def training_set(
    data: Cohort | ArrayLike, faces: ArrayLike | None, parts: ArrayLike | None, positions: ArrayLike | None
) -> tuple[Floats, Domain]:
    """(N, points, dims) samples, in which a point is either whole or all NaN, and their domain."""
    if isinstance(data, Cohort):
        used = data.observed | ~data.observed.any(axis=0)  # where no scan reached, the guesses are all there is
        samples, domain = _samples(replace(data, observed=used).samples), data.domain
    else:
        samples, domain = _samples(data), Domain()
    points = samples.shape[1]
    if faces is not None:
        domain = replace(domain, faces=_faces(faces, points))
    if parts is not None:
        domain = replace(domain, parts=_parts(parts, points))
    if positions is not None:
        domain = replace(domain, positions=_positions(positions, points))
    return samples, domain


def canonical_order(samples: Floats, scale_free: bool) -> Ints:
    """The cases from smallest to largest, which neither their given order nor their poses can change.

    Where size is part of the pose, `scale_free` orders them by their proportions instead.
    """
    # Uneven weights tell apart shapes of one size, such as mirror images.
    weights = 1 + 0.1 * np.sin(np.arange(samples.shape[1]))

    def keys(sample: Floats) -> tuple[Any, Any]:
        seen = ~np.isnan(lengths(sample))
        points, shares = (sample, weights) if seen.all() else (sample[seen], weights[seen])
        radii = lengths(points - np.full(len(points), 1 / len(points)) @ points)
        return (shares @ points).mean(), (shares @ radii) / len(radii) / ((radii.max() or 1) if scale_free else 1)

    return np.lexsort(np.transpose([keys(sample) for sample in samples]))


def _numbers(given: ArrayLike, name: str) -> Floats:
    try:
        array: Any = np.ma.asarray(given)  # a masked value counts as NaN
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Give every row the same number of values.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    return np.asarray(array.astype(float, copy=False).filled(np.nan))


def _samples(data: ArrayLike) -> Floats:
    if hasattr(data, "cohort"):
        raise InputError("data is the result of a build. Give result.cohort.")
    first = next(iter(data), None) if isinstance(data, list | tuple) else data
    if isinstance(first, str | PathLike | Mapping):
        raise InputError("data must be a cohort or an array, not files. shapemc.correspond makes a cohort of files.")
    given = _numbers(data, "data")
    samples = given[..., None] if given.ndim == 2 else given
    if samples.ndim != 3 or 0 in samples.shape[1:]:
        raise InputError(f"data must be (cases, points, dims) or (cases, points), not an array of {given.shape}.")
    if len(samples) < 2:
        raise InputError(f"A model needs at least two cases, but got {len(samples)}. Add more cases.")
    if np.isfinite(samples).all():
        return samples
    if (infinite := np.flatnonzero(np.isinf(samples).any(axis=(1, 2)))).size:
        raise InputError(f"Cases {infinite.tolist()} hold infinite values. Mark points that were not seen with NaN.")
    unseen = np.asarray(np.isnan(samples).any(axis=2))
    if (empty := np.flatnonzero(unseen.all(axis=1))).size:
        raise InputError(f"Cases {empty.tolist()} have no observed point. Leave them out.")
    if (lost := np.flatnonzero(unseen.all(axis=0))).size:
        raise InputError(f"{lost.size} points, first point {lost[0]}, are NaN in every case. Leave those points out.")
    return np.where(unseen[..., None], np.nan, samples)


def _whole_numbers(given: ArrayLike, name: str) -> Ints:
    array = _numbers(given, name)
    if not (np.isfinite(array).all() and (array == np.round(array)).all()):
        raise InputError(f"{name} must hold whole numbers.")
    return array.astype(np.intp)


def _faces(given: ArrayLike, points: int) -> Ints:
    faces = _whole_numbers(given, "faces")
    if faces.ndim != 2 or faces.shape[1] != 3 or len(faces) == 0:
        raise InputError(f"faces must be (triangles, 3) point numbers, not an array of {faces.shape}.")
    if faces.min() < 0 or faces.max() >= points:
        raise InputError(f"faces must number the points from 0 to {points - 1}, not {faces.min()} to {faces.max()}.")
    return faces


def _parts(given: ArrayLike, points: int) -> Ints:
    parts = _whole_numbers(given, "parts")
    if parts.shape != (points,):
        raise InputError(f"parts must hold one number for each of the {points} points, not an array of {parts.shape}.")
    return parts


def _positions(given: ArrayLike, points: int) -> Floats:
    positions = _numbers(given, "positions")
    if positions.ndim not in (1, 2) or len(positions) != points or positions.size == 0:
        raise InputError(f"positions must hold one row for each of the {points} points, not {positions.shape}.")
    if not np.isfinite(positions).all():
        raise InputError("positions holds NaN or infinite values. Give every point a finite position.")
    return positions.reshape(points, -1).copy()
