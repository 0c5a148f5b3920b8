"""Storing models and reports in the scene, and moving them from and to files.

A model can be hundreds of megabytes, which is too large for a node's attribute. So it is stored as an attachment:
a text node that holds a file's bytes in Base64 and has a storage file of its own. The owner node refers to it.
"""

from base64 import b64decode, b64encode
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

import slicer

import shapemc
from shapemc import InputError, Model
from shapemc.interop import MESH_FORMATS, MODEL_NAME, FilePath, atomic_write, file_ending
from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, find_nodes, remove_nodes, require_kind, temporary_file

# The node references from an owner to its attachments.
DATA_REFERENCE = "ShapeMC.Data"  # a model, or a motion prediction
REPORT_REFERENCE = "ShapeMC.Report"  # an HTML page

STATISMO_ENDING = ".h5"


# Attachments


def attach(owner: Node, reference: str, content: bytes, folder: int = 0) -> None:
    """Store the bytes in the scene, as the attachment that the owner refers to by `reference`."""
    description = reference.removeprefix("ShapeMC.").lower()
    node = add_node("Text", f"{owner.GetName()} {description}", folder)
    # The node is not hidden, because Slicer's Save dialog skips hidden nodes, and a .mrml scene would lose it.
    # It is only kept out of the Data module, which would make a tooltip of its whole text.
    exclude_from_tree = slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName()
    node.SetAttribute(exclude_from_tree, "1")
    node.SetForceCreateStorageNode(node.CreateStorageNodeAlways)
    node.SetText(b64encode(content).decode())
    node.AddDefaultStorageNode()
    owner.SetNodeReferenceID(reference, node.GetID())


def attached_bytes(owner: Node, reference: str) -> bytes:
    """Return the content of an attachment. It is empty if the attachment was deleted or was not saved."""
    node = owner.GetNodeReference(reference)
    return b"" if node is None else b64decode(node.GetText())


def remove_orphan_attachments() -> None:
    """Remove the attachments whose owners were deleted. The user cannot see them, and a report holds cases' names."""
    in_use = set()
    for owner in [*find_nodes("Model"), *find_nodes("Table")]:
        in_use.add(owner.GetNodeReference(DATA_REFERENCE))
        in_use.add(owner.GetNodeReference(REPORT_REFERENCE))
    orphans = [node for node in find_nodes("Text", DERIVED) if node not in in_use]
    remove_nodes(*orphans)


def attach_model(owner: Node, model: Model, folder: int = 0) -> None:
    """Store a model in the scene, as a `.shapemc` file that is attached to the owner."""
    with temporary_file(".shapemc") as path:
        model.save(path)
        attach(owner, DATA_REFERENCE, path.read_bytes(), folder)


def attached_model(owner: Node) -> Model:
    """Load the model that is attached to a node."""
    try:
        with temporary_file(".shapemc") as path:
            path.write_bytes(attached_bytes(owner, DATA_REFERENCE))
            return shapemc.load(path)
    except ValueError:  # The text is not Base64, or its bytes are not a model.
        raise _missing_model_error(owner) from None


def require_attached_model(owner: Node) -> None:
    """Raise InputError if the node's model was deleted. This does not load the model."""
    if owner.GetNodeReference(DATA_REFERENCE) is None:
        raise _missing_model_error(owner)


def _missing_model_error(owner: Node) -> InputError:
    return InputError(f"{owner.GetName()} has no model data: it was deleted or not saved. Open or build it again.")


# Files


def read_model(path: FilePath) -> tuple[Model, str]:
    """Return the model in a file or in a build's folder, and a name for its node."""
    if Path(path).expanduser().is_file():  # A mistyped path is no reason to install anything.
        _ensure_h5py(path)
    model = shapemc.load(path)

    absolute_path = Path(path).absolute()
    if absolute_path.name == MODEL_NAME:  # Every build uses this file name, so its folder says more.
        return model, f"{absolute_path.parent.name} model"
    name_length = len(absolute_path.name) - len(file_ending(path))
    return model, absolute_path.name[:name_length]


def save_model(model: Node, path: FilePath) -> None:
    """Write the model of a node as a `.shapemc` file or, if the name ends in `.h5`, as a Statismo file."""
    require_kind(model, "Model", "a model")
    library_model = attached_model(model)
    if file_ending(path) in MESH_FORMATS:
        raise InputError(
            f"{path}: A model's file ends in .shapemc or .h5. To save a surface, use slicer.util.saveNode."
        )
    if file_ending(path) == STATISMO_ENDING:
        _ensure_h5py(path)
        shapemc.export(library_model, path)
    else:
        library_model.save(path)


def save_report(node: Node, path: FilePath) -> None:
    """Write the HTML report of a built model, or of an evaluation's table. The report holds the cases' names."""
    require_kind(node, "", "a model or an evaluation")
    report = attached_bytes(node, REPORT_REFERENCE)
    if not report:
        raise InputError(f"{node.GetName()} has no report. Only a build or an evaluation makes one.")
    with atomic_write(path) as draft:
        draft.write_bytes(report)


def _ensure_h5py(path: FilePath) -> None:
    """For a Statismo file, offer to install h5py, which Slicer does not bundle. Slicer asks the user first."""
    if file_ending(path) != STATISMO_ENDING or find_spec("h5py") is not None:
        return
    with suppress(RuntimeError, CalledProcessError):  # The user declined, or pip failed.
        import_module("slicer.packaging").pip_ensure("h5py", requester="ShapeMC")
    invalidate_caches()
    if find_spec("h5py") is None:
        raise InputError("Statismo files need the h5py package, which was not installed. Try again, and allow it.")
