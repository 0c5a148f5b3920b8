"""Deformable registration of two phases of one patient's breath.

The result is the displacement field u on a regular grid of nodes that minimizes

    E(u) = surface term + landmark term + intensity term + rigidity / 2 · ∫ (|Δu|² + |∇u|² / L²) dx.

The surface term is a symmetric point-to-plane distance. It ignores motion along the surface, so the lungs may slide
along the chest wall. The landmark term is the distance between corresponding points. The intensity term compares the
air fractions of the two CTs. A term is left out if its data are missing. The last term is a curvature regularizer
plus a weak diffusion regularizer. docs/motion.md gives the measured accuracy.

The steps are:

1. Start from a translation (`_initial_translation`).
2. For each resolution level, from coarse to fine (`register_pair`):
   a. Resample the field on the grid of the level.
   b. Take a fixed number of Gauss-Newton steps (`_minimize`). Each step linearizes every cost term and solves the
      normal equations by preconditioned conjugate gradients.
   c. Smooth the field wherever it folds.

The fixed phase is the one on which the field is defined. The field moves its points onto the moving phase.
Points and vectors are in LPS mm. The solver works in single precision, for speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import fft, ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, blockwise_product, gaussian_blur, linear_weights
from shapemc.motion.phases import AirImage, LandmarkPairs, Phase
from shapemc.progress import Progress, no_progress
from shapemc.registration.matching import ClosestPointMatcher, OrientedPoints, pseudo_huber_weights
from shapemc.registration.surface_samples import SurfaceSamples


@dataclass(frozen=True)
class ResolutionLevel:
    """The settings of one level of the coarse-to-fine schedule.

    Attributes:
        node_spacing: the distance between the nodes of the field, in mm.
        samples: the number of samples on the surface of each lung.
        outlier_distance: a distance between the surfaces above this one costs linearly, not quadratically, in mm.
        rigidity: the weight of the regularizer, relative to the squared error of one landmark.
        voxel_size: the size of voxel at which the CTs are compared, in mm. None leaves the CTs out.
        steps: the number of Gauss-Newton steps.
    """

    node_spacing: float
    samples: int
    outlier_distance: float
    rigidity: float
    voxel_size: float | None
    steps: int


# All the settings below were set by trial, on simulated breaths (see benchmarks/motion_simulation.py) and on the
# automatic keypoints of the COPD pairs. The last level is used only if there are two CTs.
LEVELS = (
    ResolutionLevel(node_spacing=30, samples=400, outlier_distance=8, rigidity=100, voxel_size=None, steps=6),
    ResolutionLevel(node_spacing=20, samples=800, outlier_distance=4, rigidity=10, voxel_size=None, steps=4),
    ResolutionLevel(node_spacing=20, samples=800, outlier_distance=3, rigidity=3, voxel_size=6, steps=8),
    ResolutionLevel(node_spacing=14, samples=1500, outlier_distance=2, rigidity=1, voxel_size=4, steps=8),
    ResolutionLevel(node_spacing=10, samples=1500, outlier_distance=1.5, rigidity=1, voxel_size=2.5, steps=8),
    ResolutionLevel(node_spacing=7, samples=1500, outlier_distance=1, rigidity=1, voxel_size=1.5, steps=6),
)
GRID_MARGIN = 25.0  # mm of grid around the lungs

# The solver.
DIFFUSION_LENGTH = 120.0  # mm, the L of the regularizer; its diffusion part dominates at scales above L
MAX_CG_ITERATIONS = 20  # of the conjugate gradient method in one Gauss-Newton step
CG_TOLERANCE = 0.05  # the relative residual; a rough solution is enough, because the next step linearizes again
MIN_DETERMINANT = 0.2  # a floor on the Jacobian determinant, which keeps a nearly folded node from dominating

# The surface term and the landmark term.
SURFACE_WEIGHT = 500  # the whole surface counts as much as this number of landmarks
NORMAL_SCALE_FACTOR = 3  # the weight of normals in closest-point matching, in outlier distances
LANDMARK_OUTLIER_DISTANCE = 3.0  # mm; a larger error costs linearly, because the pair may be a mismatch
GAP_NORMAL_SCALE = 3.0  # mm, the weight of normals in the matching of `surface_gap`

# The intensity term.
VOXEL_WEIGHT = 1 / 12  # the weight of a voxel relative to a landmark; the errors of neighbouring voxels are correlated
REFERENCE_VOXEL_VOLUME = 8  # mm³; the errors of larger voxels are less correlated, so they get more weight
MAX_VOXEL_SAMPLES = 150_000  # above this number, only the voxels with the steepest gradients are used
NEIGHBOURHOOD_WIDTH = 1.7  # nodes, the standard deviation of the Gaussian that averages density and residuals
MIN_NOISE = 0.003  # a floor on the local standard deviation of the residuals, as an air fraction


def register_pair(
    fixed: Phase, moving: Phase | None, landmarks: LandmarkPairs | None = None, progress: Progress = no_progress
) -> DisplacementField:
    """Return the field that moves the lungs of `fixed` onto those of `moving`. It does not fold.

    `landmarks` are (n, 3) points in the fixed phase and their (n, 3) partners in the moving phase. If they are given,
    `moving` may be None. Only the lungs determine the field. Outside them it continues smoothly.
    """
    stage = "Registering the phases"
    field = _initial_translation(fixed, moving, landmarks)
    has_two_cts = moving is not None and fixed.air is not None and moving.air is not None
    levels = LEVELS if has_two_cts else LEVELS[:-1]
    for done, level in enumerate(levels):
        progress(stage, done, len(levels))
        grid = Grid.around(fixed.samples.points, level.node_spacing, GRID_MARGIN)
        terms = _cost_terms(fixed, moving, landmarks, level, grid)
        field = DisplacementField.from_map(field, grid)
        field = _minimize(field, terms, level).without_folds()
    progress(stage, len(levels), len(levels))
    return field


def surface_gap(fixed: SurfaceSamples, moving: SurfaceSamples, moved_points: Floats) -> float:
    """Return the mean point-to-plane distance in mm from the moved fixed surface to the moving surface.

    `moved_points` are the (n, 3) positions of the samples of `fixed` after the motion. Samples on the border of
    either scan do not count. The result is infinite if no sample counts.
    """
    matcher = ClosestPointMatcher(moving, GAP_NORMAL_SCALE, exact=True)
    matches = matcher.forward(OrientedPoints(moved_points, fixed.normals, fixed.structures))
    valid = matches.is_observed & ~fixed.on_border
    if not valid.any():
        return np.inf
    distances = np.abs(matches.gaps(matches.target_normals))
    return float(distances[valid].mean())


def _initial_translation(fixed: Phase, moving: Phase | None, landmarks: LandmarkPairs | None) -> DisplacementField:
    """Return a constant field: the median motion of the landmarks, or else the motion of the lungs' centre."""
    translation = np.zeros(3)
    if landmarks is not None:
        fixed_points, moving_points = landmarks
        translation = np.median(moving_points - fixed_points, axis=0)
    elif moving is not None and not fixed.is_cut_off and not moving.is_cut_off:
        # The centre of a lung that the scan cuts off says nothing about its position.
        translation = moving.samples.points.mean(axis=0) - fixed.samples.points.mean(axis=0)
    single_node = Grid.around(np.zeros((1, 3)), spacing=1, margin=0)
    return DisplacementField(translation.reshape(1, 1, 1, 3), single_node)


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


