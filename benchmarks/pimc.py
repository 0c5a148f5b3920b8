"""The generalization error of the patch-based model and of PCA on the faces and the lungs, and the time to learn it.

Usage: python benchmarks/pimc.py
"""

from collections.abc import Callable
from functools import partial

import numpy as np

import shapemc
from common import DATA, scorer, seconds
from shapemc.arrays import Floats

FACE_DRAWS = 60
LUNG_DRAWS = 6

few_samples = scorer("few_samples")


def main() -> None:
    few_face_gains = [compare_with_pca("faces", size, FACE_DRAWS) for size in (3, 5, 10)]
    many_face_gain = compare_with_pca("faces", 20, FACE_DRAWS)
    print(
        f"faces: {np.mean(few_face_gains):.1%} over N = 3, 5, 10 (target 20%); "
        f"{many_face_gain:.1%} at N = 20 (target 10%)"
    )

    lung_gain = compare_with_pca("lungs", 10, LUNG_DRAWS)
    lungs, learn = load_data_set("lungs")
    elapsed = seconds(partial(learn, lungs[:10], method="pimc"))
    print(f"lungs: {lung_gain:.1%} (target 15%) in {elapsed:.2f} s, sphere map included (target 1.2 s)")
    compare_cropped_lungs()


def load_data_set(name: str) -> tuple[Floats, Callable[..., shapemc.Model]]:
    """Return the aligned samples of a data set, and `learn` with the faces, the parts and the rank of that set."""
    data = np.load(DATA / "benchmarks" / f"{name}.npz")
    domain = {key: data[key] for key in ("faces", "parts") if key in data}
    return data["samples"].astype(float), partial(shapemc.learn, rank=int(data["rank"]), align="none", **domain)


def compare_with_pca(name: str, size: int, draws: int) -> float:
    """Print the generalization errors with `size` training cases, and return by what fraction PIMC's is lower."""
    samples, learn = load_data_set(name)
    errors = []
    for training, test in few_samples.draws(samples, size, draws):
        models = [
            learn(training, method="pca"),
            learn(training, method="pimc"),
            learn(training, method="pimc", sparsity=1.0),
        ]
        errors.append([few_samples.generalization(model, test) for model in models])
    pca, pimc, dense_pimc = np.mean(errors, axis=0)
    gain = float(1 - pimc / pca)
    print(f"{name} N={size:<2}  PCA {pca:.2f}  PIMC {pimc:.2f} ({gain:.1%} better)  nothing hidden {dense_pimc:.2f}")
    return gain


def compare_cropped_lungs() -> None:
    """Print the error from ten whole lungs, with five of them lacking their lowest quarter, and without those five."""
    samples, learn = load_data_set("lungs")
    heights = samples.mean(axis=0)[:, 2]
    in_lowest_quarter = heights < heights.min() + np.ptp(heights) / 4
    errors = []
    for training, test in few_samples.draws(samples, 10, LUNG_DRAWS):
        cropped = training.copy()
        cropped[:5, in_lowest_quarter] = np.nan
        models = [learn(cases, method="pimc") for cases in (training, cropped, training[5:])]
        errors.append([few_samples.generalization(model, test) for model in models])
    whole, five_cropped, five_left_out = np.mean(errors, axis=0)
    print(f"lungs N=10  whole {whole:.2f}  five cropped {five_cropped:.2f}  five left out {five_left_out:.2f}")


if __name__ == "__main__":
    main()
