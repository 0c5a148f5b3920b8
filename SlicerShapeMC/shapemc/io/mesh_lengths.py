"""Whether a mesh file is as long as its header says. VTK crashes on some that are not, and reads part of others."""

import re
from pathlib import Path

from shapemc.io.files import ending

_PLY_BYTES = {b"char": 1, b"uchar": 1, b"short": 2, b"ushort": 2, b"int": 4, b"uint": 4, b"float": 4, b"double": 8}


def is_whole(path: Path) -> bool:
    check = {".ply": _ply_is_whole, ".stl": _stl_is_whole, ".vtk": _vtk_is_whole}.get(ending(path))
    try:
        return check is None or check(path.read_bytes())
    except (ValueError, LookupError):
        return False


def _stl_is_whole(content: bytes) -> bool:
    is_text = content.lstrip().lower().startswith(b"solid") and b"endsolid" in content[-1000:].lower()
    return is_text or len(content) >= 84 + 50 * int.from_bytes(content[80:84], "little")


def _ply_is_whole(content: bytes) -> bool:
    header, _, body = content.partition(b"end_header")
    counts, least = [], 0
    for words in map(bytes.split, header.splitlines()):
        if words[:1] == [b"element"]:
            counts.append(int(words[2]))
            items = 3 if words[1] == b"face" else 0
        elif words[:1] == [b"property"] and words[1] == b"list":
            least += counts[-1] * (_size(words[2]) + items * _size(words[3]) * words[4].startswith(b"vertex"))
        elif words[:1] == [b"property"]:
            least += counts[-1] * _size(words[1])
    if b"format ascii" in header:
        return len(body.strip().splitlines()) >= sum(counts) > 0
    return len(body) > least > 0


def _size(kind: bytes) -> int:
    return _PLY_BYTES.get(kind) or int(kind.lstrip(b"uintfloa")) // 8  # such as uint8 or float32


def _vtk_is_whole(content: bytes) -> bool:
    """Each block of numbers ends before the file does."""
    is_text = re.search(rb"^ASCII", content[:1024], re.MULTILINE | re.IGNORECASE)
    for found in re.finditer(rb"\n(POINTS|POLYGONS|TRIANGLE_STRIPS|LINES|CELLS) (\d+) (\w+) *\r?\n", content):
        count = 3 * int(found[2]) if found[1] == b"POINTS" else int(found[3])
        rest = content[found.end() :]
        wide = found[3] == b"double" or b"vtktypeint64" in rest[:30]
        count += int(found[2]) if rest.startswith(b"OFFSETS") else 0
        if (len(rest.split(maxsplit=count)) if is_text else len(rest) // (8 if wide else 4)) < count:
            return False
    return b"POINTS" in content
