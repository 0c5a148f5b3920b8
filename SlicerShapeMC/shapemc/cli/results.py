"""The commands that show a model or write files from it: `view`, `info`, `export` and `sample`."""

import sys
from argparse import ArgumentParser
from typing import Any

import shapemc
from shapemc.cli.arguments import MODEL_HELP, Commands, add_command, numbers
from shapemc.cli.bars import progress_bars


def add_to(commands: Commands) -> None:
    """Add the parsers of this module's commands."""
    _add_view(commands)
    _add_info(commands)
    _add_export(commands)
    _add_sample(commands)


def _add_view(commands: Commands) -> None:
    add = add_command(commands, "view", run_view).add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--screenshot", metavar="FILE", help="write a .png or .jpg instead of opening a window; needs no display")
    add(
        "--at",
        dest="coefficients",
        type=float,
        nargs="+",
        metavar="SD",
        help="the starting values of the first modes, in standard deviations, such as 2 -1",
    )


def run_view(model: str, **options: Any) -> None:
    """Show a model in 3D, with a slider for each leading mode."""
    shapemc.load(model).plot(**options)


def _add_info(commands: Commands) -> None:
    add_command(commands, "info", run_info).add_argument("model", metavar="MODEL", help=MODEL_HELP)


def run_info(model: str) -> None:
    """Describe a model."""
    for name, value in shapemc.describe(model).items():
        print(f"{name:<14}{value}")


def _add_export(commands: Commands) -> None:
    parser = add_command(commands, "export", run_export)
    add = parser.add_argument
    add("source", metavar="MODEL", help=f"{MODEL_HELP}; or the folder of an evaluation, for a figure of its curves")
    add(
        "-o",
        "--out",
        required=True,
        help="a mesh, label map or point file for one shape; .png, .pdf or .svg for a figure; .h5 for Statismo; "
        ".swproj for ShapeWorks; or a folder for the mean, the modes, the variances and the scores",
    )
    add("--coefficients", type=numbers, metavar="2,0,-1", help="the shape to write, in standard deviations")
    add("--modes", type=int, metavar="K", help="the number of modes in a folder or a figure (default: 3)")
    add("--deviations", type=float, metavar="SD", help="how far to go along each mode (default: 2)")
    add("--join", metavar="CSV", help="your own table with a column named case, to add to the scores")
    _add_format_options(parser)


def run_export(**options: Any) -> None:
    """Write the shapes, modes, scores or figures of a model, or convert it for another program."""
    paths = shapemc.export(**options)
    print(*paths, sep="\n")
    if len(paths) == 1 and paths[0].suffix.lower() == ".csv":
        print("These are one shape's points. For the cases' scores, give -o a folder.", file=sys.stderr)


def _add_sample(commands: Commands) -> None:
    parser = add_command(commands, "sample", run_sample)
    add = parser.add_argument
    add("source", metavar="MODEL", help=MODEL_HELP)
    add("-o", "--out", required=True, metavar="DIR", help="the folder for the shapes")
    add("-n", "--count", type=int, metavar="N", help="the number of shapes (default: 10)")
    add("--seed", type=int, metavar="S", help="the same seed gives the same shapes (default: 0)")
    _add_format_options(parser)


def run_sample(**options: Any) -> None:
    """Write random shapes of a model, for data augmentation."""
    with progress_bars() as progress:
        paths = shapemc.sample(progress=progress, **options)
    print(f"Wrote {len(paths)} synthetic shapes to {options['out']}")


def _add_format_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", help="the format of the shapes in a folder: vtp (default), stl, nii.gz, seg.nrrd, mrk.json, ...")
    add("--spacing", type=float, metavar="MM", help="the voxel size of label maps (default: 1, less for small shapes)")
