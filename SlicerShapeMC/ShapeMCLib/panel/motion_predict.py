"""The two sections that predict a new patient's breath, and that move and play the prediction."""

from functools import partial

import numpy as np
import qt

from shapemc import InputError
from shapemc.interop import DEEPEST_QUIET_DEPTH, Floats
from ShapeMCLib import views
from ShapeMCLib.breathing import BREATHING_ROLE, Breathing, prediction_task
from ShapeMCLib.motion_model import MOTION_MODEL_ROLE, MotionModelNode
from ShapeMCLib.nodes.scene import Node, NodeObserver, find_nodes
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.dicom import make_export_button
from ShapeMCLib.panel.remedies import MOTION
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.phase_scans import LUNG_CHOICES, SCAN_NODE_CLASSES
from ShapeMCLib.same_patient import require_same_patient

SCAN_PHASES = {"at inhale": "inhale", "at exhale": "exhale"}  # the texts of a combo box, and their settings

# The limits and steps of the widgets. They were set by trial during development.
MAX_TIDAL_VOLUME_LITRES = 6.0
TIDAL_VOLUME_STEP_LITRES = 0.1
MAX_DIAPHRAGM_MOTION_MM = 120.0
DIAPHRAGM_MOTION_STEP_MM = 1.0
ERROR_LIMITS_MM = (0.1, 50.0)
ERROR_STEP_MM = 0.5
CONFIDENCE_LIMITS_PERCENT = (50, 99)
BREATH_STEP_PERCENT = 5
SLIDER_REST_MS = 200  # from the last move of a slider until the exact field replaces its preview

CAUTION = "This is a population prediction, not a measurement."

MAP_EXPLANATIONS = {
    "jacobian": "The map shows the change of volume in a whole breath. The lung shrinks below 1, and grows above 1.",
    "uncertainty": "The map shows the error that the model expects at the other end of the breath.",
}


