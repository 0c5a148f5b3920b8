"""From what the user points at to named cases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from glob import glob
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

from shapemc.errors import InputError
from shapemc.imaging.lung_labels import lung_named
from shapemc.io.files import ending, is_dicom, visible_files
from shapemc.io.images import IMAGE_FORMATS, is_image
from shapemc.io.meshes import MESH_FORMATS, is_mesh
from shapemc.io.points import POINT_FORMATS
from shapemc.io.shapeworks import read_project
from shapemc.io.transforms import TRANSFORM_FORMATS

WORK_FOLDER = ".shapemc-work"  # marks an output folder
_KNOWN = (*IMAGE_FORMATS, *MESH_FORMATS, *POINT_FORMATS, *TRANSFORM_FORMATS, ".dcm")
_NEVER_CASES = (".raw", ".zraw", ".gz", ".md", ".db", ".ini", ".mtl")  # the data of a header file, and clutter
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 150  # bytes

Inputs = Any
"""A path, folder, pattern, image, mesh or array of points; several of them; or a mapping from names to them."""


@dataclass(frozen=True, eq=False)
class Source:
    """A case's name, and its `Path` or the object that holds it."""

    name: str
    data: Any

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else self.name


def gather(inputs: Inputs, exclude: Iterable[str] = (), anonymize: bool = False) -> tuple[list[Source], list[str]]:
    """The cases, under names that are distinct and safe as file names, and notes on the files passed over."""
    notes: list[str] = []
    only = inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs
    if isinstance(only, str | PathLike) and ending(only) == ".swproj":
        inputs = read_project(only)
    if isinstance(inputs, Mapping):
        names = [_safe(str(name)) for name in inputs]
        found = [Path(data) if isinstance(data, str | PathLike) else data for data in inputs.values()]
    else:
        single = isinstance(inputs, str | PathLike) or is_image(inputs) or is_mesh(inputs)
        if not single and not isinstance(inputs, Iterable):
            raise InputError(f"A {type(inputs).__name__} is not a list of cases. Give paths, images or meshes.")
        found = [data for given in ([inputs] if single else inputs) for data in _expanded(given, notes)]
        names = _names(found)
    sources = [Source(name, data) for name, data in zip(_numbered(names), found, strict=True)]
    if anonymize:  # before any is excluded, so that the numbers stay
        digits = max(3, len(str(len(sources))))
        ranks = {source: rank for rank, source in enumerate(sorted(sources, key=lambda source: source.name), 1)}
        sources = [replace(source, name=f"case_{ranks[source]:0{digits}}") for source in sources]
    for unwanted in [exclude] if isinstance(exclude, str | PathLike) else exclude:
        meant = [source for source in sources if _is_meant(source, unwanted)]
        if len(meant) != 1:
            raise InputError(f"Cannot exclude {unwanted}: it names {len(meant)} cases. Use a name from cases.csv.")
        sources.remove(meant[0])
    return sources, notes


def stem(path: PurePath) -> str:
    """The name less its format's ending."""
    return path.name[: -len(ending(path))] if ending(path) in _KNOWN else path.name


def lobe_files(folder: Path) -> list[Path]:
    """The masks in a folder that holds one case as a file for each lung or lobe, as TotalSegmentator writes it."""
    return [path for path in visible_files(folder) if ending(path) in IMAGE_FORMATS and lung_named(stem(path))]


def _expanded(given: Any, notes: list[str]) -> list[Any]:
    if not isinstance(given, str | PathLike):
        return [given]
    path = Path(given).expanduser()
    if not path.exists() and (matches := sorted(glob(str(path)))):  # noqa: PTH207  Windows' shells leave patterns as they are
        return [case for match in matches for case in _expanded(match, notes)]
    return (_cases_in(path, notes) or [path]) if path.is_dir() else [path]


def _cases_in(folder: Path, notes: list[str]) -> list[Path]:
    """A folder's own images and meshes, else its point files, and its DICOM folders; if it has none, its folders'."""
    files = visible_files(folder)
    cases = [path for path in files if ending(path) in (*IMAGE_FORMATS, *MESH_FORMATS)]
    if lobe_files(folder) or (not cases and _holds_dicom(folder)):
        return [folder]
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    below = [case for path in inner if not (path / WORK_FOLDER).exists() for case in _cases_in(path, [])]
    if not cases and not any(ending(case) not in POINT_FORMATS for case in below):
        points = [path for path in files if ending(path) in POINT_FORMATS]
        # ShapeWorks writes each subject twice, and the aligned copy says nothing new.
        points = [path for path in points if path.name.endswith("_local.particles")] or points
        cases = points if len(points) > 1 or not below else []
    cases += [case for case in below if case.is_dir() or not cases]
    others = [path for path in [*folder.rglob("*")] if _is_passed_over(path, folder, set(cases))]
    if others and cases:
        listed = ", ".join(str(path.relative_to(folder)) for path in sorted(others)[:5])
        notes.append(f"Passed over {len(others)} files in {folder}: {listed}{', …' if len(others) > 5 else '.'}")
    return cases


def _is_passed_over(path: Path, folder: Path, cases: set[Path]) -> bool:
    inside = [folder / parent for parent in path.relative_to(folder).parents]
    hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    if hidden or path in cases or path.parent in cases or ending(path) in _NEVER_CASES:
        return False
    return path.is_file() and not any((parent / WORK_FOLDER).exists() for parent in inside[:-1])


def _holds_dicom(folder: Path) -> bool:
    return any(is_dicom(path) for path in visible_files(folder) if path.name.upper() != "DICOMDIR")


def _names(found: list[Any]) -> list[str]:
    """Files' stems. Where they collide, the folders that tell them apart go in front."""
    paths = {i: data.absolute() for i, data in enumerate(found) if isinstance(data, Path)}
    names = [
        _safe(stem(paths[i].resolve() if paths[i].is_dir() else paths[i])) if i in paths else f"case_{i + 1:03}"
        for i in range(len(found))
    ]
    for shared, count in Counter(name.casefold() for name in names).items():
        rivals = {
            i: path.parent.parts[::-1] for i, path in paths.items() if count > 1 and names[i].casefold() == shared
        }
        levels: list[int] = []
        for level in range(max(map(len, rivals.values()), default=0)):
            told = [
                {tuple(folders[k : k + 1] for k in tried) for folders in rivals.values()}
                for tried in (levels, [*levels, level])
            ]
            if len(told[1]) > len(told[0]):
                levels.append(level)
        for i, folders in rivals.items():
            names[i] = _safe("_".join([*(folders[k] for k in reversed(levels) if k < len(folders)), names[i]]))
    return names


def _numbered(names: list[str]) -> list[str]:
    """Names that still collide, also by letter case, get a number."""
    taken: dict[str, str] = {}
    for name in names:
        tries = (name if number == 1 else f"{name}_{number}" for number in range(1, len(names) + 2))
        free = next(tried for tried in tries if tried.casefold() not in taken)
        taken[free.casefold()] = free
    return list(taken.values())


def _safe(name: str) -> str:
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", unicodedata.normalize("NFC", name)).strip(". ")
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name


def _is_meant(source: Source, unwanted: str) -> bool:
    if isinstance(source.data, Path) and (
        source.data.name == unwanted or source.data.resolve() == Path(unwanted).resolve()
    ):
        return True
    return source.name == unwanted
