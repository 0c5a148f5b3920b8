"""Which DICOM contours belong to which CT.

Contours and their CT are looked for in the same folder, in the folders directly above and below it, and in the folders
beside it. Contours belong to the series whose identifiers they cite. Anonymizers often change those identifiers. The
contours then belong to the nearest series that has their frame of reference and their patient ID, if there is only one.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shapemc.errors import InputError
from shapemc.io.dicom import (
    DicomFile,
    Series,
    SliceStack,
    find_series,
    find_volumes,
    holds_volume,
    read_header,
    series_of_stack,
)
from shapemc.io.files import MIN_SLICES, is_dicom, visible_files, visible_folders

MIN_SLICES_UNDER_CONTOURS = 2  # Even a small part of the CT gives the pixels on which the contours were drawn.
FILES_TRIED_PER_FOLDER = 4  # A neighbouring folder is read whole only if one of its first files fits.


def is_contour_file(path: Path) -> bool:
    """Return whether the path is an RTSTRUCT or a SEG whose header can be read."""
    return any(file.holds_contours for file in _readable_headers([path]))


def lies_with_scan(path: Path, scan_folders: Collection[Path]) -> bool:
    """Return whether the path is a contour file whose CT is in one of these resolved folders. Few headers are read."""
    return is_contour_file(path) and any(
        folder.resolve() in scan_folders for folder in _folders_with_slices_for(read_header(path))
    )


def contour_files_in(folder: Path) -> list[DicomFile]:
    """Return the structure sets and segmentations directly in a folder, with one file for any copies of one."""
    return _distinct(file for file in _readable_headers(_files_in(folder)) if file.holds_contours)


def contour_files_of_scan(folder: Path) -> list[DicomFile]:
    """Return the contours of the CT in this folder. ShapeMC's own results are left out."""
    candidates = contour_files_in(folder)
    slices = [file for file in _readable_headers(_files_in(folder)) if file.slices]
    for neighbour in _neighbours(folder):
        holds_other_scan = neighbour != folder.resolve().parent and _holds_many_slices(neighbour)
        if not holds_other_scan:
            candidates += contour_files_in(neighbour)

    own_uids = {file.instance_uid for file in slices}
    matches = []
    for candidate in _distinct(candidates):
        if not candidate.is_from_shapemc and any(_may_belong(candidate, file) for file in slices):
            series = series_under(candidate)
            if series is not None and series.members[0][0].instance_uid in own_uids:
                matches.append(candidate)
    return matches


def series_of_path(path: Path) -> Series | None:
    """Return the series of a DICOM folder, of one of its files, or of contours. Any other path has none."""
    if not path.is_dir():
        if not is_dicom(path):
            return None
        return series_under(read_header(path)) if read_header(path).holds_contours else find_series(path)
    has_volume = holds_volume(path)
    contours = contour_files_of_scan(path) if has_volume else contour_files_in(path)
    series = next(filter(None, map(series_under, contours)), None)
    return series or (find_series(path) if has_volume else None)


def series_under(contours: DicomFile) -> Series | None:
    """Return the series on which the contours were drawn, or None if it is not near them or is not one volume."""
    own_folder = contours.path.parent
    uncited_by_folder: dict[Path, list[SliceStack]] = {}
    for folder in _folders_with_slices_for(contours):
        files = [file for file in _readable_headers(_files_in(folder)) if _may_belong(contours, file)]
        cited = [file for file in files if _cites(contours, file)]
        if cited:
            cited_series = {file.series_uid for file in cited}
            files = [file for file in files if file.series_uid in cited_series]
            return _only_series(find_volumes(files, MIN_SLICES_UNDER_CONTOURS), contours)
        uncited_by_folder[folder] = find_volumes(files, MIN_SLICES_UNDER_CONTOURS)

    stacks = uncited_by_folder.get(own_folder) or [stack for group in uncited_by_folder.values() for stack in group]
    ct_stacks = [stack for stack in stacks if stack.first_file.modality == "CT"]
    return _only_series(ct_stacks or stacks, contours)


def _cites(contours: DicomFile, file: DicomFile) -> bool:
    return file.series_uid in contours.cited_uids or file.instance_uid in contours.cited_uids


def _may_belong(contours: DicomFile, file: DicomFile) -> bool:
    """Return whether the contours cite this file, or at least have its frame of reference and its patient."""
    if file.frame_uid and contours.frame_uid and file.frame_uid != contours.frame_uid:
        return False
    has_same_frame = bool(file.frame_uid) and file.frame_uid == contours.frame_uid
    return _cites(contours, file) or (has_same_frame and file.patient_id == contours.patient_id)


def _only_series(stacks: list[SliceStack], contours: DicomFile) -> Series | None:
    whole_stacks = [stack for stack in stacks if len(stack.members) >= MIN_SLICES] or stacks
    if len(whole_stacks) != 1:
        return None
    files = [file for file, _ in whole_stacks[0].members.values()]
    cited_path = next((file.path for file in files if file.instance_uid in contours.cited_uids), None)
    try:
        return series_of_stack(whole_stacks[0], cited_path)
    except InputError:
        return None  # The contours are still a case without their CT.


# The search among the neighbours. What cannot be read there is none of this case's concern.


def _folders_with_slices_for(contours: DicomFile) -> Iterator[Path]:
    """Yield the contours' own folder, then the neighbours that they cite, then the other neighbours that may fit."""
    yield contours.path.parent
    uncited = []
    for folder in _neighbours(contours.path.parent):
        first_slices = [file for file in _first_headers(folder, FILES_TRIED_PER_FOLDER) if file.slices]
        if any(_cites(contours, file) for file in first_slices):
            yield folder
        elif any(_may_belong(contours, file) for file in first_slices):
            uncited.append(folder)
    yield from uncited


def _neighbours(folder: Path) -> list[Path]:
    """Return the folders in this one, the folder above it, and the folders beside it."""
    folder = folder.resolve()
    neighbours = []
    with suppress(OSError):
        neighbours += visible_folders(folder)
        neighbours += [folder.parent, *visible_folders(folder.parent)]
    return [neighbour for neighbour in neighbours if neighbour != folder]


def _holds_many_slices(folder: Path) -> bool:
    with suppress(OSError):
        has_many_files = len(list(islice(folder.iterdir(), MIN_SLICES))) == MIN_SLICES
        return has_many_files and not any(file.holds_contours for file in _first_headers(folder, 1))
    return False


def _first_headers(folder: Path, count: int) -> list[DicomFile]:
    """Return the headers of the first DICOM files among the first few entries of a folder."""
    with suppress(OSError):
        return list(islice(_readable_headers(sorted(folder.iterdir())[: 2 * MIN_SLICES]), count))
    return []


def _files_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return visible_files(folder)
    return []


def _readable_headers(paths: Iterable[Path]) -> Iterator[DicomFile]:
    for path in paths:
        try:
            if path.is_file() and is_dicom(path):
                yield read_header(path)
        except (InputError, OSError):
            continue


def _distinct(files: Iterable[DicomFile]) -> list[DicomFile]:
    first_files: dict[str, DicomFile] = {}
    for file in files:
        first_files.setdefault(file.instance_uid, file)
    return list(first_files.values())
