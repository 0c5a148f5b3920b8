"""Slicer's and CTK's widgets, with just those properties, slots and signals of their headers that we use."""

import slicer
from PySide6.QtCore import Property, Qt, Signal
from PySide6.QtWidgets import QComboBox, QDoubleSpinBox, QGroupBox, QHBoxLayout, QSizePolicy, QSlider, QWidget


def _stored(kind, name):
    return Property(kind, lambda self: self._values[name], lambda self, value: self._set(name, value))


def _side_by_side(parent, *widgets):
    layout = QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)


class ctkSliderWidget(QWidget):
    valueChanged = Signal(float)

    def __init__(self):
        super().__init__()
        self._box, self._slider = QDoubleSpinBox(), QSlider(Qt.Horizontal)
        self._box.setFixedWidth(90)
        _side_by_side(self, self._slider, self._box)
        self._box.valueChanged.connect(self._changed)

    def _changed(self, value):
        self._place()
        self.valueChanged.emit(value)

    def _place(self):
        self._slider.setRange(round(100 * self._box.minimum()), round(100 * self._box.maximum()))
        self._slider.setValue(round(100 * self._box.value()))

    @staticmethod
    def _of_box(kind, name):
        def write(self, value):
            self._box.setProperty(name, value)
            self._place()

        return Property(kind, lambda self: self._box.property(name), write)

    value, minimum, maximum = _of_box(float, "value"), _of_box(float, "minimum"), _of_box(float, "maximum")
    singleStep, pageStep = _of_box(float, "singleStep"), _of_box(float, "pageStep")
    decimals, suffix = _of_box(int, "decimals"), _of_box(str, "suffix")


class ctkCollapsibleButton(QGroupBox):
    def __init__(self):
        super().__init__()
        self._values = {"text": "", "collapsed": False}
        self.setSizePolicy(QSizePolicy.Minimum, QSizePolicy.Preferred)

    def _set(self, name, value):
        self._values[name] = value
        self.setTitle(("▸ " if self._values["collapsed"] else "▾ ") + self._values["text"])
        self.setMaximumHeight(20 if self._values["collapsed"] else 10**6)

    text, collapsed = _stored(str, "text"), _stored(bool, "collapsed")


class qMRMLNodeComboBox(QWidget):
    """Lists the scene's unhidden nodes of `nodeTypes`, and chooses the first if it must have a choice."""

    nodeActivated = Signal(object)

    def __init__(self):
        super().__init__()
        self._values = {"nodeTypes": [], "addEnabled": True, "removeEnabled": True, "noneEnabled": False}
        self._box, self._attributes, self._scene, self._current = QComboBox(), {}, None, None
        self._box.setSizeAdjustPolicy(QComboBox.AdjustToContents)  # as it is when first shown
        self.setSizePolicy(QSizePolicy.Preferred, QSizePolicy.Fixed)
        _side_by_side(self, self._box)

    def _set(self, name, value):
        self._values[name] = value

    nodeTypes, noneEnabled = _stored("QStringList", "nodeTypes"), _stored(bool, "noneEnabled")
    addEnabled, removeEnabled = _stored(bool, "addEnabled"), _stored(bool, "removeEnabled")

    def addAttribute(self, kind, name):
        self._attributes[kind] = name

    def setMRMLScene(self, scene):
        self._scene = scene
        events = scene.NodeAddedEvent, scene.NodeRemovedEvent, scene.EndBatchProcessEvent
        self._tags = [scene.AddObserver(event, lambda *_: self.setCurrentNode(self._current)) for event in events]
        self.destroyed.connect(lambda *_, tags=self._tags: [scene.RemoveObserver(tag) for tag in tags])
        self.setCurrentNode(None)

    def currentNode(self):
        return self._current

    def setCurrentNode(self, node):
        if self._scene.IsBatchProcessing():
            return
        listed = [
            found
            for kind in self._values["nodeTypes"]
            for found in slicer.util.getNodesByClass(kind)
            if not found.GetHideFromEditors()
            and (kind not in self._attributes or found.GetAttribute(self._attributes[kind]) is not None)
        ]
        fallback = None if self._values["noneEnabled"] else next(iter(listed), None)
        self._current = node if node in listed else fallback
        self._box.clear()
        self._box.addItems([one.GetName() if one else "None" for one in (self._current, *listed)])
