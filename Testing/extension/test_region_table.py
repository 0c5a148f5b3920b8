"""The table in which the user ticks the regions of a correction."""

import pytest
import qt
from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest

from ShapeMCLib.panel.region_table import RegionTable
from slicer_host.pythonqt import unwrap


def region(number, kind, applied):
    place = {"structure": "right-lung", "side": "right", "location": "superior lateral", "centre": [number, 2.0, 3.0]}
    evidence = {"evidence": "chest wall", "score": 1.2, "confidence": 0.995, "resembles": ""}
    return {"number": number, "applied": applied, "kind": kind, "depth": 12.0, "millilitres": 41.3, **place, **evidence}


@pytest.fixture
def table_and_calls():
    calls = []
    table = RegionTable(on_ticks=calls.append, on_select=lambda centre: calls.append(tuple(centre)))
    window = qt.QWidget()
    qt.QVBoxLayout(window).addWidget(table.widget)
    window.resize(360, 200)
    window.show()
    table.show([region(1, "dent", True), region(2, "leak", False)])
    yield table, calls
    window.close()


def test_only_the_users_clicks_are_reported(host, table_and_calls):
    table, calls = table_and_calls
    view = unwrap(table.widget)
    host.process_events()
    assert [view.item(1, column).text() for column in range(4)] == [
        "2 Leak",
        "−41 mL",
        "Chest wall",
        "Superior lateral",
    ]
    assert table.ticked_numbers == [1]
    assert not calls

    cell = view.visualItemRect(view.item(1, 0))
    QTest.mouseClick(view.viewport(), Qt.LeftButton, pos=QPoint(cell.left() + 10, cell.center().y()))
    host.process_events()
    assert [1, 2] in calls
    assert (2, 2.0, 3.0) in calls

    # Showing other ticks keeps the selected row, and showing no regions hides the table.
    calls.clear()
    table.show([region(1, "dent", False), region(2, "leak", True)])
    assert (table.ticked_numbers, view.currentRow()) == ([2], 1)
    table.show([])
    assert not view.isVisible()
    assert not calls
