"""Shape models of Statismo and Scalismo, in HDF5 (`.h5`) or in HDF5's JSON form (`.h5.json`).

Both forms are read into one mapping from paths, such as "/model/mean", to arrays. The format records no coordinate
system and no unit, so LPS mm is assumed.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from io import BytesIO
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

Datasets = dict[str, NDArray[Any]]

STATISMO_FORMATS = (".h5", ".h5.json")
UNSCALED_BASIS_VERSION = (0, 9)  # From this version on, the basis does not include the standard deviations.
# Floating-point numbers hardly compress, so a file that states this many times its own size is not a real model.
MAX_COMPRESSION_RATIO = 100


def read_statismo(path: FilePath) -> Model:
    """Return the file's shape model. Its basis is orthonormal, whether or not the file's is."""
    file = existing_path(path)
    try:
        return _assemble_model(_read_datasets(file))
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: Cannot read this as a Statismo shape model ({cause}). Export it again.") from error


def write_statismo(model: Model, path: FilePath) -> None:
    """Write a shape model in version 0.9 of the HDF5 format, which both Statismo and Scalismo read."""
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
        "/modelinfo/build-time": _c_string(datetime.now(UTC).isoformat(timespec="seconds")),
    }
    if faces is not None:
        datasets["/representer/cells"] = faces.T.astype(np.int32)
    representer_attributes = {
        "name": "itkStandardMeshRepresenter",
        "datasetType": "POINT_SET" if faces is None else "POLYGON_MESH",
        "version": "0.1",
        "version/majorVersion": "0",
        "version/minorVersion": "9",
    }
    content = BytesIO()  # The HDF5 library cannot recover from a full disk, so it writes to memory.
    with _import_h5py().File(content, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values)
        for name, text in representer_attributes.items():
            file["/representer"].attrs[name] = _c_string(text)
    with atomic_write(path) as draft:
        draft.write_bytes(content.getbuffer())


def _import_h5py() -> ModuleType:
    try:
        import h5py
    except ImportError as error:
        raise InputError("HDF5 files need the h5py package. Install it with: pip install h5py") from error
    return h5py


def _c_string(text: str) -> NDArray[Any]:
    """Return the text in the form that Statismo reads: with a fixed length, and ending in a zero byte."""
    encoded = text.encode()
    return np.array(encoded, f"S{len(encoded) + 1}")


def _read_datasets(path: Path) -> Datasets:
    """Return every dataset of the file, by its path. Links and storage that lead out of the file are not followed."""
    file_bytes = path.stat().st_size
    if file_bytes > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES / 1e9:g} GB")
    if file_ending(path) == ".h5.json":
        content = json.loads(read_text(path))
        return dict(_walk_json_group(content, content["root"], prefix="", visited_groups=set()))

    h5py = _import_h5py()
    with h5py.File(path, "r") as file:
        datasets = {}

        def collect(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
                datasets[f"/{name}"] = item

        file.visititems(collect)
        stated_bytes = sum(dataset.nbytes for dataset in datasets.values())
        if stated_bytes > min(MAX_BYTES, MAX_COMPRESSION_RATIO * file_bytes):
            raise ValueError("it claims more data than it holds")
        return {name: np.asarray(dataset[()]) for name, dataset in datasets.items()}


def _walk_json_group(
    content: Any, group_id: str, prefix: str, visited_groups: set[str]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the path and the values of each dataset in a group and in the groups below it."""
    visited_groups.add(group_id)
    for link in content["groups"][group_id].get("links", ()):
        name = f"{prefix}/{link['title']}"
        target_id = link.get("id")
        if target_id in content["datasets"]:
            yield name, np.asarray(content["datasets"][target_id]["value"])
        elif target_id in content["groups"] and target_id not in visited_groups:
            yield from _walk_json_group(content, target_id, name, visited_groups)


def _assemble_model(file_datasets: Mapping[str, NDArray[Any]]) -> Model:
    """Return the shape model that the datasets describe. Raise ValueError or KeyError if they describe none."""
    root = _find_shape_model(file_datasets)
    datasets = {
        name.removeprefix(root): values for name, values in file_datasets.items() if name.startswith(f"{root}/")
    }

    dims, point_count = datasets["/representer/points"].shape
    mean = datasets["/model/mean"].astype(float).reshape(point_count, dims)
    noise = float(datasets.get("/model/noiseVariance", np.zeros(1)).item())

    # The covariance is factor @ factor.T. Before version 0.9, the basis is that factor.
    factor = datasets["/model/pcaBasis"].astype(float).reshape(mean.size, -1)
    if _version_of(root, file_datasets) >= UNSCALED_BASIS_VERSION:
        variances = datasets["/model/pcaVariance"].astype(float).reshape(factor.shape[1])
        factor *= np.sqrt(variances.clip(0))
    is_finite = np.isfinite(mean.sum() + factor.sum() + noise)
    if not (dims in (2, 3) and is_finite and noise >= 0 and factor.any()):
        raise ValueError("its numbers are not those of a shape model")

    faces = None
    cells = datasets.get("/representer/cells", np.zeros((0, 0)))
    if cells.ndim == 2 and len(cells) == 3 and cells.size:
        faces = cells.T.astype(np.intp)
        if faces.min() < 0 or faces.max() >= point_count:
            raise ValueError("its cells name points that do not exist")

    atlas = mean if faces is not None and dims == 3 else None
    model = model_from_factor(mean, factor, Domain(faces=faces, atlas=atlas), None, noise)
    return replace(model, align="rigid")


def _version_of(root: str, datasets: Mapping[str, NDArray[Any]]) -> tuple[int, int]:
    """Return the (major, minor) version beside the model, or else that of the whole file. Old files state none."""
    for group in (root, ""):
        minor = datasets.get(f"{group}/version/minorVersion")
        if minor is not None:
            major = datasets.get(f"{group}/version/majorVersion", np.zeros(1))
            return int(major.item()), int(minor.item())
    return 0, 8


def _find_shape_model(datasets: Mapping[str, NDArray[Any]]) -> str:
    """Return the path of the group that holds the shape model. It is empty for the file's root.

    A file may hold several models, as a face model does for shape, colour and expression. The shape model is then the
    one at the root or under "/shape", or else the one that Scalismo's catalog lists.
    """
    roots = [name.removesuffix("/model/mean") for name in datasets if name.endswith("/model/mean")]
    if len(roots) > 1:
        catalog_roots = set()
        for name, values in datasets.items():
            if name.startswith("/catalog/") and name.endswith("/modelPath"):
                model_path = values.item()
                model_path = model_path.decode() if isinstance(model_path, bytes) else model_path
                catalog_roots.add(model_path.rstrip("/"))
        usual_roots = [root for root in roots if root in ("", "/shape")]
        roots = usual_roots or [root for root in roots if root in catalog_roots]
    if len(roots) != 1:
        raise ValueError(f"it holds {len(roots)} shape models, not one")
    return roots[0]
