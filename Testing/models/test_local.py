from itertools import product

import numpy as np
import pytest

from populations import blobs, covariance, distance, wobbles
from shapemc import learn
from shapemc.geometry.affine import procrustes
from shapemc.models.domain import Domain
from shapemc.models.local.covariance import SCALES, Fields, Kernel, Layout, terms
from shapemc.models.local.learner import factor_of

GRID = np.array(list(product(np.linspace(-1.5, 1.5, 24), np.linspace(-1, 1, 16))))


@pytest.fixture(scope="module")
def shapes():
    return procrustes(blobs(50, 400)[0])


def described(samples):
    layout = Layout.of(samples.mean(axis=0), Domain(), np.random.default_rng(0))
    return layout, Fields(samples, np.arange(len(samples)), layout, learned=True)


def generalization(model, test):
    return distance(model.project(test), test)


def completion(model, test, known):
    hidden = np.full_like(test, np.nan)
    hidden[:, known] = test[:, known]
    return distance(model.project(hidden), test)


def test_the_sample_term_is_the_covariance_of_endless_virtual_samples(shapes):
    features = described(shapes[:4, :8])[1][:]
    rng = np.random.default_rng(0)
    gaps = np.linalg.norm(features.sites[:, None] - features.sites, axis=2)
    strengths = rng.multivariate_normal(np.zeros(8), np.exp(-0.5 * (gaps / SCALES[1]) ** 2), (50_000, 4))
    virtual = np.einsum("vcn,ndc->vdn", strengths, features.offsets).reshape(-1, 24)
    pattern, kernels = list(terms(features, features))[1]
    assert np.allclose((pattern * kernels[1][:, None]).reshape(24, 24), np.cov(virtual.T), atol=0.03)


def test_the_factor_has_the_leading_variances_of_the_full_covariance(shapes):
    layout, fields = described(shapes[:5])
    features = fields[:]
    spectrum = np.float32([1, 1, 0.5, 0.1, 0.02])
    kernel = Kernel([np.resize(spectrum, len(term.kernels)) for term in terms(features, features)], 0.0)
    exact = np.linalg.eigvalsh(kernel(features, features).astype(float))[::-1]
    factor, rest = factor_of(kernel, fields, layout, 40, lambda *_: None)
    assert exact[-1] > -1e-6 * exact[0]
    assert np.allclose(np.linalg.svd(factor, compute_uv=False)[:40] ** 2, exact[:40], rtol=0.02)
    assert 1200 * rest == pytest.approx(exact.sum() - np.sum(factor**2), rel=0.3)


def test_five_cases_beat_pca_with_twenty(shapes):
    ours, pca = learn(shapes[:5], align="none"), learn(shapes[:20], method="pca", align="none")
    assert generalization(ours.truncate(19), shapes[20:]) < generalization(pca, shapes[20:])
    assert completion(ours, shapes[20:], range(20)) < 0.7 * completion(pca, shapes[20:], range(20))


@pytest.mark.parametrize("rank", [10, 40])
def test_variances_and_noise_describe_new_cases(shapes, rank):
    model, test = learn(shapes[:10], rank=rank, align="none"), shapes[10:]
    total = model.variances.sum() + model.noise * model.mean.size
    assert total == pytest.approx(((test - model.mean) ** 2).sum(axis=(1, 2)).mean(), rel=0.2)
    assert model.noise == pytest.approx(((model.project(test) - test) ** 2).mean(), rel=0.3)


def test_the_prior_fades_where_the_cases_explain_each_other():
    rng = np.random.default_rng(0)
    modes = rng.normal(size=(3, 100, 3))
    samples = blobs(1, 100)[0] + np.tensordot(rng.normal(size=(40, 3)), modes, 1)
    ours, prior = (learn(samples[:20], method=method, align="none") for method in ("local", "prior"))
    assert ours.variances[:3].sum() > 0.97 * ours.variances.sum()
    assert generalization(ours.truncate(3), samples[20:]) < 0.02 * generalization(prior.truncate(3), samples[20:])


