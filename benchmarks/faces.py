"""The paper's Figs. 6 and 7 on the IMM faces: python benchmarks/faces.py [FOLDER]"""

from dataclasses import replace

import numpy as np

from common import DATA
from paper import compared, print_table, print_tradeoff, save
from shapemc.report.charts import evaluation_charts
from shapemc.report.figures import chart_figure

CREDIT = "Data: IMM face database (Nordstrøm, Larsen, Sierakowski and Stegmann, DTU 2004)"

if __name__ == "__main__":
    data = np.load(DATA / "benchmarks" / "faces.npz")
    evaluation = compared(
        data["samples"],
        ["fem", "pimc", "local"],
        pca_rank=13,
        rank=23,
        sizes=[3, 5, 7, 10, 13, 20, 30],
        draws=60,
        align="similarity",
        parts=data["parts"],
    )
    print_table(evaluation)
    print_tradeoff(evaluation, [3.5, 4, 5])
    _, generalization, specificity, _, tradeoff = evaluation_charts(replace(evaluation, unit="pixels"))
    save(
        chart_figure([replace(tradeoff, title="Ten training cases"), generalization, specificity]), "faces.png", CREDIT
    )
