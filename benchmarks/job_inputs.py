"""The inputs of everything.py that are made from the data. Each function writes one, in the working folder.

The libraries are imported inside the functions, because the process that starts the jobs must stay small.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from jobs import BREATHS, HIPPOCAMPI, LOBES

RESCALED_CASES = 360
POINT_COUNT = 20
LEFT_LUNG_LABELS = [7, 8, 519, 520]  # in the lobe maps


def write_breath_table(path: Path) -> None:
    rows = [f"{number},{inhale},{exhale}\n" for number, (inhale, exhale) in enumerate(BREATHS)]
    path.write_text("case,inhale,exhale\n" + "".join(rows))


def write_rescaled_hippocampi(folder: Path) -> None:
    """Write hippocampi with other voxel sizes, so that the build refuses none as a copy."""
    import SimpleITK as sitk

    folder.mkdir()
    for number, factors in enumerate(np.random.default_rng(0).uniform(0.94, 1.06, (RESCALED_CASES, 3))):
        image = sitk.ReadImage(HIPPOCAMPI[number % len(HIPPOCAMPI)])
        image.SetSpacing(factors * image.GetSpacing())
        sitk.WriteImage(image, folder / f"{number}.nii.gz")


def write_covariates(build: str, path: Path) -> None:
    """Write a table that gives the cases of a build alternating groups and random ages."""
    rng = np.random.default_rng(0)
    cases = sorted(Path(build, "shapes").glob("*.vtp"))
    rows = [f"{case.stem},{'ab'[number % 2]},{rng.uniform(40, 80):.1f}\n" for number, case in enumerate(cases)]
    path.write_text("case,group,age\n" + "".join(rows))


def write_landmarks(build: str, path: Path) -> None:
    """Write random points of the mean shape of a build."""
    import shapemc

    mean = shapemc.load(Path(build, "model.shapemc")).mean
    shapemc.write_points(np.random.default_rng(0).choice(mean, POINT_COUNT, replace=False), path)


def write_clicks(path: Path) -> None:
    """Write random points that lie about 2 mm from the surface of a left lung."""
    import shapemc

    rng = np.random.default_rng(0)
    points = rng.choice(shapemc.fit("left", LOBES[20]).mesh.points, POINT_COUNT, replace=False)
    shapemc.write_points(points + rng.normal(scale=2, size=points.shape), path)


def write_painted_slices(source: Path, labels: list[int], count: int, path: Path) -> None:
    """Write the mask of these labels on only `count` evenly spaced slices."""
    import SimpleITK as sitk

    image = sitk.ReadImage(source)
    mask = np.isin(sitk.GetArrayViewFromImage(image), labels)
    occupied = np.flatnonzero(mask.any(axis=(1, 2)))
    slices = [part[len(part) // 2] for part in np.array_split(occupied, count)]
    painted = np.zeros(mask.shape, np.uint8)
    painted[slices] = mask[slices]
    painted_image = sitk.GetImageFromArray(painted)
    painted_image.CopyInformation(image)
    sitk.WriteImage(painted_image, path, useCompression=True)


INPUT_WRITERS: dict[str, Callable[[Path], None]] = {
    "breaths.csv": write_breath_table,
    "rescaled": write_rescaled_hippocampi,
    "left.csv": partial(write_covariates, "left"),
    "many.csv": partial(write_covariates, "many"),
    "left.mrk.json": partial(write_landmarks, "left"),
    "many.mrk.json": partial(write_landmarks, "many"),
    "clicks.mrk.json": write_clicks,
    "painted_hippocampus.nrrd": partial(write_painted_slices, HIPPOCAMPI[39], [1, 2], 3),
    "painted_lung.nrrd": partial(write_painted_slices, LOBES[20], LEFT_LUNG_LABELS, 5),
}
