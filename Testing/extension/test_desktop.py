"""What only the desktop application would show."""

import numpy as np
import pytest
import slicer
from PySide6.QtWidgets import QFileDialog

from ShapeMCLib.shape_model import ShapeModel
from slicer_host import specimens


@pytest.fixture
def eggs():
    return ShapeModel.add(specimens.egg_model(), "Eggs").node


def test_the_3d_view_is_filled_from_the_same_side_wherever_the_shape_lies(host, user, eggs):
    camera = host.scene.AddNewNodeByClass("vtkMRMLCameraNode").GetCamera()
    side, far = camera.GetDirectionOfProjection(), specimens.pose([0, 0, 0], [20, 300, -1400])
    eggs.SetAndObserveTransformNodeID(specimens.transform_node(far).GetID())
    user.choose(user.explore.selector, eggs)
    rays = specimens.applied(far, specimens.points_of(eggs)) - camera.GetPosition()
    widest = np.degrees(np.arccos(rays @ side / np.linalg.norm(rays, axis=1))).max()
    assert camera.GetDirectionOfProjection() == pytest.approx(side) and 0.5 < widest / (camera.GetViewAngle() / 2) < 1


def test_long_names_do_not_widen_the_panel(user, eggs):
    for title in user.panel.sections:
        user.unfold(title)
    user.wait()
    before = user.window.minimumSizeHint().width()
    eggs.SetName("Thorax_1.0_B31f_" * 8)
    user.logic.settings.patient = case = specimens.segmentation(1)
    case.GetSegmentation().GetNthSegment(0).SetName("lung_" * 30)
    user.press("The model")
    assert user.window.minimumSizeHint().width() == before


def test_a_models_data_is_not_listed_and_goes_with_its_last_owner_in_any_module(host, user, eggs):
    (data,) = slicer.util.getNodesByClass("vtkMRMLTextNode")
    assert data.GetAttribute("SubjectHierarchy.ExcludeFromPotentialNodesList") and not data.GetHideFromEditors()
    own, edit = host.scene.AddNewNodeByClass("vtkMRMLTextNode"), user.logic.edit(eggs)
    user.widget.exit()
    for owner, left in ((eggs, [data, own]), (edit.node, [own])):
        host.scene.RemoveNode(owner)
        user.wait()
        assert slicer.util.getNodesByClass("vtkMRMLTextNode") == left


def test_the_save_dialog_starts_among_the_users_files_with_a_name_that_windows_takes(user, eggs, monkeypatch):
    asked = []
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *given: (asked.append(given[2]) or "", ""))
    eggs.SetName("2: Thorax/CT")
    user.press("Save…")
    assert asked == [f"{slicer.app.defaultScenePath}/2_ Thorax_CT.shapemc"]


def test_playing_a_mode_again_leaves_one_moving_surface(host, logic, eggs):
    for mode in (0, 1):
        logic.play(eggs, mode)
    assert [node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLModelNode")] == ["Eggs", "Eggs mode 2"]


def test_a_long_fault_is_cut_short_and_goes_at_the_next_press(user, eggs):
    user.panel.status.say("\n".join(["A case failed."] * 100), fault=True)
    assert user.message.splitlines()[7:] == ["… and 93 more."]
    user.press("Reset")
    assert not user.message
