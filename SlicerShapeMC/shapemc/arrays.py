"""Names for the array types, and vector arithmetic on arrays that hold many vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Seed = int | np.random.Generator

# A floor for denominators. It is far below any length or area in mm, and float32 can still represent it.
TINY = 1e-30


def dot_products(a: Floats, b: Floats) -> Floats:
    """Return the (...) dot products of two arrays of (..., d) vectors."""
    return np.einsum("...i,...i->...", a, b)


def lengths(vectors: Floats) -> Floats:
    """Return the (...) Euclidean lengths of (..., d) vectors."""
    return np.sqrt(dot_products(vectors, vectors))


def unit_vectors(vectors: Floats) -> Floats:
    """Return the (..., d) vectors scaled to length one. A zero vector stays zero."""
    return vectors / np.maximum(lengths(vectors), TINY)[..., None]


def cross_by_component(a: Floats, b: Floats) -> Floats:
    """Return the (3, ...) cross products of two arrays of (3, ...) vectors, whose first axis is x, y and z.

    On long arrays with this layout it is faster than `np.cross`, because each operation reads contiguous memory.
    """
    x = a[1] * b[2] - a[2] * b[1]
    y = a[2] * b[0] - a[0] * b[2]
    z = a[0] * b[1] - a[1] * b[0]
    return np.array([x, y, z])
