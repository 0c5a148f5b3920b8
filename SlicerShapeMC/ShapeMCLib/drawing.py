"""Completing a structure while the user draws it. A script calls `DrawingSession.update` after each stroke."""

from collections.abc import Sequence
from typing import Any

import shapemc
from shapemc import Fit, InputError
from ShapeMCLib.nodes.images import find_segment_id, segmentation_to_image, volume_to_image
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.reviewing import Review, add_fit_review, drawn_points, with_structure
from ShapeMCLib.shape_model import ShapeModel


class DrawingSession:
    """Fits a model to painted slices, curves or points again and again, each time from the last fit.

    An update writes no file, starts no process and adds no node, so that it is quick.

    Args:
        shape_model: The model of the structure.
        drawing: A segmentation or a label map that is painted on a few slices, or one or more curves and point lists.
        segment: The name or ID of one segment. Without it, the drawing's structures of the model are used.
        reference: The volume on whose grid the label map of the fit lies. By default it is the drawing's own grid.

    Attributes:
        fit: The result of the last update that succeeded, in LPS mm, or None before the first.
    """

    def __init__(
        self, shape_model: ShapeModel, drawing: Node | Sequence[Node], segment: str = "", reference: Node | None = None
    ) -> None:
        self.fit: Fit | None = None
        self._shape_model = shape_model
        self._nodes: list[Node] = list(drawing) if isinstance(drawing, list | tuple) else [drawing]
        self._segment = segment
        self._reference_node = reference
        self._reference = None if reference is None else volume_to_image(reference)

    def update(self) -> Fit:
        """Fit the model to the drawing as it is now. If that raises `InputError`, the last fit is kept."""
        options = with_structure({}, self._nodes[0], self._segment)
        model = self._shape_model.model
        self.fit = shapemc.fit(model, self._source(), space="LPS", reference=self._reference, start=self.fit, **options)
        return self.fit

    def review(self) -> Review:
        """Add the last fit to the scene. The review's `accept()` returns it as a new node."""
        fit = self.update() if self.fit is None else self.fit
        return add_fit_review(self._shape_model, self._nodes, self._segment, fit, self._reference_node)

    def _source(self) -> Any:
        node = self._nodes[0]
        if len(self._nodes) > 1 or node.IsA("vtkMRMLMarkupsNode"):
            return drawn_points(self._nodes)
        if node.IsA("vtkMRMLSegmentationNode"):
            return segmentation_to_image(node, find_segment_id(node, self._segment) if self._segment else "")
        if node.IsA("vtkMRMLLabelMapVolumeNode"):
            return volume_to_image(node)
        raise InputError(f"{node.GetName()} is not a drawing. Give a segmentation, a label map, curves or points.")
