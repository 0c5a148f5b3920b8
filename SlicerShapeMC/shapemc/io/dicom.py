"""One volume from a folder of DICOM files. No tag is kept, and no message quotes one that could identify."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.uid import CTImageStorage
from scipy import ndimage

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.alignment import Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import image_on
from shapemc.io.files import is_dicom, visible_files
from shapemc.io.images import check_size
from shapemc.io.itk import itk_reading

_LEAST_SLICES = 8  # fewer are a scout or a screen capture
_SAME_PLACE = 0.01  # mm
_WIDEST_GAP = 15.0  # mm


@dataclass(frozen=True)
class _Slice:
    path: Path
    origin: Floats
    axes: Floats  # (3, 2) one pixel along a row, and one down a column
    size: tuple[int, int]
    number: str
    is_ct: bool


def read_dicom(path: Path) -> sitk.Image:
    """The folder's volume or, given one file, that file's series. Scouts and other files are passed over."""
    if path.is_file():
        header = _header(path)
        if int(header.get("NumberOfFrames") or 1) > 1:
            return _untagged(_pixels(path))
        return _stack(_only_volume(_series(path.parent, str(header.get("SeriesInstanceUID")))))
    files = [file for file in visible_files(path) if is_dicom(file)]
    return read_dicom(files[0]) if len(files) == 1 else _stack(_only_volume(_series(path)))


def _header(path: Path) -> pydicom.Dataset:
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "NumberOfFrames"):
            np.array(header.get(keyword) or 0, float)  # values are parsed on first use
        kind = header.file_meta.get("MediaStorageSOPClassUID")
        if not (kind or header.get("SOPClassUID")) or (kind == CTImageStorage and "Rows" not in header):
            raise EOFError
    except Exception as error:  # pydicom has no one exception for damage
        raise InputError(f"The DICOM file {path.name} is damaged. Export the series again.") from error
    return header


def _series(folder: Path, only: str | None = None) -> list[list[_Slice]]:
    """The folder's slices, grouped by series and geometry, without copies."""
    groups: dict[object, dict[str, _Slice]] = defaultdict(dict)
    for path in filter(is_dicom, visible_files(folder)):
        header = _header(path)
        place, turn, spacing = (
            header.get(k) for k in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
        )
        series = str(header.get("SeriesInstanceUID"))
        if not (place and turn and spacing and header.get("Rows")) or "LOCALIZER" in header.get("ImageType", ()):
            continue
        if only in (None, series):
            axes = np.array(turn, float).reshape(2, 3).T * np.array(spacing, float)[::-1]
            size, uid = (header.Columns, header.Rows), str(header.get("SOPInstanceUID", path))
            number, is_ct = str(header.get("SeriesNumber", "?")), header.get("Modality") == "CT"
            found = _Slice(path, np.array(place, float), axes, size, number, is_ct)
            groups[series, size, *axes.round(2).ravel()][f"{uid} {found.origin}"] = found
    return [list(group.values()) for group in groups.values()]


def _only_volume(series: list[list[_Slice]]) -> list[_Slice]:
    volumes = [slices for slices in series if len(slices) >= _LEAST_SLICES]
    volumes = [slices for slices in volumes if slices[0].is_ct] or volumes
    volumes = [slices for slices in volumes if np.abs(_normal(slices[0])).argmax() == 2] or volumes  # not reformats
    if not volumes:
        raise InputError(f"There is no DICOM series of {_LEAST_SLICES} or more slices here. Give the CT's own folder.")
    if len(volumes) > 1:
        listed = "; ".join(f"series {s[0].number} ({len(s)} slices, such as {s[0].path.name})" for s in volumes)
        raise InputError(f"There are several volumes here: {listed}. Give one file of the series that you want.")
    return volumes[0]


def _normal(one: _Slice) -> Floats:
    normal = np.cross(*one.axes.T)
    return normal / np.linalg.norm(normal)


def _stack(slices: list[_Slice]) -> sitk.Image:
    """The slices on an even grid along their normal, interpolated if they are uneven or the gantry was tilted."""
    normal = _normal(slices[0])
    slices = sorted(slices, key=lambda one: one.origin @ normal)
    first = slices[0]
    places = np.linalg.solve(np.c_[first.axes, normal], np.array([one.origin - first.origin for one in slices]).T).T
    heights, gaps = places[:, 2], np.diff(places[:, 2])
    if gaps.min() < _SAME_PLACE:
        raise InputError("Several slices lie at one position, as in a 4D CT. Put each phase in a folder of its own.")
    if gaps.max() > max(_WIDEST_GAP, 3 * np.median(gaps)):
        raise InputError(f"Slices are missing: there is a gap of {gaps.max():.0f} mm. Export the series again.")
    count = round(heights[-1] / np.median(gaps)) + 1
    start = np.floor(places[:, :2].min(axis=0) + 0.01)
    size = first.size + np.ceil(places[:, :2].max(axis=0) - 0.01 - start).astype(int)
    check_size(*size.tolist(), count)

    layers = []
    for one, shift in zip(slices, places[:, :2] - start, strict=True):
        layer = sitk.GetArrayFromImage(_pixels(one.path))[0]
        layer = layer.astype(np.int16) if layer.dtype == np.int32 and np.abs(layer).max() < 2**15 else layer
        if tuple(size) != first.size:
            layer = ndimage.affine_transform(layer, np.ones(2), -shift[::-1], size[::-1], order=1, cval=layer.min())
        layers.append(layer)
    between = np.interp(np.linspace(0, heights[-1], count), heights, np.arange(len(slices)))
    if count != len(slices) or np.abs(between - np.arange(count)).max() > 0.02:
        below = np.minimum(between.astype(int), len(slices) - 2)
        shares = (between - below).astype(np.float32)
        layers = [(1 - share) * layers[k] + share * layers[k + 1] for k, share in zip(below, shares, strict=True)]
    to_world = Affine(np.c_[first.axes, normal * heights[-1] / (count - 1)], first.origin + first.axes @ start)
    return image_on(Grid((*size.tolist(), count), to_world), np.stack(layers))


def _pixels(path: Path) -> sitk.Image:
    """SimpleITK decodes every usual compression, and applies each file's own slope and intercept."""
    with itk_reading(path, f"DICOM, at {path.name}"):
        return sitk.ReadImage(str(path), imageIO="GDCMImageIO")


def _untagged(image: sitk.Image) -> sitk.Image:
    for key in image.GetMetaDataKeys():
        image.EraseMetaData(key)
    return image
