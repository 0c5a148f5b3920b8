"""Measure `fit` on painted slices, clicks and cut-off scans, for the tables of docs/benchmarks.md.

    python benchmarks/fitting.py [--development | --calibrate] [PART ...]

The parts are the keys of `PARTS`, and by default all of them run. The first ten cases of each organ train its model.
The next 13 lungs and 12 hippocampi were used to develop the method, and `--development` selects them. The remaining
cases are the test set. With `--calibrate`, each training case is fitted by a model of the other nine. The column "z" is
the root mean square of the volume's error in standard deviations, which is 1 if the intervals have the right width.

The part `peer` needs the package itk-morphologicalcontourinterpolation, which is Slicer's "Fill between slices".
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import shapemc
from common import DATA
from shapemc.arrays import Bools, Floats, lengths
from shapemc.cases.structures import Selection, find_masks
from shapemc.fitting.solver import Z_90
from shapemc.geometry.closest_points import closest_points, kd_tree
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface

LUNG_FILES = sorted(DATA.glob("lidc_lobe_masks/*.nrrd"))
HIPPOCAMPUS_FILES = sorted(DATA.glob("hippocampus_masks/*.nii.gz"))
TRAINING_CASES = 10
LUNG_VOXEL = 1.5  # mm; lungs are smoothed by `LUNG_BLUR` mm and resampled, as the independent scorer does
LUNG_BLUR = 2.0
MARGIN_VOXELS = 6
MEASURED_POINTS = 1500  # of the true surface, from which distances are measured
CLICKS = 12

# Each slice is (axis of the array, share of the structure's extent). Axis 0 is axial, 1 coronal and 2 sagittal.
Plan = Sequence[tuple[int, float]]
PLANS: dict[str, Plan] = {
    "3 crossing": [(0, 0.5), (1, 0.6), (2, 0.4)],
    "5 axial": [(0, share) for share in (0.1, 0.3, 0.5, 0.7, 0.9)],
    "9 axial": [(0, share) for share in np.linspace(0.04, 0.96, 9).tolist()],
}


@dataclass(frozen=True)
class Organ:
    """A structure's files, how to read it, and the number of its first test case."""

    name: str
    files: tuple[Path, ...]
    structure: str | None
    labels: tuple[int, ...] | None
    first_test_case: int


RIGHT_LUNG = Organ("right lung", tuple(LUNG_FILES), "right-lung", None, 23)
LEFT_LUNG = Organ("left lung", tuple(LUNG_FILES), "left-lung", None, 23)
HIPPOCAMPUS = Organ("hippocampus", tuple(HIPPOCAMPUS_FILES), None, (1, 2), 22)
ORGANS = (RIGHT_LUNG, LEFT_LUNG, HIPPOCAMPUS)


