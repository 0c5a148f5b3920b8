"""Measure `correct` and editing on real label maps, for the tables of docs/benchmarks.md.

    python benchmarks/correction.py [--development] [PART ...]

The parts are the keys of `PARTS`, and by default all of them run. The first ten LIDC cases train the models.
The next 13 were used to develop the method, and `--development` selects them. The remaining cases are the test set.
"""

import io
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyvista as pv
import SimpleITK as sitk
from scipy.stats import mannwhitneyu

import shapemc
from common import DATA, measured_command, seconds
from damage import KINDS, SITES, add_fault, random_site
from shapemc.arrays import Bools, Floats
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Selection, find_masks
from shapemc.cli.main import main as run_command
from shapemc.fitting.fault_detection import detect_faults
from shapemc.geometry.closest_points import kd_tree, signed_distances
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface

IS_DEVELOPMENT = "--development" in sys.argv
LIDC_FILES = sorted(DATA.glob("lidc_lobe_masks/*.nrrd"))
COPD_FILES = sorted(DATA.glob("copd_lung_pairs/masks/*.nrrd"))
HIPPOCAMPUS_FILES = sorted(DATA.glob("hippocampus_masks/*.nii.gz"))
LIDC_TRAINING = LIDC_FILES[:10]
LIDC_CASES = LIDC_FILES[10:23] if IS_DEVELOPMENT else LIDC_FILES[23:]
COPD_CASES = COPD_FILES[:10] if IS_DEVELOPMENT else COPD_FILES[10:]
HIPPOCAMPUS_TRAINING = HIPPOCAMPUS_FILES[:10]
HIPPOCAMPUS_CASES = HIPPOCAMPUS_FILES[10:22] if IS_DEVELOPMENT else HIPPOCAMPUS_FILES[22:]

LUNG_FAULT_RADII = (15, 40)  # mm, the range
HIPPOCAMPUS_FAULT_RADII = (4, 7)  # mm, the range
LUNG_MARGIN = 55  # mm of background around a lung, which holds the largest leak
HIPPOCAMPUS_MARGIN = 8  # voxels
DAMAGE_DISTANCE = 1.5  # mm; the damaged region is where the fault moved the surface farther than this
IMPROVED_ERROR_RATIO = 0.9  # a fault counts as improved if its error falls below this fraction
MAX_MEASURED_POINTS = 1500  # of one region, from which distances are measured

APEX_DRAG = 22  # mm upward
RANDOM_DRAG = 6  # mm, the standard deviation along each axis
SPEED_DENT_HALF_WIDTH = 30  # voxels


@dataclass
class Workspace:
    """A temporary folder, and the models that several parts share."""

    folder: Path

    @cached_property
    def models(self) -> dict[str, shapemc.Model]:
        right = shapemc.build(LIDC_TRAINING, self.folder / "right", structure="right-lung")
        return {
            "right": right.model,
            "pca": shapemc.learn(right.cohort, method="pca"),
            "density": shapemc.with_density(right.model),
        }

    def model_file(self, name: str) -> Path:
        """Save one of the `models`, and return the path of its file."""
        path = self.folder / f"{name}.shapemc"
        self.models[name].save(path)
        return path


class FaultMeasures(NamedTuple):
    """The result for one artificial fault. Errors are in mm and, except for the last, in the damaged region."""

    error_before: float
    error_of_pca_fit: float
    error_after: float
    error_elsewhere: float
    auc: float
    improved: float


def measure_faults(workspace: Workspace, smooth: bool = False, model_names: Sequence[str] = ("right",)) -> None:
    """Put a fault at each site of each lung, correct it with the command line, and print the errors."""
    results: dict[tuple[str, str], list[FaultMeasures]] = defaultdict(list)
    for case_number, path in enumerate(LIDC_CASES):
        rng = np.random.default_rng([case_number, smooth])
        mask = padded_right_lung(path, LUNG_MARGIN)
        truth = surface_of(image_of(mask))
        for site_number, site in enumerate(SITES):
            kind = KINDS[(case_number + site_number) % 2]
            centre, normal = random_site(truth, site, rng)
            radius = rng.uniform(*LUNG_FAULT_RADII)
            image = image_of(add_fault(mask, centre, normal, radius=radius, kind=kind, smooth=smooth, rng=rng))
            for name, measures in correct_and_measure(workspace, model_names, image, truth).items():
                for group in (site, kind, "all"):
                    results[name, group].append(measures)

    print("| model | faults | n | before mm | PCA fit mm | after mm | down by | elsewhere mm | AUC | improved |")
    for name, group in product(model_names, (*SITES, *KINDS, "all")):
        mean = FaultMeasures(*np.mean(results[name, group], axis=0))
        reduction = 1 - mean.error_after / mean.error_before
        print(
            f"| {name} | {group} | {len(results[name, group])} | {mean.error_before:.1f} | {mean.error_of_pca_fit:.1f} "
            f"| {mean.error_after:.2f} | {reduction:.0%} | {mean.error_elsewhere:.3f} | {mean.auc:.3f} "
            f"| {mean.improved:.0%} |"
        )


