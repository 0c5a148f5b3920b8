"""The share of the cohort's variance in each mode, and the places that show it."""

from dataclasses import replace

import numpy as np
import pytest

import shapemc
from populations import blobs
from shapemc.io.tables import read_table
from shapemc.report.charts import variance_chart

SHAPES, FACES = blobs(6)


def shares_by_projection(model):
    offsets = (SHAPES - SHAPES.mean(axis=0)).reshape(len(SHAPES), -1)
    return np.sum((offsets @ model.basis) ** 2, axis=0) / np.sum(offsets**2)


@pytest.fixture(scope="module")
def model():
    return shapemc.learn(SHAPES, faces=FACES, align="none")


@pytest.mark.parametrize("method", ["local", "pca", "fem", "pimc"])
def test_shares_are_those_of_the_cases_whatever_the_rank(method, tmp_path):
    shapemc.learn(SHAPES, faces=FACES, method=method, rank=3, align="none").save(tmp_path / "model.shapemc")
    model = shapemc.load(tmp_path / "model.shapemc")
    assert model.shares == pytest.approx(shares_by_projection(model), rel=1e-3)
    assert model.truncate(1).shares == pytest.approx(model.shares[:1])


@pytest.mark.parametrize("method", ["local", "prior", "pca", "fem"])
def test_a_model_without_the_recorded_total_has_the_same_shares(method):
    model = shapemc.learn(SHAPES, faces=FACES, method=method, rank=3, align="none")
    assert replace(model, settings={"method": method}).shares == pytest.approx(shares_by_projection(model), rel=1e-3)


def test_shares_of_cut_off_cases_are_near_those_of_the_whole_cases(model):
    shapes = SHAPES.copy()
    shapes[0, np.argsort(shapes[0, :, 2])[:20]] = np.nan
    shares = shapemc.learn(shapes, faces=FACES, align="none").shares
    assert shares[:3] == pytest.approx(model.shares[:3], abs=0.03)
    assert shares.sum() <= 1 + 1e-9


@pytest.mark.parametrize("source", ["cohort", "model"])
def test_every_output_shows_the_same_shares_and_says_whose_they_are(model, source, tmp_path):
    assert model.shares[0] > 1.1 * model.model_shares[0]
    expected = shares_by_projection(model) if source == "cohort" else model.model_shares
    if source == "model":
        model = replace(model, scores=None)

    first_modes = shapemc.describe(model)["first modes"]
    assert first_modes.startswith(f"{expected[0]:.1%}")
    assert first_modes.endswith(f"of the {source}'s variance")
    chart = variance_chart(model)
    assert chart.series[0].y[0] == pytest.approx(100 * expected[0], rel=1e-3)
    assert source in chart.y_label
    shapemc.export(model, tmp_path, modes=0)
    row = read_table(tmp_path / "variances.csv", "mode")[0]
    assert (float(row["share"]), row["variance_of"]) == (pytest.approx(expected[0], rel=1e-3), source)
    assert float(row["model_share"]) == pytest.approx(model.model_shares[0])
