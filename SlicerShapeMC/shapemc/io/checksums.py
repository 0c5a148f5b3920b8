"""Whether compressed voxels arrived whole. ITK stops before the checksum, or ignores it, and returns wrong values."""

import gzip
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shapemc.errors import InputError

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
