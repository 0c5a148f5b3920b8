"""Breathing motion: measure it in a patient, learn it from a few, and predict it in a new one.

Example:
    >>> model = shapemc.motion.build("cases.csv", "out").model
    >>> shapemc.motion.predict(model, "ct.nii.gz", tidal_volume=0.5).save("field.nrrd")
"""

from shapemc.geometry.field import DisplacementField
from shapemc.motion.building import MotionBuild, MotionQuality, build
from shapemc.motion.cases import MotionCase
from shapemc.motion.measuring import Breath, register, register_phases
from shapemc.motion.predicting import predict
from shapemc.motion.prediction import Prediction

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
