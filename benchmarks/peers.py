"""Register label maps with elastix and with demons. Run by correspondence.py, in an environment with SimpleITK ≥ 2.6.

    python peers.py FOLDER

FOLDER holds `fixed.nrrd`, `points.npy` and `moving-*.nrrd`. For each moving image and method, this writes the moved
points and the seconds that the registration alone took.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

Field = Callable[[], sitk.Image]  # made on demand, as making it is not part of the registration


def elastix(fixed: sitk.Image, moving: sitk.Image, scratch: str) -> Field:
    """The default affine and 16 mm B-spline maps, with mean squares."""
    maps = [sitk.GetDefaultParameterMap("affine"), sitk.GetDefaultParameterMap("bspline", 4, 16.0)]
    for settings in maps:
        settings["Metric"] = ["AdvancedMeanSquares", *settings["Metric"][1:]]
        settings["WriteResultImage"] = ["false"]
    maps[0]["AutomaticTransformInitialization"] = ["true"]
    maps[0]["AutomaticTransformInitializationMethod"] = ["CenterOfGravity"]
    registration = sitk.ElastixImageFilter()
    registration.SetFixedImage(fixed)
    registration.SetMovingImage(moving)
    registration.SetParameterMap(maps)
    registration.SetOutputDirectory(scratch)
    registration.LogToConsoleOff()
    registration.Execute()

    def field() -> sitk.Image:
        transformix = sitk.TransformixImageFilter()
        transformix.SetTransformParameterMap(registration.GetTransformParameterMaps())
        transformix.SetMovingImage(moving)
        transformix.SetOutputDirectory(scratch)
        transformix.ComputeDeformationFieldOn()
        transformix.LogToConsoleOff()
        transformix.Execute()
        return transformix.GetDeformationField()

    return field


def demons(fixed: sitk.Image, moving: sitk.Image, scratch: str) -> Field:
    """Diffeomorphic demons on distance maps at three levels, after matching the centres."""
    shift = sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform())
    maps = [
        sitk.SignedMaurerDistanceMap(image > 0.5, squaredDistance=False, useImageSpacing=True)
        for image in (fixed, sitk.Resample(moving, fixed, shift))
    ]
    found = None
    for shrink, rounds in ((4, 40), (2, 20), (1, 10)):
        here, there = (sitk.Shrink(image, [shrink] * 3) for image in maps)
        start = sitk.TransformToDisplacementField(
            sitk.Transform() if found is None else sitk.DisplacementFieldTransform(found),
            sitk.sitkVectorFloat64,
            *(here.GetSize(), here.GetOrigin(), here.GetSpacing(), here.GetDirection()),
        )
        level = sitk.DiffeomorphicDemonsRegistrationFilter()
        level.SetNumberOfIterations(rounds)
        level.SetStandardDeviations(1.5)
        found = level.Execute(here, there, start)
    return lambda: sitk.GetImageFromArray(sitk.GetArrayFromImage(found) + shift.GetTranslation(), isVector=True)


def main(folder: Path) -> None:
    fixed, points = sitk.ReadImage(folder / "fixed.nrrd"), np.load(folder / "points.npy")
    for path in sorted(folder.glob("moving-*.nrrd")):
        moving = sitk.ReadImage(path)
        for method in (elastix, demons):
            with TemporaryDirectory() as scratch:
                start = time.perf_counter()
                make_field = method(fixed, moving, scratch)
                seconds = time.perf_counter() - start
                field = sitk.Cast(make_field(), sitk.sitkVectorFloat64)
            field.CopyInformation(fixed)
            transform = sitk.DisplacementFieldTransform(field)
            moved = [transform.TransformPoint(point) for point in points.tolist()]
            np.savez(folder / f"{method.__name__}-{path.stem}.npz", points=moved, seconds=seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
