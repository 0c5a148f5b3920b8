"""The two sections that measure one patient's motion, and that show and play the result."""

import re
from functools import partial

import qt

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.measured_motion import MEASUREMENT_ROLE, MeasuredMotionNodes, measurement_task
from ShapeMCLib.motion_samples import sample_breaths_task
from ShapeMCLib.nodes.display import is_playing
from ShapeMCLib.nodes.scene import DERIVED, Node, NodeObserver, find_nodes
from ShapeMCLib.nodes.sequences import sequence_shown_by
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.dicom import make_export_button
from ShapeMCLib.panel.remedies import MOTION, reword
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.phase_scans import (
    LUNG_CHOICES,
    SCAN_NODE_CLASSES,
    chosen_scans,
    join_phases,
    open_4d_ct_task,
    phase_names,
    shown_scan,
)
from ShapeMCLib.same_patient import require_same_patient

AUTOMATIC_PHASE_TEXT = "Find it from the tumour"
FILE_FILTER = "4D images and DICOM files (*.nrrd *.nhdr *.nii *.nii.gz *.mha *.mhd *.dcm);;All files (*)"


class MeasureSection(Section):
    """The scans of one patient, a tumour and points on them, and the button that measures their motion."""

    title = "Measure one patient"
    remedies = MOTION

    def setup(self) -> None:
        self._previous_scans: Node | None = None
        self._setup_scans()
        self._setup_drawings()
        self._measure_button = self.make_button(
            "Measure motion", "Register the phases, and follow the tumour and the points through them.", self._measure
        )
        self.add_row(self._measure_button)

    def _setup_scans(self) -> None:
        sources = {
            "From a DICOM folder, or a folder of phases…": self._open_folder,
            "From one 4D file…": self._open_file,
            "From volumes in the scene…": self._join_volumes,
        }
        self._open_buttons = [
            controls.make_menu_button(self, "Open 4D CT", "Make a sequence of one patient's phases.", sources),
            self.make_button("Sample patients", "Make synthetic patients for all sections of this tab.", self._sample),
        ]
        self.add_row(*self._open_buttons)

        self.scans_selector = self.bind_node_selector(
            "measured_scans",
            ["vtkMRMLSequenceNode", *SCAN_NODE_CLASSES],
            "The sequence of a 4D CT, or else a CT or a lung segmentation at inhale.",
        )
        self.connect(self.scans_selector, NODE_CHOSEN_SIGNAL, self._forget_previous_patient)
        self.add_row(self.scans_selector, label="4D CT, or inhale:")
        self.exhale_selector = self.bind_node_selector(
            "measured_exhale", SCAN_NODE_CLASSES, "The same patient at exhale. A 4D CT does not need it."
        )
        self.add_row(self.exhale_selector, label="Exhale:")
        tooltip = "The lungs to register. Choose one lung if the scans do not hold both."
        self.add_row(self.bind("measured_lungs", qt.QComboBox(), tooltip, LUNG_CHOICES), label="Register:")

    def _setup_drawings(self) -> None:
        self.tumour_chooser = controls.SegmentChooser(
            self, "measured_tumour", ["vtkMRMLSegmentationNode"], "Optional: the tumour, outlined on one phase."
        )
        self.add_row(self.tumour_chooser.node_selector, label="Tumour:")
        self.add_row(self.tumour_chooser.segment_box, label="Segment:")
        self.points_selector = self.bind_node_selector(
            "measured_points", ["vtkMRMLMarkupsFiducialNode"], "Optional: landmarks or clips, placed on one phase."
        )
        self.add_row(self.points_selector, label="Points:")

        self.phase_box = desktop.make_name_combo_box()
        desktop.set_tooltip(self.phase_box, "The phase on which the tumour was outlined and the points were placed.")
        self.connect(self.phase_box, "currentIndexChanged(int)", self._store_phase)
        self.add_row(self.phase_box, label="Drawn on:")

    def refresh(self) -> None:
        settings = self.settings
        first = settings.measured_scans
        self._previous_scans = first or self._previous_scans
        self.exhale_selector.enabled = first is None or not first.IsA("vtkMRMLSequenceNode")
        self.tumour_chooser.refresh()
        for button in (self._measure_button, *self._open_buttons):
            button.enabled = not self.panel.is_busy

        phases = self._phase_choices()
        first_text = "Choose a phase" if settings.measured_tumour is None else AUTOMATIC_PHASE_TEXT
        desktop.set_combo_box_items(self.phase_box, [first_text, *phases[1:]])
        self.phase_box.currentIndex = phases.index(self._drawn_on())
        self.phase_box.enabled = settings.measured_tumour is not None or settings.measured_points is not None

    def _scans(self) -> list[Node]:
        first = self.settings.measured_scans
        return [] if first is None else chosen_scans(first, self.settings.measured_exhale)

    def _phase_choices(self) -> list[str]:
        """Return the values of the setting `drawn_on`. The first is "", which lets the library choose."""
        scans = self._scans()
        return ["", *phase_names(scans)] if scans else [""]

    def _drawn_on(self) -> str:
        return self.settings.drawn_on if self.settings.drawn_on in self._phase_choices() else ""

    def _store_phase(self) -> None:
        self.settings.drawn_on = self._phase_choices()[self.phase_box.currentIndex]

    def _forget_previous_patient(self) -> None:
        """Clear the other inputs when another scan is chosen, because they belong to the last one."""
        scans = self.settings.measured_scans
        if scans is not None and self._previous_scans not in (None, scans):
            self.settings.clear_measurement_inputs()

    def _open_folder(self) -> None:
        if folder := desktop.ask_for_folder("Open the folder of a 4D CT"):
            self._open(folder)

    def _open_file(self) -> None:
        paths = desktop.ask_for_files("Open a 4D CT", FILE_FILTER)
        if len(paths) > 1:
            raise InputError("Choose one file. If each phase has a file of its own, open their folder.")
        if paths:
            self._open(paths[0])

    def _join_volumes(self) -> None:
        volumes = [node for node in find_nodes("ScalarVolume") if _is_single_scan(node)]
        volumes.sort(key=_numeric_order)
        instruction = "Select all phases of one patient, with Shift or Ctrl. They are played in the order of this list."
        if rows := desktop.ask_for_items("Make a 4D CT", instruction, [volume.GetName() for volume in volumes]):
            with desktop.wait_cursor():
                self._show_4d_ct(join_phases([volumes[row] for row in rows]), ())

    def _sample(self) -> None:
        message = "Made synthetic patients, and chose them in each section of this tab. Press Measure motion."
        self.panel.start(sample_breaths_task(), lambda _: self.panel.status.show_message(message))

    def _open(self, path: str) -> None:
        self.panel.start(open_4d_ct_task(path), lambda result: self._show_4d_ct(*result))

    def _show_4d_ct(self, sequence: Node, notes: tuple[str, ...]) -> None:
        self.settings.measured_scans = sequence
        self.settings.clear_measurement_inputs()
        views.show(scan=shown_scan(sequence))
        summary = f"The 4D CT has these phases: {', '.join(phase_names([sequence]))}."
        self.panel.status.show_message(" ".join([summary, *notes]))

    def _measure(self) -> None:
        scans = self._scans()
        if not scans:
            raise InputError("Choose a 4D CT, or the scans at inhale and at exhale.")
        is_sequence = scans[0].IsA("vtkMRMLSequenceNode")
        if not is_sequence and len(set(scans)) < 2:
            raise InputError(f"{scans[0].GetName()} is a single phase. Choose the same patient's scan at exhale too.")

        tumour = self.settings.measured_tumour
        points = self.settings.measured_points
        require_same_patient(tumour, scans, compare_grids=True)
        if tumour is None and points is not None and not self._drawn_on():
            raise InputError("Points do not show on which phase they were placed. Choose that phase under Drawn on.")

        task = measurement_task(
            scans[0] if is_sequence else scans,
            structure=self.settings.measured_lungs,
            tumour=tumour,
            points=points,
            drawn_on=self._drawn_on() or None,
            segment=self.tumour_chooser.segment_id,
        )
        self.panel.start(task, self._show_result)

    def _show_result(self, measurement: MeasuredMotionNodes) -> None:
        measurement.show()
        self.panel.unfold_only(MeasuredMotionSection.title)
        notes = " ".join(measurement.notes)
        self.panel.status.show_message(notes.replace("give `drawn_on`", "choose the phase under Drawn on"))


