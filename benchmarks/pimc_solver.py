"""Fig. 5 of Ehrhardt, Wilms and Handels (ECCV 2016): PIMC against GROUSE on ill-conditioned matrices.

Usage: python benchmarks/pimc_solver.py
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.matrix_completion import complete

# The paper's matrices.
ROWS = 6000
COLUMNS = 1000
RANK = 20
CONDITION_NUMBER = 1000
OBSERVED_FRACTION = 0.3

GROUSE_SEED = 1000  # It must differ from the seed of every matrix, or the random start would be the solution.


def main() -> None:
    for passes in (1, 2, 4, 10):
        pimc_result = error_and_time(partial(complete, passes=passes), seed=0)
        grouse_result = error_and_time(partial(grouse, passes=passes), seed=0)
        print(f"{passes:2} passes  PIMC {pimc_result}  GROUSE {grouse_result}")
    well_conditioned_result = error_and_time(partial(grouse, passes=4), seed=0, condition_number=1)
    print(f"GROUSE at condition 1, 4 passes: {well_conditioned_result}")
    for seed in range(5):
        print(f"seed {seed}  PIMC, ten passes: {error_and_time(complete, seed)} (target 1e-6)")


def error_and_time(
    solve: Callable[[Floats, int], Floats], seed: int, condition_number: float = CONDITION_NUMBER
) -> str:
    """Complete one random matrix, and return the relative error on its missing entries and the time, as text."""
    rng = np.random.default_rng(seed)
    left, _ = np.linalg.qr(rng.standard_normal((ROWS, RANK)))
    right, _ = np.linalg.qr(rng.standard_normal((COLUMNS, RANK)))
    matrix = left * np.geomspace(condition_number, 1, RANK) @ right.T
    is_missing = rng.random(matrix.shape) >= OBSERVED_FRACTION

    start = time.perf_counter()
    completed = solve(np.where(is_missing, np.nan, matrix), RANK)
    elapsed = time.perf_counter() - start
    relative_error = np.linalg.norm((completed - matrix)[is_missing]) / np.linalg.norm(matrix[is_missing])
    return f"{relative_error:.1e} in {elapsed:.1f} s"


def grouse(matrix: Floats, rank: int, *, passes: int) -> Floats:
    """Return the matrix with its NaN entries completed by GROUSE (Balzano, Nowak and Recht, 2010).

    It takes the greedy step, which rotates the basis until it fits each new column exactly.
    """
    rng = np.random.default_rng(GROUSE_SEED)
    basis, _ = np.linalg.qr(rng.standard_normal((len(matrix), rank)))
    observed_rows = [np.flatnonzero(~np.isnan(column)) for column in matrix.T]
    observed_values = [column[rows] for column, rows in zip(matrix.T, observed_rows, strict=True)]
    column_count = matrix.shape[1]

    def least_squares_weights(column: int) -> Floats:
        observed_basis = basis[observed_rows[column]]
        return np.linalg.solve(observed_basis.T @ observed_basis, observed_values[column] @ observed_basis)

    for _ in range(passes):
        for column in rng.permutation(column_count):
            weights = least_squares_weights(column)
            predicted = basis @ weights
            completed = predicted.copy()
            completed[observed_rows[column]] = observed_values[column]
            weight_norm = np.linalg.norm(weights)
            basis += np.outer(completed / np.linalg.norm(completed) - predicted / weight_norm, weights / weight_norm)
    return basis @ np.stack([least_squares_weights(column) for column in range(column_count)], axis=1)


if __name__ == "__main__":
    main()
