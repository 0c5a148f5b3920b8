"""Pose and shape of a new case, with what was not seen predicted."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Bools, Floats, lengths
from shapemc.cases.reader import Patient, in_order, read_patient
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.initial_alignment import initial_alignment
from shapemc.fitting.points import fit_known, fit_unknown
from shapemc.fitting.scan_border import step_past_border, volume_beyond, without_rim
from shapemc.fitting.solver import POINTS, FitProblem, FitState, point_deviations, volume_interval
from shapemc.fitting.thin_plate import thin_plate_refinement
from shapemc.fitting.working_model import single_precision, tempered, widened
from shapemc.geometry.affine import Affine, Space
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of
from shapemc.io.images import is_image
from shapemc.io.models import load_shape_model
from shapemc.io.shapes import save_shape, shape_to_labels
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress
from shapemc.registration.surface_samples import SurfaceSamples

_STEPS = ((1.5, 1000),) * 3 + ((1.0, POINTS),) * 4 + ((0.7, POINTS),) * 3  # noise in units, and pairs
_TOLERANCE = 2.0
_CUT_NOISE = 1.1  # a closer fit of what was seen predicts the rest worse
_ENOUGH_LANDMARKS = 10  # with more that have no numbers, less of the volume rests on guessing which they are
_IN_ORDER = 0.15  # radii: points that miss their namesakes by more are not in the model's order


@dataclass(frozen=True, eq=False)
class Fit:
    """A model fitted to one case, in that case's LPS mm.

    Attributes:
        mesh: the instance, `pose(model.instance(coefficients))`; a model of points gives no faces.
        detailed: the same points laid onto the surface that was seen, for editing.
        labels: for an image, the instance on its grid, which is enlarged to hold what was cut off.
        coefficients: (k,) in standard deviations.
        pose: from the model's frame to the case's.
        observed: (points,) false where the shape is predicted.
        uncertainty: (points,) the standard deviation in mm across the surface or, without faces, along each axis.
        volume: litres; for an image, its own voxels and what is predicted beyond the scan. NaN without faces.
        volume_interval: its 90% interval.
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

    def save(self, path: str | PathLike[str]) -> None:
        save_shape(path, self.mesh, {"uncertainty": self.uncertainty, "observed": self.observed}, self.labels)


@one_blas_thread()
def fit(
    model: Model | str | PathLike[str],
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    indices: ArrayLike | None = None,
    progress: Progress = no_progress,
) -> Fit:
    """Fit a model to a CT, a label map, a mesh, part of a surface, or points on it.

    `structure`, `labels` and `space` are as for `build`; by default the model's own. Points need no correspondence,
    but `indices` may say which of the model's points they are.

    Example:
        >>> result = shapemc.fit(model, "short_scan.nrrd")
        >>> result.volume, result.volume_interval
    """
    model = load_shape_model(model)
    with error_context(source):
        progress("Reading", 0, 1)
        patient = read_patient(model, source, structure, labels, space)
        if not isinstance(patient, Patient):
            return _to_points(model, patient, indices)
        if indices is not None:
            raise InputError("This is a surface, and `indices` are for landmarks. Leave them out.")
        return _to_surface(model, patient, progress)


def shape_in_correspondence(model: Model, source: Any, **options: Any) -> Mesh:
    """The case on the model's points: as it is if it already has them, and otherwise as `fit` details it."""
    with error_context(source):
        given = None if is_image(source) else in_order(model, source, options.get("space"))
    return given or fit(model, source, **options).detailed


