"""The functions that the tasks for breathing motion call. They run in a worker process, as those of `calls` do."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from shapemc import Model, motion, read_image
from shapemc.interop import FilePath, Progress, error_context, find_phases, no_progress

# The modes of a prediction that are kept for the sliders.
# Each is a whole displacement field, and all of them together would add about 100 MB to the scene.
MAX_MOTION_MODES = 10


@dataclass(frozen=True)
class PhaseImages:
    """The phases of a 4D CT.

    Attributes:
        images: The image of each phase by its name, in the order of time.
        dicom_files: The files of each phase by its name. It is empty if the phases are not DICOM series.
        notes: Sentences for the user on what was left out.
    """

    images: dict[str, sitk.Image]
    dicom_files: dict[str, list[Path]]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class PredictedBreath:
    """A prediction with only its strongest modes, the envelope from all of its modes, and the library's warnings."""

    prediction: motion.Prediction
    envelope: motion.Envelope | None
    warnings: list[str]


def read_4d_ct(path: FilePath, progress: Progress = no_progress) -> PhaseImages:
    """Read a DICOM folder with all phases, a 4D file, or a folder with a file for each phase."""
    progress("Finding the phases", 0, 0)
    phases = find_phases(path)
    images = {}
    for done_count, name in enumerate(phases.names):
        progress("Reading the phases", done_count, len(phases.names))
        with error_context(phases.label(name)):
            images[name] = read_image(phases.read(name))
    dicom_files = {name: phases.paths(name) for name in phases.names} if phases.are_dicom_series else {}
    return PhaseImages(images, dicom_files, phases.notes)


def build_motion_model(
    cases: Sequence[Mapping[str, Any]], out: Path, **options: Any
) -> tuple[Model, list[motion.MotionQuality]]:
    """Return the model and the quality table of `shapemc.motion.build`. Slicer does not need the large cohort."""
    result = motion.build(cases, out, **options)
    return result.model, result.quality


def predict_motion(
    model: Model | None, scan: Path, tumour: Path | None, envelope_options: Mapping[str, Any], **options: Any
) -> PredictedBreath:
    """Call `shapemc.motion.predict` with the `options`, and `Prediction.envelope_parts` with the `envelope_options`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        prediction = motion.predict(model, scan, **options)
    envelope = None if tumour is None else prediction.envelope_parts(tumour, **envelope_options)
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return PredictedBreath(prediction.truncate(MAX_MOTION_MODES), envelope, messages)
