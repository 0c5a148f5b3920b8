"""All that the panel needs of the desktop application beyond Qt: Slicer's own widgets and modules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import ctk
import qt
import slicer

from ShapeMCLib.nodes.scene import Node

Widget: TypeAlias = Any


def node_selector(kinds: Sequence[str], role: str = "", *, optional: bool = False) -> Widget:
    """A choice among nodes of these classes; with a `role`, among those that have this attribute."""
    selector = narrow(slicer.qMRMLNodeComboBox())
    selector.nodeTypes = list(kinds)
    selector.addEnabled = selector.removeEnabled = False
    selector.noneEnabled = optional
    for kind in kinds if role else ():
        selector.addAttribute(kind, role)
    selector.setMRMLScene(slicer.mrmlScene)
    return selector


def narrow(box: Widget) -> Widget:
    """Keep long names in a combo box from widening the panel. PythonQt cannot set a selector's `sizeAdjustPolicy`."""
    box.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
    box.minimumWidth = 110
    return box


def slider(least: float, most: float, step: float, suffix: str = "") -> Widget:
    widget = ctk.ctkSliderWidget()
    widget.decimals = 2
    widget.minimum, widget.maximum = float(least), float(most)
    widget.singleStep, widget.pageStep = float(step), 10.0 * step
    widget.suffix = suffix
    return widget


def collapsible(title: str, *, collapsed: bool = False) -> tuple[Widget, Widget]:
    """A box that folds away, and its form layout."""
    box = ctk.ctkCollapsibleButton()
    box.text = title
    box.setSizePolicy(qt.QSizePolicy.Preferred, qt.QSizePolicy.Preferred)  # or its labels would widen it, not wrap
    form = qt.QFormLayout(box)
    box.collapsed = collapsed
    return box, form


def ask_files(title: str, patterns: str = "") -> list[str]:
    return list(qt.QFileDialog.getOpenFileNames(slicer.util.mainWindow(), title, "", patterns))


def ask_folder(title: str) -> str:
    return qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title)


def ask_new_file(title: str, name: str, patterns: str) -> str:
    proposed = Path(slicer.app.defaultScenePath, name)  # a bare name would lie in Slicer's own folder
    return qt.QFileDialog.getSaveFileName(slicer.util.mainWindow(), title, proposed.as_posix(), patterns)


def place_points(points: Node) -> None:
    """Each click in a view adds a control point, until the user stops that."""
    logic = slicer.app.applicationLogic()
    logic.GetSelectionNode().SetReferenceActivePlaceNodeClassName(points.GetClassName())
    logic.GetSelectionNode().SetActivePlaceNodeID(points.GetID())
    logic.GetInteractionNode().SwitchToPersistentPlaceMode()


def stop_placing(points: Node) -> None:
    logic = slicer.app.applicationLogic()
    if logic.GetSelectionNode().GetActivePlaceNodeID() == points.GetID():
        logic.GetInteractionNode().SwitchToViewTransformMode()


def open_in_browser(page: Path) -> bool:
    return qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(page)))


def show_table(table: Node) -> None:
    if (views := slicer.app.layoutManager()) is not None:
        views.setLayout(slicer.modules.tables.logic().GetLayoutWithTable(views.layout))
    slicer.app.applicationLogic().GetSelectionNode().SetActiveTableID(table.GetID())
    slicer.app.applicationLogic().PropagateTableSelection()


def show_chart(chart: Node) -> None:
    slicer.modules.plots.logic().ShowChartInLayout(chart)


def edit_segments(segmentation: Node, scan: Node | None) -> None:
    slicer.util.selectModule("SegmentEditor")
    editor = slicer.modules.segmenteditor.widgetRepresentation().self().editor
    editor.setSegmentationNode(segmentation)
    if scan is not None:
        editor.setSourceVolumeNode(scan)
