"""Finding the implausible regions of a segmentation, and replacing those alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.cases.reader import Patient, read_patient
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.fault_detection import SAMPLES, Findings, find_faults
from shapemc.fitting.fault_repair import Change, repair_image, repaired_mesh
from shapemc.fitting.initial_alignment import initial_alignment
from shapemc.fitting.points import fit_known, mended, outlying
from shapemc.fitting.solver import FitProblem, point_deviations
from shapemc.fitting.working_model import working_model
from shapemc.geometry.affine import Space
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.imaging.images import as_labels, copy_image, grid_of, image_from_array
from shapemc.imaging.surfaces import StructureSurface
from shapemc.io.models import load_shape_model
from shapemc.io.segmentations import segments_of
from shapemc.io.shapes import save_shape
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress
from shapemc.registration.surface_samples import SurfaceSamples

# What `correct` returns.


@dataclass(frozen=True)
class Fault:
    """A "dent" that was filled or a "leak" that was removed: where in LPS mm, how deep in mm, and its score."""

    kind: str
    centre: tuple[float, ...]
    depth: float
    millilitres: float
    score: float

    @classmethod
    def of(cls, change: Change) -> "Fault":
        lens = change.lens
        centre = tuple(np.average(lens.zone.centres, axis=0, weights=lens.zone.radii**3).tolist())
        return cls("leak" if lens.is_leak else "dent", centre, lens.depth, change.volume / 1e3, change.score)


@dataclass(frozen=True, eq=False)
class Correction:
    """A corrected case, in its own LPS mm. Suspicion runs from 0, and from 1 up the surface is replaced.

    Attributes:
        mesh: the corrected surface; for points, the corrected points.
        suspicion: for each of its points.
        uncertainty: for each of its points, a standard deviation in mm; 0 where the input was kept.
        labels: for an image, its labels on its grid with only the faults changed.
        original: the surface as it was given.
        original_suspicion: for each point of that.
        faults: what was replaced, largest first.
        coefficients: (k,) of the model's instance beneath, in standard deviations.
        volume: litres after correction; NaN without faces.
        notes: sentences for the user.
    """

    mesh: Mesh
    suspicion: Floats
    uncertainty: Floats
    labels: sitk.Image | None
    original: Mesh
    original_suspicion: Floats
    faults: list[Fault]
    coefficients: Floats
    volume: float
    notes: list[str]

    @property
    def added_ml(self) -> float:
        return sum(fault.millilitres for fault in self.faults if fault.kind == "dent")

    @property
    def removed_ml(self) -> float:
        return sum(fault.millilitres for fault in self.faults if fault.kind == "leak")

    def save(self, path: str | PathLike[str]) -> None:
        save_shape(path, self.mesh, {"suspicion": self.suspicion, "uncertainty": self.uncertainty}, self.labels)

    def save_suspicion(self, path: str | PathLike[str]) -> None:
        save_shape(path, self.original, {"suspicion": self.original_suspicion})


# Finding the implausible regions of a segmentation, and replacing those alone.


_MOST_CHANGED = 0.4  # of the volume, or of the points
_CUT_OFF = 0.02  # of the surface


@one_blas_thread()
def correct(
    model: Model | str | PathLike[str],
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> Correction:
    """Fill the dents and remove the leaks of a label map, a CT's lungs, a mesh, or points in the model's order.

    The input is never changed. The keywords are as for `fit`. A resection or a collapse looks like a fault.

    Example:
        >>> result = shapemc.correct(model, "faulty.seg.nrrd")
        >>> result.added_ml, result.removed_ml
    """
    model = load_shape_model(model)
    with error_context(source):
        progress("Reading", 0, 1)
        patient = read_patient(model, source, structure, labels, space)
        if not isinstance(patient, Patient):
            return _correct_points(model, patient, progress)
        if patient.labels is not None and not isinstance(source, str | PathLike):
            patient = replace(patient, labels=copy_image(patient.labels))
        result = _correct_surfaces(model, patient, progress)
        changed = (result.added_ml + result.removed_ml) / 1e3
        if changed > _MOST_CHANGED * max(result.volume, result.original.volume / 1e6):
            raise InputError(f"This shape is far outside the model: {changed:.2g} L would change. Check the organ.")
        return result


def _search(model: Model, outlines: Sequence[StructureSurface], progress: Progress) -> tuple[list[Findings], Floats]:
    """Each structure's findings, and the (k,) coefficients of the instance beneath them all."""
    scene = FitProblem(working_model(model), SurfaceSamples.from_surfaces(outlines, SAMPLES))
    findings = find_faults(scene, estimate := initial_alignment(scene), progress)
    if len(findings) == 1:
        return findings, findings[0].estimate.coefficients[: model.rank]
    points = np.concatenate([found.estimate.points for found in findings])
    few = np.arange(0, len(points), 5)
    estimate = estimate.drawn_to(few, points[few], np.full(len(few), scene.unit**-2))
    return findings, estimate.coefficients[: model.rank]


