"""Breathing motion: measure it in one patient, learn it from a few patients, and predict it in a new one.

- `register` and `register_phases` measure the motion between the phases of one patient.
- `measure` does so too, and follows a tumour or points through the phases.
- `build` learns a motion model from the breaths of several patients.
- `predict` applies that model, or a physical prior alone, to one scan of a new patient.
- `write_registration` and `write_prediction` do what the commands `shapemc motion register` and `predict` do.

A field moves the point x to x + u(x), in LPS mm. docs/reference/coordinates.md explains the directions, and
docs/methods/motion.md explains the methods.

Example:
    >>> model = shapemc.motion.build("cases.csv", "motion_out", spacing=16).model
    >>> shapemc.motion.predict(model, "inhale.nii.gz", tidal_volume=0.5).save("field.nrrd")
"""

from shapemc.geometry.field import DisplacementField
from shapemc.motion.building import MotionBuild, MotionQuality, build
from shapemc.motion.cases import MotionCase
from shapemc.motion.envelope import Envelope
from shapemc.motion.measured_motion import MeasuredMotion, measure, write_registration
from shapemc.motion.measuring import Breath, register, register_phases
from shapemc.motion.predicting import predict
from shapemc.motion.prediction import Prediction
from shapemc.motion.prediction_files import write_prediction
from shapemc.motion.tracking import TumourMotion

__all__ = [
    "Breath",
    "DisplacementField",
    "Envelope",
    "MeasuredMotion",
    "MotionBuild",
    "MotionCase",
    "MotionQuality",
    "Prediction",
    "TumourMotion",
    "build",
    "measure",
    "predict",
    "register",
    "register_phases",
    "write_prediction",
    "write_registration",
]
