"""A shape model in the scene: a model node that shows the instance at the current coefficients.

Coefficients are in standard deviations, and modes are counted from 0.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc import Domain, InputError, Mesh, Model
from shapemc.interop import Floats, pad_to_3d, shape_to_mesh
from ShapeMCLib.model_files import attach_model, attached_model
from ShapeMCLib.nodes.display import PARTS, colour_array_name, colour_by_parts, colour_by_values, remove_colouring
from ShapeMCLib.nodes.images import add_segmentation_from_meshes
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, add_folder, folder_of, mark_as_result
from ShapeMCLib.nodes.surfaces import SurfaceUpdater, add_surface, point_values, set_point_values
from ShapeMCLib.nodes.tables import add_chart, add_table
from ShapeMCLib.settings import Settings

SHAPE_MODEL_ROLE = "ShapeMC.Model"

# The names of the point arrays that can colour the model. Both are in mm.
DISPLACEMENT = "Displacement"  # each point's distance from the mean shape
VARIABILITY = "Variability"  # the root mean square of that distance over the population

PLOTTED_MODES = 20  # The variance plot shows this many until the user zooms out. It was chosen by eye.
MODE_RANGE = 3  # standard deviations on either side of the mean, as is usual for showing a mode

# Up to this many changed coefficients, adding their modes one by one is faster than computing the instance anew.
# It was set by trial during development.
MAX_INCREMENTAL_MODES = 4


class ShapeModelNodes:
    """A shape model's `node` and the other nodes that belong to it. Creating this does not load the model.

    Attributes:
        variance_chart: The plot of each mode's share of the variance.
        score_chart: The plot of the training cases on the first two modes.
        quality_table: The quality table of its build.
        atlas: The template surface of its build.
        sphere: Its sphere map.
        browser: The sequence browser of the mode that was last played.
    """

    variance_chart = NodeReference()
    score_chart = NodeReference()
    quality_table = NodeReference()
    atlas = NodeReference()
    sphere = NodeReference()
    browser = NodeReference()

    def __init__(self, node: Node) -> None:
        self.node = node


class ShapeModel(ShapeModelNodes):
    """A model of the library, and the node that shows one of its instances. Both are saved with the scene.

    Attributes:
        model: The library's `Model`, in LPS mm. It is loaded from the node unless it is given.
        litres: The volume of the instance that is shown, or NaN if the model has no faces.
    """

    _stored_coefficients = JsonAttribute([], key="Coefficients")  # without trailing zeros

    def __init__(self, node: Node, model: Model | None = None) -> None:
        super().__init__(node)
        self.model = model or attached_model(node)
        mesh = self.mesh(self.coefficients)
        self.litres = self.model.domain.litres(mesh.points)
        self._surface = SurfaceUpdater(node, mesh)

        # The last offsets from the mean and the last mode are cached, as a slider changes the same mode many times.
        self._offsets = np.zeros(self.model.mean.shape)
        self._offset_coefficients: Floats = np.zeros(self.model.rank)
        self._cached_mode = -1
        self._cached_mode_offsets = np.zeros(self.model.mean.shape)

    @classmethod
    def add(cls, model: Model, name: str, case_names: Sequence[str] = ()) -> "ShapeModel":
        """Add a model and its charts to a new folder of the scene, and make it the panel's current model."""
        dimensions = model.mean.shape[1]
        if not model.domain.holds_coordinates(dimensions) or dimensions > 3:
            raise InputError(f"{name} models values on a grid or a line, so it has no shape to show.")

        folder = add_folder(name)
        node = add_surface(shape_to_mesh(model.mean, model.domain), name, folder, role=SHAPE_MODEL_ROLE)
        node.GetDisplayNode().SetVisibility2D(True)
        attach_model(node, model, folder)
        shape_model = cls(node, model)
        chart_folder = add_folder("Charts", folder, expanded=False)
        shape_model._add_variance_chart(chart_folder)
        shape_model._add_score_chart(case_names, chart_folder)
        Settings().model = node
        return shape_model

    @property
    def folder(self) -> int:
        """The folder of the subject hierarchy that holds the model's nodes."""
        return folder_of(self.node)

    # Instances

    @property
    def coefficients(self) -> Floats:
        """A new (rank,) array of the coefficients of the instance that is shown."""
        return self._all_coefficients(self._stored_coefficients)

    def mesh(self, coefficients: ArrayLike) -> Mesh:
        """Return the instance at these coefficients as a mesh in LPS mm. Coefficients that are not given are zero."""
        return shape_to_mesh(self._instance(self._all_coefficients(coefficients)), self.model.domain)

    def show(self, coefficients: ArrayLike = ()) -> None:
        """Move the node's points to the instance at these coefficients. Coefficients that are not given are zero."""
        all_coefficients = self._all_coefficients(coefficients)
        self._update_offsets(all_coefficients)
        self.litres = self._surface.move(self.model.mean + self._offsets)

        polydata = self.node.GetPolyData()
        displacements = point_values(self.node, DISPLACEMENT)
        if displacements is not None:
            # This is the length of each offset. It is several times faster than `np.linalg.norm`.
            displacements[:] = np.sqrt(np.einsum("pd,pd->p", self._offsets, self._offsets))
            polydata.GetPointData().GetArray(DISPLACEMENT).Modified()
        self._stored_coefficients = np.trim_zeros(all_coefficients, "b").tolist()
        polydata.Modified()

    def export(self, coefficients: ArrayLike, *, segmentation: bool = False) -> Node:
        """Add the instance at these coefficients as a new model or segmentation node, where the model is shown."""
        name = f"{self.node.GetName()} instance"
        return add_shape(self.mesh(coefficients), self.model.domain, name, beside=self.node, segmentation=segmentation)

    def _all_coefficients(self, coefficients: ArrayLike) -> Floats:
        """Return the coefficients as a (rank,) array, padded with zeros."""
        leading = np.atleast_1d(np.asarray(coefficients, float))
        if leading.ndim != 1 or len(leading) > self.model.rank or not np.isfinite(leading).all():
            raise InputError(f"Give at most {self.model.rank} finite coefficients, one for each mode.")
        return np.concatenate([leading, np.zeros(self.model.rank - len(leading))])

    def _instance(self, coefficients: Floats) -> Floats:
        # Without its trailing zeros, the product uses only the leading columns of the basis.
        return self.model.instance(np.trim_zeros(coefficients, "b"))

    def _update_offsets(self, coefficients: Floats) -> None:
        """Set the cached (points, dims) offsets from the mean to those of the (rank,) coefficients."""
        changes = coefficients - self._offset_coefficients
        changed_modes = np.flatnonzero(changes)
        # The mean shape is always computed anew, so that no rounding error remains in it.
        if len(changed_modes) > MAX_INCREMENTAL_MODES or not coefficients.any():
            self._offsets = self._instance(coefficients).astype(float) - self.model.mean
        else:
            for mode in changed_modes.tolist():
                self._offsets += changes[mode] * self._mode_offsets(mode)
        self._offset_coefficients = coefficients

    def _mode_offsets(self, mode: int) -> Floats:
        """Return the (points, dims) offsets in mm at one standard deviation of a mode."""
        if mode != self._cached_mode:
            offsets = self.model.basis[:, mode].astype(float) * self.model.deviations[mode]
            self._cached_mode = mode
            self._cached_mode_offsets = offsets.reshape(self.model.mean.shape)
        return self._cached_mode_offsets

    # Colours

    @property
    def colouring(self) -> str:
        """The name of the point array that colours the node, or "" if it has its plain colour."""
        return colour_array_name(self.node)

    def colour(self, by: str = "") -> None:
        """Colour the node by DISPLACEMENT, by VARIABILITY, or by PARTS if it has them. "" gives its plain colour."""
        if not by:
            remove_colouring(self.node)
        elif by == DISPLACEMENT:
            set_point_values(self.node, DISPLACEMENT, self.distances_from_mean(self.mesh(self.coefficients)))
            colour_by_values(self.node, DISPLACEMENT, self.max_displacement(mode=0))
        elif by == VARIABILITY:
            variability = self.model.variability()
            set_point_values(self.node, VARIABILITY, variability)
            colour_by_values(self.node, VARIABILITY, float(variability.max()))
        elif by == PARTS and point_values(self.node, PARTS) is not None:
            colour_by_parts(self.node)
        else:
            raise InputError(f"Cannot colour by {by!r}. Choose {DISPLACEMENT!r} or {VARIABILITY!r}.")

    def distances_from_mean(self, instance: Mesh) -> Floats:
        """Return the (points,) distances in mm between an instance and the mean shape."""
        return np.linalg.norm(instance.points - pad_to_3d(self.model.mean), axis=1)

    def max_displacement(self, mode: int) -> float:
        """Return the largest distance in mm that any point moves at `MODE_RANGE` standard deviations of a mode."""
        return MODE_RANGE * float(np.linalg.norm(self._mode_offsets(mode), axis=1).max())

    # Charts

    def _add_variance_chart(self, folder: int) -> None:
        name = self.node.GetName()
        percentages = 100 * self.model.shares
        curves = {
            f"Share of the {self.model.shares_of}'s variance (%)": percentages,
            "Cumulative (%)": np.cumsum(percentages),
        }
        table = add_table({"Mode": range(1, len(percentages) + 1), **curves}, f"{name} variances", folder)
        self.variance_chart = add_chart(table, "Mode", list(curves), f"{name} variance plot", folder)
        self.variance_chart.SetXAxisRangeAuto(False)
        self.variance_chart.SetXAxisRange(0, min(len(percentages), PLOTTED_MODES) + 1)

    def _add_score_chart(self, case_names: Sequence[str], folder: int) -> None:
        scores = self.model.scores
        if scores is None:  # A model from another program's file has no scores.
            return
        name = self.node.GetName()
        x_column = "Mode 1 (SD)"
        y_column = "Mode 2 (SD)"
        columns: dict[str, Iterable[Any]] = {
            "Case": list(case_names) or [f"Case {index + 1}" for index in range(len(scores))],
            x_column: scores[:, 0],
            y_column: scores[:, 1] if self.model.rank > 1 else np.zeros(len(scores)),
        }
        table = add_table(columns, f"{name} scores", folder)
        self.score_chart = add_chart(
            table, x_column, [y_column], f"{name} score plot", folder, with_lines=False, label_column="Case"
        )


def add_shape(
    mesh: Mesh, domain: Domain, name: str, *, beside: Node, segmentation: bool, scan: Node | None = None
) -> Node:
    """Add a shape with the points of a model as a model node, or as a segmentation with a segment for each structure.

    The new node gets the folder and the parent transform of the node `beside`. A segmentation gets the grid of `scan`.
    """
    folder = folder_of(beside)
    if not segmentation:
        node = add_surface(mesh, name, folder)
    elif mesh.is_closed:
        segment_names = [structure.name.replace("-", " ") for structure in domain.structures] or ["structure"]
        meshes = dict(zip(segment_names, domain.meshes(mesh.points), strict=True))
        node = add_segmentation_from_meshes(meshes, name, folder, scan)
    else:
        raise InputError("Only a closed surface can become a segmentation. Export it as a model instead.")
    node.SetAndObserveTransformNodeID(beside.GetTransformNodeID())
    return mark_as_result(node)


def format_volume(litres: float) -> str:
    """Return a volume as text: in millilitres below one litre, and otherwise in litres."""
    if litres >= 0.9995:  # In millilitres, this would round to 1000.
        return f"{litres:.2f} litres"
    return f"{1e3 * litres:.3g} mL"
