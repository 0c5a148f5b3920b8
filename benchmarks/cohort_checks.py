"""How often the checks of a cohort refuse real, correct cases, and how often they find a wrong one.

python benchmarks/cohort_checks.py [DRAWS]

The cases are the LIDC lobe maps at 2.5 mm, the COPD masks, the lungs of the chest CTs and their clinical masks, the
hippocampi and the vertebrae. The checks' limits were set with all of them in view. Nothing is registered.
"""

import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from common import DATA
from shapemc.cases.cache import ResultCache, temporary_cache
from shapemc.cases.cached_case import CachedCase, cache_case
from shapemc.cases.reader import ReadSettings
from shapemc.cases.sources import CaseSource
from shapemc.cases.structures import Selection
from shapemc.cases.validation import check_surfaces
from shapemc.parallel import worker_pool
from shapemc.progress import no_progress

LOBE_MAPS = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))
VOXEL_MM = 2.5
RIGHT = (4, 5, 6)
LEFT = (7, 8)
LOBES = {"right upper": (4,), "right middle": (5,), "right lower": (6,), "left upper": (7,), "left lower": (8,)}


@cache
def coarse_lobe_map(path: Path) -> sitk.Image:
    image = sitk.ReadImage(path)
    size = (np.array(image.GetSize()) * image.GetSpacing() / VOXEL_MM).astype(int).tolist()
    coarse = sitk.Resample(image, size, sitk.Transform(), sitk.sitkNearestNeighbor, image.GetOrigin(), [VOXEL_MM] * 3)
    return sitk.Cast(coarse & 255, sitk.sitkUInt8)


def lobe_masks(labels: tuple[int, ...], spacing: tuple[float, ...] | None = None, cut: bool = False) -> dict:
    """Return a mask of these lobes for each patient, perhaps with a wrong spacing or without the lowest quarter."""
    masks = {}
    for number, path in enumerate(LOBE_MAPS):
        lobes = coarse_lobe_map(path)
        voxels = np.isin(sitk.GetArrayViewFromImage(lobes), labels)
        mask = sitk.GetImageFromArray(voxels.astype(np.uint8))
        mask.CopyInformation(lobes)
        if spacing:  # the mask had voxels of this size, and its file says 1 mm
            mask.SetSpacing((VOXEL_MM / np.array(spacing)).tolist())
            size = (np.array(mask.GetSize()) * mask.GetSpacing()).astype(int).tolist()
            mask = sitk.Resample(mask, size, sitk.Transform(), sitk.sitkNearestNeighbor, mask.GetOrigin())
        if cut:
            slices = np.flatnonzero(voxels.any(axis=(1, 2)))
            mask = mask[:, :, int(slices[0] + len(slices) // 4) :]
        masks[f"lidc_{number}"] = mask
    return masks


def read(cache_: ResultCache, inputs: dict, structure: str | None = None, labels: list | None = None) -> list:
    settings = ReadSettings(Selection.parse(structure, labels))
    return [cache_case(CaseSource(name, data), settings, cache_) for name, data in inputs.items()]


def named(*patterns: str) -> dict:
    return {path.name.split(".")[0]: path for pattern in patterns for path in sorted(DATA.glob(pattern))}


def faults_of(cases: list[CachedCase]) -> dict[str, str]:
    with worker_pool(1, None, no_progress) as pool:
        _, faults = check_surfaces(cases, pool, mirror=False, allow_unusual=False, allow_repeats=False)
    return {source.name: cause for source, cause in faults.items()}


def correct_cohorts(cache_: ResultCache) -> dict[str, list[CachedCase]]:
    cohorts = {}
    masks = named("copd_lung_pairs/masks/*", "nsclc_lung_masks/*_lungs.nrrd", "chest_ct/masks/*")
    for lung, labels in (("right-lung", RIGHT), ("left-lung", LEFT)):
        lidc = read(cache_, lobe_masks(labels), lung)
        cohorts[f"{lung}, masks"] = lidc + read(cache_, masks, lung)
        cohorts[f"{lung}, CTs"] = read(cache_, named("chest_ct/*.nrrd", "dicom_series/4d*"), lung)
        cohorts[f"{lung}, clinical masks"] = read(cache_, named("nsclc*/*_lungs.nrrd", "chest_ct/masks/*"), lung)
    right_lungs = read(cache_, lobe_masks(RIGHT))
    cohorts["right lungs without a name, half cut off"] = (
        right_lungs[::2] + read(cache_, lobe_masks(RIGHT, cut=True))[1::2]
    )
    for lobe, labels in LOBES.items():
        cohorts[f"{lobe} lobes"] = read(cache_, lobe_masks(labels))
    cohorts["hippocampi"] = read(cache_, named("hippocampus_masks/*.gz"), labels=[1, 2])
    cohorts["vertebrae"] = read(cache_, named("verse_vertebrae/*.ply"))
    return cohorts


def count_false_refusals(cache_: ResultCache, draws: int, random: np.random.Generator) -> None:
    for kind, cases in correct_cohorts(cache_).items():
        refused = faults_of(cases)
        small_cohorts = [random.choice(cases, 3 + draw % 3, replace=False).tolist() for draw in range(draws)]
        small_faults = [faults for faults in map(faults_of, small_cohorts) if faults]
        print(
            f"{kind}: {len(refused)} of {len(cases)} refused; {len(small_faults)} of {draws} cohorts of 3 to 5 stopped"
        )
        for faults in (refused, *small_faults):
            for name, cause in faults.items():
                print(f"    {name}: {cause[:80]}")


def count_detections(cache_: ResultCache, draws: int, random: np.random.Generator) -> None:
    """Put one wrong mask among two to seven right lungs of other patients. No mask has a name."""
    right_lungs = read(cache_, lobe_masks(RIGHT))
    wrong_masks = {
        "both lungs": lobe_masks(RIGHT + LEFT),
        "a left lung": lobe_masks(LEFT),
        "no upper lobe": lobe_masks((5, 6)),
        "no middle lobe": lobe_masks((4, 6)),
        "no lower lobe": lobe_masks((4, 5)),
        "a lower lobe alone": lobe_masks((6,)),
        "2 mm voxels saved as 1 mm": lobe_masks(RIGHT, (2, 2, 2)),
        "0.8 × 0.8 × 2.5 mm saved as 1 mm": lobe_masks(RIGHT, (0.8, 0.8, 2.5)),
    }
    for kind, masks in wrong_masks.items():
        counts: Counter[str] = Counter()
        for draw in range(draws):
            patient, *others = random.choice(len(LOBE_MAPS), 3 + draw % 6, replace=False)
            cases = read(cache_, {"wrong": masks[f"lidc_{patient}"]}) + [right_lungs[other] for other in others]
            faults = faults_of(cases)
            counts["found"] += "wrong" in faults
            counts["others"] += len(faults.keys() - {"wrong"})
        print(f"{kind}: found in {counts['found']} of {draws} cohorts; {counts['others']} correct cases refused")


def main() -> None:
    draws = int(sys.argv[1]) if len(sys.argv) > 1 else 12
    with temporary_cache() as cache_:
        count_false_refusals(cache_, draws, np.random.default_rng(0))
        count_detections(cache_, draws, np.random.default_rng(1))


if __name__ == "__main__":
    main()
