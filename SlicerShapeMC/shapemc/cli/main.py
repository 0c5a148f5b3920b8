"""The entry point. A command's module imports the library only when it runs, so help is instant."""

import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from io import TextIOWrapper
from typing import NoReturn

from shapemc import __version__
from shapemc.cli import build, correct, demo, edit, evaluate, export, fit, info, motion, segment, view
from shapemc.cli.arguments import with_flags
from shapemc.errors import InputError

# Each has `add_to(commands)`, which adds its parser and sets `run`.
COMMANDS = (demo, segment, build, fit, correct, edit, evaluate, view, info, export, motion)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The cause, without the screenful of usage above it."""
        if message.endswith("required: COMMAND"):
            self.exit(2, self.format_help())
        hint = " Join a list with commas, as in 4,5,6." * bool(re.match(r"unrecognized arguments: \w", message))
        self.exit(2, f"{self.prog}: {message}.{hint} See --help.\n")


def parser() -> ArgumentParser:
    top = _Parser(
        prog="shapemc",
        description="Statistical shape and motion models from very few cases.",
        epilog="Try: shapemc demo. Each command has its own --help.",
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_to(commands)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 2 for a fault in the input, and 1 for one of the machine."""
    if isinstance(sys.stdout, TextIOWrapper):  # a console that lacks a name's letters must not fail a finished job
        sys.stdout.reconfigure(errors="backslashreplace")
    # argparse takes a list such as -2,1 for an option, unless it holds a space.
    words = [re.sub(r"^(?=-[\d.]+,)", " ", word) for word in (sys.argv[1:] if arguments is None else arguments)]
    options = vars(parser().parse_args(words))
    try:
        options.pop("run")(**options)
    except (InputError, OSError, MemoryError) as error:
        print(f"shapemc: {with_flags(str(error)) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("shapemc: stopped", file=sys.stderr)
        return 130
    return 0
