"""Registration by elastix and by demons. They run in another Python, whose SimpleITK (≥ 2.6) includes elastix."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

Field = Callable[[], sitk.Image]  # made on demand, as making it is not part of the registration


def register(python: str, method: str, *images: sitk.Image) -> tuple[sitk.Image, float]:
    """The field that moves points from the first image to the second, and the seconds of the registration alone."""
    with TemporaryDirectory() as folder:
        for number, image in enumerate(images):
            sitk.WriteImage(image, Path(folder, f"image{number}.nrrd"))
        subprocess.run([python, Path(__file__).resolve(), method], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return sitk.ReadImage(Path(folder, "field.nrrd")), float(Path(folder, "seconds").read_text())


def elastix(fixed: sitk.Image, moving: sitk.Image, lungs: sitk.Image | None = None) -> Field:
    """The default affine and B-spline maps, whose grid is 16 mm, or 8 voxels of a soft mask.

    CTs are compared within the `lungs`, by mutual information; soft masks by mean squares, from matched centres.
    """
    grid = 8 * fixed.GetSpacing()[0] if lungs is None else 16.0
    maps = [sitk.GetDefaultParameterMap("affine"), sitk.GetDefaultParameterMap("bspline", 4, grid)]
    registration = sitk.ElastixImageFilter()
    for settings in maps:
        settings["WriteResultImage"] = settings["ErodeMask"] = ["false"]
        if lungs is None:
            settings["Metric"] = ["AdvancedMeanSquares", *settings["Metric"][1:]]
    if lungs is None:
        maps[0]["AutomaticTransformInitialization"] = ["true"]
        maps[0]["AutomaticTransformInitializationMethod"] = ["CenterOfGravity"]
    else:
        registration.SetFixedMask(lungs)
    registration.SetFixedImage(fixed)
    registration.SetMovingImage(moving)
    registration.SetParameterMap(maps)
    registration.LogToConsoleOff()
    registration.Execute()

    def field() -> sitk.Image:
        transformix = sitk.TransformixImageFilter()
        transformix.SetTransformParameterMap(registration.GetTransformParameterMaps())
        transformix.SetMovingImage(moving)
        transformix.ComputeDeformationFieldOn()
        transformix.LogToConsoleOff()
        transformix.Execute()
        return transformix.GetDeformationField()

    return field


def demons(fixed: sitk.Image, moving: sitk.Image) -> Field:
    """Diffeomorphic demons on soft masks' distance maps at three levels, after matching the centres."""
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
    return lambda: sitk.GetImageFromArray(np.add(sitk.GetArrayFromImage(found), shift.GetTranslation()), isVector=True)


if __name__ == "__main__":
    first, second, *masks = map(sitk.ReadImage, sorted(Path().glob("image*.nrrd")))
    first, second = (sitk.Cast(image, sitk.sitkFloat32) for image in (first, second))
    began = time.perf_counter()
    make_field = {"elastix": elastix, "demons": demons}[sys.argv[1]](first, second, *masks)
    Path("seconds").write_text(str(time.perf_counter() - began))
    result = sitk.Cast(make_field(), sitk.sitkVectorFloat64)
    result.CopyInformation(first)
    sitk.WriteImage(result, "field.nrrd")
