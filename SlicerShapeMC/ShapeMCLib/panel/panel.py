"""The panel: its sections, the jobs that they start, and keeping up with the scene."""

from collections.abc import Callable
from typing import Any

import qt
import slicer

from shapemc.errors import Cancelled, InputError
from ShapeMCLib.cases import remove_deleted_cases
from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.jobs.task import Result, Task
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.model_files import remove_orphan_attachments
from ShapeMCLib.nodes.display import PARTS, colour_array_name, set_visible
from ShapeMCLib.nodes.scene import Node, find_nodes, observe
from ShapeMCLib.panel.build import Build
from ShapeMCLib.panel.cases import Cases
from ShapeMCLib.panel.correct import Correct
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.edit import Edit
from ShapeMCLib.panel.evaluate import Evaluate
from ShapeMCLib.panel.explore import Explore
from ShapeMCLib.panel.motion import Motion
from ShapeMCLib.panel.motion_model import MotionModel
from ShapeMCLib.panel.section import Action, Section
from ShapeMCLib.panel.status import Status
from ShapeMCLib.panel.views import clear_views, look_at
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE, ShapeModel, ShapeModelNodes

SECTIONS: tuple[type[Section], ...] = (Cases, Build, Explore, Evaluate, Correct, Edit, MotionModel, Motion)


class Panel:
    """Sections change the scene, and the panel then has them all show it again. `model` is the chosen shape model."""

    def __init__(self, logic: ShapeMCLogic, layout: Widget) -> None:
        self.logic = logic
        self.model: ShapeModel | None = None
        self._jobs: dict[Job[Any], Callable[[Any], object] | None] = {}
        self._refreshing, self._entered = True, True
        self._poller, self._refresher = _timer(20, self._poll), _timer(0, self.refresh)
        self._provider = _timer(1000, self._provide_worker)
        self.status = Status(layout, self.cancel)
        self.sections = {kind.title: kind(self) for kind in SECTIONS}
        for section in self.sections.values():
            layout.addWidget(section.box)
        layout.addStretch(1)
        scene = slicer.mrmlScene
        events = scene.NodeAddedEvent, scene.NodeRemovedEvent, scene.EndBatchProcessEvent
        self._watches = [
            observe(scene, events, self.refresh_soon),
            observe(scene, [scene.StartCloseEvent], self._on_close),
            observe(logic.settings.node, ["ModifiedEvent"], self.refresh_soon),
        ]
        self.refresh()

    def enter(self) -> None:
        self._entered = True
        self._provider.start()
        self.refresh()

    def exit(self) -> None:
        """Jobs go on while the user is in another module."""
        self._entered = False
        self._provider.start()

    def close(self) -> None:
        self._on_close()
        for stop in (*self._watches, self._poller.stop, self._refresher.stop, self._provider.stop):
            stop()

    @property
    def shown(self) -> ShapeModel:
        """The chosen model, for an action that cannot do without one."""
        if self.model is None:
            raise InputError("There is no model yet. Build one, or open one under Explore.")
        return self.logic.shape_model(self.model.node)

    def choose(self, node: Node) -> None:
        """Make this the shape model that the sections work on, and the only one in view."""
        self.logic.settings.model = node
        clear_views()
        set_visible(node, True)
        set_visible(sphere := ShapeModelNodes(node).sphere if colour_array_name(node) == PARTS else None, True)
        self.refresh()
        look_at(node, sphere)

    def start(self, task: Task[Result], then: Callable[[Result], object] | None = None) -> Job[Result]:
        """Run the task in the background, with progress and Cancel, and pass what it made to `then`."""
        job = self.logic.jobs.start(task)
        self._jobs[job] = then
        self.status.say("")
        self.status.show_job(job)
        self._poller.start()
        self.refresh_soon()
        return job

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def cancel(self) -> None:
        for job in self._jobs:
            job.cancel()

    def attempt(self, action: Action, section: Section | None = None) -> None:
        """Do what the user asked for, and show any fault as a message."""
        if self._refreshing or slicer.mrmlScene.IsBatchProcessing():
            return
        if section is not None:
            self.status.near = section.box
        try:
            action()
        except Cancelled as reason:
            self.status.say(str(reason))
        except (InputError, OSError) as error:
            self.status.say(str(error), fault=True)
        except Exception as error:
            self.status.say(f"ShapeMC failed: {error!r}. Slicer's error log has the details.", fault=True)
            raise

    def refresh_soon(self) -> None:
        self._refresher.start()

    def refresh(self) -> None:
        if slicer.mrmlScene.IsBatchProcessing():
            return
        remove_deleted_cases()  # in any module, as the user may go straight on to save the scene
        remove_orphan_attachments()
        if not self._entered:
            return
        self._refreshing = True
        try:
            self.model = self._chosen_model()
            for section in self.sections.values():
                section.show_settings()
                section.refresh()
        finally:
            self._refreshing = False

    def _chosen_model(self) -> ShapeModel | None:
        node = self.logic.settings.model or next(reversed(find_nodes("Model", SHAPE_MODEL_ROLE)), None)
        try:
            return node and self.logic.shape_model(node)
        except InputError as error:
            self.status.say(str(error), fault=True)
            return None

    def _poll(self) -> None:
        try:
            for job in list(self._jobs):
                if not slicer.mrmlScene.IsBatchProcessing() and job.poll():
                    self._conclude(job)
        finally:
            self.status.show_job(next(iter(self._jobs), None))
            (self._poller if self._jobs else self._provider).start()

    def _provide_worker(self) -> None:
        """One waits while the user is in this module, so that a job begins at once."""
        if not self._entered:
            self.logic.jobs.stop_idle_workers()
        elif not self.is_busy:
            self.logic.jobs.idle_worker()

    def _conclude(self, job: Job[Any]) -> None:
        then = self._jobs.pop(job, None) or (lambda _: None)
        self.refresh()
        self.attempt(lambda: then(job.result()))

    def _on_close(self) -> None:
        self.cancel()
        self._jobs.clear()
        self._provider.start()
        self.model = None
        self.status.show_job(None)
        self.status.say("")
        for section in self.sections.values():
            section.close()


def _timer(milliseconds: int, action: Action) -> Widget:
    timer = qt.QTimer()
    timer.setSingleShot(True)
    timer.setInterval(milliseconds)
    timer.connect("timeout()", action)
    return timer
