"""Spreading large array work over the cores. NumPy releases the interpreter while it computes."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")
MOST_THREADS = 4


def threaded(work: Callable[..., Result], *arguments: Sequence[Any], least: int = 2) -> Iterator[Result]:
    """Like `map`, on threads if there are at `least` so many calls."""
    if len(arguments[0]) < least:
        yield from map(work, *arguments)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        yield from threads.map(work, *arguments)
