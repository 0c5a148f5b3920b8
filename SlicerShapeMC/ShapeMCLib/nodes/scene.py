"""Adding, finding, checking and observing the nodes of the scene, and storing state in them.

A `kind` is the middle of an MRML class name: "Model" stands for `vtkMRMLModelNode`, and "" for any node.
A `role` is the name of an attribute that marks what ShapeMC uses a node for, such as "ShapeMC.Model".
A `folder` is the ID of an item of the subject hierarchy, where 0 stands for the top level.
"""

import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, TypeAlias, TypeVar

import slicer

from shapemc import InputError

Node: TypeAlias = Any  # An MRML node. Slicer has no type stubs.
Wrapper = TypeVar("Wrapper")

# The attribute that marks a node as made by ShapeMC, so that "Add all" does not take it for a case.
# Its value is INTERNAL, or RESULT for a node that the user can work on. Node selectors offer only the second kind.
DERIVED = "ShapeMC.Derived"
INTERNAL = "1"
RESULT = "result"


# Adding and removing


def add_node(kind: str, name: str, folder: int = 0, *, derived: bool = True, role: str = "") -> Node:
    """Add a new node to the scene and return it. Its name is numbered if another node has that name."""
    node = getattr(slicer, f"vtkMRML{kind}Node")()
    node.SetName(slicer.mrmlScene.GetUniqueNameByString(name))
    # Node selectors filter by attribute when a node is added, so the attributes must be set first.
    if derived:
        node.SetAttribute(DERIVED, INTERNAL)
    if role:
        node.SetAttribute(role, "1")
    slicer.mrmlScene.AddNode(node)

    if folder:
        hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
        # The desktop application creates the node's item by itself, but Slicer's core library does not.
        item = hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(folder, node)
        hierarchy.SetItemParent(item, folder)
    return node


def mark_as_result(node: Node) -> Node:
    """Let node selectors offer a node that ShapeMC has made, and return it. "Add all" still leaves it out."""
    node.SetAttribute(DERIVED, RESULT)
    return node


def add_folder(name: str, parent: int = 0, *, expanded: bool = True) -> int:
    """Add a folder to the subject hierarchy and return it. At the top level, its name is made unique."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    if not parent:
        parent = hierarchy.GetSceneItemID()
        name = hierarchy.GenerateUniqueItemName(name)
    folder = hierarchy.CreateFolderItem(parent, name)
    hierarchy.SetItemExpanded(folder, expanded)
    return folder


def remove_nodes(*nodes: Node | None) -> None:
    """Remove the nodes and their display nodes. None, and nodes that are not in the scene, are ignored."""
    for node in nodes:
        if not is_in_scene(node):
            continue
        assert node is not None
        display_nodes = []
        if node.IsA("vtkMRMLDisplayableNode"):
            display_nodes = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
        slicer.mrmlScene.RemoveNode(node)
        remove_nodes(*display_nodes)


@contextmanager
def temporary_file(ending: str) -> Iterator[Path]:
    """Yield the path for a private file with this ending. The file is removed after the block."""
    # On Windows, a virus scanner may still hold the file open when the block ends.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder) / f"data{ending}"


def load_into_node(node: Node, storage_node: Node, path: Path) -> None:
    """Fill a new node from a temporary file, with Slicer's own reader. If that fails, the node is removed.

    The storage node is not attached to the node. So Slicer regards the node as unsaved, and offers to save it.
    """
    storage_node.SetFileName(str(path))
    if not storage_node.ReadData(node):
        name = node.GetName()
        remove_nodes(node)
        raise OSError(f"Slicer could not read {name}. Is the disk full?")


# Finding and checking


def find_nodes(kind: str, role: str = "") -> list[Node]:
    """Return the scene's nodes of this kind. If a role is given, return only those that have it."""
    nodes = slicer.util.getNodesByClass(f"vtkMRML{kind}Node")
    return [node for node in nodes if not role or node.GetAttribute(role)]


