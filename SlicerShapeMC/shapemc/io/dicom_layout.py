"""The grid on which the contours of an RTSTRUCT, or the frames of a SEG, become a label image.

It is the grid of the CT if the contours lie on its slices. Otherwise the slices are inferred from the contours
themselves, so that contours without their CT, or with only a part of it, are read whole. In both cases, contours that
were drawn on only a few slices leave the other slices empty.
"""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Floats, Ints
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.io.dicom import Series
from shapemc.io.dicom_polygons import Patch
from shapemc.io.itk import check_size

# These settings were chosen from the usual geometry of CTs, and were not tuned.
SAME_PLANE_TOLERANCE = 0.11  # mm. Some planning systems round coordinates to 0.1 mm.
MAX_DISTANCE_FROM_SLICE = 0.2  # slices. A contour that is closer than this to a slice was drawn on it.
MAX_SLICE_SPACING = 10.0  # mm. No CT has thicker slices, so slices were left out between contours further apart.
SPARSE_SPACINGS = (0.5, 3.0)  # mm. The range of the slice spacing that is assumed for such contours.
MARGIN_SLICES = 2  # These stay empty at both ends, so that a structure does not seem to be cut off by the scan.

NO_SLICE = -1


@dataclass(frozen=True, eq=False)
class Layout:
    """A grid, and the slices from which its planes take their contours.

    Attributes:
        grid: Its third axis is the normal of the slices.
        slice_heights: (slices,) the position of each slice along that normal in mm, in increasing order.
        slice_of_plane: (planes,) for each plane of the grid, the index of its slice or `NO_SLICE`.
    """

    grid: Grid
    slice_heights: Floats
    slice_of_plane: Ints

    def planes_at(self, height: float) -> list[int]:
        """Return the planes that show the slice at this height. A thick slice among thin ones fills several."""
        return np.flatnonzero(self.slice_of_plane == np.abs(self.slice_heights - height).argmin()).tolist()


@dataclass(frozen=True, eq=False)
class Roi:
    """A named structure, as the patches that it covers in the planes k of a grid."""

    name: str
    patches: list[tuple[int, Patch]]


def normal_of(grid: Grid) -> Floats:
    """Return the (3,) unit vector along the third axis of a grid."""
    return grid.to_world.matrix[:, 2] / grid.spacing[2]


def distinct_heights(heights: Floats) -> Floats:
    """Return the heights in increasing order, with one value for all those that differ only by rounding."""
    ordered = np.sort(heights)
    return ordered[np.diff(ordered, prepend=-np.inf) > SAME_PLANE_TOLERANCE]


def layout_on_series(series: Series, heights: Floats) -> Layout | None:
    """Return the layout of the series, or None unless each of these heights along its normal is that of a slice."""
    grid = series.grid
    lowest = grid.to_world.offset @ normal_of(grid)
    slice_heights = lowest + series.heights
    distances = np.abs(distinct_heights(heights)[:, None] - slice_heights).min(axis=1)
    if distances.max() > MAX_DISTANCE_FROM_SLICE * grid.spacing[2]:
        return None
    plane_heights = lowest + grid.spacing[2] * np.arange(grid.size[2])
    return Layout(grid, slice_heights, np.abs(plane_heights[:, None] - slice_heights).argmin(axis=1))


def inferred_layout(plane: Grid, heights: Floats, stated_spacing: float = 0.0) -> Layout:
    """Return a layout for contours at these heights, whose slices are not known.

    Args:
        plane: A grid that gives the pixels within each plane, and the normal.
        heights: (n,) the heights of the contours along that normal, in mm.
        stated_spacing: The distance between slices in mm that the file states, or 0.
    """
    slice_heights = distinct_heights(heights)
    offsets = slice_heights - slice_heights[0]
    gaps = np.diff(slice_heights)
    has_every_slice = False
    if stated_spacing > 0 and _are_multiples(offsets, stated_spacing):
        spacing = stated_spacing
    elif not len(gaps):
        spacing = SPARSE_SPACINGS[1]
    elif np.median(gaps) <= MAX_SLICE_SPACING + SAME_PLANE_TOLERANCE:
        spacing = offsets[-1] / round(offsets[-1] / np.median(gaps))
        has_every_slice = True
    else:
        spacing = _spacing_of_sparse_slices(offsets)

    plane_count = round(offsets[-1] / spacing) + 1 + 2 * MARGIN_SLICES
    size = (*plane.size[:2], plane_count)
    check_size(*size)
    plane_heights = slice_heights[0] + spacing * (np.arange(plane_count) - MARGIN_SLICES)
    distances = np.abs(plane_heights[:, None] - slice_heights)
    has_slice = distances.min(axis=1) <= spacing / 2
    if has_every_slice:
        # Where the slices are thicker than elsewhere, each fills the planes up to its neighbours.
        gap_of_plane = np.r_[np.inf, gaps, np.inf][np.searchsorted(slice_heights, plane_heights)]
        has_slice |= gap_of_plane <= MAX_SLICE_SPACING

    normal = normal_of(plane)
    origin = plane.to_world.offset + normal * (plane_heights[0] - plane.to_world.offset @ normal)
    grid = Grid(size, Affine(np.c_[plane.to_world.matrix[:, :2], normal * spacing], origin))
    return Layout(grid, slice_heights, np.where(has_slice, distances.argmin(axis=1), NO_SLICE))


def _are_multiples(offsets: Floats, spacing: float) -> bool:
    return bool(np.abs(offsets - spacing * np.round(offsets / spacing)).max() <= SAME_PLANE_TOLERANCE)


def _spacing_of_sparse_slices(offsets: Floats) -> float:
    """Return the widest spacing within `SPARSE_SPACINGS` that puts a plane at each of these offsets in mm."""
    finest, widest = SPARSE_SPACINGS
    for plane_count in range(int(np.ceil(offsets[-1] / (widest + 1e-3))), int(offsets[-1] / finest)):
        if _are_multiples(offsets, offsets[-1] / plane_count):
            return offsets[-1] / plane_count
    return finest
