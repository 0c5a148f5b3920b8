"""Guards around SimpleITK's readers and writers."""

import gzip
import locale
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import SimpleITK as sitk

from shapemc.errors import InputError
from shapemc.io.files import FilePath, check_spelling, file_ending

# Whether compressed voxels arrived whole. ITK stops before the checksum, or ignores it, and returns wrong values.


DAMAGED = "The file is damaged or cut short. Copy or export it again."


def check_stream(path: Path, start: int, content: Iterable[Any], least: int = 0) -> None:
    """Refuse a damaged gzip or zlib stream that runs from `start` to the end, or one of under `least` bytes.

    `content` is what it should hold, in pieces: if they give its checksum, it need not be inflated again.
    """
    with path.open("rb") as file:
        file.seek(start)
        is_gzip = file.read(2) == b"\x1f\x8b"
        add, total = (zlib.crc32, 0) if is_gzip else (zlib.adler32, 1)
        for piece in content:
            total = add(piece, total)
        end = trailer(path)
        if total == (int.from_bytes(end[:4], "little") if is_gzip else int.from_bytes(end[4:], "big")):
            return
        file.seek(start)
        try:
            length = len((gzip.decompress if is_gzip else zlib.decompress)(file.read()))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(DAMAGED) from error
    if length < least:
        raise InputError(DAMAGED)


def trailer(path: Path) -> bytes:
    """The last eight bytes. Those of gzip are the content's CRC and length; zlib ends with its Adler sum."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8))
        return file.read()


# The text at the top of NRRD and MetaImage files, of which SimpleITK keeps only a part.


@dataclass(frozen=True)
class Header:
    """The fields, by their names in lower case without spaces, and where the voxels' bytes begin."""

    fields: dict[str, str]
    data: Path
    start: int

    @classmethod
    def of(cls, path: Path) -> "Header":
        fields, is_nrrd = {}, file_ending(path) not in (".mha", ".mhd")
        with path.open("rb") as file:
            for line in file:
                if field := re.match(r"([\w ]+?) *(?:: |=) *(.*)", line.decode(errors="replace").strip()):
                    fields[field[1].lower().replace(" ", "")] = field[2]
                if (is_nrrd and not line.strip()) or "elementdatafile" in fields:
                    break
            start = file.tell()
        named = fields.get("datafile") or fields.get("elementdatafile", "LOCAL")
        return cls(fields, path, start) if named.upper() == "LOCAL" else cls(fields, path.parent / named, 0)

    @property
    def is_compressed(self) -> bool:
        """Whether the voxels are one gzip or zlib stream, and not raw or spread over several files."""
        stated = self.fields.get("encoding") or self.fields.get("compresseddata", "")
        return stated.lower() in ("gz", "gzip", "true") and os.path.isfile(self.data)  # noqa: PTH113 (never raises)


# Guards around SimpleITK's readers and writers.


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
        yield Path(shutil.copyfile(path, Path(folder) / f"copy{file_ending(path)}"))


@contextmanager
def _turn_at(path: FilePath) -> Iterator[None]:
    check_spelling(path)
    if sys.platform == "win32":  # ITK gives names to the C library in UTF-8, which it takes only in such a locale
        with suppress(locale.Error):  # before Windows 10
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")
    with _LOCKS.get(file_ending(path), nullcontext()):
        yield
