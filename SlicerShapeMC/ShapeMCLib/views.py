"""What the slice views and the 3D views show: one patient, or one model, at a time.

The scans of different patients lie in about the same place. An outline of one patient over the scan of another looks
like a bad result, or like a good one. Three rules prevent that:

1. `show` replaces all that the views show by the nodes of one patient, over that patient's scan.
2. When the user or another module puts another scan into the slice views, `ScanWatcher` hides the nodes of ShapeMC
   that do not belong to that scan.
3. A step of the Python console leaves the views as they are, and `hiding_other_patients` hides its results if they do
   not belong to the scan that is shown.

Positions are in RAS millimetres.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import slicer
from vtkmodules.vtkFiltersCore import vtkPolyDataConnectivityFilter

from shapemc import InputError
from shapemc.interop import Floats
from ShapeMCLib.nodes.display import is_visible, set_visible
from ShapeMCLib.nodes.images import scan_of
from ShapeMCLib.nodes.scene import DERIVED, Node, find_nodes, observe

# The node reference from a node to the scan over which it was last shown.
SHOWN_OVER_REFERENCE = "ShapeMC.ShownOver"

# The kinds of node that Slicer can draw over a scan.
DRAWN_KINDS = ("Model", "Segmentation", "Markups", "Transform")

OVERLAY_OPACITY = 0.5  # The overlay and the scan are equally visible.
MIN_VIEW_RADIUS_MM = 1.0  # With a radius of zero, the camera would lie on its own focal point.
MIN_PARALLEL_COSINE = 0.7  # about 45 degrees, beyond which a view is nearer to another plane
SLICE_MARGIN = 1.15  # The slice views are this many times as large as the nodes. It was chosen by eye.


def show(
    *nodes: Node | None, scan: Node | None = None, focus: Sequence[float] | None = None, keep_views: bool = False
) -> None:
    """Show only these nodes, over the scan of the patient to whom they belong, and move the views to them.

    Args:
        nodes: Models, segmentations, markups and at most one label map. None is ignored.
        scan: The volume for the slice views. A shape that is no patient's, such as a mean, has none.
        focus: The point through which the slices pass. By default it is the centre of the nodes, or of the
            largest part of the first surface among them.
        keep_views: Whether the views stay where the user has moved them, if they show this patient already.
    """
    shown_nodes = [node for node in nodes if node is not None and node is not scan]
    should_move = not (keep_views and _is_on_show(shown_nodes, scan))
    _stop_playback()
    for node in _drawn_nodes():
        if node not in shown_nodes:
            _hide(node)
    for rendering in find_nodes("VolumeRenderingDisplay"):
        if rendering.GetDisplayableNode() is not scan:
            rendering.SetVisibility(False)
    _hide_tables_of_other_patients(scan)

    label_map = next((node for node in shown_nodes if node.IsA("vtkMRMLLabelMapVolumeNode")), None)
    _set_slice_layers(background=scan, foreground=None, label=label_map)
    for node in shown_nodes:
        assign_to_scan(node, scan)
        set_visible(node, True)

    if should_move:
        _frame_slice_views(shown_nodes, scan, focus)
        look_at(*(shown_nodes or [scan]))


def hide(*nodes: Node | None) -> None:
    """Take models, markups and tables out of the views. None is ignored."""
    for node in nodes:
        if isinstance(node, slicer.vtkMRMLTableNode):
            for view in find_nodes("TableView"):
                if view.GetTableNode() is node:
                    view.SetTableNodeID(None)
        elif node is not None:
            _hide(node)


def _is_on_show(nodes: list[Node], scan: Node | None) -> bool:
    """Return whether a slice view has the scan or, without a scan, whether any of the nodes is visible."""
    if scan is None:
        return any(map(is_visible, nodes))
    return is_scan_shown(scan)


def show_overlay(overlay: Node) -> None:
    """Show a translucent volume over the scan that is shown. It is removed when another scan is shown."""
    _set_slice_layers(foreground=overlay, foregroundOpacity=OVERLAY_OPACITY)


def is_scan_shown(scan: Node | None) -> bool:
    """Return whether a slice view has this volume as its background."""
    views = find_nodes("SliceComposite")
    return scan is not None and any(view.GetBackgroundVolumeID() == scan.GetID() for view in views)


def is_overlay_shown(overlay: Node | None) -> bool:
    """Return whether a slice view has this volume as its foreground."""
    views = find_nodes("SliceComposite")
    return overlay is not None and any(view.GetForegroundVolumeID() == overlay.GetID() for view in views)


def patient_scan(node: Node) -> Node | None:
    """Return the scan to which a node belongs, or None if that is not known."""
    return node.GetNodeReference(SHOWN_OVER_REFERENCE) or scan_of(node)


def assign_to_scan(node: Node, scan: Node | None) -> None:
    """Record the scan to which a node belongs, without showing either."""
    if node is not scan:
        node.SetNodeReferenceID(SHOWN_OVER_REFERENCE, None if scan is None else scan.GetID())


class ScanWatcher:
    """For as long as it exists, hides the nodes of other patients whenever a slice view gets another scan."""

    def __init__(self) -> None:
        self._scan_ids: dict[Node, str | None] = {}
        self._view_observers: list[Callable[[], object]] = []
        scene = slicer.mrmlScene
        events = [scene.NodeAddedEvent, scene.EndBatchProcessEvent]
        self._stop_observing_scene = observe(scene, events, self._observe_new_views)
        self._observe_new_views()

    def close(self) -> None:
        """Stop watching."""
        for stop in [self._stop_observing_scene, *self._view_observers]:
            stop()

    def _observe_new_views(self) -> None:
        for layers in find_nodes("SliceComposite"):
            if layers not in self._scan_ids:
                self._scan_ids[layers] = layers.GetBackgroundVolumeID()
                self._view_observers.append(observe(layers, ["ModifiedEvent"], self._on_layers_modified))

    def _on_layers_modified(self) -> None:
        for layers, previous_id in self._scan_ids.items():
            scan_id = layers.GetBackgroundVolumeID()
            self._scan_ids[layers] = scan_id
            # A scene that is being opened restores what was shown when it was saved.
            if scan_id and scan_id != previous_id and not slicer.mrmlScene.IsImporting():
                _hide_other_patients(layers)


def _hide_other_patients(layers: Node) -> None:
    """Hide what ShapeMC has made or shown for another scan than the background of this slice composite node."""
    scan = slicer.mrmlScene.GetNodeByID(layers.GetBackgroundVolumeID())
    for node in _drawn_nodes():
        is_managed = node.GetAttribute(DERIVED) or node.GetNodeReference(SHOWN_OVER_REFERENCE) is not None
        if is_managed and scan not in (patient_scan(node), scan_of(node)):
            _hide(node)

    label_map = slicer.mrmlScene.GetNodeByID(layers.GetLabelVolumeID() or "")
    if label_map is not None and label_map.GetNodeReference(SHOWN_OVER_REFERENCE) not in (None, scan):
        layers.SetLabelVolumeID(None)

    _hide_tables_of_other_patients(scan)

    overlay = layers.GetNodeReference("foregroundVolume")
    if overlay is not None and overlay.GetAttribute(DERIVED):
        layers.SetForegroundVolumeID(None)
        _update_legends()


def _hide_tables_of_other_patients(scan: Node | None) -> None:
    """Empty the table views that show a table of another scan. They have no title that would tell the user."""
    for view in find_nodes("TableView"):
        table = view.GetTableNode()
        if table is not None and table.GetNodeReference(SHOWN_OVER_REFERENCE) not in (None, scan):
            view.SetTableNodeID(None)


@contextmanager
def hiding_other_patients() -> Iterator[None]:
    """Hide the nodes that become visible in this block or decorated function, unless they belong to the shown scan."""
    earlier_nodes = _drawn_nodes()
    yield
    if any(layers.GetBackgroundVolumeID() for layers in find_nodes("SliceComposite")):
        for node in _drawn_nodes():
            if node not in earlier_nodes and not is_scan_shown(patient_scan(node)):
                _hide(node)


def _drawn_nodes() -> list[Node]:
    """Return the visible nodes, except Slicer's own, such as the planes of the slices."""
    nodes = [node for kind in DRAWN_KINDS for node in find_nodes(kind)]
    return [
        node for node in nodes if is_visible(node) and (node.GetAttribute(DERIVED) or not node.GetHideFromEditors())
    ]


