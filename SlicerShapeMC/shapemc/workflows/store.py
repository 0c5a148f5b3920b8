"""Finished work, kept under keys made from its inputs' content and settings, so that a build can resume."""

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from shapemc.geometry.alignment import Affine
from shapemc.geometry.deformation import AtlasToCase, Step
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.io.records import flattened, read_record, write_record

Value = TypeVar("Value")
_GEOMETRY = (Affine, AtlasToCase, Grid, Mesh, Step)


@dataclass(frozen=True)
class Store:
    """A folder that every worker can reach. It holds no case names and no paths."""

    folder: Path

    def path(self, kind: str, key: str, ending: str = ".zip") -> Path:
        return self.folder / f"{kind}-{key}{ending}"

    def remember(self, kind: str, key: str, make: Callable[[], Value], *types: type) -> Value:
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


def key_of(*values: Any) -> str:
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
