"""A child process that makes library calls, as Slicer sees it. `child` is its own side."""

import json
import logging
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from shapemc.errors import InputError


class Worker:
    """It loads the library once, which takes a second or more, and serves one call after another until `dismiss`."""

    def __init__(self, workspace: Path) -> None:
        self.is_busy = False
        self._folder = Path(tempfile.mkdtemp(prefix="worker-", dir=workspace))
        (self._folder / "wanted").mkdir()
        # The launcher may garble an argument that is not ASCII, and it knows nothing of Slicer's module paths.
        python = shutil.which("PythonSlicer") or sys.executable
        with (self._folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [python, "-m", "ShapeMCLib.jobs.child", quote(str(self._folder))],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )

    @property
    def is_alive(self) -> bool:
        return (self._folder / "wanted").exists() and self.process.poll() is None

    @property
    def is_done(self) -> bool:
        return (self._folder / "answered").exists() or not self.is_alive

    @property
    def progress(self) -> tuple[str, int, int]:
        """The call's stage, steps done and steps in all."""
        return tuple(json.loads((self._folder / "progress").read_bytes().split(b"\n")[-2]))

    def ask(self, call: Callable[..., Any], title: str) -> None:
        self.is_busy = True
        (self._folder / "progress").write_text(json.dumps([title, 0, 0]) + "\n", encoding="ascii")
        with (self._folder / "request").open("wb") as file:
            pickle.dump(call, file, protocol=5)
        (self._folder / "asked").mkdir()

    def answer(self) -> Any:
        """The value of the call that is done."""
        if not (self._folder / "answered").exists():
            log = (self._folder / "log").read_text(encoding="utf-8", errors="replace").strip()
            logging.error("ShapeMC's worker ended with code %s:\n%s", self.process.returncode, log)
            cause = log.splitlines()[-1] if "Traceback" in log else "It may have run out of memory."
            raise InputError(f"The work stopped unexpectedly at “{self.progress[0]}”. {cause}")
        with (self._folder / "reply").open("rb") as file:
            reply = pickle.load(file)
        for name in ("reply", "request"):
            (self._folder / name).unlink()
        (self._folder / "answered").rmdir()
        self.is_busy = False
        if isinstance(reply, InputError):
            raise reply
        return reply

    def dismiss(self) -> None:
        shutil.rmtree(self._folder / "wanted", ignore_errors=True)
        with suppress(subprocess.TimeoutExpired):  # it ends a little later, then
            self.process.wait(1)
        shutil.rmtree(self._folder, ignore_errors=True)
