"""A physical prior for quiet breathing, which needs nothing but the surfaces of one patient's lungs.

The prior is a Gaussian process of displacement fields from inhale to exhale. The steps are:

1. Its mean is the push of the diaphragm: the lungs rise, most at the base and at the back, and not at all at the apex.
   The ribs fall at the front and move inward at the sides (`driven_motion`).
2. Its variation is smooth, and grows from the apex to the base. It is spanned by the slowest cosines on a box around
   the lungs, with the spectrum of a Matérn covariance (`_variation_basis`).
3. The lungs slide: at the chest wall the tissue moves along the wall, and hardly across it. The mean is turned
   horizontally until it follows the wall, and the variation is conditioned on the same equations.
4. It is scaled to a depth of 1. The depth of a breath is the fraction of the lungs' volume at inhale that leaves them,
   so a breath is its depth times these fields.
"""

from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Bools, Floats, dot_products, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.models.conditioning import Posterior, condition
from shapemc.motion.fields import PointMotion

LEFT, POSTERIOR, SUPERIOR = range(3)  # the indices of the LPS axes

# The settings below were set by trial on the ten quiet breaths of DIR-Lab (benchmarks/quiet_breathing.py).
# Distances are in units of the lungs' height. Displacements are in units of the limit that the rise approaches far
# below the lungs. The back of the diaphragm rises by 0.6 of these units.
# The standard deviations are such that the 95% ellipsoids hold about 85% of the landmarks of the worst patient.
RISE_DISTANCE = 1.0  # below the level at which the rise starts, it has reached 63% of its limit
RISE_EXPONENT = 1.6  # near that level, the rise grows with this power of the distance
FRONT_ONSET = 0.15  # the rise starts at the apex for the back of the lungs, and this far below it for their front
FRONT_RISE = 0.3  # the rise at the front of the lungs, as a fraction of that at the back
FRONT_FALL = 0.06  # the motion of the front ribs towards the feet
LATERAL_NARROWING = 0.24  # the motion of the outermost side of each lung towards the midline, before the sliding
TURNING_DEVIATIONS = np.array([0.12, 0.12, 0.0])  # how freely the mean gives way to the wall, along the three LPS axes
DEVIATIONS = np.array([0.11, 0.2, 0.2])  # the standard deviations of the variation at the base, along those axes
APEX_DEVIATION = 0.33  # as a fraction of those at the base
CORRELATION_LENGTH = 0.5
NOISE_DEVIATION = 0.03  # of the motion that the modes leave out
WALL_DEVIATION = 0.03  # the standard deviation of the motion across the chest wall, if the whole wall moves as one
WALL_COSINE = 0.6  # on the chest wall, a normal and the direction away from the middle have at least this cosine

# These only set the resolution.
COSINES_PER_AXIS = 6
BASIS_SIZE = 40  # the slowest products of three cosines; each gives one mode for each axis
BOX_MARGIN = 0.15  # around the lungs, as a fraction of their extent
MODE_COUNT = 80  # the strongest modes after the conditioning


@dataclass(frozen=True, eq=False)
class ChestBox:
    """The extent of the lungs along the LPS axes, in mm.

    Attributes:
        low: (3,) the lowest coordinates.
        high: (3,) the highest coordinates. The superior one is that of the apex.
        height: the distance from the apex down to the mean level of the diaphragm.
    """

    low: Floats
    high: Floats
    height: float

    @classmethod
    def around(cls, lungs: Mesh) -> "ChestBox":
        """Return the box of the lungs' surfaces."""
        high = lungs.points.max(axis=0)
        downward_areas = np.maximum(-lungs.face_vectors[:, SUPERIOR], 0)
        diaphragm_level = np.average(lungs.face_centres[:, SUPERIOR], weights=downward_areas)
        return cls(lungs.points.min(axis=0), high, float(high[SUPERIOR] - diaphragm_level))

    def fractions(self, points: Floats) -> Floats:
        """Return the (n, 3) coordinates of points that run from 0 to 1 across the lungs."""
        return (points - self.low) / (self.high - self.low)

    def below_apex(self, points: Floats) -> Floats:
        """Return the (n,) distances below the apex, which are 0 at and above it and 1 at the diaphragm."""
        return np.maximum(self.high[SUPERIOR] - points[:, SUPERIOR], 0) / self.height


