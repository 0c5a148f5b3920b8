"""Lung segmentation on every real CT: its time, the lungs' volumes and components, and Dice against a reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from common import DATA, seconds
from shapemc.arrays import Bools, Ints
from shapemc.imaging.lung_segmentation import LEFT, RIGHT, segment
from shapemc.imaging.phantom import chest_phantom


class Reference(NamedTuple):
    """The reference segmentation of a scan: its path in the data folder, and which of its labels are lung."""

    path: str
    is_lung: Callable[[Ints], Bools]


REFERENCES = {
    "lidc_0001": Reference("chest_ct_fullres/lidc_0001_totalseg.nii.gz", lambda labels: np.isin(labels, range(10, 15))),
    "cip_ct64": Reference("chest_ct/masks/cip_ct64_labelmap.nrrd", lambda labels: (labels & 0xFF) > 0),
    "slicer_ctchest4": Reference("slicer_files/slicerio/Segmentation.seg.nrrd", lambda labels: np.isin(labels, [5, 6])),
    "uiip_001": Reference("chest_ct/masks/uiip_001_lungs.nrrd", lambda labels: labels > 0),
    "uiip_002": Reference("chest_ct/masks/uiip_002_lungs.nrrd", lambda labels: labels > 0),
}


def main() -> None:
    print("| scan | s | right L | left L | pieces | Dice |")
    print("|---|---|---|---|---|---|")
    for name, ct in read_scans():
        print_row(name, ct)
    first_time = seconds(partial(chest_phantom, 0), repeats=1)
    later_time = seconds(partial(chest_phantom, 0))
    print(f"\nThe first phantom takes {first_time:.2f} s, and each later one {later_time:.2f} s.")


def read_scans() -> Iterator[tuple[str, sitk.Image]]:
    """Yield the name and the image of each real CT."""
    paths = [
        DATA / "chest_ct_fullres/lidc_0001.nii.gz",
        *sorted(DATA.glob("chest_ct/*.nrrd")),
        DATA / "popi_4dct/phase_60.nrrd",
    ]
    for path in paths:
        yield path.name.split(".")[0], sitk.ReadImage(path)
    for folder in sorted(DATA.glob("dicom_series/*/")):
        slice_files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
        yield f"DICOM {folder.name}", sitk.ReadImage(slice_files)


def print_row(name: str, ct: sitk.Image) -> None:
    """Segment one CT and print its row of the table."""
    labels = sitk.GetArrayFromImage(segment(ct))
    time = seconds(partial(segment, ct))
    litres_per_voxel = np.prod(ct.GetSpacing()) / 1e6
    right_litres = np.sum(labels == RIGHT) * litres_per_voxel
    left_litres = np.sum(labels == LEFT) * litres_per_voxel
    _, component_count = ndimage.label(labels > 0)
    overlap = f"{dice(labels > 0, REFERENCES[name]):.4f}" if name in REFERENCES else ""
    print(f"| {name} | {time:.2f} | {right_litres:.2f} | {left_litres:.2f} | {component_count} | {overlap} |")


def dice(lungs: Bools, reference: Reference) -> float:
    """Return the Dice coefficient of both lungs together."""
    reference_lungs = reference.is_lung(sitk.GetArrayFromImage(sitk.ReadImage(DATA / reference.path)))
    return 2 * np.sum(lungs & reference_lungs) / (lungs.sum() + reference_lungs.sum())


if __name__ == "__main__":
    main()
