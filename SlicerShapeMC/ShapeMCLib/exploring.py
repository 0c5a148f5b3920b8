"""One mode of a shape model as a sequence."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import slicer

from shapemc.arrays import Floats, Ints, lengths
from shapemc.errors import InputError
from shapemc.geometry.mesh import join_meshes
from shapemc.io.points import pad_to_3d
from ShapeMCLib.jobs.calls import parts_and_spheres
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import add_player, colour_by_length, colour_by_parts, proxy_of, remove_player, set_visible
from ShapeMCLib.nodes.scene import Node, remove_nodes
from ShapeMCLib.nodes.surfaces import add_surface, set_point_values, shaded_polydata
from ShapeMCLib.shape_model import DISPLACEMENT, ShapeModel, ShapeModelNodes

_SWINGS = 3 * np.sin(np.linspace(0, 2 * np.pi, 24, endpoint=False))  # standard deviations


def play_mode(shown: ShapeModel, mode: int) -> Node:
    """Swing the mode, counted from 0, about the instance that is shown. Returns the sequence browser."""
    if not 0 <= mode < shown.model.rank:
        raise InputError(f"There is no mode {mode}. They are counted from 0 to {shown.model.rank - 1}.")
    old = proxy_of(shown.browser)
    remove_player(shown.browser)
    remove_nodes(old)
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


def stop_playback(shown: ShapeModelNodes) -> None:
    """Show the model's own node again. The sequence stays in the scene until the next one is played."""
    if browser := shown.browser:
        browser.SetPlaybackActive(False)
        set_visible(proxy_of(browser), False)
    set_visible(shown.node, True)


def sphere_map_task(shown: ShapeModel, count: int, seed: int) -> Task[Node]:
    """Colour the model by its parts, and set its sphere map, in the same colours, beside it."""
    meshes = shown.model.domain.meshes(shown.model.mean)
    if not meshes or shown.model.mean.shape[1] != 3:
        raise InputError("Only a surface has a sphere map, and this model is a set of points.")

    def finish(result: tuple[Ints, list[Floats]]) -> Node:
        parts = result[0] if shown.model.domain.parts is None else shown.model.domain.parts
        mean = shown.model.mean
        radius = np.ptp(mean[:, 2]) / (2.2 * max(len(meshes), 1.5))
        beside = [mean[:, 0].max() + 1.4 * radius, *mean[:, 1:].mean(axis=0)]
        heights = 2.2 * radius * (np.arange(len(meshes)) - (len(meshes) - 1) / 2)
        balls = [
            m.with_points(radius * p + beside + [0, 0, z]) for m, p, z in zip(meshes, result[1], heights, strict=True)
        ]
        remove_nodes(shown.sphere)
        shown.sphere = add_surface(join_meshes(balls), f"{shown.node.GetName()} sphere map", shown.folder)
        shown.sphere.SetAndObserveTransformNodeID(shown.node.GetTransformNodeID())
        for node in (shown.node, shown.sphere):
            colour_by_parts(node, parts)
        return shown.sphere

    return Task("Mapping onto the sphere", partial(parts_and_spheres, meshes, count, seed), finish, [shown.node])
