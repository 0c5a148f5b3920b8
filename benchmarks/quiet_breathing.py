"""Predictions of quiet breaths, scored at expert landmarks.

    python benchmarks/quiet_breathing.py [popi] [dirlab]

popi: POPI's breath, from the physical prior alone, from a model of the COPD pairs, and from a model of DIR-Lab's
    landmarks. POPI set no constant. It also gives the envelope of a ball in the upper right lung.
dirlab: each of DIR-Lab's ten quiet breaths from the prior alone. They set the prior's constants. They have no scans,
    so their lungs and their tidal volumes are the estimates of `motion.build`.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.stats import chi2

import shapemc
from common import DATA
from motion import CASES as COPD_CASES
from shapemc import motion
from shapemc.arrays import Floats, dot_products, lengths
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.lung_segmentation import RIGHT
from shapemc.io.points import read_point_pairs
from shapemc.motion.landmark_lungs import estimate_lungs

POPI = DATA / "popi_landmarks"
POPI_TIDAL_LITRES = 0.39
POPI_OUTSIDE_LUNGS = [5, 6, 19, 35]  # the rows of the landmarks on the chest wall, the spine and the bronchi
BALL_RADIUS = 20  # mm
DOME_RADIUS = 15  # mm around the top of the diaphragm, over which its height is averaged


def dirlab_landmarks(kind: str, number: int) -> tuple[Floats, Floats]:
    """Return the inhale points and the exhale points in LPS mm. The files' third axis points to the feet."""
    table = np.loadtxt(DATA / "dirlab_4dct_landmarks" / kind / f"case{number:02}.csv", delimiter=",", skiprows=1)
    at_exhale, at_inhale = np.hsplit(table * [1, 1, -1, 1, 1, -1], 2)
    return at_inhale, at_exhale


def dirlab_cases() -> list[motion.MotionCase]:
    return [motion.MotionCase(f"{number:02}", landmarks=dirlab_landmarks("dense", number)) for number in range(1, 11)]


def score(prediction: motion.Prediction, at_inhale: Floats, at_exhale: Floats) -> tuple[float, float]:
    """Return the mean error in mm, and the fraction of the landmarks within their 95% ellipsoids."""
    errors = prediction.field()(at_inhale) - at_exhale
    whitened = np.linalg.solve(prediction.covariances(at_inhale), errors[..., None])[..., 0]
    return lengths(errors).mean(), np.mean(dot_products(errors, whitened) < chi2.ppf(0.95, 3))


def right_lung(ct: Path) -> tuple[Floats, float]:
    """Return the (n, 3) voxel centres of the right lung, and the height of the top of its diaphragm, in mm.

    The height is read as on an image: in each column of voxels, where the CT is halfway between lung and soft tissue.
    """
    image = sitk.DICOMOrient(sitk.ReadImage(ct), "LPS")
    grid = grid_of(image)
    hounsfield = sitk.GetArrayFromImage(image).astype(float)
    inside = sitk.GetArrayFromImage(shapemc.segment_lungs(image)) == RIGHT
    points = grid.points()

    # The dome is the highest floor of the lung among the columns that are long and away from its outline.
    column_lengths = inside.sum(axis=0)
    is_central = ndimage.binary_erosion(column_lengths > column_lengths.max() / 2, iterations=2)
    floors = inside.argmax(axis=0)
    top = np.unravel_index(np.where(is_central, floors, -1).argmax(), floors.shape)
    heights = []
    for j, i in np.argwhere(is_central & (lengths(points[0] - points[0][top]) <= DOME_RADIUS)):
        column = slice(floors[j, i] - 3, floors[j, i] + 3)
        tissue = np.interp(hounsfield[column, j, i], [np.median(hounsfield[inside]), 0], [0, 1])
        heights.append(points[column.start, j, i, 2] + (tissue.sum() - 0.5) * grid.spacing[2])
    return points[inside], float(np.median(heights))


