import numpy as np
import pytest

from shapemc.arrays import unit_vectors
from shapemc.geometry.partition import equal_area_cells, randomly_rotated_cells, zone_sizes


@pytest.fixture(scope="module")
def directions():
    return unit_vectors(np.random.default_rng(0).standard_normal((200_000, 3)))


def test_zones_match_leopardis_own_code():
    eqsp = pytest.importorskip("eqsp")
    for count in range(1, 400):
        sizes = np.ravel(eqsp.eq_caps(2, count)[1]).tolist()
        assert zone_sizes(count).tolist() in (sizes, sizes[::-1])  # an odd cell at the equator may go either way


@pytest.mark.parametrize("count", [2, 3, 10, 34])
def test_zone_borders_match_leopardis_own_code(directions, count):
    eqsp = pytest.importorskip("eqsp")
    borders, sizes = eqsp.eq_caps(2, count)
    zone_of_cell = np.repeat(np.arange(len(sizes)), np.asarray(sizes, dtype=int))
    assert np.array_equal(zone_of_cell[equal_area_cells(directions, count)], np.searchsorted(borders, np.arccos(directions[:, 2])))


@pytest.mark.parametrize("count", [1, 2, 3, 10, 33])
def test_cells_have_equal_areas(directions, count):
    shares = np.bincount(randomly_rotated_cells(directions, count, seed=1)) / len(directions)
    assert shares == pytest.approx(np.full(count, 1 / count), rel=0.05)


def test_the_poles_lie_in_the_caps():
    assert equal_area_cells(np.array([[0.0, 0, 1], [0, 0, -1]]), 10).tolist() == [0, 9]


def test_the_seed_turns_the_cells_uniformly():
    landed = [randomly_rotated_cells(np.array([[0.0, 0, 1]]), 10, seed)[0] for seed in range(1000)]
    assert np.bincount(landed) == pytest.approx(np.full(10, 100), abs=35)
