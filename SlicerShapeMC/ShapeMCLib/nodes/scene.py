"""Adding nodes to the scene, and filing them in folders."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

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


def find_nodes(kind: str, role: str = "") -> list[Node]:
    """The scene's nodes of class `vtkMRML<kind>Node`; with a `role`, only those that have this attribute."""
    found = slicer.util.getNodesByClass(f"vtkMRML{kind}Node")
    return [node for node in found if not role or node.GetAttribute(role)]


def is_in_scene(node: Node) -> bool:
    return node is not None and bool(slicer.mrmlScene.IsNodePresent(node))


def remove_nodes(*nodes: Node) -> None:
    """Remove those of the nodes that are still there, with their display nodes."""
    for node in filter(is_in_scene, nodes):
        count = node.GetNumberOfDisplayNodes() if node.IsA("vtkMRMLDisplayableNode") else 0
        displays = [node.GetNthDisplayNode(index) for index in range(count)]
        slicer.mrmlScene.RemoveNode(node)
        remove_nodes(*displays)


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
def temporary_file(ending: str) -> Iterator[Path]:
    """A path that is gone after the block."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a virus scanner may still hold the file
        yield Path(folder) / f"data{ending}"


def read_into(node: Node, storage: Node, path: Path) -> None:
    """Fill the node by Slicer's own reader. The node does not remember the path, so Slicer offers to save it."""
    storage.SetFileName(str(path))
    if not storage.ReadData(node):
        name = node.GetName()
        remove_nodes(node)
        raise OSError(f"Slicer could not read {name}. Is the disk full?")


def observe(subject: Any, events: Iterable[int | str], method: Callable[[], object]) -> Callable[[], object]:
    """Call a bound method at each event, until its object is gone or the returned function is called."""
    weak = weakref.WeakMethod(method)

    def relay(*_: object) -> None:
        if alive := weak():
            alive()

    tags = [subject.AddObserver(event, relay) for event in events]
    stop = weakref.finalize(method.__self__, lambda: [subject.RemoveObserver(tag) for tag in tags])  # type: ignore[attr-defined]
    stop.atexit = False  # by then Slicer has taken the scene down
    return stop


Behind = TypeVar("Behind")
_ALIVE: WeakValueDictionary[tuple[Node, Any], Any] = WeakValueDictionary()  # the panel's logic and the console's share


class WrapperCache:
    """Keeps such objects for as long as their nodes are in the scene."""

    def __init__(self) -> None:
        self._held: dict[tuple[Node, Any], Any] = {}

    def get(self, node: Node, kind: Callable[[Node], Behind]) -> Behind:
        """The one `kind(node)`."""
        return self.add(_ALIVE.get((node, kind)) or kind(node))

    def add(self, behind: Any) -> Any:
        self._held = {key: held for key, held in self._held.items() if is_in_scene(key[0])}
        self._held[behind.node, type(behind)] = _ALIVE[behind.node, type(behind)] = behind
        return behind

    def clear(self) -> None:
        self._held.clear()
