"""Two more ways to look at a shape model: one mode played as a sequence, and the sphere map with its parts."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import slicer

from shapemc import InputError, Mesh
from shapemc.interop import Floats, Ints, join_meshes, pad_to_3d, to_ras_polydata
from ShapeMCLib import views
from ShapeMCLib.jobs.calls import partition_and_parameterize
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import (
    colour_by_parts,
    colour_by_values,
    is_visible,
    proxy_of,
    remove_playback,
    set_visible,
    start_playback,
)
from ShapeMCLib.nodes.scene import DERIVED, JsonAttribute, Node, find_nodes, remove_nodes
from ShapeMCLib.nodes.surfaces import add_surface, set_point_values
from ShapeMCLib.shape_model import DISPLACEMENT, MODE_RANGE, ShapeModel, ShapeModelNodes

# A mode is played as one period of a sine, which takes two seconds.
FRAME_COUNT = 24
FRAMES_PER_SECOND = 12

# The spheres stand in a column beside the model. These proportions were chosen by eye.
SPHERE_SPACING = 2.2  # radii between the centres of neighbouring spheres
SPHERE_OFFSET = 1.4  # radii from the side of the model to those centres
MIN_SPHERES_PER_HEIGHT = 1.5  # so that a single sphere is smaller than the model


# Playing a mode


class PlayedFrame:
    """One frame of a mode that is played.

    Attributes:
        mode: The mode, counted from 0. It is None in a frame from a scene that version 0.2.0 saved.
        coefficient: The coefficient of that mode, in standard deviations.
        litres: The volume of the shape.
    """

    mode = JsonAttribute()
    coefficient = JsonAttribute(0.0)
    litres = JsonAttribute(0.0)

    def __init__(self, node: Node) -> None:
        self.node = node


def play_mode(shape_model: ShapeModel, mode: int) -> Node:
    """Play a mode, counted from 0, in a loop, and return the sequence browser. The other coefficients stay as shown.

    The sequence is shown in a node of its own, and the model's node is hidden until `stop_playback`.
    """
    rank = shape_model.model.rank
    if not 0 <= mode < rank:
        raise InputError(f"There is no mode {mode}. The modes are counted from 0 to {rank - 1}.")

    previous_proxy = proxy_of(shape_model.browser)
    remove_playback(shape_model.browser)
    remove_nodes(previous_proxy)

    coefficients = shape_model.coefficients
    coefficients[mode] = 0
    centre = shape_model.mesh(coefficients)

    name = f"{shape_model.node.GetName()} mode {mode + 1}"
    proxy = add_surface(centre, name, shape_model.folder)
    proxy.GetDisplayNode().SetVisibility2D(True)
    proxy.SetAndObserveTransformNodeID(shape_model.node.GetTransformNodeID())
    set_point_values(proxy, DISPLACEMENT, shape_model.distances_from_mean(centre))
    colour_by_values(proxy, DISPLACEMENT, shape_model.max_displacement(mode))

    frames = _mode_frames(shape_model, mode, centre)
    shape_model.browser = start_playback(frames, proxy, f"{name} frames", FRAMES_PER_SECOND)
    set_visible(shape_model.node, False)
    return shape_model.browser


def _mode_frames(shape_model: ShapeModel, mode: int, centre: Mesh) -> Iterator[Node]:
    """Yield model nodes, which are not in the scene, that oscillate along the mode about the shape `centre`."""
    one_deviation = np.zeros(mode + 1)
    one_deviation[mode] = 1
    mode_offsets = shape_model.mesh(one_deviation).points - pad_to_3d(shape_model.model.mean)

    angles = np.linspace(0, 2 * np.pi, FRAME_COUNT, endpoint=False)
    for coefficient in MODE_RANGE * np.sin(angles):
        mesh = centre.with_points(centre.points + coefficient * mode_offsets)
        frame = slicer.vtkMRMLModelNode()
        frame.SetAndObservePolyData(to_ras_polydata(mesh, with_normals=True))
        set_point_values(frame, DISPLACEMENT, shape_model.distances_from_mean(mesh))
        details = PlayedFrame(frame)
        details.mode = mode
        details.coefficient = float(coefficient)
        details.litres = float(shape_model.model.domain.litres(mesh.points))
        yield frame


def bring_into_view(shape_model: ShapeModel) -> None:
    """Show the model, if a patient or the model's own animation is shown in its place."""
    stop_playback(shape_model)
    if not is_visible(shape_model.node):
        views.show(shape_model.node)


