import numpy as np
import pytest

import shapemc
from populations import blobs, distance, posed
from shapemc.analysis import measures
from shapemc.analysis.evaluation import default_sizes, random_draws


@pytest.fixture(scope="module")
def shapes():
    return blobs(20)[0]


@pytest.fixture(scope="module")
def model(shapes):
    return shapemc.learn(shapes[:8], method="pca")


def test_generalization_is_the_least_squares_error(model, shapes):
    cases = measures.posed(model, shapes[8:])
    offsets = (cases - model.mean).reshape(len(cases), -1).T
    residuals = (offsets - model.basis @ np.linalg.lstsq(model.basis, offsets)[0]).T.reshape(cases.shape)
    assert measures.generalization(model, cases) == pytest.approx(np.linalg.norm(residuals, axis=2).mean(axis=1))


def test_limits_hold_the_coefficients_back(model):
    case = model.instance([[2.0]])
    errors = measures.generalization(model, case, np.array([0, 1, 2]))[:, 0]
    assert errors == pytest.approx(np.array([1, 0.5, 0]) * distance(case, model.mean), abs=1e-9)


def test_a_case_is_scored_on_the_points_that_it_saw(model, shapes):
    case = measures.posed(model, shapes[8:9])
    case[0, :50] = np.nan
    offsets, basis = (case[0] - model.mean)[50:].ravel(), model.basis[150:]
    residuals = (offsets - basis @ np.linalg.lstsq(basis, offsets)[0]).reshape(-1, 3)
    assert measures.generalization(model, case) == pytest.approx(distance(residuals, 0))
    assert measures.known_points(case[0], 0).min() >= 50


@pytest.mark.parametrize("scale", [0.0, 0.5, 1.0])
def test_specificity_agrees_with_a_plain_search(model, shapes, scale):
    cases = measures.posed(model, shapes)
    cases[::2, :40] = np.nan
    instances = model.instance(scale * np.random.default_rng(5).normal(size=(1000, model.rank)))
    nearest = [np.nanmean(np.linalg.norm(cases - instance, axis=2), axis=1).min() for instance in instances]
    assert measures.specificity(model, cases, scale) == pytest.approx(np.mean(nearest), rel=0.07)


def test_compactness_counts_the_modes_that_hold_95_percent():
    model = shapemc.Model(np.zeros((2, 2)), np.eye(4), np.array([80.0, 14, 4, 2]))
    assert measures.compactness(model) == 3


@pytest.mark.parametrize("align", ["rigid", "similarity"])
def test_an_instance_in_any_pose_is_completed_from_twenty_points(shapes, align):
    model = shapemc.learn(shapes[:8], method="pca", align=align)
    case = posed(model.sample(1))[0]
    assert measures.completion(model, case, measures.known_points(case, 0)) < 0.03 * model.variability().mean()


def test_completion_does_not_take_its_pose_from_the_hidden_points(model):
    known, case = np.arange(20), model.mean + np.array([0, 0, 7.0])
    case[known] = model.mean[known]
    assert measures.completion(model, case, known) == pytest.approx(7)


@pytest.mark.parametrize("count", [*range(3, 27), 36, 101, 150])
def test_the_default_draws_test_every_case_and_never_on_a_training_case(count):
    draws = list(random_draws(np.arange(count), min(5, count), seed=0))
    for size in default_sizes(count):
        assert size >= 2
        assert {case for draw in draws for case in draw.test(size)} == set(range(count))
        assert all(len({*draw.training(size)} - {*draw.test(size)}) == size for draw in draws)


def test_default_sizes_about_double():
    assert [default_sizes(count) for count in (3, 8, 36)] == [[2], [2, 3, 5, 6], [3, 5, 10, 20, 28]]
