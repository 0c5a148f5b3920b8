"""The one Python object that stands behind a node."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ShapeMCLib.nodes.scene import Node, is_present

Behind = TypeVar("Behind")
_ALIVE: WeakValueDictionary[tuple[Node, Any], Any] = WeakValueDictionary()  # the panel's logic and the console's share


class Held:
    """Keeps such objects for as long as their nodes are in the scene."""

    def __init__(self) -> None:
        self._held: dict[tuple[Node, Any], Any] = {}

    def get(self, node: Node, kind: Callable[[Node], Behind]) -> Behind:
        """The one `kind(node)`."""
        return self.add(_ALIVE.get((node, kind)) or kind(node))

    def add(self, behind: Any) -> Any:
        self._held = {key: held for key, held in self._held.items() if is_present(key[0])}
        self._held[behind.node, type(behind)] = _ALIVE[behind.node, type(behind)] = behind
        return behind

    def clear(self) -> None:
        self._held.clear()
