"""Deformable registration of two phases of one patient's breath.

The result is the displacement field u on a regular grid of nodes that minimizes

    E(u) = surface term + landmark term + intensity term + rigidity / 2 · ∫ (|Δu|² + |∇u|² / L²) dx.

The surface term is a symmetric point-to-plane distance. It ignores motion along the surface, so the lungs may slide
along the chest wall. The landmark term is the distance between corresponding points. The intensity term compares the
air fractions of the two CTs. A term is left out if its data are missing. The last term is a curvature regularizer
plus a weak diffusion regularizer. docs/motion-registration.md gives the measured accuracy.

A scanner takes one slab of slices after another, while the heart beats and the patient breathes irregularly. The motion
between two CTs therefore changes abruptly along z, most of all in a 4D CT. The regularizer of the finer levels allows
such changes if they extend over much of a slice (`CosineBasis`).

The steps are:

1. Start from a translation (`_initial_translation`).
2. For each resolution level, from coarse to fine (`register_pair`):
   a. Resample the field on the grid of the level.
   b. Take a fixed number of Gauss-Newton steps (`_minimize`). Each step linearizes every cost term and solves the
      normal equations by preconditioned conjugate gradients.
   c. Smooth the field wherever it folds.

The lungs slide along the chest wall, so their field says little about the ribs and the spine. `with_surroundings`
therefore registers the body around the lungs in the same way, by its tissue image, and joins the two fields.

The fixed phase is the one on which the field is defined. The field moves its points onto the moving phase.
Points and vectors are in LPS mm. The solver works in single precision, for speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import fft, ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Bools, Floats, Ints, dot_products, lengths, unit_vectors
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, blockwise_product, gaussian_matrix, linear_weights
from shapemc.motion.phases import CroppedImage, LandmarkPairs, Phase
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
        voxel_size: the size of voxel at which the CTs are compared, in mm, unless they have larger ones. With 0 they
            are left out.
        steps: the number of Gauss-Newton steps.
        cubic: whether the moving CT is interpolated by a cubic B-spline. Linear interpolation is quicker, but it blurs
            the image by an amount that depends on the position within a voxel, which biases the finest level.
    """

    node_spacing: float
    samples: int
    outlier_distance: float
    rigidity: float
    voxel_size: float
    steps: int
    cubic: bool = False


# All the settings below were set by trial, on simulated breaths (see benchmarks/motion_registration.py) and on the
# automatic keypoints of the COPD pairs. The last level is used only if there are two CTs.
LEVELS = (
    ResolutionLevel(node_spacing=30, samples=400, outlier_distance=8, rigidity=100, voxel_size=0, steps=6),
    ResolutionLevel(node_spacing=20, samples=800, outlier_distance=4, rigidity=10, voxel_size=0, steps=4),
    ResolutionLevel(node_spacing=20, samples=800, outlier_distance=3, rigidity=3, voxel_size=6, steps=8),
    ResolutionLevel(node_spacing=14, samples=1500, outlier_distance=2, rigidity=1, voxel_size=4, steps=6),
    ResolutionLevel(node_spacing=10, samples=1500, outlier_distance=1.5, rigidity=1, voxel_size=2.5, steps=6),
    ResolutionLevel(node_spacing=7, samples=1500, outlier_distance=1, rigidity=1, voxel_size=1, steps=6, cubic=True),
)
SURROUNDINGS_LEVELS = (
    ResolutionLevel(node_spacing=30, samples=400, outlier_distance=8, rigidity=10, voxel_size=8, steps=5),
    ResolutionLevel(node_spacing=20, samples=400, outlier_distance=3, rigidity=3, voxel_size=5, steps=5),
    ResolutionLevel(node_spacing=14, samples=400, outlier_distance=2, rigidity=1, voxel_size=3, steps=4),
)
GRID_MARGIN = 25.0  # mm of grid around the lungs

# The motion of whole slabs of slices.
MAX_SLAB_NODE_SPACING = 14  # mm; the levels up to this spacing allow it
SLAB_REFINEMENT = 2  # they have this many times more nodes along z
SLAB_WIDTH = 50.0  # mm, the scale within a slice below which a slab is stiff
SLAB_DIFFUSION_LENGTH = 80.0  # mm; the larger it is, the more freely a slab moves against its neighbours

# The solver.
DIFFUSION_LENGTH = 120.0  # mm, the L of the regularizer; its diffusion part dominates at scales above L
MAX_CG_ITERATIONS = 10  # of the conjugate gradient method in one Gauss-Newton step
CG_TOLERANCE = 0.05  # the relative residual; a rough solution is enough, because the next step linearizes again
MIN_DETERMINANT = 0.2  # a floor on the Jacobian determinant, which keeps a nearly folded node from dominating

