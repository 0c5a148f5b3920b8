"""All that is measured of one patient's motion: the fields, a tumour's path and ITV, and the paths of points.

`measure` does the work, and `write_registration` also writes the files, as the command `shapemc motion register` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.masks import Mask
from shapemc.io.files import FilePath, checked_ending
from shapemc.io.images import CONTOUR_FORMATS, WRITTEN_LABELS, series_for_contours, write_image
from shapemc.io.output_checks import check_outputs
from shapemc.io.points import read_point_names, read_point_pairs, read_points
from shapemc.io.tables import write_table
from shapemc.motion import measuring, tracking
from shapemc.motion.envelope import read_segment
from shapemc.motion.measuring import Breath
from shapemc.motion.phase_scans import PhaseScans, find_phases
from shapemc.motion.phases import Phase, lung_read_settings
from shapemc.motion.result_files import FIELD_FORMATS, path_beside
from shapemc.motion.tracking import TumourMotion
from shapemc.parallel import worker_pool
from shapemc.progress import Progress, no_progress

PAIR_NAMES = ["inhale", "exhale"]
PATH_COLUMNS = ("l", "p", "s", "left_mm", "posterior_mm", "superior_mm", "distance_mm")


@dataclass(frozen=True, eq=False, repr=False)
class MeasuredMotion:
    """The motion of one patient, as `measure` returns it.

    Attributes:
        phases: the name of each phase, in the order of time.
        start: the name of the phase with the fullest lungs, at which all fields start.
        breaths: the motion to each phase, by its name. A pair of scans has only the motion to "exhale".
        drawn_on: the name of the phase to which the tumour and the points belong.
        tumour: the motion of the tumour, if one was given.
        paths: (phases, n, 3) the position of each of the given points in each phase, in LPS mm, if there are any.
        point_names: the name of each point.
        notes: sentences for the user on the choices that were made.

    Example:
        >>> measured = shapemc.motion.measure(["inhale.nii.gz", "exhale.nii.gz"], points=[[-60, 0, 0]])
        >>> measured
        MeasuredMotion(2 phases from inhale, tidal volume ... L)
        >>> [path.name for path in measured.save("field.nrrd")]
        ['field.nrrd', 'field-paths.csv']
    """

    phases: list[str]
    start: str
    breaths: dict[str, Breath]
    drawn_on: str
    tumour: TumourMotion | None
    paths: Floats | None
    point_names: list[str]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"MeasuredMotion({len(self.phases)} phases from {self.start}, tidal volume {self.tidal_volume:.2f} L)"

    @property
    def tidal_volume(self) -> float:
        """The largest volume that the lungs lose on the way to any phase, in litres."""
        return max(breath.tidal_volume for breath in self.breaths.values())

    def move(self, points: Floats, start: str, end: str) -> Floats:
        """Return where (n, 3) points of the phase named `start` lie in the phase named `end`, in LPS mm."""
        for name in (start, end):
            if name not in self.phases:
                raise InputError(f"There is no phase {name!r}. Give one of {', '.join(self.phases)}.")
        if start == end:
            return points
        if start != self.start:
            points = self.breaths[start].to_exhale.inverse_points(points)
        return points if end == self.start else self.breaths[end].to_exhale(points)

    def path_rows(self, *, of_tumour: bool = False) -> list[dict[str, Any]]:
        """Return the table of the points' paths, or of the tumour's, with one row for each point and phase.

        It has the position in LPS mm, and the displacement and the distance from the phase `drawn_on`.
        """
        named_paths: list[tuple[str, Floats]] = []
        if of_tumour and self.tumour is not None:
            named_paths = [("tumour", self.tumour.path)]
        if not of_tumour and self.paths is not None:
            named_paths = list(zip(self.point_names, self.paths.swapaxes(0, 1), strict=True))
        rows = []
        for name, path in named_paths:
            displacements = path - path[self.phases.index(self.drawn_on)]
            table = np.c_[path, displacements, np.linalg.norm(displacements, axis=1)].round(3)
            for phase, values in zip(self.phases, table.tolist(), strict=True):
                rows.append({"point": name, "phase": phase, **dict(zip(PATH_COLUMNS, values, strict=True))})
        return rows

    def save(self, path: FilePath, *, itv: FilePath | None = None) -> list[Path]:
        """Write the fields, the ITV and the tables of paths, and return the files. `result_paths` gives their names."""
        files = result_paths(path, list(self.breaths), self.tumour is not None, self.paths is not None, itv)
        for file, breath in zip(files.fields, self.breaths.values(), strict=True):
            breath.save(file)
        if files.points_table:
            write_table(files.points_table, self.path_rows())
        if self.tumour and files.itv and files.tumour_table:
            write_table(files.tumour_table, self.path_rows(of_tumour=True))
            write_image(self.tumour.itv, files.itv)
        return files.all()


@dataclass(frozen=True)
class ResultPaths:
    """The files of a `MeasuredMotion`. A result that it does not have is None."""

    fields: list[Path]
    itv: Path | None
    tumour_table: Path | None
    points_table: Path | None

    def all(self) -> list[Path]:
        return [path for path in (*self.fields, self.itv, self.tumour_table, self.points_table) if path]


def result_paths(
    out: FilePath, ends: list[str], has_tumour: bool, has_points: bool, itv: FilePath | None
) -> ResultPaths:
    """Return the names of the results. If fields end at several phases, each file has the name of its phase."""
    checked_ending(out, FIELD_FORMATS)
    if itv is not None:
        checked_ending(itv, WRITTEN_LABELS)
        if not has_tumour:
            raise InputError("An ITV needs a tumour. Give `tumour` too.")
    return ResultPaths(
        fields=[Path(out)] if len(ends) == 1 else [path_beside(out, name) for name in ends],
        itv=Path(itv or path_beside(out, "itv", ".seg.nrrd")) if has_tumour else None,
        tumour_table=path_beside(out, "tumour", ".csv") if has_tumour else None,
        points_table=path_beside(out, "paths", ".csv") if has_points else None,
    )


def measure(
    scans: Any,
    *,
    tumour: Any = None,
    segment: str = "",
    points: Any = None,
    drawn_on: str | int | None = None,
    mask: Any = None,
    exhale_mask: Any = None,
    landmarks: Any = None,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> MeasuredMotion:
    """Register the phases of one patient, and follow a tumour and points through them.

    Args:
        scans: a list of the inhale scan and the exhale scan, or a 4D CT. That is a DICOM folder with all phases, a 4D
            image or its file, a folder or a pattern with a file for each phase, a list of more than two scans, or a
            dictionary of scans by the names of their phases. Each scan is a CT or a lung mask.
        tumour: a label map, a segmentation, an RTSTRUCT or a SEG of the tumour in one phase, or its path.
        segment: the name or the label value of the tumour, if `tumour` holds several segments.
        points: (n, 3) points of one phase in mm, or their file.
        drawn_on: the phase to which the tumour and the points belong, such as "phase_50", 50 or "exhale". By default
            it is the phase to which DICOM contours refer, or else the phase whose CT shows the tumour's outline best,
            or else the phase with the fullest lungs.
        mask: as in `register`, for two scans.
        exhale_mask: as in `register`, for two scans.
        landmarks: as in `register`, for two scans.
        structure: as in `register`.
        labels: as in `register`.
        space: as in `register`.
        progress: as in `register`.

    Example:
        >>> measured = shapemc.motion.measure(["inhale.nii.gz", "exhale.nii.gz"], tumour="tumour.seg.nrrd")
        >>> measured.tumour
        TumourMotion(... mL, ITV ... mL, moves ... mm)
    """
    is_pair = _is_pair(scans)
    if not is_pair and any(option is not None for option in (mask, exhale_mask, landmarks)):
        raise InputError("Masks and landmarks belong to one pair of phases. Give two scans, or leave them out.")
    if segment and tumour is None:
        raise InputError("A segment is chosen, but not its file. Give `tumour` too.")
    found = PhaseScans(dict(zip(PAIR_NAMES, scans, strict=True))) if is_pair else find_phases(scans)
    settings = lung_read_settings(structure, labels, space)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)
    tumour_mask = None if tumour is None else _read_tumour(tumour, segment)
    tracked = None if points is None else _read_tracked_points(points, space)

    with worker_pool(None, None, progress) as pool:
        if is_pair:
            phases = measuring.read_pair([(scans[0], mask), (scans[1], exhale_mask)], settings, pool)
        else:
            phases = measuring.read_phases(found, settings, pool)
        own_phase, reason = _find_own_phase(drawn_on, tumour, tumour_mask, found.names, phases)
        if tumour_mask is not None:
            with error_context(tumour):
                tracking.check_inside_scan(tracking.tumour_centre(tumour_mask), phases[own_phase], "The tumour lies")
        if tracked is not None:
            with error_context(points):
                tracking.check_inside_scan(tracked, phases[own_phase], "A point lies")

        if is_pair:
            start = 0
            with error_context(scans[1]):
                breaths = [measuring.register_checked_pair(phases[0], phases[1], pairs, progress)]
        else:
            start, breaths = measuring.register_from_fullest(found, phases, pool)

    fields = [breath.to_exhale for breath in breaths]
    if is_pair:
        fields.insert(0, DisplacementField(np.zeros_like(fields[0].vectors), fields[0].grid))
    tumour_motion = None
    if tumour_mask is not None:
        tumour_motion = tracking.track_tumour(tumour_mask, fields, own_phase, phases[own_phase].ct)
    notes = found.notes
    if tumour_mask is not None or tracked is not None:
        subject = "The points were" if tumour_mask is None else "The tumour was"
        notes += (f"{subject} taken to be drawn on {found.names[own_phase]}, {reason}",)
    return MeasuredMotion(
        phases=found.names,
        start=found.names[start],
        breaths={breath.end: breath for breath in breaths},
        drawn_on=found.names[own_phase],
        tumour=tumour_motion,
        paths=None if tracked is None else tracking.point_paths(tracked, fields, own_phase),
        point_names=[] if tracked is None else _point_names(points, len(tracked)),
        notes=notes,
    )


def write_registration(
    scans: Any, out: FilePath, *, itv: FilePath | None = None, **options: Any
) -> tuple[MeasuredMotion, list[Path]]:
    """Measure one patient's motion, and write the results. Their names are checked before the work starts.

    Args:
        scans: as in `measure`.
        out: the file of the field, such as "field.nrrd". A 4D CT gives "field-phase_00.nrrd" and so on.
        itv: the file of the ITV. It may be an RTSTRUCT (.dcm) or a SEG (.seg.dcm) if the scans are DICOM.
            The default is "field-itv.seg.nrrd".
        **options: the keywords of `measure`.

    Returns:
        The measured motion, and the files that were written.

    Example:
        >>> scans = ["breaths/p1_inhale.nrrd", "breaths/p1_exhale.nrrd"]
        >>> measured, paths = shapemc.motion.write_registration(scans, "field.nrrd")
        >>> [path.name for path in paths]
        ['field.nrrd']
    """
    inputs = [*scans] if isinstance(scans, list | tuple) else [scans]
    if _is_pair(scans):
        ends = PAIR_NAMES[1:]
        first_scan = scans[0]
    else:
        scans = find_phases(scans)
        inputs += scans.paths()
        ends = scans.names
        first_scan = None
    files = result_paths(out, ends, options.get("tumour") is not None, options.get("points") is not None, itv)
    inputs += [options.get(name) for name in ("tumour", "points", "mask", "exhale_mask", "landmarks")]
    # A folder of phases may hold the results of an earlier run, which are not inputs.
    paths = [Path(source) for source in inputs if isinstance(source, str | PathLike)]
    check_outputs(files.all(), [path for path in paths if not path.is_dir()])
    if itv is not None and checked_ending(itv, WRITTEN_LABELS) in CONTOUR_FORMATS:
        series_for_contours(itv, scans.read(ends[0]) if first_scan is None else first_scan)

    measured = measure(scans, **options)
    return measured, measured.save(out, itv=itv)


def _is_pair(scans: Any) -> bool:
    return isinstance(scans, Sequence) and not isinstance(scans, str) and len(scans) == 2


def _read_tumour(tumour: Any, segment: str) -> Mask:
    if segment.isdecimal():
        return read_segment(tumour, None, int(segment))
    return read_segment(tumour, segment or None, None)


def _read_tracked_points(source: Any, space: Space | None) -> Floats:
    points = read_points(source, space)
    if points.shape[1] != 3 or np.isnan(points).all():
        with error_context(source):
            raise InputError("There is no point with three coordinates. Give points of the scan, in mm.")
    return points


def _point_names(source: Any, count: int) -> list[str]:
    """Return the names that the points have in their file, and the number of each point that has none."""
    names = read_point_names(source)
    if len(names) != count:
        names = [""] * count
    return [name or str(number) for number, name in enumerate(names, start=1)]


def _find_own_phase(
    drawn_on: str | int | None, tumour: Any, tumour_mask: Mask | None, names: list[str], phases: list[Phase]
) -> tuple[int, str]:
    """Return the index of the phase to which the tumour and the points belong, and the reason, as a sentence's end."""
    if drawn_on is not None:
        return tracking.phase_by_name(drawn_on, names, phases), "as stated."
    remedy = "If that is wrong, give `drawn_on`."
    if tumour_mask is not None:
        cited = tracking.phase_cited_by(tumour, phases)
        if cited is not None:
            return cited, "to which its contours refer."
        fitting = tracking.phase_that_fits(tumour_mask, phases)
        if fitting is not None:
            return fitting, f"whose CT shows its outline best. {remedy}"
    return tracking.phase_by_name("inhale", names, phases), f"where the fields start. {remedy}"
