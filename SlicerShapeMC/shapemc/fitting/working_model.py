"""Changes that prepare any shape model for fitting and for fault detection.

- `extend_with_local_modes` makes a model with few modes flexible enough to follow healthy anatomy.
- `Resampling` brings a model to about 2,000 points a structure, which the settings of fault detection assume.
- `flatten_spectrum` improves the prediction of a part that the scan cut off.
- `to_single_precision` makes a fit twice as fast.

The constants were set by trial, on the development cases of benchmarks/correction.py.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapemc.arrays import Floats
from shapemc.fitting.solver import REFERENCE_POINTS
from shapemc.geometry.closest_points import closest_barycentric_weights, closest_points
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.models.density_learning import DENSITY_MODES
from shapemc.models.domain import Domain, Structure
from shapemc.models.local.learner import MAX_MODES, learn_local
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor
from shapemc.models.pose import remove_poses
from shapemc.registration.atlas import remesh_evenly

MIN_MODES = 100  # a model with fewer modes is extended
MAX_EXTENSION_CASES = 20  # the number of shapes from which the additional modes are learned
MIN_NEW_VARIANCE = 1e-6  # the fraction of the local model's variance below which the additional modes are only rounding

# A model is not resampled if its number of points a structure lies between these multiples of `REFERENCE_POINTS`.
MIN_POINT_RATIO = 0.7
MAX_POINT_RATIO = 1.6

FLATTENING_EXPONENT = 0.2  # 0 would keep the variances, and 1 would make all later variances equal


def fault_detection_model(model: Model) -> Model:
    """Return the model extended and resampled for fault detection. Its leading coefficients keep their meaning.

    Resampled modes are not orthonormal. The solver does not need them to be.
    """
    extended = extend_with_local_modes(model)
    resampling = Resampling.to_reference_points(model.mean, model.domain)
    modes_by_point = extended.basis.reshape(len(extended.mean), -1)
    basis = resampling.apply(modes_by_point).reshape(-1, extended.rank)
    resampled = replace(extended, mean=resampling.apply(extended.mean), basis=basis, domain=resampling.domain)
    return to_single_precision(resampled)


def extend_with_local_modes(model: Model) -> Model:
    """Return the model with local modes appended to its own, if it has fewer than `MIN_MODES`.

    Without them, all healthy anatomy that the model cannot express would look like a fault.
    """
    if model.rank >= MIN_MODES:
        return model
    if model.scores is None:
        shapes = model.sample(MAX_EXTENSION_CASES)
    else:
        shapes = model.instance(model.scores[:MAX_EXTENSION_CASES])
    local = learn_local(shapes, model.domain, MAX_MODES)

    # Keep only the part of the local covariance that is orthogonal to the model's own modes.
    # `remove_poses` projects any orthonormal directions out of the factor, in place.
    factor = local.basis * local.deviations
    own_directions = np.linalg.qr(model.basis).Q.reshape(*model.mean.shape, -1)
    remove_poses(own_directions, factor)
    if np.sum(factor**2) < MIN_NEW_VARIANCE * local.variances.sum():
        return model

    extension = model_from_factor(model.mean, factor, model.domain, MAX_MODES)
    return replace(
        model,
        basis=np.hstack([model.basis, extension.basis]),
        variances=np.concatenate([model.variances, extension.variances]),
        scores=np.hstack([model.coefficients(shapes), extension.coefficients(shapes)]),
    )


def flatten_spectrum(model: Model) -> Model:
    """Return the model with larger variances for its later modes.

    A model of few cases overestimates its leading modes against the later ones. The modes that a kernel density can
    describe keep their variances, so that the density stays valid.
    """
    last_unchanged = model.variances[:DENSITY_MODES][-1]
    gains = np.maximum(last_unchanged / model.variances, 1) ** FLATTENING_EXPONENT
    return replace(model, variances=model.variances * gains)


def to_single_precision(model: Model) -> Model:
    """Return the model with its modes as float32."""
    return replace(model, basis=model.basis.astype(np.float32, copy=False))


@dataclass(frozen=True, eq=False)
class Resampling:
    """A linear interpolation of values from the points of one mesh to the points of another.

    Attributes:
        domain: the faces and the structures of the new mesh.
        weights: the (new points, old points) barycentric weights, or None if the mesh stays as it is.
    """

    domain: Domain
    weights: sparse.csr_array | None = None

    @classmethod
    def to_reference_points(cls, shape: Floats, domain: Domain) -> "Resampling":
        """Return the resampling to `REFERENCE_POINTS` points a structure, evenly spread on the (points, 3) shape.

        A mesh that has about that many points stays as it is. So does an open mesh, which cannot be remeshed.
        """
        old_meshes = domain.meshes(shape)
        point_ratio = len(shape) / REFERENCE_POINTS / len(old_meshes)
        if MIN_POINT_RATIO < point_ratio < MAX_POINT_RATIO or not join_meshes(old_meshes).is_closed:
            return cls(domain)
        new_meshes = remesh_evenly(old_meshes, REFERENCE_POINTS).meshes
        blocks = [_interpolation_matrix(old, new.points) for old, new in zip(old_meshes, new_meshes, strict=True)]
        starts = range(0, REFERENCE_POINTS * len(new_meshes), REFERENCE_POINTS)
        structures = tuple(Structure("", start, start + REFERENCE_POINTS) for start in starts)
        new_domain = Domain(join_meshes(new_meshes).faces, structures=structures)
        return cls(new_domain, sparse.block_diag(blocks, format="csr"))

    def apply(self, values: Floats) -> Floats:
        """Return the (new points, ...) interpolation of (old points, ...) values."""
        return values if self.weights is None else self.weights @ values


def _interpolation_matrix(mesh: Mesh, points: Floats) -> sparse.csr_array:
    """Return the (n, mesh points) weights that interpolate values on the mesh at the closest positions to n points."""
    closest, faces = closest_points(mesh, points)
    barycentric = closest_barycentric_weights(closest, mesh.corners[faces])
    entries = (barycentric.ravel(), mesh.faces[faces].ravel(), np.arange(0, barycentric.size + 1, 3))
    return sparse.csr_array(entries, shape=(len(points), len(mesh.points)), dtype=np.float32)
