"""One volume from DICOM files.

1. Read the header of each file, and list its slices: one for a classic file, and several for an enhanced file.
2. Group the slices into stacks that share their series, size and axes. Choose the axial CT among the stacks.
3. Put the slices in order. Join acquisitions that adjoin each other, and refuse those that show the same region.
4. Find an even grid for the slices. Together they are a `Series`, for which no pixel has been read yet.
5. Decode the pixels, and convert them to the scanner's values, such as HU. Interpolate if the slices are unevenly
   spaced or the gantry was tilted.

The image keeps no tag, and no message quotes a tag that could identify a patient.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom.filereader import read_partial
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage

from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_from_array
from shapemc.io.dicom_pixels import read_frames
from shapemc.io.dicom_source import with_series
from shapemc.io.files import MIN_SLICES, is_dicom, visible_files, visible_folders
from shapemc.io.itk import check_size

SEGMENTATION_MODALITIES = ("SEG", "RTSTRUCT")
NON_SCAN_MODALITIES = (*SEGMENTATION_MODALITIES, "RTDOSE")
MANUFACTURER = "ShapeMC"  # This marks the files that ShapeMC writes.
ACQUISITION_TAGS = ("AcquisitionNumber", "TemporalPositionIdentifier", "TemporalPositionIndex")

# These tolerances allow for the rounding of the decimal numbers in a header. They were set by trial during development.
AXIS_TOLERANCE = 0.005  # mm per pixel. Slices whose axes differ by less belong to one stack.
POSITION_TOLERANCE = 0.01  # mm. Slices that are closer than this lie at one position.
SHIFT_TOLERANCE = 0.01  # pixels. A smaller shift of a slice within its plane is ignored.
SPACING_TOLERANCE = 0.02  # slices. A smaller distance from the even grid needs no interpolation.

# A gap between slices is refused if it exceeds both limits. They were set by trial during development.
MAX_GAP = 15.0  # mm
MAX_GAP_IN_MEDIAN_GAPS = 3

# Acquisitions that adjoin each other repeat a few slices, and two phases repeat about half of all slices.
# The limit lies between the two.
MAX_REPEATED_SHARE = 0.25
# The gaps of two interleaved acquisitions are short and long by turns. Positions that were rounded to 0.1 mm give
# ratios of up to 4 to 3 in a scan with 0.3 mm slices.
MAX_RATIO_OF_SUCCESSIVE_GAPS = 1.5

# A header ends where the pixels or the contours begin.
FIRST_TAGS_OF_CONTENT = {Tag("ROIContourSequence"), Tag("PixelData"), Tag("FloatPixelData")}
CACHED_HEADERS = 5000  # The files of a 4D CT fit. A CT and its contours are each looked at several times.

MAX_INTEGER_INTERCEPT = 2**30  # A pixel plus a smaller intercept fits into 32 bits.


class Rescale(NamedTuple):
    """The linear map from a stored pixel value to the scanner's value, such as HU."""

    slope: float
    intercept: float


@dataclass(frozen=True, eq=False)
class Slice:
    """The geometry of one frame of a DICOM file, in LPS mm.

    Attributes:
        frame: The index of the frame in its file.
        origin: (3,) the centre of the first pixel.
        axes: (3, 2) the step of one pixel along a row, and the step of one pixel down a column.
        size: The number of columns and the number of rows.
        rescale: The map from its stored values to the scanner's.
        acquisition: The tags that tell the acquisitions of one series apart.
    """

    frame: int
    origin: Floats
    axes: Floats
    size: tuple[int, int]
    rescale: Rescale
    acquisition: tuple[str, ...]

    @property
    def normal(self) -> Floats:
        """The (3,) unit normal of the slice's plane."""
        normal = np.cross(*self.axes.T)
        return normal / np.linalg.norm(normal)


@dataclass(frozen=True, eq=False, repr=False)
class DicomFile:
    """What the header of one DICOM file says.

    Attributes:
        slices: The frames that have a position in the patient and could be part of a scan.
        frame_uid: The frame of reference of its coordinates, or an empty string.
        cited_uids: For contours, the series and the slices on which they say that they were drawn.
    """

    path: Path
    class_uid: str
    instance_uid: str
    instance_number: str
    series_uid: str
    series_number: str
    modality: str
    slices: list[Slice]
    frame_uid: str
    patient_id: str
    cited_uids: frozenset[str]
    is_from_shapemc: bool

    @property
    def holds_contours(self) -> bool:
        """Whether the file is an RTSTRUCT or a SEG."""
        return self.modality in SEGMENTATION_MODALITIES


