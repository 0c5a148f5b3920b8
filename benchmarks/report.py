"""The time of a default evaluation, and the time that it takes to write report.html and the size of that file."""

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

# The synthetic shapes are ellipsoids of about a lung's size, with smooth random waves on them.
SEMI_AXES = (50, 70, 110)  # mm
WAVE_AMPLITUDE = 4  # mm
SYNTHETIC_CASES = 10


def time_evaluations() -> None:
    lungs = np.load(DATA / "benchmarks" / "lungs.npz")
    for case_count in (10, 36):
        evaluate = partial(shapemc.evaluate, lungs["samples"][:case_count], faces=lungs["faces"])
        cpu_start = time.process_time()
        wall_seconds = seconds(evaluate, repeats=1)
        cpu_seconds = time.process_time() - cpu_start
        print(f"evaluating {case_count} lungs: {wall_seconds:.1f} s, {cpu_seconds:.1f} s of CPU")


def synthetic_model(point_count: int, random: np.random.Generator) -> shapemc.Model:
    sphere = unit_vectors(random.normal(size=(point_count, 3)))
    wave_vectors = random.normal(0, 2, (SYNTHETIC_CASES, 3, 3))
    shapes = sphere * SEMI_AXES + WAVE_AMPLITUDE * np.sin(sphere @ wave_vectors)
    return shapemc.learn(shapes, faces=ConvexHull(sphere).simplices)


def time_reports() -> None:
    random = np.random.default_rng(0)
    for point_count in (2_000, 50_000):
        model = synthetic_model(point_count, random)
        with TemporaryDirectory() as folder:
            path = Path(folder, "report.html")
            wall_seconds = seconds(partial(write_report, path, model))
            kilobytes = path.stat().st_size / 1e3
        print(f"report of {point_count:,} points and {model.rank} modes: {wall_seconds:.3f} s, {kilobytes:.0f} kB")


if __name__ == "__main__":
    time_evaluations()
    time_reports()