def folder_of(node: Node) -> int:
    """Return the folder that holds the node."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(node)
    return hierarchy.GetItemParent(item) if item else 0


def is_in_scene(node: Node | None) -> bool:
    """Return whether there is a node, and it has not been deleted."""
    return node is not None and bool(slicer.mrmlScene.IsNodePresent(node))


def require_kind(node: Node, kind: str, description: str) -> None:
    """Raise InputError unless the value is a node of this kind. `description` is for the message, as "a volume"."""
    if isinstance(node, getattr(slicer, f"vtkMRML{kind}Node")):
        return
    name = node.GetName() if isinstance(node, slicer.vtkMRMLNode) else repr(node)
    if isinstance(node, str):
        raise InputError(f"{name} is not {description}. Give the node itself, as slicer.util.getNode finds it.")
    raise InputError(f"{name} is not {description}. Give one from the scene.")


def require_role(node: Node, role: str, description: str) -> None:
    """Raise InputError unless the value is a node with this role. `description` is for the message."""
    require_kind(node, "", description)
    if not node.GetAttribute(role):
        raise InputError(f"{node.GetName()} is not {description}. Give one from the scene.")


# Observing


def observe(subject: Any, events: Iterable[int | str], method: Callable[[], object]) -> Callable[[], object]:
    """Call a bound method at each of these events of a VTK object. Return a function that stops the calls.

    The observation does not keep the method's object alive. It stops by itself when that object is deleted.
    """
    weak_method = weakref.WeakMethod(method)

    def on_event(*_: object) -> None:
        live_method = weak_method()
        if live_method is not None:
            live_method()

    tags = [subject.AddObserver(event, on_event) for event in events]

    def remove_observers() -> None:
        for tag in tags:
            subject.RemoveObserver(tag)

    stop = weakref.finalize(method.__self__, remove_observers)  # type: ignore[attr-defined]
    stop.atexit = False  # When Python exits, Slicer has already destroyed the scene.
    return stop


class NodeObserver:
    """Calls a bound method whenever one node is modified. `follow` chooses that node."""

    def __init__(self, method: Callable[[], object], events: Iterable[int | str] = ("ModifiedEvent",)) -> None:
        self._method = method
        self._events = list(events)
        self._node: Node | None = None
        self._stop: Callable[[], object] = lambda: None

    def follow(self, node: Node | None) -> None:
        """Observe this node in place of the previous one. None stops the calls."""
        if node is self._node:
            return
        self._stop()
        self._node = node
        if node is not None:
            self._stop = observe(node, self._events, self._method)


# Storing state in nodes
#
# A wrapper is a Python object whose attribute `node` is an MRML node. Its class declares its state with the three
# descriptors below, which read and write that node, so the state is saved with the scene.
# The key in the scene is the name of the Python attribute, unless `key` gives another. A key must never change,
# because scenes that were saved earlier hold it.


class _NodeProperty:
    """The base of the descriptors, which knows their key."""

    def __init__(self, default: Any = None, *, key: str = "") -> None:
        self.default = default
        self.key = key

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = self.key or name


class JsonParameter(_NodeProperty):
    """A value that is stored as JSON in a parameter of a scripted module node."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        text = wrapper.node.GetParameter(self.key)
        return json.loads(text) if text else self.default

    def __set__(self, wrapper: Any, value: Any) -> None:
        wrapper.node.SetParameter(self.key, json.dumps(value))


class JsonAttribute(_NodeProperty):
    """A value that is stored as JSON in the attribute "ShapeMC.<key>" of any node."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        text = wrapper.node.GetAttribute(f"ShapeMC.{self.key}")
        return json.loads(text) if text else self.default

    def __set__(self, wrapper: Any, value: Any) -> None:
        wrapper.node.SetAttribute(f"ShapeMC.{self.key}", json.dumps(value))


class NodeReference(_NodeProperty):
    """Another node, stored as the node reference "ShapeMC.<key>". It becomes None when that node is deleted."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Node:
        return wrapper.node.GetNodeReference(f"ShapeMC.{self.key}")

    def __set__(self, wrapper: Any, node: Node | None) -> None:
        node_id = None if node is None else node.GetID()
        wrapper.node.SetNodeReferenceID(f"ShapeMC.{self.key}", node_id)


class WrapperCache:
    """Keeps wrappers alive for as long as their nodes are in the scene.

    Some wrappers hold a loaded model or observe their node, so a node must not get a second wrapper of the same class.
    The panel's logic and the console's logic each have a cache, and the caches share their wrappers.
    """

    _shared: ClassVar[weakref.WeakValueDictionary[tuple[Node, Any], Any]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._wrappers: dict[tuple[Node, Any], Any] = {}

    def get(self, node: Node, wrapper_class: Callable[[Node], Wrapper]) -> Wrapper:
        """Return the node's wrapper of this class. It is created if there is none yet."""
        wrapper = self._shared.get((node, wrapper_class)) or wrapper_class(node)
        self.add(wrapper)
        return wrapper

    def add(self, wrapper: Any) -> None:
        """Keep this wrapper, and release those whose nodes were deleted."""
        self._wrappers = {key: other for key, other in self._wrappers.items() if is_in_scene(other.node)}
        key = (wrapper.node, type(wrapper))
        self._wrappers[key] = wrapper
        self._shared[key] = wrapper

    def clear(self) -> None:
        """Release all wrappers."""
        self._wrappers.clear()
