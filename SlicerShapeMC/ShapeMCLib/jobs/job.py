"""A task that is under way."""

import json
import logging
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic

import slicer

from shapemc.errors import Cancelled, InputError, blaming
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.nodes.scene import Node, is_present
from ShapeMCLib.nodes.values import Extract, ending_for, write_node


class Job(Generic[Result]):
    """Call `poll` until it is true, and then `result`. No thread is involved, as Slicer starves Python's threads."""

    def __init__(self, task: Task[Result], workspace: Path) -> None:
        self.task = task
        self.progress = (task.title, 0, 0)
        self.process: subprocess.Popen[bytes] | None = None
        self._folder = Path(tempfile.mkdtemp(prefix="job-", dir=workspace))
        self._files: dict[Node | Extract, Path] = {}
        self._written = 0
        self._outcome: list[Any] = []  # the finished value, or the exception to raise
        with (self._folder / "request").open("wb") as file:
            pickler = pickle.Pickler(file, protocol=5)
            pickler.persistent_id = self._file_for  # type: ignore[method-assign]
            pickler.dump(task.call)

    @property
    def is_over(self) -> bool:
        return bool(self._outcome)

    def poll(self) -> bool:
        """Take one short step, and say whether the job is over."""
        if not self.is_over:
            try:
                self._step()
            except Exception as error:  # `result` raises it
                self._end(error)
        return self.is_over

    def result(self) -> Result:
        """What the task's `finish` gave. Raises InputError if the work failed, and Cancelled if it was stopped."""
        if isinstance(self._outcome[0], Exception):
            raise self._outcome[0]
        return self._outcome[0]

    def cancel(self) -> None:
        if not self.is_over:
            self._end(Cancelled("Cancelled."))

    def _file_for(self, value: object) -> str | None:
        if not isinstance(value, slicer.vtkMRMLNode | Extract):
            return None
        return str(self._files.setdefault(value, self._folder / f"{len(self._files)}{ending_for(value)}"))

    def _step(self) -> None:
        for node in (*map(_owner, self._files), *self.task.needs):
            if not is_present(node):
                raise Cancelled(f"Stopped, because {node.GetName()} was deleted.")
        if self._written < len(self._files):
            node, path = list(self._files.items())[self._written]
            with blaming(_owner(node).GetName()):
                write_node(node, path)
            self._written += 1
            self.progress = ("Copying from the scene", self._written, len(self._files))
        elif self.process is None:
            self._launch()
        elif self.process.poll() is None:
            if lines := (self._folder / "progress").read_bytes().split(b"\n")[:-1]:
                self.progress = tuple(json.loads(lines[-1]))
        else:
            self._end(self.task.finish(self._reply(self.process.returncode)))

    def _launch(self) -> None:
        for name in ("wanted", "progress"):
            (self._folder / name).touch()
        command: list[str | Path] = [
            shutil.which("PythonSlicer") or sys.executable,
            Path(__file__).with_name("worker.py"),
            self._folder,
        ]
        with (self._folder / "log").open("wb") as log:
            windowless = getattr(subprocess, "CREATE_NO_WINDOW", 0)
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, creationflags=windowless
            )
        self.progress = (self.task.title, 0, 0)

    def _reply(self, code: int) -> Any:
        if code or not (self._folder / "reply").exists():
            log = (self._folder / "log").read_text(errors="replace").strip()
            logging.error("ShapeMC's worker ended with code %s:\n%s", code, log)
            cause = log.splitlines()[-1] if "Traceback" in log else "It may have run out of memory."
            raise InputError(f"The work stopped unexpectedly at “{self.progress[0]}”. {cause}")
        with (self._folder / "reply").open("rb") as file:
            reply = pickle.load(file)
        if isinstance(reply, InputError):
            message = str(reply)
            for node, path in self._files.items():
                message = message.replace(str(path), _owner(node).GetName())
            raise InputError(message)
        return reply

    def _end(self, outcome: Any) -> None:
        self._outcome.append(outcome)
        (self._folder / "wanted").unlink(missing_ok=True)
        if self.process is not None:
            with suppress(subprocess.TimeoutExpired):  # it ends a little later, then
                self.process.wait(1)
        shutil.rmtree(self._folder, ignore_errors=True)


def _owner(argument: Node | Extract) -> Node:
    return argument.node if isinstance(argument, Extract) else argument
