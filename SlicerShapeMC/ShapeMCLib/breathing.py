"""A predicted breath in the scene: a transform node that follows the coefficients and the phase of the breath.

The predicted lung surface, and copies of the scan and of the tumour, are placed under that transform.
The user's own nodes do not move. The lung surface is the node that has the prediction attached.
"""

from collections.abc import Mapping
from functools import partial
from io import BytesIO
from typing import Any
from zipfile import BadZipFile

import numpy as np
import SimpleITK as sitk
import slicer
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from shapemc import Grid, InputError
from shapemc.interop import Floats, error_context, fill_mesh, image_from_array
from shapemc.motion import Envelope, Prediction
from ShapeMCLib import views
from ShapeMCLib.jobs.motion_calls import PredictedBreath, predict_motion
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import DATA_REFERENCE, attach, attached_bytes, attached_model
from ShapeMCLib.motion_model import MOTION_MODEL_ROLE
from ShapeMCLib.nodes.column_titles import ColumnTitle
from ShapeMCLib.nodes.display import (
    colour_array_name,
    colour_like_volume,
    colour_positive_voxels,
    is_playing,
    is_visible,
    remove_colouring,
    remove_playback,
    start_playback,
)
from ShapeMCLib.nodes.files import segment_argument
from ShapeMCLib.nodes.images import (
    add_volume,
    find_segment_id,
    scan_of,
    segmentation_to_image,
    volume_to_image,
)
from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import (
    JsonAttribute,
    Node,
    NodeReference,
    add_folder,
    add_node,
    folder_of,
    remove_nodes,
    require_kind,
    require_role,
)
from ShapeMCLib.nodes.surfaces import MM3_PER_LITRE, add_point_list, add_surface, set_point_values
from ShapeMCLib.nodes.tables import add_table
from ShapeMCLib.nodes.transforms import set_resampling_field
from ShapeMCLib.phase_scans import pause_at_shown_phase
from ShapeMCLib.same_patient import require_same_patient
from ShapeMCLib.settings import Settings
from ShapeMCLib.tumours import add_moving_tumour, add_target_volume, point_names, style_moving_points

BREATHING_ROLE = "ShapeMC.Breathing"
NAME_SUFFIX = "(population prediction)"  # ends the name of each node, so that nobody takes it for a measurement

# Playback takes four seconds, which is the length of a breath at rest. The fraction of the breath follows a raised
# cosine from 0 to 1 and back. It is rounded so that the frames on the way out and on the way back are equal.
FRAME_COUNT = 16
FRAMES_PER_SECOND = 4
FRAME_FRACTIONS = ((1 - np.cos(np.linspace(0, 2 * np.pi, FRAME_COUNT, endpoint=False))) / 2).round(2).tolist()

# A preview uses every third node of the field. On one real CT with a deep breath, that took about 2 ms in place of
# 11 ms, and differed from the exact field by 0.9 mm on average at the lungs' surface.
PREVIEW_STEP = 3

# The appearance of the nodes, chosen by eye.
LUNG_OPACITY = 0.35
MAP_UPSAMPLING = 3  # times finer than the field's grid, so that the map follows the outline of the lungs
MAP_PERCENTILES = (1, 99)  # the ends of its colour scale
MAP_ARRAY = "Map"  # the name of its point array on the surface

UNCERTAINTY_KEY = "uncertainty"  # in the attached arrays. The scenes of version 0.2.0 do not have it.

POINT_TITLES = {"error_mm": ColumnTitle("Expected error", "mm", "The root mean square error that the model expects.")}


