"""Lung segmentation on every real CT: time, volumes, pieces, and Dice where there is a reference."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from common import DATA, seconds
from shapemc.arrays import Bools, Ints
from shapemc.imaging.lung_segmentation import LEFT, RIGHT, segment
from shapemc.imaging.phantom import chest_phantom

# Each labelled scan's reference, and which of its values are lung.
REFERENCES: dict[str, tuple[str, Callable[[Ints], Bools]]] = {
    "lidc_0001": ("chest_ct_fullres/lidc_0001_totalseg.nii.gz", lambda v: (v >= 10) & (v <= 14)),
    "cip_ct64": ("chest_ct/masks/cip_ct64_labelmap.nrrd", lambda v: v & 255 > 0),
    "slicer_ctchest4": ("slicer_files/slicerio/Segmentation.seg.nrrd", lambda v: (v == 5) | (v == 6)),
    "uiip_001": ("chest_ct/masks/uiip_001_lungs.nrrd", lambda v: v > 0),
    "uiip_002": ("chest_ct/masks/uiip_002_lungs.nrrd", lambda v: v > 0),
}


def scans() -> Iterator[tuple[str, sitk.Image]]:
    files = [DATA / "chest_ct_fullres/lidc_0001.nii.gz", *sorted(DATA.glob("chest_ct/*.nrrd"))]
    for path in [*files, DATA / "popi_4dct/phase_60.nrrd"]:
        yield path.name.split(".")[0], sitk.ReadImage(path)
    for folder in sorted(DATA.glob("dicom_series/*/")):
        yield f"DICOM {folder.name}", sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def dice(name: str, lungs: Bools) -> str:
    if name not in REFERENCES:
        return ""
    path, is_lung = REFERENCES[name]
    reference = is_lung(sitk.GetArrayFromImage(sitk.ReadImage(DATA / path)))
    return f"{2 * np.sum(lungs & reference) / (lungs.sum() + reference.sum()):.4f}"


def main() -> None:
    print("| scan | s | right L | left L | pieces | Dice |\n|---|---|---|---|---|---|")
    for name, ct in scans():
        labels = sitk.GetArrayFromImage(segment(ct))
        right, left = (np.sum(labels == side) * np.prod(ct.GetSpacing()) / 1e6 for side in (RIGHT, LEFT))
        time, pieces = seconds(partial(segment, ct)), ndimage.label(labels > 0)[1]
        print(f"| {name} | {time:.2f} | {right:.2f} | {left:.2f} | {pieces} | {dice(name, labels > 0)} |")
    first, later = (seconds(partial(chest_phantom, 0), repeats) for repeats in (1, 3))
    print(f"\nThe first phantom takes {first:.2f} s, and each later one {later:.2f} s.")


if __name__ == "__main__":
    main()