def correct_and_measure(
    workspace: Workspace, model_names: Sequence[str], image: sitk.Image, truth: Mesh
) -> dict[str, FaultMeasures]:
    """Run `shapemc correct` on a faulty label map with each of the models, and compare the results with the truth."""
    input_file = str(workspace.folder / "in.nrrd")
    output_file = str(workspace.folder / "out.nrrd")
    suspicion_file = str(workspace.folder / "suspicion.vtp")
    sitk.WriteImage(image, input_file)
    faulty = surface_of(image)
    region = DamagedRegion(truth, faulty)
    error_before, _ = region.errors(faulty)
    pca_fit = shapemc.fit(workspace.models["pca"], image, allow_unusual=True)  # A large fault may not look like a lung.
    error_of_pca_fit, _ = region.errors(pca_fit.mesh)

    results = {}
    for name in model_names:
        model_file = str(workspace.model_file(name))
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
            status = run_command(["correct", model_file, input_file, "-o", output_file, "--suspicion", suspicion_file])
        assert status == 0, messages.getvalue()
        error_after, error_elsewhere = region.errors(surface_of(sitk.ReadImage(output_file)))
        suspicion_map = pv.read(suspicion_file)
        results[name] = FaultMeasures(
            error_before=error_before,
            error_of_pca_fit=error_of_pca_fit,
            error_after=error_after,
            error_elsewhere=error_elsewhere,
            auc=area_under_roc_curve(suspicion_map["suspicion"], is_far_from(truth, suspicion_map.points)),
            improved=error_after < IMPROVED_ERROR_RATIO * error_before,
        )
    return results


def measure_undamaged(workspace: Workspace) -> None:
    """Print how many undamaged label maps `correct` returns unchanged."""
    lungs = learn_from_lidc(structure="lungs")
    for source, paths in (("LIDC", LIDC_CASES), ("COPD", COPD_CASES)):
        print_unchanged_count(f"{source}, right lung", workspace.models["right"], paths)
        print_unchanged_count(f"{source}, both lungs", lungs, paths)
    print_unchanged_count("LIDC, five lobes", learn_from_lidc(labels=[[4], [5], [6], [7], [8]]), LIDC_CASES)


def print_unchanged_count(title: str, model: shapemc.Model, paths: Sequence[Path]) -> None:
    changed_ml = []
    suggested_count = 0
    for path in paths:
        image = sitk.ReadImage(path)
        try:
            result = shapemc.correct(model, image)
        except shapemc.InputError as error:
            print(f"Refused {path.name}: {error}")
            continue
        count = np.count_nonzero(sitk.GetArrayViewFromImage(result.labels) != sitk.GetArrayViewFromImage(image))
        suggested_count += bool(result.suggestions)
        changed_ml.append(count * grid_of(image).voxel_volume / 1e3)
    unchanged = f"{changed_ml.count(0)} of {len(changed_ml)} unchanged"
    print(f"{title}: {unchanged}, at most {max(changed_ml):.1f} mL; {suggested_count} with suggestions")


def measure_refusals(workspace: Workspace) -> None:
    """Print how many other organs a model of right lungs refuses. They are given as meshes, which have no labels."""
    organ_labels = {"left-lung": [7, 8], "left lobe": [7], "upper lobe": [4], "middle lobe": [5], "lower lobe": [6]}
    organ_labels |= {"no upper lobe": [5, 6], "no middle lobe": [4, 6], "no lower lobe": [4, 5], "whole": [4, 5, 6]}
    selection = Selection.parse(list(organ_labels), list(organ_labels.values()))
    refusals = dict.fromkeys([*organ_labels, "ellipsoid"], 0)
    for path in LIDC_CASES:
        masks, _ = find_masks(sitk.ReadImage(path), selection)
        meshes: dict[str, Any] = {name: StructureSurface.from_mask(mask, None).mesh for name, mask in masks.items()}
        meshes["ellipsoid"] = pv.Sphere().scale(np.ptp(meshes["left-lung"].points, axis=0))
        for name, mesh in meshes.items():
            try:
                shapemc.fit(workspace.models["right"], mesh, space="LPS")
            except shapemc.InputError:
                refusals[name] += 1
    print(f"Refused of {len(LIDC_CASES)}:", refusals)