Member = tuple[DicomFile, Slice]
"""A slice with its file."""


@dataclass(frozen=True, eq=False)
class SliceStack:
    """The slices of one series that share their size and axes.

    Attributes:
        first_file: The file of the first slice that was found.
        first_slice: That slice, with which the others are compared.
        members: Each slice with its file. The key identifies the slice, so that a copy of a file counts once.
    """

    first_file: DicomFile
    first_slice: Slice
    members: dict[object, Member] = field(default_factory=dict)

    def accepts(self, file: DicomFile, candidate: Slice) -> bool:
        """Return whether a slice of this file belongs to the stack."""
        if file.series_uid != self.first_file.series_uid or candidate.size != self.first_slice.size:
            return False
        return np.abs(candidate.axes - self.first_slice.axes).max() < AXIS_TOLERANCE

    def __str__(self) -> str:
        file = self.first_file
        return f"series {file.series_number} ({len(self.members)} slices, such as {file.path.name})"


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """The slices of one volume, and the even grid on which `read_volume` puts them.

    Attributes:
        members: The slices in the order of their heights.
        heights: (slices,) the distance in mm of each slice from the first one, along their normal.
        grid: Its third axis is the normal. It covers all slices, which a tilted gantry shifts within their planes.
        missing_heights: The heights of further slices, which contours show to exist but whose files are not here.
    """

    members: list[Member]
    heights: Floats
    grid: Grid
    missing_heights: tuple[float, ...] = ()

    def __repr__(self) -> str:
        return f"Series({len(self.members)} slices)"


def read_dicom(path: Path) -> sitk.Image:
    """Return the volume in a folder or, given one file, that file's series. Scouts and other files are ignored."""
    return read_volume(find_series(path))


def find_series(path: Path) -> Series:
    """Return the series that `read_dicom` reads. A file also chooses among acquisitions that show the same region."""
    if path.is_dir():
        folder = path
        files = read_headers(folder)
    else:
        folder = path.parent
        files = _series_of(read_header(path))

    stacks = find_volumes(files)
    if len(stacks) == 1:
        return series_of_stack(stacks[0], chosen_path=path.absolute())
    if stacks:
        listing = "; ".join(map(str, stacks))
        raise InputError(f"There are several volumes here: {listing}. Give one file of the series that you want.")
    scan_folder = _find_scan_below(folder)
    hint = f", such as {scan_folder.relative_to(folder)}" if scan_folder else ""
    raise InputError(f"There is no DICOM series of {MIN_SLICES} or more slices here. Give the CT's own folder{hint}.")


def holds_volume(folder: Path) -> bool:
    """Return whether the files directly in a folder make a volume.

    A folder with a damaged file counts as one, so that reading it reports the damage.
    """
    try:
        return bool(find_volumes(read_headers(folder)))
    except InputError:
        return True


def cases_among(paths: list[Path]) -> list[Path]:
    """Return one path for each scan among DICOM files of one folder, such as those that a shell pattern gave.

    That is one file of each series, or the folder itself if the paths are all its DICOM files and make one scan.
    Structure sets and segmentations that come without a scan are each a case.
    """
    folder = paths[0].parent
    try:
        files = {path: read_header(path) for path in paths}
    except InputError:
        return [folder]  # Reading the folder will name the damaged file.
    contour_paths = [path for path, file in files.items() if file.holds_contours]
    multi_frame_paths = [path for path, file in files.items() if len(file.slices) > 1]
    single_frame_files = {path: file for path, file in files.items() if len(file.slices) == 1}

    all_dicom_paths = {path for path in visible_files(folder) if is_dicom(path)}
    if set(paths) < all_dicom_paths:
        # The user chose some of the folder's files, and each of them stands for its whole series.
        first_path_of_series: dict[str, Path] = {}
        for path, file in single_frame_files.items():
            first_path_of_series.setdefault(file.series_uid, path)
        return [*multi_frame_paths, *first_path_of_series.values()] or contour_paths or paths[:1]

    stacks = find_volumes(list(single_frame_files.values()))
    series_paths = [folder / stack.first_file.path.name for stack in stacks]
    if multi_frame_paths or len(series_paths) > 1:
        return multi_frame_paths + series_paths
    return contour_paths if contour_paths and not series_paths else [folder]


