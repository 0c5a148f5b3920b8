"""How nodes are displayed: visibility, colours with legends, and playback as a sequence."""

from collections.abc import Iterable

import slicer
from vtkmodules.vtkCommonDataModel import vtkDataObject

from shapemc.interop import Ints
from ShapeMCLib.nodes.scene import DERIVED, INTERNAL, Node, add_node, folder_of, remove_nodes
from ShapeMCLib.nodes.surfaces import set_point_values

PARTS = "Part"  # the name of the point array that numbers the parts of a surface, from 1

# The IDs of three of Slicer's own colour tables.
VALUE_COLOUR_TABLE = "vtkMRMLColorTableNodeFileViridis.txt"
SIGNED_COLOUR_TABLE = "vtkMRMLColorTableNodeFileDivergingBlueRed.txt"
PART_COLOUR_TABLE = "vtkMRMLColorTableNodeFullRainbow"

# As fractions of the 3D view's width and height. They were chosen by eye, in large and small views.
LEGEND_SIZE = (0.1, 0.8)
LEGEND_POSITION = (0.97, 0.45)

POSITIVE_RANGE = (1e-6, 1e6)  # a display threshold that hides zero and shows every volume ratio


# Visibility


def set_visible(node: Node | None, visible: bool) -> None:
    """Show or hide a node together with its legend. None, and a node without a display node, are ignored."""
    if node is not None and node.GetDisplayNode() is not None:
        node.GetDisplayNode().SetVisibility(visible)


def is_visible(node: Node) -> bool:
    """Return whether the node itself is shown. Slicer's `GetDisplayVisibility` would also count its legend."""
    display = node.GetDisplayNode()
    return display is not None and bool(display.GetVisibility())


# Colours


def colour_by_values(node: Node, array_name: str, maximum: float, unit: str = "mm") -> None:
    """Colour a model node by one of its point arrays, on a scale from 0 to `maximum`, and show a legend."""
    _show_point_array(node, array_name, VALUE_COLOUR_TABLE, maximum)
    if unit:
        _show_legend(node, f"{array_name} ({unit})", "%5.1f")
    else:
        _show_legend(node, array_name, "%5.2f")


def colour_by_signed_values(node: Node, array_name: str, limit: float, title: str) -> None:
    """Colour a model node by one of its point arrays, from blue at -`limit` to red at +`limit`, and show a legend."""
    _show_point_array(node, array_name, SIGNED_COLOUR_TABLE, limit)
    node.GetDisplayNode().SetScalarRange(-limit, limit)
    _show_legend(node, title, "%5.3g")  # An effect may be 0.05 mm per year, or 20 mm.


def colour_by_parts(node: Node, parts: Ints | None = None) -> None:
    """Give each part of a model node its own colour.

    `parts` (points,) numbers the parts from 0. Without it, the node's existing array `PARTS` is used.
    """
    if parts is not None:
        set_point_values(node, PARTS, parts.astype("int32") + 1)
    remove_colouring(node)  # This hides the legend of an earlier colouring.
    _, last_part = node.GetMesh().GetPointData().GetArray(PARTS).GetRange()
    _show_point_array(node, PARTS, PART_COLOUR_TABLE, last_part)


def colour_positive_voxels(volume: Node, title: str, minimum: float, maximum: float) -> None:
    """Colour a volume's positive voxels on a scale from `minimum` to `maximum`, hide the others, and show a legend."""
    display = volume.GetDisplayNode()
    display.SetInterpolate(False)  # Interpolation would blend the outermost values with the zeros around them.
    display.SetThreshold(*POSITIVE_RANGE)
    display.ApplyThresholdOn()
    display.SetAndObserveColorNodeID(VALUE_COLOUR_TABLE)
    display.AutoWindowLevelOff()
    display.SetWindowLevelMinMax(minimum, maximum)
    _show_legend(volume, title, "%5.2f")


