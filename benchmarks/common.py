"""What the benchmarks share: the real data, the independent scorers, and timing."""

import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATA = SHARED / "data"


def scorer(name: str) -> ModuleType:
    """One of the independent scorers that come with the data."""
    sys.path.insert(0, str(SHARED / "checks"))  # ahead of any benchmark of the same name
    return importlib.import_module(name)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best wall time of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measured_command(command: Sequence[object]) -> tuple[float, float]:
    """The wall seconds and peak GB of a command that succeeds. Needs Linux."""
    start = time.perf_counter()
    with TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode()}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20
