"""Measuring one patient's motion, from two phases or from all the phases of a 4D CT.

These functions read and check the input. The registration itself is in `pair_registration`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.cases.contours import without_contours
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_from_array
from shapemc.io.files import FilePath
from shapemc.io.points import read_point_pairs
from shapemc.io.transforms import write_field
from shapemc.motion import checks
from shapemc.motion.pair_registration import register_pair, surface_gap, with_surroundings
from shapemc.motion.phase_scans import PhaseScans, find_phases
from shapemc.motion.phases import LandmarkPairs, Phase, lung_read_settings
from shapemc.parallel import WorkerPool, one_blas_thread, worker_pool
from shapemc.progress import Progress, no_progress

# The header of every registered field carries this text, with the names of its own phases.
FIELD_DESCRIPTION = "ShapeMC registration: moves points from inhale to exhale"

ZERO_FIELD_SPACING = 50  # mm; any spacing represents a field of zeros, and a coarse one keeps its file small


@dataclass(frozen=True, eq=False, repr=False)
class Breath:
    """The measured motion of one patient, as `register` returns it. Neither of its two fields folds.

    Attributes:
        to_exhale: the field that moves points from inhale to exhale. It resamples the exhale scan onto the inhale one.
        tidal_volume: the volume that the lungs lose under that field, in litres.
        surface_gap: the mean distance that the field leaves between the surfaces of the two phases, in mm.
        start: the name of the phase at which `to_exhale` starts.
        end: the name of the phase at which it ends. In a 4D CT, this phase takes the place of exhale.

    Example:
        >>> breath = shapemc.motion.register("breaths/p1_inhale.nrrd", "breaths/p1_exhale.nrrd")
        >>> at_inhale = np.array([[-60.0, 0.0, 0.0]])
        >>> at_exhale = breath.to_exhale(at_inhale)
        >>> np.allclose(breath.to_inhale(at_exhale), at_inhale, atol=0.5)
        True
    """

    to_exhale: DisplacementField
    tidal_volume: float
    surface_gap: float
    start: str = "inhale"
    end: str = "exhale"

    def __repr__(self) -> str:
        return f"Breath(tidal volume {self.tidal_volume:.2f} L, surfaces {self.surface_gap:.1f} mm apart)"

    @property
    def to_inhale(self) -> DisplacementField:
        """The field that moves points from exhale to inhale. It resamples the inhale scan onto the exhale one."""
        return self.to_exhale.inverse().without_folds()

    def jacobian(self) -> sitk.Image:
        """Return an image, in the space of the inhale scan, of the local volume at exhale over that at inhale."""
        return image_from_array(self.to_exhale.grid, self.to_exhale.jacobian())

    def save(self, path: FilePath) -> None:
        """Write `to_exhale` as NRRD, NIfTI or MetaImage."""
        description = FIELD_DESCRIPTION.replace("inhale to exhale", f"{self.start} to {self.end}")
        write_field(self.to_exhale, path, "modeling", description)


@one_blas_thread()
def register(
    inhale: Any,
    exhale: Any,
    *,
    mask: Any = None,
    exhale_mask: Any = None,
    landmarks: Any = None,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> Breath:
    """Return the motion of the lungs between two phases of one patient.

    Args:
        inhale: a CT, a lung mask or a mesh of the lungs at inhale, or its path.
        exhale: the same at exhale.
        mask: a mask of the lungs at inhale. By default they are segmented in the CT.
        exhale_mask: the same at exhale.
        landmarks: corresponding points that the field should follow too, in mm. They are a table of pairs, or a tuple
            of the (n, 3) inhale points and the (n, 3) exhale points.
        structure: "lungs", which is the default, "right-lung", "left-lung", or the name of a segment.
        labels: the label values of each lung in a mask, such as [[4, 5, 6], [7, 8]].
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        progress: is called with the name of the stage, the steps done and the total. It may raise `Cancelled`.

    Example:
        >>> breath = shapemc.motion.register("inhale.nii.gz", "exhale.nii.gz")
        >>> breath
        Breath(tidal volume ... L, surfaces ... mm apart)
        >>> breath.save("field.nrrd")
    """
    settings = lung_read_settings(structure, labels, space)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)
    with worker_pool(None, None, progress) as pool:
        fixed, moving = read_pair([(inhale, mask), (exhale, exhale_mask)], settings, pool)
    with error_context(exhale):
        return register_checked_pair(fixed, moving, pairs, progress)


def register_phases(
    phases: Any,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> tuple[int, list[Breath]]:
    """Register the phase of a 4D CT that has the largest lungs to every phase.

    Args:
        phases: a 4D CT, in any of the forms that `measure` takes.
        structure: as in `register`.
        labels: as in `register`.
        space: as in `register`.
        progress: as in `register`.

    Returns:
        The index of the phase with the largest lungs, and a `Breath` from that phase to each of the `phases`.

    Example:
        >>> inhale, breaths = shapemc.motion.register_phases(["breaths/p1_exhale.nrrd", "breaths/p1_inhale.nrrd"])
        >>> inhale, len(breaths)
        (1, 2)
    """
    scans = find_phases(phases)
    with worker_pool(None, None, progress) as pool:
        prepared = read_phases(scans, lung_read_settings(structure, labels, space), pool)
        return register_from_fullest(scans, prepared, pool)


def read_pair(scans_and_masks: list[tuple[Any, Any]], settings: ReadSettings, pool: WorkerPool) -> list[Phase]:
    """Return inhale and exhale, ready for registration, from the scan and the optional mask of each."""
    return pool.map("Finding the lungs", lambda inputs: _prepare_phase(settings, *inputs), scans_and_masks)


def register_checked_pair(fixed: Phase, moving: Phase, landmarks: LandmarkPairs | None, progress: Progress) -> Breath:
    """Return the motion from inhale to exhale, and refuse phases that are swapped or are not of one patient."""
    checks.check_before_registration(fixed, moving, landmarks)
    lung_field = register_pair(fixed, moving, landmarks, progress)
    breath = _describe_breath(with_surroundings(lung_field, fixed, moving, landmarks), fixed, moving)
    checks.check_surface_gap(breath.surface_gap)
    checks.check_vessels_match(lung_field, fixed, moving)
    checks.check_phase_order(1 - breath.tidal_volume / fixed.litres)
    return breath


def read_phases(scans: PhaseScans, settings: ReadSettings, pool: WorkerPool) -> list[Phase]:
    """Return each phase of a 4D CT, ready for registration."""

    def read_phase(name: str) -> Phase:
        with error_context(scans.label(name)):
            return _prepare_phase(settings, scans.read(name), mask=None)

    return pool.map("Finding the lungs", read_phase, scans.names)


def register_from_fullest(scans: PhaseScans, phases: list[Phase], pool: WorkerPool) -> tuple[int, list[Breath]]:
    """Return the index of the phase with the largest lungs, and the motion from it to each phase."""
    fullest = int(np.argmax([phase.litres for phase in phases]))
    names = scans.names
    for name, phase in zip(names, phases, strict=True):
        with error_context(scans.label(name)):
            checks.check_phases_overlap(phases[fullest], phase)

    def register_phase(index: int) -> Breath:
        breath = _breath_between(phases[fullest], phases[index])
        with error_context(scans.label(names[index])):
            checks.check_surface_gap(breath.surface_gap)
            checks.check_vessels_match(breath.to_exhale, phases[fullest], phases[index])
        return replace(breath, start=names[fullest], end=names[index])

    return fullest, pool.map("Registering the phases", register_phase, range(len(phases)))


def _prepare_phase(settings: ReadSettings, scan: Any, mask: Any) -> Phase:
    """Return the phase of a scan and its optional mask, ready for registration."""
    with error_context(scan):
        phase = Phase.from_case(read_case(without_contours(scan, settings.selection), settings, mask=mask))
    # These properties are cached. Computing them here makes use of the thread that each phase has.
    _ = phase.samples
    _ = phase.air
    _ = phase.tissue
    return phase


def _breath_between(fixed: Phase, moving: Phase) -> Breath:
    """Return the motion between two phases of a 4D CT. From a phase to itself it is exactly zero."""
    if moving is fixed:
        grid = Grid.around(fixed.samples.points, ZERO_FIELD_SPACING, margin=0)
        field = DisplacementField(np.zeros((*grid.shape, 3), np.float32), grid)
    else:
        field = with_surroundings(register_pair(fixed, moving), fixed, moving)
    return _describe_breath(field, fixed, moving)


def _describe_breath(field: DisplacementField, fixed: Phase, moving: Phase) -> Breath:
    """Return a registered field, extended over both scans, with its tidal volume and its surface gap."""
    gap = surface_gap(fixed.samples, moving.samples, field(fixed.samples.points))
    field = field.covering(fixed.corners).covering(moving.corners)
    tidal_volume = fixed.litres * (1 - checks.volume_ratio(field, fixed))
    return Breath(to_exhale=field.without_folds(), tidal_volume=tidal_volume, surface_gap=gap)