def _to_surface(model: Model, patient: Patient, progress: Progress) -> Fit:
    # A wider model judges the case, its volume and the uncertainty; the mesh is an instance of the user's own.
    target, wide = SurfaceSamples.from_surfaces(patient.outlines, 12_000), widened(model)
    is_cut = bool(target.on_border.any())
    scene = without_rim(FitProblem(single_precision(tempered(wide) if is_cut else wide), target))
    estimate = _refined(scene, initial_alignment(scene), progress)
    coefficients = (estimate.coefficients * scene.model.deviations)[: model.rank] / model.deviations
    own = FitState(model, estimate.pose, coefficients)
    if wide.rank > model.rank:
        own = _refined(FitProblem(model, scene.target), own, progress)
    detailed = thin_plate_refinement(scene, estimate.mesh, tolerance=_TOLERANCE)
    spans, nearest = kd_tree(target.points).query(detailed.points)
    observed = target.inside_scan(detailed.points) & ~target.on_border[nearest] & ((spans < scene.unit) | (not is_cut))
    volume, labels = detailed.volume, None
    if patient.labels is not None:
        grid = grid_of(patient.labels)
        labels = shape_to_labels(own.points, model.domain, _enlarged(grid, own.points) if is_cut else grid)
        parts = zip(patient.masks, patient.outlines, model.domain.meshes(detailed.points), strict=True)
        volume = sum(mask.volume + (volume_beyond(mesh, seen.scan) if seen.scan else 0) for mask, seen, mesh in parts)
    interval = volume_interval(estimate, volume / 1e6, (volume - sum(o.mesh.volume for o in patient.outlines)) / 1e6)
    deviations = point_deviations(own, estimate)
    return Fit(own.mesh, detailed, labels, own.coefficients, own.pose, observed, deviations, volume / 1e6, interval)


def _refined(scene: FitProblem, estimate: FitState, progress: Progress) -> FitState:
    for done, (noise, count) in enumerate(_STEPS):
        progress("Fitting", done, len(_STEPS))
        if count == POINTS and scene.target.on_border.any():
            estimate = step_past_border(scene, estimate, _CUT_NOISE, _TOLERANCE)
        else:
            estimate = scene.step(estimate, noise, _TOLERANCE, count)
    progress("Fitting", len(_STEPS), len(_STEPS))
    return estimate


def _to_points(model: Model, points: Floats, indices: ArrayLike | None) -> Fit:
    placed, observed = ~np.isnan(points).any(axis=1), np.zeros(len(model.mean), bool)
    estimate = None
    if indices is not None and np.size(indices) != len(points):
        raise InputError(
            f"There are {len(points)} landmarks, but {np.size(indices)} numbers in `indices`. Give one each."
        )
    if indices is not None or len(points) == len(model.mean):
        known = np.arange(len(points)) if indices is None else model.checked_points(indices, np.nan_to_num(points))[0]
        estimate = fit_known(model, known[placed], points[placed])
        misses = lengths(estimate.points[known[placed]] - points[placed])
        if indices is None and np.median(misses) > _IN_ORDER * np.sqrt(np.nanvar(points, axis=0).sum()) > 0:
            estimate = None
    guessed = min(1, _ENOUGH_LANDMARKS / placed.sum()) if estimate is None else 0
    estimate = estimate or fit_unknown(model, points[placed])
    spans, nearest = kd_tree(estimate.points).query(points[placed])
    observed[nearest] = True
    if np.median(spans) > _IN_ORDER * estimate.radius or np.abs(estimate.coefficients).max() > 10:
        raise InputError("These points lie far outside the model. Check the organ, the side, the space and the units.")
    mesh, volume, deviations = estimate.mesh, model.domain.litres(estimate.points), point_deviations(estimate, estimate)
    interval = volume_interval(estimate, volume, guessed * volume)
    return Fit(mesh, mesh, None, estimate.coefficients, estimate.pose, observed, deviations, volume, interval)


def _enlarged(grid: Grid, points: Floats) -> Grid:
    places = grid.indices(np.r_[points, grid.corners()]).round(3)
    start, stop = np.floor(places.min(axis=0)), np.ceil(places.max(axis=0)) + 1
    return grid.subgrid(start, tuple((stop - start).astype(int).tolist()))
