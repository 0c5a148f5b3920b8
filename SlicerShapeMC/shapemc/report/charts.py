"""A chart as inline SVG, which shows and prints without any script."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import numpy as np

from shapemc.analysis.evaluation import Evaluation
from shapemc.arrays import Floats
from shapemc.models.model import Model

# The charts as plain data, for the report, Slicer's plots and matplotlib alike.


# Okabe and Ito's colours, which stay distinct for colour-blind readers.
BLUE, RED, GREEN, ORANGE, GREY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#7b8591"
METHOD_STYLES = {
    "local": ("Local", BLUE),
    "pimc": ("PIMC", ORANGE),
    "pca": ("PCA", RED),
    "fem": ("FEM-PCA", GREEN),
    "prior": ("Prior alone", GREY),
}
_MOST_MODES = 20
_MEASURES = {
    "completion": "The error in predicting the rest of an unseen case from up to 20 of its points. "
    "This is the fairest comparison, as extra modes alone do not lower it.",
    "generalization": "How closely the model can match an unseen case that it is shown whole. More modes lower it.",
    "specificity": "How far the model's random shapes lie from the nearest real case. "
    "A model that only repeats its training cases scores well here.",
    "compactness": "How many modes hold 95% of the variance of all the modes.",
}


@dataclass(frozen=True)
class Series:
    """Points (x, y). If given, `errors` are the half lengths of their error bars, and `labels` their names."""

    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] = ()
    labels: Sequence[str] = ()
    kind: Literal["line", "dots", "bars"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]


def evaluation_charts(evaluation: Evaluation) -> list[Chart]:
    """Completion, generalization, specificity and compactness against the number of cases, and then the trade-off.

    Example:
        >>> for series in evaluation_charts(evaluation)[0].series:
        ...     axes.plot(series.x, series.y, color=series.colour, label=series.name)
    """
    unit, charts = f" ({evaluation.unit})" if evaluation.unit else "", []
    for measure, caption in _MEASURES.items():
        series = [_against_cases(evaluation, method, measure) for method in evaluation.methods]
        y_label = "Modes" if measure == "compactness" else f"Mean error{unit}"
        charts.append(Chart(measure.capitalize(), caption, "Training cases", y_label, series))
    curves = [[point for point in evaluation.tradeoff if point.method == method] for method in evaluation.methods]
    series = [
        Series(*METHOD_STYLES[curve[0].method], [p.specificity for p in curve], [p.generalization for p in curve])
        for curve in curves
    ]
    caption = (
        f"Models of {evaluation.tradeoff[0].cases} cases are allowed ever more freedom, from the top down. "
        "Nearer the lower left is better."
    )
    return [
        *charts,
        Chart("Generalization against specificity", caption, f"Specificity{unit}", f"Generalization{unit}", series),
    ]


def variance_chart(model: Model) -> Chart:
    shares = 100 * model.shares[:_MOST_MODES]
    modes = list(range(1, len(shares) + 1))
    series = [
        Series("Each mode", BLUE, modes, shares.tolist(), kind="bars"),
        Series("Together", GREY, modes, shares.cumsum().tolist()),
    ]
    caption = "How much of the model's variation each of the leading modes holds."
    return Chart("Variance", caption, "Mode", "Share of the variance (%)", series)


def score_chart(scores: Sequence[Sequence[float]], names: Sequence[str], doubtful: set[str]) -> Chart:
    """Each case on the first two modes; with one mode, in a row."""
    series = []
    for title, colour, flagged in (("Case", BLUE, False), ("Case to check", RED, True)):
        rows = [
            (*[*row, 0.0][:2], name) for row, name in zip(scores, names, strict=True) if (name in doubtful) == flagged
        ]
        if rows:
            x, y, labels = zip(*rows, strict=True)
            series.append(Series(title, colour, x, y, labels=labels, kind="dots"))
    caption = "Where each case lies on the first two modes. Point at a dot for its name."
    return Chart("Scores", caption, "Mode 1 (standard deviations)", "Mode 2 (standard deviations)", series)


def _against_cases(evaluation: Evaluation, method: str, measure: str) -> Series:
    rows = [score for score in evaluation.scores if score.method == method and getattr(score, measure) is not None]
    errors = [getattr(row, f"{measure}_se", None) or 0.0 for row in rows]
    return Series(*METHOD_STYLES[method], [row.cases for row in rows], [getattr(row, measure) for row in rows], errors)


# A chart as inline SVG, which shows and prints without any script.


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
