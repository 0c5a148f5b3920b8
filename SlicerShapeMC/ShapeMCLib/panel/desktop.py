"""All that the panel needs of the desktop application beyond Qt: Slicer's own widgets, views and modules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import ctk
import qt
import slicer

from ShapeMCLib.nodes.scene import Node, nodes_of

Widget: TypeAlias = Any


def node_selector(kinds: Sequence[str], role: str = "", *, optional: bool = False) -> Widget:
    """A choice among nodes of these classes; with a `role`, among those that have this attribute."""
    selector = slicer.qMRMLNodeComboBox()
    selector.nodeTypes = list(kinds)
    selector.addEnabled = selector.removeEnabled = False
    selector.noneEnabled = optional
    for kind in kinds if role else ():
        selector.addAttribute(kind, role)
    selector.setMRMLScene(slicer.mrmlScene)
    return selector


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
    form = qt.QFormLayout(box)
    box.collapsed = collapsed
    return box, form


def ask_files(title: str, patterns: str = "") -> list[str]:
    return list(qt.QFileDialog.getOpenFileNames(slicer.util.mainWindow(), title, "", patterns))


def ask_folder(title: str) -> str:
    return qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title)


def ask_new_file(title: str, name: str, patterns: str) -> str:
    return qt.QFileDialog.getSaveFileName(slicer.util.mainWindow(), title, name, patterns)


def show_slices(volume: Node | None, through: Node | None, at: Sequence[float] | None = None) -> None:
    """Put the volume, and no other, in the slice views, and cut through another node: `at` a place, or its middle."""
    slicer.util.setSliceViewerLayers(background=volume, foreground=None, label=None, fit=volume is not None)
    if through is not None:
        bounds = [0.0] * 6
        through.GetRASBounds(bounds)
        centre = at or [(low + high) / 2 for low, high in zip(bounds[::2], bounds[1::2], strict=True)]
        for view in nodes_of("Slice"):
            (view.JumpSliceByCentering if volume is None else view.JumpSliceByOffsetting)(*centre)


def overlay(background: Node | None, volume: Node) -> None:
    slicer.util.setSliceViewerLayers(background=background, foreground=volume, foregroundOpacity=0.5)


def place_points(points: Node) -> None:
    """Each click in a view adds a control point, until the user stops that."""
    logic = slicer.app.applicationLogic()
    logic.GetSelectionNode().SetReferenceActivePlaceNodeClassName(points.GetClassName())
    logic.GetSelectionNode().SetActivePlaceNodeID(points.GetID())
    logic.GetInteractionNode().SwitchToPersistentPlaceMode()


def open_in_browser(page: Path) -> bool:
    return qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(page)))


def show_table(table: Node) -> None:
    if (views := slicer.app.layoutManager()) is not None:
        views.setLayout(slicer.modules.tables.logic().GetLayoutWithTable(views.layout))
    slicer.app.applicationLogic().GetSelectionNode().SetActiveTableID(table.GetID())
    slicer.app.applicationLogic().PropagateTableSelection()


def centre_3d_views() -> None:
    if slicer.app.layoutManager() is not None:
        slicer.util.resetThreeDViews()


def show_chart(chart: Node) -> None:
    slicer.modules.plots.logic().ShowChartInLayout(chart)


def edit_segments(segmentation: Node, scan: Node | None) -> None:
    slicer.util.selectModule("SegmentEditor")
    editor = slicer.modules.segmenteditor.widgetRepresentation().self().editor
    editor.setSegmentationNode(segmentation)
    if scan is not None:
        editor.setSourceVolumeNode(scan)
