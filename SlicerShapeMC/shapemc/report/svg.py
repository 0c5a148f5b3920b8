"""A chart as inline SVG, which a browser shows and prints without any script. page.css gives it its style."""

from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from shapemc.arrays import Floats
from shapemc.report.charts import Chart, Series

# The layout, in the units of the SVG view box. The y axis points down.
WIDTH = 480
HEIGHT = 296
PLOT_LEFT = 56
PLOT_RIGHT = 468
PLOT_TOP = 10
PLOT_BOTTOM = 252
X_TICK_BASELINE = 270
X_LABEL_BASELINE = 291
Y_TICK_RIGHT = 49
Y_LABEL_BASELINE = 13
TEXT_CENTRING = 4  # A baseline this far below a grid line centres the text on the line.
BAR_WIDTH = 14
DOT_RADIUS = 5
LINE_MARKER_RADIUS = 3.2

BAR_MARGIN = 0.7  # The space beside the first and the last bar, in the units of the x axis.
TICK_INTERVALS = 6  # The data span at most this many intervals between ticks.


def chart_html(chart: Chart) -> str:
    """Return a <figure> with the chart, its title, its legend and its caption. A chart without points gives ""."""
    x_values = [x for series in chart.series for x in series.x]
    if not x_values:
        return ""
    y_values: list[float] = [0]
    for series in chart.series:
        y_values += [y + error for y, error in zip(series.y, _error_bars(series), strict=True)]

    x_ticks = _round_ticks(x_values)
    y_ticks = _round_ticks(y_values)
    x_range = x_ticks[[0, -1]]
    y_range = y_ticks[[0, -1]]
    if any(series.kind == "bars" for series in chart.series):
        x_range = np.array([min(x_values) - BAR_MARGIN, max(x_values) + BAR_MARGIN])

    elements = list(_axis_elements(chart, x_ticks, x_range, y_ticks))
    for series in reversed(chart.series):  # The first series is drawn last, so that it lies on top.
        elements += [f'<g color="{series.colour}">', *_series_elements(series, x_range, y_range), "</g>"]

    title = escape(chart.title)
    legend = "".join(
        f'<span><i style="background:{series.colour}"></i>{escape(series.name)}</span>' for series in chart.series
    )
    return (
        f'<figure><h3>{title}</h3><p class="legend">{legend}</p>'
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">{"".join(elements)}</svg>'
        f"<figcaption>{escape(chart.caption)}</figcaption></figure>"
    )


def _error_bars(series: Series) -> Sequence[float]:
    return series.errors or [0.0] * len(series.y)


def _round_ticks(values: Sequence[float]) -> Floats:
    """Return evenly spaced ticks that enclose the values. Their step is 1, 2 or 5 times a power of ten."""
    low = min(values)
    high = max(values)
    if low == high:
        low -= 1
        high += 1
    min_step = (high - low) / TICK_INTERVALS
    round_steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
    step = round_steps[np.searchsorted(round_steps[:-1], min_step)]
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)  # Counts get whole ticks.

    rounding_error = 1e-6  # A value that lies on a tick must not add another tick beyond it.
    first = np.floor(low / step + rounding_error)
    last = np.ceil(high / step - rounding_error)
    return np.arange(first, last + 1) * step


def _axis_elements(chart: Chart, x_ticks: Floats, x_range: Floats, y_ticks: Floats) -> Iterator[str]:
    """Yield the labels of the axes, the numbers at their ticks, and the horizontal grid lines."""
    centre_x = (PLOT_LEFT + PLOT_RIGHT) // 2
    centre_y = (PLOT_TOP + PLOT_BOTTOM) // 2
    yield f'<text x="{centre_x}" y="{X_LABEL_BASELINE}">{escape(chart.x_label)}</text>'
    yield f'<text transform="translate({Y_LABEL_BASELINE} {centre_y}) rotate(-90)">{escape(chart.y_label)}</text>'

    for tick in x_ticks:
        if x_range[0] <= tick <= x_range[1]:
            x = np.interp(tick, x_range, (PLOT_LEFT, PLOT_RIGHT))
            yield f'<text x="{x:.1f}" y="{X_TICK_BASELINE}">{tick:g}</text>'
    for tick, y in zip(y_ticks, np.linspace(PLOT_BOTTOM, PLOT_TOP, len(y_ticks)), strict=True):
        line_class = "zero" if tick == 0 else "grid"
        yield f'<path class="{line_class}" d="M{PLOT_LEFT} {y:.1f}H{PLOT_RIGHT}"/>'
        yield f'<text class="left" x="{Y_TICK_RIGHT}" y="{y + TEXT_CENTRING:.1f}">{tick:g}</text>'


def _series_elements(series: Series, x_range: Floats, y_range: Floats) -> Iterator[str]:
    """Yield the line, the error bars and the markers of a series. Each marker has a tooltip with its values."""
    xs = np.interp(series.x, x_range, (PLOT_LEFT, PLOT_RIGHT))
    ys = np.interp(series.y, y_range, (PLOT_BOTTOM, PLOT_TOP))
    errors = np.array(_error_bars(series)) * (PLOT_BOTTOM - PLOT_TOP) / np.ptp(y_range)
    if series.kind == "line":
        vertices = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        yield f'<polyline points="{vertices}"/>'

    for index, (x, y, error) in enumerate(zip(xs, ys, errors, strict=True)):
        name = series.labels[index] if series.labels else series.name
        tooltip = f"<title>{escape(name)}: {series.x[index]:.3g}, {series.y[index]:.3g}</title>"
        if error:
            yield f'<path class="error" d="M{x:.1f} {y - error:.1f}v{2 * error:.1f}"/>'
        if series.kind == "bars":
            left = x - BAR_WIDTH / 2
            height = PLOT_BOTTOM - y
            yield f'<rect x="{left:.1f}" y="{y:.1f}" width="{BAR_WIDTH}" height="{height:.1f}">{tooltip}</rect>'
        else:
            radius = DOT_RADIUS if series.kind == "dots" else LINE_MARKER_RADIUS
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}">{tooltip}</circle>'
