"""Any model, made ready for the search for faults."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from shapemc.geometry.closest import closest_in_triangles, closest_points
from shapemc.geometry.mesh import joined
from shapemc.imaging.atlas import evenly
from shapemc.imaging.fitting.surface import POINTS
from shapemc.models.domain import Domain, Structure
from shapemc.models.factor import model_from_factor
from shapemc.models.local.learner import MOST_MODES, learn_local
from shapemc.models.model import Model
from shapemc.models.pose import remove

_ENOUGH_MODES = 100
_STAND_INS = 20


def working_model(model: Model) -> Model:
    """A model that starts with the same coefficients, on about `POINTS` points a structure, and supple enough."""
    if not 0.7 < len(model.mean) / POINTS / max(len(model.domain.structures), 1) < 1.6:
        model = _resampled(model)
    return single_precision(widened(model))


def single_precision(model: Model) -> Model:
    """The model with modes that are twice as quick to fit."""
    return replace(model, basis=model.basis.astype(np.float32, copy=False))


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


def _resampled(model: Model) -> Model:
    """The modes interpolated to a new mesh of the mean. They are no longer orthonormal, which fitting does not need."""
    old = model.domain.meshes(model.mean)
    new, blocks = evenly(old, POINTS).meshes, []
    for source, mesh in zip(old, new, strict=True):
        places, faces = closest_points(source, mesh.points)
        shares = closest_in_triangles(places, source.corners[faces])
        entries = shares.ravel(), source.faces[faces].ravel(), np.arange(0, shares.size + 1, 3)
        blocks.append(sparse.csr_array(entries, shape=(POINTS, len(source.points))))
    blend = sparse.block_diag(blocks, format="csr").astype(model.basis.dtype)
    structures = tuple(Structure("", POINTS * i, POINTS * (i + 1)) for i in range(len(new)))
    basis = (blend @ model.basis.reshape(len(model.mean), -1)).reshape(-1, model.rank)
    return replace(model, mean=blend @ model.mean, basis=basis, domain=Domain(joined(new).faces, structures=structures))
