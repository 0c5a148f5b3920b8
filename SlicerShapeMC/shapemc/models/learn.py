"""`learn`, the one entry to every method that learns a model from cases in correspondence.

1. Check the options and the data.
2. Sort the cases into an order that depends only on their shapes, so that the order of the input is irrelevant.
3. Remove their poses by generalized Procrustes analysis.
4. Run the chosen method (docs/methods/local.md compares them).
5. Give each mode a reproducible sign, and add a kernel density if the cases support one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Ints, lengths
from shapemc.errors import InputError
from shapemc.geometry.affine import Align, procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.models.cohort import Cohort
from shapemc.models.density_learning import supported_density
from shapemc.models.domain import Domain
from shapemc.models.fem import learn_fem
from shapemc.models.local.learner import learn_local
from shapemc.models.model import COHORT_VARIANCE, HEALTHY_STATISTICS, Model
from shapemc.models.pca import learn_pca, total_variance
from shapemc.models.pimc import learn_pimc
from shapemc.models.virtual_samples import DEFAULT_PART_COUNT, DEFAULT_SPARSITY
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress

METHODS = ("local", "pimc", "pca", "fem", "prior")

# Cases that differ by less than this fraction of the largest value are identical.
# Files in single precision round by about a tenth of it.
IDENTICAL_TOLERANCE = 1e-6

# When cases are sorted, the weights of the points vary by this fraction. Any small value above zero serves.
SORT_WEIGHT_VARIATION = 0.1


@one_blas_thread()
def learn(
    data: Cohort | Sequence[Mesh] | ArrayLike,
    *,
    method: str = "local",
    rank: int | None = None,
    align: Align | None = None,
    seed: int = 0,
    faces: ArrayLike | None = None,
    parts: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    part_count: int = DEFAULT_PART_COUNT,
    sparsity: float = DEFAULT_SPARSITY,
    progress: Progress = no_progress,
) -> Model:
    """Return a model that is learned from cases in correspondence. The order of the cases does not matter.

    Args:
        data: a `Cohort`, a list of meshes with the same faces, (N, points, dims) vectors, or (N, points) scalars.
            Lengths are in mm for anatomy. NaN marks a point that was not observed.
        method: "local" for a localized covariance with a smooth prior, "pimc" for patch-based matrix completion,
            "pca" for classical PCA, or "fem" for PCA with elastic vibrations. "prior" is the mean with the smooth
            prior alone, a baseline that shows what the variation of the cases adds.
        rank: the largest number of modes to keep. By default the method chooses.
        align: the pose to remove: "none", "rigid" or "similarity". The default is "rigid" for coordinates, and
            "none" for scalars or if `positions` are given.
        seed: for the methods that use random numbers.
        faces: (triangles, 3) point numbers. By default those of the cohort or the meshes.
        parts: (points,) a part number for each point, which "pimc" uses instead of random parts.
        positions: (points, d) where the values are, if they are displacements or intensities. Scalars without
            positions are taken to lie evenly along a line.
        part_count: the number of parts into which "pimc" cuts a shape.
        sparsity: the fraction of each virtual sample that "pimc" observes.
        progress: called as `progress(stage, done, total)`. It may raise `Cancelled`.

    Example:
        >>> from pathlib import Path
        >>> meshes = [shapemc.read_mesh(path) for path in Path("out/shapes").glob("*.vtp")]
        >>> shapemc.learn(meshes, method="pca")
        Model(300 points, 3 values each, 3 modes)
    """
    settings = checked_settings(method, rank, align, seed, part_count, sparsity)
    samples, domain = training_set(data, faces, parts, positions)
    if align is None:
        align = default_alignment(domain, samples.shape[2])
    order = canonical_order(samples, scale_free=align == "similarity")
    samples = procrustes(samples[order], align)
    _check_cases_differ(samples)

    progress("Learning the model", 0, 1)
    model = _run_method(samples, domain, align, settings, progress)
    scores = model.scores
    if scores is None:
        scores = np.stack([model.coefficients(sample) for sample in samples])

    # An eigensolver gives each mode an arbitrary sign. Point each towards the later cases, which are the larger ones.
    case_weights = np.sqrt(np.arange(len(scores)))
    signs = np.where(case_weights @ scores < 0, -1.0, 1.0)
    np.multiply(model.basis, signs.astype(model.basis.dtype), out=model.basis)  # In place, as the basis may be large.
    scores = scores * signs
    progress("Learning the model", 1, 1)

    if isinstance(data, Cohort) and any(map(len, data.healthy_statistics)):
        settings[HEALTHY_STATISTICS] = [list(statistics) for statistics in data.healthy_statistics]

    return replace(
        model,
        domain=domain,
        align=align,
        scores=scores[np.argsort(order)],  # in the order of the input
        settings={**settings, **model.settings, COHORT_VARIANCE: total_variance(samples)},
        density=supported_density(scores, seed),
    )


def default_alignment(domain: Domain, dims: int) -> Align:
    """Return the pose to remove if the user names none. Only coordinates have a pose."""
    return "rigid" if domain.holds_coordinates(dims) else "none"


def canonical_order(samples: Floats, scale_free: bool) -> Ints:
    """Return the (N,) order that sorts (N, points, dims) samples by size, whatever their given order and poses.

    If size is part of the pose, `scale_free` sorts them by their proportions instead.
    """
    # Unequal weights separate shapes of equal size, such as mirror images.
    all_weights = 1 + SORT_WEIGHT_VARIATION * np.sin(np.arange(samples.shape[1]))
    sizes = []
    mean_values = []
    for sample in samples:
        observed = ~np.isnan(lengths(sample))
        points = sample if observed.all() else sample[observed]
        weights = all_weights[observed]
        centre = np.full(len(points), 1 / len(points)) @ points  # This product is faster than np.mean along an axis.
        radii = lengths(points - centre)
        size = (weights @ radii) / len(radii)
        if scale_free:
            size /= radii.max() or 1
        sizes.append(size)
        mean_values.append((weights @ points).mean())
    return np.lexsort([mean_values, sizes])  # The mean values decide only between equal sizes.


def _run_method(samples: Floats, domain: Domain, align: Align, settings: dict[str, Any], progress: Progress) -> Model:
    """Return the model that the method in `settings` learns from aligned (N, points, dims) samples."""
    method = settings["method"]
    rank = settings["rank"]
    seed = settings["seed"]
    if method == "pca":
        return learn_pca(samples, domain, rank)
    if method == "fem":
        return learn_fem(samples, domain, rank)
    if method == "pimc":
        part_count = settings["part_count"]
        sparsity = settings["sparsity"]
        return learn_pimc(samples, domain, rank, seed=seed, part_count=part_count, sparsity=sparsity, progress=progress)
    return learn_local(samples, domain, rank, align=align, seed=seed, learned=method == "local", progress=progress)


# Checking the options


def checked_settings(
    method: str, rank: int | None, align: Align | None, seed: int, part_count: int, sparsity: float
) -> dict[str, Any]:
    """Return the options of `learn` as the model records them, or raise `InputError` for a bad one.

    A build calls this first, so that it refuses a bad option before it registers the cases.
    """
    if align is not None:
        _check_choice("align", align, get_args(Align))
    _check_choice("method", method, METHODS)
    if rank is not None:
        rank = _checked_integer("rank", rank, minimum=1)
    seed = _checked_integer("seed", seed, minimum=0)
    if not (isinstance(sparsity, float | int | np.floating) and 0 < sparsity <= 1):
        raise InputError(f"sparsity must be a fraction above 0 and at most 1, not {sparsity!r}.")
    part_count = _checked_integer("part_count", part_count, minimum=1)

    settings: dict[str, Any] = {"method": method, "rank": rank, "seed": seed}
    if method == "pimc":
        settings |= {"part_count": part_count, "sparsity": float(sparsity)}
    return settings


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _checked_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


# Checking the data


def training_set(
    data: Cohort | Sequence[Mesh] | ArrayLike,
    faces: ArrayLike | None,
    parts: ArrayLike | None,
    positions: ArrayLike | None,
) -> tuple[Floats, Domain]:
    """Return the arguments of `learn` as checked (N, points, dims) samples and their domain.

    In the samples, a point has either all its values or only NaN.
    """
    if isinstance(data, Cohort):
        # Where no scan covers a point, the extrapolated positions are the only information, so they are used.
        is_used = data.observed | ~data.observed.any(axis=0)
        samples = _checked_samples(replace(data, observed=is_used).samples)
        domain = data.domain
    elif isinstance(data, list | tuple) and data and all(isinstance(case, Mesh) for case in data):
        domain = _shared_domain(data)
        samples = _checked_samples([mesh.points for mesh in data])
    else:
        samples = _checked_samples(data)
        domain = Domain()

    points = samples.shape[1]
    if faces is not None:
        domain = replace(domain, faces=_checked_faces(faces, points))
    if parts is not None:
        domain = replace(domain, parts=_checked_parts(parts, points))
    if positions is not None:
        domain = replace(domain, positions=_checked_positions(positions, points))
    return samples, domain


def _shared_domain(meshes: Sequence[Mesh]) -> Domain:
    """Return the domain of meshes in correspondence. Meshes with different faces are not, and are refused."""
    first = meshes[0]
    for number, mesh in enumerate(meshes):
        if len(mesh.points) != len(first.points) or not np.array_equal(mesh.faces, first.faces):
            raise InputError(
                f"Meshes 0 and {number} differ in their faces or their number of points, so they are not in "
                "correspondence. shapemc.correspond makes a cohort of such meshes."
            )
    if len(first.faces) == 0:
        return Domain()
    return Domain(faces=_checked_faces(first.faces, len(first.points)))


def _checked_samples(data: Any) -> Floats:
    """Return an array or nested list as (N, points, dims) samples."""
    if hasattr(data, "cohort"):
        raise InputError("data is the result of a build. Give result.cohort.")
    first_item = next(iter(data), None) if isinstance(data, list | tuple) else data
    if isinstance(first_item, str | PathLike | Mapping):
        raise InputError("data must be a cohort or an array, not files. shapemc.correspond makes a cohort of files.")

    array = _as_floats(data, "data")
    samples = array[..., None] if array.ndim == 2 else array
    if samples.ndim != 3 or 0 in samples.shape[1:]:
        raise InputError(f"data must be (cases, points, dims) or (cases, points), not an array of {array.shape}.")
    if len(samples) < 2:
        raise InputError(f"A model needs at least two cases, but got {len(samples)}. Add more cases.")
    if np.isfinite(samples).all():
        return samples
    return _checked_incomplete_samples(samples)


def _checked_incomplete_samples(samples: Floats) -> Floats:
    """Return (N, points, dims) samples in which a point with any NaN is all NaN."""
    infinite_cases = np.flatnonzero(np.isinf(samples).any(axis=(1, 2)))
    if infinite_cases.size:
        raise InputError(
            f"Cases {infinite_cases.tolist()} hold infinite values. Mark points that were not observed with NaN."
        )
    is_missing = np.asarray(np.isnan(samples).any(axis=2))
    empty_cases = np.flatnonzero(is_missing.all(axis=1))
    if empty_cases.size:
        raise InputError(f"Cases {empty_cases.tolist()} have no observed point. Leave them out.")
    never_observed = np.flatnonzero(is_missing.all(axis=0))
    if never_observed.size:
        raise InputError(
            f"{never_observed.size} points are NaN in every case, and the first is point {never_observed[0]}. "
            "Leave those points out."
        )
    return np.where(is_missing[..., None], np.nan, samples)


def _checked_faces(values: ArrayLike, points: int) -> Ints:
    faces = _as_integers(values, "faces")
    if faces.ndim != 2 or faces.shape[1] != 3 or len(faces) == 0:
        raise InputError(f"faces must be (triangles, 3) point numbers, not an array of {faces.shape}.")
    if faces.min() < 0 or faces.max() >= points:
        raise InputError(f"faces must number the points from 0 to {points - 1}, not {faces.min()} to {faces.max()}.")
    return faces


def _checked_parts(values: ArrayLike, points: int) -> Ints:
    parts = _as_integers(values, "parts")
    if parts.shape != (points,):
        raise InputError(f"parts must hold one number for each of the {points} points, not an array of {parts.shape}.")
    return parts


def _checked_positions(values: ArrayLike, points: int) -> Floats:
    positions = _as_floats(values, "positions")
    if positions.ndim not in (1, 2) or len(positions) != points or positions.size == 0:
        raise InputError(f"positions must hold one row for each of the {points} points, not {positions.shape}.")
    if not np.isfinite(positions).all():
        raise InputError("positions holds NaN or infinite values. Give every point a finite position.")
    return positions.reshape(points, -1).copy()


def _as_floats(values: ArrayLike, name: str) -> Floats:
    """Return the argument called `name` as a float64 array. Masked values become NaN."""
    try:
        array: Any = np.ma.asarray(values)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Give every row the same number of values.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    return np.asarray(array.astype(float, copy=False).filled(np.nan))


def _as_integers(values: ArrayLike, name: str) -> Ints:
    array = _as_floats(values, name)
    if not (np.isfinite(array).all() and (array == np.round(array)).all()):
        raise InputError(f"{name} must hold whole numbers.")
    return array.astype(np.intp)


def _check_cases_differ(samples: Floats) -> None:
    """Raise `InputError` if the aligned (N, points, dims) samples are all the same."""
    highest = np.fmax.reduce(samples)  # Unlike np.max, it ignores NaN.
    lowest = np.fmin.reduce(samples)
    if (highest - lowest).max() <= IDENTICAL_TOLERANCE * np.abs(highest).max():
        raise InputError(
            "The cases are identical, apart from pose, so there is nothing to learn. Give different cases."
        )
