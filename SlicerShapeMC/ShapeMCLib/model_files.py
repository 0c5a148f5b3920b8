"""Storing models and reports in the scene, and moving them from and to files.

A model can be hundreds of megabytes, which is too large for a node's attribute. So it is stored as an attachment:
a node with a storage file of its own, to which the owner node refers. The attachment is a model node that draws
nothing, and a file's bytes are an array of its field data. Slicer saves that array as it is, and no module shows it.

The attachment is not a hidden node. Slicer writes the files of hidden nodes again at every save, into a folder that it
empties first, and the scenes `study.1.mrml` and `study.2.mrml` would share that folder.
"""

from base64 import b64decode
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError
from zlib import crc32

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkPolyData

import shapemc
from shapemc import InputError, Model
from shapemc.interop import MESH_FORMATS, MODEL_NAME, FilePath, atomic_write, file_ending
from ShapeMCLib.nodes.scene import (
    DERIVED,
    Node,
    add_node,
    find_nodes,
    folder_of,
    remove_nodes,
    require_kind,
    temporary_file,
)

ATTACHMENT_ROLE = "ShapeMC.Attachment"
BYTES_ARRAY = "Bytes"
ATTACHMENT_FORMAT = "ShapeMC data (.vtk)"  # as the Save dialog shows it

# The node references from an owner to its attachments.
DATA_REFERENCE = "ShapeMC.Data"  # a model, a motion prediction, or the files of a study
REPORT_REFERENCE = "ShapeMC.Report"  # an HTML page

STATISMO_ENDING = ".h5"


# Attachments


def attach(owner: Node, reference: str, content: bytes, folder: int = 0) -> None:
    """Store the bytes in the scene, as the attachment that the owner refers to by `reference`."""
    description = reference.removeprefix("ShapeMC.").lower()
    attachment = _add_attachment(content, f"{owner.GetName()} {description}", folder)
    owner.SetNodeReferenceID(reference, attachment.GetID())


def attached_bytes(owner: Node, reference: str) -> bytes:
    """Return the content of an attachment. It is empty if the attachment was deleted or was not saved."""
    node = owner.GetNodeReference(reference)
    if node is None or not node.GetAttribute(ATTACHMENT_ROLE) or node.GetMesh() is None:
        return b""
    array = node.GetMesh().GetFieldData().GetArray(BYTES_ARRAY)
    return b"" if array is None else vtk_to_numpy(array).tobytes()


def remove_orphan_attachments() -> None:
    """Remove the attachments whose owners were deleted. The user cannot see them, and a report holds cases' names."""
    in_use = {attachment for _, _, attachment in _references()}
    attachments = [*find_nodes("Model", ATTACHMENT_ROLE), *find_nodes("Text", DERIVED)]
    _remove_with_storage(*(node for node in attachments if node not in in_use))


def prepare_opened_attachments() -> None:
    """Make the attachments of a scene that was just opened like new ones."""
    for node in find_nodes("Model", ATTACHMENT_ROLE):
        _restrict_file_formats(node)
    _convert_text_attachments()


def _convert_text_attachments() -> None:
    """Replace the attachments of a scene of ShapeMC 0.2.0, which are text nodes that hold the bytes in Base64.

    Slicer's Texts module would show such a node, which takes seconds, and would let the user edit it.
    """
    for text_node in find_nodes("Text", DERIVED):
        try:
            content = b64decode(text_node.GetText())
        except ValueError:  # The user has edited the text. It stays, so that it can be repaired.
            continue
        if not content:  # Its file is missing. The node stays, so that the scene still names that file.
            continue
        references = [(owner, reference) for owner, reference, node in _references() if node is text_node]
        attachment = _add_attachment(content, text_node.GetName(), folder_of(text_node))
        for owner, reference in references:
            owner.SetNodeReferenceID(reference, attachment.GetID())
        _remove_with_storage(text_node)


def _add_attachment(content: bytes, name: str, folder: int) -> Node:
    array = numpy_to_vtk(np.frombuffer(content, np.uint8), deep=True)
    array.SetName(BYTES_ARRAY)
    points = vtkPoints()
    points.InsertNextPoint(0, 0, 0)  # Slicer writes no file for a model without points.
    polydata = vtkPolyData()
    polydata.SetPoints(points)
    polydata.GetFieldData().AddArray(array)

    # Slicer names the file after the node. The checksum keeps it from replacing that of another model of this name,
    # which may belong to another scene in the same folder, or to a scene that was merged into this one.
    node = add_node("Model", f"{name} {crc32(content):08x}", folder, role=ATTACHMENT_ROLE)
    exclude_from_tree = slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName()
    node.SetAttribute(exclude_from_tree, "1")
    node.SetAndObservePolyData(polydata)
    _restrict_file_formats(node)
    storage = node.GetStorageNode()
    storage.SetUseCompression(True)  # For this format, that means binary instead of text.
    storage.SetCoordinateSystem(storage.CoordinateSystemRAS)  # No conversion is then made when it is read or written.
    return node


def _restrict_file_formats(attachment: Node) -> None:
    """Let Slicer save the attachment only as a .vtk file. Other formats for models, such as STL, would drop its bytes.

    The scene does not keep the list of formats, so this is needed again after it is opened.
    """
    attachment.AddDefaultStorageNode()
    storage = attachment.GetStorageNode()
    storage.SetDefaultWriteFileExtension("vtk")
    formats = storage.GetSupportedWriteFileTypes()
    formats.Reset()
    formats.InsertNextValue(ATTACHMENT_FORMAT)


def _references() -> list[tuple[Node, str, Node]]:
    """Return the owner, the name of the reference and the attachment, for each use of an attachment in the scene."""
    return [
        (owner, reference, owner.GetNodeReference(reference))
        for owner in (*find_nodes("Model"), *find_nodes("Table"))
        for reference in (DATA_REFERENCE, REPORT_REFERENCE)
        if owner.GetNodeReference(reference) is not None
    ]


def _remove_with_storage(*nodes: Node) -> None:
    for node in nodes:
        remove_nodes(node, node.GetStorageNode())


# Models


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
    except ValueError:  # The bytes are not a model.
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
