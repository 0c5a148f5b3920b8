"""A correction or a fit in the scene, for the user to look at and then accept. The case itself is never changed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import SimpleITK as sitk
import slicer

from shapemc.errors import InputError
from shapemc.geometry.affine import RAS_TO_LPS
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.lung_labels import lung_from_name
from shapemc.io.points import pad_to_3d
from shapemc.workflows.correct import Correction, correct
from shapemc.workflows.fit import Fit, fit
from ShapeMCLib.building import OBSERVED
from ShapeMCLib.cases import scene_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import colour_by_length, is_visible, set_visible
from ShapeMCLib.nodes.files import segment_of
from ShapeMCLib.nodes.images import add_segmentation, reference_volume, segment_id, segment_names
from ShapeMCLib.nodes.scene import Node, folder_of, remove_nodes, require
from ShapeMCLib.nodes.surfaces import add_surface, set_point_values
from ShapeMCLib.settings import JsonAttribute, NodeReference, Settings
from ShapeMCLib.shape_model import ShapeModel, format_volume

SUSPICION, UNCERTAINTY = "Suspicion", "Uncertainty"
CAUTION = "A resection or a collapse looks like a fault. Compare with the CT before you accept."
_PROPOSED, _PREDICTED = (0.2, 0.8, 1.0), (1.0, 0.55, 0.1)


@dataclass
class Review:
    """`node` is the case's surface coloured by suspicion, or the fitted one coloured by uncertainty in mm.

    Attributes:
        surface: the proposed surface.
        segmentation: the proposed segments, if the case had voxels.
        predicted: of a fit, the part that was not seen.
        figures: "litres", with "added_ml" and "removed_ml", or with the 90% "interval".
    """

    node: Node

    model, scan = NodeReference(), NodeReference()
    surface, segmentation, predicted, accepted = NodeReference(), NodeReference(), NodeReference(), NodeReference()
    name, summary, figures = JsonAttribute(""), JsonAttribute(""), JsonAttribute({})
    focus = JsonAttribute()  # the RAS place of the largest fault

    @property
    def is_previewed(self) -> bool:
        return self.surface is not None and is_visible(self.surface)

    def preview(self, proposal: bool = True) -> None:
        """Show what would be accepted, or else the colours."""
        for node, visible in ((self.node, not proposal), (self.surface, proposal), (self.segmentation, proposal)):
            set_visible(node, visible)
        set_visible(self.predicted, True)

    def hide(self) -> None:
        for node in (self.node, self.surface, self.segmentation, self.predicted):
            set_visible(node, False)

    def accept(self) -> Node:
        """Keep the proposal: a new segmentation or, for a case without voxels, a new model."""
        if self.accepted is None:
            if (proposal := self.segmentation if self.figures["voxels"] else self.surface) is None:
                raise InputError("The preview was deleted. Correct or fit the case again.")
            self.preview()
            proposal.SetName(slicer.mrmlScene.GetUniqueNameByString(self.name))
            self.accepted = proposal
        return self.accepted

    def discard(self) -> None:
        """Remove all of it but what was accepted."""
        own = (self.predicted, self.segmentation, self.surface, self.node)
        remove_nodes(*(node for node in own if node is not self.accepted))


def correction_task(shown: ShapeModel, case: Node, segment: str = "", **options: Any) -> Task[Review]:
    def finish(result: Correction) -> Review:
        review = _add(shown, case, segment, "corrected", result.original, result.mesh, result.labels)
        set_point_values(review.node, SUSPICION, result.original_suspicion)
        colour_by_length(review.node, SUSPICION, 1.0, unit="")
        review.figures |= {"litres": result.volume, "added_ml": result.added_ml, "removed_ml": result.removed_ml}
        lines = [f"A {f.kind} of {format_volume(f.millilitres / 1e3)}, {f.depth:.0f} mm deep." for f in result.faults]
        if lines:
            review.focus = RAS_TO_LPS(np.array(result.faults[0].centre)).tolist()
            added, removed = format_volume(result.added_ml / 1e3), format_volume(result.removed_ml / 1e3)
            change = f"Correcting adds {added} and removes {removed}"
            lines += [f"{change}, which leaves {format_volume(result.volume)}.", CAUTION]
        elif len(result.mesh.faces) or not result.notes:
            lines = ["No dent or leak was found."]
        if any(known.model is shown.node and case in known.holdings for known in scene_cases()):
            lines.append("The model learned from this case, which can hide its faults. Untick it and build again.")
        review.summary = "\n".join([*lines, *result.notes])
        return review

    return Task("Looking for faults", _call(correct, shown, case, segment, options), finish, [shown.node, case])


def fit_task(shown: ShapeModel, case: Node, segment: str = "", **options: Any) -> Task[Review]:
    def finish(result: Fit) -> Review:
        review, unseen = (
            _add(shown, case, segment, "fit", result.mesh, result.detailed, result.labels),
            ~result.observed,
        )
        set_point_values(review.node, OBSERVED, result.observed.astype(np.uint8))
        set_point_values(review.node, UNCERTAINTY, result.uncertainty)
        colour_by_length(review.node, UNCERTAINTY, float(result.uncertainty.max()))
        if (faces := np.logical_and.reduce(unseen[result.mesh.faces], axis=1)).any():
            name = f"{review.name}, predicted part"
            review.predicted = _add_outline(result.mesh.submesh(faces), name, folder_of(review.node), _PREDICTED)
            review.predicted.GetDisplayNode().SetVisibility3D(False)  # it would hide the colours
            review.predicted.GetDisplayNode().SetSliceIntersectionThickness(5)
        low, high = map(float, result.volume_interval)
        review.figures |= {"litres": result.volume, "interval": [low, high]}
        lines = [
            f"Volume: {format_volume(result.volume)} (90% interval {format_volume(low)} to {format_volume(high)})."
        ] * bool(low < np.inf)
        if unseen.any():
            spread = f"{result.uncertainty[unseen].mean():.1f} mm (one standard deviation, on average)"
            lines.append(f"{unseen.mean():.0%} of the shape was not seen. It is predicted, give or take {spread}.")
        review.summary = "\n".join(lines)
        return review

    return Task("Fitting", _call(fit, shown, case, segment, options), finish, [shown.node, case])


def _call(work: Callable[..., Any], shown: ShapeModel, case: Node, segment: str, options: dict[str, Any]) -> Any:
    require(case, "", "a segmentation, a volume or a model")
    if segment:
        name = segment_names(case)[segment_id(case, segment)]
        options = {"structure": lung_from_name(name) or name, **options}
    return partial(work, shown.model, segment_of(case, segment), **options)


def _add(
    shown: ShapeModel, case: Node, segment: str, outcome: str, coloured: Mesh, new: Mesh, labels: sitk.Image | None
) -> Review:
    """The nodes, beside the case."""
    folder, names = folder_of(case), segment_names(case)
    name = " ".join(filter(None, [case.GetName(), names.get(segment, segment), outcome]))
    review = Review(_add_outline(coloured, f"{name}, colours", folder, _PROPOSED))
    review.name, review.model, review.figures = name, shown.node, {"voxels": labels is not None}
    review.scan = reference_volume(case) if names else case if case.IsA("vtkMRMLVolumeNode") else None
    review.surface = _add_outline(new, f"{name}, surface", folder, _PROPOSED)
    if labels is not None:
        review.segmentation = add_segmentation(labels, f"{name}, preview", folder, derived=True)
        if review.scan:  # without its geometry, which a fit outgrows
            review.segmentation.SetNodeReferenceID(
                review.segmentation.GetReferenceImageGeometryReferenceRole(), review.scan.GetID()
            )
    review.preview(False)
    Settings().review = review.node
    return review


def _add_outline(mesh: Mesh, name: str, folder: int, colour: tuple[float, float, float]) -> Node:
    node = add_surface(mesh.with_points(pad_to_3d(mesh.points)), name, folder)
    node.GetDisplayNode().SetColor(colour)
    node.GetDisplayNode().SetVisibility2D(True)
    return node
