"""The search for faults among a build's own cases, so that its model does not learn a tumour's dent as shape."""

from dataclasses import replace

import numpy as np

from shapemc.arrays import Bools, Floats, dot_products
from shapemc.fitting.fault_detection import Findings, find_faults
from shapemc.fitting.fault_repair import dent_volume
from shapemc.fitting.solver import FitProblem
from shapemc.fitting.working_model import Resampling, single_precision
from shapemc.geometry.affine import fit_pose, procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.cohort import Cohort
from shapemc.models.density_learning import augment_shapes
from shapemc.models.domain import Domain
from shapemc.models.learn import canonical_order
from shapemc.models.local.learner import learn_local
from shapemc.models.model import Model
from shapemc.models.outliers import normal_variability
from shapemc.parallel import WorkerPool
from shapemc.registration.surface_samples import SurfaceSamples

_SAMPLES = 8000
_ENOUGH_TEACHERS, _MOST_TEACHERS = 7, 16  # cases behind a model that judges others
_ODD = 4.6  # nine healthy lungs in ten stay below this
_STAGE = "Looking for faults"


def find_in_cohort(cohort: Cohort, thorough: Bools, runner: WorkerPool) -> tuple[Bools, Floats]:
    """(N, points) what lies in faults, and (N,) the dents' mm³. Unless `thorough` (N,), only odd cases are searched."""
    count, order = len(cohort), canonical_order(cohort.shapes, scale_free=False)
    resampling = Resampling.of(cohort.shapes[order[count // 2]], cohort.domain)
    folds = 2 if count >= 2 * _ENOUGH_TEACHERS else min(count, 3)

    def judge(fold: int) -> tuple[Model, Floats, int]:
        others = np.delete(order, slice(fold, None, folds))
        others = others[:: len(others) // (_MOST_TEACHERS + 1) + 1]
        model = _model_of(np.stack([resampling(cohort.shapes[other]) for other in others]), resampling.domain)
        return model, normal_variability(model), len(others)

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
        shapes = augment_shapes(np.r_[shapes, shapes], 6, warp=0.12 / len(shapes))
    return single_precision(replace(learn_local(shapes, domain, None), align="rigid"))


def _oddness(model: Model, variety: Floats, shape: Floats, seen: Bools) -> float:
    """The largest bump that projection leaves, over the usual one. It takes a few milliseconds."""
    shape = fit_pose(shape, model.mean)(shape)
    mesh = Mesh(model.project(shape), np.asarray(model.domain.faces))
    heights = np.abs(dot_products(shape - mesh.points, mesh.point_normals)) / np.sqrt(variety) * seen
    for _ in range(2):
        heights = mesh.adjacency @ heights / mesh.adjacency.sum(axis=1)
    return float(heights.max() / max(np.median(heights[seen]), 0.01 * mesh.spacing))


def _search(model: Model, shape: Floats, seen: Bools, teachers: int) -> list[Findings]:
    meshes = model.domain.meshes(shape)
    cuts = np.split(~seen, np.cumsum([len(mesh.points) for mesh in meshes])[:-1])
    scene = FitProblem(model, SurfaceSamples.from_surfaces(list(map(StructureSurface, meshes, cuts)), _SAMPLES))
    findings = find_faults(scene, scene.approach(shape), caution=1 + teachers**-2)
    # With one or two others to go by, their dents would pass for this case's leaks.
    return findings if teachers > 2 else [found.without_leaks() for found in findings]
