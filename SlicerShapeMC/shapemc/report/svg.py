"""A chart as SVG, which a browser shows and prints without any script.

The SVG holds its own title, legend and style, so that it is complete when it is saved as a file.
"""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

import numpy as np

from shapemc.arrays import Floats
from shapemc.report.charts import Chart, Series
from shapemc.report.html_parts import number_cell, table_html, text_cell

# The layout, in the units of the SVG view box. The y axis points down.
WIDTH = 480
TOP = -48
HEIGHT = 344
TITLE_BASELINE = -31
LEGEND_BASELINE = -11
LEGEND_CHARACTER_WIDTH = 6.5
LEGEND_SPACING = 26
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

TEXT_STYLE = 'font-family="Helvetica, Arial, sans-serif" font-size="12" text-anchor="middle" fill="#414c58"'
GRID_COLOUR = "#e1e6eb"
ZERO_LINE_COLOUR = "#9aa5b1"


def chart_grid_html(charts: Sequence[Chart], case_numbers: Mapping[str, int] | None = None) -> str:
    """Return the charts side by side. See `chart_html`."""
    return f'<div class="charts">{"".join(chart_html(chart, case_numbers) for chart in charts)}</div>'


def chart_html(chart: Chart, case_numbers: Mapping[str, int] | None = None) -> str:
    """Return a <figure> with the chart, its caption and a table of its values. A chart without points gives "".

    A dot whose label is in `case_numbers` gets that number, by which the page's script shows the case.
    """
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

    elements = [*_heading_elements(chart), *_axis_elements(chart, x_ticks, x_range, y_ticks)]
    for series in reversed(chart.series):  # The first series is drawn last, so that it lies on top.
        markers = _series_elements(series, x_range, y_range, case_numbers or {})
        elements += [f'<g fill="{series.colour}">', *markers, "</g>"]

    return (
        f'<figure><svg viewBox="0 {TOP} {WIDTH} {HEIGHT}" role="img" aria-label="{escape(chart.title)}" {TEXT_STYLE}>'
        f"{''.join(elements)}</svg><figcaption>{escape(chart.caption)}</figcaption>"
        f"<details><summary>Values</summary>{_value_table(chart)}</details></figure>"
    )


def _value_table(chart: Chart) -> str:
    rows = []
    for series in chart.series:
        labels = series.labels or [series.name] * len(series.x)
        for label, x, y, error in zip(labels, series.x, series.y, _error_bars(series), strict=True):
            rows.append(text_cell(label) + number_cell(x, ".3g") + number_cell(y, ".3g", error))
    return table_html(["Name"], [chart.x_label, chart.y_label], rows)


def _heading_elements(chart: Chart) -> Iterator[str]:
    """Yield the white background, the title and the legend."""
    yield f'<path fill="white" d="M0 {TOP}h{WIDTH}v{HEIGHT}H0z"/>'
    title_style = 'text-anchor="start" font-size="14" font-weight="bold"'
    yield f'<text y="{TITLE_BASELINE}" {title_style}>{escape(chart.title)}</text>'
    left = 0.0
    for series in chart.series:
        yield f'<path fill="{series.colour}" d="M{left} {LEGEND_BASELINE}h9v-9h-9z"/>'
        yield f'<text x="{left + 13}" y="{LEGEND_BASELINE}" text-anchor="start">{escape(series.name)}</text>'
        left += LEGEND_SPACING + LEGEND_CHARACTER_WIDTH * len(series.name)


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
        colour = ZERO_LINE_COLOUR if tick == 0 else GRID_COLOUR
        yield f'<path stroke="{colour}" d="M{PLOT_LEFT} {y:.1f}H{PLOT_RIGHT}"/>'
        yield f'<text text-anchor="end" x="{Y_TICK_RIGHT}" y="{y + TEXT_CENTRING:.1f}">{tick:g}</text>'


def _series_elements(
    series: Series, x_range: Floats, y_range: Floats, case_numbers: Mapping[str, int]
) -> Iterator[str]:
    """Yield the line, the error bars and the markers of a series. Each marker has a tooltip with its values."""
    xs = np.interp(series.x, x_range, (PLOT_LEFT, PLOT_RIGHT))
    ys = np.interp(series.y, y_range, (PLOT_BOTTOM, PLOT_TOP))
    errors = np.array(_error_bars(series)) * (PLOT_BOTTOM - PLOT_TOP) / np.ptp(y_range)
    if series.kind == "line":
        vertices = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        yield f'<polyline fill="none" stroke="{series.colour}" stroke-width="2" points="{vertices}"/>'

    for index, (x, y, error) in enumerate(zip(xs, ys, errors, strict=True)):
        name = series.labels[index] if series.labels else series.name
        tooltip = f"<title>{escape(name)}: {series.x[index]:.3g}, {series.y[index]:.3g}</title>"
        if error:
            yield f'<path stroke="{series.colour}" opacity="0.6" d="M{x:.1f} {y - error:.1f}v{2 * error:.1f}"/>'
        if series.kind == "bars":
            left = x - BAR_WIDTH / 2
            height = PLOT_BOTTOM - y
            yield f'<rect x="{left:.1f}" y="{y:.1f}" width="{BAR_WIDTH}" height="{height:.1f}">{tooltip}</rect>'
        else:
            radius = DOT_RADIUS if series.kind == "dots" else LINE_MARKER_RADIUS
            case = f' data-case="{case_numbers[name]}"' if series.labels and name in case_numbers else ""
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}"{case}>{tooltip}</circle>'
