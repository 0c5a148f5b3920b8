"""Recognizing a mask that was painted on only a few slices, and finding the outlines of those slices.

1. A quick test on a sample of the voxels passes over solid masks.
2. Along each axis of the grid, a painted slice is a thin slab that begins and ends abruptly.
3. Oblique slices are searched among the remaining voxels by random sample consensus (RANSAC).
4. If the slices hold most of the mask, or if several are large, the mask is sparse. A solid part that is left is then
   divided into slices too.

A slice is a `Mask` of one layer. The third axis of its grid crosses the plane, and is as long as the slice is thick.
All constants were set by trial during development.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools, Floats, Ints, lengths, unit_vectors
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.imaging.masks import Mask

# The quick test. A mask is searched if enough of its voxels lie in parts that are one voxel thick, or in slabs.
SAMPLED_VOXELS = 20_000
MIN_ONE_VOXEL_THICK_SHARE = 0.01
MIN_SLAB_SHARE = 0.4

MAX_SLAB_THICKNESS = 0.06  # of the mask's longest side; a spherical brush paints several layers at once
MIN_ABRUPT_SHARE = 0.6  # of a slab's largest layer must begin at its first layer, and end at its last
MAX_NEIGHBOUR_SHARE = 0.5  # of that layer's area may lie in a layer beside the slab
MIN_SLICE_PIXELS = 4

# A mask is sparse if its slices hold this share of its voxels, or if two of them are large.
MIN_SHARE_IN_SLICES = 0.5
LARGE_SLICE_AREA = 0.2  # of the area of the mask's largest layer
MIN_REMAINDER_SHARE = 0.05  # of the voxels; a smaller remainder is stray paint
SLICES_OF_SOLID_PART = 16

# Oblique slices.
PLANE_TRIALS = 300
PLANE_SAMPLES = 2000
PLANE_REFINEMENTS = 3
OBLIQUE_THICKNESSES = (1, 2, 4)  # voxels; they are tried in turn
MAX_FLANK_RATIO = 0.25  # the voxels beside a plane, divided by those in it; a layer of a solid organ has a ratio of 2
MIN_OBLIQUE_SHARE = 0.02  # of the mask's voxels

# Outlines.
OUTLINE_BLUR = 1.0  # pixels
OUTLINE_MARGIN = 4  # pixels
MAX_FILLED_HOLE = 0.01  # of the area of the largest slice; such a hole is a vessel, or a spot that the brush missed
MIN_CROSSING_SINE = 0.25  # two slices cross if the sine of the angle between them is larger

SAME_VOXEL_TOLERANCE = 1e-3  # voxels, or mm


class Outline(NamedTuple):
    """The edge of one painted slice, as (n, 3) `points` in LPS mm with (n, 3) outward unit `normals` in its plane."""

    points: Floats
    normals: Floats


def find_painted_slices(mask: Mask, scan: Grid) -> list[Mask]:
    """Return the slices of a sparsely painted mask, which is cropped to its bounding box. A solid mask has none."""
    if not _has_thin_parts(mask):
        return []
    remainder = mask.inside.copy()
    slices = []
    large_counts = np.zeros(3, int)
    for axis in range(3):
        layers = np.moveaxis(mask.inside, 2 - axis, 0)
        areas = _layer_areas(mask.inside, axis)
        for first, last in _find_slabs(mask, axis, areas):
            thickness = (last - first + 1) * mask.grid.spacing[axis]
            if last > first and thickness >= (np.array(scan.size) * scan.spacing).min():
                continue  # This is all that a very short scan shows.
            middle = (first + last) // 2
            slices.append(_layer_as_slice(mask.grid, axis, middle, layers[middle], last - first + 1))
            np.moveaxis(remainder, 2 - axis, 0)[first : last + 1] = False
            large_counts[axis] += areas[middle] > LARGE_SLICE_AREA * areas.max()

    voxel_count = np.count_nonzero(mask.inside)
    if np.count_nonzero(remainder) > MIN_REMAINDER_SHARE * voxel_count:
        slices += _remove_oblique_slices(Mask(remainder, mask.grid), MIN_OBLIQUE_SHARE * voxel_count)
    remaining_share = np.count_nonzero(remainder) / voxel_count
    if remaining_share > 1 - MIN_SHARE_IN_SLICES and large_counts.sum() < 2:
        return []
    if remaining_share > MIN_REMAINDER_SHARE and large_counts.any():
        slices += slices_of_solid(Mask(remainder, mask.grid), int(large_counts.argmax()))
    return slices


def slices_of_solid(mask: Mask, axis: int = 2) -> list[Mask]:
    """Return evenly spaced slices of a solid mask, across one of the axes (i, j, k) of its grid."""
    layers = np.moveaxis(mask.inside, 2 - axis, 0)
    areas = _layer_areas(mask.inside, axis)
    # A layer that holds only the lines of crossing slices is far smaller than one of the solid part.
    filled = np.flatnonzero(areas > MIN_REMAINDER_SHARE * areas.max())
    chosen = np.unique(filled[np.linspace(0, len(filled) - 1, SLICES_OF_SOLID_PART).round().astype(int)])
    return [_layer_as_slice(mask.grid, axis, index, layers[index], 1) for index in chosen]


def _has_thin_parts(mask: Mask) -> bool:
    """Return whether a sample of the mask's voxels suggests that it may hold painted slices."""
    inside = np.ascontiguousarray(mask.inside)
    flat_indices = np.random.default_rng(0).integers(inside.size, size=SAMPLED_VOXELS)
    flat_indices = flat_indices[inside.take(flat_indices)]
    voxels = np.column_stack(np.unravel_index(flat_indices, inside.shape))

    def is_inside(axis: int, shift: int) -> Bools:
        positions = voxels[:, axis] + shift
        is_in_box = (positions >= 0) & (positions < inside.shape[axis])
        return is_in_box & inside.take(flat_indices + shift * inside.strides[axis], mode="clip")

    def thin_count(distances: Floats) -> int:
        is_thin = [~is_inside(axis, step) & ~is_inside(axis, -step) for axis, step in enumerate(distances.astype(int))]
        return int(np.count_nonzero(np.any(is_thin, axis=0)))

    if thin_count(np.ones(3)) >= MIN_ONE_VOXEL_THICK_SHARE * len(voxels):
        return True
    return thin_count(_max_slab_layers(mask.grid)[::-1]) >= MIN_SLAB_SHARE * len(voxels)


