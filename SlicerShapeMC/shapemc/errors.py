"""The exceptions that ShapeMC raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class InputError(ValueError):
    """An error in the files, arrays or options that the user gave.

    The message names the input, the cause and a remedy. It names an option by its keyword in backticks, which the
    command line replaces by the option's flag.

    Example:
        >>> try:
        ...     shapemc.read_mesh("missing.vtp")
        ... except shapemc.InputError as error:
        ...     print(error)
        missing.vtp: ...
    """


class Cancelled(Exception):
    """The exception that a progress callback raises to stop the work. It reaches the caller unchanged.

    Example:
        >>> def stop_at_once(stage, done, total):
        ...     raise shapemc.Cancelled
        >>> try:
        ...     shapemc.build("scans", "new_model", progress=stop_at_once)
        ... except shapemc.Cancelled:
        ...     print("The build was cancelled.")
        The build was cancelled.
    """


@contextmanager
def error_context(source: object) -> Iterator[None]:
    """Put the name of an input before the message of any `InputError` that is raised inside the block.

    `source` is the input as the user gave it. If it is not a path or a string, but for example an array, it has no
    name and the error stays as it is. So does an error whose message already begins with the name.
    """
    try:
        yield
    except InputError as error:
        has_name = isinstance(source, str | PathLike)
        if not has_name or str(error).startswith(f"{source}: "):
            raise
        raise InputError(f"{source}: {error}") from error
