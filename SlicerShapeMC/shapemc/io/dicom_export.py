"""Writing DICOM contours for a scan that a viewer holds as voxels, without its DICOM series.

Contours carry the patient's identity from the series to which they refer. With a wrong series, one patient's contours
would be filed under another patient. The grid alone cannot prevent that, because the phases of a 4D CT share theirs.
So a series is used only if it has the same voxel values as the scan, at the same positions.
"""

import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from shapemc.errors import InputError, error_context
from shapemc.imaging.images import grid_of
from shapemc.io.dicom import Series, find_volumes, read_header, read_headers, read_volume, series_of_stack
from shapemc.io.dicom_contours import write_contours
from shapemc.io.dicom_search import MIN_SLICES_UNDER_CONTOURS, series_of_path
from shapemc.io.files import FilePath, checked_ending, existing_path
from shapemc.io.images import CONTOUR_FORMATS, read_image

SAMPLES_PER_AXIS = 40  # at least; 64,000 voxels take a few milliseconds to compare
MAX_VALUE_DIFFERENCE = 2.0  # HU. It allows for rounding, and is well below the noise of any CT.
MIN_SHARE_OF_EQUAL_VOXELS = 0.95  # It allows for the border of a scan that was cropped and resampled. Set by trial.


def write_contours_on_scan(labels: Any, path: FilePath, scan: Any, series: FilePath | Sequence[FilePath]) -> list[str]:
    """Write the contours for the one series that shows the scan. `interop.export_contours` has the details."""
    checked_ending(path, CONTOUR_FORMATS)
    scan_image = read_image(scan)
    matches = [candidate for candidate in _candidate_series(series) if _shows_scan(candidate, scan_image)]
    if not matches:
        raise InputError(
            "The DICOM series is not this CT: their voxels differ, or lie in different places. Nothing was written. "
            "Choose the series from which the CT was loaded. If the CT was moved or filtered since, load it again."
        )
    if len(matches) > 1:
        raise InputError("The folder holds several copies of this CT. Put the series to use in a folder of its own.")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        write_contours(read_image(labels), path, matches[0])
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def _candidate_series(source: FilePath | Sequence[FilePath]) -> list[Series]:
    """Return each volume among the files or in the folder, or else the one that the path stands for."""
    if not isinstance(source, str | PathLike):
        headers = [read_header(Path(file)) for file in source]
        return [series_of_stack(stack) for stack in find_volumes(headers, MIN_SLICES_UNDER_CONTOURS)]

    with error_context(source):
        path = existing_path(source)
        stacks = find_volumes(read_headers(path)) if path.is_dir() else []
        if stacks:
            return [series_of_stack(stack) for stack in stacks]
        series = series_of_path(path)
        if series is None:
            raise InputError("There is no DICOM series here. Choose the folder that holds the CT's own files.")
        return [series]


def _shows_scan(series: Series, scan: sitk.Image) -> bool:
    """Return whether the series has the scan's values at an even sample of the scan's voxels."""
    voxels = sitk.GetArrayViewFromImage(scan)
    steps = np.maximum(np.array(voxels.shape) // SAMPLES_PER_AXIS, 1)
    sample = voxels[:: steps[0], :: steps[1], :: steps[2]]

    # The lowest value is usually the padding around the field of view, which different scans have in common.
    is_informative = sample > sample.min()
    if not is_informative.any():
        return False
    points = grid_of(scan).to_world((np.argwhere(is_informative) * steps)[:, ::-1].astype(float))
    indices = series.grid.indices(points)
    is_inside = ((indices > -0.5) & (indices < np.array(series.grid.size) - 0.5)).all(axis=1)
    if is_inside.mean() < MIN_SHARE_OF_EQUAL_VOXELS:
        return False  # This saves reading the pixels.

    series_image = read_volume(series)
    series_voxels = sitk.GetArrayViewFromImage(series_image)
    values = ndimage.map_coordinates(series_voxels, indices.T[::-1], output=float, order=1, mode="nearest")
    is_equal = is_inside & (np.abs(values - sample[is_informative]) <= MAX_VALUE_DIFFERENCE)
    return bool(is_equal.mean() >= MIN_SHARE_OF_EQUAL_VOXELS)
