"""Scenes that were saved by earlier releases. Every later release must open these files, so never write them again."""

from pathlib import Path

import pytest
import slicer

import shapemc
from slicer_host.specimens import FLIP_LPS_RAS, model_points

FIXTURES = Path(__file__).parents[1] / "io" / "fixtures"


def test_scene_of_format_version_1_opens_with_working_sliders(host, user):
    assert host.scene.ReadFromMRB(str(FIXTURES / "scene_v1.mrb"))
    user.wait()
    assert user.explore.mode_sliders.sliders[0].value == 2

    user.slide(1, -1.0)
    model = shapemc.load(FIXTURES / "shape_v1.shapemc")
    expected_points = model.instance([2, -1]) * FLIP_LPS_RAS
    assert model_points(slicer.util.getNode("shape_v1")) == pytest.approx(expected_points, abs=1e-3)
