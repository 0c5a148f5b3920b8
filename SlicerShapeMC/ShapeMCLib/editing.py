"""Editing a surface with control points.

An edit is a model node together with a point list. Whenever the point list changes, by mouse or by script:

1. Each new control point is attached to the nearest point of the surface. Such a pair is called a handle.
2. The library's `Editor` deforms the starting shape so that each attached point lies at its control point.
3. The model node is moved to that shape.
4. Unless a drag is still in progress, the handles are added to the history for Undo.

The result depends only on the starting shape and the handles. So Undo only has to restore earlier handles.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shapemc import Editor, InputError, Mesh, shape_in_correspondence
from shapemc.interop import Floats, lps_to_ras, pad_to_3d, ras_to_lps, shape_to_mesh
from ShapeMCLib import views
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import DATA_REFERENCE, attached_model
from ShapeMCLib.nodes.files import segment_argument
from ShapeMCLib.nodes.images import is_scan
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, add_folder, add_node, is_in_scene, observe
from ShapeMCLib.nodes.surfaces import SurfaceUpdater, add_surface, point_values, set_point_values
from ShapeMCLib.nodes.transforms import transform_points
from ShapeMCLib.reviewing import with_structure
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ShapeModel, add_shape

EDIT_ROLE = "ShapeMC.Edit"
CONTROL_POINTS_REFERENCE = "ShapeMC.Points"  # from the surface to its point list
START_ARRAY = "Start (LPS)"  # the name of the point array that holds the starting shape
DESCRIPTION_PREFIX = "Holds point "  # A control point's description is this, and the index of its surface point.
OFFSET_SEPARATOR = " at offset "  # In the description, the offset of the handle follows this.

# A control point that is placed this close to the surface holds it where it is, so that a click does not move it.
SNAP_DISTANCE = 1.0  # mm; set by trial during development
TARGET_DECIMALS = 4  # of a mm. Targets are rounded, so that the rounding errors of transforms do not count as changes.
MAX_UNDO_STEPS = 50
NO_OFFSET = [0.0, 0.0, 0.0]

# The RGB colours of the control points, which were chosen by eye to stand out on the pink surface and on a CT.
FREE_POINT_COLOUR = (1.0, 0.9, 0.1)  # yellow
PINNED_POINT_COLOUR = (0.1, 0.45, 1.0)  # blue
HIDDEN_POINT_OPACITY = 0.6  # of a control point behind the surface


class Handle(NamedTuple):
    """A control point that is attached to the surface. Saved scenes hold these fields in this order.

    Attributes:
        point: The index of the surface's point.
        target: Where that point should be, in LPS mm in the surface's own frame, before any parent transform.
        pinned: Whether the control point is locked against dragging.
        label: The label of the control point.
        offset: The vector from the target to the control point. A click on the surface lies between its points. The
            control point stays there, because on the nearest of them it would leave the slice and become invisible.
    """

    point: int
    target: list[float]
    pinned: bool
    label: str
    offset: list[float] = NO_OFFSET


# Starting an edit


def add_editable_instance(shape_model: ShapeModel, reach: float | None = None) -> Node:
    """Add a surface to edit, which is a copy of the model's instance where it is shown."""
    mesh = shape_model.mesh(shape_model.coefficients)
    world_points = transform_points(mesh.points, shape_model.node.GetParentTransformNode())
    return _add_editable_surface(shape_model, shape_model.node.GetName(), reach, None, mesh.with_points(world_points))


def editable_case_task(
    shape_model: ShapeModel,
    case: Node,
    reach: float | None = None,
    segment: str = "",
    *,
    name: str = "",
    **options: Any,
) -> Task[Node]:
    """Return the task that adds a surface to edit from a case. The model is fitted unless the case has its points.

    The surface is named after `name`, or else after the case. `options` are those of `shape_in_correspondence`.
    """
    options = with_structure(options, case, segment)
    scan = views.patient_scan(case)
    call = partial(shape_in_correspondence, shape_model.model, segment_argument(case, segment), **options)
    finish = partial(_add_editable_surface, shape_model, name or case.GetName(), reach, scan)
    return Task("Fitting", call, finish, needs=[shape_model.node] if scan is None else [shape_model.node, scan])


