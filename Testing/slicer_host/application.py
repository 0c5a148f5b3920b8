"""A stand-in for Slicer's desktop application.

The scene and the module logics are Slicer's own, from `slicer-core`. The wheel has no `slicer.app`, `slicer.modules`,
`qt` or `ctk`, so this module installs the few parts of them that the extension calls.
"""

import os
import sys
import tempfile
import time
from functools import cache
from types import ModuleType, SimpleNamespace

import matplotlib as mpl
import slicer
import slicer.util
from PySide6.QtCore import qInstallMessageHandler
from PySide6.QtWidgets import QApplication
from vtkmodules.util.misc import calldata_type
from vtkmodules.vtkCommonCore import VTK_OBJECT, vtkCollection, vtkObject

from slicer_host import pythonqt, scripted, widgets
from slicer_host.launcher import write_launcher

# The Slicer modules that the extension needs, and the class of each one's logic.
MODULE_LOGIC_CLASSES = {
    "Colors": "vtkSlicerColorLogic",
    "SubjectHierarchy": "vtkSlicerSubjectHierarchyModuleLogic",
    "Terminologies": "vtkSlicerTerminologiesModuleLogic",
    "Volumes": "vtkSlicerVolumesLogic",
    "Models": "vtkSlicerModelsLogic",
    "Markups": "vtkSlicerMarkupsLogic",
    "Segmentations": "vtkSlicerSegmentationsModuleLogic",
    "Sequences": "vtkSlicerSequencesLogic",
    "Transforms": "vtkSlicerTransformLogic",
    "Tables": "vtkSlicerTablesLogic",
    "Plots": "vtkSlicerPlotsLogic",
}

# VTK calls observers in order of falling priority, and the default is 0.
# So a new node has its subject hierarchy item before any observer of the extension sees the node.
SUBJECT_HIERARCHY_PRIORITY = 10.0

EVENT_LOOP_PAUSE_SECONDS = 0.005  # between two passes of the event loop, to leave the processor to the workers
DEFAULT_TIMEOUT_SECONDS = 120  # far longer than any job in the tests
VIRIDIS_COLOUR_COUNT = 256  # the length of Matplotlib's table


@cache
def application():
    """Return the one `HostApplication` of this process, and start it at the first call."""
    return HostApplication()


class HostApplication:
    """The scene, its module logics and Qt's event loop.

    Attributes:
        qt: The Qt application.
        scene: The MRML scene, which is also `slicer.mrmlScene`.
        logic: Slicer's application logic.
        module_logics: The logic of each Slicer module, by the module's name.
        current_module: The name of the module that the user would see.
        segment_editor: The stand-in for Segment Editor.
        views: The layout manager. It is None until a caller sets it to a `LayoutManager`.
    """

    def __init__(self):
        qInstallMessageHandler(_print_qt_message)
        self.qt = QApplication.instance() or QApplication([])
        self.folder = tempfile.TemporaryDirectory()
        self.scene = slicer.vtkMRMLScene()
        slicer.mrmlScene = self.scene
        self.current_module = "ShapeMC"
        self.segment_editor = SegmentEditorStandIn()
        self.views = None

        self._enable_scene_bundles()
        self._start_logics()
        self._prepare_scene()
        self._install_launcher()
        self._install_qt_modules()
        self._install_desktop_objects()

    def open_module(self):
        """Return the widget of the ShapeMC module, made by the same calls as on the desktop."""
        from ShapeMC import ShapeMCWidget

        parent = pythonqt.qt.QWidget()
        parent.setLayout(pythonqt.qt.QVBoxLayout())
        widget = ShapeMCWidget(parent)
        widget.setup()
        widget.enter()
        return widget

    def close_scene(self):
        """Close the scene as File > Close Scene does, which keeps the singleton nodes."""
        self.scene.Clear(False)

    def process_events(self):
        """Handle the pending events, and raise any exception that occurred in a slot."""
        self.run_until(lambda: True)

    def run_until(self, condition, seconds=DEFAULT_TIMEOUT_SECONDS):
        """Run the event loop until `condition()` is true, and raise any exception that occurred in a slot."""
        deadline = time.monotonic() + seconds
        while True:
            is_late = time.monotonic() > deadline
            self.qt.processEvents()
            if pythonqt.slot_errors:
                raise pythonqt.slot_errors.pop()
            if condition():
                self.qt.processEvents()
                return
            if is_late:
                raise TimeoutError(f"The condition is still false after {seconds} seconds.")
            time.sleep(EVENT_LOOP_PAUSE_SECONDS)

    def _enable_scene_bundles(self):
        """Give the scene a cache folder. Without one, it cannot read a .mrb file."""
        cache_manager = slicer.vtkCacheManager()
        cache_manager.SetRemoteCacheDirectory(tempfile.mkdtemp(dir=self.folder.name))
        io_manager = slicer.vtkDataIOManager()
        io_manager.SetCacheManager(cache_manager)
        self.scene.SetDataIOManager(io_manager)
        self.scene.SetCacheManager(cache_manager)

    def _start_logics(self):
        """Make the application logic and the module logics, and connect them to the scene."""
        self.logic = slicer.vtkSlicerApplicationLogic()
        self.logic.SetMRMLScene(self.scene)
        self.logic.SetTemporaryPath(self.folder.name)
        self.logic.SetSliceLogics(vtkCollection())
        self.module_logics = {name: getattr(slicer, class_name)() for name, class_name in MODULE_LOGIC_CLASSES.items()}

        # The logics warn that they cannot find the desktop's colour and terminology files.
        vtkObject.GlobalWarningDisplayOff()
        for name, module_logic in self.module_logics.items():
            module_logic.SetMRMLApplicationLogic(self.logic)
            module_logic.SetMRMLScene(self.scene)
            self.logic.SetModuleLogic(name, module_logic)
        self.logic.SetColorLogic(self.module_logics["Colors"])
        vtkObject.GlobalWarningDisplayOn()

    def _prepare_scene(self):
        """Add the nodes and the observers that the desktop adds to every scene."""
        self.scene.AddNode(_layout_node())
        self.scene.AddNode(_viridis_colour_table())
        self.scene.AddObserver(self.scene.NodeAddedEvent, _add_hierarchy_item, SUBJECT_HIERARCHY_PRIORITY)
        self.scene.AddObserver(self.scene.NodeAboutToBeRemovedEvent, _remove_hierarchy_item)

    def _install_launcher(self):
        """Put `PythonSlicer` on the search path."""
        write_launcher(self.folder.name)
        os.environ["PATH"] += os.pathsep + self.folder.name

    def _install_qt_modules(self):
        """Make `qt`, `ctk`, Slicer's node selector and the base classes of a scripted module importable."""
        ctk = ModuleType("ctk")
        ctk.ctkSliderWidget = pythonqt.ClassProxy(widgets.ctkSliderWidget)
        ctk.ctkCollapsibleButton = pythonqt.ClassProxy(widgets.ctkCollapsibleButton)
        sys.modules["ctk"] = ctk
        sys.modules["qt"] = pythonqt.qt
        sys.modules["slicer.ScriptedLoadableModule"] = scripted
        slicer.qMRMLNodeComboBox = pythonqt.ClassProxy(widgets.qMRMLNodeComboBox)

    def _install_desktop_objects(self):
        """Provide `slicer.app`, `slicer.modules` and the module selector."""
        slicer.app = SimpleNamespace(
            layoutManager=lambda: self.views,
            applicationLogic=lambda: self.logic,
            topLevelWidgets=lambda: (),
            defaultScenePath=self.folder.name,
        )
        slicer.util.moduleSelector = lambda: SimpleNamespace(selectModule=self._select_module)

        # On the desktop, the editor is `slicer.modules.segmenteditor.widgetRepresentation().self().editor`.
        editor_widget = SimpleNamespace(self=lambda: SimpleNamespace(editor=self.segment_editor))
        slicer.modules = SimpleNamespace(
            plots=SimpleNamespace(logic=lambda: self.module_logics["Plots"]),
            tables=SimpleNamespace(logic=lambda: self.module_logics["Tables"]),
            segmenteditor=SimpleNamespace(widgetRepresentation=lambda: editor_widget),
        )

    def _select_module(self, name):
        self.current_module = name


