"""Files inside the scene, such as a model or a report, each as a text node with a storage file of its own."""

from base64 import b64decode, b64encode

import slicer

from shapemc.errors import InputError
from shapemc.io.model_file import load
from shapemc.models.model import Model
from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, nodes_of, passing_file, remove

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


def remove_unowned() -> None:
    """What was attached to nodes that are gone. The user cannot see it, and a report holds the cases' names."""
    owners = [*nodes_of("Model"), *nodes_of("Table")]
    owned = {owner.GetNodeReference(role) for owner in owners for role in (DATA, REPORT)}
    remove(*(node for node in nodes_of("Text", DERIVED) if node not in owned))


def attach_model(owner: Node, model: Model, folder: int = 0) -> None:
    with passing_file(".shapemc") as path:
        model.save(path)
        attach(owner, DATA, path.read_bytes(), folder)


def require_data(owner: Node) -> Node:
    if owner.GetNodeReference(DATA) is None:
        raise _without_data(owner)
    return owner


def attached_model(owner: Node) -> Model:
    try:
        with passing_file(".shapemc") as path:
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
