"""Keeping linear algebra on the calling thread.

NumPy and SciPy each bring an OpenBLAS whose threads spin while they wait for one another. On matrices of a few hundred
rows they gain nothing, and when another program holds a core they turn a fifth of a second into many seconds.
threadpoolctl does this job too, but Slicer does not bundle it. Builds on Apple's Accelerate or on MKL are left alone.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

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
