"""`shapemc evaluate`."""

from typing import Any

from shapemc.cli.arguments import Commands, add_cases, add_command, whole_numbers
from shapemc.cli.bars import progress_bars
from shapemc.errors import InputError


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", run)
    parser.add_argument(
        "-o", "--out", metavar="DIR", help="the folder for the tables and the report (default: the build's own)"
    )
    add_cases(parser)
    add = parser.add_argument_group("evaluation").add_argument
    add(
        "--methods",
        action="extend",
        type=lambda text: text.lower().replace(",", " ").split(),
        metavar="A,B",
        help="of local, pimc, pca, fem and prior (default: local,pca,prior)",
    )
    add("--sizes", type=whole_numbers, metavar="5,10", help="numbers of training cases (default: up to 4/5 of them)")
    add("--draws", type=int, metavar="D", help="random splits at each size (default: 5)")
    add("--rank", type=int, metavar="K", help="the most modes for every method (default: each chooses)")
    add("--align", choices=("rigid", "similarity", "none"), help="the pose to remove (default: the build's, or rigid)")
    add("--seed", type=int, metavar="S", help="for the splits and the methods (default: 0)")


def run(inputs: list[str], out: str | None = None, **options: Any) -> None:
    """Measure how well each method models unseen cases. Takes build's inputs, or a build's folder."""
    from shapemc.io.files import expand_home
    from shapemc.io.models import MODEL_NAME
    from shapemc.workflows.evaluate import evaluate, evaluation_folder

    if out is None and not (len(inputs) == 1 and (expand_home(inputs[0]) / MODEL_NAME).is_file()):
        raise InputError("These inputs are not a build's folder, so name a folder for the results with -o.")
    out = out or inputs[0]
    with progress_bars() as progress:
        evaluation = evaluate(inputs, out, progress=progress, **options)
    for note in evaluation.notes:
        print(note)
    print("cases  method  completion  generalization  specificity  compactness")
    for score in sorted(evaluation.scores, key=lambda score: score.cases):
        completion = "" if score.completion is None else f"{score.completion:#.3g}"
        print(
            f"{score.cases:5}  {score.method:6}  {completion:>10}  {score.generalization:#14.3g}"
            f"  {score.specificity:#11.3g}  {score.compactness:11.0f}"
        )
    print(f"Errors are in {evaluation.unit or 'the unit of the inputs'}, and compactness in modes. Less is better.")
    print(f"The results are in {evaluation_folder(out)}. Start with report.html.")
