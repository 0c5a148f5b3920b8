"""The Cases section, in which the user adds cases, looks at them, and edits their segmentations."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import qt

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.cases import (
    SceneCase,
    add_cases,
    can_preview,
    preview_task,
    remove_case,
    sample_cases_task,
    scene_cases,
    segmentation_task,
    usable_nodes,
)
from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.files import FILE_ENDINGS
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.remedies import BUILD, reword
from ShapeMCLib.panel.section import Section
from ShapeMCLib.shape_model import format_volume

SAMPLE_CASE_COUNT = 6

COLUMN_TITLES = ("Case", "State", "Fit (mm)", "Notes")
STRETCHED_COLUMNS = ("Case", "Notes")  # These share the width that the others leave.
ROW_HEIGHT_PIXELS = 22
TABLE_HEIGHT_PIXELS = 160  # the titles and six rows

# The state that the table shows for each `Quality.status`.
STATE_BY_STATUS = {"ok": "Good", "check": "Check", "skipped": "Failed"}

# Backgrounds as red, green, blue and opacity, from 0 to 255. They are translucent, to suit light and dark styles.
BACKGROUND_BY_STATE = {"Check": (255, 190, 0, 70), "Failed": (230, 50, 30, 80)}


class CasesSection(Section):
    """The buttons that add cases, the table of cases, and the buttons that act on the selected case."""

    title = "Cases"
    remedies = BUILD

    def setup(self) -> None:
        self._preview_job: Job[Any] | None = None
        self._setup_adding()
        self._setup_table()

    def _setup_adding(self) -> None:
        self.node_selector = self.make_node_selector(list(FILE_ENDINGS), "A volume, a segmentation or a model.")
        self.node_selector.noneEnabled = False
        self.add_row(
            self.node_selector,
            self.make_button("Add", "Add the chosen volume, segmentation or model as a case.", self._add_chosen_node),
            self.make_button("Add all", "Add all volumes, segmentations and models of the scene.", self._add_all_nodes),
        )
        self._samples_button = self.make_button(
            "Sample cases", "Add six synthetic chest CTs, with which you can try the module.", self._make_samples
        )
        self.add_row(
            self.make_button("Add files…", "Add CTs, label maps or meshes without loading them.", self._add_files),
            self.make_button("Add folder…", "Add the files and DICOM series in a folder.", self._add_folder),
            self._samples_button,
        )

    def _setup_table(self) -> None:
        self.table = CaseTable()
        self.connect(self.table.widget, "cellChanged(int,int)", self._store_ticks)
        self.connect(self.table.widget, "itemSelectionChanged()", self._show_selected_case)
        self.connect(self.table.widget, "cellClicked(int,int)", self._show_selected_case)
        self.add_row(self.table.widget)

        # The column for the notes is narrow, so this label repeats those of the selected case, with its volume.
        self.notes_label = desktop.make_label()
        self.add_row(self.notes_label)

        self._edit_button = self.make_button(
            "Mend segmentation",
            "Open the case's segmentation in Segment Editor. Later builds use the edited segmentation.",
            self._edit_selected_case,
        )
        self._remove_button = self.make_button(
            "Remove case", "Remove the case from the table. Its data is not deleted.", self._remove_selected_case
        )
        self.add_row(self._edit_button, self._remove_button)

    def refresh(self) -> None:
        self.table.show(scene_cases())
        case = self.table.selected_case
        notes = "" if case is None else _case_details(case)
        self.notes_label.text = notes
        self.notes_label.visible = bool(notes)
        self._samples_button.enabled = not self.panel.is_busy
        self._edit_button.enabled = case is not None and not self.panel.is_busy
        self._remove_button.enabled = case is not None

    # Adding cases

    def _add_chosen_node(self) -> None:
        node = self.node_selector.currentNode()
        if node is None:
            raise InputError("The scene has nothing to add. Load a CT first, or add files.")
        self._add_cases([node])

    def _add_all_nodes(self) -> None:
        self._add_cases(usable_nodes())

    def _add_files(self) -> None:
        paths = desktop.ask_for_files("Add cases")
        if paths:
            self._add_cases(paths)

    def _add_folder(self) -> None:
        folder = desktop.ask_for_folder("Add a folder of cases")
        if folder:
            self._add_cases([folder])

    def _add_cases(self, nodes_or_paths: Sequence[Node | str]) -> None:
        """Add the cases, and say how many of them are new."""
        count_before = len(scene_cases())
        _, notes = add_cases(nodes_or_paths)
        new_count = len(scene_cases()) - count_before
        noun = "case" if new_count == 1 else "cases"
        self.panel.status.show_message(" ".join([f"Added {new_count} {noun}.", *notes]))
        self.panel.refresh_soon()

    def _make_samples(self) -> None:
        self.panel.start(sample_cases_task(SAMPLE_CASE_COUNT), lambda cases: _show_case(cases[0]))

    # Acting on the table

    def _store_ticks(self) -> None:
        for case, is_ticked in self.table.ticks().items():
            case.included = is_ticked
        self.panel.refresh_soon()

    def _show_selected_case(self) -> None:
        """Show the selected case. If it is a file, load it in the background, and then show the selection again."""
        self.panel.refresh_soon()
        case = self.table.selected_case
        if case is None:
            return
        _show_case(case)

        # One file is loaded at a time. If the user selects another case meanwhile, the second call loads that one.
        is_loading = self._preview_job is not None and not self._preview_job.is_finished
        if can_preview(case) and not is_loading:
            self._preview_job = self.panel.start(preview_task(case), lambda _: self._show_selected_case())

    def _edit_selected_case(self) -> None:
        """Open the case in Segment Editor. If it has no segmentation node, make one first."""
        case = self.table.selected_case
        if case is None:
            return
        if case.segmentation is None:
            self.panel.start(segmentation_task(case), lambda _: _open_in_segment_editor(case))
        else:
            _open_in_segment_editor(case)

    def _remove_selected_case(self) -> None:
        case = self.table.selected_case
        if case is not None:
            set_visible(case.fit, False)
            remove_case(case)


def _show_case(case: SceneCase) -> None:
    """Show only this case: its scan, its segmentation or surface, and the surface that a build fitted to it."""
    drawn_source = None if case.source is case.scan else case.source
    views.show(case.fit, case.edited_segmentation or drawn_source, scan=case.scan)


def _open_in_segment_editor(case: SceneCase) -> None:
    _show_case(case)
    desktop.open_segment_editor(case.segmentation, case.scan)


class _TableRow(NamedTuple):
    """All that the table shows of one case."""

    is_ticked: bool
    state: str
    texts: tuple[str, ...]  # one for each column


class CaseTable:
    """A table with one row for each case. The first column has a check box, which includes the case in builds."""

    def __init__(self) -> None:
        self._cases: list[SceneCase] = []
        self._rows: list[_TableRow] = []
        self.widget = qt.QTableWidget()
        self.widget.setColumnCount(len(COLUMN_TITLES))
        self.widget.setHorizontalHeaderLabels(list(COLUMN_TITLES))
        self.widget.setSelectionBehavior(qt.QAbstractItemView.SelectRows)
        self.widget.setSelectionMode(qt.QAbstractItemView.SingleSelection)
        self.widget.setEditTriggers(qt.QAbstractItemView.NoEditTriggers)
        self.widget.verticalHeader().visible = False
        self.widget.verticalHeader().defaultSectionSize = ROW_HEIGHT_PIXELS
        for column, title in enumerate(COLUMN_TITLES):
            mode = qt.QHeaderView.Stretch if title in STRETCHED_COLUMNS else qt.QHeaderView.ResizeToContents
            self.widget.horizontalHeader().setSectionResizeMode(column, mode)
        self.widget.setTextElideMode(qt.Qt.ElideMiddle)  # The names of cases often differ only at their end.
        self.widget.wordWrap = False
        self.widget.setFixedHeight(TABLE_HEIGHT_PIXELS)

    @property
    def selected_case(self) -> SceneCase | None:
        index = self.widget.currentRow()
        return self._cases[index] if 0 <= index < len(self._cases) else None

    def ticks(self) -> dict[SceneCase, bool]:
        """Return whether each case's check box is ticked."""
        ticks = {}
        for index, case in enumerate(self._cases):
            ticks[case] = self.widget.item(index, 0).checkState() == qt.Qt.Checked
        return ticks

    def show(self, cases: list[SceneCase]) -> None:
        """List the cases in this order. The selected case stays selected."""
        rows = [_table_row(case) for case in cases]
        has_same_order = cases == self._cases
        if has_same_order and rows == self._rows:
            return
        selected_case = self.selected_case
        self._cases = cases
        self._rows = rows

        self.widget.setRowCount(len(rows))
        for index, row in enumerate(rows):
            self._fill_row(index, row)

        if selected_case in cases:
            self.widget.setCurrentCell(cases.index(selected_case), 0)
        else:
            self.widget.setCurrentCell(-1, -1)
        if not has_same_order:
            self.widget.scrollToTop()  # A build puts the worst cases at the top.

    def _fill_row(self, index: int, row: _TableRow) -> None:
        for column, text in enumerate(row.texts):
            item = qt.QTableWidgetItem(text)
            desktop.set_tooltip(item, escape(text))
            if row.state in BACKGROUND_BY_STATE:
                item.setBackground(qt.QBrush(qt.QColor(*BACKGROUND_BY_STATE[row.state])))
            if column == 0:
                item.setCheckState(qt.Qt.Checked if row.is_ticked else qt.Qt.Unchecked)
            self.widget.setItem(index, column, item)


def _table_row(case: SceneCase) -> _TableRow:
    """Return the row for a case, with the measures from the last build that used it."""
    quality = case.quality
    state = STATE_BY_STATUS.get(quality.get("status"), "New") if case.included else "Left out"
    fit_mm = _format_measure(quality.get("model_to_case_mean_mm"))
    return _TableRow(case.included, state, texts=(case.name, state, fit_mm, _case_notes(case)))


def _format_measure(value: float | None) -> str:
    """Return the value with two decimals, or with two significant digits if that is more precise."""
    if value is None:
        return ""
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _case_details(case: SceneCase) -> str:
    """Return the whole name of a case, with its volume and its notes."""
    litres = case.quality.get("volume_l")
    details = ["" if litres is None else format_volume(litres), _case_notes(case)]
    return f"{case.name}: " + "; ".join(detail for detail in details if detail) if any(details) else case.name


def _case_notes(case: SceneCase) -> str:
    """Return the last build's notes on the case, and the name of any segmentation that replaces its source."""
    notes = []
    if case.quality.get("notes"):
        notes.append(reword(case.quality["notes"], BUILD))
    if case.edited_segmentation is not None:
        notes.append(f"uses {case.edited_segmentation.GetName()}")
    return "; ".join(notes)
