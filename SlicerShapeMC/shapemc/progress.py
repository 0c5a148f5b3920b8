"""The progress callback that every long-running function accepts."""

from collections.abc import Callable

# A callback is called on the caller's thread with the name of the stage, the number of steps that are done, and the
# total number of steps in that stage. It can stop the work by raising `Cancelled`. Its return value is ignored.
Progress = Callable[[str, int, int], object]


def no_progress(stage: str, done: int, total: int) -> None:
    """Report nothing. This is the default progress callback."""
