"""Synthetic cohorts: a model's random shapes, as files."""

from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.analysis.evaluation import Evaluation
from shapemc.arrays import Floats
from shapemc.cases.score_tables import join_user_table, score_rows, variance_rows
from shapemc.errors import InputError
from shapemc.geometry.affine import fit_pose
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, atomic_write, check_distinct, checked_ending, expand_home, file_ending
from shapemc.io.meshes import read_mesh, write_mesh
from shapemc.io.models import load, load_shape_model
from shapemc.io.points import pad_to_3d
from shapemc.io.shapes import SHAPE_FORMATS, write_shape
from shapemc.io.shapeworks import write_project
from shapemc.io.statismo import write_statismo
from shapemc.io.tables import read_table, write_table
from shapemc.models.model import Model
from shapemc.parallel import worker_pool
from shapemc.progress import Progress, no_progress
from shapemc.report.charts import evaluation_charts
from shapemc.workflows.evaluate import is_evaluation, load_evaluation

# Results out: shapes, modes, scores and synthetic cohorts, and other programs' formats.


FIGURE_FORMATS = (".png", ".pdf", ".svg")


def export(
    source: Model | Evaluation | FilePath,
    out: FilePath,
    *,
    coefficients: ArrayLike | None = None,
    modes: int = 3,
    deviations: float = 2.0,
    format: str = "vtp",
    spacing: float | None = None,
    join: FilePath | None = None,
) -> list[Path]:
    """Write a model, given as itself, its file or its build's folder. The ending of `out` says what to write.

    - a mesh, label map or point file: the shape at `coefficients`, by default the mean;
    - `.h5` or `.shapemc`: the model, for Statismo and Scalismo or for ShapeMC;
    - `.png`, `.pdf` or `.svg`: a figure of the first `modes` at ± `deviations`, or of the curves if `source` is an
      evaluation or its folder;
    - `.swproj`: a build's cases, as a ShapeWorks project;
    - none, so a folder: the mean and the first `modes` at ± `deviations` as files of `format`, `variances.csv`, and
      a build's `scores.csv` with the columns of the table `join`, whose `case` column names the cases.

    `spacing` is that of label maps, in mm. Returns the files written.

    Example:
        >>> shapemc.export("out", "deep.stl", coefficients=[2.0])
    """
    kind, path = file_ending(out), expand_home(out)
    check_distinct(out, source, join)
    if not (isinstance(modes, Integral) and modes >= 0 and 0 < deviations < np.inf):
        raise InputError(f"`modes` must be a count and `deviations` above 0, not {modes!r} and {deviations!r}.")
    if coefficients is not None and kind not in SHAPE_FORMATS:
        raise InputError(f"{out}: Coefficients give one shape. End the name in one of {', '.join(SHAPE_FORMATS)}.")
    if not kind or path.is_dir():
        return _write_summary(_shapes_of(source), source, path, modes, deviations, shape_ending(format), spacing, join)
    if join is not None:
        raise InputError(f"{out}: Joined scores are written to a folder. Give a name with no ending.")
    if checked_ending(out, (*SHAPE_FORMATS, *FIGURE_FORMATS, ".h5", ".swproj", ".shapemc")) in FIGURE_FORMATS:
        _write_figure(source, path, modes, deviations)
        return [path]
    model = _shapes_of(source)
    if kind == ".swproj":
        _write_shapeworks(model, _build_folder(source), path)
    elif kind == ".h5":
        write_statismo(model, path)
    elif kind == ".shapemc":
        model.save(path)
    else:
        write_shape(model.instance(() if coefficients is None else coefficients), model.domain, path, spacing)
    return [path]


def _write_figure(source: Any, path: Path, modes: int, deviations: float) -> None:
    from shapemc.report.figures import chart_figure, modes_figure  # Slicer has no matplotlib

    if is_evaluation(source):
        figure = chart_figure(evaluation_charts(load_evaluation(source)))
    else:
        figure = modes_figure(load(source), max(modes, 1), deviations)
    with atomic_write(path) as draft:
        figure.savefig(draft, dpi=300)


