"""The tags that an RTSTRUCT and a SEG share: the CT's patient and study, and a new series from research software."""

from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import pydicom
from pydicom import Dataset
from pydicom.uid import UID, generate_uid

from shapemc import __version__
from shapemc.errors import InputError
from shapemc.io.dicom import MANUFACTURER, DicomFile, Series, Slice

# The standard requires these tags, but they may be empty.
REQUIRED_COPIED_TAGS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PositionReferenceIndicator"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
OPTIONAL_COPIED_TAGS = (
    *("SpecificCharacterSet", "IssuerOfPatientID", "StudyDescription"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
UTF_8 = "ISO_IR 192"

DESCRIPTION = "ShapeMC research result, not for clinical use"
SERIES_NUMBER = 9001  # A high number puts the series after the scanner's own in a viewer's list.
MAX_NAME_BYTES = 64  # The value representation LO holds no more.

# The colours of the structures, as sRGB and in DICOM's scaling of CIELab. They are those of a `.seg.nrrd` file.
RGB_COLOURS = ([23, 196, 71], [196, 26, 99], [242, 214, 145], [112, 184, 209])
LAB_COLOURS = ([45644, 15811, 46051], [28498, 49770, 33612], [56682, 33066, 42545], [46682, 28450, 27879])


def dataset_of(**tags: Any) -> Dataset:
    """Return a dataset with these tags, given by their keywords."""
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


class TargetSlice(NamedTuple):
    """A slice on which structures are written. It has no file if that part of the series is not here."""

    geometry: Slice
    file: DicomFile | None

    def references(self) -> list[Dataset]:
        """Return the items of a sequence that refers to the slice: one, or none if it has no file."""
        if self.file is None:
            return []
        item = dataset_of(ReferencedSOPClassUID=self.file.class_uid, ReferencedSOPInstanceUID=self.file.instance_uid)
        if len(self.file.slices) > 1:
            item.ReferencedFrameNumber = self.geometry.frame + 1
        return [item]


def target_slices(series: Series) -> list[TargetSlice]:
    """Return the slices of the series in their order, including those whose files are missing."""
    _, lowest = series.members[0]
    normal = lowest.normal
    slices = [TargetSlice(dicom_slice, file) for file, dicom_slice in series.members]
    for height in series.missing_heights:
        slices.append(TargetSlice(replace(lowest, origin=lowest.origin + height * normal), None))
    return sorted(slices, key=lambda target: float(target.geometry.origin @ normal))


def valid_name(name: str) -> str:
    """Return a structure's name as DICOM can store it."""
    printable = "".join(letter if letter.isprintable() and letter != "\\" else " " for letter in name)
    return printable.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip() or "structure"


def new_instance(series: Series, modality: str, class_uid: str, syntax: UID, names: list[str]) -> Dataset:
    """Return the only instance of a new series in the study of `series`. It will hold structures with these names."""
    first_file, _ = series.members[0]
    source = pydicom.dcmread(first_file.path, stop_before_pixels=True, force=True)
    if source.get("SOPInstanceUID") != first_file.instance_uid or not source.get("StudyInstanceUID"):
        raise InputError(
            f"The CT's file {first_file.path.name} lacks the identifiers of its study or slice, or has changed since "
            "it was read. Export the series again, or write a .seg.nrrd file."
        )

    dataset = dataset_of(**dict.fromkeys(REQUIRED_COPIED_TAGS, ""))
    for keyword in (*REQUIRED_COPIED_TAGS, *OPTIONAL_COPIED_TAGS):
        if source.get(keyword):
            dataset.add(source[keyword])
    if not all(name.isascii() for name in names):
        dataset.decode()
        dataset.SpecificCharacterSet = UTF_8

    now = datetime.now()
    date = now.strftime("%Y%m%d")
    time = now.strftime("%H%M%S")
    dataset.update(
        dataset_of(
            SOPClassUID=class_uid,
            SOPInstanceUID=generate_uid(prefix=None),
            InstanceCreationDate=date,
            InstanceCreationTime=time,
            InstanceNumber=1,
            StudyInstanceUID=source.StudyInstanceUID,
            FrameOfReferenceUID=first_file.frame_uid or generate_uid(prefix=None),
            Modality=modality,
            SeriesInstanceUID=generate_uid(prefix=None),
            SeriesNumber=SERIES_NUMBER,
            SeriesDate=date,
            SeriesTime=time,
            SeriesDescription=DESCRIPTION,
            Manufacturer=MANUFACTURER,
            ManufacturerModelName=MANUFACTURER,
            DeviceSerialNumber="none",
            SoftwareVersions=__version__,
        )
    )
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset
