"""The charts as plain data, for the report, Slicer's plots and matplotlib alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shapemc.models.evaluation import Evaluation
from shapemc.models.model import Model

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
