"""The CPU time of reading and writing images, beside that of the libraries alone."""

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
LABELS = DATA / "chest_ct_fullres" / "lidc_0001_totalseg.nii.gz"
SERIES = DATA / "dicom_series" / "4dlung_113_phase40"
REPEATS = 5
GZIP_WINDOW_BITS = 31  # This tells zlib to expect a gzip header.


def print_cpu_time(name: str, work: Callable[[], object]) -> None:
    """Print the shortest CPU time of several runs, in seconds."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    print(f"{name:<44}{min(times):.3f}")


def read_series_with_simpleitk() -> sitk.Image:
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(SERIES)))


def main(folder: Path) -> None:
    print_cpu_time("zlib decompresses the CT", partial(zlib.decompress, CT.read_bytes(), GZIP_WINDOW_BITS))
    print_cpu_time("read the CT, .nii.gz", partial(read_image, CT))
    for ending in (".nrrd", ".mha"):
        path = folder / f"ct{ending}"
        write_image(read_image(CT), path)
        print_cpu_time(f"read the CT, {ending}", partial(read_image, path))

    print_cpu_time("read 99 DICOM slices", partial(read_image, SERIES))
    print_cpu_time("SimpleITK's series reader", read_series_with_simpleitk)

    labels = read_image(LABELS)
    print_cpu_time("zlib compresses the labels", partial(zlib.compress, sitk.GetArrayViewFromImage(labels), level=1))
    for ending in (".seg.nrrd", ".nii.gz"):
        print_cpu_time(f"write the labels, {ending}", partial(write_image, labels, folder / f"labels{ending}"))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_folder:
        main(Path(temporary_folder))
