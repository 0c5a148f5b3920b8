"""One patient's field, from two phases or from all those of a 4D CT."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.cases.reader import ReadSettings
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_from_array
from shapemc.io.files import FilePath
from shapemc.io.points import read_point_pairs
from shapemc.io.transforms import write_field
from shapemc.motion.checks import check_gap, check_order, check_overlap, check_pair, volume_ratio
from shapemc.motion.pair_registration import Phase, field_between, surface_gap
from shapemc.motion.phases import lung_reading, read_phase
from shapemc.parallel import WorkerPool, one_blas_thread, worker_pool
from shapemc.progress import Progress, no_progress

TO_EXHALE = "ShapeMC registration: moves points from inhale to exhale"


@dataclass(frozen=True, eq=False)
class Breath:
    """A patient's measured motion. Neither direction folds.

    Attributes:
        to_exhale: moves points from inhale to exhale, and so resamples the exhale scan onto the inhale one.
        tidal_volume: the litres that it takes from the lungs.
        surface_gap: the mean mm that it leaves between the two phases' surfaces.

    Example:
        >>> breath.to_exhale(tumour_centres)  # (n, 3) LPS mm
    """

    to_exhale: DisplacementField
    tidal_volume: float
    surface_gap: float

    @property
    def to_inhale(self) -> DisplacementField:
        """Moves points from exhale to inhale, and so resamples the inhale scan onto the exhale one."""
        return self.to_exhale.inverse().without_folds()

    def jacobian(self) -> sitk.Image:
        """Each place's volume at exhale over that at inhale, in the inhale scan's space."""
        return image_from_array(self.to_exhale.grid, self.to_exhale.jacobian())

    def save(self, path: FilePath) -> None:
        """Write `to_exhale` as NRRD, NIfTI or MetaImage."""
        write_field(self.to_exhale, path, "modeling", TO_EXHALE)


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
    """The motion of the lungs between two CTs, or two lung masks.

    Args:
        mask, exhale_mask: each phase's lungs, in place of finding them in the CT.
        landmarks: pairs that the field should follow too: a table, or (inhale points, exhale points).
        structure, labels, space: as in `shapemc.build`; by default both lungs.

    Example:
        >>> shapemc.motion.register("inhale.nii.gz", "exhale.nii.gz").save("field.nrrd")
    """
    reading = lung_reading(structure, labels, space)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)
    with worker_pool(None, None, progress) as runner:
        start, end = _read_phases([(inhale, mask), (exhale, exhale_mask)], reading, runner)
    with error_context(exhale):
        check_pair(start, end, pairs)
        breath = _breath(field_between(start, end, pairs, progress), start, end)
        check_gap(breath.surface_gap)
        check_order(1 - breath.tidal_volume / start.litres)
    return breath


def register_phases(
    phases: Sequence[Any] | sitk.Image,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> tuple[int, list[Breath]]:
    """For a 4D CT: the index of the phase with the fullest lungs, and the motion from that one to each phase.

    Example:
        >>> inhale, breaths = shapemc.motion.register_phases(sorted(Path("4d").glob("*.nrrd")))
    """
    if isinstance(phases, sitk.Image) and phases.GetDimension() == 4:
        phases = [phases[:, :, :, index] for index in range(phases.GetSize()[3])]
    if isinstance(phases, str | PathLike | sitk.Image) or len(phases) < 2:
        raise InputError("Give at least two scans: inhale and exhale, or each phase of a 4D CT by itself.")
    with worker_pool(None, None, progress) as runner:
        found = _read_phases([(phase, None) for phase in phases], lung_reading(structure, labels, space), runner)
        start = max(found, key=lambda phase: phase.litres)
        for given, end in zip(phases, found, strict=True):
            with error_context(given):
                check_overlap(start, end)

        def breath(end: Phase) -> Breath:
            still = DisplacementField.from_map(np.copy, Grid.around(start.samples.points, 50, 0))
            return _breath(still if end is start else field_between(start, end), start, end)

        return found.index(start), runner.map("Registering the phases", breath, found)


def _read_phases(given: Sequence[tuple[Any, Any]], reading: ReadSettings, runner: WorkerPool) -> list[Phase]:
    def read(item: tuple[Any, Any]) -> Phase:
        phase = read_phase(*item, reading)
        _ = phase.samples, phase.air  # cached, while there is a thread for each phase
        return phase

    return runner.map("Finding the lungs", read, given)


def _breath(field: DisplacementField, start: Phase, end: Phase) -> Breath:
    gap = surface_gap(start.samples, end.samples, field(start.samples.points))
    for phase in (start, end):
        field = field.covering(phase.corners)
    return Breath(field.without_folds(), start.litres * (1 - volume_ratio(field, start)), gap)
