"""The entry point of the `shapemc` command."""

import atexit
import gc
import re
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from io import TextIOWrapper
from typing import NoReturn

import shapemc
from shapemc.cli import building, correcting, fitting, motion, results, studies
from shapemc.cli.arguments import with_flags

# Each of these modules has `add_to(commands)`, which adds the parsers of its commands.
COMMAND_MODULES = (building, studies, fitting, correcting, results, motion)

# The exit statuses. 2 is the status of argparse for bad arguments, and 130 is that of a shell after Ctrl-C.
EXIT_SUCCESS = 0
EXIT_SYSTEM_ERROR = 1
EXIT_INPUT_ERROR = 2
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, TextIOWrapper):
        # A finished job must not fail because the console cannot show the letters of a file's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:
        arguments = sys.argv[1:]
        # Python would search all objects of the libraries for garbage before it exits, which takes 0.06 s.
        atexit.register(gc.freeze)
    options = vars(parser().parse_args([_protect_negative_list(argument) for argument in arguments]))
    run_command = options.pop("run")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            run_command(**options)
    except shapemc.InputError as error:
        return _report_failure(with_flags(str(error)), EXIT_INPUT_ERROR)
    except OSError as error:
        return _report_failure(str(error), EXIT_SYSTEM_ERROR)
    except MemoryError:
        return _report_failure("The computer is out of memory.", EXIT_SYSTEM_ERROR)
    except KeyboardInterrupt:
        return _report_failure("The command was stopped.", EXIT_INTERRUPTED)
    return EXIT_SUCCESS


def parser() -> ArgumentParser:
    """Return the parser of all commands."""
    main_parser = _BriefErrorParser(
        prog="shapemc",
        description="Statistical shape and motion models from very few cases.",
        epilog="Try: shapemc demo. Each command has its own --help.",
    )
    main_parser.add_argument("--version", action="version", version=f"%(prog)s {shapemc.__version__}")
    commands = main_parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMAND_MODULES:
        module.add_to(commands)
    return main_parser


class _BriefErrorParser(ArgumentParser):
    """A parser that prints the cause of an error without the long usage text."""

    def error(self, message: str) -> NoReturn:
        if message.endswith("required: COMMAND"):
            self.exit(EXIT_INPUT_ERROR, self.format_help())
        advice = "See --help."
        if re.match(r"unrecognized arguments: \w", message):
            advice = f"Join a list with commas, as in 4,5,6. {advice}"
        self.exit(EXIT_INPUT_ERROR, f"{self.prog}: {message}. {advice}\n")


def _protect_negative_list(argument: str) -> str:
    """Put a space before a list such as -2,1. Without the space, argparse takes the list for an option."""
    if re.match(r"-[\d.]+,", argument):
        return f" {argument}"
    return argument


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning of the library as a sentence, without its place in the source code."""
    print(f"shapemc: {with_flags(str(message))}", file=sys.stderr)


def _report_failure(message: str, status: int) -> int:
    print(f"shapemc: {message}", file=sys.stderr)
    return status
