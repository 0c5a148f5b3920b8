"""Phantoms whose breathing motion is known exactly, and a small motion model that is built from them."""

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of
from shapemc.imaging.phantom import chest_phantom, positions_at_inhale

VOXEL_SIZE = 4  # mm


class BreathingPhantom:
    """Both phases of one phantom, and its true motion. `depth` is the fraction of a full breath between the phases.

    Attributes:
        inhale, exhale: the two phases, each with a `ct` and its `labels`.
        at_inhale, at_exhale: (400, 3) corresponding points all over the lungs, in LPS mm.
        to_inhale: the true field from exhale to inhale.
    """

    def __init__(self, seed, depth):
        self.inhale = chest_phantom(seed, VOXEL_SIZE)
        self.exhale = chest_phantom(seed, VOXEL_SIZE, inhale=1 - depth)
        in_lungs = sitk.GetArrayFromImage(self.exhale.labels) > 0
        lung_points = grid_of(self.exhale.labels).points()[in_lungs]
        self.at_exhale = np.random.default_rng(0).permutation(lung_points)[:400]
        self.at_inhale = positions_at_inhale(self.at_exhale, depth)
        self.to_inhale = DisplacementField.from_map(
            lambda points: positions_at_inhale(points, depth), grid_of(self.inhale.ct)
        )

    @property
    def inhale_litres(self):
        return lung_litres(self.inhale.labels)

    @property
    def tidal_litres(self):
        return lung_litres(self.inhale.labels) - lung_litres(self.exhale.labels)

    @property
    def mean_motion(self):
        """The mean displacement of the points, in mm."""
        return np.linalg.norm(self.at_inhale - self.at_exhale, axis=1).mean()

    def error(self, to_exhale):
        """Return the mean error in mm of a field from inhale to exhale."""
        return np.linalg.norm(to_exhale(self.at_inhale) - self.at_exhale, axis=1).mean()

    def inverse_error(self, to_inhale):
        """Return the mean error in mm of a field from exhale to inhale."""
        return np.linalg.norm(to_inhale(self.at_exhale) - self.at_inhale, axis=1).mean()


def lung_litres(labels):
    return np.count_nonzero(sitk.GetArrayFromImage(labels)) * VOXEL_SIZE**3 / 1e6


@pytest.fixture(scope="session")
def training_patients():
    return [BreathingPhantom(seed, depth) for seed, depth in enumerate([0.45, 0.6, 0.75])]


@pytest.fixture(scope="session")
def patient():
    """A patient who is new to the model, and who breathes more deeply than the training patients."""
    return BreathingPhantom(seed=3, depth=0.95)


@pytest.fixture(scope="session")
def motion_build(training_patients, tmp_path_factory):
    """A build from one case of each kind: masks with landmarks, a supplied field, and masks alone.

    The phantoms are not shifted, but their apex moves by a millimetre or two, which would be removed as a shift.
    """
    a, b, c = training_patients
    cases = [
        {"case": "a", "inhale": a.inhale.labels, "exhale": a.exhale.labels, "landmarks": (a.at_inhale, a.at_exhale)},
        {"case": "b", "mask": b.inhale.labels, "inverse_field": b.to_inhale},
        {"case": "c", "inhale": c.inhale.labels, "exhale": c.exhale.labels},
    ]
    return shapemc.motion.build(cases, tmp_path_factory.mktemp("motion"), spacing=12, rank=25, keep_shift=True)
