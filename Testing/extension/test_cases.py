"""The Cases and Build sections: adding cases, building from them, looking at them and editing them."""

import re

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from shapemc import InputError
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.cases import scene_cases
from slicer_host.specimens import add_body_label_map, add_body_segmentation, depth_in_body, rigid_matrix

SPACING_MM = 4
VOXEL_LITRES = SPACING_MM**3 / 1e6
RIGHT_LUNG_LABEL = 1


@pytest.fixture
def scan_folder(tmp_path):
    """A folder with four synthetic CTs, named "patient 0.nrrd" to "patient 3.nrrd"."""
    for seed in range(4):
        sitk.WriteImage(chest_phantom(seed, SPACING_MM).ct, tmp_path / f"patient {seed}.nrrd")
    return tmp_path


def load_volume(host, path):
    return host.module_logics["Volumes"].AddArchetypeVolume(str(path), path.stem, 0)


def litres_in_table(user, name):
    user.click_case(name)
    number, unit = re.search(r": ([0-9.]+) (litres|mL)", user.cases.notes_label.text).groups()
    return float(number) / (1000 if unit == "mL" else 1)


def erase_right_apex(segmentation):
    """Erase the top of the right lung, as a user of Segment Editor might, and return the erased litres.

    The new top is a dome. A build would take a flat top as the place where the segmentation was cut off.
    """
    segment_id = segmentation.GetSegmentation().GetSegmentIdBySegmentName("right lung")
    voxels = slicer.util.arrayFromSegmentInternalBinaryLabelmap(segmentation, segment_id)
    lung_indices = np.argwhere(voxels == RIGHT_LUNG_LABEL)
    k, j, i = lung_indices.T
    _, apex_j, apex_i = lung_indices[k == k.max()].mean(axis=0)
    dome_k = k.max() - 8 - 0.04 * ((j - apex_j) ** 2 + (i - apex_i) ** 2)
    is_erased = k > np.maximum(dome_k, k.mean())
    voxels[k[is_erased], j[is_erased], i[is_erased]] = 0
    segmentation.GetBinaryLabelmapInternalRepresentation(segment_id).Modified()
    return is_erased.sum() * VOXEL_LITRES


def test_user_builds_from_cts_looks_at_cases_edits_one_and_builds_again(host, user, scan_folder, answer_file_dialogs):
    # Add one loaded CT, three CT files and one unreadable file. Adding the folder again adds nothing.
    ct = load_volume(host, scan_folder / "patient 0.nrrd")
    (scan_folder / "patient 0.nrrd").unlink()
    (scan_folder / "broken <b>.nrrd").write_text("not an image")
    slice_view = host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")
    answer_file_dialogs(scan_folder)
    user.press("Add all")
    user.press("Add folder…")
    user.press("Add folder…")
    assert [row.state for row in user.rows] == ["New"] * 5

    # Build without one case. The failed case is listed first, and the unticked one last.
    user.untick_case("patient 3")
    user.build.advanced_widgets["points"].value = 300
    user.press("Build model")
    assert "from 3 cases" in user.message
    assert "broken _b_ was left out. Cannot read this" in user.message
    assert (user.rows[0].name, user.rows[0].state) == ("broken _b_", "Failed")
    assert (user.rows[-1].name, user.rows[-1].state) == ("patient 3", "Left out")
    true_labels = sitk.GetArrayFromImage(chest_phantom(0, SPACING_MM).labels)
    true_litres = np.sum(true_labels == RIGHT_LUNG_LABEL) * VOXEL_LITRES
    assert litres_in_table(user, "patient 0") == pytest.approx(true_litres, rel=0.06)

    # A click loads a file. The next click unloads it, unless another section uses it.
    user.click_case("patient 1")
    assert host.scene.GetNodeByID(slice_view.GetBackgroundVolumeID()).GetName() == "patient 1"
    correct_section = user.unfold("Correct")
    patient_1 = slicer.util.getNode("patient 1")
    user.choose(correct_section.case_chooser.node_selector, patient_1)
    user.click_case("patient 2")
    user.click_case("patient 3")
    assert host.scene.IsNodePresent(patient_1)
    assert not host.scene.GetFirstNodeByName("patient 2")
    user.press("Find faults")
    assert "learned from this case" in correct_section.summary_label.text

    # Only the clicked case is shown.
    user.click_case("patient 0")
    assert slice_view.GetBackgroundVolumeID() == ct.GetID()
    visible_fits = [case.name for case in scene_cases() if case.fit and case.fit.GetDisplayVisibility()]
    assert visible_fits == ["patient 0"]

    # Edit its segmentation. Neither that segmentation nor any result counts as a new case.
    litres_before = litres_in_table(user, "patient 0")
    user.press("Mend segmentation")
    assert host.current_module == "SegmentEditor"
    assert host.segment_editor.volume == ct
    erased_litres = erase_right_apex(host.segment_editor.segmentation)
    assert erased_litres > 0.1
    user.press("Add all")
    assert len(user.rows) == 5

    # The second build uses the edit, and reads only that case again.
    cache_folder = user.logic.jobs.folder / "build" / ".shapemc-work"
    cache_times = {path: path.stat().st_mtime_ns for path in cache_folder.glob("case-*")}
    user.press("Build model")
    assert "from 3 cases" in user.message
    assert litres_in_table(user, "patient 0") == pytest.approx(litres_before - erased_litres, abs=0.05)
    new_cache_times = {path: path.stat().st_mtime_ns for path in cache_folder.glob("case-*")}
    assert len(new_cache_times.items() - cache_times.items()) == 1
    assert len(cache_times.items() - new_cache_times.items()) == 1  # the entry of the unedited case is deleted


