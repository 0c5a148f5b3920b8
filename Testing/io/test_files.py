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
def refusals(monkeypatch):
    """A list of the failures that the next moves meet, as on Windows while a file is open."""
    left, replace = [], Path.replace

    def reluctant(source, target):
        if left:
            raise left.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", reluctant)
    return left


def test_a_file_that_is_held_for_a_moment_is_waited_for(tmp_path, refusals):
    refusals += [PermissionError] * 2
    write(tmp_path / "a.csv", "new")
    assert read_text(tmp_path / "a.csv") == "new"


def test_a_file_that_stays_open_is_named_and_kept(tmp_path, refusals):
    write(tmp_path / "a.csv", "old")
    refusals += [] if sys.platform == "win32" else [PermissionError] * 99
    with (tmp_path / "a.csv").open(), pytest.raises(InputError, match=r"a\.csv: The file is open in another program"):
        write(tmp_path / "a.csv", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "cause"), [("file/a.csv", "Cannot write here"), ("folder", "This is a folder")])
def test_a_place_that_takes_no_file_is_named(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match=cause):
        write(tmp_path / name, "new")


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    write("~/a.csv", "new")
    assert read_text("~/a.csv") == (tmp_path / "a.csv").read_text() == "new"
    with pytest.raises(InputError, match="never overwritten"):
        check_distinct("~/a.csv", tmp_path / "a.csv")


def test_what_systems_leave_in_a_folder_is_not_seen(tmp_path):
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
        back = read_record(tmp_path / "a.zip", [Pair])
    assert back.name == "ü"
    for ours, theirs in zip(arrays, back.arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert theirs.flags.writeable
