"""`correct`: find the faults of a segmentation, and replace only those.

For a surface, three steps decide whether a voxel changes. Their modules are in `shapemc.fitting`.

1. `fault_detection` finds the regions that may be wrong, and judges each to be a fault or a suggestion. It takes its
   thresholds from `fault_calibration`, and what the CT says from `ct_evidence`.
2. `fault_repair` selects the voxels of each region.
3. The faults are applied, or else the regions that the user chose with `apply`.

`fault_detection` defines the terms region, fault, suggestion and change.

For points in the model's order, the algorithm is in `shapemc.fitting.points`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.cases.lung_checks import partial_lungs
from shapemc.cases.reader import Case, ReadSettings, read_case, with_scan
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.ct_evidence import LungEvidence, TissueMap
from shapemc.fitting.fault_calibration import shape_calibrations
from shapemc.fitting.fault_detection import detect_faults, suspicion_on_meshes
from shapemc.fitting.fault_repair import Repair, RepairedCase, VoxelChange
from shapemc.fitting.points import correct_points
from shapemc.geometry.affine import Space
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.imaging.ct_preview import CtPreview
from shapemc.imaging.images import as_labels, copy_image, grid_of, image_from_array
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG, lung_from_name
from shapemc.imaging.lung_segmentation import segment
from shapemc.imaging.surfaces import StructureSurface
from shapemc.io.dicom_source import with_source
from shapemc.io.files import FilePath, atomic_write, checked_ending
from shapemc.io.models import load_shape_model
from shapemc.io.segmentations import segments_of, with_segments
from shapemc.io.shapes import save_shape
from shapemc.models.model import Model
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress

# These were set by trial during development.
MAX_CHANGED_FRACTION = 0.4  # of the volume; a case that needs a larger correction is refused as a different organ
MIN_CUT_OFF_FRACTION = 0.02  # of the surface; if more lies on the scan's border, a note says that the case is cut off
PREVIEW_SPACING = 1.0  # mm; a finer CT is thinned for the pictures

CENTRAL_HALF_WIDTH = 1 / 6  # of a structure's extent; a region in the middle third gets no word for that axis
SIDE_OF_LUNG = {RIGHT_LUNG: "right", LEFT_LUNG: "left"}
WORDS_ALONG_X = {"right": ("lateral", "medial"), "left": ("medial", "lateral"), "": ("right", "left")}

RegionChoice = Iterable[int] | str


@dataclass(frozen=True, repr=False)
class Fault:
    """One region that `correct` changed, or that it suggests for a change.

    Attributes:
        number: from 1, the largest region first. `apply` takes these numbers.
        applied: whether the result holds this change.
        kind: "dent" if the change adds tissue, and "leak" if it removes tissue.
        structure: the name of the structure.
        side: "right" or "left" for a lung or a lobe, and otherwise "".
        location: where it lies in the structure, such as "superior posterior lateral" or "central".
        centre: its centroid in LPS mm.
        depth: the largest distance between the faulty and the corrected surface, in mm.
        millilitres: the volume that the change adds or removes.
        evidence: the test that found it: "shape", or "chest wall" if the CT shows tissue between lung and ribs.
        score: the test's statistic times the sensitivity, over its threshold. A change without asking needs 1.
        confidence: the approximate share of healthy structures in which this test finds nothing as abnormal, from 0
            to 1. It is not the probability that the change is right.
        resembles: "pleural effusion" or "blood vessel" if the CT suggests that a dent is that, and not lung. Such a
            region is only suggested, whatever its score. Otherwise "".
    """

    number: int
    applied: bool
    kind: str
    structure: str
    side: str
    location: str
    centre: tuple[float, ...]
    depth: float
    millilitres: float
    evidence: str
    score: float
    confidence: float
    resembles: str = ""

    def __repr__(self) -> str:
        return f"Fault({self.describe()})"

    def describe(self) -> str:
        """Return one line with the number, the state, the size, the place and the confidence."""
        state = "applied" if self.applied else "not applied"
        structure = self.structure.replace("-", " ") or self.side
        place = ", ".join(part for part in (structure, self.location) if part)
        confidence = f"{self.confidence:.1%}" if self.confidence < 0.999 else "over 99.9%"
        size = f"{self.millilitres:.3g}" if self.millilitres < 100 else f"{self.millilitres:.0f}"
        doubt = f" that looks like a {self.resembles}" if self.resembles else ""
        return f"{self.number}, {state}: {self.kind} of {size} mL{doubt}, {place}, confidence {confidence}"


@dataclass(frozen=True, eq=False)
class _Proposal:
    """All that is needed to apply any choice of a case's regions, and to draw them."""

    repair: Repair
    regions: list[Fault]
    previews: list[CtPreview | None]
    coefficients: Floats
    notes: list[str]
    has_evidence: list[bool]
    is_whole_in_ct: list[bool]
    is_cut_off: list[bool]