class BreathingNodes:
    """A prediction's lung surface `node` and what belongs to it. Creating this does not load the prediction.

    Attributes:
        transform: Moves whatever is placed under it from the scan's phase to the phase that is shown.
        scan: The copy of the scan, under the transform.
        tumour: The copy of the tumour, under the transform.
        envelope: The space that the tumour sweeps in the most probable breath, and its margin.
        points: The copy of the points to follow, under the transform.
        points_table: Their displacements in the most probable breath, in LPS mm.
        lung_map: The map of the Jacobian determinant or of the uncertainty that the panel shows.
        lung_map_kind: "jacobian" or "uncertainty".
        browser: The sequence browser, if the breath was played.
        name: The name of the user's scan.
        coefficients: The coefficients that are shown, in standard deviations.
        envelope_summary: Sentences on the size of the envelope.
        warnings: What the library warned of when it made the prediction.
    """

    transform = NodeReference()
    scan = NodeReference()
    tumour = NodeReference()
    envelope = NodeReference()
    points = NodeReference()
    points_table = NodeReference()
    lung_map = NodeReference()
    lung_map_kind = JsonAttribute("")
    browser = NodeReference()
    name = JsonAttribute("")
    coefficients = JsonAttribute([])
    envelope_summary = JsonAttribute("")
    warnings = JsonAttribute([])
    _fraction_without_playback = JsonAttribute(0.0, key="fraction")

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def fraction(self) -> float:
        """The phase that is shown, from 0 at the scan's own phase to 1 at the other end of the breath."""
        if self.browser is None:
            return self._fraction_without_playback
        return FRAME_FRACTIONS[max(self.browser.GetSelectedItemNumber(), 0) % FRAME_COUNT]

    @property
    def is_playing(self) -> bool:
        """Whether the breath is being played."""
        return is_playing(self.browser)

    @property
    def is_shown(self) -> bool:
        """Whether the views show the lungs, over the copy of the scan if there is one."""
        return is_visible(self.node) and (self.scan is None or views.is_scan_shown(self.scan))

    def stop(self) -> None:
        """Pause the playback at the frame that is shown."""
        if self.is_playing:
            self.browser.SetPlaybackActive(False)

    def bring_into_view(self) -> None:
        """Show only this prediction, with the slices through the tumour's envelope if it has one."""
        self.remove_map()
        focus = views.centre_of(self.envelope)
        views.show(self.node, self.tumour, self.envelope, self.points, scan=self.scan, focus=focus)

    def remove_map(self) -> None:
        """Remove the map of the Jacobian determinant or of the uncertainty, if there is one."""
        remove_nodes(self.lung_map)
        if colour_array_name(self.node) == MAP_ARRAY:
            remove_colouring(self.node)
            self.node.GetDisplayNode().SetOpacity(LUNG_OPACITY)

    def record_parts(self) -> None:
        """Let the other nodes leave the scene when the lung surface is deleted. The envelope is the user's to keep."""
        add_parts(self.node, self.transform, self.scan, self.tumour, self.points, self.points_table, self.lung_map)


