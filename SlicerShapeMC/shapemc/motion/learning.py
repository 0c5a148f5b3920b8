"""Learning a motion model from the displacement fields of several patients.

The steps are:

1. Place the nodes of one grid inside the lungs of the atlas. They are the points of the model (`motion_cohort`).
2. Sample each patient's field at those nodes, and reorient the vectors to the atlas.
3. Scale every breath to the typical depth of the cohort, so that the model learns only the pattern (`depth`).
4. Calibrate the uncertainty by cross-validation (`_calibrate_widening`). Each fold of the cases is predicted by a model
   of the other cases, from a few of its own vectors. The widening is the factor on the predicted covariance at which
   the 95% ellipsoids hold 95% of the left-out vectors.
5. Learn the model from all the cases, with the same learners as for shapes (`learn_motion`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np
from scipy.special import chdtri

from shapemc.arrays import Bools, Floats, Ints, dot_products
from shapemc.cases.correspondence import CaseRegistration
from shapemc.errors import InputError
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid, Lattice
from shapemc.imaging.masks import Mask
from shapemc.models.cohort import Cohort
from shapemc.models.conditioning import condition
from shapemc.models.domain import Domain
from shapemc.models.learn import canonical_order, learn
from shapemc.models.model import Model
from shapemc.motion.depth import MIN_DEPTH, typical_depth
from shapemc.motion.fields import DEFAULT_ERROR, AtlasFrame, patient_variance_scale
from shapemc.motion.phases import depths_in_grid
from shapemc.parallel import WorkerPool
from shapemc.progress import Progress, no_progress

# The settings below were set by trial during development.
DEFAULT_SPACING = 8.0  # mm between the vectors of a model or a prediction
MIN_SPACING = 2  # mm
MAX_SPACING = 30  # mm
MIN_NODES = 30  # in each structure
DEFAULT_MAX_MODES = 120
FOLDS = 5  # of the cross-validation
VALIDATION_NODES = 400  # the cross-validation uses at least this many vectors of each field, if the field has them
TRACKED_COUNTS = (0, 3, 20)  # the numbers of known vectors from which a left-out case is predicted
DRAWS = 3  # random choices of the known vectors, for each case and each of those numbers

CONFIDENCE = 0.95  # the level of the ellipsoids that are calibrated
FALLBACK_WIDENING = 1.5  # for too few cases to cross-validate; it is about the widening that ten real lungs give


@dataclass(frozen=True)
class LearningOptions:
    """The arguments of `shapemc.learn` that the user of `build` chooses."""

    method: str
    rank: int | None
    seed: int


def check_spacing(spacing: float) -> None:
    """Refuse a distance between vectors, in mm, that is outside the supported range."""
    if not (isinstance(spacing, Real) and MIN_SPACING <= spacing <= MAX_SPACING):
        raise InputError(f"spacing must be from {MIN_SPACING} to {MAX_SPACING} mm, not {spacing!r}.")


def motion_cohort(shapes: Cohort, fields: Sequence[DisplacementField], spacing: float, pool: WorkerPool) -> Cohort:
    """Return the cohort of the cases' (nodes, 3) displacements in the atlas, in mm.

    `shapes` are the lungs at inhale, registered to their atlas. `fields` has the field of each of those cases, from
    inhale to exhale and in the case's own space. `spacing` is the distance between the nodes in mm.
    """
    domain = _interior_domain(shapes.domain, spacing)
    assert domain.positions is not None
    jobs = []
    for registration, field in zip(shapes.deformations, fields, strict=True):
        assert isinstance(registration, CaseRegistration)
        jobs.append((registration, field))
    results = pool.map("Carrying to the atlas", partial(_sample_in_atlas, domain.positions), jobs)
    vectors, observed = zip(*results, strict=True)
    return Cohort(shapes.names, np.stack(vectors), np.stack(observed), domain)


def _interior_domain(surfaces: Domain, spacing: float) -> Domain:
    """Return the domain of the nodes of one grid that lie inside the atlas, ordered by structure."""
    assert surfaces.atlas is not None
    grid = Grid.around(surfaces.atlas, spacing, margin=spacing)
    meshes = surfaces.meshes(surfaces.atlas)
    structure_of_node = np.full(grid.shape, -1)
    for index, mesh in enumerate(meshes):
        structure_of_node[Mask.from_mesh(mesh, grid).inside] = index

    grid_points = grid.points()
    positions = []
    structures = []
    start = 0
    for index, structure in enumerate(surfaces.structures):
        nodes = grid_points[structure_of_node == index]
        if len(nodes) < MIN_NODES:
            raise InputError(
                f"A structure holds too few vectors at a spacing of {spacing:g} mm. Choose a finer spacing."
            )
        positions.append(nodes)
        structures.append(replace(structure, start=start, stop=start + len(nodes)))
        start += len(nodes)

    return Domain(
        positions=np.vstack(positions),
        structures=tuple(structures),
        hull=surfaces.atlas,
        hull_faces=surfaces.faces,
        hull_parts=np.repeat(np.arange(len(meshes)), [len(mesh.points) for mesh in meshes]),
    )


def _sample_in_atlas(positions: Floats, job: tuple[CaseRegistration, DisplacementField]) -> tuple[Floats, Bools]:
    """Return one case's (n, 3) displacements at (n, 3) positions of the atlas, and which of them lie in its scan."""
    registration, field = job
    frame = AtlasFrame.from_registration(registration.deformation(), registration.atlas.mesh.points)
    vectors = frame.motion_in_atlas(field, positions)
    # A surface has a `scan` only if the scan cuts it off.
    scans = [lung.scan for lung in registration.case.surfaces() if lung.scan is not None]
    if not scans:
        return vectors, np.ones(len(positions), bool)
    return vectors, depths_in_grid(scans[0], frame.to_case(positions)) >= 0


