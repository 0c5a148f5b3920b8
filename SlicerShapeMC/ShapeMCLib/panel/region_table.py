"""The table of a correction's regions, in which the user ticks those that are applied.

It needs no panel, so that both the Correct tab and the Segment Editor effect can use it.
"""

from collections.abc import Callable, Sequence
from html import escape

import qt

from ShapeMCLib.panel import desktop
from ShapeMCLib.regions import RegionRecord, format_millilitres

# The title of each column, and its tooltip.
COLUMNS = {
    "Apply": "Tick the regions to change. A dent is filled, and a leak is removed.",
    "Volume": "The volume that the change adds or removes.",
    "Evidence": (
        "Shape: the model finds the region implausible. Chest wall: the CT shows tissue between lung and ribs. "
        "Effusion? or Vessel?: in the CT, that tissue does not look like lung."
    ),
    "Place": "Where the region lies in the structure.",
}
MAX_VISIBLE_ROWS = 4  # A longer table scrolls, so that the buttons below it stay in view on a small screen.
ROW_PADDING_PIXELS = 6  # chosen by eye


class RegionTable:
    """One row for each region, with a check box. Add `widget` to a layout. It is hidden while it has no rows.

    Args:
        on_ticks: Called with the numbers of all ticked regions, when the user changes a tick.
        on_select: Called with the centre of a region in RAS mm, when the user clicks its row or moves to it by key.
    """

    def __init__(self, on_ticks: Callable[[list[int]], object], on_select: Callable[[list[float]], object]) -> None:
        self._on_ticks = on_ticks
        self._on_select = on_select
        self._regions: list[RegionRecord] = []
        self._is_filling = False

        self.widget = qt.QTableWidget()
        self.widget.setColumnCount(len(COLUMNS))
        self.widget.setHorizontalHeaderLabels(list(COLUMNS))
        for column, tooltip in enumerate(COLUMNS.values()):
            desktop.set_tooltip(self.widget.horizontalHeaderItem(column), tooltip)
        self.widget.setSelectionBehavior(qt.QAbstractItemView.SelectRows)
        self.widget.setSelectionMode(qt.QAbstractItemView.SingleSelection)
        self.widget.setEditTriggers(qt.QAbstractItemView.NoEditTriggers)
        self.widget.setHorizontalScrollBarPolicy(qt.Qt.ScrollBarAlwaysOff)
        self.widget.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        self.widget.wordWrap = False
        self.widget.horizontalHeader().setStretchLastSection(True)
        self.widget.horizontalHeader().highlightSections = False
        rows = self.widget.verticalHeader()
        rows.visible = False
        rows.minimumSectionSize = 1
        rows.defaultSectionSize = self.widget.fontMetrics().height() + ROW_PADDING_PIXELS
        self.widget.hide()

        self.widget.connect("cellChanged(int,int)", self._report_ticks)
        self.widget.connect("itemSelectionChanged()", self._report_selection)
        self.widget.connect("cellClicked(int,int)", self._select_clicked_row)

    @property
    def ticked_numbers(self) -> list[int]:
        """The numbers of the ticked regions, as `Correction.apply` takes them."""
        numbers = []
        for row, region in enumerate(self._regions):
            if self.widget.item(row, 0).checkState() == qt.Qt.Checked:
                numbers.append(region["number"])
        return numbers

    def show(self, regions: Sequence[RegionRecord]) -> None:
        """List the regions, and tick those that are applied. This calls neither `on_ticks` nor `on_select`."""
        self._is_filling = True
        try:
            if _without_state(regions) != _without_state(self._regions):
                self._fill(regions)
            self._regions = list(regions)
            for row, region in enumerate(regions):
                self.widget.item(row, 0).setCheckState(qt.Qt.Checked if region["applied"] else qt.Qt.Unchecked)
        finally:
            self._is_filling = False
        self.widget.visible = bool(regions)

    def _fill(self, regions: Sequence[RegionRecord]) -> None:
        self.widget.setRowCount(0)  # This also removes the selection.
        self.widget.setRowCount(len(regions))
        has_several_structures = len({region["structure"] for region in regions}) > 1
        for row, region in enumerate(regions):
            for column, text in enumerate(_cell_texts(region, with_structure=has_several_structures)):
                item = qt.QTableWidgetItem(text)
                desktop.set_tooltip(item, escape(_describe(region)))
                if column == 0:
                    item.setCheckState(qt.Qt.Unchecked)
                self.widget.setItem(row, column, item)
        for column in range(len(COLUMNS) - 1):  # The last column takes the remaining width.
            self.widget.resizeColumnToContents(column)

        header_height = self.widget.horizontalHeader().sizeHint.height()
        rows_height = min(len(regions), MAX_VISIBLE_ROWS) * self.widget.verticalHeader().defaultSectionSize
        self.widget.setFixedHeight(header_height + rows_height + 2 * self.widget.frameWidth)

    def _report_ticks(self) -> None:
        if not self._is_filling:
            self._on_ticks(self.ticked_numbers)

    def _select_clicked_row(self, row: int) -> None:
        """Select the row, which Qt does not do for a click on its check box. A selected row is reported again."""
        if row == self._selected_row():
            self._report_selection()
        else:
            self.widget.selectRow(row)

    def _report_selection(self) -> None:
        row = self._selected_row()
        if not self._is_filling and row is not None:
            self._on_select(self._regions[row]["centre"])

    def _selected_row(self) -> int | None:
        items = self.widget.selectedItems()
        return items[0].row() if items else None


def _without_state(regions: Sequence[RegionRecord]) -> list[RegionRecord]:
    return [{**region, "applied": False} for region in regions]


def _cell_texts(region: RegionRecord, *, with_structure: bool) -> tuple[str, ...]:
    sign = "−" if region["kind"] == "leak" else "+"
    place = _place(region) if with_structure else region["location"]
    doubt = region["resembles"].rpartition(" ")[2]  # "effusion" or "vessel"
    return (
        f"{region['number']} {region['kind'].capitalize()}",
        sign + format_millilitres(region["millilitres"]),
        f"{doubt.capitalize()}?" if doubt else region["evidence"].capitalize(),
        place.capitalize(),
    )


def _place(region: RegionRecord) -> str:
    return f"{region['structure'].replace('-', ' ')}, {region['location']}"


def _describe(region: RegionRecord) -> str:
    """Return the tooltip of a row, which has room for what the columns leave out."""
    size = f"{format_millilitres(region['millilitres'])} and {region['depth']:.0f} mm deep"
    share = f"{region['confidence']:.1%}" if region["confidence"] < 0.999 else "over 99.9%"
    return (
        f"A {region['kind']} of {size}: {_place(region)}. "
        f"The {region['evidence']} test finds nothing as abnormal in {share} of healthy structures."
    )
