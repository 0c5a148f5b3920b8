"""The commands and the Python examples of docs/correction.md, and the mistakes that users make with them."""

import shlex

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk

import shapemc
from dents import count_differences, voxels
from shapemc.cli.main import main
from test_manual import ROOT, examples

EXAMPLES = examples(ROOT / "docs/correction.md")
SHELL_EXAMPLES = [code for language, code in EXAMPLES if language == "sh"]
PYTHON_EXAMPLES = [code for language, code in EXAMPLES if language == "python"]


@pytest.fixture
def folder(model, faulty, healthy, phantoms, tmp_path, monkeypatch):
    """The working folder, with the files that docs/correction.md names."""
    monkeypatch.chdir(tmp_path)
    model.save("lung.shapemc")
    sitk.WriteImage(faulty, "faulty.seg.nrrd")
    sitk.WriteImage(phantoms[5].ct, "ct.nrrd")
    sitk.WriteImage(healthy[:, :, 45:], "short_scan.nrrd")
    return tmp_path


@pytest.fixture
def apex(true_surface):
    """The (1, 3) highest point of the test lung."""
    return true_surface.points[[true_surface.points[:, 2].argmax()]]


def test_the_commands_of_the_page_run(folder, corrected, faulty):
    for line in SHELL_EXAMPLES[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    assert count_differences(sitk.ReadImage("corrected.seg.nrrd"), corrected.labels) == 0
    assert pv.read("suspicion.vtp")["suspicion"] == pytest.approx(corrected.original_suspicion)
    assert len(list(folder.glob("pictures/*.png"))) == 2
    changed_counts = [count_differences(sitk.ReadImage(f"{name}.seg.nrrd"), faulty) for name in ("chosen", "with_ct")]
    assert 0 < changed_counts[0] < changed_counts[1]


def test_the_python_examples_of_the_page_run(folder, model):
    variables = {"shapemc": shapemc, "model": model}
    exec("\n".join(PYTHON_EXAMPLES), variables)
    assert [fault.number for fault in variables["chosen"].faults] == [2]


def test_an_edited_label_map_lies_on_the_grid_of_its_input(folder, healthy, apex):
    sitk.WriteImage(healthy, "case.nrrd")
    shapemc.write_points(apex + np.array([0, 0, 9]), "to.csv")
    assert main(["edit", "lung.shapemc", "case.nrrd", "--to", "to.csv", "-o", "edited.nrrd"]) == 0
    original = voxels(healthy) == 1
    edited = voxels(sitk.ReadImage("edited.nrrd")) > 0
    added_slices = np.argwhere(edited)[:, 0].max() - np.argwhere(original)[:, 0].max()
    assert added_slices in (2, 3, 4)
    assert np.sum(edited != original) < 0.05 * original.sum()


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
    shapemc.write_points(model.mean, "mean.csv")
    shapemc.write_points(model.mean[:1] + 400, "far.csv")
    contents_before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(line.split()) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == contents_before
