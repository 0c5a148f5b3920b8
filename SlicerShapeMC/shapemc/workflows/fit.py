"""`fit`: find the pose and the shape of a new case, and predict the part of it that was not seen.

The algorithms are in `shapemc.fitting`: `surface_fit` for surfaces, `drawing_fit` for painted slices, curves and
clicked points, and `points` for landmarks in correspondence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Bools, Floats
from shapemc.cases.curves import read_curves, states_its_space
from shapemc.cases.lung_checks import partial_lungs
from shapemc.cases.reader import Case, ReadSettings, mesh_in_model_order, read_case, read_case_image
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.drawing import Drawing
from shapemc.fitting.drawing_fit import fit_drawing
from shapemc.fitting.drawing_solver import DetailedState
from shapemc.fitting.next_slice import NextSlice, best_next_slice
from shapemc.fitting.points import fit_points
from shapemc.fitting.solver import FitState, FittedShape
from shapemc.fitting.surface_fit import fit_surfaces
from shapemc.geometry.affine import Affine, Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.painted_slices import restore_painted_slices
from shapemc.io.dicom_source import series_of, with_series
from shapemc.io.files import FilePath, file_ending
from shapemc.io.images import WRITTEN_LABELS, is_image
from shapemc.io.models import load_shape_model
from shapemc.io.segmentations import scan_grid_of
from shapemc.io.shapes import named_labels, save_shape, shape_to_voxels
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress

if TYPE_CHECKING:
    from shapemc.io.dicom import Series

# The grid of painted slices is enlarged if more than this share of the fitted points lies beyond it.
# Set by trial during development.
MAX_SHARE_BEYOND_GRID = 0.02


@dataclass(frozen=True, eq=False)
class _LabelSource:
    """What the label map of a fit is made from.

    Attributes:
        points: (points, 3) the shape.
        domain: the model's faces and structures.
        grid: the grid of the label map.
        scan: the grid whose slices the user sees. The label map's own may be cropped or enlarged.
        series: the DICOM series that it belongs to, if any.
        painted: for each structure, the mask that was painted and its slices. The label map agrees with them exactly.
    """

    points: Floats
    domain: Domain
    grid: Grid
    scan: Grid
    series: "Series | None"
    painted: Sequence[tuple[Mask, Sequence[Mask]]]

    def image(self) -> sitk.Image:
        """Return the label map. Its structures are the named labels 1, 2 and so on."""
        voxels = shape_to_voxels(self.points, self.domain, self.grid)
        for label, (mask, slices) in enumerate(self.painted, 1):
            restore_painted_slices(voxels, self.grid, label, mask, slices)
        return with_series(named_labels(voxels, self.domain, self.grid), self.series)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A model that was fitted to one case, in that case's LPS mm. `fit` returns it.

    Attributes:
        mesh: the model's instance, `pose(model.instance(coefficients))`. It has no faces if the model has none.
        detailed: the same points, moved onto the surface that was seen or through what was drawn.
            This is the shape to edit.
        coefficients: (k,) in standard deviations.
        pose: the map from the model's frame to the case's.
        observed: (points,) false where the shape is predicted.
        uncertainty: (points,) the standard deviation in mm along the normal or, without faces, along each axis.
        volume: in litres, or NaN without faces. For a solid mask it is the volume of the case's own voxels, plus the
            volume that is predicted beyond the scan.
        volume_interval: the lower and the upper end of the volume's 90% interval, in litres.
        notes: sentences for the user, such as whether a folder's DICOM contours or its CT were used.
        is_drawn: whether the case was a drawing: painted slices, curves, or clicked points without `indices`.

    Example:
        >>> result = shapemc.fit("out", "lungs.seg.nrrd")
        >>> result
        Fit(300 points, 100% observed, volume ... L, 90% interval ... to ... L)
        >>> result.save("fitted.vtp")
    """

    mesh: Mesh
    detailed: Mesh
    coefficients: Floats
    pose: Affine
    observed: Bools
    uncertainty: Floats
    volume: float
    volume_interval: tuple[float, float]
    notes: tuple[str, ...]
    is_drawn: bool
    _label_source: _LabelSource | None = None
    _fitted: FittedShape | None = None

    def __repr__(self) -> str:
        summary = f"{len(self.mesh.points)} points, {self.observed.mean():.0%} observed"
        if np.isnan(self.volume):
            return f"Fit({summary})"
        low, high = self.volume_interval
        return f"Fit({summary}, volume {self.volume:.4g} L, 90% interval {low:.4g} to {high:.4g} L)"

    @property
    def surface(self) -> Mesh:
        """The shape that `labels` and `save` hold: `detailed` for a drawing, and otherwise `mesh`."""
        return self.detailed if self.is_drawn else self.mesh

    @cached_property
    def labels(self) -> sitk.Image | None:
        """`surface` as a label map on the grid of the `reference` or of the case, or None if there is no grid.

        The case's own grid is enlarged to hold a part that the scan cut off.
        """
        return None if self._label_source is None else self._label_source.image()

    @cached_property
    def next_slice(self) -> NextSlice | None:
        """For a drawing, the slice that would reduce the uncertainty most if it were painted next. Otherwise None."""
        if self._fitted is None or self._fitted.normal_factor is None:
            return None
        grid = None if self._label_source is None else self._label_source.scan
        return best_next_slice(self.detailed, self._fitted.normal_factor, grid)

    def save(self, path: FilePath) -> None:
        """Write `surface` as a mesh, a point file or a label map. The ending of `path` chooses the format.

        A `.vtp` or `.vtk` file also holds the point arrays `uncertainty` and `observed`.
        """
        labels = self.labels if file_ending(path) in WRITTEN_LABELS else None
        save_shape(path, self.surface, {"uncertainty": self.uncertainty, "observed": self.observed}, labels)


