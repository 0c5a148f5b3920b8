"""The mean and the modes of a motion model as displacement fields, in the atlas or in a patient.

A motion model stores vectors only at the nodes inside the lungs of the atlas. `MotionModes` extends them to a whole
grid, so that they can be interpolated anywhere. `AtlasFrame` relates the atlas to one patient. It maps points between
the two, and it reorients vectors by the Jacobian of that map. Building uses it to bring each patient's motion into the
atlas, and prediction uses it to bring the model to a new patient.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.deformation import AtlasToCase, PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid, Lattice
from shapemc.geometry.interpolation import extrapolate, gaussian_blur, linear_weights
from shapemc.models.conditioning import Posterior
from shapemc.models.model import Model

# The settings below were set by trial during development.
DEFAULT_ERROR = 1.0  # mm, the standard deviation of a measured coordinate
DEGREES_OF_FREEDOM = 5  # of Student's t; this many measured values weigh as much as the population
EXTRAPOLATION_MARGIN = 6  # nodes around the points of the model; the extrapolated fields have levelled off by then
FIELDS_PER_BATCH = 8  # fields that are extrapolated together; so few stay in the processor's cache
FRAME_SPACING = 8.0  # mm between the nodes at which the deformation of the atlas is sampled
FRAME_MARGIN = 4 * FRAME_SPACING  # mm of those nodes around the lungs

# The standard deviation in mm of the Gaussian that smooths the deformation of the atlas before it is differentiated.
# The Jacobian of the unsmoothed deformation follows the bumps of the surface, and predicts worse
# (docs/methods/motion.md).
JACOBIAN_SMOOTHING = 50.0


class PointMotion(NamedTuple):
    """A Gaussian distribution of the displacements of n points. It is a `MotionModes` whose points need no grid."""

    mean: Floats  # (n, 3) mm
    modes: Floats  # (k, n, 3) mm
    noise: float  # mm²


@dataclass(frozen=True, eq=False, repr=False)
class MotionModes:
    """A Gaussian distribution of displacement fields: mean + coefficients @ modes, for standard normal coefficients.

    Attributes:
        mean: (nodes, 3) the mean displacement at each node of the grid, in LPS mm.
        modes: (k, nodes, 3) the change of the displacement for one standard deviation of each coefficient, in mm.
        noise: the variance of each coordinate that the modes leave out, in mm².
        grid: the grid of the nodes.
    """

    mean: Floats
    modes: Floats
    noise: float
    grid: Grid

    def __repr__(self) -> str:
        return f"MotionModes({self.rank} modes on {self.grid.size} nodes)"

    @classmethod
    def from_model(cls, model: Model) -> "MotionModes":
        """Return the mean and the modes of a motion model in the atlas, extrapolated smoothly outside the lungs."""
        positions = model.domain.positions
        lattice = None if positions is None else Lattice.from_positions(positions)
        if lattice is None or lattice.indices.shape != model.mean.shape:
            raise InputError(
                "The model's vectors do not lie on a grid. Build it from pairs of inhale and exhale scans."
            )
        grid, nodes_in_lungs = lattice.bounding_grid(EXTRAPOLATION_MARGIN)
        node_count = int(np.prod(grid.size))

        # The mean is the first of these fields, and the modes follow it.
        scaled_modes = (model.basis * model.deviations).T
        fields_in_lungs = np.vstack([model.mean.ravel(), scaled_modes]).reshape(model.rank + 1, -1, 3)
        fields = np.empty((model.rank + 1, node_count, 3), np.float32)
        for start in range(0, len(fields), FIELDS_PER_BATCH):
            batch = slice(start, start + FIELDS_PER_BATCH)
            components = np.concatenate(fields_in_lungs[batch].swapaxes(1, 2))  # (3 · fields, points)
            extrapolated = extrapolate(components, nodes_in_lungs, grid.shape)
            fields[batch] = extrapolated.reshape(-1, 3, node_count).swapaxes(1, 2)
        return cls(mean=fields[0], modes=fields[1:], noise=model.noise, grid=grid)

    @property
    def rank(self) -> int:
        """The number of modes."""
        return len(self.modes)

    def field(self, coefficients: Floats, fraction: float = 1.0) -> DisplacementField:
        """Return that fraction of the motion for the coefficients of the first modes. The field does not fold."""
        # Trailing zeros are dropped, so that a slider on the first modes does not pay for all the others.
        weights = np.trim_zeros(coefficients, "b").astype(np.float32)
        vectors = self.mean + np.tensordot(weights, self.modes[: len(weights)], 1)
        vectors = vectors * np.float32(fraction)
        return DisplacementField(vectors.reshape(*self.grid.shape, 3), self.grid).without_folds()

    def mean_field(self, fraction: float = 1.0) -> DisplacementField:
        """Return that fraction of the mean motion. The field does not fold."""
        return self.field(np.zeros(0), fraction)

    def at(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the (n, 3) mean and the (k, n, 3) modes, interpolated linearly at (n, 3) points."""
        interpolation = linear_weights(self.grid, points)
        modes = np.empty((self.rank, len(points), 3), np.float32)
        for index, mode in enumerate(self.modes):
            modes[index] = interpolation @ mode
        return interpolation @ self.mean, modes

    def covariances(self, points: Floats) -> Floats:
        """Return the (n, 3, 3) covariances in mm² of the displacements at (n, 3) points."""
        _, modes = self.at(points)
        factors = modes.transpose(1, 2, 0).astype(float)
        return factors @ factors.swapaxes(1, 2) + self.noise * np.eye(3)

    def with_coefficient_distribution(
        self, mean: Floats, covariance_root: Floats, variance_scale: float = 1.0
    ) -> "MotionModes":
        """Return the distribution of fields when the coefficients follow another Gaussian distribution.

        That distribution has the (k,) `mean` and the covariance R Rᵀ, where R is the (k, m) `covariance_root`. The
        result has m modes. All its variance, the noise included, is multiplied by `variance_scale`.
        """
        weights = np.vstack([mean, np.sqrt(variance_scale) * covariance_root.T], dtype=np.float32)
        fields = np.tensordot(weights, self.modes, 1)
        return MotionModes(self.mean + fields[0], fields[1:], variance_scale * self.noise, self.grid)


