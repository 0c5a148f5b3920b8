"""Reading volumes from synthetic DICOM series, and from one real series."""

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    RLELossless,
    generate_uid,
)

from dicom_files import make_dataset
from shapemc import InputError
from shapemc.cases.sources import cases_in, find_cases
from shapemc.io.dicom_pixels import read_frames
from shapemc.io.images import read_image

EVEN_HEIGHTS = np.arange(12) * 2.5  # mm
# The scanned values are a linear ramp with this gradient, in HU per mm, so a voxel's value shows where it was.
RAMP_GRADIENT = np.array([3.0, 5.0, 7.0])
CORONAL_AXES = [[1, 0, 0], [0, 0, -1]]


def write_series(folder, heights=EVEN_HEIGHTS, *, tilt=0.0, number=1, axes=None, **tags):
    """Write a slice of the ramp at each height, under shuffled names, and return the folder.

    `tilt` is the gantry's, in radians. `axes` are the directions along a row and down a column.
    A tag's value may be a function of the slice's index.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if axes is None:
        axes = [[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)]]
    stacking_direction = np.array([0, 1.0, 0] if axes == CORONAL_AXES else [0, 0, 1.0])
    axes = np.array(axes, float)
    series_uid = generate_uid()
    file_numbers = np.random.default_rng(number).permutation(len(heights))
    rows, columns = np.indices((20, 24))
    for index, (file_number, height) in enumerate(zip(file_numbers, heights, strict=True)):
        origin = np.array([-20.0, -10, 5]) + height * stacking_direction
        positions = origin + 1.5 * columns[..., None] * axes[0] + 2.0 * rows[..., None] * axes[1]
        dataset = make_dataset(
            SOPClassUID=CTImageStorage,
            SOPInstanceUID=generate_uid(),
            SeriesInstanceUID=series_uid,
            Modality="CT",
            SeriesNumber=number,
            PatientName="SECRET^NAME",
            PatientID="SECRET-ID",
            ImagePositionPatient=origin.round(6).tolist(),
            ImageOrientationPatient=axes.round(8).ravel().tolist(),
            PixelSpacing=[2.0, 1.5],
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data(np.round(positions @ RAMP_GRADIENT + 1024).astype(np.uint16), "MONOCHROME2", 16)
        dataset.update({tag: value(index) if callable(value) else value for tag, value in tags.items()})
        dataset.save_as(folder / f"IM{number}_{file_number}", enforce_file_format=True)
    return folder


def write_enhanced_file(folder, path, compressed=False, **tags):
    """Write the folder's slices as the frames of one file, in the order of their names, each with its own intercept."""
    slices = [dcmread(file) for file in sorted(folder.iterdir())]
    frames = []
    frame_groups = []
    for index, source in enumerate(slices):
        offset = 10 * index
        frames.append(source.pixel_array + np.uint16(offset))
        group = make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=source.ImagePositionPatient)],
            PixelValueTransformationSequence=[make_dataset(RescaleSlope=1, RescaleIntercept=-1024 - offset)],
        )
        frame_groups.append(group)

    dataset = slices[0]
    shared_group = make_dataset(
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=dataset.ImageOrientationPatient)],
        PixelMeasuresSequence=[make_dataset(PixelSpacing=dataset.PixelSpacing)],
    )
    dataset.SharedFunctionalGroupsSequence = [shared_group]
    dataset.PerFrameFunctionalGroupsSequence = frame_groups
    for tag in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleSlope", "RescaleIntercept"):
        delattr(dataset, tag)
    pixels = np.stack(frames)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.update({"SOPClassUID": EnhancedCTImageStorage, **tags})
    if compressed:
        dataset.compress(RLELossless, pixels)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def assert_is_the_ramp(image, margin=0):
    """Check the value of each voxel, except in `margin` rows at the top and at the bottom."""
    voxels = sitk.GetArrayViewFromImage(image)
    for k, j, i in np.ndindex(voxels.shape):
        if margin <= j < voxels.shape[1] - margin:
            position = image.TransformIndexToPhysicalPoint((i, j, k))
            assert voxels[k, j, i] == pytest.approx(position @ RAMP_GRADIENT, abs=1.1)


def test_shuffled_names_scouts_and_other_files_do_not_change_the_volume(tmp_path):
    write_series(tmp_path)
    write_series(tmp_path, [0.0, 9.0], number=2)
    write_series(tmp_path, number=3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, number=4, Modality="PT")
    write_series(tmp_path, number=5, axes=CORONAL_AXES)
    write_series(tmp_path, [0.0], number=6, Modality="RTSTRUCT", ImagePositionPatient=None)
    (tmp_path / "notes.txt").write_text("not DICOM")
    (tmp_path / "copy").write_bytes((tmp_path / "IM1_3").read_bytes())
    image = read_image(tmp_path)
    assert image.GetSize() == (24, 20, 12)
    assert_is_the_ramp(image)
    assert not image.GetMetaDataKeys()


