"""Building a motion model from the breaths of several patients, and writing its folder.

The steps are:

1. Measure each case's displacement field from inhale to exhale, and its couch shift (`case_motion`).
2. Build the atlas of the lungs at inhale and register it to each case, as the build of a shape model does.
3. Bring the fields, without the shifts, into the atlas. Learn the model and calibrate its uncertainty (`learning`).
4. Rate each case, and write the results.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from shapemc.arrays import TINY
from shapemc.cases.build_folder import QUALITY_TABLE_NAME, locked_output, write_build
from shapemc.cases.correspondence import CohortOptions, establish_correspondence
from shapemc.cases.quality import QualityRow, quality_table
from shapemc.cases.sources import find_cases
from shapemc.cases.structures import Labels, StructureNames
from shapemc.cases.validation import check_usable
from shapemc.errors import InputError
from shapemc.geometry.affine import Space
from shapemc.io.files import FilePath
from shapemc.io.transforms import write_field
from shapemc.models.cohort import Cohort
from shapemc.models.learn import checked_settings
from shapemc.models.model import Model
from shapemc.motion.case_motion import CaseMotion, lungs_source, measure_case
from shapemc.motion.cases import MotionCase, MotionCases, read_motion_cases
from shapemc.motion.depth import MIN_DEPTH
from shapemc.motion.learning import DEFAULT_SPACING, LearningOptions, check_spacing, learn_motion, motion_cohort
from shapemc.motion.measuring import FIELD_DESCRIPTION
from shapemc.motion.phases import lung_read_settings
from shapemc.parallel import one_blas_thread, worker_pool
from shapemc.progress import Progress, no_progress

# The settings below were set by trial during development.
ATLAS_POINTS = 1000  # on each lung; this is half of a shape model's default, because motion is smoother than shape
NOTABLE_ERROR = 2.5  # mm of surface gap or landmark error, from which a case is marked "check"
MIN_RELATIVE_MOTION = 0.5  # a supplied field is also marked if its motion over the cohort's median is below this,
MAX_RELATIVE_MOTION = 2.2  # or above this one


@dataclass(frozen=True)
class MotionQuality(QualityRow):
    """One row of the `cases.csv` of a motion build. A figure that could not be measured is NaN.

    Attributes:
        case: the name of the case.
        status: "ok", "check" or "skipped".
        notes: what there is to check, or why the case was skipped.
        source: what its field came from: "field", "CTs", "masks", "landmarks", or for example "CTs and landmarks".
        inhale_litres: the volume of the lungs at inhale.
        tidal_litres: the volume that the lungs lose from inhale to exhale.
        depth: the tidal volume as a fraction of the volume at inhale.
        motion_mm: the mean displacement of the lungs' surfaces, without the shift.
        shift_mm: the length of the shift of the whole patient from the inhale scan to the exhale scan.
        shift_l_mm: the component of that shift towards the patient's left.
        shift_p_mm: its component towards the back.
        shift_s_mm: its component towards the head.
        shift_source: what the shift was measured on: the "spine" in two CTs, or the apex and the back of the "lungs".
        surface_gap_mm: the mean distance that the field leaves between the surfaces of the two phases.
        landmark_error_mm: the mean distance that it leaves between corresponding landmarks.

    Example:
        >>> quality = shapemc.motion.build("cases.csv", "motion_out", spacing=16).quality
        >>> sorted((row.case, row.source) for row in quality)
        [('p1', 'masks'), ('p2', 'masks'), ('p3', 'masks')]
    """

    source: str = ""
    inhale_litres: float = np.nan
    tidal_litres: float = np.nan
    motion_mm: float = np.nan
    surface_gap_mm: float = np.nan
    landmark_error_mm: float = np.nan
    depth: float = np.nan
    shift_mm: float = np.nan
    shift_l_mm: float = np.nan
    shift_p_mm: float = np.nan
    shift_s_mm: float = np.nan
    shift_source: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class MotionBuild:
    """The result of `build`.

    Attributes:
        model: the motion model.
        cohort: the displacements of the cases in the atlas, in mm, each at its own depth.
        quality: the rows of `cases.csv`, worst first.
        notes: remarks for the user, such as the phases that were chosen from a 4D CT.
        folder: the folder that holds the results.

    Example:
        >>> result = shapemc.motion.build("cases.csv", "motion_out", spacing=16)
        >>> result
        MotionBuild(3 cases, ... vectors, ... modes, in ...motion_out)
        >>> result.cohort.names
        ('p1', 'p2', 'p3')
    """

    model: Model
    cohort: Cohort
    quality: list[MotionQuality]
    notes: list[str]
    folder: Path

    def __repr__(self) -> str:
        size = f"{len(self.model.mean)} vectors, {self.model.rank} modes"
        return f"MotionBuild({len(self.cohort)} cases, {size}, in {self.folder})"


@one_blas_thread()
def build(
    cases: MotionCases,
    out: FilePath,
    *,
    method: str = "local",
    rank: int | None = None,
    seed: int = 0,
    spacing: float = DEFAULT_SPACING,
    keep_shift: bool = False,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    exclude: Iterable[str] = (),
    skip_bad: bool = False,
    allow_unusual: bool = False,
    allow_repeats: bool = False,
    anonymize: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> MotionBuild:
    """Build a model of the motion from inhale to exhale, write it to a folder, and return it with the cases' quality.

    A second build into the same folder registers only the cases that have changed.

    Args:
        cases: a CSV table whose columns are the arguments of `MotionCase`, or a list of such cases or of dictionaries.
        out: the folder for the results.
        method: the learning method, "local", "pimc" or "pca".
        rank: the largest number of modes to keep. By default it is chosen from the cases, and is at most 120.
        seed: for the methods that draw at random.
        spacing: the distance between the vectors of the model, in mm.
        keep_shift: whether to learn a shift of the whole patient between two scans as motion. By default it is removed.
        structure: "lungs", which is the default, "right-lung", "left-lung", or the name of a segment.
        labels: the label values of each lung in a mask, such as [[4, 5, 6], [7, 8]].
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        exclude: the names of cases to leave out.
        skip_bad: whether to go on without the cases that cannot be used. By default they raise an `InputError`.
        allow_unusual: whether to admit lungs whose size or shape at inhale the other cases do not explain.
        allow_repeats: whether to admit cases whose lungs nearly coincide at inhale, such as two breaths of one patient.
        anonymize: whether to number the cases in all results, in place of naming them.
        jobs: the number of cases to work on at a time. By default it is one for each core, up to 4.
        progress: is called with the name of the stage, the steps done and the total. It may raise `Cancelled`.

    Example:
        >>> cases = [{"case": name, "phases": f"breaths/{name}_*.nrrd"} for name in ("p1", "p2", "p3")]
        >>> result = shapemc.motion.build(cases, "motion_out", spacing=16)
        >>> result.notes[0]
        'p1: Of 2 phases, number 2 is inhale and number 1 is exhale.'
    """
    checked_settings(method, rank, None, seed, 1, 1)
    check_spacing(spacing)
    settings = lung_read_settings(structure, labels, space)
    all_cases, notes = read_motion_cases(cases)
    input_paths = _input_paths(cases, all_cases)
    _check_quality_table_is_no_input(out, input_paths)
    sources, _ = find_cases({case.case: case for case in all_cases}, exclude, anonymize)

    with locked_output(out) as output, worker_pool(jobs, None, progress) as pool:
        if anonymize:
            output.check_anonymous([case.case for case in all_cases], input_paths, "motion")
        measure = partial(measure_case, settings, output.cache)
        results = pool.map("Measuring motion", measure, [source.data for source in sources])
        motions: dict[str, CaseMotion] = {}
        skipped: dict[str, str] = {}
        for source, result in zip(sources, results, strict=True):
            if isinstance(result, InputError):
                skipped[source.name] = _cause_for_table(result, source.data)
            else:
                motions[source.name] = result
        errors = [str(result) for result in results if isinstance(result, InputError)]
        check_usable(errors, len(sources), skip_bad=skip_bad)

        atlas_options = CohortOptions(
            structure=settings.selection.names,
            labels=settings.selection.labels or None,
            points=ATLAS_POINTS,
            space=space,
            skip_bad=skip_bad,
            allow_unusual=allow_unusual,
            allow_repeats=allow_repeats,
            jobs=jobs,
            progress=progress,
        )
        inhale_lungs = [lungs_source(name, motion.inhale_lungs) for name, motion in motions.items()]
        correspondence = establish_correspondence(inhale_lungs, atlas_options, output.cache)
        skipped |= correspondence.skipped
        motions = {name: motions[name] for name in correspondence.cohort.names}

        fields = [motion.field if keep_shift else motion.breathing for motion in motions.values()]
        cohort = motion_cohort(correspondence.cohort, fields, spacing, pool)
        depths = np.array([motion.depth for motion in motions.values()])
        variance = float(np.median([motion.registration_variance for motion in motions.values()]))
        options = LearningOptions(method, rank, seed)
        model = learn_motion(cohort, options, pool, depths=depths, registration_variance=variance, spacing=spacing)

        quality = _rate_cases(motions, skipped, anonymize=anonymize)
        write_build(output.drafts, model, cohort, quality, progress=progress)
        for name, motion in motions.items():
            write_field(motion.field, output.drafts / "fields" / f"{name}.nrrd", "modeling", FIELD_DESCRIPTION)
        notes += [f"{name}: {motion.phase_note}" for name, motion in motions.items() if motion.phase_note]
        notes += output.publish(input_paths, "motion")
    return MotionBuild(model=model, cohort=cohort, quality=quality, notes=notes, folder=output.folder)


def _input_paths(table: MotionCases, cases: list[MotionCase]) -> set[Path]:
    """Return the resolved paths of the cases' files, and that of the table if the cases came from one."""
    paths = {path.resolve() for case in cases for _, path in case.input_paths()}
    if isinstance(table, str | PathLike):
        paths.add(Path(table).expanduser().resolve())
    return paths