class Breathing(BreathingNodes):
    """A prediction of the library, and the nodes that show it. Both are saved with the scene.

    Attributes:
        prediction: The library's `Prediction` in LPS mm, with only its strongest modes.
            It is loaded from the node unless it is given.
        litres: The tidal volume of the most probable breath.
        depth: That volume as a fraction of the lungs' volume at inhale.
        variances: (rank,) how much each mode moves the lungs' surface, in mm².
    """

    def __init__(self, node: Node, prediction: Prediction | None = None) -> None:
        super().__init__(node)
        self.prediction = prediction or _attached_prediction(node)
        self.litres = self.prediction.tidal_volume
        self.variances = self.prediction.variances
        self._coarse_prediction = self.prediction.coarsen(PREVIEW_STEP)
        self._surface_mean, self._surface_modes = self.prediction.modes.at(self.prediction.lungs.points)

        inhale_litres = self.prediction.lungs.volume / MM3_PER_LITRE
        if self.prediction.phase == "exhale":
            inhale_litres += self.litres
        self.depth = self.litres / inhale_litres

    @property
    def lung_litres(self) -> float:
        """The volume of the lungs at the coefficients and the fraction of the breath that are shown."""
        lungs = self.prediction.lungs
        coefficients = self.coefficients
        displacements = self._surface_mean + np.tensordot(coefficients, self._surface_modes[: len(coefficients)], 1)
        return lungs.with_points(lungs.points + self.fraction * displacements).volume / MM3_PER_LITRE

    def show(
        self, coefficients: ArrayLike | None = None, fraction: float | None = None, *, preview: bool = False
    ) -> None:
        """Set the transform to these coefficients and this fraction of the breath. None leaves either as it is.

        A `preview` has a coarser field, which is quick enough to follow a slider. Call `show()` when the slider rests.
        """
        coefficients = np.atleast_1d(np.asarray(self.coefficients if coefficients is None else coefficients, float))
        fraction = self.fraction if fraction is None else float(fraction)
        if not 0 <= fraction <= 1:
            raise InputError(f"The fraction of the breath must be from 0 to 1, not {fraction:g}.")

        transform = self._require_transform()
        prediction = self._coarse_prediction if preview else self.prediction
        field = prediction.resampling_field(coefficients, fraction)
        remove_playback(self.browser)  # Otherwise the browser would restore its own frame.
        set_resampling_field(transform, field)
        # Slicer's selectors and its Data module take about 3 ms to follow a modified node, which a preview spares.
        self.node.SetDisableModifiedEvent(preview)
        self.coefficients = coefficients.tolist()
        self._fraction_without_playback = fraction
        self.node.DisableModifiedEventOff()

    def play(self) -> Node:
        """Play the whole breath in a loop, as a sequence of transforms. Return the sequence browser."""
        transform = self._require_transform()
        remove_playback(self.browser)

        frame_by_fraction = {}
        for fraction in set(FRAME_FRACTIONS):
            frame = slicer.vtkMRMLTransformNode()
            set_resampling_field(frame, self.prediction.resampling_field(self.coefficients, fraction))
            frame_by_fraction[fraction] = frame

        frames = [frame_by_fraction[fraction] for fraction in FRAME_FRACTIONS]
        self.browser = start_playback(frames, transform, f"{self.name} breath {NAME_SUFFIX}", FRAMES_PER_SECOND)
        add_parts(transform, self.browser.GetMasterSequenceNode(), self.browser)
        self.record_parts()  # The scenes of version 0.2.0 have no such record.
        return self.browser

    def show_map(self, kind: str) -> None:
        """Show the map of `jacobian` or of `uncertainty` over the scan and on the lungs, in place of any other."""
        lung_map = self.jacobian() if kind == "jacobian" else self.uncertainty()
        self.remove_map()
        self.lung_map = lung_map
        self.lung_map_kind = kind
        self.record_parts()
        views.show_overlay(lung_map)

        # The map is 0 outside the lungs, so each point of the surface takes the value of the nearest voxel inside.
        values = slicer.util.arrayFromVolume(lung_map)
        inside = np.argwhere(values > 0)
        _, nearest = KDTree(inside).query(self._map_grid().indices(self.prediction.lungs.points)[:, ::-1])
        set_point_values(self.node, MAP_ARRAY, values[tuple(inside[nearest].T)])
        colour_like_volume(self.node, MAP_ARRAY, lung_map)
        self.node.GetDisplayNode().SetOpacity(1)

    def jacobian(self) -> Node:
        """Add a volume node with the Jacobian determinant of the whole breath, at the coefficients that are shown.

        Each voxel holds the factor by which the local volume changes. It is 0 outside the lungs, where the motion was
        not learned.
        """
        return self._add_map(self.prediction.jacobian(self.coefficients), "Jacobian", "Predicted\nvolume ratio")

    def uncertainty(self) -> Node:
        """Add a volume node with the expected error of the most probable breath, in mm. It is 0 outside the lungs."""
        errors = _attached_arrays(self.node).get(UNCERTAINTY_KEY)
        if errors is None:
            raise InputError("An earlier version made this prediction, without its error. Predict the motion again.")
        return self._add_map(image_from_array(self.prediction.grid, errors), "expected error", "Expected\nerror (mm)")

    def _add_map(self, image: sitk.Image, name: str, legend_title: str) -> Node:
        """Add the part of an image on the prediction's grid that lies in the lungs. It moves with the breath."""
        transform = self._require_transform()
        grid = self._map_grid()
        in_lungs = fill_mesh(self.prediction.lungs, grid)
        reference = image_from_array(grid, in_lungs.astype(np.uint8))
        values = sitk.GetArrayFromImage(sitk.Resample(image, reference)) * in_lungs

        node = add_volume(image_from_array(grid, values), f"{self.name} {name} {NAME_SUFFIX}", folder_of(self.node))
        node.SetAndObserveTransformNodeID(transform.GetID())
        minimum, maximum = np.percentile(values[in_lungs], MAP_PERCENTILES)
        colour_positive_voxels(node, legend_title, minimum, maximum)
        return node

    def _map_grid(self) -> Grid:
        coarse_grid = self.prediction.grid
        fine_size = tuple(MAP_UPSAMPLING * (size - 1) + 1 for size in coarse_grid.size)
        return coarse_grid.subgrid(np.zeros(3), fine_size, 1 / MAP_UPSAMPLING)

    def _require_transform(self) -> Node:
        if self.transform is None:
            raise InputError(f"The transform of {self.node.GetName()} was deleted. Predict the motion again.")
        return self.transform