@dataclass(frozen=True, eq=False, repr=False)
class Correction:
    """A corrected case, in its own LPS mm. `correct` returns it.

    Attributes:
        mesh: the corrected surface or, if the case was points, the corrected points.
        uncertainty: for each point of `mesh`, a standard deviation in mm. It is 0 where the input was kept.
        labels: if the case is an image, its labels on its own grid, with only the applied regions changed.
        original: the surface as it was given.
        regions: every region that was changed or is suggested, the largest first.
        added_ml: the volume that was added, in mL.
        removed_ml: the volume that was removed, in mL. A leak that goes to a neighbouring structure counts in both.
        coefficients: (k,) of the model's fit to the case without its faults, in standard deviations.
        volume: the volume after the correction in litres, or NaN without faces.
        notes: sentences for the user.

    Example:
        >>> result = shapemc.correct("out", "lungs.seg.nrrd")
        >>> result
        Correction(0 faults, added 0.0 mL, removed 0.0 mL, volume ... L)
        >>> large = result.apply([region.number for region in result.regions if region.millilitres > 50])
        >>> large.save("corrected.seg.nrrd")
        >>> result.save_suspicion("suspicion.vtp")
        >>> regions = result.region_labels()
        >>> paths = result.save_pictures("pictures")
    """

    mesh: Mesh
    uncertainty: Floats
    labels: sitk.Image | None
    original: Mesh
    regions: list[Fault]
    added_ml: float
    removed_ml: float
    coefficients: Floats
    volume: float
    notes: list[str]
    _compute_suspicion: Callable[[], Floats]
    _compute_original_suspicion: Callable[[], Floats]
    _proposal: _Proposal | None = field(default=None)

    def __repr__(self) -> str:
        # Corrected points have no list of faults, but those that moved have an uncertainty.
        if not self.faults and (self.uncertainty.any() or np.isnan(self.volume)):
            return f"Correction(replaced {np.count_nonzero(self.uncertainty)} of {len(self.uncertainty)} points)"
        count = "1 fault" if len(self.faults) == 1 else f"{len(self.faults)} faults"
        changes = f"added {self.added_ml:.1f} mL, removed {self.removed_ml:.1f} mL"
        suggestions = f", {len(self.suggestions)} suggested" if self.suggestions else ""
        return f"Correction({count}, {changes}, volume {self.volume:.4g} L{suggestions})"

    # The two maps take most of the time of `apply`, so they are computed only when they are asked for.

    @cached_property
    def suspicion(self) -> Floats:
        """For each point of `mesh`, a score from 0. The surface was replaced where it is 1 or more."""
        return self._compute_suspicion()

    @cached_property
    def original_suspicion(self) -> Floats:
        """The score for each point of `original`."""
        return self._compute_original_suspicion()

    @property
    def faults(self) -> list[Fault]:
        """The regions that were applied."""
        return [region for region in self.regions if region.applied]

    @property
    def suggestions(self) -> list[Fault]:
        """The regions that were not applied."""
        return [region for region in self.regions if not region.applied]

    def apply(self, numbers: RegionChoice) -> "Correction":
        """Return the correction in which exactly these regions are applied to the original case.

        Args:
            numbers: the numbers of the regions, "all" or "none".

        Raises:
            InputError: if a number is unknown, or if the regions change too much of the case, as for `correct`.
        """
        if self._proposal is None:
            raise InputError("Points have no regions to choose from. Give a label map or a mesh.")
        return _correction(self._proposal, numbers)

    def region_labels(self) -> sitk.Image | None:
        """Return a label map in which the voxels that each region would change have the number of that region.

        It shows all regions, applied or not, on the part of the case's grid that lies around the structures.
        It is None if there is no region, or if the case is not an image.
        """
        if self._proposal is None or self.labels is None or not self.regions:
            return None
        changes = self._proposal.repair.changes
        grid = changes[0].grid
        voxels = np.zeros(grid.shape, np.min_scalar_type(len(changes)))
        for region, change in zip(self.regions, changes, strict=True):
            voxels[tuple(change.voxels.T)] = region.number
        names = {region.number: f"{region.number} {region.kind}" for region in self.regions}
        return with_segments(image_from_array(grid, voxels), names)

    def save(self, path: FilePath) -> None:
        """Write the corrected case as a label map, a mesh or a point file. The ending of `path` chooses the format.

        A `.vtp` or `.vtk` file also holds the point arrays `suspicion` and `uncertainty`.
        """
        save_shape(path, self.mesh, {"suspicion": self.suspicion, "uncertainty": self.uncertainty}, self.labels)

    def save_suspicion(self, path: FilePath) -> None:
        """Write the surface as it was given, with the point array `suspicion`, to a `.vtp` or `.vtk` file."""
        checked_ending(path, (".vtp", ".vtk"))
        save_shape(path, self.original, {"suspicion": self.original_suspicion})

    def save_pictures(self, folder: FilePath) -> list[Path]:
        """Write `region_1.png` and so on into a folder, and return their paths.

        Each shows three slices through one region, before and after its change, on the CT if there is one.
        """
        from shapemc.report.region_picture import region_picture  # Only this needs Pillow.

        if self._proposal is None:
            return []
        repair = self._proposal.repair
        paths = []
        for region, change, preview in zip(self.regions, repair.changes, self._proposal.previews, strict=True):
            before = repair.masks[change.structure]
            after = repair.mask_after(change.structure, [change])
            picture = region_picture(f"Region {region.describe()}", change.points, before, after, preview)
            paths.append(Path(folder) / f"region_{region.number}.png")
            with atomic_write(paths[-1]) as draft:
                draft.write_bytes(picture.to_png())
        return paths