def _cost_terms(
    fixed: Phase, moving: Phase | None, landmarks: LandmarkPairs | None, level: ResolutionLevel, grid: Grid
) -> list[CostTerm]:
    """Return the data terms of one level, for a field on `grid`."""
    terms: list[CostTerm] = []
    if landmarks is not None:
        terms.append(LandmarkTerm(landmarks, grid))
    if moving is None:
        return terms
    fixed_samples = fixed.samples.subsampled(level.samples)
    moving_samples = moving.samples.subsampled(level.samples)
    terms.append(SurfaceTerm(fixed_samples, moving_samples, grid, level.outlier_distance))
    if level.voxel_size is not None and fixed.air is not None and moving.air is not None:
        fixed_air = fixed.air.downsample(level.voxel_size)
        moving_air = moving.air.downsample(level.voxel_size)
        terms.append(IntensityTerm(fixed_air, moving_air, grid))
    return terms


def _minimize(field: DisplacementField, terms: Sequence[CostTerm], level: ResolutionLevel) -> DisplacementField:
    """Return the field after the Gauss-Newton steps of one level."""
    basis = CosineBasis(field.grid, level.rigidity)
    vectors = field.vectors.reshape(-1, 3).astype(np.float32)
    coefficients = basis.to_coefficients(vectors)
    for _ in range(level.steps):
        linearizations = [term.linearize(vectors) for term in terms]
        coefficients += _gauss_newton_step(linearizations, basis, coefficients)
        vectors = basis.to_vectors(coefficients)
    return DisplacementField(vectors.reshape(*field.grid.shape, 3), field.grid)


