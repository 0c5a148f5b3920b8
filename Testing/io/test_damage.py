"""Every reader of points, meshes and models either reads a damaged file or raises InputError."""

import json
import shutil

import numpy as np
import pytest
from vtkmodules.vtkIOLegacy import vtkPolyDataWriter

import shapemc
from beans import bean, polydata
from shapemc.io import vtk_process
from shapemc.io.meshes import read_mesh, write_mesh
from shapemc.io.points import read_points, write_points
from shapemc.io.shapeworks import read_project
from shapemc.io.tables import read_table

TEXTS = {
    "a.fcsv": "# CoordinateSystem = 0\nid,1,2,3,0,0,0,1,1,1,0,F,,\nid,4,5,6,0,0,0,1,1,1,0,G,,\n",
    "a.asf": "# points\n2\n0 4 0.1 0.2 0 0 1\n0 4 0.3 0.4 1 0 1\nhost.jpg\n",
    "a.tps": "LM=3\n1.5 2\n3 4.5\n5 7\nID=a\nSCALE=0.5\n",
    "a.json": json.dumps([{"id": "A", "coordinates": [1.5, 2, 3]}, {"id": "B", "coordinates": [4, 5, 6]}]),
    "table.tsv": "case\tage\na\t1\nb\t2\n",
    "a.swproj": json.dumps({"data": [{"name": "a", "local_particles_1": "a.particles"}]}),
}
READERS = {
    **dict.fromkeys(["a.csv", "a.mrk.json", "a.particles", "a.fcsv", "a.asf", "a.tps", "a.json"], read_points),
    "table.tsv": lambda path: read_table(path, "case"),
    "a.swproj": read_project,
    "a.shapemc": shapemc.load,
    **dict.fromkeys(["a.ply", "text.ply", "a.vtk", "text.vtk", "old.vtk", "strips.vtk", "a.stl", "a.obj"], read_mesh),
}


@pytest.fixture(scope="module", autouse=True)
def stop_child_afterwards():
    """Keep the other tests from using a child process that has read damaged files."""
    yield
    vtk_process._stop_child()


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copies")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A folder with an undamaged file of each name in READERS."""
    tmp_path = tmp_path_factory.mktemp("originals")
    mesh = bean(0, 0)
    for name, reader in READERS.items():
        if name in TEXTS:
            (tmp_path / name).write_text(TEXTS[name])
        elif reader is read_points:
            write_points(mesh.points, tmp_path / name)
        elif reader is read_mesh:
            write_mesh(mesh, tmp_path / name)
    for name in ("text.ply", "text.vtk"):
        polydata(mesh).save(tmp_path / name, binary=False)
    polydata(mesh).strip().save(tmp_path / "strips.vtk")
    writer = vtkPolyDataWriter(file_name=str(tmp_path / "old.vtk"), file_version=42, input_data=polydata(mesh))
    writer.SetFileTypeToBinary()
    writer.Write()
    shapemc.learn([bean(seed, 0).points for seed in range(3)], method="pca").save(tmp_path / "a.shapemc")
    return tmp_path


def damage(content, random):
    """Return the content with a random stretch of it replaced by other bytes, or removed."""
    start = random.integers(len(content))
    replacements = [b"", random.bytes(3), b"9" * 12, b",", b"\n", b'"', b"-"]
    replacement = replacements[random.integers(len(replacements))]
    removed_length = random.choice([0, 1, 3, 40, len(content)])
    return content[:start] + replacement + content[start + removed_length :]


@pytest.mark.parametrize("name", READERS)
def test_random_damage_raises_no_exception_other_than_input_error(folder, name, monkeypatch):
    # Starting a new child process after each refusal would take most of the time. One that crashes is still replaced.
    monkeypatch.setattr(vtk_process, "ANSWERS_THAT_KEEP_CHILD", (vtk_process.CONVERTED, vtk_process.FAILED))
    path = folder / name
    read = READERS[name]
    read(path)
    content = path.read_bytes()
    random = np.random.default_rng(0)
    refusal_count = 0
    trial_count = 40 if path.suffix in (".ply", ".vtk") else 80  # Each crash of VTK's readers costs a new process.
    for _ in range(trial_count):
        path.write_bytes(damage(content, random))
        try:
            read(path)
        except shapemc.InputError:
            refusal_count += 1
    assert refusal_count > 10
