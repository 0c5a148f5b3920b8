"""What the slice and 3D views show: one thing at a time, as models, cases and results would hide one another."""

from collections.abc import Sequence

import numpy as np
import slicer

from shapemc.arrays import Floats
from ShapeMCLib.breathing import BREATHING_ROLE, BreathingNodes
from ShapeMCLib.cases import show_only_case
from ShapeMCLib.editing import CONTROL_POINTS_REFERENCE, EDIT_ROLE
from ShapeMCLib.exploring import stop_playback
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.scene import Node, find_nodes
from ShapeMCLib.panel import desktop
from ShapeMCLib.reviewing import Review
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE, ShapeModelNodes


def clear_views() -> None:
    """Hide all that the panel has shown."""
    show_only_case(None)
    for view in map(ShapeModelNodes, find_nodes("Model", SHAPE_MODEL_ROLE)):
        stop_playback(view)
        set_visible(view.node, False)
        set_visible(view.sphere, False)
    for node in find_nodes("Model", EDIT_ROLE):
        set_visible(node, False)
        if points := node.GetNodeReference(CONTROL_POINTS_REFERENCE):
            set_visible(points, False)
            desktop.stop_placing(points)
    for breath in map(BreathingNodes, find_nodes("Model", BREATHING_ROLE)):
        breath.stop()
        breath.set_visible(False)
    if review := Settings().review:
        Review(review).hide()


def show_slices(volume: Node | None, through: Node | None, at: Sequence[float] | None = None) -> None:
    """Put the volume, and no other, in the slice views, and cut through another node: `at` a place, or its middle."""
    slicer.util.setSliceViewerLayers(background=volume, foreground=None, label=None, fit=volume is not None)
    if len(corners := _corners(through)):
        for view in find_nodes("Slice"):
            jump = view.JumpSliceByCentering if volume is None else view.JumpSliceByOffsetting
            jump(*(at or corners.mean(axis=0)))


def overlay(background: Node | None, volume: Node) -> None:
    slicer.util.setSliceViewerLayers(background=background, foreground=volume, foregroundOpacity=0.5)


def look_at(*nodes: Node | None) -> None:
    """Fill the 3D views with the nodes, seen from the same side as before.

    Slicer's own reset only turns the camera, so a scan far from the origin would be seen aslant and small.
    """
    if not len(corners := _corners(*nodes)):
        return
    centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
    radius = max(float(np.linalg.norm(corners.max(axis=0) - centre)), 1.0)
    for node in find_nodes("Camera"):
        back = -np.array(node.GetCamera().GetDirectionOfProjection()) / np.sin(np.radians(node.GetViewAngle() / 2))
        node.SetPosition((centre + radius * back).tolist())
        node.SetFocalPoint(centre.tolist())
        node.SetParallelScale(radius)
    for view in find_nodes("View"):
        view.InvokeEvent(view.ResetFocalPointRequestedEvent)  # which brings its box and letters along
    for node in find_nodes("Camera"):
        node.ResetClippingRange()


def _corners(*nodes: Node | None) -> Floats:
    """(n, 3) the lowest and the highest RAS corner of each node that has any."""
    found = []
    for node in filter(None, nodes):
        node.GetRASBounds(bounds := [0.0] * 6)
        found += [bounds[::2], bounds[1::2]] * (bounds[0] <= bounds[1])
    return np.array(found)
