"""From patients' breaths to a population's motion model."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from shapemc.blas import one_blas_thread
from shapemc.errors import InputError
from shapemc.geometry.spaces import Space
from shapemc.io.files import FilePath
from shapemc.io.models import MODEL_NAME
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_field
from shapemc.models.cohort import Cohort
from shapemc.models.learn import checked_settings, learn
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.report.page import write_report
from shapemc.workflows.correspondence import establish
from shapemc.workflows.intake import check_usable
from shapemc.workflows.motion.cohort import SPACING, checked_spacing, motion_cohort
from shapemc.workflows.motion.measure import Measured, lungs_source, measure
from shapemc.workflows.motion.register import lung_reading
from shapemc.workflows.motion.table import MotionCases, read_cases
from shapemc.workflows.options import Options
from shapemc.workflows.output import claimed
from shapemc.workflows.runner import running
from shapemc.workflows.selection import Labels, StructureNames
from shapemc.workflows.sources import gather

_ATLAS_POINTS = 1000  # on each lung; motion is far smoother than shape
_MOST_MODES = 120  # by default
_LOOSE = 2.5  # mm


@dataclass(frozen=True)
class MotionQuality:
    """A row of `cases.csv`. The status is "ok", "check" or "skipped"; lengths are means."""

    case: str
    status: str
    notes: str = ""
    source: str = ""
    inhale_litres: float = np.nan
    tidal_litres: float = np.nan
    motion_mm: float = np.nan
    surface_gap_mm: float = np.nan
    landmark_error_mm: float = np.nan


@dataclass(frozen=True, eq=False)
class MotionBuild:
    """What `build` made: the model, the cases' vectors in the atlas, each case's quality, and notes for the user."""

    model: Model
    cohort: Cohort
    quality: list[MotionQuality]
    notes: list[str]
    folder: Path


@one_blas_thread()
def build(
    cases: MotionCases,
    out: FilePath,
    *,
    method: str = "local",
    rank: int | None = None,
    seed: int = 0,
    spacing: float = SPACING,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    exclude: Iterable[str] = (),
    skip_bad: bool = False,
    anonymize: bool = False,
    jobs: int | None = None,
    progress: Progress = silent,
) -> MotionBuild:
    """Build a model of the motion from inhale to exhale, and write it to the folder `out`.

    `cases` is a CSV table whose columns are the fields of `MotionCase`, or a list of such cases or of mappings.
    `spacing` is the mm between the model's vectors. The other keywords are those of `shapemc.build`, with both lungs
    by default. Run it again on the same folder, and it registers only what has changed.

    Example:
        >>> model = shapemc.motion.build("cases.csv", "out").model
    """
    checked_settings(method, rank, None, seed, 1, 1)
    checked_spacing(spacing)
    reading = lung_reading(structure, labels, space)
    listed, notes = read_cases(cases)
    inputs = {path.resolve() for case in listed for path in case.paths}
    if isinstance(cases, str | PathLike):
        inputs.add(Path(cases).expanduser().resolve())
    if (clash := (Path(out).expanduser() / "cases.csv").resolve()) in inputs:
        raise InputError(f"The input {clash} would be overwritten. Build into another folder.")
    named, excluded = gather({case.case: case for case in listed}, exclude, anonymize)
    with claimed(out) as output, running(jobs, None, progress) as runner:
        results = runner.map("Measuring motion", partial(measure, reading, output.store), [s.data for s in named])
        faults = {s.name: str(r) for s, r in zip(named, results, strict=True) if isinstance(r, InputError)}
        check_usable(list(faults.values()), len(named), skip_bad=skip_bad)
        measured = {s.name: r for s, r in zip(named, results, strict=True) if isinstance(r, Measured)}
        sources = [lungs_source(s.name, s.data.inhale, s.data.mask) for s in named if s.name in measured]
        options = Options(
            structure=reading.selection.names,
            labels=reading.selection.labels or None,
            points=_ATLAS_POINTS,
            space=space,
            skip_bad=skip_bad,
            jobs=jobs,
            progress=progress,
        )
        shapes = establish(sources, options, output.store)
        cohort = motion_cohort(shapes.cohort, [measured[name].field for name in shapes.cohort.names], spacing, runner)
        model = learn(cohort, method=method, rank=rank, seed=seed, progress=progress).truncate(rank or _MOST_MODES)
        if method == "pca":  # it fits its own cases exactly, and would claim to know a new one as well
            model = replace(model, noise=model.noise + _unexplained(cohort))
        settings = {**model.settings, "reference": "inhale", "spacing": float(spacing)}
        model = replace(model, basis=model.basis.astype(np.float32), settings=settings)

        causes = {s.name: s.data.unnamed(faults[s.name]) for s in named if s.name in faults}
        quality = [MotionQuality(name, "skipped", cause) for name, cause in (causes | shapes.intake.skipped).items()]
        quality += _assessed({name: measured[name] for name in cohort.names})
        model.save(output.drafts / MODEL_NAME)
        rows = [asdict(row) for row in quality]
        write_table(output.drafts / "cases.csv", rows)
        write_report(output.drafts / "report.html", model, cohort.names, rows)
        for name in cohort.names:
            path = output.drafts / "fields" / f"{name}.nrrd"
            write_field(measured[name].field, path, "modeling", "ShapeMC: moves points from inhale to exhale")
        notes += excluded + output.publish(inputs, "motion")
    return MotionBuild(model, cohort, quality, notes, output.folder)


def _unexplained(cohort: Cohort) -> float:
    """The variance of each value of a case about its nearest mix of the other cases."""
    cases = cohort.shapes.reshape(len(cohort), -1)
    differences = (np.delete(cases, index, axis=0) - case for index, case in enumerate(cases))
    misses = [d[0] - np.linalg.lstsq((d[1:] - d[0]).T, d[0])[0] @ (d[1:] - d[0]) for d in differences]
    return float(np.mean(np.square(misses)))


def _assessed(measured: dict[str, Measured]) -> list[MotionQuality]:
    """The doubtful cases first."""
    usual, rows = np.median([case.motion for case in measured.values()]), []
    for name, case in measured.items():
        doubts = {
            f"The phases' surfaces stay {case.surface_gap:.1f} mm apart.": case.surface_gap > _LOOSE,
            f"The field misses the landmarks by {case.landmark_error:.1f} mm.": case.landmark_error > _LOOSE,
            f"It moves {case.motion / usual:.2g} times as far as is usual here."
            + " Is its field in voxels?" * (case.source == "field"): not 0.5 < case.motion / usual < 2.2,
        }
        notes = " ".join(doubt for doubt, holds in doubts.items() if holds)
        figures = np.round([case.litres, case.tidal_volume, case.motion, case.surface_gap, case.landmark_error], 2)
        rows.append(MotionQuality(name, "check" if notes else "ok", notes, case.source, *figures.tolist()))
    return sorted(rows, key=lambda row: row.status)
