"""One volume from DICOM files. No tag is kept."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_from_array
from shapemc.io.files import MIN_SLICES, is_dicom, visible_files, visible_folders
from shapemc.io.itk import check_size, itk_reading

# The slices that DICOM files hold. No message quotes a tag that could identify.


OUTLINES = ("SEG", "RTSTRUCT")  # modalities
_TAG_BYTES = {ExplicitVRLittleEndian: 12, ImplicitVRLittleEndian: 8}  # before the pixels, in plain files


@dataclass(frozen=True, eq=False)
class Slice:
    frame: int  # in its file
    origin: Floats
    axes: Floats  # (3, 2) one pixel along a row, and one down a column
    size: tuple[int, int]
    rescale: tuple[float, float]  # slope and intercept

    @property
    def normal(self) -> Floats:
        normal = np.cross(*self.axes.T)
        return normal / np.linalg.norm(normal)


@dataclass(frozen=True)
class _Plain:
    """Where uncompressed 16-bit pixels begin, whether they are signed, and how many high bits are not theirs."""

    start: int
    is_signed: bool
    spare_bits: int

    @classmethod
    def of(cls, header: pydicom.Dataset, file: BinaryIO) -> "_Plain | None":
        """From a file that stands at the end of its header."""
        skip, bits = _TAG_BYTES.get(header.file_meta.get("TransferSyntaxUID")), header.get("BitsStored") or 0
        form = [header.get(tag) for tag in ("BitsAllocated", "HighBit", "PhotometricInterpretation")]
        if not skip or form != [16, bits - 1, "MONOCHROME2"] or file.read(skip)[:4] != b"\xe0\x7f\x10\x00":
            return None
        return cls(file.tell(), bool(header.get("PixelRepresentation")), 16 - bits)

    def read(self, path: Path, shape: tuple[int, ...]) -> NDArray[Any]:
        pixels = np.fromfile(path, "<i2" if self.is_signed else "<u2", math.prod(shape), offset=self.start)
        if pixels.size < math.prod(shape):
            raise InputError(f"The DICOM file {path.name} is cut short. Export the series again.")
        return (pixels << self.spare_bits >> self.spare_bits if self.spare_bits else pixels).reshape(shape)


@dataclass(frozen=True, eq=False)
class DicomFile:
    """`slices` are those that have a place in the patient and could be part of a scan."""

    path: Path
    uid: str
    series: str
    number: str
    modality: str
    slices: list[Slice]
    plain: _Plain | None

    @classmethod
    def at(cls, path: Path) -> "DicomFile":
        try:
            with path.open("rb") as file:
                header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
                plain = _Plain.of(header, file)
            kind = header.file_meta.get("MediaStorageSOPClassUID")
            if not (kind or header.get("SOPClassUID")) or (kind == CTImageStorage and "Rows" not in header):
                raise EOFError
            tags = ("SeriesInstanceUID", "SeriesNumber", "Modality")
            series, number, modality = (str(header.get(tag, "?")) for tag in tags)
            is_scan = modality not in (*OUTLINES, "RTDOSE") and "LOCALIZER" not in (header.get("ImageType") or ())
            slices = list(_slices(header)) if is_scan and header.get("Rows") else []
            return cls(path, str(header.get("SOPInstanceUID", path)), series, number, modality, slices, plain)
        except Exception as error:  # pydicom has no one exception for damage, and parses values on first use
            raise InputError(f"The DICOM file {path.name} is damaged. Export the series again.") from error

    def layers(self) -> dict[Slice, NDArray[Any]]:
        """Each slice's (rows, columns) values, such as HU."""
        shape = (self.slices[-1].frame + 1, *self.slices[0].size[::-1])
        if self.plain:  # SimpleITK would parse the header twice more, which takes longer than the pixels
            frames, applied = self.plain.read(self.path, shape), (1.0, 0.0)
        else:  # it decodes every usual compression, and applies the first frame's slope and intercept to them all
            with itk_reading(self.path, f"DICOM, at {self.path.name}"):
                frames = sitk.GetArrayFromImage(sitk.ReadImage(str(self.path), imageIO="GDCMImageIO"))
            applied = self.slices[0].rescale
        if frames[: shape[0]].shape != shape:
            raise InputError(f"The DICOM file {self.path.name} is in colour, or damaged. Give the scan's own series.")
        return {one: _rescaled(frames[one.frame], applied, one.rescale) for one in self.slices}


