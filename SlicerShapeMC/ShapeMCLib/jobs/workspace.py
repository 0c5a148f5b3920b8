"""A private temporary folder, which holds patients' data and so must not outlive its use."""

import shutil
import sqlite3
import tempfile
import weakref
from contextlib import closing
from pathlib import Path

_PREFIX = "ShapeMC-workspace-"


class Workspace:
    """The folder goes at `close`, or when Python ends. After a crash, a worker or the next workspace removes it.

    Its owner holds a lock in it, which the system lets go of when the owner dies. That tells others of the death.
    """

    def __init__(self) -> None:
        remove_abandoned()
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = sqlite3.connect(self.folder / "owner", check_same_thread=False)
        lock.execute("BEGIN EXCLUSIVE")
        (self.folder / "owned").touch()
        self.close = weakref.finalize(self, _remove, self.folder, lock)


def is_abandoned(folder: Path) -> bool:
    """Whether the workspace had an owner, who is gone."""
    try:
        if not (folder / "owned").exists():
            return False
        with closing(sqlite3.connect(f"{(folder / 'owner').as_uri()}?mode=rw", timeout=0, uri=True)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
    except (sqlite3.OperationalError, PermissionError):  # locked, or another user's
        return False
    return True


def remove_abandoned() -> None:
    for folder in filter(is_abandoned, Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        wipe(folder)


def wipe(folder: Path) -> None:
    """Remove a workspace. While Windows holds on to a file, leave the marks that make the next one try again."""
    for inner in folder.glob("*/"):
        shutil.rmtree(inner, ignore_errors=True)
    if not any(folder.glob("*/")):
        shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path, lock: sqlite3.Connection) -> None:
    lock.close()
    wipe(folder)
