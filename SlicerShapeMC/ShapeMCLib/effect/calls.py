"""The effect's library calls. They run in a worker process, so their arguments and values must be picklable."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapemc
from shapemc import Correction, Fit, InputError, Model, NextSlice
from shapemc.interop import Progress, no_progress
from ShapeMCLib.effect.scan_checks import ScanSample
from ShapeMCLib.effect.voxels import SegmentVoxels


@dataclass(frozen=True)
class Completion:
    """The whole structure that the painted slices imply, or the reason why there is none.

    Attributes:
        fit: The fitted model, whose `labels` lie on the grid of the segments. It is None if the slices were refused.
        next_slice: The slice that would help most.
        warnings: Sentences for the user. Without a fit, they say why there is none.
    """

    fit: Fit | None = None
    next_slice: NextSlice | None = None
    warnings: tuple[str, ...] = ()


def complete(model: Model, painted: SegmentVoxels, scan: ScanSample) -> Completion:
    """Fit the model through painted slices. A refusal is a result too, because the next stroke may remove its cause.

    The fit does not start from the last one. So it depends only on what is painted, and not on the order of the strokes
    or on those that were undone.
    """
    try:
        warnings = _check_against_scan(model, painted, scan)
        image = painted.image()
        fit = shapemc.fit(model, image, reference=image, **_structure_options(model))
    except InputError as error:
        return Completion(warnings=(str(error),))
    if not fit.is_drawn:
        reason = "The segment is solid, so there are no slices to complete. Paint single slices, or use Find faults."
        return Completion(warnings=(reason,))
    return Completion(fit, fit.next_slice, (*warnings, *fit.notes))


def find_faults(
    model: Model, segments: SegmentVoxels, scan: ScanSample, ct: Path | None, progress: Progress = no_progress
) -> tuple[Correction, list[str]]:
    """Return the correction of the segments, on their own grid, and warnings for the user."""
    warnings = _check_against_scan(model, segments, scan)
    correction = shapemc.correct(model, segments.image(), ct=ct, progress=progress, **_structure_options(model))
    return correction, [*warnings, *correction.notes]


def _check_against_scan(model: Model, segments: SegmentVoxels, scan: ScanSample) -> list[str]:
    warnings = []
    for index, structure in enumerate(model.domain.structures):
        warnings += scan.check_lung(structure.name, segments.sample_points(index))
    return warnings


def _structure_options(model: Model) -> dict[str, Any]:
    """Return the keywords which say that the labels 1, 2 and so on are the model's structures."""
    names = [structure.name for structure in model.domain.structures]
    if len(names) < 2:
        # Without `labels`, the library finds the model's lung in a segment that holds both lungs.
        return {"structure": names}
    return {"structure": names, "labels": [[label] for label in range(1, len(names) + 1)]}
