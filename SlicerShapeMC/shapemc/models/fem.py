"""FEM-PCA: the sample covariance plus the vibration modes of an elastic mean shape.

The method is that of Cootes and Taylor (Image and Vision Computing 13(5), 1995), with sparse springs.

1. Join each point of the mean to its neighbours by springs, and assemble their stiffness matrix.
2. Find its vibration modes of lowest frequency. A mode of frequency ω gets a variance in proportion to 1/ω².
3. Scale the vibrations to a fraction of the cases' variance that falls as 1/N, and add the two covariances.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import eigh
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor, sample_factor
from shapemc.models.pose import remove_poses, removed_poses

# These settings were set by trial during development.
ELASTICITY = 2.0  # The vibrations get ELASTICITY / N of the variance of the N cases.
MIN_VIBRATIONS = 60
NEIGHBOURS = 8  # Springs join each point to this many nearest points.
SHEAR_STIFFNESS = 0.1  # Relative to the stiffness against stretching. Without it, flat regions would bend freely.
MAX_VALUES = 60_000  # For one case. The sparse eigensolver is too slow for more.
MAX_DENSE_ROWS_PER_MODE = 8  # A stiffness matrix with no more rows than this for each mode is solved as a dense one.

# The sparse eigensolver inverts the stiffness matrix less this shift. It is below zero because the matrix is singular.
EIGENVALUE_SHIFT = -1e-6


def learn_fem(samples: Floats, domain: Domain, rank: int | None) -> Model:
    """Return the FEM-PCA model of aligned (N, points, dims) samples, with at most `rank` modes."""
    if samples[0].size > MAX_VALUES:
        raise InputError(f"'fem' takes up to {MAX_VALUES} values a case, not {samples[0].size}. Use method='local'.")
    mean, factor = sample_factor(samples)
    dims = mean.shape[1]
    sites = domain.sites(mean)
    springs = _springs(sites, domain.faces)
    if len(springs) == 0:
        return model_from_factor(mean, factor, domain, rank)

    # Each connected piece can translate freely, which has the frequency zero and so an infinite variance.
    # Those modes get the variance of the lowest true vibration instead.
    graph = sparse.coo_array((np.ones(len(springs)), tuple(springs.T)), shape=(len(sites), len(sites)))
    piece_count, _ = connected_components(graph, directed=False)
    free_modes = dims * piece_count
    mode_count = free_modes + max(rank or 0, MIN_VIBRATIONS)
    squared_frequencies, vibrations = _vibration_modes(stiffness(sites, springs, dims), mode_count)
    vibrations /= np.sqrt(np.maximum(squared_frequencies, squared_frequencies[free_modes]))

    remove_poses(removed_poses(samples, domain), vibrations)
    vibrations *= np.sqrt(ELASTICITY / len(samples)) * np.linalg.norm(factor) / np.linalg.norm(vibrations)
    return model_from_factor(mean, np.hstack([factor, vibrations]), domain, rank)


def _springs(sites: Floats, faces: Ints | None) -> Ints:
    """Return (e, 2) pairs of point numbers: each of the (points, d) sites with its nearest, and the mesh's edges."""
    neighbour_count = min(NEIGHBOURS + 1, len(sites))  # The nearest point is the point itself.
    _, nearest = KDTree(sites).query(sites, range(1, neighbour_count + 1))
    pairs = np.stack([np.repeat(np.arange(len(sites)), neighbour_count), nearest.ravel()], axis=1)
    if faces is not None:
        pairs = np.vstack([pairs, Mesh(sites, faces).edges])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return np.unique(np.sort(pairs, axis=1), axis=0)


def stiffness(sites: Floats, springs: Ints, dims: int) -> sparse.csc_array:
    """Return the (points * dims, points * dims) stiffness matrix K of (e, 2) springs between (points, d) sites.

    For displacements u, the energy uᵀKu is a sum over the springs. Each adds the square of its stretch, and
    `SHEAR_STIFFNESS` times the squared length of the difference between the displacements of its ends.
    """
    count = len(springs)
    spring_numbers = np.repeat(np.arange(count), 2)
    signs = np.tile([1.0, -1.0], count)
    incidence = sparse.csr_array((signs, (spring_numbers, springs.ravel())), shape=(count, len(sites)))
    difference = sparse.kron(incidence, sparse.eye_array(dims), format="csr")
    if dims != sites.shape[1]:  # These values are not displacements, so they have no direction in which to stretch.
        return (difference.T @ difference).tocsc()

    # Row i of this matrix takes the component of difference i along spring i.
    directions = unit_vectors(incidence @ sites)
    along_springs = sparse.csr_array((directions.ravel(), np.arange(count * dims), np.arange(count + 1) * dims))
    stretch = along_springs @ difference
    return (stretch.T @ stretch + SHEAR_STIFFNESS * difference.T @ difference).tocsc()


def _vibration_modes(stiffness_matrix: sparse.csc_array, count: int) -> tuple[Floats, Floats]:
    """Return up to `count` squared frequencies, lowest first, and their (values, count) modes, for equal masses."""
    size = stiffness_matrix.shape[0]
    if size <= MAX_DENSE_ROWS_PER_MODE * count:
        return eigh(stiffness_matrix.toarray(), subset_by_index=(0, min(count, size) - 1))
    start_vector = np.sin(np.arange(size) ** 2)  # It is irregular but fixed, so that the result is reproducible.
    squared_frequencies, modes = eigsh(stiffness_matrix, count, sigma=EIGENVALUE_SHIFT, v0=start_vector)
    order = np.argsort(squared_frequencies)
    return squared_frequencies[order], modes[:, order]
