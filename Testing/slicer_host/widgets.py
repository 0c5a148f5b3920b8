"""Stand-ins for the widgets of CTK and Slicer.

Each has the name of the real class, and only those properties, slots and signals of its header that the panel uses.
"""

import slicer
from PySide6.QtCore import Property, QObject, Qt, Signal
from PySide6.QtWidgets import QComboBox, QDoubleSpinBox, QGroupBox, QHBoxLayout, QSizePolicy, QSlider, QWidget

# These sizes only affect the pictures in the docs. They were set by trial.
SPIN_BOX_WIDTH_PIXELS = 90
COLLAPSED_HEIGHT_PIXELS = 20
UNLIMITED_HEIGHT_PIXELS = 10**6

SLIDER_POSITIONS_PER_UNIT = 100  # A QSlider takes only whole numbers, and the panel's sliders show two decimals.


def _stored_property(value_type, name):
    """Return a Qt property that the widget keeps in `_values` and changes in `_store`."""
    return Property(value_type, lambda self: self._values[name], lambda self, value: self._store(name, value))


def _spin_box_property(value_type, name):
    """Return a Qt property of a slider widget that is kept by its spin box."""

    def read(self):
        return self._spin_box.property(name)

    def write(self, value):
        self._spin_box.setProperty(name, value)
        self._update_slider()

    return Property(value_type, read, write)


def _lay_out_in_row(parent, *widgets):
    layout = QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)


class ctkSliderWidget(QWidget):
    """A slider beside a spin box. The spin box holds the value, and the slider only shows it."""

    valueChanged = Signal(float)

    value = _spin_box_property(float, "value")
    minimum = _spin_box_property(float, "minimum")
    maximum = _spin_box_property(float, "maximum")
    singleStep = _spin_box_property(float, "singleStep")
    pageStep = _spin_box_property(float, "pageStep")
    decimals = _spin_box_property(int, "decimals")
    suffix = _spin_box_property(str, "suffix")

    def __init__(self):
        super().__init__()
        self._slider = QSlider(Qt.Horizontal)
        self._spin_box = QDoubleSpinBox()
        self._spin_box.setFixedWidth(SPIN_BOX_WIDTH_PIXELS)
        _lay_out_in_row(self, self._slider, self._spin_box)
        self._spin_box.valueChanged.connect(self._on_value_changed)

    def _on_value_changed(self, value):
        self._update_slider()
        self.valueChanged.emit(value)

    def _update_slider(self):
        minimum = round(SLIDER_POSITIONS_PER_UNIT * self._spin_box.minimum())
        maximum = round(SLIDER_POSITIONS_PER_UNIT * self._spin_box.maximum())
        self._slider.setRange(minimum, maximum)
        self._slider.setValue(round(SLIDER_POSITIONS_PER_UNIT * self._spin_box.value()))


class ctkCollapsibleButton(QGroupBox):
    """A box with a title, which shrinks to the height of the title when it is collapsed."""

    text = _stored_property(str, "text")
    collapsed = _stored_property(bool, "collapsed")

    def __init__(self):
        super().__init__()
        self._values = {"text": "", "collapsed": False}
        self.setSizePolicy(QSizePolicy.Minimum, QSizePolicy.Preferred)

    def _store(self, name, value):
        self._values[name] = value
        is_collapsed = self._values["collapsed"]
        arrow = "▸" if is_collapsed else "▾"
        self.setTitle(f"{arrow} {self._values['text']}")
        self.setMaximumHeight(COLLAPSED_HEIGHT_PIXELS if is_collapsed else UNLIMITED_HEIGHT_PIXELS)


class qMRMLSortFilterProxyModel(QObject):
    """The filter of a node selector. It leaves out the nodes with the IDs `hiddenNodeIDs`."""

    hiddenNodeIDs = _stored_property("QStringList", "hiddenNodeIDs")

    def __init__(self):
        super().__init__()
        self._values = {"hiddenNodeIDs": []}

    def _store(self, name, value):
        self._values[name] = value


class qMRMLNodeComboBox(QWidget):
    """A choice among the scene's nodes of the classes `nodeTypes`, except hidden nodes.

    If `noneEnabled` is false and no listed node is chosen, it chooses the first one.
    """

    nodeActivated = Signal(object)

    nodeTypes = _stored_property("QStringList", "nodeTypes")
    noneEnabled = _stored_property(bool, "noneEnabled")
    addEnabled = _stored_property(bool, "addEnabled")
    removeEnabled = _stored_property(bool, "removeEnabled")

    def __init__(self):
        super().__init__()
        self._values = {"nodeTypes": [], "addEnabled": True, "removeEnabled": True, "noneEnabled": False}
        self._required_attributes = {}
        self._filter = qMRMLSortFilterProxyModel()
        self._scene = None
        self._current_node = None
        self._combo_box = QComboBox()
        # The real selector is as wide as its longest name when it is first shown.
        self._combo_box.setSizeAdjustPolicy(QComboBox.AdjustToContents)
        self.setSizePolicy(QSizePolicy.Preferred, QSizePolicy.Fixed)
        _lay_out_in_row(self, self._combo_box)

    def addAttribute(self, node_class, attribute):
        """List only those nodes of the class that have this attribute."""
        self._required_attributes[node_class] = attribute

    def setMRMLScene(self, scene):
        """Follow the nodes of the scene, until this widget is destroyed."""
        self._scene = scene
        events = (scene.NodeAddedEvent, scene.NodeRemovedEvent, scene.EndBatchProcessEvent)
        observers = [scene.AddObserver(event, lambda *_: self.setCurrentNode(self._current_node)) for event in events]

        def remove_observers(*_):
            for observer in observers:
                scene.RemoveObserver(observer)

        self.destroyed.connect(remove_observers)
        self.setCurrentNode(None)

    def sortFilterProxyModel(self):
        return self._filter

    def currentNode(self):
        return self._current_node

    def setCurrentNode(self, node):
        """Update the list, and choose the node if the list has it."""
        if self._scene.IsBatchProcessing():
            return
        listed_nodes = self._listed_nodes()
        if node in listed_nodes:
            self._current_node = node
        elif listed_nodes and not self._values["noneEnabled"]:
            self._current_node = listed_nodes[0]
        else:
            self._current_node = None

        # The first item is the one that the combo box shows.
        self._combo_box.clear()
        self._combo_box.addItem(self._current_node.GetName() if self._current_node else "None")
        self._combo_box.addItems([listed_node.GetName() for listed_node in listed_nodes])

    def _listed_nodes(self):
        nodes = []
        for node_class in self._values["nodeTypes"]:
            attribute = self._required_attributes.get(node_class)
            for node in slicer.util.getNodesByClass(node_class):
                has_attribute = attribute is None or node.GetAttribute(attribute) is not None
                is_hidden = node.GetHideFromEditors() or node.GetID() in self._filter.property("hiddenNodeIDs")
                if has_attribute and not is_hidden:
                    nodes.append(node)
        return nodes

    def _store(self, name, value):
        self._values[name] = value
