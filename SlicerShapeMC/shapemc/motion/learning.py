"""A motion model whose uncertainty is as wide as its errors on cases that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import chdtri

from shapemc.arrays import Bools, Floats, Ints, dot_products
from shapemc.cases.correspondence import CaseRegistration
from shapemc.errors import InputError
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid, Lattice
from shapemc.imaging.masks import Mask
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.models.learn import canonical_order, learn
from shapemc.models.model import Model
from shapemc.motion.fields import ERROR, Frame, posterior
from shapemc.parallel import WorkerPool
from shapemc.progress import Progress, no_progress

# Every case's field as vectors at the same points inside the atlas's lungs.


SPACING = 8.0  # mm


def checked_spacing(spacing: float) -> None:
    if not (isinstance(spacing, Real) and 2 <= spacing <= 30):
        raise InputError(f"spacing must be from 2 to 30 mm, not {spacing!r}.")


def motion_cohort(shapes: Cohort, fields: Sequence[DisplacementField], spacing: float, runner: WorkerPool) -> Cohort:
    """From the lungs at inhale, registered to their atlas, and each case's field in its own space."""
    domain = _interior(shapes.domain, spacing)
    jobs = [
        (move, field)
        for move, field in zip(shapes.deformations, fields, strict=True)
        if isinstance(move, CaseRegistration)
    ]
    assert domain.positions is not None
    vectors, observed = zip(
        *runner.map("Carrying to the atlas", partial(_carried, domain.positions), jobs), strict=True
    )
    return Cohort(shapes.names, np.stack(vectors), np.stack(observed), domain)


def _interior(surfaces: Domain, spacing: float) -> Domain:
    """The nodes of one grid that lie inside each structure of the atlas."""
    assert surfaces.atlas is not None
    grid, meshes = Grid.around(surfaces.atlas, spacing, spacing), surfaces.meshes(surfaces.atlas)
    owners = np.zeros(grid.shape, int)
    for number, mesh in enumerate(meshes, 1):
        owners[Mask.from_mesh(mesh, grid).inside] = number
    inside = [grid.points()[owners == number + 1] for number in range(len(meshes))]
    if min(map(len, inside)) < 30:
        raise InputError(f"A structure holds too few vectors at a spacing of {spacing:g} mm. Choose a finer spacing.")
    stops = np.cumsum(list(map(len, inside))).tolist()
    runs = zip(surfaces.structures, [0, *stops], stops, strict=False)
    return Domain(
        positions=np.vstack(inside),
        structures=tuple(replace(structure, start=start, stop=stop) for structure, start, stop in runs),
        hull=surfaces.atlas,
        hull_faces=surfaces.faces,
        hull_parts=np.repeat(np.arange(len(meshes)), [len(mesh.points) for mesh in meshes]),
    )


def _carried(positions: Floats, job: tuple[CaseRegistration, DisplacementField]) -> tuple[Floats, Bools]:
    """The (n, 3) vectors at the atlas's positions, and which the scan shows."""
    registration, field = job
    frame = Frame.of(registration.deformation(), registration.atlas.mesh.points)
    places, vectors = frame.to_case(positions), frame.vectors(field, positions)
    scan = next((lung.scan for lung in registration.case.outlines() if lung.scan is not None), None)
    return vectors, np.ones(len(places), bool) if scan is None else scan.border_distances(places).min(axis=(1, 2)) >= 0


# A motion model whose uncertainty is as wide as its errors on cases that it has not seen.


_MOST_MODES = 120  # by default
_FOLDS = 5
_PROBES = 400  # vectors that stand for a field in cross-validation
_KNOWN = (0, 3, 20)  # how many points are tracked
_DRAWS = 3
_UNTESTED = 1.5  # the widening where too few cases are left to learn from: about that of ten lungs


def learn_motion(cohort: Cohort, detail: float, spacing: float, runner: WorkerPool, **options: Any) -> Model:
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


def _learned(cohort: Cohort, *, method: str, rank: int | None, seed: int, progress: Progress = no_progress) -> Model:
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
    lattice = Lattice.from_positions(positions := np.asarray(cohort.domain.positions))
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
        yield dot_products(misses, np.linalg.solve(covariances, misses[..., None])[..., 0])
