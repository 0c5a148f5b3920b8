"""`shapemc demo`."""

from typing import Any

from shapemc.cli.arguments import Commands, add_command, add_learning
from shapemc.cli.bars import progress_bars
from shapemc.cli.build import summarize


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "demo", run)
    parser.add_argument("-o", "--out", default="demo", metavar="DIR", help="the folder for the results (default: demo)")
    parser.add_argument("--cases", dest="count", type=int, metavar="N", help="how many chests to make (default: 8)")
    parser.add_argument("--structure", choices=("right-lung", "left-lung", "lungs"), help="(default: right-lung)")
    add_learning(parser)


def run(**options: Any) -> None:
    """Make synthetic chest CTs, and build a lung model from them."""
    from shapemc.workflows.demo import demo

    with progress_bars() as progress:
        result = demo(progress=progress, **options)
    summarize(result)
    print("These chests are synthetic: the model shows how ShapeMC works, and describes no real population.")
