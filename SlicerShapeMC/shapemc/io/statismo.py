"""Models of Statismo and Scalismo. The format records no space or unit, so LPS mm is assumed."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.io.files import FilePath, checked_ending, existing
from shapemc.io.hdf import read_tree, write_tree
from shapemc.io.model_file import MAX_BYTES
from shapemc.models.domain import Domain
from shapemc.models.factor import model_from_factor
from shapemc.models.model import Model

STATISMO_FORMATS = (".h5", ".h5.json")


def read_statismo(path: FilePath) -> Model:
    """The file's shape model, with an orthonormal basis whether or not the file's is."""
    file = existing(path)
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
