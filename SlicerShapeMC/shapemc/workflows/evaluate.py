"""Measuring how well each method models a cohort, on cases that it never saw.

1. The cases are loaded, and brought into correspondence if they are not yet.
2. The cases are split at random several times. Every method and every training size gets the same splits.
3. For each split, method and size, a model is trained and scored. `shapemc.analysis.evaluation` has the measures.
4. The scores are averaged over the splits, and written to a folder if one is given.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise, product
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.analysis.evaluation import (
    FOLDS,
    Evaluation,
    Trial,
    average_score,
    average_tradeoff,
    default_sizes,
    length_unit,
    random_draws,
)
from shapemc.arrays import Ints
from shapemc.cases.build_folder import locked_output
from shapemc.cases.cache import temporary_cache
from shapemc.cases.correspondence import DEFAULT_POINTS, CohortOptions
from shapemc.cases.evaluation_files import evaluation_folder, load_evaluation_cases, read_evaluation, write_evaluation
from shapemc.cases.repeats import find_repeats_in_cohort
from shapemc.cases.sources import case_stem
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError
from shapemc.geometry.affine import Align, Space, fit_pose
from shapemc.io.files import FilePath
from shapemc.models.cohort import Cohort
from shapemc.models.learn import canonical_order, checked_settings, learn, training_set
from shapemc.parallel import one_blas_thread, worker_pool
from shapemc.progress import Progress, no_progress

METHODS = ("local", "pca", "prior")
MIN_TRAINING_CASES = 2

# The curve of generalization against specificity is measured at the training size nearest to this one, as in the paper.
TRADEOFF_SIZE = 10

# Two aligned cases are copies if they differ by less than this share of their largest coordinate, which allows for
# rounding to single precision.
COPY_TOLERANCE = 1e-6


def evaluate(
    data: Any,
    out: FilePath | None = None,
    *,
    methods: str | Iterable[str] = METHODS,
    sizes: int | Iterable[int] | None = None,
    draws: int | None = None,
    rank: int | None = None,
    align: Align | None = None,
    seed: int = 0,
    faces: ArrayLike | None = None,
    parts: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    part_count: int = 10,
    sparsity: float = 0.3,
    structure: StructureNames = None,
    labels: Labels = None,
    points: int = DEFAULT_POINTS,
    space: Space | None = None,
    in_correspondence: bool = False,
    template: Any = None,
    fields: Any = None,
    exclude: Iterable[str] = (),
    skip_bad: bool = False,
    mirror: bool = False,
    allow_unusual: bool = False,
    allow_repeats: bool = False,
    anonymize: bool = False,
    jobs: int | None = None,
    executor: Executor | str | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Train each method on the same random draws of the cases, and score it on the cases that were left out.

    The keywords from `structure` on are those of `shapemc.build`. For cases that are already in correspondence, only
    `exclude`, `allow_repeats`, `jobs` and `progress` have an effect.

    Args:
        data: a cohort or an array, as for `shapemc.learn`; an earlier build or its folder; or inputs, as for
            `shapemc.build`.
        out: a folder for the tables and `report.html`. In a build's folder they go into `evaluation/`.
        methods: any of those of `shapemc.learn`. "prior" learns only the mean, and so shows what the cases add.
        sizes: the numbers of training cases. By default they run from two or three up to four fifths of the cases.
        draws: the number of splits at each size. The default is five, which tests every case.
        rank: the largest number of modes for every method. By default each method chooses.
        align: the pose to remove: "rigid", "similarity" or "none". The default is the build's, or else rigid.
        seed: for the splits and the methods' random choices.
        faces: (t, 3) triangles between the points of an array.
        parts: (points,) a part number for each point, as in `shapemc.learn`.
        positions: (points, d) where the values sit, if they are not coordinates themselves.
        part_count: for "pimc", the number of parts into which the shape is divided.
        sparsity: for "pimc", the share of each virtual sample that is observed.
        structure: "right-lung", "left-lung", "lungs", "lobes", the name of a lobe or a segment, or a list of these.
            The default is a file's only structure, or else the right lung.
        labels: the label values that make up the structure, or a list of such lists for several structures.
        points: the number of landmarks on each structure.
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        in_correspondence: take the points of meshes as they are, without registering them.
        template: a mesh to use as the atlas as it is, or a label map from which to mesh the atlas.
        fields: deformations from the template to the cases, to use in place of the registration. Give a folder of
            files that are named after the cases, or a mapping from case names.
        exclude: the names or paths of cases to leave out.
        skip_bad: go on without the cases that cannot be used, and list them.
        mirror: reflect cases of the other side, such as left lungs among right ones.
        allow_unusual: admit cases whose size or shape the others do not explain, and lungs that are not whole.
        allow_repeats: admit cases whose surfaces nearly coincide, such as repeated scans of one patient.
        anonymize: number the cases in the order of their names, use the numbers as names, and keep no part of a CT.
        jobs: the number of cases to work on at a time. The default is one for each core, up to four.
        executor: runs the work on each case in place of this process's threads. A string is the address of a Dask
            scheduler.
        progress: a function of (stage, done, total). It may raise `Cancelled` to stop the work.

    Returns:
        The completion, generalization, specificity and compactness of each method at each size.

    Example:
        >>> evaluation = shapemc.evaluate("out", methods=["pca", "local"], sizes=[3], draws=2)
        >>> evaluation.score("local", 3).generalization < evaluation.score("pca", 3).generalization
        True
    """
    options = CohortOptions(
        structure=structure,
        labels=labels,
        points=points,
        space=space,
        in_correspondence=in_correspondence,
        template=template,
        fields=fields,
        exclude=exclude,
        skip_bad=skip_bad,
        mirror=mirror,
        allow_unusual=allow_unusual,
        allow_repeats=allow_repeats,
        anonymize=anonymize,
        jobs=jobs,
        executor=executor,
        progress=progress,
    )
    learning: dict[str, Any] = {
        "rank": rank,
        "align": align,
        "seed": seed,
        "part_count": part_count,
        "sparsity": sparsity,
    }
    methods = _checked_methods(methods, learning)
    requested_sizes = None if sizes is None else _checked_counts("sizes", sizes, MIN_TRAINING_CASES)
    if draws is not None:
        (draws,) = _checked_counts("draws", [draws], 1)

    with ExitStack() as stack:
        output = None if out is None else stack.enter_context(locked_output(evaluation_folder(out)))
        cache = output.cache if output else stack.enter_context(temporary_cache())
        cases = load_evaluation_cases(data, options, cache)
        if output and anonymize:
            output.check_anonymous(map(case_stem, cases.paths), cases.paths, "evaluation")
        _, domain = training_set(cases.cohort, faces, parts, positions)
        cohort = replace(cases.cohort, domain=domain)
        default_align = "rigid" if domain.holds_coordinates(cohort.shapes.shape[2]) else "none"
        learning["align"] = align or cases.align or default_align

        training_sizes = _training_sizes(requested_sizes, len(cohort))
        evaluation = _run_trials(cohort, methods, training_sizes, draws, learning, options)

        notes = list(cases.notes)
        if output:
            model = learn(cohort, method=methods[0], progress=progress, **learning)
            write_evaluation(output.drafts, evaluation, model, cases)
            notes += output.publish(cases.paths, "evaluation")
    return replace(evaluation, notes=tuple(notes))


