"""From cases to a shape model, and from the library's results to nodes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shapemc.cases.quality import Quality
from shapemc.geometry.deformation import AtlasToCase
from shapemc.io.shapes import shape_to_mesh
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.workflows.build import Build
from ShapeMCLib.cases import SceneCase, scene_cases
from ShapeMCLib.jobs.calls import build_shape_model
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import REPORT, attach
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.scene import Node, add_folder, is_in_scene
from ShapeMCLib.nodes.surfaces import add_surface, set_point_values
from ShapeMCLib.nodes.tables import add_rows
from ShapeMCLib.nodes.transforms import add_transform
from ShapeMCLib.shape_model import ShapeModel

OBSERVED = "Observed"  # 0 where a point lies beyond its scan
_OUTLINE = (1.0, 0.85, 0.1)


@dataclass(frozen=True)
class CohortNodes:
    """Cases in correspondence, as nodes, by case name.

    Attributes:
        atlas: the template surface; None if the cases came in correspondence.
        shapes: the atlas fitted to each case, in world coordinates.
        transforms: what carries the atlas, placed under it, onto each case.
        domain: the library's faces and structures.
    """

    atlas: Node | None
    shapes: dict[str, Node]
    transforms: dict[str, Node]
    domain: Domain


def add_cohort(cohort: Cohort, folder: int) -> CohortNodes:
    """The cohort's nodes, hidden until they are asked for."""
    domain, shapes = cohort.domain, {}
    atlas = (
        None
        if domain.atlas is None
        else add_surface(shape_to_mesh(domain.atlas, domain), "Atlas", folder, visible=False)
    )
    for name, points, observed in zip(cohort.names, cohort.shapes, cohort.observed, strict=True):
        node = shapes[name] = add_surface(
            shape_to_mesh(np.nan_to_num(points), domain), f"{name} fit", folder, visible=False
        )
        set_point_values(node, OBSERVED, observed.astype(np.uint8))
        node.GetDisplayNode().SetColor(_OUTLINE)
        node.GetDisplayNode().SetVisibility2D(True)
    moves = zip(cohort.names, cohort.deformations, strict=False)
    transforms = {n: add_transform(move, f"Atlas to {n}", folder) for n, move in moves if isinstance(move, AtlasToCase)}
    return CohortNodes(atlas, shapes, transforms, domain)


def build_task(
    chosen: Mapping[str, SceneCase], workspace: Path, **options: Any
) -> Task[tuple[ShapeModel, list[Quality]]]:
    """Build a model, and note on each case how it went. The workspace keeps finished work for the next build."""

    def finish(result: Build) -> tuple[ShapeModel, list[Quality]]:
        names = [structure.name.replace("-", " ") for structure in result.model.domain.structures]
        title = " and ".join(name for name in names if name != "structure") or "shape"
        title = "lungs" if title == "right lung and left lung" else title
        shown = ShapeModel.add(result.model, f"{title[0].upper()}{title[1:]} model", result.cohort.names)
        matched = add_cohort(result.cohort, add_folder("Fitted cases", shown.folder, expanded=False))
        shown.quality_table = add_rows(result.quality, f"{shown.node.GetName()} quality", shown.folder)
        attach(shown.node, REPORT, (result.folder / "report.html").read_bytes(), shown.folder)
        shown.atlas = matched.atlas
        for case in scene_cases():
            if not case.included:
                case.place = len(result.quality)
        for place, row in enumerate(result.quality):
            if is_in_scene((case := chosen[row.case]).node):
                set_visible(case.fit, False)
                case.quality, case.place, case.fit = asdict(row), place, matched.shapes.get(row.case)
                case.model = case.fit and shown.node
        return shown, result.quality

    inputs = {name: case.data for name, case in chosen.items()}
    return Task("Starting the build", partial(build_shape_model, inputs, workspace / "build", **options), finish)
