"""Control points that each hold one point of a surface."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, lengths
from shapemc.errors import InputError
from shapemc.fitting.editing import Editor
from shapemc.geometry.mesh import Mesh
from shapemc.io.points import pad_to_3d
from shapemc.io.shapes import shape_to_mesh
from shapemc.workflows.fit import shape_in_correspondence
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import DATA, attached_model
from ShapeMCLib.nodes.scene import Node, add_folder, add_node, is_in_scene, observe, require
from ShapeMCLib.nodes.surfaces import LiveSurface, add_surface, point_values, set_point_values
from ShapeMCLib.nodes.transforms import moved
from ShapeMCLib.settings import JsonAttribute, Settings
from ShapeMCLib.shape_model import ShapeModel, add_copy

_HOLDS = "Holds point "  # in a control point's description, which is saved with it
_FLIP = np.array([-1.0, -1.0, 1.0])  # between RAS and LPS


class Handle(NamedTuple):
    point: int
    target: list[float]  # LPS mm, in the surface's own frame
    pinned: bool
    label: str


class Handles:
    """The control points of the markups `node`, as seen from a `surface` node."""

    def __init__(self, node: Node, surface: Node) -> None:
        self.node, self._surface = node, surface

    @staticmethod
    def add(name: str, folder: int) -> Node:
        node = add_node("MarkupsFiducial", name, folder)
        node.CreateDefaultDisplayNodes()
        node.SetControlPointLabelFormat("%d")
        display = node.GetDisplayNode()
        display.SetSnapMode(display.SnapModeUnconstrained)  # or a point dragged in 3D could not leave the surface
        return node

    def placed(self) -> list[int]:
        """The control points that have a position; the one under the mouse has none yet."""
        status, count = self.node.GetNthControlPointPositionStatus, self.node.GetNumberOfControlPoints()
        return [index for index in range(count) if status(index) == self.node.PositionDefined]

    def point(self, index: int) -> int | None:
        """The surface's point that it holds, if it has one yet."""
        number = self.node.GetNthControlPointDescription(index).removeprefix(_HOLDS)
        return int(number) if number.isdecimal() else None

    def target(self, index: int) -> Floats:
        local = [0.0] * 3
        self._surface.TransformPointFromWorld(self.node.GetNthControlPointPositionWorld(index), local)
        return _FLIP * local

    def hold(self, index: int, point: int, target: Floats) -> None:
        world = [0.0] * 3
        self._surface.TransformPointToWorld((_FLIP * target).tolist(), world)
        self.node.SetNthControlPointDescription(index, f"{_HOLDS}{point}")
        self.node.SetNthControlPointPositionWorld(index, *world)

    def read(self) -> list[Handle]:
        locked, label = self.node.GetNthControlPointLocked, self.node.GetNthControlPointLabel
        return [
            Handle(point, self.target(index).round(4).tolist(), locked(index), label(index))
            for index in self.placed()
            if (point := self.point(index)) is not None
        ]

    def write(self, handles: list[Handle]) -> None:
        self.node.RemoveAllControlPoints()
        for point, target, pinned, label in handles:
            self.hold(index := self.node.AddControlPoint([0.0] * 3, label), point, np.array(target))
            self.pin(index, pinned)

    def pin(self, index: int, pinned: bool) -> None:
        self.node.SetNthControlPointSelected(index, not pinned)  # which gives it another colour
        self.node.SetNthControlPointLocked(index, pinned)


EDIT_ROLE = "ShapeMC.Edit"
CONTROL_POINTS_REFERENCE, _START = "ShapeMC.Points", "Start (LPS)"
_ON_SURFACE = 1.0  # mm: a point placed this near to the surface takes hold of it without moving it
_UNDOS = 50


class _Edited:
    """What is saved with an edited surface."""

    history = JsonAttribute([[]])  # the handles after each finished change
    reach = JsonAttribute(
        np.inf
    )  # as the library's `Editor` takes it; scenes that do not state it were edited as a whole

    def __init__(self, node: Node) -> None:
        self.node = node


