"""Files of each released format version, made from phantoms.

These files are never regenerated, because every later release must open them.
"""

from pathlib import Path

import numpy as np
import pytest

import shapemc
from shapemc.imaging.phantom import chest_phantom

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_shape_model_of_version_1_is_loaded_with_all_its_parts():
    model = shapemc.load(FIXTURES / "shape_v1.shapemc")
    saved = np.load(FIXTURES / "shape_v1.shapemc")
    assert [(structure.name, structure.start, structure.stop) for structure in model.domain.structures] == [
        ("right-lung", 0, 150),
        ("left-lung", 150, 300),
    ]
    assert (model.align, model.settings["method"], model.scores.shape) == ("rigid", "local", (5, 6))
    assert model.domain.litres(model.instance([2])) == pytest.approx(6.230614)
    assert np.array_equal(model.domain.atlas, saved["atlas"])
    assert np.array_equal(model.density.centres, saved["centres"])


def test_a_motion_model_of_version_1_still_predicts():
    model = shapemc.load(FIXTURES / "motion_v1.shapemc")
    assert (model.rank, model.settings["reference"]) == (4, "inhale")
    prediction = shapemc.motion.predict(model, chest_phantom(7, 5).labels)
    rise = prediction.field().vectors[..., 2].max()
    assert rise == pytest.approx(20, abs=3)
