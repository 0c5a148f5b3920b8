"""Figs. 6 and 7 of Ehrhardt, Wilms and Handels (ECCV 2016), on the IMM faces.

Usage: python benchmarks/faces.py [FOLDER]
"""

from dataclasses import replace

import numpy as np

from common import DATA
from paper import compare_with_pca, print_table, print_tradeoff, save_figure
from shapemc.report.charts import evaluation_charts
from shapemc.report.figures import chart_figure

CREDIT = "Data: IMM face database (Nordstrøm, Larsen, Sierakowski and Stegmann, DTU 2004)"

# The paper's ranks for the faces.
PCA_RANK = 13
RANK = 23

TRAINING_SIZES = [3, 5, 7, 10, 13, 20, 30]
DRAWS = 60
SPECIFICITY_LEVELS = [3.5, 4, 5]  # in pixels


def main() -> None:
    data = np.load(DATA / "benchmarks" / "faces.npz")
    evaluation = compare_with_pca(
        data["samples"],
        ["fem", "pimc", "local"],
        pca_rank=PCA_RANK,
        rank=RANK,
        sizes=TRAINING_SIZES,
        draws=DRAWS,
        align="similarity",
        parts=data["parts"],
    )
    print_table(evaluation)
    print_tradeoff(evaluation, SPECIFICITY_LEVELS)

    _, generalization, specificity, _, tradeoff = evaluation_charts(replace(evaluation, unit="pixels"))
    tradeoff = replace(tradeoff, title="Ten training cases")
    save_figure(chart_figure([tradeoff, generalization, specificity]), "faces.png", CREDIT)


if __name__ == "__main__":
    main()
