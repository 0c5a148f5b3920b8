"""Colouring a model node by values at its points."""

from collections.abc import Iterable

import slicer
from vtkmodules.vtkCommonDataModel import vtkDataObject

from shapemc.arrays import Ints
from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, folder_of, remove_nodes
from ShapeMCLib.nodes.surfaces import set_point_values

PARTS = "Part"
_SCALE, _HUES = "vtkMRMLColorTableNodeFileViridis.txt", "vtkMRMLColorTableNodeFullRainbow"


def colour_by_length(node: Node, array: str, top: float, unit: str = "mm") -> None:
    """Show a point array, from 0 to `top`, with a legend."""
    _show(node, array, _SCALE, top)
    _add_legend(node, f"{array} ({unit})" if unit else array, "%.1f" if unit else "%.2f")


def colour_voxels(volume: Node, title: str, low: float, high: float) -> None:
    """Show the positive voxels, from `low` to `high`, with a legend."""
    display = volume.GetDisplayNode()
    display.SetInterpolate(False)  # or the rim would blend with zero
    display.SetThreshold(1e-6, 1e6)
    display.ApplyThresholdOn()
    display.SetAndObserveColorNodeID(_SCALE)
    display.AutoWindowLevelOff()
    display.SetWindowLevelMinMax(low, high)
    _add_legend(volume, title, "%.2f")


def colour_by_parts(node: Node, parts: Ints | None = None) -> None:
    """Give each part a colour: the given (points,) parts, or else those that the node has."""
    if parts is not None:
        set_point_values(node, PARTS, parts.astype("int32") + 1)
    uncolour(node)
    _show(node, PARTS, _HUES, node.GetMesh().GetPointData().GetArray(PARTS).GetRange()[1])


def uncolour(node: Node) -> None:
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetScalarVisibility(False)
    if legend := slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node):
        legend.SetVisibility(False)


def set_visible(node: Node | None, visible: bool) -> None:
    """Show or hide a node, if there is one. Its legend comes and goes with it."""
    if node is not None and node.GetDisplayNode() is not None:
        node.GetDisplayNode().SetVisibility(visible)


def is_visible(node: Node) -> bool:
    """Unlike `GetDisplayVisibility`, this does not count a legend."""
    return node.GetDisplayNode() is not None and bool(node.GetDisplayNode().GetVisibility())


def colour_array_name(node: Node) -> str:
    """The name of the array that colours the node; empty if none does."""
    display = node.GetDisplayNode()
    return (display.GetActiveScalarName() or "") if display and display.GetScalarVisibility() else ""


def _show(node: Node, array: str, table: str, top: float) -> None:
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetAndObserveColorNodeID(table)
    display.SetScalarRangeFlag(display.UseManualScalarRange)
    display.SetScalarRange(0, top)
    display.SetActiveScalar(array, vtkDataObject.POINT)
    display.SetScalarVisibility(True)


def _add_legend(node: Node, title: str, numbers: str) -> None:
    if legend := slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(node):
        legend.SetTitleText(title)
        legend.SetLabelFormat(numbers)
        legend.SetVisibility(True)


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
        remove_nodes(browser, browser.GetMasterSequenceNode())
