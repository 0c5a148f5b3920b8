"""From what the user points at to named cases."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import glob
from itertools import islice
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

from shapemc.errors import InputError
from shapemc.imaging.lung_labels import lung_from_name
from shapemc.io.files import MIN_SLICES, expand_home, file_ending, is_dicom, visible_files, visible_folders
from shapemc.io.images import IMAGE_FORMATS, is_image
from shapemc.io.meshes import MESH_FORMATS, is_mesh
from shapemc.io.points import POINT_FORMATS
from shapemc.io.shapeworks import read_project
from shapemc.io.transforms import TRANSFORM_FORMATS

# Case names that are distinct, and safe as file names on every system.


_KNOWN = (*IMAGE_FORMATS, *MESH_FORMATS, *POINT_FORMATS, *TRANSFORM_FORMATS, ".dcm")
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 100  # bytes, which leaves the folders room within the 260 letters of a path on Windows


def case_stem(path: PurePath) -> str:
    """The name less its format's ending."""
    return path.name[: -len(file_ending(path))] if file_ending(path) in _KNOWN else path.name


def names_for(cases: Sequence[Any]) -> list[str]:
    """Paths' stems, and numbers for other objects. Where stems collide, the folders that differ go in front."""
    names = [f"case_{number:03}" for number in range(1, len(cases) + 1)]
    namesakes: dict[str, dict[int, Path]] = defaultdict(dict)
    for index, case in enumerate(cases):
        if isinstance(case, Path):
            path = case.resolve() if case.is_dir() else case.absolute()
            names[index] = case_stem(path)
            namesakes[safe_name(names[index]).casefold()][index] = path
    for paths in namesakes.values():
        for index, folders in zip(paths, _telling_folders(list(paths.values())), strict=True):
            names[index] = "_".join([*folders, names[index]])
    return distinct(names)


def distinct(names: Sequence[str]) -> list[str]:
    """The names made safe. Those that collide, also by letter case, get a number."""
    taken: dict[str, str] = {}
    for name in map(safe_name, names):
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


def safe_name(name: str) -> str:
    """The name as every system takes it for a file, with its accents composed as macOS may not have them."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", unicodedata.normalize("NFC", name)).strip(". ")
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name


# Which cases a folder holds.


WORK_FOLDER = ".shapemc-work"  # marks an output folder
_NEVER_CASES = (".raw", ".zraw", ".gz", ".md", ".mtl")  # the data of a header file, and clutter


def cases_in(folder: Path) -> list[Path]:
    """A folder's own images and meshes, else its point files, and its DICOM folders; if it has none, its folders'."""
    files = visible_files(folder)
    own = [path for path in files if file_ending(path) in (*IMAGE_FORMATS, *MESH_FORMATS)]
    if lobe_files(folder) or (not own and _holds_scan(folder, files)):
        return [folder]
    below = [case for inner in _folders_in(folder) for case in cases_in(inner)]
    if own:
        return own + [case for case in below if case.is_dir()]
    points = [path for path in files if file_ending(path) in POINT_FORMATS]
    # ShapeWorks writes each subject twice, and the aligned copy says nothing new.
    points = [path for path in points if path.name.endswith("_local.particles")] or points
    are_the_cases = len(points) > 1 and all(file_ending(case) in POINT_FORMATS for case in below)
    return points if are_the_cases or not below else below


def passed_over(folder: Path, cases: set[Path]) -> list[Path]:
    """The files in and below the folder that belong to none of the cases."""
    own = [path for path in visible_files(folder) if path not in cases and file_ending(path) not in _NEVER_CASES]
    below = [path for inner in _folders_in(folder) for path in passed_over(inner, cases)]
    return below if folder in cases else own + below


def lobe_files(folder: Path) -> list[Path]:
    """The masks in a folder that holds one case as a file for each lung or lobe, as TotalSegmentator writes it.

    A number in the name, as in `right_lung_01`, marks one of several cases.
    """
    images = [path for path in visible_files(folder) if file_ending(path) in IMAGE_FORMATS]
    return [path for path in images if lung_from_name(case_stem(path)) and not any(map(str.isdigit, case_stem(path)))]


def _holds_scan(folder: Path, files: list[Path]) -> bool:
    """Whether its DICOM files are more than a scout, a structure set or a DICOMDIR. Only a few need reading."""
    found = len(list(islice(filter(is_dicom, files), MIN_SLICES)))
    if found in (0, MIN_SLICES):
        return found > 0
    from shapemc.io.dicom import holds_volume  # pydicom is slow to import

    return holds_volume(folder)


def _folders_in(folder: Path) -> list[Path]:
    """Without earlier results."""
    return [path for path in visible_folders(folder) if not (path / WORK_FOLDER).exists()]


# From what the user points at to named cases.


Inputs = Any
"""A path, folder, pattern, image, mesh or array of points; several of them; or a mapping from names to them."""


@dataclass(frozen=True, eq=False)
class CaseSource:
    """A case's name, and its `Path` or the object that holds it."""

    name: str
    data: Any

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else self.name


