"""Putting finished results into a folder without losing any file that is there.

A command that chooses the names of its files writes them as drafts first, and then moves them into place together.
A manifest lists the name and the digest of each file that ShapeMC wrote into the folder. Only those files are ever
overwritten or deleted. Any other file that is in the way, or a result that the user has edited, is moved to `kept/`.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from warnings import warn

from shapemc.cases.cache import file_digest
from shapemc.errors import InputError
from shapemc.io.files import atomic_write, cannot_write_error, move_file

KEPT_FOLDER = "kept"
EXPORT_MANIFEST_NAME = ".shapemc-files.json"  # A build has its manifest in its work folder instead.

Entry = tuple[str, str]  # a file's path relative to the folder, and the digest of its content


@dataclass(frozen=True)
class ResultFiles:
    """The results in a folder. Without a `manifest`, no file of the folder is known to be a result."""

    folder: Path
    manifest: Path | None

    def entries(self) -> set[Entry]:
        """Return what the manifest lists. A manifest that is missing or damaged lists nothing."""
        if self.manifest is None:
            return set()
        try:
            return {(str(name), str(digest)) for name, digest in json.loads(self.manifest.read_bytes())}
        except (FileNotFoundError, ValueError, TypeError):
            return set()

    def deletable(self, inputs: Iterable[Path]) -> set[str]:
        """Return the names of the unchanged results, except those in a folder from which inputs are read.

        The whole folder is spared, because it also holds the cases that the user excluded from the inputs.
        """
        input_folders = {file_identity(path if path.is_dir() else path.parent) for path in inputs}
        input_folders.discard(file_identity(self.folder))
        input_files = set(map(file_identity, inputs))
        entries = self.entries()
        names = set()
        for name in {name for name, _ in entries}:
            path = self.folder / name
            is_input = file_identity(path) in input_files or file_identity(path.parent) in input_folders
            if not is_input and path.is_file() and (name, file_digest(path)) in entries:
                names.add(name)
        return names

    def publish(self, drafts_folder: Path, inputs: Collection[Path], *, delete_others: bool) -> list[str]:
        """Move the drafts into the folder, and return a note on each file that was moved to `kept/`.

        Args:
            drafts_folder: holds the new files under their final names. It is on the same drive as the folder.
            inputs: the files and folders that were read. A draft that would change one of them is refused.
            delete_others: whether to delete the earlier results that no draft replaces.
        """
        drafts = {name: drafts_folder / name for name in relative_files(drafts_folder)}
        new_entries = {(name, file_digest(path)) for name, path in drafts.items()}
        old_entries = self.entries()
        known_entries = old_entries | new_entries
        in_the_way = {name: file_digest(self.folder / name) for name in drafts if (self.folder / name).is_file()}
        check_no_input_among([self.folder / name for name, _ in in_the_way.items() - new_entries], inputs)
        for name in drafts:
            if (self.folder / name).is_dir():
                raise InputError(f"{self.folder / name}: This is a folder, but a result has that name. Rename it.")
        obsolete = self.deletable(inputs) - drafts.keys() if delete_others else set()

        # Moving a file onto itself fails if a spreadsheet holds it open. That stops the job before the first change.
        for name in sorted({*in_the_way, *obsolete}):
            move_file(self.folder / name, self.folder / name)

        # If a crash interrupts the moves, the next job must recognize both the old and the new files as results.
        self._write_manifest(known_entries)

        # Obsolete results are deleted first, because a.vtp and A.vtp are the same file on Windows and macOS.
        for name in obsolete:
            (self.folder / name).unlink(missing_ok=True)

        notes = []
        for name, draft in drafts.items():
            destination = self.folder / name
            if destination.exists() and (name, in_the_way.get(name)) not in known_entries:
                backup = self._move_to_kept(destination)
                notes.append(f"{name} was changed, or written by something else, so it is now {backup}.")
            destination.parent.mkdir(parents=True, exist_ok=True)
            move_file(draft, destination)

        remaining_entries = set() if delete_others else {entry for entry in old_entries if entry[0] not in drafts}
        self._write_manifest(remaining_entries | new_entries)
        return notes

    def _move_to_kept(self, path: Path) -> str:
        """Move a file to the first `kept/<number>/` that has none of its name, and return its new relative path."""
        number = 1
        while (self.folder / KEPT_FOLDER / str(number) / path.name).exists():
            number += 1
        backup = self.folder / KEPT_FOLDER / str(number) / path.name
        backup.parent.mkdir(parents=True, exist_ok=True)
        move_file(path, backup)
        return backup.relative_to(self.folder).as_posix()

    def _write_manifest(self, entries: set[Entry]) -> None:
        if self.manifest is not None:
            with atomic_write(self.manifest) as draft:
                draft.write_text(json.dumps(sorted(entries)), encoding="utf-8")


@contextmanager
def adding_results(folder: Path, inputs: Collection[Path] = (), *, with_manifest: bool = True) -> Iterator[Path]:
    """Yield a folder for drafts, and add them to `folder` once the block has succeeded. Nothing is deleted.

    A warning names each file that was moved to `kept/`. Results that are the same in every run need no manifest.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary_folder = TemporaryDirectory(prefix=".draft-", dir=folder, ignore_cleanup_errors=True)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise cannot_write_error(folder, error) from error
    with temporary_folder as drafts:
        try:
            yield Path(drafts)
        except InputError as error:  # The user knows the files by their final names.
            raise InputError(str(error).replace(str(Path(drafts)), str(folder))) from error
        results = ResultFiles(folder, folder / EXPORT_MANIFEST_NAME if with_manifest else None)
        notes = results.publish(Path(drafts), inputs, delete_others=False)
    for note in notes:
        warn(f"{folder}: {note}", stacklevel=2)


def check_no_input_among(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse results that would take the place of an input."""
    input_files = set(map(file_identity, inputs))
    for path in sorted(outputs):
        if file_identity(path) in input_files:
            raise InputError(f"The input {path} would be overwritten. Write the results into another folder.")


def relative_files(folder: Path) -> list[str]:
    """Return the sorted paths of all files in and below a folder, relative to it and with forward slashes."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def file_identity(path: Path) -> str:
    """Return a text that is equal for two paths of one file. macOS ignores letter case, but `resolve` keeps it."""
    return str(path.resolve()).casefold()
