"""Adding nodes to the scene, and filing them in folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import slicer

from shapemc.errors import InputError

Node: TypeAlias = Any
"""An MRML node. Slicer has no type stubs."""

DERIVED = "ShapeMC.Derived"  # marks results, so that they are not taken for cases


def add_node(kind: str, name: str, folder: int = 0, *, derived: bool = True, role: str = "") -> Node:
    """A new `vtkMRML<kind>Node`. `role` is an attribute that selectors filter by, so it is set before they look."""
    node = getattr(slicer, f"vtkMRML{kind}Node")()
    node.SetName(slicer.mrmlScene.GetUniqueNameByString(name))
    for attribute in filter(None, [DERIVED if derived else "", role]):
        node.SetAttribute(attribute, "1")
    slicer.mrmlScene.AddNode(node)
    if folder:
        tree = slicer.mrmlScene.GetSubjectHierarchyNode()
        tree.SetItemParent(tree.GetItemByDataNode(node) or tree.CreateItem(folder, node), folder)
    return node


def add_folder(name: str, parent: int = 0, *, expanded: bool = True) -> int:
    """A new folder of the subject hierarchy."""
    tree = slicer.mrmlScene.GetSubjectHierarchyNode()
    folder = tree.CreateFolderItem(
        parent or tree.GetSceneItemID(), name if parent else tree.GenerateUniqueItemName(name)
    )
    tree.SetItemExpanded(folder, expanded)
    return folder


def folder_of(node: Node) -> int:
    tree = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = tree.GetItemByDataNode(node)
    return tree.GetItemParent(item) if item else 0


def nodes_of(kind: str, role: str = "") -> list[Node]:
    """The scene's nodes of class `vtkMRML<kind>Node`; with a `role`, only those that have this attribute."""
    found = slicer.util.getNodesByClass(f"vtkMRML{kind}Node")
    return [node for node in found if not role or node.GetAttribute(role)]


def is_present(node: Node) -> bool:
    return node is not None and bool(slicer.mrmlScene.IsNodePresent(node))


def remove(*nodes: Node) -> None:
    """Remove those of the nodes that are still there, with their display nodes."""
    for node in filter(is_present, nodes):
        count = node.GetNumberOfDisplayNodes() if node.IsA("vtkMRMLDisplayableNode") else 0
        displays = [node.GetNthDisplayNode(index) for index in range(count)]
        slicer.mrmlScene.RemoveNode(node)
        remove(*displays)


def require(node: Node, kind: str, wanted: str) -> Node:
    """The node, if it is a `vtkMRML<kind>Node`."""
    if not isinstance(node, getattr(slicer, f"vtkMRML{kind}Node")):
        given = node.GetName() if isinstance(node, slicer.vtkMRMLNode) else repr(node)
        remedy = "the node itself, as slicer.util.getNode finds it" if isinstance(node, str) else "one from the scene"
        raise InputError(f"{given} is not {wanted}. Give {remedy}.")
    return node


def require_role(node: Node, role: str, wanted: str) -> Node:
    """The node, if it is one of ours with this attribute."""
    if not require(node, "", wanted).GetAttribute(role):
        raise InputError(f"{node.GetName()} is not {wanted}. Give one from the scene.")
    return node


@contextmanager
def passing_file(ending: str) -> Iterator[Path]:
    """A path that is gone after the block."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a virus scanner may still hold the file
        yield Path(folder) / f"data{ending}"


def read_into(node: Node, storage: Node, path: Path) -> None:
    """Fill the node by Slicer's own reader. The node does not remember the path, so Slicer offers to save it."""
    storage.SetFileName(str(path))
    if not storage.ReadData(node):
        name = node.GetName()
        remove(node)
        raise OSError(f"Slicer could not read {name}. Is the disk full?")
