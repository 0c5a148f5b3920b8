"""Files inside the scene, such as a model or a report, each as a text node with a storage file of its own."""

from base64 import b64decode, b64encode
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

import slicer

import shapemc
from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, existing_path, file_ending
from shapemc.io.meshes import MESH_FORMATS
from shapemc.io.model_file import load
from shapemc.io.models import MODEL_NAME
from shapemc.models.model import Model
from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, find_nodes, remove_nodes, require, temporary_file

DATA, REPORT = "ShapeMC.Data", "ShapeMC.Report"


def attach(owner: Node, role: str, content: bytes, folder: int = 0) -> None:
    """Keep the bytes with the node that they belong to.

    The text node is not hidden: Slicer's Save dialog passes over hidden nodes, so a `.mrml` scene would lose it.
    But the Data module must not list it, because it makes a tooltip of a node's whole text.
    """
    node = add_node("Text", f"{owner.GetName()} {role.removeprefix('ShapeMC.').lower()}", folder)
    node.SetAttribute(slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName(), "1")
    node.SetForceCreateStorageNode(node.CreateStorageNodeAlways)
    node.SetText(b64encode(content).decode())
    node.AddDefaultStorageNode()
    owner.SetNodeReferenceID(role, node.GetID())


def attached(owner: Node, role: str) -> bytes:
    """Empty if they were deleted or not saved."""
    node = owner.GetNodeReference(role)
    return b64decode(node.GetText()) if node else b""


def remove_orphan_attachments() -> None:
    """What was attached to nodes that are gone. The user cannot see it, and a report holds the cases' names."""
    owners = [*find_nodes("Model"), *find_nodes("Table")]
    owned = {owner.GetNodeReference(role) for owner in owners for role in (DATA, REPORT)}
    remove_nodes(*(node for node in find_nodes("Text", DERIVED) if node not in owned))


def attach_model(owner: Node, model: Model, folder: int = 0) -> None:
    with temporary_file(".shapemc") as path:
        model.save(path)
        attach(owner, DATA, path.read_bytes(), folder)


def require_data(owner: Node) -> Node:
    if owner.GetNodeReference(DATA) is None:
        raise _without_data(owner)
    return owner


def attached_model(owner: Node) -> Model:
    try:
        with temporary_file(".shapemc") as path:
            path.write_bytes(attached(owner, DATA))
            return load(path)
    except ValueError:
        raise _without_data(owner) from None


def attached_report(owner: Node) -> bytes:
    if not (page := attached(owner, REPORT)):
        raise InputError(f"{owner.GetName()} has no report. One comes with each build and each evaluation.")
    return page


def _without_data(owner: Node) -> InputError:
    return InputError(f"{owner.GetName()} has no model data: it was deleted or not saved. Open or build it again.")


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
