"""Results out: shapes, modes, scores and synthetic cohorts, and other programs' formats."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.alignment import fit_pose
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, check_distinct, ending
from shapemc.io.meshes import read_mesh, write_mesh
from shapemc.io.models import shape_model
from shapemc.io.points import in_3d
from shapemc.io.shapes import SHAPE_FORMATS, write_shape
from shapemc.io.shapeworks import write_project
from shapemc.io.statismo import write_statismo
from shapemc.io.tables import read_table, write_table
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.workflows.score_tables import joined_to, score_rows, variance_rows

_MOST_SAMPLES = 100_000


def export(
    source: Model | FilePath,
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
    - `.swproj`: a build's cases, as a ShapeWorks project;
    - none, so a folder: the mean and the first `modes` at ± `deviations` as files of `format`, `variances.csv`, and
      a build's `scores.csv` with the columns of the table `join`, whose `case` column names the cases.

    `spacing` is that of label maps, in mm. Returns the files written.

    Example:
        >>> shapemc.export("out", "deep.stl", coefficients=[2.0])
    """
    model, kind, path = shape_model(source), ending(out), Path(out)
    check_distinct(out, source, join)
    if coefficients is not None and kind not in SHAPE_FORMATS:
        raise InputError(f"{out}: Coefficients give one shape. End the name in one of {', '.join(SHAPE_FORMATS)}.")
    if not kind or path.is_dir():
        return _write_summary(model, source, path, modes, deviations, _ending_of(format), spacing, join)
    if join is not None:
        raise InputError(f"{out}: Joined scores are written to a folder. Give a name with no ending.")
    if kind == ".swproj":
        _write_shapeworks(model, _build_folder(source), path)
    elif kind == ".h5":
        write_statismo(model, path)
    elif kind == ".shapemc":
        model.save(path)
    else:
        write_shape(model.instance(() if coefficients is None else coefficients), model.domain, path, spacing)
    return [path]


def sample(
    source: Model | FilePath,
    out: FilePath,
    count: int = 10,
    *,
    seed: int = 0,
    format: str = "vtp",
    spacing: float | None = None,
    progress: Progress = silent,
) -> list[Path]:
    """Write random shapes as files of `format` in the folder `out`, and their coefficients. Returns the shapes' files.

    Example:
        >>> shapemc.sample("out/model.shapemc", "synthetic", 100, seed=1, format="nii.gz")
    """
    model, kind = shape_model(source), _ending_of(format)
    if not 1 <= count <= _MOST_SAMPLES or seed < 0:
        raise InputError(
            f"The count must be from 1 to {_MOST_SAMPLES:,} and the seed at least 0, not {count} and {seed}."
        )
    coefficients = np.random.default_rng(seed).standard_normal((count, model.rank))
    names = [f"synthetic_{seed}_{number:05}" for number in range(1, count + 1)]
    for done, (name, row) in enumerate(zip(names, coefficients, strict=True)):
        progress("Sampling", done, count)
        write_shape(model.instance(row), model.domain, Path(out) / f"{name}{kind}", spacing)
    write_table(Path(out) / f"coefficients_{seed}.csv", score_rows(names, coefficients))
    progress("Sampling", count, count)
    return [Path(out) / f"{name}{kind}" for name in names]


def _write_summary(
    model: Model, source: Any, out: Path, modes: int, deviations: float, kind: str, spacing: float | None, join: Any
) -> list[Path]:
    tables = {"variances.csv": variance_rows(model)}
    if join is not None or _is_build(source):
        scores = read_table(_build_folder(source) / "scores.csv", "case")
        tables["scores.csv"] = scores if join is None else joined_to(scores, join)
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
    aligned = np.stack([fit_pose(points, in_3d(model.mean), model.align)(points) for points in own])
    write_project(path, names, own, aligned, surfaces)


def _is_build(source: Any) -> bool:
    return not isinstance(source, Model) and Path(source).is_dir()


def _build_folder(source: Any) -> Path:
    if not _is_build(source):
        raise InputError("A model file holds no cases or case names. Give the folder of its build.")
    return Path(source)


def _ending_of(format: str) -> str:
    kind = f".{format.lower().lstrip('.')}"
    if kind not in SHAPE_FORMATS:
        raise InputError(f"format must be one of {', '.join(known[1:] for known in SHAPE_FORMATS)}, not {format!r}.")
    return kind
