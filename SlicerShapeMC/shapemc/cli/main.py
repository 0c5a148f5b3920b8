"""The entry point. A command's module imports the library only when it runs, so help is instant."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from io import TextIOWrapper

from shapemc import __version__
from shapemc.cli import build, correct, demo, edit, evaluate, export, fit, motion, segment, view
from shapemc.cli.arguments import with_flags
from shapemc.errors import InputError

# Each has `add_to(commands)`, which adds its parser and sets `run`.
COMMANDS = (demo, segment, build, fit, correct, edit, evaluate, view, export, motion)


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="shapemc", description="Statistical shape and motion models from very few cases.")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_to(commands)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 2 for a fault in the input, and 1 for one of the machine."""
    if isinstance(sys.stdout, TextIOWrapper):  # a console that lacks a name's letters must not fail a finished job
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(parser().parse_args(arguments))
    try:
        options.pop("run")(**options)
    except (InputError, OSError, MemoryError) as error:
        print(f"shapemc: {with_flags(str(error)) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("shapemc: stopped", file=sys.stderr)
        return 130
    return 0
