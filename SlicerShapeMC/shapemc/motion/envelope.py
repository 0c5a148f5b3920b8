"""The envelope of a moving segment: the space that it sweeps in a breath, and a margin for the uncertainty.

The swept space corresponds to the internal target volume of radiotherapy. The steps are:

1. Divide the breath into steps in which no point of the segment moves much more than one voxel.
2. Find one confidence ellipsoid that holds the confidence ellipsoids of all the points of the segment.
3. Warp the segment by the most probable motion at each step. The union of the results is the swept space.
4. Dilate each warped segment by the ellipsoid, scaled by the fraction of the breath. The union is the margin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import fft, ndimage
from scipy.special import chdtri

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths
from shapemc.cases.contours import contour_paths, read_masks
from shapemc.cases.structures import Labels, Selection
from shapemc.errors import InputError, error_context
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.images import as_labels
from shapemc.imaging.label_runs import labels_in_use
from shapemc.imaging.masks import Mask
from shapemc.io.files import FilePath
from shapemc.io.images import read_image, write_image
from shapemc.io.segmentations import segments_of
from shapemc.motion.fields import MotionModes

SWEPT_LABEL = 1
MARGIN_LABEL = 2
DEFAULT_CONFIDENCE = 0.95

# The settings below were set by trial during development.
MAX_SEGMENT_POINTS = 500  # voxels that represent the segment when its motion and its uncertainty are measured
MIN_STEP_LENGTH = 1.5  # mm; with smaller voxels than this, a step is longer than one voxel
WARP_THRESHOLD = 0.4  # on the interpolated mask; it is below 0.5 so that successive steps leave no gap
_JITTER = 1e-9 * np.eye(3)  # makes a singular covariance invertible


@dataclass(frozen=True, eq=False, repr=False)
class Envelope:
    """The predicted envelope of a segment, with its parts. `Prediction.envelope_parts` returns it.

    Attributes:
        labels: a label map with two segments: the swept space (1), and the margin around it (2).
        segment_ml: the volume of the segment itself.
        swept_ml: the volume that it sweeps in the most probable breath, the segment included.
        margin_ml: the volume that the margin adds to that.
        margin_mm: (3,) the width of the margin along the LPS axes, at the end of the breath. It grows to this from
            zero at the phase of the scan.
        confidence: the probability, according to the model, that a point of the segment stays in the envelope.

    Example:
        >>> prediction = shapemc.motion.predict("motion_out", "inhale.nii.gz", tidal_volume=0.5)
        >>> envelope = prediction.envelope_parts("tumour.seg.nrrd", confidence=0.9)
        >>> envelope
        Envelope(... mL swept by a segment of ... mL, and ... mL of 90% margin)
        >>> envelope.save("envelope.seg.nrrd")
    """

    labels: sitk.Image
    segment_ml: float
    swept_ml: float
    margin_ml: float
    margin_mm: Floats
    confidence: float

    def __repr__(self) -> str:
        margin = f"{self.margin_ml:.1f} mL of {100 * self.confidence:g}% margin"
        return f"Envelope({self.swept_ml:.1f} mL swept by a segment of {self.segment_ml:.1f} mL, and {margin})"

    def save(self, path: FilePath, *, ct: Any = None) -> None:
        """Write the two segments. An RTSTRUCT (.dcm) or a SEG (.seg.dcm) needs `ct`, the scan's DICOM folder."""
        write_image(self.labels, path, ct=ct)


