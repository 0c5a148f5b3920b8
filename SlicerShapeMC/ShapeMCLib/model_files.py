"""Models and reports, from and to files."""

from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

import shapemc
from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, existing_path, file_ending
from shapemc.io.meshes import MESH_FORMATS
from shapemc.io.models import MODEL_NAME
from shapemc.models.model import Model
from ShapeMCLib.nodes.model_data import attached_model, attached_report
from ShapeMCLib.nodes.scene import Node, require


def read_model(path: FilePath) -> tuple[Model, str]:
    """The model, and a name for its node."""
    _offer_h5py(existing_path(path))
    whole = Path(path).absolute()
    name = f"{whole.parent.name} model" if whole.name == MODEL_NAME else whole.name[: -len(file_ending(path)) or None]
    return shapemc.load(path), name


def save_model(model: Node, path: FilePath) -> None:
    """Write a `.shapemc` file or, if the name ends in `.h5`, a Statismo file."""
    found = attached_model(require(model, "Model", "a model"))
    if file_ending(path) in MESH_FORMATS:
        raise InputError(
            f"{path}: A model's file ends in .shapemc or .h5. To save a surface, use slicer.util.saveNode."
        )
    _offer_h5py(path)
    if file_ending(path) == ".h5":
        shapemc.export(found, path)
    else:
        found.save(path)


def save_report(node: Node, path: FilePath) -> None:
    """Write the web page of a built model or of an evaluation's table. It holds the cases' names."""
    page = attached_report(require(node, "", "a model or an evaluation"))
    with atomic_write(path) as draft:
        draft.write_bytes(page)


def _offer_h5py(path: FilePath) -> None:
    """Statismo's files need the one package that Slicer lacks. Slicer asks the user before it installs that."""
    if file_ending(path) == ".h5" and find_spec("h5py") is None:
        with suppress(RuntimeError, CalledProcessError):  # declined, or pip failed
            import_module("slicer.packaging").pip_ensure("h5py", requester="ShapeMC")
        invalidate_caches()
        if find_spec("h5py") is None:
            raise InputError("Statismo files need the h5py package, which was not installed. Try again, and allow it.")
