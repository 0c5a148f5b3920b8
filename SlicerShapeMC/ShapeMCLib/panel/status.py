"""The progress bar, Cancel, and the last message."""

from collections.abc import Callable
from typing import Any

import qt

from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import plain_label

_MOST_LINES = 8


class Status:
    """It appears under the box that the user last touched, `near`, which is in view however long the panel is."""

    def __init__(self, layout: Widget, cancel: Callable[[], object]) -> None:
        self._layout = layout
        self.near: Widget | None = None
        self.widget, self.bar, self.cancel = qt.QWidget(), qt.QProgressBar(), qt.QPushButton("Cancel")
        self.stage, self.message = plain_label(), plain_label()
        self.cancel.connect("clicked()", lambda *_: cancel())
        self.message.setTextInteractionFlags(qt.Qt.TextSelectableByMouse)
        grid = qt.QGridLayout(self.widget)
        grid.setContentsMargins(4, 0, 4, 0)
        grid.addWidget(self.stage, 0, 0, 1, 2)
        grid.addWidget(self.bar, 1, 0)
        grid.addWidget(self.cancel, 1, 1)
        grid.addWidget(self.message, 2, 0, 1, 2)
        layout.addWidget(self.widget)
        self.show_job(None)
        self.say("")

    def show_job(self, job: Job[Any] | None) -> None:
        self.stage.visible = self.bar.visible = self.cancel.visible = job is not None
        if job is not None:
            stage, done, total = job.progress
            self.stage.text = f"{stage}: {done} of {total}" if total > 1 else f"{stage}…"
            self.bar.maximum = total if total > 1 else 0  # which Qt shows as busy
            self.bar.value = done

    def say(self, text: str, *, fault: bool = False) -> None:
        if self.near is not None:
            self._layout.removeWidget(self.widget)
            self._layout.insertWidget(self._layout.indexOf(self.near) + 1, self.widget)
        if len(lines := text.splitlines()) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"… and {len(lines) - _MOST_LINES + 1} more."]
        self.message.text, self._is_fault = "\n".join(lines), fault
        self.message.styleSheet = "border-left: 4px solid #d9480f; padding: 4px" if fault else ""
        self.message.visible = bool(text)

    def forget_fault(self) -> None:
        if self._is_fault:
            self.say("")
