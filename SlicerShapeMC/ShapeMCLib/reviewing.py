"""A correction or a fit in the scene, which the user reviews and then accepts. The case itself is never changed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
from ShapeMCLib import views
from ShapeMCLib.building import OBSERVED
from ShapeMCLib.cases import scene_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.display import colour_by_values, is_visible
from ShapeMCLib.nodes.files import segment_argument
from ShapeMCLib.nodes.images import add_segmentation, find_segment_id, is_ct, is_scan, scan_of, segment_names
from ShapeMCLib.nodes.scene import (
    JsonAttribute,
    Node,
    NodeReference,
    find_nodes,
    folder_of,
    mark_as_result,
    remove_nodes,
    require_kind,
)
from ShapeMCLib.nodes.surfaces import add_surface, node_to_mesh, set_point_values
from ShapeMCLib.regions import CAUTION, region_records
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ShapeModel, format_volume

# The names of the point arrays that colour a review.
SUSPICION = "Suspicion"  # of a correction, which replaces the surface where this is at least 1
UNCERTAINTY = "Uncertainty"  # of a fit, in mm

DRAWING_REFERENCE = "ShapeMC.drawing"  # from a fit to each node that was painted or drawn for it

SCAN_MARGIN = 5.0  # mm by which a case may extend beyond its scan, as in the library's reader of cases

# The appearance of the surfaces, chosen by eye.
PROPOSAL_COLOUR = (0.2, 0.8, 1.0)  # RGB, light blue
PREDICTION_COLOUR = (1.0, 0.55, 0.1)  # RGB, orange
OUTLINE_THICKNESS = 2  # pixels, in the slice views
PREDICTION_THICKNESS = 5  # pixels, in the slice views
PROPOSAL_FILL_OPACITY = 0.15  # Slicer's default of 0.5 hides the CT, with which the user must compare the proposal.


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
        case: The node that was corrected or fitted. For points and curves on a scan, it is that scan.
        scan: The patient's volume, if there is one.
        name: The name that the accepted node gets.
        summary: The result as text for the user.
        figures: "litres", with "added_ml" and "removed_ml" for a correction, or with the 90% "interval" for a fit.
            "voxels" says whether the case had voxels.
        regions: For a correction, a dictionary with the attributes of each `shapemc.Fault`, applied or not.
            Its "centre" is in RAS mm.
        focus: The centre in RAS mm of the largest fault, or else of the largest suggestion.
        next_slice: For a fit to a drawing, a point in RAS mm of the slice to draw on next.
        correction: The library's result, which `apply` needs. It is large, so it is not saved with the scene, and
            `accept` releases it.
    """

    node: Node
    correction: Correction | None = None

    surface = NodeReference()
    segmentation = NodeReference()
    predicted = NodeReference()
    accepted = NodeReference()
    model = NodeReference()
    case = NodeReference()
    scan = NodeReference()
    name = JsonAttribute("")
    summary = JsonAttribute("")
    figures = JsonAttribute({})
    regions = JsonAttribute([])
    focus = JsonAttribute()
    next_slice = JsonAttribute()
    _records_case = JsonAttribute(False, key="records_case")  # In a scene of ShapeMC 0.2, only `name` tells the case.
    _remarks = JsonAttribute([], key="remarks")  # the sentences of the summary that do not depend on the regions

    @property
    def is_previewed(self) -> bool:
        """Whether the proposal is shown."""
        return self.surface is not None and is_visible(self.surface)

    def belongs_to(self, case: Node) -> bool:
        """Return whether this is a result of the case, on the scan to which that case belongs."""
        is_same_case = self.case is case if self._records_case else self.name.startswith(f"{case.GetName()} ")
        return is_same_case and self.scan is views.patient_scan(case)

    def preview(self, proposal: bool = True, *, keep_views: bool = True) -> None:
        """Show the coloured surface over the patient's scan, and what would be accepted unless `proposal` is False.

        With `keep_views`, the views do not move if they show this patient already.
        """
        drawing_count = self.node.GetNumberOfNodeReferences(DRAWING_REFERENCE)
        drawing = [self.node.GetNthNodeReference(DRAWING_REFERENCE, index) for index in range(drawing_count)]
        nodes = [self.node, self.predicted, *drawing]
        if proposal:
            nodes += [self.surface, self.segmentation]
        # In 3D the two surfaces would cover each other. In the slices, the outline is there for comparison.
        self.node.GetDisplayNode().SetVisibility3D(not proposal)
        # Only the surface is framed. The segments' bounds are those of the whole scan, which would make it tiny in 3D.
        if not (keep_views and (views.is_scan_shown(self.scan) or is_visible(self.node))):
            views.show(self.node, self.surface, scan=self.scan, focus=self.focus)
        views.show(*nodes, scan=self.scan, keep_views=True)
        self.node.Modified()

    def show(self, *, keep_views: bool = False) -> None:
        """Show the review as it was last shown."""
        self.preview(not self.node.GetDisplayNode().GetVisibility3D(), keep_views=keep_views)

    def apply(self, numbers: Iterable[int] | str) -> None:
        """Propose exactly the regions with these numbers, "all" or "none". The case is not searched again."""
        if self.correction is None:
            raise InputError("Only a correction that was neither accepted nor reopened has regions to choose from.")
        self.correction = self.correction.apply(numbers)
        self._propose_correction(self.correction)
        self.preview()

    def accept(self) -> Node:
        """Keep the proposal and return it: a new segmentation or, for a case without voxels, a new model node."""
        if self.accepted is None:
            proposal = self.segmentation if self.figures["voxels"] else self.surface
            if proposal is None:
                raise InputError("The preview was deleted. Correct or fit the case again.")
            proposal.SetName(slicer.mrmlScene.GetUniqueNameByString(self.name))
            self.accepted = mark_as_result(proposal)
            self.correction = None
            self.preview()
        return self.accepted

    def discard(self) -> None:
        """Remove the nodes of the review, except one that was accepted."""
        nodes = (self.predicted, self.segmentation, self.surface, self.node)
        unaccepted = [node for node in nodes if node is not self.accepted]
        remove_nodes(*unaccepted)

    def _propose(self, mesh: Mesh, labels: sitk.Image | None) -> None:
        """Replace the proposed surface and segments."""
        folder = folder_of(self.node)
        remove_nodes(self.surface, self.segmentation)
        self.surface = _add_outline(mesh, f"{self.name}, surface", folder, PROPOSAL_COLOUR)
        views.assign_to_scan(self.surface, self.scan)
        self.figures |= {"voxels": labels is not None}
        if labels is None:
            return

        self.surface.GetDisplayNode().SetVisibility2D(False)  # The segments have an outline of their own.
        self.segmentation = add_segmentation(labels, f"{self.name}, preview", folder, derived=True)
        self.segmentation.GetDisplayNode().SetOpacity2DFill(PROPOSAL_FILL_OPACITY)
        # The result stays with the scan on which the case was made, even if another one was the evidence.
        own_scan = scan_of(self.case)
        scan = own_scan if is_scan(own_scan) else self.scan
        if scan is not None:
            # Refer to the scan without taking its geometry, because a fit can extend beyond the scan.
            role = self.segmentation.GetReferenceImageGeometryReferenceRole()
            self.segmentation.SetNodeReferenceID(role, scan.GetID())

    def _propose_correction(self, correction: Correction) -> None:
        self._propose(correction.mesh, correction.labels)
        self.figures |= {
            "litres": correction.volume,
            "added_ml": correction.added_ml,
            "removed_ml": correction.removed_ml,
        }
        self.regions = region_records(correction)
        self.summary = " ".join([*_summarize_correction(correction), *self._remarks])