def benchmark_popi(folder: Path) -> None:
    """Print the scores on POPI of each model, from the tidal volume and from the diaphragm, and the ball's envelope."""
    inhale = POPI / "inhale.nrrd"
    exhale = POPI / "exhale.nrrd"
    pairs = [np.delete(points, POPI_OUTSIDE_LUNGS, axis=0) for points in read_point_pairs(POPI / "landmarks.csv")]
    lung_points, inhale_dome = right_lung(inhale)
    diaphragm = right_lung(exhale)[1] - inhale_dome
    print(f"No motion: {lengths(pairs[1] - pairs[0]).mean():.2f} mm. The right diaphragm rises by {diaphragm:.1f} mm.")

    heights = lung_points[:, 2]
    centre = lung_points[heights > heights.min() + 2 / 3 * np.ptp(heights)].mean(axis=0)
    grid = shapemc.Grid.around(centre[None], spacing=2, margin=2 * BALL_RADIUS)
    ball = image_from_array(grid, (lengths(grid.points() - centre) < BALL_RADIUS).astype(np.uint8))
    measured = motion.measure([inhale, exhale], tumour=ball, drawn_on="inhale").tumour
    assert measured is not None
    in_itv = sitk.GetArrayFromImage(measured.itv) > 0

    models = {
        "prior alone": None,
        "COPD model": motion.build(COPD_CASES, folder / "copd").model,
        "DIR-Lab model": motion.build(dirlab_cases(), folder / "dirlab").model,
    }
    for name, model in models.items():
        from_volume = motion.predict(model, inhale, tidal_volume=POPI_TIDAL_LITRES)
        from_diaphragm = motion.predict(model, inhale, diaphragm=diaphragm)
        for known, prediction in (("tidal volume", from_volume), ("diaphragm", from_diaphragm)):
            error, coverage = score(prediction, *pairs)
            share = f"{prediction.training_share:.0%} from training breaths"
            print(f"{name}, {known}: {error:.2f} mm, {coverage:.0%} in their 95% ellipsoids, {share}")
        envelope = from_volume.envelope_parts(ball)
        on_itv = sitk.Resample(envelope.labels, measured.itv, interpolator=sitk.sitkNearestNeighbor)
        held = np.mean(sitk.GetArrayFromImage(on_itv)[in_itv] > 0)
        ratio = (envelope.swept_ml + envelope.margin_ml) / envelope.segment_ml
        margin = envelope.margin_mm.round(1)
        print(f"  {envelope}: {ratio:.2f} times the ball, margin {margin} mm, {held:.1%} of the measured ITV")


def benchmark_dirlab(folder: Path) -> None:
    """Print the mean scores of the physical prior on DIR-Lab's ten patients, from their tidal volumes."""
    rows = []
    for case in motion.build(dirlab_cases(), folder / "dirlab").quality:
        lungs = estimate_lungs(dirlab_landmarks("dense", int(case.case))[0], ())
        at_inhale, at_exhale = dirlab_landmarks("expert300", int(case.case))
        prediction = motion.predict(None, lungs, tidal_volume=case.tidal_litres, spacing=12)
        rows.append([*score(prediction, at_inhale, at_exhale), lengths(at_exhale - at_inhale).mean(), case.depth])
    errors, coverages, motions, depths = np.transpose(rows)
    print(f"Depths {depths.min():.2f} to {depths.max():.2f}, mean {depths.mean():.2f}.")
    print(f"No motion: {motions.mean():.2f} mm")
    print(f"Prior alone: {errors.mean():.2f} mm, {coverages.mean():.0%} in their 95% ellipsoids", end=" ")
    print(f"(the worst patient {coverages.min():.0%})")


def main() -> None:
    benchmarks = {"popi": benchmark_popi, "dirlab": benchmark_dirlab}
    with TemporaryDirectory() as folder:
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name](Path(folder))


if __name__ == "__main__":
    main()
