"""The Edit section: placing, dragging and pinning control points, undoing, and keeping the result."""

import numpy as np
import pytest
import slicer
from scipy.spatial.distance import pdist

from ShapeMCLib.shape_model import ShapeModel
from slicer_host.specimens import egg_model, model_points, put_under_transform, rigid_matrix, transform_points

PARENT = rigid_matrix([15, -30, 40], [20, 50, -10])
DRAG_MM = np.array([6, -3, 4])

# Three vertices that lie next to each other on the egg, in this order.
DRAGGED_VERTEX = 40
MIDDLE_VERTEX = 41
PINNED_VERTEX = 42


@pytest.fixture
def section(user):
    """The Edit section, with an edit of an instance of a model that lies under a transform."""
    model_node = ShapeModel.add(egg_model(), "Eggs").node
    user.panel.choose_model(model_node)
    put_under_transform(model_node, PARENT)
    user.slide(0, 1.5)
    section = user.unfold("Edit")
    user.press("The model")
    return section


def click(point_list, position):
    """Place a control point with the calls of Slicer's markups widget: it follows the mouse, and is then set down."""
    display = point_list.GetDisplayNode()
    event = slicer.vtkMRMLInteractionEventData()
    orientation = np.eye(3).ravel().tolist()
    index = -1  # This asks for a new point.
    for mouse_position, status in ((position + 30, point_list.PositionPreview), (position, point_list.PositionDefined)):
        event.SetWorldPosition(mouse_position.tolist(), True)
        index = display.UpdateActiveControlPointWorld(index, event, orientation, "", "", status)


def drag(point_list, index, displacement):
    """Move a control point in three steps, with the events of Slicer's markups widget."""
    start = np.array(point_list.GetNthControlPointPositionWorld(index))
    point_list.InvokeEvent(point_list.PointStartInteractionEvent)
    for fraction in (0.3, 0.6, 1.0):
        point_list.SetNthControlPointPositionWorld(index, *(start + fraction * np.array(displacement)))
    point_list.InvokeEvent(point_list.PointEndInteractionEvent)


def is_in_place_mode(host):
    return host.logic.GetInteractionNode().GetCurrentInteractionMode() == slicer.vtkMRMLInteractionNode.Place


def test_surface_follows_a_drag_a_pin_holds_it_and_each_step_can_be_undone(host, user, section):
    surface = section.session.node
    point_list = section.session.points
    start = model_points(surface)
    assert start == pytest.approx(transform_points(PARENT, model_points(user.panel.model.node)), abs=1e-3)

    # Clicks on the surface, or very near it, do not move it.
    user.press("Place points")
    assert host.logic.GetSelectionNode().GetActivePlaceNodeID() == point_list.GetID()
    assert is_in_place_mode(host)
    click(point_list, start[DRAGGED_VERTEX] + 0.3)
    click(point_list, start[PINNED_VERTEX])
    assert model_points(surface) == pytest.approx(start, abs=1e-3)
    # The control point stays where it was placed. Otherwise it would vanish from the slice in which the user clicked.
    assert list(point_list.GetNthControlPointPositionWorld(0)) == pytest.approx(start[DRAGGED_VERTEX] + 0.3, abs=1e-3)

    user.press("Pin")
    drag(point_list, 0, DRAG_MM)
    dragged = model_points(surface)
    assert dragged[DRAGGED_VERTEX] == pytest.approx(start[DRAGGED_VERTEX] + DRAG_MM, abs=0.1)
    assert dragged[PINNED_VERTEX] == pytest.approx(start[PINNED_VERTEX], abs=0.1)
    assert np.linalg.norm(dragged[MIDDLE_VERTEX] - start[MIDDLE_VERTEX]) > 1
    assert point_list.GetNthControlPointLocked(1)

    user.wait()
    section.point_box.currentIndex = 1
    user.press("Remove")
    assert np.linalg.norm(model_points(surface)[PINNED_VERTEX] - start[PINNED_VERTEX]) > 0.1

    user.press("Undo")
    assert model_points(surface) == pytest.approx(dragged, abs=1e-3)
    assert point_list.GetNthControlPointLocked(1)
    user.press("Undo")  # The three steps of the drag are one change.
    assert model_points(surface) == pytest.approx(start, abs=1e-3)
    for _ in range(3):  # The pin and the two clicks.
        user.press("Undo")
    assert point_list.GetNumberOfControlPoints() == 0
    assert not section.undo_button.enabled