def _add_editable_surface(
    shape_model: ShapeModel, name: str, reach: float | None, scan: Node | None, mesh: Mesh
) -> Node:
    """Add the nodes of an edit to a new folder, show them over the scan, and return the surface.

    It becomes the panel's current edit.
    """
    folder = add_folder(f"{name} edit")
    mesh = mesh.with_points(pad_to_3d(mesh.points))
    node = add_surface(mesh, f"{name} edit", folder, role=EDIT_ROLE)
    node.GetDisplayNode().SetVisibility2D(True)
    set_point_values(node, START_ARRAY, mesh.points.astype(float))
    # The edit shares the model's attachment, so it still works after the model's own node is deleted.
    node.SetNodeReferenceID(DATA_REFERENCE, shape_model.node.GetNodeReferenceID(DATA_REFERENCE))

    point_list = add_node("MarkupsFiducial", f"{node.GetName()} points", folder)
    point_list.CreateDefaultDisplayNodes()
    point_list.SetControlPointLabelFormat("%d")
    display = point_list.GetDisplayNode()
    display.SetSnapMode(display.SnapModeUnconstrained)  # Otherwise a drag in 3D could not leave the surface.
    display.SetOccludedVisibility(True)  # Otherwise the surface would hide its points in 3D, and none could be grabbed.
    display.SetOccludedOpacity(HIDDEN_POINT_OPACITY)
    display.SetSelectedColor(FREE_POINT_COLOUR)
    display.SetColor(PINNED_POINT_COLOUR)
    node.SetNodeReferenceID(CONTROL_POINTS_REFERENCE, point_list.GetID())

    EditState(node).reach = None if reach is None else float(reach)
    Settings().edit = node
    views.show(node, point_list, scan=scan)
    return node


# Following the control points


class EditState:
    """What is saved with an edited surface.

    Attributes:
        node: The surface.
        history: The list of handles after each finished change, oldest first.
        reach: The distance in mm over which a drag fades out, as `shapemc.Editor` takes it.
        kept_segmentation: The segmentation that `keep` last returned, unless the surface has changed since.
    """

    kept_segmentation = NodeReference()
    history = JsonAttribute([[]])
    reach = JsonAttribute(np.inf)  # In a scene that stores no reach, each drag moved the whole shape.

    def __init__(self, node: Node) -> None:
        self.node = node


