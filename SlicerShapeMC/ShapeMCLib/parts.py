"""A shape model's parts, and its map onto the sphere."""

from functools import partial

import numpy as np

from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.mesh import join_meshes
from ShapeMCLib.calls.shapes import parts_and_spheres
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.colours import colour_by_parts
from ShapeMCLib.nodes.scene import Node, remove
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.shape_model import ShapeModel


def mapping(shown: ShapeModel, count: int, seed: int) -> Task[Node]:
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
        remove(shown.sphere)
        shown.sphere = add_surface(join_meshes(balls), f"{shown.node.GetName()} sphere map", shown.folder)
        shown.sphere.SetAndObserveTransformNodeID(shown.node.GetTransformNodeID())
        for node in (shown.node, shown.sphere):
            colour_by_parts(node, parts)
        return shown.sphere

    return Task("Mapping onto the sphere", partial(parts_and_spheres, meshes, count, seed), finish, [shown.node])
