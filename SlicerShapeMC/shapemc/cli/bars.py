"""Progress on the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shapemc.progress import Progress


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """One bar for each stage; in a log, one line."""
    from tqdm import tqdm

    current: Any = None
    last = None

    def show(stage: str, done: int, total: int) -> None:
        nonlocal current, last
        if stage != last:
            if current is not None:
                current.close()
            layout = "{desc:<22}{bar} {n_fmt}/{total_fmt} {elapsed}"
            current, last = tqdm(desc=stage, total=total, bar_format=layout, disable=None), stage
            if current.disable:
                print(f"{stage}...", file=sys.stderr)
        current.total = total
        current.update(done - current.n)

    try:
        yield show
    finally:
        if current is not None:
            current.close()
