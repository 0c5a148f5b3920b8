"""Nested dataclasses of arrays and plain values, as one `.npz` without pickle."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.io.files import FilePath, replacing


def write_record(value: Any, path: FilePath) -> None:
    arrays: list[NDArray[Any]] = []
    outline = json.dumps(flattened(value, arrays))
    with replacing(path) as draft:
        np.savez(draft, *arrays, outline=np.frombuffer(outline.encode(), np.uint8))


def read_record(path: FilePath, types: Iterable[type]) -> Any:
    """The value that was written. Only the dataclasses in `types` can be made; lists come back as tuples."""
    known = {kind.__name__: kind for kind in types}

    def rebuilt(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(rebuilt, node))
        if isinstance(node, dict):
            return archive[f"arr_{node['array']}"] if "array" in node else known[node["type"]](*rebuilt(node["fields"]))
        return node

    with np.load(path, allow_pickle=False) as archive:
        return rebuilt(json.loads(archive["outline"].tobytes()))


def flattened(value: Any, arrays: list[NDArray[Any]]) -> Any:
    """The value as JSON values, with its arrays moved to the end of `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if is_dataclass(value):
        return {
            "type": type(value).__name__,
            "fields": [flattened(getattr(value, f.name), arrays) for f in fields(value)],
        }
    if isinstance(value, tuple | list):
        return [flattened(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value
