"""The Edit section, in which the user drags control points to deform one patient's surface."""

import numpy as np

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.editing import EDIT_ROLE, EditSession, add_editable_instance, editable_case_task
from ShapeMCLib.nodes.images import is_scan, segment_names
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.correct import current_review, require_case
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.dicom import make_export_button
from ShapeMCLib.panel.remedies import EDIT
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.shape_model import format_volume


class EditSection(Section):
    """Deforms a copy of the model's shape, or of the chosen case, so that it follows control points."""

    title = "Edit"
    remedies = EDIT
    collapsed = True

    def setup(self) -> None:
        self._widgets_needing_session: list[Widget] = []
        self._setup_surface_choice()
        self._setup_control_points()
        self._setup_result()

    def _setup_surface_choice(self) -> None:
        model_button = self.make_button("The model", "Edit the shape that the sliders show.", self._edit_model)
        self._case_button = self.make_button(
            "The case",
            "Edit the case that is chosen above, or its result if it was corrected or fitted.",
            self._edit_case,
        )
        self.add_row(model_button, self._case_button, label="Start from:")

        selector = self.bind_node_selector("edit", ["vtkMRMLModelNode"], "The surface to edit.", EDIT_ROLE)
        self.connect(selector, NODE_CHOSEN_SIGNAL, self._show_chosen_edit)
        self.add_row(selector, label="Surface:")

    def _setup_control_points(self) -> None:
        place_button = self.make_button(
            "Place points",
            "In any view, click on the surface or where it should be. Right-click to stop, and then drag the points.",
            self._place_points,
        )
        self.undo_button = self.make_button("Undo", "Undo the last change.", lambda: self._shown_session().undo())
        self.add_row(place_button, self.undo_button)

        self.point_box = desktop.make_name_combo_box()
        self.connect(self.point_box, "currentIndexChanged(int)", self._choose_point)
        self._pin_button = self.make_button(
            "Pin", "A pinned point is blue. It holds the surface in place, and cannot be dragged.", self._toggle_pin
        )
        self._remove_button = self.make_button("Remove", "Remove the chosen control point.", self._remove_point)
        row = [self.point_box, self._pin_button, self._remove_button]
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
        self.export_button = make_export_button(self, lambda: self.session.kept_segmentation, "Export kept segment")
        self.add_row(self.export_button)
        self._widgets_needing_session += [model_button, segment_button, self.export_button]

    @property
    def session(self) -> EditSession:
        """The edit of the chosen surface. This raises `InputError` if the chosen case is another patient."""
        session = self.logic.editing(self.settings.edit)
        case = self.settings.patient
        if case is not None and session.scan not in (None, views.patient_scan(case)):
            raise InputError(f"This surface belongs to {session.scan.GetName()}. To edit it, choose that as the Case.")
        return session

    def refresh(self) -> None:
        self._case_button.enabled = not self.panel.is_busy
        self.refresh_when_modified(self.settings.edit)

        if self.settings.edit is None:
            self._show_no_session()
            return
        try:
            self._show_session(self.session)
        except InputError as error:  # It is another patient's, or the user has deleted a node that it needs.
            self._show_no_session(str(error))

    def _show_no_session(self, reason: str = "") -> None:
        for widget in self._widgets_needing_session:
            widget.enabled = False
        desktop.set_combo_box_items(self.point_box, [])
        self.summary_label.text = reason

    def _show_session(self, session: EditSession) -> None:
        """List the control points, enable the buttons that can act on them, and show the volume."""
        points = session.points
        count = points.GetNumberOfDefinedControlPoints()
        desktop.set_combo_box_items(self.point_box, [points.GetNthControlPointLabel(index) for index in range(count)])
        self.point_box.currentIndex = min(session.current_index, count - 1)

        for widget in self._widgets_needing_session:
            widget.enabled = True
        self._pin_button.enabled = count > 0
        self._remove_button.enabled = count > 0
        self.undo_button.enabled = len(session.history) > 1  # The last entry of the history is the current state.
        can_export = session.kept_segmentation is not None and is_scan(session.scan)
        self.export_button.enabled = can_export and not self.panel.is_busy
        is_pinned = count > 0 and points.GetNthControlPointLocked(self.point_box.currentIndex)
        self._pin_button.text = "Unpin" if is_pinned else "Pin"

        volume = "" if np.isnan(session.litres) else f"Volume: {format_volume(session.litres)}."
        self.summary_label.text = f"{volume} {session.note}".strip()

    def _edit_model(self) -> None:
        add_editable_instance(self.panel.require_model())
        self.panel.unfold_only(self.title)

    def _edit_case(self) -> None:
        """Start an edit of the chosen case's result, with the model that was used for it, or else of the case."""
        review = current_review(self.panel)
        if review is not None and review.surface is not None and review.model is not None:
            views.assign_to_scan(review.surface, review.scan)  # A scene of ShapeMC 0.2 does not record this.
            task = editable_case_task(self.logic.shape_model(review.model), review.surface, name=review.name)
        else:
            case = require_case(self.panel)
            segment = self.settings.patient_segment if self.settings.patient_segment in segment_names(case) else ""
            labels = controls.parse_labels(self.settings.patient_labels)
            task = editable_case_task(self.panel.require_model(), case, segment=segment, labels=labels)
        self.panel.start(task, lambda _: self.panel.unfold_only(self.title))

    def _show_chosen_edit(self) -> None:
        if self.settings.edit is not None:
            self.session.show()

    def _shown_session(self) -> EditSession:
        """Return the session after showing it. The views may have moved on to another patient."""
        self.session.show(keep_views=True)
        return self.session

    def _place_points(self) -> None:
        desktop.start_placing_points(self._shown_session().points)

    def _choose_point(self) -> None:
        self.session.current_index = self.point_box.currentIndex
        self.panel.refresh_soon()

    def _toggle_pin(self) -> None:
        session = self._shown_session()
        is_pinned = session.points.GetNthControlPointLocked(session.current_index)
        session.pin(session.current_index, not is_pinned)

    def _remove_point(self) -> None:
        session = self._shown_session()
        session.remove(session.current_index)

    def _keep(self, *, as_segmentation: bool) -> None:
        node = self.session.keep(segmentation=as_segmentation)
        self.panel.status.show_message(f"Added {node.GetName()} to the scene.")
