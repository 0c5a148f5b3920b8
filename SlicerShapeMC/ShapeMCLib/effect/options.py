"""The effect's widgets. Like the module's panel, they show the state at each refresh, and run their jobs in a worker.

They keep following the strokes while another effect is active. They are hidden then, so Slicer's status bar shows the
result of each stroke.
"""

import qt
import slicer

from shapemc import InputError
from shapemc.interop import lps_to_ras
from ShapeMCLib import views
from ShapeMCLib.effect.segments import Editor, describe_structures
from ShapeMCLib.effect.sessions import CompletionSession, RepairSession
from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.context import Action, PanelContext
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.region_table import RegionTable
from ShapeMCLib.panel.remedies import ALLOW_UNUSUAL, EFFECT, Remedies, reword
from ShapeMCLib.panel.section import Section
from ShapeMCLib.panel.status import ERROR_STYLE_SHEET
from ShapeMCLib.regions import CAUTION
from ShapeMCLib.shape_model import ShapeModel

STATUS_BAR_MS = 15_000  # how long the status bar shows a result; chosen by eye
LAYOUT_DELAY_MS = 50  # Qt has given the widgets their new sizes after this time; set by trial


class EffectOptions(PanelContext):
    """Starts, follows and ends the session of one editor. Add `widget` to the effect's frame.

    Attributes:
        session: The completion or the repair that has a preview, if there is one.
        section: The buttons and the labels.
    """

    def __init__(self, editor: Editor) -> None:
        super().__init__(ShapeMCLogic())
        self.session: CompletionSession | RepairSession | None = None
        self._editor = editor
        self._is_active = False
        self._job: Job[None] | None = None
        with self.setting_widgets():
            self.section = _Widgets(self)

        self.widget = qt.QWidget()
        column = qt.QVBoxLayout(self.widget)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.section.box)
        column.addWidget(self.status.widget)
        column.addStretch(1)
        self._scroll_timer = qt.QTimer()
        self._scroll_timer.setSingleShot(True)
        self._scroll_timer.setInterval(LAYOUT_DELAY_MS)
        self._scroll_timer.connect("timeout()", self._scroll_into_view)
        self.observe_scene()

    def set_active(self, is_active: bool) -> None:
        """Note whether the user has chosen this effect, or another one."""
        self._is_active = is_active
        self.refresh()
        if is_active:
            self.logic.jobs.idle_worker()  # It loads the library while the user finds the button.
            self._scroll_timer.start()

    def run_action(self, action: Action, remedies: Remedies | None = None) -> None:
        """Do what the user asked for, and bring its result into view."""
        super().run_action(action, remedies)
        self._scroll_timer.start()

    def close(self) -> None:
        """Remove the preview and stop all work, before the widgets are destroyed."""
        super().close()
        self._scroll_timer.stop()
        self.logic.close()

    def refresh(self) -> None:
        """End a session that is out of date, fit the model to any new stroke, and show the state."""
        if slicer.mrmlScene.IsBatchProcessing():
            return
        if self.session is not None:
            self._follow_editor(self.session)

        is_in_use = self._is_active or self.session is not None
        if is_in_use != self._is_module_open:
            self._is_module_open = is_in_use
            self._idle_worker_timer.start()
        if self._is_active:
            with self.setting_widgets():
                self.model = self.load_chosen_model()
                self.section.refresh()

    def choose_model(self, node: Node) -> None:
        """Use this model. The views keep showing the patient, and not the model's mean shape."""
        set_visible(node, False)
        self.logic.settings.model = node
        self.refresh()

    def release_scene(self) -> None:
        self.end_session()
        super().release_scene()

    # The user's actions

    def start_completion(self) -> None:
        """Preview the whole structure, from now until the user applies or discards it."""
        self.end_session()
        self.session = CompletionSession(self._editor, self.require_model(), self.refresh_soon)
        self.refresh()

    def start_repair(self) -> None:
        """Search the segment for dents and leaks."""
        self.end_session()
        session = RepairSession(self._editor, self.require_model(), self.refresh_soon)
        try:
            task = session.search_task(allow_unusual=self.section.unusual_box.checked)
        except InputError:
            session.close()
            raise
        self.session = session
        self.section.unusual_box.checked = False  # The next search may be for another patient.
        self._job = self.start(task, lambda _: self._show_first_region(session))

    def apply(self) -> None:
        """Write the preview into the segments, and end the session."""
        if self.session is None:
            return
        with desktop.wait_cursor():
            outcome = self.session.apply()
        self.end_session()
        self.status.show_message(outcome.text, is_error=outcome.has_warning)

    def end_session(self) -> None:
        """Remove the preview, and stop its job. The segments stay as they are."""
        self.abandon_jobs()
        self._job = None
        self.status.clear_message()
        if self.session is not None:
            self.session.close()
            self.session = None
            slicer.util.showStatusMessage("")  # The last volume would be read as that of the next segment.
        self.refresh_soon()

    # Following the editor

    def _follow_editor(self, session: CompletionSession | RepairSession) -> None:
        reason = session.reason_to_close()
        if not reason and self._job is not None and self._job.has_failed:
            reason = "the computation was cancelled or has failed"
        if not reason and self.logic.settings.model not in (None, session.shape_model.node):
            reason = "another model was chosen"
        if reason:
            self.end_session()
            self.status.show_message(f"The preview was removed, because {reason}.")
            if not self.widget.visible:
                self._show_in_status_bar(self.status.message.text)
        elif isinstance(session, CompletionSession) and not self.is_busy:
            # A stroke that comes during a fit starts the next fit, when this refresh follows the end of that one.
            task = session.next_task()
            if task is not None:
                self._job = self.start(task, lambda _: self._report_completion(session))

    def _report_completion(self, session: CompletionSession) -> None:
        self._show_in_status_bar(" ".join(session.warnings) or session.summary)

    def _show_first_region(self, session: RepairSession) -> None:
        if session.regions:
            views.centre_slices_on(session.regions[0]["centre"])

    def _scroll_into_view(self) -> None:
        """Scroll the editor just far enough to show all options. On a small screen they begin at its lower edge."""
        area = self.widget.parentWidget()
        while area is not None and not area.inherits("QScrollArea"):
            area = area.parentWidget()
        if area is not None and self.widget.visible:
            area.ensureWidgetVisible(self.widget, 0, 0)

    def _show_in_status_bar(self, text: str) -> None:
        slicer.util.showStatusMessage(f"ShapeMC: {reword(text, EFFECT)}", STATUS_BAR_MS)