def _shapes_of(source: Any) -> Model:
    if is_evaluation(source):
        raise InputError(f"An evaluation is exported as a figure. End the name in one of {', '.join(FIGURE_FORMATS)}.")
    return load_shape_model(source)


def _write_summary(
    model: Model, source: Any, out: Path, modes: int, deviations: float, kind: str, spacing: float | None, join: Any
) -> list[Path]:
    tables = {"variances.csv": variance_rows(model)}
    if join is not None or _is_build(source):
        scores = read_table(_build_folder(source) / "scores.csv", "case")
        tables["scores.csv"] = scores if join is None else join_user_table(scores, join)
    shapes: dict[str, Floats] = {f"mean{kind}": model.mean}
    for mode in range(min(modes, model.rank)):
        for word, sign in (("minus", -1), ("plus", 1)):
            shapes[f"mode_{mode + 1}_{word}_{deviations:g}sd{kind}"] = model.instance([0] * mode + [sign * deviations])
    for name in tables:
        check_distinct(out / name, join)
    for name, shape in shapes.items():
        write_shape(shape, model.domain, out / name, spacing)
    for name, rows in tables.items():
        write_table(out / name, rows)
    return [out / name for name in (*shapes, *tables)]


def _write_shapeworks(model: Model, folder: Path, path: Path) -> None:
    names = [row["case"] for row in read_table(folder / "scores.csv", "case")]
    meshes: list[Mesh] = [read_mesh(folder / "shapes" / f"{name}.vtp") for name in names]
    surfaces = [f"{path.stem}_shapes/{name}.vtk" for name in names]
    for mesh, surface in zip(meshes, surfaces, strict=True):
        write_mesh(mesh, path.parent / surface)
    own = np.stack([mesh.points for mesh in meshes])
    aligned = np.stack([fit_pose(points, pad_to_3d(model.mean), model.align)(points) for points in own])
    write_project(path, names, own, aligned, surfaces)


def _is_build(source: Any) -> bool:
    return not isinstance(source, Model) and expand_home(source).is_dir()


def _build_folder(source: Any) -> Path:
    if not _is_build(source):
        raise InputError("A model file holds no cases or case names. Give the folder of its build.")
    return expand_home(source)


def shape_ending(format: str) -> str:
    kind = f".{format.lower().lstrip('.')}"
    if kind not in SHAPE_FORMATS:
        raise InputError(f"`format` must be one of {', '.join(known[1:] for known in SHAPE_FORMATS)}, not {format!r}.")
    return kind


# Synthetic cohorts: a model's random shapes, as files.


_MOST_SAMPLES = 100_000


def sample(
    source: Model | FilePath,
    out: FilePath,
    count: int = 10,
    *,
    seed: int = 0,
    format: str = "vtp",
    spacing: float | None = None,
    progress: Progress = no_progress,
) -> list[Path]:
    """Write random shapes as files of `format` in the folder `out`, and their coefficients. Returns the shapes' files.

    Example:
        >>> shapemc.sample("out/model.shapemc", "synthetic", 100, seed=1, format="nii.gz")
    """
    model, kind, folder = load_shape_model(source), shape_ending(format), expand_home(out)
    if not (isinstance(count, Integral) and 1 <= count <= _MOST_SAMPLES and seed >= 0):
        raise InputError(f"`count` must be from 1 to {_MOST_SAMPLES:,} and `seed` at least 0, not {count} and {seed}.")
    coefficients = np.random.default_rng(seed).standard_normal((count, model.rank))
    names = [f"synthetic_{seed}_{number:05}" for number in range(1, count + 1)]
    paths = [folder / f"{name}{kind}" for name in names]

    def write(index: int) -> None:
        write_shape(model.instance(coefficients[index]), model.domain, paths[index], spacing)

    with worker_pool(None, None, progress) as runner:
        runner.map("Sampling", write, range(count))
    write_table(folder / f"coefficients_{seed}.csv", score_rows(names, coefficients))
    return paths
