"""One patient's field, from two phases or from all those of a 4D CT."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.blas import one_blas_thread
from shapemc.errors import InputError, blaming
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.spaces import Space
from shapemc.imaging.images import grid_of, image_on
from shapemc.imaging.label_maps import as_labels
from shapemc.imaging.motion.contacts import surface_gap
from shapemc.imaging.motion.pair import Phase, field_between
from shapemc.imaging.outline import Outline
from shapemc.io.files import FilePath
from shapemc.io.images import is_image, read_image
from shapemc.io.point_pairs import read_point_pairs
from shapemc.io.transforms import write_field
from shapemc.progress import Progress, silent
from shapemc.workflows.motion.checks import check_landmarks, check_order, check_overlap, volume_ratio
from shapemc.workflows.reading import Reading, read_surfaces
from shapemc.workflows.selection import Labels, Selection, StructureNames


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
        return self.to_exhale.inverse().unfolded()

    def jacobian(self) -> sitk.Image:
        """Each place's volume at exhale over that at inhale, in the inhale scan's space."""
        return image_on(self.to_exhale.grid, self.to_exhale.jacobian())

    def save(self, path: FilePath) -> None:
        """Write `to_exhale` as NRRD, NIfTI or MetaImage."""
        write_field(self.to_exhale, path, "modeling", "ShapeMC registration: moves points from inhale to exhale")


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
    progress: Progress = silent,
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
    start, end = _read_phases([(inhale, mask), (exhale, exhale_mask)], reading, progress)
    with blaming(exhale):
        check_overlap(start, end)
        if pairs is not None:
            check_landmarks(pairs[0], start, "inhale")
        breath = _breath(field_between(start, end, pairs, progress), start, end)
        check_order(1 - breath.tidal_volume / start.litres)
    return breath


@one_blas_thread()
def register_phases(
    phases: Sequence[Any] | sitk.Image,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = silent,
) -> tuple[int, list[Breath]]:
    """For a 4D CT: the index of the phase with the fullest lungs, and the motion from that one to each phase.

    Example:
        >>> inhale, breaths = shapemc.motion.register_phases(sorted(Path("4d").glob("*.nrrd")))
    """
    if isinstance(phases, sitk.Image) and phases.GetDimension() == 4:
        phases = [phases[:, :, :, index] for index in range(phases.GetSize()[3])]
    if isinstance(phases, str | PathLike | sitk.Image) or len(phases) < 2:
        raise InputError("Give a list of at least two phases, or a 4D SimpleITK image.")
    found = _read_phases([(phase, None) for phase in phases], lung_reading(structure, labels, space), progress)
    inhale, breaths = int(np.argmax([phase.litres for phase in found])), []
    start = found[inhale]
    for done, (given, end) in enumerate(zip(phases, found, strict=True)):
        progress("Registering the phases", done, len(found))
        with blaming(given):
            check_overlap(start, end)
        still = DisplacementField.of(np.copy, Grid.around(start.samples.points, 50, 0))
        breaths.append(_breath(still if end is start else field_between(start, end), start, end))
    progress("Registering the phases", len(found), len(found))
    return inhale, breaths


def lung_reading(structure: StructureNames, labels: Labels, space: Space | None) -> Reading:
    """Both lungs, unless the user has chosen otherwise."""
    chosen = Selection.of(structure, labels)
    return Reading(chosen if chosen.names else Selection.of("lungs"), space)


def read_phase(scan: Any, mask: Any, reading: Reading) -> Phase:
    """From a CT, a mask or a mesh, and perhaps a separate mask of its lungs."""
    with blaming(scan):
        image = read_image(scan) if scan is not None and is_image(scan) else None
    with blaming(scan if mask is None else mask):
        lungs = read_surfaces(next(x for x in (mask, image, scan) if x is not None), reading).outlines
    return phase_of(lungs, image)


def phase_of(lungs: Sequence[Outline], image: sitk.Image | None) -> Phase:
    """With the image, if that is a CT."""
    if image is None:
        return Phase(lungs)
    voxels = sitk.GetArrayViewFromImage(image)
    phase = Phase(lungs, image if voxels.ndim == 3 and as_labels(voxels) is None else None, grid_of(image))
    if phase.ct is not None and np.mean(grid_of(image).depths(phase.samples.points).min(axis=(1, 2)) > -5) < 0.9:
        raise InputError("The mask does not overlap its scan. Give the mask that was made from it.")
    return phase


def _read_phases(given: Sequence[tuple[Any, Any]], reading: Reading, progress: Progress) -> list[Phase]:
    phases = []
    for done, (scan, mask) in enumerate(given):
        progress("Finding the lungs", done, len(given))
        phases.append(read_phase(scan, mask, reading))
    progress("Finding the lungs", len(given), len(given))
    return phases


def _breath(field: DisplacementField, start: Phase, end: Phase) -> Breath:
    gap = surface_gap(start.samples, end.samples, field(start.samples.points))
    for phase in (start, end):
        field = field.covering(phase.corners)
    return Breath(field.unfolded(), start.litres * (1 - volume_ratio(field, start)), gap)
