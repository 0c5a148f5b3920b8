"""The cases from which a motion model is built, and that model in the scene.

As for a shape model, each case is a small hidden node that refers to the patient's data.
The model's own node shows the lungs of its atlas, and has the model attached.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shapemc import InputError, Mesh, Model
from shapemc.motion import MotionQuality
from ShapeMCLib.cases import MIN_CASES, unique_name
from ShapeMCLib.jobs.calls import REPORT_NAME
from ShapeMCLib.jobs.motion_calls import build_motion_model
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import REPORT_REFERENCE, attach, attach_model
from ShapeMCLib.nodes.files import ImageArgument, file_ending_for, frame_arguments
from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import (
    JsonAttribute,
    JsonParameter,
    Node,
    NodeReference,
    add_folder,
    add_node,
    find_nodes,
    folder_of,
    remove_nodes,
    require_kind,
)
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.nodes.tables import add_table_of_rows
from ShapeMCLib.nodes.transforms import sample_displacements, stores_resampling_direction
from ShapeMCLib.same_patient import require_one_subject
from ShapeMCLib.settings import Settings

MOTION_CASE_ROLE = "ShapeMC.Breath"
MOTION_MODEL_ROLE = "ShapeMC.Motion"


@dataclass
class SceneMotionCase:
    """One patient's breath, as the hidden `node` records it.

    Attributes:
        inhale_or_sequence: The scan at inhale, or the sequence of a 4D CT.
        exhale_or_transform: The scan at exhale, or a transform between the two phases. A sequence has neither.
        moves: For a transform, the phase that it moves onto the other when that phase is placed under it.
    """

    node: Node

    inhale_or_sequence = NodeReference(key="first")
    exhale_or_transform = NodeReference(key="second")
    moves = JsonParameter("exhale")

    @property
    def is_complete(self) -> bool:
        """Whether none of its data were deleted."""
        if self.inhale_or_sequence is None:
            return False
        return self.exhale_or_transform is not None or self.inhale_or_sequence.IsA("vtkMRMLSequenceNode")

    @property
    def title(self) -> str:
        """The names of its nodes, for the panel's list."""
        nodes = (self.inhale_or_sequence, self.exhale_or_transform)
        return " + ".join(node.GetName() for node in nodes if node is not None)

    def inputs(self) -> dict[str, Any]:
        """Return the fields of the library's `MotionCase`, as arguments for a task."""
        if self.exhale_or_transform is None:
            return {"phases": frame_arguments(self.inhale_or_sequence)}
        if self.exhale_or_transform.IsA("vtkMRMLTransformNode"):
            return self._transform_inputs(self.inhale_or_sequence, self.exhale_or_transform)
        return {"inhale": self.inhale_or_sequence, "exhale": self.exhale_or_transform}

    def _transform_inputs(self, inhale: Node, transform: Node) -> dict[str, Any]:
        parent = inhale.GetParentTransformNode()
        if parent is not None and (parent is transform or parent.IsTransformNodeMyParent(transform)):
            raise InputError(
                f"{inhale.GetName()} is under {transform.GetName()}, so it is not at inhale. "
                "Take it out of that transform."
            )

        # Sample the direction that the node stores, because Slicer can only approximate the other one.
        inverse = stores_resampling_direction(transform)
        displacements = ImageArgument(transform, partial(sample_displacements, transform, inhale, inverse=inverse))

        # The transform starts from the phase `moves`, and its inverse from the other phase.
        # The library's `field` starts from inhale, and its `inverse_field` from exhale.
        starts_from_inhale = self.moves == ("exhale" if inverse else "inhale")
        field_name = "field" if starts_from_inhale else "inverse_field"
        return {"inhale": inhale, field_name: displacements}


# Cases


def motion_cases() -> list[SceneMotionCase]:
    """Return the scene's motion cases. Those whose data were deleted are removed from the scene."""
    cases = []
    for node in find_nodes("ScriptedModule", MOTION_CASE_ROLE):
        case = SceneMotionCase(node)
        if case.is_complete:
            cases.append(case)
        else:
            remove_nodes(node)
    return cases


