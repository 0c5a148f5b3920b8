"""The picture with which a user reviews one region of a correction: three slices, before and after its change."""

import numpy as np

from shapemc.arrays import Floats, lengths
from shapemc.imaging.ct_preview import MARGIN_MM, CtPreview
from shapemc.imaging.masks import Mask
from shapemc.report.ct_slices import SLICE_VIEWS, Outline, draw_slice
from shapemc.report.drawing import Camera, Drawing

# The appearance was chosen by eye. Sizes are in drawing units.
BEFORE_COLOUR = (0, 220, 255)  # cyan
AFTER_COLOUR = (255, 150, 0)  # orange
SLICE_SIZE = 160
GAP = 4
HEADER_HEIGHT = 36
ROW_LABEL_WIDTH = 44
TEXT_SIZE = 10
MAX_WIDTH_RATIO = 3  # of a slice to the region; a small region is shown with less of its surroundings


def region_picture(title: str, changed_points: Floats, before: Mask, after: Mask, ct: CtPreview | None) -> Drawing:
    """Return the axial, coronal and sagittal slice through a region, in one row before its change and one after it.

    Args:
        title: the line above the slices.
        changed_points: (n, 3) the centres of the voxels that change, in LPS mm.
        before: the structure as it was given.
        after: the structure with this change.
        ct: the background. Without it, the structure as it was given is grey on black.
    """
    if ct is None:
        ct = CtPreview(before.inside.view(np.uint8) * np.uint8(90), before.grid)
    # The slices pass through a voxel that changes, because the centroid of a curved region can lie outside it.
    changed_point = changed_points[lengths(changed_points - changed_points.mean(axis=0)).argmin()]
    middle = (changed_points.min(axis=0) + changed_points.max(axis=0)) / 2
    extent = float(np.ptp(changed_points, axis=0).max() + after.grid.spacing.max())
    width = min(extent + 2 * MARGIN_MM, MAX_WIDTH_RATIO * extent)

    step = SLICE_SIZE + GAP
    drawing = Drawing(ROW_LABEL_WIDTH + 3 * step, HEADER_HEIGHT + 2 * step)
    drawing.add_text(GAP, 1.5 * TEXT_SIZE, title, TEXT_SIZE, "start")
    rows = {
        "Before": [Outline(before, BEFORE_COLOUR)],
        "After": [Outline(after, AFTER_COLOUR)],
    }
    for column, view in enumerate(SLICE_VIEWS):
        left = ROW_LABEL_WIDTH + column * step
        drawing.add_text(left + SLICE_SIZE / 2, HEADER_HEIGHT - GAP, view.name, TEXT_SIZE)
        normal = view.axes[2]
        centre = middle + normal * ((changed_point - middle) @ normal)
        for row, outlines in enumerate(rows.values()):
            picture = draw_slice(ct, Camera(view, centre, width, SLICE_SIZE), outlines)
            drawing.add_picture(left, HEADER_HEIGHT + row * step, picture)
    for row, label in enumerate(rows):
        drawing.add_text(GAP, HEADER_HEIGHT + (row + 0.5) * step, label, TEXT_SIZE, "start")
    return drawing