def test_measurement_noise_stays_outside_the_modes():
    rng = np.random.default_rng(0)
    fields = wobbles(GRID / 2, 20, rng, dims=2) + rng.normal(0, 0.5, (20, len(GRID), 2))
    model = learn(fields[:10], positions=GRID)
    assert model.noise == pytest.approx(((model.project(fields[10:]) - fields[10:]) ** 2).mean(), rel=0.3)


def test_smoother_fields_get_fewer_modes():
    smooth, rough = (wobbles(GRID * pitch, 10, np.random.default_rng(0), dims=2) for pitch in (0.3, 2))
    assert learn(smooth, positions=GRID).rank < 0.5 * learn(rough, positions=GRID).rank


@pytest.mark.parametrize(("align", "grows"), [("rigid", True), ("similarity", False)])
def test_instances_keep_the_pose_that_alignment_removed(align, grows):
    model = learn(blobs(8)[0], align=align)
    centred, offsets = model.mean - model.mean.mean(axis=0), model.sample(5) - model.mean
    assert np.allclose(offsets.mean(axis=1), 0, atol=1e-6)
    assert np.allclose(np.cross(centred, offsets).mean(axis=1), 0, atol=1e-4)
    assert (np.abs((centred * offsets).mean(axis=(1, 2))).max() > 1e-4) == grows


def test_one_side_predicts_the_other_only_in_symmetric_motion():
    rng = np.random.default_rng(0)
    folded = np.c_[np.abs(GRID[:, 0]), GRID[:, 1]]
    symmetric = wobbles(folded, 25, rng, dims=2) * np.c_[np.tanh(3 * GRID[:, 0]), np.ones(len(GRID))]
    left = np.flatnonzero(GRID[:, 0] < 0)
    errors = [
        completion(learn(fields[:5], positions=GRID, method="prior"), fields[5:], left) / distance(fields, 0)
        for fields in (symmetric, wobbles(GRID, 25, rng, dims=2))
    ]
    assert errors[0] < 0.4 * errors[1]


def test_the_mean_field_loses_chance_detail_and_keeps_a_shared_edge():
    rng = np.random.default_rng(0)
    detail = 0.3 * wobbles(8 * GRID, 4, rng, dims=1)
    smooth, edge = GRID[:, :1], 10.0 * (GRID[:, :1] > 0.3)
    assert distance(learn(smooth + detail, positions=GRID).mean, smooth) < 0.8 * distance(detail.mean(axis=0), 0)
    assert distance(learn(edge + detail, positions=GRID).mean, edge) < 1.1 * distance(detail.mean(axis=0), 0)


def breaths(count, rng, shift=0.0, detail=0.3):
    """Fields with one pattern, each at a depth of its own and with its front moved by about `shift`."""
    front = np.tanh(3 * (GRID[:, :1] + shift * rng.normal(size=(count, 1, 1))))
    return rng.lognormal(0, 0.5, (count, 1, 1)) * ((2 + front) * [1, 2] + detail * wobbles(GRID, count, rng, dims=2))


def test_the_depth_of_breath_does_not_take_the_variance_of_the_detail():
    rng = np.random.default_rng(0)
    models, test = [learn(breaths(5, rng), positions=GRID, rank=10) for _ in range(4)], breaths(100, rng)
    stated = sum(model.noise for model in models)
    assert stated == pytest.approx(sum(((model.project(test) - test) ** 2).mean() for model in models), rel=0.3)


def test_the_prior_moves_an_edge_of_the_mean():
    rng = np.random.default_rng(0)
    model = learn(breaths(8, rng, shift=0.15, detail=0.01), positions=GRID, method="prior")
    moved = model.mean + (0.3 / np.cosh(3 * GRID[:, :1]) ** 2) * [1, 2]
    assert generalization(model.truncate(6), moved) < 0.5 * distance(model.mean, moved)


