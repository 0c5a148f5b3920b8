"""Each step of ShapeMC for Slicer's Python console: nodes in, nodes out. docs/console.md has examples."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import shapemc
from shapemc.errors import InputError, blaming
from shapemc.io.files import FilePath
from shapemc.models.domain import Domain
from ShapeMCLib import cases, playback, tasks
from ShapeMCLib.building import OBSERVED, Matched, add_cohort, building
from ShapeMCLib.evaluating import evaluating
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.logics.motion import MotionLogic
from ShapeMCLib.logics.patients import PatientLogic
from ShapeMCLib.nodes.colours import colour_by_parts
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of, require
from ShapeMCLib.nodes.segmentations import add_segmentation
from ShapeMCLib.nodes.surfaces import add_points, add_surface, mesh_of, point_values
from ShapeMCLib.nodes.transforms import moved
from ShapeMCLib.nodes.volumes import image_of
from ShapeMCLib.shape_model import ShapeModel


class ShapeMCLogic(PatientLogic, MotionLogic):
    """Nodes are taken where they are shown, that is, in world coordinates. Each method waits for its result.

    Example:
        >>> logic = ShapeMCLogic()
        >>> model = logic.build(logic.sample_cases(5), structure="right-lung")
        >>> logic.instance(model, [2.0])
    """

    def sample_cases(self, count: int = 6) -> list[Node]:
        """Synthetic chest CTs, which are also added to the panel's cases."""
        return [case.source for case in self.jobs.run(tasks.sampling(count))]

    def segment(self, ct: Node) -> Node:
        """The lungs of a chest CT, as a segmentation with the segments "right lung" and "left lung"."""
        with blaming(require(ct, "Volume", "a volume").GetName()):
            return add_segmentation(shapemc.segment_lungs(image_of(ct)), f"{ct.GetName()} lungs", folder_of(ct), ct)

    def correspond(self, nodes: Iterable[Node], **options: Any) -> Matched:
        """Fit one atlas to volumes, segmentations or models. The keywords are those of `shapemc.correspond`."""
        call = partial(shapemc.correspond, _by_name(nodes), **options)
        return self.jobs.run(Task("Matching", call, lambda cohort: add_cohort(cohort, add_folder("Correspondence"))))

    def propagate(self, landmarks: Node, transform: Node) -> Node:
        """A copy of a point list or a model, moved as placing it under the transform would move it."""
        mesh = mesh_of(landmarks)
        points = moved(mesh.points, require(transform, "Transform", "a transform"))
        name, folder = f"{landmarks.GetName()} moved", folder_of(transform)
        if landmarks.IsA("vtkMRMLModelNode"):
            return add_surface(mesh.at(points), name, folder)
        return add_points(points, [landmarks.GetNthControlPointLabel(i) for i in range(len(points))], name, folder)

    def parameterize(self, surface: Node) -> Node:
        """A closed surface of genus 0 mapped onto the unit sphere, point for point."""
        mesh = mesh_of(surface)
        with blaming(surface.GetName()):
            return add_surface(mesh.at(shapemc.parameterize(mesh)), f"{surface.GetName()} sphere", folder_of(surface))

    def partition(self, surface: Node, count: int = 10, *, seed: int = 0) -> Node:
        """A copy of the surface, coloured by `count` equal parts. Its point array "Part" numbers them from 1."""
        mesh = mesh_of(surface)
        parts = shapemc.partition(mesh, count, seed=seed)
        node = add_surface(mesh, f"{surface.GetName()} parts", folder_of(surface))
        colour_by_parts(node, parts)
        return node

    def learn(self, shapes: Matched | Iterable[Node], name: str = "Shape model", **options: Any) -> Node:
        """A shape model of models or point lists in correspondence. The keywords are those of `shapemc.learn`."""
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
        return self._chosen(ShapeModel.add(model, name, list(nodes)))

    def build(self, inputs: Iterable[Node | FilePath] | None = None, **options: Any) -> Node:
        """The whole job, on nodes, files and folders, or else on the panel's ticked cases.

        The keywords are those of `shapemc.build`, and `transforms=True` adds a transform node for each case.
        """
        chosen = cases.named(cases.ticked() if inputs is None else cases.add_cases(inputs)[0])
        return self._chosen(self.jobs.run(building(chosen, self.jobs.folder / "build", **options))[0])

    def evaluate(self, inputs: Iterable[Node | FilePath] | None = None, **options: Any) -> Node:
        """Compare methods on cases, as `build` takes them. Returns the table of scores, which has charts and a report.

        The keywords are those of `shapemc.evaluate`.
        """
        chosen = cases.named(cases.ticked() if inputs is None else cases.add_cases(inputs)[0])
        return self.jobs.run(evaluating(chosen, self.jobs.folder, **options)).node

    def instance(self, model: Node, coefficients: ArrayLike | None = None, *, segmentation: bool = False) -> Node:
        """A new model or segmentation at these coefficients, in standard deviations, or else as the model is shown."""
        shown = self.shape_model(model)
        return shown.export(shown.coefficients if coefficients is None else coefficients, segmentation=segmentation)

    def show(self, model: Node, coefficients: ArrayLike = ()) -> None:
        """Move the model's own node, as the sliders do."""
        shown = self.shape_model(model)
        playback.stop(shown)
        shown.show(coefficients)

    def play(self, model: Node, mode: int = 0) -> Node:
        """Play a mode, counted from 0, as a sequence. Returns its browser."""
        return playback.play(self.shape_model(model), mode)


def _by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    named: dict[str, Node] = {}
    for node in nodes:
        named[cases.free_name(require(node, "", "a node").GetName(), named)] = node
    return named
