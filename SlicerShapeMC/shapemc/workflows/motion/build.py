"""From patients' breaths to a population's motion model."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from shapemc.blas import one_blas_thread
from shapemc.errors import InputError
from shapemc.geometry.spaces import Space
from shapemc.io.files import FilePath
from shapemc.io.meshes import write_mesh
from shapemc.io.models import MODEL_NAME
from shapemc.io.shapes import mesh_of
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_field
from shapemc.models.cohort import Cohort
from shapemc.models.learn import checked_settings
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.report.page import write_report
from shapemc.workflows.correspondence import establish
from shapemc.workflows.intake import check_usable
from shapemc.workflows.motion.cohort import SPACING, checked_spacing, motion_cohort
from shapemc.workflows.motion.learning import learn_motion
from shapemc.workflows.motion.measure import Measured, lungs_source, measure
from shapemc.workflows.motion.phases import lung_reading
from shapemc.workflows.motion.quality import MotionQuality, assess
from shapemc.workflows.motion.register import TO_EXHALE
from shapemc.workflows.motion.table import MotionCases, read_cases
from shapemc.workflows.options import Options
from shapemc.workflows.output import claimed
from shapemc.workflows.runner import running
from shapemc.workflows.selection import Labels, StructureNames
from shapemc.workflows.sources import gather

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
    nodes = mesh_of(cohort.domain.positions, cohort.domain)
    for name, vectors, observed in zip(cohort.names, cohort.shapes, cohort.observed, strict=True):
        write_field(measured[name].field, folder / "fields" / f"{name}.nrrd", "modeling", TO_EXHALE)
        write_mesh(nodes, folder / "vectors" / f"{name}.vtp", {"displacement": vectors, "observed": observed})
