"""The sections that compare groups: the variables of a study, and its result."""

from collections.abc import Callable, Sequence
from functools import partial

import qt

from shapemc import InputError
from ShapeMCLib import covariates
from ShapeMCLib.cases import SceneCase
from ShapeMCLib.nodes.scene import find_nodes
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.studies import STUDY_ROLE, SceneStudy, StudyNodes, save_study_files, study_task
from ShapeMCLib.study_inputs import cases_of_model, missing_cases_error, unticked_cases

NOT_PAIRED = "Not paired"
NO_ADJUSTMENT = "Nothing"

TABLE_FILTER = "Tables (*.csv *.tsv *.txt)"
STUDY_FORMATS = {".zip": "Zip files"}

# For each table of a study: the text and the tooltip of its button.
TABLE_BUTTONS = {
    "regions": ("Regions", "Show the significant regions, each with its effect, its 95% interval and its p-value."),
    "anova": ("Tests", "Show the analysis of variance of shape and of size."),
    "sizes": ("Sizes", "Show the size of each case."),
}


class GroupsSection(Section):
    """The table of variables, the role of its columns, and the button that starts the comparison."""

    title = "Compare groups"

    def setup(self) -> None:
        self.model_chooser = controls.ModelChooser(self)
        self._setup_table()

        self.test_box = self._make_column_box("study_by", "The groups to compare, or a number such as age.")
        self.add_row(self.test_box, label="Test:")
        self.adjust_chooser = ColumnChooser(self, self._store_adjustment)
        desktop.set_tooltip(self.adjust_chooser.button, "Other variables that may explain a difference, such as age.")
        self.add_row(self.adjust_chooser.button, label="Adjust for:")
        tooltip = "If a patient has several cases, such as before and after, the column that names the patient."
        self.paired_box = self._make_column_box("study_paired", tooltip)
        self.add_row(self.paired_box, label="Paired by:")

        tooltip = "Without this, all cases are scaled to one size, and size is tested by itself."
        self.size_box = self.bind("study_keeps_size", qt.QCheckBox("Count size as a difference"), tooltip)
        tooltip = "Test whether and where the shape differs. Cases that are unticked in the Build tab are left out."
        self._compare_button = self.make_button("Compare", tooltip, self._compare)
        self.add_row(self.size_box, self._compare_button)

    def _setup_table(self) -> None:
        tooltip = "A table with a column named case, and a column for each variable."
        self.table_selector = self.bind_node_selector("covariates", ["vtkMRMLTableNode"], tooltip)
        self._edit_button = self.make_button("Edit", "Show the table, to type or paste values.", self._edit_table)
        self.add_row(self.table_selector, self._edit_button, label="Table:")
        self.add_row(
            self.make_button("New table", "Make a table with the names of the cases, to fill in.", self._new_table),
            self.make_button("Load CSV…", "Load a table that has a column named case.", self._load_table),
            label=" ",
        )

    def _make_column_box(self, setting: str, tooltip: str) -> Widget:
        box = desktop.make_name_combo_box()
        desktop.set_tooltip(box, tooltip)
        self.connect(box, "currentIndexChanged(int)", lambda: setattr(self.settings, setting, box.currentText))
        return box

    def refresh(self) -> None:
        self.model_chooser.refresh()
        table = self.settings.covariates
        self.refresh_when_modified(table)
        covariates.clean_pasted_cells(table)
        self._edit_button.enabled = table is not None
        self._compare_button.enabled = not self.panel.is_busy

        # A column has one role, so each control offers the columns that the earlier ones have left.
        columns = covariates.variable_names(table)
        desktop.show_choices(self.test_box, columns, self.settings.study_by)
        columns = [column for column in columns if column != self.test_box.currentText]
        desktop.show_choices(self.paired_box, [NOT_PAIRED, *columns], self.settings.study_paired)
        columns = [column for column in columns if column != self.paired_box.currentText]
        self.adjust_chooser.show(columns, self.settings.study_adjust)

    def _store_adjustment(self) -> None:
        self.settings.study_adjust = self.adjust_chooser.chosen

    # The table

    def _model_cases(self) -> dict[str, SceneCase]:
        model = self.panel.require_model().node
        cases = cases_of_model(model)
        if not cases:
            raise missing_cases_error(model)
        return cases

    def _new_table(self) -> None:
        self.settings.covariates = covariates.add_new_table(self._model_cases())
        self._edit_table()

    def _load_table(self) -> None:
        case_names = [] if self.panel.model is None else cases_of_model(self.panel.model.node)
        path = desktop.ask_for_file("Load a table of variables", TABLE_FILTER)
        if path:
            self.settings.covariates = covariates.load_table(path, case_names)
            desktop.show_table(self.settings.covariates)
            self.panel.status.show_message("The table is a copy. If you change the file, load it again.")

    def _edit_table(self) -> None:
        desktop.show_table(self.settings.covariates)
        self.panel.status.show_message(
            "Type or paste the values into the table. Columns that stay empty are not used. "
            "To rename a column, double-click its name."
        )

    # The comparison

    def _compare(self) -> None:
        model = self.panel.require_model().node
        table = self.settings.covariates
        if table is None:
            raise InputError("There is no table of variables yet. Press New table or Load CSV.")
        if not self.test_box.currentText:
            raise InputError(f"{table.GetName()} has no variable yet. Press Edit, and fill in a column such as group.")

        paired = self.paired_box.currentText
        task = study_task(
            model,
            table,
            self.logic.jobs.folder,
            by=self.test_box.currentText,
            adjust=self.adjust_chooser.chosen,
            paired=None if paired == NOT_PAIRED else paired,
            size="keep" if self.settings.study_keeps_size else "remove",
            exclude=unticked_cases(model),
        )
        self.panel.start(task, self._show_result)

    def _show_result(self, _: StudyNodes) -> None:
        """Make room for the result, which is in the section below this one and in the 3D view."""
        self.panel.unfold_only(StudySection.title)
        desktop.show_large_3d_view()


