"""The length check of PLY files.

VTK reads PLY files, but it does not notice one that ends early: it fills the missing points and faces with
arbitrary values. The header states how many rows each element (vertex, face, ...) has and what a row consists of,
so the length of the body can be computed and compared with the real one.

VTK also misreads the rare file in which another element comes before the vertices or the faces, so that is refused.
"""

import re
from dataclasses import dataclass

from shapemc.errors import InputError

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
    header, body = re.split(rb"end_header *(?:\r\n|\n|\r)", content, maxsplit=1)
    is_text = re.search(rb"format\s+ascii", header) is not None
    if is_text and body.translate(None, delete=NUMBER_CHARACTERS):
        raise ValueError("The body holds something other than numbers.")
    type_lengths = dict.fromkeys(TYPE_BYTES, 1) if is_text else TYPE_BYTES

    length = BodyLength(is_text=is_text, actual=len(body.split()) if is_text else len(body))
    element = ""
    row_count = 0
    filled_elements = []
    for line in header.decode("latin-1").splitlines():
        match line.split():
            case ["element", name, count]:
                element = name
                row_count = int(count)
                if row_count:
                    filled_elements.append(name)
            case ["property", "list", count_type, item_type, name]:
                length.without_list_items += row_count * type_lengths[count_type]
                if element == "face" and name in ITEMS_PER_CORNER:
                    length.per_corner += ITEMS_PER_CORNER[name] * type_lengths[item_type]
                else:
                    length.has_other_lists = True
            case ["property", value_type, _]:
                length.without_list_items += row_count * type_lengths[value_type]

    # VTK would allocate memory for all the rows that a damaged header states.
    if length.actual < length.without_list_items:
        raise ValueError("The file is shorter than its header states.")
    _check_element_order(filled_elements)
    return length


def _check_element_order(elements: list[str]) -> None:
    expected_start = [name for name in ("vertex", "face") if name in elements]
    if elements[: len(expected_start)] != expected_start:
        raise InputError(
            f"The file's elements are in the order {', '.join(elements)}, but VTK reads only files that begin with "
            "vertex and face. Export the mesh without the other elements, or as OBJ or STL."
        )
