"""The calls for breathing motion."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc import motion
from shapemc.errors import error_context
from shapemc.models.model import Model
from shapemc.motion.phases import lung_reading, read_phase
from shapemc.progress import Progress, no_progress

KEPT_MODES = 10  # for the sliders: each is a whole field, and all of them would add some 100 MB to the scene


def built(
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


def predicted(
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
