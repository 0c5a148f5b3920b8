"""Comparing groups and carrying landmarks through `ShapeMCLogic`."""

import numpy as np
import pytest
import slicer

from shapemc import InputError

TEMPLATE = 30 * np.random.default_rng(0).normal(size=(12, 3))  # RAS


def add_point_list(scene, points, name):
    point_list = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", name)
    slicer.util.updateMarkupsControlPointsFromArray(point_list, points)
    return point_list


@pytest.fixture
def study_cases(host, logic):
    """Ten point lists in RAS and their model. In every second one, the first point lies 10 mm further to the right."""
    shapes = TEMPLATE + np.random.default_rng(1).normal(0, 0.5, (10, 12, 3))
    shapes[1::2, 0, 0] += 10
    nodes = [add_point_list(host.scene, points, f"p{index}") for index, points in enumerate(shapes)]
    return shapes, logic.build(nodes, method="pca")


def test_a_table_node_gives_the_groups_and_the_map_shows_the_effect(host, logic, study_cases):
    table = host.scene.AddNewNodeByClass("vtkMRMLTableNode")
    for title in ("Case", "Group"):
        table.AddColumn().SetName(title)
    for index in reversed(range(10)):
        row = table.AddEmptyRow()
        table.SetCellText(row, 0, f"p{index}")
        table.SetCellText(row, 1, "patient" if index % 2 else "control")

    result = logic.compare(study_cases[1], table, by="group", permutations=500)
    assert slicer.util.arrayFromModelPointData(result.map, "effect").argmax() == result.study.regions[0].peak == 0
    control, patient = (slicer.util.arrayFromModelPoints(node) for node in result.group_means.values())
    assert (patient - control)[0] == pytest.approx([10, 0, 0], abs=2)
    assert result.tables["regions"].GetCellText(0, 1) == "landmark 1"


def test_landmarks_arrive_on_each_case_in_ras(host, logic, study_cases):
    shapes, model = study_cases
    logic.show(model, [2.0])
    landmarks = add_point_list(host.scene, slicer.util.arrayFromModelPoints(model)[:2].astype(float), "Two")
    carried = logic.transfer_landmarks(model, landmarks)
    assert slicer.util.arrayFromMarkupsControlPoints(carried.point_lists["p3"]) == pytest.approx(
        shapes[3, :2], abs=1e-3
    )

    logic.build()
    with pytest.raises(InputError, match="latest build"):
        logic.transfer_landmarks(model, landmarks)
