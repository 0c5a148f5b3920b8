"""Putting a shape model to work on one patient: correcting, fitting and editing."""

from contextlib import suppress
from typing import Any

import slicer

from shapemc.errors import InputError
from ShapeMCLib import editing, reviewing
from ShapeMCLib.editing import Editing
from ShapeMCLib.logics.core import Core
from ShapeMCLib.nodes.scene import Node, nodes_of, require_role
from ShapeMCLib.nodes.watching import watch
from ShapeMCLib.reviewing import Review


class PatientLogic(Core):
    def __init__(self) -> None:
        super().__init__()
        self._watches.append(watch(slicer.mrmlScene, [slicer.mrmlScene.EndImportEvent], self._resume_edits))
        self._resume_edits()

    def correct(self, model: Node, case: Node, segment: str = "", **options: Any) -> Review:
        """Find dents and leaks in a segment, given by name or ID, or else in the case's structures of the model.

        The case is never changed: `.accept()` gives a new node. The keywords are those of `shapemc.correct`.
        """
        return self.jobs.run(reviewing.correcting(self.shape_model(model), case, segment, **options))

    def fit(self, model: Node, case: Node, segment: str = "", **options: Any) -> Review:
        """Fit the model to a scan, a segment, a surface or points, and predict what is missing, as `shapemc.fit`."""
        return self.jobs.run(reviewing.fitting(self.shape_model(model), case, segment, **options))

    def edit(self, model: Node, start: Node | None = None) -> Editing:
        """Begin to edit a copy of the model as it is shown, or of a case, which is fitted first if it has to be."""
        shown = self.shape_model(model)
        node = editing.of_instance(shown) if start is None else self.jobs.run(editing.of_case(shown, start))
        return self.editing(node)

    def editing(self, surface: Node) -> Editing:
        """What stands behind an edited surface. It follows its control points while this logic lives."""
        return self._behind(require_role(surface, editing.ROLE, "an edited surface"), Editing)

    def _resume_edits(self) -> None:
        for node in nodes_of("Model", editing.ROLE):
            with suppress(InputError):  # the panel says why, if the user turns to it
                self.editing(node)
