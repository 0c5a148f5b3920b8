"""The examples of docs/guide/correct.md, and the mistakes that users make with `correct`, `fit` and `edit`."""

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk

import shapemc
from dents import chest_wall_tumour, count_differences, voxels
from manual import guide_text, run_examples, split_at_section
from shapemc.cli.main import main
from shapemc.imaging.images import grid_of, image_from_array


@pytest.fixture
def folder(model, faulty, tmp_path, monkeypatch):
    """The working folder, with a model and a faulty segmentation."""
    monkeypatch.chdir(tmp_path)
    model.save("lung.shapemc")
    sitk.WriteImage(faulty, "faulty.seg.nrrd")
    return tmp_path


@pytest.fixture
def apex(true_surface):
    """The (1, 3) highest point of the test lung."""
    return true_surface.points[[true_surface.points[:, 2].argmax()]]


def test_the_examples_of_the_guide_run(folder, model, phantoms, faulty):
    model.save("out/model.shapemc")
    # The dent is a solid tumour in the CT.
    ct = voxels(phantoms[5].ct)
    ct[chest_wall_tumour(voxels(phantoms[5].labels))] = 30
    sitk.WriteImage(image_from_array(grid_of(faulty), ct), "ct.nrrd")

    _, text = split_at_section(guide_text("correct.md"), "Work with DICOM contours")
    variables = run_examples(text)
    result = variables["result"]
    assert {fault.kind for fault in result.faults} == {"dent", "leak"}
    assert count_differences(sitk.ReadImage("corrected.seg.nrrd"), result.labels) == 0
    assert count_differences(sitk.ReadImage("chosen.seg.nrrd"), result.apply([1]).labels) == 0
    assert pv.read("suspicion.vtp")["suspicion"] == pytest.approx(result.apply([1]).original_suspicion)
    assert len(list(folder.glob("regions/region_*.png"))) == len(result.regions)
    assert variables["only_dents"].removed_ml == 0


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
