"""`shapemc view`."""

from typing import Any

from shapemc.cli.arguments import Commands, add_command


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "view", run)
    parser.add_argument("model", metavar="MODEL", help="a .shapemc file, or a build's folder")
    parser.add_argument("--screenshot", metavar="FILE", help="write a .png or .jpg instead; needs no display")
    parser.add_argument(
        "--at",
        dest="coefficients",
        type=float,
        nargs="+",
        metavar="SD",
        help="where the first modes start, such as 2 -1",
    )


def run(model: str, **options: Any) -> None:
    """Turn a model in 3D, and move along its modes with sliders."""
    from shapemc.io.models import load

    load(model).plot(**options)
