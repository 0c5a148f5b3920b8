"""The Edit section: control points on a copy of the model's instance or of a case."""

import numpy as np
import qt

from shapemc.errors import InputError
from ShapeMCLib.editing import EDIT_ROLE, EditSession, add_editable_instance, editable_case_task
from ShapeMCLib.nodes.display import set_visible
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.choosers import set_items
from ShapeMCLib.panel.section import Section, plain_label
from ShapeMCLib.panel.views import clear_views, look_at
from ShapeMCLib.reviewing import Review
from ShapeMCLib.shape_model import format_volume


class Edit(Section):
    title = "Edit"
    collapsed = True

    def setup(self) -> None:
        from_model = self.button("The model", "Edit the shape that the sliders show.", self._edit_model)
        self._from_case = self.button("The case", "Edit the case that was last corrected or fitted.", self._edit_case)
        self.row(from_model, self._from_case, label="Start from:")
        self.selector = self.select("edit", ["vtkMRMLModelNode"], "The surface to edit.", EDIT_ROLE)
        self.on(self.selector, "nodeActivated(vtkMRMLNode*)", lambda: self._show(self.settings.edit))
        self.row(self.selector, label="Surface:")
        tip = "Click on the surface, or where it should be, in any view. Right-click to stop, and then drag the points."
        place = self.button("Place points", tip, lambda: desktop.place_points(self.session.points))
        self.undo = self.button("Undo", "Take back the last change.", lambda: self.session.undo())
        self.row(place, self.undo)
        self.points, self.state = desktop.narrow(qt.QComboBox()), plain_label()
        self.on(self.points, "currentIndexChanged(int)", self.panel.refresh_soon)
        self.pin = self.button("Pin", "A pinned point holds the surface, and cannot be dragged.", self._pin)
        self.remove = self.button("Remove", "Let go here.", lambda: self.session.remove(self.points.currentIndex))
        self.row(self.points, self.pin, self.remove, label="Point:")
        self.row(self.state)
        keeps = (
            self.button("Keep as model", "Copy the surface to a model.", lambda: self._keep(False)),
            self.button("Keep as segment", "Copy the surface to a new segmentation.", lambda: self._keep(True)),
        )
        self.row(*keeps)
        self._controls = (place, self.undo, self.points, self.pin, self.remove, *keeps)

    @property
    def session(self) -> EditSession:
        return self.logic.editing(self.settings.edit)

    def refresh(self) -> None:
        self._from_case.enabled = not self.panel.is_busy
        self.follow(self.settings.edit)
        try:
            points, self.state.text = self.settings.edit and self.session.points, ""
        except InputError as error:
            points, self.state.text = None, str(error)
        for control in self._controls:
            control.enabled = points is not None
        count = points.GetNumberOfDefinedControlPoints() if points else 0
        set_items(self.points, [points.GetNthControlPointLabel(index) for index in range(count)] if points else [])
        if points:
            session = self.session
            self.pin.enabled = self.remove.enabled = count > 0
            self.pin.text = "Unpin" if count and points.GetNthControlPointLocked(self.points.currentIndex) else "Pin"
            self.undo.enabled = len(session.history) > 1
            volume = "" if np.isnan(session.litres) else f"Volume: {format_volume(session.litres)}."
            self.state.text = f"{volume} {session.note}".strip()

    def _edit_model(self) -> None:
        self._show(add_editable_instance(self.panel.shown))

    def _edit_case(self) -> None:
        if self.settings.review is None:
            raise InputError("There is no case yet. Under Correct, find its faults or fit it first.")
        review = Review(self.settings.review)
        if review.surface is None or review.model is None:
            raise InputError("The case's surface or its model was deleted. Correct or fit the case again.")
        self.panel.start(editable_case_task(self.logic.shape_model(review.model), review.surface), self._show)

    def _show(self, node: Node | None) -> None:
        if node is not None:
            clear_views()
            set_visible(node, True)
            set_visible(self.logic.editing(node).points, True)
            look_at(node)

    def _pin(self) -> None:
        index = self.points.currentIndex
        self.session.pin(index, not self.session.points.GetNthControlPointLocked(index))

    def _keep(self, segmentation: bool) -> None:
        self.panel.status.say(f"Added {self.session.keep(segmentation=segmentation).GetName()} to the scene.")