def test_one_deep_breath_does_not_shape_the_mean_but_many_do():
    rng = np.random.default_rng(0)
    pattern = breaths(1, rng, detail=0)[0]
    pattern /= pattern.mean()
    swirl = 0.3 * GRID[:, 1:] * [2, -1]  # smooth, and at right angles to the pattern
    few = np.stack([pattern + swirl, pattern - swirl] * 2 + [6 * (pattern + swirl)])
    assert distance(learn(few, positions=GRID).mean, 2 * pattern) < 0.8 * distance(few.mean(axis=0), 2 * pattern)
    many = np.resize([pattern, 4 * pattern + GRID], (60, *pattern.shape)) + 0.01 * wobbles(GRID, 60, rng, dims=2)
    assert distance(learn(many, positions=GRID).mean, many.mean(axis=0)) < 0.02


@pytest.mark.parametrize("kind", ["centred", "rough mean", "one wild case"])
def test_awkward_training_sets_complete_as_well_as_plain_ones(kind):
    rng = np.random.default_rng(0)
    plain = wobbles(GRID, 30, rng, dims=2)
    awkward = {
        "centred": plain - plain[:6].mean(axis=0),
        "rough mean": plain + rng.normal(0, 5, plain[0].shape),
        "one wild case": np.r_[plain[:1] + rng.normal(0, 3, plain[0].shape), plain[1:]],
    }[kind]
    known = rng.permutation(len(GRID))[:20]
    errors = [completion(learn(fields[:6], positions=GRID), fields[6:], known) for fields in (plain, awkward)]
    assert errors[1] < 1.25 * errors[0]


def test_cut_off_cases_count(shapes):
    cut = shapes[:10].copy()
    cut[:5, shapes[0, :, 2] < -45] = np.nan
    whole, partial, dropped = (learn(data, rank=40, align="none") for data in (shapes[:10], cut, shapes[5:10]))
    errors = [generalization(model, shapes[10:]) for model in (whole, partial, dropped)]
    assert errors[1] < min(1.1 * errors[0], errors[2])


def test_the_mean_has_no_step_where_the_scans_end(shapes):
    cut, low = shapes[:6].copy(), shapes[0, :, 2] < 0
    cut[1:, low] = np.nan
    rim = low & (shapes[0, :, 2] > -15)
    truth = shapes[:6].mean(axis=0)[rim]
    assert distance(learn(cut, align="none").mean[rim], truth) < 0.3 * distance(shapes[0, rim], truth)


def test_repeated_cases_do_not_pass_for_evidence(shapes):
    once, twice = (learn(data, align="none") for data in (shapes[:5], np.tile(shapes[:5], (2, 1, 1))))
    assert completion(twice, shapes[10:], range(20)) < 1.03 * completion(once, shapes[10:], range(20))


def test_units_do_not_matter(shapes):
    millimetres, metres = learn(shapes[:5], rank=10), learn(shapes[:5] / 1000, rank=10)
    assert np.allclose(millimetres.instance([1, 1]), 1000 * metres.instance([1, 1]), atol=0.01)


def test_a_large_grid_gets_orthonormal_single_precision_modes():
    sites = np.array(list(product(np.linspace(-1, 1, 33), repeat=3)))
    fields = wobbles(sites, 7, np.random.default_rng(0))
    model = learn(fields[:5], positions=sites, rank=30)
    assert model.basis.dtype == np.float32
    assert np.allclose(model.basis.T @ model.basis, np.eye(30), atol=1e-4)
    assert generalization(model, fields[5:]) < 0.5 * distance(model.mean, fields[5:])


@pytest.mark.parametrize(("count", "points", "dims"), list(product((2, 14), (1, 3, 30), (1, 2, 4))))
def test_the_smallest_inputs_give_a_model(count, points, dims):
    model = learn(np.random.default_rng(0).normal(size=(count, points, dims)), align="none")
    assert np.isfinite(covariance(model)).all()
    assert model.variances[-1] > 0


def test_five_real_lungs_complete_new_ones_better_than_pca_with_twenty(data):
    lungs = np.load(data / "benchmarks/lungs.npz")["samples"].astype(float)
    ours, pca = learn(lungs[:5], align="none"), learn(lungs[:20], method="pca", align="none")
    known = range(0, 2000, 100)
    assert completion(ours, lungs[20:], known) < completion(pca, lungs[20:], known)
