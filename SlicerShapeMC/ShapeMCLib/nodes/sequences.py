"""The phases of one patient as Slicer's sequences.

A sequence node holds a frame for each phase. A sequence browser copies the frames of one phase into its proxy nodes,
which the views show. The first sequence of a browser is its master, and the others are synchronized with it.
"""

from collections.abc import Iterable, Mapping

from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import DERIVED, INTERNAL, Node, add_node, find_nodes, folder_of


def frames_of(sequence: Node) -> list[Node]:
    """Return the frames of a sequence. They are nodes that are not in the scene."""
    return [sequence.GetNthDataNode(index) for index in range(sequence.GetNumberOfDataNodes())]


def index_values(sequence: Node) -> list[str]:
    """Return the value by which the sequence knows each of its frames, such as a time or a name."""
    return [sequence.GetNthIndexValue(index) for index in range(sequence.GetNumberOfDataNodes())]


def browser_of(sequence: Node) -> Node | None:
    """Return the first browser whose master is this sequence, or None if there is none."""
    browsers = find_nodes("SequenceBrowser")
    return next((browser for browser in browsers if browser.GetMasterSequenceNode() is sequence), None)


def sequence_shown_by(proxy: Node) -> Node | None:
    """Return the sequence whose frames a node shows, or None if it is not a proxy node."""
    sequences = (browser.GetSequenceNode(proxy) for browser in find_nodes("SequenceBrowser"))
    return next((sequence for sequence in sequences if sequence is not None), None)


def add_phase_sequence(frames: Mapping[str, Node], name: str, folder: int = 0, *, derived: bool = True) -> Node:
    """Add a sequence with a copy of each frame, under the name of its phase."""
    sequence = add_node("Sequence", name, folder, derived=derived)
    sequence.SetIndexName("phase")
    sequence.SetIndexUnit("")
    sequence.SetIndexType(sequence.TextIndex)
    _add_frames(sequence, frames)
    return sequence


def add_browser(sequence: Node, proxy: Node | None = None, *, derived: bool = True) -> Node:
    """Add a browser that shows the sequence in `proxy`, or else in a node that Slicer adds. It is not playing yet."""
    browser = add_node("SequenceBrowser", f"{sequence.GetName()} player", derived=derived)
    # Events are held back, because Slicer adds a proxy of its own as soon as it sees a sequence without one.
    was_modifying = browser.StartModify()
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    if proxy is not None:
        browser.AddProxyNode(proxy, sequence, False)
    browser.SetSelectedItemNumber(0)
    browser.EndModify(was_modifying)
    return browser


def play_along(browser: Node, frames: Iterable[Node], proxy: Node) -> Node:
    """Show one frame for each phase of the browser in `proxy`, and return their sequence. It is a part of the proxy."""
    master = browser.GetMasterSequenceNode()
    sequence = add_node("Sequence", f"{proxy.GetName()} phases", folder_of(proxy))
    sequence.SetIndexName(master.GetIndexName())
    sequence.SetIndexUnit(master.GetIndexUnit())
    sequence.SetIndexType(master.GetIndexType())
    _add_frames(sequence, dict(zip(index_values(master), frames, strict=True)))

    was_modifying = browser.StartModify()
    browser.AddProxyNode(proxy, sequence, False)
    browser.EndModify(was_modifying)
    add_parts(proxy, sequence)
    return sequence


def _add_frames(sequence: Node, frames: Mapping[str, Node]) -> None:
    for value, frame in frames.items():
        copy = sequence.SetDataNodeAtValue(frame, value)
        if sequence.GetAttribute(DERIVED):
            copy.SetAttribute(DERIVED, INTERNAL)  # The proxy takes over the attributes of the frame that it shows.
