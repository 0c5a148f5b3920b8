"""Linear operations on values at the nodes of a grid: interpolation, Gaussian smoothing and extrapolation.

They are written as products with matrices, which an iterative solver can build once, apply many times and transpose.
Arrays on a grid are indexed [..., k, j, i], and a flat node index counts with i running fastest.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from shapemc.arrays import Bools, Floats, Ints, lengths
from shapemc.geometry.grid import Grid

# All the settings below were set by trial during development.

# Gaussian weights below exp(−12) of the largest are set to zero, because arithmetic on subnormal numbers is slow.
MIN_GAUSSIAN_EXPONENT = -12

EXTRAPOLATION_SLOPE_DISTANCE = 3.0  # nodes beyond the known region over which the values keep their slope

# The Gaussian pyramid that `extrapolate` uses. Each σ is in nodes of the level that is being read.
PYRAMID_SMOOTHING_SIGMA = 0.8
PYRAMID_DOWNSAMPLING_SIGMA = 1.0
PYRAMID_UPSAMPLING_SIGMA = 0.6
PYRAMID_ATTENUATION = 16  # each coarser level counts this many times less
PYRAMID_COARSEST_SIZE = 3  # nodes along the longest axis


def linear_weights(grid: Grid, points: Floats) -> sparse.csr_array:
    """Return the sparse (n, nodes) matrix that interpolates trilinearly at the (n, 3) points.

    A point outside the grid gets the value at the grid's border.
    """
    size = np.array(grid.size)
    indices = grid.indices(points).clip(0, size - 1)
    cells = np.minimum(indices.astype(np.int32), size - 2)
    fractions = (indices - cells).T.astype(np.float32)
    along_i, along_j, along_k = (np.stack([1 - fraction, fraction]) for fraction in fractions)
    weights = along_k[:, None, None] * (along_j[:, None] * along_i)
    return block_weights(grid, cells, weights.reshape(8, -1).T)


def block_weights(grid: Grid, corners: Ints, weights: Floats) -> sparse.csr_array:
    """Return the sparse (n, nodes) matrix in which each row has weights on one block of w × w × w nodes.

    Args:
        grid: The grid of the nodes.
        corners: The (n, 3) indices (i, j, k) of the first node of each block.
        weights: The (n, w³) weights within each block, with i running fastest.
    """
    block_size = weights.shape[1]
    width = round(np.cbrt(block_size))
    strides = np.cumprod([1, *grid.size[:2]])  # of the flat index, along i, j and k
    block_indices = np.indices((width, width, width)).reshape(3, -1)
    offsets_in_block = (strides[::-1] @ block_indices).astype(np.int32)
    first_nodes = (corners @ strides).astype(np.int32)
    nodes = first_nodes[:, None] + offsets_in_block
    row_starts = np.arange(0, weights.size + 1, block_size, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), nodes.ravel(), row_starts), shape=(len(corners), np.prod(grid.size)))


def blockwise_product(matrices: Floats) -> Callable[[Floats], Floats]:
    """Return a function that multiplies each of n vectors, (n, 3), by its own matrix among the (n, 3, 3) `matrices`.

    It uses a block-diagonal sparse matrix, which is faster than `np.einsum` when the product is repeated.
    """
    count = len(matrices)
    blocks = matrices.astype(np.float32, order="C")
    block_diagonal = sparse.bsr_array((blocks, np.arange(count), np.arange(count + 1)))

    def multiply(vectors: Floats) -> Floats:
        return (block_diagonal @ vectors.ravel()).reshape(-1, 3)

    return multiply


def gaussian_blur(values: Floats, width: float) -> Floats:
    """Return the [..., k, j, i] values smoothed by a Gaussian whose standard deviation is `width` nodes."""
    matrices = [gaussian_matrix(np.arange(count, dtype=float), count, width) for count in values.shape[-3:]]
    return apply_along_axes(values, matrices)


def gaussian_matrix(positions: Floats, count: int, width: float) -> Floats:
    """Return the (m, count) matrix that smooths a row of `count` nodes and samples it at the (m,) `positions`.

    The positions and the Gaussian's standard deviation `width` are in nodes. Each row of the matrix sums to 1.
    """
    exponents = -0.5 * ((positions[:, None] - np.arange(count)) / width) ** 2
    exponents -= exponents.max(axis=1, keepdims=True)  # avoids a row of zeros for a position far outside the nodes
    weights = np.where(exponents > MIN_GAUSSIAN_EXPONENT, np.exp(exponents), 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def apply_along_axes(values: Floats, matrices: Sequence[Floats]) -> Floats:
    """Return the [..., k, j, i] values after a separable filter: one (new size, old size) matrix for k, j and i."""
    matrix_k, matrix_j, matrix_i = matrices
    leading_shape = values.shape[:-3]
    rows = values.reshape(-1, values.shape[-1])
    values = (rows @ matrix_i.T).reshape(*values.shape[:-1], -1)
    values = matrix_j @ values
    flat_slices = values.reshape(*values.shape[:-2], -1)
    return (matrix_k @ flat_slices).reshape(*leading_shape, -1, *values.shape[-2:])


def extrapolate(values: Floats, nodes: Ints, shape: tuple[int, ...]) -> Floats:
    """Return values that are known at some nodes, extended smoothly over the whole grid.

    Outside the known region the values keep their overall slope for a few nodes, and then level off. The result is a
    linear function of the values.

    Args:
        values: (c, n) values, for c channels at n nodes.
        nodes: The (n,) flat indices of those nodes.
        shape: The number of nodes of the grid along (k, j, i).

    Returns:
        An array indexed [c, k, j, i].
    """
    is_known = np.zeros(shape, bool)
    is_known.flat[nodes] = True
    positions = np.indices(shape, np.float32).reshape(3, -1)
    known_positions = positions[:, nodes]

    # Give each unknown node a weighted mean of the known values. The positions are averaged in the same way, as three
    # more channels, which tells from where each node received its value.
    channels = np.zeros((len(values) + 3, is_known.size), np.float32)
    channels[:, nodes] = np.vstack([values, known_positions])
    channels = _fill_unknown_nodes(channels.reshape(-1, *shape), is_known).reshape(len(channels), -1)
    filled_values = channels[:-3]
    offsets = positions - channels[-3:]

    # Add the least-squares slope of the values times that offset, whose length is limited smoothly.
    slopes = values @ np.linalg.pinv(known_positions - known_positions.mean(axis=1, keepdims=True))
    limited_offsets = offsets / np.hypot(1, lengths(offsets.T) / EXTRAPOLATION_SLOPE_DISTANCE)
    filled_values += slopes.astype(np.float32) @ limited_offsets
    return filled_values.reshape(-1, *shape)


def _fill_unknown_nodes(values: Floats, is_known: Bools) -> Floats:
    """Return the [c, k, j, i] values with each unknown node, which must hold 0, set to a mean of the known nodes.

    This is normalized convolution: the smoothed values are divided by the smoothed mask of the known nodes.
    """
    values_and_mask = np.concatenate([values, is_known[None].astype(np.float32)])
    smoothed = _pyramid_blur(values_and_mask)
    return np.where(is_known, values, smoothed[:-1] / smoothed[-1])


def _pyramid_blur(values: Floats) -> Floats:
    """Return the [c, k, j, i] values convolved with a kernel that falls steeply with distance but never reaches zero.

    The kernel is a sum of Gaussians, each twice as wide as the last and `PYRAMID_ATTENUATION` times weaker.
    """
    shape = values.shape[1:]
    smoothed = gaussian_blur(values, PYRAMID_SMOOTHING_SIGMA)
    if max(shape) <= PYRAMID_COARSEST_SIZE:
        return smoothed
    downsampling = []
    upsampling = []
    for count in shape:
        coarse_positions = np.arange(0, count + 1, 2.0)
        downsampling.append(gaussian_matrix(coarse_positions, count, PYRAMID_DOWNSAMPLING_SIGMA))
        upsampling.append(gaussian_matrix(np.arange(count) / 2, len(coarse_positions), PYRAMID_UPSAMPLING_SIGMA))
    coarse = _pyramid_blur(apply_along_axes(values, downsampling))
    smoothed += apply_along_axes(coarse / PYRAMID_ATTENUATION, upsampling)
    return smoothed
