"""PLY files: what is needed around VTK's reader, and a writer.

VTK reads PLY files, but it does not notice one that ends early: it fills the missing points and faces with
arbitrary values. The header states how many rows each element (vertex, face, ...) has and what a row consists of,
so the length of the body can be computed and compared with the real one.

VTK also misreads the rare file in which another element comes before the vertices or the faces, so such a file is
put in order first. VTK's writer is not used, because it does not report a full disk.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from shapemc.geometry.mesh import Mesh

# The size of each type of the format, in bytes.
TYPE_BYTES = {
    **dict.fromkeys(("char", "uchar", "int8", "uint8"), 1),
    **dict.fromkeys(("short", "ushort", "int16", "uint16"), 2),
    **dict.fromkeys(("int", "uint", "int32", "uint32", "float", "float32"), 4),
    **dict.fromkeys(("double", "float64"), 8),
}
# The lists of a face whose length follows from its number of corners, with their items for each corner.
ITEMS_PER_CORNER = {"vertex_indices": 1, "vertex_index": 1, "texcoord": 2}
# All that the body of a text file may hold. The letters spell exponents, "nan" and "inf".
NUMBER_CHARACTERS = b"0123456789+-.eE \t\r\nnaifNAIF"
MIN_CORNERS = 3  # of a face
SURFACE_ELEMENTS = ("vertex", "face")  # in the order that VTK needs
WRITTEN_FACE = np.dtype([("corner_count", "u1"), ("corners", "<i4", 3)])


@dataclass
class Element:
    """One kind of row. Each property is the words of its line in the header, such as ["property", "float", "x"]."""

    name: str
    row_count: int
    properties: list[list[str]] = field(default_factory=list)


@dataclass
class PlyFile:
    """The lines of a file's header that describe no element, its elements, and its body."""

    preamble: bytes
    elements: list[Element]
    body: bytes

    @classmethod
    def parse(cls, content: bytes) -> "PlyFile":
        """Split a file. Raise ValueError or LookupError if its header is damaged."""
        header, body = re.split(rb"end_header *(?:\r\n|\n|\r)", content, maxsplit=1)
        preamble = b""
        elements: list[Element] = []
        for line in header.splitlines():
            match line.decode("latin-1").split():
                case ["element", name, count]:
                    elements.append(Element(name, int(count)))
                case ["property", *_] as words:
                    elements[-1].properties.append(words)
                case _:
                    preamble += line + b"\n"
        return cls(preamble, elements, body)

    @property
    def is_text(self) -> bool:
        return re.search(rb"format\s+ascii", self.preamble) is not None


@dataclass
class BodyLength:
    """The length of a PLY file's body and what its header states about it: in bytes, or in numbers for a text file."""

    is_text: bool
    actual: int
    without_list_items: int = 0
    per_corner: int = 0
    has_other_lists: bool = False

    def check(self, corner_count: int) -> None:
        """Raise ValueError unless the body has the right length for faces with this many corners in all."""
        expected = self.without_list_items + self.per_corner * corner_count
        if self.actual < expected:
            raise ValueError("The file is shorter than its header states.")
        allowed_excess = 0 if self.is_text else len(b"\r\n")  # Some programs end a binary file with a line break.
        if self.actual > expected + allowed_excess and not self.has_other_lists:
            raise ValueError("The file is longer than its header states.")


def measure_body(content: bytes) -> BodyLength:
    """Return the actual and the stated length of the body. Raise ValueError or LookupError if the file is damaged."""
    file = PlyFile.parse(content)
    if file.is_text and file.body.translate(None, delete=NUMBER_CHARACTERS):
        raise ValueError("The body holds something other than numbers.")
    type_lengths = dict.fromkeys(TYPE_BYTES, 1) if file.is_text else TYPE_BYTES

    length = BodyLength(is_text=file.is_text, actual=len(file.body.split()) if file.is_text else len(file.body))
    for element in file.elements:
        for words in element.properties:
            match words:
                case [_, "list", count_type, item_type, name]:
                    length.without_list_items += element.row_count * type_lengths[count_type]
                    if element.name == "face" and name in ITEMS_PER_CORNER:
                        length.per_corner += ITEMS_PER_CORNER[name] * type_lengths[item_type]
                    else:
                        length.has_other_lists = True
                case [_, value_type, _]:
                    length.without_list_items += element.row_count * type_lengths[value_type]

    # VTK would allocate memory for all the rows that a damaged header states, and crash where the faces end early.
    face_count = sum(element.row_count for element in file.elements if element.name == "face")
    if length.actual < length.without_list_items + length.per_corner * MIN_CORNERS * face_count:
        raise ValueError("The file is shorter than its header states.")
    return length


def with_vertices_first(content: bytes) -> bytes:
    """Return a file that begins with its vertices and its faces. If others came before those, it has no others."""
    file = PlyFile.parse(content)
    names = [element.name for element in file.elements if element.row_count]
    surface_names = [name for name in SURFACE_ELEMENTS if name in names]
    if names[: len(surface_names)] == surface_names:
        return content

    rows_of_element = _split_text_body(file) if file.is_text else _split_binary_body(file)
    header_lines = []
    for name in surface_names:
        element = next(element for element in file.elements if element.name == name)
        header_lines.append(f"element {name} {element.row_count}")
        header_lines += map(" ".join, element.properties)
    header = "\n".join([*header_lines, "end_header\n"]).encode("latin-1")
    return file.preamble + header + b"".join(rows_of_element[name] for name in surface_names)


def _split_text_body(file: PlyFile) -> dict[str, bytes]:
    """Return the rows of each element, by its name. A row is a line."""
    lines = [line + b"\n" for line in file.body.splitlines() if line.strip()]
    rows_of_element = {}
    start = 0
    for element in file.elements:
        rows_of_element[element.name] = b"".join(lines[start : start + element.row_count])
        start += element.row_count
    return rows_of_element


def _split_binary_body(file: PlyFile) -> dict[str, bytes]:
    """Return the rows of each element, by its name. Rows that hold a list are measured one by one."""
    is_big_endian = b"binary_big_endian" in file.preamble
    rows_of_element = {}
    end = 0
    for element in file.elements:
        start = end
        if all(words[1] != "list" for words in element.properties):
            end += element.row_count * sum(TYPE_BYTES[words[1]] for words in element.properties)
        else:
            for _ in range(element.row_count):
                end = _end_of_row(file.body, end, element, is_big_endian)
        rows_of_element[element.name] = file.body[start:end]
    return rows_of_element


def _end_of_row(body: bytes, start: int, element: Element, is_big_endian: bool) -> int:
    end = start
    for words in element.properties:
        if words[1] == "list":
            count_bytes = body[end : end + TYPE_BYTES[words[2]]]
            item_count = int.from_bytes(count_bytes, "big" if is_big_endian else "little")
            end += TYPE_BYTES[words[2]] + item_count * TYPE_BYTES[words[3]]
        else:
            end += TYPE_BYTES[words[1]]
    if end > len(body):
        raise ValueError("The file is shorter than its header states.")
    return end


def format_ply(mesh: Mesh, comment: str) -> bytes:
    """Return the content of a binary PLY file, with coordinates in single precision."""
    header_lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment {comment}",
        f"element vertex {len(mesh.points)}",
        *(f"property float {axis}" for axis in "xyz"),
        f"element face {len(mesh.faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    faces = np.empty(len(mesh.faces), WRITTEN_FACE)
    faces["corner_count"] = 3
    faces["corners"] = mesh.faces
    return "\n".join(header_lines).encode() + mesh.points.astype("<f4").tobytes() + faces.tobytes()