def prediction_task(
    model: Node | None, scan: Node, tumour: Node | None = None, segment: str = "", **options: Any
) -> Task[Breathing]:
    """Return the task that predicts a patient's breath and adds it to the scene.

    Args:
        model: The node of a motion model, or None for the physical prior for quiet breathing.
        scan: The patient's CT, or a segmentation of the lungs.
        tumour: A segmentation that moves with the scan, and whose envelope is computed.
        segment: The name or ID of the tumour's segment, if it has several.
        options: The keywords of `shapemc.motion.predict`, the `confidence` of the envelope, and `points`, which is a
            point list of the scan that moves with it.
    """
    if model is not None:
        require_role(model, MOTION_MODEL_ROLE, "a motion model")
    require_kind(scan, "", "a CT or a lung segmentation")
    _check_landmarks(options.get("landmarks"), scan, options.get("phase", "inhale"))
    envelope_options = {"confidence": options.pop("confidence")} if "confidence" in options else {}

    points = options.pop("points", None)
    if points is not None:
        require_kind(points, "Markups", "a point list")
        require_same_patient(points, [scan])
    names = point_names(points)

    segment_id = ""
    tumour_argument: Node = None
    if tumour is not None:
        require_kind(tumour, "Segmentation", "a segmentation")
        require_same_patient(tumour, [scan])
        segment_id = find_segment_id(tumour, segment) if segment else ""
        tumour_argument = segment_argument(tumour, segment_id)

    # The user's nodes are read now. By the end of the task, the volume of a 4D CT may show another phase.
    shown_phase = pause_at_shown_phase(scan)
    name = f"{scan.GetName()} {shown_phase}".strip()
    volume = scan_of(scan)
    with error_context(name):
        image = None if volume is None else volume_to_image(volume)
    tumour_labels = None
    if tumour is not None:
        with error_context(tumour.GetName()):
            tumour_labels = segmentation_to_image(tumour, segment_id)

    def finish(value: PredictedBreath) -> Breathing:
        breathing = _add_breathing(value, name, image)
        breathing.warnings = value.warnings
        if tumour_labels is not None and value.envelope is not None:
            _add_tumour(breathing, tumour_labels, value.envelope, volume)
        if value.paths is not None and value.path_errors is not None:
            _add_points(breathing, names, value.paths, value.path_errors)
        breathing.record_parts()
        Settings().breathing = breathing.node
        return breathing

    library_model = None if model is None else attached_model(model)
    call = partial(predict_motion, library_model, scan, tumour_argument, points, envelope_options, **options)
    return Task("Predicting the motion", call, finish, needs=[] if volume is None else [volume])


def _check_landmarks(landmarks: Any, scan: Node, phase: str) -> None:
    """Refuse a single point list, and points of another patient. Those of the other phase come from another scan."""
    if isinstance(landmarks, slicer.vtkMRMLNode):
        raise InputError("Give the landmarks as two point lists: (at inhale, at exhale).")
    if isinstance(landmarks, list | tuple) and len(landmarks) == 2:
        at_inhale, at_exhale = landmarks
        require_same_patient(at_inhale if phase == "inhale" else at_exhale, [scan])


