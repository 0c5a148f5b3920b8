"""The examples of docs/motion.md run as they are written."""

import shlex

import numpy as np
import SimpleITK as sitk

import shapemc
from shapemc.cli.main import main
from test_manual import ROOT, examples

EXAMPLES = examples(ROOT / "docs/motion.md")


def write_example_files(folder, other_patient, patient):
    """Write the scans, the tumour and the case table that the page mentions."""
    tumour = patient.inhale.labels * 0
    x, y, z = tumour.TransformPhysicalPointToIndex(patient.at_inhale[0])
    tumour[x : x + 3, y : y + 3, z : z + 3] = 1
    images = {
        "in0.nrrd": other_patient.inhale.labels,
        "ex0.nrrd": other_patient.exhale.labels,
        "inhale.nii.gz": patient.inhale.labels,
        "exhale.nii.gz": patient.exhale.labels,
        "ct.nii.gz": patient.inhale.ct,
        "tumour.seg.nrrd": tumour,
    }
    for name, image in images.items():
        sitk.WriteImage(image, folder / name)
    (folder / "cases.csv").write_text("case,inhale,exhale\na,in0.nrrd,ex0.nrrd\nb,inhale.nii.gz,exhale.nii.gz\n")


def test_the_examples_of_the_page_run(training_patients, patient, tmp_path, monkeypatch):
    write_example_files(tmp_path, training_patients[0], patient)
    monkeypatch.chdir(tmp_path)

    commands = next(code for language, code in EXAMPLES if language == "sh")
    for command in commands.splitlines():
        assert main(shlex.split(command)[1:]) == 0, command
    assert len(list(tmp_path.glob("predicted*.nrrd"))) == 4

    program = "\n".join(code for language, code in EXAMPLES if language == "python")
    variables = {"shapemc": shapemc, "np": np, "images": np.random.default_rng(0).random((4, 20, 24))}
    exec(program, variables)
    assert abs(variables["prediction"].tidal_volume - 0.5) < 0.02
