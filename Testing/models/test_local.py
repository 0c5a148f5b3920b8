"""The default learning method: its covariance, its accuracy and its calibration."""

from itertools import product

import numpy as np
import pytest

from populations import blobs, covariance, distance, projection_error, wobbles
from shapemc import Domain, learn
from shapemc.geometry.affine import procrustes
from shapemc.models.local.covariance import LENGTH_SCALES, Covariance, FeatureSource, Layout, covariance_terms
from shapemc.models.local.learner import nystrom_factor
from shapemc.progress import no_progress

GRID = np.array(list(product(np.linspace(-1.5, 1.5, 24), np.linspace(-1, 1, 16))))
GRID_X = GRID[:, :1]
GRID_Y = GRID[:, 1:]


@pytest.fixture(scope="module")
def shapes():
    unaligned, _ = blobs(50, 400)
    return procrustes(unaligned)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def layout_and_source(samples):
    layout = Layout.from_mean(samples.mean(axis=0), Domain(), np.random.default_rng(0))
    return layout, FeatureSource(samples, np.arange(len(samples)), layout, learned=True)


def completion_error(model, cases, known):
    """Return the mean error of the cases when they are predicted from the points `known`."""
    incomplete = np.full_like(cases, np.nan)
    incomplete[:, known] = cases[:, known]
    return distance(model.project(incomplete), cases)


def residual_variance(model, cases):
    """Return the variance of each value of the cases that the modes do not explain."""
    return ((model.project(cases) - cases) ** 2).mean()


def breaths(count, rng, shift=0.0, detail=0.3):
    """Return 2D fields that share one pattern with an edge. Each has its own depth, and its edge moves by `shift`."""
    edge = np.tanh(3 * (GRID_X + shift * rng.normal(size=(count, 1, 1))))
    depths = rng.lognormal(0, 0.5, (count, 1, 1))
    return depths * ((2 + edge) * [1, 2] + detail * wobbles(GRID, count, rng, dims=2))


# The covariance and its factor


def test_the_sample_term_is_the_covariance_of_many_virtual_samples(shapes, rng):
    _, source = layout_and_source(shapes[:4, :8])
    features = source.at(slice(None))
    distances = np.linalg.norm(features.sites[:, None] - features.sites, axis=2)
    correlations = np.exp(-0.5 * (distances / LENGTH_SCALES[1]) ** 2)
    case_strengths = rng.multivariate_normal(np.zeros(8), correlations, (50_000, 4))
    virtual_samples = np.einsum("vcn,ndc->vdn", case_strengths, features.offsets).reshape(-1, 24)

    sample_term = list(covariance_terms(features, features))[1]
    term_covariance = (sample_term.products * sample_term.kernels[1][:, None]).reshape(24, 24)
    assert np.allclose(term_covariance, np.cov(virtual_samples.T), atol=0.03)


def test_the_nystrom_factor_has_the_leading_variances_of_the_full_covariance(shapes):
    layout, source = layout_and_source(shapes[:5])
    features = source.at(slice(None))
    scale_weights = np.float32([1, 1, 0.5, 0.1, 0.02])
    weights = [np.resize(scale_weights, len(term.kernels)) for term in covariance_terms(features, features)]
    function = Covariance(weights, nugget=0.0)
    exact_variances = np.linalg.eigvalsh(function.matrix(features, features).astype(float))[::-1]
    assert exact_variances[-1] > -1e-6 * exact_variances[0]

    factor, noise = nystrom_factor(function, source, layout, 40, no_progress)
    assert np.allclose(np.linalg.svd(factor, compute_uv=False)[:40] ** 2, exact_variances[:40], rtol=0.02)
    assert len(factor) * noise == pytest.approx(exact_variances.sum() - np.sum(factor**2), rel=0.3)


# Accuracy and calibration


def test_five_cases_give_a_better_model_than_pca_with_twenty(shapes):
    local = learn(shapes[:5], align="none")
    pca = learn(shapes[:20], method="pca", align="none")
    test_cases = shapes[20:]
    assert projection_error(local.truncate(19), test_cases) < projection_error(pca, test_cases)
    assert completion_error(local, test_cases, range(20)) < 0.7 * completion_error(pca, test_cases, range(20))


def test_five_real_lungs_complete_new_ones_better_than_pca_with_twenty(data):
    lungs = np.load(data / "benchmarks/lungs.npz")["samples"].astype(float)
    local = learn(lungs[:5], align="none")
    pca = learn(lungs[:20], method="pca", align="none")
    known = range(0, 2000, 100)
    assert completion_error(local, lungs[20:], known) < completion_error(pca, lungs[20:], known)


