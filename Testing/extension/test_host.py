"""The stand-in for PythonQt. If it accepted what PythonQt refuses, the panel could pass its tests and still fail."""

from functools import partial

import numpy as np
import pytest
import qt

CALLS_THAT_PYTHONQT_REFUSES = {
    "text property as a method": lambda: qt.QLabel().text(),
    "number property as a method": lambda: qt.QTableWidget().rowCount(),
    "keyword argument": lambda: qt.QLabel(text="a"),
    "new attribute": lambda: setattr(qt.QLabel(), "new_attribute", 1),
    "NumPy scalar": lambda: setattr(qt.QSpinBox(), "value", np.int64(1)),
    "partial as a slot": lambda: qt.QPushButton().connect("clicked()", partial(print, 1)),
}


@pytest.mark.parametrize("name", CALLS_THAT_PYTHONQT_REFUSES)
def test_call_that_only_pyside_accepts_is_refused(name):
    call = CALLS_THAT_PYTHONQT_REFUSES[name]
    with pytest.raises((TypeError, AttributeError, ValueError)):
        call()


def test_connecting_a_misspelt_signal_returns_false():
    assert not qt.QPushButton().connect("clickd()", lambda: None)


def test_exception_in_a_slot_is_raised_by_the_event_loop(host):
    button = qt.QPushButton()
    assert button.connect("clicked()", lambda: 1 / 0)
    button.click()
    with pytest.raises(ZeroDivisionError):
        host.process_events()


def test_layouts_can_be_switched_also_after_a_scene_was_closed(host):
    host.close_scene()
    layout_node = host.scene.GetFirstNodeByClass("vtkMRMLLayoutNode")
    layout_node.SetViewArrangement(layout_node.SlicerLayoutConventionalPlotView)
    assert "vtkMRMLPlotViewNode" in layout_node.GetCurrentLayoutDescription()