def learn_motion(
    cohort: Cohort,
    options: LearningOptions,
    pool: WorkerPool,
    *,
    depths: Floats,
    registration_variance: float,
    spacing: float,
) -> Model:
    """Return the motion model of a cohort of displacements, with its calibration in the setting "widening".

    `depths` are the (N,) depths of the breaths, which the model records. Its mean and modes are for the typical one.
    `registration_variance` is the error of the cases' own fields, in mm² for one coordinate. It is added to the noise.
    `spacing` is the distance between the nodes in mm, which the model records.
    """
    depths = np.maximum(depths, MIN_DEPTH)
    patterns = replace(cohort, shapes=cohort.shapes * (typical_depth(depths) / depths)[:, None, None])
    widening = _calibrate_widening(patterns, options, pool)
    model = _learn_model(patterns, options, pool.progress)
    settings = {"reference": "inhale", "spacing": float(spacing), "widening": widening, "depths": depths.tolist()}
    return replace(
        model,
        basis=model.basis.astype(np.float32),
        noise=model.noise + registration_variance,
        settings={**model.settings, **settings},
    )


def _learn_model(cohort: Cohort, options: LearningOptions, progress: Progress = no_progress) -> Model:
    """Return the model of the cohort, before its calibration."""
    model = learn(cohort, method=options.method, rank=options.rank, seed=options.seed, progress=progress)
    model = model.truncate(options.rank or DEFAULT_MAX_MODES)
    if options.method != "pca":
        return model
    # PCA reproduces its own cases exactly, so it has no noise of its own that would describe a new case.
    return replace(model, noise=model.noise + _leave_one_out_variance(cohort))


def _leave_one_out_variance(cohort: Cohort) -> float:
    """Return the mean squared difference in mm² between a case and the closest affine combination of the others."""
    cases = cohort.shapes.reshape(len(cohort), -1)
    residuals = []
    for index, case in enumerate(cases):
        differences = np.delete(cases, index, axis=0) - case
        # The affine combinations are the first of the other cases plus any combination of these directions.
        directions = differences[1:] - differences[0]
        weights = np.linalg.lstsq(directions.T, differences[0])[0]
        residuals.append(differences[0] - weights @ directions)
    return float(np.mean(np.square(residuals)))


