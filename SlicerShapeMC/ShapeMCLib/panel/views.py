"""What the slice views and the 3D views show.

Models, cases and results lie in about the same place, and would hide each other. So the panel shows one at a time:
it calls `clear_views`, makes the new nodes visible, and moves the views to them. Positions are in RAS millimetres.
"""

from collections.abc import Sequence

import numpy as np
import slicer

from shapemc.interop import Floats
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

OVERLAY_OPACITY = 0.5  # The overlay and the scan are equally visible.
MIN_VIEW_RADIUS_MM = 1.0  # With a radius of zero, the camera would lie on its own focal point.


def clear_views() -> None:
    """Hide the cases, shape models, edits, motion predictions and the correction, and stop their animations."""
    show_only_case(None)

    for node in find_nodes("Model", SHAPE_MODEL_ROLE):
        model_nodes = ShapeModelNodes(node)
        stop_playback(model_nodes)
        set_visible(node, False)
        set_visible(model_nodes.sphere, False)

    for node in find_nodes("Model", EDIT_ROLE):
        set_visible(node, False)
        control_points = node.GetNodeReference(CONTROL_POINTS_REFERENCE)
        if control_points is not None:
            set_visible(control_points, False)
            desktop.stop_placing_points(control_points)

    for node in find_nodes("Model", BREATHING_ROLE):
        breathing_nodes = BreathingNodes(node)
        breathing_nodes.stop()
        breathing_nodes.set_visible(False)

    review_node = Settings().review
    if review_node is not None:
        Review(review_node).hide()


def show_slices(volume: Node | None, target: Node | None, position: Sequence[float] | None = None) -> None:
    """Show only this volume in the slice views, and move the slices so that they cut through the target node.

    The slices pass through `position` if it is given, and otherwise through the centre of the target's bounding box.
    """
    slicer.util.setSliceViewerLayers(background=volume, foreground=None, label=None, fit=volume is not None)
    bounds = _bounding_box(target)
    if bounds is None:
        return
    point = position or bounds.mean(axis=0)
    for slice_node in find_nodes("Slice"):
        if volume is None:
            slice_node.JumpSliceByCentering(*point)
        else:
            slice_node.JumpSliceByOffsetting(*point)  # The view stays fitted to the volume.


def show_overlay(scan: Node | None, overlay: Node) -> None:
    """Show a translucent volume over the scan in the slice views."""
    slicer.util.setSliceViewerLayers(background=scan, foreground=overlay, foregroundOpacity=OVERLAY_OPACITY)


def look_at(*nodes: Node | None) -> None:
    """Fill the 3D views with the nodes, and keep the direction from which they are seen.

    Slicer's own reset only rotates the camera, so a shape far from the origin would look small and oblique.
    """
    bounds = _bounding_box(*nodes)
    if bounds is None:
        return
    lower, upper = bounds
    centre = (lower + upper) / 2
    radius = max(float(np.linalg.norm(upper - centre)), MIN_VIEW_RADIUS_MM)

    for camera in find_nodes("Camera"):
        # At this distance, the sphere around the bounding box just fits into the camera's angle of view.
        distance = radius / np.sin(np.radians(camera.GetViewAngle() / 2))
        direction = np.array(camera.GetCamera().GetDirectionOfProjection())
        camera.SetPosition((centre - distance * direction).tolist())
        camera.SetFocalPoint(centre.tolist())
        camera.SetParallelScale(radius)
    for view in find_nodes("View"):
        view.InvokeEvent(view.ResetFocalPointRequestedEvent)  # This moves the view's box and its axis labels too.
    for camera in find_nodes("Camera"):
        camera.ResetClippingRange()


def _bounding_box(*nodes: Node | None) -> Floats | None:
    """Return the (2, 3) lower and upper corners of the box around the nodes, or None if all of them are empty."""
    corners = []
    for node in nodes:
        if node is None:
            continue
        bounds = [0.0] * 6
        node.GetRASBounds(bounds)
        lower = bounds[0::2]
        upper = bounds[1::2]
        if lower[0] <= upper[0]:  # VTK gives an empty node a lower bound above its upper bound.
            corners += [lower, upper]
    if not corners:
        return None
    return np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
