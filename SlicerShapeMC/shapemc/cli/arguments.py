"""The options that several commands share.

An option that the user does not give is not passed to the library, so the library's default applies.
"""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

Commands = Any  # The object that `add_subparsers` returns. Its type is not public.

MODEL_HELP = "a model file (ShapeMC's, Statismo's or Scalismo's) or the folder of a build"
ALIGNMENTS = ("rigid", "similarity", "none")


def add_command(commands: Commands, name: str, run: Callable[..., None]) -> ArgumentParser:
    """Add a command that calls `run` with its options as keywords. Its help is the docstring of `run`."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, argument_default=SUPPRESS)
    parser.set_defaults(run=run)
    return parser


def add_structure_options(parser: ArgumentParser) -> None:
    """Add the options that say which structures to read from an input."""
    add = parser.add_argument_group("what to take from each input").add_argument
    add(
        "--structure",
        action="append",
        metavar="NAME",
        help="right-lung, left-lung, lungs, lobes, or the name of a lobe or a segment; repeat it for several "
        "structures (default: the only structure, or right-lung)",
    )
    add(
        "--labels",
        action="append",
        type=whole_numbers,
        metavar="4,5,6",
        help="the label values to merge into one structure; repeat it for several structures",
    )
    add(
        "--space",
        type=str.upper,
        choices=("LPS", "RAS"),
        help="the coordinate system of meshes and points that do not state theirs (default: LPS)",
    )


def add_cohort_options(parser: ArgumentParser) -> None:
    """Add the inputs, and the options that bring them into correspondence."""
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="CTs, label maps, meshes, point sets, or folders of them"
    )
    add_structure_options(parser)

    add = parser.add_argument_group("correspondence").add_argument
    add("--points", type=int, metavar="N", help="the number of landmarks on each structure (default: 2000)")
    add("--in-correspondence", action="store_true", help="use the points of the meshes without registering them")
    add("--template", metavar="FILE", help="your own atlas, as a mesh or a label map")
    add("--fields", metavar="DIR", help="your own deformations from the template, each named after its case")

    add = parser.add_argument_group("cases").add_argument
    add("--exclude", action="extend", nargs="+", metavar="CASE", help="leave these cases out, by name or by path")
    add("--skip-bad", action="store_true", help="continue without the cases that cannot be used, and list them")
    add("--mirror", action="store_true", help="reflect the cases that come from the other side of the body")
    add_admission_options(add)
    add("--anonymize", action="store_true", help="number the cases instead of naming them, and keep no CT slices")
    add("--jobs", type=int, metavar="J", help="how many cases to process at once (default: one a core, up to 4)")
    add(
        "--scheduler",
        dest="executor",
        metavar="ADDRESS",
        help="process the cases on a Dask cluster that can read the same files",
    )


def add_admission_options(add: Callable[..., Any]) -> None:
    """Add the options that admit cases which would stop a build. `add` is the `add_argument` of their group."""
    add("--allow-unusual", action="store_true", help="admit cases whose size or shape the others do not explain")
    add("--allow-repeats", action="store_true", help="admit nearly identical cases, such as repeated scans")


def add_learning_options(parser: ArgumentParser) -> None:
    """Add the options of `shapemc.learn`."""
    add = parser.add_argument_group("model").add_argument
    add("--method", type=str.lower, choices=("local", "pimc", "pca", "fem"), help="how to learn (default: local)")
    add("--rank", type=int, metavar="K", help="the maximum number of modes (default: chosen from the cases)")
    add("--align", choices=ALIGNMENTS, help="the pose to remove (default: rigid, which keeps size)")
    add("--parts", dest="part_count", type=int, metavar="N", help="for pimc, the number of parts (default: 10)")
    add(
        "--sparsity",
        type=float,
        metavar="P",
        help="for pimc, the observed share of a virtual sample (default: 0.3)",
    )
    add("--seed", type=int, metavar="S", help="the seed of the methods that use random numbers (default: 0)")


def with_flags(message: str) -> str:
    """Return a message of the library with each `keyword` replaced by its flag, such as --skip-bad."""
    return re.sub(r"(?<=[ (])`([a-z_]+)`", lambda match: "--" + match[1].replace("_", "-"), message)


def whole_numbers(text: str) -> list[int]:
    """Parse a list such as 4,5,6."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of whole numbers, such as 4,5,6") from None


def numbers(text: str) -> list[float]:
    """Parse a list such as 2,0,-1.5."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 2,0,-1") from None
