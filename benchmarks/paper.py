"""What the experiments of Ehrhardt, Wilms and Handels (ECCV 2016) share: the comparison with PCA, and its output."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import shapemc
from shapemc import Evaluation


def compare_with_pca(samples: Any, methods: Sequence[str], pca_rank: int, rank: int, **options: Any) -> Evaluation:
    """Return the evaluation of PCA and of the methods on the same draws. As in the paper, PCA has a lower rank."""
    pca = shapemc.evaluate(samples, methods="pca", rank=pca_rank, **options)
    others = shapemc.evaluate(samples, methods=methods, rank=rank, **options)
    return replace(others, scores=pca.scores + others.scores, tradeoff=pca.tradeoff + others.tradeoff)


def print_table(evaluation: Evaluation) -> None:
    """Print each method's generalization error, how much lower it is than that of PCA, and its specificity."""
    specificity_titles = [f"{method} specificity" for method in evaluation.methods]
    print("", "N", *evaluation.methods, *specificity_titles, "", sep=" | ")
    for size in evaluation.sizes:
        pca_error = evaluation.score("pca", size).generalization
        scores = [evaluation.score(method, size) for method in evaluation.methods]
        errors = [f"{score.generalization:.2f} ({1 - score.generalization / pca_error:.0%})" for score in scores]
        specificities = [f"{score.specificity:.1f}" for score in scores]
        print("", size, *errors, *specificities, "", sep=" | ")


def print_tradeoff(evaluation: Evaluation, specificity_levels: Sequence[float]) -> None:
    """Print each method's generalization error at the given specificities, interpolated on its trade-off curve."""
    for method in evaluation.methods:
        curve = [(point.specificity, point.generalization) for point in evaluation.tradeoff if point.method == method]
        specificities, generalizations = np.transpose(sorted(curve))
        errors = np.interp(specificity_levels, specificities, generalizations)
        print(f"{method}: generalization {errors.round(2).tolist()} at specificity {list(specificity_levels)}")


def save_figure(figure: Figure, name: str, credit: str) -> None:
    """Write the figure, with the credit for its data, into the folder on the command line or the current one."""
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path()
    folder.mkdir(parents=True, exist_ok=True)
    figure.supxlabel(credit, fontsize=7, color="0.4")
    figure.savefig(folder / name, dpi=90)
    print(f"Wrote {folder / name}")