def colour_like_volume(node: Node, array_name: str, volume: Node) -> None:
    """Colour a model node by a point array, with the scale and the legend of a volume of `colour_positive_voxels`.

    Slicer shows a volume's own legend in the 3D view only while a slice is shown there.
    """
    display = volume.GetDisplayNode()
    _show_point_array(node, array_name, VALUE_COLOUR_TABLE, display.GetWindowLevelMax())
    node.GetDisplayNode().SetScalarRange(display.GetWindowLevelMin(), display.GetWindowLevelMax())
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(volume)
    _show_legend(node, legend.GetTitleText(), legend.GetLabelFormat())


def remove_colouring(node: Node) -> None:
    """Show a model node in its plain colour, without a legend."""
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetScalarVisibility(False)
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node)
    if legend is not None:
        legend.SetVisibility(False)


def colour_array_name(node: Node) -> str:
    """Return the name of the point array that colours a model node, or "" if it has its plain colour."""
    display = node.GetDisplayNode()
    if display is None or not display.GetScalarVisibility():
        return ""
    return display.GetActiveScalarName() or ""


def _show_point_array(node: Node, array_name: str, colour_table_id: str, maximum: float) -> None:
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetAndObserveColorNodeID(colour_table_id)
    display.SetScalarRangeFlag(display.UseManualScalarRange)
    display.SetScalarRange(0, maximum)
    display.SetActiveScalar(array_name, vtkDataObject.POINT)
    display.SetScalarVisibility(True)


def _show_legend(node: Node, title: str, number_format: str) -> None:
    """Show the node's legend in the 3D view. In the slice views it would appear three times, and cover the anatomy."""
    legend = slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(node)
    if legend is not None:
        legend.SetTitleText(title)
        # Slicer chooses the font at which the labels fill the legend's width. So the legend is narrow and the formats
        # pad the labels, or else the title would be so large that it covers the surface.
        legend.SetLabelFormat(number_format)
        legend.SetSize(LEGEND_SIZE)
        legend.SetPosition(LEGEND_POSITION)
        legend.SetVisibility2D(False)
        legend.SetVisibility3D(True)
        legend.SetVisibility(True)


# Playback
#
# In Slicer, a sequence node holds the frames. A sequence browser node copies one frame after another into a proxy
# node, which is the node that the views show.


def start_playback(frames: Iterable[Node], proxy: Node, name: str, frames_per_second: int) -> Node:
    """Play the frames in the proxy node, in a loop. Return the new sequence browser."""
    sequence = add_node("Sequence", name, folder_of(proxy))
    sequence.SetIndexName("frame")
    sequence.SetIndexUnit("")
    for index, frame in enumerate(frames):
        frame.SetAttribute(DERIVED, INTERNAL)  # The proxy takes over the attributes of the frame that it shows.
        sequence.SetDataNodeAtValue(frame, str(index))

    browser = add_node("SequenceBrowser", f"{name} player")
    # Events are held back, because Slicer adds a proxy of its own as soon as it sees a sequence without one.
    was_modifying = browser.StartModify()
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    browser.AddProxyNode(proxy, sequence, False)
    browser.SetPlaybackRateFps(frames_per_second)
    browser.SetPlaybackActive(True)
    browser.EndModify(was_modifying)
    return browser


def is_playing(browser: Node | None) -> bool:
    """Return whether there is a sequence browser, and it is playing."""
    return browser is not None and bool(browser.GetPlaybackActive())


def proxy_of(browser: Node | None) -> Node | None:
    """Return the node in which a sequence browser shows its frames, or None if any of these was deleted."""
    if browser is None:
        return None
    sequence = browser.GetMasterSequenceNode()
    return None if sequence is None else browser.GetProxyNode(sequence)


def remove_playback(browser: Node | None) -> None:
    """Remove a sequence browser and its frames. The proxy node stays in the scene."""
    if browser is not None:
        remove_nodes(browser, browser.GetMasterSequenceNode())
