"""The paths of DICOM contours, as cases of the panel and as arguments in the console, and the export of results."""

from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicer
from PySide6.QtWidgets import QFileDialog

import shapemc
from dicom_files import as_clinic_file, write_ct
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.segmentations import with_segments
from ShapeMCLib.cases import add_cases, segmentation_task
from ShapeMCLib.nodes.images import segment_names
from ShapeMCLib.reviewing import Review
from slicer_host.specimens import segment_mask, segmentation_from, volume_from


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """The folder of a CT that also holds a clinic's contours, and the volume of their right lung in litres."""
    phantom = chest_phantom(9, spacing=4)
    folder = write_ct(phantom.ct, tmp_path_factory.mktemp("patient"))
    shapemc.write_image(with_segments(phantom.labels, {1: "Lung R", 2: "Lung L"}), folder / "rs.dcm", ct=folder)
    as_clinic_file(folder / "rs.dcm")
    return folder, np.count_nonzero(sitk.GetArrayViewFromImage(phantom.labels) == 1) * 4**3 / 1e6


def test_the_segmentation_to_mend_is_the_contours_that_a_build_would_use(logic, patient):
    [case], _ = add_cases(patient[0])
    assert list(segment_names(logic.jobs.run(segmentation_task(case))).values()) == ["Lung R", "Lung L"]


def test_the_console_fits_a_model_to_the_path_of_contours(logic, patient, shape_example_folder):
    folder, litres = patient
    review = logic.fit(logic.open_model(shape_example_folder / "out"), folder / "rs.dcm", "Lung R")
    assert review.figures["litres"] == pytest.approx(litres, rel=0.02)
    assert review.scan is not None


def series_uid_of_contours(path):
    uids = {element.value for element in pydicom.dcmread(path).iterall() if element.keyword == "SeriesInstanceUID"}
    (cited_uid,) = uids - {pydicom.dcmread(path).SeriesInstanceUID}
    return cited_uid


def test_a_loaded_folder_is_fitted_and_exported_on_its_own_series(
    user, patient, shape_example_folder, answer_file_dialogs, monkeypatch, tmp_path
):
    folder, _ = patient
    user.panel.choose_model(user.logic.open_model(shape_example_folder / "out"))
    section = user.unfold("Correct")
    answer_file_dialogs(folder)
    user.pick("Load", "folder")
    scan = section.scan_selector.currentNode()
    assert scan is not None, user.message
    user.press("Fit")
    assert not section.export_button.enabled
    user.press("Accept")

    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    review = Review(user.logic.settings.review)
    accepted_voxels = segment_mask(review.accepted, review.scan)
    answer_file_dialogs(tmp_path / "lung")
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: pytest.fail("The folder is known."))
    for item, name in (("RTSTRUCT", "lung.dcm"), ("SEG", "lung.seg.dcm")):
        user.pick("Export DICOM", item)
        assert user.message.startswith(f"Saved {name}")
        assert series_uid_of_contours(tmp_path / name) == pydicom.dcmread(folder / "000.dcm").SeriesInstanceUID
        (folder / name).write_bytes((tmp_path / name).read_bytes())
        assert np.array_equal(sitk.GetArrayFromImage(shapemc.read_image(folder / name)) > 0, accepted_voxels)


@pytest.fixture
def lungs_on_plain_volume():
    """A segmentation of the patient's CT, where the volume node does not say that it came from DICOM."""
    phantom = chest_phantom(9, spacing=4)
    lungs = segmentation_from(phantom.labels, "Lungs", ["right lung", "left lung"])
    scan = volume_from(phantom.ct, "CT")
    lungs.SetReferenceImageGeometryParameterFromVolumeNode(scan)
    return lungs, scan


def test_the_series_of_a_plain_volume_is_asked_for_and_checked(logic, patient, lungs_on_plain_volume, tmp_path):
    lungs, scan = lungs_on_plain_volume
    with pytest.raises(shapemc.InputError, match="DICOM files of CT are not known"):
        logic.export_dicom(lungs, tmp_path / "lungs.dcm")

    # Another phase of a 4D CT has the same grid, and nearly the same anatomy.
    ct = chest_phantom(9, spacing=4).ct
    other_phase = sitk.GetImageFromArray(np.roll(sitk.GetArrayFromImage(ct), 1, axis=0))
    other_phase.CopyInformation(ct)
    other_folder = write_ct(other_phase, tmp_path / "other")
    with pytest.raises(shapemc.InputError, match="is not this CT"):
        logic.export_dicom(lungs, tmp_path / "lungs.dcm", other_folder)
    assert not (tmp_path / "lungs.dcm").exists()

    # In a folder with both series, the right one is found.
    for file in patient[0].glob("0*.dcm"):
        (other_folder / f"own_{file.name}").write_bytes(file.read_bytes())
    assert logic.export_dicom(lungs, tmp_path / "lungs.dcm", other_folder) == []
    assert series_uid_of_contours(tmp_path / "lungs.dcm") == pydicom.dcmread(patient[0] / "000.dcm").SeriesInstanceUID

    scan.SetOrigin(*np.add(scan.GetOrigin(), [0, 0, 2]))
    with pytest.raises(shapemc.InputError, match="is not this CT"):
        logic.export_dicom(lungs, tmp_path / "moved.dcm", patient[0])


def test_the_series_of_a_volume_from_the_dicom_module_is_looked_up(
    logic, patient, lungs_on_plain_volume, monkeypatch, tmp_path
):
    lungs, scan = lungs_on_plain_volume
    files = {pydicom.dcmread(file).SOPInstanceUID: str(file) for file in patient[0].glob("0*.dcm")}
    scan.SetAttribute("DICOM.instanceUIDs", " ".join(files))
    database = SimpleNamespace(isOpen=True, fileForInstance=lambda uid: files.get(uid, ""))
    monkeypatch.setattr(slicer, "dicomDatabase", database, raising=False)
    logic.export_dicom(lungs, tmp_path / "lungs.seg.dcm")
    assert pydicom.dcmread(tmp_path / "lungs.seg.dcm").Modality == "SEG"

    files.popitem()
    with pytest.raises(shapemc.InputError, match="are not known"):
        logic.export_dicom(lungs, tmp_path / "lungs.seg.dcm")
