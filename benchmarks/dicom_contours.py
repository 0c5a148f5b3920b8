"""DICOM contours on real data: the agreement with reference masks and with other programs, and the time taken.

This needs plastimatch, dcmqi and dciodvfy. It prints the figures of docs/benchmarks.md.
"""

import subprocess
import sysconfig
from functools import partial
from pathlib import Path
from shutil import copytree, which
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

import shapemc
from common import DATA, seconds
from shapemc.cases.contours import read_masks
from shapemc.cases.structures import Selection

CONTOURS = DATA / "dicom_rt_seg"
REFERENCE_MASKS = {
    "ibsi_lung/rtstruct.dcm": "ibsi_lung/reference_mask.nii.gz",
    "dcmqi_seg/liver.dcm": "dcmqi_seg/liver_seg.nrrd",
    "dcmqi_seg_23x38/seg.dcm": "dcmqi_seg_23x38/label.nrrd",
}
LUNG_FOLDERS = {"001": "lung1_001_holes", "002": "lung1_002_repeats"}
BOTH_LUNGS = Selection.parse("lungs")


def run(program: str, *arguments: object) -> str:
    """Run a program, and return all that it printed."""
    path = which(program) or which(program, path=sysconfig.get_path("scripts")) or program
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def on_grid_of(image: sitk.Image, reference: sitk.Image) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, interpolator=sitk.sitkNearestNeighbor))


def measure_reading() -> None:
    for name, reference_name in REFERENCE_MASKS.items():
        reference = sitk.ReadImage(CONTOURS / reference_name)
        expected = sitk.GetArrayFromImage(reference) > 0
        found = on_grid_of(shapemc.read_image(CONTOURS / name), reference) > 0
        print(f"{name}: {np.count_nonzero(found != expected)} of {np.count_nonzero(expected)} voxels differ")
    for case, folder in LUNG_FOLDERS.items():
        read = partial(read_masks, CONTOURS / folder, BOTH_LUNGS)
        reference = sitk.ReadImage(DATA / "nsclc_lung_masks" / f"lung1_{case}_lungs.nrrd")
        volumes = np.bincount(sitk.GetArrayFromImage(reference).ravel())[1:] * np.prod(reference.GetSpacing())
        errors = np.array([mask.volume for mask in read()[0].values()]) / volumes - 1
        print(f"{folder}: volumes differ by {errors[0]:+.2%} and {errors[1]:+.2%}, read in {seconds(read):.2f} s")


def measure_writing(series: Path, folder: Path) -> None:
    ct = copytree(series, folder / "ct")
    lungs = shapemc.segment_lungs(ct)
    labels = sitk.GetArrayFromImage(lungs)
    ct_errors = {line for line in run("dciodvfy", min(ct.iterdir())).splitlines() if line.startswith("Error")}
    print(f"{series.name}, {lungs.GetSize()}: the CT has {len(ct_errors)} errors")
    for path in (folder / "lungs.dcm", folder / "lungs.seg.dcm"):
        writing = seconds(partial(shapemc.write_image, lungs, path))
        reading = seconds(partial(read_masks, path, BOTH_LUNGS))
        errors = [line for line in run("dciodvfy", path).splitlines() if line.startswith("Error")]
        print(f"  {path.name}: written in {writing:.2f} s, read in {reading:.2f} s, errors: {errors}")

    run(
        "plastimatch",
        "convert",
        "--input",
        folder / "lungs.dcm",
        "--referenced-ct",
        ct,
        "--output-prefix",
        folder / "rs",
    )
    (folder / "seg").mkdir()
    run("segimage2itkimage", "--inputDICOM", folder / "lungs.seg.dcm", "--outputDirectory", folder / "seg")
    for label, name in ((1, "Lung_R"), (2, "Lung_L")):
        found = on_grid_of(sitk.ReadImage(folder / "rs" / f"{name}.mha"), lungs) > 0
        dice = 2 * np.count_nonzero(found & (labels == label)) / (found.sum() + np.count_nonzero(labels == label))
        print(f"  plastimatch, {name}: Dice {dice:.5f}")
    found = sum(on_grid_of(sitk.ReadImage(path), lungs) for path in (folder / "seg").glob("*.nrrd"))
    print(f"  dcmqi: {np.count_nonzero(found != labels)} voxels differ")


if __name__ == "__main__":
    measure_reading()
    for series in sorted(path for path in (DATA / "dicom_series").iterdir() if path.is_dir()):
        with TemporaryDirectory() as folder:
            measure_writing(series, Path(folder))