class CosineBasis:
    """The orthonormal discrete cosine transform of a field, in which the regularizer is diagonal.

    The cosines are the eigenvectors of the finite-difference Laplacian with Neumann boundaries. Along an axis of n
    nodes that are h mm apart, cosine k has the eigenvalue (2 / h · sin(π k / 2n))². The eigenvalue λ of a product of
    three cosines is the sum over the axes.

    Attributes:
        regularizer: (3 · nodes,) the diagonal of the regularizer's Hessian, which is
            rigidity · cell volume · λ (λ + 1 / L²).
    """

    def __init__(self, grid: Grid, rigidity: float) -> None:
        self._shape = grid.shape
        # The grids are small, so multiplying by the matrices of the transform is quick.
        self._forward = [fft.dct(np.eye(count, dtype=np.float32), norm="ortho", axis=0) for count in grid.shape]
        self._inverse = [matrix.T for matrix in self._forward]

        wavenumbers = []
        for count, spacing in zip(grid.shape, grid.spacing[::-1], strict=True):
            wavenumbers.append(2 / spacing * np.sin(np.pi / 2 * np.arange(count) / count))
        eigenvalues = sum(wavenumber**2 for wavenumber in np.ix_(*wavenumbers))
        diagonal = rigidity * grid.voxel_volume * eigenvalues * (eigenvalues + DIFFUSION_LENGTH**-2)
        self.regularizer = np.tile(np.ravel(diagonal), 3).astype(np.float32)

    def to_coefficients(self, vectors: Floats) -> Floats:
        """Return the (3 · nodes,) coefficients of (nodes, 3) vectors."""
        components = vectors.T.reshape(3, *self._shape)
        return apply_along_axes(components, self._forward).ravel()

    def to_vectors(self, coefficients: Floats) -> Floats:
        """Return the (nodes, 3) vectors of (3 · nodes,) coefficients, as a contiguous array."""
        components = apply_along_axes(coefficients.reshape(3, *self._shape), self._inverse)
        return components.reshape(3, -1).T.copy()


