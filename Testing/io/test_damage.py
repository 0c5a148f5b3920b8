"""Every reader that we wrote answers damaged input with a result or with our own error."""

import json
from contextlib import suppress

import numpy as np
import pytest

import shapemc
from beans import bean
from shapemc.io.points import read_points, write_points
from shapemc.io.shapeworks import read_project
from shapemc.io.tables import read_table

TEXTS = {
    "a.fcsv": "# CoordinateSystem = 0\nid,1,2,3,0,0,0,1,1,1,0,F,,\nid,4,5,6,0,0,0,1,1,1,0,G,,\n",
    "a.asf": "# points\n2\n0 4 0.1 0.2 0 0 1\n0 4 0.3 0.4 1 0 1\nhost.jpg\n",
    "table.tsv": "case\tage\na\t1\nb\t2\n",
    "a.swproj": json.dumps({"data": [{"name": "a", "local_particles_1": "a.particles"}]}),
}
READERS = {
    **dict.fromkeys(["a.csv", "a.mrk.json", "a.particles", "a.fcsv", "a.asf"], read_points),
    "table.tsv": lambda path: read_table(path, "case"),
    "a.swproj": read_project,
    "a.shapemc": shapemc.load,
}


@pytest.fixture
def folder(tmp_path):
    mesh = bean(0, 0)
    for name, reader in READERS.items():
        if name in TEXTS:
            (tmp_path / name).write_text(TEXTS[name])
        elif reader is read_points:
            write_points(mesh.points, tmp_path / name)
    shapemc.learn([bean(seed, 0).points for seed in range(3)], method="pca").save(tmp_path / "a.shapemc")
    return tmp_path


@pytest.mark.parametrize("name", READERS)
def test_random_damage_never_escapes_as_another_error(folder, name):
    path, random = folder / name, np.random.default_rng(0)
    clean, refused = path.read_bytes(), 0
    READERS[name](path)
    for _ in range(80):
        start = random.integers(len(clean))
        junk = [b"", random.bytes(3), b"9" * 12, b",", b"\n", b'"', b"-"][random.integers(7)]
        path.write_bytes(clean[:start] + junk + clean[start + random.choice([0, 1, 3, 40, len(clean)]) :])
        refused += 1
        with suppress(shapemc.InputError):
            READERS[name](path)
            refused -= 1
    assert refused > 10
