"""The data terms of the cost function that `pair_registration` minimizes: landmarks, surfaces and intensities.

Each term gives its gradient and its Gauss-Newton Hessian with respect to the (nodes, 3) vectors of a field, which is
interpolated trilinearly between its nodes. Points and vectors are in LPS mm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import ndimage, sparse

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, blockwise_product, gaussian_matrix, linear_weights
from shapemc.motion.phases import CroppedImage, LandmarkPairs
from shapemc.registration.matching import ClosestPointMatcher, OrientedPoints, pseudo_huber_weights
from shapemc.registration.surface_samples import SurfaceSamples

# All the settings below were set by trial, on the simulated breaths of benchmarks/motion_registration.py.
MIN_DETERMINANT = 0.2  # a floor on the Jacobian determinant, which keeps a nearly folded node from dominating

# The surface term and the landmark term.
SURFACE_WEIGHT = 500  # the whole surface counts as much as this number of landmarks
NORMAL_SCALE_FACTOR = 3  # the weight of normals in closest-point matching, in outlier distances
LANDMARK_OUTLIER_DISTANCE = 3.0  # mm; a larger error costs linearly, because the pair may be a mismatch

# The intensity term.
VOXEL_WEIGHT = 1 / 8  # the weight of a voxel relative to a landmark; the errors of neighbouring voxels are correlated
MAX_VOXEL_SAMPLES = 150_000  # above this number, only the voxels that are steeper than their neighbours are used
STEEPNESS_WIDTH = 3  # voxels, the width of the cube of those neighbours
EDGE_THRESHOLD = 5  # times the median squared gradient; the residuals of steeper voxels are scaled down
NEIGHBOURHOOD_WIDTH = 0.8  # node spacings, the standard deviation of the Gaussian that averages density and residuals
MIN_NOISE = 0.015  # a floor on the local standard deviation of the residuals, as an air fraction


@dataclass(frozen=True, eq=False)
class Linearization:
    """The quadratic approximation of a cost term at the current field.

    For a cost Σ w r² / 2 with residuals r, weights w and the Jacobian J of the residuals, the negative gradient is
    −Jᵀ W r and the Gauss-Newton Hessian is Jᵀ W J.

    Attributes:
        negative_gradient: (nodes, 3).
        apply_hessian: multiplies (nodes, 3) vectors by the Hessian.
    """

    negative_gradient: Floats
    apply_hessian: Callable[[Floats], Floats]


class CostTerm(Protocol):
    """One data term of the cost function."""

    def linearize(self, vectors: Floats) -> Linearization:
        """Return the gradient and the Hessian at the (nodes, 3) vectors of the field."""


class LandmarkTerm:
    """The distances between the moved fixed landmarks and their partners, under a pseudo-Huber loss."""

    def __init__(self, landmarks: LandmarkPairs, grid: Grid) -> None:
        fixed_points, moving_points = landmarks
        self._interpolation = linear_weights(grid, fixed_points)
        self._displacements = (moving_points - fixed_points).astype(np.float32)

    def linearize(self, vectors: Floats) -> Linearization:
        """Return the gradient and the Hessian at the (nodes, 3) vectors of the field."""
        to_landmarks = self._interpolation
        to_nodes = to_landmarks.T
        residuals = self._displacements - to_landmarks @ vectors
        weights = pseudo_huber_weights(lengths(residuals), LANDMARK_OUTLIER_DISTANCE)[:, None]

        def apply_hessian(step: Floats) -> Floats:
            return to_nodes @ (weights * (to_landmarks @ step))

        return Linearization(to_nodes @ (weights * residuals), apply_hessian)


class SurfaceTerm:
    """The point-to-plane distances between the moved fixed surface and the moving surface, under a pseudo-Huber loss.

    The samples are matched again at each step, in both directions. Only the distance along the normal counts, so the
    surfaces may slide along each other.
    """

    def __init__(self, fixed: SurfaceSamples, moving: SurfaceSamples, grid: Grid, outlier_distance: float) -> None:
        self._fixed = fixed
        self._grid = grid
        self._outlier_distance = outlier_distance
        self._pair_weight = SURFACE_WEIGHT / (len(fixed.points) + len(moving.points))
        self._interpolation = linear_weights(grid, fixed.points)
        self._matcher = ClosestPointMatcher(moving, NORMAL_SCALE_FACTOR * outlier_distance)

    def linearize(self, vectors: Floats) -> Linearization:
        """Return the gradient and the Hessian at the (nodes, 3) vectors of the field."""
        fixed = self._fixed
        moved_points = fixed.points + self._interpolation @ vectors
        matrices_at_nodes = _inverse_transposed_jacobians(vectors, self._grid).reshape(-1, 9)
        matrices = (self._interpolation @ matrices_at_nodes).reshape(-1, 3, 3)
        moved_normals = unit_vectors(np.einsum("nij,nj->ni", matrices, fixed.normals))

        # The matcher calls the displaced surface "moving". Here that is the surface of the fixed phase.
        matches = self._matcher.both_ways(OrientedPoints(moved_points, moved_normals, fixed.structures))
        matched_samples = matches.moving_indices
        valid = matches.normals_agree & matches.is_observed & ~fixed.on_border[matched_samples]

        directions = matches.mean_normals
        residuals = matches.gaps(directions)
        weights = pseudo_huber_weights(residuals, self._outlier_distance, self._pair_weight * valid)
        return _point_to_plane_linearization(self._interpolation[matched_samples], directions, residuals, weights)


def _point_to_plane_linearization(
    to_points: sparse.csr_array, directions: Floats, residuals: Floats, weights: Floats
) -> Linearization:
    """Return the linearization for n points that should each move by a distance along a direction.

    `to_points` is the (n, nodes) interpolation matrix, `directions` are (n, 3) unit vectors, `residuals` are the (n,)
    distances in mm, and `weights` is (n,).
    """
    to_nodes = to_points.T
    directions = directions.astype(np.float32)
    weighted_directions = directions * weights[:, None].astype(np.float32)
    negative_gradient = to_nodes @ (weighted_directions * residuals[:, None].astype(np.float32))

    def apply_hessian(step: Floats) -> Floats:
        distances = dot_products(directions, to_points @ step)
        return to_nodes @ (weighted_directions * distances[:, None])

    return Linearization(negative_gradient, apply_hessian)


class IntensityTerm:
    """The squared differences between the fixed image and the warped moving one, which aligns vessels or bones.

    Breathing out removes air and leaves tissue, so the two images differ by a smooth factor on the air fraction. That
    factor is fitted again at each step. Each neighbourhood is weighted by the inverse of its own mean squared
    residual, so that noise, artefacts and disease have little influence.
    """

    def __init__(
        self, fixed: CroppedImage, moving: CroppedImage, region: Bools, grid: Grid, *, cubic: bool = False
    ) -> None:
        """Prepare to compare the voxels [k, j, i] of `fixed` that are true in `region`, for a field on `grid`."""
        self._spline_order = 3 if cubic else 1
        self._spline_coefficients = moving.values
        if cubic:
            self._spline_coefficients = ndimage.spline_filter(moving.values, 3, np.float32, mode="mirror")
        self._grid = grid
        widths = NEIGHBOURHOOD_WIDTH * grid.spacing[0] / grid.spacing[::-1]
        self._blur = []
        for count, width in zip(grid.shape, widths, strict=True):
            self._blur.append(gaussian_matrix(np.arange(count, dtype=float), count, width))
        voxels, gradients, median_squared_gradient = _sample_voxels(fixed, region)
        self._fixed_values = fixed.values.take(voxels)

        # An edge is blurred differently in each phase, so its residual grows with its gradient even when it is
        # aligned. The residuals and the gradients are therefore scaled down at steep edges.
        squared_gradients = dot_products(gradients, gradients)
        self._edge_scales = 1 / np.sqrt(1 + squared_gradients / (EDGE_THRESHOLD * median_squared_gradient))
        self._gradients = gradients * self._edge_scales[:, None]

        voxel_indices = np.stack(np.unravel_index(voxels, fixed.grid.shape)[::-1], axis=1)
        points = fixed.grid.to_world(voxel_indices.astype(float))
        self._interpolation = linear_weights(grid, points)
        # These two give positions in the moving image as (3, n) indices in the order k, j, i, as SciPy takes them.
        self._unmoved_indices = moving.grid.indices(points).T[::-1].astype(np.float32)
        self._mm_to_indices = np.linalg.inv(moving.grid.to_world.matrix)[::-1].astype(np.float32)

        self._structure_tensors = self._sum_outer_products_at_nodes(self._gradients)
        self._local_counts = self._local_sums(np.ones_like(self._fixed_values))
        self._local_squared_values = self._local_sums((self._edge_scales * self._fixed_values) ** 2)

    def linearize(self, vectors: Floats) -> Linearization:
        """Return the gradient and the Hessian at the (nodes, 3) vectors of the field."""
        residuals = self._residuals(vectors)
        local_variances = self._local_sums(residuals**2) / self._local_counts + MIN_NOISE**2
        weights = VOXEL_WEIGHT / local_variances[:, None]

        # The derivative of a residual is the gradient of the moving image at the moved point. Where the images
        # match, that equals J⁻ᵀ times the gradient of the fixed image, which is computed only once.
        matrices = _inverse_transposed_jacobians(vectors, self._grid)
        hessian_blocks = matrices @ (self._structure_tensors * weights[..., None]) @ matrices.swapaxes(1, 2)
        sums_at_nodes = self._interpolation.T @ (self._gradients * residuals[:, None])
        negative_gradient = np.einsum("nij,nj->ni", matrices, weights * sums_at_nodes)
        return Linearization(negative_gradient, blockwise_product(hessian_blocks))

    def _residuals(self, vectors: Floats) -> Floats:
        """Return the (n,) scaled differences of the images. They are 0 for voxels that leave the moving image."""
        indices = self._unmoved_indices + self._mm_to_indices @ (self._interpolation @ vectors).T
        shape = np.array(self._spline_coefficients.shape, np.float32)[:, None]
        inside = ((indices > -0.5) & (indices < shape - 0.5)).all(axis=0)
        moving_values = ndimage.map_coordinates(
            self._spline_coefficients, indices, order=self._spline_order, mode="mirror", prefilter=False
        )
        residuals = (self._fixed_values - moving_values) * inside

        # Remove the change of density: fit residual ≈ factor · fixed air by least squares around each node.
        factors = self._local_sums(residuals * self._fixed_values * self._edge_scales**2) / self._local_squared_values
        residuals -= self._fixed_values * (self._interpolation @ factors)
        residuals *= inside * self._edge_scales
        return residuals

    def _sum_outer_products_at_nodes(self, gradients: Floats) -> Floats:
        """Return the (nodes, 3, 3) sums of g gᵀ over the (n, 3) gradients g, with the interpolation weights.

        These blocks form a lumped Hessian, which ignores the coupling of neighbouring nodes. It is an upper bound of
        the exact Hessian, and applying it needs no pass over the voxels.
        """
        rows, columns = np.triu_indices(3)
        upper_triangles = self._interpolation.T @ (gradients[:, rows] * gradients[:, columns])
        position_in_triangle = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])
        return upper_triangles[:, position_in_triangle]

    def _local_sums(self, values: Floats) -> Floats:
        """Return the (nodes,) Gaussian-weighted sums of the (n,) values of the voxels. A small offset avoids 0."""
        sums_at_nodes = (self._interpolation.T @ values).reshape(self._grid.shape)
        return apply_along_axes(sums_at_nodes, self._blur).ravel() + np.float32(1e-6)


def _sample_voxels(image: CroppedImage, region: Bools) -> tuple[Ints, Floats, float]:
    """Return the (n,) flat indices of the voxels to compare, and their (n, 3) gradients per mm.

    The third result is the median squared gradient of all the voxels of the region that have a gradient.

    If there are too many voxels, those that are steepest among their neighbours are kept. They are spread over the
    whole region, whereas the steepest voxels of all lie on the surface of the lungs and on the largest vessels.
    """
    derivatives = np.gradient(image.values, *image.grid.spacing.tolist(), axis=(2, 1, 0))
    squared_gradients = derivatives[0] ** 2 + derivatives[1] ** 2 + derivatives[2] ** 2
    voxels = np.flatnonzero(region & (squared_gradients > 0))
    squares = squared_gradients.take(voxels)
    median = float(np.median(squares)) if len(voxels) else 1.0
    if len(voxels) > MAX_VOXEL_SAMPLES:
        local_means = ndimage.uniform_filter(squared_gradients, STEEPNESS_WIDTH).take(voxels)
        by_steepness = np.argpartition(local_means / squares, MAX_VOXEL_SAMPLES)
        voxels = np.sort(voxels[by_steepness[:MAX_VOXEL_SAMPLES]])
    along_axes = np.stack([derivative.take(voxels) for derivative in derivatives], axis=1)
    directions = image.grid.to_world.matrix / image.grid.spacing
    return voxels, along_axes @ directions.T.astype(np.float32), median


def _inverse_transposed_jacobians(vectors: Floats, grid: Grid) -> Floats:
    """Return the (nodes, 3, 3) matrices J⁻ᵀ, where J is the Jacobian of x + u(x).

    Normals and image gradients transform by these matrices. `vectors` is u at the (nodes, 3) nodes of a grid whose
    axes are the LPS axes.
    """
    derivatives = np.gradient(vectors.reshape(*grid.shape, 3), *grid.spacing.tolist(), axis=(2, 1, 0))
    identity = np.eye(3, dtype=np.float32)
    column_x, column_y, column_z = (derivatives[axis].reshape(-1, 3) + identity[axis] for axis in range(3))
    # J⁻ᵀ is the matrix of cofactors divided by the determinant.
    cofactor_columns = [np.cross(column_y, column_z), np.cross(column_z, column_x), np.cross(column_x, column_y)]
    cofactors = np.stack(cofactor_columns, axis=2)
    determinants = dot_products(column_x, cofactors[..., 0])
    return cofactors / np.maximum(determinants, MIN_DETERMINANT)[:, None, None]
