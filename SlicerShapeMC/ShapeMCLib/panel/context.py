"""What all sections share: the chosen shape model, the background jobs, and the message to the user.

A section knows the panel only as a `PanelContext`, which knows nothing about sections.

Slicer does not let Python's threads run while it is idle. So a job runs in a worker process, and a timer polls it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import qt
import slicer

from shapemc import Cancelled, InputError
from ShapeMCLib import views
from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.nodes.display import PARTS, colour_array_name
from ShapeMCLib.nodes.scene import Node, find_nodes, observe
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.remedies import Remedies
from ShapeMCLib.panel.status import StatusArea
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE, ShapeModel, ShapeModelNodes

Action = Callable[[], object]

# These two were set by trial during development.
JOB_POLL_INTERVAL_MS = 20
IDLE_WORKER_DELAY_MS = 1000  # from the last activity until a waiting worker is started or stopped


class PanelContext(ABC):
    """The part of the panel that sections use.

    Attributes:
        logic: The module's logic, with the settings and the job runner.
        model: The chosen shape model, or None if the scene has no usable one.
        status: The progress bar and the message.
    """

    def __init__(self, logic: ShapeMCLogic) -> None:
        self.logic = logic
        self.model: ShapeModel | None = None
        self.status = StatusArea(self.cancel_jobs)
        self._is_module_open = True
        self._is_setting_widgets = False
        self._observer_removers: list[Callable[[], object]] = []
        self._result_handlers: dict[Job[Any], Action] = {}
        self._refresh_timer = _single_shot_timer(0, self.refresh)
        self._poll_timer = _single_shot_timer(JOB_POLL_INTERVAL_MS, self._poll_jobs)
        self._idle_worker_timer = _single_shot_timer(IDLE_WORKER_DELAY_MS, self._update_idle_worker)

    @abstractmethod
    def refresh(self) -> None:
        """Make `model` and all widgets agree with the scene."""

    def unfold_only(self, title: str) -> None:  # noqa: B027  A context with a single section has nothing to fold.
        """Unfold the section with this title, and fold the others of its tab, so that all of it is in view."""

    def observe_scene(self) -> None:
        """Refresh whenever the scene or the settings change, until `close` is called."""
        scene = slicer.mrmlScene
        change_events = [scene.NodeAddedEvent, scene.NodeRemovedEvent, scene.EndBatchProcessEvent]
        self._observer_removers = [
            observe(scene, change_events, self.refresh_soon),
            observe(scene, [scene.StartCloseEvent], self.release_scene),
            observe(self.logic.settings.node, ["ModifiedEvent"], self.refresh_soon),
        ]

    def release_scene(self) -> None:
        """Cancel the jobs without a message, and forget all nodes, because the scene or the module is closing."""
        self.abandon_jobs()
        self.model = None
        self.status.clear_message()

    def close(self) -> None:
        """Stop all jobs, observers and timers, before the widgets are destroyed."""
        self.release_scene()
        for remove_observer in self._observer_removers:
            remove_observer()
        for timer in (self._poll_timer, self._refresh_timer, self._idle_worker_timer):
            timer.stop()

    def refresh_soon(self) -> None:
        """Refresh when the event loop next runs. Many requests before then cause only one refresh."""
        self._refresh_timer.start()

    @contextmanager
    def setting_widgets(self) -> Iterator[None]:
        """Let the program set the values of widgets, without the actions that their signals would run."""
        was_setting_widgets = self._is_setting_widgets
        self._is_setting_widgets = True
        try:
            yield
        finally:
            self._is_setting_widgets = was_setting_widgets

    def run_action(self, action: Action, remedies: Remedies | None = None) -> None:
        """Do what the user asked for, and show any error as a message, which `remedies` put in terms of the controls.

        Nothing is done during a refresh, or while a scene is loaded or closed, because the user is not the cause then.
        """
        if self._is_setting_widgets or slicer.mrmlScene.IsBatchProcessing():
            return
        outer_remedies = self.status.remedies
        self.status.remedies = remedies
        try:
            action()
        except Cancelled as reason:
            self.status.show_message(str(reason))
        except (InputError, OSError) as error:
            self.status.show_message(str(error), is_error=True)
        except Exception as error:
            self.status.show_message(f"ShapeMC failed: {error!r}. Slicer's error log has the details.", is_error=True)
            raise
        finally:
            self.status.remedies = outer_remedies

    # The chosen shape model

    def load_chosen_model(self) -> ShapeModel | None:
        """Return the model that the settings name, or else the scene's newest. Tell the user if it is unusable."""
        node = self.logic.settings.model
        if node is None:
            model_nodes = find_nodes("Model", SHAPE_MODEL_ROLE)
            if not model_nodes:
                return None
            node = model_nodes[-1]
        try:
            return self.logic.shape_model(node)
        except InputError as error:
            self.status.show_message(str(error), is_error=True)
            return None

    def require_model(self) -> ShapeModel:
        """Return the chosen shape model, or raise `InputError` if there is none."""
        if self.model is None:
            raise InputError("There is no model yet. Build one, or press Open to use a saved one.")
        return self.logic.shape_model(self.model.node)

    def choose_model(self, node: Node) -> None:
        """Make this the shape model that the sections work on, and show only this model."""
        self.logic.settings.model = node
        sphere = ShapeModelNodes(node).sphere if colour_array_name(node) == PARTS else None
        views.show(node, sphere)
        self.refresh()

    # Background jobs

    @property
    def jobs(self) -> list[Job[Any]]:
        """The running jobs, oldest first."""
        return list(self._result_handlers)

    @property
    def is_busy(self) -> bool:
        """Whether any job is running."""
        return bool(self._result_handlers)

    def start(self, task: Task[Result], then: Callable[[Result], object] = lambda _: None) -> Job[Result]:
        """Run the task in the background, with a progress bar and Cancel. If it succeeds, call `then(result)`."""
        job = self.logic.jobs.start(task)
        self._result_handlers[job] = partial(self.run_action, lambda: then(job.result()), self.status.remedies)
        self.status.clear_message()
        self.status.show_progress(job)
        self._poll_timer.start()
        self.refresh_soon()
        return job

    def cancel_jobs(self) -> None:
        """Cancel the running jobs. The next poll tells the user."""
        for job in self.jobs:
            job.cancel()

    def abandon_jobs(self) -> None:
        """Cancel the running jobs without a message."""
        self.cancel_jobs()
        self._result_handlers.clear()
        self._idle_worker_timer.start()
        self.status.show_progress(None)

    def _poll_jobs(self) -> None:
        """Advance each job by one short step, and show the progress of the oldest."""
        try:
            for job in self.jobs:
                if not slicer.mrmlScene.IsBatchProcessing() and job.poll():
                    self._finish_job(job)
        finally:
            if self.is_busy:
                self.status.show_progress(self.jobs[0])
                self._poll_timer.start()
            else:
                self.status.show_progress(None)
                self._idle_worker_timer.start()

    def _finish_job(self, job: Job[Any]) -> None:
        """Pass the job's result to its handler, or show why it has none."""
        handle_result = self._result_handlers.pop(job, lambda: None)
        self.refresh()
        handle_result()

    def _update_idle_worker(self) -> None:
        """Keep a worker waiting while the module is open, so that a job begins at once. Otherwise free its memory."""
        if not self._is_module_open:
            self.logic.jobs.stop_idle_workers()
        elif not self.is_busy:
            self.logic.jobs.idle_worker()


def _single_shot_timer(interval_ms: int, action: Action) -> Widget:
    """Return a timer that runs the action once, `interval_ms` after it was last started."""
    timer = qt.QTimer()
    timer.setSingleShot(True)
    timer.setInterval(interval_ms)
    timer.connect("timeout()", action)
    return timer
