"""The table of cases."""

from html import escape
from typing import Any

import qt

from ShapeMCLib.cases import SceneCase

_COLUMNS = ("Case", "State", "Fit (mm)", "Litres", "Notes")
_STATES = {"ok": "Good", "check": "Check", "skipped": "Failed"}
_TINTS = {"Check": (255, 190, 0, 70), "Failed": (230, 50, 30, 80)}  # translucent, to suit light and dark styles


class CaseTable:
    def __init__(self) -> None:
        self.cases: list[SceneCase] = []
        self._rows: list[tuple[Any, ...]] = []
        table = self.widget = qt.QTableWidget()
        table.setColumnCount(len(_COLUMNS))
        table.setHorizontalHeaderLabels(list(_COLUMNS))
        table.setSelectionBehavior(qt.QAbstractItemView.SelectRows)
        table.setSelectionMode(qt.QAbstractItemView.SingleSelection)
        table.setEditTriggers(qt.QAbstractItemView.NoEditTriggers)
        table.verticalHeader().visible = False
        table.horizontalHeader().setStretchLastSection(True)
        table.wordWrap = False
        table.minimumHeight = 210

    @property
    def selected(self) -> SceneCase | None:
        row = self.widget.currentRow()
        return self.cases[row] if 0 <= row < len(self.cases) else None

    @property
    def selected_notes(self) -> str:
        return "" if self.selected is None else _cells(self.selected)[-1]

    def ticks(self) -> dict[SceneCase, bool]:
        return {case: self.widget.item(row, 0).checkState() == qt.Qt.Checked for row, case in enumerate(self.cases)}

    def show(self, cases: list[SceneCase]) -> None:
        rows = [(case.included, *_cells(case)) for case in cases]
        if (cases, rows) == (self.cases, self._rows):
            return
        selected, reordered = self.selected, cases != self.cases
        self.cases, self._rows = cases, rows
        self.widget.setRowCount(len(rows))
        for row, (included, *cells) in enumerate(rows):
            for column, text in enumerate(cells):
                item = qt.QTableWidgetItem(text)
                item.setToolTip(f"<p>{escape(text)}</p>" if text else "")
                if cells[1] in _TINTS:
                    item.setBackground(qt.QBrush(qt.QColor(*_TINTS[cells[1]])))
                if column == 0:
                    item.setCheckState(qt.Qt.Checked if included else qt.Qt.Unchecked)
                self.widget.setItem(row, column, item)
        for column in range(len(_COLUMNS) - 1):
            self.widget.resizeColumnToContents(column)
        self.widget.setCurrentCell(*((cases.index(selected), 0) if selected in cases else (-1, -1)))
        if reordered:
            self.widget.scrollToTop()  # where the worst are


def _cells(case: SceneCase) -> tuple[str, ...]:
    quality = case.quality
    state = _STATES.get(quality.get("status"), "New") if case.included else "Left out"
    numbers = (quality.get("model_to_case_mean_mm"), quality.get("volume_l"))
    notes = [quality.get("notes", ""), f"uses {case.edited_segmentation.GetName()}" if case.edited_segmentation else ""]
    return (
        case.name,
        state,
        *("" if n is None else f"{n:.2f}" if n >= 0.1 else f"{n:.2g}" for n in numbers),
        "; ".join(filter(None, notes)),
    )
