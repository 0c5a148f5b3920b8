import shlex

import numpy as np
import SimpleITK as sitk

import shapemc
from shapemc.cli.main import main
from test_manual import ROOT, examples

EXAMPLES = examples(ROOT / "docs/motion.md")


def test_the_examples_of_the_page_run(patients, patient, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tumour = patient.inhale.labels * 0
    x, y, z = tumour.TransformPhysicalPointToIndex(patient.at_inhale[0])
    tumour[x : x + 3, y : y + 3, z : z + 3] = 1
    images = {"in0.nrrd": patients[0].inhale.labels, "ex0.nrrd": patients[0].exhale.labels, "tumour.seg.nrrd": tumour}
    images |= {"inhale.nii.gz": patient.inhale.labels, "exhale.nii.gz": patient.exhale.labels}
    for name, image in (images | {"ct.nii.gz": patient.inhale.ct}).items():
        sitk.WriteImage(image, name)
    (tmp_path / "cases.csv").write_text("case,inhale,exhale\na,in0.nrrd,ex0.nrrd\nb,inhale.nii.gz,exhale.nii.gz\n")
    for line in next(code for kind, code in EXAMPLES if kind == "sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    names = {"shapemc": shapemc, "np": np, "images": np.random.default_rng(0).random((4, 20, 24))}
    exec("\n".join(code for kind, code in EXAMPLES if kind == "python"), names)
    assert abs(names["prediction"].tidal_volume - 0.5) < 0.02
    assert len(list(tmp_path.glob("predicted*.nrrd"))) == 4