def _add_breathing(value: PredictedBreath, name: str, image: sitk.Image | None) -> Breathing:
    """Add a new folder with the transform and, under that transform, the lungs and the scan's image if there is one."""
    prediction = value.prediction
    folder = add_folder(f"{name} breathing {NAME_SUFFIX}")
    lungs = add_surface(prediction.lungs, f"{name} lungs {NAME_SUFFIX}", folder, role=BREATHING_ROLE)
    lungs.GetDisplayNode().SetOpacity(LUNG_OPACITY)
    lungs.GetDisplayNode().SetVisibility2D(image is None)
    _attach_prediction(lungs, value, folder)

    breathing = Breathing(lungs, prediction)
    breathing.name = name
    breathing.transform = add_node("Transform", f"{name} motion {NAME_SUFFIX}", folder)
    breathing.show()
    lungs.SetAndObserveTransformNodeID(breathing.transform.GetID())
    if image is not None:
        breathing.scan = add_volume(image, f"{name} breathing {NAME_SUFFIX}", folder)
        breathing.scan.SetAndObserveTransformNodeID(breathing.transform.GetID())
    return breathing


def _add_tumour(breathing: Breathing, tumour_labels: sitk.Image, envelope: Envelope, scan: Node | None) -> None:
    """Add the tumour, which moves with the breath, and its envelope, which stays on the user's scan."""
    folder = folder_of(breathing.node)
    tumour_name = f"{breathing.name} moving tumour {NAME_SUFFIX}"
    breathing.tumour = add_moving_tumour(tumour_labels, breathing.transform, tumour_name, folder)
    envelope_name = f"{breathing.name} tumour envelope {NAME_SUFFIX}"
    breathing.envelope = add_target_volume(envelope.labels, envelope_name, folder, scan)

    left, posterior, superior = envelope.margin_mm
    breathing.envelope_summary = (
        f"The tumour of {envelope.segment_ml:.1f} mL sweeps {envelope.swept_ml:.1f} mL. "
        f"The {100 * envelope.confidence:g}% margin adds {envelope.margin_ml:.1f} mL "
        f"(up to L–R {left:.1f}, A–P {posterior:.1f}, S–I {superior:.1f} mm)."
    )


def _add_points(breathing: Breathing, names: list[str], paths: Floats, errors: Floats) -> None:
    """Add the points, which move with the breath, and their table. The arrays are those of `PredictedBreath`."""
    folder = folder_of(breathing.node)
    start, end = paths
    breathing.points = add_point_list(start, names, f"{breathing.name} moving points {NAME_SUFFIX}", folder)
    style_moving_points(breathing.points)
    breathing.points.SetAndObserveTransformNodeID(breathing.transform.GetID())

    displacements = end - start
    values = np.c_[np.linalg.norm(displacements, axis=1), errors, displacements[:, ::-1]].round(1)
    column_names = ("distance_mm", "error_mm", "superior_mm", "posterior_mm", "left_mm")
    columns = {"point": names, **dict(zip(column_names, values.T, strict=True))}
    table_name = f"{breathing.name} motion of the points {NAME_SUFFIX}"
    breathing.points_table = add_table(columns, table_name, folder, titles=POINT_TITLES)


def _attach_prediction(node: Node, value: PredictedBreath, folder: int) -> None:
    """Store the prediction and its uncertainty in the scene, as an `.npz` file that is attached to the node."""
    file = BytesIO()
    arrays: dict[str, Any] = value.prediction.to_arrays() | {UNCERTAINTY_KEY: value.uncertainty}
    np.savez(file, **arrays)
    attach(node, DATA_REFERENCE, file.getvalue(), folder)


def _attached_arrays(node: Node) -> Mapping[str, Any]:
    return np.load(BytesIO(attached_bytes(node, DATA_REFERENCE)))


def _attached_prediction(node: Node) -> Prediction:
    try:
        return Prediction.from_arrays(_attached_arrays(node))
    except (EOFError, ValueError, KeyError, BadZipFile):
        message = f"{node.GetName()} has no data: it was deleted or not saved. Predict the motion again."
        raise InputError(message) from None
