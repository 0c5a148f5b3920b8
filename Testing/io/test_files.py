"""File names, folder listings and safe writing."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from shapemc import InputError
from shapemc.cases.cache import read_record, write_record
from shapemc.io.files import atomic_write, check_distinct, read_text, visible_files, visible_folders


def write(path, text):
    with atomic_write(path) as draft:
        draft.write_text(text)


@pytest.fixture
def move_errors(monkeypatch):
    """A list of the exceptions that the next moves raise, as they do on Windows while a file is open."""
    errors = []
    original_replace = Path.replace

    def failing_replace(source, target):
        if errors:
            raise errors.pop()
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", failing_replace)
    return errors


def test_writing_is_tried_again_while_the_file_is_open(tmp_path, move_errors):
    move_errors += [PermissionError] * 2
    write(tmp_path / "a.csv", "new")
    assert read_text(tmp_path / "a.csv") == "new"


def test_a_file_that_stays_open_is_named_in_the_error_and_is_unchanged(tmp_path, move_errors):
    write(tmp_path / "a.csv", "old")
    if sys.platform != "win32":  # Windows itself refuses to replace the open file.
        move_errors += [PermissionError] * 99
    with (tmp_path / "a.csv").open(), pytest.raises(InputError, match=r"a\.csv: The file is open in another program"):
        write(tmp_path / "a.csv", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "cause"), [("file/a.csv", "Cannot write here"), ("folder", "This is a folder")])
def test_a_path_that_cannot_be_written_is_refused_with_the_cause(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match=cause):
        write(tmp_path / name, "new")


def test_a_leading_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    write("~/a.csv", "new")
    assert read_text("~/a.csv") == (tmp_path / "a.csv").read_text() == "new"
    with pytest.raises(InputError, match="never overwritten"):
        check_distinct("~/a.csv", tmp_path / "a.csv")


def test_hidden_files_and_system_files_are_not_listed(tmp_path):
    for name in ("b.nrrd", "C.nrrd", "._b.nrrd", ".DS_Store", "Thumbs.db", "desktop.ini", "~$ages.xlsx"):
        (tmp_path / name).touch()
    for name in ("p1", "__MACOSX", "$RECYCLE.BIN", "System Volume Information"):
        (tmp_path / name).mkdir()
    assert [path.name for path in visible_files(tmp_path) + visible_folders(tmp_path)] == ["C.nrrd", "b.nrrd", "p1"]


@dataclass
class Pair:
    name: str
    arrays: tuple


def test_a_record_comes_back_without_the_parser_that_threads_cannot_share(tmp_path, monkeypatch):
    arrays = (np.arange(6, dtype=np.float32).reshape(2, 3).T, np.empty((0, 3), int), np.array(True))
    write_record(Pair("ü", arrays), tmp_path / "a.zip")
    with monkeypatch.context() as patch:
        patch.delattr("ast.literal_eval")
        record = read_record(tmp_path / "a.zip", [Pair])
    assert record.name == "ü"
    for original, restored in zip(arrays, record.arrays, strict=True):
        np.testing.assert_array_equal(original, restored, strict=True)
        assert restored.flags.writeable
