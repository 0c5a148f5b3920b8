import numpy as np
import pytest

import shapemc
from dents import ball, surface, voxels, wall_ball
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.phantom import chest_phantom


@pytest.fixture(scope="session")
def phantoms():
    return [chest_phantom(seed, 3) for seed in range(6)]


@pytest.fixture(scope="session")
def cohort(phantoms):
    return shapemc.correspond([phantom.labels for phantom in phantoms[:5]], labels=[1], structure="right-lung")


@pytest.fixture(scope="session")
def model(cohort):
    return shapemc.learn(cohort)


@pytest.fixture(scope="session")
def healthy(phantoms):
    return phantoms[5].labels


@pytest.fixture(scope="session")
def truth(healthy):
    return surface(healthy)


@pytest.fixture(scope="session")
def faulty(healthy):
    """A dent in the chest wall, and a leak below the diaphragm."""
    labels = voxels(healthy)
    _, j, i = np.argwhere(labels == 1).mean(axis=0).astype(int)
    leak = ball(labels, (np.argmax(labels[:, j, i] == 1) - 3, j, i), 7) & (labels == 0)
    labels[wall_ball(labels)] = 0
    labels[leak] = 1
    return image_from_array(grid_of(healthy), labels)


@pytest.fixture(scope="session")
def corrected(model, faulty):
    return shapemc.correct(model, faulty)
