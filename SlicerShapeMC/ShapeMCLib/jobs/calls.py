"""The calls for shape models."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc import motion
from shapemc.analysis.evaluation import Evaluation
from shapemc.arrays import Floats, Ints
from shapemc.cases.correspondence import CaseRegistration, CohortOptions
from shapemc.cases.sources import Inputs
from shapemc.errors import error_context
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import as_labels, grid_of, image_from_array, labels_in_use
from shapemc.imaging.lung_labels import lung_labels
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.images import read_image
from shapemc.io.segmentations import segments_of, with_segments
from shapemc.models.model import Model
from shapemc.motion.phases import lung_reading, read_phase
from shapemc.progress import Progress, no_progress
from shapemc.workflows.build import Build, build
from shapemc.workflows.evaluate import evaluate
from shapemc.workflows.segment import segment_lungs
from shapemc.workflows.steps import parameterize, partition


def build_shape_model(inputs: Inputs, out: Path, *, transforms: bool = False, **options: Any) -> Build:
    """A build whose cohort holds its deformations outright, or none, and so no longer needs its folder."""
    result = build(inputs, out, **options)
    moves = [
        move.deformation() for move in result.cohort.deformations if transforms and isinstance(move, CaseRegistration)
    ]
    return replace(result, cohort=replace(result.cohort, deformations=moves))


def evaluate_cases(inputs: Inputs, folder: Path, **options: Any) -> tuple[Evaluation, bytes]:
    """An evaluation and its report. The cases go through a build, so that those of the last one are not done again."""
    reading = {field.name: options.pop(field.name) for field in fields(CohortOptions) if field.name in options}
    cases = build(inputs, folder / "build", method="pca", **reading)
    running = {name: reading[name] for name in ("jobs", "progress") if name in reading}
    result = evaluate(cases, folder / "evaluation", **running, **options)
    notes = tuple(f"{row.case} was left out. {row.notes}" for row in cases.quality if row.status == "skipped")
    return replace(result, notes=notes), (folder / "evaluation" / "report.html").read_bytes()


def sample_scans(seeds: dict[str, int], progress: Progress = no_progress) -> dict[str, sitk.Image]:
    scans = {}
    for done, (name, seed) in enumerate(seeds.items()):
        progress("Making synthetic CTs", done, len(seeds))
        scans[name] = chest_phantom(seed).ct
    return scans


def segments_to_mend(source: Path) -> sitk.Image:
    """A segmentation as it is, a label map with its labels named, or the lungs of a CT."""
    image = read_image(source)
    if segments_of(image):
        return image
    labels, grid = as_labels(sitk.GetArrayViewFromImage(image)), grid_of(image)
    if labels is None:
        return segment_lungs(source)
    sides = {label: side for side, group in (lung_labels(labels, grid) or {}).items() for label in group}
    names = {label: sides.get(label, f"label {label}") for label in labels_in_use(labels)}
    return with_segments(image_from_array(grid, labels), names)


def parts_and_spheres(meshes: list[Mesh], count: int, seed: int) -> tuple[Ints, list[Floats]]:
    """(points,) the part of each point, with `count` parts in each mesh, and each mesh's points on the unit sphere."""
    parts = [partition(mesh, count, seed=seed) + number * count for number, mesh in enumerate(meshes)]
    return np.concatenate(parts), [parameterize(mesh) for mesh in meshes]


KEPT_MODES = 10  # for the sliders: each is a whole field, and all of them would add some 100 MB to the scene


def build_motion_model(
    cases: Sequence[Mapping[str, Any]], out: Path, progress: Progress = no_progress, **options: Any
) -> tuple[Model, list[motion.MotionQuality]]:
    """Of a case that has "frames", the two with the largest and the smallest lungs are inhale and exhale."""
    reading, rows = lung_reading(options.get("structure"), options.get("labels"), None), []
    for case in map(dict, cases):
        if frames := case.pop("frames", None):
            litres = []
            for done, frame in enumerate(frames):
                progress(f"Finding the ends of the breath in {case['case']}", done, len(frames))
                with error_context(f"Frame {done + 1}"):
                    litres.append(read_phase(frame, None, reading).litres)
            case |= {"inhale": frames[np.argmax(litres)], "exhale": frames[np.argmin(litres)]}
        rows.append(case)
    result = motion.build(rows, out, progress=progress, **options)
    return result.model, result.quality


def predict_motion(
    model: Model, scan: Path, tumour: Path | None, **options: Any
) -> tuple[motion.Prediction, sitk.Image | None]:
    """The prediction with its strongest modes alone, and the tumour's envelope, whose margin comes from all of them."""
    prediction = motion.predict(model, scan, **options)
    envelope = None if tumour is None else prediction.envelope(tumour)
    # Measurements leave the modes in no order, so take the principal ones of the lungs' surface.
    modes = prediction.modes
    on_lungs = modes.at(prediction.lungs.points)[1].reshape(prediction.rank, -1)
    leading = np.linalg.eigh(on_lungs @ on_lungs.T)[1][:, ::-1][:, :KEPT_MODES]
    return replace(prediction, modes=modes.given(np.zeros(prediction.rank), leading)), envelope
