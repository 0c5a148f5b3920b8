"""The private temporary folder for work in progress. It holds patients' data, so it must not outlive its use.

The folder is removed when it is closed, or when Python exits. If Slicer crashes, a worker removes it, or else the next
workspace does. They can tell that its owner has died because the owner holds a lock on a file in the folder, and the
operating system releases that lock. The lock is an SQLite transaction, which works alike on all platforms.
"""

import shutil
import sqlite3
import tempfile
import weakref
from contextlib import closing
from pathlib import Path

FOLDER_PREFIX = "ShapeMC-workspace-"
LOCK_FILE = "owner"
READY_FILE = "owned"  # created once the lock is held, so that a new folder is not taken for an abandoned one


class Workspace:
    """A new temporary `folder` that only this user can read. `close()` removes it.

    It is made in `parent`, which is by default the system's temporary folder.
    """

    def __init__(self, parent: Path | None = None) -> None:
        remove_abandoned_workspaces(parent or Path(tempfile.gettempdir()))
        self.folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=parent))
        lock = sqlite3.connect(self.folder / LOCK_FILE, check_same_thread=False)
        lock.execute("BEGIN EXCLUSIVE")
        (self.folder / READY_FILE).touch()
        self.close = weakref.finalize(self, _unlock_and_remove, self.folder, lock)


def is_abandoned(folder: Path, timeout: float = 0.0) -> bool:
    """Return whether the owner of a workspace has died. Wait up to `timeout` seconds for its lock to be released."""
    lock_uri = f"{(folder / LOCK_FILE).as_uri()}?mode=rw"  # This mode does not create a missing file.
    try:
        if not (folder / READY_FILE).exists():
            return False
        with closing(sqlite3.connect(lock_uri, timeout=timeout, uri=True)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
    except (sqlite3.OperationalError, PermissionError):  # The owner holds the lock, or is another user.
        return False
    return True


def remove_workspace(folder: Path) -> None:
    """Remove a workspace, whose data are all in subfolders.

    Windows cannot remove a file that is open. If a subfolder remains, the lock files are left too, so that the next
    workspace recognises the folder as abandoned and tries again.
    """
    for subfolder in folder.glob("*/"):
        shutil.rmtree(subfolder, ignore_errors=True)
    if not any(folder.glob("*/")):
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_workspaces(parent: Path) -> None:
    """Remove the workspaces in this folder whose owners have died."""
    for folder in parent.glob(f"{FOLDER_PREFIX}*"):
        if is_abandoned(folder):
            remove_workspace(folder)


def _unlock_and_remove(folder: Path, lock: sqlite3.Connection) -> None:
    lock.close()
    remove_workspace(folder)