def _max_slab_layers(grid: Grid) -> Floats:
    """Return the (3,) largest number of layers that one painted slice may have, along (i, j, k)."""
    longest_side = (np.array(grid.size) * grid.spacing).max()
    return np.maximum(1, MAX_SLAB_THICKNESS * longest_side // grid.spacing)


def _layer_areas(voxels: Bools, axis: int) -> Floats:
    """Return the number of true voxels in each layer across one of the axes (i, j, k) of a [k, j, i] array."""
    if axis == 2:
        return np.array([np.count_nonzero(layer) for layer in voxels])
    # Summing over k first reads the memory in its order, which is several times faster.
    return voxels.view(np.uint8).sum(axis=0, dtype=np.uint16).sum(axis=axis, dtype=int)


def _find_slabs(mask: Mask, axis: int, areas: Floats) -> list[tuple[int, int]]:
    """Return the first and the last layer of each thin slab across an axis, given the area of each layer."""
    layers = np.moveaxis(mask.inside, 2 - axis, 0)
    overlaps = _layer_areas(np.moveaxis(layers[1:] & layers[:-1], 0, 2 - axis), axis)
    beginning = areas - np.r_[0, overlaps]
    ending = areas - np.r_[overlaps, 0]
    max_layers = int(_max_slab_layers(mask.grid)[axis])

    padded_areas = np.pad(areas, 1)
    slabs: list[tuple[int, int]] = []
    for first in np.flatnonzero(beginning >= np.maximum(MIN_ABRUPT_SHARE * areas, MIN_SLICE_PIXELS)).tolist():
        if slabs and first <= slabs[-1][1]:
            continue
        for last in range(first, min(first + max_layers, len(areas))):
            largest_area = areas[first : last + 1].max()
            is_abrupt = min(beginning[first], ending[last]) >= MIN_ABRUPT_SHARE * largest_area
            # An oblique slice also changes abruptly from layer to layer, but goes on in the next one.
            neighbour_area = max(padded_areas[first], padded_areas[last + 2])
            if is_abrupt and neighbour_area < MAX_NEIGHBOUR_SHARE * largest_area:
                slabs.append((first, last))
                break
    return slabs


def _layer_as_slice(grid: Grid, axis: int, index: int, pixels: Bools, thickness: int) -> Mask:
    """Return one layer of a grid as a slice that is `thickness` layers thick."""
    axes = [other for other in range(3) if other != axis] + [axis]
    matrix = grid.to_world.matrix[:, axes] * (1, 1, thickness)
    origin = grid.to_world(index * np.eye(3)[axis])
    return Mask(pixels[None].copy(), Grid((*pixels.shape[::-1], 1), Affine(matrix, origin)))


def _remove_oblique_slices(mask: Mask, min_voxels: float) -> list[Mask]:
    """Return the flat sheets of at least `min_voxels` voxels, and erase them from the mask."""
    if not _has_thin_parts(mask):
        return []
    voxels = np.argwhere(mask.inside)
    points = mask.grid.to_world(voxels[:, ::-1].astype(float))
    is_free = np.ones(len(points), bool)
    rng = np.random.default_rng(0)
    slices = []
    while np.count_nonzero(is_free) >= max(min_voxels, MIN_SLICE_PIXELS):
        plane = _find_plane(rng.choice(points[is_free], PLANE_SAMPLES), mask.grid, rng)
        if plane is None:
            break
        centre, normal, thickness = plane
        in_plane = np.abs((points - centre) @ normal) <= thickness / 2
        if np.count_nonzero(in_plane & is_free) < min_voxels:
            break
        slices.append(_project_to_slice(points[in_plane], normal, thickness, mask.grid))
        is_free &= ~in_plane
    mask.inside[tuple(voxels[~is_free].T)] = False
    return slices


def _find_plane(points: Floats, grid: Grid, rng: np.random.Generator) -> tuple[Floats, Floats, float] | None:
    """Return the centre, the normal and the thickness in mm of the largest flat sheet among (n, 3) voxel centres."""
    first, second, third = rng.choice(points, (3, PLANE_TRIALS))
    normals = unit_vectors(np.cross(second - first, third - first))
    distances = normals @ points.T
    distances -= np.sum(normals * first, axis=1)[:, None]
    np.abs(distances, out=distances)
    # This is the width of one voxel along each normal.
    widths = np.abs(normals @ grid.to_world.matrix).sum(axis=1)
    counts = (distances < widths[:, None] / 2).view(np.uint8).sum(axis=1, dtype=np.int16)
    best = counts.argmax()
    if not counts[best]:
        return None

    for voxels_thick in OBLIQUE_THICKNESSES:
        thickness = float(voxels_thick * widths[best])
        plane_distances = distances[best]
        for _ in range(PLANE_REFINEMENTS):
            near = points[plane_distances < thickness]
            centre = near.mean(axis=0)
            normal = np.linalg.eigh((near - centre).T @ (near - centre)).eigenvectors[:, 0]
            plane_distances = np.abs((points - centre) @ normal)
        inside_count = np.count_nonzero(plane_distances <= thickness / 2)
        flank_count = np.count_nonzero(plane_distances <= 1.5 * thickness) - inside_count
        is_thin = voxels_thick == 1 or thickness < MAX_SLAB_THICKNESS * np.ptp(points, axis=0).max()
        if is_thin and flank_count < MAX_FLANK_RATIO * inside_count:
            return centre, normal, thickness
    return None


def _project_to_slice(points: Floats, normal: Floats, thickness: float, grid: Grid) -> Mask:
    """Return the slice that the (n, 3) voxel centres of an oblique sheet cover."""
    _, _, directions = np.linalg.svd(normal[None])
    in_plane_axes = directions[1:].T
    pixel_size = grid.spacing.min()
    centre = points.mean(axis=0)
    coordinates = (points - centre) @ in_plane_axes / pixel_size

    # The projected voxels leave gaps between them, which a closing fills.
    gap = int(np.ceil(grid.spacing.max() / pixel_size))
    start = coordinates.min(axis=0) - gap - 1
    i, j = (coordinates - start).round().astype(int).T
    pixels = np.zeros((j.max() + gap + 2, i.max() + gap + 2), bool)
    pixels[j, i] = True
    pixels = ndimage.binary_closing(pixels, np.ones((3, 3), bool), iterations=gap)

    matrix = np.column_stack([in_plane_axes * pixel_size, normal * thickness])
    origin = centre + in_plane_axes @ start * pixel_size
    return Mask(pixels[None], Grid((*pixels.shape[::-1], 1), Affine(matrix, origin)))


def outlines_of(slices: Sequence[Mask], scan: Grid) -> list[Outline]:
    """Return the outline of each slice of one structure, without the parts that are not the structure's surface.

    Those parts are the border of the scan, and the places where another slice crosses. There the two slices may
    disagree, and the paint of one shows as a line in the other.
    """
    largest_area = max(_pixel_area(painted) * np.count_nonzero(painted.inside) for painted in slices)
    outlines = []
    for painted in slices:
        points, normals = _outline(painted, MAX_FILLED_HOLE * largest_area)
        is_surface = (scan.border_distances(points) > scan.spacing / 4).all(axis=(1, 2))
        for other in slices:
            if lengths(np.cross(slice_normal(painted), slice_normal(other))) > MIN_CROSSING_SINE:
                is_surface &= np.abs(other.grid.indices(points)[:, 2]) > 1
        outlines.append(Outline(points[is_surface], normals[is_surface]))
    return outlines


def slice_normal(painted: Mask) -> Floats:
    """Return the (3,) unit normal of a slice's plane."""
    return unit_vectors(painted.grid.to_world.matrix[:, 2])


def _pixel_area(painted: Mask) -> float:
    return float(painted.grid.spacing[:2].prod())


def _outline(painted: Mask, max_hole_area: float) -> Outline:
    """Return the points between neighbouring pixels at which the blurred slice has the value one half."""
    pixels = np.pad(painted.inside[0], OUTLINE_MARGIN)
    background, _ = ndimage.label(~pixels)
    is_small = np.bincount(background.ravel()) * _pixel_area(painted) < max_hole_area
    is_small[background[0, 0]] = False
    blurred = ndimage.gaussian_filter((pixels | is_small[background]).astype(np.float32), OUTLINE_BLUR)
    # A blur shrinks a curved outline. Adding back what a second blur removes cancels that, and keeps the edge smooth.
    values = 2 * blurred - ndimage.gaussian_filter(blurred, OUTLINE_BLUR) - 0.5

    crossings = []
    for step in np.eye(2, dtype=int):
        before = values[: len(values) - step[0], : values.shape[1] - step[1]]
        after = values[step[0] :, step[1] :]
        is_crossed = (before > 0) != (after > 0)
        fractions = before[is_crossed] / (before[is_crossed] - after[is_crossed])
        crossings.append(np.argwhere(is_crossed) + fractions[:, None] * step)
    positions = np.concatenate(crossings)  # (n, 2) as (j, i)

    def value_at(offset: tuple[int, int]) -> Floats:
        return ndimage.map_coordinates(values, (positions + offset).T, order=1)

    slopes = np.column_stack([value_at((0, 1)) - value_at((0, -1)), value_at((1, 0)) - value_at((-1, 0))])
    to_world = painted.grid.to_world
    normals = unit_vectors(-slopes @ np.linalg.inv(to_world.matrix)[:2])
    points = to_world.offset + (positions[:, ::-1] - OUTLINE_MARGIN) @ to_world.matrix[:, :2].T
    return Outline(points, normals)


def restore_painted_slices(voxels: Ints, grid: Grid, label: int, mask: Mask, slices: Sequence[Mask]) -> None:
    """Make a label of the [k, j, i] voxels agree with what was painted, in place.

    Nothing changes unless the voxels of the painted `mask` are also voxels of the grid.
    """
    start = grid.indices(mask.grid.to_world.offset)
    has_same_axes = np.allclose(mask.grid.to_world.matrix, grid.to_world.matrix, atol=SAME_VOXEL_TOLERANCE)
    if not has_same_axes or np.abs(start - start.round()).max() > SAME_VOXEL_TOLERANCE:
        return
    for painted in slices:
        across = np.linalg.solve(grid.to_world.matrix, painted.grid.to_world.matrix[:, 2])
        axes = np.flatnonzero(np.abs(across) > SAME_VOXEL_TOLERANCE)
        if len(axes) == 1:  # An oblique slice has no layer of its own to clear.
            index = round(grid.indices(painted.grid.to_world.offset)[axes[0]])
            layer = np.moveaxis(voxels, 2 - axes[0], 0)[max(index, 0) : max(index + 1, 0)]
            layer[layer == label] = 0

    first = start.round().astype(int)[::-1]
    low = np.clip(first, 0, grid.shape)
    high = np.clip(first + mask.inside.shape, 0, grid.shape)
    inside = mask.inside[tuple(map(slice, low - first, high - first))]
    voxels[tuple(map(slice, low, high))][inside] = label