# Step 1: the headers.


def read_headers(folder: Path) -> list[DicomFile]:
    """Return the headers of the DICOM files directly in a folder."""
    return [read_header(path) for path in visible_files(folder) if is_dicom(path)]


def _series_of(file: DicomFile) -> list[DicomFile]:
    """Return the files of this file's series in its folder. A file that is not a single slice stands alone."""
    if len(file.slices) != 1:
        return [file]
    series = [other for other in read_headers(file.path.parent) if other.series_uid == file.series_uid]
    return series or [file]


def read_header(path: Path) -> DicomFile:
    """Return what a file's header says, and refuse a damaged one."""
    status = path.stat()
    return _read_header(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=CACHED_HEADERS)
def _read_header(path: Path, _version: tuple[int, ...]) -> DicomFile:
    try:
        with path.open("rb") as file:
            header = read_partial(file, lambda tag, _vr, _length: tag in FIRST_TAGS_OF_CONTENT, force=True)
        storage_class = header.file_meta.get("MediaStorageSOPClassUID")
        lacks_class = not (storage_class or header.get("SOPClassUID"))
        if lacks_class or (storage_class == CTImageStorage and "Rows" not in header):
            raise EOFError("The header ends early.")

        modality = str(header.get("Modality", "?"))
        is_scout = "LOCALIZER" in (header.get("ImageType") or ())
        is_scan = modality not in NON_SCAN_MODALITIES and not is_scout and bool(header.get("Rows"))
        links = _links_of_contours(header) if modality in SEGMENTATION_MODALITIES else {}
        frame_uids = links.get("FrameOfReferenceUID", []) + links.get("ReferencedFrameOfReferenceUID", [])
        return DicomFile(
            path=path,
            class_uid=str(header.get("SOPClassUID") or storage_class),
            instance_uid=str(header.get("SOPInstanceUID", path)),
            instance_number=_text_of(header, "InstanceNumber"),
            series_uid=str(header.get("SeriesInstanceUID", "?")),
            series_number=str(header.get("SeriesNumber", "?")),
            modality=modality,
            slices=list(list_slices(header)) if is_scan else [],
            frame_uid=_text_of(header, "FrameOfReferenceUID") or next(iter(frame_uids), ""),
            patient_id=_text_of(header, "PatientID"),
            cited_uids=frozenset(links.get("SeriesInstanceUID", []) + links.get("ReferencedSOPInstanceUID", [])),
            is_from_shapemc=_text_of(header, "Manufacturer") == MANUFACTURER,
        )
    except Exception as error:  # pydicom has no single exception for damage, and it parses a value on first use.
        raise InputError(f"The DICOM file {path.name} is damaged. Export the series again.") from error


def _links_of_contours(header: pydicom.Dataset) -> dict[str, list[str]]:
    """Return the identifiers, by their keywords, in the sequences with which contours refer to their scan."""
    links = defaultdict(list)
    for keyword in ("ReferencedFrameOfReferenceSequence", "ReferencedSeriesSequence", "StructureSetROISequence"):
        for item in header.get(keyword) or ():
            for element in item.iterall():
                if element.VR == "UI" and element.value:
                    links[element.keyword].append(str(element.value))
    return links


def _text_of(tags: pydicom.Dataset, keyword: str) -> str:
    """Return a tag's value without parsing it, so that an invalid value of a minor tag does not spoil the file."""
    value = getattr(tags.get_item(keyword), "value", "")
    return value.decode("latin-1").strip(" \0") if isinstance(value, bytes) else str(value or "")


