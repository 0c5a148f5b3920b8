"""Reading and writing RTSTRUCT and SEG files, checked against known geometry and against independent programs."""

import pickle
import shutil
import subprocess
import sysconfig

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid
from scipy import ndimage

from dicom_files import blank_ct, save, square, write_ct, write_rtstruct
from shapemc import InputError, check_outputs, read_image, write_image
from shapemc.cases.contours import read_masks
from shapemc.cases.structures import Selection
from shapemc.io.dicom_polygons import crop_to_patch, fill_polygons, trace_polygons
from shapemc.io.dicom_source import series_of
from shapemc.io.segmentations import segments_of, with_segments

HEIGHTS = np.arange(2, 12) * 3.0  # mm; ten slices of `blank_ct`
BOX = [square(9, z) for z in HEIGHTS]
BOX_PIXELS = 19 * 13
ENDINGS = (".dcm", ".seg.dcm")


def voxels(image):
    return sitk.GetArrayFromImage(image)


def on_grid_of(image, reference):
    return voxels(sitk.Resample(image, reference, interpolator=sitk.sitkNearestNeighbor))


def filled_heights(image):
    planes = np.flatnonzero(voxels(image).any(axis=(1, 2)))
    return [image.TransformIndexToPhysicalPoint((0, 0, int(k)))[2] for k in planes]


