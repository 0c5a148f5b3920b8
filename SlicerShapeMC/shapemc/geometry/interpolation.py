"""Values on a grid: between its nodes, blurred, and continued past a region."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from shapemc.arrays import Bools, Floats, Ints, lengths
from shapemc.geometry.grid import Grid

_TREND_REACH = 3.0  # nodes over which a slope carries on past the region


def linear_weights(grid: Grid, points: Floats) -> sparse.csr_array:
    """(n, nodes) weights that interpolate at the points. Past the grid, values stay as at its rim."""
    size = np.array(grid.size)
    indices = grid.indices(points).clip(0, size - 1)
    cells = np.minimum(indices.astype(np.int32), size - 2)
    x, y, z = (np.stack([1 - t, t]) for t in (indices - cells).T.astype(np.float32))
    weights = (z[:, None, None] * (y[:, None] * x)).reshape(8, -1).T
    return block_weights(grid, cells, weights)


def block_weights(grid: Grid, corners: Ints, weights: Floats) -> sparse.csr_array:
    """(n, nodes) from the (n, w³) weights of the w × w × w nodes that begin at each of the (n, 3) `corners`."""
    width, strides = round(np.cbrt(weights.shape[1])), np.cumprod([1, *grid.size[:2]])
    block = (strides[::-1] @ np.indices((width,) * 3).reshape(3, -1)).astype(np.int32)
    nodes = (corners @ strides).astype(np.int32)[:, None] + block
    starts = np.arange(0, weights.size + 1, width**3, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), nodes.ravel(), starts), shape=(len(corners), np.prod(grid.size)))


def blockwise_product(matrices: Floats) -> Callable[[Floats], Floats]:
    """What takes each of (n, 3) vectors through its own of the (n, 3, 3) matrices, quicker than einsum."""
    count = len(matrices)
    blocks = sparse.bsr_array((matrices.astype(np.float32, order="C"), np.arange(count), np.arange(count + 1)))
    return lambda vectors: (blocks @ vectors.ravel()).reshape(-1, 3)


def apply_along_axes(values: Floats, matrices: Sequence[Floats]) -> Floats:
    """[..., k, j, i] values with one (new, old) matrix applied along each of k, j and i."""
    deep, down, across = matrices
    planes = down @ (values.reshape(-1, values.shape[-1]) @ across.T).reshape(*values.shape[:-1], -1)
    return (deep @ planes.reshape(*planes.shape[:-2], -1)).reshape(*values.shape[:-3], -1, *planes.shape[-2:])


def gaussian_matrix(places: Floats, count: int, width: float) -> Floats:
    """(places, count) weights that sample a row of nodes under a Gaussian of `width` nodes. Each row sums to 1."""
    exponents = -0.5 * ((places[:, None] - np.arange(count)) / width) ** 2
    exponents -= exponents.max(axis=1, keepdims=True)
    weights = np.exp(exponents) * (exponents > -12)  # subnormal numbers are slow
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def gaussian_blur(values: Floats, width: float) -> Floats:
    """[..., k, j, i] values under a Gaussian of `width` nodes."""
    return apply_along_axes(values, [gaussian_matrix(np.arange(n, dtype=float), n, width) for n in values.shape[-3:]])


def extrapolate(values: Floats, nodes: Ints, shape: tuple[int, ...]) -> Floats:
    """[c, k, j, i] the (c, n) values at their flat `nodes`, carried on smoothly over the whole grid.

    The values' overall slope goes on for a few nodes, and further out they level off. The result is linear in them.
    """
    known = np.zeros(shape, bool)
    known.flat[nodes] = True
    places = np.indices(shape, np.float32).reshape(3, -1)
    whole = np.zeros((len(values) + 3, known.size), np.float32)
    whole[:, nodes] = np.vstack([values, places[:, nodes]])
    whole = _filled(whole.reshape(-1, *shape), known).reshape(len(whole), -1)
    beyond = places - whole[-3:]  # from where each node took its value
    slopes = values @ np.linalg.pinv(places[:, nodes] - places[:, nodes].mean(axis=1, keepdims=True))
    whole[:-3] += slopes.astype(np.float32) @ (beyond / np.hypot(1, lengths(beyond.T) / _TREND_REACH))
    return whole[:-3].reshape(-1, *shape)


def _filled(values: Floats, known: Bools) -> Floats:
    """Each unknown node, which holds 0, takes an average in which a known node counts by about 1 / distance⁶."""
    level = np.concatenate([values, known[None].astype(np.float32)])
    sums = _spread(level)
    return np.where(known, values, sums[:-1] / sums[-1])


def _spread(level: Floats) -> Floats:
    """The sum of ever wider and weaker blurs, through a pyramid."""
    sizes, near = level.shape[1:], gaussian_blur(level, 0.8)
    if max(sizes) <= 3:
        return near
    down = [gaussian_matrix(np.arange(0, n + 1, 2.0), n, 1.0) for n in sizes]
    up = [gaussian_matrix(np.arange(n) / 2, n // 2 + 1, 0.6) for n in sizes]
    near += apply_along_axes(_spread(apply_along_axes(level, down)) / 16, up)
    return near
