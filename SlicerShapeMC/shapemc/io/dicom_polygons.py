"""The conversions between the polygons of an RTSTRUCT and the pixels of one slice.

A polygon is an (n, 2) array of continuous pixel indices (i, j). A pixel is inside if its centre is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Bools, Floats, Ints

# A contour is a hole if larger contours have filled this share of it. Otherwise it only overlaps them, and adds to
# them. The share is below 1, because the contour of a hole may touch or cross the outer contour. It was not tuned.
MIN_SHARE_OF_HOLE_INSIDE = 0.9

# The outward normals (i, j) of a pixel's four sides. An outline runs along each side in the direction of the next one.
SIDE_NORMALS = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])
TOP_SIDE = 0


class Patch(NamedTuple):
    """The [j, i] pixels of a rectangle within a slice, and the indices of its first pixel."""

    inside: Bools
    first_row: int
    first_column: int

    @property
    def box(self) -> tuple[slice, slice]:
        """The rows and the columns that the patch takes up in its slice."""
        row_count, column_count = self.inside.shape
        rows = slice(self.first_row, self.first_row + row_count)
        columns = slice(self.first_column, self.first_column + column_count)
        return rows, columns


def crop_to_patch(inside: Bools) -> Patch | None:
    """Return the smallest patch that holds the true pixels of a [j, i] slice, or None if there are none."""
    rows = np.flatnonzero(inside.any(axis=1))
    if not len(rows):
        return None
    band = inside[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(band.any(axis=0))
    return Patch(band[:, columns[0] : columns[-1] + 1].copy(), int(rows[0]), int(columns[0]))


# From polygons to pixels


def fill_polygons(polygons: Sequence[Floats], shape: tuple[int, ...], *, exclusive_or: bool = False) -> Bools:
    """Return the [j, i] pixels of one structure in a slice of this shape.

    A polygon within another one is a hole, and a polygon within a hole is an island. A repeated polygon counts once.
    With `exclusive_or`, which the contour type CLOSEDPLANAR_XOR asks for, any overlap is outside.
    """
    distinct: dict[object, Patch] = {}
    for polygon in polygons:
        patch = _fill_polygon(polygon, shape)
        if patch.inside.any():
            distinct[patch.first_row, patch.first_column, patch.inside.shape, patch.inside.tobytes()] = patch

    inside = np.zeros(shape, bool)
    for patch in sorted(distinct.values(), key=lambda patch: -np.count_nonzero(patch.inside)):
        region = inside[patch.box]
        if exclusive_or:
            region ^= patch.inside
        elif np.count_nonzero(region & patch.inside) >= MIN_SHARE_OF_HOLE_INSIDE * np.count_nonzero(patch.inside):
            region &= ~patch.inside
        else:
            region |= patch.inside
    return inside


def _fill_polygon(polygon: Floats, shape: tuple[int, ...]) -> Patch:
    """Return the pixels that have an odd number of the polygon's edges to their left (the even-odd rule)."""
    starts = polygon
    ends = np.roll(polygon, -1, axis=0)

    # An edge crosses the rows from its lower end up to, but not including, its upper end.
    first_rows = np.ceil(np.minimum(starts[:, 1], ends[:, 1]).clip(0, shape[0])).astype(int)
    row_counts = np.ceil(np.maximum(starts[:, 1], ends[:, 1]).clip(0, shape[0])).astype(int) - first_rows
    edges = np.repeat(np.arange(len(polygon)), row_counts)
    if not len(edges):
        return Patch(np.zeros((0, 0), bool), 0, 0)
    rows = first_rows[edges] + np.arange(len(edges)) - (np.cumsum(row_counts) - row_counts)[edges]
    steps = (ends - starts)[edges]
    crossings = starts[edges, 0] + (rows - starts[edges, 1]) * steps[:, 0] / steps[:, 1]
    columns = np.ceil(crossings.clip(0, shape[1])).astype(int)

    toggles = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1), bool)
    np.logical_xor.at(toggles, (rows - rows.min(), columns - columns.min()), True)
    inside = np.logical_xor.accumulate(toggles, axis=1)[:, :-1]
    return Patch(inside, int(rows.min()), int(columns.min()))


