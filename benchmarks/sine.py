"""Fig. 2 of Ehrhardt, Wilms and Handels (ECCV 2016): a model of two sine waves is fitted to a damped one.

Usage: python benchmarks/sine.py [FIGURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import shapemc

TIMES = np.linspace(0, 6 * np.pi, 360, endpoint=False)
TRAINING_WAVES = np.stack([0.2 * np.sin(TIMES - 0.2), np.sin(TIMES)])
DAMPED_WAVE = np.exp(-TIMES / 10) * np.sin(TIMES)
POSITIONS = np.c_[np.cos(TIMES / 3), np.sin(TIMES / 3)]  # They lie on a circle, so a part can span both ends.
RANK = 10


def main() -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(TIMES, TRAINING_WAVES.T, color="0.8")
    axes.plot(TIMES, DAMPED_WAVE, "k", label="damped sine")
    is_interior = (np.pi < TIMES) & (5 * np.pi > TIMES)
    for method in ("pca", "pimc"):
        model = shapemc.learn(TRAINING_WAVES, method=method, rank=RANK, positions=POSITIONS)
        fitted = model.project(DAMPED_WAVE[:, None])[:, 0]
        errors = np.abs(fitted - DAMPED_WAVE)
        interior_error = errors[is_interior].mean()
        print(f"{method:4} {model.rank:2} modes  mean error {errors.mean():.3f}, from π to 5π {interior_error:.3f}")
        axes.plot(TIMES, fitted, label=method)
    axes.legend()
    if len(sys.argv) > 1:
        figure.savefig(sys.argv[1])


if __name__ == "__main__":
    main()
