"""Cases that come as DICOM contours: which file, which ROI and which CT are taken, and what the commands write."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

import shapemc
from dicom_files import as_clinic_file, blank_ct, square, write_ct, write_rtstruct
from manual import guide_text, run_examples, split_at_section
from shapemc import InputError
from shapemc.cases.cache import ResultCache
from shapemc.cases.cached_case import cache_case
from shapemc.cases.contours import contour_paths, read_masks, without_contours
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.sources import CaseSource
from shapemc.cases.structures import Selection
from shapemc.cli.main import main
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.dicom_source import series_of
from shapemc.io.segmentations import with_segments


def box(half_width, x=0.0):
    return [square(half_width, z, x) for z in np.arange(2, 12) * 3.0]


def width_of(source, structure=None):
    masks, _ = read_masks(source, Selection.parse(structure))
    [mask] = masks.values()
    return mask.grid.size[0] * mask.grid.spacing[0]


@pytest.fixture
def ct_folder(tmp_path):
    return write_ct(blank_ct(), tmp_path / "patient" / "ct")


@pytest.fixture(scope="module")
def chest(tmp_path_factory):
    """A folder with a phantom's DICOM series in `ct`, and a clinic's contours of its lungs in `rs.dcm`."""
    folder = tmp_path_factory.mktemp("chest")
    phantom = chest_phantom(9, spacing=4)
    lungs = with_segments(phantom.labels, {1: "right lung", 2: "left lung"})
    shapemc.write_image(lungs, folder / "rs.dcm", ct=write_ct(phantom.ct, folder / "ct"))
    as_clinic_file(folder / "rs.dcm", ["Lung-Right", "Lung-Left"])
    return folder


@pytest.mark.parametrize("name", ["Lung R", "Lung-Right", "Lung_R", "Rt Lung", "LUNG_RT", "RLung", "right lung"])
def test_the_usual_spellings_of_a_lung_are_recognized(ct_folder, name):
    rois = {"Body": box(15), "Lung_L": box(2, x=9), name: box(3, x=-9), "Lung_R-GTV": box(1, x=-9)}
    write_rtstruct(ct_folder / "rs", rois, ct_folder)
    assert [width_of(ct_folder, wanted) for wanted in (None, "Lung R", "left-lung", "body")] == [7, 7, 5, 31]


def test_a_missing_or_ambiguous_structure_is_refused_with_the_choices(ct_folder):
    path = write_rtstruct(ct_folder / "rs", {"GTV": box(1), "Lung_R1": box(3), "Lung_R2": box(4)}, ct_folder)
    with pytest.raises(InputError, match=r"no ROI for heart.*'GTV', 'Lung_R1', 'Lung_R2'"):
        width_of(ct_folder, "heart")
    with pytest.raises(InputError, match="Several ROIs could be right-lung"):
        width_of(path)
    with pytest.raises(InputError, match="chosen by name"):
        read_masks(path, Selection.parse(labels=1))
    write_rtstruct(ct_folder / "second_observer", {"GTV": box(2)}, ct_folder)
    with pytest.raises(InputError, match=r"Several DICOM files.*rs, second_observer"):
        width_of(ct_folder, "GTV")
    assert width_of(ct_folder, "Lung_R2") == 9


@pytest.mark.parametrize("place", ["ct/rs", "rs.dcm", "structures/rs.dcm", "ct/structures/rs.dcm"])
@pytest.mark.parametrize("cite", [True, False])
def test_a_ct_and_its_contours_find_each_other_and_are_one_case(ct_folder, place, cite):
    path = write_rtstruct(ct_folder.parent / place, {"organ": box(9)}, ct_folder, cite=cite)
    for source in (path, ct_folder):
        case = read_case(source, ReadSettings(Selection.parse("organ")))
        assert case.ct.IsSameImageGeometryAs(case.labels)
        assert case.notes == (f"Used the DICOM contours 'organ' of {path.name}.",)
    for inputs in (ct_folder.parent.parent, ct_folder.parent / "*"):
        cases, notes = shapemc.find_cases(inputs)
        assert ([case.data for case in cases], notes) == ([ct_folder], [])


def test_contours_are_not_taken_for_another_phase_or_another_patient(ct_folder):
    frame = {"FrameOfReferenceUID": dcmread(ct_folder / "000.dcm").FrameOfReferenceUID}
    other_phase = write_ct(blank_ct(), ct_folder.with_name("another_phase"), **frame)
    other_patient = write_ct(blank_ct(), ct_folder.with_name("another_patient"), PatientID="other", **frame)
    path = write_rtstruct(other_phase / "rs.dcm", {"organ": box(9)}, ct_folder)
    assert contour_paths(other_phase) == contour_paths(other_patient) == []
    assert series_of(shapemc.read_image(path)).members[0][0].path.parent == ct_folder

    path.unlink()
    path = write_rtstruct(ct_folder.parent / "rs.dcm", {"organ": box(9)}, ct_folder, cite=False)
    assert series_of(shapemc.read_image(path)) is None  # Two phases fit equally well.
    shutil.rmtree(other_phase)
    assert (contour_paths(ct_folder), contour_paths(other_patient)) == ([path], [])


def test_structure_sets_without_cts_are_cases_but_shapemcs_own_results_are_not(tmp_path, ct_folder):
    paths = [write_rtstruct(tmp_path / "sets" / f"p{number}.dcm", {"organ": box(9)}) for number in range(9)]
    for inputs in (tmp_path / "sets", tmp_path / "sets" / "*.dcm"):
        assert [case.data for case in shapemc.find_cases(inputs)[0]] == paths

    clinic_file = write_rtstruct(ct_folder / "rs", {"organ": box(9)}, ct_folder)
    shapemc.write_image(shapemc.read_image(clinic_file), ct_folder / "result.dcm")
    shutil.copy(ct_folder / "result.dcm", tmp_path / "sets")
    assert contour_paths(ct_folder) == [clinic_file]
    assert len(shapemc.find_cases(tmp_path / "sets")[0]) == 9


def test_a_build_notices_changed_contours_beside_the_ct(tmp_path, ct_folder):
    volumes = []
    for half_width in (6, 9):
        write_rtstruct(ct_folder.parent / "rs.dcm", {"organ": box(half_width)}, ct_folder)
        settings = ReadSettings(Selection.parse("organ"))
        volumes.append(cache_case(CaseSource("a", ct_folder), settings, ResultCache(tmp_path / "cache")).summary.volume)
    assert volumes[1] > 1.5 * volumes[0]


def test_a_ct_whose_contours_lack_the_lungs_is_segmented_and_says_so(chest, tmp_path):
    folder = shutil.copytree(chest / "ct", tmp_path / "ct")
    write_rtstruct(folder / "rs.dcm", {"GTV": [square(9, dcmread(folder / "030.dcm").ImagePositionPatient[2])]}, folder)
    case = read_case(folder, ReadSettings(Selection()))
    assert case.names == ("right-lung",)
    assert case.masks[0].volume > 1e6
    assert "Segmented the lungs in the CT" in case.notes[0]
    assert "'GTV'" in case.notes[0]


def test_one_roi_of_both_lungs_is_split(chest, tmp_path):
    lungs = shapemc.read_image(chest / "rs.dcm")
    shapemc.write_image(lungs > 0, tmp_path / "rs.dcm", ct=chest / "ct")
    masks, _ = read_masks(as_clinic_file(tmp_path / "rs.dcm", ["Lung_Total"]), Selection.parse("left-lung"))
    expected, _ = read_masks(chest, Selection.parse("left-lung"))
    assert masks["left-lung"].volume == pytest.approx(expected["left-lung"].volume, rel=0.02)


def test_a_lung_model_takes_neither_the_roi_with_its_label_nor_a_lone_tumour(ct_folder):
    write_rtstruct(ct_folder / "rs", {"Body": box(15), "Lung R": box(5)}, ct_folder)
    settings = ReadSettings(Selection.parse("right-lung", 1), fallback_selections=(Selection(),))
    assert read_case(ct_folder, settings).masks[0].grid.size[0] == 11
    with pytest.raises(InputError, match=r"no ROI for right-lung.*'GTV'"):
        read_case(write_rtstruct(ct_folder / "rs", {"GTV": box(5)}, ct_folder), settings)


@pytest.mark.parametrize("command", ["segment", "fit", "correct", "edit"])
def test_the_commands_write_contours_of_the_patients_series(chest, shape_example_folder, tmp_path, capsys, command):
    reference = sitk.GetArrayFromImage(shapemc.read_image(chest / "rs.dcm")) == 1
    arguments = (
        [command, chest / "ct"] if command == "segment" else [command, shape_example_folder / "out", chest / "ct"]
    )
    if command == "edit":
        surface = read_case(chest, ReadSettings(Selection())).surfaces[0].mesh.points
        shapemc.write_points(surface[[surface[:, 2].argmax()]], tmp_path / "to.mrk.json")
        arguments += ["--to", tmp_path / "to.mrk.json"]
    path = tmp_path / ("lung.seg.dcm" if command == "fit" else "lung.dcm")
    assert main([*map(str, arguments), "-o", str(path)]) == 0
    assert ("Used the DICOM contours 'Lung-Right'" in capsys.readouterr().out) == (command != "segment")

    assert dcmread(path).Modality == ("SEG" if command == "fit" else "RTSTRUCT")
    shutil.copytree(chest / "ct", tmp_path / "ct")
    _, labels = read_masks(path, Selection.parse("Lung_R"))
    assert series_of(labels) is not None
    found = sitk.GetArrayViewFromImage(labels) == 1
    assert 2 * (found & reference).sum() / (found.sum() + reference.sum()) > 0.9


def test_a_dicom_result_of_a_case_without_a_series_is_refused_before_the_work(shape_example_folder, tmp_path):
    with pytest.raises(InputError, match="must refer to the patient's CT"):
        shapemc.check_outputs([tmp_path / "lung.dcm"], case=shape_example_folder / "lungs.seg.nrrd")


def test_a_build_says_which_cases_came_from_contours_and_writes_no_tag(chest, tmp_path):
    shutil.copytree(chest, tmp_path / "in" / "a")
    phantom = chest_phantom(3, spacing=4)
    folder = write_ct(phantom.ct, tmp_path / "in" / "b")
    write_rtstruct(folder / "rs", {"GTV": [square(9, phantom.ct.GetOrigin()[2])]}, folder)
    result = shapemc.build(tmp_path / "in", tmp_path / "out", points=200, method="pca")
    assert result.notes[0] == "Used the DICOM contours of ct."
    assert re.fullmatch("b: Segmented the lungs in the CT.*'GTV'.", result.notes[1])
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert b"SECRET" not in path.read_bytes()


def test_the_dicom_examples_of_the_guide_run(chest, shape_example_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(chest / "rs.dcm", shutil.copytree(chest / "ct", "patient"))
    shutil.copytree(shape_example_folder / "out", "out")
    section, _ = split_at_section(guide_text("correct.md"), "Work with DICOM contours")
    run_examples(section)
    assert len(list(tmp_path.glob("*.dcm"))) == 5


def test_the_scan_of_a_breath_stands_for_its_ct_unless_an_roi_is_named(ct_folder):
    write_rtstruct(ct_folder / "rs", {"Lung R": box(5)}, ct_folder)
    assert contour_paths(without_contours(ct_folder, Selection.parse("lungs"))) == []
    assert without_contours(ct_folder, Selection.parse("Lung R")) == ct_folder


def test_the_envelope_of_a_tumour_in_a_structure_set_is_written_on_its_series(chest, motion_example_folder, tmp_path):
    folder = shutil.copytree(chest / "ct", tmp_path / "ct")
    heights = [dcmread(path).ImagePositionPatient[2] for path in folder.iterdir()]
    write_rtstruct(folder / "rs", {"GTV": [square(9, z, x=-70) for z in heights if abs(z + 20) < 9]}, folder)
    arguments = [motion_example_folder / "motion_out", folder, "-o", tmp_path / "field.nrrd", "--tumour", folder]
    assert main(["motion", "predict", *map(str, arguments), "--envelope", str(tmp_path / "envelope.dcm")]) == 0
    envelope = shapemc.read_image(tmp_path / "envelope.dcm")
    assert series_of(envelope).members[0][0].path.parent == folder
    tumour = sitk.GetArrayFromImage(shapemc.read_image(folder / "rs")) > 0
    is_swept = sitk.GetArrayViewFromImage(envelope) == 1
    assert is_swept[tumour].all()
    assert is_swept.sum() > 1.2 * tumour.sum()


def test_a_structure_set_drawn_on_three_slices_is_completed_by_a_fit(chest, shape_example_folder, tmp_path):
    whole = sitk.GetArrayFromImage(shapemc.read_image(chest / "rs.dcm")) == 1
    planes = np.quantile(np.flatnonzero(whole.any(axis=(1, 2))), [0.25, 0.5, 0.75]).astype(int)
    drawn = sitk.GetImageFromArray((whole & np.isin(np.arange(len(whole)), planes)[:, None, None]).astype(np.uint8))
    drawn.CopyInformation(shapemc.read_image(chest / "ct"))
    folder = shutil.copytree(chest / "ct", tmp_path / "ct")
    shapemc.write_image(drawn, folder / "rs.dcm", ct=folder)
    as_clinic_file(folder / "rs.dcm", ["Lung R"])
    shapemc.fit(shape_example_folder / "out", folder).save(tmp_path / "lung.dcm")
    found = sitk.GetArrayFromImage(shapemc.read_image(tmp_path / "lung.dcm")) == 1
    assert 2 * (found & whole).sum() / (found.sum() + whole.sum()) > 0.85
