"""DICOM contours, which are an RTSTRUCT or a SEG, as a segmentation: a label image whose header names its segments.

The files that are written here are ShapeMC's only results that carry the patient's tags.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import as_labels, grid_of, image_from_array, resample_nearest
from shapemc.imaging.label_runs import labels_in_use
from shapemc.io.dicom import Series, Slice, read_header
from shapemc.io.dicom_header import target_slices, valid_name
from shapemc.io.dicom_layout import MAX_DISTANCE_FROM_SLICE, Roi, normal_of
from shapemc.io.dicom_polygons import crop_to_patch
from shapemc.io.dicom_rtstruct import make_rtstruct, read_rois, roi_names
from shapemc.io.dicom_search import series_under
from shapemc.io.dicom_seg import make_seg, read_segments, segment_names
from shapemc.io.dicom_source import with_series
from shapemc.io.files import FilePath, atomic_write, expand_home, file_ending
from shapemc.io.itk import check_size
from shapemc.io.segmentations import Segment, segments_of, with_segments

# ShapeMC's own names of the lungs, and the names that the nomenclature of AAPM Task Group 263 gives them.
STANDARD_NAMES = {"right lung": "Lung_R", "right-lung": "Lung_R", "left lung": "Lung_L", "left-lung": "Lung_L"}

SAME_PIXELS_TOLERANCE = 0.05  # voxels. A slice that is this close to a plane of the labels needs no resampling.
SAMPLING_STEP = 4  # voxels within a slice. A sample this coarse shows quickly how far a structure reaches.


# Reading


@dataclass(frozen=True, eq=False, repr=False)
class ContourFile:
    """An RTSTRUCT or a SEG whose structures are listed, but not yet turned into voxels.

    Attributes:
        names: The name of each structure by its number in the file. Points and empty ROIs are left out.
    """

    path: Path
    dataset: pydicom.Dataset
    names: dict[int, str]

    @classmethod
    def open(cls, path: Path) -> "ContourFile":
        """Return the file at this path with the names of its structures."""
        with _reporting_damage(path):
            dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            names = segment_names(dataset) if dataset.Modality == "SEG" else roi_names(dataset)
        return cls(path, dataset, names)

    def read(self, numbers: Sequence[int] | None = None, series: Series | None = None) -> sitk.Image:
        """Return the structures with these numbers, or all, as a segmentation with the labels 1, 2 and so on.

        Structures that overlap lie in different layers. The image remembers the series on which they were drawn.
        That is looked for near the file, unless it is given.
        """
        names = self.names if numbers is None else {number: self.names[number] for number in numbers}
        if not names:
            raise InputError("The structure set holds no closed contour. Export it again with the structures.")
        series = series or series_under(read_header(self.path))
        with _reporting_damage(self.path):
            if self.dataset.Modality == "SEG":
                rois, grid = read_segments(self.dataset, self.path, names, series)
            else:
                rois, grid = read_rois(self.dataset, names, series)
        labels = _as_segmentation(rois, grid)
        if series is not None and _reaches_beyond(labels, series):
            series = _with_missing_slices(series, grid)
        return with_series(labels, series)


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # pydicom has no single exception for damage, and it parses a value on first use.
        raise InputError(f"The DICOM file {path.name} is damaged or cut short. Export the contours again.") from error


def _with_missing_slices(series: Series, grid: Grid) -> Series:
    """Return a series of which only a part is here, with a missing slice at each other plane of its contours' grid."""
    indices = np.outer(np.arange(grid.size[2]), [0, 0, 1]).astype(float)
    heights = (grid.to_world(indices) - series.grid.to_world.offset) @ normal_of(series.grid)
    distances = np.abs(heights[:, None] - series.heights).min(axis=1)
    is_missing = distances > MAX_DISTANCE_FROM_SLICE * grid.spacing[2]
    return replace(series, missing_heights=tuple(heights[is_missing].tolist()))


def _as_segmentation(rois: list[Roi], grid: Grid) -> sitk.Image:
    """Return the ROIs as an image, with each in the first layer where it overlaps no other."""
    layers: list[NDArray[Any]] = []
    layer_of_label = {}
    for label, roi in enumerate(rois, 1):
        index = next((index for index, layer in enumerate(layers) if not _overlaps(roi, layer)), len(layers))
        if index == len(layers):
            check_size(*grid.size, index + 1)
            layers.append(np.zeros(grid.shape, np.min_scalar_type(len(rois))))
        for plane, patch in roi.patches:
            layers[index][plane][patch.box][patch.inside] = label
        layer_of_label[label] = index
    voxels = layers[0] if len(layers) == 1 else np.stack(layers, axis=-1)
    names = {label: roi.name for label, roi in enumerate(rois, 1)}
    return with_segments(image_from_array(grid, voxels), names, layer_of_label)


def _overlaps(roi: Roi, layer: NDArray[Any]) -> bool:
    return any(layer[plane][patch.box][patch.inside].any() for plane, patch in roi.patches)


