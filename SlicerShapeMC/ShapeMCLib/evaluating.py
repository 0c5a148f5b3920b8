"""A comparison of learning methods in the scene: a table of scores, with its charts and its report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shapemc import Evaluation, InputError
from shapemc.report.charts import METHOD_STYLES, evaluation_charts
from ShapeMCLib.cases import MIN_CASES, SceneCase
from ShapeMCLib.jobs.calls import evaluate_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import REPORT_REFERENCE, attach
from ShapeMCLib.nodes.scene import JsonAttribute, Node, add_folder
from ShapeMCLib.nodes.tables import add_report_chart, add_table_of_rows
from ShapeMCLib.settings import Settings

CHARTS_REFERENCE = "ShapeMC.Charts"


@dataclass
class Comparison:
    """The results of an evaluation.

    Attributes:
        node: The table of scores, which has the columns of `evaluation.csv`.
        summary: The main result and any notes, as text for the user.
    """

    node: Node

    summary = JsonAttribute("")

    @property
    def charts(self) -> dict[str, Node]:
        """The chart nodes by their titles, without any that were deleted."""
        charts = {}
        for index in range(self.node.GetNumberOfNodeReferences(CHARTS_REFERENCE)):
            chart = self.node.GetNthNodeReference(CHARTS_REFERENCE, index)
            if chart is not None:
                charts[chart.GetTitle()] = chart
        return charts


def evaluation_task(cases: Mapping[str, SceneCase], workspace: Path, **options: Any) -> Task[Comparison]:
    """Return the task that compares methods on the named cases. `options` are the keywords of `shapemc.evaluate`."""
    if len(cases) < MIN_CASES + 1:
        raise InputError("An evaluation needs two cases to learn from and one to test. Add more, or tick them.")

    inputs = {name: case.data for name, case in cases.items()}
    return Task("Starting the evaluation", partial(evaluate_cases, inputs, workspace, **options), _add_comparison)


def _add_comparison(value: tuple[Evaluation, bytes]) -> Comparison:
    """Add an evaluation and its HTML report to a new folder, and make it the panel's current evaluation."""
    evaluation, report = value
    folder = add_folder("Evaluation")
    table = add_table_of_rows(evaluation.scores, "Evaluation", folder, length_unit=evaluation.unit)
    attach(table, REPORT_REFERENCE, report, folder)

    chart_folder = add_folder("Charts", folder, expanded=False)
    for chart in evaluation_charts(evaluation):
        table.AddNodeReferenceID(CHARTS_REFERENCE, add_report_chart(chart, chart_folder).GetID())

    comparison = Comparison(table)
    comparison.summary = _summarize(evaluation)
    Settings().evaluation = table
    return comparison


def _summarize(evaluation: Evaluation) -> str:
    """Return each method's completion error at the largest training size, followed by the evaluation's notes."""
    training_size = evaluation.sizes[-1]
    errors = []
    for method in evaluation.methods:
        method_name = METHOD_STYLES[method].name
        error = evaluation.score(method, training_size).completion
        if error is not None:
            errors.append(f"{method_name} {error:.1f} {evaluation.unit}")

    lines = []
    if errors:
        lines.append(f"Error in completing an unseen case, after learning from {training_size}: {', '.join(errors)}.")
    return "\n".join([*lines, *evaluation.notes])
