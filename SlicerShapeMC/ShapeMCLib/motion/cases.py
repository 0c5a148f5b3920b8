"""The scene's cases for a motion model. Like a shape model's, each is a small hidden node."""

from dataclasses import dataclass
from typing import Any

from shapemc.errors import InputError
from ShapeMCLib.cases import free_name
from ShapeMCLib.nodes.scene import Node, add_node, nodes_of, remove, require
from ShapeMCLib.nodes.transforms import field_over, resamples
from ShapeMCLib.nodes.values import Extract, ending_for, frames_of
from ShapeMCLib.settings import Linked, Stored

_ROLE = "ShapeMC.Breath"


@dataclass
class Breath:
    node: Node

    first = Linked()  # the inhale scan, or a sequence
    second = Linked()  # the exhale scan, or a transform
    moves = Stored("exhale")  # the phase that the transform lays on the other

    @property
    def is_whole(self) -> bool:
        return self.first is not None and (self.second is not None or self.first.IsA("vtkMRMLSequenceNode"))

    @property
    def title(self) -> str:
        return " + ".join(node.GetName() for node in (self.first, self.second) if node)

    def inputs(self) -> dict[str, Any]:
        """The fields of the library's `MotionCase`, or "frames"."""
        first, second = self.first, self.second
        if second is None:
            return {"frames": frames_of(first)}
        if not second.IsA("vtkMRMLTransformNode"):
            return {"inhale": first, "exhale": second}
        if (parent := first.GetParentTransformNode()) and (parent is second or parent.IsTransformNodeMyParent(second)):
            raise InputError(f"{first.GetName()} is under {second.GetName()}, so it is not at inhale. Take it out.")
        inverse = resamples(second)
        vectors = Extract(second, lambda: field_over(first, second, inverse=inverse))
        return {"inhale": first, "field" if inverse == (self.moves == "exhale") else "inverse_field": vectors}


def breaths() -> list[Breath]:
    """Those whose data was deleted are removed."""
    found = [Breath(node) for node in nodes_of("ScriptedModule", _ROLE)]
    whole = [breath for breath in found if breath.is_whole]
    remove(*(breath.node for breath in found if breath not in whole))
    return whole


def add_breath(first: Node, second: Node | None = None, *, moves: str = "exhale") -> Breath:
    """A sequence, or an inhale scan with its exhale scan or a transform. It replaces any case of the same scan."""
    if moves not in ("inhale", "exhale"):
        raise InputError(f'moves must be "inhale" or "exhale", not {moves!r}.')
    if require(first, "", "an inhale scan or a sequence").IsA("vtkMRMLSequenceNode"):
        frames_of(first)
        second = None
    elif second is None or second is first:
        raise InputError(f"Nothing shows how {first.GetName()} moves. Choose its exhale scan, or a transform.")
    else:
        ending_for(first)
        if not require(second, "", "an exhale scan or a transform").IsA("vtkMRMLTransformNode"):
            ending_for(second)
    known = next((breath for breath in breaths() if breath.first is first), None)
    breath = known or Breath(add_node("ScriptedModule", "ShapeMC breath", role=_ROLE))
    breath.first, breath.second, breath.moves = first, second, moves
    return breath


def rows_of(chosen: list[Breath]) -> list[dict[str, Any]]:
    """The case table, under distinct names."""
    rows: dict[str, dict[str, Any]] = {}
    for breath in {breath.node: breath for breath in chosen}.values():
        rows[free_name(breath.first.GetName(), rows)] = breath.inputs()
    if len(rows) < 2:
        raise InputError("A motion model needs at least two patients. Add more.")
    return [{"case": name, **row} for name, row in rows.items()]
