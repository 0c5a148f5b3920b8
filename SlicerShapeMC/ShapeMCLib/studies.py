"""Studies of a build's cases in the scene: comparing groups, and carrying landmarks to every case."""

from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import slicer

import shapemc
from shapemc import Cohort, InputError, Study, TransferredLandmarks
from shapemc.interop import FilePath, shape_to_mesh
from ShapeMCLib.building import CohortNodes, cohort_of_nodes
from ShapeMCLib.cases import scene_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import attached_model
from ShapeMCLib.nodes.display import colour_by_signed_values, set_visible
from ShapeMCLib.nodes.scene import Node, add_folder, require_kind, require_role
from ShapeMCLib.nodes.surfaces import add_point_list, add_surface, node_to_mesh, set_point_values
from ShapeMCLib.nodes.tables import add_table_of_rows
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE


@dataclass(frozen=True)
class StudyNodes:
    """A study in the scene.

    Attributes:
        study: The library's result, in LPS mm.
        map: The mean, coloured by the effect. It has the scalar point arrays of `map.vtp`.
        group_means: By group, its mean shape, which is hidden at first. A study of motion has none.
        tables: The table nodes "anova", "sizes" and, if any place is significant, "regions". Positions are in LPS.
    """

    study: Study
    map: Node
    group_means: dict[str, Node]
    tables: dict[str, Node]


@dataclass(frozen=True)
class LandmarkNodes:
    """Landmarks on every case.

    Attributes:
        point_lists: By case name, its landmarks, which are hidden at first.
        table: A row for each case, with the LPS coordinates and the distances between the landmarks.
    """

    point_lists: dict[str, Node]
    table: Node


def study_task(cases: Node | CohortNodes | FilePath, table: Any, **options: Any) -> Task[StudyNodes]:
    """Return the task that compares groups. `options` are the keywords of `shapemc.compare`."""
    data: Cohort | FilePath
    if isinstance(cases, str | PathLike):
        data = cases
    elif isinstance(cases, CohortNodes):
        data = cohort_of_nodes(cases.shapes, cases.domain)
    else:
        data = _cohort_of_model(cases)
    if isinstance(table, slicer.vtkMRMLTableNode):
        table = _columns_of(table)
    return Task("Comparing", partial(shapemc.compare, data, table, **options), _add_study)


def transfer_task(model: Node, landmarks: Node, on: str | None) -> Task[LandmarkNodes]:
    """Return the task that carries a point list from the model as it is shown, or from one case, to all cases."""
    require_kind(landmarks, "Markups", "a point list")
    cohort = _cohort_of_model(model)
    points = node_to_mesh(landmarks).points
    names = [landmarks.GetNthControlPointLabel(index) for index in range(len(points))]
    source = node_to_mesh(model) if on is None else on
    call = partial(shapemc.transfer_landmarks, cohort, points, on=source, names=names)
    return Task("Carrying the landmarks", call, partial(_add_landmarks, landmarks.GetName()))


def _cohort_of_model(model: Node) -> Cohort:
    """Return the shapes of the cases from which the model was built."""
    require_role(model, SHAPE_MODEL_ROLE, "a shape model")
    library_model = attached_model(model)
    fits = {case.quality["case"]: case.fit for case in scene_cases() if case.model is model and case.fit is not None}
    if library_model.scores is None or len(fits) != len(library_model.scores):
        raise InputError(
            f"The scene does not hold all the cases of {model.GetName()}: they were deleted or built again, or the "
            "model was opened from a file. Use the model of the latest build."
        )
    return cohort_of_nodes(fits, library_model.domain)


def _columns_of(table: Node) -> dict[str, list[str]]:
    """Return the cells of a table node as text, by the names of its columns."""
    rows = range(table.GetNumberOfRows())
    return {
        table.GetColumnName(column): [table.GetCellText(row, column) for row in rows]
        for column in range(table.GetNumberOfColumns())
    }


def _add_study(study: Study) -> StudyNodes:
    folder = add_folder(f"Study of {study.design.tested}")
    sites = shape_to_mesh(np.nan_to_num(study.domain.sites(study.mean)), study.domain)
    map_node = add_surface(sites, f"Effect of {study.design.tested}", folder)
    for name, values in study.point_data().items():
        if values.ndim == 1:
            set_point_values(map_node, name, values.astype(float))
    limit = float(np.nanmax(np.abs(study.effect)))
    colour_by_signed_values(map_node, "effect", limit, "Outward (mm)" if len(sites.faces) else "Effect (mm)")

    group_means = {}
    if study.domain.holds_coordinates(study.mean.shape[1]):
        for name, points in study.group_means.items():
            mesh = shape_to_mesh(np.nan_to_num(points), study.domain)
            group_means[name] = add_surface(mesh, f"Mean of {name}", folder, visible=False)
    tables = {name: add_table_of_rows(rows, f"Study {name}", folder) for name, rows in study.tables().items() if rows}
    return StudyNodes(study=study, map=map_node, group_means=group_means, tables=tables)


def _add_landmarks(name: str, landmarks: TransferredLandmarks) -> LandmarkNodes:
    folder = add_folder(f"{name} on the cases", expanded=False)
    point_lists = {}
    for case, positions in zip(landmarks.cases, landmarks.positions, strict=True):
        point_lists[case] = add_point_list(positions, list(landmarks.names), f"{case} {name}", folder)
        set_visible(point_lists[case], False)
    return LandmarkNodes(point_lists=point_lists, table=add_table_of_rows(landmarks.table(), f"{name} table", folder))
