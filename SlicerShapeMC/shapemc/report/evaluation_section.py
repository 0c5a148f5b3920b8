"""The section of `report.html` that compares the learning methods."""

import math

from shapemc.analysis.evaluation import Evaluation, Score
from shapemc.report.charts import METHOD_STYLES, evaluation_charts, with_unit
from shapemc.report.html_parts import number_cell, section_html, table_html, text_cell, with_error
from shapemc.report.svg import chart_grid_html

ERROR_FORMAT = "#.3g"
CLEAR_GAP = 2  # standard errors of a difference, which is about the 5% level of a two-sided test


def evaluation_section(evaluation: Evaluation) -> str:
    """Return the verdict, the table and the charts of an evaluation."""
    introduction = (
        f"The {evaluation.cases} cases were split at random ({evaluation.draws}×). Each method learned from some and "
        "was tested on the others. Lower is better for every measure. The bars and the numbers after ± are standard "
        "errors over the test cases."
    )
    if "prior" in evaluation.methods:
        introduction += (
            " The prior alone learns no patterns of variation from the cases, so the gap to it is what those add."
        )
    content = f'<p id="verdict" class="lead">{verdict(evaluation)}</p>'
    content += chart_grid_html(evaluation_charts(evaluation)) + _score_table(evaluation)
    return section_html("How well it fits new cases", introduction, content)


def verdict(evaluation: Evaluation) -> str:
    """Return sentences that name the best method at the largest training size, and say whether its lead is clear."""
    size = evaluation.sizes[-1]
    scores = [score for score in evaluation.scores if score.cases == size]
    measure = "completion" if all(score.completion is not None for score in scores) else "generalization"
    best, *others = sorted(scores, key=lambda score: getattr(score, measure))

    def error_of(score: Score) -> str:
        error = with_error(getattr(score, measure), ERROR_FORMAT, getattr(score, f"{measure}_se"))
        return f"{error} {evaluation.unit}".strip()

    best_name = METHOD_STYLES[best.method].name
    if not others:
        return f"With {size} training cases, {best_name} has a {measure} error of {error_of(best)}."
    second = others[0]
    sentences = (
        f"With {size} training cases, the best method is {best_name}, with a {measure} error of {error_of(best)}. "
        f"The next is {METHOD_STYLES[second.method].name}, with {error_of(second)}."
    )
    standard_errors = [getattr(score, f"{measure}_se") for score in (best, second)]
    if None in standard_errors:
        return f"{sentences} Only one case was tested, so the gap may be chance."
    if getattr(second, measure) - getattr(best, measure) > CLEAR_GAP * math.hypot(*standard_errors):
        return f"{sentences} The gap is more than twice their combined standard error."
    return f"{sentences} The gap is less than twice their combined standard error, so it may be chance."


def _score_table(evaluation: Evaluation) -> str:
    """Return a table with a row for each number of training cases and each method."""
    errors = [with_unit(name, evaluation.unit) for name in ("Completion", "Generalization", "Specificity")]
    rows = []
    for score in sorted(evaluation.scores, key=lambda score: score.cases):
        cells = [
            text_cell(METHOD_STYLES[score.method].name),
            number_cell(score.cases, "d"),
            number_cell(score.completion, ERROR_FORMAT, score.completion_se),
            number_cell(score.generalization, ERROR_FORMAT, score.generalization_se),
            number_cell(score.specificity, ERROR_FORMAT),
            number_cell(score.compactness, ".0f"),
            number_cell(score.modes, ".0f"),
        ]
        rows.append("".join(cells))
    number_headings = ["Training cases", *errors, "Modes for 95% of the model's variance", "Modes in all"]
    return table_html(["Method"], number_headings, rows, "scores")
