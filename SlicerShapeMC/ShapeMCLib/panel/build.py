"""The Build section and the Evaluate section. Both learn from the ticked cases, with the settings under Build."""

from typing import Any

import qt

from shapemc import InputError, Quality
from shapemc.interop import POINT_LIMITS
from shapemc.report.charts import METHOD_STYLES
from ShapeMCLib.building import build_task
from ShapeMCLib.cases import cases_by_name, included_cases
from ShapeMCLib.evaluating import Comparison, evaluation_task
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.remedies import ALLOW_REPEATS, ALLOW_UNUSUAL, BUILD, reword
from ShapeMCLib.panel.section import Section
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ShapeModel

# The texts of two combo boxes, and the library's value for each.
STRUCTURES = {"Right lung": "right-lung", "Left lung": "left-lung", "Both lungs": "lungs", "The only segment": None}
METHODS = {"Local (recommended)": "local", "Patch-based (PIMC)": "pimc", "Classical (PCA)": "pca", "FEM-PCA": "fem"}

# The limits and steps of the spin boxes. They were set by trial during development.
MAX_RANK = 2000
POINT_COUNT_STEP = 500
MAX_PART_COUNT = 100
SPARSITY_STEP = 0.05
MAX_SEED = 10**6

METHODS_PER_ROW = 3  # as many check boxes as fit into the width of the panel

SETTING_TOOLTIPS = {
    "structure": (
        "The structure to model. Lungs in CTs are segmented automatically. "
        "For another organ, type the name of its segment."
    ),
    "labels": controls.LABELS_TOOLTIP,
    "method": (
        "How the variation is learned. Local works best with few cases. "
        "Classical needs many cases, and gives at most one mode fewer than there are cases."
    ),
    "rank": (
        "The largest number of modes that the model keeps. "
        "More modes fit new patients more closely, and make the file larger."
    ),
    "points": "The number of points on each surface. 2,000 is enough for a lung, and more points take longer.",
    "part_count": (
        "The number of regions into which the patch-based method divides the surface. "
        "Explore shows the same number of parts."
    ),
    "sparsity": "The fraction of the surface that the patch-based method copies from cases into each synthetic shape.",
    "seed": "The seed of the random numbers. The same cases and the same seed always give the same model.",
    "mirror": "Reflect cases of the other side, such as left lungs among right lungs, instead of leaving them out.",
    "allow_unusual": "Keep cases whose size or shape differs greatly from the others, and lungs that are not whole.",
    "allow_repeats": "Keep cases whose surfaces nearly coincide, such as repeated scans of one patient.",
    "transforms": "For each case, also add the transform that maps the atlas onto the case.",
}


class BuildSection(Section):
    """The settings of a build, and the button that starts it.

    Attributes:
        advanced_widgets: The widgets in the box Advanced, by the names of their settings.
    """

    title = "Build"
    remedies = BUILD

    def setup(self) -> None:
        # The setting holds this box's text, because the user may also type the name of a segment.
        structure_box = qt.QComboBox()
        structure_box.editable = True
        structure_box.addItems(list(STRUCTURES))
        self.bind("structure", structure_box, SETTING_TOOLTIPS["structure"])
        structure_box.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        # In this row, the button is in view on a laptop's screen without scrolling.
        self._build_button = self.make_button("Build model", "Learn a shape model from the ticked cases.", self._build)
        self.add_row(structure_box, self._build_button, label="Structure:")

        labels_field = qt.QLineEdit()
        labels_field.placeholderText = "Only for label maps, such as 4, 5, 6"
        self.form.addRow("Labels:", self.bind("labels", labels_field, SETTING_TOOLTIPS["labels"]))

        self._report_buttons = controls.make_report_buttons(self, "build", lambda: self.panel.require_model().node)
        self.add_row(*self._report_buttons)
        self._setup_advanced()

    def _setup_advanced(self) -> None:
        box, form = desktop.make_collapsible_box("Advanced", collapsed=True)
        self.advanced_widgets: dict[str, Widget] = {}

        def add_setting(label: str, setting: str, widget: Widget, choices: dict[str, str] | None = None) -> None:
            form.addRow(label, self.bind(setting, widget, SETTING_TOOLTIPS[setting], choices))
            self.advanced_widgets[setting] = widget

        rank_box = desktop.make_spin_box(0, MAX_RANK)
        rank_box.specialValueText = "Automatic"  # Qt shows this in place of the minimum, 0.
        add_setting("Method:", "method", qt.QComboBox(), METHODS)
        add_setting("Modes (rank):", "rank", rank_box)
        add_setting("Points:", "points", desktop.make_spin_box(*POINT_LIMITS, step=POINT_COUNT_STEP))
        add_setting("Parts:", "part_count", desktop.make_spin_box(1, MAX_PART_COUNT))
        add_setting("Sparsity:", "sparsity", desktop.make_spin_box(SPARSITY_STEP, 1.0, step=SPARSITY_STEP))
        add_setting("Seed:", "seed", desktop.make_spin_box(0, MAX_SEED))
        add_setting("Mirror:", "mirror", qt.QCheckBox())
        add_setting(f"{ALLOW_UNUSUAL}:", "allow_unusual", qt.QCheckBox())
        add_setting(f"{ALLOW_REPEATS}:", "allow_repeats", qt.QCheckBox())
        add_setting("Keep transforms:", "transforms", qt.QCheckBox())
        self.add_row(box)

    def refresh(self) -> None:
        self._build_button.enabled = not self.panel.is_busy
        for button in self._report_buttons:
            button.enabled = self.panel.model is not None
        self.advanced_widgets["sparsity"].enabled = self.settings.method == "pimc"

    def _build(self) -> None:
        task = build_task(
            cases_by_name(included_cases()),
            self.logic.jobs.folder,
            method=self.settings.method,
            transforms=self.settings.transforms,
            **_shared_options(self.settings),
        )
        self.panel.start(task, lambda result: self._show_result(*result))

    def _show_result(self, model: ShapeModel, quality: list[Quality]) -> None:
        """Say which cases failed and how many need a check, and show the new model."""
        failures = [f"{row.case} was left out. {row.notes}" for row in quality if row.status == "skipped"]
        check_count = sum(row.status == "check" for row in quality)
        summary = f"Built {model.node.GetName()} from {len(quality) - len(failures)} cases."
        if check_count:
            summary += f" Look at the {check_count} marked Check: click a row to see its fit."
        self.panel.status.show_message("\n".join([summary, *failures]), is_error=bool(failures))
        self.panel.choose_model(model.node)


