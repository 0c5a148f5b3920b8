"""Registration by elastix and by demons, for comparison with ShapeMC.

They need a SimpleITK that includes elastix (≥ 2.6). So `register` runs this file as a script in another Python, and
the two exchange files in a temporary folder.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import SimpleITK as sitk

ELASTIX_RESOLUTIONS = 4
ELASTIX_GRID_FOR_CTS = 16.0  # mm between the B-spline's control points
ELASTIX_GRID_FOR_MASKS = 8  # voxels between them
DEMONS_ITERATIONS = {4: 40, 2: 20, 1: 10}  # for each factor by which the images are shrunk
DEMONS_SMOOTHING = 1.5  # the standard deviation with which the field is smoothed, in voxels

# A method returns a function that makes its field, so that the time for this does not count as registration.
FieldMaker = Callable[[], sitk.Image]


def register(python: str, method: str, *images: sitk.Image) -> tuple[sitk.Image, float]:
    """Return the field that moves points from the first image to the second, and the seconds of the registration.

    `method` is "elastix" or "demons". For elastix, a third image is the mask of the lungs in the first.
    """
    with TemporaryDirectory() as folder:
        for number, image in enumerate(images):
            sitk.WriteImage(image, Path(folder, f"image{number}.nrrd"))
        subprocess.run([python, Path(__file__).resolve(), method], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        field = sitk.ReadImage(Path(folder, "field.nrrd"))
        seconds = float(Path(folder, "seconds").read_text())
    return field, seconds


def register_files_in_working_folder(method: str) -> None:
    """Do the part of `register` that runs in the other Python."""
    fixed, moving, *masks = [sitk.ReadImage(path) for path in sorted(Path().glob("image*.nrrd"))]
    fixed = sitk.Cast(fixed, sitk.sitkFloat32)
    moving = sitk.Cast(moving, sitk.sitkFloat32)
    run_method = {"elastix": elastix, "demons": demons}[method]

    start = time.perf_counter()
    make_field = run_method(fixed, moving, *masks)
    Path("seconds").write_text(str(time.perf_counter() - start))

    field = sitk.Cast(make_field(), sitk.sitkVectorFloat64)
    field.CopyInformation(fixed)
    sitk.WriteImage(field, "field.nrrd")


def elastix(fixed: sitk.Image, moving: sitk.Image, lungs: sitk.Image | None = None) -> FieldMaker:
    """Register with the default affine and B-spline parameter maps of elastix.

    CTs are compared within the `lungs`, by mutual information. Without `lungs` the images are blurred masks. They are
    compared by mean squares, after their centres of gravity have been matched.
    """
    are_masks = lungs is None
    grid_spacing = ELASTIX_GRID_FOR_MASKS * fixed.GetSpacing()[0] if are_masks else ELASTIX_GRID_FOR_CTS
    affine_map = sitk.GetDefaultParameterMap("affine")
    bspline_map = sitk.GetDefaultParameterMap("bspline", ELASTIX_RESOLUTIONS, grid_spacing)
    for parameters in (affine_map, bspline_map):
        parameters["WriteResultImage"] = ["false"]
        parameters["ErodeMask"] = ["false"]
        if are_masks:
            parameters["Metric"] = ["AdvancedMeanSquares", *parameters["Metric"][1:]]

    registration = sitk.ElastixImageFilter()
    if are_masks:
        affine_map["AutomaticTransformInitialization"] = ["true"]
        affine_map["AutomaticTransformInitializationMethod"] = ["CenterOfGravity"]
    else:
        registration.SetFixedMask(lungs)
    registration.SetFixedImage(fixed)
    registration.SetMovingImage(moving)
    registration.SetParameterMap([affine_map, bspline_map])
    registration.LogToConsoleOff()
    registration.Execute()

    def make_field() -> sitk.Image:
        transformix = sitk.TransformixImageFilter()
        transformix.SetTransformParameterMap(registration.GetTransformParameterMaps())
        transformix.SetMovingImage(moving)
        transformix.ComputeDeformationFieldOn()
        transformix.LogToConsoleOff()
        transformix.Execute()
        return transformix.GetDeformationField()

    return make_field


def demons(fixed: sitk.Image, moving: sitk.Image) -> FieldMaker:
    """Register the distance maps of two blurred masks by diffeomorphic demons, after matching their centres."""
    translation = sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform())
    fixed_distances = distance_map(fixed)
    moving_distances = distance_map(sitk.Resample(moving, fixed, translation))

    field = None
    for shrink_factor, iterations in DEMONS_ITERATIONS.items():
        level_fixed = sitk.Shrink(fixed_distances, [shrink_factor] * 3)
        level_moving = sitk.Shrink(moving_distances, [shrink_factor] * 3)
        initial_field = sitk.TransformToDisplacementField(
            sitk.Transform() if field is None else sitk.DisplacementFieldTransform(field),
            sitk.sitkVectorFloat64,
            size=level_fixed.GetSize(),
            outputOrigin=level_fixed.GetOrigin(),
            outputSpacing=level_fixed.GetSpacing(),
            outputDirection=level_fixed.GetDirection(),
        )
        registration = sitk.DiffeomorphicDemonsRegistrationFilter()
        registration.SetNumberOfIterations(iterations)
        registration.SetStandardDeviations(DEMONS_SMOOTHING)
        field = registration.Execute(level_fixed, level_moving, initial_field)

    def make_field() -> sitk.Image:
        vectors = sitk.GetArrayFromImage(field) + translation.GetTranslation()
        return sitk.GetImageFromArray(vectors, isVector=True)

    return make_field


def distance_map(blurred_mask: sitk.Image) -> sitk.Image:
    return sitk.SignedMaurerDistanceMap(blurred_mask > 0.5, squaredDistance=False, useImageSpacing=True)


if __name__ == "__main__":
    register_files_in_working_folder(sys.argv[1])
