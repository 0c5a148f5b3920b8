"""Gaussian conditioning, compared with the formulas in covariance form."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from shapemc.models.conditioning import condition, mean_with_unknown_noise


@pytest.mark.parametrize("observations", [3, 20])
def test_the_posterior_equals_the_conditional_of_the_joint_gaussian(observations):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(observations, 6))
    values = rng.normal(size=observations)
    prior_mean = rng.normal(size=6)
    prior_precisions = rng.uniform(0.1, 5, 6)
    posterior = condition(design, values, 0.3, prior_mean=prior_mean, prior_precisions=prior_precisions)

    prior_covariance = np.diag(1 / prior_precisions)
    value_precision = np.linalg.inv(design @ prior_covariance @ design.T + 0.3 * np.eye(observations))
    gain = prior_covariance @ design.T @ value_precision
    residuals = values - design @ prior_mean
    covariance = prior_covariance - gain @ design @ prior_covariance
    assert np.allclose(posterior.mean, prior_mean + gain @ residuals)

    root = posterior.covariance_root()
    assert np.allclose(root, root.T)
    assert np.allclose(root @ root, covariance)

    quantities = rng.normal(size=(4, 6))
    factor = posterior.covariance_factor(quantities)
    assert np.allclose(factor.T @ factor, quantities @ covariance @ quantities.T)

    squared_distance = residuals @ value_precision @ residuals
    assert posterior.student_t_scale(5) == pytest.approx((5 + squared_distance) / (5 + observations))


def test_without_observations_the_posterior_is_the_prior():
    posterior = condition(np.zeros((0, 3)), np.zeros(0))
    assert np.array_equal(posterior.mean, np.zeros(3))
    assert np.allclose(posterior.covariance_root(), np.eye(3))
    assert posterior.student_t_scale(5) == 1


def test_damping_makes_a_rank_deficient_float32_system_solvable():
    rng = np.random.default_rng(0)
    design = (1e3 * rng.normal(size=(500, 5)) @ rng.normal(size=(5, 40))).astype(np.float32)
    values = design @ rng.normal(size=40)
    with pytest.raises(np.linalg.LinAlgError):
        condition(design, values)
    posterior = condition(design, values, damping=1e-5)
    assert np.abs(design @ posterior.mean - values).max() < 1e-4 * np.abs(values).max()


@pytest.mark.parametrize("true_noise", [0.01, 1.0, 100.0])
def test_an_unknown_noise_is_the_one_that_maximizes_the_marginal_likelihood(true_noise):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(60, 4))
    values = design @ rng.normal(size=4) + rng.normal(0, np.sqrt(true_noise), 60)
    candidates = np.geomspace(1e-3, 1e3, 25)
    covariances = [design @ design.T + noise * np.eye(60) for noise in candidates]
    likelihoods = [multivariate_normal(cov=covariance).logpdf(values) for covariance in covariances]
    noise = candidates[np.argmax(likelihoods)]
    expected = condition(design, values, noise).mean
    assert mean_with_unknown_noise(design, values, candidates) == pytest.approx(expected, rel=1e-8)
    assert true_noise / 2 < noise < true_noise * 2