@pytest.mark.parametrize("compressed", [False, True])
def test_the_frames_of_an_enhanced_file_keep_their_positions_and_values(tmp_path, compressed):
    slices = write_series(tmp_path / "slices")
    scan = write_enhanced_file(slices, tmp_path / "case" / "ct", compressed)
    segmentation = write_enhanced_file(slices, tmp_path / "case" / "seg", Modality="SEG")
    assert cases_in(scan.parent) == [scan.parent]
    assert_is_the_ramp(read_image(scan))
    assert_is_the_ramp(read_image(scan.parent))
    with pytest.raises(InputError, match="seg is damaged"):  # It lists no segments.
        read_image(segmentation)


def test_each_slice_has_its_own_slope_and_compression(tmp_path):
    path = write_series(tmp_path) / "IM1_3"
    dataset = dcmread(path)
    dataset.RescaleSlope = 0.5
    dataset.RescaleIntercept = -1024.25
    dataset.compress(RLELossless, dataset.pixel_array * 2)
    dataset.save_as(path)
    assert_is_the_ramp(read_image(tmp_path))


@pytest.mark.parametrize("signed", [0, 1])
@pytest.mark.parametrize("syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
def test_the_unused_high_bits_of_twelve_bit_pixels_are_ignored(tmp_path, signed, syntax):
    for path in write_series(tmp_path, BitsStored=12, HighBit=11, PixelRepresentation=signed).iterdir():
        dataset = dcmread(path)
        dataset.PixelData = np.random.default_rng(0).bytes(960)
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(path)
    assert (sitk.GetArrayFromImage(read_image(tmp_path)) == dataset.pixel_array.astype(int) - 1024).all()


def test_scouts_and_reports_in_an_archive_are_not_cases(tmp_path):
    scan = write_series(tmp_path / "patient" / "study" / "ct")
    write_series(scan.with_name("scout"), [0.0, 9.0])
    write_series(scan.parent, [0.0], Modality="SR", ImagePositionPatient=None)
    assert cases_in(tmp_path) == [scan]
    with pytest.raises(InputError, match=r"own folder, such as patient.study.ct"):
        read_image(tmp_path)


def test_slices_that_are_given_one_by_one_make_a_case_for_each_series(tmp_path):
    def case_paths(inputs):
        return [source.data.relative_to(tmp_path).as_posix() for source in find_cases(inputs)[0]]

    write_series(write_series(tmp_path / "p1 [2020]"), [0.0], number=2)
    write_series(write_series(tmp_path / "two"), number=2)
    assert case_paths([tmp_path / "p1 [2020]" / "*", tmp_path / "two" / "*"]) == ["p1 [2020]", "two/IM1_0", "two/IM2_0"]
    assert case_paths([tmp_path / "two" / name for name in ("IM1_2", "IM1_1", "IM2_5")]) == ["two/IM1_2", "two/IM2_5"]


def test_unevenly_spaced_slices_keep_their_positions(tmp_path):
    assert_is_the_ramp(read_image(write_series(tmp_path, [0, 2, 4, 6, 8, 10, 12, 17, 22, 27.0])))


def test_slices_from_a_tilted_gantry_are_resampled(tmp_path):
    assert_is_the_ramp(read_image(write_series(tmp_path, tilt=0.3)), margin=6)


def test_two_volumes_are_listed_without_identifiers_and_a_file_selects_its_series(tmp_path):
    write_series(write_series(tmp_path), EVEN_HEIGHTS[:9], number=2)
    with pytest.raises(InputError, match=r"series 1 \(12 slices.*series 2 \(9 slices") as caught:
        read_image(tmp_path)
    assert "SECRET" not in str(caught.value)
    assert read_image(tmp_path / "IM2_0").GetSize()[2] == 9


@pytest.mark.parametrize(
    ("heights", "cause"),
    [
        (np.r_[EVEN_HEIGHTS, EVEN_HEIGHTS], "4D CT"),
        (np.r_[EVEN_HEIGHTS, 90 + EVEN_HEIGHTS], "Slices are missing"),
        (EVEN_HEIGHTS[:2], "no DICOM series"),
    ],
)
def test_slices_that_are_not_one_volume_are_refused_with_the_cause(tmp_path, heights, cause):
    with pytest.raises(InputError, match=cause):
        read_image(write_series(tmp_path, heights))


@pytest.mark.parametrize(
    ("offset", "tags"),
    [
        (0.0, {"AcquisitionNumber": lambda index: index // 12}),
        (1.25, {"AcquisitionNumber": lambda index: index // 12}),
        (1.25, {"TemporalPositionIdentifier": lambda index: index // 12}),
        (1.25, {"InstanceNumber": lambda index: index + 1}),
    ],
)
def test_two_acquisitions_of_one_region_are_never_interleaved_and_a_file_selects_its_own(tmp_path, offset, tags):
    write_series(tmp_path, np.r_[EVEN_HEIGHTS, EVEN_HEIGHTS + offset], **tags)
    with pytest.raises(InputError, match=r"several acquisitions.*Give one file"):
        read_image(tmp_path)
    for name in ("IM1_0", "IM1_1", "IM1_2"):
        image = read_image(tmp_path / name)
        index = image.TransformPhysicalPointToContinuousIndex(dcmread(tmp_path / name).ImagePositionPatient)
        assert image.GetSize()[2] == 12
        assert index[2] == pytest.approx(round(index[2]))


def test_interleaved_acquisitions_without_tags_are_recognized_by_their_gaps(tmp_path):
    with pytest.raises(InputError, match="several acquisitions"):
        read_image(write_series(tmp_path, np.r_[EVEN_HEIGHTS, EVEN_HEIGHTS + 0.6]))


@pytest.mark.parametrize(
    ("second_start", "tags"),
    [
        (27.5, {}),
        (27.5, {"AcquisitionNumber": lambda index: index // 12}),
        (21.5, {"AcquisitionNumber": lambda index: index // 12}),
        (21.5, {"InstanceNumber": lambda index: index + 1}),
        (30.0, {"AcquisitionNumber": lambda index: index, "InstanceNumber": lambda index: index * 7 % 24}),
    ],
)
def test_acquisitions_that_adjoin_each_other_are_one_volume(tmp_path, second_start, tags):
    image = read_image(write_series(tmp_path, np.r_[EVEN_HEIGHTS, EVEN_HEIGHTS + second_start], **tags))
    assert (image.GetDepth() - 1) * image.GetSpacing()[2] == pytest.approx(second_start + 27.5)
    assert_is_the_ramp(image)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    "tags", [{"PhotometricInterpretation": "MONOCHROME1"}, {"SliceThickness": 0, "SpacingBetweenSlices": 0}]
)
def test_tags_for_the_display_and_the_stated_thickness_do_not_change_the_values(tmp_path, tags, compressed):
    for path in write_series(tmp_path, **tags).iterdir():
        if compressed:
            dataset = dcmread(path)
            dataset.compress(RLELossless)
            dataset.save_as(path)
    assert_is_the_ramp(read_image(tmp_path))


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_jpeg_slices_with_negative_values_are_decoded_exactly(tmp_path, compressor):
    values = np.random.default_rng(0).integers(-1000, 2000, (1, 40, 48), dtype=np.int16)
    sitk.WriteImage(sitk.GetImageFromArray(values), tmp_path / "slice.dcm", useCompression=True, compressor=compressor)
    dataset = dcmread(tmp_path / "slice.dcm")
    assert dataset.file_meta.TransferSyntaxUID.is_compressed
    dataset.update({"PhotometricInterpretation": "MONOCHROME1", "SpacingBetweenSlices": 0})
    dataset.save_as(tmp_path / "slice.dcm")
    assert np.array_equal(read_frames(tmp_path / "slice.dcm"), values)


def test_one_missing_slice_is_interpolated(tmp_path):
    image = read_image(write_series(tmp_path, np.delete(EVEN_HEIGHTS, 5)))
    assert image.GetSize()[2] == 12
    assert_is_the_ramp(image)


@pytest.mark.parametrize("length", [140, 200, 500, -300])
def test_a_truncated_slice_is_refused_by_name(tmp_path, length):
    path = write_series(tmp_path) / "IM1_3"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="IM1_3"):
        read_image(tmp_path)


def test_a_real_series_is_read_as_simpleitk_reads_it(data):
    folder = data / "dicom_series" / "cip_ct64"
    image = read_image(folder)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    assert np.array_equal(sitk.GetArrayViewFromImage(image), sitk.GetArrayViewFromImage(expected))
    assert image.GetOrigin() + image.GetSpacing() == pytest.approx(
        expected.GetOrigin() + expected.GetSpacing(), abs=1e-3
    )
