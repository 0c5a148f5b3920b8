"""From breaths to a motion model, which the scene shows as its atlas's lungs."""

from functools import partial
from pathlib import Path
from typing import Any

from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.motion import MotionQuality
from ShapeMCLib.calls.motion import built
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.motion.cases import Breath, rows_of
from ShapeMCLib.nodes.model_data import REPORT, attach, attach_model
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.nodes.tables import add_rows
from ShapeMCLib.settings import Settings

ROLE = "ShapeMC.Motion"


def is_motion(model: Model) -> bool:
    return model.domain.hull is not None and model.domain.hull_faces is not None


def add_motion_model(model: Model, name: str) -> Node:
    assert model.domain.hull is not None and model.domain.hull_faces is not None
    folder = add_folder(name)
    node = add_surface(Mesh(model.domain.hull, model.domain.hull_faces), name, folder, visible=False, role=ROLE)
    attach_model(node, model, folder)
    Settings().motion_model = node
    return node


def building(chosen: list[Breath], workspace: Path, **options: Any) -> Task[tuple[Node, list[MotionQuality]]]:
    out = workspace / "motion"

    def finish(result: tuple[Model, list[MotionQuality]]) -> tuple[Node, list[MotionQuality]]:
        node = add_motion_model(result[0], "Motion model")
        attach(node, REPORT, (out / "report.html").read_bytes(), folder_of(node))
        add_rows(result[1], f"{node.GetName()} quality", folder_of(node))
        return node, result[1]

    return Task("Starting the build", partial(built, rows_of(chosen), out, **options), finish)