def _hide(node: Node) -> None:
    """Hide a node. If clicks add points to it, leave Slicer's place mode."""
    set_visible(node, False)
    for selection in find_nodes("Selection"):
        if selection.GetActivePlaceNodeID() == node.GetID():
            slicer.app.applicationLogic().GetInteractionNode().SwitchToViewTransformMode()


def _stop_playback() -> None:
    """Stop the browsers that play any sequence of ShapeMC. That of a user's 4D CT may be among them."""
    including_master = True
    for browser in find_nodes("SequenceBrowser"):
        sequences = find_nodes("Sequence", DERIVED)
        if any(browser.IsSynchronizedSequenceNode(sequence, including_master) for sequence in sequences):
            browser.SetPlaybackActive(False)


def _set_slice_layers(**layers: Node | float | None) -> None:
    """Set the volumes of all slice views. The keywords are those of `slicer.util.setSliceViewerLayers`."""
    slicer.util.setSliceViewerLayers(**layers)
    _update_legends()


def _update_legends() -> None:
    """Show or hide the legends of volumes. Slicer does that by itself only when the user changes a layer."""
    for legend in find_nodes("ColorLegendDisplay"):
        legend.Modified()


# Moving the views


def _frame_slice_views(nodes: list[Node], scan: Node | None, focus: Sequence[float] | None) -> None:
    """Fit each slice view to the scan and to the nodes, which may extend beyond it, and move it to the focus."""
    node_box = _bounding_box(*nodes)
    scan_box = _bounding_box(scan)
    boxes = [] if scan_box is None else [scan_box]
    if node_box is not None:
        node_centre = node_box.mean(axis=0)
        boxes.append(node_centre + SLICE_MARGIN * (node_box - node_centre))
    if not boxes:
        return

    corners = np.concatenate(boxes)
    centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
    extent = np.maximum(np.ptp(corners, axis=0), MIN_VIEW_RADIUS_MM)
    if focus is None:
        focus = _centre_of_largest_part(nodes) or boxes[-1].mean(axis=0).tolist()

    for view in find_nodes("Slice"):
        view_axes = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, :2]
        needed_mm = extent @ np.abs(view_axes)  # the width and the height
        pixels = np.maximum(view.GetDimensions()[:2], 1)
        width, height = pixels * (needed_mm / pixels).max()
        view.SetXYZOrigin(0, 0, 0)
        view.SetFieldOfView(width, height, view.GetFieldOfView()[2])
        view.JumpSliceByCentering(*centre)
        view.JumpSliceByOffsetting(*focus)


