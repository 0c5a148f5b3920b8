"""Writing a model's shapes, modes, scores and random samples, and converting it for other programs."""

from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.analysis.evaluation import Evaluation
from shapemc.arrays import Floats
from shapemc.cases.build_folder import SCORE_TABLE_NAME, build_files, points_as_learned, read_scores, read_stored_shape
from shapemc.cases.evaluation_files import is_evaluation, read_evaluation
from shapemc.cases.result_files import adding_results
from shapemc.cases.score_tables import Rows, join_user_table, score_rows, variance_rows
from shapemc.errors import InputError
from shapemc.geometry.affine import fit_pose
from shapemc.io.files import (
    FilePath,
    atomic_write,
    check_distinct,
    checked_ending,
    expand_home,
    file_ending,
    paths_among,
)
from shapemc.io.meshes import write_mesh
from shapemc.io.models import load, load_shape_model
from shapemc.io.points import pad_to_3d
from shapemc.io.shapes import SHAPE_FORMATS, write_shape
from shapemc.io.shapeworks import write_project
from shapemc.io.statismo import write_statismo
from shapemc.io.tables import write_table
from shapemc.models.model import Model
from shapemc.parallel import worker_pool
from shapemc.progress import Progress, no_progress
from shapemc.report.charts import evaluation_charts
from shapemc.report.display_geometry import displacement_arrays

FIGURE_FORMATS = (".png", ".pdf", ".svg")
MODEL_FORMATS = (".h5", ".swproj", ".shapemc")
FIGURE_DPI = 300  # what journals commonly ask for
MAX_SAMPLES = 100_000  # a guard against a mistyped count that would fill the disk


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
    """Write a model or an evaluation in another form. The ending of `out` says what to write.

    - A mesh, label map or point file: the shape at `coefficients`.
    - `.h5` or `.shapemc`: the model, for Statismo and Scalismo or for ShapeMC.
    - `.png`, `.pdf` or `.svg`: a figure of the first modes, or of the curves of an evaluation.
    - `.swproj`: the cases of a build, as a ShapeWorks project.
    - No ending, so a folder: the mean, the first modes, `variances.csv`, and a build's `scores.csv`.

    A file of your own that is in the way of a folder's or a project's files is moved to `kept/`, with a warning.

    Args:
        source: a model, its file or its build's folder; or an evaluation or its folder.
        out: the file or folder to write.
        coefficients: (k,) the weights of the first modes, in standard deviations. The default is the mean shape.
        modes: the number of modes in a figure or a folder.
        deviations: the standard deviations at which each mode is shown, on both sides of the mean.
        format: the ending of the shapes' files in a folder.
        spacing: the voxel size of label maps, in mm.
        join: a CSV table whose columns are added to `scores.csv`. Its column `case` names the cases.

    Returns:
        The files that were written.

    Example:
        >>> [path.name for path in shapemc.export("out", "deep.stl", coefficients=[2.0])]
        ['deep.stl']
    """
    ending = file_ending(out)
    path = expand_home(out)
    inputs = _input_files(source, join)
    check_distinct(out, *inputs)
    if not (isinstance(modes, Integral) and modes >= 0 and 0 < deviations < np.inf):
        raise InputError(f"`modes` must be a count and `deviations` above 0, not {modes!r} and {deviations!r}.")
    if coefficients is not None and ending not in SHAPE_FORMATS:
        raise InputError(f"{out}: Coefficients give one shape. End the name in one of {', '.join(SHAPE_FORMATS)}.")
    if coefficients is not None and not np.isfinite(np.asarray(coefficients, float)).all():
        raise InputError(f"`coefficients` must be finite numbers, not {coefficients}.")

    if not ending or path.is_dir():
        model = _shape_model_of(source)
        shapes = _mean_and_modes(model, modes, deviations, _shape_ending(format))
        return _write_folder(model, shapes, _tables_of(model, source, join), path, spacing, inputs)

    if join is not None:
        raise InputError(f"{out}: Joined scores are written to a folder. Give a name with no ending.")
    checked_ending(out, (*SHAPE_FORMATS, *FIGURE_FORMATS, *MODEL_FORMATS))
    if ending in FIGURE_FORMATS:
        _write_figure(source, path, modes, deviations)
        return [path]

    model = _shape_model_of(source)
    if ending == ".swproj":
        _write_shapeworks_project(model, _build_folder_of(source), path, inputs)
    elif ending == ".h5":
        write_statismo(model, path)
    elif ending == ".shapemc":
        model.save(path)
    else:
        shape = model.instance(() if coefficients is None else coefficients)
        write_shape(shape, model.domain, path, spacing, displacement_arrays(model, shape))
    return [path]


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
    """Write a synthetic cohort: random shapes of a model, and a table of their coefficients.

    Args:
        source: a model, its file or its build's folder.
        out: the folder to write to.
        count: the number of shapes.
        seed: the same seed gives the same shapes. It is part of the files' names.
        format: the ending of the shapes' files: that of a mesh, a label map or a point file.
        spacing: the voxel size of label maps, in mm.
        progress: a function of (stage, done, total). It may raise `Cancelled` to stop the work.

    Returns:
        The files of the shapes.

    Example:
        >>> [path.name for path in shapemc.sample("out/model.shapemc", "synthetic", 2, seed=1)]
        ['synthetic_1_00001.vtp', 'synthetic_1_00002.vtp']
    """
    model = load_shape_model(source)
    ending = _shape_ending(format)
    folder = expand_home(out)
    if not (isinstance(count, Integral) and 1 <= count <= MAX_SAMPLES and seed >= 0):
        raise InputError(f"`count` must be from 1 to {MAX_SAMPLES:,} and `seed` at least 0, not {count} and {seed}.")
    coefficients = np.random.default_rng(seed).standard_normal((count, model.rank))
    names = [f"synthetic_{seed}_{number:05}" for number in range(1, count + 1)]

    with adding_results(folder, _input_files(source)) as drafts, worker_pool(None, None, progress) as pool:

        def write_one(index: int) -> None:
            write_shape(model.instance(coefficients[index]), model.domain, drafts / f"{names[index]}{ending}", spacing)

        pool.map("Sampling", write_one, range(count))
        write_table(drafts / f"coefficients_{seed}.csv", score_rows(names, coefficients))
    return [folder / f"{name}{ending}" for name in names]


