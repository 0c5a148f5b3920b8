"""One mode of a shape model as a sequence."""

from collections.abc import Iterator

import numpy as np
import slicer

from shapemc.arrays import lengths
from shapemc.errors import InputError
from shapemc.io.points import pad_to_3d
from ShapeMCLib.nodes.colours import colour_by_length, set_visible
from ShapeMCLib.nodes.scene import Node, remove
from ShapeMCLib.nodes.sequences import add_player, proxy_of, remove_player
from ShapeMCLib.nodes.surfaces import add_surface, set_point_values, shaded_polydata
from ShapeMCLib.shape_model import DISPLACEMENT, ModelView, ShapeModel

_SWINGS = 3 * np.sin(np.linspace(0, 2 * np.pi, 24, endpoint=False))  # standard deviations


def play(shown: ShapeModel, mode: int) -> Node:
    """Swing the mode, counted from 0, about the instance that is shown. Returns the sequence browser."""
    if not 0 <= mode < shown.model.rank:
        raise InputError(f"There is no mode {mode}. They are counted from 0 to {shown.model.rank - 1}.")
    old = proxy_of(shown.browser)
    remove_player(shown.browser)
    remove(old)
    name, coefficients = f"{shown.node.GetName()} mode {mode + 1}", shown.coefficients
    coefficients[mode] = 0
    centre, mean = shown.mesh(coefficients), pad_to_3d(shown.model.mean)
    step = shown.mesh(np.eye(mode + 1)[mode]).points - mean

    def frames() -> Iterator[Node]:
        for swing in _SWINGS:
            frame, mesh = slicer.vtkMRMLModelNode(), centre.with_points(centre.points + swing * step)
            frame.SetAndObservePolyData(shaded_polydata(mesh))
            set_point_values(frame, DISPLACEMENT, lengths(mesh.points - mean))
            yield frame

    proxy = add_surface(centre, name, shown.folder)
    proxy.SetAndObserveTransformNodeID(shown.node.GetTransformNodeID())
    set_point_values(proxy, DISPLACEMENT, lengths(centre.points - mean))
    colour_by_length(proxy, DISPLACEMENT, shown.reach(mode))
    shown.browser = add_player(frames(), proxy, f"{name} frames", 12)
    set_visible(shown.node, False)
    return shown.browser


def stop(shown: ModelView) -> None:
    """Show the model's own node again. The sequence stays in the scene until the next one is played."""
    if browser := shown.browser:
        browser.SetPlaybackActive(False)
        set_visible(proxy_of(browser), False)
    set_visible(shown.node, True)
