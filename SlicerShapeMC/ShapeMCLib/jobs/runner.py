"""A task that is under way in a worker."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic

from shapemc.errors import Cancelled
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.jobs.worker import Worker
from ShapeMCLib.jobs.workspace import Workspace
from ShapeMCLib.nodes.files import Copies
from ShapeMCLib.nodes.scene import is_in_scene


class Job(Generic[Result]):
    """Call `poll` until it is true, and then `result`. No thread is involved, as Slicer starves Python's threads."""

    def __init__(self, task: Task[Result], copies: Copies, worker: Worker) -> None:
        self.task, self.worker, self._copies = task, worker, copies
        self.progress = (task.title, 0, 0)
        self._steps = self._work()
        self._outcome: list[Any] = []  # the finished value, or the exception to raise

    @property
    def is_finished(self) -> bool:
        return bool(self._outcome)

    def poll(self) -> bool:
        """Take one short step, and say whether the job is over."""
        if not self.is_finished:
            try:
                for node in (*self._copies.nodes, *self.task.needs):
                    if not is_in_scene(node):
                        raise Cancelled(f"Stopped, because {node.GetName()} was deleted.")
                next(self._steps, None)
            except Exception as error:  # `result` raises it
                self._end(error)
        return self.is_finished

    def result(self) -> Result:
        """What the task's `finish` gave. Raises InputError if the work failed, and Cancelled if it was stopped."""
        if isinstance(self._outcome[0], Exception):
            raise self._outcome[0]
        return self._outcome[0]

    def cancel(self) -> None:
        if not self.is_finished:
            self._end(Cancelled("Cancelled."))

    def _work(self) -> Iterator[None]:
        for count in self._copies.write():
            if count < len(self._copies.nodes):
                self.progress = ("Copying from the scene", count, len(self._copies.nodes))
                yield
        self.worker.ask(self._copies.call, self.task.title)
        while not self.worker.is_done:
            self.progress = self.worker.progress
            yield
        with self._copies.naming_nodes():
            value = self.worker.answer()
        self._end(self.task.finish(value))

    def _end(self, outcome: Any) -> None:
        self._outcome.append(outcome)
        if self.worker.is_busy:
            self.worker.dismiss()
        self._copies.remove()


class JobRunner:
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
        job = Job(task, Copies(task.call, self.folder), self.idle_worker())
        self._jobs.append(job)
        return job

    def idle_worker(self) -> Worker:
        """A worker with no job. Asking for it ahead spares the next job the wait for its start."""
        if not self._idle():
            self._workers.append(Worker(self.folder))
            return self._workers[-1]
        return self._idle()[0]

    def stop_idle_workers(self) -> None:
        """Let the workers that have no job go, and their memory with them."""
        for worker in self._idle():
            worker.dismiss()

    def clear(self) -> None:
        """Cancel everything, and remove the folder."""
        for job in self._jobs:
            job.cancel()
        self.stop_idle_workers()
        if self._workspace is not None:
            self._workspace.close()
            self._workspace = None

    def _idle(self) -> list[Worker]:
        self._jobs = [job for job in self._jobs if not job.is_finished]
        self._workers = [worker for worker in self._workers if worker.is_alive]
        return [worker for worker in self._workers if all(job.worker is not worker for job in self._jobs)]
