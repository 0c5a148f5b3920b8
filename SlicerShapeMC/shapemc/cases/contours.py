"""Cases that come as DICOM contours: an RTSTRUCT or a SEG, given by itself or by the folder of its CT.

Structures are chosen by name, and only those are turned into voxels. The numbers of ROIs mean nothing, so a model's
own labels are not used. A CT's folder stands for its contours if they include the wanted structures. Otherwise the
lungs are segmented in the CT. A note tells the user which of the two was done.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import SimpleITK as sitk

from shapemc.cases.sources import lobe_files
from shapemc.cases.structures import Selection, find_masks, normalized_name, segments_with_name
from shapemc.errors import InputError, error_context
from shapemc.imaging.lung_labels import RIGHT_LUNG, lobe_from_name, lung_from_name
from shapemc.imaging.masks import Mask
from shapemc.io.dicom_source import series_of, with_source
from shapemc.io.files import MIN_SLICES, existing_path, is_dicom, visible_files
from shapemc.io.images import read_image
from shapemc.io.segmentations import Segment

if TYPE_CHECKING:
    from shapemc.cases.cached_case import CachedCase
    from shapemc.io.dicom import Series
    from shapemc.io.dicom_contours import ContourFile

WORDS_FOR_BOTH_LUNGS = {"both", "total", "whole", "bilateral"}  # as in "Lung_Total"


@dataclass(frozen=True, eq=False)
class ContourCase:
    """The structures of a source that has DICOM contours.

    Attributes:
        masks: the voxels of each selected structure, by its name.
        labels: the segmentation that holds them.
        ct: the CT, if its lungs were segmented because the contours lack them.
        note: a sentence that says where the structures came from. It names ROIs, and so must not reach any file.
    """

    masks: dict[str, Mask]
    labels: sitk.Image
    ct: sitk.Image | None
    note: str


def read_masks(source: Any, selection: Selection) -> tuple[dict[str, Mask], sitk.Image]:
    """Return what `find_masks` does, for a source that is any image or has DICOM contours."""
    with error_context(source):
        case = read_contour_case(source, (selection,))
        if case is not None:
            return case.masks, case.labels
        image = read_image(source)
        masks, labels = find_masks(image, selection)
        return masks, with_source(labels, image)


def read_contour_case(source: Any, selections: Sequence[Selection]) -> ContourCase | None:
    """Return the first of the selections that the source's contours hold, or None if it has no contours."""
    paths = contour_paths(source)
    if not paths:
        return None
    from shapemc.io.dicom import holds_volume  # pydicom is slow to import
    from shapemc.io.dicom_contours import ContourFile

    path = existing_path(source)
    files = [ContourFile.open(contour_path) for contour_path in paths]
    has_scan = path.is_dir() and holds_volume(path)
    by_name = [replace(selection, labels=()) for selection in selections]
    if by_name[0].is_lungs and (has_scan or by_name[0].names):
        by_name = [replace(by_name[0], names=by_name[0].names or (RIGHT_LUNG,))]  # A lone tumour is not the lung.

    for selection in by_name:
        choices = [(file, choice) for file in files if (choice := _choose_rois(file.names, selection))]
        if choices:
            _check_one_file([file for file, _ in choices])
            return _read_choice(*choices[0], selection)

    roi_list = _quoted(name for file in files for name in file.names.values())
    if has_scan and by_name[0].is_lungs:
        return _segment_scan(path, by_name[0], roi_list)
    if selections[0].labels and len(selections) == 1:
        raise InputError(f"DICOM contours are chosen by name, and not by `labels`. Give {roi_list} as the `structure`.")
    wanted = " and ".join(by_name[0].names) or "the right lung"
    raise InputError(f"The contours have no ROI for {wanted}. Give one of {roi_list} as the `structure`.")


def read_all_contours(source: Any, structure: str = "") -> sitk.Image | None:
    """Return all ROIs of the source's contour file that has this structure, or by default a lung, for a viewer.

    The result is None if the source has no contours, or if it is a CT whose contours lack the lungs.
    """
    paths = contour_paths(source)
    if not paths:
        return None
    from shapemc.io.dicom import holds_volume  # pydicom is slow to import
    from shapemc.io.dicom_contours import ContourFile

    def is_wanted(name: str) -> bool:
        return name == structure if structure else bool(lung_from_name(name) or _is_both_lungs(name))

    path = existing_path(source)
    files = [ContourFile.open(contour_path) for contour_path in paths]
    wanted_files = [file for file in files if any(map(is_wanted, file.names.values()))]
    if not wanted_files and not structure and path.is_dir() and holds_volume(path):
        return None
    _check_one_file(wanted_files or files)
    return (wanted_files or files)[0].read()


def _check_one_file(files: list["ContourFile"]) -> None:
    if len(files) > 1:
        listing = ", ".join(file.path.name for file in files)
        raise InputError(f"Several DICOM files have such contours: {listing}. Give the one that you want.")


def contour_paths(source: Any) -> list[Path]:
    """Return the RTSTRUCT and SEG files that the source stands for. Most sources stand for none."""
    if not isinstance(source, str | PathLike):
        return []
    path = existing_path(source)
    if not any(map(is_dicom, visible_files(path) if path.is_dir() else [path])) or (path.is_dir() and lobe_files(path)):
        return []
    from shapemc.io.dicom import holds_volume, read_header  # pydicom is slow to import
    from shapemc.io.dicom_search import contour_files_in, contour_files_of_scan

    if not path.is_dir():
        return [path] if read_header(path).holds_contours else []
    if holds_volume(path):
        return [file.path for file in contour_files_of_scan(path)]
    files = contour_files_in(path)
    return [file.path for file in [file for file in files if not file.is_from_shapemc] or files]


