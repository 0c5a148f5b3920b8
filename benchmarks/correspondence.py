"""The accuracy of `shapemc build` on the 36 LIDC lobe maps and on vertebrae. build_speed.py measures its speed.

    python benchmarks/correspondence.py [surfaces] [deformations] [structures] [vertebrae] [peers [--peers PYTHON]]

- surfaces: the distance between each right lung's landmarks and its label map, by an independent scorer.
- deformations: whether the saved transforms reproduce the shapes, never fold, and can be inverted.
- structures: the same distances for both lungs and for three lobes, and how much neighbours overlap.
- vertebrae: how well the correspondence predicts anatomical landmarks that the build never sees.
- peers: how often a landmark lands on the same lobe in different cases, beside greedy, demons and elastix.

greedy needs `pip install picsl-greedy`. elastix runs only with PYTHON, an interpreter with SimpleITK ≥ 2.6.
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
from common import DATA, scorer
from jobs import RIGHT_LUNG_LABELS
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
USED_FOR_TUNING = np.arange(len(MASKS)) % 3 == 1  # the registration's constants were chosen on these cases

# The low byte of a label is the lobe. Some voxels of a lobe have 512 added to it.
RIGHT_LOBES = (4, 5, 6)
LEFT_LUNG_LABELS = [7, 8, 519, 520]

LOBE_LOOKUP_SPACING = 2.0  # mm between the voxels among which a landmark's nearest lobe is found


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["surfaces", "deformations", "structures", "vertebrae"])
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--peer-cases", type=int, default=12)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        if set(options.parts) - {"structures", "vertebrae"}:
            save_transforms = "deformations" in options.parts
            build = shapemc.build(FOLDER, folder, labels=RIGHT_LUNG_LABELS, save_transforms=save_transforms)
        if "surfaces" in options.parts:
            meshes = [read_mesh(build.folder / "shapes" / f"{path.stem}.vtp") for path in MASKS]
            report_surface_errors("right lung", meshes, RIGHT_LUNG_LABELS)
        if "deformations" in options.parts:
            report_deformations(build)
        if "structures" in options.parts:
            report_structures(["right-lung", "left-lung"], [RIGHT_LUNG_LABELS, LEFT_LUNG_LABELS])
            report_structures(["upper lobe", "middle lobe", "lower lobe"], [[4, 516], [5, 517], [6, 518]])
        if "vertebrae" in options.parts:
            report_vertebrae(Path(folder, "vertebrae"))
        if "peers" in options.parts:
            compare_with_peers(build, options.peers, options.peer_cases)


def report_surface_errors(name: str, meshes: list[Mesh], labels: list[int]) -> None:
    """Print the distances between each case's mesh and the surface of these labels in its label map."""
    import pyvista

    surface_scorer = scorer("surfaces")
    rows = []
    for mesh, path in zip(meshes, MASKS, strict=True):
        reference = surface_scorer.outer_surface(surface_scorer.soft_mask(path, labels))
        rows.append(surface_scorer.surface_error(pyvista.wrap(to_polydata(mesh)), reference))
    errors = np.array(rows)  # (cases, 2): the mean and the 95th percentile, in mm
    mean, percentile_95 = errors.mean(axis=0)
    untuned_mean, untuned_percentile_95 = errors[~USED_FOR_TUNING].mean(axis=0)
    intersecting_count = sum(self_intersecting_faces(mesh).any() for mesh in meshes)
    print(
        f"{name}: mean {mean:.2f} mm, 95% {percentile_95:.2f} mm, worst case's mean {errors[:, 0].max():.2f} mm, "
        f"{intersecting_count} surfaces cut themselves "
        f"(cases not tuned on: {untuned_mean:.2f} and {untuned_percentile_95:.2f} mm)"
    )


def report_deformations(build: "shapemc.Build") -> None:
    """Print the worst case's errors, at the landmarks and at random points up to 20 mm around them."""
    atlas = read_mesh(build.folder / "atlas.vtp").points
    grid = Grid.around(atlas, 2.0, 20.0)
    random_indices = np.random.default_rng(0).random((3000, 3)) * (np.array(grid.size) - 1)
    points = np.concatenate([atlas, grid.to_world(random_indices)])
    jacobian_points = np.concatenate([points, grid.points()[::3, ::3, ::3].reshape(-1, 3)])

    shape_errors = []
    determinants = []
    round_trip_errors = []
    for name, registration in zip(build.cohort.names, build.cohort.deformations, strict=True):
        moved = read_transform(build.folder / "transforms" / f"{name}.h5")(points)
        shape = read_mesh(build.folder / "shapes" / f"{name}.vtp").points
        deformation = registration.deformation()
        shape_errors.append(lengths(moved[: len(atlas)] - shape).max())
        determinants.append(np.linalg.det(jacobians(deformation, jacobian_points)).min())
        round_trip_errors.append(lengths(deformation.to_atlas(moved) - points).max())
    print(
        f"saved transforms: {max(shape_errors):.1e} mm off the shapes, least Jacobian {min(determinants):.2f}, "
        f"there and back {max(round_trip_errors):.1e} mm"
    )


