"""A shape model in the scene: a model node that follows its coefficients."""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, lengths
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.io.points import pad_to_3d
from shapemc.io.shapes import shape_to_mesh
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from ShapeMCLib.model_files import attach_model, attached_model
from ShapeMCLib.nodes.display import PARTS, colour_array_name, colour_by_length, colour_by_parts, uncolour
from ShapeMCLib.nodes.images import add_filled
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of
from ShapeMCLib.nodes.surfaces import LiveSurface, add_surface, point_values, set_point_values
from ShapeMCLib.nodes.tables import add_chart, add_table
from ShapeMCLib.settings import NodeReference, Settings

SHAPE_MODEL_ROLE = "ShapeMC.Model"
DISPLACEMENT, VARIABILITY = "Displacement", "Variability"
_COEFFICIENTS = "ShapeMC.Coefficients"
_FEW = 4  # changed modes, up to which adding each is faster than summing all


class ShapeModelNodes:
    """The nodes that belong to a shape model's node, reached without loading the model."""

    variance_chart = NodeReference()
    score_chart = NodeReference()
    quality_table = NodeReference()
    atlas = NodeReference()
    sphere = NodeReference()
    browser = NodeReference()

    def __init__(self, node: Node) -> None:
        self.node = node


class ShapeModel(ShapeModelNodes):
    """The library's `model` and the `node` that shows one instance of it. All that it knows is saved with the node."""

    def __init__(self, node: Node, model: Model | None = None) -> None:
        super().__init__(node)
        self.model = model or attached_model(node)
        self._surface = LiveSurface(node, self.mesh(()))
        self._shown: Floats = np.zeros(self.model.rank)
        self._offsets = np.zeros(self.model.mean.shape)
        self._last_mode = (-1, self._offsets)
        self.litres = self.model.domain.litres(self.mesh(self.coefficients).points)

    @classmethod
    def add(cls, model: Model, name: str, case_names: Sequence[str] = ()) -> "ShapeModel":
        """Put the model in a new folder of the scene, with its charts, and make it the one that the panel works on."""
        if not model.domain.holds_coordinates(model.mean.shape[1]) or model.mean.shape[1] > 3:
            raise InputError(f"{name} models values on a grid or a line, so it has no shape to show.")
        folder = add_folder(name)
        shown = cls(add_surface(shape_to_mesh(model.mean, model.domain), name, folder, role=SHAPE_MODEL_ROLE), model)
        attach_model(shown.node, model, folder)
        shown._add_charts(case_names, add_folder("Charts", folder, expanded=False))
        Settings().model = shown.node
        return shown

    @property
    def folder(self) -> int:
        return folder_of(self.node)

    @property
    def coefficients(self) -> Floats:
        """(k,) of the instance that is shown, in standard deviations."""
        return self._padded(json.loads(self.node.GetAttribute(_COEFFICIENTS) or "[]"))

    def mesh(self, coefficients: ArrayLike) -> Mesh:
        return shape_to_mesh(self.model.instance(np.trim_zeros(self._padded(coefficients), "b")), self.model.domain)

    def show(self, coefficients: ArrayLike = ()) -> None:
        """Move the node's points, in place, to these coefficients; the rest are zero."""
        wanted, data = self._padded(coefficients), self.node.GetPolyData()
        offsets = self._offsets_at(wanted)
        self.litres = self._surface.move(self.model.mean + offsets) / 1e6
        if (distances := point_values(self.node, DISPLACEMENT)) is not None:
            distances[:] = lengths(offsets)
            data.GetPointData().GetArray(DISPLACEMENT).Modified()
        self.node.SetAttribute(_COEFFICIENTS, json.dumps(np.trim_zeros(wanted, "b").tolist()))
        data.Modified()

    @property
    def colouring(self) -> str:
        return colour_array_name(self.node)

    def colour(self, by: str = "") -> None:
        """By DISPLACEMENT from the mean, by local VARIABILITY, by PARTS if the node has them, or not at all."""
        if by == DISPLACEMENT:
            set_point_values(self.node, by, lengths(self.mesh(self.coefficients).points - pad_to_3d(self.model.mean)))
            colour_by_length(self.node, by, self.reach(0))
        elif by == VARIABILITY:
            set_point_values(self.node, by, spread := self.model.variability())
            colour_by_length(self.node, by, float(spread.max()))
        elif by == PARTS and point_values(self.node, PARTS) is not None:
            colour_by_parts(self.node)
        elif by:
            raise InputError(f"Cannot colour by {by!r}. Choose {DISPLACEMENT!r} or {VARIABILITY!r}.")
        else:
            uncolour(self.node)

    def reach(self, mode: int) -> float:
        """The furthest that a point moves at three standard deviations of the mode, in mm."""
        return 3 * float(lengths(self._mode(mode)).max())

    def export(self, coefficients: ArrayLike, *, segmentation: bool = False) -> Node:
        """An instance as a model or a segmentation of its own, in the same place as the node."""
        name = f"{self.node.GetName()} instance"
        return add_copy(self.node, self.mesh(coefficients), self.model.domain, name, segmentation=segmentation)

    def _padded(self, coefficients: ArrayLike) -> Floats:
        given = np.atleast_1d(np.asarray(coefficients, float))
        if given.ndim != 1 or len(given) > self.model.rank or not np.isfinite(given).all():
            raise InputError(f"Give at most {self.model.rank} finite coefficients, one for each mode.")
        return np.r_[given, np.zeros(self.model.rank - len(given))]

    def _offsets_at(self, wanted: Floats) -> Floats:
        """From the mean. A slider changes one mode, and adding that alone spares a pass over the whole basis."""
        changed = np.flatnonzero(wanted != self._shown)
        if len(changed) > _FEW or not wanted.any():
            self._offsets = self.model.instance(np.trim_zeros(wanted, "b")).astype(float) - self.model.mean
        else:
            for mode in changed.tolist():
                self._offsets += (wanted[mode] - self._shown[mode]) * self._mode(mode)
        self._shown = wanted
        return self._offsets

    def _mode(self, mode: int) -> Floats:
        """(points, dims) one standard deviation."""
        if self._last_mode[0] != mode:
            step = self.model.basis[:, mode].astype(float) * self.model.deviations[mode]
            self._last_mode = (mode, step.reshape(self.model.mean.shape))
        return self._last_mode[1]

    def _add_charts(self, case_names: Sequence[str], folder: int) -> None:
        name, variances, scores = self.node.GetName(), self.model.variances, self.model.scores
        shares = 100 * variances / variances.sum()
        columns = {"Mode": range(1, len(shares) + 1), "Variance (%)": shares, "Cumulative (%)": np.cumsum(shares)}
        table = add_table(columns, f"{name} variances", folder)
        self.variance_chart = add_chart(table, "Mode", list(columns)[1:], f"{name} variance plot", folder)
        if scores is not None:
            x, y = "Mode 1 (SD)", "Mode 2 (SD)"
            labels = list(case_names) or [f"Case {number + 1}" for number in range(len(scores))]
            second = scores[:, 1] if self.model.rank > 1 else np.zeros(len(scores))
            table = add_table({"Case": labels, x: scores[:, 0], y: second}, f"{name} scores", folder)
            self.score_chart = add_chart(table, x, [y], f"{name} score plot", folder, style="points", labels="Case")


def add_copy(beside: Node, mesh: Mesh, domain: Domain, name: str, *, segmentation: bool) -> Node:
    """A shape on a model's points as a model or a segmentation, in the folder and under the transform of a node."""
    if not segmentation:
        node = add_surface(mesh, name, folder_of(beside))
    elif mesh.is_closed:
        names = [structure.name.replace("-", " ") for structure in domain.structures] or ["structure"]
        node = add_filled(dict(zip(names, domain.meshes(mesh.points), strict=True)), name, folder_of(beside))
    else:
        raise InputError("Only a closed surface can become a segmentation. Export it as a model instead.")
    node.SetAndObserveTransformNodeID(beside.GetTransformNodeID())
    return node


def format_volume(litres: float) -> str:
    return f"{litres:.2f} litres" if litres >= 0.9995 else f"{1e3 * litres:.3g} mL"
