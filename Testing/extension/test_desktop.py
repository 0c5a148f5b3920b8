"""Behaviour that matters only in the desktop application: the camera, the panel's width, dialogs and node lists."""

import numpy as np
import pytest
import slicer
from PySide6.QtWidgets import QFileDialog

from ShapeMCLib.shape_model import ShapeModel
from slicer_host import pythonqt
from slicer_host.specimens import (
    add_body_segmentation,
    egg_model,
    model_points,
    put_under_transform,
    rigid_matrix,
    transform_points,
)
from slicer_host.user import WINDOW_HEIGHT_PIXELS


@pytest.fixture
def model_node():
    return ShapeModel.add(egg_model(), "Eggs").node


def test_distant_shape_fills_the_3d_view_and_the_view_direction_stays(host, user, model_node):
    camera = host.scene.AddNewNodeByClass("vtkMRMLCameraNode").GetCamera()
    direction = camera.GetDirectionOfProjection()
    translation = rigid_matrix([0, 0, 0], [20, 300, -1400])
    put_under_transform(model_node, translation)
    user.choose(user.explore.model_chooser.selector, model_node)
    assert camera.GetDirectionOfProjection() == pytest.approx(direction)

    rays = transform_points(translation, model_points(model_node)) - camera.GetPosition()
    angles = np.degrees(np.arccos(rays @ direction / np.linalg.norm(rays, axis=1)))
    half_view_angle = camera.GetViewAngle() / 2
    assert 0.5 < angles.max() / half_view_angle < 1


def test_long_names_do_not_widen_the_panel(user, model_node):
    for title in user.panel.sections:
        user.unfold(title)
    user.wait()
    width_before = user.window.minimumSizeHint().width()

    model_node.SetName("Thorax_1.0_B31f_" * 8)
    case = add_body_segmentation(1)
    user.logic.settings.patient = case
    case.GetSegmentation().GetNthSegment(0).SetName("lung_" * 30)
    user.press("The model")
    assert user.window.minimumSizeHint().width() == width_before


def test_save_dialog_proposes_the_default_folder_and_a_name_that_is_valid_on_windows(user, model_node, monkeypatch):
    proposed_paths = []

    def record_and_cancel(_parent, _title, proposed_path, _file_filter):
        proposed_paths.append(proposed_path)
        return "", ""

    monkeypatch.setattr(QFileDialog, "getSaveFileName", record_and_cancel)
    model_node.SetName("2: Thorax/CT")
    user.press("Save…")
    assert proposed_paths == [f"{slicer.app.defaultScenePath}/2_ Thorax_CT.shapemc"]


def test_playing_a_second_mode_replaces_the_first_animated_surface(logic, model_node):
    logic.play(model_node, 0)
    logic.play(model_node, 1)
    names = [node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLModelNode")]
    assert names == ["Eggs", "Eggs data", "Eggs mode 2"]


def test_long_error_message_stays_whole_and_in_view_and_is_cleared_by_the_next_button(user, model_node):
    text = "\n".join(["A case failed."] * 100)
    user.panel.status.show_message(text, is_error=True)
    user.wait()
    assert user.message == text
    assert user.window.rect().contains(pythonqt.unwrap(user.panel.status.widget).geometry())
    assert user.window.height() == WINDOW_HEIGHT_PIXELS
    user.press("Reset")
    assert not user.message