def report_structures(names: list[str], labels: list[list[int]]) -> None:
    """Print the surface errors of structures that are registered together, and their largest overlap."""
    cohort = shapemc.correspond(MASKS, structure=names, labels=labels, allow_unusual=True)
    meshes_of_cases = [cohort.domain.meshes(shape) for shape in cohort.shapes]
    for index, name in enumerate(names):
        structure_meshes = [meshes[index] for meshes in meshes_of_cases]
        report_surface_errors(f"{name}, among {len(names)}", structure_meshes, labels[index])

    overlaps = []
    for shape, meshes in zip(cohort.shapes, meshes_of_cases, strict=True):
        grid = Grid.around(shape, 1.0, 2.0)
        masks = [Mask.from_mesh(mesh, grid).inside for mesh in meshes]
        shares = [(first & second).sum() / min(first.sum(), second.sum()) for first, second in combinations(masks, 2)]
        overlaps.append(max(shares))
    print(f"neighbours overlap by {np.mean(overlaps):.2%} of the smaller one, and by {max(overlaps):.2%} at most")


def report_vertebrae(out: Path) -> None:
    """Print the error of each vertebra's anatomical landmarks, when they are predicted from the other vertebrae."""
    folder = DATA / "verse_vertebrae"
    shapemc.build(sorted(folder.glob("*.ply")), out)
    errors = scorer("landmarks").errors(out / "shapes", folder)
    print(f"vertebrae: mean landmark error {errors.mean():.2f} mm, worst case {errors.mean(axis=1).max():.2f} mm")


def compare_with_peers(build: "shapemc.Build", elastix_python: str | None, case_count: int) -> None:
    """Let each method register ShapeMC's atlas to the same cases, none of which was used for tuning."""
    untuned_cases = np.flatnonzero(~USED_FOR_TUNING)
    test_cases = untuned_cases[np.linspace(0, len(untuned_cases) - 1, case_count).astype(int)]
    atlas = read_mesh(build.folder / "atlas.vtp")
    atlas_lobes = lobes_by_vote(build, [index for index in range(len(MASKS)) if index not in test_cases])

    interpreters = {"greedy": sys.executable, "demons": sys.executable}
    if elastix_python:
        interpreters["elastix"] = elastix_python
    agreements = []  # for each case and method, the share of the landmarks that are on the atlas's lobe
    for index in test_cases:
        image = sitk.ReadImage(MASKS[index])
        lung = soft_mask(Mask.from_labels(sitk.GetArrayViewFromImage(image), grid_of(image), RIGHT_LUNG_LABELS))
        shapes = [build.cohort.shapes[index]]
        for method, python in interpreters.items():
            field = register(python, method, soft_mask(atlas), lung).field
            transform = sitk.DisplacementFieldTransform(field)
            shapes.append(np.array([transform.TransformPoint(point) for point in atlas.points.tolist()]))
        agreements.append([np.mean(lobes == atlas_lobes) for lobes in nearest_lobes(MASKS[index], shapes)])

    for method, agreement in zip(["ShapeMC", *interpreters], np.mean(agreements, axis=0), strict=True):
        print(f"{method}: {agreement:.1%} of the landmarks are on the atlas's lobe")


def lobes_by_vote(build: "shapemc.Build", voting_cases: list[int]) -> Ints:
    """Return for each landmark the lobe on which it lies in most of these cases."""
    lobes = np.array([nearest_lobes(MASKS[index], [build.cohort.shapes[index]])[0] for index in voting_cases])
    votes = [(lobes == lobe).sum(axis=0) for lobe in RIGHT_LOBES]
    return np.array(RIGHT_LOBES)[np.argmax(votes, axis=0)]


def nearest_lobes(path: Path, shapes: list[Floats]) -> list[Ints]:
    """Return for each (points, 3) shape the right lobe of the label map that is nearest to each landmark."""
    image = sitk.ReadImage(path)
    grid = grid_of(image)
    steps = np.maximum(1, np.round(LOBE_LOOKUP_SPACING / grid.spacing)).astype(int)
    lobes = sitk.GetArrayViewFromImage(image)[:: steps[2], :: steps[1], :: steps[0]] & 0xFF
    in_right_lung = np.isin(lobes, RIGHT_LOBES)
    voxel_centres = grid.to_world(np.argwhere(in_right_lung)[:, ::-1] * steps)
    tree = KDTree(voxel_centres, balanced_tree=False)
    return [lobes[in_right_lung][tree.query(shape)[1]] for shape in shapes]


if __name__ == "__main__":
    main()
