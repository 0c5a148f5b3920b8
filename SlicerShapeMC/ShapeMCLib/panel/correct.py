"""The sections in which the model corrects or completes one patient's segmentation.

The patient is the case that the Correct section names, together with its CT. A result is shown, and can be accepted
or exported, only while that case and that CT are the ones from which it was made.
"""

from collections.abc import Callable

import qt

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.cases import opening_task
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.marking import Markup, add_markup, available_markups, used_markups
from ShapeMCLib.nodes.images import is_ct, is_scan, scan_of
from ShapeMCLib.nodes.scene import Node, is_in_scene
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.context import PanelContext
from ShapeMCLib.panel.dicom import make_export_button
from ShapeMCLib.panel.region_table import RegionTable
from ShapeMCLib.panel.remedies import ALLOW_UNUSUAL, CORRECT, reword
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.reviewing import Review, correction_task, fit_task

CASE_NODE_CLASSES = (
    "vtkMRMLSegmentationNode",
    "vtkMRMLScalarVolumeNode",
    "vtkMRMLModelNode",
    "vtkMRMLMarkupsFiducialNode",
    "vtkMRMLMarkupsCurveNode",
)
CONTOUR_FILE_FILTER = "DICOM files (*.dcm);;All files (*)"
MARKUP_LIST_HEIGHT_PIXELS = 64  # three rows
LABELS_WIDTH_PIXELS = 100  # three labels of two digits


