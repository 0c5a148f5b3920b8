"""FEM-PCA (Cootes and Taylor, 1995): the sample covariance plus the vibrations of an elastic mean shape."""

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

ELASTICITY = 2.0  # the vibrations get ELASTICITY / N of the samples' variance
VIBRATIONS = 60
NEIGHBOURS = 8
SHEAR = 0.1  # without it, flat patches and contours would bend at no cost
MAX_VALUES = 60_000


def learn_fem(samples: Floats, domain: Domain, rank: int | None) -> Model:
    """Learn from aligned (N, points, dims) samples. A vibration of frequency ω has a variance in proportion to 1/ω²."""
    if samples[0].size > MAX_VALUES:
        raise InputError(f"'fem' takes up to {MAX_VALUES} values a case, not {samples[0].size}. Use method='local'.")
    mean, factor = sample_factor(samples)
    sites, dims = domain.sites(mean), mean.shape[1]
    springs = _springs(sites, domain.faces)
    if len(springs) == 0:
        return model_from_factor(mean, factor, domain, rank)
    # Loose pieces drift at no cost. They get the variance of the softest true vibration.
    graph = sparse.coo_array((np.ones(len(springs)), tuple(springs.T)), shape=(len(sites),) * 2)
    drifts = dims * connected_components(graph, directed=False)[0]
    squares, modes = _vibrations(stiffness(sites, springs, dims), drifts + max(rank or 0, VIBRATIONS))
    modes /= np.sqrt(np.maximum(squares, squares[drifts]))
    remove_poses(removed_poses(samples, domain), modes)
    modes *= np.sqrt(ELASTICITY / len(samples)) * np.linalg.norm(factor) / np.linalg.norm(modes)
    return model_from_factor(mean, np.hstack([factor, modes]), domain, rank)


def stiffness(sites: Floats, springs: Ints, dims: int) -> sparse.csc_array:
    """K such that uᵀKu sums, over the (e, 2) springs, the squared stretch plus `SHEAR` times the squared change."""
    count = len(springs)
    ends = (np.repeat(np.arange(count), 2), springs.ravel())
    incidence = sparse.csr_array((np.tile([1.0, -1.0], count), ends), shape=(count, len(sites)))
    change = sparse.kron(incidence, sparse.eye_array(dims), format="csr")
    if dims != sites.shape[1]:  # values that are no displacements have no direction to stretch in
        return (change.T @ change).tocsc()
    along = (unit_vectors(incidence @ sites).ravel(), np.arange(count * dims), np.arange(count + 1) * dims)
    stretch = sparse.csr_array(along) @ change
    return (stretch.T @ stretch + SHEAR * change.T @ change).tocsc()


def _springs(sites: Floats, faces: Ints | None) -> Ints:
    """(e, 2) each point joined to its nearest ones, and along the mesh's edges."""
    nearest = KDTree(sites).query(sites, range(1, min(NEIGHBOURS + 1, len(sites)) + 1))[1]
    pairs = np.stack([np.repeat(np.arange(len(sites)), nearest.shape[1]), nearest.ravel()], axis=1)
    if faces is not None:
        pairs = np.vstack([pairs, Mesh(sites, faces).edges])
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)


def _vibrations(matrix: sparse.csc_array, count: int) -> tuple[Floats, Floats]:
    """The lowest squared frequencies (k,), rising, and their modes (values, k), for points of equal mass."""
    size = matrix.shape[0]
    if size <= 8 * count:
        return eigh(matrix.toarray(), subset_by_index=(0, min(count, size) - 1))
    squares, modes = eigsh(matrix, count, sigma=-1e-6, v0=np.sin(np.arange(size) ** 2))
    order = np.argsort(squares)
    return squares[order], modes[:, order]
