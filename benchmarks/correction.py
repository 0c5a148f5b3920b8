"""`correct`, `fit` and editing on real label maps. Give the names of the parts to run; by default all.

The first ten cases train the models, the next 13 served to develop the method (`--development`), and the rest test it.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyvista as pv
import SimpleITK as sitk
from scipy.stats import mannwhitneyu

import shapemc
from common import DATA, measured_command, seconds
from damage import KINDS, SITES, damaged, site_on
from shapemc.arrays import Floats
from shapemc.cases.structures import Selection, find_structures
from shapemc.cli.main import main as command
from shapemc.geometry.closest_points import kd_tree, signed_distances
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface

FILES = sorted(DATA.glob("lidc_lobe_masks/*.nrrd"))
DEVELOPMENT = "--development" in sys.argv
CASES = FILES[10:23] if DEVELOPMENT else FILES[23:]
OTHER_SOURCE = sorted(DATA.glob("copd_lung_pairs/masks/*.nrrd"))[slice(10) if DEVELOPMENT else slice(10, None)]
MOVED = 1.5  # mm: the damaged region is where the surface moved further


@dataclass
class Bench:
    folder: Path

    @cached_property
    def models(self) -> dict[str, shapemc.Model]:
        right, left = (shapemc.build(FILES[:10], self.folder / s, structure=f"{s}-lung") for s in ("right", "left"))
        pca, dense = shapemc.learn(right.cohort, method="pca"), shapemc.with_density(right.model)
        return {"right": right.model, "left": left.model, "pca": pca, "density": dense}

    def model_of(self, **selection: Any) -> shapemc.Model:
        return shapemc.learn(shapemc.correspond(FILES[:10], **selection))

    def file(self, model: str) -> Path:
        self.models[model].save(path := self.folder / f"{model}.shapemc")
        return path


def lung(path: Path, margin: float = 55) -> Mask:
    """The right lung at its own resolution, with room for leaks."""
    (mask,) = find_structures(sitk.ReadImage(path), Selection.parse("right-lung")).masks.values()
    pad = (margin / mask.grid.spacing).astype(int)
    inside = np.pad(mask.inside, [(side, side) for side in pad[::-1]])
    return Mask(inside, mask.grid.subgrid(-1.0 * pad, inside.shape[::-1]))


def image_of(mask: Mask) -> sitk.Image:
    return image_from_array(mask.grid, mask.inside.view(np.uint8))


def surface_of(image: sitk.Image) -> Mesh:
    return StructureSurface.from_mask(
        Mask.from_labels(sitk.GetArrayViewFromImage(image), grid_of(image), [1]), None
    ).mesh


def distances(points: Floats, mesh: Mesh) -> Floats:
    return np.abs(signed_distances(mesh, points[:: len(points) // 1500 + 1]))


def errors(truth: Mesh, faulty: Mesh, results: list[Mesh]) -> Iterator[tuple[float, float]]:
    """For each result, the mean distance from the truth, both ways, in the damaged region and elsewhere."""
    lost, made = (kd_tree(b.points).query(a.points)[0] > MOVED for a, b in ((truth, faulty), (faulty, truth)))
    tree, flags = kd_tree(np.r_[truth.points, faulty.points]), np.r_[lost, made]
    for mesh in results:
        inside = flags[tree.query(mesh.points)[1]]
        pairs = ((truth.points[lost], mesh.points[inside]), (truth.points[~lost], mesh.points[~inside]))
        near, far = (np.r_[distances(true, mesh), distances(found, truth)].mean() for true, found in pairs)
        yield near, far


def auc(scores: Floats, positive: np.ndarray) -> float:
    return mannwhitneyu(scores[positive], scores[~positive]).statistic / positive.sum() / (~positive).sum()


def faults(bench: Bench, smooth: bool = False, models: tuple[str, ...] = ("right",)) -> None:
    rows: dict[tuple[str, str], list[list[float]]] = {}
    source, out, suspicion = (str(bench.folder / name) for name in ("in.nrrd", "out.nrrd", "suspicion.vtp"))
    for number, path in enumerate(CASES):
        mask, rng = lung(path), np.random.default_rng([number, smooth])
        truth = surface_of(image_of(mask))
        for index, site in enumerate(SITES):
            kind = KINDS[(number + index) % 2]
            image = image_of(damaged(mask, *site_on(truth, site, rng), rng.uniform(15, 40), kind, smooth, rng))
            sitk.WriteImage(image, source)
            faulty, plain = surface_of(image), shapemc.fit(bench.models["pca"], image).mesh
            for model in models:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    status = command(["correct", str(bench.file(model)), source, "-o", out, "--suspicion", suspicion])
                assert status == 0, (path.name, site)
                before, pca, after = errors(truth, faulty, [faulty, plain, surface_of(sitk.ReadImage(out))])
                shown = pv.read(suspicion)
                score = auc(shown["suspicion"], kd_tree(truth.points).query(shown.points)[0] > MOVED)
                for group in (site, kind, "all"):
                    rows.setdefault((model, group), []).append(
                        [before[0], pca[0], *after, score, after[0] < 0.9 * before[0]]
                    )
    print("| model | faults | n | before mm | PCA fit mm | after mm | down by | elsewhere mm | AUC | improved |")
    for model, group in product(models, (*SITES, *KINDS, "all")):
        old, pca_fit, new, elsewhere, area, found = np.mean(rows[model, group], axis=0)
        figures = (
            f"{old:.1f} | {pca_fit:.1f} | {new:.2f} | {1 - new / old:.0%} | {elsewhere:.3f} | {area:.3f} | {found:.0%}"
        )
        print(f"| {model} | {group} | {len(rows[model, group])} | {figures} |")


def undamaged(bench: Bench) -> None:
    models = {"right": bench.models["right"], "left": bench.models["left"], "both": bench.model_of(structure="lungs")}
    lobes = "LIDC", CASES, "three right lobes", bench.model_of(labels=[[4], [5], [6]])
    lungs = [(*source, *model) for source in (("LIDC", CASES), ("COPD", OTHER_SOURCE)) for model in models.items()]
    for source, paths, name, model in [*lungs, lobes]:
        changed = []
        for path in paths:
            try:
                labels = shapemc.correct(model, image := sitk.ReadImage(path)).labels
            except shapemc.InputError as error:
                print(f"Refused {path.name}: {error}")
                continue
            count = np.count_nonzero(sitk.GetArrayViewFromImage(labels) != sitk.GetArrayViewFromImage(image))
            changed.append(count * grid_of(image).voxel_volume / 1e3)
        print(f"{source}, {name}: {changed.count(0)} of {len(changed)} unchanged, at most {max(changed):.1f} mL")


def strangers(bench: Bench) -> None:
    """What a model of right lungs refuses. Each comes as a mesh, so that no label gives it away."""
    choices = {"left-lung": [7, 8], "left lobe": [7], "upper lobe": [4], "middle lobe": [5], "lower lobe": [6]}
    refused = dict.fromkeys([*choices, "ellipsoid"], 0)
    for image in map(sitk.ReadImage, CASES):
        masks = find_structures(image, Selection.parse(list(choices), list(choices.values()))).masks
        meshes = {name: StructureSurface.from_mask(mask, None).mesh for name, mask in masks.items()}
        for name, mesh in (
            meshes | {"ellipsoid": pv.Sphere().scale(np.ptp(meshes["left-lung"].points, axis=0))}
        ).items():
            try:
                shapemc.fit(bench.models["right"], mesh, space="LPS")
            except shapemc.InputError:
                refused[name] += 1
    print(f"Refused of {len(CASES)}:", refused)


def editing(bench: Bench) -> None:
    """The apex is dragged up by 22 mm, and ten random points by 6 mm along each axis."""
    model, rng = bench.models["right"], np.random.default_rng(0)
    shapes = [shapemc.fit(model, path).detailed for path in CASES]
    for reach in (None, np.inf):
        rows = []
        for shape in shapes:
            move, points = shapemc.Editor(model, shape, reach=reach).move, shape.points
            apex, ten = points[:, 2].argmax(), rng.choice(len(points), 10, replace=False)
            drag = partial(move, ten, points[ten] + rng.normal(0, 6, (10, 3)))
            growth = shape.with_points(move([apex], [points[apex] + (0, 0, 22)]).points).volume / shape.volume - 1
            crosses = (
                self_intersecting_faces(shape.with_points(drag().points)).sum() > self_intersecting_faces(shape).sum()
            )
            rows.append([growth, crosses, 1e3 * seconds(drag, 10), drag().misses.max()])
        summary = (
            "reach {}: the apex adds {:.1%}; ten points cross the surface in {:.0%}, take {:.1f} ms, miss by {:.1g} mm"
        )
        print(summary.format(reach, *np.mean(rows, axis=0)))


def hippocampus(bench: Bench) -> None:
    files, rng = sorted(DATA.glob("hippocampus_masks/*.nii.gz")), np.random.default_rng(0)
    model, rows = shapemc.learn(shapemc.correspond(files[:10], labels=[1, 2])), []
    for number, image in enumerate(map(sitk.ReadImage, files[10:22] if DEVELOPMENT else files[22:])):
        inside = np.pad(sitk.GetArrayFromImage(image) > 0, 8)
        mask = Mask(inside, grid_of(image).subgrid(np.full(3, -8.0), inside.shape[::-1]))
        truth = surface_of(image_of(mask))
        place = rng.integers(len(truth.points))
        site = truth.points[place], truth.point_normals[place]
        faulty = image_of(damaged(mask, *site, rng.uniform(4, 7), KINDS[number % 2], False, rng))
        result, given = shapemc.correct(model, faulty), surface_of(faulty)
        before, after = errors(truth, given, [given, result.mesh])
        rows.append([not shapemc.correct(model, image_of(mask)).faults, bool(result.faults), before[0], after[0]])
    summary = "{} cases: {:.0%} unchanged when healthy; {:.0%} of faults found, {:.2f} mm before and {:.2f} mm after"
    print(summary.format(len(rows), *np.mean(rows, axis=0)))


def cropped(bench: Bench) -> None:
    rows: dict[str, list[list[float]]] = {}
    for path in CASES:
        mask = lung(path, margin=10)
        slices, whole = np.flatnonzero(mask.inside.any(axis=(1, 2))), image_of(mask)
        truth, litres = surface_of(whole), mask.volume / 1e6
        for model in ("right", "density", "pca"):
            result = shapemc.fit(bench.models[model], whole[:, :, int(slices[len(slices) // 4]) :])
            gaps = np.abs(signed_distances(truth, result.mesh.points[~result.observed]))
            covered = np.mean(gaps < 1.645 * result.uncertainty[~result.observed])
            low, high = result.volume_interval
            error = result.volume / litres - 1
            rows.setdefault(model, []).append(
                [abs(error), error, (high - low) / 2 / litres, low < litres < high, covered, gaps.mean()]
            )
    print("| model | volume error | bias | interval | volumes covered | predicted points covered | their error mm |")
    for model, table in rows.items():
        print("| {} | {:.1%} | {:+.1%} | ±{:.1%} | {:.0%} | {:.0%} | {:.1f} |".format(model, *np.mean(table, axis=0)))


def speed(bench: Bench) -> None:
    rng, model = np.random.default_rng(0), bench.models["right"]
    path = max(CASES, key=lambda case: case.stat().st_size)
    image, whole = (
        sitk.ReadImage(path),
        find_structures(sitk.ReadImage(path), Selection.parse("right-lung")).masks["right-lung"],
    )
    centre = image.TransformPhysicalPointToIndex(
        site_on(StructureSurface.from_mask(whole, None).mesh, "chest wall", rng)[0]
    )
    image[tuple(slice(max(middle - 30, 0), middle + 30) for middle in centre)] = 0
    sitk.WriteImage(image, source := bench.folder / "native.nrrd", useCompression=True)
    for verb, work in (("fit", shapemc.fit), ("correct", shapemc.correct)):
        line = [sys.executable, "-m", "shapemc", verb, bench.file("right"), source, "-o", bench.folder / "out.vtp"]
        inside, outside = seconds(partial(work, model, source), 2), measured_command(line)[0]
        print(f"{verb}, {image.GetSize()} voxels: {inside:.2f} s in Python, {outside:.2f} s as a command")


PARTS: dict[str, Callable[[Bench], None]] = {
    "faults": faults,
    "smooth": partial(faults, smooth=True),
    "priors": partial(faults, models=("density", "pca")),
    "undamaged": undamaged,
    "strangers": strangers,
    "editing": editing,
    "hippocampus": hippocampus,
    "cropped": cropped,
    "speed": speed,
}

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        shared = Bench(Path(scratch))
        for part in [name for name in sys.argv[1:] if name != "--development"] or PARTS:
            print(f"\n## {part}")
            PARTS[part](shared)
