"""A model of five phantom right lungs, and a sixth phantom with and without faults."""

import numpy as np
import pytest

import shapemc
from dents import ball, chest_wall_tumour, right_lung_centre, right_lung_surface, voxels
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.phantom import chest_phantom


@pytest.fixture(scope="session")
def phantoms():
    """Six chest phantoms with 3 mm voxels. The last one is never used for training."""
    return [chest_phantom(seed, 3) for seed in range(6)]


@pytest.fixture(scope="session")
def cohort(phantoms):
    return shapemc.correspond([phantom.labels for phantom in phantoms[:5]], labels=[1], structure="right-lung")


@pytest.fixture(scope="session")
def model(cohort):
    return shapemc.learn(cohort)


@pytest.fixture(scope="session")
def healthy(phantoms):
    """The label map of the test phantom: 1 is the right lung, and 2 the left lung."""
    return phantoms[5].labels


@pytest.fixture(scope="session")
def true_surface(healthy):
    return right_lung_surface(healthy)


@pytest.fixture(scope="session")
def faulty(healthy):
    """The test phantom with a dent in the chest wall, and a leak below the diaphragm."""
    labels = voxels(healthy)
    _, j, i = right_lung_centre(labels)
    diaphragm = np.argmax(labels[:, j, i] == 1)
    leak = ball(labels, (diaphragm - 3, j, i), 7) & (labels == 0)
    labels[chest_wall_tumour(labels)] = 0
    labels[leak] = 1
    return image_from_array(grid_of(healthy), labels)


@pytest.fixture(scope="session")
def corrected(model, faulty):
    return shapemc.correct(model, faulty)
