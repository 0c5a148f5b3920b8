"""The one progress callback that all long work takes."""

from collections.abc import Callable

Progress = Callable[[str, int, int], object]
"""Called with (stage, steps done, steps in all), on the caller's thread. Raising `Cancelled` stops the work."""


def no_progress(stage: str, done: int, total: int) -> None:
    """Report nothing."""
