"""Motion models on the ten COPD pairs, built from their masks and their automatic keypoints.

    python benchmarks/motion.py [prediction] [slices] [slider]

prediction: leave-one-out through `motion.build` and `motion.predict`, scored at the expert landmarks.
slices: the experiment of Ehrhardt, Wilms and Handels (ECCV 2016), with sagittal fields and five training cases.
slider: the time of one move of a mode slider or the phase slider, with one slice resampled.
"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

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
from shapemc.motion.fields import AtlasFrame

COPD = DATA / "copd_lung_pairs"
CASE_NAMES = [f"case_{number:02}" for number in range(1, 11)]
CASES = [
    motion.MotionCase(
        name,
        inhale=COPD / "masks" / f"{name}_insp.nrrd",
        exhale=COPD / "masks" / f"{name}_exp.nrrd",
        landmarks=COPD / "keypoints" / f"{name}.csv",
    )
    for name in CASE_NAMES
]
METHODS = ("pca", "pimc", "local")

SLICE_SHAPE = (160, 200)  # pixels along the posterior and the superior axis; the size is that of the paper
PIXEL_SIZE = 1.5  # mm
SLICE_RANK = 37  # as in the paper
SLICE_DRAWS = 10  # random splits into five training cases and five test cases

VIEW_SIZE = 512  # pixels along each side of the slice that a slider move resamples
SLIDER_MOVES = 30


class PredictionScore(NamedTuple):
    """The result of one prediction at the expert landmarks."""

    mean_error: float  # mm
    coverage: float  # the fraction of the landmarks within their 95% ellipsoids
    min_jacobian: float  # over the most probable field and five samples


def benchmark_prediction(folder: Path) -> None:
    """Print the leave-one-out scores of each method with 20 tracked keypoints, and of `local` with fewer."""
    scores: dict[str, list[PredictionScore]] = defaultdict(list)
    quality = {row.case: row for row in motion.build(CASES, folder).quality}
    for number, case in enumerate(CASES):
        # Without tracked points nothing shows the shift between the patient's two scans, so it is not scored.
        row = quality[case.case]
        shift = np.array([row.shift_l_mm, row.shift_p_mm, row.shift_s_mm])
        at_inhale, at_exhale = read_point_pairs(case.landmarks)
        tracked = np.random.default_rng(number).choice(len(at_inhale), 20, replace=False)
        for method in METHODS:
            model = motion.build(CASES, folder, exclude=[case.case], method=method).model
            for count in (20, 3, 0) if method == "local" else (20,):
                landmarks = (at_inhale[tracked[:count]], at_exhale[tracked[:count]]) if count else None
                prediction = motion.predict(model, case.inhale, landmarks=landmarks)
                known = f"{count} keypoints" if count else "nothing"
                scores[f"{method}, {known}"].append(score_prediction(prediction, case, shift * (count == 0)))

    for name, rows in scores.items():
        errors, coverages, min_jacobians = np.transpose(rows)
        coverage = f"{coverages.mean():.1%} in their 95% ellipsoids (the worst patient {coverages.min():.0%})"
        print(f"{name}: {errors.mean():.2f} mm, {coverage}, Jacobian ≥ {min_jacobians.min():.2f}")


def score_prediction(prediction: motion.Prediction, case: motion.MotionCase, shift: Floats) -> PredictionScore:
    """Return the score of a prediction at the 300 expert landmarks of its case, after a (3,) shift in mm."""
    at_inhale, at_exhale = read_point_pairs(COPD / "expert300" / f"{case.case}.csv")
    errors = prediction.field()(at_inhale) + shift - at_exhale
    covariances = prediction.covariances(at_inhale) + 1e-9 * np.eye(3)
    squared_distances = dot_products(errors, np.linalg.solve(covariances, errors[..., None])[..., 0])
    fields = [prediction.field(), *prediction.sample(5)]
    return PredictionScore(
        mean_error=lengths(errors).mean(),
        coverage=np.mean(squared_distances < chi2.ppf(0.95, 3)),
        min_jacobian=min(field.min_cell_jacobians().min() for field in fields),
    )


def benchmark_slices(folder: Path) -> None:
    """Print the generalization error of each method on sagittal slices of the fields."""
    fields, pixels = sagittal_fields(folder)
    errors = {}
    for method in METHODS:
        errors_of_draws = []
        for seed in range(SLICE_DRAWS):
            training, test = np.split(np.random.default_rng(seed).permutation(fields), 2)
            model = shapemc.learn(training, positions=pixels, method=method, rank=SLICE_RANK, seed=seed)
            errors_of_draws.append(lengths(model.project(test) - test).mean())
        errors[method] = np.mean(errors_of_draws)
        print(f"{method}: generalization {errors[method]:.2f} mm, {1 - errors[method] / errors['pca']:.0%} below PCA")


def sagittal_fields(folder: Path) -> tuple[Floats, Floats]:
    """Return (cases, pixels, 2) in-plane vectors and their (pixels, 2) positions in mm, in the atlas's right lung."""
    motion.build(CASES, folder, method="pca")  # This writes the field of each case.
    shapes = shapemc.correspond([case.inhale for case in CASES], structure="lungs", points=1000)
    atlas = shapes.domain.atlas
    assert atlas is not None

    right_lung = shapes.domain.meshes(atlas)[0].points
    lung_centre = (right_lung.min(axis=0) + right_lung.max(axis=0)) / 2
    central_pixel = (np.array(SLICE_SHAPE) - 1) / 2
    pixels = PIXEL_SIZE * (np.indices(SLICE_SHAPE).reshape(2, -1).T - central_pixel) + lung_centre[1:]
    points = np.column_stack([np.full(len(pixels), right_lung[:, 0].mean()), pixels])

    fields = []
    for case, deformation in zip(CASES, shapes.deformations, strict=True):
        assert isinstance(deformation, AtlasToCase)
        field = read_transform(folder / "fields" / f"{case.case}.nrrd")
        vectors = AtlasFrame.from_registration(deformation, atlas).motion_in_atlas(field, points)
        fields.append(vectors[:, 1:])
    return np.stack(fields), pixels


