import numpy as np
import pytest
from scipy.spatial.distance import pdist

import shapemc
from shapemc.models.domain import Domain
from shapemc.models.pimc import Patches


def pixels(*size):
    return np.indices(size).reshape(len(size), -1).T.astype(float)


def test_the_papers_image_gets_the_papers_patches():
    patches = Patches.of(Domain(positions=pixels(160, 200)), 0.3)
    assert (patches.width, patches.least_gap) == (9, 15)
    assert patches.radius == pytest.approx(np.hypot(160, 200) / 3, rel=1e-3)
    assert 0.3 <= patches.coverage < 0.33


@pytest.mark.parametrize("size", [(160, 200), (50, 50, 50)])
@pytest.mark.parametrize("sparsity", [0.05, 0.3])
def test_patches_are_detached_and_cover_what_they_say(size, sparsity):
    positions, rng = pixels(*size), np.random.default_rng(0)
    patches = Patches.of(Domain(positions=positions), sparsity)
    assert pdist(patches.corners(rng), "chebyshev").min() >= patches.least_gap > patches.width
    assert patches.coverage == pytest.approx(sparsity, rel=0.3)
    batches = patches.virtual_samples(np.zeros((2, len(positions), 1), np.float32), rng)
    shares = [len(np.unique(next(batches).rows)) / len(positions) for _ in range(20)]
    assert np.mean(shares) == pytest.approx(patches.coverage, rel=0.1)


def test_a_virtual_sample_is_one_case_within_a_disc_and_another_outside():
    positions = pixels(160, 200)
    patches = Patches.of(Domain(positions=positions), 0.3)
    numbers = np.broadcast_to(np.arange(20.0)[:, None, None], (20, len(positions), 1))
    batch = next(patches.virtual_samples(numbers, np.random.default_rng(0)))
    mixed = [values for values in batch.values if len(np.unique(values)) > 1]
    assert len(mixed) > 20
    for values in mixed:
        widths = [pdist(positions[batch.rows][values == case][::40]).max() for case in np.unique(values)]
        assert len(widths) == 2
        assert min(widths) < 2 * patches.radius + 13


@pytest.mark.parametrize("method", ["pimc", "local"])
@pytest.mark.parametrize("size", [(30, 30), (12, 12, 12)])
def test_appearance_models_combine_what_different_images_show(method, size):
    positions, rng = pixels(*size), np.random.default_rng(0)
    centres = rng.uniform(0, size[0], (15, 1, len(size)))
    images = rng.standard_normal((15, 15)) @ np.exp(-((positions - centres) ** 2).sum(axis=2) / (0.05 * size[0] ** 2))

    def error(**options):
        model = shapemc.learn(images[:4], positions=positions, **options)
        return np.abs(model.project(images[4:, :, None])[..., 0] - images[4:]).mean()

    assert error(method=method, rank=20) < 0.75 * error(method="pca")