# Writing


def check_replaceable(path: FilePath) -> None:
    """Refuse the name of a DICOM result if a file of that name exists that ShapeMC did not write."""
    target = expand_home(path)
    if not target.is_file() or target.stat().st_size == 0:
        return
    try:
        is_own = read_header(target).is_from_shapemc
    except InputError:
        is_own = False
    if not is_own:
        raise InputError(f"{path}: This file is not a result of ShapeMC, and is never changed. Choose another name.")


def write_contours(labels: sitk.Image, path: FilePath, series: Series) -> None:
    """Write a label image as a SEG if the path ends in `.seg.dcm`, and otherwise as an RTSTRUCT, of this series."""
    check_replaceable(path)
    segments = segments_of(labels)
    if not segments:
        voxels = sitk.GetArrayViewFromImage(labels)
        label_voxels = as_labels(voxels) if voxels.ndim == 3 else None
        if label_voxels is None:
            raise InputError(f"{path}: Only a label map can be written as DICOM contours. Write .nrrd or .nii.gz.")
        segments = [Segment(f"label {label}", label, 0) for label in labels_in_use(label_voxels)]
        labels = image_from_array(grid_of(labels), label_voxels)

    rois = _rois_on_slices(labels, segments, series)
    if not rois:
        raise InputError(f"{path}: No labelled voxel lies within the CT. Check that the two belong together.")
    make_dataset = make_seg if file_ending(path) == ".seg.dcm" else make_rtstruct
    dataset = make_dataset(rois, series)
    with atomic_write(path) as draft:
        dataset.save_as(draft, enforce_file_format=True)
    if _reaches_beyond(labels, series):
        warnings.warn(
            f"{path} holds only the part that lies on the CT's slices. Write a .seg.nrrd file to keep the rest.",
            stacklevel=3,
        )


def _rois_on_slices(labels: sitk.Image, segments: list[Segment], series: Series) -> list[Roi]:
    """Return one ROI for each name among the segments, whose planes are the `target_slices`. None is empty."""
    segments_by_name: dict[str, list[Segment]] = {}
    for segment in segments:
        segments_by_name.setdefault(valid_name(STANDARD_NAMES.get(segment.name, segment.name)), []).append(segment)

    rois = [Roi(name, []) for name in segments_by_name]
    for index, target in enumerate(target_slices(series)):
        layers = _labels_on_slice(labels, target.geometry)
        if not layers.any():
            continue
        for roi in rois:
            parts = [layers[..., part.layer] == part.label for part in segments_by_name[roi.name]]
            patch = crop_to_patch(np.logical_or.reduce(parts))
            if patch is not None:
                roi.patches.append((index, patch))
    return [roi for roi in rois if roi.patches]


def _labels_on_slice(labels: sitk.Image, dicom_slice: Slice) -> NDArray[Any]:
    """Return the [j, i, layer] labels at the pixels of one slice."""
    grid = grid_of(labels)
    to_world = Affine(np.c_[dicom_slice.axes, dicom_slice.normal], dicom_slice.origin)
    slice_grid = Grid((*dicom_slice.size, 1), to_world)
    corners = grid.indices(slice_grid.corners())
    plane = round(corners[0, 2])
    corners_of_plane = slice_grid.indices(slice_grid.corners()) + np.array([0, 0, plane])
    is_plane_of_labels = grid.size[:2] == dicom_slice.size and 0 <= plane < grid.size[2]
    if is_plane_of_labels and np.abs(corners - corners_of_plane).max() < SAME_PIXELS_TOLERANCE:
        pixels = sitk.GetArrayViewFromImage(labels)[plane]
    else:
        pixels = sitk.GetArrayFromImage(resample_nearest(labels, slice_grid, 0))[0]
    return pixels.reshape(*slice_grid.shape[1:], -1)


def _reaches_beyond(labels: sitk.Image, series: Series) -> bool:
    """Return whether labelled voxels lie a whole slice or more beyond the first or the last slice of the series."""
    grid = grid_of(labels)
    slice_heights = np.r_[series.heights, series.missing_heights]
    reach = series.grid.spacing[2] * (1 - SAME_PIXELS_TOLERANCE)

    def is_any_beyond(points: Floats) -> bool:
        heights = (points - series.grid.to_world.offset) @ normal_of(series.grid)
        return bool(((heights < slice_heights.min() - reach) | (heights > slice_heights.max() + reach)).any())

    if not is_any_beyond(grid.corners()):
        return False
    layers = sitk.GetArrayViewFromImage(labels).reshape(*grid.shape, -1)
    sampled_indices = np.argwhere(layers[:, ::SAMPLING_STEP, ::SAMPLING_STEP].any(axis=-1))[:, ::-1]
    return is_any_beyond(grid.to_world(sampled_indices * [SAMPLING_STEP, SAMPLING_STEP, 1]))
