"""The DICOM Segmentation (PS3.3, A.51), which holds each segment as frames of pixels.

Binary, fractional and label-map segmentations are read. Binary ones are written, since every reader knows them.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.io.dicom import MANUFACTURER, Series, Slice, frame_tags, list_slices
from shapemc.io.dicom_header import DESCRIPTION, LAB_COLOURS, TargetSlice, dataset_of, new_instance, target_slices
from shapemc.io.dicom_layout import Layout, Roi, inferred_layout, layout_on_series, normal_of
from shapemc.io.dicom_pixels import iterate_frames
from shapemc.io.dicom_polygons import crop_to_patch

MAX_PIXEL_OFFSET = 0.1  # pixels. Frames that are shifted by less lie on the pixels of the CT. It was not tuned.

# Coded concepts from DICOM PS3.16, as (value, scheme, meaning).
Code = tuple[str, str, str]
ANATOMICAL_STRUCTURE = ("123037004", "SCT", "Anatomical Structure")
TISSUE = ("85756007", "SCT", "Tissue")
LUNG = ("39607008", "SCT", "Lung")
SIDE_OF_LUNG = {"Lung_R": ("24028007", "SCT", "Right"), "Lung_L": ("7771000", "SCT", "Left")}
SEGMENTATION = ("113076", "DCM", "Segmentation")
SOURCE_IMAGE = ("121322", "DCM", "Source image for image processing operation")


# Reading


def segment_names(dataset: Dataset) -> dict[int, str]:
    """Return the name of each segment by its number. In a label map, 0 is the background."""
    segments = {int(segment.SegmentNumber): segment for segment in dataset.SegmentSequence}
    return {number: _segment_name(segment) for number, segment in segments.items() if number > 0}


def _segment_name(segment: Dataset) -> str:
    """Return the segment's label. Two segments that are both labelled "Lung" differ in their coded sides."""
    name = str(segment.get("SegmentLabel") or f"Segment {segment.SegmentNumber}")
    for kind in segment.get("SegmentedPropertyTypeCodeSequence") or ():
        modifiers = kind.get("SegmentedPropertyTypeModifierCodeSequence") or ()
        sides = [str(modifier.get("CodeMeaning")) for modifier in modifiers]
        if name.casefold() == "lung" and sides in (["Right"], ["Left"]):
            return f"{name} {sides[0]}"
    return name


def read_segments(dataset: Dataset, path: Path, names: dict[int, str], series: Series | None) -> tuple[list[Roi], Grid]:
    """Return the segments with these numbers and names, on a grid that suits the series, and that grid."""
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or ()
    groups_of_frames = [(own_group, *shared_groups) for own_group in dataset.PerFrameFunctionalGroupsSequence]
    is_label_map = dataset.SegmentationType == "LABELMAP"
    number_of_frame = {}
    for index, groups in enumerate([] if is_label_map else groups_of_frames):
        number_of_frame[index] = frame_tags("SegmentIdentificationSequence", groups, dataset).ReferencedSegmentNumber
    # A label map has all segments in each frame. Empty segments have no frames, and then the others give the grid.
    indices = [index for index, number in number_of_frame.items() if number in names] or range(len(groups_of_frames))

    slices = list(list_slices(dataset, indices))
    if len(slices) < len(indices) or any(not _has_axes(other, slices[0].axes) for other in slices):
        raise InputError("The frames of the segmentation are not parallel slices of a scan. Give the one of a CT.")
    measures = frame_tags("PixelMeasuresSequence", groups_of_frames[0], dataset)
    stated_spacing = float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0)
    layout = _choose_layout(slices, series, abs(stated_spacing))

    threshold = dataset.MaximumFractionalValue / 2 if dataset.SegmentationType == "FRACTIONAL" else 0
    rois = {number: Roi(name, []) for number, name in names.items()}
    for dicom_slice, frame in zip(slices, iterate_frames(path, indices), strict=True):
        if is_label_map:
            pixels_by_number = {number: frame == number for number in names}
        else:
            number = number_of_frame[dicom_slice.frame]
            pixels_by_number = {number: frame > threshold} if number in names else {}

        column_shift, row_shift, _ = np.round(layout.grid.indices(dicom_slice.origin)).astype(int).tolist()
        planes = layout.planes_at(float(dicom_slice.origin @ normal_of(layout.grid)))
        for number, inside in pixels_by_number.items():
            patch = crop_to_patch(inside)
            if patch is not None:
                shifted = patch._replace(
                    first_row=patch.first_row + row_shift, first_column=patch.first_column + column_shift
                )
                rois[number].patches.extend((plane, shifted) for plane in planes)
    return list(rois.values()), layout.grid