def find_cases(
    inputs: Inputs, exclude: Iterable[str] = (), anonymize: bool = False
) -> tuple[list[CaseSource], list[str]]:
    """The cases, under names that are distinct and safe as file names, and notes on the files passed over."""
    notes: list[str] = []
    only = inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs
    if isinstance(only, str | PathLike) and file_ending(only) == ".swproj":
        inputs = read_project(only)
    if isinstance(inputs, Mapping):
        names = distinct([str(name) for name in inputs])
        found = [expand_home(data) if isinstance(data, str | PathLike) else data for data in inputs.values()]
    else:
        single = isinstance(inputs, str | PathLike) or is_image(inputs) or is_mesh(inputs)
        if not single and not isinstance(inputs, Iterable):
            raise InputError(f"A {type(inputs).__name__} is not a list of cases. Give paths, images or meshes.")
        found = [data for given in ([inputs] if single else inputs) for data in _cases_at(given, notes)]
        found = _without_slices(found)
        names = names_for(found)
    sources = [CaseSource(name, data) for name, data in zip(names, found, strict=True)]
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


def _cases_at(given: Any, notes: list[str]) -> list[Any]:
    if not isinstance(given, str | PathLike):
        return [given]
    path = expand_home(given)
    # Windows' shells leave patterns as they are, and there a bracket is part of a name.
    if not path.exists() and (matches := glob(str(path)) or glob(str(path).replace("[", "[[]"))):  # noqa: PTH207
        return [case for match in sorted(matches) for case in _cases_at(match, notes)]
    if not path.is_dir() or not (cases := cases_in(path)):
        return [path]
    if others := passed_over(path, set(cases)):
        listed = ", ".join(other.relative_to(path).as_posix() for other in others[:5])
        notes.append(f"Passed over {len(others)} files in {path}: {listed}{', …' if len(others) > 5 else '.'}")
    return cases


def _without_slices(found: list[Any]) -> list[Any]:
    """With one case for the slices of a DICOM series, as from `scan/*.dcm`, in the place of the first."""
    folders: dict[Path, list[Path]] = defaultdict(list)
    for data in found:
        with suppress(OSError):  # a folder, or a file that will be reported when it is read
            if isinstance(data, Path) and is_dicom(data):
                folders[data.parent].append(data)
    instead: dict[int, list[Path]] = {}
    for paths in folders.values():
        if len(paths) > 1:
            from shapemc.io.dicom import cases_among  # pydicom is slow to import

            instead |= {id(path): [] for path in paths} | {id(paths[0]): cases_among(paths)}
    return [case for data in found for case in instead.get(id(data), [data])]


def _is_meant(source: CaseSource, unwanted: str) -> bool:
    path = source.data if isinstance(source.data, Path) else None
    return source.name == safe_name(str(unwanted)) or bool(
        path and (path.name == unwanted or path.resolve() == expand_home(unwanted).resolve())
    )
