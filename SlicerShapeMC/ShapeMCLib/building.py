"""Building a shape model from the scene's cases, and adding the results to the scene."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shapemc import Build, Cohort, Domain, InputError, Mesh, Quality
from shapemc.interop import AtlasToCase, read_stored_shape, shape_to_mesh
from ShapeMCLib.cases import SceneCase, scene_cases
from ShapeMCLib.jobs.calls import REPORT_NAME, build_shape_model
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import REPORT_REFERENCE, attach
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.scene import Node, add_folder, is_in_scene
from ShapeMCLib.nodes.surfaces import add_surface, node_to_mesh, point_values, set_point_values
from ShapeMCLib.nodes.tables import add_table_of_rows
from ShapeMCLib.nodes.transforms import add_transform
from ShapeMCLib.shape_model import ShapeModel

OBSERVED = "Observed"  # the name of the point array that is 1 inside the scan, and 0 where a point lies beyond it
FIT_COLOUR = (1.0, 0.85, 0.1)  # RGB, a yellow that is easy to see on a CT


@dataclass(frozen=True)
class CohortNodes:
    """Cases in correspondence, as nodes.

    Attributes:
        atlas: The template surface, or None if the cases were already in correspondence.
        shapes: By case name, the atlas fitted to that case, in world coordinates.
        transforms: By case name, the transform that moves the atlas onto that case.
        domain: The faces and structures that the shapes share.
    """

    atlas: Node | None
    shapes: dict[str, Node]
    transforms: dict[str, Node]
    domain: Domain


def build_task(
    cases: Mapping[str, SceneCase], workspace: Path, **options: Any
) -> Task[tuple[ShapeModel, list[Quality]]]:
    """Return the task that builds a model. Its result is the model in the scene, and the quality table, worst first.

    Args:
        cases: The cases, by the names that the tables will use.
        workspace: The folder that keeps finished work for the next build.
        options: The keywords of `shapemc.build`. `transforms=True` also adds a transform node for each case.
    """

    def finish(value: tuple[Build, dict[str, AtlasToCase]]) -> tuple[ShapeModel, list[Quality]]:
        build, transforms = value
        shape_model = ShapeModel.add(build.model, _model_name(build.model.domain), build.cohort.names)
        folder = shape_model.folder
        # The cohort holds a mirrored case as it was learned. The stored shape lies on the case's own scan.
        mirror = options.get("mirror") and build.cohort.domain.faces is not None
        fits = {name: read_stored_shape(build.folder, name) for name in build.cohort.names} if mirror else None
        cohort_nodes = add_cohort(build.cohort, transforms, add_folder("Fitted cases", folder, expanded=False), fits)
        shape_model.atlas = cohort_nodes.atlas
        quality_rows = [row.columns() for row in build.quality]
        shape_model.quality_table = add_table_of_rows(quality_rows, f"{shape_model.node.GetName()} quality", folder)
        attach(shape_model.node, REPORT_REFERENCE, (build.folder / REPORT_NAME).read_bytes(), folder)
        _record_results(cases, build.quality, cohort_nodes, shape_model.node)
        return shape_model, build.quality

    inputs = {name: case.data for name, case in cases.items()}
    return Task("Starting the build", partial(build_shape_model, inputs, workspace / "build", **options), finish)


def _model_name(domain: Domain) -> str:
    """Return a name such as "Right lung model"."""
    # "structure" is the library's name for a structure that has none of its own.
    names = [structure.name.replace("-", " ") for structure in domain.structures if structure.name != "structure"]
    subject = " and ".join(names) or "shape"
    if subject == "right lung and left lung":
        subject = "lungs"
    return f"{subject[0].upper()}{subject[1:]} model"


def add_cohort(
    cohort: Cohort, transforms: Mapping[str, AtlasToCase], folder: int, fits: Mapping[str, Mesh] | None = None
) -> CohortNodes:
    """Add the atlas, the fitted shapes and the given transforms to the scene. The surfaces are hidden at first.

    If `fits` are given, by case name, they take the place of the cohort's shapes.
    """
    domain = cohort.domain
    atlas = None
    if domain.atlas is not None:
        atlas = add_surface(shape_to_mesh(domain.atlas, domain), "Atlas", folder, visible=False)

    shapes = {}
    for name, points, observed in zip(cohort.names, cohort.shapes, cohort.observed, strict=True):
        fit = fits[name] if fits else shape_to_mesh(points, domain)
        node = add_surface(fit.with_points(np.nan_to_num(fit.points)), f"{name} fit", folder, visible=False)
        set_point_values(node, OBSERVED, observed.astype(np.uint8))
        node.GetDisplayNode().SetColor(FIT_COLOUR)
        node.GetDisplayNode().SetVisibility2D(True)
        shapes[name] = node

    transform_nodes = {}
    for name, transform in transforms.items():
        transform_nodes[name] = add_transform(transform, f"Atlas to {name}", folder)
    return CohortNodes(atlas=atlas, shapes=shapes, transforms=transform_nodes, domain=domain)


def cohort_of_nodes(nodes: Mapping[str, Node], domain: Domain | None) -> Cohort:
    """Return named models or point lists in correspondence as a cohort. By default it has the first one's faces."""
    meshes = [node_to_mesh(node) for node in nodes.values()]
    if len({len(mesh.points) for mesh in meshes}) != 1:
        raise InputError("Give shapes with the same number of points. `correspond` makes such shapes.")
    points = np.stack([mesh.points for mesh in meshes])

    # A point is missing if its control point was not placed, or if it lay beyond the scan.
    observed = np.isfinite(points[..., 0])
    for index, node in enumerate(nodes.values()):
        inside_scan = point_values(node, OBSERVED)
        if inside_scan is not None:
            observed[index] &= inside_scan > 0

    if domain is None:
        domain = Domain(faces=meshes[0].faces if len(meshes[0].faces) else None)
    return Cohort(names=tuple(nodes), shapes=points, observed=observed, domain=domain)


def _record_results(
    cases: Mapping[str, SceneCase], quality: list[Quality], cohort_nodes: CohortNodes, model_node: Node
) -> None:
    """Store in each case how the build went for it. The cases that were not ticked move to the end of the table."""
    for case in scene_cases():
        if not case.included:
            case.sort_position = len(quality)

    for position, row in enumerate(quality):
        case = cases[row.case]
        if not is_in_scene(case.node):  # The user removed it during the build.
            continue
        set_visible(case.fit, False)
        case.quality = row.columns()
        case.sort_position = position
        case.fit = cohort_nodes.shapes.get(row.case)  # A case that was skipped has no fit.
        case.model = None if case.fit is None else model_node
