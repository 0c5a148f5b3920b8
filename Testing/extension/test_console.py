"""`ShapeMCLogic`, as it is used from Slicer's Python console."""

import numpy as np
import pytest
import slicer

import shapemc
from manual import guide_text, run_examples
from shapemc import InputError
from slicer_host.specimens import add_body_label_map, add_body_surface, model_points


def test_examples_of_the_console_guide_run():
    variables = run_examples(guide_text("console.md"))
    variables["logic"].close()
    assert variables["completed"].GetSegmentation().GetNumberOfSegments() == 1


def test_error_names_a_node_of_the_wrong_kind(logic):
    volume = add_body_label_map(1)
    surface = add_body_surface(2)
    with pytest.raises(InputError, match="Surface 2 is not a volume"):
        logic.segment(surface)
    with pytest.raises(InputError, match="Body 1 is not a model"):
        logic.partition(volume)
    with pytest.raises(InputError, match="Surface 2 is not a shape model"):
        logic.instance(surface)
    with pytest.raises(InputError, match="getNode"):
        logic.segment("Body 1")
    with pytest.raises(InputError, match="same number of points"):
        logic.learn([surface, add_body_surface(3)])


def test_model_is_learned_from_point_lists_in_correspondence(host, logic):
    template = 30 * np.random.default_rng(0).normal(size=(12, 3))
    stretches = np.random.default_rng(1).uniform(0.8, 1.2, (4, 1, 3))
    shapes = template * stretches
    point_lists = []
    for points in shapes:
        point_list = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
        slicer.util.updateMarkupsControlPointsFromArray(point_list, points)
        point_lists.append(point_list)

    for make_model in (logic.learn, logic.build):
        model_node = make_model(point_lists, method="pca", align="none")
        scores = logic.shape_model(model_node).model.scores
        logic.show(model_node, scores[2])
        assert model_points(model_node) == pytest.approx(shapes[2], abs=0.01)


def test_model_of_2d_contours_opens_and_moves(logic, tmp_path):
    model = shapemc.learn(np.random.default_rng(0).normal(size=(4, 9, 2)), method="pca")
    model.save(tmp_path / "hands.shapemc")
    node = logic.open_model(tmp_path / "hands.shapemc")
    logic.show(node, [1.5])

    # From LPS to RAS, both coordinates change their sign. The contour lies in the plane z = 0.
    expected_points = np.column_stack([-model.instance([1.5]), np.zeros(9)])
    assert model_points(node) == pytest.approx(expected_points, abs=1e-5)
    with pytest.raises(InputError, match="Only a closed surface"):
        logic.instance(node, segmentation=True)
    with pytest.raises(InputError, match="To save a surface"):
        logic.save_model(node, tmp_path / "hands.stl")
