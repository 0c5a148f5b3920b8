"""The Evaluate section."""

import qt

from shapemc.errors import InputError
from shapemc.report.charts import METHOD_STYLES
from ShapeMCLib.cases import cases_by_name, included_cases
from ShapeMCLib.evaluating import Comparison, evaluation_task
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.build import options
from ShapeMCLib.panel.choosers import set_items
from ShapeMCLib.panel.files import report_buttons
from ShapeMCLib.panel.section import Section, plain_label

_TIP = "Include this method. Prior alone learns only the mean shape, and so shows what your cases add."


class Evaluate(Section):
    title = "Evaluate"
    collapsed = True

    def setup(self) -> None:
        self.methods = {
            method: self.bind(f"compare_{method}", qt.QCheckBox(name), _TIP)
            for method, (name, _) in METHOD_STYLES.items()
        }
        self.row(*self.methods.values())
        tip = "Learn from some of the ticked cases and test on the others, with the settings under Build."
        self.start = self.button("Compare methods", tip, self._evaluate)
        self.row(self.start)
        self.summary, self.charts, self.caption = plain_label(), desktop.narrow(qt.QComboBox()), plain_label()
        self.on(self.charts, "activated(int)", self._plot)
        plot = self.button("Plot", "Show this measure. Less is better.", self._plot)
        table = self.button("Table", "Show all the scores.", lambda: desktop.show_table(self.settings.evaluation))
        reports = report_buttons(self, "evaluation", lambda: self.settings.evaluation)
        for widgets in ([self.summary], [self.charts, plot, table], [self.caption], reports):
            self.row(*widgets)
        self._results = (self.charts, plot, table, *reports)

    def refresh(self) -> None:
        node = self.settings.evaluation
        charts = Comparison(node).charts if node else {}
        self.start.enabled = not self.panel.is_busy
        for control in self._results:
            control.enabled = node is not None
        chosen = self.charts.currentText
        set_items(self.charts, list(charts))
        self.charts.currentIndex = list(charts).index(chosen) if chosen in charts else 0
        self.summary.text = Comparison(node).summary if node else ""
        self.caption.text = (charts[self.charts.currentText].GetDescription() or "") if charts else ""

    def _evaluate(self) -> None:
        methods = [method for method in METHOD_STYLES if getattr(self.settings, f"compare_{method}")]
        if not methods:
            raise InputError("Tick at least one method.")
        given = {name: value for name, value in options(self.settings).items() if name not in ("method", "transforms")}
        task = evaluation_task(
            cases_by_name(included_cases()), self.logic.jobs.folder, methods=methods, skip_bad=True, **given
        )
        self.panel.start(task, lambda _: self._plot())

    def _plot(self) -> None:
        if (chart := Comparison(self.settings.evaluation).charts.get(self.charts.currentText)) is None:
            raise InputError("The plots were deleted. Compare the methods again.")
        desktop.show_chart(chart)
        self.panel.refresh_soon()
