"""The accuracy and the speed of the registration of inhale to exhale, compared with greedy and elastix.

    python benchmarks/motion_registration.py [--greedy] [--elastix PYTHON] [--pairs NAME ...]

The real pairs are scored at their expert landmarks, and the simulated pairs by their known motion. The settings of
the registration were chosen on the pairs whose names begin with "development", and on no other pair. ShapeMC's time
includes finding the lungs, and the peers are given them.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

import peers
import shapemc
from common import DATA
from motion_simulation import Scanner, ScanPair, simulate_breath
from shapemc.arrays import Floats, lengths
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of
from shapemc.io.points import read_point_pairs
from shapemc.motion import register

PEER_MASK_MARGIN = 4  # mm around the lungs, so that a peer sees their edge
GREEDY_AFFINE = "-a -dof 12 -ia-image-centers -m NCC 2x2x2 -n 50x20x0"
GREEDY_DEFORMABLE = "-s 2vox 0.5vox -m NCC 2x2x2 -n 100x50x20"


def popi_pair() -> ScanPair:
    """Return inhale and exhale of the POPI 4D CT, with all 40 landmarks. Four of these lie outside the lungs."""
    folder = DATA / "popi_landmarks"
    inhale, exhale = (sitk.ReadImage(folder / f"{name}.nrrd") for name in ("inhale", "exhale"))
    return ScanPair(inhale, exhale, read_point_pairs(folder / "landmarks.csv"))


def elastix_pair() -> ScanPair:
    """Return the right lung of one patient at two visits, with its masks and 51 landmarks."""
    folder = DATA / "elastix_lung_pair"
    return ScanPair(
        inhale=sitk.ReadImage(folder / "followup.nrrd"),
        exhale=sitk.ReadImage(folder / "baseline.nrrd"),
        landmarks=read_point_pairs(folder / "landmarks.csv"),
        mask=sitk.ReadImage(folder / "followup_mask.nrrd"),
        exhale_mask=sitk.ReadImage(folder / "baseline_mask.nrrd"),
    )


def simulated_pair(ct_name: str, dirlab_case: int, scanner: Scanner, depth: float) -> ScanPair:
    return simulate_breath(shapemc.read_image(DATA / ct_name), dirlab_case, scanner, depth)


LIDC = "chest_ct_fullres/lidc_0001.nii.gz"
LUNG_4D = "dicom_series/4dlung_113_phase40"
RADIOGENOMICS = "chest_ct/radiogenomics_R01-001.nrrd"
PAIRS: dict[str, Callable[[], ScanPair]] = {
    "popi": popi_pair,
    "elastix": elastix_pair,
    # A scanner has a spacing, a blur, a noise and an irregularity.
    "development-1": partial(simulated_pair, LIDC, 4, Scanner((5, 5, 5), 0.2, 15, 0), depth=0.8),
    "development-2": partial(simulated_pair, LUNG_4D, 5, Scanner((5, 5, 5), 0.35, 10, 0.15), depth=1),
    "development-3": partial(simulated_pair, RADIOGENOMICS, 7, Scanner((3, 3, 5), 0.3, 20, 0), depth=1.3),
    "development-4": partial(simulated_pair, LIDC, 3, Scanner((1.4, 1.4, 2.5), 0.25, 35, 0.25), depth=1),
    "development-5": partial(simulated_pair, LUNG_4D, 6, Scanner((1.2, 1.2, 3), 0.3, 25, 0.15), depth=1.2),
    "quiet": partial(simulated_pair, "chest_ct/lung1_001.nrrd", 9, Scanner((3, 3, 3), 0.3, 25, 0.15), depth=1),
    "deep": partial(simulated_pair, "chest_ct/lung1_002.nrrd", 8, Scanner((3, 3, 3), 0.3, 25, 0), depth=1.8),
}


def register_with_shapemc(pair: ScanPair) -> DisplacementField:
    labels = None if pair.mask is None else 1
    return register(pair.inhale, pair.exhale, mask=pair.mask, exhale_mask=pair.exhale_mask, labels=labels).to_exhale


def register_with_greedy(lungs: sitk.Image, pair: ScanPair) -> DisplacementField:
    """Return the field of greedy's affine stage followed by its deformable stage."""
    from picsl_greedy import Greedy3D

    greedy = Greedy3D()
    images = {
        "fixed": sitk.Cast(pair.inhale, sitk.sitkFloat64),
        "moving": sitk.Cast(pair.exhale, sitk.sitkFloat64),
        "lungs": sitk.Cast(lungs, sitk.sitkFloat64),
    }
    with TemporaryDirectory() as folder:
        affine, warp, field = (Path(folder, name) for name in ("affine.mat", "warp.nii", "field.nii"))
        greedy.execute(f"-V 0 -i fixed moving -gm lungs {GREEDY_AFFINE} -o {affine}", **images)
        greedy.execute(f"-V 0 -i fixed moving -gm lungs {GREEDY_DEFORMABLE} -it {affine} -wp 0 -o {warp}")
        greedy.execute(f"-V 0 -rf fixed -r {warp} {affine} -wp 0 -rc {field}")
        return as_field(sitk.ReadImage(field))