def stop_playback(shape_model: ShapeModelNodes) -> None:
    """Stop playing. If the animation is shown, the model's own node takes its place.

    The sequence stays in the scene until the next is played.
    """
    browser = shape_model.browser
    if browser is None:
        return
    browser.SetPlaybackActive(False)
    proxy = proxy_of(browser)
    if proxy is not None and is_visible(proxy):
        set_visible(proxy, False)
        set_visible(shape_model.node, True)


def remove_orphan_playbacks() -> None:
    """Remove the sequences of played modes whose model was deleted, with the surfaces that show them."""
    surfaces = find_nodes("Model")
    for browser in find_nodes("SequenceBrowser", DERIVED):
        proxy = proxy_of(browser)
        if proxy in surfaces and not any(node.HasNodeReferenceID(None, browser.GetID()) for node in surfaces):
            remove_playback(browser)
            remove_nodes(proxy)


# The sphere map


def sphere_map_task(shape_model: ShapeModel, part_count: int, seed: int) -> Task[Node]:
    """Return the task that colours the model by its parts, and adds its sphere map beside it in the same colours.

    Each structure is cut into `part_count` parts, unless the model has parts of its own.
    """
    model = shape_model.model
    meshes = model.domain.meshes(model.mean)
    if not meshes or model.mean.shape[1] != 3:
        raise InputError("Only a surface has a sphere map, and this model is a set of points.")

    def finish(value: tuple[Ints, list[Floats]]) -> Node:
        parts, sphere_points = value
        if model.domain.parts is not None:
            parts = model.domain.parts

        remove_nodes(shape_model.sphere)
        spheres = _arrange_spheres(meshes, sphere_points, model.mean)
        sphere_node = add_surface(spheres, f"{shape_model.node.GetName()} sphere map", shape_model.folder)
        sphere_node.SetAndObserveTransformNodeID(shape_model.node.GetTransformNodeID())
        shape_model.sphere = sphere_node
        colour_by_parts(shape_model.node, parts)
        colour_by_parts(sphere_node, parts)
        return sphere_node

    call = partial(partition_and_parameterize, meshes, part_count, seed)
    return Task("Mapping onto the sphere", call, finish, needs=[shape_model.node])


def _arrange_spheres(meshes: list[Mesh], sphere_points: list[Floats], mean: Floats) -> Mesh:
    """Return one mesh that holds each structure's sphere map, in a column on the patient's left of the mean shape.

    Args:
        meshes: The structures, whose faces the spheres take.
        sphere_points: For each structure, its (n, 3) points on the unit sphere.
        mean: The (points, 3) mean shape in LPS mm.
    """
    model_height = np.ptp(mean[:, 2])
    radius = model_height / (SPHERE_SPACING * max(len(meshes), MIN_SPHERES_PER_HEIGHT))
    column_centre = mean.mean(axis=0, dtype=float)
    column_centre[0] = mean[:, 0].max() + SPHERE_OFFSET * radius

    middle_index = (len(meshes) - 1) / 2
    spheres = []
    for index, (mesh, points) in enumerate(zip(meshes, sphere_points, strict=True)):
        height = SPHERE_SPACING * radius * (index - middle_index)
        spheres.append(mesh.with_points(radius * points + column_centre + [0, 0, height]))
    return join_meshes(spheres)
