"""FEM-PCA: the sample covariance plus elastic vibrations."""

from itertools import combinations

import numpy as np
import pytest

from populations import blobs, covariance, projection_error
from shapemc import InputError, learn
from shapemc.models import fem


def test_the_stiffness_matrix_gives_the_energy_of_the_springs():
    sites, displacements = np.random.default_rng(0).normal(size=(2, 5, 3))
    springs = np.array(list(combinations(range(5), 2)))
    energy = 0
    for first, second in springs:
        spring = sites[first] - sites[second]
        difference = displacements[first] - displacements[second]
        squared_stretch = (difference @ spring) ** 2 / (spring @ spring)
        energy += squared_stretch + fem.SHEAR_STIFFNESS * difference @ difference
    assert displacements.ravel() @ fem.stiffness(sites, springs, 3) @ displacements.ravel() == pytest.approx(energy)


@pytest.mark.parametrize("count", [4, 16])
def test_vibrations_are_added_to_the_sample_covariance_in_proportion_to_one_over_the_cases(count):
    shapes, faces = blobs(count, 40)
    sample_covariance = np.cov(shapes.reshape(count, -1).T)
    added_covariance = covariance(learn(shapes, method="fem", faces=faces, align="none")) - sample_covariance
    assert np.linalg.eigvalsh(added_covariance).min() > -1e-6
    assert np.trace(added_covariance) == pytest.approx(np.trace(sample_covariance) * fem.ELASTICITY / count)


def test_fem_generalizes_better_than_pca_on_a_mesh_of_two_pieces():
    piece, piece_faces = blobs(15)
    shapes = np.hstack([piece, piece[::-1] + 400])
    faces = np.vstack([piece_faces, piece_faces + piece.shape[1]])
    fem_model = learn(shapes[:5], method="fem", faces=faces, align="none")
    pca_model = learn(shapes[:5], method="pca", faces=faces, align="none")
    assert projection_error(fem_model, shapes[5:]) < 0.6 * projection_error(pca_model, shapes[5:])


def test_too_many_values_are_refused():
    with pytest.raises(InputError, match="method='local'"):
        learn(np.random.default_rng(0).normal(size=(2, fem.MAX_VALUES + 1)), method="fem")
