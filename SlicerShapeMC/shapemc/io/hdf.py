"""An HDF5 file, or its JSON form, as a mapping from paths such as "/model/mean" to arrays."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.io.files import FilePath, ending, read_text, replacing


def read_tree(path: Path, most_bytes: int) -> dict[str, NDArray[Any]]:
    """Every dataset. Links and storage that lead out of the file are not followed."""
    if path.stat().st_size > most_bytes:
        raise ValueError(f"it is over the limit of {most_bytes / 1e9:g} GB")
    if ending(path) == ".h5.json":
        content = json.loads(read_text(path))
        return dict(_json_datasets(content, content["root"], "", set()))
    h5py = _h5py()
    with h5py.File(path, "r") as file:
        items: dict[str, Any] = {}
        file.visititems(items.__setitem__)
        datasets = {k: v for k, v in items.items() if isinstance(v, h5py.Dataset) and not (v.external or v.is_virtual)}
        if sum(dataset.nbytes for dataset in datasets.values()) > min(most_bytes, 100 * path.stat().st_size):
            raise ValueError("it claims more data than it holds")
        return {f"/{name}": np.asarray(dataset[()]) for name, dataset in datasets.items()}


def write_tree(path: FilePath, datasets: Mapping[str, Any], attributes: Mapping[str, Mapping[str, str]]) -> None:
    """Write arrays and text, and groups' text attributes. Text has a fixed length and ends in NUL."""
    with replacing(path) as draft, _h5py().File(draft, "w") as file:
        for name, value in datasets.items():
            file.create_dataset(name, data=_text(value) if isinstance(value, str) else value)
        for group, texts in attributes.items():
            file.require_group(group).attrs.update({name: _text(text) for name, text in texts.items()})


def _json_datasets(content: Any, group: str, prefix: str, seen: set[str]) -> Iterator[tuple[str, NDArray[Any]]]:
    seen.add(group)
    for link in content["groups"][group].get("links", ()):
        name, target = f"{prefix}/{link['title']}", link.get("id")
        if target in content["datasets"]:
            yield name, np.asarray(content["datasets"][target]["value"])
        elif target in content["groups"] and target not in seen:
            yield from _json_datasets(content, target, name, seen)


def _text(value: str) -> NDArray[Any]:
    return np.array(value.encode(), f"S{len(value.encode()) + 1}")


def _h5py() -> ModuleType:
    try:
        import h5py
    except ImportError as error:
        raise InputError("HDF5 files need the h5py package. Install it with: pip install h5py") from error
    return h5py
