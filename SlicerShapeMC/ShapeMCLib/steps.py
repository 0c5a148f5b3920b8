"""Single steps of the job, for the console."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

import shapemc
from shapemc.errors import InputError, error_context
from shapemc.models.domain import Domain
from ShapeMCLib.building import OBSERVED, Matched, add_cohort
from ShapeMCLib.cases import free_name, listed
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.colours import colour_by_parts
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of, require
from ShapeMCLib.nodes.segmentations import add_segmentation
from ShapeMCLib.nodes.surfaces import add_points, add_surface, mesh_of, point_values
from ShapeMCLib.nodes.transforms import moved
from ShapeMCLib.nodes.volumes import image_of
from ShapeMCLib.shape_model import ShapeModel


def segment(ct: Node) -> Node:
    """The lungs of a chest CT, as a segmentation with the segments "right lung" and "left lung"."""
    with error_context(require(ct, "Volume", "a volume").GetName()):
        return add_segmentation(shapemc.segment_lungs(image_of(ct)), f"{ct.GetName()} lungs", folder_of(ct), ct)


def matching(nodes: Iterable[Node], **options: Any) -> Task[Matched]:
    call = partial(shapemc.correspond, _by_name(nodes), **options)
    return Task("Matching", call, lambda cohort: add_cohort(cohort, add_folder("Correspondence")))


def propagate(landmarks: Node, transform: Node) -> Node:
    """A copy of a point list or a model, moved as placing it under the transform would move it."""
    mesh = mesh_of(landmarks)
    points = moved(mesh.points, require(transform, "Transform", "a transform"))
    name, folder = f"{landmarks.GetName()} moved", folder_of(transform)
    if landmarks.IsA("vtkMRMLModelNode"):
        return add_surface(mesh.with_points(points), name, folder)
    return add_points(points, [landmarks.GetNthControlPointLabel(i) for i in range(len(points))], name, folder)


def parameterize(surface: Node) -> Node:
    """A closed surface of genus 0 mapped onto the unit sphere, point for point."""
    mesh = mesh_of(surface)
    with error_context(surface.GetName()):
        return add_surface(
            mesh.with_points(shapemc.parameterize(mesh)), f"{surface.GetName()} sphere", folder_of(surface)
        )


def partition(surface: Node, count: int = 10, *, seed: int = 0) -> Node:
    """A copy of the surface, coloured by `count` equal parts. Its point array "Part" numbers them from 1."""
    mesh = mesh_of(surface)
    parts = shapemc.partition(mesh, count, seed=seed)
    node = add_surface(mesh, f"{surface.GetName()} parts", folder_of(surface))
    colour_by_parts(node, parts)
    return node


def learn(shapes: Matched | Iterable[Node], name: str, **options: Any) -> ShapeModel:
    nodes = shapes.shapes if isinstance(shapes, Matched) else _by_name(shapes)
    meshes = [mesh_of(node) for node in nodes.values()]
    if len({len(mesh.points) for mesh in meshes}) != 1:
        raise InputError("Give shapes with the same number of points. `correspond` makes such shapes.")
    points = np.stack([mesh.points for mesh in meshes])
    observed = np.isfinite(points[..., 0])
    for seen, node in zip(observed, nodes.values(), strict=True):
        if (marks := point_values(node, OBSERVED)) is not None:
            seen &= marks > 0
    faces = meshes[0].faces if len(meshes[0].faces) else None
    domain = shapes.domain if isinstance(shapes, Matched) else Domain(faces=faces)
    model = shapemc.learn(shapemc.Cohort(tuple(nodes), points, observed, domain), **options)
    return ShapeModel.add(model, name, list(nodes))


def _by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    named: dict[str, Node] = {}
    for node in listed(nodes):
        named[free_name(require(node, "", "a node").GetName(), named)] = node
    return named
