"""The proxy must refuse what PythonQt refuses, or the other tests prove nothing about the desktop."""

from functools import partial

import numpy as np
import pytest
import qt


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: qt.QLabel().text(),
        lambda: qt.QTableWidget().rowCount(),
        lambda: qt.QLabel(text="a"),
        lambda: setattr(qt.QLabel(), "mine", 1),
        lambda: setattr(qt.QSpinBox(), "value", np.int64(1)),
        lambda: qt.QPushButton().connect("clicked()", partial(print, 1)),
    ],
)
def test_what_only_pyside_accepts_is_refused(mistake):
    with pytest.raises((TypeError, AttributeError, ValueError)):
        mistake()


def test_an_exception_in_a_slot_fails_the_test(host):
    button = qt.QPushButton()
    assert button.connect("clicked()", lambda: 1 / 0) and not button.connect("clickd()", lambda: None)
    button.click()
    with pytest.raises(ZeroDivisionError):
        host.run_until(lambda: True)
