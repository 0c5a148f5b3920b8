"""The one entry to every way of learning a model."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats
from shapemc.blas import one_blas_thread
from shapemc.errors import InputError
from shapemc.geometry.alignment import Align, procrustes
from shapemc.models.cohort import Cohort
from shapemc.models.density_learning import supported_density
from shapemc.models.domain import Domain
from shapemc.models.fem import learn_fem
from shapemc.models.local.learner import learn_local
from shapemc.models.model import Model
from shapemc.models.pca import learn_pca
from shapemc.models.pimc import learn_pimc
from shapemc.models.training import canonical_order, training_set
from shapemc.progress import Progress, silent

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
    progress: Progress = silent,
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
