"""Placing landmarks on a model or on one case, and carrying them to every case of the model's build."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from shapemc import TransferredLandmarks, transfer_landmarks
from shapemc.interop import FilePath, write_table
from ShapeMCLib import views
from ShapeMCLib.cases import SceneCase
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, add_folder, mark_as_result, require_kind
from ShapeMCLib.nodes.surfaces import add_point_list, node_to_mesh
from ShapeMCLib.nodes.tables import add_table_of_rows, column_names
from ShapeMCLib.settings import Settings
from ShapeMCLib.study_inputs import ResultInputs, cases_of_model, cohort_of_model, placed_points

POINT_LISTS_REFERENCE = "ShapeMC.PointLists"  # from the table to the point list of each case
OUTDATED_ATTRIBUTE = "ShapeMC.Outdated"  # on the table, so that it is hidden only once

LANDMARK_COLOUR = (0.2, 1.0, 1.0)  # RGB, a cyan that is easy to see on a CT, on a model and on a yellow fit


@dataclass(frozen=True)
class LandmarkNodes:
    """Landmarks on every case.

    Attributes:
        point_lists: By case name, its landmarks, which are hidden at first.
        table: A row for each case, with the LPS coordinates and the distances between the landmarks.
        notes: A sentence for each case whose scan does not show all the landmarks.
    """

    point_lists: dict[str, Node]
    table: Node
    notes: list[str]


@dataclass
class LandmarkList:
    """A point list, with the shape to which its points belong.

    Attributes:
        placed_on: The node of the model or of the case. It is None for a list that ShapeMC has not made.
        case_name: For a list that was carried to a case, the name of that case in the table.
    """

    node: Node

    placed_on = NodeReference()
    case_name = JsonAttribute("")

    @property
    def labels(self) -> list[str]:
        """The names of the points."""
        return [self.node.GetNthControlPointLabel(index) for index in range(self.node.GetNumberOfControlPoints())]


def add_empty_landmarks(shape: Node, shape_name: str) -> Node:
    """Add a point list for the user to place on a shape, which is the node of a model or of a case."""
    node = mark_as_result(add_point_list(np.empty((0, 3)), [], f"Landmarks on {shape_name}"))
    node.SetControlPointLabelFormat("P%d")
    _set_appearance(node)
    LandmarkList(node).placed_on = shape
    return node


def transfer_task(model: Node, landmarks: Node, on: str | None) -> Task[LandmarkNodes]:
    """Return the task that carries a point list from the model as it is shown, or from one case, to all cases."""
    require_kind(landmarks, "Markups", "a point list")
    cohort = cohort_of_model(model)
    points = node_to_mesh(landmarks).points
    source = node_to_mesh(model) if on is None else on
    call = partial(transfer_landmarks, cohort, points, on=source, names=LandmarkList(landmarks).labels)
    Settings().model = model

    # The inputs are read now, because the user may change them while the task runs.
    cases = cases_of_model(model)
    original_points = placed_points(landmarks)

    def finish(transferred: TransferredLandmarks) -> LandmarkNodes:
        nodes = _add_landmarks(cases, transferred)
        inputs = ResultInputs(nodes.table)
        inputs.record_model(model, cases)
        inputs.record_points(landmarks, original_points)
        return nodes

    return Task("Carrying the landmarks", call, finish, needs=[model, landmarks])


def hide_outdated_landmarks() -> None:
    """Take the panel's carried landmarks and their table out of the views when they become out of date."""
    table = Settings().landmark_table
    if table is None:
        return
    is_outdated = bool(ResultInputs(table).change)
    if is_outdated and not table.GetAttribute(OUTDATED_ATTRIBUTE):
        views.hide(table, *(landmarks.node for landmarks in carried_lists(table).values()))
    table.SetAttribute(OUTDATED_ATTRIBUTE, "1" if is_outdated else None)


def carried_lists(table: Node | None) -> dict[str, LandmarkList]:
    """Return the point lists that belong to a table of landmarks, by case name, without any that were deleted."""
    if table is None:
        return {}
    count = table.GetNumberOfNodeReferences(POINT_LISTS_REFERENCE)
    nodes = [table.GetNthNodeReference(POINT_LISTS_REFERENCE, index) for index in range(count)]
    lists = [LandmarkList(node) for node in nodes if node is not None]
    return {landmark_list.case_name: landmark_list for landmark_list in lists}


def save_landmark_table(table: Node, path: FilePath) -> None:
    """Write a table of landmarks as the library's `landmarks.csv`."""
    case_column, *number_columns = column_names(table)
    rows = []
    for row in range(table.GetNumberOfRows()):
        numbers = {name: table.GetTable().GetValueByName(row, name).ToDouble() for name in number_columns}
        rows.append({case_column: table.GetCellText(row, 0), **numbers})
    write_table(path, rows)


def _add_landmarks(cases: dict[str, SceneCase], landmarks: TransferredLandmarks) -> LandmarkNodes:
    """Add the table and each case's point list to a new folder, and make them the panel's current landmarks."""
    folder = add_folder("Landmarks on all cases", expanded=False)
    table = add_table_of_rows(landmarks.table(), "Landmark table", folder)
    point_lists = {}
    for name, positions in zip(landmarks.cases, landmarks.positions, strict=True):
        node = add_point_list(positions, list(landmarks.names), f"{name} landmarks", folder)
        set_visible(node, False)
        _set_appearance(node)
        node.SetLocked(True)  # The table would not follow a point that is dragged.
        landmark_list = LandmarkList(node)
        landmark_list.placed_on = cases[name].node
        landmark_list.case_name = name
        table.AddNodeReferenceID(POINT_LISTS_REFERENCE, node.GetID())
        point_lists[name] = node
    Settings().landmark_table = table
    return LandmarkNodes(point_lists=point_lists, table=table, notes=landmarks.notes)


def _set_appearance(point_list: Node) -> None:
    display = point_list.GetDisplayNode()
    display.SetSelectedColor(LANDMARK_COLOUR)
    display.SetOccludedVisibility(True)  # A landmark may lie inside the surface, or behind it.
