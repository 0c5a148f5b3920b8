"""Fixtures for all tests: the real data, and the synthetic files that the documented examples use."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import shapemc
from shapemc.imaging.phantom import chest_phantom
from shapemc.workflows.demo import write_phantoms


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data (../shared/data) is not here")
    return folder


@pytest.fixture(scope="session")
def shape_example_folder(tmp_path_factory):
    """Four CTs in `scans`, their build in `out`, and a new patient's `ct.nii.gz` and `lungs.seg.nrrd`."""
    folder = tmp_path_factory.mktemp("shape_examples")
    with chdir(folder):
        write_phantoms("scans", 4)
        shapemc.build("scans", "out", points=300)
        shapemc.write_image(chest_phantom(9).ct, "ct.nii.gz")
        shapemc.write_image(shapemc.segment_lungs("ct.nii.gz"), "lungs.seg.nrrd")
    return folder


@pytest.fixture(scope="session")
def motion_example_folder(tmp_path_factory):
    """Three breaths in `cases.csv`, their build in `motion_out`, and a new patient's two scans and tumour."""
    folder = tmp_path_factory.mktemp("motion_examples")
    with chdir(folder):
        rows = ["case,inhale,exhale"]
        for seed in (1, 2, 3):
            for phase, depth in (("inhale", 1.0), ("exhale", 0.0)):
                labels = chest_phantom(seed, spacing=4, inhale=depth).labels
                shapemc.write_image(labels, f"breaths/p{seed}_{phase}.nrrd")
            rows.append(f"p{seed},breaths/p{seed}_inhale.nrrd,breaths/p{seed}_exhale.nrrd")
        Path("cases.csv").write_text("\n".join(rows) + "\n")
        shapemc.motion.build("cases.csv", "motion_out", spacing=16)
        for phase, depth in (("inhale", 1.0), ("exhale", 0.0)):
            shapemc.write_image(chest_phantom(9, spacing=3, inhale=depth).ct, f"{phase}.nii.gz")
        tumour = shapemc.read_image("inhale.nii.gz") * 0
        i, j, k = tumour.TransformPhysicalPointToIndex((-70, 15, -25))
        tumour[i : i + 5, j : j + 5, k : k + 5] = 1
        shapemc.write_image(tumour, "tumour.seg.nrrd")
    return folder


@pytest.fixture
def example_files(request, tmp_path, monkeypatch):
    """A function that fills a new working directory with the files that the examples use."""

    def copy_files(*, with_motion=False):
        folder = tmp_path / "examples"
        shutil.copytree(request.getfixturevalue("shape_example_folder"), folder)
        if with_motion:
            shutil.copytree(request.getfixturevalue("motion_example_folder"), folder, dirs_exist_ok=True)
        monkeypatch.chdir(folder)

    return copy_files
