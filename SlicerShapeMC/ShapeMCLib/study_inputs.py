"""The inputs of a comparison or of a landmark transfer, and whether they have changed since its result was made.

A result stays in the scene while the user corrects the table, moves a landmark or builds again. So its node records
its inputs, and the panel says when the result is out of date. Undoing the change makes the result current again.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from shapemc import Cohort, InputError
from ShapeMCLib.building import cohort_of_nodes
from ShapeMCLib.cases import SceneCase, scene_cases
from ShapeMCLib.covariates import CASE_COLUMN, named_columns
from ShapeMCLib.model_files import attached_model
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, require_role
from ShapeMCLib.nodes.surfaces import is_renumbered
from ShapeMCLib.settings import Settings
from ShapeMCLib.shape_model import SHAPE_MODEL_ROLE

NUMBER_WIDTH = 20  # The numbers in names are sorted as if they had this many digits.
POSITION_DECIMALS = 3  # A landmark counts as moved from 0.001 mm. Saving the scene changes it by far less.

Columns = Mapping[str, Sequence[str]]
Points = list[tuple[str, list[float]]]


def cases_of_model(model: Node) -> dict[str, SceneCase]:
    """Return the scene's cases whose fits belong to this model, in the order of their names, with 2 before 10."""
    cases = {case.quality["case"]: case for case in scene_cases() if case.model is model and case.fit is not None}
    names = sorted(cases, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(NUMBER_WIDTH), name))
    return {name: cases[name] for name in names}


def unticked_cases(model: Node) -> list[str]:
    """Return the names of the model's cases that were unticked after its build."""
    return [name for name, case in cases_of_model(model).items() if not case.included]


def cohort_of_model(model: Node) -> Cohort:
    """Return the shapes of all cases from which the model was built, each in the coordinates of its own scan."""
    require_role(model, SHAPE_MODEL_ROLE, "a shape model")
    library_model = attached_model(model)
    fits = {name: case.fit for name, case in cases_of_model(model).items()}
    if library_model.scores is None or len(fits) != len(library_model.scores):
        raise missing_cases_error(model)
    for fit in fits.values():
        if is_renumbered(fit, library_model.domain.faces):
            raise InputError(
                f"{fit.GetName()} was saved in a format such as STL, which does not keep the order of its points. "
                "Build the model again, and save its nodes as .vtk files."
            )
    return cohort_of_nodes(fits, library_model.domain)


def missing_cases_error(model: Node) -> InputError:
    """Return the error for a model whose cases are not all in the scene."""
    return InputError(
        f"The scene does not hold all the cases of {model.GetName()}: they were deleted or built again, or the "
        "model was opened from a file. Use the model of the latest build, or build it again."
    )


def placed_points(point_list: Node) -> Points:
    """Return the name and the rounded RAS position of each point, without one that is still following the mouse."""
    points = []
    for index in range(point_list.GetNumberOfControlPoints()):
        if point_list.GetNthControlPointPositionStatus(index) == point_list.PositionDefined:
            position = point_list.GetNthControlPointPositionWorld(index)
            rounded = [round(value, POSITION_DECIMALS) + 0.0 for value in position]  # Adding 0 turns -0 into 0.
            points.append((point_list.GetNthControlPointLabel(index), rounded))
    return points


@dataclass
class ResultInputs:
    """The inputs of a result, as the result's `node` records them. An input that was no node is not followed.

    Only checksums of the values are stored, so the node holds no patient data.

    Attributes:
        point_list: The points that were carried to the cases.
    """

    node: Node

    point_list = NodeReference()
    _model = NodeReference(key="input_model")
    _columns = JsonAttribute([], key="input_columns")
    _checksums = JsonAttribute({}, key="input_checksums")

    def record_model(self, model: Node, case_names: Iterable[str]) -> None:
        """Record the model, and the names of its cases."""
        self._model = model
        self._record("cases", list(case_names))

    def record_unticked_cases(self, case_names: Iterable[str]) -> None:
        """Record which of the model's cases were unticked."""
        self._record("unticked", list(case_names))

    def record_table(self, columns: Columns, used_names: Iterable[str]) -> None:
        """Record the cells of the columns that were used. The other columns may change freely."""
        self._columns = [CASE_COLUMN, *(name.casefold() for name in used_names)]
        self._record("table", self._used_rows(columns))

    def record_points(self, point_list: Node, points: Points) -> None:
        """Record a point list, and its `placed_points`."""
        self.point_list = point_list
        self._record("points", points)

    @property
    def change(self) -> str:
        """Why the result is out of date, as the end of a sentence, or "" if it is current."""
        return self._change_of_model() or self._change_of_table() or self._change_of_points()

    def _change_of_model(self) -> str:
        if "cases" not in self._checksums:
            return ""
        if self._model is None:
            return "its model was deleted"
        if self._differs("cases", list(cases_of_model(self._model))):
            return "its cases were built again or removed"
        if Settings().model not in (None, self._model):
            return "another model is chosen"
        if self._differs("unticked", unticked_cases(self._model)):
            return "other cases are ticked"
        return ""

    def _change_of_table(self) -> str:
        if "table" not in self._checksums:
            return ""
        table = Settings().covariates
        if table is None:
            return "its table was deleted, or is not chosen"
        if self._differs("table", self._used_rows(dict(named_columns(table)))):
            return "the table has changed"
        return ""

    def _change_of_points(self) -> str:
        if "points" not in self._checksums:
            return ""
        if self.point_list is None:
            return "its points were deleted"
        if self._differs("points", placed_points(self.point_list)):
            return "the points have changed"
        return ""

    def _used_rows(self, columns: Columns) -> list[tuple[str, ...]]:
        """Return the rows of the recorded columns in sorted order, without empty rows."""
        by_name = {name.casefold(): cells for name, cells in columns.items()}
        rows = zip(*(by_name.get(name, ()) for name in self._columns), strict=False)
        return sorted(row for row in rows if any(row))

    def _record(self, key: str, value: Any) -> None:
        self._checksums = {**self._checksums, key: _checksum(value)}

    def _differs(self, key: str, value: Any) -> bool:
        return key in self._checksums and self._checksums[key] != _checksum(value)


def _checksum(value: Any) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()
