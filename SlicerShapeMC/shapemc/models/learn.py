"""The one entry to every way of learning a model."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Ints, lengths
from shapemc.errors import InputError
from shapemc.geometry.affine import Align, procrustes
from shapemc.models.cohort import Cohort
from shapemc.models.density_learning import supported_density
from shapemc.models.domain import Domain
from shapemc.models.fem import learn_fem
from shapemc.models.local.learner import learn_local
from shapemc.models.model import Model
from shapemc.models.pca import learn_pca
from shapemc.models.pimc import learn_pimc
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress

# Turning what a user gives into checked training samples and their domain.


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


# The one entry to every way of learning a model.


METHODS = ("local", "pimc", "pca", "fem", "prior")


@one_blas_thread()
def learn(
    data: Cohort | ArrayLike,
    *,
    method: str = "local",
    rank: int | None = None,
    align: Align | None = None,
    seed: int = 0,
    faces: ArrayLike | None = None,
    parts: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    part_count: int = 10,
    sparsity: float = 0.3,
    progress: Progress = no_progress,
) -> Model:
    """Learn a model from cases in correspondence. Their order does not matter.

    Args:
        data: a cohort, (N, points, dims) vectors or (N, points) scalars. NaN marks a point that was not observed.
        method: one of `METHODS`. "prior" is the mean and a smooth prior, a baseline with no learned variation.
        rank: the most modes to keep; by default the method chooses.
        align: the pose to remove; by default "rigid" for coordinates, and "none" for scalars or with `positions`.
        seed: for the methods that draw at random.
        faces: (t, 3) triangles.
        parts: (points,) a part number for each point.
        positions: (points, d) where the values sit, when they are displacements or intensities. Scalars without
            positions are taken to lie evenly along a line.
        part_count: how many parts "pimc" cuts a shape into.
        sparsity: the share of each of its virtual samples that "pimc" observes.
        progress: told of each step; it may cancel.

    Example:
        >>> model = shapemc.learn(shapes, faces=faces)
    """
    settings = checked_settings(method, rank, align, seed, part_count, sparsity)
    samples, domain = training_set(data, faces, parts, positions)
    if align is None:
        align = "rigid" if domain.holds_coordinates(samples.shape[2]) else "none"
    order = canonical_order(samples, scale_free=align == "similarity")
    samples = procrustes(samples[order], align)
    _check_variation(samples)

    progress("Learning the model", 0, 1)
    model = _run(samples, domain, align, settings, progress)
    scores = np.stack([model.coefficients(sample) for sample in samples]) if model.scores is None else model.scores
    # Each mode points towards the larger cases, whatever sign the eigensolver gave it.
    signs = np.where(np.sqrt(np.arange(len(scores))) @ scores < 0, -1.0, 1.0)
    np.multiply(model.basis, signs.astype(model.basis.dtype), out=model.basis)
    progress("Learning the model", 1, 1)
    model = replace(model, density=supported_density(scores * signs, seed))
    scores = (scores * signs)[np.argsort(order)]
    return replace(model, domain=domain, align=align, scores=scores, settings={**settings, **model.settings})


def checked_settings(
    method: str, rank: int | None, align: Align | None, seed: int, part_count: int, sparsity: float
) -> dict[str, Any]:
    """The options as the model will record them. A build calls this first, to refuse bad ones before its long work."""
    if align is not None:
        _check_choice("align", align, get_args(Align))
    _check_choice("method", method, METHODS)
    rank = None if rank is None else _count("rank", rank, 1)
    settings: dict[str, Any] = {"method": method, "rank": rank, "seed": _count("seed", seed, 0)}
    if not (isinstance(sparsity, float | int | np.floating) and 0 < sparsity <= 1):
        raise InputError(f"sparsity is a share above 0 and at most 1, not {sparsity!r}.")
    patches = {"part_count": _count("part_count", part_count, 1), "sparsity": float(sparsity)}
    if method == "pimc":
        settings |= patches
    return settings


def _run(samples: Floats, domain: Domain, align: Align, settings: dict[str, Any], progress: Progress) -> Model:
    method, rank, seed = settings["method"], settings["rank"], settings["seed"]
    if method == "pca":
        return learn_pca(samples, domain, rank)
    if method == "fem":
        return learn_fem(samples, domain, rank)
    if method == "pimc":
        patches = {name: settings[name] for name in ("part_count", "sparsity")}
        return learn_pimc(samples, domain, rank, seed=seed, progress=progress, **patches)
    return learn_local(samples, domain, rank, align=align, seed=seed, learned=method == "local", progress=progress)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _check_variation(samples: Floats) -> None:
    highest, lowest = np.fmax.reduce(samples), np.fmin.reduce(samples)
    if (highest - lowest).max() <= 1e-6 * np.abs(highest).max():  # single-precision files round by this much
        raise InputError(
            "The cases are identical, apart from pose, so there is nothing to learn. Give different cases."
        )
