import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from beans import bean_image
from shapemc.cli.main import main
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.meshes import read_mesh


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert main(["demo", "-o", str(folder), "--cases", "3"]) == 0
    return folder


def test_the_demo_models_the_right_lungs_of_labelled_phantoms(demo):
    model = shapemc.load(demo / "model.shapemc")
    truths = [(sitk.GetArrayFromImage(chest_phantom(seed).labels) == 1).sum() * 2.5**3 / 1e6 for seed in (1, 2, 3)]
    assert model.domain.litres(model.mean) == pytest.approx(np.mean(truths), rel=0.05)
    assert (model.mean.shape, model.domain.structures[0].name) == ((2000, 3), "right-lung")
    assert [path.name for path in sorted((demo / "segmentations").iterdir())] == [
        f"synthetic_chest_0{number}.seg.nrrd" for number in (1, 2, 3)
    ]


def test_segment_writes_what_a_build_saves_for_review(demo, tmp_path):
    ct = demo / "synthetic_scans" / "synthetic_chest_01.nrrd"
    assert main(["segment", str(ct), "-o", str(tmp_path / "lungs.seg.nrrd")]) == 0
    lungs = sitk.ReadImage(tmp_path / "lungs.seg.nrrd")
    assert sitk.Hash(lungs) == sitk.Hash(sitk.ReadImage(demo / "segmentations" / "synthetic_chest_01.seg.nrrd"))
    assert lungs.GetMetaData("Segment1_Name") == "left lung"
    assert main(["segment", str(ct), "-o", str(ct)]) == 2


def test_info_sample_and_export_take_a_builds_folder(demo, tmp_path, capsys):
    model = shapemc.load(demo)
    assert main(["info", str(demo)]) == 0
    assert "right-lung" in capsys.readouterr().out
    assert main(["sample", str(demo), "-o", str(tmp_path), "-n", "2", "--format", "stl"]) == 0
    assert main(["export", str(demo), "-o", str(tmp_path / "a.stl"), "--coefficients", "-2,1"]) == 0
    assert read_mesh(tmp_path / "a.stl").volume == pytest.approx(1e6 * model.domain.litres(model.instance([-2, 1])))
    assert len(list(tmp_path.glob("*.stl"))) == 3


def test_bad_inputs_are_all_named_with_a_failing_exit(tmp_path, capsys):
    assert main(["build", "one.nrrd", "two.vtp", "-o", str(tmp_path)]) == 2
    message = capsys.readouterr().err
    assert "one.nrrd, two.vtp: There is no such file" in message


def test_help_and_import_load_no_heavy_library():
    script = "import sys; from shapemc.cli.main import parser; parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "scipy", "SimpleITK", "vtkmodules"} & set(loaded)


def test_every_public_name_exists():
    assert all(getattr(shapemc, name) is not None for name in shapemc.__all__)


def test_a_cause_that_cases_share_is_said_once_with_the_flag_that_mends_it(tmp_path, capsys):
    for seed in range(3):
        image = bean_image(seed, (2.0, 2.0, 2.0))
        sitk.WriteImage(image + 2 * (image == 0), tmp_path / f"{seed}.nrrd")
    assert main(["build", str(tmp_path), "-o", str(tmp_path / "out")]) == 2
    message = capsys.readouterr().err
    assert message.count("give them as --labels") == 1 and all(f"{seed}.nrrd" in message for seed in range(3))
    assert "skip-bad" not in message  # nothing would be left


@pytest.mark.parametrize(
    ("words", "advice"), [([], "shapemc demo"), (["build", "a", "-o", "b", "--labels", "1", "2"], "with commas")]
)
def test_a_mistyped_command_gets_advice(words, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert advice in capsys.readouterr().err


def test_evaluate_writes_into_the_build_unless_told_otherwise(demo):
    assert main(["evaluate", str(demo), "--methods", "PCA", "--draws", "1"]) == 0
    assert shapemc.load_evaluation(demo).methods == ["pca"]
    assert main(["evaluate", str(demo / "shapes")]) == 2
