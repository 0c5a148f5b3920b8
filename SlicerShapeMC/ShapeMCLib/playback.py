"""One mode of a shape model as a sequence."""

import numpy as np
import slicer

from shapemc.arrays import lengths
from shapemc.errors import InputError
from shapemc.io.points import in_3d
from ShapeMCLib.nodes.colours import colour_by_length, set_visible
from ShapeMCLib.nodes.scene import DERIVED, Node, add_node, remove
from ShapeMCLib.nodes.surfaces import add_surface, set_point_values, shaded_polydata
from ShapeMCLib.shape_model import DISPLACEMENT, ModelView, ShapeModel

_FRAMES = 24
_SWING = 3.0  # standard deviations


def play(shown: ShapeModel, mode: int) -> Node:
    """Swing the mode, counted from 0, about the instance that is shown. Returns the sequence browser."""
    if not 0 <= mode < shown.model.rank:
        raise InputError(f"There is no mode {mode}. They are counted from 0 to {shown.model.rank - 1}.")
    if old := shown.browser:
        sequence = old.GetMasterSequenceNode()
        remove(old, old.GetProxyNode(sequence) if sequence else None, sequence)
    name, coefficients = f"{shown.node.GetName()} mode {mode + 1}", shown.coefficients
    sequence = add_node("Sequence", f"{name} frames", shown.folder)
    sequence.SetIndexName("frame")
    sequence.SetIndexUnit("")
    coefficients[mode] = 0
    centre, mean = shown.mesh(coefficients), in_3d(shown.model.mean)
    step = shown.mesh(np.eye(mode + 1)[mode]).points - mean
    for number, swing in enumerate(_SWING * np.sin(np.linspace(0, 2 * np.pi, _FRAMES, endpoint=False))):
        frame, mesh = slicer.vtkMRMLModelNode(), centre.at(centre.points + swing * step)
        frame.SetAndObservePolyData(shaded_polydata(mesh))
        set_point_values(frame, DISPLACEMENT, lengths(mesh.points - mean))
        frame.SetAttribute(DERIVED, "1")  # the proxy takes on its frame's attributes
        sequence.SetDataNodeAtValue(frame, str(number))
    proxy = add_surface(centre, name, shown.folder)
    proxy.SetAndObserveTransformNodeID(shown.node.GetTransformNodeID())
    set_point_values(proxy, DISPLACEMENT, lengths(centre.points - mean))
    colour_by_length(proxy, DISPLACEMENT, shown.reach(mode))
    browser = shown.browser = add_node("SequenceBrowser", f"{name} player")
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    browser.AddProxyNode(proxy, sequence, False)
    browser.SetPlaybackRateFps(12)
    browser.SetPlaybackActive(True)
    set_visible(shown.node, False)
    return browser


def is_playing(shown: ModelView) -> bool:
    return shown.browser is not None and bool(shown.browser.GetPlaybackActive())


def stop(shown: ModelView) -> None:
    """Show the model's own node again. The sequence stays in the scene until the next one is played."""
    if browser := shown.browser:
        browser.SetPlaybackActive(False)
        if (sequence := browser.GetMasterSequenceNode()) and (proxy := browser.GetProxyNode(sequence)):
            set_visible(proxy, False)
    set_visible(shown.node, True)