class _Widgets(Section):
    """The rows of the effect's options."""

    panel: EffectOptions
    remedies = EFFECT

    def make_box(self) -> tuple[Widget, Widget]:
        """Return a plain widget and its form, because the editor draws its own box around the options."""
        box = qt.QWidget()
        form = qt.QFormLayout()
        # Widgets that come and go are added to the column. In the form, a hidden row would leave a gap.
        self._column = qt.QVBoxLayout(box)
        self._column.setContentsMargins(0, 0, 0, 0)
        self._column.setSpacing(desktop.BOX_MARGIN_PIXELS)
        self._column.addLayout(form)
        return box, form

    def setup(self) -> None:
        self.model_chooser = controls.ModelChooser(self)
        self.summary_label = desktop.make_label()
        self.warning_label = desktop.make_label()
        self.warning_label.styleSheet = ERROR_STYLE_SHEET
        self.region_table = RegionTable(self._tick_regions, views.centre_slices_on)
        self.unusual_box = qt.QCheckBox(ALLOW_UNUSUAL)
        desktop.set_tooltip(self.unusual_box, "Let the next Find faults take a lung that lacks a lobe.")

        # The editor leaves little height. So one row holds the buttons that start a session, or those that end it.
        options = self.panel
        self._start_buttons = [
            self.make_button(
                "Complete slices",
                "Preview the whole structure from the slices that you paint. The preview follows each further stroke.",
                options.start_completion,
            ),
            self.make_button(
                "Find faults",
                "Find dents and leaks in a whole segment. For lungs, the source CT is evidence too.",
                options.start_repair,
            ),
        ]
        self.next_slice_button = self.make_button(
            "Next slice", "Go to the slice that would reduce the uncertainty most.", self._go_to_next_slice
        )
        self.discard_button = self.make_button(
            "Discard", "Remove the preview. The segment stays as it is.", options.end_session
        )
        self.apply_button = self.make_button(
            "Apply", "Change the segment as the preview shows. Masking applies, and Undo takes it back.", options.apply
        )
        buttons = [*self._start_buttons, self.next_slice_button, self.discard_button, self.apply_button]
        self._column.addLayout(desktop.make_row(*buttons))
        for widget in (self.unusual_box, self.summary_label, self.region_table.widget, self.warning_label):
            self._column.addWidget(widget)

    def refresh(self) -> None:
        session = self.panel.session
        self.model_chooser.refresh()
        for button in (*self._start_buttons, self.unusual_box):
            button.visible = session is None
        self.discard_button.visible = session is not None
        self.apply_button.visible = session is not None

        next_slice = None
        regions = []
        if isinstance(session, CompletionSession):
            next_slice = session.completion.next_slice
            summary = _summarize_completion(session)
            self.apply_button.enabled = session.is_current and session.completion.fit is not None
        elif isinstance(session, RepairSession):
            regions = session.regions or []
            summary = _summarize_repair(session)
            self.apply_button.enabled = bool(session.ticked_numbers)
        else:
            summary = _summarize_model(self.panel.model)
            self.apply_button.enabled = False

        _show_text(self.summary_label, summary)
        _show_text(self.warning_label, "" if session is None else " ".join(session.warnings))
        self.region_table.show(regions)
        self.next_slice_button.visible = isinstance(session, CompletionSession)
        self.next_slice_button.enabled = next_slice is not None

    def _go_to_next_slice(self) -> None:
        session = self.panel.session
        next_slice = session.completion.next_slice if isinstance(session, CompletionSession) else None
        if next_slice is not None:
            point, normal = lps_to_ras([next_slice.point, next_slice.normal]).tolist()
            views.show_plane(next_slice.plane, point, normal)

    def _tick_regions(self, numbers: list[int]) -> None:
        if isinstance(self.panel.session, RepairSession):
            self.panel.session.tick(numbers)
            self.panel.refresh_soon()


def _summarize_model(model: ShapeModel | None) -> str:
    if model is None:
        return "Open a model, or build one in the ShapeMC module."
    return f"The model describes the {describe_structures(model.model)}."


def _summarize_completion(session: CompletionSession) -> str:
    empty_names = session.empty_segments()
    if empty_names:
        return f"Choose Paint or Draw, and fill a whole slice of {' and '.join(empty_names)}."
    return session.summary


def _summarize_repair(session: RepairSession) -> str:
    if session.regions is None:
        return ""
    return CAUTION if session.regions else "No dent or leak was found."


def _show_text(label: Widget, text: str) -> None:
    label.text = reword(text, EFFECT)
    label.visible = bool(text)
