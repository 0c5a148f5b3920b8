"""A stand-in for Segment Editor's widget, around Slicer's own editor logic, which does the undo and the masking."""

import runpy
from pathlib import Path

import slicer
from PySide6.QtCore import QEvent
from PySide6.QtWidgets import QPushButton, QVBoxLayout, QWidget
from vtkmodules.util.numpy_support import vtk_to_numpy

from slicer_host import pythonqt

OPTIONS_WIDTH_PIXELS = 290  # what the desktop leaves beside the buttons of the effects, at the panel's default width
UNDO_STATES = 10  # as in the Segment Editor module


class ScriptedEffect:
    """The members of `qSlicerSegmentEditorScriptedEffect` that the extension uses, with their names in its header."""

    ModificationModeAdd = slicer.vtkSlicerSegmentEditorLogic.ModificationModeAdd
    ModificationModeRemove = slicer.vtkSlicerSegmentEditorLogic.ModificationModeRemove

    def __init__(self, logic, frame):
        self._logic = logic
        self._frame = frame
        self._self = None

    def setPythonSource(self, path):
        """Run the file, and make an object of the class that is named after it."""
        self._self = runpy.run_path(path)[Path(path).stem](self)

    def self(self):
        return self._self

    def parameterSetNode(self):
        return self._logic.GetSegmentEditorNode()

    def addOptionsWidget(self, widget):
        self._frame.layout().addWidget(pythonqt.unwrap(widget))

    def referenceGeometryImage(self):
        return self._logic.GetReferenceGeometryImage() if self._logic.UpdateReferenceGeometryImage() else None

    def defaultModifierLabelmap(self):
        return self._logic.GetModifierLabelmap() if self._logic.ResetModifierLabelmapToDefault() else None

    def saveStateForUndo(self):
        self._logic.SaveStateForUndo()

    def modifySegmentByLabelmap(self, node, segment_id, modifier, mode):
        is_per_segment = True
        bypass_masking = False
        self._logic.ModifySegmentByLabelmap(node, segment_id, modifier, mode, is_per_segment, bypass_masking)


class SegmentEditor:
    """An editor with the ShapeMC effect, and a user who paints in it and presses the effect's buttons.

    Attributes:
        logic: Slicer's `vtkSlicerSegmentEditorLogic`.
        node: The editor's parameter node, which holds the selection and the masking settings.
        effect: The extension's effect.
        frame: The PySide6 widget that holds the effect's options.
    """

    def __init__(self, application):
        from ShapeMC import EFFECT_FILE

        self.application = application
        self.node = application.scene.AddNewNodeByClass("vtkMRMLSegmentEditorNode")
        self.logic = slicer.vtkSlicerSegmentEditorLogic()
        self.logic.SetMRMLScene(application.scene)
        self.logic.SetSegmentationHistory(slicer.vtkSegmentationHistory())
        self.logic.SetMaximumNumberOfUndoStates(UNDO_STATES)
        self.logic.SetSegmentEditorNode(self.node)

        self.frame = QWidget()
        QVBoxLayout(self.frame).setContentsMargins(0, 0, 0, 0)
        self.frame.setFixedWidth(OPTIONS_WIDTH_PIXELS)
        self.frame.show()
        self._scripted_effect = ScriptedEffect(self.logic, self.frame)
        self._scripted_effect.setPythonSource(str(EFFECT_FILE))
        self.effect = self._scripted_effect.self()

    def close(self):
        self.effect.cleanup()
        self.logic.SetSegmentEditorNode(None)
        self.logic.SetMRMLScene(None)
        self.frame.deleteLater()
        self.application.qt.sendPostedEvents(None, QEvent.DeferredDelete)

    def start_segmentation(self, scan, *segment_names):
        """Edit a new segmentation of the scan, under the same transform. Its first segment is selected."""
        node = self.application.scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
        node.CreateDefaultDisplayNodes()
        node.SetAndObserveTransformNodeID(scan.GetTransformNodeID())
        node.SetReferenceImageGeometryParameterFromVolumeNode(scan)
        for name in segment_names:
            node.GetSegmentation().AddEmptySegment(name, name)  # The name is also the ID.
        self.logic.SetSegmentationNode(node)
        self.logic.SetSourceVolumeNode(scan)
        self.node.SetSelectedSegmentID(segment_names[0])
        return node

    def paint(self, voxels, segment_id=None, *, erase=False):
        """Make one stroke of the Paint or the Erase effect, over the true [k, j, i] voxels of the scan's grid."""
        editor = self._scripted_effect
        modifier = editor.defaultModifierLabelmap()
        vtk_to_numpy(modifier.GetPointData().GetScalars())[:] = voxels.ravel()
        modifier.Modified()
        mode = editor.ModificationModeRemove if erase else editor.ModificationModeAdd
        editor.saveStateForUndo()
        segment_id = segment_id or self.node.GetSelectedSegmentID()
        editor.modifySegmentByLabelmap(self.node.GetSegmentationNode(), segment_id, modifier, mode)

    def button(self, text):
        """Return the effect's only button whose text begins like this."""
        (button,) = (child for child in self.frame.findChildren(QPushButton) if child.text().startswith(text))
        return button

    def press(self, text, *, wait=True):
        """Press a button of the effect, which must be enabled and visible. By default, wait for any job."""
        self.application.process_events()
        button = self.button(text)
        assert button.isEnabled(), f"The button {text} is disabled."
        assert button.isVisible(), f"The button {text} is hidden."
        button.click()
        if wait:
            self.wait()

    def wait(self):
        """Run the event loop until the effect has no job."""
        self.application.process_events()
        self.application.run_until(lambda: not self.effect.options.is_busy)

    @property
    def message(self):
        """The message that the effect shows."""
        return self.effect.options.status.message.text
