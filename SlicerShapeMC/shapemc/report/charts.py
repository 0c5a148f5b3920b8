"""The charts of a model and of an evaluation, as plain data.

The report draws them as SVG (see `svg`), `figures` draws them with matplotlib, and Slicer draws them as its own plots.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from shapemc.analysis.evaluation import Evaluation
from shapemc.models.model import Model

# Four colours of Okabe and Ito's palette, which stay distinct for colour-blind readers, and a neutral grey.
BLUE = "#0072b2"
RED = "#d55e00"
GREEN = "#009e73"
ORANGE = "#e69f00"
GREY = "#7b8591"

MAX_CHARTED_MODES = 20  # More bars would overlap in the variance chart.


class MethodStyle(NamedTuple):
    """The name and the colour of a learning method in every chart."""

    name: str
    colour: str


METHOD_STYLES = {
    "local": MethodStyle("Local", BLUE),
    "pimc": MethodStyle("PIMC", ORANGE),
    "pca": MethodStyle("PCA", RED),
    "fem": MethodStyle("FEM-PCA", GREEN),
    "prior": MethodStyle("Prior alone", GREY),
}

MEASURE_CAPTIONS = {
    "completion": (
        "The error in predicting the rest of an unseen case from up to 20 of its points. "
        "This is the fairest comparison, as extra modes alone do not lower it."
    ),
    "generalization": "How closely the model can match an unseen case that it is shown whole. More modes lower it.",
    "specificity": (
        "How far the model's random shapes lie from the nearest real case. "
        "A model that only repeats its training cases scores well here."
    ),
    "compactness": "How many modes hold 95% of the model's own variance in all its modes, which includes its prior.",
}


@dataclass(frozen=True)
class Series:
    """One curve, set of dots or set of bars.

    Attributes:
        name: The name in the legend.
        colour: A CSS colour, such as "#0072b2".
        x: The horizontal coordinate of each point.
        y: The vertical coordinate of each point.
        errors: Half the length of each point's error bar. It is empty if there are no error bars.
        labels: The name of each point. It is empty if the points have no names.
        kind: How the points are drawn.
    """

    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] = ()
    labels: Sequence[str] = ()
    kind: Literal["line", "dots", "bars"] = "line"


@dataclass(frozen=True)
class Chart:
    """Series that share their axes, with the texts around them."""

    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]


def evaluation_charts(evaluation: Evaluation) -> list[Chart]:
    """Return the five charts of an evaluation, each with one series for each method.

    The first four show completion, generalization, specificity and compactness against the number of training cases.
    The last one shows generalization against specificity.

    Example:
        >>> for series in evaluation_charts(evaluation)[0].series:
        ...     axes.plot(series.x, series.y, color=series.colour, label=series.name)
    """
    charts = []
    for measure, caption in MEASURE_CAPTIONS.items():
        chart = Chart(
            title=measure.capitalize(),
            caption=caption,
            x_label="Training cases",
            y_label="Modes" if measure == "compactness" else with_unit("Mean error", evaluation.unit),
            series=[_learning_curve(evaluation, method, measure) for method in evaluation.methods],
        )
        charts.append(chart)
    return [*charts, _tradeoff_chart(evaluation)]


def variance_chart(model: Model) -> Chart:
    """Return a chart of the share of the variance in each leading mode, and of the running total."""
    percentages = 100 * model.shares[:MAX_CHARTED_MODES]
    mode_numbers = list(range(1, len(percentages) + 1))
    return Chart(
        title="Variance",
        caption=share_note(model, MAX_CHARTED_MODES),
        x_label="Mode",
        y_label=f"Share of the {model.shares_of}'s variance (%)",
        series=[
            Series("Each mode", BLUE, x=mode_numbers, y=percentages.tolist(), kind="bars"),
            Series("Together", GREY, x=mode_numbers, y=percentages.cumsum().tolist()),
        ],
    )


def share_note(model: Model, modes: int) -> str:
    """Return sentences that say what the percentages of the first `modes` are shares of."""
    if model.shares_of == "model":
        return "Percentages are shares of the model's own variance, because it does not hold its cases' scores."
    note = "Percentages are shares of the cohort's variance."
    if (np.diff(model.shares[:modes]) > 0).any():
        note += " They do not always fall, because the modes are in the order of the model's own variance."
    return note


def score_chart(scores: Sequence[Sequence[float]], names: Sequence[str], flagged_names: set[str]) -> Chart:
    """Return a chart of the cases on the first two modes. With only one mode, the cases lie in a row.

    `scores` is (cases, modes) in standard deviations. The flagged cases get a series of their own.
    """
    cases = list(zip(names, scores, strict=True))
    usual_cases = [(name, score) for name, score in cases if name not in flagged_names]
    flagged_cases = [(name, score) for name, score in cases if name in flagged_names]

    all_series = []
    for title, colour, group in (("Case", BLUE, usual_cases), ("Case to check", RED, flagged_cases)):
        if not group:
            continue
        series = Series(
            name=title,
            colour=colour,
            x=[score[0] for _, score in group],
            y=[score[1] if len(score) > 1 else 0.0 for _, score in group],
            labels=[name for name, _ in group],
            kind="dots",
        )
        all_series.append(series)
    return Chart(
        title="Scores",
        caption="Where each case lies on the first two modes.",
        x_label="Mode 1 (standard deviations)",
        y_label="Mode 2 (standard deviations)",
        series=all_series,
    )


def with_unit(label: str, unit: str) -> str:
    """Return a label with its unit in brackets, or the label alone if the unit is empty."""
    return f"{label} ({unit})" if unit else label


def _learning_curve(evaluation: Evaluation, method: str, measure: str) -> Series:
    """Return one measure of one method against the number of training cases, with its standard errors."""
    scores = [score for score in evaluation.scores if score.method == method and getattr(score, measure) is not None]
    style = METHOD_STYLES[method]
    return Series(
        name=style.name,
        colour=style.colour,
        x=[score.cases for score in scores],
        y=[getattr(score, measure) for score in scores],
        errors=[getattr(score, f"{measure}_se", None) or 0.0 for score in scores],
    )


def _tradeoff_chart(evaluation: Evaluation) -> Chart:
    all_series = []
    for method in evaluation.methods:
        points = [point for point in evaluation.tradeoff if point.method == method]
        style = METHOD_STYLES[method]
        specificities = [point.specificity for point in points]
        generalizations = [point.generalization for point in points]
        all_series.append(Series(style.name, style.colour, x=specificities, y=generalizations))
    return Chart(
        title="Generalization against specificity",
        caption=(
            f"Models of {evaluation.tradeoff[0].cases} cases are allowed ever more freedom, from the top down. "
            "Nearer the lower left is better. The values differ from the table's, because along the curve each model's "
            "standard deviations are scaled from 0 to 1.5 times, and a fit must stay within three of them. The table "
            "has the unscaled model, and no limit on the fit."
        ),
        x_label=with_unit("Specificity", evaluation.unit),
        y_label=with_unit("Generalization", evaluation.unit),
        series=all_series,
    )
