"""Single steps of the job, for the console."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

import shapemc
from shapemc.errors import InputError, error_context
from shapemc.models.domain import Domain
from ShapeMCLib.building import OBSERVED, CohortNodes, add_cohort
from ShapeMCLib.cases import as_list, unique_name
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import colour_by_parts
from ShapeMCLib.nodes.images import add_segmentation, volume_to_image
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of, require
from ShapeMCLib.nodes.surfaces import add_points, add_surface, node_to_mesh, point_values
from ShapeMCLib.nodes.transforms import moved
from ShapeMCLib.shape_model import ShapeModel


def segment(ct: Node) -> Node:
    """The lungs of a chest CT, as a segmentation with the segments "right lung" and "left lung"."""
    with error_context(require(ct, "Volume", "a volume").GetName()):
        return add_segmentation(shapemc.segment_lungs(volume_to_image(ct)), f"{ct.GetName()} lungs", folder_of(ct), ct)


def matching(nodes: Iterable[Node], **options: Any) -> Task[CohortNodes]:
    call = partial(shapemc.correspond, _by_name(nodes), **options)
    return Task("Matching", call, lambda cohort: add_cohort(cohort, add_folder("Correspondence")))


def propagate(landmarks: Node, transform: Node) -> Node:
    """A copy of a point list or a model, moved as placing it under the transform would move it."""
    mesh = node_to_mesh(landmarks)
    points = moved(mesh.points, require(transform, "Transform", "a transform"))
    name, folder = f"{landmarks.GetName()} moved", folder_of(transform)
    if landmarks.IsA("vtkMRMLModelNode"):
        return add_surface(mesh.with_points(points), name, folder)
    return add_points(points, [landmarks.GetNthControlPointLabel(i) for i in range(len(points))], name, folder)


def parameterize(surface: Node) -> Node:
    """A closed surface of genus 0 mapped onto the unit sphere, point for point."""
    mesh = node_to_mesh(surface)
    with error_context(surface.GetName()):
        return add_surface(
            mesh.with_points(shapemc.parameterize(mesh)), f"{surface.GetName()} sphere", folder_of(surface)
        )


def partition(surface: Node, count: int = 10, *, seed: int = 0) -> Node:
    """A copy of the surface, coloured by `count` equal parts. Its point array "Part" numbers them from 1."""
    mesh = node_to_mesh(surface)
    parts = shapemc.partition(mesh, count, seed=seed)
    node = add_surface(mesh, f"{surface.GetName()} parts", folder_of(surface))
    colour_by_parts(node, parts)
    return node


def learn(shapes: CohortNodes | Iterable[Node], name: str, **options: Any) -> ShapeModel:
    nodes = shapes.shapes if isinstance(shapes, CohortNodes) else _by_name(shapes)
    meshes = [node_to_mesh(node) for node in nodes.values()]
    if len({len(mesh.points) for mesh in meshes}) != 1:
        raise InputError("Give shapes with the same number of points. `correspond` makes such shapes.")
    points = np.stack([mesh.points for mesh in meshes])
    observed = np.isfinite(points[..., 0])
    for seen, node in zip(observed, nodes.values(), strict=True):
        if (marks := point_values(node, OBSERVED)) is not None:
            seen &= marks > 0
    faces = meshes[0].faces if len(meshes[0].faces) else None
    domain = shapes.domain if isinstance(shapes, CohortNodes) else Domain(faces=faces)
    model = shapemc.learn(shapemc.Cohort(tuple(nodes), points, observed, domain), **options)
    return ShapeModel.add(model, name, list(nodes))


def _by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    named: dict[str, Node] = {}
    for node in as_list(nodes):
        named[unique_name(require(node, "", "a node").GetName(), named)] = node
    return named
