"""A motion model whose uncertainty is as wide as its errors on cases that it has not seen."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import chdtri

from shapemc.arrays import Floats, Ints, dots
from shapemc.errors import InputError
from shapemc.geometry.lattice import Lattice
from shapemc.imaging.motion.evidence import ERROR, posterior
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.models.learn import learn
from shapemc.models.model import Model
from shapemc.models.training import canonical_order
from shapemc.progress import Progress, silent
from shapemc.workflows.runner import Runner

_MOST_MODES = 120  # by default
_FOLDS = 5
_PROBES = 400  # vectors that stand for a field in cross-validation
_KNOWN = (0, 3, 20)  # how many points are tracked
_DRAWS = 3
_UNTESTED = 1.5  # the widening where too few cases are left to learn from: about that of ten lungs


def learn_motion(cohort: Cohort, detail: float, spacing: float, runner: Runner, **options: Any) -> Model:
    """Learn with the options of `learn`. `detail` is the variance in mm² that the cases' own fields miss.

    The setting "widening" is the factor on a prediction's covariance at which 95% ellipsoids held 95% of the vectors
    of left-out cases, with any of `_KNOWN` points tracked.
    """
    few = _thinned(cohort)
    order = canonical_order(few.samples, scale_free=False)
    folds = [order[first::_FOLDS] for first in range(min(_FOLDS, len(order)))]
    squares = np.hstack(runner.map("Testing the uncertainty", partial(_tested, few, options), folds))
    widening = max(np.quantile(squares, 0.95, axis=1).max() / chdtri(3, 0.05), 1) if squares.size else _UNTESTED
    model = _learned(cohort, progress=runner.progress, **options)
    settings = {**model.settings, "reference": "inhale", "spacing": float(spacing), "widening": float(widening)}
    return replace(model, basis=model.basis.astype(np.float32), noise=model.noise + detail, settings=settings)


def _learned(cohort: Cohort, *, method: str, rank: int | None, seed: int, progress: Progress = silent) -> Model:
    model = learn(cohort, method=method, rank=rank, seed=seed, progress=progress).truncate(rank or _MOST_MODES)
    if method != "pca":
        return model
    # PCA fits its own cases exactly, so its noise is that of a case about its nearest mix of the others.
    cases = cohort.shapes.reshape(len(cohort), -1)
    differences = (np.delete(cases, index, axis=0) - case for index, case in enumerate(cases))
    misses = [d[0] - np.linalg.lstsq((d[1:] - d[0]).T, d[0])[0] @ (d[1:] - d[0]) for d in differences]
    return replace(model, noise=model.noise + float(np.mean(np.square(misses))))


def _thinned(cohort: Cohort) -> Cohort:
    """On a coarser grid, with `_PROBES` vectors or a few times as many."""
    lattice = Lattice.of(positions := np.asarray(cohort.domain.positions))
    assert lattice is not None
    kept = ~(lattice.indices % max(int(np.cbrt(len(lattice.indices) / _PROBES)), 1)).any(axis=1)
    domain = Domain(positions=positions[kept])
    return Cohort(cohort.names, cohort.shapes[:, kept], cohort.observed[:, kept], domain)


def _tested(cohort: Cohort, options: dict[str, Any], fold: Ints) -> Floats:
    """(len(_KNOWN), n) the squared misses at these cases' vectors, in the deviations that the others' model expects."""
    names, shapes, observed = (np.delete(part, fold, 0) for part in (cohort.names, cohort.shapes, cohort.observed))
    try:
        model = _learned(Cohort(tuple(names), shapes, observed, cohort.domain), **options)
    except InputError:  # one case is left, or only copies of it
        return np.zeros((len(_KNOWN), 0))
    modes, rng = (model.basis * model.deviations).reshape(*model.mean.shape, -1), np.random.default_rng(0)
    cases = [(modes[seen := cohort.observed[case]], (cohort.shapes[case] - model.mean)[seen]) for case in fold]
    return np.stack([np.hstack([s for case in cases for s in _squares(*case, model.noise, n, rng)]) for n in _KNOWN])


def _squares(modes: Floats, moves: Floats, noise: float, count: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Of one case's (n, 3) moves from the mean under (n, 3, k) modes, for each draw of `count` known ones."""
    deviation = np.sqrt(ERROR**2 + noise)
    for known in rng.integers(len(moves), size=(_DRAWS, count)):
        centre, root, scale = posterior(
            modes[known].reshape(-1, modes.shape[2]) / deviation, moves[known].ravel() / deviation
        )
        left, misses = np.tensordot(modes, root, 1), moves - modes @ centre
        covariances = scale * (left @ left.swapaxes(1, 2) + (noise + 1e-9) * np.eye(3))
        yield dots(misses, np.linalg.solve(covariances, misses[..., None])[..., 0])
