"""What an evaluation reads and writes.

`load_evaluation_cases` makes a cohort of whatever the user gives. An array, a cohort, a build and a build's folder are
already in correspondence. Anything else is read and registered, as for a build.

An evaluation writes `evaluation.csv`, `tradeoff.csv`, `report.html`, and `evaluation.json` from which it can be read
back. In a build's folder these go into `evaluation/`, so that they never replace the build's own files.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from shapemc.analysis.evaluation import Evaluation, Score, TradeOff
from shapemc.cases.build_folder import REPORT_NAME, is_build_folder, read_build
from shapemc.cases.cache import ResultCache
from shapemc.cases.case_views import make_case_views
from shapemc.cases.contours import contour_notes
from shapemc.cases.correspondence import CohortOptions, establish_correspondence
from shapemc.cases.quality import review_cohort, skipped_case_notes
from shapemc.cases.sources import find_cases, input_paths, names_for
from shapemc.errors import InputError
from shapemc.geometry.affine import Align
from shapemc.io.files import FilePath, atomic_write, expand_home, paths_among
from shapemc.io.tables import write_table
from shapemc.models.cohort import Cohort
from shapemc.models.learn import training_set
from shapemc.models.model import Model
from shapemc.report.case_view import CaseView, views_of_cohort
from shapemc.report.page import write_report

RECORD_NAME = "evaluation.json"

# The other options say how to read or register cases, so they cannot apply to cases that are in correspondence.
OPTIONS_FOR_ANY_CASES = ("exclude", "skip_bad", "allow_repeats", "jobs", "executor", "progress")


@dataclass(frozen=True, eq=False)
class EvaluationCases:
    """The cases of an evaluation.

    Attributes:
        cohort: the cases in correspondence.
        align: the pose that their build removed, if they come from one.
        quality_rows: their rows of `cases.csv`, if they were ever reviewed.
        notes: sentences for the user about files and cases that were left out.
        paths: the input files, which no result may overwrite.
        views: what the report shows of each case, if the cases were read from their files.
    """

    cohort: Cohort
    align: Align | None = None
    quality_rows: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    paths: set[Path] = field(default_factory=set)
    views: Sequence[CaseView] = ()


def load_evaluation_cases(data: Any, options: CohortOptions, cache: ResultCache) -> EvaluationCases:
    """Return the cases of the `data` that `shapemc.evaluate` was given."""
    cases = cases_in_correspondence(data)
    if cases is None:
        return _register_cases(data, options, cache)
    for name, default in vars(CohortOptions()).items():
        if name not in OPTIONS_FOR_ANY_CASES and not np.array_equal(getattr(options, name), default):
            raise InputError(f"These cases are already in correspondence, so {name} cannot apply. Leave it out.")
    return _without_excluded(cases, options.exclude)


def cases_in_correspondence(data: Any) -> EvaluationCases | None:
    """Return the cases of a cohort, a build, an array or a build's folder, and None for any other data."""
    if isinstance(data, Cohort):
        return EvaluationCases(data)
    if isinstance(getattr(data, "cohort", None), Cohort):  # the result of a shape or motion build
        return EvaluationCases(data.cohort, data.model.align, [row.columns() for row in data.quality])

    entries = data if isinstance(data, list | tuple) else [data]
    if entries and all(isinstance(entry, np.ndarray | list | tuple) for entry in entries):
        samples, domain = training_set(data, None, None, None)
        observed = ~np.isnan(samples[..., 0])
        return EvaluationCases(Cohort(tuple(names_for(list(samples))), samples, observed, domain))

    if len(entries) == 1 and isinstance(entries[0], str | PathLike):
        path = expand_home(entries[0])
        if path.suffix == ".shapemc":
            raise InputError(f"{path}: A model file holds no cases. Give the folder of its build.")
        if is_build_folder(path):
            build = read_build(path)
            return EvaluationCases(build.cohort, build.model.align, build.quality_rows)
    return None


def _register_cases(inputs: Any, options: CohortOptions, cache: ResultCache) -> EvaluationCases:
    sources, notes = find_cases(inputs, options.exclude, options.anonymize)
    correspondence = establish_correspondence(sources, options, cache)
    cohort, quality = review_cohort(correspondence, options)
    return EvaluationCases(
        cohort,
        quality_rows=[row.columns() for row in quality],
        notes=notes + contour_notes(correspondence.cases) + skipped_case_notes(quality),
        paths=input_paths(sources) | set(paths_among(options.template, options.fields)),
        views=make_case_views(correspondence, quality, options),
    )


def _without_excluded(cases: EvaluationCases, exclude: Iterable[str]) -> EvaluationCases:
    cohort = cases.cohort
    excluded = {exclude} if isinstance(exclude, str) else set(exclude)
    unknown = excluded - set(cohort.names)
    if unknown:
        raise InputError(f"Cannot exclude {unknown.pop()}: there is no such case. Use a name from cases.csv.")
    indices = [index for index, name in enumerate(cohort.names) if name not in excluded]
    names = tuple(cohort.names[index] for index in indices)
    return replace(
        cases,
        cohort=Cohort(names, cohort.shapes[indices], cohort.observed[indices], cohort.domain),
        quality_rows=[row for row in cases.quality_rows if row["case"] not in excluded],
    )


def evaluation_folder(out: FilePath) -> Path:
    """Return the folder in which `shapemc.evaluate` writes its results.

    Args:
        out: the output folder that is given to `shapemc.evaluate`.

    Returns:
        The absolute path of `out` or, if that holds a build, of its subfolder `evaluation`.

    Example:
        >>> shapemc.evaluation_folder("out").name
        'evaluation'
    """
    folder = expand_home(out).absolute()
    return folder / "evaluation" if is_build_folder(folder) else folder


def write_evaluation(folder: Path, evaluation: Evaluation, model: Model, cases: EvaluationCases) -> None:
    """Write the evaluation's files. The report shows `model`, which was learned from all the cases."""
    record = asdict(replace(evaluation, notes=()))  # the notes may name paths
    write_table(folder / "evaluation.csv", record["scores"])
    write_table(folder / "tradeoff.csv", record["tradeoff"])
    with atomic_write(folder / RECORD_NAME) as draft:
        draft.write_text(json.dumps(record), encoding="utf-8")
    views = cases.views or views_of_cohort(cases.cohort)
    write_report(folder / REPORT_NAME, model, views, cases.quality_rows, evaluation)


def is_evaluation(source: object) -> bool:
    """Return whether this is an evaluation, or a folder that holds one and no build."""
    if isinstance(source, str | PathLike):
        return (expand_home(source) / RECORD_NAME).is_file() and not is_build_folder(source)
    return isinstance(source, Evaluation)


def read_evaluation(out: FilePath) -> Evaluation:
    """Return the evaluation that was written with this output folder, without its notes."""
    path = evaluation_folder(out) / RECORD_NAME
    if not path.is_file():  # the evaluation may be older than a build in the same folder
        path = expand_home(out) / RECORD_NAME
    if not path.is_file():
        raise InputError(f"{out}: There is no evaluation here. Run shapemc evaluate with this output folder.")
    try:
        record = json.loads(path.read_bytes())
        scores = tuple(Score(**row) for row in record["scores"])
        tradeoff = tuple(TradeOff(**row) for row in record["tradeoff"])
        return Evaluation(scores, tradeoff, record["cases"], record["draws"], record["unit"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: This is damaged ({error}). Evaluate again.") from error