def benchmark_slider(folder: Path) -> None:
    """Print the time to resample a coronal slice of a full-size CT, with the VTK classes that Slicer's views use."""
    ct = sitk.DICOMOrient(sitk.ReadImage(DATA / "chest_ct_fullres" / "lidc_0001.nii.gz"), "LPS")
    scan = grid_of(ct)
    prediction = motion.predict(motion.build(CASES, folder).model, ct)

    transform = vtkGridTransform()
    view = vtkImageReslice()
    view.SetInputData(vtk_image(sitk.GetArrayViewFromImage(ct), scan))
    view.SetResliceTransform(transform)
    view.SetInterpolationModeToLinear()
    view.SetOutputOrigin(list(scan.to_world(np.array([0, scan.size[1] // 2, 0]))))
    view.SetOutputSpacing(list(scan.spacing * scan.size / VIEW_SIZE))
    view.SetOutputExtent(0, VIEW_SIZE - 1, 0, 0, 0, VIEW_SIZE - 1)

    def move_slider(coefficients: Floats, fraction: float) -> None:
        field = prediction.resampling_field(coefficients, fraction)
        transform.SetDisplacementGridData(vtk_image(field.vectors, field.grid))
        view.Update()

    rng = np.random.default_rng(0)
    for name, mode_count in (("phase", 0), ("five modes", 5), ("all modes", prediction.rank)):
        milliseconds = []
        for _ in range(SLIDER_MOVES):
            move = partial(move_slider, rng.standard_normal(mode_count), rng.random())
            milliseconds.append(1000 * seconds(move))
        times = f"median {np.median(milliseconds):.0f} ms, at most {max(milliseconds):.0f} ms"
        print(f"{name}: {times}, on {prediction.grid.size} nodes")


def vtk_image(values: Floats, grid: Grid) -> vtkImageData:
    """Return values [k, j, i] or [k, j, i, 3] on a grid along the axes as a VTK image."""
    image = vtkImageData()
    image.SetDimensions(grid.size)
    image.SetOrigin(list(grid.to_world.offset))
    image.SetSpacing(list(grid.spacing))
    image.GetPointData().SetScalars(numpy_to_vtk(values.reshape(np.prod(grid.size), -1)))
    return image


def main() -> None:
    benchmarks = {"prediction": benchmark_prediction, "slices": benchmark_slices, "slider": benchmark_slider}
    # The benchmarks share one folder, so each case is registered only once.
    with TemporaryDirectory() as folder:
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name](Path(folder))


if __name__ == "__main__":
    main()