@dataclass(frozen=True, eq=False)
class Trial:
    """The true mask of one case, and a model that has not learned from it."""

    model: shapemc.Model
    mask: Mask
    seed: int

    @cached_property
    def surface(self) -> Mesh:
        return StructureSurface.from_mask(self.mask, None).mesh

    def image(self, voxels: Bools) -> sitk.Image:
        return image_from_array(self.mask.grid, voxels.astype(np.uint8))

    def fit(self, voxels: Bools, start: shapemc.Fit | None = None) -> shapemc.Fit:
        return shapemc.fit(self.model, self.image(voxels), labels=[1], start=start)

    def distance(self, mesh: Mesh) -> float:
        """Return the mean distance in mm between the mesh and the true surface, in both directions."""
        means = []
        for source, target in ((mesh, self.surface), (self.surface, mesh)):
            points = source.points[:: len(source.points) // MEASURED_POINTS + 1]
            means.append(lengths(closest_points(target, points)[0] - points).mean())
        return float(np.mean(means))

    def scores(self, result: shapemc.Fit) -> list[float]:
        """Return the surface's error in mm, and the volume's relative error and the half width of its interval."""
        litres = self.mask.volume / 1e6
        half_width = result.volume_interval[1] - result.volume
        return [self.distance(result.detailed), result.volume / litres - 1, half_width / litres]


@cache
def trials(organ: Organ) -> list[Trial]:
    """Return the cases of an organ that the command line selects, each with its model."""
    cohort = shapemc.correspond(organ.files[:TRAINING_CASES], structure=organ.structure, labels=organ.labels)
    if "--calibrate" in sys.argv:
        numbers = range(TRAINING_CASES)
        models = [shapemc.learn(np.delete(cohort.shapes, case, axis=0), faces=cohort.domain.faces) for case in numbers]
    else:
        is_development = "--development" in sys.argv
        start = TRAINING_CASES if is_development else organ.first_test_case
        numbers = range(start, organ.first_test_case if is_development else len(organ.files))
        models = [shapemc.learn(cohort)] * len(numbers)
    return [Trial(model, true_mask(organ, case), case) for model, case in zip(models, numbers, strict=True)]


def true_mask(organ: Organ, case: int) -> Mask:
    masks, _ = find_masks(shapemc.read_image(organ.files[case]), Selection.parse(organ.structure, organ.labels))
    (mask,) = masks.values()
    if organ is not HIPPOCAMPUS:
        values, grid = mask.blur_and_resample(np.full(3, LUNG_BLUR), LUNG_VOXEL)
        mask = Mask(values > 0.5, grid)
    inside = np.pad(mask.inside, MARGIN_VOXELS)
    return Mask(inside, mask.grid.subgrid(np.full(3, -float(MARGIN_VOXELS)), inside.shape[::-1]))


def painted(inside: Bools, plan: Plan) -> Bools:
    """Return the [k, j, i] voxels of a structure that lie in the slices of a plan."""
    kept = np.zeros_like(inside)
    for axis, share in plan:
        layers = np.moveaxis(inside, axis, 0)
        filled = np.flatnonzero(layers.any(axis=(1, 2)))
        index = filled[round(share * (len(filled) - 1))]
        np.moveaxis(kept, axis, 0)[index] = layers[index]
    return kept


def clicks(surface: Mesh, rng: np.random.Generator) -> Iterator[tuple[str, Floats]]:
    """Yield the name and the (n, 3) points of each style of clicking."""
    points = rng.choice(surface.points, 5000)
    chosen = points[:1]
    while len(chosen) < CLICKS:
        chosen = np.vstack([chosen, points[kd_tree(chosen).query(points)[0].argmax()]])
    yield "as far apart as possible", chosen
    for _ in range(8):
        _, regions = kd_tree(chosen).query(points)
        chosen = np.array([points[regions == region].mean(axis=0) for region in range(CLICKS)])
    yield "in the middle of equal regions", points[kd_tree(points).query(chosen)[1]]
    yield "at random", points[-CLICKS:]


def cuts(inside: Bools) -> Iterator[tuple[str, slice]]:
    """Yield the name and the remaining axial slices of each way to cut a structure off."""
    areas = inside.sum(axis=(1, 2))
    shares = np.cumsum(areas) / areas.sum()
    filled = np.flatnonzero(areas)
    yield "base, a quarter of the height", slice(int(filled[len(filled) // 4]), None)
    for share in (0.1, 0.25, 0.4):
        yield f"base, {share:.0%} of the volume", slice(int(np.searchsorted(shares, share)), None)
    for share in (0.1, 0.25, 0.4):
        yield f"apex, {share:.0%} of the volume", slice(int(np.searchsorted(shares, 1 - share)))


def print_scores(rows: Iterable[tuple[str, list[float]]]) -> None:
    tables = defaultdict(list)
    for name, row in rows:
        tables[name].append(row)
    print("| | n | surface error, mm | volume error | signed | 90% interval | volumes inside it | z |")
    for name, table in tables.items():
        distances, errors, half_widths = np.transpose(table)
        z = Z_90 * np.sqrt(np.mean((errors / half_widths) ** 2))
        print(
            f"| {name} | {len(table)} | {distances.mean():.2f} | {np.abs(errors).mean():.1%} | {errors.mean():+.1%} "
            f"| ±{half_widths.mean():.1%} | {np.mean(np.abs(errors) < half_widths):.0%} | {z:.2f} |"
        )


def measure_slices() -> None:
    print_scores(
        (f"{organ.name}, {name}", trial.scores(trial.fit(painted(trial.mask.inside, plan))))
        for organ in ORGANS
        for trial in trials(organ)
        for name, plan in PLANS.items()
    )


def measure_clicks() -> None:
    rows = []
    for organ in ORGANS:
        for trial in trials(organ):
            for style, points in clicks(trial.surface, np.random.default_rng(trial.seed)):
                name = f"{'hippocampi' if organ is HIPPOCAMPUS else 'lungs'}, {style}"
                rows.append((name, trial.scores(shapemc.fit(trial.model, points, space="LPS"))))
    print_scores(rows)


def measure_cuts() -> None:
    rows = []
    for trial in trials(RIGHT_LUNG) + trials(LEFT_LUNG):
        image = trial.image(trial.mask.inside)
        for name, remaining in cuts(trial.mask.inside):
            rows.append((name, trial.scores(shapemc.fit(trial.model, image[:, :, remaining], labels=[1]))))
    print_scores(rows)


def measure_next_slice() -> None:
    """Paint the middle axial slice, and then four times the slice that the fit asks for, with a refit each time."""
    rows = []
    for organ in (RIGHT_LUNG, HIPPOCAMPUS):
        for trial in trials(organ):
            voxels = painted(trial.mask.inside, [(0, 0.5)])
            result = trial.fit(voxels)
            for count in range(2, 6):
                advice = result.next_slice
                assert advice is not None and advice.axis is not None
                layer = np.moveaxis(trial.mask.inside, 2 - advice.axis, 0)[advice.index]
                np.moveaxis(voxels, 2 - advice.axis, 0)[advice.index] = layer
                result = trial.fit(voxels, start=result)
                if count in (3, 5):
                    rows.append((f"{organ.name}, {count} advised slices", trial.scores(result)))
    print_scores(rows)


def measure_peer() -> None:
    import itk

    for organ in (RIGHT_LUNG, HIPPOCAMPUS):
        for name in ("5 axial", "9 axial"):
            distances = []
            for trial in trials(organ):
                image = itk.image_from_array(painted(trial.mask.inside, PLANS[name]).astype(np.int16))
                filled = itk.array_from_image(itk.morphological_contour_interpolator(image)) > 0
                distances.append(trial.distance(StructureSurface.from_mask(Mask(filled, trial.mask.grid), None).mesh))
            print(f"Fill between slices, {organ.name}, {name}: {np.mean(distances):.2f} mm")


def measure_speed() -> None:
    """Time a fit to five slices of a whole CT's grid, and the refit after a sixth."""
    model = trials(RIGHT_LUNG)[0].model
    image = shapemc.read_image(LUNG_FILES[-1])
    grid: Grid = grid_of(image)
    inside = np.isin(sitk.GetArrayViewFromImage(image) & 0xFF, (4, 5, 6))  # the low byte is the lobe
    result = None
    for name, plan in (("fit", PLANS["5 axial"]), ("refit", [*PLANS["5 axial"], (1, 0.6)])):
        drawing = image_from_array(grid, painted(inside, plan).astype(np.uint8))
        times = [time.process_time()]
        result = shapemc.fit(model, drawing, labels=[1], start=result)
        times.append(time.process_time())
        assert result.next_slice is not None
        times.append(time.process_time())
        assert result.labels is not None
        times.append(time.process_time())
        fitting, advising, labelling = np.diff(times)
        print(f"{name} on {grid}: {fitting:.2f} s of CPU, next slice {advising:.2f} s, label map {labelling:.2f} s")


PARTS: dict[str, Callable[[], None]] = {
    "slices": measure_slices,
    "clicks": measure_clicks,
    "cuts": measure_cuts,
    "next": measure_next_slice,
    "speed": measure_speed,
    "peer": measure_peer,
}


def main() -> None:
    for name in [argument for argument in sys.argv[1:] if not argument.startswith("--")] or PARTS:
        print(f"\n{name}")
        PARTS[name]()


if __name__ == "__main__":
    main()