class PredictSection(Section):
    """The scan of a new patient, what is known of the breath, and the button that predicts the motion."""

    title = "Predict for a new patient"
    remedies = MOTION
    collapsed = True

    def setup(self) -> None:
        self._shown_scan: Node | None = None
        self._setup_scan()
        self._setup_tumour()
        self._predict_button = self.make_button(
            "Predict motion", "Add copies of the scan and the tumour that follow the predicted motion.", self._predict
        )
        self._setup_measurements()
        self.add_row(self._predict_button)

    def _setup_scan(self) -> None:
        self.scan_selector = self.bind_node_selector(
            "scan", SCAN_NODE_CLASSES, "The new patient's CT, or a segmentation of the lungs."
        )
        self.connect(self.scan_selector, NODE_CHOSEN_SIGNAL, self._forget_previous_patient)
        phase_box = self.bind("scan_phase", qt.QComboBox(), "The breathing phase of the scan.", SCAN_PHASES)
        self.add_row(self.scan_selector, phase_box, label="Scan:")

        self.model_selector = self.bind_node_selector(
            "motion_model",
            ["vtkMRMLModelNode"],
            "The motion model. Without one, a physical prior predicts a quiet breath.",
            MOTION_MODEL_ROLE,
        )
        open_button = self.make_button(
            "Open motion…", "Open a motion model from a .shapemc file.", lambda: controls.open_models(self.panel)
        )
        self.add_row(self.model_selector, open_button, label="Model:")

        self.depth_box = desktop.make_name_combo_box()
        desktop.set_tooltip(
            self.depth_box,
            "The depth of the breath. A quiet breath comes from the physical prior, and a deep one needs a model of "
            "deep breaths. Any measurement of this patient sets the depth.",
        )
        self.connect(self.depth_box, "currentIndexChanged(int)", self._store_depth)
        tooltip = "The lungs that a breath without a model moves. A model knows its own lungs."
        self._lungs_box = self.bind("scan_lungs", qt.QComboBox(), tooltip, LUNG_CHOICES)
        self.add_row(self.depth_box, self._lungs_box, label="Breath:")

    def _setup_tumour(self) -> None:
        self.tumour_chooser = controls.SegmentChooser(
            self,
            "tumour",
            ["vtkMRMLSegmentationNode"],
            tooltip="Optional: a segment that moves with the scan. The envelope that it sweeps is added too.",
        )
        self.add_row(self.tumour_chooser.node_selector, label="Tumour:")
        self.add_row(self.tumour_chooser.segment_box, label="Segment:")

        self.confidence_box = desktop.make_spin_box(*CONFIDENCE_LIMITS_PERCENT)
        self.confidence_box.suffix = " % probability"
        tooltip = "The probability, according to the model, that a point of the tumour stays within the envelope."
        self.add_row(self.bind("confidence_percent", self.confidence_box, tooltip), label="Envelope:")
        self.points_selector = self.bind_node_selector(
            "followed_points", ["vtkMRMLMarkupsFiducialNode"], "Optional: points of the scan whose motion is predicted."
        )
        self.add_row(self.points_selector, label="Points:")

    def _setup_measurements(self) -> None:
        box, form = desktop.make_collapsible_box("Measurements of this patient", collapsed=True)
        tidal_volume_box = _make_measurement_box(MAX_TIDAL_VOLUME_LITRES, TIDAL_VOLUME_STEP_LITRES, " litres")
        form.addRow("Tidal volume:", self.bind("tidal_volume", tidal_volume_box, "The volume of air in one breath."))
        diaphragm_box = _make_measurement_box(MAX_DIAPHRAGM_MOTION_MM, DIAPHRAGM_MOTION_STEP_MM, " mm")
        form.addRow("Diaphragm:", self.bind("diaphragm", diaphragm_box, "How far its top moves, on the right side."))

        point_lists = ["vtkMRMLMarkupsFiducialNode"]
        self.inhale_points_selector = self.bind_node_selector(
            "inhale_points", point_lists, "Tracked landmarks or clips, at their positions at inhale."
        )
        form.addRow("Points at inhale:", self.inhale_points_selector)
        self.exhale_points_selector = self.bind_node_selector(
            "exhale_points", point_lists, "The same points in the same order, at their positions at exhale."
        )
        form.addRow("Points at exhale:", self.exhale_points_selector)

        error_box = desktop.make_spin_box(*ERROR_LIMITS_MM, ERROR_STEP_MM)
        error_box.suffix = " mm"
        tooltip = "The standard deviation of a measured coordinate, of the points and of the diaphragm."
        form.addRow("Error:", self.bind("measurement_error", error_box, tooltip))
        self.add_row(box)

    def refresh(self) -> None:
        self._shown_scan = self.settings.scan or self._shown_scan
        self.tumour_chooser.refresh()
        self.confidence_box.enabled = self.settings.tumour is not None
        self._predict_button.enabled = not self.panel.is_busy

        choices = self._depth_choices()
        desktop.set_combo_box_items(self.depth_box, choices)
        self.depth_box.currentIndex = int(len(choices) > 1 and self.settings.quiet_breath)
        self.depth_box.enabled = len(choices) > 1
        self._lungs_box.visible = self._model_to_use() is None

    def _model_to_use(self) -> Node | None:
        uses_model = self._has_measurements() or not self.settings.quiet_breath
        return self.settings.motion_model if uses_model else None

    def _depth_choices(self) -> list[str]:
        """Return the texts for the depth of the breath. If there are two, the second is the quiet breath."""
        if self._has_measurements():
            return ["From the measurements"]
        if self.settings.motion_model is None:
            return ["Quiet, without a model"]
        depth = MotionModelNode(self.settings.motion_model).depth
        as_in_model = "As in the model" if depth is None else f"{_depth_name(depth).capitalize()}, as in the model"
        return [as_in_model, "Quiet, without the model"]

    def _store_depth(self) -> None:
        self.settings.quiet_breath = self.depth_box.currentIndex == 1

    def _has_measurements(self) -> bool:
        settings = self.settings
        return any([settings.tidal_volume, settings.diaphragm, settings.inhale_points, settings.exhale_points])

    def _forget_previous_patient(self) -> None:
        """Clear the other inputs when another scan is chosen. They belong to the last one, and may be folded away."""
        scan = self.settings.scan
        if scan is not None and self._shown_scan not in (None, scan):
            if self._has_measurements():
                self.panel.status.show_message("The measurements were cleared, because another scan was chosen.")
            self.settings.clear_prediction_inputs()

    def _predict(self) -> None:
        settings = self.settings
        if settings.scan is None:
            raise InputError("Choose the patient's scan.")
        require_same_patient(settings.tumour, [settings.scan], compare_grids=True)
        model = self._model_to_use()
        task = prediction_task(
            model,
            settings.scan,
            settings.tumour,
            self.tumour_chooser.segment_id,
            structure=settings.scan_lungs if model is None else None,
            points=settings.followed_points,
            phase=settings.scan_phase,
            tidal_volume=settings.tidal_volume or None,  # For both measurements, 0 stands for Not known.
            diaphragm=settings.diaphragm or None,
            landmarks=self._landmarks(),
            error=settings.measurement_error,
            confidence=settings.confidence_percent / 100,
        )
        self.panel.start(task, self._show_result)

    def _landmarks(self) -> tuple[Node, Node] | None:
        at_inhale = self.settings.inhale_points
        at_exhale = self.settings.exhale_points
        if at_inhale is None and at_exhale is None:
            return None
        if at_inhale is None or at_exhale is None or at_inhale is at_exhale:
            raise InputError("Tracked points need two point lists. Choose one at inhale, and another at exhale.")
        if at_inhale.GetNumberOfControlPoints() != at_exhale.GetNumberOfControlPoints():
            raise InputError(
                f"{at_inhale.GetName()} and {at_exhale.GetName()} have different numbers of points. "
                "Place the same points in the same order in both."
            )
        return at_inhale, at_exhale

    def _show_result(self, breathing: Breathing) -> None:
        breathing.bring_into_view()
        self.panel.unfold_only(PredictedBreathSection.title)
        if breathing.warnings:
            self.panel.status.show_message(" ".join(breathing.warnings), is_error=True)


