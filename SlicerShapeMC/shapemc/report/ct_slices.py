"""Slices of a CT with the outlines of surfaces or masks on them. Pillow draws them, so this works inside Slicer.

A slice is the plane through a `Camera`'s centre, seen as that camera sees it. The CT may lie in any orientation.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import map_coordinates

from shapemc.arrays import Floats
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.ct_preview import CtPreview
from shapemc.imaging.masks import Mask
from shapemc.report.drawing import ANTERIOR, FROM_THE_LEFT, INFERIOR, SUPERSAMPLING, Camera, border_of

Colour = tuple[int, int, int]

# The radiological convention: the patient's right is on the left, and in the sagittal slice the front is.
SLICE_VIEWS = (
    replace(INFERIOR, name="Axial"),
    replace(ANTERIOR, name="Coronal"),
    replace(FROM_THE_LEFT, name="Sagittal"),
)

SAMPLES_PER_VOXEL = 1.2
LINE_WIDTH = 3  # pixels, before the picture is reduced
LETTER_SIZE = 0.05  # as a share of the picture's side
LETTER_COLOUR = (255, 255, 255)


class Outline(NamedTuple):
    """A surface in LPS mm, which need not be closed, or a mask, with the RGB colour and the width of its outline."""

    shape: Mesh | Mask
    colour: Colour
    width: int = LINE_WIDTH


def draw_slice(ct: CtPreview | None, camera: Camera, outlines: Sequence[Outline] = ()) -> Image.Image:
    """Return an RGB picture of one slice, with orientation letters, for `Drawing.add_picture` or for a file.

    Later outlines cover earlier ones. Whatever lies outside `ct` is black, and so is all of it without a CT.
    """
    grey = Image.new("L", (1, 1))
    if ct is not None:
        # Finer samples than the voxels would add nothing that enlarging the picture does not.
        side = int(np.clip(SAMPLES_PER_VOXEL * camera.width / ct.grid.spacing.min(), 1, camera.pixels // SUPERSAMPLING))
        grey = Image.fromarray(_sample_plane(ct.levels, ct.grid, camera, side, order=1))
    picture = grey.resize((camera.pixels, camera.pixels), Image.Resampling.BILINEAR).convert("RGB")
    pen = ImageDraw.Draw(picture)
    for shape, colour, width in outlines:
        if isinstance(shape, Mask):
            inside = _sample_plane(shape.inside.view(np.uint8), shape.grid, camera, camera.pixels, order=0) > 0
            picture.paste(colour, mask=Image.fromarray(border_of(inside, width)))
        else:
            for segment in _cut_segments(shape, camera).tolist():
                pen.line(segment, colour, width)
    picture = picture.reduce(SUPERSAMPLING)
    _draw_letters(picture, camera.view.letters)
    return picture


def _sample_plane(voxels: NDArray[Any], grid: Grid, camera: Camera, side: int, order: int) -> NDArray[Any]:
    """Return the (side, side) values of [k, j, i] voxels in the camera's plane, with 0 outside their grid."""
    right, up, _ = camera.view.axes
    centre, one_right, one_down = grid.indices(np.stack([camera.centre, camera.centre + right, camera.centre - up]))
    offsets = camera.width * ((np.arange(side) + 0.5) / side - 0.5)
    rows = centre[:, None] + np.outer(one_down - centre, offsets)
    columns = np.outer(one_right - centre, offsets)
    indices = rows[:, :, None] + columns[:, None, :]
    return map_coordinates(voxels, indices[::-1], order=order, mode="grid-constant")


def _cut_segments(mesh: Mesh, camera: Camera) -> Floats:
    """Return the (n, 4) pixel positions of both ends of each segment in which the camera's plane cuts a face."""
    normal = camera.view.axes[2]
    heights = mesh.points @ normal - camera.centre @ normal
    first, second, third = (heights > 0)[mesh.faces].T
    faces = mesh.faces[(first != second) | (first != third)]

    # Exactly two edges of each of these faces cross the plane.
    next_corners = np.roll(faces, -1, axis=1)
    crosses = (heights[faces] > 0) != (heights[next_corners] > 0)
    starts = faces[crosses]
    ends = next_corners[crosses]
    fractions = heights[starts] / (heights[starts] - heights[ends])
    crossings = mesh.points[starts] + fractions[:, None] * (mesh.points[ends] - mesh.points[starts])
    positions, _ = camera.project(crossings)
    return positions.reshape(-1, 4)


def _draw_letters(picture: Image.Image, letters: Sequence[str]) -> None:
    """Write the letters at the left, right, top and bottom edges."""
    size = LETTER_SIZE * picture.width
    font = ImageFont.load_default(size)
    radius = 0.6 * size
    near = 0.7 * size
    far = picture.width - near
    middle = picture.width / 2
    pen = ImageDraw.Draw(picture)
    for letter, (x, y) in zip(letters, ((near, middle), (far, middle), (middle, near), (middle, far)), strict=True):
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), "black")
        pen.text((x, y), letter, LETTER_COLOUR, font, "mm")
