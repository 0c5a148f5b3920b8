"""The ten phases of the POPI 4D CT, read from one DICOM series and from ten files, and scored at its landmarks.

    python benchmarks/motion_4d.py

The DICOM series is written here. Only the comment of each slice tells its phase.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from pydicom.uid import generate_uid

from common import DATA
from shapemc import motion

sys.path.append(str(Path(__file__).parents[1] / "Testing"))
from dicom_files import write_ct

PERCENTAGES = [f"{value:02}" for value in range(0, 100, 10)]
PIXEL_SIZE = 5.04  # mm; the files' headers say 5.0, but the landmarks fit only this size


def write_phases(folder: Path) -> None:
    """Write the phases as NRRD files in `folder`/files, and as one DICOM series in `folder`/dicom."""
    (folder / "files").mkdir()
    (folder / "dicom").mkdir()
    uids = {name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    for percentage in PERCENTAGES:
        ct = sitk.ReadImage(DATA / "popi_4dct" / f"phase_{percentage}.nrrd")
        ct.SetSpacing((PIXEL_SIZE, PIXEL_SIZE, ct.GetSpacing()[2]))
        sitk.WriteImage(ct, folder / "files" / f"phase_{percentage}.nrrd")
        for path in list(write_ct(ct, folder / "draft", ImageComments=f"{percentage}%", **uids).iterdir()):
            path.rename(folder / "dicom" / generate_uid())


def main() -> None:
    table = np.genfromtxt(DATA / "popi_landmarks" / "landmarks_all_phases.csv", delimiter=",", names=True)
    true_paths = np.stack([np.column_stack([table[f"phase{value}_{axis}"] for axis in "lps"]) for value in PERCENTAGES])
    at_inhale = true_paths[PERCENTAGES.index("10")]
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_phases(folder)
        start = time.process_time()
        from_dicom = motion.measure(folder / "dicom", points=at_inhale, drawn_on=10)
        print(f"{from_dicom} in {time.process_time() - start:.0f} s of CPU")
        from_files = motion.measure(folder / "files")

    for phase, positions, true_positions in zip(from_dicom.phases, from_dicom.paths, true_paths, strict=True):
        before = np.linalg.norm(at_inhale - true_positions, axis=1).mean()
        after = np.linalg.norm(positions - true_positions, axis=1).mean()
        difference = from_dicom.breaths[phase].to_exhale.vectors - from_files.breaths[phase].to_exhale.vectors
        print(
            f"{phase}: {before:.2f} mm before, {after:.2f} after; the fields differ by {abs(difference).max():.3g} mm"
        )


if __name__ == "__main__":
    main()
