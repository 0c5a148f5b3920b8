"""Case names that are distinct, and safe as file names on every system."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from shapemc.io.files import ending
from shapemc.io.images import IMAGE_FORMATS
from shapemc.io.meshes import MESH_FORMATS
from shapemc.io.points import POINT_FORMATS
from shapemc.io.transforms import TRANSFORM_FORMATS

_KNOWN = (*IMAGE_FORMATS, *MESH_FORMATS, *POINT_FORMATS, *TRANSFORM_FORMATS, ".dcm")
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 100  # bytes, which leaves the folders room within the 260 letters of a path on Windows


def stem(path: PurePath) -> str:
    """The name less its format's ending."""
    return path.name[: -len(ending(path))] if ending(path) in _KNOWN else path.name


def names_for(cases: Sequence[Any]) -> list[str]:
    """Paths' stems, and numbers for other objects. Where stems collide, the folders that differ go in front."""
    names = [f"case_{number:03}" for number in range(1, len(cases) + 1)]
    namesakes: dict[str, dict[int, Path]] = defaultdict(dict)
    for index, case in enumerate(cases):
        if isinstance(case, Path):
            path = case.resolve() if case.is_dir() else case.absolute()
            names[index] = stem(path)
            namesakes[safe(names[index]).casefold()][index] = path
    for paths in namesakes.values():
        for index, folders in zip(paths, _telling_folders(list(paths.values())), strict=True):
            names[index] = "_".join([*folders, names[index]])
    return distinct(names)


def distinct(names: Sequence[str]) -> list[str]:
    """The names made safe. Those that collide, also by letter case, get a number."""
    taken: dict[str, str] = {}
    for name in map(safe, names):
        tries = (name if number == 1 else f"{name}_{number}" for number in range(1, len(names) + 2))
        free = next(tried for tried in tries if tried.casefold() not in taken)
        taken[free.casefold()] = free
    return list(taken.values())


def _telling_folders(paths: list[Path]) -> list[tuple[str, ...]]:
    """For each path, the folders at those levels that tell more of the paths apart, going up from the files."""
    chosen: list[tuple[str, ...]] = [()] * len(paths)
    for level in range(1, max(len(path.parts) for path in paths)):
        longer = [(*path.parts[-level - 1 : -level], *below) for path, below in zip(paths, chosen, strict=True)]
        if len(set(longer)) > len(set(chosen)):
            chosen = longer
    return chosen


def safe(name: str) -> str:
    """The name as every system takes it for a file, with its accents composed as macOS may not have them."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", unicodedata.normalize("NFC", name)).strip(". ")
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name
