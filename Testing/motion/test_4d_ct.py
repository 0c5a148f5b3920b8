"""Finding the phases of a 4D CT in the forms in which scanners and programs write it."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom.uid import CTImageStorage, generate_uid

from dicom_files import make_dataset, save, write_ct
from shapemc import InputError, motion, read_image
from shapemc.motion.phase_scans import find_phases

SLICES = 9
PERCENTAGES = (0, 30, 60, 100)  # as text, 100 sorts before 30
BY_PERCENTAGE = ["phase_00", "phase_30", "phase_60", "phase_100"]
BY_ORDER = ["frame_1", "frame_2", "frame_3", "frame_4"]


def ramp(phase, spacing=2.0):
    """Return a small image whose voxels tell their phase and their slice."""
    voxels = np.zeros((SLICES, 5, 6), np.int16) + np.arange(SLICES, dtype=np.int16)[:, None, None] + 100 * phase
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((1.5, 1.0, spacing))
    image.SetOrigin((-10, 20, 30))
    return image


def write_phases(folder, tags_of, *, one_series, skip=()):
    """Write four phases under shuffled names. `tags_of(phase, k)` gives the tags of slice k of a phase."""
    file_numbers = iter(np.random.default_rng(0).permutation(4 * SLICES))
    shared_uid = generate_uid()
    for phase in range(4):
        series_uid = shared_uid if one_series else generate_uid()
        for k in range(SLICES):
            if (phase, k) not in skip:
                tags = {"SeriesInstanceUID": series_uid, "InstanceNumber": None, **tags_of(phase, k)}
                (path,) = write_ct(ramp(phase), folder / "draft", [k], **tags).iterdir()
                path.rename(folder / f"{shared_uid[-6:]}_{next(file_numbers)}")
    return folder


def assert_phases(source, names):
    phases = find_phases(source)
    assert phases.names == names
    for phase, name in enumerate(names):
        image = read_image(phases.read(name))
        assert image.IsSameImageGeometryAs(ramp(phase))
        assert np.array_equal(sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(ramp(phase)))


@pytest.mark.parametrize(
    ("tags_of", "names"),
    [
        (lambda phase, k: {"ImageComments": f"Phase {PERCENTAGES[phase]} %"}, BY_PERCENTAGE),
        (lambda phase, k: {"NominalPercentageOfRespiratoryPhase": PERCENTAGES[phase]}, BY_PERCENTAGE),
        (lambda phase, k: {"TemporalPositionIdentifier": phase + 8}, BY_ORDER),
        (lambda phase, k: {"TriggerTime": 400 * phase + 7 * k, "InstanceNumber": 50 - phase}, BY_ORDER),
        (lambda phase, k: {"AcquisitionNumber": phase + 1}, BY_ORDER),
        (lambda phase, k: {"AcquisitionNumber": k // 3, "InstanceNumber": 4 * k + phase}, BY_ORDER),
        (lambda phase, k: {"InstanceNumber": SLICES * phase + k}, BY_ORDER),
    ],
)
def test_the_phases_of_one_series_are_told_apart(tags_of, names, tmp_path):
    assert_phases(write_phases(tmp_path, tags_of, one_series=True), names)


@pytest.mark.parametrize(
    ("descriptions", "names"),
    [
        ([f"T={value}%,PR=95% -> 5%" for value in PERCENTAGES], BY_PERCENTAGE),
        ([f"ASIR 40%, Gated, {value}.0%" for value in PERCENTAGES], BY_PERCENTAGE),
        (
            ["Resp 0% In", "Resp 50% In", "Resp 100% Ex", "Resp 50% Ex"],
            ["phase_00_in", "phase_50_in", "phase_100_ex", "phase_50_ex"],
        ),
        (["Thorax"] * 4, BY_ORDER),
    ],
)
def test_a_series_for_each_phase_is_found_among_projections_and_a_planning_ct(descriptions, names, tmp_path):
    write_phases(
        tmp_path,
        lambda phase, k: {"SeriesDescription": descriptions[phase], "SeriesNumber": 8 + phase},
        one_series=False,
    )
    write_ct(ramp(7), tmp_path / "a", SeriesDescription="Ave-IP(10) T=50%")
    write_ct(ramp(8), tmp_path / "b", ImageType=["DERIVED", "SECONDARY", "MIP"])
    write_ct(ramp(9, spacing=3), tmp_path / "c", SeriesDescription="Planning 0 - 90 %")
    assert_phases(tmp_path, names)
    assert find_phases(tmp_path).notes[0].startswith("Left out 3 DICOM series")


def test_a_shell_pattern_or_one_file_stands_for_the_whole_4d_ct(tmp_path):
    write_phases(tmp_path, lambda phase, k: {"ImageComments": f"{PERCENTAGES[phase]}%"}, one_series=True)
    files = [path for path in tmp_path.iterdir() if path.is_file()]
    assert_phases(files, BY_PERCENTAGE)
    assert_phases(files[0], BY_PERCENTAGE)


def test_the_frames_of_an_enhanced_file_are_told_apart(tmp_path):
    frames = [(phase, k) for k in range(SLICES) for phase in (2, 0, 3, 1)]
    groups = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=[-10, 20, 30 + 2 * k])],
            RespiratorySynchronizationSequence=[make_dataset(NominalPercentageOfRespiratoryPhase=PERCENTAGES[phase])],
        )
        for phase, k in frames
    ]
    dataset = make_dataset(
        SOPClassUID=f"{CTImageStorage}.1",
        SOPInstanceUID=generate_uid(),
        Modality="CT",
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        PixelSpacing=[1.0, 1.5],
        PerFrameFunctionalGroupsSequence=groups,
    )
    dataset.set_pixel_data(np.stack([sitk.GetArrayFromImage(ramp(phase))[k] for phase, k in frames]), "MONOCHROME2", 16)
    assert_phases(save(dataset, tmp_path / "enhanced.dcm"), BY_PERCENTAGE)


@pytest.mark.parametrize(
    ("tags_of", "skip", "message"),
    [
        (lambda phase, k: {}, (), "do not sort them into whole phases"),
        (lambda phase, k: {"InstanceNumber": 4 * k + phase}, [(1, 4)], "Slices may be missing"),
        (lambda phase, k: {"InstanceNumber": 4 * k + phase, "ScanOptions": "CINE MODE"}, (), "not been sorted"),
    ],
)
def test_slices_that_cannot_be_sorted_safely_are_refused(tags_of, skip, message, tmp_path):
    with pytest.raises(InputError, match=message):
        find_phases(write_phases(tmp_path, tags_of, one_series=True, skip=skip))


@pytest.mark.parametrize(("second_patient", "message"), [("a", "two 4D CTs"), ("b", "several patients")])
def test_two_scans_in_one_folder_are_not_mixed(second_patient, message, tmp_path):
    for patient in ("a", second_patient):
        tags = [{"SeriesDescription": f"{value}%", "PatientID": patient} for value in PERCENTAGES]
        write_phases(tmp_path, lambda phase, k, tags=tags: tags[phase], one_series=False)
    with pytest.raises(InputError, match=message):
        find_phases(tmp_path)


def test_a_single_scan_or_a_field_is_not_a_4d_ct(tmp_path):
    with pytest.raises(InputError, match="Fewer than two phases"):
        find_phases(write_ct(ramp(0), tmp_path / "ct"))
    with pytest.raises(InputError, match="holds vectors"):
        find_phases(sitk.Compose([ramp(phase) for phase in range(3)]))


@pytest.mark.parametrize("name", ["4d.nii.gz", "4d.nrrd", "4d.mha"])
def test_a_4d_file_is_split(name, tmp_path):
    sitk.WriteImage(sitk.JoinSeries([ramp(phase) for phase in range(4)]), tmp_path / name)
    assert_phases(tmp_path / name, BY_ORDER)
    if name.endswith(".gz"):
        assert_phases(nibabel.load(tmp_path / name), BY_ORDER)


@pytest.mark.parametrize("list_axis", [0, 3])
def test_a_sequence_of_slicer_is_split_and_named_by_its_index(list_axis, tmp_path):
    def with_list_axis(values, value):
        return " ".join([*values[:list_axis], value, *values[list_axis:]])

    header = [
        "NRRD0005",
        "type: short",
        "dimension: 4",
        "space: left-posterior-superior",
        f"sizes: {with_list_axis(['6', '5', str(SLICES)], '4')}",
        f"space directions: {with_list_axis(['(1.5,0,0)', '(0,1,0)', '(0,0,2)'], 'none')}",
        f"kinds: {with_list_axis(['domain'] * 3, 'list')}",
        "endian: little",
        "encoding: raw",
        "space origin: (-10,20,30)",
        f"axis {list_axis} index values:=00%25 30%25 60%25 100%25",
    ]
    voxels = np.stack([sitk.GetArrayFromImage(ramp(phase)) for phase in range(4)], axis=3 - list_axis)
    (tmp_path / "ct.seq.nrrd").write_bytes("\n".join([*header, "\n"]).encode() + voxels.astype("<i2").tobytes())
    assert_phases(tmp_path / "ct.seq.nrrd", BY_PERCENTAGE)


def test_the_files_of_a_folder_are_ordered_by_number_without_the_mip(tmp_path):
    for phase, name in enumerate(["p7_ct_00", "p7_ct_30", "p7_ct_60", "p7_ct_100", "p7_ct_MIP"]):
        sitk.WriteImage(ramp(phase), tmp_path / f"{name}.nrrd")
    assert_phases(tmp_path, BY_PERCENTAGE)
    assert_phases(tmp_path / "p7*.nrrd", BY_PERCENTAGE)


def test_a_build_takes_a_dicom_folder_and_a_4d_file_as_phases(training_patients, tmp_path):
    a, b, _ = training_patients
    for percentage, phase in ((0, a.inhale), (50, a.exhale)):
        write_ct(
            phase.labels, tmp_path / "a" / str(percentage), SeriesInstanceUID="1.2", ImageComments=f"{percentage}%"
        )
    sitk.WriteImage(sitk.JoinSeries(b.exhale.labels, b.inhale.labels), tmp_path / "b.nii.gz")
    (tmp_path / "table.csv").write_text("case,phases\na,a\nb,b.nii.gz\n")
    build = motion.build(tmp_path / "table.csv", tmp_path / "out", method="pca", spacing=20)
    assert "a: Of 2 phases, number 1 is inhale and number 2 is exhale." in build.notes
    assert "b: Of 2 phases, number 2 is inhale and number 1 is exhale." in build.notes
