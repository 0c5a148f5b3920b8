"""Breathing motion: measure it in a patient, learn it from a few, and predict it in a new one.

Example:
    >>> model = shapemc.motion.build("cases.csv", "out").model
    >>> shapemc.motion.predict(model, "ct.nii.gz", tidal_volume=0.5).save("field.nrrd")
"""

from shapemc.geometry.field import DisplacementField
from shapemc.workflows.motion.build import MotionBuild, build
from shapemc.workflows.motion.predict import predict
from shapemc.workflows.motion.prediction import Prediction
from shapemc.workflows.motion.quality import MotionQuality
from shapemc.workflows.motion.register import Breath, register, register_phases
from shapemc.workflows.motion.table import MotionCase

__all__ = [
    "Breath",
    "DisplacementField",
    "MotionBuild",
    "MotionCase",
    "MotionQuality",
    "Prediction",
    "build",
    "predict",
    "register",
    "register_phases",
]