def _check_quality_table_is_no_input(out: FilePath, input_paths: set[Path]) -> None:
    """Refuse, before the long work, to build into the folder of a case table that is itself named cases.csv."""
    quality_path = (Path(out).expanduser() / QUALITY_TABLE_NAME).resolve()
    if quality_path in input_paths:
        raise InputError(f"The input {quality_path} would be overwritten. Build into another folder.")


def _cause_for_table(error: InputError, case: MotionCase) -> str:
    """Return the message of a skipped case for its row: without its name, and with columns in place of paths."""
    cause = str(error).removeprefix(f"{case.case}: ")
    for column, path in case.input_paths():
        cause = cause.replace(f"{path}: ", f"{column}: ")
    return cause


def _rate_cases(motions: dict[str, CaseMotion], skipped: dict[str, str], *, anonymize: bool) -> list[MotionQuality]:
    """Return the rows of `cases.csv`. `skipped` has the cause of each case that was left out."""
    median_motion = float(np.median([motion.mean_motion for motion in motions.values()]))
    rated = []
    for name, motion in motions.items():
        left, posterior, superior = motion.shift.round(1).tolist()
        row = MotionQuality(
            name,
            source=motion.source,
            inhale_litres=round(float(motion.inhale_litres), 2),
            tidal_litres=round(float(motion.tidal_litres), 2),
            motion_mm=round(motion.mean_motion, 2),
            surface_gap_mm=round(motion.surface_gap, 2),
            landmark_error_mm=round(motion.landmark_error, 2),
            depth=round(float(motion.depth), 3),
            shift_mm=round(float(np.linalg.norm(motion.shift)), 1),
            shift_l_mm=left,
            shift_p_mm=posterior,
            shift_s_mm=superior,
            shift_source=motion.shift_source,
        )
        rated.append((row, _concerns(motion, median_motion)))
    return quality_table(MotionQuality, rated, skipped, anonymize=anonymize)


def _concerns(motion: CaseMotion, median_motion: float) -> dict[str, float]:
    """Return each possible note on a case with its level, which is a measure over its threshold."""
    concerns = {
        f"the phases' surfaces stay {motion.surface_gap:.1f} mm apart": motion.surface_gap / NOTABLE_ERROR,
        f"the field misses the landmarks by {motion.landmark_error:.1f} mm": motion.landmark_error / NOTABLE_ERROR,
        "its lungs hardly change their volume, so it shows little of a breath": MIN_DEPTH / max(motion.depth, TINY),
    }
    if motion.source == "field":
        ratio = (motion.mean_motion + TINY) / (median_motion + TINY)
        note = f"it moves {ratio:.2g} times as far as is usual here, so its field may be in voxels"
        concerns[note] = max(MIN_RELATIVE_MOTION / ratio, ratio / MAX_RELATIVE_MOTION)
    return concerns
