"""The field of view of a CT, where it is smaller than the image and cuts the lungs.

A scanner reconstructs a circle in each slice, and pads the rest of the image. In a cardiac CT the circle cuts the
lungs, and the cut is no lung surface. Whatever its form, a field of view is convex and the same in all slices. So it is
described by the planes through the edges of its convex hull.

The segmentation records those planes in its header, so that a saved `.nrrd` file still knows where it is cut.
"""

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Floats, Ints, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.grid import BoundedGrid, Grid
from shapemc.imaging.ct import WorkingGrid
from shapemc.imaging.images import grid_of
from shapemc.imaging.morphology import dilate

# The header's field. It holds the four numbers of each plane of a `BoundedGrid`, in LPS mm.
PLANES_FIELD = "Segmentation_FieldOfViewPlanes"

# These values were set by trial during development.
CONTACT_PIXELS = 1.5  # A lung voxel this near to the padding touches it.
MIN_CUT_AREA_MM2 = 500  # A lung that touches the padding on a smaller area is not cut.


def record_field_of_view(labels: sitk.Image, grid: WorkingGrid, in_view: Bools, lungs: Bools, start: Ints) -> None:
    """Write the field of view into the header of a CT's labels, if it cuts the lungs.

    Args:
        labels: The segmentation, on the CT's own grid.
        grid: The CT's working grid, on which the arrays lie.
        in_view: The (rows, columns) pixels that are no padding.
        lungs: The mask of both lungs, in a box of the working grid.
        start: The (3,) index of the first voxel of that box.
    """
    near_padding = dilate(~in_view, CONTACT_PIXELS, np.ones(2))
    near_padding = near_padding[start[1] :, start[2] :][: lungs.shape[1], : lungs.shape[2]]
    contact_area = np.count_nonzero(lungs[:, near_padding]) * grid.spacing[0] * grid.spacing[1:].mean()
    if contact_area < MIN_CUT_AREA_MM2:
        return

    from scipy.spatial import ConvexHull  # Most scans do not need this slow import.

    pixels = np.argwhere(in_view).astype(float)
    corners = pixels[ConvexHull(pixels).vertices]
    scan = grid_of(labels)

    def to_world(slice_index: int, positions: Floats) -> Floats:
        blocks = np.column_stack([np.full(len(positions), slice_index), positions])
        return scan.to_world(grid.scan_indices(blocks, scan.shape))

    points = to_world(0, corners)
    normals = unit_vectors(np.cross(np.roll(points, -1, axis=0) - points, to_world(1, corners) - points))
    normals *= np.sign(np.sum(normals * (points - points.mean(axis=0)), axis=1, keepdims=True))  # They point outward.
    offsets = np.sum(normals * points, axis=1)
    planes = np.column_stack([normals, offsets])
    labels.SetMetaData(PLANES_FIELD, " ".join(f"{number:.8g}" for number in planes.ravel()))


def with_field_of_view(scan: Grid, labels: sitk.Image) -> Grid:
    """Return the grid of a scan, bounded by the field of view if the header of its labels records one."""
    if not labels.HasMetaDataKey(PLANES_FIELD):
        return scan
    try:
        planes = np.array(labels.GetMetaData(PLANES_FIELD).split(), float).reshape(-1, 4)
    except ValueError as error:
        raise InputError("The header's entry for the field of view is damaged. Segment the CT again.") from error
    return BoundedGrid(scan.size, scan.to_world, planes)
