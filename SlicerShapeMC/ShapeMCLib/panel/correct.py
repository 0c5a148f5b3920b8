"""The Correct section and the Edit section. Both use the chosen shape model to improve one patient's surface.

Correct does that automatically. Edit lets the user drag control points, and can start from the result of Correct.
"""

from collections.abc import Callable

import numpy as np
import qt

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.editing import EDIT_ROLE, EditSession, add_editable_instance, editable_case_task
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.scene import Node, is_in_scene
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.reviewing import Review, correction_task, fit_task
from ShapeMCLib.shape_model import ShapeModel, format_volume

CASE_NODE_CLASSES = ("vtkMRMLSegmentationNode", "vtkMRMLScalarVolumeNode", "vtkMRMLModelNode")


class CorrectSection(Section):
    """Corrects a segmentation, or fits the model to it. The result is a `Review`, which the user can accept."""

    title = "Correct"

    def setup(self) -> None:
        self.case_chooser = controls.SegmentChooser(
            self,
            "patient",
            CASE_NODE_CLASSES,
            tooltip="A segmentation, a label map, a CT or a surface. It is never changed.",
            no_segment_text="What the model describes",
        )
        self.add_row(self.case_chooser.node_selector, label="Case:")
        self.add_row(self.case_chooser.segment_box, label="Segment:")

        self._correct_button = self.make_button(
            "Find faults",
            "Find dents and leaks, which are regions where the shape is implausible for this organ.",
            lambda: self._start_review(correction_task),
        )
        self._fit_button = self.make_button(
            "Fit",
            "Fit the model to the case, and predict any part that lies outside the scan.",
            lambda: self._start_review(fit_task),
        )
        self.add_row(self._correct_button, self._fit_button)

        self.summary_label = desktop.make_label()
        self.add_row(self.summary_label)

        self.preview_box = qt.QCheckBox("Preview")
        desktop.set_tooltip(self.preview_box, "Show the result that Accept would keep, in place of the colours.")
        self.connect(self.preview_box, "toggled(bool)", self._toggle_preview)
        self.accept_button = self.make_button("Accept", "Keep the result in a new segmentation.", self._accept)
        self.add_row(self.preview_box, self.accept_button)

    def refresh(self) -> None:
        self.case_chooser.refresh()
        self._correct_button.enabled = not self.panel.is_busy
        self._fit_button.enabled = not self.panel.is_busy

        review = self._current_review()
        self.summary_label.text = "" if review is None else review.summary
        self.preview_box.enabled = review is not None
        self.preview_box.checked = review is not None and bool(review.is_previewed)
        self.accept_button.enabled = review is not None and review.accepted is None

    def _current_review(self) -> Review | None:
        node = self.settings.review
        return None if node is None else Review(node)

    def _start_review(self, make_task: Callable[[ShapeModel, Node, str], Task[Review]]) -> None:
        """Start a correction or a fit of the chosen case. Its result replaces the current one."""
        if self.settings.patient is None:
            raise InputError("Choose the case to work on.")
        previous_review = self._current_review()
        task = make_task(self.panel.require_model(), self.settings.patient, self.case_chooser.segment_id)
        self.panel.start(task, lambda review: self._show_review(review, previous_review))

    def _show_review(self, review: Review, previous_review: Review | None) -> None:
        """Show the new result. The previous one is hidden if it was accepted, and is otherwise removed."""
        if previous_review is not None and is_in_scene(previous_review.node):
            previous_review.hide()
            if previous_review.accepted is None:
                previous_review.discard()
        views.show(review.node, review.predicted, scan=review.scan, focus=review.focus)
        self.panel.refresh()

    def _toggle_preview(self) -> None:
        Review(self.settings.review).preview(self.preview_box.checked)

    def _accept(self) -> None:
        node = Review(self.settings.review).accept()
        self.panel.status.show_message(f"Added {node.GetName()}. The original is unchanged.")
        self.panel.refresh()