class SegmentEditorStandIn:
    """The two slots of `qMRMLSegmentEditorWidget` that choose what to edit. It records their arguments."""

    def __init__(self):
        self.segmentation = None
        self.volume = None

    def setSegmentationNode(self, node):
        self.segmentation = node

    def setSourceVolumeNode(self, node):
        self.volume = node


def _print_qt_message(_level, _context, text):
    """Print Qt's warnings, except for a harmless one that the offscreen platform gives for every window."""
    if "propagateSizeHints" not in text:
        print(text, file=sys.stderr)


def _layout_node():
    """Return a layout node that knows all of Slicer's layouts, and that stays when the scene is closed.

    On the desktop, a layout logic adds this node. That logic also adds views, so here it gets a scene of its own.
    """
    scene = slicer.vtkMRMLScene()
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    layout_logic = slicer.vtkMRMLLayoutLogic()
    layout_logic.SetMRMLScene(scene)
    desktop_node = layout_logic.GetLayoutNode()

    node = slicer.vtkMRMLLayoutNode()
    node.SetSingletonTag(desktop_node.GetSingletonTag())
    for layout in desktop_node.GetLayoutIndices():
        node.AddLayoutDescription(layout, desktop_node.GetLayoutDescription(layout))
    node.SetViewArrangement(node.SlicerLayoutFourUpView)
    layout_logic.SetMRMLScene(None)
    return node


def _viridis_colour_table():
    """Return the Viridis colour table, under the ID of the one that the desktop reads from a file."""
    node = slicer.vtkMRMLColorTableNode()
    node.SetTypeToUser()
    node.SetNumberOfColors(VIRIDIS_COLOUR_COUNT)
    for index in range(VIRIDIS_COLOUR_COUNT):
        rgba = [float(channel) for channel in mpl.colormaps["viridis"](index)]
        node.SetColor(index, str(index), *rgba)
    node.SetSingletonTag("FileViridis.txt")
    node.SetSaveWithScene(False)
    return node


@calldata_type(VTK_OBJECT)
def _add_hierarchy_item(scene, _event, node):
    """List a new data node in the subject hierarchy, as the desktop does by itself."""
    if node.IsA("vtkMRMLStorableNode") and not node.GetHideFromEditors() and not scene.IsImporting():
        hierarchy = scene.GetSubjectHierarchyNode()
        hierarchy.CreateItem(hierarchy.GetSceneItemID(), node)


@calldata_type(VTK_OBJECT)
def _remove_hierarchy_item(scene, _event, node):
    """Remove the subject hierarchy item of a deleted node, as the desktop does by itself."""
    if not node.IsA("vtkMRMLStorableNode") or scene.IsClosing():
        return
    hierarchy = scene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(node)
    if item:
        hierarchy.RemoveItem(item, False, False)  # This removes neither the data node nor the item's children.
