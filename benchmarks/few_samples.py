"""The accuracy and the speed of models that are learned from few cases.

Usage: python benchmarks/few_samples.py COMMAND

tables [METHOD...]   the scores on four data sets, beside the recorded scores of other programs
motion [METHOD...]   the error at expert landmarks, predicted from one and from 20 known points
budget               where the error from 20 known points comes from
cropped              the error from lungs whose scans miss the lowest quarter
noise                the model's noise, divided by the variance that new cases have outside the modes
crossings [FILE]     how many random lungs intersect themselves; FILE is an .npz file with shapes and faces
scaling              time and memory against the numbers of points and cases
"""

import json
import sys
import tracemalloc
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import process_time

import numpy as np

import shapemc
from common import DATA, scorer, seconds
from shapemc.arrays import Floats
from shapemc.geometry.mesh_repair import self_intersecting_faces

DATA_SETS = DATA / "benchmarks"

# The synthetic fields that `scaling` times, as (points, cases, rank). A rank of None is the default rank.
SCALING_SIZES = [(2_000, 10, None), (20_000, 10, None), (200_000, 10, None), (2_000, 500, None), (1_000_000, 10, 40)]


def main() -> None:
    functions: list[Callable[..., None]] = [tables, motion, budget, cropped, noise, crossings, scaling]
    commands = {function.__name__: function for function in functions}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])


def tables(*methods: str) -> None:
    """Print the scores of the methods on each data set and training size, after the recorded ones of other programs."""
    shape_scorer = scorer("few_samples")
    print("| set | N | method | generalization | completion | realism | spread |")
    for name in ("lungs", "faces", "tidal_motion", "deep_motion"):
        data = np.load(DATA_SETS / f"{name}.npz")
        samples = data["samples"].astype(float)
        recorded_scores = json.loads((DATA_SETS / f"{name}.json").read_text())
        for size, rows in recorded_scores.items():
            for method in methods or ["local"]:
                learn = shape_scorer.project_learner(data, method)
                rows[f"**{method}**"] = shape_scorer.score(learn, samples, int(data["rank"]), int(size))
            for method, scores in rows.items():
                cells = [f"{score:.2f}" for score in scores.values()]
                print("", name, size, method, *cells, "", sep=" | ")


def motion(*methods: str) -> None:
    """Print each method's leave-one-out error at the expert landmarks of DIR-Lab."""
    data = np.load(DATA_SETS / "tidal_motion.npz")
    for method in methods or ["local"]:
        learn = scorer("few_samples").project_learner(data, method)
        from_one_point, from_twenty_points = scorer("motion").leave_one_out(learn, data)
        print(f"{method}: {from_one_point:.2f} mm from one point, {from_twenty_points:.2f} mm from 20")


def budget() -> None:
    """Print the error of `motion` from 20 points with one thing changed at a time. These are diagnoses, not methods."""
    motion_scorer = scorer("motion")
    data = np.load(DATA_SETS / "tidal_motion.npz")
    fields = data["samples"].astype(float)
    learn = scorer("few_samples").project_learner(data, "local")
    models = [learn(np.delete(fields, case, axis=0), None) for case in range(len(fields))]

    def error_with(case_models: Iterable[shapemc.Model]) -> float:
        remaining = iter(case_models)  # The scorer leaves the cases out in their order.
        _, from_twenty_points = motion_scorer.leave_one_out(lambda *_: next(remaining), data)
        return float(from_twenty_points)

    oracle_models = (
        replace(model, mean=field, variances=np.zeros(model.rank)) for model, field in zip(models, fields, strict=True)
    )
    print(f"the patient's own whole field: {error_with(oracle_models):.2f} mm")

    _, high_rank_error = motion_scorer.leave_one_out(lambda cases, _: learn(cases, 700), data)
    print(f"700 modes: {high_rank_error:.2f} mm")

    # The scorer's noise is fixed. Only its ratio to the variances matters, so the variances are scaled instead.
    for noise_variance in (motion_scorer.NOISE, 1.2, 1.0, 0.75, 0.3):
        scale = motion_scorer.NOISE / noise_variance
        scaled_models = (replace(model, variances=scale * model.variances) for model in models)
        print(f"known points taken to err by {noise_variance} mm²: {error_with(scaled_models):.2f} mm")


