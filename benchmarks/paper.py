"""What the paper's experiments share: the comparison with classical PCA, its tables, and saving figures."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import shapemc
from shapemc.analysis.evaluation import Evaluation


def compared(samples: Any, methods: Sequence[str], pca_rank: int, rank: int, **options: Any) -> Evaluation:
    """As in the paper, PCA gets a lower rank than the other methods. The draws are the same."""
    classical = shapemc.evaluate(samples, methods="pca", rank=pca_rank, **options)
    others = shapemc.evaluate(samples, methods=methods, rank=rank, **options)
    return replace(others, scores=classical.scores + others.scores, tradeoff=classical.tradeoff + others.tradeoff)


def print_table(evaluation: Evaluation) -> None:
    """Generalization, with its gain over PCA, and specificity."""
    print("", "N", *evaluation.methods, *(f"{method} specificity" for method in evaluation.methods), "", sep=" | ")
    for size in evaluation.sizes:
        row, pca = [evaluation.score(method, size) for method in evaluation.methods], evaluation.score("pca", size)
        gains = [f"{score.generalization:.2f} ({1 - score.generalization / pca.generalization:.0%})" for score in row]
        print("", size, *gains, *(f"{score.specificity:.1f}" for score in row), "", sep=" | ")


def print_tradeoff(evaluation: Evaluation, levels: Sequence[float]) -> None:
    for method in evaluation.methods:
        curve = [(p.specificity, p.generalization) for p in evaluation.tradeoff if p.method == method]
        specificities, generalizations = np.transpose(sorted(curve))
        errors = np.interp(levels, specificities, generalizations)
        print(f"{method}: generalization {errors.round(2).tolist()} at specificity {list(levels)}")


def save(figure: Figure, name: str, credit: str) -> None:
    """Into the folder named on the command line, by default the current one."""
    path = Path(*sys.argv[1:2], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.supxlabel(credit, fontsize=7, color="0.4")
    figure.savefig(path, dpi=90)
    print(f"Wrote {path}")
