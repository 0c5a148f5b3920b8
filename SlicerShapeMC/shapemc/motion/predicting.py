"""A new patient's motion, from a model, one scan and whatever was measured."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.reader import ReadSettings
from shapemc.cases.structures import Labels, Selection
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG
from shapemc.io.models import load
from shapemc.io.points import read_point_pairs
from shapemc.models.model import Model
from shapemc.motion.checks import check_landmarks
from shapemc.motion.fields import ERROR, Frame, MotionModes, posterior
from shapemc.motion.learning import SPACING, checked_spacing
from shapemc.motion.pair_registration import Phase
from shapemc.motion.phases import read_phase
from shapemc.motion.prediction import PhaseName, Prediction
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress
from shapemc.registration.affine import find_orientation, is_mirrored
from shapemc.registration.bspline import register_template
from shapemc.registration.surface_samples import SurfaceSamples, Template

# What is known of a new patient's breathing, and the modes that remain once it is.


_VOLUME_ERROR = 0.01  # litres
_ROUNDS = 4  # volume is cubic in the coefficients, and nearly linear


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each item may be absent. Changes lead from the scan's phase to the other.

    Attributes:
        landmarks: (n, 3) points, and the (n, 3) places that they move to.
        dome: a (3,) point of the diaphragm, and how many mm it moves towards the head.
        litres: by how much the lungs grow.
        error: the standard deviation of a measured coordinate, in mm.
    """

    landmarks: tuple[Floats, Floats] | None
    dome: tuple[Floats, float] | None
    litres: float | None
    error: float


def conditioned(prior: MotionModes, lungs: Mesh, evidence: Evidence, widening: float) -> MotionModes:
    """The modes given the evidence, with `widening` times the variance. Each stays near the prior's of its number."""
    rank, deviation = len(prior.modes), np.sqrt(evidence.error**2 + prior.noise)
    rows: Floats = np.zeros((0, rank))
    gaps: Floats = np.zeros(0)
    if evidence.landmarks is not None:
        start, end = evidence.landmarks
        mean, modes = prior.at(start)
        rows, gaps = modes.reshape(rank, -1).T / deviation, (end - start - mean).ravel() / deviation
    if evidence.dome is not None:
        point, rise = evidence.dome
        mean, modes = prior.at(point[None])
        rows, gaps = np.vstack([rows, modes[:, 0, 2] / deviation]), np.r_[gaps, (rise - mean[0, 2]) / deviation]
    if evidence.litres is not None:
        rows, gaps = _with_volume(rows, gaps, prior, lungs, evidence.litres)
    centre, root, scale = posterior(rows, gaps)
    return prior.given(centre, root, scale * widening)


def dome_of(lung: Mesh) -> Floats:
    """(3,) the top of the diaphragm: the highest level place on the underside of the lung's lower part."""
    heights = lung.points[:, 2]
    under = (lung.point_normals[:, 2] < -0.8) & (heights < heights.min() + 0.55 * np.ptp(heights))
    candidates = lung.points[under] if under.any() else lung.points[[heights.argmin()]]
    highest = candidates[candidates[:, 2] >= np.quantile(candidates[:, 2], 0.7)]
    return highest[np.abs(highest - np.median(highest, axis=0)).sum(axis=1).argmin()]


def _with_volume(rows: Floats, gaps: Floats, prior: MotionModes, lungs: Mesh, litres: float) -> tuple[Floats, Floats]:
    """With one more row: the change of volume, made linear about the most probable coefficients."""
    mean, modes = prior.at(lungs.points)
    centre = posterior(rows, gaps)[0]
    for _ in range(_ROUNDS):
        moved = lungs.with_points(lungs.points + mean + np.tensordot(centre, modes, 1))
        slope = np.tensordot(modes, moved.sum_at_points(moved.face_vectors) / 3e6)
        gap = litres - (moved.volume - lungs.volume) / 1e6 + slope @ centre
        system = np.vstack([rows, slope / _VOLUME_ERROR]), np.r_[gaps, gap / _VOLUME_ERROR]
        centre = posterior(*system)[0]
    return system


# A new patient's motion, from a model, one scan and whatever was measured.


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
    progress: Progress = no_progress,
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
    with error_context(model):
        model = load(model)
        atlas = _atlas_of(model)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)
    progress(_STAGE, 0, 3)
    with ThreadPoolExecutor(1) as beside:
        modes = beside.submit(MotionModes.of, model)
        patient = read_phase(scan, None, ReadSettings(_selection(model, labels), space))
    if pairs is not None:
        pairs = pairs if phase == "inhale" else pairs[::-1]
        with error_context(landmarks):
            check_landmarks(pairs[0], patient, phase)
    if tidal_volume is not None and phase == "inhale" and not patient.samples.on_border.any():
        _check_range("tidal_volume", tidal_volume, round(0.75 * patient.litres, 1), "litres for these lungs")

    progress(_STAGE, 1, 3)
    with error_context(scan):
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
    return Template(tuple(Mesh(points, faces).submesh(parts[faces[:, 0]] == part) for part in np.unique(parts)))


def _selection(model: Model, labels: Labels) -> Selection:
    """Lungs are found by name in any input; other structures by the labels that the model was built from."""
    names, own = zip(*((structure.name, structure.labels) for structure in model.domain.structures), strict=True)
    by_labels = labels is None and all(own) and not set(names) <= {RIGHT_LUNG, LEFT_LUNG}
    return Selection.parse(names, own if by_labels else labels)


def _placed(
    modes: MotionModes, atlas: Template, patient: Phase, phase: PhaseName, spacing: float
) -> tuple[MotionModes, Template]:
    """The modes on a grid about the patient, leading away from the scan's phase, and the atlas's lungs there."""
    # The atlas breathes out by the mean motion to meet an exhale scan, and its vectors then lead back.
    breathed, sign = modes.field(np.zeros(0), 0 if phase == "inhale" else 1), 1 if phase == "inhale" else -1
    template, target = atlas.with_points(breathed(atlas.mesh.points)), SurfaceSamples.from_surfaces(patient.lungs)
    turn = find_orientation(template.samples, target.subsampled(400))
    if is_mirrored(turn):
        raise InputError("The lungs are a mirror image of the model's. Check the scan's left and right.")
    frame = Frame.of(register_template(template, target, turn), template.mesh.points)
    lungs = template.with_points(frame.to_case(template.mesh.points))
    moves = np.einsum("nij,nj->ni", frame.turns(template.mesh.points), sign * modes.at(atlas.mesh.points)[0])
    grid = Grid.around(np.vstack([lungs.mesh.points, lungs.mesh.points + moves]), spacing, _MARGIN)
    places = frame.to_atlas(grid.points().reshape(-1, 3))
    return modes.carried(grid, breathed.inverse_points(places), sign * frame.turns(places)), lungs


def _check_range(name: str, value: float | None, most: float, unit: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < value <= most):
        raise InputError(f"Give `{name}` above 0 and at most {most:g} {unit}, not {value!r}.")