def list_slices(header: pydicom.Dataset, frames: Iterable[int] | None = None) -> Iterator[Slice]:
    """Yield all frames, or those with these indices, if they state their position, orientation and spacing."""
    shared_groups = header.get("SharedFunctionalGroupsSequence") or ()
    frame_groups = header.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()]
    for frame in range(len(frame_groups)) if frames is None else frames:
        groups = (frame_groups[frame], *shared_groups)
        position = frame_tags("PlanePositionSequence", groups, header).get("ImagePositionPatient")
        orientation = frame_tags("PlaneOrientationSequence", groups, header).get("ImageOrientationPatient")
        spacing = frame_tags("PixelMeasuresSequence", groups, header).get("PixelSpacing")
        if not (position and orientation and spacing):
            continue

        # PixelSpacing gives the distance between rows first, but the orientation gives the direction along a row first.
        axes = np.array(orientation, float).reshape(2, 3).T * np.array(spacing, float)[::-1]
        origin = np.array(position, float).reshape(3)
        if not (np.isfinite(origin).all() and 0 < np.linalg.det(axes.T @ axes) < np.inf):
            raise ValueError("The position or the axes of a slice are not valid.")

        value_tags = frame_tags("PixelValueTransformationSequence", groups, header)
        rescale = Rescale(
            slope=float(value_tags.get("RescaleSlope") or 1),
            intercept=float(value_tags.get("RescaleIntercept") or 0),
        )
        content_tags = frame_tags("FrameContentSequence", groups, header)
        acquisition = tuple(_text_of(content_tags, keyword) for keyword in ACQUISITION_TAGS)
        yield Slice(frame, origin, axes, (header.Columns, header.Rows), rescale, acquisition)


def frame_tags(sequence: str, groups: Iterable[pydicom.Dataset], header: pydicom.Dataset) -> Any:
    """Return the dataset with a frame's tags: a functional group's sequence in an enhanced file, or else the header."""
    for group in groups:
        if group.get(sequence):
            return group[sequence][0]
    return header


# Step 2: the stacks.


def find_volumes(files: list[DicomFile], min_slices: int = MIN_SLICES) -> list[SliceStack]:
    """Return the stacks that have enough slices. CT is preferred to other modalities, and axial to other planes."""
    stacks: list[SliceStack] = []
    for file in files:
        for dicom_slice in file.slices:
            stack = next((stack for stack in stacks if stack.accepts(file, dicom_slice)), None)
            if stack is None:
                stack = SliceStack(file, dicom_slice)
                stacks.append(stack)
            identity = (file.instance_uid, dicom_slice.frame, *dicom_slice.origin)
            stack.members[identity] = (file, dicom_slice)

    volumes = [stack for stack in stacks if len(stack.members) >= min_slices]
    ct_volumes = [stack for stack in volumes if stack.first_file.modality == "CT"]
    volumes = ct_volumes or volumes
    axial_volumes = [stack for stack in volumes if np.abs(stack.first_slice.normal).argmax() == 2]
    return axial_volumes or volumes


def _find_scan_below(folder: Path) -> Path | None:
    """Return the first folder below this one, at any depth, that holds a volume."""
    for subfolder in visible_folders(folder):
        scan_folder = subfolder if holds_volume(subfolder) else _find_scan_below(subfolder)
        if scan_folder:
            return scan_folder
    return None


# Step 3: the order of the slices.


def _slices_of_one_volume(stack: SliceStack, chosen_path: Path | None) -> list[Member]:
    """Return the stack's slices in the order of their heights, with each region of the patient shown once."""
    normal = stack.first_slice.normal
    acquisitions = _split_acquisitions(list(stack.members.values()), normal)
    for group in (acquisitions, [one for one in acquisitions if any(file.path == chosen_path for file, _ in one)]):
        members = _join_acquisitions(group, normal)
        repeated_share = 1 - len(members) / max(sum(map(len, group)), 1)
        is_too_short = group is not acquisitions and len(members) < MIN_SLICES
        if repeated_share <= MAX_REPEATED_SHARE and not is_too_short and not _is_interleaved(members, normal):
            return members

    cause = "The series holds several acquisitions of the same region, as a 4D CT does."
    paths = list(dict.fromkeys(one[0][0].path for one in acquisitions if len(one) >= MIN_SLICES))
    if len(paths) > 1:
        raise InputError(f"{cause} Give one file of the one that you want, such as {paths[0].name} or {paths[1].name}.")
    raise InputError(f"{cause} Put each phase in a folder of its own.")


