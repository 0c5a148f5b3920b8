import numpy as np
import pytest
import slicer

from ShapeMCLib.shape_model import ShapeModel
from slicer_host.specimens import applied, egg_model, points_of, pose, transform_node

POSE = pose([15, -30, 40], [20, 50, -10])


@pytest.fixture
def section(user):
    user.panel.choose(node := ShapeModel.add(egg_model(), "Eggs").node)
    node.SetAndObserveTransformNodeID(transform_node(POSE).GetID())
    user.slide(0, 1.5)
    section = user.unfold("Edit")
    user.press("The model")
    return section


def drag(points, index, by):
    """With the events of Slicer's markups widget."""
    start = np.array(points.GetNthControlPointPositionWorld(index))
    points.InvokeEvent(points.PointStartInteractionEvent)
    for share in (0.3, 0.6, 1.0):
        points.SetNthControlPointPositionWorld(index, *(start + share * np.array(by)))
    points.InvokeEvent(points.PointEndInteractionEvent)


def click(points, at):
    """By the call that Slicer's widget makes in place mode: the point follows the mouse, and is then set down."""
    index, event, display = -1, slicer.vtkMRMLInteractionEventData(), points.GetDisplayNode()
    for position, status in ((at + 30, points.PositionPreview), (at, points.PositionDefined)):
        event.SetWorldPosition(position.tolist(), True)
        index = display.UpdateActiveControlPointWorld(index, event, np.eye(3).ravel().tolist(), "", "", status)


def test_the_surface_follows_a_drag_and_a_pin_holds(host, user, section):
    surface, points = section.session.node, section.session.points
    start = points_of(surface)
    assert start == pytest.approx(applied(POSE, points_of(user.panel.model.node)), abs=1e-3)
    user.press("Place points")
    assert host.logic.GetSelectionNode().GetActivePlaceNodeID() == points.GetID()
    assert host.logic.GetInteractionNode().GetCurrentInteractionMode() == slicer.vtkMRMLInteractionNode.Place
    click(points, start[40] + 0.3)
    click(points, start[42])
    assert points_of(surface) == pytest.approx(start, abs=1e-3)
    user.press("Pin")
    drag(points, 0, [6, -3, 4])
    dragged = points_of(surface)
    assert dragged[[40, 42]] == pytest.approx(start[[40, 42]] + [[6, -3, 4], [0, 0, 0]], abs=0.1)
    assert np.linalg.norm(dragged[41] - start[41]) > 1 and points.GetNthControlPointLocked(1)

    user.press("Remove")
    assert np.linalg.norm(points_of(surface)[42] - start[42]) > 0.1
    user.press("Undo")
    assert points_of(surface) == pytest.approx(dragged, abs=1e-3) and points.GetNthControlPointLocked(1)
    user.press("Undo")  # the whole drag
    assert points_of(surface) == pytest.approx(start, abs=1e-3)
    for _ in ("pin", "second point", "first point"):
        user.press("Undo")
    assert not points.GetNumberOfControlPoints() and not section.undo.enabled


def test_placing_ends_when_the_points_go_out_of_view(host, user, section):
    user.press("Place points")
    user.slide(0, 0.5)
    assert host.logic.GetInteractionNode().GetCurrentInteractionMode() != slicer.vtkMRMLInteractionNode.Place


def test_an_edit_reopens_and_is_kept(user, section, tmp_path):
    start = points_of(section.session.node)
    section.session.place(start[40])
    drag(section.session.points, 0, [6, -3, 4])
    dragged = points_of(section.session.node)
    user.widget.exit()  # points must work from any module
    user.reopen(tmp_path / "scene.mrb")
    surface, points = user.logic.settings.edit, slicer.util.getNode("Eggs edit points")
    assert points_of(surface) == pytest.approx(dragged, abs=1e-3)
    drag(points, 0, [1, 2, 3])
    assert points_of(surface)[40] == pytest.approx(start[40] + [7, -1, 7], abs=0.1)
    user.widget.enter()
    user.press("Undo")
    user.press("Keep as model")
    user.press("Keep as segment")
    user.press("Undo")
    assert points_of(slicer.util.getNode("Eggs edit result")) == pytest.approx(dragged, abs=1e-3)
    (kept,) = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    assert kept.GetSegmentCenterRAS(kept.GetSegmentation().GetNthSegmentID(0)) == pytest.approx(dragged.mean(0), abs=4)


def test_points_that_cannot_be_met_say_so(user, section):
    start = points_of(section.session.node)
    for point in (40, 41):
        section.session.place(start[point])
    drag(section.session.points, 0, [900, 0, 0])
    user.wait()
    assert "best soft fit" in section.state.text


@pytest.mark.parametrize("name", ["Eggs edit points", "Eggs edit", "Eggs"])
def test_deleting_a_node_leaves_no_error(host, user, section, name):
    points = section.session.points
    section.session.place(points_of(section.session.node)[40])
    host.scene.RemoveNode(slicer.util.getNode(name))
    drag(points, 0, [5, 0, 0])
    user.wait()
    assert section.undo.enabled == (name == "Eggs")


@pytest.mark.parametrize("stated", [True, False])
def test_a_saved_edit_keeps_its_reach_and_one_of_the_first_release_moves_as_a_whole(user, tmp_path, stated):
    edit = user.logic.edit(ShapeModel.add(egg_model(), "Eggs").node, reach=30)
    start = points_of(edit.node)
    edit.place(start[40])
    if not stated:
        edit.node.RemoveAttribute("ShapeMC.reach")
    user.reopen(tmp_path / "scene.mrb")
    drag(slicer.util.getNode("Eggs edit points"), 0, [6, -3, 4])
    moved = np.linalg.norm(points_of(user.logic.settings.edit) - start, axis=1) > 1e-3
    assert moved[40] and (np.linalg.norm(start[moved] - start[40], axis=1).max() < 30) == stated
