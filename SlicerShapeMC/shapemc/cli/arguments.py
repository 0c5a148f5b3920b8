"""Options that several commands share. One that is not given is not passed, so the library's default holds."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

Commands = Any  # what `add_subparsers` returns, which has no public type


def add_command(commands: Commands, name: str, run: Callable[..., None]) -> ArgumentParser:
    """A command that calls `run` with its options as keywords, and takes its help from the docstring."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, argument_default=SUPPRESS)
    parser.set_defaults(run=run)
    return parser


def add_selection(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what to take from each input")
    group.add_argument(
        "--structure",
        action="append",
        metavar="NAME",
        help="right-lung, left-lung, lungs, or a segment's name; repeatable (default: the only one, or right-lung)",
    )
    group.add_argument(
        "--labels",
        action="append",
        type=whole_numbers,
        metavar="4,5,6",
        help="label values to merge into one structure; repeat for several structures",
    )
    group.add_argument(
        "--space", type=str.upper, choices=("LPS", "RAS"), help="of meshes and points that state none (default: LPS)"
    )


def add_cases(parser: ArgumentParser) -> None:
    """The inputs, and the options that make a cohort of them."""
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="CTs, label maps, meshes, point sets, or folders of them"
    )
    add_selection(parser)
    add = parser.add_argument_group("correspondence").add_argument
    add("--points", type=int, metavar="N", help="landmarks on each structure (default: 2000)")
    add("--in-correspondence", action="store_true", help="take meshes' points as they are")
    add("--template", metavar="FILE", help="your own atlas: a mesh or a label map")
    add("--fields", metavar="DIR", help="your own deformations from the template, named after the cases")
    add = parser.add_argument_group("cases").add_argument
    add("--exclude", action="extend", nargs="+", metavar="CASE", help="leave these out, by name or path")
    add("--skip-bad", action="store_true", help="go on without the cases that cannot be used, and list them")
    add("--mirror", action="store_true", help="reflect cases of the other side")
    add("--anonymize", action="store_true", help="number the cases instead of naming them")
    add("--jobs", type=int, metavar="J", help="cases at a time (default: one a core, up to 4)")
    add(
        "--scheduler",
        dest="executor",
        metavar="ADDRESS",
        help="run the cases on a Dask cluster that shares these files",
    )


def add_learning(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--method", type=str.lower, choices=("local", "pimc", "pca", "fem"), help="how to learn (default: local)")
    add("--rank", type=int, metavar="K", help="the most modes to keep (default: chosen from the cases)")
    add(
        "--align", choices=("rigid", "similarity", "none"), help="the pose to remove (default: rigid, which keeps size)"
    )
    add("--parts", dest="part_count", type=int, metavar="N", help="pimc: parts to cut a shape into (default: 10)")
    add("--sparsity", type=float, metavar="P", help="pimc: the share of a virtual sample that is seen (default: 0.3)")
    add("--seed", type=int, metavar="S", help="for the methods that draw at random (default: 0)")


def with_flags(message: str) -> str:
    """The library's message, with each `keyword` as its flag."""
    return re.sub(r"(?<=[ (])`([a-z_]+)`", lambda found: "--" + found[1].replace("_", "-"), message)


def whole_numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of whole numbers, such as 4,5,6") from None
