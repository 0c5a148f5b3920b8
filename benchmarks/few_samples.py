"""Accuracy and speed of models from few cases.

python benchmarks/few_samples.py tables [METHOD...]   the four sets, beside the recorded peers
python benchmarks/few_samples.py motion [METHOD...]   expert landmarks from one and from 20 known points
python benchmarks/few_samples.py budget               where the error from 20 known points comes from
python benchmarks/few_samples.py cropped              lungs whose scans miss the lowest quarter
python benchmarks/few_samples.py noise                the stated noise over what new cases have outside the modes
python benchmarks/few_samples.py crossings [FILE]     random lungs that cut themselves; FILE holds shapes and faces
python benchmarks/few_samples.py scaling              time and memory against points and cases
"""

import json
import sys
import tracemalloc
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np

import shapemc
from common import DATA, scorer, seconds
from shapemc.arrays import Floats
from shapemc.geometry.mesh_repair import self_intersecting_faces

SETS = DATA / "benchmarks"


def tables(*methods: str) -> None:
    check = scorer("few_samples")
    print("| set | N | method | generalization | completion | realism | spread |")
    for name in ("lungs", "faces", "tidal_motion", "deep_motion"):
        data = np.load(SETS / f"{name}.npz")
        for size, rows in json.loads((SETS / f"{name}.json").read_text()).items():
            for method in methods or ["local"]:
                learner, samples = check.project_learner(data, method), data["samples"].astype(float)
                rows[f"**{method}**"] = check.score(learner, samples, int(data["rank"]), int(size))
            for method, scores in rows.items():
                print("", name, size, method, *(f"{score:.2f}" for score in scores.values()), "", sep=" | ")


def motion(*methods: str) -> None:
    check, fields = scorer("few_samples"), np.load(SETS / "tidal_motion.npz")
    for method in methods or ["local"]:
        one, twenty = scorer("motion").leave_one_out(check.project_learner(fields, method), fields)
        print(f"{method}: {one:.2f} mm from one point, {twenty:.2f} mm from 20")


def budget() -> None:
    """Diagnoses, not methods: each changes one thing in `motion`'s experiment."""
    check, fields = scorer("motion"), np.load(SETS / "tidal_motion.npz")
    samples, learn = fields["samples"].astype(float), scorer("few_samples").project_learner(fields, "local")
    models = [learn(np.delete(samples, case, axis=0), None) for case in range(len(samples))]

    def error(each: Iterable[shapemc.Model]) -> float:
        following = iter(each)  # the scorer leaves the cases out in order
        return float(check.leave_one_out(lambda *_: next(following), fields)[1])

    own = (
        replace(model, mean=field, variances=0 * model.variances) for model, field in zip(models, samples, strict=True)
    )
    print(f"the patient's own whole field: {error(own):.2f} mm")
    print(f"700 modes: {check.leave_one_out(lambda cases, _: learn(cases, 700), fields)[1]:.2f} mm")
    for noise in (check.NOISE, 1.2, 1.0, 0.75, 0.3):  # only the ratio of noise and variances counts
        wider = (replace(model, variances=model.variances * check.NOISE / noise) for model in models)
        print(f"known points taken to err by {noise} mm²: {error(wider):.2f} mm")


def cropped() -> None:
    check, lungs = scorer("few_samples"), np.load(SETS / "lungs.npz")
    errors = []
    for train, test in check.draws(lungs["samples"].astype(float), 10):
        cut = train.copy()
        for lung in cut[:5]:
            lung[lung[:, 2] < lung[:, 2].min() + np.ptp(lung[:, 2]) / 4] = np.nan
        models = (shapemc.learn(cases, rank=int(lungs["rank"]), align="none") for cases in (train, cut, train[5:]))
        errors.append([check.generalization(model, test) for model in models])
    print(
        "generalization: ten whole {:.2f} mm, five of them cut {:.2f}, five dropped {:.2f}".format(*np.mean(errors, 0))
    )


def noise() -> None:
    check = scorer("few_samples")
    for name in ("lungs", "tidal_motion", "deep_motion"):
        data, ratios = np.load(SETS / f"{name}.npz"), []
        for train, test in check.draws(data["samples"].astype(float), 5):
            full = check.project_learner(data, "local")(train, None)
            models = (full, full.truncate(int(data["rank"])))
            ratios.append([model.noise / np.mean((model.project(test) - test) ** 2) for model in models])
        print("{}: {:.2f} at the default rank, {:.2f} at the fixed rank".format(name, *np.mean(ratios, axis=0)))


def crossings(path: str = str(SETS / "lungs.npz")) -> None:
    data = np.load(Path(path))
    shapes, faces = data["shapes" if "shapes" in data else "samples"].astype(float), data["faces"]
    for size in (5, 10, len(shapes)):
        draws = (np.random.default_rng(seed).permutation(shapes)[:size] for seed in range(4))
        instances = [x for seed, cases in enumerate(draws) for x in shapemc.learn(cases).sample(50, seed=seed)]
        shares = np.array([self_intersecting_faces(shapemc.Mesh(points, faces)).mean() for points in instances])
        print(f"N = {size}: {np.mean(shares > 0):.1%} cut themselves, {np.mean(shares > 0.01):.1%} in over 1% of faces")


def scaling() -> None:
    lungs = np.load(SETS / "lungs.npz")["samples"][:10].astype(float)
    print("ten lungs of 2,000 points: {:.3f} s, {:.3f} s of CPU".format(*_timed(lambda: shapemc.learn(lungs), 9)))
    print("| points | cases | rank | s | s of CPU | peak MB, without the input |")
    sizes = [(2_000, 10, None), (20_000, 10, None), (200_000, 10, None), (2_000, 500, None), (1_000_000, 10, 40)]
    for points, cases, rank in sizes:
        sites, fields = _fields(points, cases)
        work = partial(shapemc.learn, fields, positions=sites, rank=rank)
        wall, cpu = _timed(work, 3 if points < 100_000 else 1)
        tracemalloc.start()
        modes, peak = work().rank, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| {points:,} | {cases} | {modes} | {wall:.2f} | {cpu:.2f} | {peak / 1e6:.0f} |")


def _timed(work: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The best wall time and the mean CPU time."""
    start = process_time()
    return seconds(work, repeats), (process_time() - start) / repeats


def _fields(points: int, cases: int) -> tuple[Floats, Floats]:
    """Sites in a cube, and synthetic (cases, points, 3) waves on them."""
    rng = np.random.default_rng(0)
    sites = rng.uniform(-1, 1, (points, 3))
    return sites, np.sin(sites @ rng.normal(0, 2, (cases, 3, 3)) + rng.normal(size=(cases, 1, 3)))


if __name__ == "__main__":
    commands: dict[str, Any] = {
        job.__name__: job for job in (tables, motion, budget, cropped, noise, crossings, scaling)
    }
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
