"""Checks around SimpleITK's readers and writers.

They add what ITK lacks: a limit on an image's size, a test of the checksum of compressed voxels, errors that a user
can act on, and locks for the formats whose libraries are not safe to use from several threads.
"""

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
from shapemc.io.files import FilePath, check_utf8_name, file_ending, incomplete_write_error

MAX_VOXELS = 2**31  # The limit that docs/reference/formats.md states, such as 1024 × 1024 × 2048.
DAMAGED_MESSAGE = "The file is damaged or cut short. Copy or export it again."
NRRD_FORMATS = (".nrrd", ".nhdr", ".seg.nrrd", ".seg.nhdr")
METAIMAGE_FORMATS = (".mha", ".mhd")

GZIP_MAGIC = b"\x1f\x8b"  # The first two bytes of a gzip stream.
GZIP_LENGTH_MODULUS = 2**32  # A gzip stream states its length in four bytes.
NIFTI_HEADER_BYTES = 352  # The NIfTI-1 header, and the four bytes that say that it has no extension.

# The NRRD and HDF5 libraries inside ITK keep global state. For NRRD that is its list of errors, so the process crashes
# if two threads fail at the same time.
_NRRD_LOCK = Lock()
_LOCKS = {**dict.fromkeys(NRRD_FORMATS, _NRRD_LOCK), ".h5": Lock()}


@dataclass(frozen=True)
class Header:
    """The text header of a NRRD or MetaImage file, of which SimpleITK keeps only a part.

    Attributes:
        fields: The values by their names, which are in lower case and without spaces.
        data: The file that holds the voxels: the header's own file, or the one that it names.
        start: The offset of the voxels in that file, in bytes.
    """

    fields: dict[str, str]
    data: Path
    start: int

    @classmethod
    def read(cls, path: Path) -> "Header":
        """Read the header of a file."""
        is_nrrd = file_ending(path) not in METAIMAGE_FORMATS
        fields = {}
        with path.open("rb") as file:
            for line in file:
                # NRRD writes "name: value", and MetaImage writes "Name = value".
                field = re.match(r"([\w ]+?) *(?:: |=) *(.*)", line.decode(errors="replace").strip())
                if field:
                    name = field[1].lower().replace(" ", "")
                    fields[name] = field[2]
                # A NRRD header ends with an empty line, and a MetaImage header ends with ElementDataFile.
                if (is_nrrd and not line.strip()) or "elementdatafile" in fields:
                    break
            header_length = file.tell()

        data_name = fields.get("datafile") or fields.get("elementdatafile", "LOCAL")
        if data_name.upper() == "LOCAL":
            return cls(fields, data=path, start=header_length)
        return cls(fields, data=path.parent / data_name, start=0)

    @property
    def is_compressed(self) -> bool:
        """Whether the voxels are one gzip or zlib stream, and neither raw nor spread over several files."""
        encoding = self.fields.get("encoding") or self.fields.get("compresseddata", "")
        # Unlike Path.is_file, os.path.isfile does not raise for a damaged name.
        return encoding.lower() in ("gz", "gzip", "true") and os.path.isfile(self.data)  # noqa: PTH113


def open_image(path: Path, image_io: str) -> sitk.ImageFileReader:
    """Return a reader that has read the image's header, and refuse an image that is too large."""
    reader = sitk.ImageFileReader()
    with itk_reading(path, "an image"):
        reader.SetImageIO(image_io)
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    check_size(*reader.GetSize(), reader.GetNumberOfComponents())
    return reader


def check_size(*sizes: int) -> None:
    """Refuse an image with these sizes along its axes if it has too many voxels."""
    voxel_count = math.prod(sizes)
    if voxel_count > MAX_VOXELS:
        raise InputError(f"{voxel_count:,} voxels are over the limit of {MAX_VOXELS:,}. Crop or resample it.")


def check_compressed_stream(path: Path, start: int, content: Iterable[Any] = (), min_length: int = 0) -> None:
    """Refuse a damaged gzip or zlib stream that runs from byte `start` to the end of the file.

    ITK stops reading before the stream's checksum, or ignores it, and so returns wrong voxels from a damaged file.
    If the bytes that ITK has read give that checksum, the stream is sound. Otherwise gzip or zlib decompresses it
    again and decides. Doing that for every file was measured to make `shapemc segment` 23% slower on a CT of
    512 × 512 × 133 voxels.

    Args:
        path: The file that holds the stream.
        start: The offset of the stream in that file.
        content: The uncompressed bytes that the stream should hold, as bytes or arrays in their order.
        min_length: The number of uncompressed bytes that the header states.
    """
    with path.open("rb") as file:
        file.seek(start)
        is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        if _matches_checksum(content, _read_trailer(path), is_gzip):
            return
        file.seek(start)
        decompress = gzip.decompress if is_gzip else zlib.decompress
        try:
            length = len(decompress(file.read()))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(DAMAGED_MESSAGE) from error
    if length < min_length:
        raise InputError(DAMAGED_MESSAGE)