class EditSession(EditState):
    """Keeps an edited surface up to date with its control points, for as long as this object lives.

    Attributes:
        note: Why the surface does not meet all control points or has left the model, or "" if neither is the case.
        litres: The volume of the edited surface, or NaN if it has no faces.
        current_index: The index of the control point that was last placed, dragged or pinned. The panel acts on it.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        model = attached_model(node)
        start = point_values(node, START_ARRAY)
        if start is None or len(start) != len(model.mean):
            raise InputError(
                f"{node.GetName()} was changed by another module, or was saved without its arrays. Start a new edit."
            )
        self.note = ""
        self.litres = np.nan
        self.current_index = 0

        self._dimensions = model.mean.shape[1]
        self._editor = Editor(model, start[:, : self._dimensions].copy(), reach=self.reach)
        self._mesh = shape_to_mesh(np.array(start), model.domain)
        self._surface = SurfaceUpdater(node, self._mesh)
        self._control_points = ControlPoints(self.points, node)
        self._applied_handles: list[Handle] | None = None
        self._latest_handles: list[Handle] = []  # They differ from the applied ones if they could not be applied.
        self._is_paused = False
        self._is_dragging = False

        points = self.points
        change_events = [
            points.PointModifiedEvent,
            points.PointPositionDefinedEvent,
            points.PointRemovedEvent,
            points.TransformModifiedEvent,
        ]
        observe(points, change_events, self._update)
        observe(points, [points.PointStartInteractionEvent], self._on_drag_start)
        observe(points, [points.PointEndInteractionEvent], self._on_drag_end)
        self._update()

    @property
    def points(self) -> Node:
        """The point list that the surface follows."""
        points = self.node.GetNodeReference(CONTROL_POINTS_REFERENCE)
        if points is None:
            raise InputError(f"The control points of {self.node.GetName()} were deleted. Start a new edit from it.")
        return points

    @property
    def scan(self) -> Node | None:
        """The volume of the patient whose surface this is. An instance of the model has none."""
        return views.patient_scan(self.node)

    def show(self, *other_nodes: Node, keep_views: bool = False) -> None:
        """Show the surface and its control points, and any other nodes of this patient, over the patient's scan."""
        views.show(self.node, self.points, *other_nodes, scan=self.scan, keep_views=keep_views)

    def place(self, position: ArrayLike) -> int:
        """Add a control point at a position in RAS world mm, and return its index. The surface moves to meet it."""
        return self.points.AddControlPointWorld(np.asarray(position, float).tolist())

    def pin(self, index: int, pinned: bool = True) -> None:
        """Pin or unpin a control point. A pinned point holds the surface in place, and cannot be dragged."""
        self._check_index(index)
        with self._single_change():
            self._control_points.pin(index, pinned)

    def remove(self, index: int) -> None:
        """Remove a control point, so that the surface is free there."""
        self._check_index(index)
        self.points.RemoveNthControlPoint(index)

    def undo(self) -> None:
        """Undo the last placement, drag, pin or removal, if there is one."""
        earlier_history = self.history[:-1]
        if earlier_history:
            with self._single_change():
                self._control_points.write([Handle(*fields) for fields in earlier_history[-1]])
                self.history = earlier_history
            self.kept_segmentation = None

    def keep(self, *, segmentation: bool = False) -> Node:
        """Add a copy of the edited surface as a new model or segmentation node, and return it."""
        name = f"{self.node.GetName()} result"
        domain = self._editor.model.domain
        scan = self.scan if is_scan(self.scan) else None
        node = add_shape(self._mesh, domain, name, beside=self.node, segmentation=segmentation, scan=scan)
        if segmentation:
            self.kept_segmentation = node
        self.show(node, keep_views=True)
        return node

    def _check_index(self, index: int) -> None:
        if not 0 <= index < self.points.GetNumberOfControlPoints():
            raise InputError("There is no such control point. Place one first.")

    @contextmanager
    def _single_change(self) -> Iterator[None]:
        """Ignore the events that the block causes, and update once after it."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
        self._update()

    def _on_drag_start(self) -> None:
        self._is_dragging = True
        # A click that does not move a control point also makes it the current one.
        display = self._control_points.node.GetDisplayNode()
        if display is not None and display.GetActiveControlPoint() >= 0:
            self.current_index = display.GetActiveControlPoint()

    def _on_drag_end(self) -> None:
        self._is_dragging = False
        self._update()
        self.node.Modified()

    def _update(self) -> None:
        """Do the four steps that the module's docstring lists."""
        if self._is_paused or not is_in_scene(self.node) or not is_in_scene(self._control_points.node):
            return

        unattached = self._control_points.unattached_indices()
        if unattached:
            with self._single_change():  # The update after this block attaches the next one.
                self._attach(unattached[0])
            return

        handles = self._control_points.read()
        self._follow_changed_handle(handles)
        if handles != self._applied_handles:
            try:
                self._deform(handles)
            except InputError as error:  # An observer has no caller that could handle it.
                self.note = str(error)
        if not self._is_dragging:
            self._add_to_history(handles)

    def _follow_changed_handle(self, handles: list[Handle]) -> None:
        """Make the handle that is new or has changed the current one."""
        for index, handle in zip(self._control_points.attached_indices(), handles, strict=True):
            if handle not in self._latest_handles:
                self.current_index = index
        self.current_index = min(self.current_index, max(len(handles) - 1, 0))
        self._latest_handles = handles

    def _attach(self, index: int) -> None:
        """Attach a control point to the nearest point of the surface that has no control point yet."""
        target = self._control_points.position(index)
        distances = np.linalg.norm(self._mesh.points - target, axis=1)
        attached_points = [handle.point for handle in self._control_points.read()]
        distances[attached_points] = np.inf
        point = int(distances.argmin())

        # A click on a face may be far from its corners, so the distance is measured along the normal.
        if len(self._mesh.faces):
            distance_to_surface = abs((target - self._mesh.points[point]) @ self._mesh.point_normals[point])
        else:
            distance_to_surface = distances[point]
        is_on_surface = distance_to_surface < SNAP_DISTANCE
        offset = target - self._mesh.points[point] if is_on_surface else np.zeros(3)
        self._control_points.attach(index, point, offset.round(TARGET_DECIMALS).tolist())

    def _deform(self, handles: list[Handle]) -> None:
        """Move the surface to the shape that meets the handles."""
        indices = [handle.point for handle in handles]
        targets = [handle.target[: self._dimensions] for handle in handles]
        edit = self._editor.move(indices, targets)
        self._mesh = self._mesh.with_points(pad_to_3d(edit.points))
        self._applied_handles = handles
        self.note = edit.note
        self.litres = self._surface.move(edit.points)
        self.node.GetPolyData().Modified()

    def _add_to_history(self, handles: list[Handle]) -> None:
        history = self.history
        latest_handles = [Handle(*fields) for fields in history[-1]]  # JSON stores each handle as a list.
        if handles != latest_handles:
            self.history = [*history[-MAX_UNDO_STEPS:], handles]
            self.kept_segmentation = None