def _calibrate_widening(cohort: Cohort, options: LearningOptions, pool: WorkerPool) -> float:
    """Return the factor, at least 1, on the covariance at which the ellipsoids hold enough left-out vectors.

    The factor is large enough for each of the `TRACKED_COUNTS`.
    """
    coarse_cohort = _subsample_nodes(cohort)
    order = canonical_order(coarse_cohort.samples, scale_free=False)  # the folds do not depend on the cases' order
    folds = [order[first::FOLDS] for first in range(min(FOLDS, len(order)))]
    results = pool.map("Testing the uncertainty", partial(_validate_fold, coarse_cohort, options), folds)
    squared_distances = np.hstack(results)
    if squared_distances.size == 0:
        return FALLBACK_WIDENING
    observed_quantile = np.quantile(squared_distances, CONFIDENCE, axis=1).max()
    chi_squared_quantile = chdtri(3, 1 - CONFIDENCE)
    return max(float(observed_quantile / chi_squared_quantile), 1.0)


def _subsample_nodes(cohort: Cohort) -> Cohort:
    """Return the cohort on every n-th node along each axis, with `VALIDATION_NODES` nodes or a few times as many."""
    positions = np.asarray(cohort.domain.positions)
    lattice = Lattice.from_positions(positions)
    assert lattice is not None
    step = max(int(np.cbrt(len(positions) / VALIDATION_NODES)), 1)
    selected = (lattice.indices % step == 0).all(axis=1)
    domain = Domain(positions=positions[selected])
    return Cohort(cohort.names, cohort.shapes[:, selected], cohort.observed[:, selected], domain)


def _validate_fold(cohort: Cohort, options: LearningOptions, fold: Ints) -> Floats:
    """Return the (len(TRACKED_COUNTS), n) squared Mahalanobis distances of the vectors of the cases in `fold`.

    The cases are predicted by a model of all the other cases. If those are too few for a model, n is 0.
    """
    training = np.delete(np.arange(len(cohort)), fold)
    training_names = tuple(cohort.names[case] for case in training)
    try:
        training_cohort = Cohort(training_names, cohort.shapes[training], cohort.observed[training], cohort.domain)
        model = _learn_model(training_cohort, options)
    except InputError:  # Only one case is left, or only copies of one case.
        return np.zeros((len(TRACKED_COUNTS), 0))

    all_modes = (model.basis * model.deviations).reshape(*model.mean.shape, -1)
    rng = np.random.default_rng(0)
    rows = []
    for tracked_count in TRACKED_COUNTS:
        row = []
        for case in fold:
            observed = cohort.observed[case]
            modes = all_modes[observed]
            offsets = (cohort.shapes[case] - model.mean)[observed]
            for tracked in rng.integers(len(offsets), size=(DRAWS, tracked_count)):
                row.append(_squared_mahalanobis_distances(modes, offsets, model.noise, tracked))
        rows.append(np.hstack(row))
    return np.stack(rows)


def _squared_mahalanobis_distances(modes: Floats, offsets: Floats, noise: float, tracked: Ints) -> Floats:
    """Return the (n,) squared Mahalanobis distances of one case's vectors from their prediction, as `predict` makes it.

    `offsets` are the case's (n, 3) vectors minus the mean of the model, and `modes` are (n, 3, k), both in mm. The
    prediction knows the vectors whose indices are in `tracked`.
    """
    deviation = np.sqrt(DEFAULT_ERROR**2 + noise)
    design = modes[tracked].reshape(-1, modes.shape[2]) / deviation
    posterior = condition(design.astype(float, copy=False), offsets[tracked].ravel() / deviation)

    errors = offsets - modes @ posterior.mean
    posterior_modes = np.tensordot(modes, posterior.covariance_root(), 1)
    covariances = posterior_modes @ posterior_modes.swapaxes(1, 2) + (noise + 1e-9) * np.eye(3)
    covariances = patient_variance_scale(posterior) * covariances
    return dot_products(errors, np.linalg.solve(covariances, errors[..., None])[..., 0])
