"""OBJ files. VTK's reader splits points that have several normals, and its writer has no place for a comment."""

from itertools import groupby

import numpy as np

from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.io.polygons import triangulated


def parse_obj(content: bytes) -> Mesh:
    """The points in their order, and the faces. Damage raises ValueError or LookupError."""
    if b"\0" in content:
        raise ValueError("This is not text.")
    lines = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\\\n", b" ").splitlines()
    points: list[list[bytes]] = []
    faces = []
    for words in (line.partition(b"#")[0].split() for line in lines):
        if words[:1] == [b"v"]:
            points.append(words[1:4])
        elif words[:1] == [b"f"]:  # numbered from 1, or back from the last point so far
            numbers = (int(word.partition(b"/")[0]) for word in words[1:])
            faces.append([number + len(points) if number < 0 else number - 1 for number in numbers])
        elif words and not words[0].replace(b"_", b"").isalpha():
            raise ValueError("A line begins with no keyword.")
    mesh = triangulated(
        np.array(points, float).reshape(len(points), 3), [np.array([*run]) for _, run in groupby(faces, len)]
    )
    # Nothing states the length, but a cut leaves both an unfinished line and a hole.
    if not (content.rstrip(b" \t").endswith((b"\n", b"\r")) or b"#" in lines[-1] or (faces and mesh.is_closed)):
        raise InputError("The file seems cut short. Copy it again or, if it is whole, end it with a line break.")
    return mesh


def obj_text(mesh: Mesh, comment: str) -> str:
    points = (f"v {x!r} {y!r} {z!r}" for x, y, z in mesh.points.tolist())
    faces = (f"f {a} {b} {c}" for a, b, c in (mesh.faces + 1).tolist())
    return "\n".join([f"# {comment}", *points, *faces, ""])