class ControlPoints:
    """Reads and writes the control points of the point list `node` as handles on a surface node."""

    def __init__(self, node: Node, surface: Node) -> None:
        self.node = node
        self._surface = surface

    def read(self) -> list[Handle]:
        """Return the handles: the control points that are placed and attached."""
        handles = []
        for index in self._placed_indices():
            point = self._attached_point(index)
            if point is not None:
                offset = self._offset(index)
                handle = Handle(
                    point=point,
                    target=(self.position(index) - offset).round(TARGET_DECIMALS).tolist(),
                    pinned=self.node.GetNthControlPointLocked(index),
                    label=self.node.GetNthControlPointLabel(index),
                    offset=offset,
                )
                handles.append(handle)
        return handles

    def write(self, handles: list[Handle]) -> None:
        """Replace all control points by these handles."""
        self.node.RemoveAllControlPoints()
        for handle in handles:
            world_position = [0.0, 0.0, 0.0]
            self._surface.TransformPointToWorld(
                lps_to_ras(np.add(handle.target, handle.offset)).tolist(), world_position
            )
            index = self.node.AddControlPointWorld(world_position, handle.label)
            self.attach(index, handle.point, handle.offset)
            self.pin(index, handle.pinned)

    def attached_indices(self) -> list[int]:
        """Return the index of the control point of each handle."""
        return [index for index in self._placed_indices() if self._attached_point(index) is not None]

    def unattached_indices(self) -> list[int]:
        """Return the indices of the control points that are placed, but are not attached yet."""
        return [index for index in self._placed_indices() if self._attached_point(index) is None]

    def position(self, index: int) -> Floats:
        """Return the (3,) position of a control point in LPS mm, in the surface's own frame."""
        position = [0.0, 0.0, 0.0]
        self._surface.TransformPointFromWorld(self.node.GetNthControlPointPositionWorld(index), position)
        return ras_to_lps(position)

    def attach(self, index: int, point: int, offset: list[float]) -> None:
        """Attach a control point to a point of the surface, with the offset that `Handle` describes."""
        self.node.SetNthControlPointDescription(index, f"{DESCRIPTION_PREFIX}{point}{OFFSET_SEPARATOR}{offset}")

    def pin(self, index: int, pinned: bool) -> None:
        """Lock or unlock a control point."""
        self.node.SetNthControlPointSelected(index, not pinned)  # Slicer draws an unselected point in another colour.
        self.node.SetNthControlPointLocked(index, pinned)

    def _placed_indices(self) -> list[int]:
        """Return the indices of the control points that have a position. The one under the mouse has none yet."""
        indices = range(self.node.GetNumberOfControlPoints())
        defined = self.node.PositionDefined
        return [index for index in indices if self.node.GetNthControlPointPositionStatus(index) == defined]

    def _attached_point(self, index: int) -> int | None:
        """Return the index of the surface's point that a control point is attached to, or None."""
        description = self.node.GetNthControlPointDescription(index)
        text = description.partition(OFFSET_SEPARATOR)[0].removeprefix(DESCRIPTION_PREFIX)
        return int(text) if text.isdecimal() else None

    def _offset(self, index: int) -> list[float]:
        """Return the offset of an attached control point. In a scene of ShapeMC 0.2, it has none."""
        text = self.node.GetNthControlPointDescription(index).partition(OFFSET_SEPARATOR)[2]
        numbers = re.findall(r"-?\d+\.\d+", text)
        return [float(number) for number in numbers] if len(numbers) == 3 else NO_OFFSET
