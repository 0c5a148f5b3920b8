"""The measures of a model's quality, and the splits into training and test cases."""

import numpy as np
import pytest

import shapemc
from populations import blobs, distance, posed
from shapemc.analysis import measures
from shapemc.analysis.evaluation import default_sizes, random_draws


@pytest.fixture(scope="module")
def shapes():
    shapes, _ = blobs(20)
    return shapes


@pytest.fixture(scope="module")
def model(shapes):
    return shapemc.learn(shapes[:8], method="pca")


def least_squares_residuals(basis, offsets):
    return offsets - basis @ np.linalg.lstsq(basis, offsets)[0]


def test_generalization_is_the_error_of_the_least_squares_fit(model, shapes):
    cases = measures.align_to_model(model, shapes[8:])
    offsets = (cases - model.mean).reshape(len(cases), -1).T
    residuals = least_squares_residuals(model.basis, offsets).T.reshape(cases.shape)
    assert measures.generalization(model, cases) == pytest.approx(np.linalg.norm(residuals, axis=2).mean(axis=1))


def test_generalization_clips_the_coefficients_to_the_limits(model):
    case = model.instance([[2.0]])
    errors = measures.generalization(model, case, limits=np.array([0, 1, 2]))[:, 0]
    assert errors == pytest.approx(np.array([1, 0.5, 0]) * distance(case, model.mean), abs=1e-9)


def test_an_incomplete_case_is_scored_on_its_observed_points(model, shapes):
    cases = measures.align_to_model(model, shapes[8:9])
    cases[0, :50] = np.nan
    offsets = (cases[0] - model.mean)[50:].ravel()
    residuals = least_squares_residuals(model.basis[3 * 50 :], offsets).reshape(-1, 3)
    assert measures.generalization(model, cases) == pytest.approx(distance(residuals, 0))
    assert measures.known_points(cases[0], seed=0).min() >= 50


@pytest.mark.parametrize("scale", [0.0, 0.5, 1.0])
def test_specificity_agrees_with_an_exhaustive_search(model, shapes, scale):
    cases = measures.align_to_model(model, shapes)
    cases[::2, :40] = np.nan
    nearest_distances = []
    for instance in model.instance(scale * np.random.default_rng(5).normal(size=(1000, model.rank))):
        case_distances = np.nanmean(np.linalg.norm(cases - instance, axis=2), axis=1)
        nearest_distances.append(case_distances.min())
    assert measures.specificity(model, cases, scale) == pytest.approx(np.mean(nearest_distances), rel=0.07)


def test_compactness_is_the_number_of_modes_that_explain_95_percent():
    model = shapemc.Model(np.zeros((2, 2)), np.eye(4), variances=np.array([80.0, 14, 4, 2]))
    assert measures.compactness(model) == 3


@pytest.mark.parametrize("align", ["rigid", "similarity"])
def test_an_instance_in_any_pose_is_completed_from_twenty_points(shapes, align):
    model = shapemc.learn(shapes[:8], method="pca", align=align)
    case = posed(model.sample(1))[0]
    known = measures.known_points(case, seed=0)
    assert measures.completion(model, case, known) < 0.03 * model.variability().mean()


def test_completion_is_the_error_of_the_public_complete_method(model, shapes):
    case = posed(shapes[8:9])[0]
    known = np.arange(20)
    expected = distance(model.complete(known, case[known])[20:], case[20:])
    assert measures.completion(model, case, known) == pytest.approx(expected)


def test_completion_does_not_take_its_pose_from_the_hidden_points(model):
    known = np.arange(20)
    case = model.mean + np.array([0, 0, 7.0])
    case[known] = model.mean[known]
    assert measures.completion(model, case, known) == pytest.approx(7)


@pytest.mark.parametrize("count", [*range(3, 27), 36, 101, 150])
def test_the_default_draws_test_every_case_and_never_test_a_training_case(count):
    draws = list(random_draws(np.arange(count), min(5, count), seed=0))
    for size in default_sizes(count):
        assert size >= 2
        tested_cases = set()
        for draw in draws:
            tested_cases.update(draw.test(size))
            assert len(set(draw.training(size)) - set(draw.test(size))) == size
        assert tested_cases == set(range(count))


@pytest.mark.parametrize(("count", "sizes"), [(3, [2]), (8, [2, 3, 5, 6]), (36, [3, 5, 10, 20, 28])])
def test_the_default_sizes_about_double(count, sizes):
    assert default_sizes(count) == sizes