@pytest.mark.parametrize("rank", [10, 40])
def test_the_variances_and_the_noise_match_those_of_new_cases(shapes, rank):
    model = learn(shapes[:10], rank=rank, align="none")
    test_cases = shapes[10:]
    total_variance = model.variances.sum() + model.noise * model.mean.size
    assert total_variance == pytest.approx(((test_cases - model.mean) ** 2).sum(axis=(1, 2)).mean(), rel=0.2)
    assert model.noise == pytest.approx(residual_variance(model, test_cases), rel=0.3)


def test_the_prior_gets_little_weight_if_the_cases_predict_each_other(rng):
    modes = rng.normal(size=(3, 100, 3))
    template, _ = blobs(1, 100)
    samples = template + np.tensordot(rng.normal(size=(40, 3)), modes, 1)
    local = learn(samples[:20], method="local", align="none")
    prior = learn(samples[:20], method="prior", align="none")
    assert local.variances[:3].sum() > 0.97 * local.variances.sum()
    assert projection_error(local.truncate(3), samples[20:]) < 0.02 * projection_error(prior.truncate(3), samples[20:])


def test_measurement_noise_goes_into_the_noise_and_not_into_the_modes(rng):
    fields = wobbles(GRID / 2, 20, rng, dims=2) + rng.normal(0, 0.5, (20, len(GRID), 2))
    model = learn(fields[:10], positions=GRID)
    assert model.noise == pytest.approx(residual_variance(model, fields[10:]), rel=0.3)


def test_smoother_fields_get_fewer_modes():
    smooth_fields = wobbles(0.3 * GRID, 10, np.random.default_rng(0), dims=2)
    rough_fields = wobbles(2 * GRID, 10, np.random.default_rng(0), dims=2)
    assert learn(smooth_fields, positions=GRID).rank < 0.5 * learn(rough_fields, positions=GRID).rank


@pytest.mark.parametrize(("align", "size_varies"), [("rigid", True), ("similarity", False)])
def test_instances_do_not_vary_in_the_pose_that_alignment_removed(align, size_varies):
    unaligned, _ = blobs(8)
    model = learn(unaligned, align=align)
    centred_mean = model.mean - model.mean.mean(axis=0)
    offsets = model.sample(5) - model.mean
    translations = offsets.mean(axis=1)
    rotations = np.cross(centred_mean, offsets).mean(axis=1)
    scalings = (centred_mean * offsets).mean(axis=(1, 2))
    assert np.allclose(translations, 0, atol=1e-6)
    assert np.allclose(rotations, 0, atol=1e-4)
    assert (np.abs(scalings).max() > 1e-4) == size_varies


def test_one_side_predicts_the_other_only_if_the_motion_is_symmetric(rng):
    def relative_error(fields):
        model = learn(fields[:5], positions=GRID, method="prior")
        return completion_error(model, fields[5:], np.flatnonzero(GRID_X < 0)) / distance(fields, 0)

    reflection = np.c_[np.tanh(3 * GRID_X), np.ones(len(GRID))]
    symmetric_fields = wobbles(np.c_[np.abs(GRID_X), GRID_Y], 25, rng, dims=2) * reflection
    asymmetric_fields = wobbles(GRID, 25, rng, dims=2)
    assert relative_error(symmetric_fields) < 0.4 * relative_error(asymmetric_fields)


def test_variation_in_the_depth_of_breath_does_not_make_the_noise_too_small(rng):
    models = [learn(breaths(5, rng), positions=GRID, rank=10) for _ in range(4)]
    test_cases = breaths(100, rng)
    stated_noise = sum(model.noise for model in models)
    actual_noise = sum(residual_variance(model, test_cases) for model in models)
    assert stated_noise == pytest.approx(actual_noise, rel=0.3)


def test_the_leading_modes_of_the_prior_can_shift_an_edge_of_the_mean(rng):
    model = learn(breaths(8, rng, shift=0.15, detail=0.01), positions=GRID, method="prior")
    edge_derivative = 3 / np.cosh(3 * GRID_X) ** 2 * [1, 2]
    shifted_mean = model.mean + 0.1 * edge_derivative
    assert projection_error(model.truncate(6), shifted_mean) < 0.5 * distance(model.mean, shifted_mean)


# The mean of a field


def test_the_mean_of_a_field_loses_random_detail_and_keeps_an_edge_that_all_cases_share(rng):
    detail = 0.3 * wobbles(8 * GRID, 4, rng, dims=1)
    plain_mean_error = distance(detail.mean(axis=0), 0)
    ramp = GRID_X
    edge = np.where(GRID_X > 0.3, 10.0, 0.0)
    assert distance(learn(ramp + detail, positions=GRID).mean, ramp) < 0.8 * plain_mean_error
    assert distance(learn(edge + detail, positions=GRID).mean, edge) < 1.1 * plain_mean_error


