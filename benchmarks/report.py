"""The time of a default evaluation, and the time and size of report.html."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.spatial import ConvexHull

import shapemc
from common import DATA, seconds
from shapemc.arrays import unit_vectors
from shapemc.report.page import write_report

if __name__ == "__main__":
    lungs = np.load(DATA / "benchmarks" / "lungs.npz")
    for cases in (10, 36):
        start = time.process_time()
        wall = seconds(partial(shapemc.evaluate, lungs["samples"][:cases], faces=lungs["faces"]), 1)
        print(f"evaluating {cases} lungs: {wall:.1f} s, {time.process_time() - start:.1f} s of CPU")
    rng = np.random.default_rng(0)
    for points in (2_000, 50_000):
        sphere = unit_vectors(rng.normal(size=(points, 3)))
        shapes = sphere * [50, 70, 110] + 4 * np.sin(sphere @ rng.normal(0, 2, (10, 3, 3)))
        model = shapemc.learn(shapes, faces=ConvexHull(sphere).simplices)
        with TemporaryDirectory() as folder:
            path = Path(folder, "report.html")
            wall = seconds(partial(write_report, path, model))
            print(
                f"report of {points:,} points and {model.rank} modes: {wall:.3f} s, {path.stat().st_size / 1e3:.0f} kB"
            )
