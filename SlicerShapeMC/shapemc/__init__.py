"""Statistical shape and motion models from very few cases. Lengths are millimetres, in LPS."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Each public name and its module, which is imported on first use.
_HOMES = {
    "Build": "workflows.build",
    "Cancelled": "errors",
    "Cohort": "models.cohort",
    "Correction": "workflows.correction",
    "Editor": "models.editing",
    "Evaluation": "models.evaluation",
    "Fit": "workflows.fit",
    "InputError": "errors",
    "Mesh": "geometry.mesh",
    "Model": "models.model",
    "ascend": "models.plausibility",
    "build": "workflows.build",
    "correct": "workflows.correct",
    "correspond": "workflows.build",
    "edit": "models.editing",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "fit": "workflows.fit",
    "implausibility": "models.plausibility",
    "learn": "models.learn",
    "load": "io.models",
    "load_evaluation": "workflows.evaluation_folder",
    "parameterize": "workflows.steps",
    "partition": "workflows.steps",
    "propagate": "workflows.steps",
    "sample": "workflows.sample",
    "segment_lungs": "workflows.segmenting",
    "with_density": "models.density_learning",
}
__all__ = [*_HOMES, "motion"]

if TYPE_CHECKING:
    from shapemc import motion as motion
    from shapemc.errors import Cancelled as Cancelled
    from shapemc.errors import InputError as InputError
    from shapemc.geometry.mesh import Mesh as Mesh
    from shapemc.io.models import load as load
    from shapemc.models.cohort import Cohort as Cohort
    from shapemc.models.density_learning import with_density as with_density
    from shapemc.models.editing import Editor as Editor
    from shapemc.models.editing import edit as edit
    from shapemc.models.evaluation import Evaluation as Evaluation
    from shapemc.models.learn import learn as learn
    from shapemc.models.model import Model as Model
    from shapemc.models.plausibility import ascend as ascend
    from shapemc.models.plausibility import implausibility as implausibility
    from shapemc.workflows.build import Build as Build
    from shapemc.workflows.build import build as build
    from shapemc.workflows.build import correspond as correspond
    from shapemc.workflows.correct import correct as correct
    from shapemc.workflows.correction import Correction as Correction
    from shapemc.workflows.evaluate import evaluate as evaluate
    from shapemc.workflows.evaluation_folder import load_evaluation as load_evaluation
    from shapemc.workflows.export import export as export
    from shapemc.workflows.fit import Fit as Fit
    from shapemc.workflows.fit import fit as fit
    from shapemc.workflows.sample import sample as sample
    from shapemc.workflows.segmenting import segment_lungs as segment_lungs
    from shapemc.workflows.steps import parameterize as parameterize
    from shapemc.workflows.steps import partition as partition
    from shapemc.workflows.steps import propagate as propagate


def __getattr__(name: str) -> Any:
    if name == "motion":
        return import_module("shapemc.motion")
    if name not in _HOMES:
        raise AttributeError(f"module 'shapemc' has no attribute {name!r}")
    return getattr(import_module(f"shapemc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
