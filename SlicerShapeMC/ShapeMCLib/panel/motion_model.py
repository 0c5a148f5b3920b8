"""The section that builds a motion model from the breaths of several patients."""

import qt

from shapemc import InputError
from shapemc.motion import MotionQuality
from ShapeMCLib.motion_model import add_motion_case, motion_build_task, motion_cases
from ShapeMCLib.nodes.scene import Node, remove_nodes
from ShapeMCLib.panel import controls
from ShapeMCLib.panel.remedies import ALLOW_REPEATS, ALLOW_UNUSUAL, MOTION
from ShapeMCLib.panel.section import Section
from ShapeMCLib.phase_scans import LUNG_CHOICES, SCAN_NODE_CLASSES, chosen_scans

# The texts of two combo boxes, and the value of the setting for each.
MOVING_PHASES = {"Exhale onto inhale": "exhale", "Inhale onto exhale": "inhale"}
METHODS = {"Local (recommended)": "local", "Patch-based (PIMC)": "pimc", "Classical (PCA)": "pca"}

MAX_LIST_HEIGHT_PIXELS = 75  # about four rows


class MotionModelSection(Section):
    """The list of patients with two breathing phases, and the button that builds a motion model from them."""

    title = "Build a motion model"
    remedies = MOTION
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

        method_box = self.bind("motion_method", qt.QComboBox(), "How the modes of the motion are learned.", METHODS)
        lungs_box = self.bind("motion_lungs", qt.QComboBox(), "The lungs whose motion is learned.", LUNG_CHOICES)
        self.add_row(lungs_box, label="Learn:")
        self.add_row(method_box, label="Method:")
        unusual_tooltip = "Keep patients whose lungs differ greatly from the others."
        repeats_tooltip = "Keep patients whose lungs nearly coincide, such as two breaths of one patient."
        self.add_row(
            self.bind("motion_allow_unusual", qt.QCheckBox(ALLOW_UNUSUAL), unusual_tooltip),
            self.bind("motion_allow_repeats", qt.QCheckBox(ALLOW_REPEATS), repeats_tooltip),
        )
        self._build_button = self.make_button("Build motion model", "Learn how the lungs move.", self._build)
        self._save_button = self.make_button(
            "Save motion…",
            "Save the motion model to a file.",
            lambda: controls.save_model(self.panel, self.settings.motion_model),
        )
        self.add_row(self._build_button, self._save_button)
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
        for button in (self._save_button, *self._report_buttons):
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
        add_motion_case(*chosen_scans(self.settings.inhale, self.settings.exhale), moves=self.settings.moves)
        self.settings.inhale = None
        self.settings.exhale = None

    def _remove_patient(self) -> None:
        row = self.patient_list.currentRow
        if row < 0:
            raise InputError("Click a patient in the list first.")
        remove_nodes(motion_cases()[row].node)

    def _build(self) -> None:
        options = {
            "method": self.settings.motion_method,
            "structure": self.settings.motion_lungs,
            "allow_unusual": self.settings.motion_allow_unusual,
            "allow_repeats": self.settings.motion_allow_repeats,
        }
        # A patient who cannot be used is left out and named, so that one bad scan does not stop the build.
        task = motion_build_task(motion_cases(), self.logic.jobs.folder, skip_bad=True, **options)
        self.panel.start(task, lambda result: self._show_result(*result))

    def _show_result(self, model_node: Node, quality: list[MotionQuality]) -> None:
        """Say which patients failed, and which need a check."""
        failures = [f"{row.case} was left out. {row.notes}" for row in quality if row.status == "skipped"]
        warnings = [f"Check {row.case}. {row.notes}" for row in quality if row.status == "check"]
        summary = f"Built {model_node.GetName()} from {len(quality) - len(failures)} patients."
        self.panel.status.show_message("\n".join([summary, *failures, *warnings]), is_error=bool(failures))
