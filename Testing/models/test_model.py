import subprocess
import sys

import numpy as np
import pytest

from populations import covariance
from shapemc import InputError, Model
from shapemc.models.domain import Domain, Structure


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(30, 6)))[0]
    return Model(rng.normal(size=(10, 3)), basis, np.geomspace(50, 1, 6), noise=0.2)


def conditioned(model, rows, values, noise):
    """The textbook Gaussian conditional, on the full covariance."""
    full = covariance(model)
    gain = full[:, rows] @ np.linalg.inv(full[np.ix_(rows, rows)] + noise * np.eye(len(rows)))
    return model.mean.ravel() + gain @ (values - model.mean.ravel()[rows]), full - gain @ full[rows]


def test_coefficients_undo_instances_of_any_batch_shape(model):
    coefficients = np.random.default_rng(1).normal(size=(2, 4, 6))
    assert np.allclose(model.coefficients(model.instance(coefficients)), coefficients)
    assert np.array_equal(model.instance(), model.mean)


def test_samples_have_the_models_covariance_and_variability(model):
    samples = model.sample(40_000, seed=1)
    assert np.allclose(np.cov(samples.reshape(-1, 30).T), covariance(model), atol=0.2)
    assert np.allclose(np.sqrt(samples.var(axis=0).sum(axis=1)), model.variability(), rtol=0.02)


def test_the_posterior_is_the_gaussian_conditional(model):
    targets = np.array([[1.0, 2, 3], [0, -1, 4]])
    posterior = model.posterior([2, 7], targets, noise=0.5)
    mean, full = conditioned(model, [6, 7, 8, 21, 22, 23], targets.ravel(), 0.5)
    assert np.allclose(posterior.mean.ravel(), mean)
    assert np.allclose(covariance(posterior), full)
    assert np.allclose(posterior.basis.T @ posterior.basis, np.eye(6))


def test_exact_observations_are_met_and_leave_positive_variances(model):
    targets = model.sample(seed=2)[0, :4]
    posterior = model.posterior(range(4), targets, noise=0)
    assert np.allclose(posterior.mean[:4], targets, atol=1e-5)
    assert (posterior.variances > 0).all()


def test_projection_predicts_unseen_points(model):
    shape = model.sample(seed=3)[0]
    shape[3:] = np.nan
    assert np.allclose(model.project(shape).ravel(), conditioned(model, range(9), shape[:3].ravel(), 0.2)[0])


def test_truncation_keeps_the_total_variance(model):
    short = model.truncate(2)
    assert short.rank == 2
    assert short.variances.sum() + 30 * short.noise == pytest.approx(model.variances.sum() + 30 * model.noise)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: model.instance(np.zeros(7)),
        lambda model: model.coefficients(np.zeros((9, 3))),
        lambda model: model.coefficients(np.full((10, 3), np.inf)),
        lambda model: model.posterior([10], [[0, 0, 0]]),
        lambda model: model.posterior([1], [[0, 0]]),
        lambda model: model.posterior([1], [[0, 0, 0]], noise=-1),
        lambda model: model.truncate(0),
    ],
)
def test_misuse_is_refused(model, misuse):
    with pytest.raises(InputError):
        misuse(model)


def test_a_domain_splits_a_shape_into_its_structures():
    corner = np.vstack([np.zeros(3), 100 * np.eye(3)])
    faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    domain = Domain(np.vstack([faces, faces + 4]), structures=(Structure("a", 0, 4), Structure("b", 4, 8)))
    shape = np.vstack([corner, 2 * corner + 500])
    assert [mesh.volume for mesh in domain.meshes(shape)] == pytest.approx([1e6 / 6, 8e6 / 6])
    assert domain.litres(shape) == pytest.approx(1.5)


def test_a_saved_model_is_sampled_without_importing_scipy(model, tmp_path):
    model.save(tmp_path / "blob.shapemc")
    script = "import sys, shapemc; shapemc.load(sys.argv[1]).sample(); sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "blob.shapemc"], check=False).returncode == 0
