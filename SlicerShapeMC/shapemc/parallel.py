"""Using the processor's cores, and not using more threads than there are cores.

There are three tools, from the coarsest to the finest:

- `worker_pool` runs one task for each case, on threads or on a Dask cluster. It reports progress and can be cancelled.
- `threaded_map` spreads the chunks of one large array computation over threads.
- `one_blas_thread` stops the linear algebra library from starting threads of its own.

Threads are enough, because NumPy, SciPy and SimpleITK release Python's global interpreter lock while they compute.
Unlike processes, threads need no `if __name__ == "__main__"` guard in the user's script.

Loading a model imports this module, so it imports neither SciPy nor Dask until they are needed.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shapemc.errors import InputError
from shapemc.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

# These three were set by trial during development.
MAX_DEFAULT_THREADS = 4  # each thread of a worker pool may hold a whole scan in memory
PROGRESS_INTERVAL_SECONDS = 0.25  # the longest time between two chances to cancel
DASK_TIMEOUT_SECONDS = 10  # how long to wait for the scheduler to answer

WORKER_DIED_MESSAGE = "A worker died, perhaps for lack of memory. Run the command again to resume."

# The names of OpenBLAS's thread functions differ between releases of NumPy and SciPy. The blank is "get" or "set".
OPENBLAS_FUNCTION_NAMES = (
    "scipy_openblas_{}_num_threads64_",
    "scipy_openblas_{}_num_threads",
    "openblas_{}_num_threads64_",
    "openblas_{}_num_threads",
)

# The thread counts that each open `one_blas_thread` block will restore. The first entry is the user's own setting.
_saved_blas_thread_counts: list[list[int]] = []
_blas_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerPool:
    """An executor that runs the tasks, and the callback that is told of their progress. See `worker_pool`."""

    executor: Executor
    progress: Progress

    def map(self, stage: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `work(item)` for each item, in the order of the items, and report the progress as `stage`.

        If a task fails or the callback cancels, the tasks that have not begun are dropped.
        """
        futures = [self.executor.submit(work, item) for item in items]
        unfinished = set(futures)
        try:
            while unfinished:
                self.progress(stage, len(futures) - len(unfinished), len(futures))
                finished, unfinished = wait(unfinished, PROGRESS_INTERVAL_SECONDS, FIRST_COMPLETED)
                for future in finished:
                    future.result()  # raises the task's exception without waiting for the other tasks
        except BrokenExecutor as error:
            raise OSError(WORKER_DIED_MESSAGE) from error
        finally:
            for future in unfinished:
                future.cancel()
        self.progress(stage, len(futures), len(futures))
        return [future.result() for future in futures]


@contextmanager
def worker_pool(jobs: int | None, executor: Executor | str | None, progress: Progress) -> Iterator[WorkerPool]:
    """Provide a `WorkerPool` for the duration of the block.

    Args:
        jobs: The number of threads, or None for one for each core, up to `MAX_DEFAULT_THREADS`.
        executor: An executor to use instead of threads, or the address of a Dask scheduler.
        progress: The callback that the pool reports to.
    """
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise InputError(f"jobs must be a whole number of at least 1, not {jobs!r}.")
    if isinstance(executor, str):
        with _dask_executor(executor) as cluster:
            yield WorkerPool(cluster, progress)
    else:
        with one_blas_thread(), ThreadPoolExecutor(jobs or _default_thread_count()) as threads:
            yield WorkerPool(executor or threads, progress)


def threaded_map(work: Callable[..., Result], *arguments: Sequence[Any], min_calls: int = 2) -> Iterator[Result]:
    """Yield the same results as `map(work, *arguments)`, computed on several threads.

    With fewer than `min_calls` calls, starting threads is not worth its cost, and the calling thread does the work.
    """
    call_count = len(arguments[0])
    if call_count < min_calls:
        yield from map(work, *arguments)
    else:
        with ThreadPoolExecutor(_default_thread_count()) as threads:
            yield from threads.map(work, *arguments)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit OpenBLAS to one thread, in the whole process, for the duration of the block. Blocks may be nested.

    The wheels of NumPy and SciPy each contain an OpenBLAS whose threads use the processor while they wait for one
    another. On matrices of a few hundred rows these threads gain nothing. When another program occupies a core, they
    can turn a fifth of a second into many seconds.

    The package threadpoolctl does the same job, but Slicer does not bundle it. Builds of NumPy that use Apple's
    Accelerate or Intel's MKL are not affected.
    """
    with _blas_lock:
        libraries = _openblas_libraries()
        _saved_blas_thread_counts.append([library.get_thread_count() for library in libraries])
        for library in libraries:
            library.set_thread_count(1)
    try:
        yield
    finally:
        with _blas_lock:
            for library, count in zip(libraries, _saved_blas_thread_counts.pop(), strict=True):
                library.set_thread_count(count)


def _default_thread_count() -> int:
    return min(os.cpu_count() or 1, MAX_DEFAULT_THREADS)


@contextmanager
def _dask_executor(address: str) -> Iterator[Executor]:
    """Provide an executor that runs its tasks on the Dask cluster whose scheduler is at `address`."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise InputError('A scheduler needs Dask. Install it with: pip install "dask[distributed]"') from error
    try:
        client = Client(address, timeout=DASK_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        message = f"No Dask scheduler answers at {address}. Check the address, and that the scheduler is running."
        raise InputError(message) from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise OSError(WORKER_DIED_MESSAGE) from error


class _OpenBlas(NamedTuple):
    """The functions that control the threads of one copy of OpenBLAS."""

    get_thread_count: Callable[[], int]
    set_thread_count: Callable[[int], object]


@cache
def _openblas_libraries() -> list[_OpenBlas]:
    """Return the copies of OpenBLAS that came with NumPy and SciPy."""
    libraries = []
    for path in [*_openblas_files("numpy"), *_openblas_files("scipy")]:
        library = ctypes.CDLL(str(path))
        for name in OPENBLAS_FUNCTION_NAMES:
            if hasattr(library, name.format("set")):
                getter = getattr(library, name.format("get"))
                setter = getattr(library, name.format("set"))
                libraries.append(_OpenBlas(getter, setter))
    return libraries


def _openblas_files(package: str) -> list[Path]:
    """Return the OpenBLAS files in the wheel of an installed package."""
    package_folder = Path(str(import_module(package).__file__)).parent
    linux_and_windows_folder = package_folder.with_name(f"{package}.libs")
    macos_folder = package_folder / ".dylibs"
    return [*linux_and_windows_folder.glob("*openblas*"), *macos_folder.glob("*openblas*")]
