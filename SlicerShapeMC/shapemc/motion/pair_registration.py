"""Deformable registration of two phases of one patient's breath.

The result is the displacement field u on a regular grid of nodes that minimizes

    E(u) = surface term + landmark term + intensity term + rigidity / 2 · ∫ (|Δu|² + |∇u|² / L²) dx.

The surface term is a symmetric point-to-plane distance. It ignores motion along the surface, so the lungs may slide
along the chest wall. The landmark term is the distance between corresponding points. The intensity term compares the
air fractions of the two CTs. These terms are in `registration_terms`, and each is left out if its data are missing.
The last term is a curvature regularizer plus a weak diffusion regularizer.
docs/benchmarks.md gives the measured accuracy.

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

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage
from scipy.sparse.linalg import LinearOperator, cg

from shapemc.arrays import Floats
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import apply_along_axes, linear_weights
from shapemc.motion.phases import LandmarkPairs, Phase
from shapemc.motion.registration_terms import CostTerm, IntensityTerm, LandmarkTerm, Linearization, SurfaceTerm
from shapemc.progress import Progress, no_progress
from shapemc.registration.matching import ClosestPointMatcher, OrientedPoints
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
    ResolutionLevel(node_spacing=14, samples=1500, outlier_distance=2, rigidity=1, voxel_size=4, steps=5),
    ResolutionLevel(node_spacing=10, samples=1500, outlier_distance=1.5, rigidity=1, voxel_size=2.5, steps=4),
    ResolutionLevel(node_spacing=7, samples=1500, outlier_distance=1, rigidity=1, voxel_size=1, steps=5, cubic=True),
)
SURROUNDINGS_LEVELS = (
    ResolutionLevel(node_spacing=30, samples=400, outlier_distance=8, rigidity=10, voxel_size=8, steps=5),
    ResolutionLevel(node_spacing=20, samples=400, outlier_distance=3, rigidity=3, voxel_size=5, steps=4),
    ResolutionLevel(node_spacing=14, samples=400, outlier_distance=2, rigidity=1, voxel_size=3, steps=3),
)
GRID_MARGIN = 25.0  # mm of grid around the lungs
LUNG_MARGIN = 5.0  # mm around the lungs in which the air fraction is compared too, and the tissue image is not
GAP_NORMAL_SCALE = 3.0  # mm, the weight of normals in the matching of `surface_gap`

# The motion of whole slabs of slices.
MAX_SLAB_NODE_SPACING = 14  # mm; the levels up to this spacing allow it
SLAB_REFINEMENT = 2  # they have this many times more nodes along z, if the slices are thin enough
SLAB_WIDTH = 50.0  # mm, the scale within a slice below which a slab is stiff
SLAB_DIFFUSION_LENGTH = 80.0  # mm; the larger it is, the more freely a slab moves against its neighbours

# The solver.
DIFFUSION_LENGTH = 120.0  # mm, the L of the regularizer; its diffusion part dominates at scales above L
MAX_CG_ITERATIONS = 10  # of the conjugate gradient method in one Gauss-Newton step
CG_TOLERANCE = 0.05  # the relative residual; a rough solution is enough, because the next step linearizes again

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
        if allows_slabs and level.node_spacing / SLAB_REFINEMENT >= _slice_spacing(fixed):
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
            _surface_term(fixed, moving, level, grid),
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


def _slice_spacing(phase: Phase) -> float:
    """Return the extent of a voxel of the CT along z, in mm. Nodes that are closer than this show nothing more."""
    assert phase.air is not None
    return float(np.abs(phase.air.scan.to_world.matrix[2]).max())


def _refined_along_z(grid: Grid) -> Grid:
    size_i, size_j, size_k = grid.size
    size = (size_i, size_j, SLAB_REFINEMENT * (size_k - 1) + 1)
    return grid.subgrid(np.zeros(3), size, step=np.array([1, 1, 1 / SLAB_REFINEMENT]))


def _constant_field(translation: Floats) -> DisplacementField:
    single_node = Grid.around(np.zeros((1, 3)), spacing=1, margin=0)
    return DisplacementField(translation.reshape(1, 1, 1, 3), single_node)


def _cost_terms(
    fixed: Phase, moving: Phase | None, landmarks: LandmarkPairs | None, level: ResolutionLevel, grid: Grid
) -> list[CostTerm]:
    """Return the data terms of one level, for a field on `grid`."""
    terms: list[CostTerm] = []
    if landmarks is not None:
        terms.append(LandmarkTerm(landmarks, grid))
    if moving is None:
        return terms
    terms.append(_surface_term(fixed, moving, level, grid))
    if level.voxel_size > 0 and fixed.air is not None and moving.air is not None:
        fixed_air = fixed.air.downsample(level.voxel_size)
        moving_air = moving.air.downsample(level.voxel_size)
        near_lungs = fixed.distances_to_lungs(fixed_air.grid) < LUNG_MARGIN
        terms.append(IntensityTerm(fixed_air, moving_air, near_lungs, grid, cubic=level.cubic))
    return terms


def _surface_term(fixed: Phase, moving: Phase, level: ResolutionLevel, grid: Grid) -> SurfaceTerm:
    fixed_samples = fixed.samples.subsampled(level.samples)
    moving_samples = moving.samples.subsampled(level.samples)
    return SurfaceTerm(fixed_samples, moving_samples, grid, level.outlier_distance)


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
