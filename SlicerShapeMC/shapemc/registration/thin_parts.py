"""A quick search for the triangles that an invertible deformation has made intersect.

Such a deformation never moves one part of a surface through another. But the triangles between the moved points stay
flat, so they can still cut each other where two sheets of the surface nearly touch. Neighbouring sheets of a closed
surface face opposite ways. So only those faces need the exact test that have a roughly opposite face nearby:

1. Each face gets one bit for each of 26 fixed directions, which is set if its normal is close to that direction.
2. Space is divided into cubic cells, and each face is entered in every cell that its bounding box touches.
3. If all faces of a cell have one bit in common, the cell holds no opposite faces.

The constants were chosen so that the search agrees with the exact test on strongly deformed thin shapes.
"""

from itertools import product

import numpy as np

from shapemc.arrays import TINY, Bools, unit_vectors
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import self_intersecting_faces

# The directions from the centre of a cube to its corners, edges and faces.
DIRECTIONS = unit_vectors(np.array([step for step in product((-1.0, 0.0, 1.0), repeat=3) if any(step)]))
MIN_COSINE = 0.6  # between a normal and a direction; two faces with a common bit then differ by less than 107°

# The cells are kept in a hash table. If two cells share an entry, more faces are tested but none is missed.
HASH_FACTORS = (1, 1009, 1_000_003)  # of a cell's index along x, y and z
ENTRIES_PER_FACE = 8


def intersecting_faces_in_thin_parts(mesh: Mesh) -> Bools:
    """Return a (t,) mask of the faces that intersect another face.

    The mesh must be the image, under an invertible deformation, of a mesh that does not intersect itself.
    """
    is_intersecting = np.zeros(len(mesh.faces), bool)
    is_candidate = _has_opposite_face_nearby(mesh)
    if is_candidate.any():
        is_intersecting[is_candidate] = self_intersecting_faces(mesh.submesh(is_candidate))
    return is_intersecting


def _has_opposite_face_nearby(mesh: Mesh) -> Bools:
    is_close = unit_vectors(mesh.face_vectors).astype(np.float32) @ DIRECTIONS.T.astype(np.float32) > MIN_COSINE
    bits = is_close @ (1 << np.arange(len(DIRECTIONS), dtype=np.int32))

    # A cell is as large as the largest bounding box, so a box touches only the cells of its eight corners.
    corners = mesh.points.T.take(mesh.faces.T, axis=1)  # (3 axes, 3 corners, t)
    boxes = np.stack([corners.min(axis=1), corners.max(axis=1)], axis=1)
    cell_size = (boxes[:, 1] - boxes[:, 0]).max() + TINY
    x, y, z = np.floor(boxes / cell_size).astype(np.int64) * np.reshape(HASH_FACTORS, (3, 1, 1))
    table_size = ENTRIES_PER_FACE * len(mesh.faces) + 1
    entries = (x[:, None, None] + y[:, None] + z).reshape(8, -1) % table_size

    common_bits = np.full(table_size, -1, np.int32)  # all bits are set
    np.bitwise_and.at(common_bits, entries.ravel(), np.tile(bits, 8))
    return common_bits.take(entries).min(axis=0) == 0
