"""Frames that a node shows one after another."""

from collections.abc import Iterable

from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, folder_of, remove


def add_player(frames: Iterable[Node], proxy: Node, name: str, per_second: int) -> Node:
    """A sequence browser that is playing the frames in the node `proxy`, over and over."""
    sequence = add_node("Sequence", name, folder_of(proxy))
    sequence.SetIndexName("frame")
    sequence.SetIndexUnit("")
    for number, frame in enumerate(frames):
        frame.SetAttribute(DERIVED, "1")  # the proxy takes on its frame's attributes
        sequence.SetDataNodeAtValue(frame, str(number))
    browser = add_node("SequenceBrowser", f"{name} player")
    blocked = browser.StartModify()  # or Slicer would add a proxy of its own in between
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    browser.AddProxyNode(proxy, sequence, False)
    browser.SetPlaybackRateFps(per_second)
    browser.SetPlaybackActive(True)
    browser.EndModify(blocked)
    return browser


def is_playing(browser: Node | None) -> bool:
    return browser is not None and bool(browser.GetPlaybackActive())


def proxy_of(browser: Node | None) -> Node | None:
    return browser and (sequence := browser.GetMasterSequenceNode()) and browser.GetProxyNode(sequence)


def remove_player(browser: Node | None) -> None:
    """With its frames. The proxy stays."""
    if browser is not None:
        remove(browser, browser.GetMasterSequenceNode())
