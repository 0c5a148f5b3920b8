"""The quality of each breath, doubtful ones first: the rows of `cases.csv`."""

from dataclasses import dataclass

import numpy as np

from shapemc.workflows.motion.measure import Measured

_LOOSE = 2.5  # mm


@dataclass(frozen=True)
class MotionQuality:
    """A row of `cases.csv`. The status is "ok", "check" or "skipped"; lengths are means."""

    case: str
    status: str
    notes: str = ""
    source: str = ""
    inhale_litres: float = np.nan
    tidal_litres: float = np.nan
    motion_mm: float = np.nan
    surface_gap_mm: float = np.nan
    landmark_error_mm: float = np.nan


def assess(measured: dict[str, Measured]) -> list[MotionQuality]:
    usual, rows = np.median([case.motion for case in measured.values()]), []
    for name, case in measured.items():
        doubts = {
            f"The phases' surfaces stay {case.surface_gap:.1f} mm apart.": case.surface_gap > _LOOSE,
            f"The field misses the landmarks by {case.landmark_error:.1f} mm.": case.landmark_error > _LOOSE,
            f"It moves {case.motion / usual:.2g} times as far as is usual here."
            + " Is its field in voxels?" * (case.source == "field"): not 0.5 < case.motion / usual < 2.2,
        }
        notes = " ".join(doubt for doubt, holds in doubts.items() if holds)
        figures = np.round([case.litres, case.tidal_volume, case.motion, case.surface_gap, case.landmark_error], 2)
        rows.append(MotionQuality(name, "check" if notes else "ok", notes, case.source, *figures.tolist()))
    return sorted(rows, key=lambda row: row.status)
