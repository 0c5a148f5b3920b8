"""Reading and writing images, in CPU seconds, beside zlib's time to inflate or deflate the same bytes once."""

import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import SimpleITK as sitk

from common import DATA
from shapemc.io.images import read_image, write_image

CT = DATA / "chest_ct_fullres" / "lidc_0001.nii.gz"
SERIES = DATA / "dicom_series" / "4dlung_113_phase40"


def show(name: str, work: Callable[[], object]) -> None:
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    print(f"{name:<44}{min(times):.3f}")


def main(folder: Path) -> None:
    show("zlib inflates the CT", partial(zlib.decompress, CT.read_bytes(), 31))
    show("read the CT, .nii.gz", partial(read_image, CT))
    for ending in (".nrrd", ".mha"):
        write_image(read_image(CT), folder / f"ct{ending}")
        show(f"read the CT, {ending}", partial(read_image, folder / f"ct{ending}"))
    show("read 99 DICOM slices", partial(read_image, SERIES))
    show(
        "SimpleITK's series reader", lambda: sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(SERIES)))
    )
    labels = read_image(CT.with_name("lidc_0001_totalseg.nii.gz"))
    show("zlib deflates the labels", partial(zlib.compress, sitk.GetArrayViewFromImage(labels), 1))
    for ending in (".seg.nrrd", ".nii.gz"):
        show(f"write the labels, {ending}", partial(write_image, labels, folder / f"labels{ending}"))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
