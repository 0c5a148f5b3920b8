"""Running per-case work in parallel, with progress."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from shapemc.blas import one_blas_thread
from shapemc.errors import InputError
from shapemc.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_JOBS = 4  # by default, as each holds a whole scan in memory
_DIED = "A worker died, perhaps for lack of memory. Run the command again to resume."
_PULSE = 0.25  # seconds between chances to cancel


@dataclass(frozen=True)
class Runner:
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
def running(jobs: int | None, executor: Executor | str | None, progress: Progress) -> Iterator[Runner]:
    """A runner on the given executor, on the Dask scheduler at the given address, or on `jobs` threads.

    The heavy steps release the interpreter's lock. Unlike processes, threads need no guard in the user's script.
    """
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise InputError(f"jobs must be a whole number of at least 1, not {jobs!r}.")
    if isinstance(executor, str):
        with _dask(executor) as cluster:
            yield Runner(cluster, progress)
        return
    with one_blas_thread(), ThreadPoolExecutor(jobs or min(os.cpu_count() or 1, _MOST_JOBS)) as threads:
        yield Runner(executor or threads, progress)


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
