"""The cases of an evaluation, from whatever holds them: an array, a cohort, an earlier build, or files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.errors import InputError
from shapemc.geometry.alignment import Align
from shapemc.geometry.spaces import MIRROR
from shapemc.io.files import ending, expanded, visible_files
from shapemc.io.meshes import read_mesh_with_data
from shapemc.io.models import MODEL_NAME, load
from shapemc.io.tables import read_table
from shapemc.models.cohort import Cohort
from shapemc.models.model import Model
from shapemc.models.training import training_set
from shapemc.workflows.correspondence import establish
from shapemc.workflows.options import Options
from shapemc.workflows.quality import assess
from shapemc.workflows.screening import screen
from shapemc.workflows.sources import gather
from shapemc.workflows.store import Store

_ALWAYS_APPLY = ("exclude", "skip_bad", "jobs", "executor", "progress")


@dataclass(frozen=True, eq=False)
class Subjects:
    """A cohort, the pose to remove from it by default, its rows of `cases.csv`, and the files that it came from."""

    cohort: Cohort
    align: Align | None = None
    quality: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    paths: set[Path] = field(default_factory=set)


def subjects_of(data: Any, options: Options, store: Store, *layout: Any) -> Subjects:
    """`layout` is the faces, parts and positions, as `learn` takes them."""
    found = _in_correspondence(data, options) or _registered(data, options, store)
    domain = training_set(found.cohort, *layout)[1]
    align = found.align or ("rigid" if domain.holds_coordinates(found.cohort.shapes.shape[2]) else "none")
    return replace(found, cohort=replace(found.cohort, domain=domain), align=align)


def _registered(inputs: Any, options: Options, store: Store) -> Subjects:
    sources, notes = gather(inputs, options.exclude, options.anonymize)
    found = establish(sources, options, store)
    notes += [f"Skipped {name}: {cause}" for name, cause in found.intake.skipped.items()]
    paths = {source.data.resolve() for source in sources if isinstance(source.data, Path)}
    screening = screen(found, options)
    return Subjects(screening.cohort, None, [asdict(row) for row in assess(found, screening)], notes, paths)


def _in_correspondence(data: Any, options: Options) -> Subjects | None:
    items = data if isinstance(data, list | tuple) else [data]
    path = expanded(items[0]) if len(items) == 1 and isinstance(items[0], str | PathLike) else None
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
    for name, default in vars(Options()).items():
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
        [path for path in visible_files(folder / kind) if ending(path) == ".vtp"] if (folder / kind).is_dir() else []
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