def _heights(members: list[Member], normal: Floats) -> Floats:
    return np.array([dicom_slice.origin @ normal for _, dicom_slice in members])


def _split_acquisitions(members: list[Member], normal: Floats) -> list[list[Member]]:
    """Return the slices of each acquisition, by their tags, and by the passes that their instance numbers show."""
    members_by_tags: dict[tuple[str, ...], list[Member]] = defaultdict(list)
    for file, dicom_slice in members:
        members_by_tags[dicom_slice.acquisition].append((file, dicom_slice))
    return [one_pass for group in members_by_tags.values() for one_pass in _split_passes(group, normal)]


def _split_passes(members: list[Member], normal: Floats) -> list[list[Member]]:
    """Split the slices wherever their order of numbering goes back along the patient, unless that order is random."""
    if len(members) < 2 * MIN_SLICES or not all(file.instance_number.isdecimal() for file, _ in members):
        return [members]
    numbered = sorted(members, key=lambda member: (int(member[0].instance_number), member[1].frame))
    steps = np.diff(_heights(numbered, normal))
    starts = np.flatnonzero(steps * np.median(steps) <= 0) + 1
    passes = [numbered[start:stop] for start, stop in pairwise([0, *starts, len(numbered)])]
    return passes if min(map(len, passes)) >= MIN_SLICES else [members]


def _join_acquisitions(acquisitions: list[list[Member]], normal: Floats) -> list[Member]:
    """Return the slices in the order of their heights. Where acquisitions overlap, the longer one gives the slices."""
    kept: list[Member] = []
    covered_ranges = np.empty((0, 2))
    for acquisition in sorted(acquisitions, key=lambda one: (-len(one), _heights(one, normal).min())):
        heights = _heights(acquisition, normal)
        is_in_range = (covered_ranges[:, :1] <= heights) & (heights <= covered_ranges[:, 1:])
        kept += [acquisition[index] for index in np.flatnonzero(~is_in_range.any(axis=0))]
        covered_ranges = np.vstack([covered_ranges, [heights.min(), heights.max()]])

    kept.sort(key=lambda member: member[1].origin @ normal)
    is_new_position = np.diff(_heights(kept, normal), prepend=-np.inf) >= POSITION_TOLERANCE
    return list(compress(kept, is_new_position))


def _is_interleaved(members: list[Member], normal: Floats) -> bool:
    """Return whether the gaps between the ordered slices are short and long by turns."""
    gaps = np.diff(_heights(members, normal))
    if len(gaps) < MIN_SLICES:
        return False
    ratios = np.maximum(gaps[1:] / gaps[:-1], gaps[:-1] / gaps[1:])
    return bool(np.median(ratios) > MAX_RATIO_OF_SUCCESSIVE_GAPS)


# Step 4: the grid.


def series_of_stack(stack: SliceStack, chosen_path: Path | None = None) -> Series:
    """Return the stack's volume. If its acquisitions show the same region, return the one of the chosen file."""
    members = _slices_of_one_volume(stack, chosen_path)
    normal = stack.first_slice.normal
    _, lowest_slice = members[0]

    # Express each slice's origin as a shift within the plane, in pixels, and a height along the normal, in mm.
    # The shifts are zero unless the gantry was tilted.
    origins = np.array([dicom_slice.origin for _, dicom_slice in members])
    basis = np.c_[lowest_slice.axes, normal]
    coordinates = np.linalg.solve(basis, (origins - lowest_slice.origin).T).T
    shifts = coordinates[:, :2]
    heights = coordinates[:, 2]
    gaps = np.diff(heights)
    if gaps.max() > max(MAX_GAP, MAX_GAP_IN_MEDIAN_GAPS * np.median(gaps)):
        raise InputError(f"Slices are missing: there is a gap of {gaps.max():.0f} mm. Export the series again.")

    # The grid covers all the shifted slices, and its spacing along the normal is close to the median gap.
    plane_start = np.floor(shifts.min(axis=0) + SHIFT_TOLERANCE)
    plane_size = lowest_slice.size + np.ceil(shifts.max(axis=0) - SHIFT_TOLERANCE - plane_start).astype(int)
    plane_count = round(heights[-1] / np.median(gaps)) + 1
    size = (*plane_size.tolist(), plane_count)
    check_size(*size)
    matrix = np.c_[lowest_slice.axes, normal * heights[-1] / (plane_count - 1)]
    origin = lowest_slice.origin + lowest_slice.axes @ plane_start
    return Series(members, heights, Grid(size, Affine(matrix, origin)))


