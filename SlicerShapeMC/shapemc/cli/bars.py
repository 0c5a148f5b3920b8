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

    bars: dict[str, Any] = {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in bars:
            close()
            layout = "{desc:<26}{bar} {n_fmt}/{total_fmt} {elapsed}"
            bars[stage] = tqdm(desc=stage, total=total, bar_format=layout, disable=None)
            if bars[stage].disable:
                print(f"{stage}...", file=sys.stderr)
        bars[stage].total = total
        bars[stage].update(done - bars[stage].n)

    def close() -> None:
        for bar in bars.values():
            bar.close()

    try:
        yield show
    finally:
        close()
