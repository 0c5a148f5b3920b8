"""From patients' breaths to a population's motion model."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from shapemc.cases.build_folder import locked_output
from shapemc.cases.correspondence import CohortOptions, establish_correspondence
from shapemc.cases.sources import find_cases
from shapemc.cases.structures import Labels, StructureNames
from shapemc.cases.validation import check_usable
from shapemc.errors import InputError
from shapemc.geometry.affine import Space
from shapemc.io.files import FilePath
from shapemc.io.meshes import write_mesh
from shapemc.io.models import MODEL_NAME
from shapemc.io.shapes import shape_to_mesh
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_field
from shapemc.models.cohort import Cohort
from shapemc.models.learn import checked_settings
from shapemc.models.model import Model
from shapemc.motion.cases import Measured, MotionCases, lungs_source, measure, read_cases
from shapemc.motion.learning import SPACING, checked_spacing, learn_motion, motion_cohort
from shapemc.motion.measuring import TO_EXHALE
from shapemc.motion.phases import lung_reading
from shapemc.parallel import one_blas_thread, worker_pool
from shapemc.progress import Progress, no_progress
from shapemc.report.page import write_report

# The quality of each breath, doubtful ones first: the rows of `cases.csv`.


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


def assess(measured: dict[str, Measured]) -> list[MotionQuality]:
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


# From patients' breaths to a population's motion model.


_ATLAS_POINTS = 1000  # on each lung; motion is far smoother than shape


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
    progress: Progress = no_progress,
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
    named, excluded = find_cases({case.case: case for case in listed}, exclude, anonymize)
    with locked_output(out) as output, worker_pool(jobs, None, progress) as runner:
        results = runner.map("Measuring motion", partial(measure, reading, output.store), [s.data for s in named])
        faults = {s.name: str(r) for s, r in zip(named, results, strict=True) if isinstance(r, InputError)}
        check_usable(list(faults.values()), len(named), skip_bad=skip_bad)
        measured = {s.name: r for s, r in zip(named, results, strict=True) if isinstance(r, Measured)}
        sources = [lungs_source(name, motion.case.inhale, motion.case.mask) for name, motion in measured.items()]
        options = CohortOptions(
            structure=reading.selection.names,
            labels=reading.selection.labels or None,
            points=_ATLAS_POINTS,
            space=space,
            skip_bad=skip_bad,
            jobs=jobs,
            progress=progress,
        )
        shapes = establish_correspondence(sources, options, output.store)
        cohort = motion_cohort(shapes.cohort, [measured[name].field for name in shapes.cohort.names], spacing, runner)
        detail = float(np.median([measured[name].detail for name in cohort.names]))
        model = learn_motion(cohort, detail, spacing, runner, method=method, rank=rank, seed=seed)

        causes = {s.name: s.data.unnamed(faults[s.name]) for s in named if s.name in faults}
        quality = [MotionQuality(name, "skipped", cause) for name, cause in (causes | shapes.intake.skipped).items()]
        quality += assess({name: measured[name] for name in cohort.names})
        model.save(output.drafts / MODEL_NAME)
        rows = [asdict(row) for row in quality]
        write_table(output.drafts / "cases.csv", rows)
        write_report(output.drafts / "report.html", model, cohort.names, rows)
        _write_cases(cohort, measured, output.drafts)
        notes += excluded + output.publish(inputs, "motion")
    return MotionBuild(model, cohort, quality, notes, output.folder)


def _write_cases(cohort: Cohort, measured: dict[str, Measured], folder: Path) -> None:
    assert cohort.domain.positions is not None
    nodes = shape_to_mesh(cohort.domain.positions, cohort.domain)
    for name, vectors, observed in zip(cohort.names, cohort.shapes, cohort.observed, strict=True):
        write_field(measured[name].field, folder / "fields" / f"{name}.nrrd", "modeling", TO_EXHALE)
        write_mesh(nodes, folder / "vectors" / f"{name}.vtp", {"displacement": vectors, "observed": observed})
