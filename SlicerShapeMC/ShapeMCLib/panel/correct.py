"""The Correct section: one patient's segmentation, mended or completed by the chosen model."""

from collections.abc import Callable

import qt

from shapemc.errors import InputError
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.scene import is_in_scene
from ShapeMCLib.panel.choosers import SegmentChooser
from ShapeMCLib.panel.section import Section, plain_label
from ShapeMCLib.panel.views import clear_views, look_at, show_slices
from ShapeMCLib.reviewing import Review, correction_task, fit_task

_KINDS = ("vtkMRMLSegmentationNode", "vtkMRMLScalarVolumeNode", "vtkMRMLModelNode")


class Correct(Section):
    title = "Correct"
    collapsed = True

    def setup(self) -> None:
        tip = "A segmentation, a label map, a CT or a surface. It is never changed."
        self.case = SegmentChooser(self, "patient", _KINDS, tip, "What the model describes")
        self.row(self.case.nodes, label="Case:")
        self.row(self.case.segments, label="Segment:")
        self._starts = (
            self.button(
                "Find faults", "Look for dents and leaks that no such organ has.", lambda: self._run(correction_task)
            ),
            self.button("Fit", "Fit the model, and predict what the scan cut off.", lambda: self._run(fit_task)),
        )
        self.row(*self._starts)
        self.summary, self.preview = plain_label(), qt.QCheckBox("Preview")
        self.preview.toolTip = "Show what would be accepted, in place of the colours."
        self.on(self.preview, "toggled(bool)", lambda: Review(self.settings.review).preview(self.preview.checked))
        self.accept = self.button("Accept", "Keep it as a new segment, in a segmentation of its own.", self._accept)
        self.row(self.summary)
        self.row(self.preview, self.accept)

    def refresh(self) -> None:
        review = self.settings.review and Review(self.settings.review)
        self.case.refresh()
        for button in self._starts:
            button.enabled = not self.panel.is_busy
        self.summary.text = review.summary if review else ""
        self.preview.enabled, self.preview.checked = bool(review), bool(review and review.is_previewed)
        self.accept.enabled = bool(review) and review.accepted is None

    def _run(self, work: Callable[..., Task[Review]]) -> None:
        if self.settings.patient is None:
            raise InputError("Choose the case to work on.")
        before = self.settings.review
        task = work(self.panel.shown, self.settings.patient, self.case.segment)
        self.panel.start(task, lambda review: self._show(review, before and Review(before)))

    def _show(self, review: Review, before: Review | None) -> None:
        if before and is_in_scene(before.node):
            before.hide()
            if before.accepted is None:
                before.discard()
        clear_views()
        review.preview(False)
        show_slices(review.scan, review.node, review.focus)
        look_at(review.node)
        self.panel.refresh()

    def _accept(self) -> None:
        node = Review(self.settings.review).accept()
        self.panel.status.say(f"Added {node.GetName()}. The original is unchanged.")
        self.panel.refresh()
