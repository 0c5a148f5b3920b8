"""The quality of each case, worst first: the rows of `cases.csv`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.cache import cache_key
from shapemc.cases.correspondence import CohortOptions, Correspondence
from shapemc.fitting.screening import find_in_cohort
from shapemc.geometry.affine import Affine
from shapemc.geometry.mesh import Mesh
from shapemc.models.cohort import Cohort
from shapemc.models.outliers import unusualness
from shapemc.parallel import worker_pool
from shapemc.registration.affine import is_mirrored, is_rotated

_CUT_OFF = 0.005  # of the landmarks; fewer are a graze of the scan's border


@dataclass(frozen=True)
class QualityRow:
    case: str
    status: str = "ok"
    notes: str = ""


Row = TypeVar("Row", bound=QualityRow)


def quality_table(
    row_type: type[Row],
    measured: Iterable[tuple[Row, Mapping[str, float]]],
    skipped: Mapping[str, str],
    *,
    anonymize: bool,
) -> list[Row]:
    """Return the rows of `cases.csv`: the skipped cases first, and then the others from the worst to the best."""
    rated = []
    for row, concerns in measured:
        by_level = sorted(concerns, key=lambda note: -concerns[note])
        notes = [note for note in by_level if concerns[note] >= 1]
        severity = np.nansum([np.log1p(level**2) for level in concerns.values()])
        rated.append((severity, replace(row, status="check" if notes else "ok", notes="; ".join(notes))))
    rated.sort(key=lambda pair: (pair[1].status == "ok", -pair[0], pair[1].case))
    hidden = "Run without `skip_bad` to see why."
    rows = [row_type(name, "skipped", hidden if anonymize else cause) for name, cause in skipped.items()]
    return rows + [row for _, row in rated]


@dataclass(frozen=True)
class Quality(QualityRow):
    """One case. docs/build.md explains the fields; those that were not measured are None."""

    case: str
    status: str = "ok"  # or "check", or "skipped"
    notes: str = ""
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


def assess(found: Correspondence, screening: "Screening") -> list[Quality]:
    """Skipped cases first, then the others by how much there is to check."""
    strange, missing = unusualness(found.cohort), screening.missing
    rated = [_rated(found, index, strange[index], missing[index]) for index in range(len(found.cohort))]
    rated.sort(key=lambda pair: (pair[1].status == "ok", -pair[0], pair[1].case))
    return [Quality(name, "skipped", cause) for name, cause in found.intake.skipped.items()] + [row for _, row in rated]


def _rated(found: Correspondence, index: int, strange: float, missing: float) -> tuple[float, Quality]:
    """How bad the case is, and its row. `missing` is in mm³."""
    cohort, case = found.cohort, found.intake.cases[index]
    litres, unseen = cohort.domain.litres(cohort.shapes[index]), 1 - cohort.observed[index].mean()
    row = Quality(
        case.source.name,
        volume_l=_rounded(litres),
        cut_off=bool(unseen >= _CUT_OFF),
        unobserved_percent=_rounded(100 * unseen),
        missing_tissue_ml=_rounded(missing / 1e3),
        unusualness=_rounded(strange),
    )
    # Each concern is a measure over the level at which it is worth a look.
    concerns = {
        "unusual shape": strange / 1.8,
        "cut off by the scan" if found.placements else "points not observed": unseen / _CUT_OFF,
        "may be missing tissue": np.nan_to_num(missing / (0.01 * litres * 1e6)),
    }
    if found.placements:
        placement, sketch, turn = found.placements[index], found.intake.sketches[case], found.intake.turns[case]
        row = replace(
            row,
            model_to_case_mean_mm=_rounded(placement.to_case[0]),
            model_to_case_95_mm=_rounded(placement.to_case[1]),
            case_to_model_mean_mm=_rounded(placement.from_case[0]),
            case_to_model_95_mm=_rounded(placement.from_case[1]),
            least_jacobian=_rounded(placement.least_jacobian),
            folded_points=placement.crossing_points,
        )
        spacing = Mesh(placement.points, np.asarray(cohort.domain.faces)).spacing
        tolerance = max(0.025 * sketch.samples.size, spacing / 4)
        concerns |= {
            "poor fit": max(placement.to_case[1], placement.from_case[1]) / tolerance,
            "folds": 3.0 * (placement.crossing_points > 0 or placement.least_jacobian <= 0),
            "detached pieces left out": sketch.dropped / 0.01,
            _turn_note(turn): float(is_rotated(turn)),
        }
    notes = [note for note in sorted(concerns, key=lambda note: -concerns[note]) if concerns[note] >= 1]
    badness = sum(np.log1p(level**2) for level in concerns.values())
    return badness, replace(row, status="check" if notes else "ok", notes="; ".join(notes))


def _turn_note(turn: Affine) -> str:
    if is_mirrored(turn):
        return "mirrored"
    half_turn = turn.matrix[2, 2] > 0.8 and np.trace(turn.matrix) < -0.6
    return "turned back to front, as if saved in RAS" if half_turn else "turned to match the others"


def _rounded(value: float) -> float | None:
    return None if np.isnan(value) else float(f"{value:.4g}")


@dataclass(frozen=True, eq=False)
class Screening:
    """The cohort with its automatic segmentations' faults unobserved, and (N,) mm³ of dents; NaN if not searched."""

    cohort: Cohort
    missing: Floats


def screen_cohort(found: Correspondence, options: CohortOptions) -> Screening:
    """Judge each registered case by a model of other cases. Faults in what the user segmented are only measured."""
    cohort, intake = found.cohort, found.intake
    if not found.placements or not Mesh(cohort.shapes[0], np.asarray(cohort.domain.faces)).is_closed:
        return Screening(cohort, np.full(len(cohort), np.nan))
    automatic = np.array([intake.sketches[case].segmented for case in intake.cases])
    store, key = intake.cases[0].store, cache_key(cohort.shapes, cohort.observed, automatic)
    store.keep_only("faults", [key])
    with worker_pool(options.jobs, None, options.progress) as runner:
        faulty, missing = store.get_or_compute("faults", key, partial(find_in_cohort, cohort, automatic, runner))
    return Screening(replace(cohort, observed=cohort.observed & ~(faulty & automatic[:, None])), missing)
