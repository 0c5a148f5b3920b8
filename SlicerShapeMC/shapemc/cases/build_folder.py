"""Writing and reading the folder of a build, of shape or of motion.

    model.shapemc       the model
    report.html         the model in 3D, with the quality table
    cases.csv           each case's quality, worst first
    scores.csv          shape: each case's coefficients
    atlas.vtp           shape: the surface that was deformed onto each case
    shapes/<case>.vtp   shape: the landmarks, in the case's own coordinates
    segmentations/      shape: the lungs that were found in each CT
    transforms/         shape, on request: the deformation from the atlas to each case
    vectors/<case>.vtp  motion: the case's displacements, at the atlas's positions
    .shapemc-work/      the cache, the lock, and the results until all are written

A build holds the folder with `locked_output`, writes its results as drafts with `write_build`, adds any files of its
own to the drafts, and then calls `OutputFolder.publish`. So a build that fails or is stopped loses no earlier result.
Whatever works on a finished build calls `read_build`.
"""

import shutil
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.cases.anonymity import check_no_names_remain
from shapemc.cases.cache import ResultCache
from shapemc.cases.cached_case import CachedCase
from shapemc.cases.correspondence import CaseRegistration
from shapemc.cases.quality import QualityRow
from shapemc.cases.result_files import ResultFiles, check_no_input_among, relative_files
from shapemc.cases.score_tables import score_rows
from shapemc.cases.sources import WORK_FOLDER
from shapemc.errors import InputError
from shapemc.geometry.affine import MIRROR
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, cannot_write_error, expand_home, file_ending, visible_files
from shapemc.io.meshes import read_mesh, read_mesh_with_data, write_mesh
from shapemc.io.models import MODEL_NAME, load
from shapemc.io.shapes import shape_to_mesh, structure_numbers
from shapemc.io.tables import read_table, write_table
from shapemc.io.transforms import write_transform
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.progress import Progress, no_progress
from shapemc.report.case_view import CaseView, views_of_cohort
from shapemc.report.page import write_report

REPORT_NAME = "report.html"
QUALITY_TABLE_NAME = "cases.csv"
SCORE_TABLE_NAME = "scores.csv"
ATLAS_NAME = "atlas.vtp"
CASE_FOLDERS = ("shapes", "segmentations", "transforms", "vectors", "fields")  # These hold a file for each case.


# Writing


def write_build(
    folder: Path,
    model: Model,
    cohort: Cohort,
    quality: Sequence[QualityRow],
    *,
    views: Sequence[CaseView] = (),
    progress: Progress = no_progress,
) -> None:
    """Write the model, the report, the tables, the atlas, and each case's shape or vectors.

    Args:
        folder: usually `OutputFolder.drafts`.
        model: learned from the cohort.
        cohort: the cases' shapes or, for motion, their displacements.
        quality: the rows of `cases.csv`.
        views: what the report shows of each case. A case that was mirrored for the model is reflected back for its
            file. The default is what the cohort gives by itself.
        progress: told of each case that is written.
    """
    domain = cohort.domain
    quality_rows = [row.columns() for row in quality]
    model.save(folder / MODEL_NAME)
    write_table(folder / QUALITY_TABLE_NAME, quality_rows)
    write_report(folder / REPORT_NAME, model, views or views_of_cohort(cohort), quality_rows)
    if domain.kind != "motion":
        assert model.scores is not None
        write_table(folder / SCORE_TABLE_NAME, score_rows(cohort.names, model.scores))
        if domain.atlas is not None:
            write_mesh(shape_to_mesh(domain.atlas, domain), folder / ATLAS_NAME, structure_numbers(domain))

    mirrored = {view.name for view in views if view.is_mirrored}
    for index, name in enumerate(cohort.names):
        progress("Writing", index, len(cohort))
        # One case is saved at a time, so that the user can cancel between them.
        one_case = Cohort((name,), cohort.shapes[[index]], cohort.observed[[index]], domain)
        one_case.save(_samples_folder(folder, domain), mirrored=mirrored)
    progress("Writing", len(cohort), len(cohort))


