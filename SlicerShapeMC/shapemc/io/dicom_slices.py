"""The slices that DICOM files hold, from their headers. No message quotes a tag that could identify."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage

from shapemc.arrays import Floats
from shapemc.errors import InputError

OUTLINES = ("SEG", "RTSTRUCT")  # modalities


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


@dataclass(frozen=True, eq=False)
class DicomFile:
    """`slices` are those that have a place in the patient and could be part of a scan."""

    path: Path
    uid: str
    series: str
    number: str
    modality: str
    slices: list[Slice]

    @classmethod
    def at(cls, path: Path) -> "DicomFile":
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            kind = header.file_meta.get("MediaStorageSOPClassUID")
            if not (kind or header.get("SOPClassUID")) or (kind == CTImageStorage and "Rows" not in header):
                raise EOFError
            tags = ("SeriesInstanceUID", "SeriesNumber", "Modality")
            series, number, modality = (str(header.get(tag, "?")) for tag in tags)
            is_scan = modality not in (*OUTLINES, "RTDOSE") and "LOCALIZER" not in (header.get("ImageType") or ())
            slices = list(_slices(header)) if is_scan and header.get("Rows") else []
            return cls(path, str(header.get("SOPInstanceUID", path)), series, number, modality, slices)
        except Exception as error:  # pydicom has no one exception for damage, and parses values on first use
            raise InputError(f"The DICOM file {path.name} is damaged. Export the series again.") from error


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