def test_pin_acts_on_the_point_that_was_dragged_last_and_points_stand_out(user, section):
    start = model_points(section.session.node)
    for vertex in (DRAGGED_VERTEX, PINNED_VERTEX, 100):
        section.session.place(start[vertex])
    point_list = section.session.points
    drag(point_list, 1, DRAG_MM)
    user.press("Pin")
    assert [point_list.GetNthControlPointLocked(index) for index in range(3)] == [False, True, False]

    display = point_list.GetDisplayNode()
    colours = np.array(
        [section.session.node.GetDisplayNode().GetColor(), display.GetColor(), display.GetSelectedColor()]
    )
    assert pdist(colours).min() > 0.5
    assert display.GetOccludedVisibility()


def test_place_mode_ends_when_the_control_points_are_hidden(host, user, section):
    user.press("Place points")
    user.slide(0, 0.5)
    assert not is_in_place_mode(host)


def test_edit_works_in_a_reopened_scene_and_its_result_can_be_kept(user, section, tmp_path):
    start = model_points(section.session.node)
    section.session.place(start[DRAGGED_VERTEX])
    drag(section.session.points, 0, DRAG_MM)
    dragged = model_points(section.session.node)

    # The control points work while the user is in another module.
    user.widget.exit()
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    surface = user.logic.settings.edit
    assert model_points(surface) == pytest.approx(dragged, abs=1e-3)
    second_drag_mm = np.array([1, 2, 3])
    drag(slicer.util.getNode("Eggs edit points"), 0, second_drag_mm)
    expected_position = start[DRAGGED_VERTEX] + DRAG_MM + second_drag_mm
    assert model_points(surface)[DRAGGED_VERTEX] == pytest.approx(expected_position, abs=0.1)

    # The kept results are copies, so a later change does not affect them.
    user.widget.enter()
    user.press("Undo")
    user.press("Keep as model")
    user.press("Keep as segment")
    user.press("Undo")
    assert model_points(slicer.util.getNode("Eggs edit result")) == pytest.approx(dragged, abs=1e-3)
    (segmentation,) = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    segment_centre = segmentation.GetSegmentCenterRAS(segmentation.GetSegmentation().GetNthSegmentID(0))
    assert segment_centre == pytest.approx(dragged.mean(axis=0), abs=4)


def test_panel_reports_control_points_that_the_surface_cannot_reach(user, section):
    start = model_points(section.session.node)
    section.session.place(start[DRAGGED_VERTEX])
    section.session.place(start[MIDDLE_VERTEX])
    drag(section.session.points, 0, [900, 0, 0])
    user.wait()
    assert "best soft fit" in section.summary_label.text


@pytest.mark.parametrize(
    ("deleted_name", "edit_survives"), [("Eggs edit points", False), ("Eggs edit", False), ("Eggs", True)]
)
def test_deleting_a_node_during_an_edit_causes_no_error(host, user, section, deleted_name, edit_survives):
    point_list = section.session.points
    section.session.place(model_points(section.session.node)[DRAGGED_VERTEX])
    host.scene.RemoveNode(slicer.util.getNode(deleted_name))
    drag(point_list, 0, [5, 0, 0])
    user.wait()
    assert section.undo_button.enabled == edit_survives


@pytest.mark.parametrize("is_reach_saved", [True, False])
def test_reopened_edit_moves_only_points_within_its_reach_if_the_scene_has_one(user, tmp_path, is_reach_saved):
    """Scenes of the first release have no reach, and in them a drag moves the whole surface."""
    reach_mm = 30
    edit = user.logic.edit(ShapeModel.add(egg_model(), "Eggs").node, reach=reach_mm)
    start = model_points(edit.node)
    edit.place(start[DRAGGED_VERTEX])
    if not is_reach_saved:
        edit.node.RemoveAttribute("ShapeMC.reach")
    user.save_and_reopen_scene(tmp_path / "scene.mrb")

    drag(slicer.util.getNode("Eggs edit points"), 0, DRAG_MM)
    has_moved = np.linalg.norm(model_points(user.logic.settings.edit) - start, axis=1) > 1e-3
    assert has_moved[DRAGGED_VERTEX]
    distances = np.linalg.norm(start[has_moved] - start[DRAGGED_VERTEX], axis=1)
    assert (distances.max() < reach_mm) == is_reach_saved
