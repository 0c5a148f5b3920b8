"""How well each method models these cases, measured on cases that it never saw."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise, product
from numbers import Integral
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.analysis.evaluation import (
    FOLDS,
    Evaluation,
    Score,
    TradeOff,
    Trial,
    default_sizes,
    random_draws,
    score_of,
    tradeoff_of,
    unit_of,
)
from shapemc.arrays import Bools, Floats, Ints
from shapemc.cases.build_folder import locked_output
from shapemc.cases.cache import ResultCache
from shapemc.cases.correspondence import CohortOptions, establish_correspondence
from shapemc.cases.quality import assess, screen_cohort
from shapemc.cases.sources import find_cases
from shapemc.errors import InputError
from shapemc.geometry.affine import MIRROR, Align, fit_pose
from shapemc.io.files import FilePath, expand_home, file_ending, visible_files
from shapemc.io.meshes import read_mesh_with_data
from shapemc.io.models import MODEL_NAME, load
from shapemc.io.tables import read_table, write_table
from shapemc.models.cohort import Cohort
from shapemc.models.learn import canonical_order, checked_settings, learn, training_set
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread, worker_pool
from shapemc.report.page import write_report

# The cases of an evaluation, from whatever holds them: an array, a cohort, an earlier build, or files.


_ALWAYS_APPLY = ("exclude", "skip_bad", "jobs", "executor", "progress")


@dataclass(frozen=True, eq=False)
class Subjects:
    """A cohort, the pose to remove from it by default, its rows of `cases.csv`, and the files that it came from."""

    cohort: Cohort
    align: Align | None = None
    quality: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    paths: set[Path] = field(default_factory=set)


def subjects_of(data: Any, options: CohortOptions, store: ResultCache, *layout: Any) -> Subjects:
    """`layout` is the faces, parts and positions, as `learn` takes them."""
    found = _in_correspondence(data, options) or _registered(data, options, store)
    domain = training_set(found.cohort, *layout)[1]
    align = found.align or ("rigid" if domain.holds_coordinates(found.cohort.shapes.shape[2]) else "none")
    return replace(found, cohort=replace(found.cohort, domain=domain), align=align)


def _registered(inputs: Any, options: CohortOptions, store: ResultCache) -> Subjects:
    sources, notes = find_cases(inputs, options.exclude, options.anonymize)
    found = establish_correspondence(sources, options, store)
    notes += [f"Skipped {name}: {cause}" for name, cause in found.intake.skipped.items()]
    paths = {source.data.resolve() for source in sources if isinstance(source.data, Path)}
    screening = screen_cohort(found, options)
    return Subjects(screening.cohort, None, [asdict(row) for row in assess(found, screening)], notes, paths)


def _in_correspondence(data: Any, options: CohortOptions) -> Subjects | None:
    items = data if isinstance(data, list | tuple) else [data]
    path = expand_home(items[0]) if len(items) == 1 and isinstance(items[0], str | PathLike) else None
    if path and path.suffix == ".shapemc":
        raise InputError(f"{path}: A model file holds no cases. Give the folder of its build.")
    if isinstance(getattr(data, "cohort", None), Cohort):  # a build, of shape or motion
        found = Subjects(data.cohort, data.model.align, [asdict(row) for row in data.quality])
    elif isinstance(data, Cohort):
        found = Subjects(data)
    elif items and all(isinstance(item, np.ndarray | list | tuple) for item in items):
        samples, domain = training_set(data, None, None, None)
        names = tuple(f"case_{number + 1:03}" for number in range(len(samples)))
        found = Subjects(Cohort(names, samples, ~np.isnan(samples[..., 0]), domain))
    elif path and (path / MODEL_NAME).is_file():
        found = _read_build(path)
    else:
        return None
    for name, default in vars(CohortOptions()).items():
        if name not in _ALWAYS_APPLY and not np.array_equal(getattr(options, name), default):
            raise InputError(f"These cases are already in correspondence, so {name} cannot apply. Leave it out.")
    return _without(found, options.exclude)


def _without(found: Subjects, exclude: Any) -> Subjects:
    cohort, unwanted = found.cohort, {exclude} if isinstance(exclude, str) else set(exclude)
    if unknown := unwanted - set(cohort.names):
        raise InputError(f"Cannot exclude {unknown.pop()}: there is no such case. Use a name from cases.csv.")
    kept = [index for index, name in enumerate(cohort.names) if name not in unwanted]
    return replace(
        found,
        cohort=Cohort(tuple(cohort.names[i] for i in kept), cohort.shapes[kept], cohort.observed[kept], cohort.domain),
        quality=[row for row in found.quality if row["case"] not in unwanted],
    )


def _read_build(folder: Path) -> Subjects:
    model = load(folder / MODEL_NAME)
    kind = "shapes" if model.domain.positions is None else "vectors"
    paths = (
        [path for path in visible_files(folder / kind) if file_ending(path) == ".vtp"]
        if (folder / kind).is_dir()
        else []
    )
    if model.scores is None or len(paths) != len(model.scores):
        raise InputError(f"{folder}: {kind}/ does not hold the model's cases. Build again.")
    samples, observed = zip(*(_read_case(path, model) for path in paths), strict=True)
    cohort = Cohort(tuple(path.stem for path in paths), np.stack(samples), np.stack(observed), model.domain)
    table = folder / "cases.csv"
    return Subjects(cohort, model.align, read_table(table, "case") if table.is_file() else ())


def _read_case(path: Path, model: Model) -> tuple[Floats, Bools]:
    """A shape's points or a breath's vectors, as the model learned them, and which were observed."""
    (mesh, arrays), faces = read_mesh_with_data(path), model.domain.faces
    values = mesh.points if model.domain.positions is None else arrays.get("displacement")
    if values is None or "observed" not in arrays or len(values) != len(model.mean):
        raise InputError(f"{path}: This is damaged, or was changed since the build. Build again.")
    mirrored = faces is not None and np.array_equal(mesh.faces, faces[:, ::-1])  # as the build wrote it back
    return (MIRROR(values) if mirrored else values)[:, : model.mean.shape[1]], arrays["observed"] > 0


# An evaluation's files. They never take the place of a build's, nor a build's of theirs.


_RECORD = "evaluation.json"


def evaluation_folder(out: FilePath) -> Path:
    """Where an evaluation into `out` is written: there, or in `evaluation/` if `out` holds a build."""
    folder = expand_home(out).absolute()
    return folder / "evaluation" if (folder / MODEL_NAME).exists() else folder


def write_evaluation(evaluation: Evaluation, folder: Path) -> None:
    """Write the tables, and the record that `load_evaluation` reads."""
    record = asdict(replace(evaluation, notes=()))  # the notes name paths
    write_table(folder / "evaluation.csv", record["scores"])
    write_table(folder / "tradeoff.csv", record["tradeoff"])
    (folder / _RECORD).write_text(json.dumps(record), encoding="utf-8")


def is_evaluation(source: object) -> bool:
    """Whether this is an evaluation, or a folder that holds one and no build."""
    if not isinstance(source, str | PathLike):
        return isinstance(source, Evaluation)
    return (expand_home(source) / _RECORD).is_file() and not (expand_home(source) / MODEL_NAME).exists()


def load_evaluation(out: Evaluation | FilePath) -> Evaluation:
    """The evaluation that was written to the folder `out`, without its notes.

    Example:
        >>> shapemc.load_evaluation("out").scores
    """
    if isinstance(out, Evaluation):
        return out
    places = (evaluation_folder(out) / _RECORD, expand_home(out) / _RECORD)
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{out}: There is no evaluation here. Run shapemc evaluate with this output folder.")
    try:
        record = json.loads(path.read_bytes())
        scores, tradeoff = (Score(**row) for row in record["scores"]), (TradeOff(**row) for row in record["tradeoff"])
        return Evaluation(tuple(scores), tuple(tradeoff), record["cases"], record["draws"], record["unit"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: This is damaged ({error}). Evaluate again.") from error


# How well each method models these cases, measured on cases that it never saw.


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
    given, methods = CohortOptions(**options), list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    learning: dict[str, Any] = {"rank": rank, "align": align, "seed": seed}
    learning |= {"part_count": part_count, "sparsity": sparsity}
    if not methods:
        raise InputError("There is no method to evaluate. Name at least one, such as 'local'.")
    for method in methods:
        checked_settings(method, **learning)
    wanted = None if sizes is None else _counts("sizes", sizes, 2)
    draws = None if draws is None else _counts("draws", [draws], 1)[0]

    with ExitStack() as stack:
        output = None if out is None else stack.enter_context(locked_output(evaluation_folder(out)))
        store = (
            output.store
            if output
            else ResultCache(Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))))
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
    cohort: Cohort,
    methods: list[str],
    sizes: list[int],
    draws: int | None,
    learning: Mapping[str, Any],
    given: CohortOptions,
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
    with worker_pool(given.jobs, None, given.progress) as runner:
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