class CorrectSection(Section):
    """Corrects a segmentation, or fits the model to it. The result is a `Review`, which the user can accept."""

    title = "Correct"
    remedies = CORRECT

    def setup(self) -> None:
        self._last_correction: Review | None = None  # Only this object can apply other regions.
        self._model_chooser = controls.ModelChooser(self)
        self._setup_case()
        self._correct_button = self.make_button(
            "Find faults",
            "Find dents and leaks, which are regions where the shape is implausible, or where the CT contradicts it.",
            self._find_faults,
        )
        self._fit_button = self.make_button(
            "Fit", "Predict the whole structure from a scan that cuts it off, or from a few painted slices.", self._fit
        )
        self.add_row(self._correct_button, self._fit_button)
        self._setup_result()

    def _setup_case(self) -> None:
        self.case_chooser = controls.SegmentChooser(
            self,
            "patient",
            CASE_NODE_CLASSES,
            tooltip="A segmentation, a label map, a CT, a surface or points. It is never changed.",
            no_segment_text="What the model describes",
        )
        self.connect(
            self.case_chooser.node_selector, NODE_CHOSEN_SIGNAL, lambda: self._choose_case(self.settings.patient)
        )
        self._load_button = controls.make_menu_button(
            self,
            "Load",
            "Load a patient's contours together with their CT. In a CT without contours, the lungs are segmented.",
            {"DICOM folder…": self._load_folder, "RTSTRUCT or SEG file…": self._load_file},
        )
        self.add_row(self.case_chooser.node_selector, self._load_button, label="Case:")
        self.labels_field = self.bind("patient_labels", qt.QLineEdit(), controls.LABELS_TOOLTIP)
        self.labels_field.placeholderText = "Labels"
        self.labels_field.maximumWidth = LABELS_WIDTH_PIXELS
        self.add_row(self.case_chooser.segment_box, self.labels_field, label="Segment:")

        self.scan_selector = self.make_node_selector(
            ["vtkMRMLScalarVolumeNode"], "This patient's CT. It is the evidence for a correction of the lungs."
        )
        self.connect(self.scan_selector, NODE_CHOSEN_SIGNAL, self._choose_scan)
        tooltip = "Take a lung that does not look whole, as after a lobectomy. It holds for this case only."
        self.unusual_box = self.bind("patient_is_unusual", qt.QCheckBox(ALLOW_UNUSUAL), tooltip)
        self.add_row(self.scan_selector, self.unusual_box, label="CT:")

    def _setup_result(self) -> None:
        self.table = RegionTable(
            on_ticks=lambda numbers: self.panel.run_action(lambda: self._apply_regions(numbers)),
            on_select=lambda centre: self.panel.run_action(lambda: self._move_to(centre)),
        )
        self.form.addRow(self.table.widget)

        self.preview_box = qt.QCheckBox("Preview")
        desktop.set_tooltip(self.preview_box, "Show the result that Accept would keep.")
        self.connect(self.preview_box, "toggled(bool)", self._toggle_preview)
        self.accept_button = self.make_button("Accept", "Keep the result in a new segmentation.", self._accept)
        self.export_button = make_export_button(self, lambda: self._require_review().accept())
        self.add_row(self.preview_box, self.accept_button, self.export_button)

        # The summary comes last, so that a long one does not push the buttons out of view.
        self._next_slice_button = self.make_button(
            "Go to the next slice",
            "Move the views to the slice whose outline would reduce the uncertainty most.",
            lambda: self._move_to(self._require_review().next_slice),
        )
        self.form.addRow(self._next_slice_button)
        self.summary_label = desktop.make_label()
        self.form.addRow(self.summary_label)

    def refresh(self) -> None:
        self._model_chooser.refresh()
        self.case_chooser.refresh()
        case = self.settings.patient
        self.scan_selector.setCurrentNode(chosen_scan(self.panel))
        self.scan_selector.enabled = case is not None and not is_ct(case)
        for widget in (self._load_button, self._correct_button, self._fit_button, self.table.widget):
            widget.enabled = not self.panel.is_busy

        last = self._last_correction
        if last is not None and (last.node is not self.settings.review or last.accepted is not None):
            self._last_correction = None  # This frees its memory.
        self._refresh_result(current_review(self.panel))

    def _refresh_result(self, review: Review | None) -> None:
        is_idle = not self.panel.is_busy
        self.refresh_when_modified(None if review is None else review.node)
        self.table.show([] if review is None else review.regions)
        self.summary_label.text = "" if review is None else reword(review.summary, CORRECT)
        self.summary_label.visible = review is not None
        self._next_slice_button.visible = review is not None and review.next_slice is not None
        self.preview_box.enabled = review is not None
        self.preview_box.checked = review is not None and review.is_previewed
        self.accept_button.enabled = is_idle and review is not None and review.accepted is None
        has_accepted_segments = review is not None and review.accepted is not None and review.figures["voxels"]
        self.export_button.enabled = is_idle and has_accepted_segments

    # Choosing the patient

    def _show_case(self) -> None:
        """Show the result of the chosen case, or else the case itself."""
        case = self.settings.patient
        review = current_review(self.panel)
        if review is not None:
            review.show()
        elif case is not None:
            views.show(case, scan=views.patient_scan(case))
        self.panel.refresh_soon()

    def _choose_scan(self) -> None:
        """Assign the case to the chosen CT. If none is chosen, it belongs to its own scan again."""
        case = self.settings.patient
        scan = self.scan_selector.currentNode()
        if scan is not None and not is_scan(scan):
            self.panel.refresh_soon()
            raise InputError(f"{scan.GetName()} is a label map. Choose the patient's CT.")
        views.assign_to_scan(case, scan or scan_of(case))
        self._show_case()

    def _load_folder(self) -> None:
        folder = desktop.ask_for_folder("Choose the DICOM folder of one patient")
        if folder:
            self.panel.start(opening_task(folder), self._choose_case)

    def _load_file(self) -> None:
        path = desktop.ask_for_file("Choose the contours of one patient", CONTOUR_FILE_FILTER)
        if path:
            self.panel.start(opening_task(path), self._choose_case)

    def _choose_case(self, case: Node | None) -> None:
        self.settings.patient = case
        self.settings.clear_patient_inputs()
        self._show_case()

    # Making a result

    def _find_faults(self) -> None:
        start_review(self.panel, self._task_for_case(correction_task), self._keep_correction)

    def _keep_correction(self, review: Review) -> None:
        self._last_correction = review

    def _fit(self) -> None:
        start_review(self.panel, self._task_for_case(fit_task))

    def _task_for_case(self, make_task: Callable[..., Task[Review]]) -> Task[Review]:
        return make_task(
            self.panel.require_model(),
            require_case(self.panel),
            self.case_chooser.segment_id,
            labels=controls.parse_labels(self.settings.patient_labels),
            allow_unusual=self.settings.patient_is_unusual,
        )

    # Reviewing the result

    def _require_review(self) -> Review:
        review = current_review(self.panel)
        if review is None:
            self.panel.refresh_soon()
            raise InputError("The chosen case has no result. Press Find faults or Fit.")
        return review

    def _apply_regions(self, numbers: list[int]) -> None:
        """Make the result hold exactly these regions. If that fails, the refresh restores the ticks."""
        self.panel.refresh_soon()
        review = self._last_correction
        if review is None or review.node is not self._require_review().node:
            raise InputError("To choose other regions for this result, press Find faults again.")
        self.panel.status.clear_message()
        with desktop.wait_cursor():
            review.apply(numbers)

    def _move_to(self, point: list[float]) -> None:
        self._require_review().show(keep_views=True)
        views.centre_slices_on(point)

    def _toggle_preview(self) -> None:
        self._require_review().preview(self.preview_box.checked)

    def _accept(self) -> None:
        node = self._require_review().accept()
        self.panel.status.show_message(f"Added {node.GetName()}. The original is unchanged.")
        self.panel.refresh()


