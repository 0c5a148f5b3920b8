"""A `.shapemc` file inside the scene, as a text node with a storage file of its own."""

from base64 import b64decode, b64encode

from shapemc.errors import InputError
from shapemc.io.model_file import load
from shapemc.models.model import Model
from ShapeMCLib.nodes.scene import Node, add_node, passing_file

_ROLE = "ShapeMC.Data"


def attach_model(owner: Node, model: Model, folder: int = 0) -> None:
    """Keep the model with the node that shows it.

    The text node is not hidden: Slicer's Save dialog passes over hidden nodes, so a `.mrml` scene would lose it.
    """
    node = add_node("Text", f"{owner.GetName()} data", folder)
    node.SetForceCreateStorageNode(node.CreateStorageNodeAlways)
    with passing_file(".shapemc") as path:
        model.save(path)
        node.SetText(b64encode(path.read_bytes()).decode())
    node.AddDefaultStorageNode()
    owner.SetNodeReferenceID(_ROLE, node.GetID())


def has_model(owner: Node) -> bool:
    return owner.GetNodeReference(_ROLE) is not None


def attached_model(owner: Node) -> Model:
    if has_model(owner):
        try:
            with passing_file(".shapemc") as path:
                path.write_bytes(b64decode(owner.GetNodeReference(_ROLE).GetText()))
                return load(path)
        except ValueError:
            pass
    raise InputError(
        f"{owner.GetName()} has no model data: it was deleted or not saved. Open or build the model again."
    )
