"""Array types, and the row-wise vector arithmetic that NumPy lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Seed = int | np.random.Generator


def dot_products(a: Floats, b: Floats) -> Floats:
    """Dot products along the last axis."""
    return np.einsum("...i,...i->...", a, b)


def lengths(vectors: Floats) -> Floats:
    """Euclidean lengths along the last axis."""
    return np.sqrt(dot_products(vectors, vectors))


def unit_vectors(vectors: Floats) -> Floats:
    """The vectors at length one; a zero vector stays zero."""
    return vectors / np.maximum(lengths(vectors), 1e-30)[..., None]
