"""Figures for publication. matplotlib draws them, so they need no display and no OpenGL."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shapemc.analysis.evaluation import length_unit
from shapemc.arrays import Floats, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath
from shapemc.io.models import load
from shapemc.models.model import Model
from shapemc.report.charts import Chart, Series, with_unit
from shapemc.report.display_geometry import MAX_DISPLAY_POINTS, DisplayGeometry, display_geometry

# The layout. Lengths are in inches.
CHARTS_PER_ROW = 3
CHART_WIDTH = 3.6
CHART_HEIGHT = 3.3
MODE_WIDTH = 2.4
MEAN_AND_COLOUR_BAR_WIDTH = 3.4
MODES_HEIGHT = 5.6

# The rows of a view are the picture's right, the picture's up, and the direction towards the viewer, in LPS.
FRONT_VIEW = np.array([[0.94, -0.34, 0], [0, 0, 1], [-0.34, -0.94, 0]])  # From 20° to the patient's right.
IMAGE_VIEW = np.diag([1.0, -1, -1])

AMBIENT_LIGHT = 0.45  # The brightness of a face that is seen edge on. One that faces the viewer has 1.
DOT_BRIGHTNESS = 0.9  # Dots are darkened, so that the palest ones show on white.
MAX_VECTOR_DOTS = 500  # More dots are saved as pixels, which keeps a PDF or SVG file small.


def chart_figure(charts: Sequence[Chart]) -> Figure:
    """Return a figure with the charts side by side, three in each row.

    Example:
        >>> chart_figure(evaluation_charts(evaluation)[:2]).savefig("curves.pdf")
    """
    column_count = min(len(charts), CHARTS_PER_ROW)
    row_count = math.ceil(len(charts) / CHARTS_PER_ROW)
    figure = Figure(figsize=(CHART_WIDTH * column_count, CHART_HEIGHT * row_count), layout="constrained")
    for number, chart in enumerate(charts, 1):
        axes = figure.add_subplot(row_count, column_count, number)
        axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
        for series in chart.series:
            _plot_series(axes, series)
        x_values = [x for series in chart.series for x in series.x]
        if all(isinstance(x, int) for x in x_values):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return figure


def modes_figure(model: Model | FilePath, modes: int = 3, deviations: float = 2.0) -> Figure:
    """Return a figure of the mean and of both ends of each leading mode, coloured by the distance from the mean.

    Args:
        model: A model, or its path.
        modes: The number of modes to draw.
        deviations: How far each mode is moved in each direction, in standard deviations.

    Example:
        >>> modes_figure("out", modes=2).savefig("modes.png", dpi=300)
    """
    model = load(model)
    geometry = display_geometry(model, modes, MAX_DISPLAY_POINTS)
    mode_count = len(geometry.modes)
    colour_scale = ScalarMappable(Normalize(0, deviations * lengths(geometry.modes).max()), "YlOrRd")
    figure = Figure(figsize=(MODE_WIDTH * mode_count + MEAN_AND_COLOUR_BAR_WIDTH, MODES_HEIGHT), layout="constrained")

    # Each picture spans two of four rows, so that the mean is as large as the others and lies halfway between them.
    grid = figure.add_gridspec(4, mode_count + 1)
    mean_axes = figure.add_subplot(grid[1:3, 0], title="Mean")
    _draw_shape(mean_axes, geometry, np.zeros_like(geometry.points), colour_scale)
    for index, mode in enumerate(geometry.modes):
        for rows, sign, coefficient in ((slice(0, 2), "−", -deviations), (slice(2, 4), "+", deviations)):
            title = f"Mode {index + 1} ({100 * model.shares[index]:.0f}%), {sign}{deviations:g} SD"
            axes = figure.add_subplot(grid[rows, index + 1], title=title, sharex=mean_axes, sharey=mean_axes)
            _draw_shape(axes, geometry, coefficient * mode, colour_scale)

    label = with_unit("From the mean", length_unit(model.domain, model.mean.shape[1]))
    figure.colorbar(colour_scale, ax=figure.axes, label=label, shrink=0.6)
    return figure


def _plot_series(axes: Any, series: Series) -> None:
    if series.kind == "bars":
        axes.bar(series.x, series.y, color=series.colour, label=series.name)
    else:
        style = "o" if series.kind == "dots" else ".-"
        axes.errorbar(series.x, series.y, series.errors or None, fmt=style, color=series.colour, label=series.name)


def _draw_shape(axes: Any, geometry: DisplayGeometry, change: Floats, colour_scale: ScalarMappable) -> None:
    """Draw the mean plus an (n, 3) change. Far parts are drawn first, so near ones hide them (painter's algorithm)."""
    points = geometry.points + change if geometry.moves else geometry.points
    view = IMAGE_VIEW if geometry.is_flat else FRONT_VIEW
    points = points @ view.T  # The columns are now right, up and towards the viewer.
    distances = lengths(change)

    if len(geometry.faces):
        mesh = Mesh(points, geometry.faces)
        faces = geometry.faces[np.argsort(mesh.face_centres[:, 2])]
        facing = np.abs(mesh.point_normals[faces, 2]).mean(axis=1, keepdims=True)
        brightness = AMBIENT_LIGHT + (1 - AMBIENT_LIGHT) * facing
        colours = colour_scale.to_rgba(distances[faces].mean(axis=1))[:, :3] * brightness
        axes.add_collection(PolyCollection(points[faces, :2], color=colours, linewidth=0.3, rasterized=True))
    else:
        axes.add_collection(LineCollection(points[geometry.lines, :2], color="0.3", linewidth=1, zorder=0))
        far_to_near = np.argsort(points[:, 2])
        colours = colour_scale.to_rgba(distances[far_to_near])[:, :3] * DOT_BRIGHTNESS
        x, y = points[far_to_near, :2].T
        axes.scatter(x, y, s=12, c=colours, linewidths=0, rasterized=len(points) > MAX_VECTOR_DOTS)
    axes.set(aspect="equal")
    axes.autoscale()
    axes.set_axis_off()
