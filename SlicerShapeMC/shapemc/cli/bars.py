"""Progress bars on the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

BAR_FORMAT = "{desc:<26}{bar} {n_fmt}/{total_fmt} {elapsed}"


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback that draws a bar for each stage. In a log file, it prints a line for each stage."""
    from tqdm import tqdm

    bars: dict[str, Any] = {}

    def show_progress(stage: str, done: int, total: int) -> None:
        if stage not in bars:
            close_bars()
            # With `disable=None`, tqdm draws nothing unless it writes to a terminal.
            bars[stage] = tqdm(desc=stage, total=total, bar_format=BAR_FORMAT, disable=None)
            if bars[stage].disable:
                print(f"{stage}...", file=sys.stderr)
        bar = bars[stage]
        bar.total = total
        bar.update(done - bar.n)

    def close_bars() -> None:
        for bar in bars.values():
            bar.close()

    try:
        yield show_progress
    finally:
        close_bars()