@one_blas_thread()
def fit(
    model: Model | FilePath,
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    indices: ArrayLike | None = None,
    reference: Any = None,
    start: Fit | None = None,
    allow_unusual: bool = False,
    progress: Progress = no_progress,
) -> Fit:
    """Fit a shape model to a new case, which needs no correspondence with the model.

    The case's surface is taken as true, so use `correct` first if it has faults.

    Args:
        model: a shape model, its file, or the folder of its build.
        source: a CT, a label map, a mesh, an open part of a surface, or (n, dims) points on the surface in mm.
            It may be a file, a DICOM folder or an object in memory. A label map, a segmentation or a structure set
            may be painted on only a few slices. A list of point files or arrays gives several curves.
        structure: the name of the structure to use, as for `build`. The default is the model's own.
        labels: the labels that form each structure, as for `build`. The default is the model's own.
        space: "LPS" or "RAS", for a mesh or a point file that does not state its space.
        indices: (n,) which of the model's points the given points are. Without it, points in 3D must have the
            orientation of the model.
        reference: a CT or any other image, on whose grid the result's `labels` lie. The default is the source.
        start: the last fit of this model to this drawing, before something more was drawn. That makes the fit faster.
        allow_unusual: admit a lung that does not look whole, as after a lobectomy.
        progress: a function that is called with (stage, done, total). It may raise `Cancelled`.

    Returns:
        The fitted instance, with its volume and its uncertainty.

    Raises:
        InputError: if the case cannot be read, or is not the organ that the model describes.

    Example:
        >>> upper_part = shapemc.read_image("lungs.seg.nrrd")[:, :, 50:]
        >>> result = shapemc.fit("out", upper_part)
        >>> bool(result.observed.all())
        False
        >>> low, high = result.volume_interval
    """
    model = load_shape_model(model)
    reference_image = None if reference is None else _read_reference(reference)
    settings = ReadSettings.for_model(model, structure, labels, space, allow_missing_lobes=allow_unusual)
    with error_context(source):
        fitted, case = _read_and_fit(model, source, settings, progress, indices, _starting_state(model, start))
        if case.surfaces and not case.is_segmented_here and not allow_unusual:
            for message in partial_lungs(model, case.surfaces).values():
                raise InputError(f"{message} If it has a large dent or leak, correct it first.")
        label_source = _label_source(model, case, fitted, reference_image)

    # A drawing is fitted with a copy of the model that may have more modes. The result is an instance of the model.
    state = fitted.state
    is_drawn = fitted.normal_factor is not None
    if is_drawn:
        state = FitState(model, state.pose, state.coefficients[: model.rank])
    return Fit(
        mesh=state.mesh,
        detailed=fitted.detailed,
        coefficients=state.coefficients,
        pose=state.pose,
        observed=fitted.observed,
        uncertainty=fitted.uncertainty,
        volume=fitted.volume,
        volume_interval=fitted.volume_interval,
        notes=(*case.notes, *fitted.notes),
        is_drawn=is_drawn,
        _label_source=label_source,
        _fitted=fitted if is_drawn else None,
    )


