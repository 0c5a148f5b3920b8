"""A chart as inline SVG, which shows and prints without any script."""

from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from shapemc.arrays import Floats
from shapemc.report.charts import Chart, Series

_ACROSS, _UP = (56, 468), (252, 10)  # the plotting area in a view box of 480 × 296


def figure(chart: Chart) -> str:
    """The chart with its title, legend and caption; nothing if it has no points."""
    xs = [x for series in chart.series for x in series.x]
    if not xs:
        return ""
    tops = [y + error for series in chart.series for y, error in zip(series.y, _errors(series), strict=True)]
    across, up = _ticks(xs), _ticks([0, *tops])
    ends = across[[0, -1]]
    if any(series.kind == "bars" for series in chart.series):
        ends = np.array([min(xs) - 0.7, max(xs) + 0.7])
    marks = [f'<text x="262" y="291">{escape(chart.x_label)}</text>']
    marks.append(f'<text transform="translate(13 131) rotate(-90)">{escape(chart.y_label)}</text>')
    for tick in across[(across >= ends[0]) & (across <= ends[1])]:
        marks.append(f'<text x="{np.interp(tick, ends, _ACROSS):.1f}" y="270">{tick:g}</text>')
    for tick, y in zip(up, np.linspace(*_UP, len(up)), strict=True):
        marks.append(f'<path class="{"grid" if tick else "zero"}" d="M{_ACROSS[0]} {y:.1f}H{_ACROSS[1]}"/>')
        marks.append(f'<text class="left" x="49" y="{y + 4:.1f}">{tick:g}</text>')
    for series in chart.series[::-1]:  # the first on top
        marks += [f'<g color="{series.colour}">', *_marks(series, ends, up[[0, -1]]), "</g>"]
    legend = "".join(f'<span><i style="background:{s.colour}"></i>{escape(s.name)}</span>' for s in chart.series)
    return (
        f'<figure><h3>{escape(chart.title)}</h3><p class="legend">{legend}</p>'
        f'<svg viewBox="0 0 480 296" role="img" aria-label="{escape(chart.title)}">{"".join(marks)}</svg>'
        f"<figcaption>{escape(chart.caption)}</figcaption></figure>"
    )


def _marks(series: Series, across: Floats, up: Floats) -> Iterator[str]:
    xs, ys = np.interp(series.x, across, _ACROSS), np.interp(series.y, up, _UP)
    reaches = np.array(_errors(series)) * np.ptp(_UP) / np.ptp(up)
    if series.kind == "line":
        yield f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))}"/>'
    for index, (x, y, reach) in enumerate(zip(xs, ys, reaches, strict=True)):
        name = series.labels[index] if series.labels else series.name
        tip = f"<title>{escape(name)}: {series.x[index]:.3g}, {series.y[index]:.3g}</title>"
        if reach:
            yield f'<path class="error" d="M{x:.1f} {y - reach:.1f}v{2 * reach:.1f}"/>'
        if series.kind == "bars":
            yield f'<rect x="{x - 7:.1f}" y="{y:.1f}" width="14" height="{_UP[0] - y:.1f}">{tip}</rect>'
        else:
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{5 if series.kind == "dots" else 3.2}">{tip}</circle>'


def _errors(series: Series) -> Sequence[float]:
    return series.errors or [0.0] * len(series.y)


def _ticks(values: Sequence[float]) -> Floats:
    """Up to about seven round numbers that enclose the values; whole ones for counts."""
    low, high = (min(values), max(values)) if np.ptp(values) else (values[0] - 1, values[0] + 1)
    steps = 10 ** np.floor(np.log10((high - low) / 6)) * np.array([1, 2, 5, 10])
    step = steps[np.searchsorted(steps[:-1], (high - low) / 6)]
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return np.arange(np.floor(low / step + 1e-6), np.ceil(high / step - 1e-6) + 1) * step
