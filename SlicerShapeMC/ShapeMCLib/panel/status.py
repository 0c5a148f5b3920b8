"""The progress bar with its Cancel button, and the last message. They lie below the tabs, and never scroll away."""

from collections.abc import Callable
from typing import Any

import qt

from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.remedies import Remedies, reword

MAX_MESSAGE_HEIGHT_PIXELS = 96  # about five lines; a longer message scrolls

# The backgrounds are translucent, so that the text can be read in the light and in the dark style.
# Qt draws a border on one side only after `border: none`.
MESSAGE_STYLE_SHEET = "border: none; border-left: 4px solid #4c8fd9; background: rgba(76, 143, 217, 35); padding: 4px"
ERROR_STYLE_SHEET = "border: none; border-left: 4px solid #e03131; background: rgba(224, 49, 49, 70); padding: 4px"


class StatusArea:
    """Shows the progress of a job, and one message. Add `widget` to the panel.

    Attributes:
        shows_error: Whether the message reports an error.
        remedies: Those of the section whose action is running. Each message is reworded with them.
    """

    def __init__(self, on_cancel: Callable[[], object]) -> None:
        self.shows_error = False
        self.remedies: Remedies | None = None

        self.stage = desktop.make_label()
        self.progress_bar = qt.QProgressBar()
        self.cancel_button = desktop.make_button("Cancel", "Stop the work that is running.")
        self.cancel_button.connect("clicked()", lambda *_: on_cancel())

        self.message = desktop.make_label()
        self.message.setTextInteractionFlags(qt.Qt.TextSelectableByMouse)
        self._message_area = desktop.make_scroll_area(self.message)
        self._close_button = qt.QToolButton()
        self._close_button.text = "✕"
        self._close_button.autoRaise = True
        desktop.set_tooltip(self._close_button, "Remove this message.")
        self._close_button.connect("clicked()", lambda *_: self.clear_message())

        self.widget = qt.QWidget()
        self.widget.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)  # A message never widens the dock.
        rows = qt.QVBoxLayout(self.widget)
        rows.setContentsMargins(0, 0, 0, 0)
        rows.addWidget(self.stage)
        rows.addLayout(desktop.make_row(self.progress_bar, self.cancel_button))
        rows.addLayout(desktop.make_row(self._message_area, self._close_button))

        self.show_progress(None)
        self.clear_message()

    def show_progress(self, job: Job[Any] | None) -> None:
        """Show how far the job is, or hide the progress bar if there is no job."""
        for widget in (self.stage, self.progress_bar, self.cancel_button):
            widget.visible = job is not None
        if job is None:
            return
        stage, done, total = job.progress
        if total > 1:
            self.stage.text = f"{stage}: {done} of {total}"
            self.progress_bar.maximum = total
        else:
            self.stage.text = f"{stage}…"
            self.progress_bar.maximum = 0  # Qt then shows a moving bar with no percentage.
        self.progress_bar.value = done

    def show_message(self, text: str, *, is_error: bool = False) -> None:
        """Replace the message. An error has a red background."""
        self.shows_error = is_error
        self.message.text = reword(text, self.remedies)
        self.message.styleSheet = ERROR_STYLE_SHEET if is_error else MESSAGE_STYLE_SHEET
        if text:
            text_width = self.widget.width - 2 * self._close_button.sizeHint.width()
            self._message_area.setFixedHeight(min(self.message.heightForWidth(text_width), MAX_MESSAGE_HEIGHT_PIXELS))
        self._message_area.visible = bool(text)
        self._close_button.visible = bool(text)

    def clear_message(self) -> None:
        self.show_message("")
