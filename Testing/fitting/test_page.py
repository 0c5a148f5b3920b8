import shlex

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk

import shapemc
from dents import voxels, wrong
from shapemc.cli.main import main
from shapemc.io.points import write_points
from test_manual import ROOT, examples

EXAMPLES = examples(ROOT / "docs/correction.md")


@pytest.fixture
def folder(model, faulty, healthy, tmp_path, monkeypatch):
    """The working folder, with the files that docs/correction.md names."""
    monkeypatch.chdir(tmp_path)
    model.save("lung.shapemc")
    sitk.WriteImage(faulty, "faulty.seg.nrrd")
    sitk.WriteImage(healthy[:, :, 45:], "short_scan.nrrd")
    return tmp_path


def test_the_commands_of_the_page_run(folder, truth, corrected, capsys):
    apex = truth.points[[truth.points[:, 2].argmax()]]
    write_points(apex, "picked.mrk.json")
    write_points(apex + 8, "moved.mrk.json")
    for line in next(code for kind, code in EXAMPLES if kind == "sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    assert wrong(sitk.ReadImage("corrected.seg.nrrd"), corrected.labels) == 0
    assert pv.read("suspicion.vtp")["suspicion"] == pytest.approx(corrected.original_suspicion)
    assert np.linalg.norm(pv.read("edited.vtp").points - (apex + 8), axis=1).min() < 0.01
    assert "90% interval" in capsys.readouterr().out


def test_the_python_of_the_page_runs(folder, model):
    exec("\n".join(code for kind, code in EXAMPLES if kind == "python"), names := {"shapemc": shapemc, "model": model})
    assert names["edit"].points[:, 2].max() == pytest.approx(names["shape"].points[:, 2].max() + 10, abs=0.5)


def test_an_edit_of_a_label_map_lies_on_its_grid(folder, healthy, truth):
    sitk.WriteImage(healthy, "case.nrrd")
    write_points(truth.points[[truth.points[:, 2].argmax()]] + [0, 0, 9], "to.csv")
    assert main(["edit", "lung.shapemc", "case.nrrd", "--to", "to.csv", "-o", "edited.nrrd"]) == 0
    edited, old = voxels(sitk.ReadImage("edited.nrrd")) > 0, voxels(healthy) == 1
    assert np.argwhere(edited)[:, 0].max() - np.argwhere(old)[:, 0].max() in (2, 3, 4)
    assert np.sum(edited != old) < 0.05 * old.sum()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("correct lung.shapemc faulty.seg.nrrd -o faulty.seg.nrrd", "never overwritten"),
        ("correct lung.shapemc faulty.seg.nrrd -o s.vtp --suspicion s.vtp", "same name"),
        ("fit faulty.seg.nrrd lung.shapemc -o f.vtp", "model first"),
        ("fit lung.shapemc mean.csv -o f.nrrd", "grid of an image"),
        ("fit lung.shapemc far.csv --indices 1,2 -o f.vtp", "2 numbers in --indices"),
        ("edit lung.shapemc mean.csv --to far.csv -o e.vtp", "from the shape"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(folder, model, line, cause, capsys):
    write_points(model.mean, "mean.csv")
    write_points(model.mean[:1] + 400, "far.csv")
    saved = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(line.split()) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == saved