def _rescaled(values: NDArray[Any], applied: tuple[float, float], wanted: tuple[float, float]) -> NDArray[Any]:
    """The values under one slope and intercept in place of another. Whole numbers stay so where they can."""
    slope = wanted[0] / applied[0]
    shift = wanted[1] - slope * applied[1]
    if slope == 1 and shift.is_integer() and abs(shift) < 2**30:
        return values + np.int32(shift) if shift else values
    return values * np.float32(slope) + np.float32(shift)


def _slices(header: pydicom.Dataset) -> Iterable[Slice]:
    shared = header.get("SharedFunctionalGroupsSequence") or ()
    for frame, own in enumerate(header.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()]):
        groups = (own, *shared)
        place = _holder("PlanePositionSequence", groups, header).get("ImagePositionPatient")
        turn = _holder("PlaneOrientationSequence", groups, header).get("ImageOrientationPatient")
        spacing = _holder("PixelMeasuresSequence", groups, header).get("PixelSpacing")
        values = _holder("PixelValueTransformationSequence", groups, header)
        if place and turn and spacing:
            axes = np.array(turn, float).reshape(2, 3).T * np.array(spacing, float)[::-1]
            rescale = float(values.get("RescaleSlope") or 1), float(values.get("RescaleIntercept") or 0)
            origin = np.array(place, float).reshape(3)
            if not (np.isfinite(origin).all() and 0 < np.linalg.det(axes.T @ axes) < np.inf):
                raise ValueError("The slice lies nowhere.")
            yield Slice(frame, origin, axes, (header.Columns, header.Rows), rescale)


def _holder(macro: str, groups: Iterable[pydicom.Dataset], header: pydicom.Dataset) -> Any:
    """Where a frame's tags are: in an enhanced file, in its own or the shared groups, and otherwise at the top."""
    return next((group[macro][0] for group in groups if group.get(macro)), header)


# One volume from DICOM files. No tag is kept.


_SAME_PLACE = 0.01  # mm
_WIDEST_GAP = 15.0  # mm


@dataclass(frozen=True, eq=False)
class _Stack:
    """The slices of one series that share their size and axes, without copies. `file` holds `first`."""

    file: DicomFile
    first: Slice
    slices: dict[object, tuple[DicomFile, Slice]] = field(default_factory=dict)

    def takes(self, file: DicomFile, one: Slice) -> bool:
        alike = (file.series, one.size) == (self.file.series, self.first.size)
        return alike and np.abs(one.axes - self.first.axes).max() < 0.005

    def __str__(self) -> str:
        return f"series {self.file.number} ({len(self.slices)} slices, such as {self.file.path.name})"


def read_dicom(path: Path) -> sitk.Image:
    """The folder's volume or, given one file, that file's series. Scouts and other files are passed over."""
    folder = path if path.is_dir() else path.parent
    files = _files_in(folder) if path.is_dir() else [given := DicomFile.at(path)]
    if path.is_file() and len(given.slices) == 1:
        files = [file for file in _files_in(folder) if file.series == given.series] or files
    volumes = _volumes(files)
    if len(volumes) > 1:
        listed = "; ".join(map(str, volumes))
        raise InputError(f"There are several volumes here: {listed}. Give one file of the series that you want.")
    if volumes:
        return _image(volumes[0])
    if any(file.modality in OUTLINES for file in files):
        raise InputError("This is a DICOM segmentation or structure set. Load it in Slicer, and save it as .seg.nrrd.")
    inner = f", such as {below.relative_to(folder)}" if (below := _scan_below(folder)) else ""
    raise InputError(f"There is no DICOM series of {MIN_SLICES} or more slices here. Give the CT's own folder{inner}.")


def holds_volume(folder: Path) -> bool:
    """Whether its own files make a volume. One that is damaged may, and reading it will say so."""
    try:
        return bool(_volumes(_files_in(folder)))
    except InputError:
        return True


