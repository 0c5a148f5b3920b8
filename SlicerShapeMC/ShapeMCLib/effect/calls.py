"""The effect's library calls. They run in a worker process, so their arguments and values must be picklable."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

import shapemc
from shapemc import Correction, Fit, InputError, Mesh, Model, NextSlice
from shapemc.interop import Progress, contour, grid_of, no_progress
from ShapeMCLib.effect.scan_checks import ScanSample
from ShapeMCLib.effect.voxels import CroppedMask, SegmentVoxels

# The user is told if more than this share of the paint lies this far outside the box around the fitted surface.
MAX_UNUSED_SHARE = 0.03  # as for the library's own note on a drawing that the model cannot follow
UNUSED_DISTANCE = 0.05  # of the box's diagonal; chosen by eye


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


@dataclass(frozen=True)
class Search:
    """The result of a search for faults.

    Attributes:
        correction: The regions, on the grid of the segments.
        surfaces: For each region, the surface around the voxels that it would change, in LPS mm.
        warnings: Sentences for the user.
    """

    correction: Correction
    surfaces: list[Mesh]
    warnings: list[str]


def complete(model: Model, painted: SegmentVoxels, scan: ScanSample) -> Completion:
    """Fit the model through painted slices. A refusal is a result too, because the next stroke may remove its cause.

    The fit does not start from the last one. So it depends only on what is painted, and not on the order of the strokes
    or on those that were undone.
    """
    try:
        warnings = _check_against_scan(model, painted, scan)
        image = painted.image()
        # `allow_unusual` concerns only solid segments, and those are refused below.
        fit = shapemc.fit(model, image, reference=image, allow_unusual=True, **_structure_options(model))
    except InputError as error:
        return Completion(warnings=(str(error),))
    if not fit.is_drawn:
        reason = "The segment is solid, so there are no slices to complete. Paint single slices, or use Find faults."
        return Completion(warnings=(reason,))
    warnings += fit.notes or _check_unused_paint(fit, painted)
    return Completion(fit, fit.next_slice, tuple(warnings))


def find_faults(
    model: Model,
    segments: SegmentVoxels,
    scan: ScanSample,
    ct: Path | None,
    allow_unusual: bool,
    progress: Progress = no_progress,
) -> Search:
    """Search the segments for dents and leaks."""
    warnings = _check_against_scan(model, segments, scan)
    options = _structure_options(model)
    image = segments.image()
    correction = shapemc.correct(model, image, ct=ct, allow_unusual=allow_unusual, progress=progress, **options)
    labels = correction.region_labels()
    surfaces = [] if labels is None else [_surface_of(labels, region.number) for region in correction.regions]
    return Search(correction, surfaces, [*warnings, *correction.notes])


def _surface_of(labels: sitk.Image, label: int) -> Mesh:
    """Return the closed surface around the voxels of one label. It is not smoothed, so it keeps thin parts."""
    mask = CroppedMask.of_label(sitk.GetArrayViewFromImage(labels), label, np.zeros(3, int))
    padded = np.pad(mask.inside, 1).astype(np.float32)
    return contour(padded, grid_of(labels).subgrid(mask.start[::-1] - 1.0, padded.shape[::-1]))


def _check_against_scan(model: Model, segments: SegmentVoxels, scan: ScanSample) -> list[str]:
    warnings = []
    for index, structure in enumerate(model.domain.structures):
        warnings += scan.check_lung(structure.name, segments.sample_points(index))
    return warnings


def _check_unused_paint(fit: Fit, painted: SegmentVoxels) -> list[str]:
    """Return a warning if the fit has ignored a part of the paint, which the library took for the other lung."""
    lower = fit.surface.points.min(axis=0)
    upper = fit.surface.points.max(axis=0)
    points = np.concatenate([painted.sample_points(index) for index in range(len(painted.masks))])
    distances = np.linalg.norm(points - points.clip(lower, upper), axis=1)
    if np.mean(distances > UNUSED_DISTANCE * np.linalg.norm(upper - lower)) <= MAX_UNUSED_SHARE:
        return []
    return ["Some paint lies far outside the preview. Apply keeps it in the segment, so erase it if it is wrong."]


def _structure_options(model: Model) -> dict[str, Any]:
    """Return the keywords which say that the labels 1, 2 and so on are the model's structures."""
    names = [structure.name for structure in model.domain.structures]
    if len(names) < 2:
        # Without `labels`, the library finds the model's lung in a segment that holds both lungs.
        return {"structure": names}
    return {"structure": names, "labels": [[label] for label in range(1, len(names) + 1)]}
