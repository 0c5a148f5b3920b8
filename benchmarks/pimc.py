"""The patch-based model against PCA on the faces and the lungs, and its time. No run has a batch refinement."""

from functools import partial
from typing import Any

import numpy as np

import shapemc
from common import DATA, scorer, seconds

few_samples = scorer("few_samples")


def load(name: str) -> tuple[Any, Any]:
    """A set's samples, and `learn` with its layout and fixed rank."""
    data = np.load(DATA / "benchmarks" / f"{name}.npz")
    layout = {key: data[key] for key in ("faces", "parts") if key in data}
    return data["samples"].astype(float), partial(shapemc.learn, rank=int(data["rank"]), align="none", **layout)


def gain(name: str, size: int, draws: int) -> float:
    """Print the generalization errors, and return the share of PCA's error that PIMC saves."""
    samples, learn = load(name)
    options = ({"method": "pca"}, {"method": "pimc"}, {"method": "pimc", "sparsity": 1.0})
    errors = [
        [few_samples.generalization(learn(train, **option), test) for option in options]
        for train, test in few_samples.draws(samples, size, draws)
    ]
    pca, pimc, dense = np.mean(errors, axis=0)
    print(
        f"{name} N={size:<2}  PCA {pca:.2f}  PIMC {pimc:.2f} ({1 - pimc / pca:.1%} better)  nothing hidden {dense:.2f}"
    )
    return float(1 - pimc / pca)


def cropped(draws: int) -> None:
    """Ten lungs: all whole, five without the lowest quarter of their height, and those five left out."""
    samples, learn = load("lungs")
    heights = samples.mean(axis=0)[:, 2]
    errors = []
    for train, test in few_samples.draws(samples, 10, draws):
        cut = train.copy()
        cut[:5, heights < heights.min() + np.ptp(heights) / 4] = np.nan
        errors.append([few_samples.generalization(learn(x, method="pimc"), test) for x in (train, cut, train[5:])])
    print("lungs N=10  whole {:.2f}  five cropped {:.2f}  five left out {:.2f}".format(*np.mean(errors, axis=0)))


if __name__ == "__main__":
    gains = [gain("faces", size, draws=60) for size in (3, 5, 10, 20)]
    print(f"faces: {np.mean(gains[:3]):.1%} over N = 3, 5, 10 (target 20%); {gains[3]:.1%} at N = 20 (target 10%)")
    lung_gain = gain("lungs", 10, draws=6)
    lungs, learn_lungs = load("lungs")
    time = seconds(partial(learn_lungs, lungs[:10], method="pimc"))
    print(f"lungs: {lung_gain:.1%} (target 15%) in {time:.2f} s, sphere map included (target 1.2 s)")
    cropped(draws=6)