def contour_dependencies(path: Path) -> list[Path]:
    """Return the files that decide what a source's contours give: the contours, and the slices of their CT."""
    paths = contour_paths(path)
    if not paths:
        return []
    from shapemc.io.dicom import read_header  # pydicom is slow to import
    from shapemc.io.dicom_search import series_under

    all_series = filter(None, (series_under(read_header(contour_path)) for contour_path in paths))
    slice_paths = {file.path: None for series in all_series for file, _ in series.members}
    return paths + [slice_path for slice_path in slice_paths if slice_path.parent != path.absolute()]


def series_of_contours(source: Any) -> "Series | None":
    """Return the series that a label image remembers, or on which the DICOM contours at a path were drawn."""
    if not contour_paths(source):
        return series_of(source)
    from shapemc.io.dicom_search import series_of_path  # pydicom is slow to import

    return series_of_path(existing_path(source))


def without_contours(scan: Any, selection: Selection) -> Any:
    """Return the scan of a breath in a form whose lungs are segmented in the CT, unless an ROI was chosen by name.

    A clinic draws the lungs on one phase, and differently from ShapeMC. The difference would be taken for motion.
    """
    if not selection.is_lungs or not contour_paths(scan) or not existing_path(scan).is_dir():
        return scan
    from shapemc.io.dicom import find_series, holds_volume  # pydicom is slow to import

    folder = existing_path(scan)
    return folder / find_series(folder).members[0][0].path.name if holds_volume(folder) else scan


def scan_under(labels: sitk.Image) -> sitk.Image | None:
    """Return the CT on which contours were drawn, or None if it was not found with them or lacks some of its slices."""
    series = series_of(labels)
    if series is None or len(series.members) < MIN_SLICES or series.members[0][0].modality != "CT":
        return None
    from shapemc.io.dicom import read_volume  # pydicom is slow to import

    return None if series.missing_heights else read_volume(series)


def contour_notes(cases: Iterable["CachedCase"]) -> list[str]:
    """Return sentences that say, for the cases of a cohort that have contours, whether those or the CT were used."""
    with_contours = [case for case in cases if case.summary.has_contours]
    if not with_contours:
        return []
    from shapemc.io.dicom_contours import ContourFile  # pydicom is slow to import

    notes = []
    from_contours = [case.name for case in with_contours if not case.summary.is_from_ct]
    if from_contours:
        notes.append(f"Used the DICOM contours of {', '.join(from_contours)}.")
    for case in with_contours:
        if case.summary.is_from_ct:
            files = map(ContourFile.open, contour_paths(case.source.data))
            roi_list = _quoted(name for file in files for name in file.names.values())
            notes.append(f"{case.name}: {_note_on_segmenting(case.summary.names, roi_list)}")
    return notes


@dataclass(frozen=True)
class _Choice:
    """The numbers of the ROIs that a selection needs, and the names by which `find_masks` finds its structures."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]


def _choose_rois(roi_names: dict[int, str], selection: Selection) -> _Choice | None:
    """Return the ROIs for all structures of the selection, or None if one is missing."""
    if not selection.names and len(roi_names) == 1:
        return _Choice(tuple(roi_names), ())
    rois = [Segment(name, number, layer=number) for number, name in roi_names.items()]

    # "Lung R" also finds "Lung-Right", so that one name serves a cohort from several clinics.
    names = []
    for name in selection.names or (RIGHT_LUNG,):
        has_other_spelling = not segments_with_name(rois, name) and not lobe_from_name(name)
        names.append((lung_from_name(name) or name) if has_other_spelling else name)
    groups = [_rois_of_structure(rois, name) for name in names]
    if all(groups):
        return _Choice(tuple(dict.fromkeys(roi.label for group in groups for roi in group)), tuple(names))

    both_lungs = [roi for roi in rois if _is_both_lungs(roi.name)]
    if both_lungs and Selection(tuple(names)).is_lungs:
        return _Choice((both_lungs[0].label,), tuple(names))
    return None


def _rois_of_structure(rois: list[Segment], name: str) -> list[Segment]:
    """Return the ROIs that make up a structure. A lung is its own ROI if it has one, and otherwise its lobes."""
    matches = segments_with_name(rois, name)
    whole = [roi for roi in matches if not lobe_from_name(roi.name)]
    if len(whole) > 1 and len({roi.name for roi in whole}) > 1:
        listing = _quoted(roi.name for roi in whole)
        raise InputError(f"Several ROIs could be {name}: {listing}. Give one of them as the `structure`.")
    return whole or matches


def _is_both_lungs(name: str) -> bool:
    return set(normalized_name(name).split()) - WORDS_FOR_BOTH_LUNGS in ({"lung"}, {"lungs"})


def _read_choice(file: "ContourFile", choice: _Choice, selection: Selection) -> ContourCase:
    labels = file.read(choice.numbers)
    masks, _ = find_masks(labels, replace(selection, names=choice.names))
    if selection.names:
        masks = dict(zip(selection.names, masks.values(), strict=True))
    used = _quoted(file.names[number] for number in choice.numbers)
    return ContourCase(masks, labels, None, f"Used the DICOM contours {used} of {file.path.name}.")


def _segment_scan(folder: Path, selection: Selection, roi_list: str) -> ContourCase:
    ct = read_image(folder)
    try:
        masks, labels = find_masks(ct, selection)
    except InputError as error:
        raise InputError(f"{error} To use its contours instead, give one of {roi_list} as the `structure`.") from error
    return ContourCase(masks, with_source(labels, ct), ct, _note_on_segmenting(selection.names, roi_list))


def _note_on_segmenting(names: Sequence[str], roi_list: str) -> str:
    return f"Segmented the lungs in the CT, because its contours lack {' or '.join(names)}. Their ROIs are {roi_list}."


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
