"""`ShapeMCLogic`, which offers each step of ShapeMC to Slicer's Python console. docs/guide/console.md has examples."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import slicer
from numpy.typing import ArrayLike

from shapemc import InputError
from shapemc.interop import FilePath
from ShapeMCLib import model_files, steps, views
from ShapeMCLib.breathing import BREATHING_ROLE, Breathing, prediction_task
from ShapeMCLib.building import CohortNodes, build_task
from ShapeMCLib.cases import SceneCase, add_cases, as_node, cases_by_name, included_cases, sample_cases_task
from ShapeMCLib.dicom import export_task
from ShapeMCLib.drawing import DrawingSession
from ShapeMCLib.editing import EDIT_ROLE, EditSession, add_editable_instance, editable_case_task
from ShapeMCLib.evaluating import evaluation_task
from ShapeMCLib.exploring import bring_into_view, play_mode
from ShapeMCLib.jobs.runner import JobRunner
from ShapeMCLib.landmarks import LandmarkNodes, transfer_task
from ShapeMCLib.measured_motion import MeasuredMotionNodes, measurement_task
from ShapeMCLib.motion_model import add_motion_case, add_motion_model, motion_build_task, motion_cases
from ShapeMCLib.nodes.scene import Node, WrapperCache, find_nodes, observe, require_role
from ShapeMCLib.phase_scans import open_4d_ct_task
from ShapeMCLib.reviewing import Review, correction_task, fit_task, update_released_reviews
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE, ShapeModel
from ShapeMCLib.studies import StudyNodes, study_task
from ShapeMCLib.views import hiding_other_patients


class ShapeMCLogic:
    """The steps of ShapeMC, from nodes to nodes.

    Nodes are taken where they are shown, so a parent transform counts.
    Each method runs in Slicer's own process and waits for its result. Bad input raises `shapemc.InputError`.
    A result starts hidden if the slice views show a scan to which it does not belong.

    Attributes:
        settings: The panel's settings.
        jobs: Runs any `Task`, at once or in the background.

    Example:
        >>> logic = ShapeMCLogic()
        >>> model = logic.build(logic.sample_cases(5), structure="right-lung")
        >>> logic.instance(model, [2.0])
    """

    # These steps need no state. Their docstrings are in `steps` and `model_files`.
    segment = staticmethod(steps.segment)
    propagate = staticmethod(steps.propagate)
    parameterize = staticmethod(steps.parameterize)
    partition = staticmethod(steps.partition)
    save_model = staticmethod(model_files.save_model)
    save_report = staticmethod(model_files.save_report)

    def __init__(self) -> None:
        self.settings = Settings()
        self.jobs = JobRunner()
        self._wrappers = WrapperCache()
        self._scan_watcher = views.ScanWatcher()
        scene = slicer.mrmlScene
        self._stop_observing = [
            observe(scene, [scene.StartCloseEvent], self._release_scene),
            observe(scene, [scene.EndImportEvent], self._resume_scene),
        ]
        self._resume_scene()

    def close(self) -> None:
        """Stop all work and remove its temporary files, as closing the scene or leaving Slicer does."""
        for stop in self._stop_observing:
            stop()
        self._scan_watcher.close()
        self._release_scene()

    # Building and evaluating a shape model

    def sample_cases(self, count: int = 6) -> list[Node]:
        """Add synthetic chest CTs to the scene and to the panel's cases. Return their volume nodes."""
        cases = self.jobs.run(sample_cases_task(count))
        return [case.source for case in cases]

    @hiding_other_patients()
    def build(self, inputs: Iterable[Node | FilePath] | None = None, **options: Any) -> Node:
        """Build a shape model, and return its node.

        Args:
            inputs: Nodes, files, folders and patterns, which join the panel's cases. By default, its ticked cases.
            options: The keywords of `shapemc.build`. `transforms=True` also adds a transform node for each case.
        """
        shape_model, _ = self.jobs.run(build_task(_cases_for(inputs), self.jobs.folder, **options))
        self._wrappers.add(shape_model)
        return shape_model.node

    @hiding_other_patients()
    def correspond(self, nodes: Iterable[Node], **options: Any) -> CohortNodes:
        """Fit one atlas to volumes, segmentations or models. The keywords are those of `shapemc.correspond`."""
        return self.jobs.run(steps.correspondence_task(nodes, **options))

    @hiding_other_patients()
    def learn(self, shapes: CohortNodes | Iterable[Node], name: str = "Shape model", **options: Any) -> Node:
        """Learn a shape model from shapes in correspondence, and return its node.

        Args:
            shapes: The result of `correspond`, or models or point lists whose points correspond.
            name: The name of the new node.
            options: The keywords of `shapemc.learn`.
        """
        shape_model = steps.learn(shapes, name, **options)
        self._wrappers.add(shape_model)
        return shape_model.node

    def evaluate(self, inputs: Iterable[Node | FilePath] | None = None, **options: Any) -> Node:
        """Compare learning methods, and return the table of scores. `Comparison(table)` gives its charts.

        The inputs are those of `build`, and the keywords are those of `shapemc.evaluate`.
        """
        comparison = self.jobs.run(evaluation_task(_cases_for(inputs), self.jobs.folder, **options))
        return comparison.node

    @hiding_other_patients()
    def open_model(self, path: FilePath) -> Node:
        """Open a shape or motion model, and return its node.

        The path is a `.shapemc` file, a build's folder, or a Statismo or Scalismo file.
        """
        model, name = model_files.read_model(path)
        if model.domain.kind == "motion":
            return add_motion_model(model, name)
        shape_model = ShapeModel.add(model, name)
        self._wrappers.add(shape_model)
        return shape_model.node

    # Instances of a shape model. Coefficients are in standard deviations, and modes are counted from 0.

    def shape_model(self, model: Node) -> ShapeModel:
        """Return the `ShapeModel` of a node. Its attribute `model` is the library's `Model`, in LPS mm."""
        require_role(model, SHAPE_MODEL_ROLE, "a shape model")
        model_files.require_attached_model(model)
        return self._wrappers.get(model, ShapeModel)

    @hiding_other_patients()
    def instance(self, model: Node, coefficients: ArrayLike | None = None, *, segmentation: bool = False) -> Node:
        """Return a new model or segmentation node with the instance at these coefficients, or with the one shown."""
        shape_model = self.shape_model(model)
        if coefficients is None:
            coefficients = shape_model.coefficients
        return shape_model.export(coefficients, segmentation=segmentation)

    def show(self, model: Node, coefficients: ArrayLike = ()) -> None:
        """Move the model's own node to the instance at these coefficients, as the sliders do."""
        shape_model = self.shape_model(model)
        shape_model.show(coefficients)
        bring_into_view(shape_model)

    def play(self, model: Node, mode: int = 0) -> Node:
        """Play a mode as a sequence, and return the sequence browser."""
        shape_model = self.shape_model(model)
        bring_into_view(shape_model)
        return play_mode(shape_model, mode)

    # Studies of a build's cases

    @hiding_other_patients()
    def compare(self, cases: Node | CohortNodes | FilePath, table: Any, by: str, **options: Any) -> StudyNodes:
        """Test whether the cases' shapes or breaths depend on a variable, and show where on their mean.

        Args:
            cases: The node of a shape model that was built in this scene, the result of `correspond`, or the folder
                of a shape or motion build.
            table: A table node with a column named case, or any table that `shapemc.compare` takes.
            by: The column to test.
            options: The keywords of `shapemc.compare`.
        """
        return self.jobs.run(study_task(cases, table, self.jobs.folder, by=by, **options))

    @hiding_other_patients()
    def transfer_landmarks(self, model: Node, landmarks: Node, on: str | None = None) -> LandmarkNodes:
        """Carry a point list to every case from which a model was built in this scene.

        Args:
            model: The node of the shape model.
            landmarks: The point list.
            on: The name of the case on which it was placed. By default it lies on the model, as that is shown.
        """
        return self.jobs.run(transfer_task(model, landmarks, on))

    # One patient's shape

    @hiding_other_patients()
    def correct(self, model: Node, case: Node | FilePath, segment: str = "", **options: Any) -> Review:
        """Find and repair dents and leaks. The case is not changed: the review's `accept()` returns a new node.

        Args:
            model: The node of a shape model.
            case: A segmentation, a label map, a CT or a model node. The path of a segmentation or of DICOM contours
                is loaded as a node first.
            segment: The name or ID of one segment. Without it, the case's structures of the model are used.
            options: The keywords of `shapemc.correct`, where `ct` may be a volume node, and is by default the case's
                own CT. `apply=[1, 3]` applies only these of the review's `regions`, as the review's `apply` does
                later. `pictures` is a folder for a picture of each region.
        """
        return self.jobs.run(correction_task(self.shape_model(model), as_node(case, segment), segment, **options))

    @hiding_other_patients()
    def fit(self, model: Node, case: Node | FilePath | Sequence[Node], segment: str = "", **options: Any) -> Review:
        """Fit the model to a case, and predict the part that is missing.

        The arguments are those of `correct`, but the case may also be painted on only a few slices, or be a point list,
        a curve or a list of them. The keywords are those of `shapemc.fit`, and `reference` may be a volume node.
        """
        nodes = case if isinstance(case, list | tuple) else as_node(case, segment)
        return self.jobs.run(fit_task(self.shape_model(model), nodes, segment, **options))

    def export_dicom(self, segmentation: Node, path: FilePath, series: FilePath | None = None) -> list[str]:
        """Write a segmentation as an RTSTRUCT (.dcm) or a SEG (.seg.dcm) of its CT, and return notes for the user.

        `series` is the DICOM folder of that CT. It is needed unless ShapeMC or Slicer's DICOM module loaded the CT.
        A series that does not show the same image as the CT is refused.
        """
        return self.jobs.run(export_task(segmentation, path, series))

    def follow_drawing(
        self, model: Node, drawing: Node | Sequence[Node], segment: str = "", *, reference: Node | None = None
    ) -> DrawingSession:
        """Return a session whose `update()` fits the model to a drawing again, quickly, after more was drawn.

        Args:
            model: The node of a shape model.
            drawing: A segmentation or a label map that is painted on a few slices, or curves and point lists.
            segment: The name or ID of one segment. Without it, the drawing's structures of the model are used.
            reference: The volume on whose grid the result lies. By default it is the drawing's own grid.
        """
        return DrawingSession(self.shape_model(model), drawing, segment, reference)

    def edit(self, model: Node, start: Node | FilePath | None = None, *, reach: float | None = None) -> EditSession:
        """Start to edit a copy of a shape with control points.

        Args:
            model: The node of a shape model.
            start: The case to edit, to which the model is fitted if necessary. By default, the model as it is shown.
            reach: The distance in mm over which a drag fades out, as for `shapemc.Editor`.
        """
        shape_model = self.shape_model(model)
        if start is None:
            surface = add_editable_instance(shape_model, reach)
        else:
            surface = self.jobs.run(editable_case_task(shape_model, as_node(start), reach))
        return self.editing(surface)

    def editing(self, surface: Node) -> EditSession:
        """Return the `EditSession` of an edited surface. The surface follows its points while this logic lives."""
        require_role(surface, EDIT_ROLE, "an edited surface")
        return self._wrappers.get(surface, EditSession)

    # Breathing motion

    def open_4d_ct(self, path: FilePath) -> Node:
        """Load a DICOM folder with all phases, a 4D file, or a folder with a file for each phase, as a sequence."""
        sequence, _ = self.jobs.run(open_4d_ct_task(path))
        return sequence

    @hiding_other_patients()
    def measure_motion(self, scans: Node | Sequence[Node] | FilePath, **options: Any) -> MeasuredMotionNodes:
        """Register the phases of one patient, and follow a tumour and points through them.

        Args:
            scans: (inhale, exhale), the sequence of a 4D CT, a list of its phases, or its DICOM folder or 4D file.
            options: The keywords of `shapemc.motion.measure`. `tumour` is a segmentation, and `points` a point list.
        """
        measurement = self.jobs.run(measurement_task(scans, **options))
        measurement.show()
        return measurement

    def build_motion(
        self, cases: Iterable[Node | Sequence[Node]] | None = None, *, moves: str = "exhale", **options: Any
    ) -> Node:
        """Build a motion model, and return its node.

        Args:
            cases: For each patient, (inhale, exhale), (inhale, transform) or the sequence of a 4D CT.
                By default, the panel's patients.
            moves: The phase that a transform moves onto the other, when that phase is placed under it.
            options: The keywords of `shapemc.motion.build`.
        """
        if cases is None:
            patients = motion_cases()
        else:
            patients = []
            for case in cases:
                nodes = case if isinstance(case, list | tuple) else [case]
                patients.append(add_motion_case(*nodes, moves=moves))
        node, _ = self.jobs.run(motion_build_task(patients, self.jobs.folder, **options))
        return node

    @hiding_other_patients()
    def predict_motion(
        self, model: Node | None, scan: Node, tumour: Node | FilePath | None = None, segment: str = "", **options: Any
    ) -> Breathing:
        """Predict how patients like this one breathe. Copies of the scan and of the tumour follow the prediction.

        Args:
            model: The node of a motion model. With None, the physical prior for quiet breathing is used alone.
            scan: The patient's CT, or a segmentation of the lungs.
            tumour: A segmentation that moves with the scan, and whose envelope is computed.
            segment: The name or ID of the tumour's segment, if it has several.
            options: The keywords of `shapemc.motion.predict`, the `confidence` of the envelope, and `points`, which
                is a point list of the scan that moves with it.
        """
        breathing = self.jobs.run(prediction_task(model, scan, as_node(tumour, segment), segment, **options))
        self._wrappers.add(breathing)
        breathing.bring_into_view()
        for message in breathing.warnings:
            warnings.warn(message, stacklevel=2)
        return breathing

    def breathing(self, lungs: Node) -> Breathing:
        """Return the `Breathing` of a prediction's lung surface."""
        require_role(lungs, BREATHING_ROLE, "a predicted breath")
        return self._wrappers.get(lungs, Breathing)

    # Following the scene

    def _resume_scene(self) -> None:
        """Convert what an older release has saved, and make each edited surface follow its control points again."""
        model_files.prepare_opened_attachments()
        edited_surfaces = find_nodes("Model", EDIT_ROLE)
        update_released_reviews(edited_surfaces)
        for node in edited_surfaces:
            with suppress(InputError):  # The panel shows the cause when the user selects that edit.
                self.editing(node)

    def _release_scene(self) -> None:
        self.jobs.clear()
        self._wrappers.clear()


def _cases_for(inputs: Iterable[Node | FilePath] | None) -> dict[str, SceneCase]:
    """Add the inputs as cases and return them by name. Without inputs, return the panel's ticked cases."""
    if inputs is None:
        return cases_by_name(included_cases())
    cases, _ = add_cases(inputs)
    return cases_by_name(cases)
