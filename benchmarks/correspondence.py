"""Accuracy and speed of `shapemc build` on the 36 LIDC lobe maps, beside elastix and demons.

    python benchmarks/correspondence.py [surfaces] [deformations] [structures] [peers --peers PYTHON]

PYTHON is an interpreter with NumPy and SimpleITK ≥ 2.6, which includes elastix.
"""

import sys
from argparse import ArgumentParser
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from scipy.spatial import KDTree

import shapemc
from common import DATA, measured_command, scorer
from peers import register
from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.deformation import jacobians
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.geometry.polydata import to_polydata
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.io.meshes import read_mesh
from shapemc.io.transforms import read_transform
from soft_masks import soft_mask

FOLDER = DATA / "lidc_lobe_masks"
MASKS = sorted(FOLDER.glob("*.nrrd"))
RIGHT, LEFT = [4, 5, 6, 516, 517, 518], [7, 8, 519, 520]
TUNED_ON = np.arange(len(MASKS)) % 3 == 1  # the registration's constants were chosen on these


def surfaces(name: str, meshes: list[Mesh], labels: list[int]) -> None:
    import pyvista

    check = scorer("surfaces")
    references = (check.outer_surface(check.soft_mask(path, labels)) for path in MASKS)
    pairs = zip(meshes, references, strict=True)
    errors = np.array([check.surface_error(pyvista.wrap(to_polydata(mesh)), reference) for mesh, reference in pairs])
    (mean, tail), (other_mean, other_tail) = errors.mean(axis=0), errors[~TUNED_ON].mean(axis=0)
    print(
        f"{name}: mean {mean:.2f} mm, 95% {tail:.2f} mm, worst case's mean {errors[:, 0].max():.2f} mm, "
        f"{sum(self_intersecting_faces(mesh).any() for mesh in meshes)} surfaces cut themselves "
        f"(cases not tuned on: {other_mean:.2f} and {other_tail:.2f} mm)"
    )


def deformations(result: "shapemc.Build") -> None:
    atlas = read_mesh(result.folder / "atlas.vtp").points
    grid = Grid.around(atlas, 2.0, 20.0)
    somewhere = grid.to_world(np.random.default_rng(0).random((3000, 3)) * (np.array(grid.size) - 1))
    places, rows = np.r_[atlas, somewhere], []
    for name, registration in zip(result.cohort.names, result.cohort.deformations, strict=True):
        saved = read_transform(result.folder / "transforms" / f"{name}.h5")
        moved, deformation = saved(places), registration.deformation()
        miss = lengths(moved[: len(atlas)] - read_mesh(result.folder / "shapes" / f"{name}.vtp").points).max()
        least = np.linalg.det(jacobians(deformation, np.r_[places, grid.points()[::3, ::3, ::3].reshape(-1, 3)])).min()
        rows.append((miss, -least, lengths(deformation.to_atlas(moved) - places).max()))
    miss, least, back = np.max(rows, axis=0)
    print(f"saved transforms: {miss:.1e} mm off the shapes, least Jacobian {-least:.2f}, there and back {back:.1e} mm")


def structures(names: list[str], labels: list[list[int]]) -> None:
    cohort = shapemc.correspond(MASKS, structure=names, labels=labels)
    cases = [cohort.domain.meshes(shape) for shape in cohort.shapes]
    for number, name in enumerate(names):
        surfaces(f"{name}, among {len(names)}", [meshes[number] for meshes in cases], labels[number])
    overlaps = []
    for shape, meshes in zip(cohort.shapes, cases, strict=True):
        insides = [Mask.from_mesh(mesh, Grid.around(shape, 1.0, 2.0)).inside for mesh in meshes]
        overlaps.append(max((a & b).sum() / min(a.sum(), b.sum()) for a, b in combinations(insides, 2)))
    print(f"neighbours overlap by {np.mean(overlaps):.2%} of the smaller one, and by {max(overlaps):.2%} at most")


def lobes_at(path: Path, shapes: list[Floats]) -> list[Ints]:
    """For each shape, the right lobe that is nearest to each landmark."""
    image = sitk.ReadImage(path)
    grid = grid_of(image)
    steps = np.maximum(1, np.round(2 / grid.spacing)).astype(int)
    lobes = sitk.GetArrayViewFromImage(image)[:: steps[2], :: steps[1], :: steps[0]] & 255
    right = np.isin(lobes, (4, 5, 6))
    tree = KDTree(grid.to_world(np.argwhere(right)[:, ::-1] * steps), balanced_tree=False)
    return [lobes[right][tree.query(shape)[1]] for shape in shapes]


def peers(result: "shapemc.Build", python: str, count: int, folder: Path) -> None:
    """Each method lays our atlas on the same cases. The atlas's lobes are the vote of the other cases."""
    chosen = np.flatnonzero(~TUNED_ON)[np.linspace(0, (~TUNED_ON).sum() - 1, count).astype(int)]
    atlas = read_mesh(result.folder / "atlas.vtp")
    runs: dict[str, list[tuple[Floats, float]]] = {"elastix": [], "demons": []}
    for image in (sitk.ReadImage(MASKS[i]) for i in chosen):
        moving = soft_mask(Mask.from_labels(sitk.GetArrayViewFromImage(image), grid_of(image), RIGHT))
        for method, run in runs.items():
            field, taken = register(python, method, soft_mask(atlas), moving)
            move = sitk.DisplacementFieldTransform(field).TransformPoint
            run.append((np.array([move(point) for point in atlas.points.tolist()]), taken))
    command = [sys.executable, "-m", "shapemc", "build", FOLDER, "--labels", ",".join(map(str, RIGHT))]
    seconds, gigabytes = measured_command([*command, "-o", folder / "timed"])
    ours = seconds / len(MASKS)

    others = [lobes_at(MASKS[i], [result.cohort.shapes[i]])[0] for i in range(len(MASKS)) if i not in chosen]
    voted = 4 + np.argmax([np.equal(others, lobe).sum(axis=0) for lobe in (4, 5, 6)], axis=0)
    shapes = [[result.cohort.shapes[i], *(run[k][0] for run in runs.values())] for k, i in enumerate(chosen)]
    same = np.mean([np.equal(lobes_at(MASKS[i], s), voted) for i, s in zip(chosen, shapes, strict=True)], axis=(0, 2))
    print(f"shapemc: {ours:.2f} s a case from files to model, {gigabytes:.2f} GB; on the atlas's lobe {same[0]:.1%}")
    for (method, run), share in zip(runs.items(), same[1:], strict=True):
        theirs = np.mean([taken for _, taken in run])
        print(f"{method}: {theirs:.1f} s a registration ({theirs / ours:.1f}× ours); on the atlas's lobe {share:.1%}")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["surfaces", "deformations", "structures"])
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--peer-cases", type=int, default=12)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if set(options.parts) - {"structures"}:
            result = shapemc.build(FOLDER, scratch, labels=RIGHT, save_transforms="deformations" in options.parts)
        if "surfaces" in options.parts:
            surfaces("right lung", [read_mesh(f"{scratch}/shapes/{path.stem}.vtp") for path in MASKS], RIGHT)
        if "deformations" in options.parts:
            deformations(result)
        if "structures" in options.parts:
            structures(["right-lung", "left-lung"], [RIGHT, LEFT])
            structures(["upper lobe", "middle lobe", "lower lobe"], [[4, 516], [5, 517], [6, 518]])
        if options.peers:
            peers(result, options.peers, options.peer_cases, Path(scratch))


if __name__ == "__main__":
    main()
