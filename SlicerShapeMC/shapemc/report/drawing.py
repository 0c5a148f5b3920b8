"""Figures that need only NumPy and Pillow, so that they can be drawn inside Slicer and without OpenGL.

A `Drawing` is a list of pictures and texts, which is written as SVG or as PNG. `render_surface` and `render_points`
make the pictures, in an orthographic projection along one of the anatomical axes.
"""

import base64
from dataclasses import dataclass, field
from html import escape
from io import BytesIO
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from shapemc.arrays import Bools, Floats, cross_by_component
from shapemc.geometry.mesh import Mesh

PIXELS_PER_UNIT = 3  # A drawing's unit is a CSS pixel, 1/96 inch, so its pictures have 288 dots per inch.
SUPERSAMPLING = 2  # Pictures are drawn this many times larger and then reduced, which smooths their edges.

# Blue, light grey and red from ColorBrewer's RdBu scheme, which readers with colour blindness can tell apart.
SIGNED_COLOURS = np.array([(33, 102, 172), (146, 197, 222), (240, 240, 240), (244, 165, 130), (178, 24, 43)], float)
NO_VALUE_COLOUR = (150, 150, 150)
OUTLINE_COLOUR = (0, 0, 0)
AMBIENT_LIGHT = 0.68  # The brightness of a surface that is seen edge-on. Stronger shading would distort the colours.

Anchor = Literal["start", "middle", "end"]


@dataclass(frozen=True)
class View:
    """An anatomical view: the LPS directions that point to the right of the picture and up, and their letters."""

    name: str
    right: tuple[float, float, float]
    up: tuple[float, float, float]
    letters: tuple[str, str, str, str]  # at the left, right, top and bottom

    @property
    def axes(self) -> Floats:
        """(3, 3) rows that point right, up, and towards the viewer."""
        return np.array([self.right, self.up, np.cross(self.right, self.up)], float)


ANTERIOR = View("Anterior", (1, 0, 0), (0, 0, 1), ("R", "L", "S", "I"))
POSTERIOR = View("Posterior", (-1, 0, 0), (0, 0, 1), ("L", "R", "S", "I"))
FROM_THE_RIGHT = View("From the right", (0, -1, 0), (0, 0, 1), ("P", "A", "S", "I"))
FROM_THE_LEFT = View("From the left", (0, 1, 0), (0, 0, 1), ("A", "P", "S", "I"))
SUPERIOR = View("Superior", (-1, 0, 0), (0, -1, 0), ("L", "R", "A", "P"))
INFERIOR = View("Inferior", (1, 0, 0), (0, -1, 0), ("R", "L", "A", "P"))
ANATOMICAL_VIEWS = (ANTERIOR, POSTERIOR, FROM_THE_RIGHT, FROM_THE_LEFT, SUPERIOR, INFERIOR)
PLANE_VIEW = View("", (1, 0, 0), (0, 1, 0), ("", "x", "y", ""))


