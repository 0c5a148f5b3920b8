"""`fit`: find the pose and the shape of a new case, and predict the part of it that was not seen.

The algorithms are in `shapemc.fitting.surface_fit` for surfaces, and in `shapemc.fitting.points` for points.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Bools, Floats
from shapemc.cases.reader import Case, ReadSettings, mesh_in_model_order, read_case
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.points import fit_points
from shapemc.fitting.solver import FittedShape
from shapemc.fitting.surface_fit import fit_surfaces
from shapemc.geometry.affine import Affine, Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of
from shapemc.io.dicom_source import with_source
from shapemc.io.files import FilePath
from shapemc.io.images import is_image
from shapemc.io.models import load_shape_model
from shapemc.io.shapes import save_shape, shape_to_labels
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A model that was fitted to one case, in that case's LPS mm. `fit` returns it.

    Attributes:
        mesh: the model's instance, `pose(model.instance(coefficients))`. It has no faces if the model has none.
        detailed: the same points, moved onto the surface that was seen. This is the shape to edit.
        labels: if the case is an image, the instance as a label map on its grid. The grid is enlarged to hold a part
            that the scan cut off.
        coefficients: (k,) in standard deviations.
        pose: the map from the model's frame to the case's.
        observed: (points,) false where the shape is predicted.
        uncertainty: (points,) the standard deviation in mm along the normal or, without faces, along each axis.
        volume: in litres, or NaN without faces. For an image it is the volume of the case's own voxels, plus the
            volume that is predicted beyond the scan.
        volume_interval: the lower and the upper end of the volume's 90% interval, in litres.
        notes: sentences for the user, such as whether a folder's DICOM contours or its CT were used.

    Example:
        >>> result = shapemc.fit("out", "lungs.seg.nrrd")
        >>> result
        Fit(300 points, 100% observed, volume ... L, 90% interval ... to ... L)
        >>> result.save("fitted.vtp")
    """

    mesh: Mesh
    detailed: Mesh
    labels: sitk.Image | None
    coefficients: Floats
    pose: Affine
    observed: Bools
    uncertainty: Floats
    volume: float
    volume_interval: tuple[float, float]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        summary = f"{len(self.mesh.points)} points, {self.observed.mean():.0%} observed"
        if np.isnan(self.volume):
            return f"Fit({summary})"
        low, high = self.volume_interval
        return f"Fit({summary}, volume {self.volume:.4g} L, 90% interval {low:.4g} to {high:.4g} L)"

    def save(self, path: FilePath) -> None:
        """Write the instance as a mesh, a point file or a label map. The ending of `path` chooses the format.

        A `.vtp` or `.vtk` file also holds the point arrays `uncertainty` and `observed`.
        """
        save_shape(path, self.mesh, {"uncertainty": self.uncertainty, "observed": self.observed}, self.labels)


@one_blas_thread()
def fit(
    model: Model | FilePath,
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    indices: ArrayLike | None = None,
    progress: Progress = no_progress,
) -> Fit:
    """Fit a shape model to a new case, which needs no correspondence with the model.

    The case's surface is taken as true, so use `correct` first if it has faults.

    Args:
        model: a shape model, its file, or the folder of its build.
        source: a CT, a label map, a mesh, an open part of a surface, or (n, dims) points on the surface in mm.
            It may be a file, a DICOM folder or an object in memory.
        structure: the name of the structure to use, as for `build`. The default is the model's own.
        labels: the labels that form each structure, as for `build`. The default is the model's own.
        space: "LPS" or "RAS", for a mesh or a point file that does not state its space.
        indices: (n,) which of the model's points the given points are. Without it, points in 3D must have the
            orientation of the model.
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
    with error_context(source):
        progress("Reading", 0, 1)
        case = read_case(source, ReadSettings.for_model(model, structure, labels, space))
        fitted = _fit_case(model, case, indices, progress)
        return Fit(
            mesh=fitted.state.mesh,
            detailed=fitted.detailed,
            labels=_instance_labels(model, case, fitted.state.points),
            coefficients=fitted.state.coefficients,
            pose=fitted.state.pose,
            observed=fitted.observed,
            uncertainty=fitted.uncertainty,
            volume=fitted.volume,
            volume_interval=fitted.volume_interval,
            notes=case.notes,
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
        shape = None if is_image(source) else mesh_in_model_order(model, source, settings.space)
        if shape is not None:
            return shape, Case()
        progress("Reading", 0, 1)
        case = read_case(source, settings)
        return _fit_case(model, case, None, progress).detailed, case


def _fit_case(model: Model, case: Case, indices: ArrayLike | None, progress: Progress) -> FittedShape:
    if case.points is not None:
        return fit_points(model, case.points, indices)
    if indices is not None:
        raise InputError("This is a surface, and `indices` are for landmarks. Leave them out.")
    return fit_surfaces(model, case.surfaces, case.masks, progress)


def _instance_labels(model: Model, case: Case, points: Floats) -> sitk.Image | None:
    """Return the instance with these (points, 3) as a label map, or None if the case is not an image."""
    if case.labels is None:
        return None
    grid = grid_of(case.labels)
    if any(surface.on_border.any() for surface in case.surfaces):
        grid = _enlarge_grid(grid, points)
    return with_source(shape_to_labels(points, model.domain, grid), case.labels)


def _enlarge_grid(grid: Grid, points: Floats) -> Grid:
    """Return the grid with as many voxels added at its sides as it needs to hold the (n, 3) points."""
    # Without rounding, a corner at the index −1e-12 would add a layer of voxels.
    indices = grid.indices(np.concatenate([points, grid.corners()])).round(3)
    start = np.floor(indices.min(axis=0))
    stop = np.ceil(indices.max(axis=0)) + 1
    return grid.subgrid(start, tuple((stop - start).astype(int).tolist()))
