"""From what the user points at to named cases."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import glob
from os import PathLike
from pathlib import Path
from typing import Any

from shapemc.errors import InputError
from shapemc.io.files import ending, expanded, is_dicom
from shapemc.io.images import is_image
from shapemc.io.meshes import is_mesh
from shapemc.io.shapeworks import read_project
from shapemc.workflows.folders import cases_in, passed_over
from shapemc.workflows.names import distinct, names_for, safe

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
        names = distinct([str(name) for name in inputs])
        found = [expanded(data) if isinstance(data, str | PathLike) else data for data in inputs.values()]
    else:
        single = isinstance(inputs, str | PathLike) or is_image(inputs) or is_mesh(inputs)
        if not single and not isinstance(inputs, Iterable):
            raise InputError(f"A {type(inputs).__name__} is not a list of cases. Give paths, images or meshes.")
        found = [data for given in ([inputs] if single else inputs) for data in _cases_at(given, notes)]
        found = _without_slices(found)
        names = names_for(found)
    sources = [Source(name, data) for name, data in zip(names, found, strict=True)]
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
    path = expanded(given)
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


def _is_meant(source: Source, unwanted: str) -> bool:
    path = source.data if isinstance(source.data, Path) else None
    return source.name == safe(str(unwanted)) or bool(
        path and (path.name == unwanted or path.resolve() == expanded(unwanted).resolve())
    )
