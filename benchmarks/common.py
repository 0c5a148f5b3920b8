"""What the benchmarks share: the real data, the independent scorers, and timing."""

import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATA = SHARED / "data"


def scorer(name: str) -> ModuleType:
    """One of the independent scorers that come with the data."""
    sys.path.append(str(SHARED / "checks"))
    return importlib.import_module(name)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best wall time of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
