"""Synthetic DICOM files for tests: a CT series, and structure sets as a clinic would export them."""

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, dcmread
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

PATIENT = {"PatientName": "SECRET^NAME", "PatientID": "SECRET-ID"}


def make_dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.file_meta = getattr(dataset, "file_meta", FileMetaDataset())
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_ct(ct, folder, slices=None, **tags):
    """Write a SimpleITK image, or some of its slices, as a new series, and return the folder."""
    series_tags = {name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    for k in range(ct.GetDepth()) if slices is None else slices:
        dataset = make_dataset(
            SOPClassUID=CTImageStorage,
            Modality="CT",
            ImagePositionPatient=np.round(ct.TransformIndexToPhysicalPoint((0, 0, k)), 4).tolist(),
            ImageOrientationPatient=np.reshape(ct.GetDirection(), (3, 3)).T[:2].round(8).ravel().tolist(),
            PixelSpacing=list(ct.GetSpacing()[1::-1]),
            SliceThickness=ct.GetSpacing()[2],
            **({"SeriesNumber": 1, "InstanceNumber": k + 1} | series_tags | PATIENT | tags),
        )
        dataset.set_pixel_data(sitk.GetArrayViewFromImage(ct)[k].astype(np.int16), "MONOCHROME2", 16)
        save(dataset, folder / f"{k:03}.dcm")
    return folder


def blank_ct(size=(41, 37, 20), spacing=(1.0, 1.5, 3.0), origin=(-20.0, -27.0, 0.0)):
    ct = sitk.Image(size, sitk.sitkInt16) - 1000
    ct.SetSpacing(spacing)
    ct.SetOrigin(origin)
    return ct


def square(half_width, z, x=0.0):
    """Return the corners of an axial square around (x, 0). With `blank_ct`, no pixel's centre lies on its edges."""
    corners = (half_width + 0.25) * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) + [x, 0]
    return np.c_[corners, np.full(4, z)]


def write_rtstruct(path, rois, ct_folder=None, *, cite=True, **tags):
    """Write lists of (n, 3) polygons by their names. With `cite=False` only the frame of reference matches the CT."""
    ct = dcmread(ct_folder / min(file.name for file in ct_folder.iterdir())) if ct_folder else Dataset()
    frame_uid = ct.get("FrameOfReferenceUID", generate_uid())
    series = make_dataset(SeriesInstanceUID=ct.SeriesInstanceUID if ct_folder and cite else generate_uid())
    study = make_dataset(RTReferencedSeriesSequence=[series])
    dataset = make_dataset(
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            make_dataset(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[make_dataset(ROINumber=n, ROIName=name) for n, name in enumerate(rois, 1)],
        ROIContourSequence=[
            make_dataset(ReferencedROINumber=number, ContourSequence=[_contour(points) for points in polygons])
            for number, polygons in enumerate(rois.values(), 1)
        ],
        **(PATIENT | tags),
    )
    return save(dataset, path)


def _contour(points):
    kind = "POINT" if len(points) == 1 else "CLOSED_PLANAR"
    return make_dataset(ContourGeometricType=kind, ContourData=np.round(points, 3).ravel().tolist())


def as_clinic_file(path, names=None):
    """Make one of ShapeMC's structure sets look like a clinic's, and give its ROIs these names."""
    dataset = dcmread(path)
    dataset.Manufacturer = "A planning system"
    for roi, name in zip(dataset.StructureSetROISequence, names or (), strict=False):
        roi.ROIName = name
    dataset.save_as(path)
    return path
