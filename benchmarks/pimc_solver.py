"""The paper's Fig. 5: PIMC against GROUSE on 6000 × 1000 matrices of rank 20 and condition 1000, 30% seen."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from shapemc.arrays import Floats
from shapemc.models.matrix_completion import complete

ROWS, COLUMNS, RANK = 6000, 1000, 20


def grouse(matrix: Floats, rank: int, *, passes: int) -> Floats:
    """GROUSE (Balzano, Nowak and Recht, 2010) with the greedy step, which fits each new column exactly."""
    rng = np.random.default_rng(1000)  # no trial's seed, or the start would be the answer
    basis = np.linalg.qr(rng.standard_normal((len(matrix), rank)))[0]
    columns = [(rows := np.flatnonzero(~np.isnan(column)), column[rows]) for column in matrix.T]

    def fit(index: int) -> Floats:
        rows, values = columns[index]
        seen = basis[rows]
        return np.linalg.solve(seen.T @ seen, values @ seen)

    for index in np.concatenate([rng.permutation(len(columns)) for _ in range(passes)]):
        weights = fit(index)
        predicted = basis @ weights
        completed = predicted.copy()
        completed[columns[index][0]] = columns[index][1]
        size = np.linalg.norm(weights)
        basis += np.outer(completed / np.linalg.norm(completed) - predicted / size, weights / size)
    return basis @ np.stack([fit(index) for index in range(len(columns))], axis=1)


def trial(solve: Callable[[Floats, int], Floats], seed: int, condition: float = 1000) -> str:
    """The relative error on the unseen entries, and the time."""
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.standard_normal((size, RANK)))[0] for size in (ROWS, COLUMNS))
    matrix = left * np.geomspace(condition, 1, RANK) @ right.T
    unseen = rng.random(matrix.shape) >= 0.3
    start = time.perf_counter()
    error = solve(np.where(unseen, np.nan, matrix), RANK) - matrix
    return (
        f"{np.linalg.norm(error[unseen]) / np.linalg.norm(matrix[unseen]):.1e} in {time.perf_counter() - start:.1f} s"
    )


if __name__ == "__main__":
    for passes in (1, 2, 4, 10):
        ours, peer = (trial(partial(solve, passes=passes), 0) for solve in (complete, grouse))
        print(f"{passes:2} passes  PIMC {ours}  GROUSE {peer}")
    print(f"GROUSE at condition 1, 4 passes: {trial(partial(grouse, passes=4), 0, condition=1)}")
    for seed in range(5):
        print(f"seed {seed}  PIMC, ten passes: {trial(complete, seed)} (target 1e-6)")
