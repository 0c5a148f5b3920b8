"""Statistical shape and motion models from very few cases. Lengths are millimetres, in LPS coordinates.

Example:
    >>> model = shapemc.build("scans", "my_model", structure="right-lung", points=300).model
    >>> result = shapemc.fit(model, "ct.nii.gz")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# Each public name, and the module that defines it.
# A module is imported when one of its names is first used, so that `import shapemc` takes no time.
_PUBLIC_NAMES = {
    "Affine": "geometry.affine",
    "Build": "workflows.build",
    "Cancelled": "errors",
    "Cohort": "models.cohort",
    "Correction": "workflows.correct",
    "Domain": "models.domain",
    "EditedCase": "workflows.edit",
    "Editor": "fitting.editing",
    "Evaluation": "analysis.evaluation",
    "Fit": "workflows.fit",
    "Grid": "geometry.grid",
    "InputError": "errors",
    "Mesh": "geometry.mesh",
    "Model": "models.model",
    "NextSlice": "fitting.next_slice",
    "Quality": "cases.quality",
    "Study": "workflows.compare",
    "TransferredLandmarks": "workflows.transfer",
    "ascend": "fitting.editing",
    "build": "workflows.build",
    "check_outputs": "io.output_checks",
    "compare": "workflows.compare",
    "correct": "workflows.correct",
    "correspond": "workflows.build",
    "describe": "workflows.describe",
    "edit": "fitting.editing",
    "edit_case": "workflows.edit",
    "evaluate": "workflows.evaluate",
    "evaluation_folder": "cases.evaluation_files",
    "export": "workflows.export",
    "find_cases": "cases.sources",
    "fit": "workflows.fit",
    "implausibility": "fitting.editing",
    "is_build_folder": "cases.build_folder",
    "learn": "models.learn",
    "load": "io.models",
    "load_evaluation": "workflows.evaluate",
    "parameterize": "workflows.steps",
    "partition": "workflows.steps",
    "propagate": "workflows.steps",
    "read_image": "io.images",
    "read_mesh": "io.meshes",
    "read_points": "io.points",
    "sample": "workflows.export",
    "segment_lungs": "workflows.segment",
    "shape_in_correspondence": "workflows.fit",
    "transfer_landmarks": "workflows.transfer",
    "with_density": "models.density_learning",
    "write_image": "io.images",
    "write_points": "io.points",
}
__all__ = [*_PUBLIC_NAMES, "motion"]

if TYPE_CHECKING:
    from shapemc import motion as motion
    from shapemc.analysis.evaluation import Evaluation as Evaluation
    from shapemc.cases.build_folder import is_build_folder as is_build_folder
    from shapemc.cases.evaluation_files import evaluation_folder as evaluation_folder
    from shapemc.cases.quality import Quality as Quality
    from shapemc.cases.sources import find_cases as find_cases
    from shapemc.errors import Cancelled as Cancelled
    from shapemc.errors import InputError as InputError
    from shapemc.fitting.editing import Editor as Editor
    from shapemc.fitting.editing import ascend as ascend
    from shapemc.fitting.editing import edit as edit
    from shapemc.fitting.editing import implausibility as implausibility
    from shapemc.fitting.next_slice import NextSlice as NextSlice
    from shapemc.geometry.affine import Affine as Affine
    from shapemc.geometry.grid import Grid as Grid
    from shapemc.geometry.mesh import Mesh as Mesh
    from shapemc.io.images import read_image as read_image
    from shapemc.io.images import write_image as write_image
    from shapemc.io.meshes import read_mesh as read_mesh
    from shapemc.io.models import load as load
    from shapemc.io.output_checks import check_outputs as check_outputs
    from shapemc.io.points import read_points as read_points
    from shapemc.io.points import write_points as write_points
    from shapemc.models.cohort import Cohort as Cohort
    from shapemc.models.density_learning import with_density as with_density
    from shapemc.models.domain import Domain as Domain
    from shapemc.models.learn import learn as learn
    from shapemc.models.model import Model as Model
    from shapemc.workflows.build import Build as Build
    from shapemc.workflows.build import build as build
    from shapemc.workflows.build import correspond as correspond
    from shapemc.workflows.compare import Study as Study
    from shapemc.workflows.compare import compare as compare
    from shapemc.workflows.correct import Correction as Correction
    from shapemc.workflows.correct import correct as correct
    from shapemc.workflows.describe import describe as describe
    from shapemc.workflows.edit import EditedCase as EditedCase
    from shapemc.workflows.edit import edit_case as edit_case
    from shapemc.workflows.evaluate import evaluate as evaluate
    from shapemc.workflows.evaluate import load_evaluation as load_evaluation
    from shapemc.workflows.export import export as export
    from shapemc.workflows.export import sample as sample
    from shapemc.workflows.fit import Fit as Fit
    from shapemc.workflows.fit import fit as fit
    from shapemc.workflows.fit import shape_in_correspondence as shape_in_correspondence
    from shapemc.workflows.segment import segment_lungs as segment_lungs
    from shapemc.workflows.steps import parameterize as parameterize
    from shapemc.workflows.steps import partition as partition
    from shapemc.workflows.steps import propagate as propagate
    from shapemc.workflows.transfer import TransferredLandmarks as TransferredLandmarks
    from shapemc.workflows.transfer import transfer_landmarks as transfer_landmarks


def __getattr__(name: str) -> Any:
    if name == "motion":
        return import_module("shapemc.motion")
    if name not in _PUBLIC_NAMES:
        raise AttributeError(f"module 'shapemc' has no attribute {name!r}")
    module = import_module(f"shapemc.{_PUBLIC_NAMES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted(__all__)
