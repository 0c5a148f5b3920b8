"""Table nodes, and the chart nodes that plot them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkStringArray

from shapemc.report.charts import Chart
from ShapeMCLib.nodes.column_titles import ColumnTitle, column_titles
from ShapeMCLib.nodes.scene import Node, add_node, mark_as_result

LEGEND_FONT_SIZE = 12  # points; at Slicer's default of 16, the legend covers the curves on a laptop's screen

# RGB colours for the series of a chart: the first five of Matplotlib's default cycle.
SERIES_COLOURS = (
    (0.12, 0.47, 0.71),  # blue
    (1.0, 0.5, 0.05),  # orange
    (0.17, 0.63, 0.17),  # green
    (0.84, 0.15, 0.16),  # red
    (0.58, 0.4, 0.74),  # purple
)


def add_table(
    columns: Mapping[str, Iterable[Any]],
    name: str,
    folder: int = 0,
    *,
    titles: Mapping[str, ColumnTitle] | None = None,
    length_unit: str = "mm",
    role: str = "",
) -> Node:
    """Add a read-only table node. Columns that have the library's names get a readable title and a unit.

    Args:
        columns: The values of each column, by its name.
        name: The name of the node.
        folder: The folder of the node.
        titles: The titles of further columns, by their names. A column without a title shows its name.
        length_unit: The unit of the lengths in the table, or "" if it is not known.
        role: The attribute that marks what ShapeMC uses the node for.
    """
    node = add_node("Table", name, folder, role=role)
    was_modifying = node.StartModify()
    _add_columns(node, columns)
    set_titles(node, titles, length_unit)
    node.SetLocked(True)
    node.EndModify(was_modifying)
    return node


def add_table_of_rows(rows: Sequence[Any], name: str, folder: int = 0, **options: Any) -> Node:
    """Add a table node with one row for each mapping or dataclass instance. `options` are those of `add_table`."""
    mappings = [row if isinstance(row, Mapping) else vars(row) for row in rows]
    columns = {key: [mapping[key] for mapping in mappings] for key in mappings[0]}
    return add_table(columns, name, folder, **options)


def add_editable_table(columns: Mapping[str, Iterable[str]], name: str) -> Node:
    """Add a table node of text that the user can edit. Its first row holds the names of its columns."""
    node = mark_as_result(add_node("Table", name))
    _add_columns(node, columns)
    return node


def set_titles(table: Node, titles: Mapping[str, ColumnTitle] | None = None, length_unit: str = "mm") -> None:
    """Show titles and units in the header of a table node. The arguments are those of `add_table`."""
    for name, title in {**column_titles(column_names(table)), **(titles or {})}.items():
        table.SetColumnTitle(name, title.text)
        table.SetColumnUnitLabel(name, length_unit if title.unit == "mm" else title.unit)
        table.SetColumnDescription(name, title.description)
    table.SetUseColumnTitleAsColumnHeader(True)


def column_names(table: Node) -> list[str]:
    """Return the names of a table node's columns, from the left."""
    return [table.GetColumnName(column) for column in range(table.GetNumberOfColumns())]


def _add_columns(table: Node, columns: Mapping[str, Iterable[Any]]) -> None:
    for name, values in columns.items():
        column = _to_vtk_column(list(values))
        column.SetName(name)
        table.AddColumn(column)


def _to_vtk_column(values: list[Any]) -> Any:
    """Return a VTK array of text, or else of numbers in which None becomes NaN."""
    if not any(isinstance(value, str) for value in values):
        return numpy_to_vtk(np.array(values, float), deep=True)
    column = vtkStringArray()
    for value in values:
        column.InsertNextValue(value)
    return column


def add_chart(
    table: Node,
    x_column: str,
    y_columns: Sequence[str],
    name: str,
    folder: int = 0,
    *,
    with_lines: bool = True,
    label_column: str = "",
) -> Node:
    """Add a chart node that plots columns of a table. `label_column` holds a name for the point of each row."""
    y_title = y_columns[0] if len(y_columns) == 1 else ""
    chart = _add_empty_chart(name, x_column, y_title, folder)
    chart.SetLegendVisibility(len(y_columns) > 1)
    for index, y_column in enumerate(y_columns):
        series = _add_series(chart, table, x_column, y_column, folder)
        series.SetColor(*SERIES_COLOURS[index % len(SERIES_COLOURS)])
        series.SetLabelColumnName(label_column)
        if not with_lines:
            series.SetLineStyle(series.LineStyleNone)
    return chart


def add_report_chart(report_chart: Chart, folder: int = 0) -> Node:
    """Add a line chart of the library's report as a chart node, together with the table of its values."""
    # Each curve has its own x values, so it takes two columns. Short curves are padded with NaN.
    row_count = max((len(curve.x) for curve in report_chart.series), default=0)
    x_columns = {curve.name: f"{report_chart.x_label}, {curve.name}" for curve in report_chart.series}
    columns = {}
    for curve in report_chart.series:
        padding = [np.nan] * (row_count - len(curve.x))
        columns[x_columns[curve.name]] = [*curve.x, *padding]
        columns[curve.name] = [*curve.y, *padding]
    table = add_table(columns, f"{report_chart.title} values", folder)

    chart = _add_empty_chart(report_chart.title, report_chart.x_label, report_chart.y_label, folder)
    chart.SetDescription(report_chart.caption)
    for curve in report_chart.series:
        series = _add_series(chart, table, x_columns[curve.name], curve.name, folder)
        red, green, blue = bytes.fromhex(curve.colour.removeprefix("#"))
        series.SetColor(red / 255, green / 255, blue / 255)
    return chart


def _add_empty_chart(name: str, x_title: str, y_title: str, folder: int) -> Node:
    chart = add_node("PlotChart", name, folder)
    chart.SetLegendFontSize(LEGEND_FONT_SIZE)
    chart.SetTitle(name)
    chart.SetXAxisTitle(x_title)
    chart.SetYAxisTitle(y_title)
    return chart


def _add_series(chart: Node, table: Node, x_column: str, y_column: str, folder: int) -> Node:
    """Add a curve with markers to the chart, and return its plot series node."""
    series = add_node("PlotSeries", y_column, folder)
    series.SetName(y_column)  # The legend shows this name, so remove any number that made it unique.
    series.SetAndObserveTableNodeID(table.GetID())
    series.SetPlotType(series.PlotTypeScatter)
    series.SetLineStyle(series.LineStyleSolid)
    series.SetMarkerStyle(series.MarkerStyleCircle)
    series.SetXColumnName(x_column)
    series.SetYColumnName(y_column)
    chart.AddAndObservePlotSeriesNodeID(series.GetID())
    return series
