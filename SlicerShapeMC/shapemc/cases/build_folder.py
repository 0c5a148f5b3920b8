"""Scores and variances as table rows."""

import json
import shutil
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.cache import ResultCache, file_digest
from shapemc.cases.sources import WORK_FOLDER, case_stem, safe_name
from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, expand_home, move_file
from shapemc.io.tables import read_table
from shapemc.models.model import Model

# A build's folder: one build at a time, and no earlier result lost.


@dataclass(frozen=True)
class OutputFolder:
    """Results are written under `drafts`, and `publish` moves them into `folder` once they are all there."""

    folder: Path

    @property
    def store(self) -> ResultCache:
        return ResultCache(self.folder / WORK_FOLDER)

    @property
    def drafts(self) -> Path:
        return self.store.folder / "drafts"

    def publish(self, spare: set[Path], job: str = "build") -> list[str]:
        """Replace the last such `job`'s files by the drafts, and return notes on the files that had to be kept.

        A file that no such job wrote, or that was changed since, is moved to `kept/` and not overwritten.
        The files in `spare`, which are the inputs, are never removed.
        """
        ledger = self.store.folder / f"{job}-files.json"
        written: list[list[str]] = json.loads(ledger.read_bytes()) if ledger.exists() else []
        drafts = {path.relative_to(self.drafts).as_posix(): path for path in self.drafts.rglob("*") if path.is_file()}
        inputs = set(map(_identity, spare))
        if clashes := [name for name in drafts if _identity(self.folder / name) in inputs]:
            raise InputError(f"The input {self.folder / clashes[0]} would be overwritten. Build into another folder.")
        fresh = [[name, file_digest(path)] for name, path in drafts.items()]
        paths = {name: self.folder / name for name in sorted({name for name, _ in written} | drafts.keys())}
        for path in filter(Path.is_file, paths.values()):
            move_file(path, path)  # stop before the first change if a spreadsheet holds one
        _write_json(ledger, written + fresh)  # both are ours, wherever a crash stops the moves
        ours = {name for name, path in paths.items() if path.is_file() and [name, file_digest(path)] in written + fresh}
        for name in ours - drafts.keys():  # first, as on Windows and macOS a.vtp is the same file as A.vtp
            if _identity(paths[name]) not in inputs:
                paths[name].unlink(missing_ok=True)
        notes = []
        for name, draft in sorted(drafts.items()):
            if paths[name].exists() and name not in ours:
                place = self._keep(paths[name])
                notes.append(f"{name} was changed, or written by something else, so it is now {place}.")
            paths[name].parent.mkdir(exist_ok=True)
            move_file(draft, paths[name])
        _write_json(ledger, fresh)
        return notes

    def _keep(self, path: Path) -> str:
        places = (self.folder / "kept" / str(number) / path.name for number in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        move_file(path, place)
        return place.relative_to(self.folder).as_posix()


@contextmanager
def locked_output(folder: FilePath) -> Iterator[OutputFolder]:
    """The folder, for this build alone."""
    output = OutputFolder(expand_home(folder).absolute())
    try:
        output.store.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: Cannot write here ({error.strerror}). Choose another output folder.") from error
    # SQLite's is the standard library's one file lock that works on every system, and it ends with its process.
    with closing(sqlite3.connect(output.store.folder / "lock", timeout=0)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            raise InputError(
                f"{folder}: Another build is using this folder ({error}). Wait, or choose another."
            ) from error
        try:
            _sweep(output)
            yield output
        finally:
            _sweep(output)


def _identity(path: Path) -> str:
    return str(path.resolve()).casefold()  # macOS ignores letter case, but keeps it in a resolved path


def _sweep(output: OutputFolder) -> None:
    shutil.rmtree(output.drafts, ignore_errors=True)
    for draft in output.store.folder.glob(".draft-*"):
        draft.unlink(missing_ok=True)


def _write_json(path: Path, value: object) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(value), encoding="utf-8")


# Scores and variances as table rows.


Rows = list[dict[str, Any]]


def score_rows(names: Sequence[str], scores: Floats) -> Rows:
    """A row for each case, with its (k,) coefficients in standard deviations."""
    columns = [f"mode_{mode}" for mode in range(1, scores.shape[1] + 1)]
    rows = zip(names, scores.round(6).tolist(), strict=True)
    return [{"case": name, **dict(zip(columns, row, strict=True))} for name, row in rows]


def variance_rows(model: Model) -> Rows:
    """A row for each mode. Shares are of all the variance, with the noise."""
    shares = model.shares
    columns = zip(model.variances.tolist(), shares.tolist(), np.cumsum(shares).tolist(), strict=True)
    return [
        {"mode": mode, "variance_mm2": variance, "share": share, "cumulative_share": cumulative}
        for mode, (variance, share, cumulative) in enumerate(columns, 1)
    ]


def joined_to(rows: Sequence[Mapping[str, Any]], path: FilePath) -> Rows:
    """The rows, with the columns of the user's table after `case`. A case that the table lacks gets empty cells."""
    table = read_table(path, "case")
    columns = [column for column in (table[0] if table else ()) if column != "case"]
    if clashes := [column for column in columns if column in rows[0]]:
        raise InputError(f"{path}: The scores have a column named {clashes[0]!r} too. Rename yours.")
    joined, names = [], {row["case"] for row in rows}
    loose = [(_loosely(own["case"]), own) for own in table if own["case"] not in names]
    for row in rows:
        exact = [own for own in table if own["case"] == row["case"]]
        found = exact or [own for name, own in loose if name == _loosely(row["case"])]
        if len(found) > 1:
            raise InputError(f"{path}: {len(found)} rows match the case {row['case']}. Keep one.")
        joined.append(
            {"case": row["case"], **{column: found[0][column] if found else None for column in columns}, **row}
        )
    if not any(own["case"] in names for own in table) and not {name for name, _ in loose} & set(map(_loosely, names)):
        raise InputError(
            f"{path}: No row names a case of this build, such as {rows[0]['case']}. Check its case column."
        )
    return joined


def _loosely(name: str) -> str:
    """Users write file names, and spreadsheets drop leading zeros."""
    bare = safe_name(case_stem(PureWindowsPath(name))).casefold()
    return bare.lstrip("0") if bare.isdecimal() else bare