def ragged_labels(ct):
    """Return two lungs in name only, with holes, islands within the holes, and pixels that touch at their corners."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=voxels(ct).shape), 0.8)
    labels = np.digitize(noise, [-0.12, 0.3]).astype(np.uint8)
    labels[[0, *range(4, 17)]] = 0
    image = sitk.GetImageFromArray(labels)
    image.CopyInformation(ct)
    return with_segments(image, {1: "right lung", 2: "left lung"})


def run(program, *arguments):
    path = shutil.which(program) or shutil.which(program, path=sysconfig.get_path("scripts"))
    if path is None:
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


@pytest.fixture
def ct_folder(tmp_path):
    return write_ct(blank_ct(), tmp_path / "patient" / "ct")


# Reading structure sets


def test_holes_and_islands_are_kept_and_repeated_or_overlapping_contours_empty_nothing(ct_folder):
    polygons = [square(9, 6), square(9, 6), square(9, 6)[::-1], np.roll(square(9, 6), 1, axis=0)]
    polygons += [square(1, 9), square(9, 9), square(3, 9), square(3, 9)]
    polygons += [square(9, 12), square(9, 12, x=5)]
    image = read_image(write_rtstruct(ct_folder / "rs", {"organ": polygons, "marker": [[[0, 0, 6]]]}, ct_folder))
    assert [segment.name for segment in segments_of(image)] == ["organ"]
    assert voxels(image).sum(axis=(1, 2))[2:5].tolist() == [BOX_PIXELS, BOX_PIXELS - 7 * 5 + 3, 24 * 13]


def test_structures_that_overlap_lie_in_layers(ct_folder):
    rois = {"body": BOX, "tumour": [square(3, 9)], "apart": [square(1, 9, x=15)]}
    image = read_image(write_rtstruct(ct_folder / "rs", rois, ct_folder))
    assert [(segment.name, segment.layer) for segment in segments_of(image)] == [
        ("body", 0),
        ("tumour", 1),
        ("apart", 0),
    ]
    assert np.bincount(voxels(image).ravel())[1:].tolist() == [10 * BOX_PIXELS, 35, 3]


@pytest.mark.parametrize("slices", [(), range(4, 7)])
def test_contours_without_their_ct_or_with_a_part_of_it_are_read_whole(tmp_path, slices):
    folder = write_ct(blank_ct(), tmp_path / "ct", slices) if slices else None
    masks, labels = read_masks(write_rtstruct(tmp_path / "rs.dcm", {"organ": BOX}, folder), Selection())
    assert masks["structure"].volume == pytest.approx(18.5**2 * 30, rel=0.09 if slices else 0.02)
    assert filled_heights(labels) == pytest.approx(HEIGHTS)
    assert not voxels(labels)[[0, -1]].any()


@pytest.mark.parametrize("ending", ENDINGS)
def test_contours_with_a_part_of_their_ct_are_written_whole(tmp_path, ending):
    folder = write_ct(blank_ct(), tmp_path / "ct", [4, 6, 7, 8])
    labels = read_image(write_rtstruct(tmp_path / "rs.dcm", {"organ": BOX}, folder))
    write_image(labels, tmp_path / f"out{ending}")
    assert np.array_equal(voxels(read_image(tmp_path / f"out{ending}")), voxels(labels))
    assert "Error" not in run("dciodvfy", tmp_path / f"out{ending}")


def test_oblique_contours_keep_their_volume_and_crossed_ones_are_refused(tmp_path):
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))[0]
    oblique = [polygon @ rotation for polygon in BOX]
    masks, _ = read_masks(write_rtstruct(tmp_path / "a.dcm", {"organ": oblique}), Selection())
    assert masks["structure"].volume == pytest.approx(18.5**2 * 30, rel=0.01)
    with pytest.raises(InputError, match="parallel planes"):
        read_image(write_rtstruct(tmp_path / "b.dcm", {"organ": oblique + BOX}))


@pytest.mark.parametrize("with_ct", [True, False])
def test_contours_on_a_few_slices_leave_the_others_empty(tmp_path, with_ct):
    folder = write_ct(blank_ct(), tmp_path / "ct") if with_ct else None
    image = read_image(write_rtstruct(tmp_path / "rs.dcm", {"organ": [square(9, z) for z in (6, 27, 51)]}, folder))
    assert filled_heights(image) == pytest.approx([6, 27, 51])
    assert image.GetSpacing()[2] == pytest.approx(3)


@pytest.mark.parametrize("with_ct", [True, False])
def test_a_scan_with_thin_and_thick_slices_leaves_no_plane_of_a_structure_empty(tmp_path, with_ct):
    slices = [*range(10), 11, 13, 15, 17]
    folder = write_ct(blank_ct(), tmp_path / "ct", slices) if with_ct else None
    image = read_image(write_rtstruct(tmp_path / "rs.dcm", {"organ": [square(9, 3 * k) for k in slices]}, folder))
    assert filled_heights(image) == pytest.approx(3 * np.arange(18))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_that_was_cut_short_is_refused_by_name(ct_folder, ending):
    labels = ragged_labels(blank_ct())
    path = ct_folder.parent / f"labels{ending}"
    write_image(labels, path, ct=ct_folder)
    content = path.read_bytes()
    for length in np.linspace(200, len(content) - 700, 12).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"labels.*dcm"):
            read_image(path)


# Reading segmentations from another writer


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("with_ct", [True, False])
def test_highdicoms_segmentations_are_read_voxel_for_voxel(tmp_path, kind, with_ct):
    empty_tags = dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"), "")
    folder = write_ct(blank_ct(), tmp_path / "ct", StudyTime="", **empty_tags)
    labels = ragged_labels(blank_ct())
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Lung, "MANUAL")
        for number, name in ((1, "a"), (2, "b"))
    ]
    pixels = voxels(labels)
    if kind == "FRACTIONAL":
        pixels = np.stack([np.where(pixels == label, 0.7, 0.2) for label in (1, 2)], axis=-1)
    sources = [dcmread(path) for path in sorted(folder.iterdir())]
    segmentation = highdicom.seg.Segmentation(
        sources, pixels, kind, descriptions, generate_uid(), 2, generate_uid(), 1, "maker", "model", "1", "1"
    )
    path = save(segmentation, tmp_path / "seg")
    if not with_ct:
        shutil.rmtree(folder)
    assert np.array_equal(on_grid_of(read_image(path), labels), voxels(labels))


# Writing


def test_filling_the_traced_polygons_gives_the_same_pixels_under_both_rules_for_holes():
    for seed in range(40):
        inside = np.random.default_rng(seed).random((15, 17)) < 0.3 + seed / 60
        polygons = trace_polygons(crop_to_patch(inside))
        assert len(polygons) == ndimage.label(inside)[1]
        assert np.array_equal(fill_polygons(polygons, inside.shape), inside)
        assert np.array_equal(sum(fill_polygons([polygon], inside.shape) for polygon in polygons), inside)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("direction", [np.eye(3), np.diag([-1, -1, 1]), [[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]]])
def test_labels_come_back_the_same_in_any_orientation_and_axis_order(tmp_path, ending, direction):
    ct = blank_ct()
    ct.SetDirection(np.ravel(direction).astype(float))
    folder = write_ct(ct, tmp_path / "ct")
    labels = ragged_labels(ct)
    permuted = with_segments(sitk.PermuteAxes(labels, (2, 0, 1)), {1: "right lung", 2: "Lunge ü\\"})
    for image, names in ((labels, ["Lung_R", "Lung_L"]), (permuted, ["Lung_R", "Lunge ü"])):
        write_image(image, tmp_path / f"out{ending}", ct=folder)
        result = read_image(tmp_path / f"out{ending}")
        assert np.array_equal(voxels(result), voxels(labels))
        assert [segment.name for segment in segments_of(result)] == names


@pytest.mark.parametrize("ending", ENDINGS)
def test_labels_come_back_the_same_on_slices_from_a_tilted_gantry(ct_folder, ending):
    for k, path in enumerate(sorted(ct_folder.iterdir())):
        dataset = dcmread(path)
        dataset.ImagePositionPatient[1] += round(0.57 * k, 2)
        dataset.save_as(path)
    ct = read_image(ct_folder)
    labels = ct * 0
    labels[5:30, 12:30, 2:18] = 1
    write_image(labels, ct_folder / f"out{ending}", ct=ct)
    assert np.array_equal(voxels(read_image(ct_folder / f"out{ending}")), voxels(labels))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_result_is_a_new_valid_series_of_the_same_patient_that_is_marked_as_research(tmp_path, ending):
    folder = write_ct(blank_ct(), tmp_path / "ct", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg")
    write_image(ragged_labels(blank_ct()), tmp_path / f"out{ending}", ct=folder)
    result = dcmread(tmp_path / f"out{ending}")
    slices = [dcmread(path) for path in folder.iterdir()]
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert result[keyword].value == slices[0][keyword].value
    assert result.SeriesInstanceUID != slices[0].SeriesInstanceUID
    assert "research" in result.SeriesDescription
    cited = {element.value for element in result.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
    assert cited - {result.StudyInstanceUID} == {ct.SOPInstanceUID for ct in slices}
    report = run("dciodvfy", tmp_path / f"out{ending}")
    assert ("Segmentation" if ending == ".seg.dcm" else "RTStructureSet") in report
    assert "Error" not in report


def test_plastimatch_reads_the_structure_set_with_its_holes(ct_folder):
    labels = ragged_labels(blank_ct())
    out = ct_folder.parent
    write_image(labels, out / "rs.dcm", ct=ct_folder)
    write_image(blank_ct(), out / "ct.nrrd")
    run(
        "plastimatch", "convert", "--input", out / "rs.dcm", "--fixed", out / "ct.nrrd", "--output-prefix", out / "rois"
    )
    for label, name in ((1, "Lung_R"), (2, "Lung_L")):
        assert np.array_equal(voxels(sitk.ReadImage(out / "rois" / f"{name}.mha")), voxels(labels) == label)


def test_dcmqi_and_highdicom_read_the_segmentation_unchanged(tmp_path):
    ct = blank_ct((40, 36, 20))
    labels = ragged_labels(ct)
    write_image(labels, tmp_path / "out.seg.dcm", ct=write_ct(ct, tmp_path / "ct"))
    uids = [dcmread(path).SOPInstanceUID for path in sorted((tmp_path / "ct").iterdir())]
    frames = highdicom.seg.segread(tmp_path / "out.seg.dcm").get_pixels_by_source_instance(
        uids, combine_segments=True, ignore_spatial_locations=True, assert_missing_frames_are_empty=True
    )
    assert np.array_equal(frames, voxels(labels))
    run("segimage2itkimage", "--inputDICOM", tmp_path / "out.seg.dcm", "--outputDirectory", tmp_path)
    assert np.array_equal(sum(on_grid_of(sitk.ReadImage(path), ct) for path in tmp_path.glob("*.nrrd")), voxels(labels))


def test_a_clinics_file_is_never_replaced_but_an_earlier_result_is(ct_folder):
    labels = ragged_labels(blank_ct())
    for path in (write_rtstruct(ct_folder.parent / "rs.dcm", {"organ": BOX}, ct_folder), ct_folder / "003.dcm"):
        content = path.read_bytes()
        with pytest.raises(InputError, match="never changed"):
            write_image(labels, path, ct=ct_folder)
        with pytest.raises(InputError, match="never changed"):
            check_outputs([path])
        assert path.read_bytes() == content
    write_image(labels, ct_folder.parent / "own.dcm", ct=ct_folder)
    write_image(labels == 1, ct_folder.parent / "own.dcm", ct=ct_folder)
    assert len(segments_of(read_image(ct_folder.parent / "own.dcm"))) == 1


def test_labels_that_cannot_refer_to_a_series_are_refused_and_a_part_beyond_it_is_reported(ct_folder, tmp_path):
    with pytest.raises(InputError, match="must refer to the patient's CT"):
        write_image(ragged_labels(blank_ct()), tmp_path / "a.dcm")
    with pytest.raises(InputError, match="Only a label map"):
        write_image(read_image(ct_folder), tmp_path / "a.dcm")
    with pytest.raises(InputError, match="within the CT"):
        write_image(ragged_labels(blank_ct(origin=(0, 0, 500))), tmp_path / "a.dcm", ct=ct_folder)
    assert not (tmp_path / "a.dcm").exists()
    with pytest.warns(UserWarning, match="only the part"):
        write_image(ragged_labels(blank_ct(origin=(-20, -27, 15))), tmp_path / "a.dcm", ct=ct_folder)


def test_no_identifier_or_path_reaches_another_format_or_a_pickle(ct_folder, tmp_path):
    labels = read_image(write_rtstruct(ct_folder / "rs", {"organ": BOX}, ct_folder))
    assert series_of(labels) is not None
    write_image(labels, tmp_path / "a.seg.nrrd")
    sitk.WriteImage(labels, tmp_path / "b.mha")
    uid = dcmread(ct_folder / "000.dcm").SeriesInstanceUID.encode()
    for content in ((tmp_path / "a.seg.nrrd").read_bytes(), (tmp_path / "b.mha").read_bytes(), pickle.dumps(labels)):
        assert not any(secret in content for secret in (b"SECRET", b"patient", uid))


# Real files


@pytest.mark.parametrize(
    ("contours", "reference"),
    [
        ("ibsi_lung/rtstruct.dcm", "ibsi_lung/reference_mask.nii.gz"),
        ("dcmqi_seg/liver.dcm", "dcmqi_seg/liver_seg.nrrd"),
        ("dcmqi_seg_23x38/seg.dcm", "dcmqi_seg_23x38/label.nrrd"),
    ],
)
def test_real_contours_equal_their_reference_masks(data, contours, reference):
    image = read_image(data / "dicom_rt_seg" / contours)
    expected = sitk.ReadImage(data / "dicom_rt_seg" / reference)
    assert np.array_equal(on_grid_of(image, expected) > 0, voxels(expected) > 0)
    assert np.count_nonzero(voxels(image)) == np.count_nonzero(voxels(expected))


def test_real_overlapping_segments_equal_their_reference_masks(data):
    folder = data / "dicom_rt_seg" / "dcmqi_seg"
    image = read_image(folder / "partial_overlaps.dcm")
    found = {(voxels(image)[..., segment.layer] == segment.label).tobytes() for segment in segments_of(image)}
    references = [on_grid_of(sitk.ReadImage(path), image) for path in folder.glob("partial_overlaps-*.nrrd")]
    expected = {(layer == label).tobytes() for layer in references for label in np.unique(layer[layer > 0])}
    assert len(expected) == 5
    assert found == expected


@pytest.mark.parametrize(("folder", "case"), [("lung1_001_holes", "001"), ("lung1_002_repeats", "002")])
def test_real_lungs_have_their_volumes_and_no_empty_slice(data, folder, case):
    masks, labels = read_masks(data / "dicom_rt_seg" / folder, Selection.parse("lungs"))
    expected = sitk.ReadImage(data / "nsclc_lung_masks" / f"lung1_{case}_lungs.nrrd")
    for label, mask in enumerate(masks.values(), 1):
        expected_volume = np.count_nonzero(voxels(expected) == label) * np.prod(expected.GetSpacing())
        assert mask.volume == pytest.approx(expected_volume, rel=0.01)
        assert mask.inside.any(axis=(1, 2)).all()
    if case == "001":
        right_lung = voxels(labels)[labels.TransformPhysicalPointToIndex((0, 0, -468.5))[2]] == 1
        hole_pixels = np.count_nonzero(ndimage.binary_fill_holes(right_lung) & ~right_lung)
        assert hole_pixels * np.prod(labels.GetSpacing()[:2]) == pytest.approx(434, rel=0.1)
