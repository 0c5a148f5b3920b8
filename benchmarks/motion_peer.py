"""Register two CTs with elastix. Run by motion_registration.py, in an environment with SimpleITK ≥ 2.6.

    python motion_peer.py FOLDER

FOLDER holds `inhale.nrrd`, `exhale.nrrd` and `mask.nrrd`. This writes `field.nrrd`, and in `seconds.txt` the time
that the registration alone took.
"""

import sys
import time
from pathlib import Path

import SimpleITK as sitk


def main(folder: Path) -> None:
    """The default affine and 16 mm B-spline maps (mutual information, bending energy), within the lungs."""
    inhale, exhale = (sitk.ReadImage(folder / f"{name}.nrrd", sitk.sitkFloat32) for name in ("inhale", "exhale"))
    maps = [sitk.GetDefaultParameterMap("affine"), sitk.GetDefaultParameterMap("bspline", 4, 16.0)]
    for settings in maps:
        settings["WriteResultImage"] = settings["ErodeMask"] = ["false"]
    registration = sitk.ElastixImageFilter()
    registration.SetFixedImage(inhale)
    registration.SetMovingImage(exhale)
    registration.SetFixedMask(sitk.ReadImage(folder / "mask.nrrd"))
    registration.SetParameterMap(maps)
    registration.SetOutputDirectory(str(folder))
    registration.LogToConsoleOff()
    start = time.perf_counter()
    registration.Execute()
    (folder / "seconds.txt").write_text(str(time.perf_counter() - start))

    transformix = sitk.TransformixImageFilter()
    transformix.SetTransformParameterMap(registration.GetTransformParameterMaps())
    transformix.SetMovingImage(exhale)
    transformix.SetOutputDirectory(str(folder))
    transformix.ComputeDeformationFieldOn()
    transformix.LogToConsoleOff()
    transformix.Execute()
    sitk.WriteImage(transformix.GetDeformationField(), folder / "field.nrrd")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