def patient_variance_scale(posterior: Posterior) -> float:
    """Return the factor, at least 1, by which surprising measurements raise all the variance of one patient.

    Some patients differ more from the population than others do, and they do so all over the lungs. Student's t
    distribution describes this. Measurements that the model expected never reduce the variance by this factor.
    """
    return max(posterior.student_t_scale(DEGREES_OF_FREEDOM), 1.0)


@dataclass(frozen=True, eq=False)
class AtlasFrame:
    """The invertible map from the atlas to one patient: first `affine`, and then the field `deformation`."""

    affine: Affine
    deformation: DisplacementField

    @classmethod
    def from_registration(cls, registration: AtlasToCase, atlas_points: Floats) -> "AtlasFrame":
        """Return the frame of a surface registration, sampled around the (n, 3) points of the atlas's surfaces."""
        grid = Grid.around(registration.affine(atlas_points), FRAME_SPACING, FRAME_MARGIN)
        nonlinear_part = AtlasToCase(Affine.identity(), registration.steps)
        deformation = DisplacementField.from_map(nonlinear_part, grid).without_folds()
        return cls(registration.affine, deformation)

    def to_case(self, atlas_points: Floats) -> Floats:
        """Return the (n, 3) positions in the patient of (n, 3) points of the atlas."""
        return self.deformation(self.affine(atlas_points))

    def to_atlas(self, case_points: Floats) -> Floats:
        """Return the (n, 3) positions in the atlas of (n, 3) points of the patient."""
        return self.affine.inverse()(self.deformation.inverse_points(case_points))

    def jacobians(self, atlas_points: Floats) -> Floats:
        """Return the (n, 3, 3) smoothed Jacobians, which take vectors at (n, 3) points of the atlas to the patient."""
        components = np.moveaxis(self.deformation.vectors, -1, 0)  # [component, k, j, i]
        smoothed = gaussian_blur(components, JACOBIAN_SMOOTHING / FRAME_SPACING)
        derivatives = [np.gradient(smoothed, FRAME_SPACING, axis=axis) for axis in (3, 2, 1)]  # by x, y and z
        gradients_at_nodes = np.stack(derivatives, axis=1).reshape(9, -1).T
        interpolation = linear_weights(self.deformation.grid, self.affine(atlas_points))
        gradients = (interpolation @ gradients_at_nodes).reshape(-1, 3, 3)
        return (np.eye(3) + gradients) @ self.affine.matrix

    def motion_in_atlas(self, motion: PointMap, atlas_points: Floats) -> Floats:
        """Return the (n, 3) displacements of the patient's `motion` at (n, 3) points of the atlas, reoriented to it."""
        case_points = self.to_case(atlas_points)
        displacements = motion(case_points) - case_points
        return np.linalg.solve(self.jacobians(atlas_points), displacements[..., None])[..., 0]
