"""The Motion model section, which learns how lungs move, and the Motion section, which predicts it for a patient."""

import numpy as np
import qt

from shapemc import InputError
from shapemc.interop import Floats
from shapemc.motion import MotionQuality
from ShapeMCLib import views
from ShapeMCLib.breathing import BREATHING_ROLE, Breathing, prediction_task
from ShapeMCLib.motion_model import MOTION_MODEL_ROLE, add_motion_case, motion_build_task, motion_cases
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.scene import Node, remove_nodes
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section

SCAN_NODE_CLASSES = ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode")

# The texts of two combo boxes, and the value of the setting for each.
MOVING_PHASES = {"Exhale onto inhale": "exhale", "Inhale onto exhale": "inhale"}
SCAN_PHASES = {"at inhale": "inhale", "at exhale": "exhale"}

# The limits and steps of the widgets. They were set by trial during development.
MAX_TIDAL_VOLUME_LITRES = 6.0
TIDAL_VOLUME_STEP_LITRES = 0.1
MAX_DIAPHRAGM_MOTION_MM = 120.0
DIAPHRAGM_MOTION_STEP_MM = 1.0
BREATH_STEP_PERCENT = 5
MAX_LIST_HEIGHT_PIXELS = 100

CAUTION = "This is how patients like this one breathe. It is a population prediction, not a measurement."


class MotionModelSection(Section):
    """The list of patients with two breathing phases, and the button that builds a motion model from them."""

    title = "Motion model"
    collapsed = True

    def setup(self) -> None:
        self._setup_new_patient()
        self.add_row(
            self.make_button("Add patient", "Add the patient that is chosen above to the list.", self._add_patient),
            self.make_button(
                "Remove patient", "Remove the patient from the list. The data is not deleted.", self._remove_patient
            ),
        )
        self.patient_list = qt.QListWidget()
        self.patient_list.maximumHeight = MAX_LIST_HEIGHT_PIXELS
        self.add_row(self.patient_list)

        self._build_button = self.make_button(
            "Build motion model",
            "Learn how both lungs move. The method, the number of modes and the seed are those under Build.",
            self._build,
        )
        self.add_row(self._build_button)
        self._report_buttons = controls.make_report_buttons(self, "motion", lambda: self.settings.motion_model)
        self.add_row(*self._report_buttons)

    def _setup_new_patient(self) -> None:
        self.inhale_selector = self.bind_node_selector(
            "inhale",
            [*SCAN_NODE_CLASSES, "vtkMRMLSequenceNode"],
            "A CT or a lung segmentation at inhale, or the sequence of a 4D CT. "
            "In a sequence, inhale and exhale are found automatically.",
        )
        self.add_row(self.inhale_selector, label="Inhale, or 4D CT:")

        self.exhale_selector = self.bind_node_selector(
            "exhale",
            [*SCAN_NODE_CLASSES, "vtkMRMLTransformNode"],
            "The same patient at exhale, or a transform between the two phases from your own registration.",
        )
        self.add_row(self.exhale_selector, label="Exhale, or transform:")

        self._direction_box = self.bind(
            "moves",
            qt.QComboBox(),
            "What the transform does when you apply it in Slicer. "
            "A registration with inhale as the fixed image moves exhale onto inhale.",
            MOVING_PHASES,
        )
        self.add_row(self._direction_box, label="The transform lays:")

    def refresh(self) -> None:
        inhale = self.settings.inhale
        exhale = self.settings.exhale
        self.exhale_selector.enabled = inhale is None or not inhale.IsA("vtkMRMLSequenceNode")
        self._direction_box.enabled = exhale is not None and bool(exhale.IsA("vtkMRMLTransformNode"))
        self._build_button.enabled = not self.panel.is_busy
        for button in self._report_buttons:
            button.enabled = self.settings.motion_model is not None

        # Filling the list clears its selection, so that is done only when the patients have changed.
        titles = [case.title for case in motion_cases()]
        listed_titles = [self.patient_list.item(row).text() for row in range(self.patient_list.count)]
        if titles != listed_titles:
            self.patient_list.clear()
            self.patient_list.addItems(titles)

    def _add_patient(self) -> None:
        if self.settings.inhale is None:
            raise InputError("Choose an inhale scan or a 4D CT first.")
        add_motion_case(self.settings.inhale, self.settings.exhale, moves=self.settings.moves)
        self.settings.inhale = None
        self.settings.exhale = None

    def _remove_patient(self) -> None:
        row = self.patient_list.currentRow
        if row < 0:
            raise InputError("Click a patient in the list first.")
        remove_nodes(motion_cases()[row].node)

    def _build(self) -> None:
        task = motion_build_task(
            motion_cases(),
            self.logic.jobs.folder,
            method=self.settings.method,
            rank=self.settings.rank or None,  # The rank 0 stands for Automatic.
            seed=self.settings.seed,
            skip_bad=True,
        )
        self.panel.start(task, lambda result: self._show_result(*result))

    def _show_result(self, model_node: Node, quality: list[MotionQuality]) -> None:
        """Say which patients failed, and which need a check."""
        failures = [f"{row.case} was left out. {row.notes}" for row in quality if row.status == "skipped"]
        warnings = [f"Check {row.case}. {row.notes}" for row in quality if row.status == "check"]
        summary = f"Built {model_node.GetName()} from {len(quality) - len(failures)} patients."
        self.panel.status.show_message("\n".join([summary, *failures, *warnings]), is_error=bool(failures))


