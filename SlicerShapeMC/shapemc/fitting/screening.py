"""The search for faults in the training cases of a build, so that the model does not learn a tumour's dent as shape.

A model that was trained on a case can express that case's faults. So the search uses cross-validation:

1. Divide the cases into two or three folds.
2. For each fold, learn a local model from cases of the other folds.
3. Search each case with the model that was not trained on it (see `fault_detection`). To save time, a case that the
   user segmented is searched only if a quick test finds a bump on it.

The constants were set by trial during development.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dot_products
from shapemc.fitting.fault_detection import DetectedFaults, search_structures
from shapemc.fitting.fault_repair import dent_volume
from shapemc.fitting.solver import FitProblem
from shapemc.fitting.working_model import Resampling, to_single_precision
from shapemc.geometry.affine import fit_pose, procrustes
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.surfaces import StructureSurface
from shapemc.models.cohort import Cohort
from shapemc.models.density_learning import augment_shapes
from shapemc.models.learn import canonical_order
from shapemc.models.local.learner import learn_local
from shapemc.models.model import Model
from shapemc.models.outliers import normal_variability
from shapemc.parallel import WorkerPool
from shapemc.registration.surface_samples import SurfaceSamples

# Numbers of training cases of one cross-validation model.
ENOUGH_TRAINING_CASES = 7  # two folds are used if each leaves this many, and otherwise three
MAX_TRAINING_CASES = 16
MIN_TRAINING_CASES = 3  # fewer are augmented, and are not enough to detect leaks

AUGMENTED_CASES = 6  # the number of shapes that are made from one or two training cases
AUGMENTATION_WARP = 0.12  # the size of their random warps, relative to the shape, for one training case

SAMPLES = 8000  # of each structure
MIN_OBSERVED_FRACTION = 0.3  # of the points; a case that shows fewer is not searched

# The quick test.
BUMP_THRESHOLD = 4.6  # nine healthy lungs in ten have a smaller bump score
BUMP_SMOOTHING_PASSES = 2
MIN_TYPICAL_BUMP = 0.01  # in spacings of the mesh's points; prevents a division by zero


class _CrossValidationModel(NamedTuple):
    """A model of cases outside one fold, its (points,) `normal_variability`, and the number of those cases."""

    model: Model
    normal_variability: Floats
    training_count: int


def find_faults_in_cohort(cohort: Cohort, always_search: Bools, pool: WorkerPool) -> tuple[Bools, Floats]:
    """Search the N cases of a cohort for faults.

    Args:
        cohort: the cases, in correspondence.
        always_search: (N,) true for the cases that are searched even if the quick test finds nothing.
        pool: runs the folds and the cases in parallel.

    Returns:
        (N, points) true for the points that lie in a fault, and the (N,) volume of each case's dents in mm³.
    """
    count = len(cohort)
    # This order depends only on the shapes, so the result does not depend on the order of the files.
    order = canonical_order(cohort.shapes, scale_free=False)
    resampling = Resampling.to_reference_points(cohort.shapes[order[count // 2]], cohort.domain)
    fold_count = 2 if count >= 2 * ENOUGH_TRAINING_CASES else min(count, 3)
    fold_of_case = np.argsort(order) % fold_count
    training_sets = [order[fold_of_case[order] != fold] for fold in range(fold_count)]
    models = pool.map("Preparing the search", partial(_learn_model, cohort, resampling), training_sets)

    def search_case(case: int) -> tuple[Bools, float]:
        validation = models[fold_of_case[case]]
        shape = resampling.apply(cohort.shapes[case])
        observed = resampling.apply(cohort.observed[case].astype(float)) > 0.5
        no_faults = (np.zeros(cohort.observed.shape[1], bool), 0.0)
        if observed.mean() <= MIN_OBSERVED_FRACTION:
            return no_faults
        if not always_search[case] and _bump_score(validation, shape, observed) <= BUMP_THRESHOLD:
            return no_faults

        detections = _detect_faults(validation, shape, observed)
        original_meshes = cohort.domain.meshes(cohort.shapes[case])
        in_fault = [
            detection.contains(mesh.points) for detection, mesh in zip(detections, original_meshes, strict=True)
        ]
        return np.concatenate(in_fault), sum(map(dent_volume, resampling.domain.meshes(shape), detections))

    faulty_points, dent_volumes = zip(*pool.map("Looking for faults", search_case, range(count)), strict=True)
    return np.stack(faulty_points), np.array(dent_volumes, float)


def _learn_model(cohort: Cohort, resampling: Resampling, cases: Ints) -> _CrossValidationModel:
    """Learn a local model from these cases of the cohort, or from a subset if they are many."""
    cases = cases[:: len(cases) // (MAX_TRAINING_CASES + 1) + 1]
    shapes = procrustes(np.stack([resampling.apply(cohort.shapes[case]) for case in cases]))
    if len(cases) < MIN_TRAINING_CASES:
        # One or two cases show little variation or none. They are doubled, because augmentation blends pairs of shapes.
        shapes = augment_shapes(np.concatenate([shapes, shapes]), AUGMENTED_CASES, warp=AUGMENTATION_WARP / len(cases))
    model = to_single_precision(replace(learn_local(shapes, resampling.domain, None), align="rigid"))
    return _CrossValidationModel(model, normal_variability(model), len(cases))


def _bump_score(validation: _CrossValidationModel, shape: Floats, observed: Bools) -> float:
    """Return the largest distance of the (points, 3) shape from its projection on the model, over the median distance.

    Distances are measured along the normals, count less where the training cases vary, and are smoothed over the mesh.
    This takes a few milliseconds.
    """
    model = validation.model
    aligned = fit_pose(shape, model.mean)(shape)
    projection = Mesh(model.project(aligned), np.asarray(model.domain.faces))
    distances = np.abs(dot_products(aligned - projection.points, projection.point_normals))
    bumps = np.where(observed, distances / np.sqrt(validation.normal_variability), 0.0)
    for _ in range(BUMP_SMOOTHING_PASSES):
        bumps = projection.adjacency @ bumps / projection.adjacency.sum(axis=1)
    typical_bump = max(np.median(bumps[observed]), MIN_TYPICAL_BUMP * projection.spacing)
    return float(bumps.max() / typical_bump)


def _detect_faults(validation: _CrossValidationModel, shape: Floats, observed: Bools) -> list[DetectedFaults]:
    """Search each structure of a (points, 3) shape. The points that were not observed count as the scan's border."""
    meshes = validation.model.domain.meshes(shape)
    structure_starts = np.cumsum([len(mesh.points) for mesh in meshes])[:-1]
    borders = np.split(~observed, structure_starts)
    surfaces = [StructureSurface(mesh, on_border) for mesh, on_border in zip(meshes, borders, strict=True)]
    problem = FitProblem(validation.model, SurfaceSamples.from_surfaces(surfaces, SAMPLES))

    # A model of very few cases knows little healthy variation, so its thresholds are raised.
    threshold_factor = 1 + validation.training_count**-2
    detections = search_structures(problem, problem.coarse_fit(shape), threshold_factor=threshold_factor)
    if validation.training_count < MIN_TRAINING_CASES:
        # A dent in one of so few training cases would look like a leak in this case.
        return [detection.without_leaks() for detection in detections]
    return detections
