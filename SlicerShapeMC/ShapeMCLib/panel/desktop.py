"""Single widgets, dialogs, and all the calls that need Slicer's desktop application.

Slicer's `qt` module is PythonQt. In it, a Qt property is a value and not a method (`label.text`), a signal is
connected by its signature, and arguments must be positional and of plain Python types.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import ctk
import qt
import slicer

from ShapeMCLib import views
from ShapeMCLib.nodes.scene import DERIVED, INTERNAL, Node, find_nodes

Widget: TypeAlias = Any  # PythonQt's classes have no type information.

MIN_COMBO_BOX_WIDTH_PIXELS = 90  # enough for a short name; set by trial
BOX_MARGIN_PIXELS = 4  # less than the default, so that a tab fits on a laptop's screen
SLIDER_STEPS_PER_PAGE = 10  # as in Qt's own sliders


# Widgets


def make_label() -> Widget:
    """Return a label that wraps its text. The text is plain, so a file name is never read as HTML."""
    label = qt.QLabel()
    label.setTextFormat(qt.Qt.PlainText)
    label.wordWrap = True
    # Otherwise a long word, such as a file's path, would need a wider panel.
    label.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Preferred)
    return label


def make_button(text: str, tooltip: str) -> Widget:
    """Return a button that a click does not give the focus.

    If a button with the focus is disabled, Qt moves the focus to another widget, and scrolls the panel to that widget.
    """
    button = qt.QPushButton(text)
    button.setFocusPolicy(qt.Qt.TabFocus)
    set_tooltip(button, tooltip)
    return button


def make_row(*widgets: Widget) -> Widget:
    """Return a layout that holds the widgets side by side. Those that can have any width get the spare room."""
    row = qt.QHBoxLayout()
    for widget in widgets:
        has_free_width = widget.sizePolicy.horizontalPolicy() == qt.QSizePolicy.Ignored
        row.addWidget(widget, int(has_free_width))
    return row


def make_scroll_area(content: Widget) -> Widget:
    """Return an area that gives its content the whole width, and scrolls it up and down."""
    area = qt.QScrollArea()
    area.widgetResizable = True
    area.setFrameShape(qt.QFrame.NoFrame)
    area.setWidget(content)
    return area


def make_spin_box(minimum: float, maximum: float, step: float = 1) -> Widget:
    """Return a spin box for whole numbers if `step` is an int, and otherwise for decimal numbers."""
    box = qt.QSpinBox() if isinstance(step, int) else qt.QDoubleSpinBox()
    box.minimum = minimum
    box.maximum = maximum
    box.singleStep = step
    box.keyboardTracking = False  # The value changes when the user has finished typing, and not at each key.
    return box


def make_slider(minimum: float, maximum: float, step: float, *, suffix: str, decimals: int) -> Widget:
    """Return a slider that has a spin box beside it."""
    slider = ctk.ctkSliderWidget()
    slider.decimals = decimals
    slider.minimum = float(minimum)
    slider.maximum = float(maximum)
    slider.singleStep = float(step)
    slider.pageStep = float(SLIDER_STEPS_PER_PAGE * step)
    slider.suffix = suffix
    return slider


def make_collapsible_box(title: str, *, collapsed: bool = False) -> tuple[Widget, Widget]:
    """Return a box that the user can fold, and the form layout inside it."""
    box = ctk.ctkCollapsibleButton()
    box.text = title
    # With the default size policy, the box could not be narrower than its rows would like to be.
    box.setSizePolicy(qt.QSizePolicy.Preferred, qt.QSizePolicy.Preferred)
    form = qt.QFormLayout(box)
    form.setContentsMargins(BOX_MARGIN_PIXELS, BOX_MARGIN_PIXELS, BOX_MARGIN_PIXELS, BOX_MARGIN_PIXELS)
    form.setVerticalSpacing(BOX_MARGIN_PIXELS)
    form.setFieldGrowthPolicy(qt.QFormLayout.AllNonFixedFieldsGrow)
    box.collapsed = collapsed
    return box, form


def make_node_selector(node_classes: Sequence[str], role: str = "", *, allow_none: bool = False) -> Widget:
    """Return Slicer's selector for nodes of these classes. With a `role`, it lists only nodes with that attribute."""
    selector = slicer.qMRMLNodeComboBox()
    _ignore_width_of_items(selector)
    selector.nodeTypes = list(node_classes)
    selector.addEnabled = False
    selector.removeEnabled = False
    selector.noneEnabled = allow_none
    if role:
        for node_class in node_classes:
            selector.addAttribute(node_class, role)
    selector.setMRMLScene(slicer.mrmlScene)
    return selector