class EditSession(_Edited):
    """`node` is the surface, and `points` the markups that it follows, however they are placed, moved or removed.

    Attributes:
        note: empty, or why the points could not all be met.
        litres: the volume as edited.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        model = attached_model(node)
        if (start := point_values(node, _START)) is None or len(start) != len(model.mean):
            raise InputError(
                f"{node.GetName()} was changed by another module, or saved without its arrays. Start anew."
            )
        self._dims = model.mean.shape[1]
        self._editor = Editor(model, start[:, : self._dims].copy(), reach=self.reach)
        self._mesh = shape_to_mesh(np.array(start), model.domain)
        self._surface, points = LiveSurface(node, self._mesh), self.points
        self._handles, self._solved = Handles(points, node), [Handle(-1, [], False, "")]
        self._busy = self._dragging = False
        self.note, self.litres = "", np.nan
        changes = points.PointModifiedEvent, points.PointPositionDefinedEvent, points.PointRemovedEvent
        observe(points, [*changes, points.TransformModifiedEvent], self._follow)
        observe(points, [points.PointStartInteractionEvent], self._grab)
        observe(points, [points.PointEndInteractionEvent], self._release)
        self._follow()

    @property
    def points(self) -> Node:
        if (points := self.node.GetNodeReference(CONTROL_POINTS_REFERENCE)) is None:
            raise InputError(f"The control points of {self.node.GetName()} were deleted. Start a new edit from it.")
        return points

    def place(self, position: ArrayLike) -> int:
        """Add a control point at a world RAS position, which draws the nearest surface to it. Returns its index."""
        return self.points.AddControlPointWorld(np.asarray(position, float).tolist())

    def pin(self, index: int, pinned: bool = True) -> None:
        """A pinned point holds the surface, and cannot be dragged."""
        with self._one_change():
            self._handles.pin(self._checked(index), pinned)

    def remove(self, index: int) -> None:
        self.points.RemoveNthControlPoint(self._checked(index))

    def undo(self) -> None:
        """Take back the last placing, drag, pinning or removal, if there is one."""
        if history := self.history[:-1]:
            with self._one_change():
                self._handles.write(history[-1])
                self.history = history

    def keep(self, *, segmentation: bool = False) -> Node:
        """A copy of the surface as it is now."""
        domain, name = self._editor.model.domain, f"{self.node.GetName()} result"
        return add_copy(self.node, self._mesh, domain, name, segmentation=segmentation)

    def _checked(self, index: int) -> int:
        if not 0 <= index < self.points.GetNumberOfControlPoints():
            raise InputError("There is no such control point. Place one first.")
        return index

    @contextmanager
    def _one_change(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False
        self._follow()

    def _grab(self) -> None:
        self._dragging = True

    def _release(self) -> None:
        self._dragging = False
        self._follow()

    def _follow(self) -> None:
        if self._busy or not is_in_scene(self.node) or not is_in_scene(self._handles.node):
            return
        if loose := [index for index in self._handles.placed() if self._handles.point(index) is None]:
            with self._one_change():
                self._attach(loose[0])
            return
        if (handles := self._handles.read()) != self._solved:
            try:
                self._solve(handles)
            except InputError as error:  # an observer has nobody to raise it to
                self.note = str(error)
        if not self._dragging and list(map(list, handles)) != (history := self.history)[-1]:
            self.history = [*history[-_UNDOS:], handles]

    def _attach(self, index: int) -> None:
        """To the nearest point of the surface that no other holds."""
        target, mesh = self._handles.target(index), self._mesh
        distances = lengths(mesh.points - target)
        distances[[handle.point for handle in self._handles.read()]] = np.inf
        point = int(distances.argmin())
        gap = target - mesh.points[point]
        height = abs(gap @ mesh.point_normals[point]) if len(mesh.faces) else distances[point]
        self._handles.hold(index, point, mesh.points[point] if height < _ON_SURFACE else target)

    def _solve(self, handles: list[Handle]) -> None:
        edit = self._editor.move([one.point for one in handles], [one.target[: self._dims] for one in handles])
        self._mesh, self._solved, self.note = self._mesh.with_points(pad_to_3d(edit.points)), handles, edit.note
        self.litres = self._surface.move(edit.points) / 1e6
        self.node.GetPolyData().Modified()


def add_editable_instance(shown: ShapeModel, reach: float | None = None) -> Node:
    """A surface to edit, from the model as and where it is shown."""
    mesh = shown.mesh(shown.coefficients)
    return _add(
        shown, shown.node.GetName(), reach, mesh.with_points(moved(mesh.points, shown.node.GetParentTransformNode()))
    )


def editable_case_task(shown: ShapeModel, case: Node, reach: float | None = None) -> Task[Node]:
    """A surface to edit, from a case brought onto the model's points."""
    name = require(case, "", "a model, a segmentation or a volume").GetName().removesuffix(", surface")
    return Task(
        "Fitting", partial(shape_in_correspondence, shown.model, case), partial(_add, shown, name, reach), [shown.node]
    )


def _add(shown: ShapeModel, name: str, reach: float | None, mesh: Mesh) -> Node:
    folder, mesh = add_folder(f"{name} edit"), mesh.with_points(pad_to_3d(mesh.points))
    node = add_surface(mesh, f"{name} edit", folder, role=EDIT_ROLE)
    node.GetDisplayNode().SetVisibility2D(True)
    set_point_values(node, _START, mesh.points.astype(float))
    node.SetNodeReferenceID(DATA, shown.node.GetNodeReferenceID(DATA))
    node.SetNodeReferenceID(CONTROL_POINTS_REFERENCE, Handles.add(f"{node.GetName()} points", folder).GetID())
    _Edited(node).reach = reach and float(reach)
    Settings().edit = node
    return node
