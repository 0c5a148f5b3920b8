"""The check that an anonymous build leaves no case's name and no slice of a CT in its folder.

A build replaces or deletes its own earlier results. Other results stay: an evaluation, a study, an export, the files
in `kept/`, and all results whose manifest was deleted with the work folder. These are searched for the names of the
present cases, and for the names that the folder's tables list. The user's own files elsewhere in the folder, such as
the scans, are not searched.
"""

import html
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from shapemc.cases.result_files import EXPORT_MANIFEST_NAME, ResultFiles, relative_files
from shapemc.cases.sources import WORK_FOLDER
from shapemc.errors import InputError
from shapemc.io.files import file_ending, visible_files, visible_folders
from shapemc.io.tables import read_table
from shapemc.report.page import CONTENTS_WITH_CT

CASE_TABLES = ("cases.csv", "scores.csv")
RESULT_FOLDERS = re.compile(
    r"shapes|vectors|fields|segmentations|transforms|kept|evaluation|study|landmarks|.+_(shapes|particles)"
)
TEXT_ENDINGS = (".csv", ".html", ".json", ".mrk.json", ".svg", ".swproj")

# The names that `anonymize` gives identify nobody. Nor does a short number, which any table of results may hold.
HARMLESS_NAME = re.compile(r"case_\d+|\d{0,4}")

# In a text file, a name counts only as a whole cell, string or element. These characters may stand around it.
CELL_DELIMITERS = r"""[\n\r\t,;"'<>]"""


def check_no_names_remain(folder: Path, case_names: Iterable[str], replaced: Collection[str]) -> None:
    """Refuse a folder in which a result that names a case, or that shows its CT, would remain.

    Args:
        folder: the output folder.
        case_names: the real names of the present cases.
        replaced: the relative paths of the files that the job replaces or deletes.
    """
    results = _earlier_results(folder)
    for path in (folder / result for result in results if result not in replaced):
        if path.suffix == ".html" and CONTENTS_WITH_CT.encode() in path.read_bytes():
            raise _refusal(path, "names a case or shows its CT")

    names = {*case_names, *_names_in_tables(folder / result for result in results)}
    names = {name for name in names if not HARMLESS_NAME.fullmatch(name)}
    if not names:
        return
    spellings = {spelling for name in names for spelling in (name, html.escape(name), json.dumps(name)[1:-1])}
    any_name = "|".join(map(re.escape, sorted(spellings)))
    name_in_path = re.compile(rf"(?<![^\W_])({any_name})(?![^\W_])")  # with no letter or digit beside it
    name_in_text = re.compile(rf"{CELL_DELIMITERS}({any_name}){CELL_DELIMITERS}")

    for result in results:
        if result in replaced:
            continue
        path = folder / result
        text = path.read_text(encoding="utf-8", errors="replace") if file_ending(path) in TEXT_ENDINGS else ""
        if name_in_path.search(path.name) or name_in_text.search(text):
            raise _refusal(path, "names a case")


def _refusal(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: This earlier result {cause}, and `anonymize` would leave it in the folder. "
        "Write the anonymous results into a new folder."
    )


def _earlier_results(folder: Path) -> list[str]:
    """Return the relative paths of the files that ShapeMC may have written, except those of the work folders."""
    exported = {name for name, _ in ResultFiles(folder, folder / EXPORT_MANIFEST_NAME).entries()}
    results = [path.name for path in visible_files(folder) if path.name in {*CASE_TABLES, "report.html", *exported}]
    for subfolder in visible_folders(folder):
        has_results = any((subfolder / name).exists() for name in (WORK_FOLDER, EXPORT_MANIFEST_NAME, "scores.csv"))
        if has_results or RESULT_FOLDERS.fullmatch(subfolder.name):
            results += [f"{subfolder.name}/{name}" for name in relative_files(subfolder) if WORK_FOLDER not in name]
    return results


def _names_in_tables(paths: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for path in paths:
        if path.name in CASE_TABLES:
            with suppress(InputError):  # The user may have replaced the table with anything.
                names.update(row["case"] for row in read_table(path, "case"))
    return names
