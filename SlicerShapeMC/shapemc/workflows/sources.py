"""From what the user points at to named cases."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from glob import glob
from os import PathLike
from pathlib import Path
from typing import Any

from shapemc.errors import InputError
from shapemc.io.files import ending
from shapemc.io.images import is_image
from shapemc.io.meshes import is_mesh
from shapemc.io.shapeworks import read_project
from shapemc.workflows.folders import cases_in, passed_over
from shapemc.workflows.names import distinct, names_for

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
        found = [Path(data) if isinstance(data, str | PathLike) else data for data in inputs.values()]
    else:
        single = isinstance(inputs, str | PathLike) or is_image(inputs) or is_mesh(inputs)
        if not single and not isinstance(inputs, Iterable):
            raise InputError(f"A {type(inputs).__name__} is not a list of cases. Give paths, images or meshes.")
        found = [data for given in ([inputs] if single else inputs) for data in _expanded(given, notes)]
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


def _expanded(given: Any, notes: list[str]) -> list[Any]:
    if not isinstance(given, str | PathLike):
        return [given]
    path = Path(given).expanduser()
    # Windows' shells leave patterns as they are.
    if not path.exists() and (matches := sorted(glob(str(path)))):  # noqa: PTH207
        return [case for match in matches for case in _expanded(match, notes)]
    if not path.is_dir() or not (cases := cases_in(path)):
        return [path]
    if others := passed_over(path, set(cases)):
        listed = ", ".join(other.relative_to(path).as_posix() for other in others[:5])
        notes.append(f"Passed over {len(others)} files in {path}: {listed}{', …' if len(others) > 5 else '.'}")
    return cases


def _is_meant(source: Source, unwanted: str) -> bool:
    path = source.data if isinstance(source.data, Path) else None
    return source.name == unwanted or bool(
        path and (path.name == unwanted or path.resolve() == Path(unwanted).resolve())
    )
