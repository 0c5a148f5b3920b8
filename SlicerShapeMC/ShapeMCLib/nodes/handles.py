"""Control points that each hold one point of a surface."""

from typing import NamedTuple

import numpy as np

from shapemc.arrays import Floats
from ShapeMCLib.nodes.scene import Node, add_node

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