class MarkupsSection(Section):
    """Fits the model to the points and curves that the user draws on the chosen CT."""

    title = "Fit to points and curves"
    remedies = CORRECT
    collapsed = True

    def setup(self) -> None:
        self._listed_nodes: list[Node] = []
        points_button = self.make_button(
            "Click points",
            "In the slice views, click on the boundary of the structure. Right-click to stop.",
            lambda: self._draw(is_curve=False),
        )
        curve_button = self.make_button(
            "Draw curve",
            "In one slice, click along the whole boundary of the structure. Right-click to stop.",
            lambda: self._draw(is_curve=True),
        )
        self._fit_button = self.make_button("Fit to ticked", "Fit the model to all that is ticked below.", self._fit)
        self.add_row(points_button, curve_button, self._fit_button)

        self.list = qt.QListWidget()
        self.list.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        self.list.setFixedHeight(MARKUP_LIST_HEIGHT_PIXELS)
        desktop.set_tooltip(self.list, "The point lists and curves of the scene, except those of other patients.")
        self.connect(self.list, "itemChanged(QListWidgetItem*)", self._store_ticks)
        self.form.addRow(self.list)

    def refresh(self) -> None:
        self._fit_button.enabled = not self.panel.is_busy
        scan = chosen_scan(self.panel)
        nodes = [] if scan is None else available_markups(scan)
        if nodes != self._listed_nodes:
            self._listed_nodes = nodes
            self.list.clear()
            self.list.addItems([node.GetName() for node in nodes])
        for row, node in enumerate(nodes):
            self.list.item(row).setText(node.GetName())
            self.list.item(row).setCheckState(qt.Qt.Checked if Markup(node).drawn_on is scan else qt.Qt.Unchecked)

    def _require_scan(self) -> Node:
        scan = chosen_scan(self.panel)
        if scan is None:
            raise InputError("Choose the patient's CT as the Case first.")
        return scan

    def _draw(self, *, is_curve: bool) -> None:
        scan = self._require_scan()
        node = add_markup(scan, is_curve=is_curve)
        self._show_markups(scan)
        desktop.start_placing_points(node)

    def _store_ticks(self) -> None:
        scan = self._require_scan()
        for row, node in enumerate(self._listed_nodes):
            Markup(node).drawn_on = scan if self.list.item(row).checkState() == qt.Qt.Checked else None
        self._show_markups(scan)

    def _show_markups(self, scan: Node) -> None:
        """Show the ticked markups, together with the last fit, which tells where more are needed."""
        review = current_review(self.panel)
        outline = None if review is None else review.node
        views.show(*used_markups(scan), outline, scan=scan, keep_views=True)

    def _fit(self) -> None:
        scan = self._require_scan()
        nodes = used_markups(scan)
        if not nodes:
            raise InputError("Nothing is ticked. Click points or draw curves on the boundary of the structure first.")
        desktop.stop_placing_points()
        start_review(self.panel, fit_task(self.panel.require_model(), nodes, reference=scan))


def require_case(panel: PanelContext) -> Node:
    """Return the case that the panel names."""
    if panel.logic.settings.patient is None:
        raise InputError("Choose the case to work on.")
    return panel.logic.settings.patient


def chosen_scan(panel: PanelContext) -> Node | None:
    """Return the CT that the panel names."""
    case = panel.logic.settings.patient
    scan = None if case is None else views.patient_scan(case)
    return scan if is_scan(scan) else None


def current_review(panel: PanelContext) -> Review | None:
    """Return the last result, if it is one of the case and the CT that the panel names."""
    settings = panel.logic.settings
    if settings.review is None or settings.patient is None:
        return None
    review = Review(settings.review)
    return review if review.belongs_to(settings.patient) else None


def start_review(panel: PanelContext, task: Task[Review], then: Callable[[Review], object] = lambda _: None) -> None:
    """Start a correction or a fit. Its result replaces the last one, of which only what was accepted is kept."""
    previous_node = panel.logic.settings.review

    def replace_previous(review: Review) -> None:
        then(review)
        if is_in_scene(previous_node):
            Review(previous_node).discard()
        panel.refresh()

    panel.start(task, replace_previous)