class ColumnChooser:
    """A button whose menu lets the user tick any number of columns. Add `button` to a section."""

    def __init__(self, section: Section, on_change: Callable[[], object]) -> None:
        self.button = desktop.make_button(NO_ADJUSTMENT, "")
        self.button.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        self.actions: dict[str, Widget] = {}
        self._menu = qt.QMenu(self.button)
        self.button.setMenu(self._menu)
        section.connect(self._menu, "triggered(QAction*)", on_change)

    @property
    def chosen(self) -> list[str]:
        """The ticked columns."""
        return [column for column, action in self.actions.items() if action.checked]

    def show(self, columns: Sequence[str], chosen: Sequence[str]) -> None:
        """Offer the columns, and tick those that are chosen."""
        if list(self.actions) != list(columns):
            self._menu.clear()
            self.actions = {column: self._menu.addAction(_without_shortcut(column)) for column in columns}
        for column, action in self.actions.items():
            action.checkable = True
            action.checked = column in chosen
        self.button.text = _without_shortcut(", ".join(self.chosen)) or NO_ADJUSTMENT
        self.button.enabled = bool(columns)


def _without_shortcut(text: str) -> str:
    """Return the text for a button or a menu, in which Qt would take a single & as the mark of a shortcut."""
    return text.replace("&", "&&")


class StudySection(Section):
    """The result of a comparison: its summary, its map and mean shapes, its tables and its files."""

    title = "Result of the comparison"

    def setup(self) -> None:
        tooltip = "The comparisons in the scene."
        self.study_selector = self.bind_node_selector("study", ["vtkMRMLModelNode"], tooltip, STUDY_ROLE)
        self.connect(self.study_selector, NODE_CHOSEN_SIGNAL, self._show_chosen_study)
        self.add_row(self.study_selector, label="Study:")

        self.notice = controls.OutdatedNotice(self, "Press Compare again.")
        self.summary_label = desktop.make_label()
        self.summary_label.setTextInteractionFlags(qt.Qt.TextSelectableByMouse)
        self.add_row(self.summary_label)

        self.view_box = desktop.make_name_combo_box()
        self.connect(self.view_box, "currentIndexChanged(int)", self._show_view)
        show_button = self.make_button("Show", "Show the chosen map or mean shape.", self._show_view)
        self.add_row(self.view_box, show_button)
        self.caption_label = desktop.make_label()
        self.add_row(self.caption_label)

        self._table_buttons = {
            key: self.make_button(text, tooltip, partial(self._show_table, key))
            for key, (text, tooltip) in TABLE_BUTTONS.items()
        }
        tooltip = "Save one zip file with the report, the tables, the figures, the map and the mean shapes."
        save_button = self.make_button("Save files…", tooltip, self._save_files)
        self.add_row(*self._table_buttons.values(), save_button)
        report_buttons = controls.make_report_buttons(self, "study", lambda: self.settings.study)
        self.add_row(*report_buttons)
        self._result_widgets = [self.view_box, show_button, save_button, *report_buttons]

    def refresh(self) -> None:
        node = self.settings.study
        study = None if node is None else SceneStudy(node)
        self.refresh_when_modified(node)
        self.box.visible = bool(find_nodes("Model", STUDY_ROLE))
        is_outdated = self.notice.refresh(node)
        self.summary_label.enabled = not is_outdated
        for widget in self._result_widgets:
            widget.enabled = study is not None
        for key, button in self._table_buttons.items():
            button.enabled = study is not None and key in study.tables

        desktop.show_choices(self.view_box, study.view_names if study else [], study.view if study else "")
        self.summary_label.text = "\n".join(study.summary) if study else ""
        self.caption_label.text = study.caption if study else ""
        for label in (self.summary_label, self.caption_label):
            label.visible = bool(label.text)

    def _show_chosen_study(self) -> None:
        if self.settings.study is not None:
            desktop.show_large_3d_view()
            SceneStudy(self.settings.study).show()

    def _show_view(self) -> None:
        desktop.show_large_3d_view()
        SceneStudy(self.settings.study).show(self.view_box.currentText)

    def _show_table(self, key: str) -> None:
        desktop.show_table(SceneStudy(self.settings.study).tables[key])

    def _save_files(self) -> None:
        controls.ask_and_save(self.panel, self.settings.study, STUDY_FORMATS, save_study_files)