def _has_axes(dicom_slice: Slice, axes: Floats) -> bool:
    """Return whether the slice's pixels stay within `MAX_PIXEL_OFFSET` of those that these (3, 2) axes give."""
    drift = np.abs(dicom_slice.axes - axes).max() * max(dicom_slice.size)
    return bool(drift < MAX_PIXEL_OFFSET * np.linalg.norm(axes, axis=0).min())


def _choose_layout(slices: list[Slice], series: Series | None, stated_spacing: float) -> Layout:
    first = slices[0]
    origins = np.array([dicom_slice.origin for dicom_slice in slices])
    if series is not None and _has_axes(first, series.grid.to_world.matrix[:, :2]):
        shifts = series.grid.indices(origins)[:, :2]
        is_tilted = series.grid.size[:2] != series.members[0][1].size
        are_on_pixels = is_tilted or np.abs(shifts - shifts.round()).max() < MAX_PIXEL_OFFSET
        are_inside = shifts.round().min() >= 0 and (shifts.round() + first.size <= series.grid.size[:2]).all()
        layout = layout_on_series(series, origins @ normal_of(series.grid))
        if are_on_pixels and are_inside and layout is not None:
            return layout

    first_frame = Grid((*first.size, 1), Affine(np.c_[first.axes, first.normal], first.origin))
    shifts = first_frame.indices(origins)[:, :2].round()
    size = (first.size + np.ptp(shifts, axis=0)).astype(int).tolist()
    plane = first_frame.subgrid(np.r_[shifts.min(axis=0), 0], (*size, 1))
    return inferred_layout(plane, origins @ first.normal, stated_spacing)


# Writing


def make_seg(rois: Sequence[Roi], series: Series) -> Dataset:
    """Return a binary segmentation of ROIs whose planes are the series' `target_slices`, without empty frames."""
    dataset = new_instance(series, "SEG", SegmentationStorage, ExplicitVRLittleEndian, [roi.name for roi in rois])
    dataset.ImageType = ["DERIVED", "PRIMARY"]
    dataset.ContentDate = dataset.SeriesDate
    dataset.ContentTime = dataset.SeriesTime
    dataset.ContentLabel = "SHAPEMC_RESEARCH"
    dataset.ContentDescription = DESCRIPTION
    dataset.ContentCreatorName = ""
    dataset.SegmentationType = "BINARY"
    dataset.SegmentSequence = [_segment_item(number, roi.name) for number, roi in enumerate(rois, 1)]

    files = {file.instance_uid: file for file, _ in series.members}
    instances = [
        dataset_of(ReferencedSOPClassUID=file.class_uid, ReferencedSOPInstanceUID=file.instance_uid)
        for file in files.values()
    ]
    series_uid = series.members[0][0].series_uid
    dataset.ReferencedSeriesSequence = [dataset_of(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=instances)]
    slices = target_slices(series)
    dataset.SourceImageSequence = [item for target in slices for item in target.references()]
    _add_geometry(dataset, rois, slices)
    _add_pixels(dataset, rois, series.members[0][1].size)
    return dataset


def _code_item(code: Code) -> Dataset:
    value, scheme, meaning = code
    return dataset_of(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)


def _decimals(values: Floats) -> list[str]:
    return [format_number_as_ds(value) for value in values.round(10).ravel().tolist()]


