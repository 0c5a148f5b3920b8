"""Finding the scan of each phase of a 4D CT, and naming it, from any of the forms in which users have one.

Phases in DICOM files are told apart by `io.dicom_phases`, and a 4D image is split by `io.image_sequences`. The pixels
of a DICOM phase are read only when they are needed, because a whole 4D CT takes about a gigabyte.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from shapemc.cases.sources import distinct_names, find_cases, names_for
from shapemc.errors import InputError, error_context
from shapemc.io.files import (
    MIN_SLICES,
    existing_path,
    expand_home,
    file_ending,
    is_dicom,
    visible_files,
    visible_folders,
)
from shapemc.io.image_sequences import read_volumes
from shapemc.io.images import IMAGE_FORMATS, is_image

NUMBER = re.compile(r"(\d+)")


@dataclass(frozen=True, eq=False)
class PhaseScans:
    """The scans of one patient's phases, in the order of time.

    Attributes:
        scans: for the name of each phase, a path, an image, a mesh, or a DICOM series that has not been read yet.
        notes: sentences for the user on what was left out.
        are_dicom_series: whether the scans are such series.
    """

    scans: dict[str, Any]
    notes: tuple[str, ...] = ()
    are_dicom_series: bool = False

    @property
    def names(self) -> list[str]:
        return list(self.scans)

    def read(self, name: str) -> Any:
        """Return the scan of a phase in a form that `read_case` takes."""
        scan = self.scans[name]
        is_folder = _is_path(scan) and expand_home(scan).is_dir()
        if not self.are_dicom_series and not is_folder:
            return scan
        from shapemc.io.dicom import holds_volume, read_dicom, read_volume  # pydicom is slow to import

        if self.are_dicom_series:
            return read_volume(scan)
        # Usually only one phase has contours. So a folder gives just its CT, and all lungs are found in the same way.
        return read_dicom(expand_home(scan)) if holds_volume(expand_home(scan)) else scan

    def paths(self, name: str | None = None) -> list[Path]:
        """Return the files and folders that hold the scans, or the scan of one phase, apart from a 4D file."""
        paths = []
        for scan in self.scans.values() if name is None else [self.scans[name]]:
            if self.are_dicom_series:
                paths += [file.path for file, _ in scan.members]
            elif _is_path(scan):
                paths.append(expand_home(scan))
        return list(dict.fromkeys(paths))

    def label(self, name: str) -> Any:
        """Return what stands for a phase in a message: its path if it has one, and otherwise its name."""
        return self.scans[name] if _is_path(self.scans[name]) else name


def find_phases(source: Any) -> PhaseScans:
    """Return the two or more phases of a 4D CT.

    `source` is a folder, a pattern, a 4D image or its file, a list of scans, or a mapping from names to scans.
    """
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    with error_context(source):
        phases = _find_phases(source)
        if len(phases.scans) < 2:
            raise InputError(
                "Fewer than two phases were found. Give the scans at inhale and at exhale, or a whole 4D CT: its "
                "DICOM folder, its 4D file, or a file for each phase."
            )
    return phases


def _find_phases(source: Any) -> PhaseScans:
    if isinstance(source, PhaseScans):
        return source
    if isinstance(source, Mapping):
        return PhaseScans(dict(zip(_usable_names(list(source)), source.values(), strict=True)))
    if not _is_path(source):
        return _phases_of_image(source) if is_image(source) else _phases_of_list(list(source))

    path = expand_home(source)
    if path.is_file() and is_dicom(existing_path(path)):
        # One file of a 4D CT stands for its folder, unless it holds all the frames itself.
        own_phases = _phases_of_dicom([path])
        return own_phases if len(own_phases.scans) > 1 else _phases_of_dicom(_dicom_files_below(path.parent))
    if path.is_file():
        return _phases_of_image(path) if is_image(path) else PhaseScans({})
    if path.is_dir():
        image_count = sum(file_ending(file) in IMAGE_FORMATS for file in visible_files(path))
        dicom_phases = _phases_of_dicom(_dicom_files_below(path))
        if len(dicom_phases.scans) > 1 or (dicom_phases.scans and image_count < 2):
            return dicom_phases
    return _phases_of_folder_or_pattern(path)


def _phases_of_image(image: Any) -> PhaseScans:
    volumes, labels = read_volumes(image)
    numbers = [str(number) for number in range(1, len(volumes) + 1)]
    counts_from_zero = labels == [str(index) for index in range(len(volumes))]
    names = [f"phase_{label}" for label in labels] if labels and not counts_from_zero else _frame_names(numbers)
    return PhaseScans(dict(zip(_usable_names(names), volumes, strict=True)))


def _phases_of_list(scans: list[Any]) -> PhaseScans:
    """Return the scans in the order given. Many DICOM files, as a shell pattern gives them, are slices."""
    if not all(map(_is_path, scans)):
        return PhaseScans(dict(zip(_frame_names(range(1, len(scans) + 1)), scans, strict=True)))
    paths = [existing_path(scan) for scan in scans]
    if len(paths) >= 2 * MIN_SLICES and all(path.is_file() and is_dicom(path) for path in paths):
        phases = _phases_of_dicom(paths)
        if phases.scans:
            return phases
    return PhaseScans(dict(zip(_names_of_files(paths), scans, strict=True)))


def _phases_of_folder_or_pattern(path: Path) -> PhaseScans:
    """Return the files or folders in the order of the numbers in their names, without projections such as the MIP."""
    from shapemc.io.dicom_phases import PROJECTION_WORDS  # pydicom is slow to import

    paths = [existing_path(source.data) for source in find_cases(path)[0]]
    if len(paths) == 1 and paths[0] != path:
        return _find_phases(paths[0])
    if all(file.is_file() and is_dicom(file) for file in paths):  # one file of each series that a pattern matched
        folders = dict.fromkeys(file.parent for file in paths)
        return _phases_of_dicom([file for folder in folders for file in visible_files(folder) if is_dicom(file)])
    phases = sorted((file for file in paths if not PROJECTION_WORDS.search(file.name)), key=_numeric_order)
    notes = tuple(f"Left out {file.name}, which is not a single phase." for file in paths if file not in phases)
    return PhaseScans(dict(zip(_names_of_files(phases), phases, strict=True)), notes)


def _phases_of_dicom(paths: list[Path]) -> PhaseScans:
    from shapemc.io.dicom_phases import find_dicom_phases  # pydicom is slow to import

    series_by_name, other_count = find_dicom_phases(paths)
    note = f"Left out {other_count} DICOM series that do not show a single phase, such as a MIP or an average."
    return PhaseScans(dict(series_by_name), (note,) if other_count else (), are_dicom_series=True)


def _dicom_files_below(folder: Path) -> list[Path]:
    own_files = [path for path in visible_files(folder) if is_dicom(path)]
    return own_files + [path for subfolder in visible_folders(folder) for path in _dicom_files_below(subfolder)]


def _is_path(source: Any) -> bool:
    return isinstance(source, str | PathLike)


def _numeric_order(path: Path) -> list[Any]:
    """Return a key that sorts "phase_20" before "phase_100"."""
    return [int(part) if part.isdecimal() else part for part in NUMBER.split(str(path))]


def _names_of_files(paths: list[Path]) -> list[str]:
    """Return "phase_" and a number if the files' names differ only in that number, and otherwise their own names."""
    names = names_for(paths)
    parts = [NUMBER.split(name) for name in names]
    if len({len(parts_of_name) for parts_of_name in parts}) == 1:
        differing = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
        if len(differing) == 1 and all(map(str.isdecimal, differing[0])):
            names = [f"phase_{number}" for number in differing[0]]
    return _usable_names(names)


def _frame_names(numbers: Sequence[Any]) -> list[str]:
    return [f"frame_{number}" for number in numbers]


def _usable_names(names: Sequence[Any]) -> list[str]:
    """Return the names in a form in which each can be a part of a different file name."""
    return distinct_names([str(name).replace("%", "") for name in names])
