"""Measure `correct` with a CT as evidence, for the tables of docs/benchmarks.md, and draw docs/images/tumours.png.

    python benchmarks/tumours.py [--development]

The real tumours are two CTs with the clinic's contours. The simulated lesions are parts of a lung that are painted with
the density of soft tissue. `--development` selects the scans on which the constants were set. The two real tumours were
in view during development too.
"""

import sys
from collections import defaultdict
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import shapemc
from common import DATA
from shapemc.arrays import Bools
from shapemc.imaging.images import grid_of, image_from_array

TRAINING_CASES = 10
TUMOUR_SCANS = ("lung1_001", "lung1_002")
TEST_SCANS = ("chest_ct/radiogenomics_R01-001.nrrd", "chest_ct/popi_phase00.nrrd", "chest_ct/uiip_001.nrrd")
DEVELOPMENT_SCANS = (
    "chest_ct_fullres/lidc_0001.nii.gz",
    "dicom_series/4dlung_113_phase40",
    "chest_ct/uiip_002.nrrd",
    "chest_ct/cip_ct64.nrrd",
    "chest_ct/slicer_ctchest4.nrrd",
)

# The fraction of one lung that a lesion takes, and its direction as (lateral, posterior, superior).
LESIONS = {"apex": (0.08, (0, 0, 1)), "side": (0.15, (1, 0, 0.2)), "back": (0.25, (0, 1, -0.3))}
LESION_HU = 30
LESION_NOISE_HU = 12
WAVE_HEIGHT = 6  # mm; a lesion's inner border is wavy
WAVE_NUMBER = 0.08  # radians per mm
FAT_HU = (-190, -50)
AIR_HU = -300  # a voxel beside one below this is not counted as fat, because it may hold some air

CREDIT = "CTs: NSCLC-Radiomics (Aerts et al. 2014), TCIA, CC BY-NC 3.0"
PICTURE_REDUCTION = 2
CREDIT_HEIGHT = 24  # pixels


def main() -> None:
    training_files = sorted(DATA.glob("lidc_lobe_masks/*.nrrd"))[:TRAINING_CASES]
    model = shapemc.learn(shapemc.correspond(training_files, structure="lungs"))
    draw_figure([measure_tumour(model, name) for name in TUMOUR_SCANS])
    measure_lesions(model, DEVELOPMENT_SCANS if "--development" in sys.argv else TEST_SCANS)


def measure_tumour(model: shapemc.Model, name: str) -> shapemc.Correction:
    """Print how much of a real tumour the corrected lungs hold, how much fat they took in, and what they lost."""
    folder = DATA / "nsclc_lung_masks"
    ct = sitk.ReadImage(folder / f"{name}.nrrd")
    tumour = sitk.GetArrayFromImage(sitk.ReadImage(folder / f"{name}_gtv.nrrd")) == 1
    result = shapemc.correct(model, ct)
    before = sitk.GetArrayFromImage(result.apply("none").labels) > 0
    after = sitk.GetArrayFromImage(result.labels) > 0

    hu = ndimage.median_filter(sitk.GetArrayFromImage(ct), 3)
    is_fat = (hu > FAT_HU[0]) & (hu < FAT_HU[1]) & (ndimage.minimum_filter(hu, 3) > AIR_HU) & ~tumour
    fat_ml = np.count_nonzero(after & ~before & is_fat) * grid_of(ct).voxel_volume / 1e3
    inside = f"{before[tumour].mean():.0%} of the tumour inside before and {after[tumour].mean():.0%} after"
    print(f"{name}: {inside}, {fat_ml:.1f} mL of fat added, {result.removed_ml:.1f} mL removed")
    for region in result.regions:
        print(f"  {region.describe()}")
    return result


def measure_lesions(model: shapemc.Model, scans: tuple[str, ...]) -> None:
    """Correct each scan as it is and with each lesion, and print the changes."""
    rng = np.random.default_rng(0)
    results = defaultdict(list)
    for scan_number, name in enumerate(scans):
        ct = shapemc.read_image(DATA / name)
        result = shapemc.correct(model, ct)
        print(f"{name} as it is: {result}")
        lungs = sitk.GetArrayFromImage(result.apply("none").labels)
        near_lungs = ndimage.binary_dilation(lungs > 0)
        for lesion_number, lesion_name in enumerate(LESIONS):
            label = 1 + (scan_number + lesion_number) % 2
            diseased, lesion = paint_lesion(ct, lungs == label, lesion_name, is_left=label == 2, rng=rng)
            corrected = sitk.GetArrayFromImage(shapemc.correct(model, diseased).labels) > 0
            results[lesion_name].append((corrected[lesion].mean(), np.sum(corrected & ~near_lungs) / lesion.sum()))
    for lesion_name, rows in results.items():
        recovered, spilled = np.mean(rows, axis=0)
        print(f"{lesion_name}: {recovered:.0%} recovered, {spilled:.0%} of its volume added outside the lungs")


def paint_lesion(
    ct: sitk.Image, lung: Bools, name: str, *, is_left: bool, rng: np.random.Generator
) -> tuple[sitk.Image, Bools]:
    """Return the CT with one of the `LESIONS` in a lung, and the mask of the lesion."""
    fraction, (lateral, posterior, superior) = LESIONS[name]
    grid = grid_of(ct)
    # The voxels at the lung's border hold some air, so they are painted too.
    voxels = np.argwhere(ndimage.binary_dilation(lung))
    points = grid.to_world(voxels[:, ::-1].astype(float))
    waves = np.sin(points @ rng.normal(0, WAVE_NUMBER, (3, 2))).sum(axis=1)
    heights = points @ (lateral if is_left else -lateral, posterior, superior) + WAVE_HEIGHT * waves
    painted = np.zeros_like(lung)
    painted[tuple(voxels[heights > np.quantile(heights[lung[tuple(voxels.T)]], 1 - fraction)].T)] = True

    hu = sitk.GetArrayFromImage(ct).astype(np.int16)
    painted &= lung | (hu < FAT_HU[0])
    hu[painted] = rng.normal(LESION_HU, LESION_NOISE_HU, painted.sum())
    return image_from_array(grid, hu), painted & lung


def draw_figure(results: list[shapemc.Correction]) -> None:
    """Write the pictures of the largest region of each result, one above the other."""
    with TemporaryDirectory() as folder:
        files = [BytesIO(result.save_pictures(folder)[0].read_bytes()) for result in results]
    pictures = [Image.open(file).reduce(PICTURE_REDUCTION) for file in files]
    width, height = pictures[0].size
    figure = Image.new("RGB", (width, len(pictures) * height + CREDIT_HEIGHT), "white")
    for row, picture in enumerate(pictures):
        figure.paste(picture, (0, row * height))
    ImageDraw.Draw(figure).text((6, len(pictures) * height + 4), CREDIT, "black", ImageFont.load_default(13))
    figure.save(Path(__file__).parents[1] / "docs/images/tumours.png", optimize=True)


if __name__ == "__main__":
    main()