@dataclass(frozen=True, eq=False)
class QuietBreathing:
    """The prior of one patient, in mm for a depth of 1.

    Attributes:
        box: the extent of the patient's lungs.
        scale: the mm of one unit of displacement. It is negative for the motion from exhale to inhale.
        turning: (BASIS_SIZE, 3) the weights of the basis functions that turn the mean along the chest wall.
        mode_weights: (MODE_COUNT, BASIS_SIZE, 3) their weights in each mode.
    """

    box: ChestBox
    scale: float
    turning: Floats
    mode_weights: Floats

    @classmethod
    def for_lungs(cls, lungs: Mesh, sign: int = 1) -> "QuietBreathing":
        """Return the prior for the surfaces of one or both lungs. `sign` is 1 at inhale, and -1 at exhale."""
        box = ChestBox.around(lungs)
        driven = driven_motion(box, lungs.points)
        basis = _variation_basis(box, lungs.points)
        wall = on_chest_wall(lungs)
        normals = lungs.point_normals[wall]
        weights = np.sqrt(lungs.point_areas[wall] / lungs.point_areas[wall].sum()) / WALL_DEVIATION

        def condition_on_sliding(deviations: Floats) -> Posterior:
            """Return the coefficients of each basis function along each axis, given that normal · motion is near 0."""
            design = np.einsum("nb,na,n->nba", basis[wall], normals * deviations, weights)
            return condition(design.reshape(len(normals), -1), -weights * dot_products(normals, driven[wall]))

        turning = condition_on_sliding(TURNING_DEVIATIONS).mean.reshape(BASIS_SIZE, 3) * TURNING_DEVIATIONS
        all_modes = condition_on_sliding(DEVIATIONS).covariance_root().reshape(-1, BASIS_SIZE, 3) * DEVIATIONS
        surface_modes = (basis @ all_modes).reshape(len(all_modes), -1)
        _, eigenvectors = np.linalg.eigh(surface_modes @ surface_modes.T)
        strongest = eigenvectors[:, ::-1][:, :MODE_COUNT]
        mode_weights = np.tensordot(strongest.T, all_modes, 1)

        volume_lost = -np.sum(volume_gradient(lungs) * (driven + basis @ turning))
        return cls(box, float(sign * lungs.volume / volume_lost), turning, mode_weights)

    def at(self, points: Floats) -> PointMotion:
        """Return the distribution of the displacements of (n, 3) points."""
        basis = _variation_basis(self.box, points)
        mean = self.scale * (driven_motion(self.box, points) + basis @ self.turning)
        modes = basis @ (self.scale * self.mode_weights).astype(np.float32)
        return PointMotion(mean.astype(np.float32), modes, (self.scale * NOISE_DEVIATION) ** 2)


def volume_gradient(mesh: Mesh) -> Floats:
    """Return the (points, 3) derivatives of a closed mesh's volume by its points, in mm².

    Each is a third of the area vectors of the point's triangles.
    """
    return mesh.sum_at_points(mesh.face_vectors) / 3


def on_chest_wall(lungs: Mesh) -> Bools:
    """Return which points of the lungs' surfaces face away from the middle of the chest, and so touch the ribs."""
    box = ChestBox.around(lungs)
    middle = (box.low + box.high) / 2
    middle[SUPERIOR] = box.high[SUPERIOR] - box.height
    outward = lungs.points - middle
    outward[:, SUPERIOR] = np.maximum(outward[:, SUPERIOR], 0)  # so that the diaphragm does not count
    return dot_products(lungs.point_normals, outward) > WALL_COSINE * lengths(outward)


def driven_motion(box: ChestBox, points: Floats) -> Floats:
    """Return the (n, 3) displacements that the diaphragm and the ribs give (n, 3) points, before the sliding."""
    left, posterior, _ = box.fractions(points).clip(0, 1).T
    below_onset = np.maximum(box.below_apex(points) - FRONT_ONSET * (1 - posterior), 0)
    growth = 1 - np.exp(-((below_onset / RISE_DISTANCE) ** RISE_EXPONENT))
    rise = growth * (FRONT_RISE + (1 - FRONT_RISE) * posterior) - FRONT_FALL * (1 - posterior)
    towards_left = LATERAL_NARROWING * (1 - 2 * left) ** 3  # The cube keeps this motion near the ribs.
    return np.column_stack([towards_left, np.zeros(len(points)), rise])


def _variation_basis(box: ChestBox, points: Floats) -> Floats:
    """Return the (n, BASIS_SIZE) basis functions at (n, 3) points. Their squares sum to about 1 at the diaphragm."""
    box_size = (1 + 2 * BOX_MARGIN) * (box.high - box.low)
    all_orders = np.indices((COSINES_PER_AXIS,) * 3).reshape(3, -1).T
    wavenumbers = lengths(np.pi * all_orders / box_size) * CORRELATION_LENGTH * box.height
    slowest = np.argsort(wavenumbers, kind="stable")[:BASIS_SIZE]
    orders = all_orders[slowest]

    # This is the spectrum of a Matérn covariance of order 3/2. Each cosine stands for two frequencies, +k and −k.
    spectrum = (3 + wavenumbers[slowest] ** 2) ** -3
    multiplicities = 2.0 ** np.count_nonzero(orders, axis=1)
    powers = spectrum * multiplicities
    amplitudes = np.sqrt(powers / powers.sum() * multiplicities)

    positions = ((box.fractions(points) + BOX_MARGIN) / (1 + 2 * BOX_MARGIN)).clip(0, 1)
    cosines = np.cos(np.pi * positions[..., None] * np.arange(COSINES_PER_AXIS))
    cosines = cosines.astype(np.float32)
    products = cosines[:, 0, orders[:, 0]] * cosines[:, 1, orders[:, 1]] * cosines[:, 2, orders[:, 2]]
    growth = APEX_DEVIATION + (1 - APEX_DEVIATION) * np.tanh(box.below_apex(points)) / np.tanh(1)
    return (products * amplitudes * growth[:, None]).astype(np.float32, order="C")