def _samples_folder(folder: Path, domain: Domain) -> Path:
    return folder / ("vectors" if domain.kind == "motion" else "shapes")


def write_segmentations(folder: Path, cases: Sequence[CachedCase]) -> None:
    """Copy from the cache the lungs that were found in each case that is a CT."""
    for case in cases:
        if case.summary.is_from_ct:
            (folder / "segmentations").mkdir(exist_ok=True)
            shutil.copyfile(case.segmentation_path, folder / "segmentations" / f"{case.name}.seg.nrrd")


def write_transforms(folder: Path, cohort: Cohort, progress: Progress) -> None:
    """Write the deformation from the atlas to each case that ShapeMC registered, as an ITK transform."""
    for index, deformation in enumerate(cohort.deformations):
        if isinstance(deformation, CaseRegistration):
            write_transform(deformation.deformation(), folder / "transforms" / f"{cohort.names[index]}.h5")
        progress("Writing transforms", index + 1, len(cohort))


# Reading


@dataclass(frozen=True, eq=False)
class StoredBuild:
    """A build as its folder holds it.

    Attributes:
        model: the model.
        cohort: the cases, in the order of their file names. It has no deformations.
        quality_rows: the rows of `cases.csv`, as text. There are none if that file was deleted.
    """

    model: Model
    cohort: Cohort
    quality_rows: list[dict[str, str]]


def is_build_folder(path: FilePath) -> bool:
    """Return whether a path is the folder of a shape or motion build.

    Args:
        path: any path. It need not exist.

    Example:
        >>> shapemc.is_build_folder("out"), shapemc.is_build_folder("scans")
        (True, False)
    """
    return (expand_home(path) / MODEL_NAME).is_file()


def read_build(folder: FilePath, *, as_learned: bool = True) -> StoredBuild:
    """Return the model, the cohort and the quality table of a shape or motion build.

    Without `as_learned`, a case that the build mirrored stays on its own side.
    """
    folder = expand_home(folder)
    model = load(folder / MODEL_NAME)
    samples_folder = _samples_folder(folder, model.domain)
    files = visible_files(samples_folder) if samples_folder.is_dir() else []
    paths = [path for path in files if file_ending(path) == ".vtp"]
    quality_path = folder / QUALITY_TABLE_NAME
    quality_rows = read_table(quality_path, "case") if quality_path.is_file() else []
    if model.scores is not None and len(paths) > len(model.scores):
        # The folder also holds files of the user's, or of an earlier build whose manifest was deleted.
        learned_names = {row["case"] for row in quality_rows if row.get("status") != "skipped"}
        paths = [path for path in paths if path.stem in learned_names]
    if model.scores is None or len(paths) != len(model.scores):
        raise InputError(f"{folder}: {samples_folder.name}/ does not hold the model's cases. Build again.")

    samples, observed = zip(*(_read_sample(path, model, as_learned) for path in paths), strict=True)
    names = tuple(path.stem for path in paths)
    cohort = Cohort(names, np.stack(samples), np.stack(observed), model.domain)
    return StoredBuild(model, cohort, quality_rows)


def _read_sample(path: Path, model: Model, as_learned: bool) -> tuple[Floats, Bools]:
    """Return the (points, dims) values and the (points,) observed flags of one file that `Cohort.save` wrote."""
    mesh, point_data = read_mesh_with_data(path)
    points = points_as_learned(mesh, model.domain) if as_learned else mesh.points
    values = point_data.get("displacement") if model.domain.kind == "motion" else points
    if values is None or "observed" not in point_data or len(values) != len(model.mean):
        raise InputError(f"{path}: This is damaged, or was changed since the build. Build again.")
    return values[:, : model.mean.shape[1]], point_data["observed"] > 0