def _input_files(*sources: object) -> list[Path]:
    """Return the files among the sources. A build's folder stands for the build's files."""
    files = []
    for path in paths_among(*sources):
        files += build_files(path) if path.is_dir() else [path]
    return files


def _shape_model_of(source: Any) -> Model:
    if is_evaluation(source):
        raise InputError(f"An evaluation is exported as a figure. End the name in one of {', '.join(FIGURE_FORMATS)}.")
    return load_shape_model(source)


def _is_folder(source: Any) -> bool:
    return not isinstance(source, Model) and expand_home(source).is_dir()


def _build_folder_of(source: Any) -> Path:
    if not _is_folder(source):
        raise InputError("A model file holds no cases or case names. Give the folder of its build.")
    return expand_home(source)


def _shape_ending(format: str) -> str:
    """Return the file ending for a format such as "vtp" or ".NII.GZ"."""
    ending = "." + format.lower().lstrip(".")
    if ending not in SHAPE_FORMATS:
        formats = ", ".join(known.lstrip(".") for known in SHAPE_FORMATS)
        raise InputError(f"`format` must be one of {formats}, not {format!r}.")
    return ending


def _mean_and_modes(model: Model, modes: int, deviations: float, ending: str) -> dict[str, Floats]:
    """Return the (points, dims) mean and the two extreme shapes of each mode, by the names of their files."""
    shapes = {f"mean{ending}": model.mean}
    for mode in range(1, min(modes, model.rank) + 1):
        for side, weight in (("minus", -deviations), ("plus", deviations)):
            coefficients = np.zeros(mode)
            coefficients[-1] = weight
            shapes[f"mode_{mode}_{side}_{deviations:g}sd{ending}"] = model.instance(coefficients)
    return shapes


def _tables_of(model: Model, source: Any, join: FilePath | None) -> dict[str, Rows]:
    """Return the rows of the variances and, for a build, of the scores, by the names of their files."""
    tables = {"variances.csv": variance_rows(model)}
    if join is not None or _is_folder(source):
        scores = read_scores(_build_folder_of(source))
        tables[SCORE_TABLE_NAME] = scores if join is None else join_user_table(scores, join)
    return tables


def _write_folder(
    model: Model,
    shapes: dict[str, Floats],
    tables: dict[str, Rows],
    folder: Path,
    spacing: float | None,
    inputs: list[Path],
) -> list[Path]:
    with adding_results(folder, inputs) as drafts:
        for name, shape in shapes.items():
            write_shape(shape, model.domain, drafts / name, spacing, displacement_arrays(model, shape))
        for name, rows in tables.items():
            write_table(drafts / name, rows)
    return [folder / name for name in (*shapes, *tables)]


def _write_figure(source: Any, path: Path, modes: int, deviations: float) -> None:
    from shapemc.report.figures import chart_figure, modes_figure  # Slicer has no matplotlib

    if is_evaluation(source):
        evaluation = source if isinstance(source, Evaluation) else read_evaluation(source)
        figure = chart_figure(evaluation_charts(evaluation))
    else:
        figure = modes_figure(load(source), max(modes, 1), deviations)
    with atomic_write(path) as draft:
        figure.savefig(draft, dpi=FIGURE_DPI)


def _write_shapeworks_project(model: Model, build_folder: Path, path: Path, inputs: list[Path]) -> None:
    """Write each case's surface, and its landmarks in its own ("local") and in the model's ("world") coordinates."""
    names = [row["case"] for row in read_scores(build_folder)]
    meshes = [read_stored_shape(build_folder, name) for name in names]
    surface_files = [f"{path.stem}_shapes/{name}.vtk" for name in names]
    world_points = []
    for mesh in meshes:
        points = points_as_learned(mesh, model.domain)
        world_points.append(fit_pose(points, pad_to_3d(model.mean), model.align)(points))
    local_points = np.stack([mesh.points for mesh in meshes])
    with adding_results(path.parent, inputs) as drafts:
        for mesh, surface_file in zip(meshes, surface_files, strict=True):
            write_mesh(mesh, drafts / surface_file)
        write_project(drafts / path.name, names, local_points, np.stack(world_points), surface_files)
