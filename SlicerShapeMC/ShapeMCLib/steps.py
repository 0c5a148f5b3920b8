"""The single steps of building a shape model, from nodes to nodes. `ShapeMCLogic` offers them to the console."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import shapemc
from shapemc import Cohort
from shapemc.interop import case_transforms, error_context
from ShapeMCLib.building import CohortNodes, add_cohort, cohort_of_nodes
from ShapeMCLib.cases import as_list, unique_name
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import colour_by_parts
from ShapeMCLib.nodes.images import add_segmentation, volume_to_image
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of, require_kind
from ShapeMCLib.nodes.surfaces import add_point_list, add_surface, node_to_mesh
from ShapeMCLib.nodes.transforms import transform_points
from ShapeMCLib.shape_model import ShapeModel
from ShapeMCLib.views import hiding_other_patients


@hiding_other_patients()
def segment(ct: Node) -> Node:
    """Segment the lungs of a chest CT. Return a new segmentation with the segments "right lung" and "left lung"."""
    require_kind(ct, "Volume", "a volume")
    with error_context(ct.GetName()):
        labels = shapemc.segment_lungs(volume_to_image(ct))
    return add_segmentation(labels, f"{ct.GetName()} lungs", folder_of(ct), scan=ct)


def correspondence_task(nodes: Iterable[Node], **options: Any) -> Task[CohortNodes]:
    """Return the task that fits one atlas to all the nodes. `options` are the keywords of `shapemc.correspond`."""

    def finish(cohort: Cohort) -> CohortNodes:
        return add_cohort(cohort, case_transforms(cohort), add_folder("Correspondence"))

    return Task("Matching", partial(shapemc.correspond, _nodes_by_name(nodes), **options), finish)


def propagate(landmarks: Node, transform: Node) -> Node:
    """Return a copy of a point list or a model, moved to where it would be shown under the transform."""
    mesh = node_to_mesh(landmarks)
    require_kind(transform, "Transform", "a transform")
    points = transform_points(mesh.points, transform)

    name = f"{landmarks.GetName()} moved"
    if landmarks.IsA("vtkMRMLModelNode"):
        return add_surface(mesh.with_points(points), name, folder_of(transform))
    labels = [landmarks.GetNthControlPointLabel(index) for index in range(len(points))]
    return add_point_list(points, labels, name, folder_of(transform))


def parameterize(surface: Node) -> Node:
    """Map a closed surface of genus 0 onto the unit sphere. Return a new model node with the same faces."""
    mesh = node_to_mesh(surface)
    with error_context(surface.GetName()):
        sphere_points = shapemc.parameterize(mesh)
    return add_surface(mesh.with_points(sphere_points), f"{surface.GetName()} sphere", folder_of(surface))


@hiding_other_patients()
def partition(surface: Node, count: int = 10, *, seed: int = 0) -> Node:
    """Cut a surface into `count` equal parts. Return a coloured copy, whose point array "Part" numbers them from 1."""
    mesh = node_to_mesh(surface)
    parts = shapemc.partition(mesh, count, seed=seed)
    node = add_surface(mesh, f"{surface.GetName()} parts", folder_of(surface))
    colour_by_parts(node, parts)
    return node


def learn(shapes: CohortNodes | Iterable[Node], name: str, **options: Any) -> ShapeModel:
    """Learn a model from shapes in correspondence, and add it to the scene. `options` are those of `shapemc.learn`."""
    nodes = shapes.shapes if isinstance(shapes, CohortNodes) else _nodes_by_name(shapes)
    cohort = cohort_of_nodes(nodes, shapes.domain if isinstance(shapes, CohortNodes) else None)
    return ShapeModel.add(shapemc.learn(cohort, **options), name, cohort.names)


def _nodes_by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    """Return the nodes under distinct names that are safe as file names."""
    by_name: dict[str, Node] = {}
    for node in as_list(nodes):
        require_kind(node, "", "a node")
        by_name[unique_name(node.GetName(), by_name)] = node
    return by_name
