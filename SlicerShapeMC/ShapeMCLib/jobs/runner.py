"""All of one logic's jobs, and the folder that they share."""

import time
from pathlib import Path
from typing import Any

from ShapeMCLib.jobs.job import Job
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.jobs.workspace import Workspace


class Runner:
    def __init__(self) -> None:
        self._workspace: Workspace | None = None
        self._started: list[Job[Any]] = []

    @property
    def folder(self) -> Path:
        """For workflows' output, in a subfolder each. It lasts until `clear`, so a repeated build can resume."""
        if self._workspace is None:
            self._workspace = Workspace()
        return self._workspace.folder

    def start(self, task: Task[Result]) -> Job[Result]:
        self._started = [*(job for job in self._started if not job.is_over), Job(task, self.folder)]
        return self._started[-1]

    def run(self, task: Task[Result]) -> Result:
        """Wait for the task."""
        job = self.start(task)
        try:
            while not job.poll():
                time.sleep(0.01)
        finally:
            job.cancel()
        return job.result()

    def clear(self) -> None:
        """Cancel everything, and remove the folder."""
        while self._started:
            self._started.pop().cancel()
        if self._workspace is not None:
            self._workspace.close()
            self._workspace = None
