"""Each training case's own field, from whatever the user has of it."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from shapemc.arrays import lengths
from shapemc.errors import InputError, blaming
from shapemc.geometry.deformation import PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.sampling import continued
from shapemc.imaging.masks import Mask
from shapemc.imaging.motion.contacts import surface_gap
from shapemc.imaging.motion.pair import Phase, field_between
from shapemc.io.images import is_image, read_image
from shapemc.io.point_pairs import read_point_pairs
from shapemc.io.transforms import read_transform
from shapemc.workflows.cases import Case, open_case
from shapemc.workflows.motion import checks
from shapemc.workflows.motion.phases import phase_of
from shapemc.workflows.motion.table import MotionCase
from shapemc.workflows.reading import Reading
from shapemc.workflows.sources import Source
from shapemc.workflows.store import Store, key_of

_SPACING = 4.0  # mm at which a user's field is kept, well below any model's


@dataclass(frozen=True, eq=False)
class Measured:
    """A case's field from inhale to exhale, what it came from, and how it fits. Lengths are means, in mm."""

    field: DisplacementField
    source: str
    litres: float
    tidal_volume: float
    motion: float
    surface_gap: float
    landmark_error: float
    detail: float  # the variance of a coordinate that the field misses, in mm²


def lungs_source(name: str, scan: Any, mask: Any) -> Source:
    data = scan if mask is None else mask
    return Source(name, Path(data) if isinstance(data, str | PathLike) else data)


def measure(reading: Reading, store: Store, case: MotionCase) -> Measured | InputError:
    """The case's motion, or what is wrong with it. Registrations are kept in the store."""
    try:
        with blaming(case.case):
            return _measure(case, reading, store)
    except InputError as error:
        return InputError(str(error))  # without the frames that hold its images


def _measure(case: MotionCase, reading: Reading, store: Store) -> Measured:
    given = case.landmarks if case.exhale_landmarks is None else (case.landmarks, case.exhale_landmarks)
    pairs = None if given is None else read_point_pairs(given, reading.space)
    supplied = case.field is not None or case.inverse_field is not None
    start, end = _phase(case.case, case.inhale, case.mask, reading, store, not supplied), None
    if case.exhale is not None or case.exhale_mask is not None:
        end = _phase(case.case, case.exhale, case.exhale_mask, reading, store, not supplied)
    checks.check_pair(start, end, pairs)

    if supplied:
        field, source = _supplied(case, start, end), "field"
    else:
        images = (start.air, end.air) if end and start.air and end.air else None
        key = key_of(start.samples, end and end.samples, images, pairs)
        field = store.remember("motion", key, lambda: field_between(start, end, pairs), DisplacementField)
        source = " and ".join(["CTs" if images else "masks"] * bool(end) + ["landmarks"] * bool(pairs))
    ratio, surface = checks.volume_ratio(field, start), start.samples
    checks.check_order(ratio, checks.REVERSE if supplied else "Exchange them.")
    moved = field(surface.points)
    gap = surface_gap(surface, end.samples, moved) if end else np.nan
    if not supplied:
        checks.check_gap(gap)
    misses = lengths(field(pairs[0]) - pairs[1]) if pairs else np.full(1, np.nan)
    detail = np.mean(misses**2) / 3 if pairs else np.nan_to_num(gap**2, posinf=0)
    motion, tidal_volume = lengths(moved - surface.points).mean(), start.litres * (1 - ratio)
    return Measured(field, source, start.litres, tidal_volume, motion, gap, misses.mean(), float(detail))


def _phase(name: str, scan: Any, mask: Any, reading: Reading, store: Store, with_ct: bool) -> Phase:
    opened = open_case(reading, store, lungs_source(name, scan, mask))
    if isinstance(opened, InputError):
        raise opened
    lungs: Case = opened[0]
    return phase_of(lungs.outlines(), read_image(scan) if with_ct and scan is not None and is_image(scan) else None)


def _supplied(case: MotionCase, inhale: Phase, exhale: Phase | None) -> DisplacementField:
    forward = case.field is not None
    move = read_transform(case.field if forward else case.inverse_field)
    start, end = (inhale, exhale) if forward or exhale is None else (exhale, inhale)
    if isinstance(move, DisplacementField):
        checks.check_cover(move.grid, start)
    grid = Grid.around(np.vstack([inhale.samples.points, start.samples.points]), _SPACING, 10 if forward else 40)
    field = _from_inside(move, start, grid) if forward or end else DisplacementField.of(move, grid)
    if end is None:
        checks.check_lone_field(field, start)
    else:
        checks.check_field(field, move.grid if isinstance(move, DisplacementField) else None, start, end)
    return field if forward else field.unfolded().inverse()


def _from_inside(move: PointMap, phase: Phase, grid: Grid) -> DisplacementField:
    """The motion just inside the lungs, continued outward: many fields jump at the chest wall, or are zero past it."""
    inside = np.any([Mask.of_mesh(lung.mesh, grid).inside for lung in phase.lungs], axis=0)
    core = ndimage.binary_erosion(inside)
    nodes = np.flatnonzero(core if 2 * core.sum() > inside.sum() else inside)
    points = grid.points().reshape(-1, 3)[nodes]
    return DisplacementField(np.moveaxis(continued((move(points) - points).T, nodes, grid.shape), 0, -1), grid)