class MotionSection(Section):
    """The inputs of a prediction for a new patient, and the sliders and buttons that move a predicted breath."""

    title = "Motion"
    collapsed = True

    def setup(self) -> None:
        self._setup_model_choice()
        self._setup_patient()
        self._setup_prediction()

    def _setup_model_choice(self) -> None:
        selector = self.bind_node_selector("motion_model", ["vtkMRMLModelNode"], "The motion model.", MOTION_MODEL_ROLE)
        open_button = self.make_button(
            "Open motion…", "Open a motion model from a .shapemc file.", lambda: controls.open_models(self.panel)
        )
        self._save_button = self.make_button(
            "Save motion…",
            "Save the motion model to a file.",
            lambda: controls.save_model(self.panel, self.settings.motion_model),
        )
        self.add_row(selector, open_button, self._save_button, label="Model:")

    def _setup_patient(self) -> None:
        self.scan_selector = self.bind_node_selector(
            "scan", SCAN_NODE_CLASSES, "The new patient's CT, or a segmentation of the lungs."
        )
        phase_box = self.bind("scan_phase", qt.QComboBox(), "The breathing phase of the scan.", SCAN_PHASES)
        self.add_row(self.scan_selector, phase_box, label="Scan:")

        tidal_volume_box = _make_measurement_box(MAX_TIDAL_VOLUME_LITRES, TIDAL_VOLUME_STEP_LITRES, " litres")
        self.bind("tidal_volume", tidal_volume_box, "The volume of air in one breath, if it was measured.")
        self.add_row(tidal_volume_box, label="Tidal volume:")

        diaphragm_box = _make_measurement_box(MAX_DIAPHRAGM_MOTION_MM, DIAPHRAGM_MOTION_STEP_MM, " mm")
        self.bind("diaphragm", diaphragm_box, "How far the top of the right diaphragm moves, if it was measured.")
        self.add_row(diaphragm_box, label="Diaphragm:")

        self.tumour_chooser = controls.SegmentChooser(
            self,
            "tumour",
            ["vtkMRMLSegmentationNode"],
            tooltip="A segment that moves with the scan. The region that it covers during a breath is added too.",
        )
        self.add_row(self.tumour_chooser.node_selector, self.tumour_chooser.segment_box, label="Tumour:")

        self._predict_button = self.make_button(
            "Predict motion", "Add copies of the scan and the tumour that follow the predicted motion.", self._predict
        )
        self.add_row(self._predict_button)

    def _setup_prediction(self) -> None:
        selector = self.bind_node_selector("breathing", ["vtkMRMLModelNode"], "The prediction to show.", BREATHING_ROLE)
        self.connect(selector, NODE_CHOSEN_SIGNAL, self._show_prediction)
        self.add_row(selector, label="Prediction:")

        self.summary_label = desktop.make_label()
        self.add_row(self.summary_label)

        self.breath_slider = desktop.make_slider(0, 100, BREATH_STEP_PERCENT, suffix=" %", decimals=0)
        desktop.set_tooltip(self.breath_slider, "0% is the phase of the scan, and 100% is the other end of the breath.")
        self.connect(self.breath_slider, "valueChanged(double)", self._move_breath)
        self.add_row(self.breath_slider, label="Breath:")

        self.mode_sliders = controls.ModeSliders(self, self._move_mode)
        self.add_row(self.mode_sliders.widget)

        reset_button = self.make_button("Most probable", "Set all modes to zero.", self._reset_modes)
        self._play_button = self.make_button("Play breath", "Animate the breath, as a sequence.", self._play_or_pause)
        jacobian_button = self.make_button(
            "Jacobian map", "Add a map of the change in local volume during a breath.", self._add_jacobian_map
        )
        self.add_row(reset_button, self._play_button, jacobian_button)
        self._widgets_needing_prediction = [self.breath_slider, reset_button, self._play_button, jacobian_button]

    @property
    def breathing(self) -> Breathing:
        """The chosen prediction. This raises `InputError` if one of its nodes was deleted."""
        return self.logic.breathing(self.settings.breathing)

    def refresh(self) -> None:
        self.tumour_chooser.refresh()
        self._save_button.enabled = self.settings.motion_model is not None
        self._predict_button.enabled = not self.panel.is_busy
        self.refresh_when_modified(self.settings.breathing)

        breathing = None
        self.summary_label.text = ""
        if self.settings.breathing is not None:
            try:
                self.summary_label.text = f"{CAUTION} Most probable breath: {self.breathing.litres:.2f} litres."
                breathing = self.breathing
            except InputError as error:
                self.summary_label.text = str(error)

        for widget in self._widgets_needing_prediction:
            widget.enabled = breathing is not None
        self.mode_sliders.widget.visible = breathing is not None
        self._play_button.text = "Pause" if breathing is not None and breathing.is_playing else "Play breath"
        if breathing is not None:
            self.breath_slider.value = 100.0 * breathing.fraction
            shares = breathing.variances / breathing.variances.sum()
            total_name = "the variance in this prediction's strongest modes"
            self.mode_sliders.show(self.settings.modes_shown, shares, total_name, _all_coefficients(breathing))

    def _predict(self) -> None:
        settings = self.settings
        if settings.motion_model is None:
            raise InputError("There is no motion model yet. Build one under Motion model, or open one.")
        if settings.scan is None:
            raise InputError("Choose the patient's scan.")
        task = prediction_task(
            settings.motion_model,
            settings.scan,
            settings.tumour,
            self.tumour_chooser.segment_id,
            phase=settings.scan_phase,
            tidal_volume=settings.tidal_volume or None,  # For both measurements, 0 stands for Not known.
            diaphragm=settings.diaphragm or None,
        )
        self.panel.start(task, lambda _: self._show_prediction())  # The task makes its result the chosen prediction.

    def _show_prediction(self) -> None:
        """Show only the chosen prediction, with the slices through the tumour's envelope if it has one."""
        if self.settings.breathing is None:
            return
        breathing = self.breathing
        focus = views.centre_of(breathing.envelope)
        views.show(breathing.node, breathing.tumour, breathing.envelope, scan=breathing.scan, focus=focus)

    def _bring_prediction_into_view(self) -> Breathing:
        """Return the chosen prediction. If something else is shown in its place, show the prediction again."""
        breathing = self.breathing
        if not is_visible(breathing.node):
            self._show_prediction()
        return breathing

    def _move_breath(self) -> None:
        self._deform(fraction=self.breath_slider.value / 100)

    def _move_mode(self, mode: int, coefficient: float) -> None:
        breathing = self.breathing
        coefficients = _all_coefficients(breathing)
        coefficients[mode] = coefficient
        if breathing.fraction == 0 and not breathing.is_playing:
            # At the phase of the scan nothing is displaced, so the user would see no effect. Go to the other end.
            self._deform(coefficients.tolist(), fraction=1.0)
            self.panel.refresh_soon()
        else:
            self._deform(coefficients.tolist())

    def _reset_modes(self) -> None:
        self._deform(coefficients=[])
        self.panel.refresh_soon()

    def _deform(self, coefficients: list[float] | None = None, fraction: float | None = None) -> None:
        """Set the modes, in standard deviations, and the fraction of the breath. None keeps the current value."""
        breathing = self._bring_prediction_into_view()
        with self.without_refresh():
            breathing.show(coefficients, fraction)

    def _play_or_pause(self) -> None:
        if self.breathing.is_playing:
            self.breathing.stop()
        else:
            self._bring_prediction_into_view().play()
        self.panel.refresh()

    def _add_jacobian_map(self) -> None:
        jacobian = self.breathing.jacobian()
        views.show_overlay(jacobian)
        self.panel.status.show_message(f"Added {jacobian.GetName()}. Below 1 the lung shrinks, and above 1 it grows.")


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
