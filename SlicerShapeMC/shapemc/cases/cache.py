"""A cache of finished work on disk, so that a build can resume and a second build repeats nothing.

A result is stored under a key that is a digest of everything it depends on: the content of its inputs, the settings,
and the library's source code. So the cache never returns a stale result, and it holds no case names or paths.

A result may be any nesting of dataclasses, tuples, arrays and plain values. Its file, a "record", is a zip of one JSON
description and the bytes of all arrays. Pickle is not used, because reading it could run code. Nor is `.npz`: NumPy
parses its headers with `ast`, which fails on two threads at once in early versions of Python 3.11.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from shapemc.geometry.affine import Affine
from shapemc.geometry.deformation import AtlasToCase, BSplineStep
from shapemc.geometry.grid import BoundedGrid, Grid
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, atomic_write

KEY_LENGTH = 32  # hexadecimal digits, which is 128 bits
RESULT_NAME = re.compile(rf".+-(?P<key>[0-9a-f]{{{KEY_LENGTH}}})\..+")  # kind-key.ending
GEOMETRY_TYPES = (Affine, AtlasToCase, Grid, BoundedGrid, Mesh, BSplineStep)  # any record may hold these dataclasses

# What reading a missing, truncated or otherwise damaged record can raise.
RECORD_ERRORS = (OSError, BadZipFile, EOFError, ValueError, KeyError, TypeError, NotImplementedError)

Value = TypeVar("Value")


@dataclass(frozen=True)
class ResultCache:
    """A folder of results that every worker can reach. A result has a kind, such as "atlas", and a key."""

    folder: Path

    @property
    def used_keys_folder(self) -> Path:
        """Holds an empty file for each key that the running job has used. Workers on other computers write here too."""
        return self.folder / "used"

    def path(self, kind: str, key: str, ending: str = ".zip") -> Path:
        return self.folder / f"{kind}-{key}{ending}"

    def get_or_compute(self, kind: str, key: str, compute: Callable[[], Value], *types: type) -> Value:
        """Return the stored result. If it is missing or damaged, compute it and store it.

        `types` are the dataclasses, besides those of geometry, that the result holds.
        """
        with suppress(FileNotFoundError):  # No job is recording the use.
            (self.used_keys_folder / key).touch()
        try:
            return read_record(self.path(kind, key), (*GEOMETRY_TYPES, *types))
        except RECORD_ERRORS:
            value = compute()
        write_record(value, self.path(kind, key))
        return value

    def keep_only(self, kind: str, keys: Collection[str]) -> None:
        """Delete the results of this kind that have other keys, so that the folder does not grow with every build."""
        current_paths = {self.path(kind, key) for key in keys}
        for path in set(self.folder.glob(f"{kind}-*.zip")) - current_paths:
            path.unlink()

    def start_recording_use(self) -> None:
        """Record from here on which keys are used, for `delete_unused`."""
        self.used_keys_folder.mkdir(exist_ok=True)

    def delete_unused(self) -> None:
        """Delete the results of every kind whose keys were not used since `start_recording_use`."""
        used_keys = {path.name for path in self.used_keys_folder.iterdir()}
        for path in self.folder.iterdir():
            result = RESULT_NAME.fullmatch(path.name)
            if result and result["key"] not in used_keys:
                path.unlink()


@contextmanager
def temporary_cache() -> Iterator[ResultCache]:
    """Provide a cache that is deleted afterwards, for work that has no output folder."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield ResultCache(Path(folder))


def cache_key(*values: Any) -> str:
    """Return a digest of arrays, plain values and dataclasses of them, and of the library's source code."""
    arrays: list[NDArray[Any]] = []
    description = json.dumps(_describe(values, arrays))
    digest = hashlib.sha256(_source_code_digest() + description.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:KEY_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _source_code_digest() -> bytes:
    """Return a digest of the library's files. Any change to them may change a result."""
    source_files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return "".join(map(file_digest, source_files)).encode()


def write_record(value: Any, path: FilePath) -> None:
    """Write a nesting of dataclasses, tuples, arrays and plain values."""
    arrays: list[NDArray[Any]] = []
    description = json.dumps(_describe(value, arrays))
    with atomic_write(path) as draft, ZipFile(draft, "w") as archive:
        archive.writestr("description", description)
        with archive.open("arrays", "w", force_zip64=True) as array_bytes:
            for array in arrays:
                array_bytes.write(array.tobytes())


def _describe(value: Any, arrays: list[NDArray[Any]]) -> Any:
    """Return the value in a form that JSON can hold. Its arrays are appended to `arrays`, in their order."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": value.dtype.str, "shape": value.shape}
    if is_dataclass(value):
        field_values = [_describe(getattr(value, field.name), arrays) for field in fields(value)]
        return {"type": type(value).__name__, "fields": field_values}
    if isinstance(value, tuple | list):
        return [_describe(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def read_record(path: FilePath, types: Iterable[type]) -> Any:
    """Return the value that was written, with its lists as tuples. Only the dataclasses in `types` can be created."""
    type_of_name = {dataclass_type.__name__: dataclass_type for dataclass_type in types}
    with ZipFile(path) as archive:
        return _rebuild(json.loads(archive.read("description")), BytesIO(archive.read("arrays")), type_of_name)


def _rebuild(description: Any, array_bytes: BytesIO, type_of_name: dict[str, type]) -> Any:
    """Return the value that `_describe` described. Its arrays are read in the order in which they were written."""
    if isinstance(description, list):
        return tuple(_rebuild(item, array_bytes, type_of_name) for item in description)
    if not isinstance(description, dict):
        return description
    if "array" in description:
        byte_count = np.dtype(description["array"]).itemsize * math.prod(description["shape"])
        flat = np.frombuffer(array_bytes.read(byte_count), description["array"])
        return flat.reshape(description["shape"]).copy()  # the buffer is read-only
    field_values = _rebuild(description["fields"], array_bytes, type_of_name)
    return type_of_name[description["type"]](*field_values)
