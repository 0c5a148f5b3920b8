"""The functions that the tasks for breathing motion call. They run in a worker process, as those of `calls` do."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc import Model, motion, read_image
from shapemc.imaging.phantom import chest_phantom, positions_at_inhale
from shapemc.interop import (
    FilePath,
    Floats,
    Progress,
    error_context,
    find_phases,
    grid_of,
    image_from_array,
    no_progress,
    with_segments,
)

# The modes of a prediction that are kept for the sliders.
# Each is a whole displacement field, and all of them together would add about 100 MB to the scene.
MAX_MOTION_MODES = 10

# The synthetic patients. They were chosen so that the tutorial takes seconds, and the motion is easy to see.
SAMPLE_SPACING = 3.0  # mm
SAMPLE_4D_SEED = 11
SAMPLE_PHASES = {"phase_00": 0.0, "phase_25": 0.3, "phase_50": 0.6, "phase_75": 0.25}  # the fraction breathed out
SAMPLE_TRAINING_BREATHS = {12: 0.5, 13: 0.6, 14: 0.7}  # that fraction at exhale, by the seed of each patient
SAMPLE_NEW_PATIENT_SEED = 15
SAMPLE_TUMOUR_CENTRE = (-80.0, 40.0, -10.0)  # LPS mm at inhale, low in the right lung
SAMPLE_TUMOUR_RADIUS = 12.0  # mm
SAMPLE_TUMOUR_HU = 40
SAMPLE_POINTS = ((-55.0, 20.0, 95.0), (85.0, 40.0, -35.0))  # LPS mm at inhale: the right apex and the left base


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
    """A prediction with only its strongest modes, and the results that need all of its modes.

    Attributes:
        prediction: The prediction.
        envelope: The envelope of the tumour, if there is one.
        uncertainty: [k, j, i] the expected error in mm, at each node of the prediction's grid.
        paths: (2, n, 3) the points, if any were given, in the scan and at the other end of the breath, in LPS mm.
        path_errors: (n,) the expected error of their second position, in mm.
        warnings: What the library warned of.
    """

    prediction: motion.Prediction
    envelope: motion.Envelope | None
    uncertainty: Floats
    paths: Floats | None
    path_errors: Floats | None
    warnings: list[str]


@dataclass(frozen=True)
class SampleBreaths:
    """Synthetic patients.

    Attributes:
        phases: The 4D CT of one patient.
        tumour: That patient's tumour in the first phase.
        points: (2, 3) two points of the first phase, in LPS mm.
        training_pairs: The lung masks of other patients at inhale and exhale. They are not CTs, because the spine of a
            synthetic CT moves with its breath, which a build would remove as a shift of the patient.
        new_scan: The inhale scan of one more patient.
        new_tumour: The tumour in that scan.
    """

    phases: PhaseImages
    tumour: sitk.Image
    points: Floats
    training_pairs: list[tuple[sitk.Image, sitk.Image]]
    new_scan: sitk.Image
    new_tumour: sitk.Image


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
    model: Model | None,
    scan: Path,
    tumour: Path | None,
    points: Path | None,
    envelope_options: Mapping[str, Any],
    **options: Any,
) -> PredictedBreath:
    """Call `shapemc.motion.predict` with the `options`, and `Prediction.envelope_parts` with the `envelope_options`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        prediction = motion.predict(model, scan, **options)

    paths = None
    path_errors = None
    if points is not None:
        with error_context(points):
            paths = prediction.trajectories(points, steps=1)
        path_errors = np.sqrt(np.trace(prediction.covariances(points), axis1=1, axis2=2))
    return PredictedBreath(
        prediction=prediction.truncate(MAX_MOTION_MODES),
        envelope=None if tumour is None else prediction.envelope_parts(tumour, **envelope_options),
        uncertainty=sitk.GetArrayFromImage(prediction.uncertainty()),
        paths=paths,
        path_errors=path_errors,
        warnings=[str(warning.message) for warning in caught if warning.category is UserWarning],
    )


def sample_breaths(progress: Progress = no_progress) -> SampleBreaths:
    """Return the synthetic patients for the Motion tab."""
    stage = "Making synthetic patients"
    patient_count = len(SAMPLE_TRAINING_BREATHS) + 2
    progress(stage, 0, patient_count)
    phases = {name: _chest_with_tumour(SAMPLE_4D_SEED, exhaled) for name, exhaled in SAMPLE_PHASES.items()}
    scans = {name: scan for name, (scan, _) in phases.items()}
    _, tumour = next(iter(phases.values()))

    progress(stage, 1, patient_count)
    new_scan, new_tumour = _chest_with_tumour(SAMPLE_NEW_PATIENT_SEED, exhaled=0)

    pairs: list[tuple[sitk.Image, sitk.Image]] = []
    for seed, exhaled in SAMPLE_TRAINING_BREATHS.items():
        progress(stage, 2 + len(pairs), patient_count)
        inhale = chest_phantom(seed, SAMPLE_SPACING).labels
        exhale = chest_phantom(seed, SAMPLE_SPACING, inhale=1 - exhaled).labels
        pairs.append((inhale, exhale))
    return SampleBreaths(PhaseImages(scans, {}, ()), tumour, np.array(SAMPLE_POINTS), pairs, new_scan, new_tumour)


def _chest_with_tumour(seed: int, exhaled: float) -> tuple[sitk.Image, sitk.Image]:
    """Return a synthetic CT after this fraction of the breath is out, and the segmentation of its tumour."""
    ct = chest_phantom(seed, SAMPLE_SPACING, inhale=1 - exhaled).ct
    grid = grid_of(ct)
    offsets = positions_at_inhale(grid.points(), exhaled) - SAMPLE_TUMOUR_CENTRE
    in_tumour = np.linalg.norm(offsets, axis=-1) < SAMPLE_TUMOUR_RADIUS
    voxels = sitk.GetArrayFromImage(ct)
    voxels[in_tumour] = SAMPLE_TUMOUR_HU
    labels = with_segments(image_from_array(grid, in_tumour.astype(np.uint8)), {1: "Tumour"})
    return image_from_array(grid, voxels), labels
