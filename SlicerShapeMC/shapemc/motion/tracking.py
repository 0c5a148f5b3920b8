"""Following a tumour and points through the registered phases of one patient.

The fields all start at the fullest phase, but a tumour may have been drawn on any phase. Its points are therefore moved
back to the fullest phase by the inverse of one field, and from there to each phase. The internal target volume (ITV) is
the space that the tumour sweeps on its way through all the phases.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.arrays import Floats
from shapemc.cases.contours import contour_paths
from shapemc.errors import InputError
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask
from shapemc.io.dicom_source import series_of, with_source
from shapemc.io.segmentations import with_segments
from shapemc.motion.envelope import swept_space
from shapemc.motion.phases import Phase

ITV_NAME = "ITV (measured)"
MM3_PER_MILLILITRE = 1000

# The settings below were set by trial during development.
TUMOUR_FIELD_SPACING = 3.0  # mm, of the fields that move the tumour from its own phase to the others
TUMOUR_FIELD_MARGIN = 10.0  # mm around the tumour
MAX_PATH_POINTS = 5000  # voxels whose mean position is the centre of the tumour
RIM_WIDTH = 4.0  # mm, and at least one voxel, on each side of an outline, over which its contrast is measured
MIN_OUTLINE_CONTRAST = 0.2  # as an air fraction, which is 170 HU; a weaker outline does not show its phase


@dataclass(frozen=True, eq=False, repr=False)
class TumourMotion:
    """The measured motion of a tumour.

    Attributes:
        path: (phases, 3) the position of its centre in each phase, in LPS mm.
        itv: a label map of the internal target volume, which is the space that it sweeps. It has no margin.
        volume_ml: the volume of the tumour as it was drawn.
        itv_ml: the volume of the ITV.

    Example:
        >>> scans = ["inhale.nii.gz", "exhale.nii.gz"]
        >>> tumour = shapemc.motion.measure(scans, tumour="tumour.seg.nrrd").tumour
        >>> tumour.path.shape, tumour.itv_ml > tumour.volume_ml
        ((2, 3), True)
    """

    path: Floats
    itv: sitk.Image
    volume_ml: float
    itv_ml: float

    def __repr__(self) -> str:
        return f"TumourMotion({self.volume_ml:.1f} mL, ITV {self.itv_ml:.1f} mL, moves {self.excursion:.1f} mm)"

    @property
    def amplitude(self) -> Floats:
        """The (3,) peak-to-peak motion of the centre in mm: left to right, front to back, and head to feet."""
        return np.ptp(self.path, axis=0)

    @property
    def excursion(self) -> float:
        """The largest distance between two positions of the centre, in mm."""
        return float(np.linalg.norm(self.path[:, None] - self.path, axis=-1).max())


def point_paths(points: Floats, fields: Sequence[DisplacementField], drawn_on: int) -> Floats:
    """Return the (phases, n, 3) positions of (n, 3) points of the phase `drawn_on`. Points that are NaN stay so.

    `fields` move points from one common phase to each phase.
    """
    is_placed = np.isfinite(points).all(axis=1)
    at_start = fields[drawn_on].inverse_points(points[is_placed])
    paths = np.full((len(fields), *points.shape), np.nan)
    paths[:, is_placed] = [field(at_start) for field in fields]
    paths[drawn_on] = points
    return paths


def track_tumour(
    tumour: Mask, fields: Sequence[DisplacementField], drawn_on: int, ct: sitk.Image | None
) -> TumourMotion:
    """Return the motion of a tumour of the phase `drawn_on`. The ITV remembers the DICOM series of the `ct`."""
    points = _voxel_centres(tumour)
    path = point_paths(points[:: len(points) // MAX_PATH_POINTS + 1], fields, drawn_on).mean(axis=1)
    path += points.mean(axis=0) - path[drawn_on]

    grid = Grid.around(points, TUMOUR_FIELD_SPACING, TUMOUR_FIELD_MARGIN)
    nodes = grid.points().reshape(-1, 3)
    local_fields = []
    for moved_nodes in point_paths(nodes, fields, drawn_on):
        local_fields.append(DisplacementField((moved_nodes - nodes).reshape(*grid.shape, 3), grid).without_folds())
    if len(fields) > 2:
        local_fields.append(local_fields[0])  # The cycle closes.
    swept = swept_space(tumour, local_fields)
    itv = with_source(image_from_array(swept.grid, swept.inside.astype(np.uint8)), ct)
    return TumourMotion(
        path=path,
        itv=with_segments(itv, {1: ITV_NAME}),
        volume_ml=float(tumour.volume) / MM3_PER_MILLILITRE,
        itv_ml=float(swept.volume) / MM3_PER_MILLILITRE,
    )


def check_inside_scan(points: Floats, phase: Phase, description: str) -> None:
    """Refuse (n, 3) points of which any lies outside the scan. Their motion has not been measured."""
    if phase.ct is not None and phase.scan is not None:
        scan = phase.scan
    else:  # A mask may be cropped closely to the lungs.
        scan = Grid.around(phase.corners, spacing=1, margin=TUMOUR_FIELD_MARGIN)
    if (scan.border_distances(points) < 0).any():
        raise InputError(
            f"{description} outside the scan, where no motion is measured. Check that this was drawn on these scans, "
            "and for points check LPS against RAS (`space`)."
        )


def tumour_centre(tumour: Mask) -> Floats:
    """Return the (1, 3) centre of a mask in LPS mm."""
    return _voxel_centres(tumour).mean(axis=0, keepdims=True)


def _voxel_centres(mask: Mask) -> Floats:
    return mask.grid.to_world(np.argwhere(mask.inside)[:, ::-1].astype(float))


# The phase on which a tumour was drawn.


def phase_by_name(wanted: str | int, names: list[str], phases: list[Phase]) -> int:
    """Return the index of the phase that the user means by a name, by its number, or by "inhale" or "exhale"."""
    litres = [phase.litres for phase in phases]
    aliases = {"inhale": int(np.argmax(litres)), "exhale": int(np.argmin(litres))}
    aliases |= {_short_name(name): index for index, name in enumerate(names)}
    if _short_name(str(wanted)) not in aliases:
        raise InputError(f"There is no phase {wanted!r}. Give one of {', '.join(names)} as `drawn_on`.")
    return aliases[_short_name(str(wanted))]


def _short_name(name: str) -> str:
    """Return the same text for "phase_05", "5%" and "5", and for "phase_25_ex" and "25% Ex"."""
    name = re.sub(r"^(phase|frame)|[_ %]", "", name.casefold())
    return re.sub(r"^0+(?=\d)", "", name)


def phase_cited_by(tumour_source: Any, phases: list[Phase]) -> int | None:
    """Return the index of the one phase to whose slices DICOM contours refer, or None if there is no such phase."""
    paths = contour_paths(tumour_source)
    if not paths:
        return None
    from shapemc.io.dicom import read_header  # pydicom is slow to import

    cited_uids = {uid for path in paths for uid in read_header(path).cited_uids}
    files_of_phases = []
    for phase in phases:
        series = series_of(phase.ct)
        files_of_phases.append([] if series is None else [file for file, _ in series.members])
    # If all phases are in one series, only the slices tell them apart.
    for kind in ("instance_uid", "series_uid"):
        is_cited = [any(getattr(file, kind) in cited_uids for file in files) for files in files_of_phases]
        if sum(is_cited) == 1:
            return is_cited.index(True)
    return None


def phase_that_fits(tumour: Mask, phases: list[Phase]) -> int | None:
    """Return the index of the phase in which the outline best separates tissue from lung, if it does so in any."""
    radii = np.maximum(np.round(RIM_WIDTH / tumour.grid.spacing[::-1]), 1).astype(int)
    inside = np.pad(tumour.inside, np.c_[radii, radii])
    grid = tumour.grid.subgrid(-1.0 * radii[::-1], inside.shape[::-1])
    inner_rim = Mask(inside & ~ndimage.minimum_filter(inside, 2 * radii + 1), grid)
    outer_rim = Mask(~inside & ndimage.maximum_filter(inside, 2 * radii + 1), grid)
    contrasts = [_mean_air(phase, outer_rim) - _mean_air(phase, inner_rim) for phase in phases]
    best = int(np.argmax(contrasts))
    return best if contrasts[best] > MIN_OUTLINE_CONTRAST else None


def _mean_air(phase: Phase, region: Mask) -> float:
    """Return the mean air fraction in a region, which is 0 if the phase has no CT."""
    if phase.air is None:
        return 0.0
    indices = phase.air.grid.indices(_voxel_centres(region)).T[::-1]
    return float(ndimage.map_coordinates(phase.air.values, indices, order=1).mean())
