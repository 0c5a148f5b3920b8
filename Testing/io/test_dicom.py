import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    RLELossless,
    generate_uid,
)

from shapemc import InputError
from shapemc.cases.sources import cases_in, find_cases
from shapemc.io.images import read_image

EVEN = np.arange(12) * 2.5
SLOPES = np.array([3.0, 5.0, 7.0])  # the scanned world is a ramp, so each voxel tells where it was


def write_series(folder, heights=EVEN, *, tilt=0.0, number=1, axes=None, **tags):
    folder.mkdir(parents=True, exist_ok=True)
    axes = np.array([[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)]] if axes is None else axes, float)
    series, step = generate_uid(), np.array([0, 0, 1.0] if tilt or axes[1, 1] else [0, 1.0, 0])
    for name, height in zip(np.random.default_rng(number).permutation(len(heights)), heights, strict=True):
        origin = np.array([-20.0, -10, 5]) + height * step
        rows, columns = np.indices((20, 24))
        places = origin + 1.5 * columns[..., None] * axes[0] + 2.0 * rows[..., None] * axes[1]
        one = Dataset()
        one.file_meta = FileMetaDataset()
        one.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        one.SOPClassUID, one.SOPInstanceUID, one.SeriesInstanceUID = CTImageStorage, generate_uid(), series
        one.Modality, one.SeriesNumber, one.PatientName, one.PatientID = "CT", number, "SECRET^NAME", "SECRET-ID"
        one.ImagePositionPatient, one.ImageOrientationPatient = origin.round(6).tolist(), axes.round(8).ravel().tolist()
        one.PixelSpacing, one.RescaleSlope, one.RescaleIntercept = [2.0, 1.5], 1, -1024
        one.set_pixel_data(np.round(places @ SLOPES + 1024).astype(np.uint16), "MONOCHROME2", 16)
        one.update(tags)
        one.save_as(folder / f"IM{number}_{name}", enforce_file_format=True)
    return folder


def item(**tags):
    one = Dataset()
    one.update(tags)
    return [one]


def enhance(folder, path, compressed=False, **tags):
    """Write the folder's slices as the frames of one file, in the order of their names, each with its own intercept."""
    slices = [dcmread(file) for file in sorted(folder.iterdir())]
    one, pixels = slices[0], np.stack([other.pixel_array + np.uint16(10 * n) for n, other in enumerate(slices)])
    one.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=one.ImageOrientationPatient),
        PixelMeasuresSequence=item(PixelSpacing=one.PixelSpacing),
    )
    one.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=other.ImagePositionPatient),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024 - 10 * n),
        )[0]
        for n, other in enumerate(slices)
    ]
    del one.ImagePositionPatient, one.ImageOrientationPatient, one.PixelSpacing, one.RescaleSlope, one.RescaleIntercept
    one.set_pixel_data(pixels, "MONOCHROME2", 16)
    one.update({"SOPClassUID": EnhancedCTImageStorage, **tags})
    if compressed:
        one.compress(RLELossless, pixels)
    path.parent.mkdir(exist_ok=True)
    one.save_as(path, enforce_file_format=True)
    return path


def assert_is_the_ramp(image, margin=0):
    voxels = sitk.GetArrayViewFromImage(image)
    for k, j, i in np.ndindex(voxels.shape):
        if margin <= j < voxels.shape[1] - margin:
            assert voxels[k, j, i] == pytest.approx(image.TransformIndexToPhysicalPoint((i, j, k)) @ SLOPES, abs=1.1)


def test_shuffled_names_scouts_and_other_files_make_no_difference(tmp_path):
    write_series(tmp_path)
    write_series(tmp_path, [0.0, 9.0], number=2)
    write_series(tmp_path, number=3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, number=4, Modality="PT")
    write_series(tmp_path, number=5, axes=[[1, 0, 0], [0, 0, -1]])
    write_series(tmp_path, [0.0], number=6, Modality="RTSTRUCT", ImagePositionPatient=None)
    (tmp_path / "notes.txt").write_text("not DICOM")
    (tmp_path / "copy").write_bytes((tmp_path / "IM1_3").read_bytes())
    image = read_image(tmp_path)
    assert image.GetSize() == (24, 20, 12)
    assert_is_the_ramp(image)
    assert not image.GetMetaDataKeys()


@pytest.mark.parametrize("compressed", [False, True])
def test_the_frames_of_an_enhanced_file_keep_their_places_and_values_beside_a_segmentation(tmp_path, compressed):
    slices = write_series(tmp_path / "slices")
    scan = enhance(slices, tmp_path / "case" / "ct", compressed)
    outline = enhance(slices, tmp_path / "case" / "seg", Modality="SEG")
    assert cases_in(scan.parent) == [scan.parent]
    assert_is_the_ramp(read_image(scan))
    assert_is_the_ramp(read_image(scan.parent))
    with pytest.raises(InputError, match="DICOM segmentation"):
        read_image(outline)


