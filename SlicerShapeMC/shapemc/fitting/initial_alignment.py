"""The first fit of a model to a case in any pose, and the refusal of a case that is something else.

A poor fit alone proves nothing, as a diseased organ fits poorly too. But what is left of that organ still fits far
better than its mirror images do, whereas a stranger's fit about as well. Misses are in the scene's units.
"""

from typing import NamedTuple

import numpy as np

from shapemc.errors import InputError
from shapemc.fitting.solver import FitProblem, FitState
from shapemc.geometry.affine import Affine
from shapemc.imaging.surfaces import StructureSurface
from shapemc.registration.affine import find_affine, find_orientation, is_mirrored
from shapemc.registration.surface_samples import SurfaceSamples, Template

_SIZES = (0.4, 2.0)  # of the mean's size
_GOOD, _POOR = 0.3, 0.42  # mean misses
_SYMMETRIC, _WORST = 0.25, 0.6  # median misses
_OTHER_SIDE = 0.8  # a mirror image's median miss, over the case's
_STRANGER = (0, 50), (1.1, 1.35)  # the same by the coefficients' squared length, which a mere fault leaves small
_WHOLE = 0.05  # the most of a whole case's surface that lies on the scan's border
_MIRRORS = [Affine(np.diag(1 - 2 * axis), np.zeros(3)) for axis in np.eye(3)]  # the first exchanges left and right


class _Trial(NamedTuple):
    median: float
    mean: float
    estimate: FitState


def initial_alignment(scene: FitProblem) -> FitState:
    """A stiff estimate, or an InputError if the case is not what the model describes."""
    model, target = scene.model, scene.target
    meshes = model.domain.meshes(model.mean)
    template = Template(tuple(meshes)).samples
    growth = target.size / template.size
    if model.align != "similarity" and not _SIZES[0] * (0.5 if target.on_border.any() else 1) < growth < _SIZES[1]:
        raise _unlike(f"it is {growth:.2g} times as wide as the model's mean")

    def tried(view: FitProblem, turn: Affine) -> _Trial:
        estimate = view.approach(find_affine(template, view.target.rotated(turn.inverse())).then(turn)(model.mean))
        misses = np.r_[view.contacts(estimate.mesh, 500).misses / view.unit, np.inf]
        return _Trial(float(np.median(misses)), float(np.minimum(misses, 1.5).mean()), estimate)

    def mirrored(case: SurfaceSamples, mirror: Affine) -> float:
        return tried(FitProblem(model, case.subsampled(4000).rotated(mirror)), Affine.identity()).median

    best, upright = tried(scene, Affine.identity()), target
    if best.mean < _GOOD:
        return best.estimate
    turn, sideways = find_orientation(template, target), None
    if is_mirrored(turn):
        sideways = turn.inverse()
    elif not np.allclose(turn.matrix, np.eye(3)) and (turned := tried(scene, turn)).median < best.median:
        best, upright = turned, target.rotated(turn.inverse())

    is_poor = best.mean > _POOR and target.on_border.mean() < _WHOLE  # a diseased fragment may have no features left
    stranger = np.interp(np.sum(best.estimate.coefficients**2), *_STRANGER)
    for number, mirror in enumerate(_MIRRORS if is_poor else _MIRRORS[:1]):
        misfit = mirrored(target, sideways) if sideways and not number else mirrored(upright, mirror)
        is_other_side = not number and misfit < min(_OTHER_SIDE * best.median, _WORST)
        if not (is_other_side or (is_poor and misfit < stranger * best.median)):
            continue
        # The mirror image of a symmetric organ, such as a vertebra, says nothing.
        mean = SurfaceSamples.from_surfaces(
            [StructureSurface(mesh, np.zeros(len(mesh.points), bool)) for mesh in meshes], 4000
        )
        if mirrored(mean, mirror) > min(misfit, _SYMMETRIC):
            raise _unlike(
                "its mirror image fits far better, so it is probably from the other side of the body"
                if is_other_side
                else "it fits poorly, and no better than its mirror image, so it is another organ or only a part of one"
            )
    if best.median > _WORST:
        raise _unlike(f"half of its surface stays over {best.median * scene.unit:.2g} mm from the best fit")
    return best.estimate


def _unlike(cause: str) -> InputError:
    return InputError(f"This shape is far outside the model: {cause}. Check the organ, the side and the units.")
