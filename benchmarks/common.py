"""What the benchmarks share: the location of the real data, the independent scorers, and timing."""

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

KILOBYTES_PER_GIGABYTE = 2**20


def scorer(name: str) -> ModuleType:
    """Import and return one of the independent scorers that come with the data."""
    sys.path.insert(0, str(SHARED / "checks"))  # first, because a benchmark may have the same name
    return importlib.import_module(name)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Call `work` `repeats` times, and return the shortest wall time in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measured_command(command: Sequence[object]) -> tuple[float, float]:
    """Run a command, and return its wall time in seconds and its peak memory in GB. This needs Linux.

    If the command fails, a `RuntimeError` with its error output is raised.
    """
    arguments = [str(argument) for argument in command]
    start = time.perf_counter()
    with TemporaryFile() as error_output:
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=error_output)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            error_output.seek(0)
            raise RuntimeError(f"{command} failed:\n{error_output.read().decode()}")
    return time.perf_counter() - start, usage.ru_maxrss / KILOBYTES_PER_GIGABYTE
