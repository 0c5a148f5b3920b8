"""The methods of `Model`, `Domain` and `Cohort`."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import pyvista as pv

from populations import blobs, covariance, distance, posed
from shapemc import Cohort, Domain, InputError, Mesh, Model, learn
from shapemc.models.domain import Structure

TETRAHEDRON = np.vstack([np.zeros(3), 100 * np.eye(3)])
TETRAHEDRON_FACES = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
TWO_TETRAHEDRA = np.vstack([TETRAHEDRON, 2 * TETRAHEDRON + 500])
TWO_STRUCTURES = Domain(
    faces=np.vstack([TETRAHEDRON_FACES, TETRAHEDRON_FACES + 4]),
    structures=(Structure("a", 0, 4), Structure("b", 4, 8)),
)
MOTION_DOMAIN = Domain(positions=TWO_TETRAHEDRA, hull=TETRAHEDRON, hull_faces=TETRAHEDRON_FACES)


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    basis, _ = np.linalg.qr(rng.normal(size=(30, 6)))
    return Model(rng.normal(size=(10, 3)), basis, np.geomspace(50, 1, 6), noise=0.2)


def gaussian_conditional(model, rows, values, noise):
    """Return the flat mean and the covariance of the conditional distribution, computed from the full covariance."""
    full = covariance(model)
    mean = model.mean.ravel()
    gain = full[:, rows] @ np.linalg.inv(full[np.ix_(rows, rows)] + noise * np.eye(len(rows)))
    return mean + gain @ (values - mean[rows]), full - gain @ full[rows]


def cohort_of(shapes, domain, names=("first", "second")):
    """Return a cohort of two cases, in which point 3 of the second case was not observed."""
    observed = np.ones(shapes.shape[:2], bool)
    observed[1, 3] = False
    return Cohort(names, shapes, observed, domain)


# Model


def test_coefficients_is_the_inverse_of_instance_for_any_batch_shape(model):
    coefficients = np.random.default_rng(1).normal(size=(2, 4, 6))
    assert np.allclose(model.coefficients(model.instance(coefficients)), coefficients)
    assert np.array_equal(model.instance(), model.mean)


def test_a_mesh_or_a_list_of_meshes_is_taken_as_its_points(model):
    shapes = model.sample(2)
    meshes = [Mesh(shape, TETRAHEDRON_FACES) for shape in shapes]
    assert np.array_equal(model.coefficients(meshes), model.coefficients(shapes))
    assert np.array_equal(model.project(meshes[0]), model.project(shapes[0]))
    assert np.array_equal(model.posterior(range(10), meshes[0]).mean, model.posterior(range(10), shapes[0]).mean)


def test_samples_have_the_covariance_and_the_variability_of_the_model(model):
    samples = model.sample(40_000, seed=1)
    assert np.allclose(np.cov(samples.reshape(-1, 30).T), covariance(model), atol=0.2)
    assert np.allclose(np.sqrt(samples.var(axis=0).sum(axis=1)), model.variability(), rtol=0.02)


def test_the_posterior_is_the_gaussian_conditional(model):
    targets = np.array([[1.0, 2, 3], [0, -1, 4]])
    posterior = model.posterior([2, 7], targets, noise=0.5)
    expected_mean, expected_covariance = gaussian_conditional(model, [6, 7, 8, 21, 22, 23], targets.ravel(), 0.5)
    assert np.allclose(posterior.mean.ravel(), expected_mean)
    assert np.allclose(covariance(posterior), expected_covariance)
    assert np.allclose(posterior.basis.T @ posterior.basis, np.eye(6))


def test_an_uninformative_observation_keeps_the_modes_and_their_signs(model):
    assert np.allclose(model.posterior([2], [[0, 0, 0]], noise=1e9).basis, model.basis, atol=1e-6)


@pytest.mark.parametrize("count", [1, 4])
def test_a_posterior_without_noise_passes_through_its_targets_and_has_positive_variances(model, count):
    targets = model.sample(seed=2)[0, :count]
    posterior = model.posterior(range(count), targets, noise=0)
    assert np.allclose(posterior.mean[:count], targets, atol=1e-5)
    assert (posterior.variances > 0).all()


def test_projection_predicts_missing_points_by_the_gaussian_conditional(model):
    shape = model.sample(seed=3)[0]
    shape[3:] = np.nan
    expected_mean, _ = gaussian_conditional(model, range(9), shape[:3].ravel(), model.noise)
    assert np.allclose(model.project(shape).ravel(), expected_mean)


@pytest.mark.parametrize(("align", "size"), [("rigid", 1), ("similarity", 2)])
def test_complete_returns_the_shape_in_the_frame_of_the_known_points(align, size):
    shapes, _ = blobs(8)
    model = learn(shapes, method="pca", align=align)
    shape = size * posed(model.sample(1))[0]
    assert distance(model.complete(range(20), shape[:20]), shape) < 0.03 * size * model.variability().mean()


def test_complete_is_about_as_accurate_as_the_posterior_that_knows_the_true_noise():
    shapes, _ = blobs(30)
    model = learn(shapes, method="pca", align="none")
    rng = np.random.default_rng(1)
    errors = []
    for shape in model.sample(40):
        targets = shape[:20] + rng.normal(0, 5, (20, 3))
        predictions = [
            model.complete(range(20), targets),
            model.posterior(range(20), targets, noise=5**2).mean,
            model.posterior(range(20), targets, noise=0).mean,
        ]
        errors.append([distance(prediction, shape) for prediction in predictions])
    unknown_noise_error, true_noise_error, zero_noise_error = np.mean(errors, axis=0)
    assert unknown_noise_error < 1.1 * true_noise_error
    assert unknown_noise_error < 0.6 * zero_noise_error


def test_truncation_keeps_the_total_variance(model):
    truncated = model.truncate(2)
    assert truncated.rank == 2
    assert truncated.variances.sum() + 30 * truncated.noise == pytest.approx(model.variances.sum() + 30 * model.noise)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.instance(np.zeros(7)),
        lambda model: model.coefficients(np.zeros((9, 3))),
        lambda model: model.coefficients(np.full((10, 3), np.inf)),
        lambda model: model.posterior([10], [[0, 0, 0]]),
        lambda model: model.posterior([1], [[0, 0]]),
        lambda model: model.posterior([1], [[0, 0, 0]], noise=-1),
        lambda model: replace(model, align="rigid").complete([0, 1], model.mean[:2]),
        lambda model: model.truncate(0),
    ],
)
def test_bad_arguments_are_refused(model, call):
    with pytest.raises(InputError):
        call(model)


def test_loading_and_sampling_a_model_does_not_import_scipy(model, tmp_path):
    model.save(tmp_path / "blob.shapemc")
    script = "import sys, shapemc; shapemc.load(sys.argv[1]).sample(); sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "blob.shapemc"], check=False).returncode == 0


# Domain


@pytest.mark.parametrize(
    ("domain", "kind"),
    [
        (Domain(), "points"),
        (TWO_STRUCTURES, "surface"),
        (MOTION_DOMAIN, "motion"),
        (Domain(positions=TETRAHEDRON), "field"),
        (Domain(positions=TETRAHEDRON, faces=TETRAHEDRON_FACES), "field"),
    ],
)
def test_a_domain_knows_its_kind(domain, kind):
    assert domain.kind == kind


def test_a_domain_splits_a_shape_into_its_structures():
    volumes = [mesh.volume for mesh in TWO_STRUCTURES.meshes(TWO_TETRAHEDRA)]
    assert volumes == pytest.approx([1e6 / 6, 8e6 / 6])
    assert TWO_STRUCTURES.litres(TWO_TETRAHEDRA) == pytest.approx(1.5)
    assert TWO_STRUCTURES.litres(Mesh(TWO_TETRAHEDRA, TWO_STRUCTURES.faces)) == pytest.approx(1.5)


# Cohort


def test_a_saved_cohort_has_a_mesh_for_each_case_with_its_observed_points_and_structures(tmp_path):
    cohort = cohort_of(np.stack([TWO_TETRAHEDRA, TWO_TETRAHEDRA + 7]), TWO_STRUCTURES)
    cohort.save(tmp_path / "shapes", mirrored=["first"])
    second = pv.read(tmp_path / "shapes" / "second.vtp")
    assert np.allclose(second.points, cohort.shapes[1])
    assert np.array_equal(second.regular_faces, TWO_STRUCTURES.faces)
    assert np.array_equal(second["observed"], cohort.observed[1])
    assert second["structure"].tolist() == [1, 1, 1, 1, 2, 2, 2, 2]

    first = pv.read(tmp_path / "shapes" / "first.vtp")
    assert np.allclose(first.points, cohort.shapes[0] * [-1, 1, 1])
    assert np.array_equal(first.regular_faces, TWO_STRUCTURES.faces[:, ::-1])


@pytest.mark.parametrize(
    ("domain", "dims", "array_name"),
    [(MOTION_DOMAIN, 3, "displacement"), (Domain(positions=TWO_TETRAHEDRA), 1, "values")],
)
def test_a_saved_cohort_of_fields_has_its_values_at_the_positions(domain, dims, array_name, tmp_path):
    cohort = cohort_of(np.random.default_rng(0).normal(size=(2, 8, dims)), domain)
    cohort.save(tmp_path)
    second = pv.read(tmp_path / "second.vtp")
    assert np.allclose(second.points, domain.positions)
    assert np.allclose(second[array_name].reshape(8, dims), cohort.shapes[1])
    assert np.array_equal(second["observed"], cohort.observed[1])


@pytest.mark.parametrize(("names", "cause"), [(("a", "A"), "Two cases are named"), (("a", "../b"), "is a path")])
def test_case_names_that_cannot_each_name_a_file_are_refused_before_anything_is_written(names, cause, tmp_path):
    cohort = cohort_of(np.stack([TWO_TETRAHEDRA, TWO_TETRAHEDRA]), TWO_STRUCTURES, names)
    with pytest.raises(InputError, match=cause):
        cohort.save(tmp_path / "shapes")
    assert not list(tmp_path.iterdir())
