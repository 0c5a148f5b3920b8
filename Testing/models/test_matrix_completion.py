import numpy as np
import pytest
from scipy.linalg import block_diag, polar

from shapemc.models import matrix_completion as completion
from shapemc.models.matrix_completion import Batch, Completion, complete

SIZE, RANK = 60, 5


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def equation_9(basis, right, rows, values, gamma):
    """Eqs. 5, 9 and 8 as printed, but for the factor 1/γ: the next U and R."""
    weights = np.linalg.lstsq(basis[rows], values)[0]
    completed = basis @ weights
    completed[rows] = values
    residual = completed - basis @ weights
    size = np.linalg.norm(residual)
    frame, stretch = polar(right)
    centre = np.block([[gamma * stretch, weights[:, None]], [np.zeros((1, RANK)), size]])
    left, singular, right_t = np.linalg.svd(centre)
    basis = np.c_[basis, residual / size] @ left
    right = block_diag(frame, 1) @ right_t.T * singular
    return basis[:, :RANK], right[:, :RANK]


def covariance(solver):
    return solver.basis * solver.variances @ solver.basis.T


def test_single_columns_follow_equation_9(rng):
    basis, right = np.linalg.qr(rng.standard_normal((SIZE, RANK)))[0], rng.standard_normal((8, RANK))
    solver, weight, norms = Completion(basis @ right.T, RANK), 1.0, 0.0
    for _ in range(40):
        rows, values = np.sort(rng.permutation(SIZE)[:20]), rng.standard_normal(20)
        norms += np.linalg.norm(values)
        gamma = 0.3 * norms / np.linalg.norm(polar(right)[1])
        basis, right = equation_9(basis, right, rows, values, gamma)
        solver.update(Batch(rows, values[None]), memory=gamma**2 * weight)
        weight = gamma**2 * weight + 1
        fit = basis @ right.T
        assert np.allclose(weight * covariance(solver), fit @ fit.T, atol=1e-7)


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_a_batch_is_the_truncated_svd_of_the_past_and_its_completed_columns(rng, noise, monkeypatch):
    monkeypatch.setattr(completion, "CHUNK", 16)
    start = rng.standard_normal((SIZE, RANK))
    rows, values = np.sort(rng.permutation(SIZE)[:20]), rng.standard_normal((7, 20))
    gain = np.linalg.solve(start[rows].T @ start[rows] + noise * np.eye(RANK), start[rows].T)
    completed = start @ gain @ values.T
    completed[rows] = values.T
    left, singular, _ = np.linalg.svd(np.c_[3 * start, completed])
    expected = left[:, :RANK] * singular[:RANK]

    solver = Completion(start, RANK, noise)
    solver.update(Batch(rows, values), memory=9)
    assert np.allclose((9 + 7) * covariance(solver), expected @ expected.T)
    assert np.allclose(solver.basis.T @ solver.basis, np.eye(RANK))


def test_the_noise_of_the_stream_is_found(rng):
    modes = rng.standard_normal((400, RANK))
    solver = Completion(modes, RANK, noise=1.0)
    for step in range(100):
        rows = np.sort(rng.permutation(400)[:120])
        values = rng.standard_normal((16, RANK)) @ modes[rows].T + rng.normal(0, 0.3, (16, 120))
        solver.update(Batch(rows, values), memory=16 + 4 * step)
    assert solver.noise == pytest.approx(0.09, rel=0.1)


@pytest.mark.parametrize("scale", [1, 1e-8, 1e8])
def test_an_ill_conditioned_matrix_is_recovered_at_any_scale(rng, scale):
    left, right = (np.linalg.qr(rng.standard_normal((size, RANK)))[0] for size in (400, 200))
    matrix = scale * left * np.logspace(3, 0, RANK) @ right.T
    unseen = rng.random(matrix.shape) > 0.3
    error = complete(np.where(unseen, np.nan, matrix), RANK) - matrix
    assert np.linalg.norm(error[unseen]) < 1e-6 * np.linalg.norm(matrix[unseen])


def test_chunks_and_threads_do_not_change_an_update(monkeypatch):
    def updated():
        rng = np.random.default_rng(0)
        solver = Completion(rng.standard_normal((500, 4)), 6, noise=0.1)
        solver.update(Batch(np.arange(40, 500, 3), rng.standard_normal((5, 154))), memory=10)
        return solver.basis * solver.variances @ solver.basis.T

    whole = updated()
    monkeypatch.setattr(completion, "CHUNK", 10)
    assert np.allclose(updated(), whole)