def load_evaluation(out: Evaluation | FilePath) -> Evaluation:
    """Read back an evaluation that `shapemc.evaluate` wrote.

    Args:
        out: the output folder that `shapemc.evaluate` was given. An evaluation itself is returned as it is.

    Returns:
        The evaluation, without its notes.

    Example:
        >>> evaluation = shapemc.evaluate("out", "out", methods="pca", sizes=3)
        >>> shapemc.load_evaluation("out").scores == evaluation.scores
        True
    """
    return out if isinstance(out, Evaluation) else read_evaluation(out)


def _checked_methods(methods: str | Iterable[str], learning: Mapping[str, Any]) -> list[str]:
    """Return the methods in their order, each once, after checking that they accept the settings."""
    names = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    if not names:
        raise InputError("There is no method to evaluate. Name at least one, such as 'local'.")
    for name in names:
        checked_settings(name, **learning)
    return names


def _checked_counts(keyword: str, counts: Any, minimum: int) -> list[int]:
    """Return one or several whole numbers as a sorted list without repeats."""
    values = list(counts) if isinstance(counts, Iterable) else [counts]
    if not values or not all(isinstance(value, Integral) and int(value) >= minimum for value in values):
        raise InputError(f"{keyword} takes whole numbers of at least {minimum}, not {counts!r}.")
    return sorted(set(map(int, values)))


