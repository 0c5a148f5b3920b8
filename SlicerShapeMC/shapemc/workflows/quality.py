"""The quality of each case, worst first: the rows of `cases.csv`."""

from dataclasses import dataclass

import numpy as np

from shapemc.geometry.alignment import Affine
from shapemc.imaging.registration.pose import is_mirrored, is_turned
from shapemc.models.outliers import missing_volumes, unusualness
from shapemc.workflows.correspondence import Correspondence

_CUT_OFF = 0.005  # of the landmarks; fewer are a graze of the scan's border


@dataclass(frozen=True)
class Quality:
    """One case. docs/build.md explains the fields; those that were not measured are None."""

    case: str
    status: str  # "ok", "check" or "skipped"
    notes: str
    model_to_case_mean_mm: float | None = None
    model_to_case_95_mm: float | None = None
    case_to_model_mean_mm: float | None = None
    case_to_model_95_mm: float | None = None
    least_jacobian: float | None = None
    folded_points: int | None = None
    volume_l: float | None = None
    cut_off: bool | None = None
    unobserved_percent: float | None = None
    missing_tissue_ml: float | None = None
    unusualness: float | None = None


def assess(found: Correspondence) -> list[Quality]:
    """Skipped cases first, then the others by their worst measure."""
    cohort, intake = found.cohort, found.intake
    strange, missing = unusualness(cohort), missing_volumes(cohort)
    rated = []
    for index, case in enumerate(intake.cases):
        litres, unseen = cohort.domain.litres(cohort.shapes[index]), 1 - cohort.observed[index].mean()
        # Each concern is a measure over the level at which it is worth a look.
        concerns = {
            "unusual shape": strange[index] / 1.8,
            "cut off by the scan" if found.placements else "points not observed": unseen / _CUT_OFF,
            "may be missing tissue": np.nan_to_num(missing[index] / (0.005 * litres * 1e6)),
        }
        fit: tuple[float | None, ...] = (None,) * 5
        folded = None
        if found.placements:
            placement, sketch = found.placements[index], intake.sketches[case]
            fit, folded = (
                (*placement.to_case, *placement.from_case, placement.least_jacobian),
                placement.crossing_points,
            )
            concerns |= {
                "poor fit": max(placement.to_case[1], placement.from_case[1]) / (0.03 * sketch.samples.size),
                "folds": 3.0 * (folded > 0 or placement.least_jacobian <= 0),
                "detached pieces left out": sketch.dropped / 0.01,
                _turn_note(intake.turns[case]): float(is_turned(intake.turns[case])),
            }
        notes = [note for note in sorted(concerns, key=lambda note: -concerns[note]) if concerns[note] >= 1]
        measures = (litres, 100 * unseen, missing[index] / 1e3, strange[index])
        volume, percent, millilitres, unusual = map(_rounded, measures)
        row = Quality(
            case.source.name, "check" if notes else "ok", "; ".join(notes), *map(_rounded, fit), folded,
            volume, bool(unseen >= _CUT_OFF), percent, millilitres, unusual,
        )  # fmt: skip
        rated.append((-sum(np.log1p(level**2) for level in concerns.values()), row))
    skipped = [Quality(name, "skipped", cause) for name, cause in intake.skipped.items()]
    return skipped + [row for _, row in sorted(rated, key=lambda pair: (pair[1].status == "ok", pair[0], pair[1].case))]


def _turn_note(turn: Affine) -> str:
    if is_mirrored(turn):
        return "mirrored"
    half_turn = turn.matrix[2, 2] > 0.8 and np.trace(turn.matrix) < -0.6
    return "turned back to front, as if saved in RAS" if half_turn else "turned to match the others"


def _rounded(value: float | None) -> float | None:
    return None if value is None or np.isnan(value) else float(f"{value:.4g}")
