"""Nested dataclasses of arrays and plain values, as a zip of a JSON outline and each array's bytes.

An `.npz` would not do: NumPy parses its headers with `ast`, which fails on two threads at once in early Python 3.11.
"""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from shapemc.io.files import FilePath, replacing


def write_record(value: Any, path: FilePath) -> None:
    arrays: list[NDArray[Any]] = []
    outline = json.dumps(flattened(value, arrays))
    with replacing(path) as draft, ZipFile(draft, "w") as archive:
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
