"""Virtual samples, made from the parts of shapes or from the patches of images."""

from itertools import islice, repeat

import numpy as np
import pytest
import pyvista as pv
from scipy.spatial.distance import pdist

from shapemc.models.domain import Domain, Structure
from shapemc.models.virtual_samples import DONORS, PatchSampler, partitions, virtual_samples

PAPER_IMAGE_SIZE = (160, 200)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pixel_positions(size):
    return np.indices(size).reshape(len(size), -1).T.astype(float)


# Parts of shapes


def test_each_part_has_the_values_of_one_of_a_few_donors(rng):
    # Each value is 400 × its case + its row, so it shows where it came from.
    offsets = np.arange(20 * 200 * 2, dtype=float).reshape(20, 200, 2)
    parts = np.arange(200) // 25
    batch = next(virtual_samples(offsets, repeat(parts), 0.3, rng))
    source_cases, source_rows = np.divmod(batch.values, 400)
    assert len(np.unique(batch.rows)) == 0.3 * 400
    assert (source_rows == batch.rows).all()
    assert max(len(np.unique(cases)) for cases in source_cases) == DONORS
    for part in range(8):
        in_part = parts[batch.rows // 2] == part
        assert (np.ptp(source_cases[:, in_part], axis=1) == 0).all()


def test_the_parts_of_the_domain_are_used_for_every_batch(rng):
    first, second = islice(partitions(Domain(parts=np.array([7, -1, 7, 30])), np.eye(4), 10, rng), 2)
    assert first.tolist() == second.tolist() == [1, 0, 1, 2]


@pytest.mark.parametrize("has_faces", [True, False])
def test_random_parts_differ_from_batch_to_batch(has_faces, rng):
    sphere = pv.Icosphere(nsub=2)
    domain = Domain(faces=sphere.regular_faces) if has_faces else Domain()
    first, second = islice(partitions(domain, np.array(sphere.points), 6, rng), 2)
    assert set(first) == set(second) == set(range(6))
    assert len(set(zip(first, second, strict=True))) > 6


def test_structures_that_touch_share_their_parts(rng):
    sphere = pv.Icosphere(nsub=3)
    count = sphere.n_points
    domain = Domain(
        faces=np.vstack([sphere.regular_faces, sphere.regular_faces + count]),
        structures=(Structure("inner", 0, count), Structure("outer", count, 2 * count)),
    )
    parts = next(partitions(domain, np.vstack([sphere.points, 1.01 * sphere.points]), 10, rng))
    assert np.mean(parts[:count] == parts[count:]) > 0.9


# Patches of images


def test_an_image_of_the_papers_size_gets_the_papers_patches():
    patches = PatchSampler.for_domain(Domain(positions=pixel_positions(PAPER_IMAGE_SIZE)), 0.3)
    assert patches.width == 9
    assert patches.min_distance == 15
    assert patches.radius == pytest.approx(np.hypot(*PAPER_IMAGE_SIZE) / 3, rel=1e-3)
    assert 0.3 <= patches.coverage < 0.33


@pytest.mark.parametrize("size", [PAPER_IMAGE_SIZE, (50, 50, 50)])
@pytest.mark.parametrize("sparsity", [0.05, 0.3])
def test_patches_do_not_touch_and_cover_the_stated_fraction(size, sparsity, rng):
    positions = pixel_positions(size)
    patches = PatchSampler.for_domain(Domain(positions=positions), sparsity)
    assert pdist(patches.random_corners(rng), "chebyshev").min() >= patches.min_distance > patches.width
    assert patches.coverage == pytest.approx(sparsity, rel=0.3)
    batches = patches.virtual_samples(np.zeros((2, len(positions), 1), np.float32), rng)
    observed_fractions = [len(np.unique(batch.rows)) / len(positions) for batch in islice(batches, 20)]
    assert np.mean(observed_fractions) == pytest.approx(patches.coverage, rel=0.1)


def test_a_virtual_image_has_one_case_inside_a_disc_and_another_outside(rng):
    positions = pixel_positions(PAPER_IMAGE_SIZE)
    patches = PatchSampler.for_domain(Domain(positions=positions), 0.3)
    case_numbers = np.broadcast_to(np.arange(20.0)[:, None, None], (20, len(positions), 1))
    batch = next(patches.virtual_samples(case_numbers, rng))
    observed_positions = positions[batch.rows]
    mixed_samples = [values for values in batch.values if len(np.unique(values)) > 1]
    assert len(mixed_samples) > 20
    patch_diagonal = 13
    for values in mixed_samples:
        diameters = [pdist(observed_positions[values == case][::40]).max() for case in np.unique(values)]
        assert len(diameters) == 2
        assert min(diameters) < 2 * patches.radius + patch_diagonal