def cases_among(paths: list[Path]) -> list[Path]:
    """For DICOM files of one folder, a file of each series; or the folder, if they are all of it and one scan."""
    folder = paths[0].parent
    try:
        files = [DicomFile.at(path) for path in paths]
    except InputError:
        return [folder]  # reading it will name the damaged file
    whole = [file.path for file in files if len(file.slices) > 1]
    slices = [file for file in files if len(file.slices) == 1]
    if set(paths) < set(filter(is_dicom, visible_files(folder))):
        return whole + list({file.series: file.path for file in reversed(slices)}.values())[::-1] or paths[:1]
    scans = [stack.file.path for stack in _volumes(slices)]
    return whole + scans if whole or len(scans) > 1 else [folder]


def _files_in(folder: Path) -> list[DicomFile]:
    return [DicomFile.at(path) for path in visible_files(folder) if is_dicom(path)]


def _scan_below(folder: Path) -> Path | None:
    found = (inner if holds_volume(inner) else _scan_below(inner) for inner in visible_folders(folder))
    return next(filter(None, found), None)


def _volumes(files: list[DicomFile]) -> list[_Stack]:
    """The stacks of enough slices; among them the CTs, and among those the axial ones, if there are any."""
    stacks: list[_Stack] = []
    for file in files:
        for one in file.slices:
            if not (stack := next((stack for stack in stacks if stack.takes(file, one)), None)):
                stacks.append(stack := _Stack(file, one))
            stack.slices[file.uid, one.frame, *one.origin] = file, one
    stacks = [stack for stack in stacks if len(stack.slices) >= MIN_SLICES]
    stacks = [stack for stack in stacks if stack.file.modality == "CT"] or stacks
    return [stack for stack in stacks if np.abs(stack.first.normal).argmax() == 2] or stacks


def _image(stack: _Stack) -> sitk.Image:
    """The slices on an even grid along their normal, interpolated if they are uneven or the gantry was tilted."""
    normal = stack.first.normal
    slices = sorted(stack.slices.values(), key=lambda pair: pair[1].origin @ normal)
    first, origins = slices[0][1], np.array([one.origin for _, one in slices])
    places = np.linalg.solve(np.c_[first.axes, normal], (origins - first.origin).T).T
    heights, gaps = places[:, 2], np.diff(places[:, 2])
    if gaps.min() < _SAME_PLACE:
        raise InputError("Several slices lie at one position, as in a 4D CT. Put each phase in a folder of its own.")
    if gaps.max() > max(_WIDEST_GAP, 3 * np.median(gaps)):
        raise InputError(f"Slices are missing: there is a gap of {gaps.max():.0f} mm. Export the series again.")
    count = round(heights[-1] / np.median(gaps)) + 1
    start = np.floor(places[:, :2].min(axis=0) + 0.01)
    size = first.size + np.ceil(places[:, :2].max(axis=0) - 0.01 - start).astype(int)
    check_size(*size.tolist(), count)

    voxels: NDArray[Any] = np.empty((len(slices), *size[::-1]), np.int16)
    layers = lru_cache(1)(DicomFile.layers)
    for index, ((file, one), shift) in enumerate(zip(slices, places[:, :2] - start, strict=True)):
        layer = layers(file)[one]
        if voxels.dtype == np.int16 and (layer.dtype.kind == "f" or not -(2**15) <= layer.min() <= layer.max() < 2**15):
            voxels = voxels.astype(np.float32)
        if tuple(size) != first.size:
            from scipy.ndimage import affine_transform  # slow to import

            layer = affine_transform(layer, np.ones(2), -shift[::-1], size[::-1], order=1, cval=layer.min())
        voxels[index] = layer
    between = np.interp(np.linspace(0, heights[-1], count), heights, np.arange(len(slices)))
    if count != len(slices) or np.abs(between - np.arange(count)).max() > 0.02:
        below = np.minimum(between.astype(int), len(slices) - 2)
        shares = (between - below).astype(np.float32)
        voxels = np.stack(
            [(1 - share) * voxels[k] + share * voxels[k + 1] for k, share in zip(below, shares, strict=True)]
        )
    to_world = Affine(np.c_[first.axes, normal * heights[-1] / (count - 1)], first.origin + first.axes @ start)
    return image_from_array(Grid((*size.tolist(), count), to_world), voxels)
