"""A task that is under way in a worker."""

from collections.abc import Iterator
from typing import Any, Generic

from shapemc.errors import Cancelled
from ShapeMCLib.jobs.copies import Copies
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.jobs.worker import Worker
from ShapeMCLib.nodes.scene import is_present


class Job(Generic[Result]):
    """Call `poll` until it is true, and then `result`. No thread is involved, as Slicer starves Python's threads."""

    def __init__(self, task: Task[Result], copies: Copies, worker: Worker) -> None:
        self.task, self.worker, self._copies = task, worker, copies
        self.progress = (task.title, 0, 0)
        self._steps = self._work()
        self._outcome: list[Any] = []  # the finished value, or the exception to raise

    @property
    def is_over(self) -> bool:
        return bool(self._outcome)

    def poll(self) -> bool:
        """Take one short step, and say whether the job is over."""
        if not self.is_over:
            try:
                for node in (*self._copies.nodes, *self.task.needs):
                    if not is_present(node):
                        raise Cancelled(f"Stopped, because {node.GetName()} was deleted.")
                next(self._steps, None)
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
        if self.worker.is_asked:
            self.worker.dismiss()
        self._copies.remove()