class MeasuredMotionSection(Section):
    """The figures of a measurement, its phases, its tables and its ITV. It is hidden while the scene has none."""

    title = "Measured motion"

    def setup(self) -> None:
        self._browser_observer = NodeObserver(self._show_phase)
        self.selector = self.bind_node_selector(
            "measurement", ["vtkMRMLTableNode"], "The measurement to show.", MEASUREMENT_ROLE
        )
        self.connect(self.selector, NODE_CHOSEN_SIGNAL, self._show_chosen)
        self.add_row(self.selector, label="Result:")
        self.summary_label = desktop.make_label()
        self.add_row(self.summary_label)

        self.phase_box = desktop.make_name_combo_box()
        desktop.set_tooltip(self.phase_box, "The phase at which the scan, the tumour and the points are shown.")
        self.connect(self.phase_box, "currentIndexChanged(int)", self._select_phase)
        self._play_button = self.make_button("Play phases", "Play the phases in a loop.", self._play_or_pause)
        self.add_row(self.phase_box, self._play_button, label="Phase:")

        self._table_buttons = {
            "tumour": self.make_button(
                "Tumour table", "Show the tumour's centre in each phase.", partial(self._show_table, "tumour")
            ),
            "points": self.make_button(
                "Points table", "Show each point's position in each phase.", partial(self._show_table, "points")
            ),
        }
        self._export_button = make_export_button(self, self._itv_on_its_phase, "Export ITV")
        self.add_row(*self._table_buttons.values(), self._export_button)

    @property
    def measurement(self) -> MeasuredMotionNodes:
        """The chosen measurement."""
        return MeasuredMotionNodes(self.settings.measurement)

    def refresh(self) -> None:
        self.box.visible = bool(find_nodes("Table", MEASUREMENT_ROLE))
        measurement = None if self.settings.measurement is None else self.measurement
        can_play = measurement is not None and measurement.can_play

        self.summary_label.text = "" if measurement is None else reword("\n".join(measurement.summary), MOTION)
        desktop.set_combo_box_items(self.phase_box, [] if measurement is None else measurement.phases)
        self.phase_box.enabled = can_play
        self._play_button.enabled = can_play
        for subject, button in self._table_buttons.items():
            button.enabled = measurement is not None and subject in measurement.tables
        self._export_button.enabled = measurement is not None and measurement.itv is not None and not self.panel.is_busy

        self._browser_observer.follow(None if measurement is None else measurement.browser)
        self._show_phase()

    def _show_phase(self) -> None:
        """Make the widgets follow the playback, which Slicer's toolbar can also start, stop and move."""
        if self.settings.measurement is None:
            return
        measurement = self.measurement
        self._play_button.text = "Pause phases" if is_playing(measurement.browser) else "Play phases"
        with self.panel.setting_widgets():
            self.phase_box.currentIndex = measurement.phases.index(measurement.phase)

    def _show_chosen(self) -> None:
        if self.settings.measurement is not None:
            self.measurement.show()

    def _bring_into_view(self) -> MeasuredMotionNodes:
        """Return the chosen measurement. If something else is shown in its place, show the measurement again."""
        measurement = self.measurement
        if not measurement.is_shown:
            measurement.show()
        return measurement

    def _select_phase(self) -> None:
        phase = self.phase_box.currentText
        self._bring_into_view().select_phase(phase)

    def _play_or_pause(self) -> None:
        measurement = self.measurement if is_playing(self.measurement.browser) else self._bring_into_view()
        measurement.play_or_pause()

    def _show_table(self, subject: str) -> None:
        measurement = self._bring_into_view()
        desktop.show_patient_table(measurement.tables[subject], measurement.scan)

    def _itv_on_its_phase(self) -> Node:
        measurement = self._bring_into_view()
        # DICOM contours refer to the slices of one phase, which is the one that the scan's node shows.
        measurement.select_phase(measurement.drawn_on)
        return measurement.itv


def _is_single_scan(volume: Node) -> bool:
    """Return whether a volume is the user's own, and does not show a sequence."""
    is_own = not volume.GetAttribute(DERIVED)
    return is_own and volume.GetImageData() is not None and sequence_shown_by(volume) is None


def _numeric_order(node: Node) -> list[str | int]:
    """Return a key that sorts "phase 20" before "phase 100"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", node.GetName())]