def check_confidence(confidence: float) -> None:
    """Refuse a confidence level that is not a probability."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}.")


def read_segment(source: Any, structure: str | None, labels: Labels) -> Mask:
    """Return the selected segment of a label map, a segmentation or DICOM contours. By default there must be one."""
    selection = Selection.parse(structure, labels)
    with error_context(source):
        if not selection.names:
            contours = contour_paths(source)
            source = read_image(contours[0] if len(contours) == 1 else source)
            choices = [segment.name for segment in segments_of(source)]
            label_voxels = as_labels(sitk.GetArrayViewFromImage(source))
            if not choices and label_voxels is not None:
                choices = [str(label) for label in labels_in_use(label_voxels)]
            if not choices:
                raise InputError("It holds no segment. Give a label map or a segmentation of the tumour.")
            if len(choices) > 1:
                raise InputError(f"It holds the segments {', '.join(choices)}. Choose one, by its name or label.")
        masks, _ = read_masks(source, selection)
    return next(iter(masks.values()))


def swept_space(segment: Mask, fields: Sequence[DisplacementField]) -> Mask:
    """Return the space that a segment sweeps as it moves from each field to the next. The fields share one grid."""
    points = segment.grid.to_world(_voxel_indices(segment.inside))
    points = points[:: len(points) // MAX_SEGMENT_POINTS + 1]
    step_length = max(segment.grid.spacing.min(), MIN_STEP_LENGTH)
    steps = [fields[0]]
    for first, second in pairwise(fields):
        count = int(np.ceil(lengths(second(points) - first(points)).max() / step_length))
        for fraction in np.linspace(0, 1, count + 1)[1:]:
            steps.append(DisplacementField(first.vectors + fraction * (second.vectors - first.vectors), first.grid))
    labels, grid = _sweep(segment, steps, np.zeros((len(steps), 3, 3)))
    return Mask(labels == SWEPT_LABEL, grid)


def motion_envelope(segment: Mask, modes: MotionModes, confidence: float) -> tuple[Ints, Grid, Floats]:
    """Return the label map [k, j, i] of the envelope, its grid, and the (3,) width of the margin along LPS in mm.

    The grid extends that of the segment.
    Each point of the segment stays within the two labels with at least the probability `confidence`.
    """
    voxels = _voxel_indices(segment.inside)
    points = segment.grid.to_world(voxels[:: len(voxels) // MAX_SEGMENT_POINTS + 1])

    longest_path = lengths(modes.mean_field()(points) - points).max()
    step_length = max(segment.grid.spacing.min(), MIN_STEP_LENGTH)
    fractions = np.linspace(0, 1, int(np.ceil(longest_path / step_length)) + 2)
    fields = [modes.mean_field(fraction) for fraction in fractions]

    ellipsoid = _enclosing_ellipsoid(modes.covariances(points), confidence)
    ellipsoids = np.multiply.outer(fractions**2, ellipsoid)
    labels, grid = _sweep(segment, fields, ellipsoids)
    return labels, grid, np.sqrt(np.diag(ellipsoid))


def _voxel_indices(inside: Bools) -> Floats:
    """Return the (n, 3) indices (i, j, k) of the true voxels of an array [k, j, i]."""
    return np.argwhere(inside)[:, ::-1].astype(float)


def _enclosing_ellipsoid(covariances: Floats, confidence: float) -> Floats:
    """Return the (3, 3) matrix S in mm² of an ellipsoid xᵀ S⁻¹ x ≤ 1 that holds all the confidence ellipsoids.

    It has the shape of the mean of the (n, 3, 3) covariances. The largest generalized eigenvalue of any covariance
    against that mean is the factor by which the mean must grow to hold them all.
    """
    mean_covariance = covariances.mean(axis=0) + _JITTER
    growth = np.linalg.eigvals(np.linalg.solve(mean_covariance, covariances)).real.max()
    chi_squared_quantile = chdtri(3, 1 - confidence)
    return mean_covariance * growth * chi_squared_quantile


def _sweep(segment: Mask, fields: Sequence[DisplacementField], ellipsoids: Floats) -> tuple[Ints, Grid]:
    """Return the label map and the grid of the envelope, for one field and one (3, 3) ellipsoid in mm² at each step."""
    grid = segment.grid
    boundary = segment.inside & ~ndimage.binary_erosion(segment.inside)
    boundary_points = grid.to_world(_voxel_indices(boundary))
    boxes = [_bounding_box(grid.indices(field(boundary_points))) for field in fields]
    mm_to_voxels = np.linalg.inv(grid.to_world.matrix)
    kernels = [_ellipsoid_kernel(mm_to_voxels @ ellipsoid @ mm_to_voxels.T) for ellipsoid in ellipsoids]

    padding = np.max([kernel.shape[::-1] for kernel in kernels], axis=0) // 2 + 1
    envelope_start = np.min(boxes, axis=(0, 1)) - padding
    envelope_stop = np.max(boxes, axis=(0, 1)) + padding
    envelope_grid = _box_grid(grid, envelope_start, envelope_stop)

    swept = np.zeros(envelope_grid.shape, bool)
    dilated = np.zeros(envelope_grid.shape, bool)
    for field, (start, stop), kernel in zip(fields, boxes, kernels, strict=True):
        warped = _warp(segment, field, _box_grid(grid, start, stop))
        corner = start - envelope_start
        kernel_radius = np.array(kernel.shape[::-1]) // 2
        _paint(swept, warped, corner)
        _paint(dilated, _dilate(warped, kernel), corner - kernel_radius)

    labels = np.zeros(envelope_grid.shape, np.uint8)
    labels[dilated] = MARGIN_LABEL
    labels[swept] = SWEPT_LABEL
    return labels, envelope_grid


def _bounding_box(indices: Floats) -> Ints:
    """Return the (2, 3) start and stop of a box that holds (n, 3) continuous indices with a voxel to spare."""
    return np.floor([indices.min(axis=0) - 1, indices.max(axis=0) + 3]).astype(int)


def _ellipsoid_kernel(ellipsoid: Floats) -> Bools:
    """Return the structuring element [k, j, i] of an ellipsoid whose (3, 3) matrix is in squared voxels.

    The ellipsoid is measured from the faces of the central voxel. Measured from its centre, a margin would lose half a
    voxel on average, and on thick slices it would vanish.
    """
    radii = (np.sqrt(np.diag(ellipsoid)) + 0.5).astype(int)
    indices = np.indices(tuple(2 * radii[::-1] + 1))[::-1]
    offsets = np.moveaxis(indices, 0, -1) - radii.astype(float)
    offsets -= 0.5 * np.sign(offsets)
    return dot_products(offsets, offsets @ np.linalg.inv(ellipsoid + _JITTER)) <= 1


def _box_grid(grid: Grid, start: Ints, stop: Ints) -> Grid:
    """Return the grid of the voxels from `start` up to `stop`, which may lie outside `grid`."""
    return grid.subgrid(start.astype(float), tuple((stop - start).tolist()))


def _warp(segment: Mask, field: DisplacementField, grid: Grid) -> Bools:
    """Return the segment moved by the field, as an array [k, j, i] on `grid`."""
    source_points = field.inverse_points(grid.points().reshape(-1, 3))
    source_indices = segment.grid.indices(source_points).T[::-1]
    values = ndimage.map_coordinates(segment.inside, source_indices, np.float32, order=1, mode="grid-constant")
    return values.reshape(grid.shape) > WARP_THRESHOLD


def _dilate(inside: Bools, kernel: Bools) -> Bools:
    """Return the dilation of a mask, on a box that is larger by the radius of the kernel on each side.

    This is a convolution by FFT. `scipy.signal.fftconvolve` does the same, but importing it takes longer than this.
    """
    shape = np.add(inside.shape, kernel.shape) - 1
    padded_shape = [fft.next_fast_len(size, real=True) for size in shape]
    mask_spectrum = fft.rfftn(inside.astype(np.float32), padded_shape)
    kernel_spectrum = fft.rfftn(kernel.astype(np.float32), padded_shape)
    overlaps = fft.irfftn(mask_spectrum * kernel_spectrum, padded_shape)
    return overlaps[tuple(map(slice, shape))] > 0.5


def _paint(target: Bools, patch: Bools, corner: Ints) -> None:
    """Add the true voxels of `patch` to `target`. `corner` is the index (i, j, k) of the patch's first voxel."""
    start = corner[::-1]
    target[tuple(map(slice, start, start + patch.shape))] |= patch
