"""The scene's cases for a motion model. Like a shape model's, each is a small hidden node."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.motion import MotionQuality
from ShapeMCLib.cases import unique_name
from ShapeMCLib.jobs.calls import build_motion_model
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import REPORT, attach, attach_model
from ShapeMCLib.nodes.files import Extract, file_ending_for, frames_of
from ShapeMCLib.nodes.scene import Node, add_folder, add_node, find_nodes, folder_of, remove_nodes, require
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.nodes.tables import add_rows
from ShapeMCLib.nodes.transforms import field_over, resamples
from ShapeMCLib.settings import JsonParameter, NodeReference, Settings

_ROLE = "ShapeMC.Breath"


@dataclass
class SceneMotionCase:
    node: Node

    first = NodeReference()  # the inhale scan, or a sequence
    second = NodeReference()  # the exhale scan, or a transform
    moves = JsonParameter("exhale")  # the phase that the transform lays on the other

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


def motion_cases() -> list[SceneMotionCase]:
    """Those whose data was deleted are removed."""
    found = [SceneMotionCase(node) for node in find_nodes("ScriptedModule", _ROLE)]
    whole = [breath for breath in found if breath.is_whole]
    remove_nodes(*(breath.node for breath in found if breath not in whole))
    return whole


def add_motion_case(first: Node, second: Node | None = None, *, moves: str = "exhale") -> SceneMotionCase:
    """A sequence, or an inhale scan with its exhale scan or a transform. It replaces any case of the same scan."""
    if moves not in ("inhale", "exhale"):
        raise InputError(f'moves must be "inhale" or "exhale", not {moves!r}.')
    if require(first, "", "an inhale scan or a sequence").IsA("vtkMRMLSequenceNode"):
        frames_of(first)
        second = None
    elif second is None or second is first:
        raise InputError(f"Nothing shows how {first.GetName()} moves. Choose its exhale scan, or a transform.")
    else:
        file_ending_for(first)
        if not require(second, "", "an exhale scan or a transform").IsA("vtkMRMLTransformNode"):
            file_ending_for(second)
    known = next((breath for breath in motion_cases() if breath.first is first), None)
    breath = known or SceneMotionCase(add_node("ScriptedModule", "ShapeMC breath", role=_ROLE))
    breath.first, breath.second, breath.moves = first, second, moves
    return breath


def rows_of(chosen: list[SceneMotionCase]) -> list[dict[str, Any]]:
    """The case table, under distinct names."""
    rows: dict[str, dict[str, Any]] = {}
    for breath in {breath.node: breath for breath in chosen}.values():
        rows[unique_name(breath.first.GetName(), rows)] = breath.inputs()
    if len(rows) < 2:
        raise InputError("A motion model needs at least two patients. Add more.")
    return [{"case": name, **row} for name, row in rows.items()]


MOTION_MODEL_ROLE = "ShapeMC.Motion"


def is_motion(model: Model) -> bool:
    return model.domain.hull is not None and model.domain.hull_faces is not None


def add_motion_model(model: Model, name: str) -> Node:
    assert model.domain.hull is not None and model.domain.hull_faces is not None
    folder = add_folder(name)
    node = add_surface(
        Mesh(model.domain.hull, model.domain.hull_faces), name, folder, visible=False, role=MOTION_MODEL_ROLE
    )
    attach_model(node, model, folder)
    Settings().motion_model = node
    return node


def motion_build_task(
    chosen: list[SceneMotionCase], workspace: Path, **options: Any
) -> Task[tuple[Node, list[MotionQuality]]]:
    out = workspace / "motion"

    def finish(result: tuple[Model, list[MotionQuality]]) -> tuple[Node, list[MotionQuality]]:
        node = add_motion_model(result[0], "Motion model")
        attach(node, REPORT, (out / "report.html").read_bytes(), folder_of(node))
        add_rows(result[1], f"{node.GetName()} quality", folder_of(node))
        return node, result[1]

    return Task("Starting the build", partial(build_motion_model, rows_of(chosen), out, **options), finish)
