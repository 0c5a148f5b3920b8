"""Running per-case work in parallel, with progress."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from shapemc.errors import InputError
from shapemc.progress import Progress

# Keeping linear algebra on the calling thread.
#
# NumPy and SciPy each bring an OpenBLAS whose threads spin while they wait for one another. On matrices of a few hundred
# rows they gain nothing, and when another program holds a core they turn a fifth of a second into many seconds.
# threadpoolctl does this job too, but Slicer does not bundle it. Builds on Apple's Accelerate or on MKL are left alone.


_lock = threading.Lock()
_counts: list[list[int]] = []  # what each open block found; the first holds the user's own setting


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Within the block, and in the whole process, the OpenBLAS of NumPy's and SciPy's wheels starts no threads."""
    with _lock:
        _counts.append([get() for get, _ in _controls()])
        for _, put in _controls():
            put(1)
    try:
        yield
    finally:
        with _lock:
            for (_, put), count in zip(_controls(), _counts.pop(), strict=True):
                put(count)


@cache
def _controls() -> list[tuple[Any, Any]]:
    """The functions that get and set each library's thread count."""
    controls = []
    for package, folder in product(("numpy", "scipy"), (".libs", "/.dylibs")):
        for path in Path(str(import_module(package).__file__)).parents[1].glob(f"{package}{folder}/*openblas*"):
            library = ctypes.CDLL(str(path))
            for name in map("".join, product(("scipy_", ""), ["openblas_{}_num_threads"], ("64_", ""))):
                if hasattr(library, name.format("set")):
                    controls.append((getattr(library, name.format("get")), getattr(library, name.format("set"))))
    return controls


# Spreading large array work over the cores. NumPy releases the interpreter while it computes.


Result = TypeVar("Result")
MOST_THREADS = 4


def threaded(work: Callable[..., Result], *arguments: Sequence[Any], least: int = 2) -> Iterator[Result]:
    """Like `map`, on threads if there are at `least` so many calls."""
    if len(arguments[0]) < least:
        yield from map(work, *arguments)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        yield from threads.map(work, *arguments)


# Running per-case work in parallel, with progress.


Item = TypeVar("Item")

_MOST_JOBS = 4  # by default, as each holds a whole scan in memory
_DIED = "A worker died, perhaps for lack of memory. Run the command again to resume."
_PULSE = 0.25  # seconds between chances to cancel


@dataclass(frozen=True)
class WorkerPool:
    executor: Executor
    progress: Progress

    def map(self, stage: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The results in the items' order. A failure or a cancel drops the work that has not begun."""
        futures = [self.executor.submit(work, item) for item in items]
        waiting = set(futures)
        try:
            while waiting:
                self.progress(stage, len(futures) - len(waiting), len(futures))
                done, waiting = wait(waiting, _PULSE, FIRST_COMPLETED)
                for future in done:
                    future.result()
        except BrokenExecutor as error:
            raise OSError(_DIED) from error
        finally:
            for future in waiting:
                future.cancel()
        self.progress(stage, len(futures), len(futures))
        return [future.result() for future in futures]


@contextmanager
def worker_pool(jobs: int | None, executor: Executor | str | None, progress: Progress) -> Iterator[WorkerPool]:
    """A runner on the given executor, on the Dask scheduler at the given address, or on `jobs` threads.

    The heavy steps release the interpreter's lock. Unlike processes, threads need no guard in the user's script.
    """
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise InputError(f"jobs must be a whole number of at least 1, not {jobs!r}.")
    if isinstance(executor, str):
        with _dask(executor) as cluster:
            yield WorkerPool(cluster, progress)
        return
    with one_blas_thread(), ThreadPoolExecutor(jobs or min(os.cpu_count() or 1, _MOST_JOBS)) as threads:
        yield WorkerPool(executor or threads, progress)


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise InputError('A scheduler needs Dask. Install it with: pip install "dask[distributed]"') from error
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}. Check the address, and that it runs.") from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise OSError(_DIED) from error
