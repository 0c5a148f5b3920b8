"""Any model, made ready for the search for faults."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapemc.arrays import Floats
from shapemc.geometry.closest import closest_in_triangles, closest_points
from shapemc.geometry.mesh import joined
from shapemc.imaging.atlas import evenly
from shapemc.imaging.fitting.surface import POINTS
from shapemc.models.density_learning import MODES
from shapemc.models.domain import Domain, Structure
from shapemc.models.factor import model_from_factor
from shapemc.models.local.learner import learn_local
from shapemc.models.local.modes import MOST_MODES
from shapemc.models.model import Model
from shapemc.models.pose import remove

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
        if 0.7 < len(shape) / POINTS / len(old) < 1.6 or not joined(old).is_closed:
            return cls(domain)
        new, blocks = evenly(old, POINTS).meshes, []
        for source, mesh in zip(old, new, strict=True):
            places, faces = closest_points(source, mesh.points)
            shares = closest_in_triangles(places, source.corners[faces])
            entries = shares.ravel(), source.faces[faces].ravel(), np.arange(0, shares.size + 1, 3)
            blocks.append(sparse.csr_array(entries, shape=(POINTS, len(source.points)), dtype=np.float32))
        structures = tuple(Structure("", POINTS * i, POINTS * (i + 1)) for i in range(len(new)))
        return cls(Domain(joined(new).faces, structures=structures), sparse.block_diag(blocks, format="csr"))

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
    pivot = model.variances[:MODES][-1]
    return replace(model, variances=model.variances * np.maximum(pivot / model.variances, 1) ** _TEMPER)


def widened(model: Model) -> Model:
    """The model, followed by local modes if it has few: otherwise all that it cannot express would look faulty."""
    if model.rank >= _ENOUGH_MODES:
        return model
    cases = model.sample(_STAND_INS) if model.scores is None else model.instance(model.scores[:_STAND_INS])
    local = learn_local(cases, model.domain, MOST_MODES)
    factor = local.basis * local.deviations
    remove(np.linalg.qr(model.basis)[0].reshape(*model.mean.shape, -1), factor)
    if np.sum(factor**2) < 1e-6 * local.variances.sum():  # its modes already span everything
        return model
    more = model_from_factor(model.mean, factor, model.domain, MOST_MODES)
    basis, variances = np.hstack([model.basis, more.basis]), np.r_[model.variances, more.variances]
    return replace(
        model, basis=basis, variances=variances, scores=np.c_[model.coefficients(cases), more.coefficients(cases)]
    )