@one_blas_thread()
def correct(
    model: Model | FilePath,
    source: Any,
    *,
    ct: Any = None,
    sensitivity: float = 1.0,
    apply: RegionChoice | None = None,
    allow_unusual: bool = False,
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
        ct: the CT that `source` was made from. For lungs it is evidence: they reach the ribs, keep their air, and take
            in no airway, fat or bone. A source that is a CT is its own evidence.
        sensitivity: multiplies the score of every region. At 1, each test changes about one healthy structure in 100.
            A lung with a CT has two tests. A larger value changes more, and a smaller value less.
        apply: the numbers of the regions to apply, "all" or "none". By default those that are clearly faults.
        allow_unusual: admit a lung that does not look whole, as after a lobectomy.
        structure: the name of the structure to use, as for `build`. The default is the model's own.
        labels: the labels that form each structure, as for `build`. The default is the model's own.
        space: "LPS" or "RAS", for a mesh or a point file that does not state its space.
        progress: a function that is called with (stage, done, total). It may raise `Cancelled`.

    Returns:
        The corrected case, with a list of the regions and a map of suspicion.

    Raises:
        InputError: if the case cannot be read, or is not the organ that the model describes. Also if the regions to
            apply hold over 40% of the volume, taken before or after the correction, whichever is larger. A structure
            that the CT shows to be lung is left out of that count. `apply="none"` lists the regions in any case.

    Example:
        >>> result = shapemc.correct("out", "lungs.seg.nrrd", ct="ct.nii.gz")
        >>> changes = [(fault.side, fault.location, fault.millilitres) for fault in result.faults]
        >>> result.save("corrected.seg.nrrd")
    """
    if not isinstance(sensitivity, Real) or not 0 < sensitivity < np.inf:
        raise InputError(f"The value of `sensitivity` must be a positive number, not {sensitivity!r}.")
    model = load_shape_model(model)
    progress("Reading", 0, 1)
    case = read_case(source, ReadSettings.for_model(model, structure, labels, space, allow_missing_lobes=allow_unusual))
    if case.points is not None:
        with error_context(source):
            if ct is not None or apply is not None or sensitivity != 1:
                raise InputError("Points are corrected without `ct`, `sensitivity` and `apply`. Leave these out.")
            return _correct_point_case(model, case.points, progress)

    is_own_segmentation = ct is None and case.is_segmented_here
    if ct is not None:
        case = _with_ct(case, ct)
    with error_context(source):
        proposal = _propose(model, case, _own_labels(case, source), is_own_segmentation, sensitivity, progress)
        if not allow_unusual:
            _check_lungs_are_whole(model, case, proposal)
        progress("Correcting", 0, 1)
        result = _correction(proposal, apply)
    progress("Correcting", 1, 1)
    return result


def _with_ct(case: Case, ct: Any) -> Case:
    """Return the case with the CT that the user gave."""
    with error_context(ct):
        case = with_scan(case, ct)
        if case.ct is None:
            raise InputError("This is not a CT. Give the scan that the segmentation was made from as `ct`.")
        return case


def _own_labels(case: Case, source: Any) -> sitk.Image | None:
    """Return the case's label map as an image that the caller does not share, or None if the case has none."""
    image = case.labels
    if image is None:
        return None
    if image.GetPixelID() in (sitk.sitkFloat32, sitk.sitkFloat64) and not segments_of(image):
        # The values may be probabilities, so they are converted to whole labels.
        return image_from_array(grid_of(image), np.asarray(as_labels(sitk.GetArrayViewFromImage(image))))
    is_from_file = isinstance(source, str | PathLike)
    return image if is_from_file else copy_image(image)


def _propose(
    model: Model,
    case: Case,
    labels: sitk.Image | None,
    is_own_segmentation: bool,
    sensitivity: float,
    progress: Progress,
) -> _Proposal:
    """Find the regions of a case that has surfaces, and the voxels of each."""
    evidence, notes = _read_evidence(case, is_own_segmentation)
    detections, coefficients = detect_faults(model, case.surfaces, progress, evidence=evidence, sensitivity=sensitivity)
    meshes = [surface.mesh for surface in case.surfaces]
    if labels is None:
        repair = Repair.of_meshes(meshes, detections, evidence)
    else:
        repair = Repair.of_image(with_source(labels, case.ct, case.labels), case.masks, meshes, detections, evidence)

    regions = [
        _describe_region(number, change, case.names[change.structure], meshes, evidence[change.structure])
        for number, change in enumerate(repair.changes, start=1)
    ]
    previews = [
        None if case.ct is None else CtPreview.around(case.ct, _cube_around(change.points), PREVIEW_SPACING)
        for change in repair.changes
    ]
    for region in regions:
        if region.resembles:
            notes.append(f"Region {region.number} looks like a {region.resembles}. Apply it only if it is lung.")
    calibrations = shape_calibrations(model)
    if any(not calibrations[change.structure].is_reliable for change in repair.changes):
        notes.append("Healthy cases of this structure often look like faults, so its regions are only suggestions.")
    if any(surface.border_fraction > MIN_CUT_OFF_FRACTION for surface in case.surfaces):
        notes.append("The structure is cut off, and stays so. Fit the model to predict the rest.")
    has_evidence = [lung is not None for lung in evidence]
    is_whole_in_ct = [is_own_segmentation or (lung is not None and lung.is_whole_lung) for lung in evidence]
    is_cut_off = [bool(surface.on_border.any()) for surface in case.surfaces]
    notes = [*case.notes, *notes]
    return _Proposal(repair, regions, previews, coefficients, notes, has_evidence, is_whole_in_ct, is_cut_off)


def _read_evidence(case: Case, is_own_segmentation: bool) -> tuple[list[LungEvidence | None], list[str]]:
    """Return what the CT says about each structure, and a note if there is a CT that says nothing."""
    no_evidence: list[LungEvidence | None] = [None] * len(case.surfaces)
    if case.ct is None:
        return no_evidence, []
    try:
        lungs = case.labels if is_own_segmentation and case.labels is not None else segment(case.ct)
    except InputError:
        return no_evidence, ["The scan was not used as evidence, because it is not a CT in which lungs were found."]
    tissues = TissueMap.from_ct(case.ct, lungs)
    evidence = [tissues.evidence_for(surface.mesh, case.ct) for surface in case.surfaces]
    if not any(evidence):
        return evidence, ["The CT was not used as evidence, because the structure does not lie in its lungs."]
    return evidence, []


def _check_lungs_are_whole(model: Model, case: Case, proposal: _Proposal) -> None:
    """Refuse a part of a lung for a model of the whole.

    It is accepted if the CT shows that no more of that lung is aerated, or if the repair of its faults makes it whole.
    """
    if all(proposal.is_whole_in_ct):
        return
    repair = proposal.repair
    for number, message in partial_lungs(model, case.surfaces).items():
        if proposal.is_whole_in_ct[number]:
            continue
        repaired = [StructureSurface.from_mesh(mesh) for mesh in repair.apply(repair.faults).meshes]
        if number in partial_lungs(model, repaired):
            advice = " If dense disease hides the rest, give the CT as `ct`." if case.ct is None else ""
            raise InputError(message + advice)


def _check_changed_volume(proposal: _Proposal, chosen: Sequence[VoxelChange]) -> None:
    """Refuse changes that are a large part of the case. The structures that a CT shows to be lung are left out."""
    has_evidence = proposal.has_evidence
    volume = sum(mesh.volume for number, mesh in enumerate(proposal.repair.meshes) if not has_evidence[number])
    changes = [change for change in chosen if not has_evidence[change.structure]]
    changed = sum(change.volume for change in changes)
    corrected_volume = volume + sum(-change.volume if change.is_leak else change.volume for change in changes)
    if changed > MAX_CHANGED_FRACTION * max(volume, corrected_volume):
        raise InputError(f"This shape is far outside the model: {changed / 1e6:.2g} L would change. Check the organ.")


def _cube_around(points: Floats) -> Floats:
    """Return the (8, 3) corners of the smallest cube around (n, 3) points, with its edges along the LPS axes."""
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    return centre + np.ptp(points, axis=0).max() * (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5)


def _describe_region(
    number: int, change: VoxelChange, name: str, meshes: Sequence[Mesh], lung: LungEvidence | None
) -> Fault:
    extent, verdict, _ = change.region
    centre = change.points.mean(axis=0)
    side = SIDE_OF_LUNG.get(lung_from_name(name) or "", "") if lung is None else lung.side
    return Fault(
        number=number,
        applied=change.is_fault,
        kind="leak" if change.is_leak else "dent",
        structure=name,
        side=side,
        location=_location(centre, meshes[change.structure], side),
        centre=tuple(centre.tolist()),
        depth=extent.depth,
        millilitres=change.volume / 1e3,
        evidence=verdict.test,
        score=verdict.score,
        confidence=verdict.confidence,
        resembles=change.resembles,
    )


def _location(point: Floats, structure: Mesh, side: str) -> str:
    """Return anatomical words for the third of the structure's bounding box that an LPS point lies in, on each axis."""
    offsets = (point - structure.points.min(axis=0)) / np.ptp(structure.points, axis=0) - 0.5
    word_pairs = (WORDS_ALONG_X[side], ("anterior", "posterior"), ("inferior", "superior"))
    words = [
        high_word if offset > 0 else low_word
        for offset, (low_word, high_word) in zip(offsets, word_pairs, strict=True)
        if abs(offset) > CENTRAL_HALF_WIDTH
    ]
    return " ".join(reversed(words)) or "central"


def _correction(proposal: _Proposal, choice: RegionChoice | None) -> Correction:
    """Return the case with the chosen regions applied."""
    numbers = _chosen_numbers(choice, proposal.regions)
    repair = proposal.repair
    chosen = [repair.changes[number - 1] for number in numbers]
    _check_changed_volume(proposal, chosen)
    repaired = repair.apply(chosen)
    if repaired.labels is not None:
        with_source(repaired.labels, repair.labels)
    detections = repaired.detections
    uncertainties = [
        detection.uncertainty(mesh.points) for detection, mesh in zip(detections, repaired.meshes, strict=True)
    ]
    return Correction(
        mesh=join_meshes(repaired.meshes),
        uncertainty=np.concatenate(uncertainties),
        labels=repaired.labels,
        original=join_meshes(repair.meshes),
        regions=[replace(region, applied=region.number in numbers) for region in proposal.regions],
        added_ml=repaired.added / 1e3,
        removed_ml=repaired.removed / 1e3,
        coefficients=proposal.coefficients,
        volume=repaired.volume / 1e6,
        notes=proposal.notes + _notes_on_image_edge(repaired, proposal.is_cut_off),
        _compute_suspicion=partial(suspicion_on_meshes, detections, repaired.meshes),
        _compute_original_suspicion=partial(suspicion_on_meshes, detections, repair.meshes),
        _proposal=proposal,
    )


def _chosen_numbers(choice: RegionChoice | None, regions: list[Fault]) -> list[int]:
    """Return the sorted numbers of the regions to apply, or raise `InputError` for a number that no region has."""
    numbers = [region.number for region in regions]
    if choice is None:
        return [region.number for region in regions if region.applied]
    if isinstance(choice, str) and choice in ("all", "none"):
        return numbers if choice == "all" else []
    if isinstance(choice, str) or not isinstance(choice, Iterable):
        raise InputError(f'The value of `apply` must be a list of region numbers, "all" or "none", not {choice!r}.')
    chosen = list(choice)
    for number in chosen:
        if isinstance(number, bool) or not isinstance(number, Integral) or number not in numbers:
            known = f"Choose from {', '.join(map(str, numbers))}." if numbers else "No region was found."
            raise InputError(f"There is no region {number!r} to apply. {known}")
    return [number for number in numbers if number in chosen]


def _notes_on_image_edge(repaired: RepairedCase, is_cut_off: list[bool]) -> list[str]:
    """Return a sentence if the corrected surface of a structure that seemed whole leaves the image within a fault."""
    if repaired.labels is None:
        return []
    for detection, cut_off in zip(repaired.detections, is_cut_off, strict=True):
        for fault in detection.faults:
            points = fault.corrected_surface.points
            depths_inside_image = grid_of(repaired.labels).border_distances(points).min(axis=(1, 2))
            points_outside = points[depths_inside_image < -detection.margin]
            if not cut_off and fault.extent.volume.contains(points_outside, detection.margin).any():
                return ["A dent reaches past the edge of the image, and is filled only up to it."]
    return []


def _correct_point_case(model: Model, shape: Floats, progress: Progress) -> Correction:
    """Correct a case that consists of all (points, dims) of the model, in their order."""
    corrected = correct_points(model, shape, progress)
    replaced_count = np.count_nonzero(corrected.replaced)
    return Correction(
        mesh=corrected.mesh,
        uncertainty=corrected.uncertainty,
        labels=None,
        original=corrected.mesh.with_points(shape),
        regions=[],
        added_ml=0.0,
        removed_ml=0.0,
        coefficients=corrected.coefficients,
        volume=model.domain.litres(corrected.mesh.points),
        notes=[f"Moved {replaced_count} of the {len(shape)} points."] if replaced_count else [],
        _compute_suspicion=corrected.suspicion.copy,
        _compute_original_suspicion=corrected.suspicion.copy,
    )