def test_one_deep_breath_does_not_dominate_the_mean_but_many_count_fully(rng):
    pattern = breaths(1, rng, detail=0)[0]
    pattern /= pattern.mean()
    variation = 0.3 * GRID_Y * [2, -1]  # It is smooth, and orthogonal to the pattern.
    shallow_breaths = [pattern + variation, pattern - variation, pattern + variation, pattern - variation]
    one_deep = np.stack([*shallow_breaths, 6 * (pattern + variation)])
    plain_mean_error = distance(one_deep.mean(axis=0), 2 * pattern)
    assert distance(learn(one_deep, positions=GRID).mean, 2 * pattern) < 0.8 * plain_mean_error

    half_deep = np.resize([pattern, 4 * pattern + GRID], (60, *pattern.shape)) + 0.01 * wobbles(GRID, 60, rng, dims=2)
    assert distance(learn(half_deep, positions=GRID).mean, half_deep.mean(axis=0)) < 0.02


# Difficult training sets


@pytest.mark.parametrize("kind", ["centred", "rough mean", "one noisy case"])
def test_a_difficult_training_set_completes_almost_as_well_as_a_plain_one(kind, rng):
    plain = wobbles(GRID, 30, rng, dims=2)
    difficult = {
        "centred": plain - plain[:6].mean(axis=0),
        "rough mean": plain + rng.normal(0, 5, plain[0].shape),
        "one noisy case": np.r_[plain[:1] + rng.normal(0, 3, plain[0].shape), plain[1:]],
    }[kind]
    known = rng.permutation(len(GRID))[:20]
    plain_error = completion_error(learn(plain[:6], positions=GRID), plain[6:], known)
    difficult_error = completion_error(learn(difficult[:6], positions=GRID), difficult[6:], known)
    assert difficult_error < 1.25 * plain_error


def test_incomplete_cases_improve_the_model_almost_as_much_as_complete_ones(shapes):
    def error_of_model_from(cases):
        return projection_error(learn(cases, rank=40, align="none"), shapes[10:])

    incomplete = shapes[:10].copy()
    incomplete[:5, shapes[0, :, 2] < -45] = np.nan
    error = error_of_model_from(incomplete)
    assert error < 1.1 * error_of_model_from(shapes[:10])
    assert error < error_of_model_from(shapes[5:10])


def test_the_mean_has_no_step_where_the_scans_end(shapes):
    heights = shapes[0, :, 2]
    incomplete = shapes[:6].copy()
    incomplete[1:, heights < 0] = np.nan
    just_below_the_end = (heights < 0) & (heights > -15)
    true_mean = shapes[:6].mean(axis=0)[just_below_the_end]
    learned_mean = learn(incomplete, align="none").mean[just_below_the_end]
    assert distance(learned_mean, true_mean) < 0.3 * distance(shapes[0, just_below_the_end], true_mean)


def test_duplicated_cases_do_not_make_the_model_worse(shapes):
    model = learn(shapes[:5], align="none")
    duplicated_model = learn(np.tile(shapes[:5], (2, 1, 1)), align="none")
    error = completion_error(model, shapes[10:], range(20))
    assert completion_error(duplicated_model, shapes[10:], range(20)) < 1.03 * error


def test_the_unit_of_length_does_not_matter(shapes):
    in_millimetres = learn(shapes[:5], rank=10)
    in_metres = learn(shapes[:5] / 1000, rank=10)
    assert np.allclose(in_millimetres.instance([1, 1]), 1000 * in_metres.instance([1, 1]), atol=0.01)


def test_a_large_grid_gets_orthonormal_float32_modes(rng):
    sites = np.array(list(product(np.linspace(-1, 1, 33), repeat=3)))
    fields = wobbles(sites, 7, rng)
    model = learn(fields[:5], positions=sites, rank=30)
    assert model.basis.dtype == np.float32
    assert np.allclose(model.basis.T @ model.basis, np.eye(30), atol=1e-4)
    assert projection_error(model, fields[5:]) < 0.5 * distance(model.mean, fields[5:])


@pytest.mark.parametrize("count", [2, 14])
@pytest.mark.parametrize("points", [1, 3, 30])
@pytest.mark.parametrize("dims", [1, 2, 4])
def test_very_small_inputs_give_a_finite_model(count, points, dims, rng):
    model = learn(rng.normal(size=(count, points, dims)), align="none")
    assert np.isfinite(covariance(model)).all()
    assert model.variances[-1] > 0
