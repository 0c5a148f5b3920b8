"""The scene, its module logics, and the little of the desktop application that the extension calls."""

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

_LOGICS = {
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


class SegmentEditor:
    """Of qMRMLSegmentEditorWidget, the two slots that say what to edit."""

    segmentation = volume = None

    def setSegmentationNode(self, node):
        self.segmentation = node

    def setSourceVolumeNode(self, node):
        self.volume = node


class Application:
    def __init__(self):
        qInstallMessageHandler(lambda _, __, text: "propagateSizeHints" in text or print(text, file=sys.stderr))
        self.qt = QApplication.instance() or QApplication([])
        self.folder = tempfile.TemporaryDirectory()
        self.scene = slicer.mrmlScene = slicer.vtkMRMLScene()
        self.editor, self.module, self.views = SegmentEditor(), "ShapeMC", None
        self._start_core()
        self._stand_in()

    def _start_core(self):
        files, cache = slicer.vtkDataIOManager(), slicer.vtkCacheManager()
        cache.SetRemoteCacheDirectory(tempfile.mkdtemp(dir=self.folder.name))
        files.SetCacheManager(cache)
        self.scene.SetDataIOManager(files)
        self.scene.SetCacheManager(cache)
        self.logic = slicer.vtkSlicerApplicationLogic()
        self.logic.SetMRMLScene(self.scene)
        self.logic.SetTemporaryPath(self.folder.name)
        self.logic.SetSliceLogics(vtkCollection())
        self.logics = {name: getattr(slicer, kind)() for name, kind in _LOGICS.items()}
        vtkObject.GlobalWarningDisplayOff()  # they look for the desktop's colour and terminology files
        for name, logic in self.logics.items():
            logic.SetMRMLApplicationLogic(self.logic)
            logic.SetMRMLScene(self.scene)
            self.logic.SetModuleLogic(name, logic)
        self.logic.SetColorLogic(self.logics["Colors"])
        vtkObject.GlobalWarningDisplayOn()
        self.scene.AddNode(slicer.vtkMRMLLayoutNode())
        self.scene.AddNode(_viridis())
        self.scene.AddObserver(self.scene.NodeAddedEvent, _file_in_tree, 10.0)
        self.scene.AddObserver(self.scene.NodeAboutToBeRemovedEvent, _take_from_tree)

    def _stand_in(self):
        write_launcher(self.folder.name)
        os.environ["PATH"] += os.pathsep + self.folder.name
        ctk = ModuleType("ctk")
        ctk.ctkSliderWidget = pythonqt.Class(widgets.ctkSliderWidget)
        ctk.ctkCollapsibleButton = pythonqt.Class(widgets.ctkCollapsibleButton)
        sys.modules.update({"qt": pythonqt.qt, "ctk": ctk, "slicer.ScriptedLoadableModule": scripted})
        slicer.qMRMLNodeComboBox = pythonqt.Class(widgets.qMRMLNodeComboBox)
        slicer.app = SimpleNamespace(
            layoutManager=lambda: self.views,
            applicationLogic=lambda: self.logic,
            topLevelWidgets=tuple,
            defaultScenePath=self.folder.name,
        )
        slicer.util.moduleSelector = lambda: SimpleNamespace(selectModule=lambda name: setattr(self, "module", name))
        editor = SimpleNamespace(self=lambda: SimpleNamespace(editor=self.editor))
        slicer.modules = SimpleNamespace(
            plots=SimpleNamespace(logic=lambda: self.logics["Plots"]),
            tables=SimpleNamespace(logic=lambda: self.logics["Tables"]),
            segmenteditor=SimpleNamespace(widgetRepresentation=lambda: editor),
        )

    def open_module(self):
        """The module's widget, made as the desktop makes it."""
        from ShapeMC import ShapeMCWidget

        parent = pythonqt.qt.QWidget()
        parent.setLayout(pythonqt.qt.QVBoxLayout())
        widget = ShapeMCWidget(parent)
        widget.setup()
        widget.enter()
        return widget

    def close_scene(self):
        self.scene.Clear(False)

    def run_until(self, condition, seconds=120):
        """Run the event loop, and return its longest stall in seconds."""
        deadline, longest = time.monotonic() + seconds, 0.0
        while True:
            start = time.monotonic()
            self.qt.processEvents()
            longest = max(longest, time.monotonic() - start)
            if pythonqt.slot_errors:
                raise pythonqt.slot_errors.pop()
            if condition():
                self.qt.processEvents()
                return longest
            if start > deadline:
                raise TimeoutError(f"still waiting after {seconds} s")
            time.sleep(0.005)


@calldata_type(VTK_OBJECT)
def _file_in_tree(scene, _, node):
    """The desktop's subject hierarchy does this, and the next, by itself."""
    if node.IsA("vtkMRMLStorableNode") and not node.GetHideFromEditors() and not scene.IsImporting():
        tree = scene.GetSubjectHierarchyNode()
        tree.CreateItem(tree.GetSceneItemID(), node)


@calldata_type(VTK_OBJECT)
def _take_from_tree(scene, _, node):
    if node.IsA("vtkMRMLStorableNode") and not scene.IsClosing():
        tree = scene.GetSubjectHierarchyNode()
        if item := tree.GetItemByDataNode(node):
            tree.RemoveItem(item, False, False)


def _viridis():
    """The desktop reads this table from a file."""
    node = slicer.vtkMRMLColorTableNode()
    node.SetTypeToUser()
    node.SetNumberOfColors(256)
    for index in range(256):
        node.SetColor(index, str(index), *map(float, mpl.colormaps["viridis"](index)))
    node.SetSingletonTag("FileViridis.txt")
    node.SetSaveWithScene(False)
    return node


@cache
def application():
    return Application()