def _gauss_newton_step(linearizations: list[Linearization], basis: CosineBasis, coefficients: Floats) -> Floats:
    """Return the (3 · nodes,) change of the cosine coefficients c that minimizes the linearized cost.

    With the Hessian H and the gradient g of the data terms, and the regularizer R, the step s solves
    (H + R) s = −g − R c.
    """

    def apply_data_hessian(vectors: Floats) -> Floats:
        product = linearizations[0].apply_hessian(vectors)
        for linearization in linearizations[1:]:
            product = product + linearization.apply_hessian(vectors)
        return product

    def apply_system(step: Floats) -> Floats:
        data_part = basis.to_coefficients(apply_data_hessian(basis.to_vectors(step)))
        return data_part + basis.regularizer * step

    # The preconditioner replaces H by a multiple of the identity: its mean response to a constant field.
    constant_field = np.ones_like(linearizations[0].negative_gradient)
    mean_response = np.abs(apply_data_hessian(constant_field)).mean() + 1e-12
    approximate_diagonal = basis.regularizer + mean_response

    shape = (coefficients.size, coefficients.size)
    system = LinearOperator(shape, apply_system, dtype=np.float32)
    preconditioner = LinearOperator(shape, lambda residual: residual / approximate_diagonal, dtype=np.float32)
    negative_gradient = np.sum([linearization.negative_gradient for linearization in linearizations], axis=0)
    right_hand_side = basis.to_coefficients(negative_gradient) - basis.regularizer * coefficients
    step, _ = cg(system, right_hand_side, M=preconditioner, rtol=CG_TOLERANCE, maxiter=MAX_CG_ITERATIONS)
    return step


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
    """The squared differences between the fixed air fraction and the warped moving one, which aligns the vessels.

    Breathing out removes air and leaves tissue, so the two images differ by a smooth factor on the air fraction. That
    factor is fitted again at each step. Each neighbourhood is weighted by the inverse of its own mean squared
    residual, so that noise, artefacts and disease have little influence.
    """

    def __init__(self, fixed: AirImage, moving: AirImage, grid: Grid) -> None:
        self._moving = moving
        self._grid = grid
        voxels, gradients = _sample_voxels(fixed)
        self._fixed_air = fixed.fraction.take(voxels)
        self._voxel_weight = VOXEL_WEIGHT * max(fixed.scan.voxel_volume / REFERENCE_VOXEL_VOLUME, 1) ** 0.5

        # An edge is blurred differently in each phase, so its residual grows with its gradient even when it is
        # aligned. The residuals and the gradients are therefore scaled down at steep edges.
        squared_gradients = dot_products(gradients, gradients)
        self._edge_scales = 1 / np.sqrt(1 + squared_gradients / (np.median(squared_gradients) + 1e-12))
        self._gradients = gradients * self._edge_scales[:, None]

        voxel_indices = np.stack(np.unravel_index(voxels, fixed.grid.shape)[::-1], axis=1)
        points = fixed.grid.to_world(voxel_indices.astype(float))
        self._interpolation = linear_weights(grid, points)
        # These two give positions in the moving image as (3, n) indices in the order k, j, i, as SciPy takes them.
        self._unmoved_indices = moving.grid.indices(points).T[::-1].astype(np.float32)
        self._mm_to_indices = np.linalg.inv(moving.grid.to_world.matrix)[::-1].astype(np.float32)

        self._structure_tensors = self._sum_outer_products_at_nodes(self._gradients)
        self._local_counts = self._local_sums(np.ones_like(self._fixed_air))
        self._local_squared_air = self._local_sums((self._edge_scales * self._fixed_air) ** 2)

    def linearize(self, vectors: Floats) -> Linearization:
        """Return the gradient and the Hessian at the (nodes, 3) vectors of the field."""
        residuals = self._residuals(vectors)
        local_variances = self._local_sums(residuals**2) / self._local_counts + MIN_NOISE**2
        weights = self._voxel_weight / local_variances[:, None]

        # The derivative of a residual is the gradient of the moving image at the moved point. Where the images
        # match, that equals J⁻ᵀ times the gradient of the fixed image, which is computed only once.
        matrices = _inverse_transposed_jacobians(vectors, self._grid)
        hessian_blocks = matrices @ (self._structure_tensors * weights[..., None]) @ matrices.swapaxes(1, 2)
        sums_at_nodes = self._interpolation.T @ (self._gradients * residuals[:, None])
        negative_gradient = np.einsum("nij,nj->ni", matrices, weights * sums_at_nodes)
        return Linearization(negative_gradient, blockwise_product(hessian_blocks))

    def _residuals(self, vectors: Floats) -> Floats:
        """Return the (n,) scaled differences of air fraction. They are 0 for voxels that leave the moving image."""
        indices = self._unmoved_indices + self._mm_to_indices @ (self._interpolation @ vectors).T
        shape = np.array(self._moving.grid.shape, np.float32)[:, None]
        inside = ((indices > -0.5) & (indices < shape - 0.5)).all(axis=0)
        moving_air = ndimage.map_coordinates(self._moving.fraction, indices, order=1, mode="nearest")
        residuals = (self._fixed_air - moving_air) * inside

        # Remove the change of density: fit residual ≈ factor · fixed air by least squares around each node.
        factors = self._local_sums(residuals * self._fixed_air * self._edge_scales**2) / self._local_squared_air
        residuals -= self._fixed_air * (self._interpolation @ factors)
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
        return gaussian_blur(sums_at_nodes, NEIGHBOURHOOD_WIDTH).ravel() + np.float32(1e-6)


def _sample_voxels(image: AirImage) -> tuple[Ints, Floats]:
    """Return the (n,) flat indices of the voxels to compare, and the (n, 3) gradients of the air fraction per mm."""
    voxels = np.flatnonzero(image.near_lungs)
    per_voxel = [np.gradient(image.fraction, axis=axis).take(voxels) for axis in (2, 1, 0)]
    gradients = np.stack(per_voxel, axis=1) @ np.linalg.inv(image.grid.to_world.matrix).astype(np.float32)
    if len(voxels) <= MAX_VOXEL_SAMPLES:
        return voxels, gradients
    by_steepness = np.argpartition(-dot_products(gradients, gradients), MAX_VOXEL_SAMPLES)
    steepest = np.sort(by_steepness[:MAX_VOXEL_SAMPLES])
    return voxels[steepest], gradients[steepest]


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