def shape_in_correspondence(
    model: Model | FilePath,
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> Mesh:
    """Return a case as a mesh with the model's points, which is the form that `Editor` and `edit` need.

    A mesh or a point set that already has the model's points is returned unchanged.

    Args:
        model: a shape model, its file, or the folder of its build.
        source: a shape with the model's points, or any case that `fit` takes.
        structure: as for `fit`.
        labels: as for `fit`.
        space: as for `fit`.
        progress: as for `fit`.

    Returns:
        The case's own points if it has the model's, and otherwise `Fit.detailed`. Both are in the case's LPS mm.

    Example:
        >>> shapemc.shape_in_correspondence("out", "lungs.seg.nrrd").points.shape
        (300, 3)
    """
    model = load_shape_model(model)
    shape, _ = read_shape_and_case(model, source, ReadSettings.for_model(model, structure, labels, space), progress)
    return shape


@one_blas_thread()
def read_shape_and_case(model: Model, source: Any, settings: ReadSettings, progress: Progress) -> tuple[Mesh, Case]:
    """Return the result of `shape_in_correspondence`, and the case. That is empty unless it had to be fitted."""
    with error_context(source):
        is_one_shape = not is_image(source) and read_curves(source, settings.space) is None
        shape = mesh_in_model_order(model, source, settings.space) if is_one_shape else None
        if shape is not None:
            return shape, Case()
        fitted, case = _read_and_fit(model, source, settings, progress)
        return fitted.detailed, case


def _read_reference(reference: Any) -> sitk.Image:
    with error_context(reference):
        if not is_image(reference):
            raise InputError("The `reference` is not an image. Give the CT on whose grid the result should lie.")
        return read_case_image(reference)


def _starting_state(model: Model, start: Fit | None) -> DetailedState | None:
    """Return the state from which a refit starts, or None if `start` is not the fit of a drawing."""
    if start is None or start._fitted is None:
        return None
    state = start._fitted.state
    if not np.array_equal(state.model.mean, model.mean) or len(start.coefficients) != model.rank:
        raise InputError("The `start` is a fit of another model. Leave it out.")
    return DetailedState(state, start.detailed.points - state.points)


def _read_and_fit(
    model: Model,
    source: Any,
    settings: ReadSettings,
    progress: Progress,
    indices: ArrayLike | None = None,
    start: DetailedState | None = None,
) -> tuple[FittedShape, Case]:
    """Read the case, and fit the model to it with the algorithm that suits its kind."""
    progress("Reading", 0, 1)
    has_surface = model.domain.faces is not None and model.mean.shape[1] == 3
    curve_points = read_curves(source, settings.space) if has_surface and indices is None else None
    if curve_points is None:
        case = read_case(source, replace(settings, allow_painted_slices=True))
    else:
        case = Case(points=curve_points)

    if case.points is not None:
        fitted = None if curve_points is not None else fit_points(model, case.points, indices)
        if fitted is None:
            drawing = Drawing.from_points(case.points[~np.isnan(case.points).any(axis=1)])
            may_be_ras = settings.space is None and not states_its_space(source)
            fitted = fit_drawing(model, drawing, progress, start, may_be_ras=may_be_ras)
        return fitted, case
    if indices is not None:
        raise InputError("This is a surface, and `indices` are for landmarks. Leave them out.")
    if case.painted_slices:
        assert case.labels is not None
        drawing = Drawing.from_slices(case.painted_slices, scan_grid_of(case.labels))
        return fit_drawing(model, drawing, progress, start), case
    return fit_surfaces(model, case.surfaces, case.masks, progress), case


def _label_source(model: Model, case: Case, fitted: FittedShape, reference: sitk.Image | None) -> _LabelSource | None:
    """Return what the label map of the fit is made from, or None if there is no image to give it a grid."""
    points = fitted.state.points if fitted.normal_factor is None else fitted.detailed.points
    if reference is not None:
        grid = grid_of(reference)
        if model.domain.faces is None or points.shape[1] != 3:
            raise InputError("The model has no surface, so it gives no label map. Leave out the `reference`.")
        if _share_beyond(grid, points) == 1:
            raise InputError("The shape lies outside the `reference`. Give the scan on which it was drawn.")
    elif case.labels is None:
        return None
    elif case.painted_slices:
        # Slicer may crop a segmentation to what was painted, and the structure goes on beyond that.
        grid = grid_of(case.labels)
        if _share_beyond(grid, points) > 0:
            grid = scan_grid_of(case.labels)
        if _share_beyond(grid, points) > MAX_SHARE_BEYOND_GRID:
            grid = _enlarge_grid(grid, points)
    else:
        grid = grid_of(case.labels)
        if any(surface.on_border.any() for surface in case.surfaces):
            grid = _enlarge_grid(grid, points)
    painted = list(zip(case.masks, case.painted_slices, strict=False))
    scan = scan_grid_of(case.labels) if reference is None and case.labels is not None else grid
    return _LabelSource(points, model.domain, grid, scan, series_of(reference) or series_of(case.labels), painted)


def _share_beyond(grid: Grid, points: Floats) -> float:
    """Return the share of the (n, 3) points that lie outside the grid."""
    return float(np.mean(grid.border_distances(points).min(axis=(1, 2)) < 0))


def _enlarge_grid(grid: Grid, points: Floats) -> Grid:
    """Return the grid with as many voxels added at its sides as it needs to hold the (n, 3) points."""
    # Without rounding, a corner at the index −1e-12 would add a layer of voxels.
    indices = grid.indices(np.concatenate([points, grid.corners()])).round(3)
    start = np.floor(indices.min(axis=0))
    stop = np.ceil(indices.max(axis=0)) + 1
    return grid.subgrid(start, tuple((stop - start).astype(int).tolist()))
