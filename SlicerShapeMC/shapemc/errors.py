"""The exceptions that ShapeMC raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class InputError(ValueError):
    """A fault in what the user gave. The message names the input, the cause and the remedy.

    It names an option by its keyword in backticks, which the command line shows as its flag.
    """


class Cancelled(Exception):
    """Raise this from a progress callback to stop the work."""


@contextmanager
def error_context(culprit: object) -> Iterator[None]:
    """Put a path or a name before the message of any InputError raised inside. Other objects have no name to put."""
    try:
        yield
    except InputError as error:
        if not isinstance(culprit, str | PathLike) or str(error).startswith(f"{culprit}: "):
            raise
        raise InputError(f"{culprit}: {error}") from error
