"""Registration by greedy, demons and elastix, for comparison with ShapeMC. Each uses all cores, as it does by default.

greedy needs the package picsl-greedy, and elastix needs a SimpleITK that includes it (≥ 2.6). So `register` runs this
file as a script in a Python of the caller's choice, and the two exchange files in a temporary folder.
"""

import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import SimpleITK as sitk

ELASTIX_RESOLUTIONS = 4
ELASTIX_GRID_FOR_CTS = 16.0  # mm between the B-spline's control points
ELASTIX_GRID_FOR_MASKS = 8  # voxels between them
DEMONS_ITERATIONS = {4: 40, 2: 20, 1: 10}  # for each factor by which the images are shrunk
DEMONS_SMOOTHING = 1.5  # the standard deviation with which the field is smoothed, in voxels
GREEDY_AFFINE = "-a -dof 12 -ia-image-centers -m SSD -n 50x20x0"
GREEDY_DEFORMABLE = "-s 2vox 0.5vox -m SSD -n 50x30x10"

# A method returns a function that makes its field, so that the time for this does not count as registration.
FieldMaker = Callable[[], sitk.Image]


class Registration(NamedTuple):
    """The result of a peer. Its times leave out the imports, and the reading and preparing of the images.

    Attributes:
        field: moves points from the fixed image to the moving one, in LPS mm.
        seconds: the wall time.
        cpu_seconds: the processor time of all threads.
    """

    field: sitk.Image
    seconds: float
    cpu_seconds: float


def register(python: str, method: str, *images: sitk.Image) -> Registration:
    """Register a fixed image and a moving one in the interpreter `python`.

    `method` is "greedy", "demons" or "elastix". For elastix, a third image is the mask of the lungs in the first.
    """
    with TemporaryDirectory() as folder:
        for number, image in enumerate(images):
            sitk.WriteImage(image, Path(folder, f"image{number}.nrrd"))
        subprocess.run([python, Path(__file__).resolve(), method], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        field = sitk.ReadImage(Path(folder, "field.nrrd"))
        seconds, cpu_seconds = map(float, Path(folder, "seconds").read_text().split())
    return Registration(field, seconds, cpu_seconds)


def register_files_in_working_folder(method: str) -> None:
    """Do the part of `register` that runs in the other Python."""
    fixed, moving, *masks = [sitk.ReadImage(path) for path in sorted(Path().glob("image*.nrrd"))]
    fixed = sitk.Cast(fixed, sitk.sitkFloat32)
    moving = sitk.Cast(moving, sitk.sitkFloat32)
    run_method = {"greedy": greedy, "demons": demons, "elastix": elastix}[method]
    if method == "greedy":
        importlib.import_module("picsl_greedy")  # before the clock starts

    start = time.perf_counter()
    cpu_start = time.process_time()
    make_field = run_method(fixed, moving, *masks)
    Path("seconds").write_text(f"{time.perf_counter() - start} {time.process_time() - cpu_start}")

    field = sitk.Cast(make_field(), sitk.sitkVectorFloat64)
    field.CopyInformation(fixed)
    sitk.WriteImage(field, "field.nrrd")


def greedy(fixed: sitk.Image, moving: sitk.Image) -> FieldMaker:
    """Register two blurred masks by greedy's affine stage and then its deformable one. All results stay in memory."""
    from picsl_greedy import Greedy3D

    program = Greedy3D()
    images = {"fixed": sitk.Cast(fixed, sitk.sitkFloat64), "moving": sitk.Cast(moving, sitk.sitkFloat64)}
    program.execute(f"-V 0 -i fixed moving {GREEDY_AFFINE} -o affine", affine=None, **images)
    program.execute(f"-V 0 -i fixed moving {GREEDY_DEFORMABLE} -it affine -wp 0 -o warp", warp=None)

    def make_field() -> sitk.Image:
        program.execute("-V 0 -rf fixed -r warp affine -wp 0 -rc composed.nii")
        return sitk.ReadImage("composed.nii")

    return make_field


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
