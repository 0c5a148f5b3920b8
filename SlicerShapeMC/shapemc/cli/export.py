"""`shapemc export` and `shapemc sample`."""

import sys
from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from shapemc.cli.arguments import Commands, add_command
from shapemc.cli.bars import progress_bars

_SOURCE = "a model file (ours, Statismo's or Scalismo's) or a build's folder"


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "export", run_export)
    add = parser.add_argument
    add("source", metavar="MODEL", help=f"{_SOURCE}; for a figure of its curves, an evaluation's folder")
    add(
        "-o",
        "--out",
        required=True,
        help="a mesh, label map or point file for one shape; .png, .pdf or .svg for a figure; .h5 for Statismo; "
        ".swproj for ShapeWorks; or a folder for the mean, the modes, the variances and the scores",
    )
    add("--coefficients", type=_numbers, metavar="2,0,-1", help="of the one shape, in standard deviations")
    add("--modes", type=int, metavar="K", help="modes in a folder or a figure (default: 3)")
    add("--deviations", type=float, metavar="SD", help="how far along each mode (default: 2)")
    add("--join", metavar="CSV", help="your own table with a case column, to add to the scores")
    _add_format(parser)

    parser = add_command(commands, "sample", run_sample)
    add = parser.add_argument
    add("source", metavar="MODEL", help=_SOURCE)
    add("-o", "--out", required=True, metavar="DIR", help="the folder for the shapes")
    add("-n", "--count", type=int, metavar="N", help="how many (default: 10)")
    add("--seed", type=int, metavar="S", help="the same seed gives the same shapes (default: 0)")
    _add_format(parser)


def run_export(**options: Any) -> None:
    """Write a model's shapes, modes, scores and figures, or convert it."""
    from shapemc.workflows.export import export

    paths = export(**options)
    print(*paths, sep="\n")
    if len(paths) == 1 and paths[0].suffix.lower() == ".csv":
        print("These are one shape's points. For the cases' scores, give -o a folder.", file=sys.stderr)


def run_sample(**options: Any) -> None:
    """Write random shapes of a model, for data augmentation."""
    from shapemc.workflows.export import sample

    with progress_bars() as progress:
        paths = sample(progress=progress, **options)
    print(f"Wrote {len(paths)} synthetic shapes to {options['out']}")


def _add_format(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", help="of a folder's shapes: vtp (default), stl, nii.gz, seg.nrrd, mrk.json, csv, ...")
    add("--spacing", type=float, metavar="MM", help="of label maps (default: 1, or less for small shapes)")


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 2,0,-1") from None