def hide_internal_nodes(selector: Widget) -> None:
    """Keep a node selector from offering the nodes that ShapeMC has added for its own use."""
    node_ids = [node.GetID() for node in find_nodes("Storable") if node.GetAttribute(DERIVED) == INTERNAL]
    node_filter = selector.sortFilterProxyModel()
    if list(node_filter.hiddenNodeIDs) != node_ids:
        node_filter.hiddenNodeIDs = node_ids


def make_name_combo_box() -> Widget:
    """Return a combo box for names that come from the scene, and so can have any length."""
    combo_box = qt.QComboBox()
    _ignore_width_of_items(combo_box)
    return combo_box


def _ignore_width_of_items(combo_box: Widget) -> None:
    """Keep a long name from widening the panel.

    The usual way is `sizeAdjustPolicy`, but PythonQt cannot set that property on a node selector.
    """
    combo_box.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
    combo_box.minimumWidth = MIN_COMBO_BOX_WIDTH_PIXELS


def set_combo_box_items(combo_box: Widget, texts: Sequence[str]) -> None:
    """Replace the items of a combo box.

    The same position stays chosen. If the list has grown or no longer has that position, the last item is chosen.
    """
    old_texts = [combo_box.itemText(index) for index in range(combo_box.count)]
    if old_texts == list(texts):
        return
    index = combo_box.currentIndex
    if len(texts) > len(old_texts) or not 0 <= index < len(texts):
        index = len(texts) - 1
    combo_box.clear()
    combo_box.addItems(list(texts))
    combo_box.currentIndex = index


def show_choices(combo_box: Widget, texts: Sequence[str], chosen: str) -> None:
    """Replace the items of a combo box, and choose the one with this text, or else the first."""
    set_combo_box_items(combo_box, texts)
    if texts:
        combo_box.currentIndex = texts.index(chosen) if chosen in texts else 0


def set_tooltip(widget: Widget, text: str) -> None:
    """Give a widget or a table item a tooltip. The text is HTML, because Qt wraps only such tooltips."""
    widget.setToolTip(f"<p>{text}</p>" if text else "")


# Dialogs


def ask_for_files(title: str, file_filter: str = "") -> list[str]:
    """Return the existing files that the user chooses, or an empty list if the user cancels."""
    return list(qt.QFileDialog.getOpenFileNames(slicer.util.mainWindow(), title, "", file_filter))


def ask_for_file(title: str, file_filter: str) -> str:
    """Return the existing file that the user chooses, or an empty string if the user cancels."""
    return qt.QFileDialog.getOpenFileName(slicer.util.mainWindow(), title, "", file_filter)


def ask_for_folder(title: str) -> str:
    """Return the folder that the user chooses, or an empty string if the user cancels."""
    return qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title)


