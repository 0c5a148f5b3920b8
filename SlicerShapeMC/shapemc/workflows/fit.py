"""Pose and shape of a new case, with what was not seen predicted."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Bools, Floats, lengths
from shapemc.blas import one_blas_thread
from shapemc.errors import InputError, blaming
from shapemc.geometry.alignment import Affine
from shapemc.geometry.closest import tree_of
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.spaces import Space
from shapemc.imaging.fitting.arrival import arrive
from shapemc.imaging.fitting.drape import draped
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.points import fit_known, fit_unknown
from shapemc.imaging.fitting.surface import Scene
from shapemc.imaging.fitting.uncertainty import point_deviations, volume_interval
from shapemc.imaging.fitting.working_model import single_precision, widened
from shapemc.imaging.images import grid_of, image_on
from shapemc.imaging.masks import Mask
from shapemc.imaging.registration.target import Target
from shapemc.io.images import is_image
from shapemc.io.segmentations import with_segments
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.workflows.cases import PointSet, Reading, read_case
from shapemc.workflows.patient import Patient, read_patient, shape_model
from shapemc.workflows.selection import Labels, Selection, StructureNames

STEPS = ((1.5, 2, 1000),) * 3 + ((1.0, 2, 2000),) * 4 + ((0.7, 2, 2000),) * 3  # noise, tolerance and pairs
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
        volume: litres; NaN without faces.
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


@one_blas_thread()
def fit(
    model: Model | str | PathLike[str],
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    indices: ArrayLike | None = None,
    progress: Progress = silent,
) -> Fit:
    """Fit a model to a CT, a label map, a mesh, part of a surface, or points on it.

    `structure`, `labels` and `space` are as for `build`; by default the model's own. Points need no correspondence,
    but `indices` may say which of the model's points they are.

    Example:
        >>> result = shapemc.fit(model, "short_scan.nrrd")
        >>> result.volume, result.volume_interval
    """
    model = shape_model(model)
    with blaming(source):
        progress("Reading", 0, 1)
        patient = read_patient(model, source, structure, labels, space)
        if not isinstance(patient, Patient):
            return _to_points(model, patient, indices)
        if indices is not None:
            raise InputError("indices number landmarks, but this is a surface. Leave them out.")
        return _to_surface(model, patient, progress)


def corresponding(model: Model, source: Any, **options: Any) -> Mesh:
    """The case on the model's points: as it is if it already has them, and otherwise as `fit` details it."""
    if not is_image(source):
        with blaming(source):
            given = read_case(source, Reading(Selection(), options.get("space"), in_correspondence=True))
        if isinstance(given, PointSet) and given.points.shape == model.mean.shape and not np.isnan(given.points).any():
            faces = model.domain.faces
            if given.faces is None or faces is None or np.array_equal(given.faces, faces):
                return Mesh(given.points, np.empty((0, 3), int) if faces is None else faces)
    return fit(model, source, **options).detailed


def _to_surface(model: Model, patient: Patient, progress: Progress) -> Fit:
    # The wider model judges the case and the uncertainty; the answer is an instance of the user's own.
    target, wide = Target.of(patient.outlines, 12_000), single_precision(widened(model))
    scene = Scene(wide, target)
    estimate = arrive(scene)
    for done, settings in enumerate(STEPS):
        progress("Fitting", done, len(STEPS))
        estimate = scene.step(estimate, *settings)
    detailed, own = (
        draped(scene, estimate.mesh, tolerance=2),
        Estimate(model, estimate.pose, estimate.coefficients[: model.rank]),
    )
    if wide.rank > model.rank:
        for settings in STEPS:
            own = Scene(model, target).step(own, *settings)
    spans, nearest = tree_of(target.points).query(detailed.points)
    observed = target.sees(detailed.points) & ~target.cut[nearest] & ((spans < scene.unit) | ~target.cut.any())
    labels = None if patient.labels is None else _labels(own, grid_of(patient.labels), grow=bool(target.cut.any()))
    progress("Fitting", len(STEPS), len(STEPS))
    return _result(own, estimate, detailed, labels, observed)


def _to_points(model: Model, points: Floats, indices: ArrayLike | None) -> Fit:
    placed, observed = ~np.isnan(points).any(axis=1), np.zeros(len(model.mean), bool)
    estimate = None
    if indices is not None or len(points) == len(model.mean):
        known = np.arange(len(points)) if indices is None else model.checked_points(indices, np.nan_to_num(points))[0]
        estimate = fit_known(model, known[placed], points[placed])
        misses = lengths(estimate.points[known[placed]] - points[placed])
        if indices is None and np.median(misses) > _IN_ORDER * np.sqrt(np.nanvar(points, axis=0).sum()) > 0:
            estimate = None
    estimate = estimate or fit_unknown(model, points[placed])
    spans, nearest = tree_of(estimate.points).query(points[placed])
    observed[nearest] = True
    if np.median(spans) > _IN_ORDER * estimate.radius or np.abs(estimate.coefficients).max() > 10:
        raise InputError("These points lie far outside the model. Check the organ, the side, the space and the units.")
    return _result(estimate, estimate, estimate.mesh, None, observed)


def _result(own: Estimate, wide: Estimate, detailed: Mesh, labels: sitk.Image | None, observed: Bools) -> Fit:
    volume, interval = own.model.domain.litres(own.points), volume_interval(own, wide)
    return Fit(
        own.mesh, detailed, labels, own.coefficients, own.pose, observed, point_deviations(own, wide), volume, interval
    )


def _labels(estimate: Estimate, grid: Grid, *, grow: bool) -> sitk.Image:
    if grow:
        places = grid.indices(estimate.points)
        start, stop = (
            np.minimum(np.floor(places.min(axis=0)), 0),
            np.maximum(np.ceil(places.max(axis=0)) + 1, grid.size),
        )
        grid = grid.part(start, tuple((stop - start).astype(int).tolist()))
    domain, voxels = estimate.model.domain, np.zeros(grid.shape, np.uint8)
    for label, mesh in enumerate(domain.meshes(estimate.points), 1):
        voxels[Mask.of_mesh(mesh, grid).inside] = label
    names = [structure.name for structure in domain.structures] or ["fit"]
    return with_segments(image_on(grid, voxels), dict(enumerate(names, 1)))
