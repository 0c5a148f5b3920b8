"""Guards around SimpleITK's readers and writers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock

from shapemc.errors import InputError
from shapemc.io.files import FilePath, ending

# The NRRD and HDF5 libraries inside ITK keep global state, and crash if two threads use them at once.
_NRRD, _HDF5 = Lock(), Lock()


@contextmanager
def itk_reading(path: FilePath, kind: str) -> Iterator[None]:
    """Turn a failure to read the file as `kind` into an InputError."""
    try:
        with _turn_at(path):
            yield
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].rpartition("): ")[2].rstrip(".")
        raise InputError(f"Cannot read this as {kind} ({cause}). Copy or export it again.") from error


@contextmanager
def itk_writing(path: FilePath) -> Iterator[None]:
    """Turn a failure to write into an OSError."""
    try:
        with _turn_at(path):
            yield
    except RuntimeError as error:
        raise OSError(f"Cannot write {path}. Is the disk full, or the folder read-only?") from error


def _turn_at(path: FilePath) -> AbstractContextManager[object]:
    if ending(path).endswith((".nrrd", ".nhdr")):
        return _NRRD
    return _HDF5 if ending(path) == ".h5" else nullcontext()
