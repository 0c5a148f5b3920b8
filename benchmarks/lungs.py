"""Figs. 7 and 8 of Ehrhardt, Wilms and Handels (ECCV 2016), on right lungs, starting from their label maps.

Usage: python benchmarks/lungs.py [FOLDER]
"""

import shapemc
from common import DATA
from paper import compare_with_pca, print_table, save_figure
from shapemc.report.charts import evaluation_charts
from shapemc.report.figures import chart_figure, modes_figure

CREDIT = "Data: LIDC-IDRI scans (Armato et al. 2011), lobe masks by Tang, Zhang and Xie (ISBI 2019), CC BY-NC-SA 4.0"
RIGHT_LOBE_LABELS = [4, 5, 6, 516, 517, 518]

# The paper's ranks for the lungs.
PCA_RANK = 21
RANK = 41

TRAINING_SIZES = [3, 5, 10, 15, 20, 28]
DRAWS = 10


def main() -> None:
    cohort = shapemc.correspond(DATA / "lidc_lobe_masks", labels=RIGHT_LOBE_LABELS)
    evaluation = compare_with_pca(
        cohort, ["pimc", "local"], pca_rank=PCA_RANK, rank=RANK, sizes=TRAINING_SIZES, draws=DRAWS, align="similarity"
    )
    print_table(evaluation)
    completion, generalization, specificity, *_ = evaluation_charts(evaluation)
    save_figure(chart_figure([generalization, specificity, completion]), "lungs.png", CREDIT)

    model = shapemc.learn(cohort.samples[:10], faces=cohort.domain.faces, method="pimc", rank=RANK, align="similarity")
    save_figure(modes_figure(model), "lung_modes.png", CREDIT)


if __name__ == "__main__":
    main()