# From pixels to polygons


def trace_polygons(patch: Patch) -> list[Floats]:
    """Return one polygon for each connected piece of the patch. Filling them gives exactly its pixels again.

    The vertices are the midpoints of the pixels' outer sides, as in marching squares. Programs disagree on whether a
    nested contour is a hole. So each hole is joined to the outline around it by a channel of no width, which the DICOM
    standard calls the keyhole technique (PS3.3, C.8.8.6.3).
    """
    inside = np.pad(patch.inside, 1)
    width = inside.shape[1]
    pixels = inside.ravel()
    neighbour_steps = SIDE_NORMALS @ [1, width]

    # An edge is a side of an inside pixel that faces an outside pixel. Its number is 4 × pixel + side.
    edges = np.concatenate(
        [4 * np.flatnonzero(pixels & ~np.roll(pixels, -step)) + side for side, step in enumerate(neighbour_steps)]
    )
    edges.sort()
    edge_pixels, sides = np.divmod(edges, 4)
    successors = np.searchsorted(edges, _next_edges(edge_pixels, sides, pixels, neighbour_steps))
    loops = _cycles(successors.tolist())

    # The first edge of an outer loop is the top of a pixel. That of a hole is the bottom of the pixel above the hole,
    # and its channel runs from there straight up to the next edge.
    hole_below_edge = {}
    for loop in loops:
        if sides[loop[0]] != TOP_SIDE:
            pixel = edge_pixels[loop[0]]
            while pixels[pixel - width]:
                pixel -= width
            hole_below_edge[int(np.searchsorted(edges, 4 * pixel + TOP_SIDE))] = loop

    rows, columns = np.divmod(edge_pixels, width)
    midpoints = np.c_[columns + patch.first_column - 1, rows + patch.first_row - 1] + SIDE_NORMALS[sides] / 2
    outer_loops = [loop for loop in loops if sides[loop[0]] == TOP_SIDE]
    return [_corners(midpoints[_with_holes(loop, hole_below_edge)]) for loop in outer_loops]


def _next_edges(edge_pixels: Ints, sides: Ints, pixels: Bools, neighbour_steps: Ints) -> Ints:
    """Return the number of the edge that follows each edge. Pixels that touch only at a corner stay apart."""
    next_sides = (sides + 1) % 4
    ahead = edge_pixels + neighbour_steps[next_sides]
    diagonal = ahead + neighbour_steps[sides]
    convex_turn = 4 * edge_pixels + next_sides
    concave_turn = 4 * diagonal + (sides - 1) % 4
    straight_on = 4 * ahead + sides
    return np.select([~pixels[ahead], pixels[diagonal]], [convex_turn, concave_turn], straight_on)


def _cycles(successors: list[int]) -> list[list[int]]:
    """Return the cycles of a permutation. Each begins with its lowest member."""
    is_visited = [False] * len(successors)
    cycles = []
    for start in range(len(successors)):
        if is_visited[start]:
            continue
        cycle = []
        member = start
        while not is_visited[member]:
            is_visited[member] = True
            cycle.append(member)
            member = successors[member]
        cycles.append(cycle)
    return cycles


def _with_holes(loop: list[int], hole_below_edge: dict[int, list[int]]) -> list[int]:
    """Return the loop's edges, with a detour around each hole that is joined to it or to another of its holes."""
    if not hole_below_edge:
        return loop
    remaining_holes = dict(hole_below_edge)
    path = []
    pending = loop[::-1]
    while pending:
        edge = pending.pop()
        path.append(edge)
        hole = remaining_holes.pop(edge, None)
        if hole:
            pending += [edge, hole[0], *hole[::-1]]
    return path


def _corners(polygon: Floats) -> Floats:
    """Return the polygon without the vertices at which it goes straight on."""
    incoming = polygon - np.roll(polygon, 1, axis=0)
    return polygon[(incoming != np.roll(incoming, -1, axis=0)).any(axis=1)]