def points_as_learned(shape: Mesh, domain: Domain) -> Floats:
    """Return the (points, 3) points of a stored shape, reflected if the build mirrored it. Its faces tell which."""
    is_mirrored = domain.faces is not None and np.array_equal(shape.faces, domain.faces[:, ::-1])
    return MIRROR(shape.points) if is_mirrored else shape.points


def build_files(folder: Path) -> list[Path]:
    """Return the files that make up a shape or motion build. A command that reads the build never overwrites them."""
    paths = [folder / name for name in (MODEL_NAME, REPORT_NAME, QUALITY_TABLE_NAME, SCORE_TABLE_NAME, ATLAS_NAME)]
    for name in CASE_FOLDERS:
        paths += (folder / name).glob("*")
    return paths


def read_scores(folder: Path) -> list[dict[str, str]]:
    """Return the rows of a shape build's `scores.csv`, as text."""
    return read_table(folder / SCORE_TABLE_NAME, "case")


def read_stored_shape(folder: Path, name: str) -> Mesh:
    """Return the landmarks of one case of a shape build, in that case's own LPS mm."""
    return read_mesh(folder / "shapes" / f"{name}.vtp")


# One job at a time in a folder, and no earlier result lost


@dataclass(frozen=True)
class OutputFolder:
    """A folder of results. They are written under `drafts`, and `publish` moves them into place together."""

    folder: Path

    @property
    def cache(self) -> ResultCache:
        return ResultCache(self.folder / WORK_FOLDER)

    @property
    def drafts(self) -> Path:
        return self.cache.folder / "drafts"

    def check_anonymous(self, case_names: Iterable[str], inputs: Collection[Path], job: str = "build") -> None:
        """Refuse the folder if a result that names a case would remain in it. `case_names` are the real names."""
        check_no_names_remain(self.folder, case_names, replaced=self._results(job).deletable(inputs))

    def publish(self, inputs: set[Path], job: str = "build", *, reproduced_inputs: Collection[Path] = ()) -> list[str]:
        """Replace the results of the last job of this kind by the drafts, and return notes for the user.

        The cache then keeps only what this job used, so that nothing of a removed case stays in it.

        Args:
            inputs: the files and folders of the cases. No result may take their place.
            job: the kind of job. Each kind has its own manifest (see `result_files`).
            reproduced_inputs: further inputs, which a result may replace if it has the same content. A build that takes
                its own atlas as the template writes that atlas again.
        """
        check_no_input_among([self.folder / name for name in relative_files(self.drafts)], inputs)
        notes = self._results(job).publish(self.drafts, {*inputs, *reproduced_inputs}, delete_others=True)
        self.cache.delete_unused()
        return notes

    def _results(self, job: str) -> ResultFiles:
        return ResultFiles(self.folder, self.cache.folder / f"{job}-files.json")


@contextmanager
def locked_output(folder: FilePath) -> Iterator[OutputFolder]:
    """Create the folder, and keep other jobs out of it. Drafts that were not published are deleted at the end."""
    output = OutputFolder(expand_home(folder).absolute())
    try:
        output.cache.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write_error(folder, error) from error
    # SQLite has the standard library's only file lock that works on every system. It ends with its process.
    with closing(sqlite3.connect(output.cache.folder / "lock", timeout=0)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            message = f"{folder}: Another build is using this folder ({error}). Wait, or choose another."
            raise InputError(message) from error
        try:
            _delete_drafts(output)  # those of a job that was killed
            output.cache.start_recording_use()
            yield output
        finally:
            _delete_drafts(output)


def _delete_drafts(output: OutputFolder) -> None:
    shutil.rmtree(output.drafts, ignore_errors=True)
    shutil.rmtree(output.cache.used_keys_folder, ignore_errors=True)
    for unfinished_file in output.cache.folder.glob(".draft-*"):
        unfinished_file.unlink(missing_ok=True)
