"""All of one logic's jobs and workers, and the folder that they share."""

from pathlib import Path
from typing import Any

from ShapeMCLib.jobs.copies import Copies
from ShapeMCLib.jobs.job import Job
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.jobs.worker import Worker
from ShapeMCLib.jobs.workspace import Workspace


class Runner:
    def __init__(self) -> None:
        self._workspace: Workspace | None = None
        self._jobs: list[Job[Any]] = []
        self._workers: list[Worker] = []

    @property
    def folder(self) -> Path:
        """For workflows' output, in a subfolder each. It lasts until `clear`, so a repeated build can resume."""
        if self._workspace is None or not self._workspace.folder.exists():  # systems sweep their temporary folders
            self._workspace = Workspace()
        return self._workspace.folder

    def run(self, task: Task[Result]) -> Result:
        """Do the task in Slicer's own process, which waits for it."""
        copies = Copies(task.call, self.folder)
        try:
            list(copies.write())
            with copies.naming_nodes():
                value = copies.call()
        finally:
            copies.remove()
        return task.finish(value)

    def start(self, task: Task[Result]) -> Job[Result]:
        """Begin the task in a worker, so that Slicer stays usable and the work can be cancelled."""
        job = Job(task, Copies(task.call, self.folder), self.spare())
        self._jobs.append(job)
        return job

    def spare(self) -> Worker:
        """A worker with no job. Asking for it ahead spares the next job the wait for its start."""
        if not self._idle():
            self._workers.append(Worker(self.folder))
            return self._workers[-1]
        return self._idle()[0]

    def rest(self) -> None:
        """Let the workers that have no job go, and their memory with them."""
        for worker in self._idle():
            worker.dismiss()

    def clear(self) -> None:
        """Cancel everything, and remove the folder."""
        for job in self._jobs:
            job.cancel()
        self.rest()
        if self._workspace is not None:
            self._workspace.close()
            self._workspace = None

    def _idle(self) -> list[Worker]:
        self._jobs = [job for job in self._jobs if not job.is_over]
        self._workers = [worker for worker in self._workers if worker.is_alive]
        return [worker for worker in self._workers if all(job.worker is not worker for job in self._jobs)]