def _training_sizes(requested: Sequence[int] | None, case_count: int) -> list[int]:
    if case_count <= MIN_TRAINING_CASES:
        raise InputError(
            f"An evaluation needs two cases to learn from and one to test, but got {case_count}. Add more."
        )
    if requested and max(requested) >= case_count:
        raise InputError(
            f"Training on {max(requested)} of {case_count} cases leaves none to test. Use sizes up to {case_count - 1}."
        )
    return list(requested or default_sizes(case_count))


@one_blas_thread()
def _run_trials(
    cohort: Cohort,
    methods: list[str],
    sizes: list[int],
    draws: int | None,
    learning: Mapping[str, Any],
    options: CohortOptions,
) -> Evaluation:
    """Train and score each method at each size on every split, and average over the splits."""
    # The splits are drawn from an order that depends on the shapes alone, and not on their names or poses.
    order = canonical_order(cohort.samples, scale_free=learning["align"] == "similarity")
    _refuse_copies(cohort, order, learning["align"])
    if not options.allow_repeats:
        _refuse_repeats(cohort)
    splits = list(random_draws(order, draws or min(FOLDS, len(cohort)), learning["seed"]))

    tradeoff_size = min(sizes, key=lambda size: (abs(size - TRADEOFF_SIZE), -size))
    conditions = list(product(methods, sizes))
    trials = [
        Trial(cohort, split, size, {"method": method, **learning}, with_tradeoff=size == tradeoff_size)
        for split, (method, size) in product(splits, conditions)
    ]
    with worker_pool(options.jobs, None, options.progress) as pool:
        outcomes = pool.map("Evaluating", Trial.run, trials)

    scores = []
    tradeoff = []
    for index, (method, size) in enumerate(conditions):
        outcomes_of_splits = outcomes[index :: len(conditions)]
        scores.append(average_score(method, size, outcomes_of_splits))
        if size == tradeoff_size:
            tradeoff += list(average_tradeoff(method, size, outcomes_of_splits))
    unit = length_unit(cohort.domain, cohort.shapes.shape[2])
    return Evaluation(tuple(scores), tuple(tradeoff), len(cohort), len(splits), unit)


def _refuse_copies(cohort: Cohort, order: Ints, align: Align) -> None:
    """Refuse two copies of a case, as one could train the model that is tested on the other.

    Copies are neighbours in the canonical order, so only neighbours are compared.
    """
    samples = cohort.samples
    for first, second in pairwise(order):
        if not np.array_equal(cohort.observed[first], cohort.observed[second]):
            continue
        aligned = fit_pose(samples[first], samples[second], align)(samples[first])
        largest_difference = np.nanmax(np.abs(aligned - samples[second]))
        if largest_difference <= COPY_TOLERANCE * np.nanmax(np.abs(samples[second])):
            names = " and ".join(sorted([cohort.names[first], cohort.names[second]]))
            raise InputError(f"{names} are the same case, which would test itself. Exclude one.")


def _refuse_repeats(cohort: Cohort) -> None:
    """Refuse a patient who is there twice, as in a build that allowed repeats or was made without that check."""
    pairs = [sorted(cohort.names[index] for index in pair) for pair in find_repeats_in_cohort(cohort).items()]
    if pairs:
        names = "; ".join(" and ".join(pair) for pair in pairs)
        raise InputError(
            f"{names} are the same patient, who would be used both to train and to test. Exclude one of each pair. "
            "If they are different patients, use `allow_repeats`."
        )