def _segment_item(number: int, name: str) -> Dataset:
    kind = _code_item(LUNG if name in SIDE_OF_LUNG else TISSUE)
    if name in SIDE_OF_LUNG:
        kind.SegmentedPropertyTypeModifierCodeSequence = [_code_item(SIDE_OF_LUNG[name])]
    return dataset_of(
        SegmentNumber=number,
        SegmentLabel=name,
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MANUFACTURER,
        SegmentedPropertyCategoryCodeSequence=[_code_item(ANATOMICAL_STRUCTURE if name in SIDE_OF_LUNG else TISSUE)],
        SegmentedPropertyTypeCodeSequence=[kind],
        RecommendedDisplayCIELabValue=LAB_COLOURS[(number - 1) % len(LAB_COLOURS)],
    )


def _add_geometry(dataset: Dataset, rois: Sequence[Roi], slices: list[TargetSlice]) -> None:
    """Add the tags that give each frame its segment, its position and the slice of the CT that it lies on."""
    organization_uid = generate_uid(prefix=None)
    dataset.DimensionOrganizationSequence = [dataset_of(DimensionOrganizationUID=organization_uid)]
    dataset.DimensionIndexSequence = [
        dataset_of(
            DimensionOrganizationUID=organization_uid, DimensionIndexPointer=Tag(tag), FunctionalGroupPointer=Tag(group)
        )
        for tag, group in (
            ("ReferencedSegmentNumber", "SegmentIdentificationSequence"),
            ("ImagePositionPatient", "PlanePositionSequence"),
        )
    ]

    axes = slices[0].geometry.axes
    pixel_spacing = np.linalg.norm(axes, axis=0)
    heights = np.array([target.geometry.origin for target in slices]) @ slices[0].geometry.normal
    [slice_spacing] = _decimals(np.median(np.diff(heights), keepdims=True))
    measures = dataset_of(
        PixelSpacing=_decimals(pixel_spacing[::-1]), SliceThickness=slice_spacing, SpacingBetweenSlices=slice_spacing
    )
    orientation = dataset_of(ImageOrientationPatient=_decimals((axes / pixel_spacing).T))
    dataset.SharedFunctionalGroupsSequence = [
        dataset_of(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
    ]

    purpose = _code_item(SOURCE_IMAGE)
    derivation_code = _code_item(SEGMENTATION)
    used_slices = sorted({index for roi in rois for index, _ in roi.patches})
    position_numbers = {index: number for number, index in enumerate(used_slices, 1)}
    frame_groups = []
    for number, roi in enumerate(rois, 1):
        identification = dataset_of(ReferencedSegmentNumber=number)
        for index, _ in roi.patches:
            derivations = []
            for source in slices[index].references():
                source.PurposeOfReferenceCodeSequence = [purpose]
                derivations.append(dataset_of(SourceImageSequence=[source], DerivationCodeSequence=[derivation_code]))
            group = dataset_of(
                DerivationImageSequence=derivations,
                FrameContentSequence=[dataset_of(DimensionIndexValues=[number, position_numbers[index]])],
                PlanePositionSequence=[dataset_of(ImagePositionPatient=_decimals(slices[index].geometry.origin))],
                SegmentIdentificationSequence=[identification],
            )
            frame_groups.append(group)
    dataset.PerFrameFunctionalGroupsSequence = frame_groups


def _add_pixels(dataset: Dataset, rois: Sequence[Roi], size: tuple[int, int]) -> None:
    patches = [patch for roi in rois for _, patch in roi.patches]
    dataset.NumberOfFrames = len(patches)
    dataset.Columns, dataset.Rows = size
    dataset.SamplesPerPixel = 1
    dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.PixelRepresentation = 0
    dataset.BitsAllocated = 1
    dataset.BitsStored = 1
    dataset.HighBit = 0
    dataset.LossyImageCompression = "00"

    # The bits of one frame follow those of the last without padding. Any eight frames fill whole bytes.
    chunks = []
    for start in range(0, len(patches), 8):
        group = patches[start : start + 8]
        frames = np.zeros((len(group), *size[::-1]), bool)
        for frame, patch in zip(frames, group, strict=True):
            frame[patch.box] = patch.inside
        chunks.append(np.packbits(frames, bitorder="little").tobytes())
    dataset.add_new("PixelData", "OB", b"".join(chunks))
