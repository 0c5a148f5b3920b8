from dataclasses import dataclass

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of
from shapemc.imaging.phantom import Phantom, _breathed_in, chest_phantom


@dataclass
class Patient:
    """A phantom's breath, with the true places of points all over its lungs."""

    inhale: Phantom
    exhale: Phantom
    depth: float

    def __post_init__(self):
        inside = grid_of(self.exhale.labels).points()[sitk.GetArrayFromImage(self.exhale.labels) > 0]
        self.at_exhale = np.random.default_rng(0).permutation(inside)[:400]
        self.at_inhale = _breathed_in(self.at_exhale, self.depth)
        self.to_inhale = DisplacementField.from_map(lambda at: _breathed_in(at, self.depth), grid_of(self.inhale.ct))

    def error(self, field):
        return np.linalg.norm(field(self.at_inhale) - self.at_exhale, axis=1).mean()


@pytest.fixture(scope="session")
def patients():
    """The last is new to the model, and breathes more deeply than the others."""
    depths = enumerate([0.45, 0.6, 0.75, 0.95])
    return [Patient(chest_phantom(i, 4), chest_phantom(i, 4, inhale=1 - depth), depth) for i, depth in depths]


@pytest.fixture(scope="session")
def patient(patients):
    return patients[-1]


@pytest.fixture(scope="session")
def built(patients, tmp_path_factory):
    """From one case of each kind: masks with landmarks, a field, and masks alone."""
    a, b, c, _ = patients
    folder = tmp_path_factory.mktemp("motion")
    cases = [
        {"case": "a", "inhale": a.inhale.labels, "exhale": a.exhale.labels, "landmarks": (a.at_inhale, a.at_exhale)},
        {"case": "b", "mask": b.inhale.labels, "inverse_field": b.to_inhale},
        {"case": "c", "inhale": c.inhale.labels, "exhale": c.exhale.labels},
    ]
    return shapemc.motion.build(cases, folder, spacing=12, rank=25)
