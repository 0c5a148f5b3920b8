"""Running tasks, either at once or in the background.

A task always goes through the same steps:

1. The nodes among its arguments are written to temporary files.
2. Its call runs: in Slicer's own process for `JobRunner.run`, and in a worker process for `JobRunner.start`.
3. Its `finish` turns the value into nodes, and the temporary files are removed.

No thread is used, because Python threads stall while Slicer's event loop is idle. The caller polls a job instead.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic

from shapemc import Cancelled
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.jobs.worker import Worker
from ShapeMCLib.jobs.workspace import Workspace, remove_abandoned_workspaces
from ShapeMCLib.nodes.files import ArgumentFiles
from ShapeMCLib.nodes.scene import is_in_scene


class JobRunner:
    """The jobs and workers of one `ShapeMCLogic`, and the temporary folder that they share."""

    def __init__(self) -> None:
        self._workspace: Workspace | None = None
        self._browser_workspace: Workspace | None = None
        self._jobs: list[Job[Any]] = []
        self._workers: list[Worker] = []
        remove_abandoned_workspaces(Path.home())  # A crash may have left a `browser_folder`.

    @property
    def folder(self) -> Path:
        """The private temporary folder. It lasts until `clear`, so a second build can reuse the work of the first."""
        # The operating system may remove old temporary folders while Slicer is running.
        if self._workspace is None or not self._workspace.folder.exists():
            self._workspace = Workspace()
        return self._workspace.folder

    @property
    def browser_folder(self) -> Path:
        """A private folder for the pages that a web browser opens. It lasts until `clear`.

        It lies in the home folder, because Ubuntu's Firefox can read neither the temporary folder nor a hidden one.
        """
        if self._browser_workspace is None or not self._browser_workspace.folder.exists():
            self._browser_workspace = Workspace(Path.home())
        return self._browser_workspace.folder

    def run(self, task: Task[Result]) -> Result:
        """Run the task in Slicer's own process and return its result. Slicer does not respond meanwhile."""
        files = ArgumentFiles(task.call, self.folder)
        try:
            for _ in files.write():
                pass
            with files.node_names_in_errors():
                value = files.call()
        finally:
            files.remove()
        return task.finish(value)

    def start(self, task: Task[Result]) -> "Job[Result]":
        """Start the task in a worker and return its job. Slicer stays usable, and the job can be cancelled."""
        job = Job(task, ArgumentFiles(task.call, self.folder), self.idle_worker())
        self._jobs.append(job)
        return job

    def idle_worker(self) -> Worker:
        """Return a worker that has no job, and start one if there is none.

        If this is called ahead of time, the next job does not have to wait for its worker to load the library.
        """
        idle_workers = self._idle_workers()
        if idle_workers:
            return idle_workers[0]
        worker = Worker(self.folder)
        self._workers.append(worker)
        return worker

    def stop_idle_workers(self) -> None:
        """Stop the workers that have no job, which frees their memory."""
        for worker in self._idle_workers():
            worker.stop()

    def clear(self) -> None:
        """Cancel all jobs, stop all workers, and remove the temporary folders."""
        for job in self._jobs:
            job.cancel()
        self.stop_idle_workers()
        for workspace in (self._workspace, self._browser_workspace):
            if workspace is not None:
                workspace.close()
        self._workspace = None
        self._browser_workspace = None

    def _idle_workers(self) -> list[Worker]:
        """Forget finished jobs and unusable workers, and return the workers that have no job."""
        self._jobs = [job for job in self._jobs if not job.is_finished]
        self._workers = [worker for worker in self._workers if worker.is_alive]
        assigned_workers = [job.worker for job in self._jobs]
        return [worker for worker in self._workers if worker not in assigned_workers]


class Job(Generic[Result]):
    """A task that is in progress in a worker. Call `poll` until it returns True, and then call `result`.

    Attributes:
        progress: The name of the current stage, the number of its steps that are done, and their total.
        is_finished: Whether the job has succeeded, has failed, or was cancelled.
    """

    def __init__(self, task: Task[Result], files: ArgumentFiles, worker: Worker) -> None:
        self.task = task
        self.worker = worker
        self.progress = (task.title, 0, 0)
        self.is_finished = False
        self._files = files
        self._steps = self._run_in_steps()
        self._result: Result
        self._error: Exception | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the job has ended with an error, or was cancelled."""
        return self._error is not None

    def poll(self) -> bool:
        """Advance the job by one short step, and return whether it is finished."""
        if self.is_finished:
            return True
        try:
            for node in (*self._files.nodes, *self.task.needs):
                if not is_in_scene(node):
                    raise Cancelled(f"Stopped, because {node.GetName()} was deleted.")
            next(self._steps, None)
        except Exception as error:  # `result` raises it again.
            self._end(error)
        return self.is_finished

    def result(self) -> Result:
        """Return the value of the task's `finish`.

        Raises:
            InputError: If the work failed.
            Cancelled: If the job was cancelled, or a node that it needs was deleted.
        """
        if not self.is_finished:
            raise RuntimeError("The job is not finished. Call poll() until it returns True.")
        if self._error is not None:
            raise self._error
        return self._result

    def cancel(self) -> None:
        """Stop the job, unless it is already finished."""
        if not self.is_finished:
            self._end(Cancelled("Cancelled."))

    def _run_in_steps(self) -> Iterator[None]:
        """Do the whole job. Each `yield` returns control to Slicer until the next poll."""
        file_count = len(self._files.nodes)
        for written_count in self._files.write():
            if written_count < file_count:
                self.progress = ("Copying from the scene", written_count, file_count)
                yield

        self.worker.submit(self._files.call, self.task.title)
        while not self.worker.poll():
            self.progress = self.worker.progress
            yield

        with self._files.node_names_in_errors():
            value = self.worker.result()
        self._result = self.task.finish(value)
        self._end(None)

    def _end(self, error: Exception | None) -> None:
        self.is_finished = True
        self._error = error
        if self.worker.is_busy:  # A call cannot be interrupted, so its process must end.
            self.worker.stop()
        self._files.remove()
