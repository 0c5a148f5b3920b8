"""`correct`: find the faults of a segmentation, and replace only those.

For a surface, `shapemc.fitting.fault_detection` decides where the faults are, and `shapemc.fitting.fault_repair`
decides which voxels change. For points in the model's order, the algorithm is in `shapemc.fitting.points`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.cases.reader import Case, ReadSettings, read_case
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.fault_detection import DetectedFaults, detect_faults, suspicion_on_meshes
from shapemc.fitting.fault_repair import VoxelChange, repair_image, repair_meshes
from shapemc.fitting.points import correct_points
from shapemc.geometry.affine import Space
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.imaging.images import as_labels, copy_image, grid_of, image_from_array
from shapemc.io.files import FilePath, checked_ending
from shapemc.io.models import load_shape_model
from shapemc.io.segmentations import segments_of
from shapemc.io.shapes import save_shape
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress

# Both were set by trial during development.
MAX_CHANGED_FRACTION = 0.4  # of the volume; a case that needs a larger correction is refused as a different organ
MIN_CUT_OFF_FRACTION = 0.02  # of the surface; if more lies on the scan's border, a note says that the case is cut off


@dataclass(frozen=True, repr=False)
class Fault:
    """One fault that was repaired.

    Attributes:
        kind: "dent" if tissue was added, and "leak" if it was removed.
        centre: the fault's position in LPS mm.
        depth: the largest distance between the faulty and the corrected surface, in mm.
        millilitres: the volume that was added or removed.
        score: how clearly it is a fault. The threshold for a repair is 1.
    """

    kind: str
    centre: tuple[float, ...]
    depth: float
    millilitres: float
    score: float

    def __repr__(self) -> str:
        position = ", ".join(f"{coordinate:.0f}" for coordinate in self.centre)
        size = f"{self.millilitres:.3g} mL, {self.depth:.0f} mm deep"
        return f"Fault({self.kind} of {size}, at LPS ({position}), score {self.score:.2f})"


@dataclass(frozen=True, eq=False, repr=False)
class Correction:
    """A corrected case, in its own LPS mm. `correct` returns it.

    Attributes:
        mesh: the corrected surface or, if the case was points, the corrected points.
        suspicion: for each point of `mesh`, a score from 0. The surface was replaced where it is 1 or more.
        uncertainty: for each point of `mesh`, a standard deviation in mm. It is 0 where the input was kept.
        labels: if the case is an image, its labels on its own grid, with only the faults changed.
        original: the surface as it was given.
        original_suspicion: the score for each point of `original`.
        faults: the faults that were repaired, the largest first.
        coefficients: (k,) of the model's fit to the case without its faults, in standard deviations.
        volume: the volume after the correction in litres, or NaN without faces.
        notes: sentences for the user.

    Example:
        >>> result = shapemc.correct("out", "lungs.seg.nrrd")
        >>> result
        Correction(0 faults, added 0.0 mL, removed 0.0 mL, volume ... L)
        >>> result.save("corrected.seg.nrrd")
        >>> result.save_suspicion("suspicion.vtp")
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

    def __repr__(self) -> str:
        # Corrected points have no list of faults, but those that moved have an uncertainty.
        if not self.faults and (self.uncertainty.any() or np.isnan(self.volume)):
            return f"Correction(replaced {np.count_nonzero(self.uncertainty)} of {len(self.uncertainty)} points)"
        count = "1 fault" if len(self.faults) == 1 else f"{len(self.faults)} faults"
        changes = f"added {self.added_ml:.1f} mL, removed {self.removed_ml:.1f} mL"
        return f"Correction({count}, {changes}, volume {self.volume:.4g} L)"

    @property
    def added_ml(self) -> float:
        """The volume of all dents that were filled, in mL."""
        return sum(fault.millilitres for fault in self.faults if fault.kind == "dent")

    @property
    def removed_ml(self) -> float:
        """The volume of all leaks that were removed, in mL."""
        return sum(fault.millilitres for fault in self.faults if fault.kind == "leak")

    def save(self, path: FilePath) -> None:
        """Write the corrected case as a label map, a mesh or a point file. The ending of `path` chooses the format.

        A `.vtp` or `.vtk` file also holds the point arrays `suspicion` and `uncertainty`.
        """
        save_shape(path, self.mesh, {"suspicion": self.suspicion, "uncertainty": self.uncertainty}, self.labels)

    def save_suspicion(self, path: FilePath) -> None:
        """Write the surface as it was given, with the point array `suspicion`, to a `.vtp` or `.vtk` file."""
        checked_ending(path, (".vtp", ".vtk"))
        save_shape(path, self.original, {"suspicion": self.original_suspicion})