class EditSection(Section):
    """Deforms a copy of the model's shape, or of the last corrected case, so that it follows control points."""

    title = "Edit"
    collapsed = True

    def setup(self) -> None:
        self._widgets_needing_session: list[Widget] = []
        self._setup_surface_choice()
        self._setup_control_points()
        self._setup_result()

    def _setup_surface_choice(self) -> None:
        model_button = self.make_button("The model", "Edit the shape that the sliders show.", self._edit_model)
        self._case_button = self.make_button(
            "The case", "Edit the case that was last corrected or fitted.", self._edit_case
        )
        self.add_row(model_button, self._case_button, label="Start from:")

        selector = self.bind_node_selector("edit", ["vtkMRMLModelNode"], "The surface to edit.", EDIT_ROLE)
        self.connect(selector, NODE_CHOSEN_SIGNAL, lambda: self._show_surface(self.settings.edit))
        self.add_row(selector, label="Surface:")

    def _setup_control_points(self) -> None:
        place_button = self.make_button(
            "Place points",
            "In any view, click on the surface or where it should be. Right-click to stop, and then drag the points.",
            lambda: desktop.start_placing_points(self.session.points),
        )
        self.undo_button = self.make_button("Undo", "Undo the last change.", lambda: self.session.undo())
        self.add_row(place_button, self.undo_button)

        self._point_box = desktop.make_name_combo_box()
        self.connect(self._point_box, "currentIndexChanged(int)", self.panel.refresh_soon)
        self._pin_button = self.make_button(
            "Pin", "A pinned point holds the surface in place, and cannot be dragged.", self._toggle_pin
        )
        self._remove_button = self.make_button("Remove", "Remove the chosen control point.", self._remove_point)
        row = [self._point_box, self._pin_button, self._remove_button]
        self.add_row(*row, label="Point:")
        self._widgets_needing_session += [place_button, self.undo_button, *row]

    def _setup_result(self) -> None:
        self.summary_label = desktop.make_label()
        self.add_row(self.summary_label)

        model_button = self.make_button(
            "Keep as model", "Copy the surface to a new model.", lambda: self._keep(as_segmentation=False)
        )
        segment_button = self.make_button(
            "Keep as segment", "Copy the surface to a new segmentation.", lambda: self._keep(as_segmentation=True)
        )
        self.add_row(model_button, segment_button)
        self._widgets_needing_session += [model_button, segment_button]

    @property
    def session(self) -> EditSession:
        """The edit of the chosen surface."""
        return self.logic.editing(self.settings.edit)

    def refresh(self) -> None:
        self._case_button.enabled = not self.panel.is_busy
        self.refresh_when_modified(self.settings.edit)

        if self.settings.edit is None:
            self._show_no_session()
            return
        try:
            self._show_session(self.session)
        except InputError as error:  # The user has deleted a node that the edit needs.
            self._show_no_session(str(error))

    def _show_no_session(self, reason: str = "") -> None:
        for widget in self._widgets_needing_session:
            widget.enabled = False
        desktop.set_combo_box_items(self._point_box, [])
        self.summary_label.text = reason

    def _show_session(self, session: EditSession) -> None:
        """List the control points, enable the buttons that can act on them, and show the volume."""
        points = session.points
        count = points.GetNumberOfDefinedControlPoints()
        desktop.set_combo_box_items(self._point_box, [points.GetNthControlPointLabel(index) for index in range(count)])

        for widget in self._widgets_needing_session:
            widget.enabled = True
        self._pin_button.enabled = count > 0
        self._remove_button.enabled = count > 0
        self.undo_button.enabled = len(session.history) > 1  # The last entry of the history is the current state.
        is_pinned = count > 0 and points.GetNthControlPointLocked(self._point_box.currentIndex)
        self._pin_button.text = "Unpin" if is_pinned else "Pin"

        volume = "" if np.isnan(session.litres) else f"Volume: {format_volume(session.litres)}."
        self.summary_label.text = f"{volume} {session.note}".strip()

    def _edit_model(self) -> None:
        self._show_surface(add_editable_instance(self.panel.require_model()))

    def _edit_case(self) -> None:
        """Start an edit of the last corrected or fitted case, with the model that was used for it."""
        if self.settings.review is None:
            raise InputError("There is no case yet. Under Correct, find its faults or fit it first.")
        review = Review(self.settings.review)
        if review.surface is None or review.model is None:
            raise InputError("The case's surface or its model was deleted. Correct or fit the case again.")
        task = editable_case_task(self.logic.shape_model(review.model), review.surface)
        self.panel.start(task, self._show_surface)

    def _show_surface(self, surface: Node | None) -> None:
        """Show only this edited surface and its control points."""
        if surface is None:
            return
        views.show(surface, self.logic.editing(surface).points)

    def _toggle_pin(self) -> None:
        index = self._point_box.currentIndex
        is_pinned = self.session.points.GetNthControlPointLocked(index)
        self.session.pin(index, not is_pinned)

    def _remove_point(self) -> None:
        self.session.remove(self._point_box.currentIndex)

    def _keep(self, *, as_segmentation: bool) -> None:
        node = self.session.keep(segmentation=as_segmentation)
        self.panel.status.show_message(f"Added {node.GetName()} to the scene.")
