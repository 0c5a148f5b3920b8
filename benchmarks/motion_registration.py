"""The registration of inhale to exhale, compared with elastix.

    python benchmarks/motion_registration.py [--peers PYTHON] [--pairs NAME ...]

The real pairs are scored without landmarks, by the root mean square difference in HU that is left in the lungs.
The simulated pairs have a known motion. ShapeMC's time includes finding the lungs, and elastix is given them.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import shapemc
from common import DATA
from motion_simulation import ScanPair, simulate_exhale
from peers import register
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of

ELASTIX_MASK_MARGIN = 4  # mm around the lungs, so that elastix sees their edge


def real_pair(inhale_name: str, exhale_name: str) -> ScanPair:
    """Return two phases of the POPI 4D CT, without landmarks."""
    return ScanPair(
        inhale=sitk.ReadImage(DATA / "popi_4dct" / inhale_name),
        exhale=sitk.ReadImage(DATA / "popi_4dct" / exhale_name),
        at_inhale=np.empty((0, 3)),
        at_exhale=np.empty((0, 3)),
    )


def simulated_pair(name: str, diaphragm_rise: float) -> ScanPair:
    """Return a real CT and its simulated exhale phase, in which the diaphragm has risen by that many mm."""
    return simulate_exhale(sitk.ReadImage(DATA / f"{name}.nrrd"), diaphragm_rise, seed=7)


PAIRS: dict[str, Callable[[], ScanPair]] = {
    "popi": partial(real_pair, "phase_10.nrrd", "phase_60.nrrd"),
    "popi-varreg": partial(real_pair, "varreg_pair/10-P_5x5x5.nii.gz", "varreg_pair/60-P_5x5x5.nii.gz"),
    "simulated-popi": partial(simulated_pair, "popi_4dct/phase_10", diaphragm_rise=15),
    "simulated-uiip_002": partial(simulated_pair, "chest_ct/uiip_002", diaphragm_rise=25),
    "simulated-lung1_002": partial(simulated_pair, "chest_ct/lung1_002", diaphragm_rise=40),
}


def benchmark_pair(name: str, peer_python: str | None) -> None:
    """Print the error, the time and the folds of each method on one pair."""
    pair = PAIRS[name]()
    lungs = shapemc.segment_lungs(pair.inhale) > 0
    results = {"shapemc": register_with_shapemc(pair)}
    if peer_python:
        results["elastix"] = register_with_elastix(peer_python, pair, lungs)

    no_motion = DisplacementField.from_map(np.copy, results["shapemc"][0].grid)
    print(f"{name}: {describe_error(no_motion, pair, lungs)} before")
    for method, (field, seconds) in results.items():
        error = describe_error(field, pair, lungs)
        folded_fraction = np.mean(field.min_cell_jacobians() <= 0)
        print(f"  {method}: {error}, {seconds:.1f} s, {folded_fraction:.2%} of cells fold", flush=True)


def register_with_shapemc(pair: ScanPair) -> tuple[DisplacementField, float]:
    """Return the field from inhale to exhale, and the seconds that it took."""
    register_pair = shapemc.motion.register  # The first use imports the package, which is not timed.
    start = time.perf_counter()
    field = register_pair(pair.inhale, pair.exhale).to_exhale
    return field, time.perf_counter() - start


def register_with_elastix(python: str, pair: ScanPair, lungs: sitk.Image) -> tuple[DisplacementField, float]:
    """Return the field from inhale to exhale, and the seconds that it took. `python` is elastix's interpreter."""
    radii = [max(round(ELASTIX_MASK_MARGIN / spacing), 1) for spacing in lungs.GetSpacing()]
    field, seconds = register(python, "elastix", pair.inhale, pair.exhale, sitk.BinaryDilate(lungs, radii))
    return DisplacementField(sitk.GetArrayFromImage(field), grid_of(field)), seconds


def describe_error(field: DisplacementField, pair: ScanPair, lungs: sitk.Image) -> str:
    """Return the error at the pair's landmarks or, if it has none, the difference of intensities in the lungs."""
    if len(pair.at_inhale):
        errors = np.linalg.norm(field(pair.at_inhale) - pair.at_exhale, axis=1)
        return f"{errors.mean():.2f} mm (95%: {np.quantile(errors, 0.95):.2f})"
    inside = sitk.GetArrayFromImage(lungs) > 0
    exhale_indices = grid_of(pair.exhale).indices(field(grid_of(lungs).points()[inside])).T[::-1]
    exhale_values = ndimage.map_coordinates(sitk.GetArrayFromImage(pair.exhale), exhale_indices, float, mode="nearest")
    differences = exhale_values - sitk.GetArrayFromImage(pair.inhale)[inside]
    return f"{np.sqrt(np.mean(differences**2)):.1f} HU"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter whose SimpleITK has elastix")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    options = parser.parse_args()
    for name in options.pairs:
        benchmark_pair(name, options.peers)


if __name__ == "__main__":
    main()