def test_each_slice_has_its_own_slope_and_compression(tmp_path):
    path = write_series(tmp_path) / "IM1_3"
    one = dcmread(path)
    one.RescaleSlope, one.RescaleIntercept = 0.5, -1024.25
    one.compress(RLELossless, one.pixel_array * 2)
    one.save_as(path)
    assert_is_the_ramp(read_image(tmp_path))


@pytest.mark.parametrize("signed", [0, 1])
@pytest.mark.parametrize("syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
def test_twelve_bit_pixels_among_other_bits_read_as_in_pydicom(tmp_path, signed, syntax):
    for path in write_series(tmp_path, BitsStored=12, HighBit=11, PixelRepresentation=signed).iterdir():
        one = dcmread(path)
        one.PixelData, one.file_meta.TransferSyntaxUID = np.random.default_rng(0).bytes(960), syntax
        one.save_as(path)
    assert (sitk.GetArrayFromImage(read_image(tmp_path)) == one.pixel_array.astype(int) - 1024).all()


def test_an_archives_scouts_and_structure_sets_are_no_cases(tmp_path):
    scan = write_series(tmp_path / "patient" / "study" / "ct")
    write_series(scan.with_name("scout"), [0.0, 9.0])
    write_series(scan.parent, [0.0], Modality="SR", ImagePositionPatient=None)
    assert cases_in(tmp_path) == [scan]
    with pytest.raises(InputError, match=r"own folder, such as patient.study.ct"):
        read_image(tmp_path)


def test_slices_that_are_given_one_by_one_make_a_case_for_each_series(tmp_path):
    def found(inputs):
        return [source.data.relative_to(tmp_path).as_posix() for source in find_cases(inputs)[0]]

    write_series(write_series(tmp_path / "p1 [2020]"), [0.0], number=2)
    write_series(write_series(tmp_path / "two"), number=2)
    assert found([tmp_path / "p1 [2020]" / "*", tmp_path / "two" / "*"]) == ["p1 [2020]", "two/IM1_0", "two/IM2_0"]
    assert found([tmp_path / "two" / name for name in ("IM1_2", "IM1_1", "IM2_5")]) == ["two/IM1_2", "two/IM2_5"]


def test_uneven_slices_keep_their_true_places(tmp_path):
    assert_is_the_ramp(read_image(write_series(tmp_path, [0, 2, 4, 6, 8, 10, 12, 17, 22, 27.0])))


def test_a_tilted_gantry_is_undone(tmp_path):
    assert_is_the_ramp(read_image(write_series(tmp_path, tilt=0.3)), margin=6)


def test_two_volumes_are_named_without_identifiers_and_one_file_chooses(tmp_path):
    write_series(write_series(tmp_path), EVEN[:9], number=2)
    with pytest.raises(InputError, match=r"series 1 \(12 slices.*series 2 \(9 slices") as caught:
        read_image(tmp_path)
    assert "SECRET" not in str(caught.value)
    assert read_image(tmp_path / "IM2_0").GetSize()[2] == 9


@pytest.mark.parametrize(
    ("heights", "cause"),
    [(np.r_[EVEN, EVEN], "4D CT"), (np.r_[EVEN, 90 + EVEN], "Slices are missing"), (EVEN[:2], "no DICOM series")],
)
def test_what_is_not_one_volume_names_its_cause(tmp_path, heights, cause):
    with pytest.raises(InputError, match=cause):
        read_image(write_series(tmp_path, heights))


def test_one_lost_slice_is_interpolated_in_its_place(tmp_path):
    image = read_image(write_series(tmp_path, np.delete(EVEN, 5)))
    assert image.GetSize()[2] == 12
    assert_is_the_ramp(image)


@pytest.mark.parametrize("length", [140, 200, 500, -300])
def test_a_damaged_slice_is_never_passed_over(tmp_path, length):
    path = write_series(tmp_path) / "IM1_3"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="IM1_3"):
        read_image(tmp_path)


def test_a_real_series_equals_simpleitks_reading(data):
    folder = data / "dicom_series" / "cip_ct64"
    ours, theirs = read_image(folder), sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    assert np.array_equal(sitk.GetArrayViewFromImage(ours), sitk.GetArrayViewFromImage(theirs))
    assert ours.GetOrigin() + ours.GetSpacing() == pytest.approx(theirs.GetOrigin() + theirs.GetSpacing(), abs=1e-3)