def stated_gzip_length(path: Path) -> int:
    """Return the uncompressed length, in bytes, that the gzip stream at the end of a file states."""
    return int.from_bytes(_read_trailer(path)[4:], "little")


def _read_trailer(path: Path) -> bytes:
    """Return the last eight bytes of a file. A gzip stream ends with its CRC-32 and its length, of four bytes each."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8))
        return file.read()


def _matches_checksum(content: Iterable[Any], trailer: bytes, is_gzip: bool) -> bool:
    """Return whether the content gives the checksum in a stream's trailer. A zlib stream ends with its Adler-32."""
    if is_gzip:
        update_checksum = zlib.crc32
        stated_checksum = int.from_bytes(trailer[:4], "little")
    else:
        update_checksum = zlib.adler32
        stated_checksum = int.from_bytes(trailer[4:], "big")
    checksum = update_checksum(b"")
    for piece in content:
        checksum = update_checksum(piece, checksum)
    return checksum == stated_checksum


@contextmanager
def itk_reading(path: FilePath, kind: str, *, lock: bool = True) -> Iterator[None]:
    """Turn ITK's failure to read a file into an InputError.

    Args:
        path: The file that the block reads.
        kind: What the file should be, for the message, such as "an image".
        lock: Whether to wait for other threads that use the library of this format.
    """
    try:
        with _exclusive_access(path) if lock else nullcontext():
            yield
    except (RuntimeError, UnicodeDecodeError) as error:  # The second is raised if ITK's message quotes damaged bytes.
        unknown_type = re.search(r'create an instance of "?(\w+Transform)', str(error))
        if unknown_type:
            message = f"SimpleITK has no {unknown_type[1]}. Convert it to a displacement field in Slicer."
            raise InputError(message) from error
        # ITK's last line is like "ITK ERROR: NrrdImageIO(0x55d0): the cause."
        last_line = str(error).strip().splitlines()[-1]
        cause = last_line.rpartition("): ")[2].rstrip(".")
        raise InputError(f"Cannot read this as {kind} ({cause}). Copy or export it again.") from error


@contextmanager
def itk_writing(path: FilePath) -> Iterator[None]:
    """Turn ITK's failure to write a file into an OSError."""
    try:
        with _exclusive_access(path):
            yield
    except RuntimeError as error:
        raise incomplete_write_error(path) from error


def write_whole_image(image: sitk.Image, draft: Path, path: FilePath, compression_level: int | None) -> None:
    """Write an image to `draft`, and raise OSError, which names `path`, unless the file is complete.

    ITK reports no failed write of a NIfTI file, and in other formats none of the last bytes. So the length that the
    file states is compared with the right one. Without a `compression_level`, only `.nii.gz` is compressed.
    """
    with itk_writing(path):
        sitk.WriteImage(image, str(draft), compression_level is not None, compression_level or -1)

    ending = file_ending(draft)
    voxel_bytes = image.GetNumberOfPixels() * image.GetNumberOfComponentsPerPixel() * image.GetSizeOfPixelComponent()
    if ending == ".nii":
        is_complete = draft.stat().st_size == NIFTI_HEADER_BYTES + voxel_bytes
    elif ending == ".nii.gz":
        is_complete = stated_gzip_length(draft) == (NIFTI_HEADER_BYTES + voxel_bytes) % GZIP_LENGTH_MODULUS
    elif ending in NRRD_FORMATS and compression_level is not None:
        is_complete = stated_gzip_length(draft) == voxel_bytes % GZIP_LENGTH_MODULUS
    else:
        header = Header.read(draft)
        is_complete = draft.stat().st_size == header.start + int(header.fields.get("compresseddatasize") or voxel_bytes)
    if not is_complete:
        raise incomplete_write_error(path)


@contextmanager
def temporary_copy(path: Path) -> Iterator[Path]:
    """Yield a copy in a folder of its own, with its ending in lower case, for a name that ITK would misunderstand."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder) / f"copy{file_ending(path)}"
        shutil.copyfile(path, copy)
        yield copy


@contextmanager
def _exclusive_access(path: FilePath) -> Iterator[None]:
    """Make sure that ITK can open this path, and hold the lock of its format if that has one."""
    check_utf8_name(path)
    if sys.platform == "win32":
        # ITK passes names to the C library in UTF-8, which needs this locale. It exists since Windows 10.
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")
    with _LOCKS.get(file_ending(path), nullcontext()):
        yield