@dataclass(frozen=True)
class Camera:
    """Shows the square of `width` mm around the LPS point `centre` in a picture of `size` drawing units."""

    view: View
    centre: Floats
    width: float
    size: int

    @property
    def pixels(self) -> int:
        """The side of the picture before it is reduced."""
        return self.size * PIXELS_PER_UNIT * SUPERSAMPLING

    def project(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the (n, 2) pixel positions of (n, 3) points, and (n,) how near to the viewer they are."""
        right, up, towards_viewer = self.view.axes @ (points - self.centre).T
        return self.pixels * (0.5 + np.column_stack([right, -up]) / self.width), towards_viewer


@dataclass
class Drawing:
    """Pictures and texts on a white page. Positions are measured from the top left corner."""

    width: int
    height: int
    pictures: list[tuple[int, int, Image.Image]] = field(default_factory=list)
    texts: list[tuple[float, float, str, int, Anchor]] = field(default_factory=list)

    def add_picture(self, x: int, y: int, picture: Image.Image) -> None:
        """Add a picture that has `PIXELS_PER_UNIT`, with its top left corner at (x, y)."""
        self.pictures.append((x, y, picture))

    def add_text(self, x: float, y: float, text: str, size: int = 12, anchor: Anchor = "middle") -> None:
        """Add one line of text, with its baseline at y."""
        self.texts.append((x, y, text, size, anchor))

    def to_svg(self) -> str:
        """Return the drawing as a standalone SVG document, whose texts stay editable."""
        elements = [f'<rect width="{self.width}" height="{self.height}" fill="white"/>']
        for x, y, picture in self.pictures:
            data = base64.b64encode(_png_bytes(picture)).decode()
            size = f'width="{picture.width / PIXELS_PER_UNIT:g}" height="{picture.height / PIXELS_PER_UNIT:g}"'
            elements.append(f'<image x="{x}" y="{y}" {size} xlink:href="data:image/png;base64,{data}"/>')
        for left, baseline, text, font_size, anchor in self.texts:
            position = f'x="{left:g}" y="{baseline:g}" text-anchor="{anchor}"'
            elements.append(f'<text {position} font-size="{font_size}">{escape(text)}</text>')
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
            f'viewBox="0 0 {self.width} {self.height}" font-family="Helvetica, Arial, sans-serif">'
            f"{''.join(elements)}</svg>"
        )

    def to_png(self) -> bytes:
        """Return the drawing as the bytes of a PNG file."""
        page = Image.new("RGB", (self.width * PIXELS_PER_UNIT, self.height * PIXELS_PER_UNIT), "white")
        for x, y, picture in self.pictures:
            page.paste(picture, (x * PIXELS_PER_UNIT, y * PIXELS_PER_UNIT))
        pen = ImageDraw.Draw(page)
        for left, baseline, text, font_size, anchor in self.texts:
            font = ImageFont.load_default(font_size * PIXELS_PER_UNIT)
            pillow_anchor = {"start": "ls", "middle": "ms", "end": "rs"}[anchor]
            pen.text((left * PIXELS_PER_UNIT, baseline * PIXELS_PER_UNIT), text, "black", font, pillow_anchor)
        return _png_bytes(page)


def signed_colours(values: Floats, limit: float) -> Floats:
    """Return (..., 3) RGB colours from blue at -`limit` to red at +`limit`. NaN is dark grey."""
    stops = np.linspace(-limit, limit, len(SIGNED_COLOURS))
    colours = np.stack([np.interp(values, stops, channel) for channel in SIGNED_COLOURS.T], axis=-1)
    colours[np.isnan(values)] = NO_VALUE_COLOUR
    return colours


def colour_bar(low: float, high: float, width: int, height: int) -> Image.Image:
    """Return a horizontal bar of `signed_colours` from `low` to `high`, of a size in drawing units."""
    colours = signed_colours(np.linspace(low, high, width * PIXELS_PER_UNIT), max(-low, high))
    return Image.fromarray(np.tile(colours.astype(np.uint8), (height * PIXELS_PER_UNIT, 1, 1)))


def shaded_colours(mesh: Mesh, colours: Floats, view: View) -> Floats:
    """Return the (points, 3) RGB colours of a mesh, dimmed where its surface turns away from the viewer."""
    brightness = AMBIENT_LIGHT + (1 - AMBIENT_LIGHT) * np.abs(mesh.point_normals @ view.axes[2])
    return colours * brightness[:, None]


def render_surface(mesh: Mesh, colours: Floats, marked: Bools, camera: Camera) -> Image.Image:
    """Return a shaded picture of a mesh with (points, 3) RGB colours, and a line around the `marked` points."""
    positions, nearness = camera.project(mesh.points)

    # Painter's algorithm: each pixel gets the number of the nearest face, because that face is drawn last.
    face_image = Image.new("I", (camera.pixels, camera.pixels), -1)
    pen = ImageDraw.Draw(face_image)
    far_to_near = np.argsort(nearness[mesh.faces].sum(axis=1))
    triangles = positions[mesh.faces].reshape(-1, 6).tolist()
    for face in far_to_near.tolist():
        pen.polygon(triangles[face], fill=face)
    face_numbers = np.asarray(face_image)
    is_covered = face_numbers >= 0
    rows, columns = np.nonzero(is_covered)
    faces = face_numbers[is_covered]

    # The barycentric weight of a corner is the area of the triangle that the pixel forms with the other two corners.
    corners = mesh.faces.T.take(faces, axis=1)  # (3, n)
    x = positions[:, 0].astype(np.float32).take(corners) - columns.astype(np.float32)
    y = positions[:, 1].astype(np.float32).take(corners) - rows.astype(np.float32)
    weights = np.abs(cross_by_component(x, y)) + 1e-6
    weights /= weights.sum(axis=0)

    def at_pixels(point_values: Floats | Bools) -> Floats:
        return np.einsum("cn,cn->n", weights, point_values.astype(np.float32).take(corners))

    picture = np.full((camera.pixels, camera.pixels, 3), 255, np.uint8)
    for channel, point_values in enumerate(shaded_colours(mesh, colours, camera.view).T):
        picture[..., channel][is_covered] = at_pixels(point_values)

    is_marked = np.zeros(face_numbers.shape, bool)
    is_marked[is_covered] = at_pixels(marked) > 0.5
    picture[border_of(is_marked, PIXELS_PER_UNIT * SUPERSAMPLING)] = OUTLINE_COLOUR
    return Image.fromarray(picture).reduce(SUPERSAMPLING)


def render_points(points: Floats, vectors: Floats, colours: Floats, marked: Bools, camera: Camera) -> Image.Image:
    """Return a picture of (n, 3) points with RGB colours, a line along each vector, and a ring if `marked`."""
    positions, nearness = camera.project(points)
    tips = camera.project(points + np.nan_to_num(vectors))[0]
    line_width = PIXELS_PER_UNIT * SUPERSAMPLING
    radius = line_width * np.clip(60 / np.sqrt(len(points)), 1.5, 4)  # smaller dots for more points
    picture = Image.new("RGB", (camera.pixels, camera.pixels), "white")
    pen = ImageDraw.Draw(picture)
    for index in np.lexsort((nearness, marked)):  # marked points are drawn last, so that no other point hides them
        x, y = positions[index]
        colour = tuple(colours[index].astype(int).tolist())
        outline = OUTLINE_COLOUR if marked[index] else NO_VALUE_COLOUR
        outline_width = line_width if marked[index] else line_width // 3
        pen.line((x, y, *tips[index]), fill=outline, width=outline_width)
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, outline, outline_width)
    return picture.reduce(SUPERSAMPLING)


def border_of(mask: Bools, width: int) -> Bools:
    """Return the pixels of a 2D mask that lie within about `width` pixels of its edge.

    Where the mask continues beyond the picture, it has no edge.
    """
    padded = np.pad(mask, width, mode="edge")
    interior = padded.copy()
    for shift in (-width, width):
        for axis in (0, 1):
            interior &= np.roll(padded, shift, axis)
    return mask & ~interior[width:-width, width:-width]


def _png_bytes(picture: Image.Image) -> bytes:
    buffer = BytesIO()
    dots_per_inch = 96 * PIXELS_PER_UNIT
    picture.save(buffer, "PNG", dpi=(dots_per_inch, dots_per_inch), compress_level=3)
    return buffer.getvalue()
