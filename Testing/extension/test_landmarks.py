"""The Landmarks section: placing points, carrying them to all cases, and looking at them there."""

import numpy as np
import pytest
import slicer
from slicer.util import arrayFromMarkupsControlPoints, arrayFromModelPoints

from shapemc.interop import read_table
from ShapeMCLib.landmarks import carried_lists
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.scene import find_nodes
from ShapeMCLib.study_inputs import cases_of_model
from slicer_host import pythonqt
from slicer_host.specimens import FLIP_LPS_RAS, add_body_label_map


def visible_nodes():
    return {node for node in (*find_nodes("Model"), *find_nodes("Markups")) if is_visible(node)}


def activate(combo_box, text):
    """Choose an item of a combo box as a click does."""
    combo_box.currentText = text
    pythonqt.unwrap(combo_box).activated.emit(combo_box.currentIndex)


@pytest.fixture
def slice_view(host):
    """Add the nodes of one axial view: its plane and its layers."""
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(host.scene)
    host.scene.AddNewNodeByClass("vtkMRMLSliceNode").SetOrientation("Axial")
    host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")


def test_points_on_the_mean_or_on_a_case_are_shown_on_each_case_over_its_scan(
    host, user, slice_view, tmp_path, answer_file_dialogs
):
    model = user.logic.build([add_body_label_map(seed) for seed in (1, 2, 3)], method="pca", points=200)
    mean = arrayFromModelPoints(model).astype(float)
    ends = [mean[:, 2].argmax(), mean[:, 2].argmin()]
    section = user.unfold("Landmarks")
    user.press("Carry to all cases")
    assert "no points yet" in user.message

    # The points belong to the mean, also if a slider is moved before or after they are placed.
    user.slide(0, 3.0)
    user.press("Place points")
    on_mean = user.logic.settings.landmarks
    assert host.logic.GetSelectionNode().GetActivePlaceNodeID() == on_mean.GetID()
    assert arrayFromModelPoints(model) == pytest.approx(mean, abs=1e-3)
    for point in mean[ends]:
        on_mean.AddControlPoint(point)
    user.slide(0, 3.0)
    user.press("Carry to all cases")
    assert "carried to 3 cases" in user.message
    interaction = host.logic.GetInteractionNode()
    assert interaction.GetCurrentInteractionMode() == interaction.ViewTransform
    cases = cases_of_model(model)
    for name, landmarks in carried_lists(user.logic.settings.landmark_table).items():
        expected = arrayFromModelPoints(cases[name].fit)[ends]
        assert arrayFromMarkupsControlPoints(landmarks.node) == pytest.approx(expected, abs=0.01)

    # The mean's points are never drawn on a case. A point that lies far from the case is refused.
    section.shape_box.currentText = "Body 2"
    user.wait()
    assert visible_nodes() == {cases["Body 2"].fit}
    user.press("Place points")
    on_case = user.logic.settings.landmarks
    on_case.AddControlPoint(mean[0] + 500)
    user.press("Carry to all cases")
    assert user.message.endswith("outside Body 2. Move or delete it, or choose the shape to which the points belong.")
    on_case.SetNthControlPointPosition(0, *arrayFromModelPoints(cases["Body 2"].fit)[ends[0]].astype(float))
    on_case.AddControlPoint(arrayFromModelPoints(cases["Body 2"].fit)[ends[1]].astype(float))
    user.press("Carry to all cases")
    section.shape_box.currentText = "The mean shape"
    assert visible_nodes() == {model, on_mean}

    # A reopened scene shows each case with its own landmarks.
    activate(section.case_box, "Body 3")
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert section.case_box.currentText == "Body 3"
    cases = cases_of_model(user.panel.model.node)
    lists = carried_lists(user.logic.settings.landmark_table)
    activate(section.case_box, "Body 2")
    activate(section.landmark_box, "P2")
    user.press("Next case")
    base = arrayFromModelPoints(cases["Body 3"].fit)[ends[1]]
    assert visible_nodes() == {cases["Body 3"].fit, lists["Body 3"].node}
    assert find_nodes("SliceComposite")[0].GetBackgroundVolumeID() == cases["Body 3"].source.GetID()
    assert find_nodes("Slice")[0].GetSliceOffset() == pytest.approx(base[2], abs=0.01)

    answer_file_dialogs(tmp_path / "landmarks")
    user.press("Save table…")
    row = read_table(tmp_path / "landmarks.csv", "case")[2]
    assert row["case"] == "Body 3"
    assert [float(row[f"p2_{axis}"]) for axis in "lps"] == pytest.approx(base * FLIP_LPS_RAS, abs=0.01)

    # A point is moved, so the carried ones are out of date.
    source = slicer.util.getNode("Landmarks on Body 2")
    source.SetNthControlPointPosition(0, *(np.array(source.GetNthControlPointPosition(0)) + 1))
    user.wait()
    assert "out of date, because the points have changed" in section.notice.label.text
    assert visible_nodes() == {cases["Body 3"].fit}
    assert not user.button("Save table…").isEnabled()


def test_landmarks_of_a_mirrored_case_lie_on_its_own_side(logic):
    scans = [add_body_label_map(seed) for seed in (1, 2, 3, 4)]
    ijk_to_ras = slicer.util.vtkMatrixFromArray(np.eye(4))
    scans[2].GetIJKToRASMatrix(ijk_to_ras)
    reflected = np.diag([-1, 1, 1, 1]) @ slicer.util.arrayFromVTKMatrix(ijk_to_ras)
    scans[2].SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(reflected))
    model = logic.build(scans, method="pca", points=200, mirror=True)

    centre = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    centre.AddControlPoint(arrayFromModelPoints(model).mean(axis=0).astype(float))
    carried = logic.transfer_landmarks(model, centre)
    for scan in scans:
        scan.GetRASToIJKMatrix(ijk_to_ras)
        point = arrayFromMarkupsControlPoints(carried.point_lists[scan.GetName()])[0]
        i, j, k, _ = np.round(ijk_to_ras.MultiplyPoint([*point, 1])).astype(int)
        assert slicer.util.arrayFromVolume(scan)[k, j, i] == 1

    # The comparison takes the shapes as they were learned, so the mirrored one does not cancel the others.
    study = logic.compare(model, {"age": [50, 61, 73, 80]}, by="age", permutations=100).study
    volume = logic.shape_model(model).mesh(()).with_points(study.mean).volume
    assert volume == pytest.approx(logic.shape_model(model).mesh(()).volume, rel=0.1)
