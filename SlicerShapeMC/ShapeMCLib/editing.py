"""A surface in the scene that follows its control points."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import lengths
from shapemc.errors import InputError
from shapemc.fitting.editing import Editor
from shapemc.geometry.mesh import Mesh
from shapemc.io.points import pad_to_3d
from shapemc.io.shapes import shape_to_mesh
from shapemc.workflows.fit import shape_in_correspondence
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.handles import Handle, Handles
from ShapeMCLib.nodes.live_surface import LiveSurface
from ShapeMCLib.nodes.model_data import DATA, attached_model
from ShapeMCLib.nodes.scene import Node, add_folder, is_present, require
from ShapeMCLib.nodes.surfaces import add_surface, point_values, set_point_values
from ShapeMCLib.nodes.transforms import moved
from ShapeMCLib.nodes.watching import watch
from ShapeMCLib.settings import Noted, Settings
from ShapeMCLib.shape_model import ShapeModel, add_copy

ROLE = "ShapeMC.Edit"
POINTS, _START = "ShapeMC.Points", "Start (LPS)"
_ON_SURFACE = 1.0  # mm: a point placed this near to the surface takes hold of it without moving it
_UNDOS = 50


class _Edited:
    """What is saved with an edited surface."""

    history = Noted([[]])  # the handles after each finished change
    reach = Noted(np.inf)  # as the library's `Editor` takes it; scenes that do not state it were edited as a whole

    def __init__(self, node: Node) -> None:
        self.node = node


class Editing(_Edited):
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
        watch(points, [*changes, points.TransformModifiedEvent], self._follow)
        watch(points, [points.PointStartInteractionEvent], self._grab)
        watch(points, [points.PointEndInteractionEvent], self._release)
        self._follow()

    @property
    def points(self) -> Node:
        if (points := self.node.GetNodeReference(POINTS)) is None:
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
        if self._busy or not is_present(self.node) or not is_present(self._handles.node):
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


def of_instance(shown: ShapeModel, reach: float | None = None) -> Node:
    """A surface to edit, from the model as and where it is shown."""
    mesh = shown.mesh(shown.coefficients)
    return _add(
        shown, shown.node.GetName(), reach, mesh.with_points(moved(mesh.points, shown.node.GetParentTransformNode()))
    )


def of_case(shown: ShapeModel, case: Node, reach: float | None = None) -> Task[Node]:
    """A surface to edit, from a case brought onto the model's points."""
    name = require(case, "", "a model, a segmentation or a volume").GetName().removesuffix(", surface")
    return Task(
        "Fitting", partial(shape_in_correspondence, shown.model, case), partial(_add, shown, name, reach), [shown.node]
    )


def _add(shown: ShapeModel, name: str, reach: float | None, mesh: Mesh) -> Node:
    folder, mesh = add_folder(f"{name} edit"), mesh.with_points(pad_to_3d(mesh.points))
    node = add_surface(mesh, f"{name} edit", folder, role=ROLE)
    node.GetDisplayNode().SetVisibility2D(True)
    set_point_values(node, _START, mesh.points.astype(float))
    node.SetNodeReferenceID(DATA, shown.node.GetNodeReferenceID(DATA))
    node.SetNodeReferenceID(POINTS, Handles.add(f"{node.GetName()} points", folder).GetID())
    _Edited(node).reach = reach and float(reach)
    Settings().edit = node
    return node