def register_with_elastix(python: str, lungs: sitk.Image, pair: ScanPair) -> DisplacementField:
    """Return the field of elastix, which runs in the interpreter `python`. Its processor time is not counted."""
    return as_field(peers.register(python, "elastix", pair.inhale, pair.exhale, lungs)[0])


def as_field(image: sitk.Image) -> DisplacementField:
    return DisplacementField(sitk.GetArrayFromImage(image), grid_of(image))


def describe_errors(move: Callable[[Floats], Floats], pair: ScanPair) -> str:
    """Return the mean, the median and the largest error at the landmarks, and the mean error around the lungs."""
    errors = lengths(move(pair.landmarks[0]) - pair.landmarks[1])
    text = f"mean {errors.mean():.2f} mm, median {np.median(errors):.2f}, largest {errors.max():.1f}"
    if pair.surroundings is not None:
        text += f", around the lungs {lengths(move(pair.surroundings[0]) - pair.surroundings[1]).mean():.1f}"
    return text


def benchmark_pair(name: str, with_greedy: bool, elastix_python: str | None) -> None:
    """Print the errors, the time and the folds of each method on one pair."""
    pair = PAIRS[name]()
    methods = {"shapemc": register_with_shapemc}
    if with_greedy or elastix_python:
        lungs = (shapemc.segment_lungs(pair.inhale) if pair.mask is None else pair.mask) > 0
        lungs = sitk.BinaryDilate(lungs, [max(round(PEER_MASK_MARGIN / size), 1) for size in lungs.GetSpacing()])
        if with_greedy:
            methods["greedy"] = partial(register_with_greedy, lungs)
        if elastix_python:
            methods["elastix"] = partial(register_with_elastix, elastix_python, lungs)

    print(f"{name}, before: {describe_errors(np.copy, pair)}")
    for method, register_with_method in methods.items():
        wall_start = time.perf_counter()
        processor_start = time.process_time()
        field = register_with_method(pair)
        times = f"{time.perf_counter() - wall_start:.1f} s ({time.process_time() - processor_start:.1f} s of CPU)"
        folded_fraction = np.mean(field.min_cell_jacobians() <= 0)
        print(f"  {method}: {describe_errors(field, pair)}; {times}; {folded_fraction:.2%} of cells fold", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--greedy", action="store_true", help="also run greedy (pip install picsl-greedy)")
    parser.add_argument("--elastix", metavar="PYTHON", help="also run elastix, in an interpreter that has it")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    options = parser.parse_args()
    for name in options.pairs:
        benchmark_pair(name, options.greedy, options.elastix)


if __name__ == "__main__":
    main()
