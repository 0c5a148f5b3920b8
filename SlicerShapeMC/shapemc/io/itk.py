"""Guards around SimpleITK's readers and writers."""

import locale
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Lock

from shapemc.errors import InputError
from shapemc.io.files import FilePath, check_spelling, ending

# The NRRD and HDF5 libraries inside ITK keep global state, and crash if two threads use them at once.
_LOCKS = dict.fromkeys((".nrrd", ".seg.nrrd", ".nhdr", ".seg.nhdr"), Lock()) | {".h5": Lock()}


@contextmanager
def itk_reading(path: FilePath, kind: str) -> Iterator[None]:
    """Turn a failure to read the file as `kind` into an InputError."""
    try:
        with _turn_at(path):
            yield
    except (RuntimeError, UnicodeDecodeError) as error:  # the latter if ITK's message quotes the damage
        cause = str(error).strip().splitlines()[-1].rpartition("): ")[2].rstrip(".")
        raise InputError(f"Cannot read this as {kind} ({cause}). Copy or export it again.") from error


@contextmanager
def itk_writing(path: FilePath) -> Iterator[None]:
    """Turn a failure to write into an OSError."""
    try:
        with _turn_at(path):
            yield
    except RuntimeError as error:
        raise OSError(f"Cannot write {path}. Is the disk full?") from error


@contextmanager
def _turn_at(path: FilePath) -> Iterator[None]:
    check_spelling(path)
    if sys.platform == "win32":  # ITK gives names to the C library in UTF-8, which it takes only in such a locale
        with suppress(locale.Error):  # before Windows 10
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")
    with _LOCKS.get(ending(path), nullcontext()):
        yield