class PredictedBreathSection(Section):
    """The figures of a prediction, and the sliders and buttons that move it. It is hidden while the scene has none."""

    title = "Predicted breath"

    def setup(self) -> None:
        self._browser_observer = NodeObserver(self._show_played_frame)
        self._usable_breathing: Breathing | None = None
        self._previewed_node: Node | None = None
        self._rest_timer = qt.QTimer(self.box)
        self._rest_timer.setSingleShot(True)
        self._rest_timer.setInterval(SLIDER_REST_MS)
        self.connect(self._rest_timer, "timeout()", self._replace_preview)

        self.selector = self.bind_node_selector(
            "breathing", ["vtkMRMLModelNode"], "The prediction to show.", BREATHING_ROLE
        )
        self.connect(self.selector, NODE_CHOSEN_SIGNAL, self._show_chosen)
        self.add_row(self.selector, label="Result:")
        self.summary_label = desktop.make_label()
        self.add_row(self.summary_label)

        self.breath_slider = desktop.make_slider(0, 100, BREATH_STEP_PERCENT, suffix=" %", decimals=0)
        desktop.set_tooltip(self.breath_slider, "0% is the phase of the scan, and 100% is the other end of the breath.")
        self.connect(self.breath_slider, "valueChanged(double)", self._move_breath)
        self.add_row(self.breath_slider, label="Breath:")
        self.volume_label = desktop.make_label()
        self.add_row(self.volume_label, label="Volume:")

        self._play_button = self.make_button("Play breath", "Animate the breath, as a sequence.", self._play_or_pause)
        self._map_buttons = [
            self.make_button(
                "Jacobian map", "Show or hide the change in local volume.", partial(self._toggle_map, "jacobian")
            ),
            self.make_button(
                "Error map", "Show or hide the error that the model expects.", partial(self._toggle_map, "uncertainty")
            ),
        ]
        self.add_row(self._play_button, *self._map_buttons)
        self._table_button = self.make_button(
            "Motion of points",
            "Show how far each point moves.",
            lambda: desktop.show_patient_table(self.breathing.points_table, self._bring_into_view().scan),
        )
        self._export_button = make_export_button(self, lambda: self.breathing.envelope, "Export envelope")
        self.add_row(self._table_button, self._export_button)

        self._modes_box, form = desktop.make_collapsible_box("Other plausible breaths", collapsed=True)
        self.mode_sliders = controls.ModeSliders(self, self._move_mode)
        form.addRow(self.mode_sliders.widget)
        form.addRow(self.make_button("Most probable", "Set all modes to zero.", self._reset_modes))
        self.add_row(self._modes_box)

    @property
    def breathing(self) -> Breathing:
        """The chosen prediction. This raises `InputError` if its data were deleted."""
        return self.logic.breathing(self.settings.breathing)

    def refresh(self) -> None:
        self.box.visible = bool(find_nodes("Model", BREATHING_ROLE))
        self.refresh_when_modified(self.settings.breathing)

        breathing = None
        self.summary_label.text = ""
        if self.settings.breathing is not None:
            try:
                breathing = self.breathing
                self.summary_label.text = _summary(breathing)
            except InputError as error:
                self.summary_label.text = str(error)

        if breathing is not None and breathing.lung_map is None:
            breathing.remove_map()  # If the user has deleted the map, its colours must leave the surface too.
        self._usable_breathing = breathing
        for widget in (self.breath_slider, self._play_button, *self._map_buttons, self._modes_box):
            widget.enabled = breathing is not None
        self._table_button.enabled = breathing is not None and breathing.points_table is not None
        self._export_button.enabled = (
            breathing is not None and breathing.envelope is not None and not self.panel.is_busy
        )
        self._browser_observer.follow(None if breathing is None else breathing.browser)
        self._show_played_frame()
        if breathing is not None:
            shares = breathing.variances / breathing.variances.sum()
            total_name = "the variance in this prediction's strongest modes"
            self.mode_sliders.show(self.settings.modes_shown, shares, total_name, _all_coefficients(breathing))

    def _show_played_frame(self) -> None:
        """Make the widgets follow the playback, which Slicer's toolbar can also start, stop and move."""
        breathing = self._usable_breathing
        self._play_button.text = "Pause" if breathing is not None and breathing.is_playing else "Play breath"
        self.volume_label.text = "" if breathing is None else f"{breathing.lung_litres:.2f} litres"
        with self.panel.setting_widgets():
            self.breath_slider.value = 0.0 if breathing is None else 100.0 * breathing.fraction

    def _show_chosen(self) -> None:
        if self.settings.breathing is not None:
            self.breathing.bring_into_view()

    def _bring_into_view(self) -> Breathing:
        """Return the chosen prediction. If something else is shown in its place, show the prediction again."""
        breathing = self.breathing
        if not breathing.is_shown:
            breathing.bring_into_view()
        return breathing

    def _move_breath(self) -> None:
        self._preview(fraction=self.breath_slider.value / 100)

    def _move_mode(self, mode: int, coefficient: float) -> None:
        breathing = self.breathing
        coefficients = _all_coefficients(breathing)
        coefficients[mode] = coefficient
        self._remove_jacobian_map()
        # At the phase of the scan nothing is displaced, so the user would see no effect. Go to the other end then.
        self._preview(coefficients.tolist(), breathing.fraction or 1.0)

    def _reset_modes(self) -> None:
        self._remove_jacobian_map()
        self._bring_into_view().show(coefficients=[])

    def _remove_jacobian_map(self) -> None:
        """Remove that map when the modes change, because it belongs to the previous breath."""
        if self.breathing.lung_map_kind == "jacobian":
            self.breathing.remove_map()

    def _preview(self, coefficients: list[float] | None = None, fraction: float | None = None) -> None:
        """Set the modes, in standard deviations, and the fraction of the breath. None keeps the current value."""
        breathing = self._bring_into_view()
        breathing.show(coefficients, fraction, preview=True)
        self._show_played_frame()
        self._previewed_node = breathing.node
        self._rest_timer.start()

    def _replace_preview(self) -> None:
        if self._previewed_node not in find_nodes("Model", BREATHING_ROLE):
            return
        breathing = self.logic.breathing(self._previewed_node)
        if breathing.browser is None:  # A playback has exact fields.
            with self.without_refresh():
                breathing.show()

    def _play_or_pause(self) -> None:
        if self.breathing.is_playing:
            self.breathing.stop()
        else:
            self._bring_into_view().play()
        self.panel.refresh()

    def _toggle_map(self, kind: str) -> None:
        breathing = self._bring_into_view()
        if breathing.lung_map_kind == kind and views.is_overlay_shown(breathing.lung_map):
            breathing.remove_map()
            self.panel.status.clear_message()
        else:
            breathing.show_map(kind)
            self.panel.status.show_message(MAP_EXPLANATIONS[kind])


