import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from beans import bean_image
from shapemc.cli.main import main
from shapemc.workflows.demo import write_phantoms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages need a Slicer, a damaged case or a breath, and are run beside the tests that make those.
RUN_ELSEWHERE = {
    "console.md",
    "slicer.md",
    "correction.md",
    "fitting.md",
    "dicom.md",
    "motion.md",
    "motion-registration.md",
}


def examples(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with the files that the manual speaks of, and the names that it takes for granted."""
    folder = tmp_path_factory.mktemp("desk")
    with chdir(folder):
        sitk.WriteImage(sitk.ReadImage(write_phantoms("scans", 4)[0]), "ct.nii.gz")
        Path("masks").mkdir()
        for seed in range(2):
            sitk.WriteImage(bean_image(seed, label=4), f"masks/{seed}.nii.gz")
        Path("patients.csv").write_text("case,age\nsynthetic_chest_01,61\n")
        built = shapemc.build("scans", "out", points=300)
    cohort, model = built.cohort, built.model
    return folder, {
        "np": np,
        "shapemc": shapemc,
        "cohort": cohort,
        "model": model,
        "shapes": cohort.shapes,
        "faces": cohort.domain.faces,
        "mesh": shapemc.Mesh(model.mean, cohort.domain.faces),
        "shape": model.instance([1.0]),
        "coefficients": np.ones(model.rank),
        "indices": [0],
        "targets": [model.mean[0] + 5],
        "displacements": cohort.shapes - cohort.shapes.mean(axis=0),
        "grid": model.mean,
    }


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name not in RUN_ELSEWHERE], ids=lambda page: page.name
)
def test_every_example_runs(page, desk, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(desk[0], tmp_path / "desk"))
    names, commands = dict(desk[1]), []
    for language, text in examples(page):
        if language == "python":
            exec(text, names)
            commands.append(text)
        for line in re.findall(r"^shapemc (.*)", text, re.MULTILINE):
            assert main(shlex.split(line, comments=True)) == 0, line
            commands.append(line)
    assert commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", page.read_text("utf-8"))):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in headings]
