"""Figures for publication, drawn by matplotlib, which needs no display and no OpenGL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shapemc.analysis.evaluation import unit_of
from shapemc.arrays import Floats, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model
from shapemc.report.charts import Chart, Series
from shapemc.report.display_geometry import DisplayGeometry, display_geometry

_MOST_POINTS = 6000
_COLUMNS = 3
# Rows: the picture's right, its up, and towards the eye, in LPS.
_FROM_FRONT = np.array([[0.94, -0.34, 0], [0, 0, 1], [-0.34, -0.94, 0]])  # and 20° to the patient's right
_AS_IMAGE = np.diag([1.0, -1, -1])


def chart_figure(charts: Sequence[Chart]) -> Figure:
    """The charts side by side, three to a row.

    Example:
        >>> chart_figure(evaluation_charts(evaluation)[:2]).savefig("curves.pdf")
    """
    columns, rows = min(len(charts), _COLUMNS), -(-len(charts) // _COLUMNS)
    figure = Figure(figsize=(3.6 * columns, 3.3 * rows), layout="constrained")
    for number, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, number, title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
        for series in chart.series:
            _plot(axes, series)
        if all(isinstance(x, int) for series in chart.series for x in series.x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return figure


def modes_figure(model: Model, modes: int = 3, deviations: float = 2.0) -> Figure:
    """Each leading mode at ± `deviations`, coloured by the change from the mean, which stands beside them.

    Example:
        >>> modes_figure(model, modes=2).savefig("modes.png", dpi=300)
    """
    scene, unit = display_geometry(model, modes, _MOST_POINTS), unit_of(model.domain, model.mean.shape[1])
    paint = ScalarMappable(Normalize(0, deviations * lengths(scene.modes).max()), "YlOrRd")
    figure = Figure(figsize=(2.4 * len(scene.modes) + 3.4, 5.6), layout="constrained")
    grid = figure.add_gridspec(4, len(scene.modes) + 1)
    first = figure.add_subplot(grid[1:3, 0], title="Mean")  # as large as the others
    _draw(first, scene, np.zeros_like(scene.points), paint)
    for mode, (change, share) in enumerate(zip(scene.modes, 100 * model.shares, strict=False), 1):
        for row, (sign, amount) in enumerate((("−", -deviations), ("+", deviations))):
            title = f"Mode {mode} ({share:.0f}%), {sign}{deviations:g} SD"
            axes = figure.add_subplot(grid[2 * row : 2 * row + 2, mode], title=title, sharex=first, sharey=first)
            _draw(axes, scene, amount * change, paint)
    figure.colorbar(paint, ax=figure.axes, label="From the mean" + (f" ({unit})" if unit else ""), shrink=0.6)
    return figure


def _plot(axes: Any, series: Series) -> None:
    if series.kind == "bars":
        axes.bar(series.x, series.y, color=series.colour, label=series.name)
    else:
        marks = "o" if series.kind == "dots" else ".-"
        axes.errorbar(series.x, series.y, series.errors or None, fmt=marks, color=series.colour, label=series.name)


def _draw(axes: Any, scene: DisplayGeometry, change: Floats, paint: ScalarMappable) -> None:
    """The far parts first, as a painter does."""
    points = (scene.points + scene.moves * change) @ (_AS_IMAGE if scene.is_flat else _FROM_FRONT).T
    amounts = lengths(change)
    if len(scene.faces):
        mesh = Mesh(points, scene.faces)
        faces = scene.faces[np.argsort(mesh.face_centres[:, 2])]
        light = 0.45 + 0.55 * np.abs(mesh.point_normals[faces, 2]).mean(axis=1, keepdims=True)
        colours = paint.to_rgba(amounts[faces].mean(axis=1))[:, :3] * light
        axes.add_collection(PolyCollection(points[faces, :2], color=colours, linewidth=0.3, rasterized=True))
    else:
        order = np.argsort(points[:, 2])
        axes.add_collection(LineCollection(points[scene.lines, :2], color="0.3", linewidth=1, zorder=0))
        colours = paint.to_rgba(amounts[order])[:, :3] * 0.9  # so that the palest show on white
        axes.scatter(*points[order, :2].T, s=12, c=colours, linewidths=0, rasterized=len(points) > 500)
    axes.set(aspect="equal")
    axes.autoscale()
    axes.set_axis_off()