def _summary(breathing: Breathing) -> str:
    prediction = breathing.prediction
    if prediction.training_share == 0:
        source = "the physical prior"
    elif prediction.training_share == 1:
        source = "the model"
    else:
        source = f"the model ({prediction.training_share:.0%}) and the physical prior"
    sentences = [CAUTION, f"A {_depth_name(breathing.depth)} breath of {breathing.litres:.2f} litres, from {source}."]
    if prediction.shift.any():
        sentences.append(f"It includes a shift of the whole patient by {np.linalg.norm(prediction.shift):.0f} mm.")
    if breathing.envelope is not None and breathing.envelope_summary:
        sentences.append(breathing.envelope_summary)
    return "\n".join(sentences)


def _depth_name(depth: float) -> str:
    return "deep" if depth > DEEPEST_QUIET_DEPTH else "quiet"


def _make_measurement_box(maximum: float, step: float, suffix: str) -> desktop.Widget:
    """Return a spin box for an optional measurement. It shows "Not known" in place of 0."""
    box = desktop.make_spin_box(0.0, maximum, step)
    box.specialValueText = "Not known"
    box.suffix = suffix
    return box


def _all_coefficients(breathing: Breathing) -> Floats:
    """Return the (rank,) coefficients of all modes. The prediction may store only the first few; the rest are 0."""
    coefficients = np.zeros(len(breathing.variances))
    coefficients[: len(breathing.coefficients)] = breathing.coefficients
    return coefficients
