"""A new patient's motion, from a model, one scan and whatever was measured."""

from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from shapemc.blas import one_blas_thread
from shapemc.errors import InputError, blaming
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.spaces import Space
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG
from shapemc.imaging.motion.evidence import ERROR, Evidence, conditioned, dome_of
from shapemc.imaging.motion.frame import Frame
from shapemc.imaging.motion.modes import Modes
from shapemc.imaging.motion.pair import Phase
from shapemc.imaging.registration.placement import register
from shapemc.imaging.registration.pose import find_turn, is_mirrored
from shapemc.imaging.registration.target import Target
from shapemc.imaging.registration.template import Template
from shapemc.io.models import load
from shapemc.io.point_pairs import read_point_pairs
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.workflows.motion.checks import check_landmarks
from shapemc.workflows.motion.cohort import SPACING, checked_spacing
from shapemc.workflows.motion.phases import read_phase
from shapemc.workflows.motion.prediction import PhaseName, Prediction
from shapemc.workflows.reading import Reading
from shapemc.workflows.selection import Labels, Selection

_MARGIN = 25.0  # mm of grid around the lungs, at both ends of the breath
_STAGE = "Predicting the motion"


@one_blas_thread()
def predict(
    model: Model | str | PathLike[str],
    scan: Any,
    *,
    phase: PhaseName = "inhale",
    tidal_volume: float | None = None,
    diaphragm: float | None = None,
    landmarks: Any = None,
    error: float = ERROR,
    labels: Labels = None,
    space: Space | None = None,
    spacing: float = SPACING,
    progress: Progress = silent,
) -> Prediction:
    """The population's motion in a new patient's own space, given any mix of measurements.

    Args:
        model: a motion model, its file or its folder.
        scan: a CT, or a mask of the lungs.
        phase: the end of the breath at which the scan was taken.
        tidal_volume: the litres that the model's lungs gain from exhale to inhale.
        diaphragm: the mm by which the top of the diaphragm rises from inhale to exhale, under the model's first lung:
            the right one, if it has both.
        landmarks: tracked points: a table of pairs, or (inhale points, exhale points).
        error: the standard deviation of a measured coordinate, in mm.
        labels, space: as in `shapemc.build`.
        spacing: the mm between the predicted vectors.

    Example:
        >>> prediction = shapemc.motion.predict("out/model.shapemc", "ct.nii.gz", tidal_volume=0.5)
        >>> prediction.save("field.nrrd")
    """
    if phase not in ("inhale", "exhale"):
        raise InputError(f'The phase must be "inhale" or "exhale", not {phase!r}.')
    _check_range("tidal_volume", tidal_volume, 6, "litres")
    _check_range("diaphragm", diaphragm, 120, "mm")
    _check_range("error", error, 50, "mm")
    checked_spacing(spacing)
    with blaming(model):
        model = load(model)
        atlas = _atlas_of(model)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)
    progress(_STAGE, 0, 3)
    with ThreadPoolExecutor(1) as beside:
        modes = beside.submit(Modes.of, model)
        patient = read_phase(scan, None, Reading(_selection(model, labels), space))
    if pairs is not None:
        pairs = pairs if phase == "inhale" else pairs[::-1]
        with blaming(landmarks):
            check_landmarks(pairs[0], patient, phase)
    if tidal_volume is not None and phase == "inhale" and not patient.samples.cut.any():
        _check_range("tidal_volume", tidal_volume, round(0.75 * patient.litres, 1), "litres for these lungs")

    progress(_STAGE, 1, 3)
    with blaming(scan):
        prior, lungs = _placed(modes.result(), atlas, patient, phase, spacing)
    progress(_STAGE, 2, 3)
    outward = 1 if phase == "inhale" else -1
    dome = None if diaphragm is None else (dome_of(lungs.meshes[0]), outward * diaphragm)
    evidence = Evidence(pairs, dome, None if tidal_volume is None else -outward * tidal_volume, error)
    informed = conditioned(prior, lungs.mesh, evidence, model.settings.get("widening", 1.0))
    prediction = Prediction(informed, phase, lungs.mesh, patient.corners)
    if pairs is not None and prediction.tidal_volume < -0.01 * patient.litres:
        raise InputError("The landmarks' phases look swapped: they make the lungs larger at exhale. Exchange them.")
    progress(_STAGE, 3, 3)
    return prediction


def _atlas_of(model: Model) -> Template:
    points, faces, parts = model.domain.hull, model.domain.hull_faces, model.domain.hull_parts
    if points is None or faces is None or parts is None or model.settings.get("reference") != "inhale":
        raise InputError("This is not a motion model. Build one from pairs of inhale and exhale scans.")
    return Template(tuple(Mesh(points, faces).only(parts[faces[:, 0]] == part) for part in np.unique(parts)))


def _selection(model: Model, labels: Labels) -> Selection:
    """Lungs are found by name in any input; other structures by the labels that the model was built from."""
    names, own = zip(*((structure.name, structure.labels) for structure in model.domain.structures), strict=True)
    by_labels = labels is None and all(own) and not set(names) <= {RIGHT_LUNG, LEFT_LUNG}
    return Selection.of(names, own if by_labels else labels)


def _placed(modes: Modes, atlas: Template, patient: Phase, phase: PhaseName, spacing: float) -> tuple[Modes, Template]:
    """The modes on a grid about the patient, leading away from the scan's phase, and the atlas's lungs there."""
    # The atlas breathes out by the mean motion to meet an exhale scan, and its vectors then lead back.
    breathed, sign = modes.field(np.zeros(0), 0 if phase == "inhale" else 1), 1 if phase == "inhale" else -1
    template, target = atlas.at(breathed(atlas.mesh.points)), Target.of(patient.lungs)
    turn = find_turn(template.samples, target.thinned(400))
    if is_mirrored(turn):
        raise InputError("The lungs are a mirror image of the model's. Check the scan's left and right.")
    frame = Frame.of(register(template, target, turn), template.mesh.points)
    lungs = template.at(frame.to_case(template.mesh.points))
    moves = np.einsum("nij,nj->ni", frame.turns(template.mesh.points), sign * modes.at(atlas.mesh.points)[0])
    grid = Grid.around(np.vstack([lungs.mesh.points, lungs.mesh.points + moves]), spacing, _MARGIN)
    places = frame.to_atlas(grid.points().reshape(-1, 3))
    return modes.carried(grid, breathed.undo(places), sign * frame.turns(places)), lungs


def _check_range(name: str, value: float | None, most: float, unit: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < value <= most):
        raise InputError(f"Give `{name}` above 0 and at most {most:g} {unit}, not {value!r}.")