def measure_editing(workspace: Workspace) -> None:
    """Drag each lung's apex upward, and then ten random points in random directions, locally and globally."""
    model = workspace.models["right"]
    rng = np.random.default_rng(0)
    shapes = [shapemc.fit(model, path).detailed for path in LIDC_CASES]
    for reach in (None, np.inf):
        rows = []
        for shape in shapes:
            editor = shapemc.Editor(model, shape, reach=reach)
            apex = shape.points[:, 2].argmax()
            raised = editor.move([apex], [shape.points[apex] + (0, 0, APEX_DRAG)])
            growth = shape.with_points(raised.points).volume / shape.volume - 1

            indices = rng.choice(len(shape.points), 10, replace=False)
            drag = partial(editor.move, indices, shape.points[indices] + rng.normal(0, RANDOM_DRAG, (10, 3)))
            edit = drag()
            intersections = self_intersecting_faces(shape.with_points(edit.points)).sum()
            has_new_intersections = intersections > self_intersecting_faces(shape).sum()
            rows.append([growth, has_new_intersections, 1e3 * seconds(drag, 10), edit.misses.max()])
        growth, intersecting_fraction, milliseconds, miss = np.mean(rows, axis=0)
        print(
            f"reach {reach}: the apex adds {growth:.1%}; ten points cross the surface in {intersecting_fraction:.0%}, "
            f"take {milliseconds:.1f} ms, miss by {miss:.1g} mm"
        )


def measure_hippocampus(workspace: Workspace) -> None:
    """Correct each hippocampus as it is, and with one fault at a random point."""
    model = shapemc.learn(shapemc.correspond(HIPPOCAMPUS_TRAINING, labels=[1, 2]))
    rng = np.random.default_rng(0)
    rows = []
    for case_number, path in enumerate(HIPPOCAMPUS_CASES):
        image = sitk.ReadImage(path)
        mask = padded(Mask(sitk.GetArrayFromImage(image) > 0, grid_of(image)), [HIPPOCAMPUS_MARGIN] * 3)
        truth = surface_of(image_of(mask))
        index = rng.integers(len(truth.points))
        radius = rng.uniform(*HIPPOCAMPUS_FAULT_RADII)
        kind = KINDS[case_number % 2]
        faulty_mask = add_fault(
            mask, truth.points[index], truth.point_normals[index], radius=radius, kind=kind, smooth=False, rng=rng
        )

        result = shapemc.correct(model, image_of(faulty_mask))
        faulty = surface_of(image_of(faulty_mask))
        region = DamagedRegion(truth, faulty)
        error_before, _ = region.errors(faulty)
        error_after, _ = region.errors(result.mesh)
        is_unchanged_when_healthy = not shapemc.correct(model, image_of(mask)).faults
        rows.append([is_unchanged_when_healthy, bool(result.faults), error_before, error_after])
    unchanged, detected, error_before, error_after = np.mean(rows, axis=0)
    print(
        f"{len(rows)} cases: {unchanged:.0%} unchanged when healthy; {detected:.0%} of faults found, "
        f"{error_before:.2f} mm before and {error_after:.2f} mm after"
    )


def measure_reference(workspace: Workspace) -> None:
    """Print the distribution of the largest shape statistic in healthy lungs, which `SHAPE_REFERENCE` holds."""
    model = learn_from_lidc(structure="lungs")
    statistics = []
    for path in (*LIDC_CASES, *COPD_CASES):
        detections, _ = detect_faults(model, read_case(path, ReadSettings.for_model(model)).surfaces)
        statistics += [detection.largest_statistic for detection in detections]
    deviation = np.log(statistics).std(ddof=1)
    print(f"{len(statistics)} lungs: median {np.median(statistics):.2f}, deviation of the logarithm {deviation:.2f}")


def measure_speed(workspace: Workspace) -> None:
    """Time `fit` and `correct` on the largest label map, with a cube cut out of its chest wall."""
    image = sitk.ReadImage(max(LIDC_CASES, key=lambda path: path.stat().st_size))
    surface = StructureSurface.from_mask(right_lung(image), None).mesh
    centre, _ = random_site(surface, "chest wall", np.random.default_rng(0))
    cube = [
        slice(max(index - SPEED_DENT_HALF_WIDTH, 0), index + SPEED_DENT_HALF_WIDTH)
        for index in image.TransformPhysicalPointToIndex(centre)
    ]
    image[tuple(cube)] = 0
    source = workspace.folder / "native.nrrd"
    sitk.WriteImage(image, source, useCompression=True)

    for verb, function in (("fit", shapemc.fit), ("correct", shapemc.correct)):
        arguments = [verb, workspace.model_file("right"), source, "-o", workspace.folder / "out.vtp"]
        in_python = seconds(partial(function, workspace.models["right"], source), 2)
        as_command, _ = measured_command([sys.executable, "-m", "shapemc", *arguments])
        print(f"{verb}, {image.GetSize()} voxels: {in_python:.2f} s in Python, {as_command:.2f} s as a command")


