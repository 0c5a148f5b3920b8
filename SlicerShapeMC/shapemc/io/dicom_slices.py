"""The slices that DICOM files hold. No message quotes a tag that could identify."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.io.itk import itk_reading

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