def test_failed_build_names_the_case_and_the_cause(user):
    add_body_label_map(1)
    empty_label_map = add_body_label_map(2)
    slicer.util.arrayFromVolume(empty_label_map)[:] = 0
    user.press("Add all")
    user.press("Build model")
    assert "Body 2: The label map is empty" in user.message
    assert user.panel.model is None
    assert user.button("Build model").isEnabled()


def test_volume_and_its_segmentation_are_one_case(user):
    volume = add_body_label_map(1)
    segmentation = add_body_segmentation(1)
    segmentation.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    user.press("Add")
    user.press("Add all")
    assert [(case.scan, case.data) for case in scene_cases()] == [(volume, segmentation)]


def test_cases_get_unique_names_and_are_removed_with_their_nodes(host, user):
    nodes = [add_body_label_map(seed) for seed in range(3)]
    for node in nodes:
        node.SetName("2: Thorax")
    user.press("Add all")
    assert user.case_names == ["2_ Thorax", "2_ Thorax_2", "2_ Thorax_3"]

    host.scene.RemoveNode(nodes[0])
    user.click_case("2_ Thorax_2")
    user.press("Remove case")
    assert user.case_names == ["2_ Thorax_3"]
    assert host.scene.IsNodePresent(nodes[1])

    # No hidden node keeps the name of a removed case.
    hidden_nodes = slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode")
    assert len([node for node in hidden_nodes if node.GetParameter("name")]) == 1


def test_buttons_say_what_is_missing_in_an_empty_scene(user):
    for section_title, button_text, expected_words in (
        ("Cases", "Add", "nothing to add"),
        ("Build", "Build model", "at least two cases"),
        ("Correct", "Find faults", "no model yet"),
        ("Edit", "The model", "no model yet"),
        ("Edit", "The case", "Choose the case"),
        ("Predict for a new patient", "Predict motion", "Choose the patient's scan"),
        ("Measure one patient", "Measure motion", "Choose a 4D CT"),
    ):
        user.unfold(section_title)
        user.press(button_text)
        assert expected_words in user.message


@pytest.mark.parametrize(
    ("file_name", "path_to_add", "expected_words"),
    [
        ("notes.doc", ".", "holds no DICOM"),
        ("a.shapemc", "a.shapemc", "Open it"),
        ("a.pdf", "a.pdf", "is no image"),
    ],
)
def test_path_that_is_not_a_case_is_refused_when_it_is_added(logic, tmp_path, file_name, path_to_add, expected_words):
    (tmp_path / file_name).write_text("something")
    with pytest.raises(InputError, match=expected_words):
        logic.build(str(tmp_path / path_to_add))
    assert not scene_cases()


def test_model_is_built_from_real_cts(host, user, data, answer_file_dialogs):
    for name in ("popi_phase00", "slicer_ctchest4"):
        load_volume(host, data / "chest_ct" / f"{name}.nrrd")
    answer_file_dialogs(data / "dicom_series" / "cip_ct64")
    user.press("Add folder…")
    user.press("Add all")
    user.logic.settings.points = 500
    user.press("Build model")
    assert "from 3 cases" in user.message
    assert all(float(row.fit_mm) < 2 for row in user.rows)
    assert 1 < user.panel.model.litres < 5


def test_label_map_opens_in_segment_editor_with_its_label_values_and_its_world_position(host, user):
    label_map = add_body_label_map(1, parent=rigid_matrix([10, 0, 30], [5, 40, 0]))
    slicer.util.arrayFromVolume(label_map)[:] *= 7
    user.press("Add")
    user.click_case("Body 1")
    user.press("Mend segmentation")

    segmentation = host.segment_editor.segmentation
    assert segmentation.GetSegmentation().GetNthSegment(0).GetLabelValue() == 7
    centre = segmentation.GetSegmentCenterRAS(segmentation.GetSegmentation().GetNthSegmentID(0))
    assert depth_in_body(np.array([centre]), 1) > 15
    assert user.cases.notes_label.text == "Body 1: uses Body 1 segmentation"
