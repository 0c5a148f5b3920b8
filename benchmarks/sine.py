"""The paper's Fig. 2: a model of two sine waves fits a damped one. Name an image file to get the figure too."""

import sys

import numpy as np
from matplotlib.figure import Figure

import shapemc

TIMES = np.linspace(0, 6 * np.pi, 360, endpoint=False)
WAVES = np.stack([0.2 * np.sin(TIMES - 0.2), np.sin(TIMES)])
DAMPED = np.exp(-TIMES / 10) * np.sin(TIMES)
RING = np.c_[np.cos(TIMES / 3), np.sin(TIMES / 3)]  # the ends are neighbours, so patches wrap around

if __name__ == "__main__":
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(TIMES, WAVES.T, color="0.8")
    axes.plot(TIMES, DAMPED, "k", label="damped sine")
    for method in ("pca", "pimc"):
        model = shapemc.learn(WAVES, method=method, rank=10, positions=RING)
        fitted = model.project(DAMPED[:, None])[:, 0]
        errors = np.abs(fitted - DAMPED)
        inside = errors[(np.pi < TIMES) & (5 * np.pi > TIMES)]
        print(f"{method:4} {model.rank:2} modes  mean error {errors.mean():.3f}, from π to 5π {inside.mean():.3f}")
        axes.plot(TIMES, fitted, label=method)
    axes.legend()
    if len(sys.argv) > 1:
        figure.savefig(sys.argv[1])
