from itertools import islice, repeat

import numpy as np
import pyvista as pv

from shapemc.models.domain import Domain, Structure
from shapemc.models.pimc import DONORS, partitions, virtual_samples


def test_each_part_shows_the_values_of_one_of_a_few_donors():
    offsets = np.arange(20 * 200 * 2, dtype=float).reshape(20, 200, 2)  # a value tells its case and its row
    parts = np.arange(200) // 25
    batch = next(virtual_samples(offsets, repeat(parts), 0.3, np.random.default_rng(0)))
    cases, rows = np.divmod(batch.values, 400)
    assert len(np.unique(batch.rows)) == 0.3 * 400
    assert (rows == batch.rows).all()
    assert max(len(np.unique(donors)) for donors in cases) == DONORS
    for part in range(8):
        assert (np.ptp(cases[:, parts[batch.rows // 2] == part], axis=1) == 0).all()


def test_given_parts_are_the_partition():
    drawn = partitions(Domain(parts=np.array([7, -1, 7, 30])), np.eye(4), 10, np.random.default_rng(0))
    assert [parts.tolist() for parts in islice(drawn, 2)] == [[1, 0, 1, 2]] * 2


def test_parts_move_from_batch_to_batch():
    ball = pv.Icosphere(nsub=2)
    for domain in (Domain(faces=ball.regular_faces), Domain()):
        first, second = islice(partitions(domain, np.array(ball.points), 6, np.random.default_rng(0)), 2)
        assert set(first) == set(second) == set(range(6))
        assert len(set(zip(first, second, strict=True))) > 6


def test_structures_that_touch_share_their_parts():
    ball = pv.Icosphere(nsub=3)
    count, faces = ball.n_points, ball.regular_faces
    shells = (Structure("inner", 0, count), Structure("outer", count, 2 * count))
    domain = Domain(faces=np.vstack([faces, faces + count]), structures=shells)
    parts = next(partitions(domain, np.vstack([ball.points, 1.01 * ball.points]), 10, np.random.default_rng(0)))
    assert np.mean(parts[:count] == parts[count:]) > 0.9
