"""How well each method models these cases, measured on cases that it never saw."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise, product
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Ints
from shapemc.blas import one_blas_thread
from shapemc.errors import InputError
from shapemc.geometry.alignment import Align, fit_pose
from shapemc.io.files import FilePath
from shapemc.models.cohort import Cohort
from shapemc.models.evaluation import Evaluation, unit_of
from shapemc.models.learn import checked_settings, learn
from shapemc.models.splits import FOLDS, default_sizes, random_draws
from shapemc.models.training import canonical_order
from shapemc.models.trials import Trial, score_of, tradeoff_of
from shapemc.report.page import write_report
from shapemc.workflows.evaluation_folder import evaluation_folder, write_evaluation
from shapemc.workflows.options import Options
from shapemc.workflows.output import claimed
from shapemc.workflows.runner import running
from shapemc.workflows.store import Store
from shapemc.workflows.subjects import subjects_of

METHODS = ("local", "pca", "prior")
_TRADEOFF_SIZE = 10  # as in the paper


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
    **options: Any,
) -> Evaluation:
    """Train each method on the same random draws of the cases, and score it on the cases that were left out.

    Args:
        data: a cohort or an array, as for `learn`; an earlier build, or its folder; or inputs, as for `build`.
        out: a folder for the tables and `report.html`. In a build's folder they go into `evaluation/`.
        methods: any of `learn`'s. "prior" learns only the mean, and so shows what the cases' variation adds.
        sizes: numbers of training cases; by default from two or three up to four fifths of the cases.
        draws: splits at each size; by default five, which test every case.

    The other keywords are those of `shapemc.learn` and of `Options`, such as `progress`.

    Example:
        >>> evaluation = shapemc.evaluate(cohort, methods=["pca", "pimc", "local"], sizes=[5, 10])
        >>> evaluation.score("local", 5).completion
    """
    given, methods = Options(**options), list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    learning: dict[str, Any] = {"rank": rank, "align": align, "seed": seed}
    learning |= {"part_count": part_count, "sparsity": sparsity}
    if not methods:
        raise InputError("There is no method to evaluate. Name at least one, such as 'local'.")
    for method in methods:
        checked_settings(method, **learning)
    wanted = None if sizes is None else _counts("sizes", sizes, 2)
    draws = None if draws is None else _counts("draws", [draws], 1)[0]

    with ExitStack() as stack:
        output = None if out is None else stack.enter_context(claimed(evaluation_folder(out)))
        store = (
            output.store if output else Store(Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))))
        )
        subjects = subjects_of(data, given, store, faces, parts, positions)
        cohort, learning["align"] = subjects.cohort, align or subjects.align
        evaluation = _compare(cohort, methods, _fitting(wanted, len(cohort)), draws, learning, given)
        evaluation = replace(evaluation, notes=tuple(subjects.notes))
        if output:
            model = learn(cohort, method=methods[0], progress=given.progress, **learning)
            write_evaluation(evaluation, output.drafts)
            write_report(output.drafts / "report.html", model, cohort.names, subjects.quality, evaluation)
            evaluation = replace(evaluation, notes=(*evaluation.notes, *output.publish(subjects.paths, "evaluation")))
    return evaluation


@one_blas_thread()
def _compare(
    cohort: Cohort, methods: list[str], sizes: list[int], draws: int | None, learning: Mapping[str, Any], given: Options
) -> Evaluation:
    order = canonical_order(cohort.samples, scale_free=learning["align"] == "similarity")
    _check_distinct(cohort, order, learning["align"])
    splits = list(random_draws(order, draws or min(FOLDS, len(cohort)), learning["seed"]))
    curved = min(sizes, key=lambda size: (abs(size - _TRADEOFF_SIZE), -size))
    settings = list(product(methods, sizes))
    trials = [
        Trial(cohort, draw, size, {"method": method, **learning}, with_tradeoff=size == curved)
        for draw, (method, size) in product(splits, settings)
    ]
    with running(given.jobs, None, given.progress) as runner:
        done = runner.map("Evaluating", Trial.run, trials)
    outcomes = {setting: done[first :: len(settings)] for first, setting in enumerate(settings)}
    return Evaluation(
        tuple(score_of(*setting, outcomes[setting]) for setting in settings),
        tuple(point for method in methods for point in tradeoff_of(method, curved, outcomes[method, curved])),
        len(cohort),
        len(splits),
        unit_of(cohort.domain, cohort.shapes.shape[2]),
    )


def _counts(name: str, given: Any, least: int) -> list[int]:
    values = list(given) if isinstance(given, Iterable) else [given]
    if not values or not all(isinstance(value, Integral) and int(value) >= least for value in values):
        raise InputError(f"{name} takes whole numbers of at least {least}, not {given!r}.")
    return sorted(set(map(int, values)))


def _fitting(sizes: Sequence[int] | None, cases: int) -> list[int]:
    if cases < 3:
        raise InputError(f"An evaluation needs two cases to learn from and one to test, but got {cases}. Add more.")
    if sizes and sizes[-1] >= cases:
        raise InputError(f"Training on {sizes[-1]} of {cases} cases leaves none to test. Use sizes up to {cases - 1}.")
    return list(sizes or default_sizes(cases))


def _check_distinct(cohort: Cohort, order: Ints, align: Align) -> None:
    """A copy of a test case would be that case in training. In the canonical order, copies are neighbours."""
    samples = cohort.samples
    for a, b in pairwise(order):
        if np.array_equal(cohort.observed[a], cohort.observed[b]):
            gap = fit_pose(samples[a], samples[b], align)(samples[a]) - samples[b]
            if np.nanmax(np.abs(gap)) <= 1e-6 * np.nanmax(np.abs(samples[b])):
                first, second = sorted((cohort.names[a], cohort.names[b]))
                raise InputError(f"{first} and {second} are the same case, which would test itself. Exclude one.")
