"""The first fit of a model to a case in any pose, and the refusal of a case that is something else."""

import numpy as np

from shapemc.errors import InputError
from shapemc.geometry.alignment import Affine
from shapemc.geometry.spaces import MIRROR
from shapemc.imaging.fitting.estimate import Estimate
from shapemc.imaging.fitting.surface import Scene
from shapemc.imaging.registration.pose import find_affine, find_turn, is_mirrored
from shapemc.imaging.registration.template import Template

_SIZES = (0.4, 2.0)  # of the mean's size
_WORST_MISFIT = 0.6  # units
_MIRROR_GAIN = 0.8


def arrive(scene: Scene) -> Estimate:
    """A stiff estimate, or an InputError if the case is not what the model describes."""
    model, target = scene.model, scene.target
    template = Template(tuple(model.domain.meshes(model.mean))).samples
    growth = target.size / template.size
    if model.align != "similarity" and not _SIZES[0] * (0.5 if target.cut.any() else 1) < growth < _SIZES[1]:
        raise _unlike(f"it is {growth:.2g} times as wide as the model's mean")

    def tried(view: Scene, turn: Affine) -> tuple[float, Estimate]:
        placed = find_affine(template, view.target.turned(turn.inverse())).then(turn)(model.mean)
        estimate = view.approach(placed)
        return view.misfit(estimate), estimate

    upright, turn = Affine.identity(), find_turn(template, target)
    turns = [upright] if is_mirrored(turn) or np.allclose(turn.matrix, upright.matrix) else [upright, turn]
    misfit, estimate = min((tried(scene, turn) for turn in turns), key=lambda result: result[0])
    mirror = Scene(model, target.thinned(4000).turned(MIRROR))
    mirrored = tried(mirror, turn.then(MIRROR) if is_mirrored(turn) else upright)[0]
    if mirrored < min(_MIRROR_GAIN * misfit, _WORST_MISFIT):
        raise _unlike("its mirror image fits far better, so it is probably from the other side of the body")
    if misfit > _WORST_MISFIT:
        raise _unlike(f"half of its surface stays over {misfit * scene.unit:.2g} mm from the best fit")
    return estimate


def _unlike(cause: str) -> InputError:
    return InputError(f"This shape is far outside the model: {cause}. Check the organ, the side and the units.")
