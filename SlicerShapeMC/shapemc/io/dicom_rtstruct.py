"""The RT Structure Set (DICOM PS3.3, A.19), which holds each structure as planar polygons in LPS mm."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydicom import DataElement, Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.grid import Grid
from shapemc.io.dicom import Series
from shapemc.io.dicom_header import DESCRIPTION, RGB_COLOURS, TargetSlice, dataset_of, new_instance, target_slices
from shapemc.io.dicom_layout import Layout, Roi, inferred_layout, layout_on_series, normal_of
from shapemc.io.dicom_polygons import crop_to_patch, fill_polygons, trace_polygons

CONTOUR_DATA = Tag("ContourData")
XOR_TYPE = "CLOSEDPLANAR_XOR"
CLOSED_TYPES = ("CLOSED_PLANAR", XOR_TYPE)  # Points and open lines enclose nothing.
STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, the class by which a study is referred to.
LUNG_ROI_NAMES = ("Lung_R", "Lung_L")

MAX_DISTANCE_FROM_PLANE = 0.5  # mm. This allows for rounded coordinates and directions. It was not tuned.
NORMAL_DECIMALS = 4  # Rounding makes the normal of axial contours exactly axial.

# The pixels of contours that come without their CT. A small structure gets finer pixels.
MAX_PIXEL_SIZE = 1.0  # mm, as in a chest CT
MIN_PIXELS_ACROSS = 128
MARGIN_PIXELS = 8


# Reading


def roi_names(dataset: Dataset) -> dict[int, str]:
    """Return the name of each ROI that has a closed contour, by its number."""
    stored: object = dataset.get_item("ROIContourSequence")
    if stored is None or (isinstance(stored, RawDataElement) and len(stored.value or b"") < stored.length):
        raise EOFError("The contours end early.")
    names = {int(roi.ROINumber): str(roi.get("ROIName") or "") for roi in dataset.StructureSetROISequence}
    return {
        number: names.get(number) or f"ROI {number}"
        for number, contours in _contours_by_roi(dataset).items()
        if any(map(_is_closed, contours))
    }


def read_rois(dataset: Dataset, names: dict[int, str], series: Series | None) -> tuple[list[Roi], Grid]:
    """Return the ROIs with these numbers and names, filled on a grid that suits the series, and that grid."""
    contours = _contours_by_roi(dataset)
    polygons = {number: [_points(item) for item in contours[number] if _is_closed(item)] for number in names}
    layout = _choose_layout(dataset, [polygon for group in polygons.values() for polygon in group], series)
    rois = []
    for number, name in names.items():
        is_xor = any(item.get("ContourGeometricType") == XOR_TYPE for item in contours[number])
        rois.append(_fill_roi(name, polygons[number], layout, is_xor))
    return rois, layout.grid


def _contours_by_roi(dataset: Dataset) -> dict[int, list[Dataset]]:
    contours: dict[int, list[Dataset]] = defaultdict(list)
    for roi in dataset.ROIContourSequence:
        contours[int(roi.ReferencedROINumber)] += roi.get("ContourSequence") or []
    return contours


def _is_closed(contour: Dataset) -> bool:
    return contour.get("ContourGeometricType") in CLOSED_TYPES and _contour_text(contour).count(b"\\") >= 8


def _contour_text(contour: Dataset) -> bytes:
    """Return a contour's coordinates as they are stored. pydicom would make a slow Python object of each number."""
    return (getattr(contour.get_item(CONTOUR_DATA), "value", None) or b"").rstrip(b" \0")