@one_blas_thread()
def correct(
    model: Model | FilePath,
    source: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> Correction:
    """Fill the dents and remove the leaks of a segmentation, and leave the rest of it as it is.

    The input is never changed. A resection or a collapse looks like a fault, so check the result against the scan.

    Args:
        model: a shape model, its file, or the folder of its build.
        source: a label map, a CT of the lungs, a mesh, or all (points, dims) of a shape in the model's order.
            It may be a file, a DICOM folder or an object in memory.
        structure: the name of the structure to use, as for `build`. The default is the model's own.
        labels: the labels that form each structure, as for `build`. The default is the model's own.
        space: "LPS" or "RAS", for a mesh or a point file that does not state its space.
        progress: a function that is called with (stage, done, total). It may raise `Cancelled`.

    Returns:
        The corrected case, with a list of the faults and a map of suspicion.

    Raises:
        InputError: if the case cannot be read, or is not the organ that the model describes.

    Example:
        >>> result = shapemc.correct("out", "lungs.seg.nrrd")
        >>> changes = [(fault.kind, fault.millilitres) for fault in result.faults]
        >>> result.save("corrected.seg.nrrd")
    """
    model = load_shape_model(model)
    with error_context(source):
        progress("Reading", 0, 1)
        case = read_case(source, ReadSettings.for_model(model, structure, labels, space))
        if case.points is not None:
            return _correct_point_case(model, case.points, progress)

        result = _correct_surface_case(model, case, _writable_labels(case, source), progress)
        changed_litres = (result.added_ml + result.removed_ml) / 1e3
        if changed_litres > MAX_CHANGED_FRACTION * max(result.volume, result.original.volume / 1e6):
            raise InputError(
                f"This shape is far outside the model: {changed_litres:.2g} L would change. Check the organ."
            )
        return result


def _writable_labels(case: Case, source: Any) -> sitk.Image | None:
    """Return the case's label map as an image that may be changed in place, or None if the case has none."""
    image = case.labels
    if image is None:
        return None
    if image.GetPixelID() in (sitk.sitkFloat32, sitk.sitkFloat64) and not segments_of(image):
        # The values may be probabilities, so they are converted to whole labels.
        return image_from_array(grid_of(image), np.asarray(as_labels(sitk.GetArrayViewFromImage(image))))
    is_from_file = isinstance(source, str | PathLike)
    return image if is_from_file else copy_image(image)


def _correct_surface_case(model: Model, case: Case, labels: sitk.Image | None, progress: Progress) -> Correction:
    """Detect the faults of a case that has surfaces, and repair them in `labels` or, without those, in its meshes."""
    detections, coefficients = detect_faults(model, case.surfaces, progress)

    progress("Correcting", 0, 1)
    original_meshes = [surface.mesh for surface in case.surfaces]
    if labels is None:
        repaired = repair_meshes(original_meshes, detections)
    else:
        repaired = repair_image(labels, case.masks, original_meshes, detections)

    faults = [_describe_fault(change) for change in repaired.changes if change.volume > 0]
    original_suspicion = suspicion_on_meshes(detections, original_meshes)
    uncertainties = [
        detection.uncertainty(mesh.points) for detection, mesh in zip(detections, repaired.meshes, strict=True)
    ]
    result = Correction(
        mesh=join_meshes(repaired.meshes),
        suspicion=suspicion_on_meshes(detections, repaired.meshes) if faults else original_suspicion.copy(),
        uncertainty=np.concatenate(uncertainties),
        labels=labels,
        original=join_meshes(original_meshes),
        original_suspicion=original_suspicion,
        faults=sorted(faults, key=lambda fault: -fault.millilitres),
        coefficients=coefficients,
        volume=repaired.volume / 1e6,
        notes=[*case.notes, *_notes(detections, labels)],
    )
    progress("Correcting", 1, 1)
    return result


def _describe_fault(change: VoxelChange) -> Fault:
    region = change.fault
    return Fault(
        kind="leak" if region.is_leak else "dent",
        centre=tuple(region.volume.centroid.tolist()),
        depth=region.depth,
        millilitres=change.volume / 1e3,
        score=region.score,
    )


def _notes(detections: Sequence[DetectedFaults], labels: sitk.Image | None) -> list[str]:
    """Return sentences that tell the user what the correction could not restore, without repetitions."""
    notes = []
    for detection in detections:
        on_border = detection.problem.target.on_border
        if on_border.mean() > MIN_CUT_OFF_FRACTION:
            notes.append("The structure is cut off, and stays so. Fit the model to predict the rest.")
        elif labels is not None and not on_border.any():
            points = detection.corrected_surface.points
            depths_inside_image = grid_of(labels).border_distances(points).min(axis=(1, 2))
            if detection.contains(points[depths_inside_image < -detection.margin]).any():
                notes.append("A dent reaches past the edge of the image, and is filled only up to it.")
    return list(dict.fromkeys(notes))


def _correct_point_case(model: Model, shape: Floats, progress: Progress) -> Correction:
    """Correct a case that consists of all (points, dims) of the model, in their order."""
    corrected = correct_points(model, shape, progress)
    replaced_count = np.count_nonzero(corrected.replaced)
    return Correction(
        mesh=corrected.mesh,
        suspicion=corrected.suspicion,
        uncertainty=corrected.uncertainty,
        labels=None,
        original=corrected.mesh.with_points(shape),
        original_suspicion=corrected.suspicion,
        faults=[],
        coefficients=corrected.coefficients,
        volume=model.domain.litres(corrected.mesh.points),
        notes=[f"Moved {replaced_count} of the {len(shape)} points."] if replaced_count else [],
    )
