"""The search for faults among a build's own cases, so that its model does not learn a tumour's dent as shape."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shapemc.arrays import Bools, Floats, dots
from shapemc.geometry.alignment import fit_pose, procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.fitting.faults import Findings, find_faults
from shapemc.imaging.fitting.repair import dent_volume
from shapemc.imaging.fitting.surface import Scene
from shapemc.imaging.fitting.working_model import Resampling, single_precision
from shapemc.imaging.outline import Outline
from shapemc.imaging.registration.target import Target
from shapemc.models.cohort import Cohort
from shapemc.models.density_learning import enlarged
from shapemc.models.domain import Domain
from shapemc.models.local.learner import learn_local
from shapemc.models.model import Model
from shapemc.models.outliers import normal_variety
from shapemc.models.training import canonical_order
from shapemc.workflows.correspondence import Correspondence
from shapemc.workflows.options import Options
from shapemc.workflows.runner import Runner, running
from shapemc.workflows.store import key_of

_SAMPLES = 8000
_ENOUGH_TEACHERS, _MOST_TEACHERS = 7, 16  # cases behind a model that judges others
_ODD = 4.6  # nine healthy lungs in ten stay below this
_STAGE = "Looking for faults"


@dataclass(frozen=True, eq=False)
class Screening:
    """The cohort with its automatic segmentations' faults unobserved, and (N,) mm³ of dents; NaN if not searched."""

    cohort: Cohort
    missing: Floats


def screen(found: Correspondence, options: Options) -> Screening:
    """Judge each registered case by a model of other cases. Faults in what the user segmented are only measured."""
    cohort, intake = found.cohort, found.intake
    if not found.placements or not Mesh(cohort.shapes[0], np.asarray(cohort.domain.faces)).is_closed:
        return Screening(cohort, np.full(len(cohort), np.nan))
    automatic = np.array([intake.sketches[case].segmented for case in intake.cases])
    store, key = intake.cases[0].store, key_of(cohort.shapes, cohort.observed, automatic)
    store.keep_only("faults", [key])
    with running(options.jobs, None, options.progress) as runner:
        faulty, missing = store.remember("faults", key, partial(find_in_cohort, cohort, automatic, runner))
    return Screening(replace(cohort, observed=cohort.observed & ~(faulty & automatic[:, None])), missing)


def find_in_cohort(cohort: Cohort, thorough: Bools, runner: Runner) -> tuple[Bools, Floats]:
    """(N, points) what lies in faults, and (N,) the dents' mm³. Unless `thorough` (N,), only odd cases are searched."""
    count, order = len(cohort), canonical_order(cohort.shapes, scale_free=False)
    resampling = Resampling.of(cohort.shapes[order[count // 2]], cohort.domain)
    folds = 2 if count >= 2 * _ENOUGH_TEACHERS else min(count, 3)

    def judge(fold: int) -> tuple[Model, Floats, int]:
        others = np.delete(order, slice(fold, None, folds))
        others = others[:: len(others) // (_MOST_TEACHERS + 1) + 1]
        model = _model_of(np.stack([resampling(cohort.shapes[other]) for other in others]), resampling.domain)
        return model, normal_variety(model), len(others)

    judges, places = runner.map("Preparing the search", judge, range(folds)), np.argsort(order)

    def judged(case: int) -> tuple[Bools, float]:
        model, variety, teachers = judges[places[case] % folds]
        shape, seen = resampling(cohort.shapes[case]), resampling(1.0 * cohort.observed[case]) > 0.5
        if seen.mean() <= 0.3 or not (thorough[case] or _oddness(model, variety, shape, seen) > _ODD):
            return np.zeros(cohort.observed.shape[1], bool), 0.0
        findings = _search(model, shape, seen, teachers)
        parts = zip(findings, cohort.domain.meshes(cohort.shapes[case]), strict=True)
        faulty = np.concatenate([found.covers(mesh.points) for found, mesh in parts])
        return faulty, sum(map(dent_volume, model.domain.meshes(shape), findings))

    faulty, missing = zip(*runner.map(_STAGE, judged, range(count)), strict=True)
    return np.stack(faulty), np.array(missing, float)


def _model_of(shapes: Floats, domain: Domain) -> Model:
    shapes = procrustes(shapes)
    if len(shapes) < 3:  # one or two cases show little variation, and perhaps none
        shapes = enlarged(np.r_[shapes, shapes], 6, warp=0.12 / len(shapes))
    return single_precision(replace(learn_local(shapes, domain, None), align="rigid"))


def _oddness(model: Model, variety: Floats, shape: Floats, seen: Bools) -> float:
    """The largest bump that projection leaves, over the usual one. It takes a few milliseconds."""
    shape = fit_pose(shape, model.mean)(shape)
    mesh = Mesh(model.project(shape), np.asarray(model.domain.faces))
    heights = np.abs(dots(shape - mesh.points, mesh.point_normals)) / np.sqrt(variety) * seen
    for _ in range(2):
        heights = mesh.adjacency @ heights / mesh.adjacency.sum(axis=1)
    return float(heights.max() / max(np.median(heights[seen]), 0.01 * mesh.spacing))


def _search(model: Model, shape: Floats, seen: Bools, teachers: int) -> list[Findings]:
    meshes = model.domain.meshes(shape)
    cuts = np.split(~seen, np.cumsum([len(mesh.points) for mesh in meshes])[:-1])
    scene = Scene(model, Target.of(list(map(Outline, meshes, cuts)), _SAMPLES))
    findings = find_faults(scene, scene.approach(shape), caution=1 + teachers**-2)
    # With one or two others to go by, their dents would pass for this case's leaks.
    return findings if teachers > 2 else [found.without_leaks() for found in findings]
