"""Each step of ShapeMC for Slicer's Python console: nodes in, nodes out. docs/console.md has examples."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import slicer
from numpy.typing import ArrayLike

from shapemc.errors import InputError
from shapemc.io.files import FilePath
from ShapeMCLib import editing, model_files, playback, reviewing, steps
from ShapeMCLib.building import Matched, building
from ShapeMCLib.cases import Case, add_cases, named, ticked
from ShapeMCLib.editing import Editing
from ShapeMCLib.evaluating import evaluating
from ShapeMCLib.jobs.runner import Runner
from ShapeMCLib.motion import breathing
from ShapeMCLib.motion import building as motion_building
from ShapeMCLib.motion.breathing import Breathing
from ShapeMCLib.motion.cases import add_breath, breaths
from ShapeMCLib.motion.predicting import predicting
from ShapeMCLib.nodes.held import Held
from ShapeMCLib.nodes.model_data import require_data
from ShapeMCLib.nodes.scene import Node, nodes_of, require_role
from ShapeMCLib.nodes.watching import watch
from ShapeMCLib.reviewing import Review
from ShapeMCLib.samples import sampling
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import ROLE, ShapeModel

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
        self.settings, self.jobs, self._held = Settings(), Runner(), Held()
        scene = slicer.mrmlScene
        self._watches = [
            watch(scene, [scene.StartCloseEvent], self._forget),
            watch(scene, [scene.EndImportEvent], self._resume_edits),
        ]
        self._resume_edits()

    def close(self) -> None:
        """Stop all work and remove its temporary files, as closing the scene or leaving Slicer does."""
        for stop in self._watches:
            stop()
        self._forget()

    def sample_cases(self, count: int = 6) -> list[Node]:
        """Synthetic chest CTs, which are also added to the panel's cases."""
        return [case.source for case in self.jobs.run(sampling(count))]

    def correspond(self, nodes: Iterable[Node], **options: Any) -> Matched:
        """Fit one atlas to volumes, segmentations or models. The keywords are those of `shapemc.correspond`."""
        return self.jobs.run(steps.matching(nodes, **options))

    def learn(self, shapes: Matched | Iterable[Node], name: str = "Shape model", **options: Any) -> Node:
        """A shape model of models or point lists in correspondence. The keywords are those of `shapemc.learn`."""
        return self._held.add(steps.learn(shapes, name, **options)).node

    def build(self, inputs: Inputs = None, **options: Any) -> Node:
        """The whole job, on nodes, files and folders, or else on the panel's ticked cases.

        The keywords are those of `shapemc.build`, and `transforms=True` adds a transform node for each case.
        """
        return self._held.add(self.jobs.run(building(_cases(inputs), self.jobs.folder, **options))[0]).node

    def evaluate(self, inputs: Inputs = None, **options: Any) -> Node:
        """Compare methods on cases, as `build` takes them. Returns the table of scores, which has charts and a report.

        The keywords are those of `shapemc.evaluate`.
        """
        return self.jobs.run(evaluating(_cases(inputs), self.jobs.folder, **options)).node

    def open_model(self, path: FilePath) -> Node:
        """A shape or motion model from a `.shapemc` file, a build's folder, or a Statismo or Scalismo file."""
        model, name = model_files.read_model(path)
        if motion_building.is_motion(model):
            return motion_building.add_motion_model(model, name)
        return self._held.add(ShapeModel.add(model, name)).node

    def shape_model(self, model: Node) -> ShapeModel:
        """What stands behind a shape model's node. Its `.model` is the library's `Model`, in LPS."""
        return self._held.get(require_data(require_role(model, ROLE, "a shape model")), ShapeModel)

    def instance(self, model: Node, coefficients: ArrayLike | None = None, *, segmentation: bool = False) -> Node:
        """A new model or segmentation at these coefficients, in standard deviations, or else as the model is shown."""
        shown = self.shape_model(model)
        return shown.export(shown.coefficients if coefficients is None else coefficients, segmentation=segmentation)

    def show(self, model: Node, coefficients: ArrayLike = ()) -> None:
        """Move the model's own node, as the sliders do."""
        shown = self.shape_model(model)
        playback.stop(shown)
        shown.show(coefficients)

    def play(self, model: Node, mode: int = 0) -> Node:
        """Play a mode, counted from 0, as a sequence. Returns its browser."""
        return playback.play(self.shape_model(model), mode)

    def correct(self, model: Node, case: Node, segment: str = "", **options: Any) -> Review:
        """Find dents and leaks in a segment, given by name or ID, or else in the case's structures of the model.

        The case is never changed: `.accept()` gives a new node. The keywords are those of `shapemc.correct`.
        """
        return self.jobs.run(reviewing.correcting(self.shape_model(model), case, segment, **options))

    def fit(self, model: Node, case: Node, segment: str = "", **options: Any) -> Review:
        """Fit the model to a scan, a segment, a surface or points, and predict what is missing, as `shapemc.fit`."""
        return self.jobs.run(reviewing.fitting(self.shape_model(model), case, segment, **options))

    def edit(self, model: Node, start: Node | None = None, *, reach: float | None = None) -> Editing:
        """Begin to edit a copy of the model as it is shown, or of a case, which is fitted first if it has to be.

        `reach` is as for `shapemc.Editor`.
        """
        shown = self.shape_model(model)
        if start is None:
            return self.editing(editing.of_instance(shown, reach))
        return self.editing(self.jobs.run(editing.of_case(shown, start, reach)))

    def editing(self, surface: Node) -> Editing:
        """What stands behind an edited surface. It follows its control points while this logic lives."""
        return self._held.get(require_role(surface, editing.ROLE, "an edited surface"), Editing)

    def build_motion(
        self, cases: Iterable[Node | Sequence[Node]] | None = None, *, moves: str = "exhale", **options: Any
    ) -> Node:
        """A motion model from (inhale, exhale) pairs, (inhale, transform) pairs and sequences, or the panel's cases.

        `moves` says which phase a transform is applied to, in Slicer, to lay it on the other. The other keywords
        are those of `shapemc.motion.build`.
        """
        given = [case if isinstance(case, list | tuple) else [case] for case in cases or ()]
        chosen = breaths() if cases is None else [add_breath(*nodes, moves=moves) for nodes in given]
        return self.jobs.run(motion_building.building(chosen, self.jobs.folder, **options))[0]

    def predict_motion(
        self, model: Node, scan: Node, tumour: Node | None = None, segment: str = "", **options: Any
    ) -> Breathing:
        """The population's motion in a CT or a lung segmentation. Copies of the scan and the tumour follow it.

        `segment` chooses the tumour by name or ID. The keywords are those of `shapemc.motion.predict`.
        """
        return self._held.add(self.jobs.run(predicting(model, scan, tumour, segment, **options)))

    def breathing(self, lungs: Node) -> Breathing:
        """What stands behind a prediction's lung surface."""
        return self._held.get(require_role(lungs, breathing.ROLE, "a predicted breath"), Breathing)

    def _resume_edits(self) -> None:
        for node in nodes_of("Model", editing.ROLE):
            with suppress(InputError):  # the panel says why, if the user turns to it
                self.editing(node)

    def _forget(self) -> None:
        self.jobs.clear()
        self._held.clear()


def _cases(inputs: Inputs) -> dict[str, Case]:
    return named(ticked() if inputs is None else add_cases(inputs)[0])