def update_released_reviews(edited_surfaces: Sequence[Node]) -> None:
    """Convert the reviews that ShapeMC 0.2 has saved.

    It saved accepted results as internal nodes, showed legends in the slices, and gave no scan to the edit of a result.
    """
    for review in map(Review, find_nodes("Model")):
        if not review.name or review._records_case:
            continue
        if review.accepted is not None:
            mark_as_result(review.accepted)
        legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(review.node)
        if legend is not None:
            legend.SetVisibility2D(False)
        for surface in edited_surfaces:
            if views.patient_scan(surface) is None and surface.GetName().startswith(f"{review.name} edit"):
                views.assign_to_scan(surface, review.scan)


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
        options: The keywords of `shapemc.correct`. `ct` may be a volume node. By default it is the CT to which
            the case belongs, and `ct=None` uses none.
    """
    options = with_structure(options, case, segment)
    scan = options["ct"] if isinstance(options.get("ct"), slicer.vtkMRMLNode) else views.patient_scan(case)
    remarks = []
    is_shape = shape_model.model.domain.faces is not None and not case.IsA("vtkMRMLMarkupsNode")
    if "ct" not in options and is_shape and not is_ct(case):
        if not is_ct(scan):
            remarks.append("No CT was used as evidence.")
        elif scan is scan_of(case) and not views.lies_within(case, scan, SCAN_MARGIN):
            # This is a completed structure. The library would refuse its scan as that of another patient.
            remarks.append("The CT was not used as evidence, because the case extends beyond it.")
        else:
            options = {**options, "ct": scan}
    if _is_training_case(case, shape_model):
        remarks.append("The model learned from this case, which can hide its faults. Untick it and build again.")

    def finish(correction: Correction) -> Review:
        review = _add_review(shape_model, case, segment, scan, "corrected", correction.original)
        set_point_values(review.node, SUSPICION, correction.original_suspicion)
        colour_by_values(review.node, SUSPICION, maximum=1.0, unit="")
        review.correction = correction
        review._remarks = remarks
        review._propose_correction(correction)
        if correction.regions:
            review.focus = lps_to_ras((correction.faults or correction.regions)[0].centre).tolist()
        if pictures is not None:
            correction.save_pictures(pictures)
        review.preview(bool(correction.faults), keep_views=False)
        return review

    call = partial(shapemc.correct, shape_model.model, segment_argument(case, segment), **options)
    return Task("Looking for faults", call, finish, needs=_existing(shape_model.node, case, scan))


def _is_training_case(node: Node, shape_model: ShapeModel) -> bool:
    return any(case.model is shape_model.node and node in case.all_data for case in scene_cases())


def _summarize_correction(correction: Correction) -> list[str]:
    # A case without a surface cannot be searched for faults, and then the correction's notes say so.
    was_searched = len(correction.mesh.faces) > 0 or not correction.notes
    volume = format_volume(correction.volume)
    sentences = []
    if correction.faults:
        added = format_volume(correction.added_ml / 1e3)
        removed = format_volume(correction.removed_ml / 1e3)
        sentences += [f"Volume: {volume}, with {added} added and {removed} removed.", CAUTION]
    elif correction.regions:
        sentences += [f"Volume: {volume}, with nothing changed.", CAUTION]
    elif was_searched:
        sentences.append("No dent or leak was found.")
    return [*sentences, *correction.notes]


# Fitting


def fit_task(shape_model: ShapeModel, case: Node | Sequence[Node], segment: str = "", **options: Any) -> Task[Review]:
    """Return the task that fits the model to a case and predicts the part that is missing.

    The arguments are those of `correction_task`, but the case may also be a point list, a curve or a list of them.
    `options` are the keywords of `shapemc.fit`.
    """
    nodes: list[Node] = list(case) if isinstance(case, list | tuple) else [case]
    options = with_structure(options, nodes[0], segment)
    source: Any = segment_argument(nodes[0], segment)
    has_faces = shape_model.model.domain.faces is not None
    is_drawn = nodes[0].IsA("vtkMRMLMarkupsNode") and has_faces and "indices" not in options
    if len(nodes) > 1 or (is_drawn and nodes[0].IsA("vtkMRMLMarkupsCurveNode")):
        source = drawn_points(nodes)
        options = {**options, "space": "LPS"}

    reference = options["reference"] if isinstance(options.get("reference"), slicer.vtkMRMLNode) else None
    scan = reference or views.patient_scan(nodes[0])
    if is_drawn and is_scan(scan):
        options = {"reference": scan, **options}
    call = partial(shapemc.fit, shape_model.model, source, **options)
    finish = partial(add_fit_review, shape_model, nodes, segment, reference=reference)
    return Task("Fitting", call, finish, needs=_existing(shape_model.node, *nodes, scan))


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


def add_fit_review(
    shape_model: ShapeModel, nodes: Sequence[Node], segment: str, fit: Fit, reference: Node | None = None
) -> Review:
    """Add and show the nodes of a fit to these nodes. `reference` is the volume on whose grid the fit lies."""
    is_on_reference = reference is not None and nodes[0].IsA("vtkMRMLMarkupsNode")
    case = reference if is_on_reference else nodes[0]
    review = _add_review(shape_model, case, segment, reference or views.patient_scan(case), "fit", fit.surface)
    set_point_values(review.node, OBSERVED, fit.observed.astype(np.uint8))
    set_point_values(review.node, UNCERTAINTY, fit.uncertainty)
    colour_by_values(review.node, UNCERTAINTY, float(fit.uncertainty.max()))
    review._propose(fit.detailed, fit.labels)
    review.figures |= {"litres": fit.volume, "interval": [float(limit) for limit in fit.volume_interval]}
    review.summary = _summarize_fit(fit)
    if fit.next_slice is not None:
        review.next_slice = lps_to_ras(fit.next_slice.point).tolist()
    _add_predicted_part(review, fit)
    if fit.is_drawn:
        for node in nodes:
            review.node.AddNodeReferenceID(DRAWING_REFERENCE, node.GetID())
    # A user who is drawing keeps the slices and the zoom.
    review.preview(False, keep_views=fit.is_drawn)
    views.look_at(review.node)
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
    # Most of a drawing's fit is predicted, and a thick line would hide the boundary with which it is compared.
    display.SetSliceIntersectionThickness(OUTLINE_THICKNESS if fit.is_drawn else PREDICTION_THICKNESS)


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
    return " ".join([*lines, *fit.notes])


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


def _existing(*nodes: Node | None) -> list[Node]:
    return [node for node in nodes if node is not None]


def _add_review(
    shape_model: ShapeModel, case: Node, segment: str, scan: Node | None, suffix: str, coloured: Mesh
) -> Review:
    """Add the coloured surface of a review to the folder of the case, and make the panel name that case and scan."""
    name = _result_name(case, segment, suffix)
    review = Review(_add_outline(coloured, f"{name}, colours", folder_of(case), PROPOSAL_COLOUR))
    review.node.GetDisplayNode().SetSliceIntersectionThickness(OUTLINE_THICKNESS)
    review.name = name
    review.model = shape_model.node
    review.case = case
    review._records_case = True
    review.scan = scan

    # The user may have chosen another case or CT while the job was running.
    views.assign_to_scan(case, scan)
    settings = Settings()
    settings.patient = case
    settings.patient_segment = _segment_id(case, segment)
    settings.review = review.node
    return review


def _segment_id(case: Node, segment: str) -> str:
    """Return the ID of the segment with this ID or name, or "" if it was deleted while the job was running."""
    matches = [segment_id for segment_id, name in segment_names(case).items() if segment in (segment_id, name)]
    return matches[0] if matches else ""


def _add_outline(mesh: Mesh, name: str, folder: int, colour: tuple[float, float, float]) -> Node:
    """Add a model node that is also drawn in the slice views."""
    node = add_surface(mesh.with_points(pad_to_3d(mesh.points)), name, folder)
    node.GetDisplayNode().SetColor(colour)
    node.GetDisplayNode().SetVisibility2D(True)
    return node
