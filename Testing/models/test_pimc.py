import numpy as np
import pytest
import pyvista as pv

from shapemc.errors import Cancelled
from shapemc.geometry.mesh import Mesh
from shapemc.models import pimc
from shapemc.models.domain import Domain
from shapemc.models.learn import learn
from shapemc.models.missing_points import continued
from shapemc.models.pimc import learn_pimc


@pytest.fixture(scope="module")
def ball():
    surface = pv.Icosphere(nsub=3)
    return Mesh(np.array(surface.points, dtype=float), surface.regular_faces)


@pytest.fixture(scope="module")
def shapes(ball):
    """Sixty balls, each with its own heights of the same 25 bumps."""
    rng = np.random.default_rng(0)
    bumps = np.exp(6 * (rng.permutation(ball.points)[:25] @ ball.points.T - 1))
    return ball.points * (50 + 4 * rng.standard_normal((60, 25)) @ bumps)[..., None]


@pytest.fixture(scope="module")
def model(shapes, ball):
    return learn_pimc(shapes[:8], Domain(faces=ball.faces), 24)


def error(model, shapes):
    return np.linalg.norm(model.project(shapes) - shapes, axis=2).mean()


def test_it_fits_new_shapes_far_better_than_pca(model, shapes):
    assert error(model, shapes[20:]) < 0.6 * error(learn(shapes[:8], method="pca", align="none"), shapes[20:])


def test_modes_are_orthonormal_and_sorted(model):
    assert np.allclose(model.basis.T @ model.basis, np.eye(24))
    assert model.variances[-1] > 0
    assert (np.diff(model.variances) <= 0).all()


def test_its_variance_is_that_of_new_shapes(model, shapes):
    actual = ((shapes[20:] - model.mean) ** 2).sum(axis=(1, 2)).mean()
    assert model.variances.sum() == pytest.approx(actual, rel=0.25)


def test_it_finds_the_covariance_of_endless_virtual_samples():
    samples = np.random.default_rng(0).standard_normal((4, 120, 1))
    parts = np.arange(120) // 40
    offsets = (samples - samples.mean(axis=0))[..., 0]
    expected = offsets.T @ offsets * np.where(parts[:, None] == parts, 1, 1 / 3)  # two parts share one of three donors
    found = learn_pimc(samples, Domain(parts=parts), None)
    assert found.rank == 3 * 3
    assert np.corrcoef((found.basis * found.variances @ found.basis.T).ravel(), expected.ravel())[0, 1] > 0.98


def test_the_seed_decides_and_the_order_of_cases_does_not(shapes):
    cases = shapes[:5, ::6]
    first, turned, other = (
        learn(given, method="pimc", rank=8, seed=seed) for given, seed in ((cases, 0), (cases[::-1], 0), (cases, 1))
    )
    assert np.allclose(first.basis, turned.basis)
    assert not np.allclose(first.basis, other.basis)


def test_cropped_cases_count_and_leave_no_step(model, shapes, ball):
    base, domain = ball.points[:, 2] < -0.5, Domain(faces=ball.faces)
    cropped = shapes[:8].copy()
    cropped[:5, base] = np.nan
    partial, dropped = learn_pimc(cropped, domain, 24), learn_pimc(cropped[5:], domain, 24)
    assert error(partial, shapes[20:]) < 0.8 * error(dropped, shapes[20:])

    start, end = ball.edges[base[ball.edges[:, 0]] != base[ball.edges[:, 1]]].T
    steps = []
    for each in (partial, model):
        offsets = each.sample(50) - 50 * ball.points
        steps.append(np.linalg.norm(offsets[:, start] - offsets[:, end], axis=2).mean())
    assert steps[0] < 1.1 * steps[1]


def test_a_case_carries_its_offset_into_its_gap():
    wave = np.sin(np.linspace(0, 6, 100))
    samples = (wave + np.array([[0.0], [1], [5]]))[..., None]
    cut = samples.copy()
    cut[2, 70:] = cut[0, :20] = np.nan
    assert np.allclose(continued(cut, Domain()), samples, atol=1e-3)


@pytest.mark.parametrize("size", [(2, 1, 1), (2, 2, 2), (3, 3, 2), (2, 4, 3), (5, 30, 1), (40, 6, 3), (3, 20, 5)])
@pytest.mark.parametrize("rank", [None, 1, 50])
def test_tiny_inputs_give_sound_models(size, rank):
    found = learn_pimc(np.random.default_rng(0).standard_normal(size), Domain(), rank, sample_count=300)
    assert 1 <= found.rank <= (rank or found.mean.size)
    assert found.variances.min() > 0
    assert np.allclose(found.basis.T @ found.basis, np.eye(found.rank), atol=1e-5)


def test_single_precision_gives_as_good_a_model(model, shapes, ball, monkeypatch):
    monkeypatch.setattr(pimc, "SINGLE_PRECISION", 0)
    single = learn_pimc(shapes[:8], Domain(faces=ball.faces), 24)
    assert single.basis.dtype == np.float32
    assert error(single, shapes[20:]) == pytest.approx(error(model, shapes[20:]), rel=0.01)


def test_progress_can_cancel(shapes):
    def cancel(stage, done, total):
        if 0 < done < total:
            raise Cancelled

    with pytest.raises(Cancelled):
        learn_pimc(shapes[:4], Domain(), 5, progress=cancel)


def test_it_beats_pca_on_real_faces_by_the_papers_margin(data):
    faces = np.load(data / "benchmarks" / "faces.npz")
    samples = np.random.default_rng(0).permutation(faces["samples"].astype(float))
    errors = {
        method: sum(
            error(learn(cases, method=method, rank=23, align="none", parts=faces["parts"]), samples[60:])
            for cases in np.split(samples[:60], 6)
        )
        for method in ("pca", "pimc")
    }
    assert errors["pimc"] < 0.8 * errors["pca"]
