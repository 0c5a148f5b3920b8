"""A correction or a fit in the scene, which the user reviews and then accepts. The case itself is never changed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import slicer
from vtkmodules.util.numpy_support import vtk_to_numpy

import shapemc
from shapemc import Correction, Fit, InputError, Mesh
from shapemc.interop import Floats, lps_to_ras, lung_from_name, pad_to_3d, ras_to_lps
from ShapeMCLib.building import OBSERVED
from ShapeMCLib.cases import scene_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import colour_by_values, is_visible, set_visible
from ShapeMCLib.nodes.files import segment_argument
from ShapeMCLib.nodes.images import add_segmentation, find_segment_id, scan_of, segment_names
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, folder_of, remove_nodes, require_kind
from ShapeMCLib.nodes.surfaces import add_surface, node_to_mesh, set_point_values
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ShapeModel, format_volume

# The names of the point arrays that colour a review.
SUSPICION = "Suspicion"  # of a correction, which replaces the surface where this is at least 1
UNCERTAINTY = "Uncertainty"  # of a fit, in mm

CAUTION = "A resection or a collapse looks like a fault. Compare with the CT before you accept."

# The appearance of the surfaces, chosen by eye.
PROPOSAL_COLOUR = (0.2, 0.8, 1.0)  # RGB, light blue
PREDICTION_COLOUR = (1.0, 0.55, 0.1)  # RGB, orange
PREDICTION_THICKNESS = 5  # pixels, in the slice views


@dataclass
class Review:
    """The result of a correction or a fit, as nodes beside the case.

    Attributes:
        node: The case's own surface coloured by suspicion, or the fitted surface coloured by uncertainty.
        surface: The proposed surface.
        segmentation: The proposed segments, if the case had voxels.
        predicted: For a fit, the part of the surface that was not observed, if there is one.
        accepted: The node that `accept` returned, or None before that.
        model: The node of the shape model that was used.
        scan: The volume to show behind the result, if there is one.
        name: The name that the accepted node gets.
        summary: The result as text for the user.
        figures: "litres", with "added_ml" and "removed_ml" for a correction, or with the 90% "interval" for a fit.
            "voxels" says whether the case had voxels.
        regions: For a correction, a dictionary with the attributes of each `shapemc.Fault`, applied or not.
            Its "centre" is in RAS mm.
        focus: The centre in RAS mm of the largest fault, or else of the largest suggestion.
    """

    node: Node

    surface = NodeReference()
    segmentation = NodeReference()
    predicted = NodeReference()
    accepted = NodeReference()
    model = NodeReference()
    scan = NodeReference()
    name = JsonAttribute("")
    summary = JsonAttribute("")
    figures = JsonAttribute({})
    regions = JsonAttribute([])
    focus = JsonAttribute()

    @property
    def is_previewed(self) -> bool:
        """Whether the proposal is shown in place of the coloured surface."""
        return self.surface is not None and is_visible(self.surface)

    def preview(self, proposal: bool = True) -> None:
        """Show what would be accepted or, if `proposal` is False, the coloured surface."""
        set_visible(self.node, not proposal)
        set_visible(self.surface, proposal)
        set_visible(self.segmentation, proposal)
        set_visible(self.predicted, True)

    def hide(self) -> None:
        """Hide all nodes of the review."""
        for node in (self.node, self.surface, self.segmentation, self.predicted):
            set_visible(node, False)

    def accept(self) -> Node:
        """Keep the proposal and return it: a new segmentation or, for a case without voxels, a new model node."""
        if self.accepted is None:
            proposal = self.segmentation if self.figures["voxels"] else self.surface
            if proposal is None:
                raise InputError("The preview was deleted. Correct or fit the case again.")
            self.preview()
            proposal.SetName(slicer.mrmlScene.GetUniqueNameByString(self.name))
            self.accepted = proposal
        return self.accepted

    def discard(self) -> None:
        """Remove the nodes of the review, except one that was accepted."""
        nodes = (self.predicted, self.segmentation, self.surface, self.node)
        unaccepted = [node for node in nodes if node is not self.accepted]
        remove_nodes(*unaccepted)


# Correcting


def correction_task(
    shape_model: ShapeModel, case: Node, segment: str = "", *, pictures: str | Path | None = None, **options: Any
) -> Task[Review]:
    """Return the task that finds and repairs the dents and leaks of a case.

    Args:
        shape_model: The model that says which shapes are plausible.
        case: A segmentation, a label map, a CT or a model node.
        segment: The name or ID of one segment. Without it, the case's structures of the model are used.
        pictures: A folder into which to write a picture of each region, before and after its change.
        options: The keywords of `shapemc.correct`. `ct` may be a volume node.
    """

    def finish(correction: Correction) -> Review:
        name = _result_name(case, segment, "corrected")
        review = _add_review(
            shape_model, case, name, coloured=correction.original, proposed=correction.mesh, labels=correction.labels
        )
        set_point_values(review.node, SUSPICION, correction.original_suspicion)
        colour_by_values(review.node, SUSPICION, maximum=1.0, unit="")
        review.figures |= {
            "litres": correction.volume,
            "added_ml": correction.added_ml,
            "removed_ml": correction.removed_ml,
        }
        review.regions = [
            {**asdict(region), "centre": lps_to_ras(region.centre).tolist()} for region in correction.regions
        ]
        if correction.regions:
            review.focus = lps_to_ras((correction.faults or correction.regions)[0].centre).tolist()
        if isinstance(options.get("ct"), slicer.vtkMRMLNode):
            review.scan = options["ct"]
        if pictures is not None:
            correction.save_pictures(pictures)
        review.summary = _summarize_correction(correction, is_training_case=_is_training_case(case, shape_model))
        return review

    options = with_structure(options, case, segment)
    call = partial(shapemc.correct, shape_model.model, segment_argument(case, segment), **options)
    return Task("Looking for faults", call, finish, needs=[shape_model.node, case])


def _is_training_case(node: Node, shape_model: ShapeModel) -> bool:
    return any(case.model is shape_model.node and node in case.all_data for case in scene_cases())


def _summarize_correction(correction: Correction, *, is_training_case: bool) -> str:
    lines = []
    for region in correction.regions:
        lines.append(f"Region {region.describe()}.")

    # A case without a surface cannot be searched for faults, and then the correction's notes say so.
    was_searched = len(correction.mesh.faces) > 0 or not correction.notes
    if correction.faults:
        added = format_volume(correction.added_ml / 1e3)
        removed = format_volume(correction.removed_ml / 1e3)
        lines.append(f"Correcting adds {added} and removes {removed}, which leaves {format_volume(correction.volume)}.")
        lines.append(CAUTION)
    elif correction.regions:
        lines.append("Nothing was changed.")
    elif was_searched:
        lines.append("No dent or leak was found.")

    if is_training_case:
        lines.append("The model learned from this case, which can hide its faults. Untick it and build again.")
    return "\n".join([*lines, *correction.notes])


# Fitting


def fit_task(shape_model: ShapeModel, case: Node | Sequence[Node], segment: str = "", **options: Any) -> Task[Review]:
    """Return the task that fits the model to a case and predicts the part that is missing.

    The arguments are those of `correction_task`, but the case may also be a point list, a curve or a list of them.
    `options` are the keywords of `shapemc.fit`.
    """
    nodes: list[Node] = list(case) if isinstance(case, list | tuple) else [case]
    options = with_structure(options, nodes[0], segment)
    source: Any = segment_argument(nodes[0], segment)
    is_curve = nodes[0].IsA("vtkMRMLMarkupsCurveNode") and shape_model.model.domain.faces is not None
    if len(nodes) > 1 or (is_curve and "indices" not in options):
        source = drawn_points(nodes)
        options = {**options, "space": "LPS"}
    call = partial(shapemc.fit, shape_model.model, source, **options)
    finish = partial(add_fit_review, shape_model, nodes[0], segment)
    return Task("Fitting", call, finish, needs=[shape_model.node, *nodes])


def drawn_points(nodes: Sequence[Node]) -> list[Floats]:
    """Return for each curve the (n, 3) points along it, and for each point list its points, in LPS world mm."""
    point_sets = []
    for node in nodes:
        require_kind(node, "Markups", "a curve or a point list")
        if node.IsA("vtkMRMLMarkupsCurveNode") and node.GetNumberOfDefinedControlPoints() > 1:
            point_sets.append(ras_to_lps(vtk_to_numpy(node.GetCurvePointsWorld().GetData())))
        elif node.GetNumberOfDefinedControlPoints():
            point_sets.append(node_to_mesh(node).points)
    if not point_sets:
        raise InputError("Nothing was drawn yet. Place some points on the structure's surface.")
    return point_sets


def add_fit_review(shape_model: ShapeModel, case: Node, segment: str, fit: Fit) -> Review:
    """Add the nodes that show a fit to a case."""
    name = _result_name(case, segment, "fit")
    review = _add_review(shape_model, case, name, coloured=fit.surface, proposed=fit.detailed, labels=fit.labels)
    set_point_values(review.node, OBSERVED, fit.observed.astype(np.uint8))
    set_point_values(review.node, UNCERTAINTY, fit.uncertainty)
    colour_by_values(review.node, UNCERTAINTY, float(fit.uncertainty.max()))
    _add_predicted_part(review, fit)
    review.figures |= {"litres": fit.volume, "interval": [float(limit) for limit in fit.volume_interval]}
    review.summary = _summarize_fit(fit)
    return review


def _add_predicted_part(review: Review, fit: Fit) -> None:
    """Outline in the slice views the faces that have no observed corner, if there are any."""
    observed_corner_counts = fit.observed[fit.mesh.faces].sum(axis=1)
    is_predicted = observed_corner_counts == 0
    if not is_predicted.any():
        return
    name = f"{review.name}, predicted part"
    review.predicted = _add_outline(fit.surface.submesh(is_predicted), name, folder_of(review.node), PREDICTION_COLOUR)
    display = review.predicted.GetDisplayNode()
    display.SetVisibility3D(False)  # In 3D it would cover the colours of the uncertainty.
    display.SetSliceIntersectionThickness(PREDICTION_THICKNESS)


def _summarize_fit(fit: Fit) -> str:
    lines = []
    low, high = fit.volume_interval
    if np.isfinite(low):  # A model without faces has no volume.
        interval = f"{format_volume(low)} to {format_volume(high)}"
        lines.append(f"Volume: {format_volume(fit.volume)} (90% interval {interval}).")

    unobserved = ~fit.observed
    if unobserved.any():
        uncertainty = fit.uncertainty[unobserved].mean()
        lines.append(
            f"{unobserved.mean():.0%} of the shape was not observed. "
            f"It is predicted, with a mean uncertainty of {uncertainty:.1f} mm (one standard deviation)."
        )
    if fit.next_slice is not None:
        lines.append(str(fit.next_slice))
    return "\n".join([*lines, *fit.notes])


# What both have in common


def with_structure(options: dict[str, Any], case: Node, segment: str) -> dict[str, Any]:
    """Check the case, and return the options with the chosen segment as the `structure`, unless they name one."""
    require_kind(case, "", "a segmentation, a volume or a model")
    if not segment:
        return options
    segment_id = find_segment_id(case, segment)
    name = segment_names(case)[segment_id]
    return {"structure": lung_from_name(name) or name, **options}


def _result_name(case: Node, segment: str, suffix: str) -> str:
    """Return a name such as "Patient 1 right lung corrected"."""
    segment_name = segment_names(case).get(segment, segment)
    words = [case.GetName(), segment_name, suffix]
    return " ".join(word for word in words if word)


def _add_review(
    shape_model: ShapeModel, case: Node, name: str, *, coloured: Mesh, proposed: Mesh, labels: sitk.Image | None
) -> Review:
    """Add the nodes of a review to the folder of the case, and make it the panel's current review."""
    folder = folder_of(case)
    review = Review(_add_outline(coloured, f"{name}, colours", folder, PROPOSAL_COLOUR))
    review.name = name
    review.model = shape_model.node
    review.figures = {"voxels": labels is not None}
    review.scan = scan_of(case)
    review.surface = _add_outline(proposed, f"{name}, surface", folder, PROPOSAL_COLOUR)

    if labels is not None:
        segmentation = add_segmentation(labels, f"{name}, preview", folder, derived=True)
        if review.scan is not None:
            # Refer to the scan without taking its geometry, because a fit can extend beyond the scan.
            segmentation.SetNodeReferenceID(segmentation.GetReferenceImageGeometryReferenceRole(), review.scan.GetID())
        review.segmentation = segmentation

    review.preview(False)
    Settings().review = review.node
    return review


def _add_outline(mesh: Mesh, name: str, folder: int, colour: tuple[float, float, float]) -> Node:
    """Add a model node that is also drawn in the slice views."""
    node = add_surface(mesh.with_points(pad_to_3d(mesh.points)), name, folder)
    node.GetDisplayNode().SetColor(colour)
    node.GetDisplayNode().SetVisibility2D(True)
    return node
