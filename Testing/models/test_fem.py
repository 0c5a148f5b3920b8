from itertools import combinations

import numpy as np
import pytest

from populations import blobs, covariance, distance
from shapemc import InputError, learn
from shapemc.models import fem


def test_stiffness_gives_the_springs_energy():
    sites, moves = np.random.default_rng(0).normal(size=(2, 5, 3))
    springs = np.array(list(combinations(range(5), 2)))
    energy = 0
    for a, b in springs:
        span, change = sites[a] - sites[b], moves[a] - moves[b]
        energy += (change @ span) ** 2 / (span @ span) + fem.SHEAR * change @ change
    assert moves.ravel() @ fem.stiffness(sites, springs, 3) @ moves.ravel() == pytest.approx(energy)


@pytest.mark.parametrize("count", [4, 16])
def test_vibrations_add_to_the_sample_covariance_and_fade_with_more_cases(count):
    shapes, faces = blobs(count, 40)
    sample = np.cov(shapes.reshape(count, -1).T)
    added = covariance(learn(shapes, method="fem", faces=faces, align="none")) - sample
    assert np.linalg.eigvalsh(added).min() > -1e-6
    assert np.trace(added) == pytest.approx(np.trace(sample) * fem.ELASTICITY / count)


def test_a_mesh_in_two_pieces_generalizes_better_than_by_pca():
    shapes, faces = blobs(15)
    shapes, faces = np.hstack([shapes, shapes[::-1] + 400]), np.vstack([faces, faces + 150])
    ours, pca = (learn(shapes[:5], method=method, faces=faces, align="none") for method in ("fem", "pca"))
    assert distance(ours.project(shapes[5:]), shapes[5:]) < 0.6 * distance(pca.project(shapes[5:]), shapes[5:])


def test_a_large_grid_is_refused():
    with pytest.raises(InputError, match="method='local'"):
        learn(np.random.default_rng(0).normal(size=(2, fem.MAX_VALUES + 1)), method="fem")
