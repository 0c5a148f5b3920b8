"""A build's folder: one build at a time, and no earlier result lost."""

import json
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from shapemc.errors import InputError
from shapemc.io.files import FilePath, expanded, move, replacing
from shapemc.workflows.folders import WORK_FOLDER
from shapemc.workflows.store import Store, file_digest


@dataclass(frozen=True)
class Output:
    """Results are written under `drafts`, and `publish` moves them into `folder` once they are all there."""

    folder: Path

    @property
    def store(self) -> Store:
        return Store(self.folder / WORK_FOLDER)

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
            move(path, path)  # stop before the first change if a spreadsheet holds one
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
            move(draft, paths[name])
        _write_json(ledger, fresh)
        return notes

    def _keep(self, path: Path) -> str:
        places = (self.folder / "kept" / str(number) / path.name for number in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        move(path, place)
        return place.relative_to(self.folder).as_posix()


@contextmanager
def claimed(folder: FilePath) -> Iterator[Output]:
    """The folder, for this build alone."""
    output = Output(expanded(folder).absolute())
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


def _sweep(output: Output) -> None:
    shutil.rmtree(output.drafts, ignore_errors=True)
    for draft in output.store.folder.glob(".draft-*"):
        draft.unlink(missing_ok=True)


def _write_json(path: Path, value: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value), encoding="utf-8")
