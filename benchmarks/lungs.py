"""The paper's Figs. 7 and 8 on right lungs, from the label maps on: python benchmarks/lungs.py [FOLDER]"""

import shapemc
from common import DATA
from paper import compared, print_table, save
from shapemc.report.charts import evaluation_charts
from shapemc.report.figures import chart_figure, modes_figure

CREDIT = "Data: LIDC-IDRI scans (Armato et al. 2011), lobe masks by Tang, Zhang and Xie (ISBI 2019), CC BY-NC-SA 4.0"
RIGHT_LOBES = [4, 5, 6, 516, 517, 518]

if __name__ == "__main__":
    cohort = shapemc.correspond(DATA / "lidc_lobe_masks", labels=RIGHT_LOBES)
    sizes = [3, 5, 10, 15, 20, 28]
    evaluation = compared(cohort, ["pimc", "local"], pca_rank=21, rank=41, sizes=sizes, draws=10, align="similarity")
    print_table(evaluation)
    completion, generalization, specificity, *_ = evaluation_charts(evaluation)
    save(chart_figure([generalization, specificity, completion]), "lungs.png", CREDIT)
    model = shapemc.learn(cohort.samples[:10], faces=cohort.domain.faces, method="pimc", rank=41, align="similarity")
    save(modes_figure(model), "lung_modes.png", CREDIT)
