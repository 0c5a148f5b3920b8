"""The Motion section: a new patient's breathing, as a motion model predicts it."""

from typing import Any

import numpy as np
import qt

from shapemc.arrays import Floats
from shapemc.errors import InputError
from ShapeMCLib.breathing import BREATHING_ROLE, Breathing, prediction_task
from ShapeMCLib.motion_model import MOTION_MODEL_ROLE
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import desktop, files
from ShapeMCLib.panel.choosers import SegmentChooser
from ShapeMCLib.panel.mode_sliders import ModeSliders
from ShapeMCLib.panel.motion_model import SCANS
from ShapeMCLib.panel.section import Section, plain_label, spin_box
from ShapeMCLib.panel.views import clear_views, look_at, overlay, show_slices

CAUTION = "This is how patients like this one breathe. It is a population prediction, not a measurement."
_TIPS = {
    "scan": "The new patient's CT, or a segmentation of its lungs.",
    "scan_phase": "The end of the breath at which the scan was taken.",
    "tidal_volume": "The air that this patient moves in a breath, if it was measured.",
    "diaphragm": "How far the top of the right diaphragm moves, if it was measured.",
    "tumour": "A segment to move with the scan. Its envelope is added too.",
}


class Motion(Section):
    title = "Motion"
    collapsed = True

    def setup(self) -> None:
        self.models = self.select("motion_model", ["vtkMRMLModelNode"], "The motion model.", MOTION_MODEL_ROLE)
        load = self.button("Open motion…", "Open a .shapemc motion model.", lambda: files.open_models(self))
        self._save = self.button("Save motion…", "Write the motion model to a file.", self._save_model)
        self.row(self.models, load, self._save, label="Model:")
        self.scan = self.select("scan", SCANS, _TIPS["scan"])
        phases = {"at inhale": "inhale", "at exhale": "exhale"}
        self.row(self.scan, self.bind("scan_phase", qt.QComboBox(), _TIPS["scan_phase"], phases), label="Scan:")
        self.tidal_volume = self._measurement("tidal_volume", "Tidal volume:", spin_box(0.0, 6.0, 0.1), " litres")
        self.diaphragm = self._measurement("diaphragm", "Diaphragm:", spin_box(0.0, 120.0, 1.0), " mm")
        self.tumour = SegmentChooser(self, "tumour", ["vtkMRMLSegmentationNode"], _TIPS["tumour"])
        self.row(self.tumour.nodes, self.tumour.segments, label="Tumour:")
        self.start = self.button("Predict motion", "Add copies of the scan and the tumour that breathe.", self._predict)
        self.row(self.start)
        self.predictions = self.select("breathing", ["vtkMRMLModelNode"], "The prediction to move.", BREATHING_ROLE)
        self.on(self.predictions, "nodeActivated(vtkMRMLNode*)", lambda: self._show(self.settings.breathing))
        self.row(self.predictions, label="Prediction:")
        self.state, self.phase, self.modes = (
            plain_label(),
            desktop.slider(0, 100, 5, " %"),
            ModeSliders(self, self._slide),
        )
        self.phase.decimals, self.phase.toolTip = 0, "From the scan's own phase to the other end of the breath."
        self.on(self.phase, "valueChanged(double)", lambda: self._move(None, self.phase.value / 100))
        self.row(self.state)
        self.row(self.phase, label="Breath:")
        self.row(self.modes.widget)
        reset = self.button("Most probable", "Set all modes to zero.", lambda: self._move([], None, refresh=True))
        self.play = self.button("Play breath", "Breathe in and out, as a sequence.", self._play)
        jacobian = self.button("Jacobian map", "Add a map of the change in local volume in a breath.", self._jacobian)
        self.row(reset, self.play, jacobian)
        self._controls = (self.phase, reset, self.play, jacobian)

    @property
    def shown(self) -> Breathing:
        return self.logic.breathing(self.settings.breathing)

    def refresh(self) -> None:
        self.tumour.refresh()
        self._save.enabled = self.settings.motion_model is not None
        self.start.enabled = not self.panel.is_busy
        self.follow(self.settings.breathing)
        try:
            shown = self.settings.breathing and self.shown
            self.state.text = f"{CAUTION} Most probable breath: {shown.litres:.2f} litres." if shown else ""
        except InputError as error:
            shown, self.state.text = None, str(error)
        for control in self._controls:
            control.enabled = shown is not None
        self.modes.widget.visible = shown is not None
        self.play.text = "Pause" if shown and shown.is_playing else "Play breath"
        if shown:
            self.phase.value = 100.0 * shown.fraction
            self.modes.show(self.settings.modes_shown, shown.variances, self._coefficients())

    def _measurement(self, name: str, label: str, box: desktop.Widget, unit: str) -> desktop.Widget:
        box.specialValueText, box.suffix = "Not known", unit
        self.row(self.bind(name, box, _TIPS[name]), label=label)
        return box

    def _coefficients(self) -> Floats:
        given = self.shown.coefficients
        return np.pad(np.array(given, float), (0, len(self.shown.variances) - len(given)))

    def _save_model(self) -> None:
        files.save_model(self, self.settings.motion_model)

    def _predict(self) -> None:
        settings = self.settings
        if settings.motion_model is None:
            raise InputError("There is no motion model yet. Build one under Motion model, or open one.")
        if settings.scan is None:
            raise InputError("Choose the patient's scan.")
        known: dict[str, Any] = {name: getattr(settings, name) or None for name in ("tidal_volume", "diaphragm")}
        chosen: tuple[Node, ...] = settings.motion_model, settings.scan, settings.tumour, self.tumour.segment
        self.panel.start(
            prediction_task(*chosen, phase=settings.scan_phase, **known), lambda made: self._show(made.node)
        )

    def _show(self, node: Node | None) -> None:
        if node is not None:
            clear_views()
            self.shown.set_visible(True)
            show_slices(self.shown.scan, self.shown.envelope or node)
            look_at(node)

    def _slide(self, mode: int, value: float) -> None:
        coefficients = self._coefficients()
        coefficients[mode] = value
        still = not self.shown.fraction and not self.shown.is_playing  # where no mode would show
        self._move(coefficients.tolist(), 1.0 if still else None, refresh=still)

    def _move(self, coefficients: list[float] | None, fraction: float | None, *, refresh: bool = False) -> None:
        if not is_visible(self.shown.node):
            self._show(self.shown.node)
        with self.quietly():
            self.shown.show(coefficients, fraction)
        if refresh:
            self.panel.refresh_soon()

    def _play(self) -> None:
        if self.shown.is_playing:
            self.shown.stop()
        else:
            if not is_visible(self.shown.node):
                self._show(self.shown.node)
            self.shown.play()
        self.panel.refresh()

    def _jacobian(self) -> None:
        node = self.shown.jacobian()
        overlay(self.shown.scan, node)
        self.panel.status.say(f"Added {node.GetName()}. Below 1 the lung shrinks, and above 1 it grows.")
