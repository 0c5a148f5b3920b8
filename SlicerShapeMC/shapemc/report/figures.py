"""Figures for publication. matplotlib draws them, so they need no display and no OpenGL."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, TriMesh
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.tri import Triangulation

from shapemc.analysis.evaluation import length_unit
from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath
from shapemc.io.models import load
from shapemc.models.model import Model
from shapemc.report.charts import Chart, Series, with_unit
from shapemc.report.display_geometry import MAX_DISPLAY_POINTS, DisplayGeometry, display_geometry
from shapemc.report.drawing import (
    ANATOMICAL_VIEWS,
    ANTERIOR,
    FROM_THE_LEFT,
    FROM_THE_RIGHT,
    SUPERIOR,
    View,
    shaded_colours,
    signed_colours,
)

# The layout. Lengths are in inches.
CHARTS_PER_ROW = 3
CHART_WIDTH = 3.6
CHART_HEIGHT = 3.3
SHAPE_WIDTH = 1.5
MAX_SHAPE_HEIGHT = 2.4
LEFT_MARGIN = 0.55
RIGHT_MARGIN = 0.25
TOP_MARGIN = 0.85
BOTTOM_MARGIN = 1.35
ROW_GAP = 0.4
COLOUR_BAR_SIZE = (3.2, 0.12)
COLOUR_BAR_BOTTOM = 0.95

IMAGE_VIEW = View("", (1, 0, 0), (0, -1, 0), ("", "", "", ""))  # for flat models, with y pointing down
DOT_BRIGHTNESS = 0.9  # Dots are darkened, so that the palest ones show on white.
SHAPE_MARGIN = 1.12  # Each picture is this much larger than the largest shape in its row.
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


def modes_figure(model: Model | FilePath, modes: int = 3, deviations: float = 2.0, views: Sequence[str] = ()) -> Figure:
    """Return a figure of the mean and of both ends of each leading mode, with a row for each view, all at one scale.

    A surface is red where it lies outside the mean, and blue where it lies inside. Scalars are red above the mean and
    blue below it. Other models are coloured by the distance from the mean.

    Args:
        model: A model, or its path.
        modes: The number of modes to draw.
        deviations: How far each mode is moved in each direction, in standard deviations.
        views: Any of "anterior", "posterior", "from the right", "from the left", "superior" and "inferior". The default
            is the anterior, a lateral and the superior view. A flat model has only one view.

    Example:
        >>> modes_figure("out", modes=2, views=["anterior", "inferior"]).savefig("modes.png", dpi=300)
    """
    model = load(model)
    geometry = display_geometry(model, modes, MAX_DISPLAY_POINTS)
    rows = [IMAGE_VIEW] if geometry.is_flat else _chosen_views(model, views)
    changes = [np.zeros_like(geometry.points)]
    titles = ["Mean"]
    for index, mode in enumerate(geometry.modes):
        changes += [-deviations * mode, deviations * mode]
        titles += [f"Mode {index + 1} ({model.shares[index]:.1%})\n{sign}{deviations:g} SD" for sign in "−+"]
    shapes = np.stack([geometry.points + geometry.moves * change for change in changes])
    sizes = geometry.change_sizes(np.stack(changes))
    limit = float(np.abs(sizes).max()) or 1.0

    # The (views, 2) corners of the box that holds all the shapes in each view, and the scale at which every box fits.
    projections = [shapes.reshape(-1, 3) @ view.axes[:2].T for view in rows]
    lows = np.array([projection.min(axis=0) for projection in projections])
    highs = np.array([projection.max(axis=0) for projection in projections])
    extents = SHAPE_MARGIN * np.maximum(highs - lows, (highs - lows).max() / 10)
    inches_per_unit = (np.array([SHAPE_WIDTH, MAX_SHAPE_HEIGHT]) / extents).min()
    row_heights = inches_per_unit * extents[:, 1]

    width = LEFT_MARGIN + len(shapes) * SHAPE_WIDTH + RIGHT_MARGIN
    height = TOP_MARGIN + row_heights.sum() + (len(rows) - 1) * ROW_GAP + BOTTOM_MARGIN
    figure = Figure(figsize=(width, height))
    bottom = height - TOP_MARGIN + ROW_GAP
    for view, centre, row_height in zip(rows, (lows + highs) / 2, row_heights, strict=True):
        bottom -= row_height + ROW_GAP
        half_extent = np.array([SHAPE_WIDTH, row_height]) / inches_per_unit / 2
        x_limits, y_limits = np.transpose([centre - half_extent, centre + half_extent])
        for column, shape in enumerate(shapes):
            axes = _add_axes(figure, LEFT_MARGIN + column * SHAPE_WIDTH, bottom, SHAPE_WIDTH, row_height)
            _draw_shape(axes, geometry, shape, signed_colours(sizes[column], limit), view)
            axes.set(xlim=x_limits, ylim=y_limits)
            if view is rows[0]:
                axes.set_title(titles[column], fontsize=11, pad=18)
            if column == 0:
                _label_view(axes, view)
    _add_colour_bar(figure, model, geometry, limit)
    return figure


def _chosen_views(model: Model, names: Sequence[str]) -> list[View]:
    if not names:
        structures = model.domain.structures
        is_left = bool(structures) and all(structure.name.casefold().startswith("left") for structure in structures)
        return [ANTERIOR, FROM_THE_LEFT if is_left else FROM_THE_RIGHT, SUPERIOR]
    view_of_name = {view.name.casefold(): view for view in ANATOMICAL_VIEWS}
    if not all(name.casefold() in view_of_name for name in names):
        raise InputError(f"`views` must be a list of any of {', '.join(map(repr, view_of_name))}, not {names!r}.")
    return [view_of_name[name.casefold()] for name in names]


def _add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Any:
    """Add axes whose position and size are given in inches."""
    figure_width, figure_height = figure.get_size_inches()
    return figure.add_axes((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def _label_view(axes: Any, view: View) -> None:
    """Write the view's name to the left of the axes, and its orientation letters at their four edges."""
    style = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "center", "va": "center"}
    axes.annotate(view.name, (0, 0.5), (-26, 0), rotation=90, fontsize=11, **style)
    edges = ((0, 0.5), (1, 0.5), (0.5, 1), (0.5, 0))
    offsets = ((-3, 0), (-2, 0), (0, 4), (0, -6))
    for letter, edge, offset in zip(view.letters, edges, offsets, strict=True):
        axes.annotate(letter, edge, offset, fontsize=9, **style)