def cropped() -> None:
    """Print the error from ten whole lungs, with five of them lacking their lowest quarter, and without those five."""
    shape_scorer = scorer("few_samples")
    data = np.load(DATA_SETS / "lungs.npz")
    learn = partial(shapemc.learn, rank=int(data["rank"]), align="none")
    errors = []
    for training, test in shape_scorer.draws(data["samples"].astype(float), 10):
        incomplete = training.copy()
        for lung in incomplete[:5]:
            heights = lung[:, 2]
            lung[heights < heights.min() + np.ptp(heights) / 4] = np.nan
        models = [learn(training), learn(incomplete), learn(training[5:])]
        errors.append([shape_scorer.generalization(model, test) for model in models])
    whole, five_cut, five_dropped = np.mean(errors, axis=0)
    print(f"generalization: ten whole {whole:.2f} mm, five of them cut {five_cut:.2f}, five dropped {five_dropped:.2f}")


def noise() -> None:
    """Print the noise of models of five cases, divided by the variance that new cases have outside the modes."""
    shape_scorer = scorer("few_samples")
    for name in ("lungs", "tidal_motion", "deep_motion"):
        data = np.load(DATA_SETS / f"{name}.npz")
        learn = shape_scorer.project_learner(data, "local")
        ratios = []
        for training, test in shape_scorer.draws(data["samples"].astype(float), 5):
            default_model = learn(training, None)
            models = [default_model, default_model.truncate(int(data["rank"]))]
            ratios.append([model.noise / np.mean((model.project(test) - test) ** 2) for model in models])
        default_ratio, fixed_ratio = np.mean(ratios, axis=0)
        print(f"{name}: {default_ratio:.2f} at the default rank, {fixed_ratio:.2f} at the fixed rank")


def crossings(path: str = str(DATA_SETS / "lungs.npz")) -> None:
    """Print how many of 200 random instances intersect themselves, for three training sizes."""
    data = np.load(path)
    shapes = data["shapes" if "shapes" in data else "samples"].astype(float)
    faces = data["faces"]
    for size in (5, 10, len(shapes)):
        instances = []
        for seed in range(4):
            training = np.random.default_rng(seed).permutation(shapes)[:size]
            instances.extend(shapemc.learn(training).sample(50, seed=seed))
        face_fractions = np.array([self_intersecting_faces(shapemc.Mesh(points, faces)).mean() for points in instances])
        any_face = np.mean(face_fractions > 0)
        many_faces = np.mean(face_fractions > 0.01)
        print(f"N = {size}: {any_face:.1%} intersect themselves, {many_faces:.1%} in over 1% of faces")


def scaling() -> None:
    """Print the time to learn from ten real lungs, and the time and memory for synthetic fields of several sizes."""
    lungs = np.load(DATA_SETS / "lungs.npz")["samples"][:10].astype(float)
    wall_time, cpu_time = wall_and_cpu_time(partial(shapemc.learn, lungs), repeats=9)
    print(f"ten lungs of 2,000 points: {wall_time:.3f} s, {cpu_time:.3f} s of CPU")

    print("| points | cases | rank | s | s of CPU | peak MB, without the input |")
    for points, cases, rank in SCALING_SIZES:
        positions, fields = synthetic_fields(points, cases)
        learn = partial(shapemc.learn, fields, positions=positions, rank=rank)
        wall_time, cpu_time = wall_and_cpu_time(learn, repeats=3 if points < 100_000 else 1)
        tracemalloc.start()  # Tracing slows the code, so the memory is measured in a separate run.
        modes = learn().rank
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"| {points:,} | {cases} | {modes} | {wall_time:.2f} | {cpu_time:.2f} | {peak_bytes / 1e6:.0f} |")


def wall_and_cpu_time(work: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Return the best wall time and the mean CPU time of some runs, in seconds."""
    start = process_time()
    wall_time = seconds(work, repeats)
    return wall_time, (process_time() - start) / repeats


def synthetic_fields(points: int, cases: int) -> tuple[Floats, Floats]:
    """Return (points, 3) random positions in a cube, and (cases, points, 3) random plane waves at them."""
    rng = np.random.default_rng(0)
    positions = rng.uniform(-1, 1, (points, 3))
    frequencies = rng.normal(0, 2, (cases, 3, 3))
    phases = rng.normal(size=(cases, 1, 3))
    return positions, np.sin(positions @ frequencies + phases)


if __name__ == "__main__":
    main()
