"""A comparison of methods in the scene: a table of scores, with charts and a report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shapemc.analysis.evaluation import Evaluation
from shapemc.errors import InputError
from shapemc.report.charts import METHOD_STYLES, evaluation_charts
from ShapeMCLib.cases import SceneCase
from ShapeMCLib.jobs.calls import evaluate_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import REPORT, attach
from ShapeMCLib.nodes.scene import Node, add_folder
from ShapeMCLib.nodes.tables import add_curves, add_rows
from ShapeMCLib.settings import JsonAttribute, Settings

_CHARTS = "ShapeMC.Charts"


@dataclass
class Comparison:
    """`node` is the table of scores, with the columns of `evaluation.csv`."""

    node: Node

    summary = JsonAttribute("")

    @property
    def charts(self) -> dict[str, Node]:
        """By title."""
        found = (self.node.GetNthNodeReference(_CHARTS, n) for n in range(self.node.GetNumberOfNodeReferences(_CHARTS)))
        return {chart.GetTitle(): chart for chart in found if chart}


def evaluation_task(chosen: Mapping[str, SceneCase], workspace: Path, **options: Any) -> Task[Comparison]:
    if len(chosen) < 3:
        raise InputError("An evaluation needs two cases to learn from and one to test. Add more, or tick them.")

    def finish(result: tuple[Evaluation, bytes]) -> Comparison:
        (evaluation, page), folder = result, add_folder("Evaluation")
        made = Comparison(add_rows(evaluation.scores, "Evaluation", folder))
        attach(made.node, REPORT, page, folder)
        charts = add_folder("Charts", folder, expanded=False)
        for chart in evaluation_charts(evaluation):
            made.node.AddNodeReferenceID(_CHARTS, add_curves(chart, charts).GetID())
        made.summary = "\n".join([*_summary(evaluation), *evaluation.notes])
        Settings().evaluation = made.node
        return made

    inputs = {name: case.data for name, case in chosen.items()}
    return Task("Starting the evaluation", partial(evaluate_cases, inputs, workspace, **options), finish)


def _summary(evaluation: Evaluation) -> list[str]:
    size = evaluation.sizes[-1]
    errors = {METHOD_STYLES[method][0]: evaluation.score(method, size).completion for method in evaluation.methods}
    listed = ", ".join(f"{name} {error:.1f} {evaluation.unit}" for name, error in errors.items() if error is not None)
    return [f"Error in completing an unseen case, after learning from {size}: {listed}."] if listed else []
