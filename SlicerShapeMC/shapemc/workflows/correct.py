"""Finding the implausible regions of a segmentation, and replacing those alone."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.blas import one_blas_thread
from shapemc.errors import InputError, blaming
from shapemc.geometry.closest import tree_of
from shapemc.geometry.mesh import Mesh, joined
from shapemc.geometry.spaces import Space
from shapemc.imaging.fitting.arrival import arrive
from shapemc.imaging.fitting.faults import SAMPLES, Findings, find_faults
from shapemc.imaging.fitting.points import fit_known, mended, outlying
from shapemc.imaging.fitting.relabel import repair_image
from shapemc.imaging.fitting.repair import repaired_mesh
from shapemc.imaging.fitting.surface import Scene
from shapemc.imaging.fitting.suspects import Suspect
from shapemc.imaging.fitting.uncertainty import point_deviations
from shapemc.imaging.fitting.working_model import working_model
from shapemc.imaging.images import grid_of, image_on
from shapemc.imaging.label_maps import as_labels
from shapemc.imaging.outline import Outline
from shapemc.imaging.registration.target import Target
from shapemc.io.models import shape_model
from shapemc.io.segmentations import segments_of
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.workflows.correction import Correction, Fault
from shapemc.workflows.patient import Patient, read_patient
from shapemc.workflows.selection import Labels, StructureNames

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
    progress: Progress = silent,
) -> Correction:
    """Fill the dents and remove the leaks of a label map, a CT's lungs, a mesh, or points in the model's order.

    The input is never changed. The keywords are as for `fit`. A resection or a collapse looks like a fault.

    Example:
        >>> result = shapemc.correct(model, "faulty.seg.nrrd")
        >>> result.added_ml, result.removed_ml
    """
    model = shape_model(model)
    with blaming(source):
        progress("Reading", 0, 1)
        patient = read_patient(model, source, structure, labels, space)
        if not isinstance(patient, Patient):
            return _correct_points(model, patient, progress)
        result = _correct_surfaces(model, patient, progress)
        changed = (result.added_ml + result.removed_ml) / 1e3
        if changed > _MOST_CHANGED * max(result.volume, result.original.volume / 1e6):
            raise InputError(f"This shape is far outside the model: {changed:.2g} L would change. Check the organ.")
        return result


def _search(model: Model, outlines: Sequence[Outline], progress: Progress) -> Findings:
    scene = Scene(working_model(model), Target.of(outlines, SAMPLES))
    return find_faults(scene, arrive(scene), progress)


def _correct_surfaces(model: Model, patient: Patient, progress: Progress) -> Correction:
    findings = _search(model, patient.outlines, progress)
    scene = findings.scene
    progress("Correcting", 0, 1)
    before = [outline.mesh for outline in patient.outlines]
    if patient.labels is None:
        repairs = [repaired_mesh(mesh, findings, number) for number, mesh in enumerate(before)]
        after, sizes, image = [r[0] for r in repairs], [size for r in repairs for size in r[1]], None
        volume = sum(mesh.volume for mesh in after)
    else:
        image, after, sizes, volume = _repaired_labels(patient, patient.labels, findings)
    faults = sorted((_fault(*size) for size in sizes if size[1]), key=lambda fault: -fault.millilitres)
    mesh, notes = joined(after), []
    uncertainty = np.zeros(len(mesh.points))
    if faults:
        replaced = np.concatenate([findings.covers(part.points, number) for number, part in enumerate(after)])
        nearest = tree_of(findings.patch.points).query(mesh.points[replaced])[1]
        uncertainty[replaced] = point_deviations(findings.estimate, findings.estimate)[nearest]
    if scene.target.cut.mean() > _CUT_OFF:
        notes.append("The structure is cut off, and stays so. Fit the model to predict the rest.")
    elif image is not None and not scene.target.cut.any():
        beyond = findings.patch.points[grid_of(image).depths(findings.patch.points).min(axis=(1, 2)) < -scene.unit / 2]
        if any(findings.covers(beyond, number).any() for number in range(len(after))):
            notes.append("A dent reaches past the edge of the image, and is filled only up to it.")
    new, old = (np.concatenate([findings.suspicion(m.points, n) for n, m in enumerate(ms)]) for ms in (after, before))
    progress("Correcting", 1, 1)
    coefficients = findings.estimate.coefficients[: model.rank]
    return Correction(mesh, new, uncertainty, image, joined(before), old, faults, coefficients, volume / 1e6, notes)


def _repaired_labels(
    patient: Patient, image: sitk.Image, findings: Findings
) -> tuple[sitk.Image, list[Mesh], list[tuple[Suspect, float]], float]:
    """The new labels and surfaces, the mm³ that each fault changed, and the mm³ in all."""
    if image.GetPixelID() in (sitk.sitkFloat32, sitk.sitkFloat64) and not segments_of(image):  # perhaps probabilities
        image = image_on(grid_of(image), np.asarray(as_labels(sitk.GetArrayViewFromImage(image))))
    meshes, sizes = [], []
    for number, (mask, outline) in enumerate(zip(patient.masks, patient.outlines, strict=True)):
        repaired, changed = repair_image(image, mask, findings, number)
        meshes.append(Outline.of_mask(repaired, None).mesh if changed else outline.mesh)
        sizes += changed
    gain = sum(-size if fault.lens.is_leak else size for fault, size in sizes)
    return image, meshes, sizes, sum(mask.volume for mask in patient.masks) + gain


def _fault(suspect: Suspect, volume: float) -> Fault:
    zone = suspect.lens.zone
    centre = tuple(np.average(zone.centres, axis=0, weights=zone.radii**3).tolist())
    return Fault("leak" if suspect.lens.is_leak else "dent", centre, suspect.lens.depth, volume / 1e3, suspect.score)


def _correct_points(model: Model, shape: Floats, progress: Progress) -> Correction:
    if shape.shape != model.mean.shape or np.isnan(shape).any():
        raise InputError(f"Correcting points needs all {len(model.mean)}, in the model's order. Fit it to fewer.")
    everything = np.arange(len(shape))
    scores, wrong = outlying(estimate := fit_known(model, everything, shape, robust=True), shape)
    if estimate.mesh.is_closed:  # points slide along a surface without harm, so judge the surface itself
        findings = _search(model, [Outline.of_mesh(part) for part in model.domain.meshes(shape)], progress)
        parts = enumerate(model.domain.meshes(shape))
        scores = np.concatenate([findings.suspicion(part.points, number) for number, part in parts])
        wrong = scores >= 1
    if wrong.mean() > _MOST_CHANGED or np.median(np.abs(shape - estimate.points)) > 0.1 * estimate.radius:
        raise InputError("This shape is far outside the model. Check the organ, the side and the points' order.")
    estimate = fit_known(model, everything[~wrong], shape[~wrong])
    mesh, spread = estimate.mesh.at(mended(estimate, shape, wrong)), wrong * point_deviations(estimate, estimate)
    scores, volume = np.maximum(scores, wrong), model.domain.litres(mesh.points)
    notes = [f"Moved {wrong.sum()} of the {len(shape)} points."] if wrong.any() else []
    return Correction(mesh, scores, spread, None, mesh.at(shape), scores, [], estimate.coefficients, volume, notes)
