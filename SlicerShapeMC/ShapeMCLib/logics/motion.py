"""Building a motion model, and predicting a patient's breathing with it."""

from collections.abc import Iterable, Sequence
from typing import Any

from ShapeMCLib.logics.core import Core
from ShapeMCLib.motion import breathing
from ShapeMCLib.motion.breathing import Breathing
from ShapeMCLib.motion.building import building
from ShapeMCLib.motion.cases import add_breath, breaths
from ShapeMCLib.motion.predicting import predicting
from ShapeMCLib.nodes.scene import Node, require_role


class MotionLogic(Core):
    def build_motion(
        self, cases: Iterable[Node | Sequence[Node]] | None = None, *, moves: str = "exhale", **options: Any
    ) -> Node:
        """A motion model from (inhale, exhale) pairs, (inhale, transform) pairs and sequences, or the panel's cases.

        `moves` says which phase a transform is applied to, in Slicer, to lay it on the other. The other keywords
        are those of `shapemc.motion.build`.
        """
        given = [case if isinstance(case, list | tuple) else [case] for case in cases or ()]
        chosen = breaths() if cases is None else [add_breath(*nodes, moves=moves) for nodes in given]
        return self.jobs.run(building(chosen, self.jobs.folder / "motion", **options))[0]

    def predict_motion(
        self, model: Node, scan: Node, tumour: Node | None = None, segment: str = "", **options: Any
    ) -> Breathing:
        """The population's motion in a CT or a lung segmentation. Copies of the scan and the tumour follow it.

        `segment` chooses the tumour by name or ID. The keywords are those of `shapemc.motion.predict`.
        """
        return self.breathing(self.jobs.run(predicting(model, scan, tumour, segment, **options)))

    def breathing(self, lungs: Node) -> Breathing:
        """What stands behind a prediction's lung surface."""
        return self._behind(require_role(lungs, breathing.ROLE, "a predicted breath"), Breathing)
