"""The table node that holds the variables of a study, such as each case's group, age and sex."""

import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from shapemc import InputError
from shapemc.interop import FilePath, read_table
from ShapeMCLib.nodes.scene import DERIVED, Node
from ShapeMCLib.nodes.tables import add_editable_table, column_names

CASE_COLUMN = "case"

# The empty columns of a new table. The user fills in those that the study needs, and can rename them.
NEW_COLUMNS = ("group", "age", "sex", "patient", "other")


def add_new_table(case_names: Iterable[str]) -> Node:
    """Add a table that has a row for each case, for the user to fill in."""
    names = list(case_names)
    empty_columns = {column: [""] * len(names) for column in NEW_COLUMNS}
    return add_editable_table({CASE_COLUMN: names, **empty_columns}, "Variables")


def load_table(path: FilePath, case_names: Iterable[str]) -> Node:
    """Add a CSV file as a table. Unlike Slicer's reader, the library's also takes semicolons and decimal commas."""
    rows = read_table(path, CASE_COLUMN, known_keys=set(case_names))
    if not rows:
        raise InputError(f"{path}: The table has no rows below its header. Add a row for each case.")
    columns = {_storable(column): [_storable(row[column]) for row in rows] for column in rows[0]}
    return add_editable_table(columns, Path(path).stem)


def clean_pasted_cells(table: Node | None) -> None:
    """Make the cells of a table of ShapeMC safe to save. Pasting from a spreadsheet can leave a line break in each."""
    if table is None or not table.GetAttribute(DERIVED):
        return
    for row, column in product(range(table.GetNumberOfRows()), range(table.GetNumberOfColumns())):
        text = table.GetCellText(row, column)
        if _storable(text) != text:
            table.SetCellText(row, column, _storable(text).strip())


def _storable(text: str) -> str:
    """Replace tabs, line breaks and straight quotes. With those, Slicer would shift cells when it reopens the scene."""
    return re.sub(r"[\t\r\n]+", " ", text).replace('"', "”")


def variable_names(table: Node | None) -> list[str]:
    """Return the names of the columns that can be tested: all that hold any value, except the names of the cases."""
    if table is None:
        return []
    names = [name for name, cells in named_columns(table) if name.casefold() != CASE_COLUMN and any(cells)]
    return list(dict.fromkeys(names))


def table_columns(table: Node) -> dict[str, list[str]]:
    """Return the cells of a table node as text, by the names of its columns."""
    columns = named_columns(table)
    names = [name.casefold() for name, _ in columns]
    # Without this column the library would go by the order of the rows, and the user cannot see the cases' order.
    if CASE_COLUMN not in names:
        raise InputError(f"{table.GetName()} has no column named case. Give that name to the column of cases' names.")
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{table.GetName()} has two columns named {name}. Rename one.")
    return dict(columns)


def named_columns(table: Node) -> list[tuple[str, list[str]]]:
    """Return the name and the cells of each column that has a name. Unlike `table_columns`, this checks nothing."""
    rows = range(table.GetNumberOfRows())
    return [
        (name.strip(), [table.GetCellText(row, column).strip() for row in rows])
        for column, name in enumerate(column_names(table))
        if name.strip()
    ]
