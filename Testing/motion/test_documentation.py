"""The guide's examples of building a motion model and of predicting. test_tracking.py runs those of measuring."""

from pathlib import Path

import shapemc
from manual import guide_text, run_examples, split_at_section


def write_example_files(training_patients, patient):
    """Write the scans, the tumour and the case table that the guide mentions."""
    rows = ["case,inhale,exhale"]
    for name, phantom in zip(("p1", "p2"), training_patients, strict=False):
        shapemc.write_image(phantom.inhale.labels, f"breaths/{name}_inhale.nrrd")
        shapemc.write_image(phantom.exhale.labels, f"breaths/{name}_exhale.nrrd")
        rows.append(f"{name},breaths/{name}_inhale.nrrd,breaths/{name}_exhale.nrrd")
    Path("cases.csv").write_text("\n".join(rows) + "\n")

    tumour = patient.inhale.labels * 0
    x, y, z = tumour.TransformPhysicalPointToIndex(patient.at_inhale[0])
    tumour[x : x + 3, y : y + 3, z : z + 3] = 1
    shapemc.write_image(tumour, "tumour.seg.nrrd")
    shapemc.write_image(patient.inhale.ct, "ct.nii.gz")


def test_the_examples_of_the_guide_run(training_patients, patient, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files(training_patients, patient)
    _, text = split_at_section(guide_text("motion.md"), "Measure the motion of one patient")
    variables = run_examples(text)
    assert len(list(tmp_path.glob("predicted*.nrrd"))) == 4
    assert abs(variables["prediction"].tidal_volume - 0.5) < 0.02