def add_motion_case(
    inhale_or_sequence: Node, exhale_or_transform: Node | None = None, *, moves: str = "exhale"
) -> SceneMotionCase:
    """Add a case and return it. It replaces any case that has the same inhale scan or sequence.

    The arguments are the attributes of `SceneMotionCase`.
    """
    if moves not in ("inhale", "exhale"):
        raise InputError(f'moves must be "inhale" or "exhale", not {moves!r}.')
    require_kind(inhale_or_sequence, "", "an inhale scan or a sequence")
    if inhale_or_sequence.IsA("vtkMRMLSequenceNode"):
        frame_arguments(inhale_or_sequence)  # This refuses a sequence of anything but scans.
        exhale_or_transform = None
    else:
        _check_pair(inhale_or_sequence, exhale_or_transform)

    existing_cases = [case for case in motion_cases() if case.inhale_or_sequence is inhale_or_sequence]
    if existing_cases:
        case = existing_cases[0]
    else:
        case = SceneMotionCase(add_node("ScriptedModule", "ShapeMC breath", role=MOTION_CASE_ROLE))
    case.inhale_or_sequence = inhale_or_sequence
    case.exhale_or_transform = exhale_or_transform
    case.moves = moves
    return case


def _check_pair(inhale: Node, exhale_or_transform: Node | None) -> None:
    if exhale_or_transform is None or exhale_or_transform is inhale:
        raise InputError(f"Nothing shows how {inhale.GetName()} moves. Choose its exhale scan, or a transform.")
    file_ending_for(inhale)  # This refuses the kinds of node that the library cannot take.
    require_kind(exhale_or_transform, "", "an exhale scan or a transform")
    if not exhale_or_transform.IsA("vtkMRMLTransformNode"):
        file_ending_for(exhale_or_transform)
        require_one_subject([inhale, exhale_or_transform])


# The model


@dataclass
class MotionModelNode:
    """What is known of a motion model without loading it.

    Attributes:
        depth: The mean tidal volume of its training breaths, as a fraction of the volume at inhale. It is None for a
            model of version 0.2.0.
    """

    node: Node

    depth = JsonAttribute(None)


def motion_build_task(
    cases: list[SceneMotionCase], workspace: Path, **options: Any
) -> Task[tuple[Node, list[MotionQuality]]]:
    """Return the task that builds a motion model. Its result is the model's node, and the quality table.

    Args:
        cases: The patients.
        workspace: The folder that keeps finished work for the next build.
        options: The keywords of `shapemc.motion.build`.
    """
    out = workspace / "motion"

    def finish(value: tuple[Model, list[MotionQuality]]) -> tuple[Node, list[MotionQuality]]:
        model, quality = value
        node = add_motion_model(model, "Motion model")
        attach(node, REPORT_REFERENCE, (out / REPORT_NAME).read_bytes(), folder_of(node))
        add_parts(node, add_table_of_rows(quality, f"{node.GetName()} quality", folder_of(node)))
        return node, quality

    return Task("Starting the build", partial(build_motion_model, _case_table(cases), out, **options), finish)


def _case_table(cases: list[SceneMotionCase]) -> list[dict[str, Any]]:
    """Return the rows that `shapemc.motion.build` takes, with distinct names. A repeated case gives one row."""
    distinct_cases = {case.node: case for case in cases}.values()
    rows: dict[str, dict[str, Any]] = {}
    for case in distinct_cases:
        name = unique_name(case.inhale_or_sequence.GetName(), rows)
        rows[name] = {"case": name, **case.inputs()}
    if len(rows) < MIN_CASES:
        raise InputError("A motion model needs at least two patients. Add more.")
    return list(rows.values())


def add_motion_model(model: Model, name: str) -> Node:
    """Add a motion model to a new folder, make it the panel's current one, and return its node."""
    assert model.domain.hull is not None and model.domain.hull_faces is not None
    folder = add_folder(name)
    lungs = Mesh(model.domain.hull, model.domain.hull_faces)
    node = add_surface(lungs, name, folder, visible=False, role=MOTION_MODEL_ROLE)
    attach_model(node, model, folder)
    if "depths" in model.settings:
        MotionModelNode(node).depth = float(np.mean(model.settings["depths"]))
    Settings().motion_model = node
    return node