# The surface term and the landmark term.
SURFACE_WEIGHT = 500  # the whole surface counts as much as this number of landmarks
NORMAL_SCALE_FACTOR = 3  # the weight of normals in closest-point matching, in outlier distances
LANDMARK_OUTLIER_DISTANCE = 3.0  # mm; a larger error costs linearly, because the pair may be a mismatch
GAP_NORMAL_SCALE = 3.0  # mm, the weight of normals in the matching of `surface_gap`

# The intensity term.
LUNG_MARGIN = 5.0  # mm around the lungs in which the air fraction is compared too, and the tissue image is not
VOXEL_WEIGHT = 1 / 8  # the weight of a voxel relative to a landmark; the errors of neighbouring voxels are correlated
MAX_VOXEL_SAMPLES = 150_000  # above this number, only the voxels that are steeper than their neighbours are used
STEEPNESS_WIDTH = 3  # voxels, the width of the cube of those neighbours
EDGE_THRESHOLD = 5  # times the median squared gradient; the residuals of steeper voxels are scaled down
NEIGHBOURHOOD_WIDTH = 0.8  # node spacings, the standard deviation of the Gaussian that averages density and residuals
MIN_NOISE = 0.015  # a floor on the local standard deviation of the residuals, as an air fraction

# The body around the lungs.
UPPER_FRACTION = 0.2  # the upper part of the lungs' surface whose motion starts the registration of the body
MIN_TISSUE_VALUE = 0.1  # lower values of the tissue image are air, and are not compared
CLOSING_RADIUS = 30.0  # mm; a narrower dent in a lung, such as a tumour on the pleura, moves with the lung
TRANSITION = (7.0, 14.0)  # mm from the lungs, between which one field changes into the other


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
        allows_slabs = has_two_cts and level.node_spacing <= MAX_SLAB_NODE_SPACING
        if allows_slabs:
            grid = _refined_along_z(grid)
        terms = _cost_terms(fixed, moving, landmarks, level, grid)
        field = DisplacementField.from_map(field, grid)
        field = _minimize(field, terms, level, allows_slabs).without_folds()
    progress(stage, len(levels), len(levels))
    return field


def with_surroundings(
    lung_field: DisplacementField, fixed: Phase, moving: Phase, landmarks: LandmarkPairs | None = None
) -> DisplacementField:
    """Return the field of `register_pair` with the motion of the body around the lungs. It does not fold.

    In the lungs and at the `landmarks` the field stays as it is. Without two CTs it stays as it is everywhere.
    """
    if fixed.tissue is None or moving.tissue is None:
        return lung_field

    # The ribs repeat, so a start that follows the diaphragm could match each rib with its neighbour. The upper parts
    # of the lungs hardly move against the body, and give a safer start.
    points = fixed.samples.points
    upper_points = points[points[:, 2] > np.quantile(points[:, 2], 1 - UPPER_FRACTION)]
    field = _constant_field(np.median(lung_field(upper_points) - upper_points, axis=0))
    for level in SURROUNDINGS_LEVELS:
        grid = Grid.around(points, level.node_spacing, GRID_MARGIN)
        fixed_tissue = fixed.tissue.downsample(level.voxel_size)
        moving_tissue = moving.tissue.downsample(level.voxel_size)
        in_body = (fixed.distances_to_lungs(fixed_tissue.grid) > LUNG_MARGIN) & (fixed_tissue.values > MIN_TISSUE_VALUE)
        terms: list[CostTerm] = [
            SurfaceTerm(fixed.samples, moving.samples, grid, level),
            IntensityTerm(fixed_tissue, moving_tissue, in_body, grid),
        ]
        field = _minimize(DisplacementField.from_map(field, grid), terms, level).without_folds()

    grid = lung_field.grid
    weights = _lung_weights(fixed, landmarks, grid)[..., None]
    vectors = weights * lung_field.vectors + (1 - weights) * DisplacementField.from_map(field, grid).vectors
    return DisplacementField(vectors, grid).without_folds()


