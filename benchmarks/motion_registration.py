"""Inhale-to-exhale registration beside elastix.

    python benchmarks/motion_registration.py [--peers PYTHON] [--pairs NAME ...]

The real pairs have no landmarks, so their error is the root mean square difference in HU that is left in the lungs.
The simulated pairs have a known motion. ShapeMC's time includes finding the lungs; elastix is given them.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import shapemc.motion
from common import DATA
from motion_simulation import Pair, breathed_out
from peers import register
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of


def real(inhale: str, exhale: str) -> Pair:
    first, second = (sitk.ReadImage(DATA / "popi_4dct" / name) for name in (inhale, exhale))
    return Pair(first, second, np.empty((0, 3)), np.empty((0, 3)))


def simulated(name: str, depth: float) -> Pair:
    return breathed_out(sitk.ReadImage(DATA / f"{name}.nrrd"), depth, seed=7)


PAIRS: dict[str, Callable[[], Pair]] = {
    "popi": partial(real, "phase_10.nrrd", "phase_60.nrrd"),
    "popi-varreg": partial(real, "varreg_pair/10-P_5x5x5.nii.gz", "varreg_pair/60-P_5x5x5.nii.gz"),
    "simulated-popi": partial(simulated, "popi_4dct/phase_10", 15),
    "simulated-uiip_002": partial(simulated, "chest_ct/uiip_002", 25),
    "simulated-lung1_002": partial(simulated, "chest_ct/lung1_002", 40),
}


def elastix(python: str, pair: Pair, lungs: sitk.Image) -> tuple[DisplacementField, float]:
    mask = sitk.BinaryDilate(lungs, [max(round(4 / spacing), 1) for spacing in lungs.GetSpacing()])
    field, seconds = register(python, "elastix", pair.inhale, pair.exhale, mask)
    return DisplacementField(sitk.GetArrayFromImage(field), grid_of(field)), seconds


def error(field: DisplacementField, pair: Pair, lungs: sitk.Image) -> str:
    if len(pair.at_inhale):
        misses = np.linalg.norm(field(pair.at_inhale) - pair.at_exhale, axis=1)
        return f"{misses.mean():.2f} mm (95%: {np.quantile(misses, 0.95):.2f})"
    inside = sitk.GetArrayFromImage(lungs) > 0
    places = grid_of(pair.exhale).indices(field(grid_of(lungs).points()[inside])).T[::-1]
    seen = ndimage.map_coordinates(sitk.GetArrayFromImage(pair.exhale), places, float, mode="nearest")
    return f"{np.sqrt(np.mean((seen - sitk.GetArrayFromImage(pair.inhale)[inside]) ** 2)):.1f} HU"


def main(peers: str | None, pairs: list[str]) -> None:
    for name in pairs:
        pair = PAIRS[name]()
        lungs = shapemc.segment_lungs(pair.inhale) > 0
        start = time.perf_counter()
        results = {
            "shapemc": (shapemc.motion.register(pair.inhale, pair.exhale).to_exhale, time.perf_counter() - start)
        }
        if peers:
            results["elastix"] = elastix(peers, pair, lungs)
        print(f"{name}: {error(DisplacementField.from_map(np.copy, results['shapemc'][0].grid), pair, lungs)} before")
        for method, (field, seconds) in results.items():
            folds = np.mean(field.least_jacobians() <= 0)
            print(f"  {method}: {error(field, pair, lungs)}, {seconds:.1f} s, {folds:.2%} of cells fold", flush=True)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter whose SimpleITK has elastix")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    main(**vars(parser.parse_args()))
