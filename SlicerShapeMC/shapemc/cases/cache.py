"""Finished work, kept under keys made from its inputs' content and settings, so that a build can resume."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from shapemc.geometry.affine import Affine
from shapemc.geometry.deformation import AtlasToCase, BSplineStep
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, atomic_write

# Nested dataclasses of arrays and plain values, as a zip of a JSON outline and each array's bytes.
#
# An `.npz` would not do: NumPy parses its headers with `ast`, which fails on two threads at once in early Python 3.11.


def write_record(value: Any, path: FilePath) -> None:
    arrays: list[NDArray[Any]] = []
    outline = json.dumps(flattened(value, arrays))
    with atomic_write(path) as draft, ZipFile(draft, "w") as archive:
        archive.writestr("outline", outline)
        for number, array in enumerate(arrays):
            archive.writestr(str(number), array.tobytes())


def read_record(path: FilePath, types: Iterable[type]) -> Any:
    """The value that was written. Only the dataclasses in `types` can be made; lists come back as tuples."""
    known = {kind.__name__: kind for kind in types}

    def rebuilt(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(rebuilt, node))
        if isinstance(node, dict) and "array" in node:
            return np.frombuffer(archive.read(node["array"]), node["type"]).reshape(node["shape"]).copy()
        return known[node["type"]](*rebuilt(node["fields"])) if isinstance(node, dict) else node

    with ZipFile(path) as archive:
        return rebuilt(json.loads(archive.read("outline")))


def flattened(value: Any, arrays: list[NDArray[Any]]) -> Any:
    """The value as JSON values, with its arrays moved to the end of `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": str(len(arrays) - 1), "type": value.dtype.str, "shape": value.shape}
    if is_dataclass(value):
        parts = [flattened(getattr(value, field.name), arrays) for field in fields(value)]
        return {"type": type(value).__name__, "fields": parts}
    if isinstance(value, tuple | list):
        return [flattened(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


# Finished work, kept under keys made from its inputs' content and settings, so that a build can resume.


Value = TypeVar("Value")
_GEOMETRY = (Affine, AtlasToCase, Grid, Mesh, BSplineStep)


@dataclass(frozen=True)
class ResultCache:
    """A folder that every worker can reach. It holds no case names and no paths."""

    folder: Path

    def path(self, kind: str, key: str, ending: str = ".zip") -> Path:
        return self.folder / f"{kind}-{key}{ending}"

    def get_or_compute(self, kind: str, key: str, make: Callable[[], Value], *types: type) -> Value:
        """The kept value, which may hold the dataclasses `types`; if it is missing or damaged, a new one."""
        try:
            return read_record(self.path(kind, key), (*_GEOMETRY, *types))
        except (OSError, BadZipFile, EOFError, ValueError, KeyError, TypeError, NotImplementedError):
            value = make()
        write_record(value, self.path(kind, key))
        return value

    def keep_only(self, kind: str, keys: Collection[str]) -> None:
        for path in set(self.folder.glob(f"{kind}-*.zip")) - {self.path(kind, key) for key in keys}:
            path.unlink()


def cache_key(*values: Any) -> str:
    """A digest of arrays, plain values and dataclasses of them, and of the code that will work on them."""
    arrays: list[NDArray[Any]] = []
    digest = hashlib.sha256(_code() + json.dumps(flattened(values, arrays)).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _code() -> bytes:
    """Any change to the library may change a result, so none outlives the code that made it."""
    return "".join(map(file_digest, sorted(Path(__file__).parents[1].rglob("*.py")))).encode()
