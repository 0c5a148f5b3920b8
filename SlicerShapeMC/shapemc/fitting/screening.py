"""The search for faults in the training cases of a build, which serves two purposes.

It keeps the model from learning a tumour's dent as shape. And it measures how large the statistic of `fault_detection`
gets in healthy cases, from which `fault_calibration` derives the threshold of `correct`.

A model that was trained on a case can express that case's faults. So the search uses cross-validation:

1. Divide the cases into two or three folds.
2. For each fold, learn a local model from cases of the other folds.
3. Search each case as `correct` does, with the model that was not trained on it. If ShapeMC segmented the case, its CT
   is evidence too. The threshold is that of the reference, because the cohort's own is not yet known. For a model of
   n cases it is multiplied by 1 + 1/n², since very few cases show little healthy variation.
4. Measure the volume of each fault, on the mesh of the case's landmarks and not on its voxels.

The models of step 2 learn from all landmarks, also from those that were extrapolated beyond a scan or that lie in
another case's dent. Which landmarks lie in dents is not known before this search.

To save time, only `CALIBRATION_CASES` of the cases that the user segmented are certain to be searched. The others are
searched if a quick test finds a bump on them.

The constants were set by trial during development.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, Ints, dot_products
from shapemc.fitting.ct_evidence import TissueMap
from shapemc.fitting.fault_calibration import SHAPE_REFERENCE
from shapemc.fitting.fault_detection import FAULT_SCORE, search_structure
from shapemc.fitting.fault_repair import Repair
from shapemc.fitting.solver import FitProblem
from shapemc.fitting.working_model import Resampling, to_single_precision
from shapemc.geometry.affine import fit_pose, procrustes
from shapemc.geometry.mesh import Mesh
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

CALIBRATION_CASES = 10  # evenly spread over the range of sizes
STATISTIC_DECIMALS = 2
VOXEL_SIZE = 0.3  # in landmark spacings, to measure the volume of the dents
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


@dataclass(frozen=True, eq=False)
class SuspectedFault:
    """One dent or leak of a case.

    Attributes:
        structure: the number of its structure.
        is_leak: whether the segmentation has too much there, and not too little.
        volume: the mm³ that a repair would add or remove.
        centre: (3,) the centre of that volume, in the frame of the case's shape.
    """

    structure: int
    is_leak: bool
    volume: float
    centre: Floats


class ScreeningResult(NamedTuple):
    """The result for the N cases of a cohort.

    Attributes:
        faulty_points: (N, points) true for the points that lie in a fault.
        dent_volumes: (N,) the volume of each case's dents in mm³.
        healthy_statistics: (structures, n) the largest shape statistic in each calibration case, in increasing order.
        faults: for each case, its dents and leaks, the largest first.
    """

    faulty_points: Bools
    dent_volumes: Floats
    healthy_statistics: Floats
    faults: Sequence[Sequence[SuspectedFault]]


def find_faults_in_cohort(
    cohort: Cohort,
    is_from_ct: Bools,
    load_case: Callable[[int], tuple[SurfaceSamples, TissueMap | None]],
    pool: WorkerPool,
) -> ScreeningResult:
    """Search the N cases of a cohort for faults.

    Args:
        cohort: the cases, in correspondence.
        is_from_ct: (N,) true for the cases that ShapeMC segmented. They are always searched.
        load_case: returns the samples of a case's surfaces and the tissues of its CT, in the frame of its shape.
        pool: threads of this process, which run the folds and the cases in parallel.
    """
    count = len(cohort)
    # This order depends only on the shapes, so the result does not depend on the order of the files.
    order = canonical_order(cohort.shapes, scale_free=False)
    resampling = Resampling.to_reference_points(cohort.shapes[order[count // 2]], cohort.domain)
    fold_count = 2 if count >= 2 * ENOUGH_TRAINING_CASES else min(count, 3)
    fold_of_case = np.argsort(order) % fold_count
    training_sets = [order[fold_of_case[order] != fold] for fold in range(fold_count)]
    # The models are queued before the cases, so that a free thread can search while the last model is learned.
    models = [pool.executor.submit(_learn_model, cohort, resampling, cases) for cases in training_sets]
    calibration_cases = order[np.linspace(0, count - 1, min(count, CALIBRATION_CASES)).round().astype(int)]

    def search_case(case: int) -> tuple[Bools, Sequence[SuspectedFault], list[float] | None]:
        validation = models[fold_of_case[case]].result()
        shape = resampling.apply(cohort.shapes[case])
        observed = resampling.apply(cohort.observed[case].astype(float)) > 0.5
        not_searched = (np.zeros(cohort.observed.shape[1], bool), (), None)
        if observed.mean() <= MIN_OBSERVED_FRACTION:
            return not_searched
        is_always_searched = is_from_ct[case] or case in calibration_cases
        if not is_always_searched and _bump_score(validation, shape, observed) <= BUMP_THRESHOLD:
            return not_searched

        repair = _plan_repair(validation, shape, *load_case(case))
        # A dent in one of very few training cases would look like a leak in this case.
        has_enough_training = validation.training_count >= MIN_TRAINING_CASES
        faults = [fault for fault in repair.faults if has_enough_training or not fault.is_leak]
        detections = repair.detections_with(faults)
        meshes = cohort.domain.meshes(cohort.shapes[case])
        in_fault = [detection.contains(mesh.points) for detection, mesh in zip(detections, meshes, strict=True)]

        # The user's segmentations are trusted, so a finding in one of them is healthy variation for the calibration.
        is_healthy = not (is_from_ct[case] and faults)
        calibrates = is_healthy and is_always_searched and validation.training_count > 1
        statistics = [detection.largest_statistic for detection in detections] if calibrates else None
        found = [SuspectedFault(each.structure, each.is_leak, each.volume, each.points.mean(axis=0)) for each in faults]
        return np.concatenate(in_fault), found, statistics

    cases_by_fold = np.argsort(fold_of_case, kind="stable")
    results_by_fold = pool.map("Looking for faults", search_case, cases_by_fold.tolist())
    results = [results_by_fold[position] for position in np.argsort(cases_by_fold)]
    faulty_points, faults, statistics = zip(*results, strict=True)
    dent_volumes = [sum(fault.volume for fault in found if not fault.is_leak) for found in faults]
    structure_count = len(cohort.domain.meshes(cohort.shapes[0]))
    healthy_statistics = np.reshape([row for row in statistics if row is not None], (-1, structure_count))
    healthy_statistics = np.sort(healthy_statistics.T).round(STATISTIC_DECIMALS)
    return ScreeningResult(np.stack(faulty_points), np.array(dent_volumes, float), healthy_statistics, faults)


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


def _plan_repair(
    validation: _CrossValidationModel, shape: Floats, samples: SurfaceSamples, tissues: TissueMap | None
) -> Repair:
    """Search each structure of a case, whose (points, 3) landmarks give the first guess and the mesh to repair."""
    meshes = validation.model.domain.meshes(shape)
    evidence = [None if tissues is None else tissues.evidence_for(mesh) for mesh in meshes]
    problem = FitProblem(validation.model, samples)
    coarse_state = problem.coarse_fit(shape)

    # A model of very few cases knows little healthy variation, so its threshold is raised.
    calibration = replace(SHAPE_REFERENCE, median=SHAPE_REFERENCE.median * (1 + validation.training_count**-2))
    detections = [
        search_structure(structure_problem, coarse_state, calibration, lung, min_score=FAULT_SCORE)
        for structure_problem, lung in zip(problem.split_by_structure(), evidence, strict=True)
    ]
    return Repair.of_meshes(meshes, detections, evidence, VOXEL_SIZE)