def ask_for_items(title: str, instruction: str, texts: Sequence[str]) -> list[int]:
    """Return the indices of the texts that the user selects in a list, or an empty list if the user cancels."""
    dialog = qt.QDialog(slicer.util.mainWindow())
    dialog.windowTitle = title
    label = make_label()
    label.text = instruction
    items = qt.QListWidget()
    items.setSelectionMode(qt.QAbstractItemView.ExtendedSelection)
    items.addItems(list(texts))
    buttons = qt.QDialogButtonBox()
    buttons.addButton(qt.QDialogButtonBox.Ok).connect("clicked()", lambda *_: dialog.accept())
    buttons.addButton(qt.QDialogButtonBox.Cancel).connect("clicked()", lambda *_: dialog.reject())
    column = qt.QVBoxLayout(dialog)
    for widget in (label, items, buttons):
        column.addWidget(widget)

    is_accepted = dialog.exec()
    indices = [row for row in range(len(texts)) if is_accepted and items.item(row).isSelected()]
    dialog.deleteLater()
    return indices


def ask_for_save_path(title: str, proposed_name: str, file_filter: str) -> str:
    """Return the path under which the user wants to save a file, or an empty string if the user cancels."""
    # Given only a name, the dialog would start in the folder in which Slicer is installed.
    proposed_path = Path(slicer.app.defaultScenePath, proposed_name)
    return qt.QFileDialog.getSaveFileName(slicer.util.mainWindow(), title, proposed_path.as_posix(), file_filter)


# Other parts of the application


@contextmanager
def wait_cursor() -> Iterator[None]:
    """Show the wait cursor during the block. Slicer's own would first handle events, which may change the scene."""
    qt.QApplication.setOverrideCursor(qt.QCursor(qt.Qt.WaitCursor))
    try:
        yield
    finally:
        qt.QApplication.restoreOverrideCursor()


def start_placing_points(point_list: Node) -> None:
    """Let each click in a view add a control point to the list, until the user right-clicks."""
    application = slicer.app.applicationLogic()
    application.GetSelectionNode().SetReferenceActivePlaceNodeClassName(point_list.GetClassName())
    application.GetSelectionNode().SetActivePlaceNodeID(point_list.GetID())
    application.GetInteractionNode().SwitchToPersistentPlaceMode()


def stop_placing_points() -> None:
    """Leave Slicer's place mode."""
    slicer.app.applicationLogic().GetInteractionNode().SwitchToViewTransformMode()


def show_table(table: Node) -> None:
    """Switch to a layout that has a table view below the other views, and show the table in it."""
    _set_layout(slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpTableView)
    application = slicer.app.applicationLogic()
    application.GetSelectionNode().SetActiveTableID(table.GetID())
    application.PropagateTableSelection()


def show_patient_table(table: Node, scan: Node | None) -> None:
    """Show a table of one patient, until the views show another scan than this one."""
    views.assign_to_scan(table, scan)
    show_table(table)


def show_chart(chart: Node) -> None:
    """Switch to a layout that has a plot view beside the 3D view, and show the chart in it."""
    # From most layouts, Slicer itself would choose one in which the plot replaces the 3D view.
    _set_layout(slicer.vtkMRMLLayoutNode.SlicerLayoutConventionalPlotView)
    slicer.modules.plots.logic().ShowChartInLayout(chart)


def show_large_3d_view() -> None:
    """Switch to a layout that has a large 3D view beside small slice views."""
    _set_layout(slicer.vtkMRMLLayoutNode.SlicerLayoutConventionalWidescreenView)


def _set_layout(arrangement: int) -> None:
    for layout in find_nodes("Layout"):
        layout.SetViewArrangement(arrangement)


def open_segment_editor(segmentation: Node, scan: Node | None) -> None:
    """Switch to the Segment Editor module, with this segmentation and its scan."""
    slicer.util.selectModule("SegmentEditor")
    editor = slicer.modules.segmenteditor.widgetRepresentation().self().editor
    editor.setSegmentationNode(segmentation)
    if scan is not None:
        editor.setSourceVolumeNode(scan)


def open_in_browser(page: Path) -> bool:
    """Open a file in the user's web browser, and return whether a browser could be started."""
    return qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(page)))