def _correct_surfaces(model: Model, patient: Patient, progress: Progress) -> Correction:
    findings, coefficients = _search(model, patient.outlines, progress)
    progress("Correcting", 0, 1)
    before = [outline.mesh for outline in patient.outlines]
    image, after, changes, volume = _repaired(patient, before, findings)
    faults = sorted((Fault.of(change) for change in changes if change.volume), key=lambda fault: -fault.millilitres)
    old = _suspicion(findings, before)
    new = _suspicion(findings, after) if faults else old.copy()
    spread = np.concatenate([_uncertainty(found, mesh) for found, mesh in zip(findings, after, strict=True)])
    notes = list(dict.fromkeys(note for found in findings for note in _notes(found, image)))
    progress("Correcting", 1, 1)
    return Correction(
        join_meshes(after), new, spread, image, join_meshes(before), old, faults, coefficients, volume / 1e6, notes
    )


def _repaired(
    patient: Patient, meshes: list[Mesh], findings: list[Findings]
) -> tuple[sitk.Image | None, list[Mesh], list[Change], float]:
    """The new labels and surfaces, what each fault changed, and the mm³ in all."""
    if (image := patient.labels) is None:
        repairs = list(map(repaired_mesh, meshes, findings))
        meshes, changes = [mesh for mesh, _ in repairs], [change for _, some in repairs for change in some]
        return None, meshes, changes, sum(mesh.volume for mesh in meshes)
    if image.GetPixelID() in (sitk.sitkFloat32, sitk.sitkFloat64) and not segments_of(image):  # perhaps probabilities
        image = image_from_array(grid_of(image), np.asarray(as_labels(sitk.GetArrayViewFromImage(image))))
    masks, changes = repair_image(image, patient.masks, findings) if any(f.faults for f in findings) else ({}, [])
    meshes = [StructureSurface.from_mask(masks[n], None).mesh if n in masks else mesh for n, mesh in enumerate(meshes)]
    return image, meshes, changes, sum(masks.get(n, mask).volume for n, mask in enumerate(patient.masks))


def _suspicion(findings: list[Findings], meshes: list[Mesh]) -> Floats:
    return np.concatenate([found.suspicion(mesh.points) for found, mesh in zip(findings, meshes, strict=True)])


def _uncertainty(found: Findings, mesh: Mesh) -> Floats:
    deviations = np.zeros(len(mesh.points))
    if (replaced := found.covers(mesh.points)).any():
        nearest = kd_tree(found.patch.points).query(mesh.points[replaced])[1]
        deviations[replaced] = point_deviations(found.estimate, found.estimate)[nearest]
    return deviations


def _notes(found: Findings, image: sitk.Image | None) -> Iterator[str]:
    cut, points = found.scene.target.on_border, found.patch.points
    if cut.mean() > _CUT_OFF:
        yield "The structure is cut off, and stays so. Fit the model to predict the rest."
    elif image is not None and not cut.any():
        beyond = grid_of(image).border_distances(points).min(axis=(1, 2)) < -found.scene.unit / 2
        if found.covers(points[beyond]).any():
            yield "A dent reaches past the edge of the image, and is filled only up to it."


def _correct_points(model: Model, shape: Floats, progress: Progress) -> Correction:
    if shape.shape != model.mean.shape or np.isnan(shape).any():
        raise InputError(
            f"Correcting points needs all {len(model.mean)}, in the model's order. With fewer, fit the model."
        )
    everything = np.arange(len(shape))
    scores, wrong = outlying(estimate := fit_known(model, everything, shape, robust=True), shape)
    if estimate.mesh.is_closed:  # points slide along a surface without harm, so judge the surface itself
        parts = model.domain.meshes(shape)
        scores = _suspicion(_search(model, list(map(StructureSurface.from_mesh, parts)), progress)[0], parts)
        wrong = scores >= 1
    if wrong.mean() > _MOST_CHANGED or np.median(np.abs(shape - estimate.points)) > 0.1 * estimate.radius:
        raise InputError("This shape is far outside the model. Check the organ, the side and the points' order.")
    estimate = fit_known(model, everything[~wrong], shape[~wrong])
    mesh, spread = (
        estimate.mesh.with_points(mended(estimate, shape, wrong)),
        wrong * point_deviations(estimate, estimate),
    )
    scores, volume = np.maximum(scores, wrong), model.domain.litres(mesh.points)
    notes = [f"Moved {wrong.sum()} of the {len(shape)} points."] if wrong.any() else []
    return Correction(
        mesh, scores, spread, None, mesh.with_points(shape), scores, [], estimate.coefficients, volume, notes
    )
