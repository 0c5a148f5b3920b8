"""Any model, made ready for the search for faults."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapemc.arrays import Floats
from shapemc.fitting.solver import POINTS
from shapemc.geometry.closest_points import closest_barycentric_weights, closest_points
from shapemc.geometry.mesh import join_meshes
from shapemc.models.density_learning import DENSITY_MODES
from shapemc.models.domain import Domain, Structure
from shapemc.models.local.learner import MAX_MODES, learn_local
from shapemc.models.model import Model
from shapemc.models.pca import model_from_factor
from shapemc.models.pose import remove_poses
from shapemc.registration.atlas import remesh_evenly

_ENOUGH_MODES = 100
_STAND_INS = 20
_TEMPER = 0.2


@dataclass(frozen=True, eq=False)
class Resampling:
    """Carries (points, ...) values to `domain`, which has about `POINTS` points a structure."""

    domain: Domain
    blend: sparse.csr_array | None = None

    @classmethod
    def of(cls, shape: Floats, domain: Domain) -> "Resampling":
        old = domain.meshes(shape)
        if 0.7 < len(shape) / POINTS / len(old) < 1.6 or not join_meshes(old).is_closed:
            return cls(domain)
        new, blocks = remesh_evenly(old, POINTS).meshes, []
        for source, mesh in zip(old, new, strict=True):
            places, faces = closest_points(source, mesh.points)
            shares = closest_barycentric_weights(places, source.corners[faces])
            entries = shares.ravel(), source.faces[faces].ravel(), np.arange(0, shares.size + 1, 3)
            blocks.append(sparse.csr_array(entries, shape=(POINTS, len(source.points)), dtype=np.float32))
        structures = tuple(Structure("", POINTS * i, POINTS * (i + 1)) for i in range(len(new)))
        return cls(Domain(join_meshes(new).faces, structures=structures), sparse.block_diag(blocks, format="csr"))

    def __call__(self, values: Floats) -> Floats:
        return values if self.blend is None else self.blend @ values


def working_model(model: Model) -> Model:
    """A supple model on about `POINTS` points a structure, whose first coefficients are the given model's.

    Resampled modes are no longer orthonormal, which fitting does not need.
    """
    model, resampling = widened(model), Resampling.of(model.mean, model.domain)
    basis = resampling(model.basis.reshape(len(model.mean), -1)).reshape(-1, model.rank)
    return single_precision(replace(model, mean=resampling(model.mean), basis=basis, domain=resampling.domain))


def single_precision(model: Model) -> Model:
    """The model with modes that are twice as quick to fit."""
    return replace(model, basis=model.basis.astype(np.float32, copy=False))


def tempered(model: Model) -> Model:
    """The model with its later modes strengthened, for predicting: few cases overrate the leading ones."""
    pivot = model.variances[:DENSITY_MODES][-1]
    return replace(model, variances=model.variances * np.maximum(pivot / model.variances, 1) ** _TEMPER)


def widened(model: Model) -> Model:
    """The model, followed by local modes if it has few: otherwise all that it cannot express would look faulty."""
    if model.rank >= _ENOUGH_MODES:
        return model
    cases = model.sample(_STAND_INS) if model.scores is None else model.instance(model.scores[:_STAND_INS])
    local = learn_local(cases, model.domain, MAX_MODES)
    factor = local.basis * local.deviations
    remove_poses(np.linalg.qr(model.basis)[0].reshape(*model.mean.shape, -1), factor)
    if np.sum(factor**2) < 1e-6 * local.variances.sum():  # its modes already span everything
        return model
    more = model_from_factor(model.mean, factor, model.domain, MAX_MODES)
    basis, variances = np.hstack([model.basis, more.basis]), np.r_[model.variances, more.variances]
    return replace(
        model, basis=basis, variances=variances, scores=np.c_[model.coefficients(cases), more.coefficients(cases)]
    )
