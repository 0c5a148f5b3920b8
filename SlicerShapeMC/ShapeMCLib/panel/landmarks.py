"""The Landmarks section: placing points on one shape, carrying them to all cases, and looking at them there."""

from collections.abc import Callable
from typing import Any

import slicer

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.cases import SceneCase, can_preview, preview_task
from ShapeMCLib.jobs.runner import Job
from ShapeMCLib.landmarks import (
    LandmarkList,
    LandmarkNodes,
    add_empty_landmarks,
    carried_lists,
    save_landmark_table,
    transfer_task,
)
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.scene import Node, NodeObserver, find_nodes
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.section import NODE_CHOSEN_SIGNAL, Section
from ShapeMCLib.study_inputs import ResultInputs, cases_of_model

MEAN_SHAPE = "The mean shape"
TABLE_FORMATS = {".csv": "CSV tables"}

# A point list sends these in place of the usual event when a point is placed, moved, renamed or removed.
POINT_EVENTS = (slicer.vtkMRMLMarkupsNode.PointModifiedEvent, slicer.vtkMRMLMarkupsNode.PointRemovedEvent)


class LandmarksSection(Section):
    """Landmark transfer among the cases of the chosen model."""

    title = "Landmarks"
    collapsed = True

    def setup(self) -> None:
        self._preview_job: Job[Any] | None = None
        self._show_again: Callable[[], object] = lambda: None
        self._points_observer = NodeObserver(self._on_points_modified, POINT_EVENTS)
        self._setup_placing()
        self._setup_results()

    def _setup_placing(self) -> None:
        self.shape_box = desktop.make_name_combo_box()
        desktop.set_tooltip(self.shape_box, "The shape on which you place the points: the model's mean, or one case.")
        self.connect(self.shape_box, "currentIndexChanged(int)", self._choose_shape)
        self.add_row(self.shape_box, label="Place on:")

        tooltip = "The points to carry. With None, Place points starts a new list."
        self.points_selector = self.bind_node_selector("landmarks", ["vtkMRMLMarkupsFiducialNode"], tooltip)
        self.connect(self.points_selector, NODE_CHOSEN_SIGNAL, self._choose_points)
        self.add_row(self.points_selector, label="Points:")

        tooltip = "Each click in a view adds a point, on the surface or inside it. Right-click to finish."
        place_button = self.make_button("Place points", tooltip, self._place_points)
        self._carry_button = self.make_button("Carry to all cases", "Find the same points on every case.", self._carry)
        self.add_row(place_button, self._carry_button)

    def _setup_results(self) -> None:
        self.notice = controls.OutdatedNotice(self, "Carry the points again.")
        self.case_box = desktop.make_name_combo_box()
        desktop.set_tooltip(self.case_box, "The case to show with its landmarks, over its own scan.")
        self.connect(self.case_box, "activated(int)", self._show_carried)
        next_button = self.make_button("Next case", "Show the landmarks on the next case.", self._show_next_case)
        self.add_row(self.case_box, next_button, label="Look at:")

        self.landmark_box = desktop.make_name_combo_box()
        desktop.set_tooltip(self.landmark_box, "The slices pass through this landmark.")
        self.connect(self.landmark_box, "activated(int)", self._show_carried)
        self.add_row(self.landmark_box, label="Landmark:")

        tooltip = "Show each case's coordinates, and the distances between its landmarks."
        table_button = self.make_button("Show table", tooltip, lambda: desktop.show_table(self.settings.landmark_table))
        save_button = self.make_button("Save table…", "Save the table as a CSV file, in LPS mm.", self._save_table)
        self.add_row(table_button, save_button)
        self._result_widgets = [self.case_box, next_button, self.landmark_box, table_button, save_button]

    def refresh(self) -> None:
        shapes = self._shapes()
        chosen_name = next((name for name, node in shapes.items() if node is self.settings.landmark_shape), MEAN_SHAPE)
        desktop.show_choices(self.shape_box, list(shapes), chosen_name)
        self.points_selector.setCurrentNode(self._points())
        self._carry_button.enabled = not self.panel.is_busy

        table = self.settings.landmark_table
        is_outdated = self.notice.refresh(table)
        self._points_observer.follow(None if table is None else ResultInputs(table).point_list)
        lists = carried_lists(table)
        labels = next(iter(lists.values())).labels if lists else []
        shown_name = next((name for name, points in lists.items() if is_visible(points.node)), None)
        desktop.show_choices(self.case_box, list(lists), shown_name or self.case_box.currentText)
        desktop.show_choices(self.landmark_box, labels, self.landmark_box.currentText)
        for widget in self._result_widgets:
            widget.enabled = table is not None and not is_outdated

    def _on_points_modified(self) -> None:
        """Refresh only when the result becomes out of date or current, because a drag sends many events."""
        table = self.settings.landmark_table
        if table is not None and bool(ResultInputs(table).change) != bool(self.notice.label.text):
            self.panel.refresh_soon()

    # Placing

    def _shapes(self) -> dict[str, Node]:
        """Return the node of the chosen model and those of its cases, by their texts in the combo box."""
        if self.panel.model is None:
            return {}
        model = self.panel.model.node
        return {MEAN_SHAPE: model} | {name: case.node for name, case in cases_of_model(model).items()}

    def _shape(self) -> Node | None:
        return self._shapes().get(self.shape_box.currentText)

    def _points(self) -> Node | None:
        """Return the chosen point list, unless it was placed on another shape than the chosen one."""
        points = self.settings.landmarks
        if points is None or LandmarkList(points).placed_on not in (None, self._shape()):
            return None
        return points

    def _choose_shape(self) -> None:
        """Show the chosen shape, with the points that were last placed on it."""
        shape = self._shape()
        self.settings.landmark_shape = shape
        if self._points() is None:
            lists = [LandmarkList(node) for node in find_nodes("MarkupsFiducial")]
            placed = [points.node for points in lists if points.placed_on is shape and not points.case_name]
            self.settings.landmarks = placed[-1] if placed else None
        self._show_placed()

    def _choose_points(self) -> None:
        """Show the chosen points. If they were placed on another shape, choose that shape."""
        points = self.settings.landmarks
        shape = None if points is None else LandmarkList(points).placed_on
        if shape is not None:
            if shape not in self._shapes().values():
                raise InputError(f"{points.GetName()} belongs to another model. Choose that model first.")
            self.settings.landmark_shape = shape
        self.panel.refresh()
        self._show_placed()

    def _show_placed(self) -> None:
        model = self.panel.require_model().node
        if self._shape() is model:
            self.logic.show(model)  # The points belong to the mean, wherever the sliders were.
            views.show(model, self._points())
        else:
            self._show_case(SceneCase(self._shape()), self._points(), self._show_placed)

    def _place_points(self) -> None:
        model = self.panel.require_model().node
        if self._points() is None:
            name = "the mean shape" if self._shape() is model else self.shape_box.currentText
            self.settings.landmarks = add_empty_landmarks(self._shape(), name)
        self._show_placed()
        self.panel.unfold_only(self.title)
        desktop.start_placing_points(self.settings.landmarks)
        self.panel.status.show_message("Click in a view to place each point. Right-click to finish.")

    def _carry(self) -> None:
        model = self.panel.require_model().node
        desktop.stop_placing_points()  # Otherwise the next click would add a point on another patient.
        points = self._points()
        if points is None or not points.GetNumberOfControlPoints():
            raise InputError("There are no points yet. Press Place points, and click on the shape.")

        is_on_model = self._shape() is model
        if is_on_model:
            self._show_placed()
        task = transfer_task(model, points, None if is_on_model else self.shape_box.currentText)
        self.panel.start(task, self._show_result)

    # The carried landmarks

    def _show_result(self, result: LandmarkNodes) -> None:
        self.panel.unfold_only(self.title)
        self._show_carried()
        summary = f"The landmarks were carried to {len(result.point_lists)} cases. Press Next case to check each one."
        self.panel.status.show_message("\n".join([summary, *result.notes]))

    def _show_next_case(self) -> None:
        self.case_box.currentIndex = (self.case_box.currentIndex + 1) % max(self.case_box.count, 1)
        self._show_carried()

    def _show_carried(self) -> None:
        """Show the landmarks of the chosen case, with the slices through the chosen landmark."""
        landmarks = carried_lists(self.settings.landmark_table).get(self.case_box.currentText)
        if landmarks is None:
            raise InputError("The landmarks of the cases were deleted. Carry them again.")
        points = landmarks.node
        index = self.landmark_box.currentIndex
        is_placed = 0 <= index < len(landmarks.labels)
        is_placed = is_placed and points.GetNthControlPointPositionStatus(index) == points.PositionDefined
        focus = list(points.GetNthControlPointPositionWorld(index)) if is_placed else None
        if landmarks.placed_on is None:  # The case was removed.
            views.show(points, focus=focus)
        else:
            self._show_case(SceneCase(landmarks.placed_on), points, self._show_carried, focus)

    def _show_case(
        self, case: SceneCase, points: Node | None, show_again: Callable[[], object], focus: list[float] | None = None
    ) -> None:
        """Show the points on a case. If its scan is a file, load that in the background, and then call `show_again`."""
        views.show(case.fit, points, scan=case.scan, focus=focus)

        # One file is loaded at a time. If the user chooses another case meanwhile, `show_again` loads that one.
        self._show_again = show_again
        is_loading = self._preview_job is not None and not self._preview_job.is_finished
        if can_preview(case) and not is_loading:
            self._preview_job = self.panel.start(preview_task(case), lambda _: self._show_again())

    def _save_table(self) -> None:
        controls.ask_and_save(self.panel, self.settings.landmark_table, TABLE_FORMATS, save_landmark_table)
