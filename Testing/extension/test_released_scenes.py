"""A scene of each released format version. It is never made again: every release opens it."""

from pathlib import Path

import pytest
import slicer

import shapemc
from slicer_host.specimens import points_of

FIXTURES = Path(__file__).parents[1] / "io" / "fixtures"


def test_a_scene_of_version_1_opens_with_working_sliders(host, user):
    assert host.scene.ReadFromMRB(str(FIXTURES / "scene_v1.mrb"))
    user.wait()
    assert user.explore.modes.sliders[0].value == 2
    user.slide(1, -1.0)
    expected = shapemc.load(FIXTURES / "shape_v1.shapemc").instance([2, -1]) * [-1, -1, 1]
    assert points_of(slicer.util.getNode("shape_v1")) == pytest.approx(expected, abs=1e-3)
