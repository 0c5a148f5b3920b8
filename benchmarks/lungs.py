"""The paper's Figs. 7 and 8 on right lungs, from the label maps on: python benchmarks/lungs.py [FOLDER]"""

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

import shapemc
from common import DATA
from paper import chart_figure, compared, print_table, save
from shapemc.arrays import lengths
from shapemc.report.charts import evaluation_charts

CREDIT = "Data: LIDC-IDRI scans (Armato et al. 2011), lobe masks by Tang, Zhang and Xie (ISBI 2019), CC BY-NC-SA 4.0"
RIGHT_LOBES = [4, 5, 6, 516, 517, 518]
FORWARD_RIGHT = np.array([[0.8, -0.6, 0], [0, 0, 1], [-0.6, -0.8, 0]])  # the view's right, up and towards the eye


def modes_figure(model: shapemc.Model) -> Figure:
    """The mean and two modes, coloured by how far each point moves."""
    poses = {"Mean": [0.0]} | {f"Mode {k + 1}, {sd:+} SD": [0.0] * k + [sd] for k in (0, 1) for sd in (-2, 2)}
    shapes = {title: model.instance(pose) for title, pose in poses.items()}
    farthest = max(lengths(shape - model.mean).max() for shape in shapes.values())
    paint = ScalarMappable(Normalize(0, farthest), "YlOrRd")
    figure = Figure(figsize=(10.8, 3.4), layout="constrained")
    for axes, (title, shape) in zip(figure.subplots(1, 5, sharex=True, sharey=True), shapes.items(), strict=True):
        (mesh,) = model.domain.meshes(shape @ FORWARD_RIGHT.T)
        faces = mesh.faces[np.argsort(mesh.face_centres[:, 2])]  # the far ones first
        light = 0.45 + 0.55 * np.abs(mesh.point_normals[faces, 2]).mean(axis=1, keepdims=True)
        colours = paint.to_rgba(lengths(shape - model.mean)[faces].mean(axis=1))[:, :3] * light
        axes.add_collection(PolyCollection(list(mesh.points[faces, :2]), color=colours, linewidth=0.3))
        axes.set(title=title, aspect="equal")
        axes.autoscale()
        axes.set_axis_off()
    figure.colorbar(paint, ax=figure.axes, label="From the mean (mm)", shrink=0.7)
    return figure


if __name__ == "__main__":
    cohort = shapemc.correspond(DATA / "lidc_lobe_masks", labels=RIGHT_LOBES)
    sizes = [3, 5, 10, 15, 20, 28]
    evaluation = compared(cohort, ["pimc", "local"], pca_rank=21, rank=41, sizes=sizes, draws=10, align="similarity")
    print_table(evaluation)
    completion, generalization, specificity, *_ = evaluation_charts(evaluation)
    save(chart_figure([generalization, specificity, completion]), "lungs.png", CREDIT)
    model = shapemc.learn(cohort.samples[:10], faces=cohort.domain.faces, method="pimc", rank=41, align="similarity")
    save(modes_figure(model), "lung_modes.png", CREDIT)
