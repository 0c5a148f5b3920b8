"""Each step of ShapeMC for Slicer's Python console: nodes in, nodes out. docs/console.md has examples."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import slicer
from numpy.typing import ArrayLike

from shapemc.errors import InputError
from shapemc.io.files import FilePath
from ShapeMCLib import model_files, steps
from ShapeMCLib.breathing import BREATHING_ROLE, Breathing, prediction_task
from ShapeMCLib.building import CohortNodes, build_task
from ShapeMCLib.cases import SceneCase, add_cases, cases_by_name, included_cases, sample_cases_task
from ShapeMCLib.editing import EDIT_ROLE, EditSession, add_editable_instance, editable_case_task
from ShapeMCLib.evaluating import evaluation_task
from ShapeMCLib.exploring import play_mode, stop_playback
from ShapeMCLib.jobs.runner import JobRunner
from ShapeMCLib.model_files import require_data
from ShapeMCLib.motion_model import add_motion_case, add_motion_model, is_motion, motion_build_task, motion_cases
from ShapeMCLib.nodes.scene import Node, WrapperCache, find_nodes, observe, require_role
from ShapeMCLib.reviewing import Review, correction_task, fit_task
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE, ShapeModel

Inputs = Iterable[Node | FilePath] | None


class ShapeMCLogic:
    """Nodes are taken where they are shown, that is, in world coordinates. Each method waits for its result.

    Example:
        >>> logic = ShapeMCLogic()
        >>> model = logic.build(logic.sample_cases(5), structure="right-lung")
        >>> logic.instance(model, [2.0])
    """

    segment = staticmethod(steps.segment)
    propagate = staticmethod(steps.propagate)
    parameterize = staticmethod(steps.parameterize)
    partition = staticmethod(steps.partition)
    save_model = staticmethod(model_files.save_model)
    save_report = staticmethod(model_files.save_report)

    def __init__(self) -> None:
        self.settings, self.jobs, self._held = Settings(), JobRunner(), WrapperCache()
        scene = slicer.mrmlScene
        self._watches = [
            observe(scene, [scene.StartCloseEvent], self._forget),
            observe(scene, [scene.EndImportEvent], self._resume_edits),
        ]
        self._resume_edits()

    def close(self) -> None:
        """Stop all work and remove its temporary files, as closing the scene or leaving Slicer does."""
        for stop in self._watches:
            stop()
        self._forget()

    def sample_cases(self, count: int = 6) -> list[Node]:
        """Synthetic chest CTs, which are also added to the panel's cases."""
        return [case.source for case in self.jobs.run(sample_cases_task(count))]

    def correspond(self, nodes: Iterable[Node], **options: Any) -> CohortNodes:
        """Fit one atlas to volumes, segmentations or models. The keywords are those of `shapemc.correspond`."""
        return self.jobs.run(steps.matching(nodes, **options))

    def learn(self, shapes: CohortNodes | Iterable[Node], name: str = "Shape model", **options: Any) -> Node:
        """A shape model of models or point lists in correspondence. The keywords are those of `shapemc.learn`."""
        return self._held.add(steps.learn(shapes, name, **options)).node

    def build(self, inputs: Inputs = None, **options: Any) -> Node:
        """The whole job, on nodes, files and folders, or else on the panel's ticked cases.

        The keywords are those of `shapemc.build`, and `transforms=True` adds a transform node for each case.
        """
        return self._held.add(self.jobs.run(build_task(_cases(inputs), self.jobs.folder, **options))[0]).node

    def evaluate(self, inputs: Inputs = None, **options: Any) -> Node:
        """Compare methods on cases, as `build` takes them. Returns the table of scores, which has charts and a report.

        The keywords are those of `shapemc.evaluate`.
        """
        return self.jobs.run(evaluation_task(_cases(inputs), self.jobs.folder, **options)).node

    def open_model(self, path: FilePath) -> Node:
        """A shape or motion model from a `.shapemc` file, a build's folder, or a Statismo or Scalismo file."""
        model, name = model_files.read_model(path)
        if is_motion(model):
            return add_motion_model(model, name)
        return self._held.add(ShapeModel.add(model, name)).node

    def shape_model(self, model: Node) -> ShapeModel:
        """What stands behind a shape model's node. Its `.model` is the library's `Model`, in LPS."""
        return self._held.get(require_data(require_role(model, SHAPE_MODEL_ROLE, "a shape model")), ShapeModel)

    def instance(self, model: Node, coefficients: ArrayLike | None = None, *, segmentation: bool = False) -> Node:
        """A new model or segmentation at these coefficients, in standard deviations, or else as the model is shown."""
        shown = self.shape_model(model)
        return shown.export(shown.coefficients if coefficients is None else coefficients, segmentation=segmentation)

    def show(self, model: Node, coefficients: ArrayLike = ()) -> None:
        """Move the model's own node, as the sliders do."""
        shown = self.shape_model(model)
        stop_playback(shown)
        shown.show(coefficients)

    def play(self, model: Node, mode: int = 0) -> Node:
        """Play a mode, counted from 0, as a sequence. Returns its browser."""
        return play_mode(self.shape_model(model), mode)

    def correct(self, model: Node, case: Node, segment: str = "", **options: Any) -> Review:
        """Find dents and leaks in a segment, given by name or ID, or else in the case's structures of the model.

        The case is never changed: `.accept()` gives a new node. The keywords are those of `shapemc.correct`.
        """
        return self.jobs.run(correction_task(self.shape_model(model), case, segment, **options))

    def fit(self, model: Node, case: Node, segment: str = "", **options: Any) -> Review:
        """Fit the model to a scan, a segment, a surface or points, and predict what is missing, as `shapemc.fit`."""
        return self.jobs.run(fit_task(self.shape_model(model), case, segment, **options))

    def edit(self, model: Node, start: Node | None = None, *, reach: float | None = None) -> EditSession:
        """Begin to edit a copy of the model as it is shown, or of a case, which is fitted first if it has to be.

        `reach` is as for `shapemc.Editor`.
        """
        shown = self.shape_model(model)
        if start is None:
            return self.editing(add_editable_instance(shown, reach))
        return self.editing(self.jobs.run(editable_case_task(shown, start, reach)))

    def editing(self, surface: Node) -> EditSession:
        """What stands behind an edited surface. It follows its control points while this logic lives."""
        return self._held.get(require_role(surface, EDIT_ROLE, "an edited surface"), EditSession)

    def build_motion(
        self, cases: Iterable[Node | Sequence[Node]] | None = None, *, moves: str = "exhale", **options: Any
    ) -> Node:
        """A motion model from (inhale, exhale) pairs, (inhale, transform) pairs and sequences, or the panel's cases.

        `moves` says which phase a transform is applied to, in Slicer, to lay it on the other. The other keywords
        are those of `shapemc.motion.build`.
        """
        given = [case if isinstance(case, list | tuple) else [case] for case in cases or ()]
        chosen = motion_cases() if cases is None else [add_motion_case(*nodes, moves=moves) for nodes in given]
        return self.jobs.run(motion_build_task(chosen, self.jobs.folder, **options))[0]

    def predict_motion(
        self, model: Node, scan: Node, tumour: Node | None = None, segment: str = "", **options: Any
    ) -> Breathing:
        """The population's motion in a CT or a lung segmentation. Copies of the scan and the tumour follow it.

        `segment` chooses the tumour by name or ID. The keywords are those of `shapemc.motion.predict`.
        """
        return self._held.add(self.jobs.run(prediction_task(model, scan, tumour, segment, **options)))

    def breathing(self, lungs: Node) -> Breathing:
        """What stands behind a prediction's lung surface."""
        return self._held.get(require_role(lungs, BREATHING_ROLE, "a predicted breath"), Breathing)

    def _resume_edits(self) -> None:
        for node in find_nodes("Model", EDIT_ROLE):
            with suppress(InputError):  # the panel says why, if the user turns to it
                self.editing(node)

    def _forget(self) -> None:
        self.jobs.clear()
        self._held.clear()


def _cases(inputs: Inputs) -> dict[str, SceneCase]:
    return cases_by_name(included_cases() if inputs is None else add_cases(inputs)[0])
