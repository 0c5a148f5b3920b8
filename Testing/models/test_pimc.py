"""The patch-based model of shapes and images."""

import numpy as np
import pytest
import pyvista as pv

from populations import covariance, projection_error
from shapemc import Cancelled, Domain, Mesh, learn
from shapemc.models import pimc
from shapemc.models.pimc import extrapolate_missing_points, learn_pimc

RADIUS = 50
RANK = 24


@pytest.fixture(scope="module")
def sphere():
    surface = pv.Icosphere(nsub=3)
    return Mesh(np.array(surface.points, dtype=float), surface.regular_faces)


@pytest.fixture(scope="module")
def shapes(sphere):
    """Sixty spheres with the same 25 bumps, whose heights differ from shape to shape."""
    rng = np.random.default_rng(0)
    bump_centres = rng.permutation(sphere.points)[:25]
    bumps = np.exp(6 * (bump_centres @ sphere.points.T - 1))
    radii = RADIUS + 4 * rng.standard_normal((60, 25)) @ bumps
    return sphere.points * radii[..., None]


@pytest.fixture(scope="module")
def model(shapes, sphere):
    return learn_pimc(shapes[:8], Domain(faces=sphere.faces), RANK)


def test_pimc_fits_new_shapes_much_better_than_pca(model, shapes):
    pca = learn(shapes[:8], method="pca", align="none")
    assert projection_error(model, shapes[20:]) < 0.6 * projection_error(pca, shapes[20:])


def test_the_modes_are_orthonormal_and_sorted(model):
    assert np.allclose(model.basis.T @ model.basis, np.eye(RANK))
    assert model.variances[-1] > 0
    assert (np.diff(model.variances) <= 0).all()


def test_the_total_variance_is_that_of_new_shapes(model, shapes):
    actual_variance = ((shapes[20:] - model.mean) ** 2).sum(axis=(1, 2)).mean()
    assert model.variances.sum() == pytest.approx(actual_variance, rel=0.25)


def test_the_covariance_is_that_of_infinitely_many_virtual_samples():
    samples = np.random.default_rng(0).standard_normal((4, 120, 1))
    parts = np.arange(120) // 40
    offsets = (samples - samples.mean(axis=0))[..., 0]
    same_donor_probability = np.where(parts[:, None] == parts, 1, 1 / 3)
    expected_covariance = offsets.T @ offsets * same_donor_probability
    model = learn_pimc(samples, Domain(parts=parts), None)
    assert model.rank == 3 * 3  # N − 1 modes for each of the three parts
    assert np.corrcoef(covariance(model).ravel(), expected_covariance.ravel())[0, 1] > 0.98


def test_the_model_depends_on_the_seed_but_not_on_the_order_of_the_cases(shapes):
    cases = shapes[:5, ::6]
    basis = learn(cases, method="pimc", rank=8, seed=0).basis
    assert np.allclose(basis, learn(cases[::-1], method="pimc", rank=8, seed=0).basis)
    assert not np.allclose(basis, learn(cases, method="pimc", rank=8, seed=1).basis)


def test_incomplete_cases_improve_the_model_and_leave_no_step_where_they_end(model, shapes, sphere):
    domain = Domain(faces=sphere.faces)
    is_cut_off = sphere.points[:, 2] < -0.5
    cases = shapes[:8].copy()
    cases[:5, is_cut_off] = np.nan
    with_incomplete = learn_pimc(cases, domain, RANK)
    without_incomplete = learn_pimc(cases[5:], domain, RANK)
    assert projection_error(with_incomplete, shapes[20:]) < 0.8 * projection_error(without_incomplete, shapes[20:])

    crosses_the_cut = is_cut_off[sphere.edges[:, 0]] != is_cut_off[sphere.edges[:, 1]]
    starts, ends = sphere.edges[crosses_the_cut].T

    def mean_step_at_the_cut(model):
        offsets = model.sample(50) - RADIUS * sphere.points
        return np.linalg.norm(offsets[:, starts] - offsets[:, ends], axis=2).mean()

    assert mean_step_at_the_cut(with_incomplete) < 1.1 * mean_step_at_the_cut(model)


def test_a_constant_offset_from_the_mean_is_extrapolated_into_a_gap():
    wave = np.sin(np.linspace(0, 6, 100))
    samples = (wave + np.array([[0.0], [1], [5]]))[..., None]
    incomplete = samples.copy()
    incomplete[0, :20] = np.nan
    incomplete[2, 70:] = np.nan
    assert np.allclose(extrapolate_missing_points(incomplete, Domain()), samples, atol=1e-3)


@pytest.mark.parametrize("size", [(2, 1, 1), (2, 2, 2), (3, 3, 2), (2, 4, 3), (5, 30, 1), (40, 6, 3), (3, 20, 5)])
@pytest.mark.parametrize("rank", [None, 1, 50])
def test_very_small_inputs_give_orthonormal_modes_with_positive_variances(size, rank):
    model = learn_pimc(np.random.default_rng(0).standard_normal(size), Domain(), rank, sample_count=300)
    assert 1 <= model.rank <= (rank or model.mean.size)
    assert model.variances.min() > 0
    assert np.allclose(model.basis.T @ model.basis, np.eye(model.rank), atol=1e-5)


def test_float32_gives_an_equally_accurate_model(model, shapes, sphere, monkeypatch):
    monkeypatch.setattr(pimc, "MIN_FLOAT32_VALUES", 0)
    float32_model = learn_pimc(shapes[:8], Domain(faces=sphere.faces), RANK)
    assert float32_model.basis.dtype == np.float32
    assert projection_error(float32_model, shapes[20:]) == pytest.approx(projection_error(model, shapes[20:]), rel=0.01)


def test_the_progress_callback_can_cancel_the_stream(shapes):
    def cancel(stage, done, total):
        if 0 < done < total:
            raise Cancelled

    with pytest.raises(Cancelled):
        learn_pimc(shapes[:4], Domain(), 5, progress=cancel)


@pytest.mark.parametrize("method", ["pimc", "local"])
@pytest.mark.parametrize("size", [(30, 30), (12, 12, 12)])
def test_a_model_of_four_images_fits_new_images_better_than_pca(method, size):
    rng = np.random.default_rng(0)
    positions = np.indices(size).reshape(len(size), -1).T.astype(float)
    spot_centres = rng.uniform(0, size[0], (15, 1, len(size)))
    spots = np.exp(-((positions - spot_centres) ** 2).sum(axis=2) / (0.05 * size[0] ** 2))
    images = rng.standard_normal((15, 15)) @ spots
    model = learn(images[:4], positions=positions, method=method, rank=20)
    pca = learn(images[:4], positions=positions, method="pca")
    new_images = images[4:, :, None]
    assert projection_error(model, new_images) < 0.75 * projection_error(pca, new_images)


def test_pimc_beats_pca_on_real_faces_by_the_papers_margin(data):
    faces = np.load(data / "benchmarks" / "faces.npz")
    samples = np.random.default_rng(0).permutation(faces["samples"].astype(float))

    def total_error(method):
        training_sets = np.split(samples[:60], 6)
        models = [learn(cases, method=method, rank=23, align="none", parts=faces["parts"]) for cases in training_sets]
        return sum(projection_error(model, samples[60:]) for model in models)

    assert total_error("pimc") < 0.8 * total_error("pca")
