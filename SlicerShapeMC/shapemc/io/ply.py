"""PLY files. VTK's reader crashes on damaged ones, and splits the points of textured ones."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc.geometry.mesh import Mesh
from shapemc.io.polygons import triangulated

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">"}
Properties = dict[str, list[np.dtype[Any]]]  # a value's type, or a list's: that of its length and that of its items


def parse_ply(content: bytes) -> Mesh:
    """The points in their order, and the faces. Damage raises ValueError or LookupError."""
    header, body = re.split(rb"end_header *(?:\r\n|\n|\r)", content, maxsplit=1)
    lines = [line.split() for line in header.decode("latin-1").splitlines() if line.strip()]
    form = {words[0]: words[1:] for words in lines}["format"][0]
    if form == "ascii":  # read as if it were binary, with doubles throughout
        body = np.array(body.split(), float).tobytes()
    elements: list[tuple[str, int, Properties]] = []
    for word, *rest in lines:
        if word == "element":
            elements.append((rest[0], int(rest[1]), {}))
        elif word == "property":
            elements[-1][2][rest[-1].replace("_index", "_indices")] = [
                _type(name, form) for name in rest[:-1] if name != "list"
            ]
    runs, start = {}, 0
    for name, count, properties in elements:
        runs[name] = list(_runs(body, start, count, properties))
        start += sum(run.nbytes for run in runs[name])
    if body[start:].strip():
        raise ValueError("There is more than the header announces.")
    points = np.concatenate([np.c_[run["x"], run["y"], run["z"]] for run in runs["vertex"]])
    faces = [run["vertex_indices"] for run in runs.get("face", ())]
    return triangulated(points, faces)


def _type(name: str, form: str) -> np.dtype[Any]:
    if form == "ascii":
        return np.dtype(float)
    if name not in _TYPES and not re.fullmatch(r"double|u?int(8|16|32|64)|float(32|64)", name):
        raise ValueError(f"There is no type {name}.")
    return np.dtype(_TYPES.get(name, name)).newbyteorder(_ORDERS[form])  # type: ignore[arg-type]


def _runs(body: bytes, start: int, count: int, properties: Properties) -> Iterator[NDArray[np.void]]:
    """An element's rows as tables. A table ends where the length of a list changes, as from triangles to quads."""
    most = count
    while count > 0:
        fields: list[Any] = []
        for name, types in properties.items():
            if len(types) == 2:
                length = int(np.frombuffer(body, types[0], 1, start + np.dtype(fields).itemsize)[0])
                fields += [(f"{name} length", types[0]), (name, types[1], (length,))]
            else:
                fields.append((name, types[0]))
        row = np.dtype(fields)
        run = np.frombuffer(body, row, max(1, min(count, most, (len(body) - start) // max(row.itemsize, 1))), start)
        for lengths in (run[name] for name, *_ in fields if name.endswith(" length")):
            run = run[: np.argmax(lengths != lengths[0]) or len(run)]
        yield run
        start, count, most = start + run.nbytes, count - len(run), 4 * len(run)
