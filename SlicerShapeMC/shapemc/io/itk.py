"""Guards around SimpleITK's readers and writers."""

import locale
import math
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.io.files import FilePath, check_spelling, ending

MAX_VOXELS = 2**31  # 1024 × 1024 × 2048
# The NRRD and HDF5 libraries inside ITK keep global state. NRRD's is its list of errors, so two that fail crash.
_LOCKS = dict.fromkeys((".nrrd", ".seg.nrrd", ".nhdr", ".seg.nhdr"), Lock()) | {".h5": Lock()}


def check_size(*sizes: int) -> None:
    if math.prod(sizes) > MAX_VOXELS:
        raise InputError(f"{math.prod(sizes):,} voxels are over the limit of {MAX_VOXELS:,}. Crop or resample it.")


def itk_header(path: Path, image_io: str) -> sitk.ImageFileReader:
    """A reader that has read the image's header, and found its size within the limit."""
    reader = sitk.ImageFileReader()
    with itk_reading(path, "an image"):
        reader.SetImageIO(image_io)
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    check_size(*reader.GetSize(), reader.GetNumberOfComponents())
    return reader


@contextmanager
def itk_reading(path: FilePath, kind: str, alone: bool = True) -> Iterator[None]:
    """Turn a failure to read the file as `kind` into an InputError. `alone` waits for others who use its library."""
    try:
        with _turn_at(path) if alone else nullcontext():
            yield
    except (RuntimeError, UnicodeDecodeError) as error:  # the latter if ITK's message quotes the damage
        if unknown := re.search(r'create an instance of "?(\w+Transform)', str(error)):
            raise InputError(f"SimpleITK has no {unknown[1]}. Convert it to a displacement field in Slicer.") from error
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
def set_apart(path: Path) -> Iterator[Path]:
    """A copy in a folder of its own, with its ending in lower case, for a name that ITK would misunderstand."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(shutil.copyfile(path, Path(folder) / f"copy{ending(path)}"))


@contextmanager
def _turn_at(path: FilePath) -> Iterator[None]:
    check_spelling(path)
    if sys.platform == "win32":  # ITK gives names to the C library in UTF-8, which it takes only in such a locale
        with suppress(locale.Error):  # before Windows 10
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")
    with _LOCKS.get(ending(path), nullcontext()):
        yield