def _lung_weights(fixed: Phase, landmarks: LandmarkPairs | None, grid: Grid) -> Floats:
    """Return the weight [k, j, i] of the lungs' field at each node: 1 in and near the lungs, and 0 far from them."""
    mask_grid = fixed.lung_masks[0].grid
    moves_with_lungs = np.zeros(mask_grid.shape, bool)
    for lung in fixed.lung_masks:
        # This is a morphological closing by a ball.
        dilated = ndimage.distance_transform_edt(~lung.inside, mask_grid.spacing[::-1]) <= CLOSING_RADIUS
        moves_with_lungs |= ndimage.distance_transform_edt(dilated, mask_grid.spacing[::-1]) > CLOSING_RADIUS
    if landmarks is not None:
        indices = np.round(mask_grid.indices(landmarks[0])).astype(int)
        moves_with_lungs.flat[np.ravel_multi_index(tuple(indices.T[::-1]), mask_grid.shape, mode="clip")] = True
    distances = ndimage.distance_transform_edt(~moves_with_lungs, mask_grid.spacing[::-1])
    at_nodes = linear_weights(mask_grid, grid.points().reshape(-1, 3)) @ distances.ravel()
    return np.interp(at_nodes, TRANSITION, (1, 0)).reshape(grid.shape).astype(np.float32)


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
    return _constant_field(translation)


def _refined_along_z(grid: Grid) -> Grid:
    size_i, size_j, size_k = grid.size
    size = (size_i, size_j, SLAB_REFINEMENT * (size_k - 1) + 1)
    return grid.subgrid(np.zeros(3), size, step=np.array([1, 1, 1 / SLAB_REFINEMENT]))


def _constant_field(translation: Floats) -> DisplacementField:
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
    terms.append(SurfaceTerm(fixed.samples, moving.samples, grid, level))
    if level.voxel_size > 0 and fixed.air is not None and moving.air is not None:
        fixed_air = fixed.air.downsample(level.voxel_size)
        moving_air = moving.air.downsample(level.voxel_size)
        near_lungs = fixed.distances_to_lungs(fixed_air.grid) < LUNG_MARGIN
        terms.append(IntensityTerm(fixed_air, moving_air, near_lungs, grid, cubic=level.cubic))
    return terms


def _minimize(
    field: DisplacementField, terms: Sequence[CostTerm], level: ResolutionLevel, allows_slabs: bool = False
) -> DisplacementField:
    """Return the field after the Gauss-Newton steps of one level."""
    basis = CosineBasis(field.grid, level.rigidity, allows_slabs)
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

    With `allows_slabs` the field is the sum of a smooth part and a slab part. The slab part has only a weak diffusion
    regularizer along z, and a strong one within a slice. The prior variances of the two parts add up, and a
    regularizer is the inverse of a variance.

    Attributes:
        regularizer: (3 · nodes,) the diagonal of the regularizer's Hessian. Without slabs it is
            rigidity · cell volume · λ (λ + 1 / L²).
    """

    def __init__(self, grid: Grid, rigidity: float, allows_slabs: bool) -> None:
        self._shape = grid.shape
        # The grids are small, so multiplying by the matrices of the transform is quick.
        self._forward = [fft.dct(np.eye(count, dtype=np.float32), norm="ortho", axis=0) for count in grid.shape]
        self._inverse = [matrix.T for matrix in self._forward]

        wavenumbers = []
        for count, spacing in zip(grid.shape, grid.spacing[::-1], strict=True):
            wavenumbers.append(2 / spacing * np.sin(np.pi / 2 * np.arange(count) / count))
        eigenvalues = sum(wavenumber**2 for wavenumber in np.ix_(*wavenumbers))
        penalties = eigenvalues + DIFFUSION_LENGTH**-2
        if allows_slabs:
            _, along_y, along_x = np.ix_(*wavenumbers)
            slab_penalties = (1 + (along_x**2 + along_y**2) * SLAB_WIDTH**2) ** 3 / SLAB_DIFFUSION_LENGTH**2
            penalties = 1 / (1 / penalties + 1 / slab_penalties)
        diagonal = rigidity * grid.voxel_volume * eigenvalues * penalties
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

    def __init__(self, fixed: SurfaceSamples, moving: SurfaceSamples, grid: Grid, level: ResolutionLevel) -> None:
        fixed = fixed.subsampled(level.samples)
        moving = moving.subsampled(level.samples)
        self._fixed = fixed
        self._grid = grid
        self._outlier_distance = level.outlier_distance
        self._pair_weight = SURFACE_WEIGHT / (len(fixed.points) + len(moving.points))
        self._interpolation = linear_weights(grid, fixed.points)
        self._matcher = ClosestPointMatcher(moving, NORMAL_SCALE_FACTOR * level.outlier_distance)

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
    squared_gradients = sum(derivative**2 for derivative in derivatives)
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
