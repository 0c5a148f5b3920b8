import re
from pathlib import Path

import numpy as np
import pytest
import slicer

import shapemc
from shapemc import InputError
from slicer_host import specimens


def test_the_examples_of_the_console_page_run():
    page = (Path(__file__).parents[2] / "docs" / "console.md").read_text(encoding="utf-8")
    examples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert len(examples) >= 8
    for example in examples:
        exec(example, names)
    names["logic"].close()


def test_the_wrong_kind_of_node_is_named(logic):
    volume, surface = specimens.label_volume(1), specimens.surface(2)
    with pytest.raises(InputError, match="Surface 2 is not a volume"):
        logic.segment(surface)
    with pytest.raises(InputError, match="Body 1 is not a model"):
        logic.partition(volume)
    with pytest.raises(InputError, match="Surface 2 is not a shape model"):
        logic.instance(surface)
    with pytest.raises(InputError, match="getNode"):
        logic.segment("Body 1")
    with pytest.raises(InputError, match="same number of points"):
        logic.learn([surface, specimens.surface(3)])


def test_point_lists_in_correspondence_make_a_model(host, logic):
    shapes = np.random.default_rng(0).normal(size=(12, 3)) * 30 * np.random.default_rng(1).uniform(0.8, 1.2, (4, 1, 3))
    nodes = [host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode") for _ in shapes]
    for node, points in zip(nodes, shapes, strict=True):
        slicer.util.updateMarkupsControlPointsFromArray(node, points)
    for model in (logic.learn(nodes, method="pca", align="none"), logic.build(nodes, method="pca", align="none")):
        logic.show(model, logic.shape_model(model).model.scores[2])
        assert specimens.points_of(model) == pytest.approx(shapes[2], abs=0.01)


def test_a_model_of_plane_contours_opens_and_moves(logic, tmp_path):
    model = shapemc.learn(np.random.default_rng(0).normal(size=(4, 9, 2)), method="pca")
    model.save(tmp_path / "hands.shapemc")
    logic.show(node := logic.open_model(tmp_path / "hands.shapemc"), [1.5])
    assert specimens.points_of(node) == pytest.approx(np.c_[-model.instance([1.5]), np.zeros(9)], abs=1e-5)
    with pytest.raises(InputError, match="Only a closed surface"):
        logic.instance(node, segmentation=True)
    with pytest.raises(InputError, match="To save a surface"):
        logic.save_model(node, tmp_path / "hands.stl")
