"""Motion models on the ten COPD pairs, from their masks and automatic keypoints.

    python benchmarks/motion.py [prediction] [slices] [slider]

prediction: leave-one-out through `motion.build` and `motion.predict`, scored at the expert landmarks.
slices: the paper's setting, with 160 × 200 sagittal fields and five training cases.
slider: one move of a mode or phase slider, with one slice resampled.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from scipy.stats import chi2
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersHybrid import vtkGridTransform
from vtkmodules.vtkImagingCore import vtkImageReslice

import shapemc
from common import DATA, seconds
from shapemc import motion
from shapemc.arrays import Floats, dot_products, lengths
from shapemc.geometry.deformation import AtlasToCase
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import grid_of
from shapemc.io.points import read_point_pairs
from shapemc.io.transforms import read_transform
from shapemc.motion.fields import Frame

COPD = DATA / "copd_lung_pairs"
CASES = [
    motion.MotionCase(
        name,
        inhale=COPD / "masks" / f"{name}_insp.nrrd",
        exhale=COPD / "masks" / f"{name}_exp.nrrd",
        landmarks=COPD / "keypoints" / f"{name}.csv",
    )
    for name in (f"case_{number:02}" for number in range(1, 11))
]


def scores(prediction: motion.Prediction, case: motion.MotionCase) -> tuple[float, float, float]:
    """The mean error at the expert landmarks, the share within their 95% ellipsoids, and the least Jacobian."""
    inhale, exhale = read_point_pairs(COPD / "expert300" / f"{case.case}.csv")
    misses = prediction.field()(inhale) - exhale
    squares = dot_products(
        misses, np.linalg.solve(prediction.covariances(inhale) + 1e-9 * np.eye(3), misses[..., None])[..., 0]
    )
    least = min(field.least_jacobians().min() for field in (prediction.field(), *prediction.sample(5)))
    return lengths(misses).mean(), np.mean(squares < chi2.ppf(0.95, 3)), least


def prediction(folder: Path) -> None:
    rows: dict[str, list[tuple[float, float, float]]] = {}
    for number, case in enumerate(CASES):
        inhale, exhale = read_point_pairs(case.landmarks)
        known = np.random.default_rng(number).choice(len(inhale), 20, replace=False)
        for method in ("pca", "pimc", "local"):
            model = motion.build(CASES, folder, exclude=[case.case], method=method).model
            found = motion.predict(model, case.inhale, landmarks=(inhale[known], exhale[known]))
            rows.setdefault(f"{method}, 20 keypoints", []).append(scores(found, case))
        for name, pairs in (("3 keypoints", (inhale[known[:3]], exhale[known[:3]])), ("nothing", None)):
            rows.setdefault(f"local, {name}", []).append(
                scores(motion.predict(model, case.inhale, landmarks=pairs), case)
            )
    for name, figures in rows.items():
        errors, held, least = np.transpose(figures)
        shares = f"{held.mean():.1%} in their 95% ellipsoids (the worst patient {held.min():.0%})"
        print(f"{name}: {errors.mean():.2f} mm, {shares}, Jacobian ≥ {least.min():.2f}")


def sagittal_fields(folder: Path) -> tuple[Floats, Floats]:
    """(cases, pixels, 2) in-plane vectors and their (pixels, 2) positions, through the atlas's right lung."""
    motion.build(CASES, folder, method="pca")
    shapes = shapemc.correspond([case.inhale for case in CASES], structure="lungs", points=1000)
    assert shapes.domain.atlas is not None
    right = shapes.domain.meshes(shapes.domain.atlas)[0].points
    centre = (right.min(axis=0) + right.max(axis=0)) / 2
    pixels = 1.5 * (np.indices((160, 200)).reshape(2, -1).T - [79.5, 99.5]) + centre[1:]
    points, fields = np.c_[np.full(len(pixels), right[:, 0].mean()), pixels], []
    for case, deformation in zip(CASES, shapes.deformations, strict=True):
        assert isinstance(deformation, AtlasToCase)
        field = read_transform(folder / "fields" / f"{case.case}.nrrd")
        fields.append(Frame.of(deformation, shapes.domain.atlas).vectors(field, points)[:, 1:])
    return np.stack(fields), pixels


def slices(folder: Path) -> None:
    fields, pixels = sagittal_fields(folder)
    errors = {}
    for method in ("pca", "pimc", "local"):
        draws = []
        for seed in range(10):
            train, test = np.split(np.random.default_rng(seed).permutation(fields), 2)
            model = shapemc.learn(train, positions=pixels, method=method, rank=37, seed=seed)
            draws.append(lengths(model.project(test) - test).mean())
        errors[method] = np.mean(draws)
        print(f"{method}: generalization {errors[method]:.2f} mm, {1 - errors[method] / errors['pca']:.0%} below PCA")


def vtk_image(values: Floats, grid: Grid) -> vtkImageData:
    image = vtkImageData()
    image.SetDimensions(grid.size)
    image.SetOrigin(list(grid.to_world.offset))
    image.SetSpacing(list(grid.spacing))
    image.GetPointData().SetScalars(numpy_to_vtk(values.reshape(np.prod(grid.size), -1)))
    return image


def slider(folder: Path) -> None:
    """A 512 × 512 coronal slice of a full-size CT, resampled by the VTK classes that Slicer's views use."""
    ct = sitk.DICOMOrient(sitk.ReadImage(DATA / "chest_ct_fullres" / "lidc_0001.nii.gz"), "LPS")
    found, scan = motion.predict(motion.build(CASES, folder).model, ct), grid_of(ct)
    view, transform = vtkImageReslice(), vtkGridTransform()
    view.SetInputData(vtk_image(sitk.GetArrayViewFromImage(ct), scan))
    view.SetResliceTransform(transform)
    view.SetInterpolationModeToLinear()
    view.SetOutputOrigin(list(scan.to_world(np.array([0, 256, 0]))))
    view.SetOutputSpacing(list(scan.spacing * scan.size / 512))
    view.SetOutputExtent(0, 511, 0, 0, 0, 511)

    def move(coefficients: Floats, fraction: float) -> None:
        field = found.resampling_field(coefficients, fraction)
        transform.SetDisplacementGridData(vtk_image(field.vectors, field.grid))
        view.Update()

    rng = np.random.default_rng(0)
    for name, modes in (("phase", 0), ("five modes", 5), ("all modes", found.rank)):
        moves = [(rng.standard_normal(modes), rng.random()) for _ in range(30)]
        times = [1000 * seconds(partial(move, *at)) for at in moves]
        print(f"{name}: median {np.median(times):.0f} ms, at most {max(times):.0f} ms, on {found.grid.size} nodes")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for part in (prediction, slices, slider):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(Path(scratch))