# Step 5: the pixels.


def read_volume(series: Series) -> sitk.Image:
    """Return the series as an image on its grid, which remembers the series."""
    origins = np.array([dicom_slice.origin for _, dicom_slice in series.members])
    shifts = series.grid.indices(origins)[:, :2]
    voxels = _stack_pixels(series.members, shifts, np.array(series.grid.size[:2]))
    voxels = _interpolate_evenly(voxels, series.heights, series.grid.size[2])
    return with_series(image_from_array(series.grid, voxels), series)


def _read_pixels(file: DicomFile) -> dict[Slice, NDArray[Any]]:
    """Return the (rows, columns) values of each slice of the file, in the scanner's unit."""
    column_count, row_count = file.slices[0].size
    shape = (file.slices[-1].frame + 1, row_count, column_count)
    frames = read_frames(file.path)
    if frames[: shape[0]].shape != shape:
        raise InputError(f"The DICOM file {file.path.name} is in colour, or damaged. Give the scan's own series.")
    return {dicom_slice: _rescale(frames[dicom_slice.frame], dicom_slice.rescale) for dicom_slice in file.slices}


def _rescale(values: NDArray[Any], rescale: Rescale) -> NDArray[Any]:
    """Return stored values in the scanner's unit. Integers stay integers if they can."""
    slope, intercept = rescale
    if slope == 1 and intercept == 0:
        return values
    if slope == 1 and intercept.is_integer() and abs(intercept) < MAX_INTEGER_INTERCEPT:
        return values + np.int32(intercept)
    return values * np.float32(slope) + np.float32(intercept)


def _stack_pixels(members: list[Member], shifts: Floats, plane_size: Ints) -> NDArray[Any]:
    """Return the (slices, rows, columns) values: int16 if all of them fit, and float32 otherwise.

    `shifts` is (slices, 2) and `plane_size` is (2,). Both are in pixels, with the columns before the rows.
    """
    voxels: NDArray[Any] = np.empty((len(members), *plane_size[::-1]), np.int16)
    read_pixels = lru_cache(maxsize=1)(_read_pixels)  # An enhanced file is decoded once for all its frames.
    for index, (file, dicom_slice) in enumerate(members):
        pixels = read_pixels(file)[dicom_slice]
        if voxels.dtype == np.int16 and not _fits_int16(pixels):
            voxels = voxels.astype(np.float32)
        if tuple(plane_size) != dicom_slice.size:
            from scipy.ndimage import affine_transform  # Importing SciPy is slow.

            offset = -shifts[index, ::-1]
            pixels = affine_transform(pixels, np.ones(2), offset, plane_size[::-1], order=1, cval=pixels.min())
        voxels[index] = pixels
    return voxels


def _fits_int16(values: NDArray[Any]) -> bool:
    limits = np.iinfo(np.int16)
    return values.dtype.kind != "f" and limits.min <= values.min() and values.max() <= limits.max


def _interpolate_evenly(voxels: NDArray[Any], heights: Floats, plane_count: int) -> NDArray[Any]:
    """Return `plane_count` evenly spaced planes, interpolated linearly between slices at these heights in mm."""
    slice_count = len(heights)
    even_heights = np.linspace(0, heights[-1], plane_count)
    fractional_indices = np.interp(even_heights, heights, np.arange(slice_count))
    if plane_count == slice_count and np.abs(fractional_indices - np.arange(plane_count)).max() <= SPACING_TOLERANCE:
        return voxels

    lower_indices = np.minimum(fractional_indices.astype(int), slice_count - 2)
    upper_weights = (fractional_indices - lower_indices).astype(np.float32)
    planes = []
    for lower, weight in zip(lower_indices, upper_weights, strict=True):
        planes.append((1 - weight) * voxels[lower] + weight * voxels[lower + 1])
    return np.stack(planes)
