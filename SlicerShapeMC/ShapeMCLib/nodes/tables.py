"""Table and chart nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import zip_longest
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkStringArray

from shapemc.report.charts import Chart
from ShapeMCLib.nodes.scene import Node, add_node

_COLOURS = ((0.12, 0.47, 0.71), (1.0, 0.5, 0.05), (0.17, 0.63, 0.17), (0.84, 0.15, 0.16), (0.58, 0.4, 0.74))


def add_table(columns: Mapping[str, Iterable[Any]], name: str, folder: int = 0) -> Node:
    """A read-only table. A column holds text, or else numbers, with NaN for None."""
    node = add_node("Table", name, folder)
    for title, given in columns.items():
        values = list(given)
        if any(isinstance(value, str) for value in values):
            column = vtkStringArray()
            for value in values:
                column.InsertNextValue(value)
        else:
            column = numpy_to_vtk(np.array(values, float), deep=True)
        column.SetName(title)
        node.AddColumn(column)
    node.SetUseColumnTitleAsColumnHeader(True)
    node.SetLocked(True)
    return node


def add_chart(
    table: Node, x: str, ys: Sequence[str], name: str, folder: int = 0, *, style: str = "lines", labels: str = ""
) -> Node:
    """A chart of the columns `ys` against `x`, as "lines", "points" or "bars". `labels` names each row's point."""
    chart = _add_axes(name, x, ys[0] if len(ys) == 1 else "", folder)
    chart.SetLegendVisibility(len(ys) > 1)
    for number, y in enumerate(ys):
        _add_series(chart, table, x, y, _COLOURS[number % len(_COLOURS)], folder, style).SetLabelColumnName(labels)
    return chart


def add_curves(drawn: Chart, folder: int = 0) -> Node:
    """One of the report's line charts, and its table."""
    columns: dict[str, Sequence[float]] = {}
    for curve in drawn.series:
        columns |= {f"{drawn.x_label}, {curve.name}": curve.x, curve.name: curve.y}
    padded = np.array(list(zip_longest(*columns.values())), float).reshape(-1, len(columns)).T
    table = add_table(dict(zip(columns, padded, strict=True)), f"{drawn.title} values", folder)
    chart = _add_axes(drawn.title, drawn.x_label, drawn.y_label, folder)
    chart.SetDescription(drawn.caption)
    for curve in drawn.series:
        colour = [value / 255 for value in bytes.fromhex(curve.colour[1:])]
        _add_series(chart, table, f"{drawn.x_label}, {curve.name}", curve.name, colour, folder)
    return chart


def _add_axes(name: str, x: str, y: str, folder: int) -> Node:
    chart = add_node("PlotChart", name, folder)
    chart.SetTitle(name)
    chart.SetXAxisTitle(x)
    chart.SetYAxisTitle(y)
    return chart


def _add_series(
    chart: Node, table: Node, x: str, y: str, colour: Sequence[float], folder: int, style: str = "lines"
) -> Node:
    series = add_node("PlotSeries", y, folder)
    series.SetName(y)  # the legend shows it, so it must not be numbered
    series.SetAndObserveTableNodeID(table.GetID())
    series.SetPlotType(series.PlotTypeScatterBar if style == "bars" else series.PlotTypeScatter)
    series.SetLineStyle(series.LineStyleNone if style == "points" else series.LineStyleSolid)
    series.SetMarkerStyle(series.MarkerStyleCircle)
    series.SetXColumnName(x)
    series.SetYColumnName(y)
    series.SetColor(*colour)
    chart.AddAndObservePlotSeriesNodeID(series.GetID())
    return series


def add_rows(rows: Sequence[Any], name: str, folder: int = 0) -> Node:
    """A table with a row for each dataclass."""
    return add_table(
        {field.name: [getattr(row, field.name) for row in rows] for field in fields(rows[0])}, name, folder
    )