class DamagedRegion:
    """The region in which a faulty surface differs from the true one."""

    def __init__(self, truth: Mesh, faulty: Mesh) -> None:
        self._truth = truth
        self._truth_is_damaged = is_far_from(faulty, truth.points)
        # A point of any other surface is in the region if its nearest point on either of these two surfaces is.
        self._tree = kd_tree(np.concatenate([truth.points, faulty.points]))
        self._is_damaged = np.concatenate([self._truth_is_damaged, is_far_from(truth, faulty.points)])

    def errors(self, mesh: Mesh) -> tuple[float, float]:
        """Return the mean distance in mm between the mesh and the truth, both ways: in the region, and elsewhere."""
        _, nearest = self._tree.query(mesh.points)
        mesh_is_damaged = self._is_damaged[nearest]
        in_region = self._mean_distance(mesh, mesh_is_damaged, self._truth_is_damaged)
        elsewhere = self._mean_distance(mesh, ~mesh_is_damaged, ~self._truth_is_damaged)
        return in_region, elsewhere

    def _mean_distance(self, mesh: Mesh, on_mesh: Bools, on_truth: Bools) -> float:
        distances = []
        for points, other in ((self._truth.points[on_truth], mesh), (mesh.points[on_mesh], self._truth)):
            stride = len(points) // MAX_MEASURED_POINTS + 1
            distances.append(np.abs(signed_distances(other, points[::stride])))
        return float(np.concatenate(distances).mean())


def is_far_from(mesh: Mesh, points: Floats) -> Bools:
    """Return which of the (n, 3) points are more than `DAMAGE_DISTANCE` from every point of a dense mesh."""
    distances, _ = kd_tree(mesh.points).query(points)
    return distances > DAMAGE_DISTANCE


def area_under_roc_curve(scores: Floats, is_positive: Bools) -> float:
    statistic = mannwhitneyu(scores[is_positive], scores[~is_positive]).statistic
    return statistic / is_positive.sum() / (~is_positive).sum()


def learn_from_lidc(**selection: Any) -> shapemc.Model:
    return shapemc.learn(shapemc.correspond(LIDC_TRAINING, **selection))


def right_lung(image: sitk.Image) -> Mask:
    masks, _ = find_masks(image, Selection.parse("right-lung"))
    return masks["right-lung"]


def padded_right_lung(path: Path, margin: float) -> Mask:
    """Return the right lung of a label map at its own resolution, with `margin` mm of background on every side."""
    mask = right_lung(sitk.ReadImage(path))
    return padded(mask, (margin / mask.grid.spacing).astype(int).tolist())


def padded(mask: Mask, widths: list[int]) -> Mask:
    """Return the mask with this many voxels of background at both ends of the axes i, j and k."""
    inside = np.pad(mask.inside, [(width, width) for width in widths[::-1]])
    return Mask(inside, mask.grid.subgrid(-np.array(widths, float), inside.shape[::-1]))


def image_of(mask: Mask) -> sitk.Image:
    return image_from_array(mask.grid, mask.inside.view(np.uint8))


def surface_of(image: sitk.Image) -> Mesh:
    mask = Mask.from_labels(sitk.GetArrayViewFromImage(image), grid_of(image), [1])
    return StructureSurface.from_mask(mask, None).mesh


PARTS: dict[str, Callable[[Workspace], None]] = {
    "faults": measure_faults,
    "smooth": partial(measure_faults, smooth=True),
    "priors": partial(measure_faults, model_names=("density", "pca")),
    "undamaged": measure_undamaged,
    "refusals": measure_refusals,
    "editing": measure_editing,
    "hippocampus": measure_hippocampus,
    "reference": measure_reference,
    "speed": measure_speed,
}

if __name__ == "__main__":
    selected_parts = [argument for argument in sys.argv[1:] if argument != "--development"]
    with TemporaryDirectory() as folder:
        shared_workspace = Workspace(Path(folder))
        for part in selected_parts or PARTS:
            print(f"\n## {part}")
            PARTS[part](shared_workspace)
