"""Behaviour that matters only in the desktop application: the camera, the panel's width, dialogs and node lists."""

import numpy as np
import pytest
import slicer
from PySide6.QtWidgets import QFileDialog

from ShapeMCLib.exploring import FRAME_COUNT
from ShapeMCLib.shape_model import ShapeModel, format_volume
from slicer_host import pythonqt
from slicer_host.specimens import (
    add_body_segmentation,
    egg_model,
    model_points,
    put_under_transform,
    rigid_matrix,
    transform_points,
)
from slicer_host.user import WINDOW_HEIGHT_PIXELS, WINDOW_WIDTH_PIXELS
from slicer_host.widgets import ctkCollapsibleButton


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


def test_every_tab_fits_the_width_of_the_dock_also_with_long_names(user, model_node):
    model_node.SetName("Thorax_1.0_B31f_" * 8)
    case = add_body_segmentation(1)
    case.SetName("Thorax_1.0_B31f_" * 8)
    case.GetSegmentation().GetNthSegment(0).SetName("lung_" * 30)
    user.logic.settings.patient = case
    user.press("Add all")
    user.click_case(user.case_names[0])
    user.panel.status.show_message("/a_long_path" * 30, is_error=True)

    for box in user.window.findChildren(ctkCollapsibleButton):
        box.setProperty("collapsed", False)
    for title in user.panel.sections:
        user.unfold(title)
        user.wait()
        page = pythonqt.unwrap(user.panel.tabs).currentWidget()
        assert page.widget().width() <= page.viewport().width(), title
    assert user.window.width() == WINDOW_WIDTH_PIXELS


def test_the_panel_asks_for_a_usable_width_that_no_message_changes(user):
    """Slicer makes its dock as wide as the module's size hint."""
    width = user.window.sizeHint().width()
    assert pythonqt.unwrap(user.panel.tabs).tabBar().sizeHint().width() <= width <= WINDOW_WIDTH_PIXELS
    user.panel.status.show_message("/a_long_path" * 30)
    user.wait()
    assert user.window.sizeHint().width() == width


def test_selectors_offer_an_exported_shape_and_no_internal_node(user, model_node):
    exported = user.logic.instance(model_node)
    user.choose(user.cases.node_selector, exported)
    with pytest.raises(AssertionError, match="does not offer"):
        user.choose(user.cases.node_selector, model_node)


def test_plot_keeps_the_3d_view(host, user, model_node):
    layout = host.scene.GetFirstNodeByClass("vtkMRMLLayoutNode")
    layout.SetViewArrangement(layout.SlicerLayoutFourUpView)
    user.press("Variance")
    assert layout.GetViewArrangement() == layout.SlicerLayoutConventionalPlotView


def test_slider_and_volume_follow_the_playback(user, model_node):
    user.press("Play mode")
    shape_model = user.panel.model
    shape_model.browser.SetSelectedItemNumber(FRAME_COUNT // 4)  # the frame at three standard deviations
    assert user.explore.mode_sliders.sliders[0].value == 3.0
    litres = shape_model.model.domain.litres(shape_model.model.instance([3.0]))
    assert user.explore.volume_label.text == f"Volume: {format_volume(litres)}"
    assert not shape_model.coefficients.any()


def test_deleting_a_model_during_playback_leaves_no_surface(host, user, model_node):
    user.press("Play mode")
    host.scene.RemoveNode(model_node)
    user.wait()
    for kind in ("Model", "Sequence", "SequenceBrowser"):
        assert not slicer.util.getNodesByClass(f"vtkMRML{kind}Node")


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
    assert [name for name in names if " data " not in name] == ["Eggs", "Eggs mode 2"]


def test_long_error_message_stays_whole_and_in_view_and_is_cleared_by_the_next_button(user, model_node):
    text = "\n".join(["A case failed."] * 100)
    user.panel.status.show_message(text, is_error=True)
    user.wait()
    assert user.message == text
    assert user.window.rect().contains(pythonqt.unwrap(user.panel.status.widget).geometry())
    assert user.window.height() == WINDOW_HEIGHT_PIXELS
    user.press("Reset")
    assert not user.message