def _add_colour_bar(figure: Figure, model: Model, geometry: DisplayGeometry, limit: float) -> None:
    if geometry.positive_directions is None:
        low = 0.0
        label = "Distance from the mean"
    else:
        low = -limit
        label = "Change from the mean: blue {}, red {}".format(*geometry.sign_words)
    label = with_unit(label, length_unit(model.domain, model.mean.shape[1]))
    label += f"\nPercentages are shares of the {model.shares_of}'s variance."

    colours = ListedColormap(signed_colours(np.linspace(low, limit, 256), limit) / 255)
    bar_width, bar_height = COLOUR_BAR_SIZE
    axes = _add_axes(figure, (figure.get_figwidth() - bar_width) / 2, COLOUR_BAR_BOTTOM, bar_width, bar_height)
    figure.colorbar(ScalarMappable(Normalize(low, limit), colours), axes, orientation="horizontal", label=label)


def _plot_series(axes: Any, series: Series) -> None:
    if series.kind == "bars":
        axes.bar(series.x, series.y, color=series.colour, label=series.name)
    else:
        style = "o" if series.kind == "dots" else ".-"
        axes.errorbar(series.x, series.y, series.errors or None, fmt=style, color=series.colour, label=series.name)


def _draw_shape(axes: Any, geometry: DisplayGeometry, shape: Floats, colours: Floats, view: View) -> None:
    """Draw (n, 3) points with RGB colours. Far parts come first, so near ones hide them (painter's algorithm)."""
    points = shape @ view.axes.T  # The columns are right, up and towards the viewer.
    if len(geometry.faces):
        far_to_near = np.argsort(points[geometry.faces, 2].sum(axis=1))
        triangles = Triangulation(points[:, 0], points[:, 1], geometry.faces[far_to_near])
        colours = shaded_colours(Mesh(shape, geometry.faces), colours, view)
        axes.add_collection(TriMesh(triangles, facecolors=colours / 255, rasterized=True), autolim=False)
        axes.update_datalim(points[:, :2])
    else:
        axes.add_collection(LineCollection(list(points[geometry.lines, :2]), color="0.3", linewidth=1, zorder=0))
        far_to_near = np.argsort(points[:, 2])
        x, y = points[far_to_near, :2].T
        is_dense = len(points) > MAX_VECTOR_DOTS
        style = {"s": 6, "linewidths": 0, "rasterized": True} if is_dense else {"s": 12, "linewidths": 0.3}
        axes.scatter(x, y, c=DOT_BRIGHTNESS * colours[far_to_near] / 255, edgecolors="0.4", **style)
    axes.set_axis_off()
