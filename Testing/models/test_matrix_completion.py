"""Polar incremental matrix completion, compared with the equations of Ehrhardt, Wilms and Handels (ECCV 2016)."""

import numpy as np
import pytest
from scipy.linalg import block_diag, polar

from populations import covariance
from shapemc.models import matrix_completion
from shapemc.models.matrix_completion import Batch, Completion, complete

ROWS = 60
RANK = 5


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_basis(rows, rng):
    basis, _ = np.linalg.qr(rng.standard_normal((rows, RANK)))
    return basis


def random_rows(total, count, rng):
    return np.sort(rng.permutation(total)[:count])


def update_by_equation_9(basis, right_factor, rows, values, gamma):
    """Return the next U and R by Eqs. 5, 9 and 8 as they are printed, except for the factor 1/γ."""
    weights = np.linalg.lstsq(basis[rows], values)[0]
    completed = basis @ weights
    completed[rows] = values
    residual = completed - basis @ weights
    residual_norm = np.linalg.norm(residual)

    orthogonal_factor, polar_factor = polar(right_factor)
    centre = np.block([[gamma * polar_factor, weights[:, None]], [np.zeros((1, RANK)), residual_norm]])
    left, singular_values, right_transposed = np.linalg.svd(centre)
    basis = np.c_[basis, residual / residual_norm] @ left
    right_factor = block_diag(orthogonal_factor, 1) @ right_transposed.T * singular_values
    return basis[:, :RANK], right_factor[:, :RANK]


def test_updates_with_single_columns_follow_equation_9(rng):
    basis = random_basis(ROWS, rng)
    right_factor = rng.standard_normal((8, RANK))
    solver = Completion(basis @ right_factor.T, RANK)
    effective_columns = 1.0
    sum_of_norms = 0.0
    for _ in range(40):
        rows = random_rows(ROWS, 20, rng)
        values = rng.standard_normal(20)
        sum_of_norms += np.linalg.norm(values)
        _, polar_factor = polar(right_factor)
        gamma = 0.3 * sum_of_norms / np.linalg.norm(polar_factor)

        basis, right_factor = update_by_equation_9(basis, right_factor, rows, values, gamma)
        solver.update(Batch(rows, values[None]), memory=gamma**2 * effective_columns)
        effective_columns = gamma**2 * effective_columns + 1
        fit = basis @ right_factor.T
        assert np.allclose(effective_columns * covariance(solver), fit @ fit.T, atol=1e-7)


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_an_update_is_the_truncated_svd_of_the_past_and_the_completed_columns(rng, noise, monkeypatch):
    monkeypatch.setattr(matrix_completion, "ROWS_PER_CHUNK", 16)
    memory = 9
    start = rng.standard_normal((ROWS, RANK))
    rows = random_rows(ROWS, 20, rng)
    values = rng.standard_normal((7, 20))

    weights = np.linalg.solve(start[rows].T @ start[rows] + noise * np.eye(RANK), start[rows].T @ values.T)
    completed = start @ weights
    completed[rows] = values.T
    left, singular_values, _ = np.linalg.svd(np.c_[np.sqrt(memory) * start, completed])
    expected_factor = left[:, :RANK] * singular_values[:RANK]

    solver = Completion(start, RANK, noise)
    solver.update(Batch(rows, values), memory=memory)
    assert np.allclose((memory + len(values)) * covariance(solver), expected_factor @ expected_factor.T)
    assert np.allclose(solver.basis.T @ solver.basis, np.eye(RANK))


def test_the_solver_estimates_the_noise_of_the_stream(rng):
    modes = rng.standard_normal((400, RANK))
    solver = Completion(modes, RANK, noise=1.0)
    for step in range(100):
        rows = random_rows(400, 120, rng)
        values = rng.standard_normal((16, RANK)) @ modes[rows].T + rng.normal(0, 0.3, (16, 120))
        solver.update(Batch(rows, values), memory=16 + 4 * step)
    assert solver.noise == pytest.approx(0.3**2, rel=0.1)


@pytest.mark.parametrize("scale", [1, 1e-8, 1e8])
def test_an_ill_conditioned_matrix_is_recovered_at_any_scale(rng, scale):
    left = random_basis(400, rng)
    right = random_basis(200, rng)
    matrix = scale * left * np.logspace(3, 0, RANK) @ right.T
    is_missing = rng.random(matrix.shape) > 0.3
    error = complete(np.where(is_missing, np.nan, matrix), RANK) - matrix
    assert np.linalg.norm(error[is_missing]) < 1e-6 * np.linalg.norm(matrix[is_missing])


def test_chunks_and_threads_do_not_change_an_update(monkeypatch):
    def covariance_after_one_update():
        rng = np.random.default_rng(0)
        solver = Completion(rng.standard_normal((500, 4)), 6, noise=0.1)
        solver.update(Batch(np.arange(40, 500, 3), rng.standard_normal((5, 154))), memory=10)
        return covariance(solver)

    in_one_chunk = covariance_after_one_update()
    monkeypatch.setattr(matrix_completion, "ROWS_PER_CHUNK", 10)
    assert np.allclose(covariance_after_one_update(), in_one_chunk)