def _points(contour: Dataset) -> Floats:
    points = np.array(_contour_text(contour).split(b"\\"), float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("A coordinate is not a number.")
    return points


def _choose_layout(dataset: Dataset, polygons: list[Floats], series: Series | None) -> Layout:
    if series is not None and _are_planar(polygons, normal_of(series.grid)):
        plane = series.grid
        layout = layout_on_series(series, _heights(polygons, normal_of(plane)))
        if layout is not None:
            return layout
    else:
        plane = _plane_around(polygons)

    # The other ROIs, such as the body's outline, show where the scan had slices. Three points of a contour are enough.
    beginnings = [
        np.array(_contour_text(item).split(b"\\", 9)[:9], float).reshape(3, 3)
        for contours in _contours_by_roi(dataset).values()
        for item in filter(_is_closed, contours)
    ]
    parallel = [points for points in beginnings if _are_planar([points], normal_of(plane))]
    return inferred_layout(plane, _heights(parallel, normal_of(plane)))


def _heights(polygons: Sequence[Floats], normal: Floats) -> Floats:
    return np.array([polygon[0] @ normal for polygon in polygons])


def _are_planar(polygons: Sequence[Floats], normal: Floats) -> bool:
    return all(np.ptp(polygon @ normal) <= MAX_DISTANCE_FROM_PLANE for polygon in polygons)


def _plane_around(polygons: list[Floats]) -> Grid:
    """Return a grid whose first two axes lie in the planes of the polygons, and which holds all of them."""
    area_vectors = np.array([np.cross(polygon, np.roll(polygon, -1, axis=0)).sum(axis=0) for polygon in polygons])
    largest = area_vectors[np.linalg.norm(area_vectors, axis=1).argmax()]
    main_axis = np.abs(largest).argmax()
    if not largest.any():
        raise InputError("The contours enclose no area. Choose another `structure`.")
    normal = (largest / largest[main_axis]).round(NORMAL_DECIMALS)
    normal /= np.linalg.norm(normal)
    if not _are_planar(polygons, normal):
        raise InputError("The contours do not lie in parallel planes. Export them on the slices of one scan.")

    second_axis = np.cross(normal, np.eye(3)[(main_axis + 1) % 3])
    second_axis /= np.linalg.norm(second_axis)
    axes = np.c_[np.cross(second_axis, normal), second_axis, normal]
    points = np.concatenate(polygons)
    pixel_size = min(MAX_PIXEL_SIZE, np.ptp(points @ axes[:, :2], axis=0).max() / MIN_PIXELS_ACROSS)
    return Grid.around(points, pixel_size, MARGIN_PIXELS * pixel_size, axes)


def _fill_roi(name: str, polygons: list[Floats], layout: Layout, is_xor: bool) -> Roi:
    to_indices = layout.grid.to_world.inverse()
    polygons_by_plane = defaultdict(list)
    for polygon, height in zip(polygons, _heights(polygons, normal_of(layout.grid)), strict=True):
        for plane in layout.planes_at(height):
            polygons_by_plane[plane].append(to_indices(polygon)[:, :2])

    patches = []
    for plane, group in polygons_by_plane.items():
        patch = crop_to_patch(fill_polygons(group, layout.grid.shape[1:], exclusive_or=is_xor))
        if patch is not None:
            patches.append((plane, patch))
    return Roi(name, patches)


# Writing


def make_rtstruct(rois: Sequence[Roi], series: Series) -> Dataset:
    """Return a structure set of ROIs whose planes are the series' `target_slices`."""
    # With explicit value representations, a contour could not be longer than 64 kB.
    dataset = new_instance(series, "RTSTRUCT", RTStructureSetStorage, ImplicitVRLittleEndian, [r.name for r in rois])
    dataset.OperatorsName = ""
    dataset.StructureSetLabel = "ShapeMC research"
    dataset.StructureSetDescription = DESCRIPTION
    dataset.StructureSetDate = dataset.SeriesDate
    dataset.StructureSetTime = dataset.SeriesTime
    dataset.ApprovalStatus = "UNAPPROVED"

    slices = target_slices(series)
    references = [item for target in slices for item in target.references()]
    series_item = dataset_of(SeriesInstanceUID=series.members[0][0].series_uid, ContourImageSequence=references)
    study_item = dataset_of(
        ReferencedSOPClassUID=STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series_item],
    )
    dataset.ReferencedFrameOfReferenceSequence = [
        dataset_of(FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study_item])
    ]

    dataset.StructureSetROISequence = []
    dataset.ROIContourSequence = []
    dataset.RTROIObservationsSequence = []
    for number, roi in enumerate(rois, 1):
        description = dataset_of(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIName=roi.name,
            ROIGenerationAlgorithm="AUTOMATIC",
            ROIGenerationDescription=DESCRIPTION,
        )
        drawing = dataset_of(ReferencedROINumber=number, ROIDisplayColor=RGB_COLOURS[(number - 1) % len(RGB_COLOURS)])
        drawing.ContourSequence = [
            _contour_item(polygon, slices[index]) for index, patch in roi.patches for polygon in trace_polygons(patch)
        ]
        observation = dataset_of(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIInterpretedType="ORGAN" if roi.name in LUNG_ROI_NAMES else "",
            ROIInterpreter="",
        )
        dataset.StructureSetROISequence.append(description)
        dataset.ROIContourSequence.append(drawing)
        dataset.RTROIObservationsSequence.append(observation)
    return dataset


def _contour_item(polygon: Floats, target: TargetSlice) -> Dataset:
    """Return the contour of an (n, 2) polygon in the pixel indices of one slice."""
    coordinates = (target.geometry.origin + polygon @ target.geometry.axes.T).ravel().tolist()
    text = ("%.4f\\" * len(coordinates) % tuple(coordinates))[:-1].encode()
    item = dataset_of(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(polygon))
    if target.file is not None:
        item.ContourImageSequence = target.references()
    # The file does not state value representations, so pydicom may copy the text as bytes, which is much faster.
    item.add(DataElement(CONTOUR_DATA, "OB", text + b" " * (len(text) % 2)))
    return item