def _centre_of_largest_part(nodes: list[Node]) -> list[float] | None:
    """Return the centre of the largest connected part of the first surface, or None if no node is a surface.

    A sagittal slice through the centre of both lungs would show neither of them.
    """
    surfaces = [node for node in nodes if node.IsA("vtkMRMLModelNode") and node.GetPolyData() is not None]
    if not surfaces or not surfaces[0].GetPolyData().GetNumberOfPolys():
        return None
    largest_part = vtkPolyDataConnectivityFilter()
    largest_part.SetInputData(surfaces[0].GetPolyData())
    largest_part.SetExtractionModeToLargestRegion()
    largest_part.Update()
    bounds = [0.0] * 6
    largest_part.GetOutput().GetCellsBounds(bounds)
    centre = [0.0] * 3
    surfaces[0].TransformPointToWorld(np.reshape(bounds, (3, 2)).mean(axis=1), centre)
    return centre


def show_plane(name: str, point: Sequence[float], normal: Sequence[float]) -> None:
    """Move one slice view to a plane, whose `name` is "axial", "coronal" or "sagittal".

    That is the view of the layout which is most nearly parallel to it. If none is, one is turned.
    """

    def alignment(view: Node) -> float:
        return abs(float(slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, 2] @ normal))

    view = max((view for view in find_nodes("Slice") if view.IsViewVisibleInLayout()), key=alignment, default=None)
    if view is None:
        raise InputError("The layout has no slice view. Choose one that has, such as Four-Up.")
    if alignment(view) < MIN_PARALLEL_COSINE:
        view.SetOrientation(name.capitalize())
    view.JumpSliceByOffsetting(*point)


def centre_slices_on(point: Sequence[float]) -> None:
    """Move the slices to a point. A view in which the point would be out of sight is also centred on it."""
    for view in find_nodes("Slice"):
        ras_to_pixels = np.linalg.inv(slicer.util.arrayFromVTKMatrix(view.GetXYToRAS()))
        pixel = (ras_to_pixels @ [*point, 1])[:2]
        if (pixel >= 0).all() and (pixel < view.GetDimensions()[:2]).all():
            view.JumpSliceByOffsetting(*point)
        else:
            view.JumpSliceByCentering(*point)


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


def look_from(direction: Sequence[float]) -> None:
    """Turn the 3D views so that they are seen from this direction. The head is up, or else the front is."""
    towards_camera = np.array(direction) / np.linalg.norm(direction)
    is_vertical = abs(towards_camera[2]) > MIN_PARALLEL_COSINE
    for camera in find_nodes("Camera"):
        camera.SetPosition((camera.GetFocalPoint() + camera.GetCamera().GetDistance() * towards_camera).tolist())
        camera.SetViewUp([0, 1, 0] if is_vertical else [0, 0, 1])
        camera.GetCamera().OrthogonalizeViewUp()
        camera.ResetClippingRange()


def centre_of(node: Node | None) -> list[float] | None:
    """Return the centre of a node's bounding box, or None if there is no node or it is empty."""
    bounds = _bounding_box(node)
    return None if bounds is None else bounds.mean(axis=0).tolist()


def lies_within(node: Node, scan: Node, margin: float) -> bool:
    """Return whether a node's bounding box lies within that of a scan, or up to `margin` mm beyond it."""
    node_box = _bounding_box(node)
    scan_box = _bounding_box(scan)
    if node_box is None or scan_box is None:
        return False
    return bool((node_box[0] >= scan_box[0] - margin).all() and (node_box[1] <= scan_box[1] + margin).all())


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
