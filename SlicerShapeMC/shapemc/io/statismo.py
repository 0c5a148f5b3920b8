"""Models of Statismo and Scalismo. The format records no space or unit, so LPS mm is assumed."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, checked_ending, existing_path, file_ending, read_text
from shapemc.io.model_file import MAX_BYTES
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor

# An HDF5 file, or its JSON form, as a mapping from paths such as "/model/mean" to arrays.


def read_tree(path: Path, most_bytes: int) -> dict[str, NDArray[Any]]:
    """Every dataset. Links and storage that lead out of the file are not followed."""
    if path.stat().st_size > most_bytes:
        raise ValueError(f"it is over the limit of {most_bytes / 1e9:g} GB")
    if file_ending(path) == ".h5.json":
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
    with atomic_write(path) as draft, _h5py().File(draft, "w") as file:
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


# Models of Statismo and Scalismo. The format records no space or unit, so LPS mm is assumed.


STATISMO_FORMATS = (".h5", ".h5.json")


def read_statismo(path: FilePath) -> Model:
    """The file's shape model, with an orthonormal basis whether or not the file's is."""
    file = existing_path(path)
    try:
        return _model(read_tree(file, MAX_BYTES))
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: Cannot read this as a Statismo shape model ({cause}). Export it again.") from error


def write_statismo(model: Model, path: FilePath) -> None:
    """Write version 0.9 as HDF5, which both programs read."""
    checked_ending(path, (".h5",))
    faces = model.domain.faces
    datasets = {
        "/version/majorVersion": np.int32(0),
        "/version/minorVersion": np.int32(9),
        "/model/mean": model.mean.ravel().astype(np.float32),
        "/model/pcaBasis": model.basis.astype(np.float32),
        "/model/pcaVariance": model.variances.astype(np.float32),
        "/model/noiseVariance": np.float32(model.noise),
        "/representer/points": model.mean.T.astype(np.float32),
        "/modelinfo/build-time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    if faces is not None:
        datasets["/representer/cells"] = faces.T.astype(np.int32)
    representer = {
        "name": "itkStandardMeshRepresenter",
        "datasetType": "POINT_SET" if faces is None else "POLYGON_MESH",
        "version": "0.1",
        "version/majorVersion": "0",
        "version/minorVersion": "9",
    }
    write_tree(path, datasets, {"/representer": representer})


def _model(tree: Mapping[str, NDArray[Any]]) -> Model:
    roots = [name.removesuffix("/model/mean") for name in tree if name.endswith("/model/mean")]
    if len(roots) > 1:  # as in a face model, with shape, colour and expression
        listed = (tree[name].item() for name in tree if name.startswith("/catalog/") and name.endswith("/modelPath"))
        paths = {(place.decode() if isinstance(place, bytes) else place).rstrip("/") for place in listed}
        roots = [root for root in roots if root in ("", "/shape")] or [root for root in roots if root in paths]
    if len(roots) != 1:
        raise ValueError(f"it holds {len(roots)} shape models, not one")
    own = {name.removeprefix(roots[0]): values for name, values in tree.items() if name.startswith(f"{roots[0]}/")}
    dims, count = own["/representer/points"].shape
    mean = own["/model/mean"].astype(float).reshape(count, dims)
    factor = own["/model/pcaBasis"].astype(float).reshape(mean.size, -1)
    if "/version/minorVersion" in tree:  # before 0.9 the basis included the deviations
        factor *= np.sqrt(own["/model/pcaVariance"].astype(float).clip(0).reshape(factor.shape[1]))
    noise = float(own.get("/model/noiseVariance", np.zeros(1)).item())
    cells = own.get("/representer/cells", np.zeros((0, 0)))
    faces = cells.T.astype(np.intp) if cells.ndim == 2 and len(cells) == 3 and cells.size else None
    if not (dims in (2, 3) and np.isfinite(mean.sum() + factor.sum() + noise) and noise >= 0 and factor.any()):
        raise ValueError("its numbers are not those of a shape model")
    if faces is not None and not 0 <= faces.min() <= faces.max() < count:
        raise ValueError("its cells name points that do not exist")
    atlas = mean if faces is not None and dims == 3 else None
    return replace(model_from_factor(mean, factor, Domain(faces=faces, atlas=atlas), None, noise), align="rigid")