class EvaluateSection(Section):
    """A comparison of the methods by cross-validation, with its plots, its table and its report.

    Attributes:
        method_boxes: The check boxes, by the library's names of the methods.
    """

    title = "Evaluate"
    remedies = BUILD
    collapsed = True

    def setup(self) -> None:
        tooltip = "Include this method. Prior alone learns only the mean shape, so it shows what your cases add."
        self.method_boxes = {}
        for method, (display_name, _) in METHOD_STYLES.items():
            self.method_boxes[method] = self.bind(f"compare_{method}", qt.QCheckBox(display_name), tooltip)
        check_boxes = list(self.method_boxes.values())
        self.add_row(*check_boxes[:METHODS_PER_ROW])
        self.add_row(*check_boxes[METHODS_PER_ROW:])

        self._compare_button = self.make_button(
            "Compare methods",
            "Learn from some of the ticked cases and test on the others, with the settings under Build.",
            self._compare,
        )
        self.add_row(self._compare_button)
        self._setup_results()

    def _setup_results(self) -> None:
        self.summary_label = desktop.make_label()
        self.add_row(self.summary_label)

        self.measure_box = desktop.make_name_combo_box()
        self.connect(self.measure_box, "activated(int)", self._show_chart)
        plot_button = self.make_button("Plot", "Plot the chosen measure. Lower values are better.", self._show_chart)
        table_button = self.make_button("Table", "Show all scores in a table.", self._show_table)
        self.add_row(self.measure_box, plot_button, table_button)

        self.caption_label = desktop.make_label()
        self.add_row(self.caption_label)

        report_buttons = controls.make_report_buttons(self, "evaluation", lambda: self.settings.evaluation)
        self.add_row(*report_buttons)
        self._result_widgets = [self.measure_box, plot_button, table_button, *report_buttons]

    def refresh(self) -> None:
        evaluation = self.settings.evaluation
        self._compare_button.enabled = not self.panel.is_busy
        for widget in self._result_widgets:
            widget.enabled = evaluation is not None
        self.summary_label.text = "" if evaluation is None else reword(Comparison(evaluation).summary, BUILD)

        charts = self._charts_by_measure()
        measures = list(charts)
        chosen_measure = self.measure_box.currentText
        desktop.set_combo_box_items(self.measure_box, measures)
        self.measure_box.currentIndex = measures.index(chosen_measure) if chosen_measure in measures else 0

        chart = charts.get(self.measure_box.currentText)
        caption = None if chart is None else chart.GetDescription()
        self.caption_label.text = caption or ""

    def _charts_by_measure(self) -> dict[str, Node]:
        evaluation = self.settings.evaluation
        return {} if evaluation is None else Comparison(evaluation).charts

    def _compare(self) -> None:
        methods = [method for method in METHOD_STYLES if getattr(self.settings, f"compare_{method}")]
        if not methods:
            raise InputError("Tick at least one method.")
        options = _shared_options(self.settings)
        task = evaluation_task(cases_by_name(included_cases()), self.logic.jobs.folder, methods=methods, **options)
        self.panel.start(task, lambda _: self._show_chart())

    def _show_chart(self) -> None:
        chart = self._charts_by_measure().get(self.measure_box.currentText)
        if chart is None:
            raise InputError("The plots were deleted. Compare the methods again.")
        desktop.show_chart(chart)
        self.panel.refresh_soon()

    def _show_table(self) -> None:
        desktop.show_table(self.settings.evaluation)


def _shared_options(settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments that a build and an evaluation both take from the settings."""
    typed_structure = settings.structure.strip() or None
    return {
        "structure": STRUCTURES.get(settings.structure, typed_structure),
        "labels": controls.parse_labels(settings.labels),
        "rank": settings.rank or None,  # The rank 0 stands for Automatic.
        "points": settings.points,
        "part_count": settings.part_count,
        "sparsity": settings.sparsity,
        "seed": settings.seed,
        "mirror": settings.mirror,
        "allow_unusual": settings.allow_unusual,
        "allow_repeats": settings.allow_repeats,
        "skip_bad": True,  # The panel reports each case that fails, and continues with the others.
    }
