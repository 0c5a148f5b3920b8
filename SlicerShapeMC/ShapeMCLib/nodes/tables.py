"""Table and chart nodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkStringArray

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
    chart = add_node("PlotChart", name, folder)
    chart.SetTitle(name)
    chart.SetXAxisTitle(x)
    chart.SetYAxisTitle(ys[0] if len(ys) == 1 else "")
    chart.SetLegendVisibility(len(ys) > 1)
    kinds = slicer.vtkMRMLPlotSeriesNode
    for number, y in enumerate(ys):
        series = add_node("PlotSeries", y, folder)
        series.SetAndObserveTableNodeID(table.GetID())
        series.SetPlotType(kinds.PlotTypeScatterBar if style == "bars" else kinds.PlotTypeScatter)
        series.SetLineStyle(kinds.LineStyleNone if style == "points" else kinds.LineStyleSolid)
        series.SetMarkerStyle(kinds.MarkerStyleCircle)
        series.SetXColumnName(x)
        series.SetYColumnName(y)
        series.SetLabelColumnName(labels)
        series.SetColor(*_COLOURS[number % len(_COLOURS)])
        chart.AddAndObservePlotSeriesNodeID(series.GetID())
    return chart
